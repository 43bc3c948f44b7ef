"""The reference backend: its memory, and the ops on rows and matrices."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from samebit.kernels import block_formats
from samebit.kernels.block_formats import FORMATS, BlockFormat
from samebit.kernels.dtypes import NUMPY_TYPES, DType, FloatType, HostArray, flushed
from samebit.kernels.interface import (
    Activation,
    Arithmetic,
    Attention,
    Communicator,
    Norm,
    Rows,
    arithmetic_for,
)
from samebit.kernels.reference.arrays import Array, biased, leading, normalized, store
from samebit.kernels.reference.attention import AttentionOps
from samebit.kernels.reference.elementary import activated
from samebit.kernels.reference.experts import ExpertOps
from samebit.kernels.reference.float32 import add, mul, narrowed, widened
from samebit.kernels.reference.low_rank import LowRankOps
from samebit.kernels.reference.outputs import OutputOps
from samebit.kernels.reference.products import dense_product
from samebit.kernels.reference.quantized import fp8_product, quantized_product
from samebit.kernels.reference.recurrent import RecurrentOps
from samebit.kernels.reference.tensor_cores import TENSOR_CORES, TensorCores


@dataclass
class RowCount:
    count: int = 0


@dataclass(frozen=True)
class DenseMatrix:
    stored: HostArray  # the model dtype, [rows, in_features]
    gated: bool
    cores: TensorCores | None

    @property
    def in_features(self) -> int:
        return int(self.stored.shape[1])

    def row(self, index: int) -> HostArray:
        return widened(self.stored[index])

    def product(self, x: HostArray) -> HostArray:
        return dense_product(x, self.stored, self.cores)


@dataclass(frozen=True)
class QuantizedMatrix:
    stored: HostArray  # uint8 [rows, row_bytes]
    gated: bool
    format: BlockFormat
    column_order: HostArray
    cores: TensorCores | None

    @property
    def in_features(self) -> int:
        return len(self.column_order)

    def row(self, index: int) -> HostArray:
        return flushed(self.format.decode(self.stored[index, None]).values()[0])

    def product(self, x: HostArray) -> HostArray:
        x, weights = x[:, self.column_order], self.format.decode(self.stored)
        if self.cores is not None and self.format.name == "FP8_32":
            return fp8_product(x, weights, self.cores)
        return quantized_product(widened(x), weights)


ReferenceMatrix = DenseMatrix | QuantizedMatrix


class ReferenceBatch:
    def __init__(self, max_rows: int) -> None:
        self.rows = RowCount()
        self.positions = np.zeros(max_rows, np.int32)
        self.chunks: list[tuple[int, int, int]] = []  # (slot, start, count)

    def set(self, slots: HostArray, starts: HostArray, counts: HostArray) -> None:
        self.chunks = list(zip(slots.tolist(), starts.tolist(), counts.tolist(), strict=True))
        self.rows.count = int(counts.sum())
        for row, (_, position) in enumerate(self.places()):
            self.positions[row] = position

    def places(self) -> Iterator[tuple[int, int]]:
        """Yields each row's slot and position."""
        for slot, start, count in self.chunks:
            for position in range(start, start + count):
                yield slot, position

    def spans(self) -> Iterator[tuple[slice, int, int]]:
        """Yields each chunk's rows, slot and first position."""
        first = 0
        for slot, start, count in self.chunks:
            yield slice(first, first + count), slot, start
            first += count


