"""The parameters that a model has declared, and the one way that tensors get into them."""

import hashlib
import math
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate

import numpy as np

from samebit.kernels.block_formats import FORMATS
from samebit.kernels.dtypes import NUMPY_TYPES, FloatType, HostArray, convert
from samebit.kernels.interface import Backend, Buffer, Matrix, MatrixGroup
from samebit.workers.graph.sharding import Shard
from samebit.workers.graph.values import KeyShift, Layout, Part, PositionBias, Range, Weight
from samebit.workers.loading.quantizing import (
    FLOAT32_FORMAT,
    can_quantize,
    few_in_float32,
    quantized,
)
from samebit.workers.loading.tensors import HashPart, Tensor, transposed
from samebit.workers.loading.threads import Load, write_on_caller, write_on_readers
from samebit.workers.protocol import CheckpointError

_Write = Callable[[int, HostArray], None]  # (first row, values)
_MAX_READ_THREADS = 16


@dataclass
class Parameter:
    weight: Weight
    dtype: FloatType  # its values are rounded to this, and hashed in it
    format: str | None
    # (its rows, the row where they go, how they get there)
    targets: list[tuple[Range, int, _Write]] = field(default_factory=list)

    @property
    def shape(self) -> tuple[int, ...]:
        """Returns the shape that checkpoints store the weight in."""
        return self.weight.shape[::-1] if self.weight.transposed else self.weight.shape


