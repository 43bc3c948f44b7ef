"""The parameters that a model has declared, and the one way that tensors get into them."""

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate

import numpy as np

from samebit.kernels.dtypes import NUMPY_TYPES, FloatType, HostArray, convert
from samebit.kernels.interface import Backend, Buffer, Matrix
from samebit.workers.graph.sharding import Shard
from samebit.workers.graph.values import Part, PositionBias, Range, Weight
from samebit.workers.loading.checkpoint import StoredTensor, Tensor, pieces
from samebit.workers.protocol import CheckpointError

_Write = Callable[[int, HostArray], None]  # (first row, values)
_MAX_HASH_THREADS = 8


@dataclass
class Parameter:
    weight: Weight
    dtype: FloatType  # its values are rounded to this, and hashed in it
    # (its rows, the row where they go, how they get there)
    targets: list[tuple[Range, int, _Write]] = field(default_factory=list)

    @property
    def shape(self) -> tuple[int, ...]:
        """As stored."""
        return self.weight.shape[::-1] if self.weight.transposed else self.weight.shape


class Weights:
    """Programs ask here for device memory, which `write` fills. Equal requests share it."""

    def __init__(
        self, backend: Backend, shard: Shard, vector_dtype: FloatType, num_threads: int
    ) -> None:
        self.backend, self.shard = backend, shard
        self.parameters: dict[str, Parameter] = {}
        self.num_bytes = 0
        self._vector_dtype = vector_dtype
        self._num_hash_threads = min(num_threads, _MAX_HASH_THREADS)
        self._matrices: dict[Hashable, Matrix] = {}
        self._arrays: dict[Hashable, Buffer] = {}

    def matrix(self, parts: Sequence[Part], gated: bool = False) -> Matrix:
        """The parts, one below another."""
        ranges = tuple((part.weight, part.rows) for part in parts)
        if (ranges, gated) not in self._matrices:
            height, width = _height(ranges), parts[0].weight.shape[1]
            matrix = self.backend.matrix(height // 2 if gated else height, width, gated)
            self.num_bytes += height * width * NUMPY_TYPES[self.backend.dtype].itemsize
            self._route(ranges, self.backend.dtype, partial(self.backend.write_matrix, matrix))
            self._matrices[ranges, gated] = matrix
        return self._matrices[ranges, gated]

    def bias(self, parts: Sequence[Part]) -> Buffer | None:
        ranges = tuple((part.bias, part.rows) for part in parts if part.bias)
        return self._vector(ranges, 0) if ranges else None

    def vector(self, weight: Weight, offset: float = 0) -> Buffer:
        return self._vector(((weight, (0, weight.shape[0])),), offset)

    def ones(self, width: int) -> Buffer:
        if width not in self._arrays:
            self.backend.upload(self._array(width, (width,)), np.ones(width, np.float32))
        return self._arrays[width]

    def position_bias(self, bias: PositionBias) -> Buffer:
        """[heads, distances]"""
        if bias not in self._arrays:
            first, last = bias.heads
            table = self._array(bias, (last - first, len(bias.buckets)))

            def write(_: int, values: HostArray) -> None:
                by_distance = convert(values, "float32")[list(bias.buckets), first:last]
                self.backend.upload(table, np.ascontiguousarray(by_distance.T))

            self._route([(bias.weight, (0, bias.weight.shape[0]))], self._vector_dtype, write)
        return self._arrays[bias]

    def check(self, tensors: Mapping[str, StoredTensor], *, complete: bool) -> dict[str, Tensor]:
        """Return one tensor a parameter, or raise CheckpointError. Nothing is written."""
        if complete and (missing := [name for name in self.parameters if name not in tensors]):
            raise CheckpointError(f"the checkpoint lacks {_listed(missing)}")
        if extra := [t.name for name, t in tensors.items() if name not in self.parameters]:
            raise CheckpointError(f"the model has no place for {_listed(extra)}")
        for name, tensor in tensors.items():
            if tensor.shape != self.parameters[name].shape:
                raise CheckpointError(
                    f"{tensor.name} has shape {list(tensor.shape)}, but the model's config "
                    f"needs {list(self.parameters[name].shape)}"
                )
        return dict(tensors)

    def write(self, tensors: Mapping[str, Tensor], hashing: Shard) -> dict[str, str]:
        """Write this rank's rows in place, while other threads hash its share of the tensors."""
        by_size = sorted(tensors, key=lambda name: (-math.prod(tensors[name].shape), name))
        pool = ThreadPoolExecutor(self._num_hash_threads, "samebit-hash")
        try:
            digests = {
                name: pool.submit(tensors[name].digest, self.parameters[name].dtype)
                for name in by_size[hashing.rank :: hashing.size]
            }
            for name, tensor in tensors.items():
                _write_tensor(self.parameters[name], tensor)
            return {name: digest.result() for name, digest in digests.items()}
        finally:
            pool.shutdown(cancel_futures=True)

    def _vector(self, ranges: tuple[tuple[Weight, Range], ...], offset: float) -> Buffer:
        if (ranges, offset) not in self._arrays:
            vector = self._array((ranges, offset), (_height(ranges),))

            def write(first: int, values: HostArray) -> None:
                values = convert(values, "float32")
                values = values + np.float32(offset) if offset else values
                self.backend.upload(vector[first : first + len(values)], values)

            self._route(ranges, self._vector_dtype, write)
        return self._arrays[ranges, offset]

    def _array(self, key: Hashable, shape: tuple[int, ...]) -> Buffer:
        self._arrays[key] = self.backend.zeros(shape, "float32")
        self.num_bytes += 4 * math.prod(shape)
        return self._arrays[key]

    def _route(
        self, ranges: Sequence[tuple[Weight, Range]], dtype: FloatType, write: _Write
    ) -> None:
        target_rows = accumulate((stop - start for _, (start, stop) in ranges), initial=0)
        for (weight, rows), target_row in zip(ranges, target_rows, strict=False):
            parameter = self.parameters.setdefault(weight.name, Parameter(weight, dtype))
            parameter.targets.append((rows, target_row, write))


def _write_tensor(parameter: Parameter, tensor: Tensor) -> None:
    dtype = parameter.dtype
    # Our rows are a transposed tensor's columns, which lie all over it.
    whole = tensor.read(0, tensor.shape[0], dtype).T if parameter.weight.transposed else None
    width = math.prod(parameter.weight.shape[1:])
    for (first, last), target_row, write in parameter.targets:
        for start, stop in pieces(first, last, width):
            values = tensor.read(start, stop, dtype) if whole is None else whole[start:stop]
            write(target_row + start - first, np.ascontiguousarray(values))


def _height(ranges: Sequence[tuple[Weight, Range]]) -> int:
    return sum(stop - start for _, (start, stop) in ranges)


def _listed(names: list[str]) -> str:
    return ", ".join(names[:5]) + (f" and {len(names) - 5:,} more" if len(names) > 5 else "")
