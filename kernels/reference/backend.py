"""The reference backend: its memory, and the ops on rows and matrices."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from samebit.kernels.block_formats import FORMATS, BlockFormat
from samebit.kernels.dtypes import NUMPY_TYPES, DType, FloatType, HostArray, convert
from samebit.kernels.interface import (
    Activation,
    Attention,
    Communicator,
    Norm,
    Rows,
)
from samebit.kernels.reference.arrays import (
    Array,
    activated,
    biased,
    normalized,
    rounded,
    row_numbers,
    store,
    widen,
)
from samebit.kernels.reference.attention import AttentionOps
from samebit.kernels.reference.experts import ExpertOps
from samebit.kernels.reference.float32 import flushed
from samebit.kernels.reference.low_rank import LowRankOps
from samebit.kernels.reference.outputs import OutputOps
from samebit.kernels.reference.quantized import quantized_product
from samebit.kernels.reference.recurrent import RecurrentOps


@dataclass
class RowCount:
    count: int = 0


@dataclass(frozen=True)
class DenseMatrix:
    stored: HostArray  # the model dtype, [rows, in_features]
    gated: bool

    @property
    def in_features(self) -> int:
        return int(self.stored.shape[1])

    def row(self, index: int) -> HostArray:
        return widen(self.stored[index])

    def product(self, x: HostArray) -> HostArray:
        # One dot product a column: a matrix product would choose its order by the shape.
        return rounded(np.vecdot(widen(self.stored), widen(x)[:, None]))


@dataclass(frozen=True)
class QuantizedMatrix:
    stored: HostArray  # uint8 [rows, row_bytes]
    gated: bool
    format: BlockFormat
    column_order: HostArray

    @property
    def in_features(self) -> int:
        return len(self.column_order)

    def row(self, index: int) -> HostArray:
        return widen(flushed(self.format.decode(self.stored[index, None]).values()[0]))

    def product(self, x: HostArray) -> HostArray:
        x = convert(x[:, self.column_order], "float32")
        return widen(quantized_product(x, self.format.decode(self.stored)))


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
        """Each row's slot and position."""
        for slot, start, count in self.chunks:
            for position in range(start, start + count):
                yield slot, position


class ReferenceBackend(AttentionOps, ExpertOps, LowRankOps, OutputOps, RecurrentOps):
    name = "reference"
    cpu_isa: str | None = None
    pipeline_depth = 1

    def __init__(self, dtype: FloatType, *, communicator: Communicator | None = None) -> None:
        self.dtype = dtype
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
            return DenseMatrix(self.zeros((num_rows, in_features), self.dtype), gated)
        stored = np.zeros((num_rows, FORMATS[format].row_bytes(in_features)), np.uint8)
        order = np.arange(in_features) if column_order is None else column_order.copy()
        return QuantizedMatrix(stored, gated, FORMATS[format], order)

    def write_matrix(self, matrix: ReferenceMatrix, first_row: int, values: HostArray) -> None:
        self.upload(matrix.stored[first_row : first_row + len(values)], values)

    def kv_block_bytes(self, num_layers: int, block_size: int, heads: Attention) -> int:
        return num_layers * block_size * heads.kv_width * NUMPY_TYPES[self.dtype].itemsize

    def kv_caches(
        self, num_layers: int, num_blocks: int, block_size: int, heads: Attention
    ) -> Sequence[Array]:
        shape = (num_blocks, block_size, heads.kv_width)
        return [self.zeros(shape, self.dtype) for _ in range(num_layers)]

    def spare_device_bytes(self, utilization: float) -> int | None:
        return None

    def batch(self, max_sequences: int, max_rows: int) -> ReferenceBatch:
        return ReferenceBatch(max_rows)

    def record(self, body: Callable[[], None]) -> Callable[[], None]:
        return body

    def self_check(self) -> None:
        """No op here sees two rows at once, so there is nothing to check."""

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
        for row in row_numbers(out, rows):
            index = int(ids[row]) - first_id
            if 0 <= index < len(table.stored):
                store(out[row], table.row(index), accumulate)

    def take_part(
        self, out: Array, parts: Array, ids: Array, ids_per_part: int, rows: Rows | None = None
    ) -> None:
        width = out.shape[1]
        for row in row_numbers(out, rows):
            if ids[row] >= 0:  # a row that failed to sample holds -1
                first = ids[row] // ids_per_part * width
                out[row] = parts[row, first : first + width]

    def copy_rows(
        self, out: Array, x: Array, rows: Rows | None = None, *, index: Array | None = None
    ) -> None:
        for row in row_numbers(out, rows):
            source = x[row if index is None else index[row]]
            out[row] = source if out.dtype == x.dtype else convert(source, self.dtype)

    def norm(
        self,
        out: Array,
        x: Array,
        norm: Norm,
        rows: Rows | None = None,
        *,
        accumulate: bool = False,
    ) -> None:
        for row in row_numbers(out, rows):
            groups = widen(x[row]).reshape(-1, norm.weight.shape[0])
            store(out[row], normalized(groups, norm).ravel(), accumulate)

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
        for row in row_numbers(out, rows):
            y = activated(biased(widen(x[row]), bias), activation)
            if times is not None:
                factors: Array = np.asarray(times, np.float32)
                y = rounded(y * (factors[row] if factors.ndim == 2 else factors))
            store(out[row], y if plus is None else plus[row] + y)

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
        products = matrix.product(x[: len(row_numbers(out, rows))])
        for row, sums in enumerate(biased(products, bias)):
            gate, partner = np.split(sums, 2) if matrix.gated else (sums, np.ones(1))
            y = rounded(activated(gate, activation) * partner)
            store(out[row], rounded(y * np.float32(scale)), accumulate)

    def all_gather(
        self, x: Array, columns: Sequence[tuple[int, int]], rows: Rows | None = None
    ) -> None:
        group = self._communicator
        if group is None or group.size == 1:
            return
        x = x[: len(row_numbers(x, rows))]
        parts = np.zeros((group.size, len(x), max(end - start for start, end in columns)), x.dtype)
        mine = np.zeros_like(parts[0])
        start, end = columns[group.rank]
        mine[:, : end - start] = x[:, start:end]
        as_bytes: Array = parts.view(np.uint8).reshape(group.size, mine.nbytes)
        group.all_gather(as_bytes, mine.view(np.uint8).ravel())
        for part, (start, end) in zip(parts, columns, strict=True):
            x[:, start:end] = part[:, : end - start]