class Weights:
    """Allocates the weights that programs declare, once each, and fills them in `write`."""

    def __init__(
        self,
        backend: Backend,
        shard: Shard,
        stored: Mapping[str, Tensor],
        *,
        load_format: str | None,
        vector_dtype: FloatType,
        keeps_float32: bool,
        num_threads: int,
    ) -> None:
        """Matrices take the formats of the `stored` tensors, and floats take `load_format`."""
        self.backend, self.shard = backend, shard
        self.parameters: dict[str, Parameter] = {}
        self.num_bytes = 0
        self.shared: dict[str, Weights] = {}  # the owners of matrices that are not loaded again
        self._stored, self._load_format = stored, load_format
        self._vector_dtype = vector_dtype
        self._in_float32 = few_in_float32(stored.values()) if keeps_float32 else set()
        self._num_threads = min(num_threads, _MAX_READ_THREADS)
        self._matrices: dict[Hashable, Matrix] = {}
        self._arrays: dict[Hashable, Buffer] = {}

    def layout_of(self, matrix: Weight) -> Layout:
        if owner := self.shared.get(matrix.name):
            return owner.layout_of(matrix)
        tensor = self._stored.get(matrix.name)
        if tensor and tensor.format and tensor.shape == matrix.shape:
            order = tensor.column_order
            return Layout(tensor.format, None if order is None else order.tobytes())
        if self._load_format and can_quantize(matrix, self._load_format):
            return Layout(self._load_format)
        fits = tensor in self._in_float32 and matrix.shape[1] % FORMATS[FLOAT32_FORMAT].weights == 0
        return Layout(FLOAT32_FORMAT if fits else None)

    def matrix(self, parts: Sequence[Part], gated: bool = False) -> Matrix:
        """Returns a matrix that holds the parts, one below another."""
        ranges = tuple((part.weight, part.rows) for part in parts)
        if owner := self.shared.get(parts[0].weight.name):
            return owner._matrices[ranges, gated]
        if (ranges, gated) not in self._matrices:
            height, width = _height(ranges), parts[0].weight.shape[1]
            backend, (format, order) = self.backend, self.layout_of(parts[0].weight)
            columns = None if order is None else np.frombuffer(order, np.int32).copy()
            matrix = backend.matrix(height // 2 if gated else height, width, gated, format, columns)
            float_bytes = width * NUMPY_TYPES[backend.dtype].itemsize
            self.num_bytes += height * (FORMATS[format].row_bytes(width) if format else float_bytes)
            write = partial(backend.write_matrix_alone or backend.write_matrix, matrix)
            self._route(ranges, backend.dtype, write, format)
            self._matrices[ranges, gated] = matrix
        return self._matrices[ranges, gated]

    def matrix_group(self, matrices: Sequence[Sequence[Part]], gated: bool) -> MatrixGroup:
        formats = {self.layout_of(parts[0].weight).format: parts[0].weight for parts in matrices}
        if len(formats) > 1 and all(parts[0].weight.name in self._stored for parts in matrices):
            found = (f"{weight.name} is {format or 'floats'}" for format, weight in formats.items())
            raise CheckpointError(f"a layer's experts need one format, but {' and '.join(found)}")
        return self.backend.matrix_group([self.matrix(parts, gated) for parts in matrices])

    def bias(self, parts: Sequence[Part]) -> Buffer | None:
        ranges = tuple((part.bias, part.rows) for part in parts if part.bias)
        return self._vector(ranges, 0) if ranges else None

    def vector(self, weight: Weight, offset: float = 0) -> Buffer:
        return self._vector(((weight, (0, weight.shape[0])),), offset)

    def entries(self, part: Part) -> Buffer:
        """Returns the part's range of a vector."""
        return self._vector(((part.weight, part.rows),), 0)

    def taps(self, parts: Sequence[Part]) -> Buffer:
        """Returns a convolution's weights, as [taps, columns]."""
        ranges = tuple((part.weight, part.rows) for part in parts)
        if ranges not in self._arrays:
            shape = (parts[0].weight.shape[-1], _height(ranges))
            backend, table = self.backend, self._array(ranges, shape)

            def write(first: int, values: HostArray) -> None:
                by_tap = np.ascontiguousarray(convert(values, "float32")[:, 0].T)
                backend.upload(table[:, first : first + len(values)], by_tap)

            self._route(ranges, self._vector_dtype, write)
        return self._arrays[ranges]

    def numbers(self, num_rows: int, count: int) -> Buffer:
        """Returns a table with the numbers 0 to `count` - 1 in every row."""
        if (shape := (num_rows, count)) not in self._arrays:
            numbers = np.tile(np.arange(count, dtype=np.float32), (num_rows, 1))
            self.backend.upload(self._array(shape, shape), numbers)
        return self._arrays[shape]

    def ones(self, width: int) -> Buffer:
        if width not in self._arrays:
            self.backend.upload(self._array(width, (width,)), np.ones(width, np.float32))
        return self._arrays[width]

    def position_bias(self, bias: PositionBias) -> Buffer:
        """Returns each head's bias at each distance, as [heads, distances]."""
        if bias not in self._arrays:
            first, last = bias.heads
            backend, table = self.backend, self._array(bias, (last - first, len(bias.buckets)))

            def write(_: int, values: HostArray) -> None:
                by_distance = convert(values, "float32")[list(bias.buckets), first:last]
                backend.upload(table, np.ascontiguousarray(by_distance.T))

            self._route([(bias.weight, (0, bias.weight.shape[0]))], self._vector_dtype, write)
        return self._arrays[bias]

    def key_shift(self, shift: KeyShift) -> Buffer:
        """Returns the negated bias in the chosen dimensions, and zeros in the others."""
        if shift not in self._arrays:
            backend, vector = self.backend, self._array(shift, (shift.bias.height,))
            is_chosen = np.resize(shift.dimensions, shift.bias.height)

            def write(first: int, values: HostArray) -> None:
                own, bias = slice(first, first + len(values)), convert(values, "float32")
                backend.upload(vector[own], np.where(is_chosen[own], -bias, 0))

            self._route([(shift.bias.weight, shift.bias.rows)], self._vector_dtype, write)
        return self._arrays[shift]

    def check(self, tensors: Mapping[str, Tensor], *, complete: bool) -> dict[str, Tensor]:
        """Returns each tensor as its parameter takes it, or raises CheckpointError."""
        check_names(tensors, self.parameters, complete=complete)
        return {
            name: _fitted(tensor, self.parameters[name], self.backend)
            for name, tensor in tensors.items()
            if name in self.parameters
        }

    def write(self, tensors: Mapping[str, Tensor], hashing: Shard | None) -> dict[str, str]:
        """Writes this rank's rows in place, and returns the digests of its share of the tensors."""
        by_size = sorted(tensors, key=lambda name: (-math.prod(tensors[name].shape), name))
        share = by_size[hashing.rank :: hashing.size] if hashing else []
        digests = {name: hashlib.sha256() for name in share}
        loads = (
            _load(tensors[name], self.parameters[name], digests[name].update)
            if name in digests
            else _load(tensors[name], self.parameters[name])
            for name in by_size
        )
        run = write_on_readers if self.backend.write_matrix_alone else write_on_caller
        run(loads, self._num_threads)
        return {name: digest.hexdigest() for name, digest in digests.items()}

    def _vector(self, ranges: tuple[tuple[Weight, Range], ...], offset: float) -> Buffer:
        if (ranges, offset) not in self._arrays:
            # `write` holds no reference to self, so that closing frees the weights at once.
            backend, vector = self.backend, self._array((ranges, offset), (_height(ranges),))

            def write(first: int, values: HostArray) -> None:
                values = convert(values, "float32")
                values = values + np.float32(offset) if offset else values
                backend.upload(vector[first : first + len(values)], values)

            self._route(ranges, self._vector_dtype, write)
        return self._arrays[ranges, offset]

    def _array(self, key: Hashable, shape: tuple[int, ...]) -> Buffer:
        self._arrays[key] = self.backend.zeros(shape, "float32")
        self.num_bytes += 4 * math.prod(shape)
        return self._arrays[key]

    def _route(
        self,
        ranges: Sequence[tuple[Weight, Range]],
        dtype: FloatType,
        write: _Write,
        format: str | None = None,
    ) -> None:
        target_rows = accumulate((stop - start for _, (start, stop) in ranges), initial=0)
        for (weight, rows), target_row in zip(ranges, target_rows, strict=False):
            parameter = self.parameters.setdefault(weight.name, Parameter(weight, dtype, format))
            parameter.targets.append((rows, target_row, write))


def _load(tensor: Tensor, parameter: Parameter, hash_part: HashPart | None = None) -> Load:
    """Reads a tensor, and yields the calls that write it. To hash it, all rows are read."""
    if hash_part is None:
        for (first, last), target_row, write in parameter.targets:
            for start, rows in tensor.read_pieces(first, last, parameter.dtype):
                yield partial(write, target_row + start - first, rows)
        return
    for start, rows in tensor.scan(parameter.dtype, hash_part):
        for (first, last), target_row, write in parameter.targets:
            if (low := max(first, start)) < (high := min(last, start + len(rows))):
                yield partial(write, target_row + low - first, rows[low - start : high - start])


def check_names(
    tensors: Mapping[str, Tensor], declared: Collection[str], *, complete: bool
) -> None:
    if complete and (missing := [name for name in declared if name not in tensors]):
        raise CheckpointError(f"the checkpoint lacks {_listed(missing)}")
    others = [name for name in tensors if name not in declared]
    if extra := [tensors[name].name for name in others if not _is_filler(name, tensors)]:
        raise CheckpointError(f"the model has no place for {_listed(extra)}")


def check_shape(tensor: Tensor, weight: Weight) -> None:
    is_turned = weight.transposed and not tensor.rows_are_outputs
    shape = weight.shape[::-1] if is_turned else weight.shape
    if tensor.shape != shape:
        raise CheckpointError(
            f"{tensor.name} has shape {list(tensor.shape)}, but the model's config "
            f"needs {list(shape)}"
        )


def _fitted(tensor: Tensor, parameter: Parameter, backend: Backend) -> Tensor:
    check_shape(tensor, parameter.weight)
    if tensor.format not in (None, parameter.format):
        raise CheckpointError(f"{tensor.name} is stored as {tensor.format}, but must be floats")
    if parameter.weight.transposed and not tensor.rows_are_outputs:
        tensor = transposed(tensor, hashed_as_stored=True)  # GPT-2's digests are frozen
    if parameter.format and not tensor.format:
        return quantized(tensor, parameter.format, backend)
    return tensor


def _is_filler(name: str, tensors: Mapping[str, Tensor]) -> bool:
    """Returns whether this is the bias of zeros that AutoGPTQ saves for a layer without one."""
    bias, weight = tensors[name], tensors.get(f"{name.removesuffix('.bias')}.weight")
    if not (weight and weight.format and bias.shape == weight.shape[:1]):
        return False
    return not bias.read(0, bias.shape[0], "float32").any()


def _height(ranges: Sequence[tuple[Weight, Range]]) -> int:
    return sum(stop - start for _, (start, stop) in ranges)


def _listed(names: list[str]) -> str:
    return ", ".join(names[:5]) + (f" and {len(names) - 5:,} more" if len(names) > 5 else "")