class ReferenceBackend(AttentionOps, ExpertOps, LowRankOps, OutputOps, RecurrentOps):
    cpu_isa: str | None = None
    pipeline_depth = 1
    write_matrix_alone = None

    def __init__(
        self,
        dtype: FloatType,
        *,
        arithmetic: Arithmetic = "cpu",
        communicator: Communicator | None = None,
    ) -> None:
        self.dtype = dtype
        self.arithmetic = arithmetic_for(dtype, arithmetic)
        self.name: str = self.arithmetic
        self.cores = None if self.arithmetic == "cpu" else TENSOR_CORES[self.arithmetic]
        self._communicator = communicator

    # Memory

    def zeros(self, shape: tuple[int, ...], dtype: DType) -> Array:
        return np.zeros(shape, NUMPY_TYPES[dtype])

    def upload(self, out: Array, values: HostArray) -> None:
        if (out.shape, out.dtype) != (values.shape, values.dtype):
            raise ValueError(
                f"cannot upload {values.dtype} {values.shape} into {out.dtype} {out.shape}"
            )
        out[...] = values

    def download(self, x: Array) -> Callable[[], HostArray]:
        values: HostArray = x.copy()
        return lambda: values

    def matrix(
        self,
        out_features: int,
        in_features: int,
        gated: bool = False,
        format: str | None = None,
        column_order: HostArray | None = None,
    ) -> ReferenceMatrix:
        num_rows = out_features * (2 if gated else 1)
        if format is None:
            return DenseMatrix(self.zeros((num_rows, in_features), self.dtype), gated, self.cores)
        stored = np.zeros((num_rows, FORMATS[format].row_bytes(in_features)), np.uint8)
        order = np.arange(in_features) if column_order is None else column_order.copy()
        return QuantizedMatrix(stored, gated, FORMATS[format], order, self.cores)

    def write_matrix(self, matrix: ReferenceMatrix, first_row: int, values: HostArray) -> None:
        self.upload(matrix.stored[first_row : first_row + len(values)], values)

    def quantize(self, values: HostArray, format: str) -> HostArray:
        return block_formats.quantize(values, format)

    def kv_block_bytes(self, num_layers: int, block_size: int, heads: Attention) -> int:
        return num_layers * block_size * heads.kv_bytes(self.dtype)

    def kv_caches(
        self, num_layers: int, num_blocks: int, block_size: int, heads: Attention
    ) -> Sequence[Array]:
        shape = (num_blocks, block_size, heads.kv_bytes(self.dtype))
        element = np.dtype(np.int8) if heads.int8 else NUMPY_TYPES[self.dtype]
        return [np.zeros(shape, np.int8).view(element) for _ in range(num_layers)]

    def spare_device_bytes(self, utilization: float) -> int | None:
        return None

    def batch(self, max_sequences: int, max_rows: int) -> ReferenceBatch:
        return ReferenceBatch(max_rows)

    def record(self, body: Callable[[], None]) -> Callable[[], None]:
        return body

    def merge(self, calls: Sequence[Callable[[], None]]) -> Sequence[Callable[[], None]]:
        return calls

    def self_check(self) -> None:
        """The definition has nothing to be checked against."""

    def close(self) -> None:
        """Nothing is held but arrays."""

    # The forward pass

    def lookup(self, out: Array, table: Array, batch: Any) -> None:
        for row, (slot, position) in enumerate(batch.places()):
            out[row] = table[slot, position]

    def embed(
        self,
        out: Array,
        table: ReferenceMatrix,
        ids: Array,
        rows: Rows | None = None,
        *,
        first_id: int = 0,
        accumulate: bool = False,
    ) -> None:
        for row in range(len(leading(out, rows))):
            index = int(ids[row]) - first_id
            if 0 <= index < len(table.stored):
                store(out[row], table.row(index), accumulate)

    def take_part(
        self, out: Array, parts: Array, ids: Array, ids_per_part: int, rows: Rows | None = None
    ) -> None:
        width = out.shape[1]
        for row in range(len(leading(out, rows))):
            if ids[row] >= 0:  # a row that failed to sample holds -1
                first = ids[row] // ids_per_part * width
                out[row] = parts[row, first : first + width]

    def copy_rows(
        self, out: Array, x: Array, rows: Rows | None = None, *, index: Array | None = None
    ) -> None:
        for row in range(len(leading(out, rows))):
            source = x[row if index is None else index[row]]
            out[row] = source if out.dtype == x.dtype else narrowed(source, self.dtype)

    def take_columns(
        self, out: Array, x: Array, columns: Sequence[tuple[int, int]], rows: Rows | None = None
    ) -> None:
        out = leading(out, rows)
        out[:] = np.hstack([x[: len(out), start:end] for start, end in columns])

    def norm(
        self,
        out: Array,
        x: Array,
        norm: Norm,
        rows: Rows | None = None,
        *,
        accumulate: bool = False,
    ) -> None:
        out = leading(out, rows)
        groups = x[: len(out)].reshape(-1, norm.weight.shape[0])
        store(out, normalized(groups, norm).reshape(out.shape), accumulate)

    def pointwise(
        self,
        out: Array,
        x: Array,
        rows: Rows | None = None,
        *,
        bias: Array | None = None,
        activation: Activation = "identity",
        times: Array | float | None = None,
        plus: Array | None = None,
    ) -> None:
        out = leading(out, rows)
        y = activated(biased(x[: len(out)], bias), activation)
        factors = np.atleast_2d(np.asarray(1.0 if times is None else times, np.float32))
        y = mul(y, factors[: len(out)].repeat(y.shape[1] // max(factors.shape[1], 1), axis=1))
        store(out, y if plus is None else add(plus[: len(out)], y))

    def linear(
        self,
        out: Array,
        x: Array,
        matrix: ReferenceMatrix,
        rows: Rows | None = None,
        *,
        bias: Array | None = None,
        activation: Activation = "identity",
        scale: float = 1.0,
        accumulate: bool = False,
    ) -> None:
        out = leading(out, rows)
        x = x[: len(out)]
        if self.dtype == "float16" and x.dtype == np.float32:
            x = np.where(np.isfinite(rounded := narrowed(x, "float16")), rounded, x)
        sums = biased(matrix.product(x), bias)
        y = activated(sums[:, : out.shape[1]], activation)
        if matrix.gated:
            y = mul(y, sums[:, out.shape[1] :])
        store(out, mul(y, scale), accumulate)

    def all_gather(
        self, x: Array, columns: Sequence[tuple[int, int]], rows: Rows | None = None
    ) -> None:
        group = self._communicator
        if group is None or group.size == 1:
            return
        x = leading(x, rows)
        parts = np.zeros((group.size, len(x), max(end - start for start, end in columns)), x.dtype)
        mine = np.zeros_like(parts[0])
        start, end = columns[group.rank]
        mine[:, : end - start] = x[:, start:end]
        as_bytes: Array = parts.view(np.uint8).reshape(group.size, mine.nbytes)
        group.all_gather(as_bytes, mine.view(np.uint8).ravel())
        for part, (start, end) in zip(parts, columns, strict=True):
            x[:, start:end] = part[:, : end - start]
