"""Ops that take each row by itself: lookups, copies, norms, and the packing around a gather.

A norm sums a row in float32, in a tree that its width alone decides, and rounds at the store.
"""

from collections.abc import Sequence

import numpy as np
import torch
import triton.language as tl

from samebit.kernels.dtypes import FloatType
from samebit.kernels.interface import Communicator, Norm
from samebit.kernels.triton.device import Device
from samebit.kernels.triton.language import inline, kernel, live_rows, narrow
from samebit.kernels.triton.ops import AnyBatch, AnyRows, Ops, Tensor, ceil_div, power_of_two

ROWS = tl.constexpr(8)
COLUMNS = tl.constexpr(256)


@kernel()
def _lookup(
    out: tl.tensor,
    table: tl.tensor,
    slots: tl.tensor,
    positions: tl.tensor,
    count: tl.tensor,
    limit: tl.tensor,
    table_stride: tl.tensor,
) -> None:
    rows = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    live = rows < live_rows(count, limit)
    starts = tl.load(slots + rows, mask=live).to(tl.int64) * table_stride
    values = tl.load(table + starts + tl.load(positions + rows, mask=live), mask=live)
    tl.store(out + rows, values, mask=live)


@kernel("out", "x", "width", "out_stride", "x_stride")
def _copy_rows(
    out: tl.tensor,
    x: tl.tensor,
    index: tl.tensor,
    ids: tl.tensor,
    count: tl.tensor,
    limit: tl.tensor,
    ids_per_part: tl.tensor,
    width: tl.tensor,
    out_stride: tl.tensor,
    x_stride: tl.tensor,
) -> None:
    """`index`, if given, picks the source's row; `ids` picks a part of that row."""
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    live = rows < live_rows(count, limit)
    sources = rows if index is None else tl.load(index + rows, mask=live, other=0)
    starts = sources.to(tl.int64) * x_stride
    if ids is not None:
        row_ids = tl.load(ids + rows, mask=live, other=-1)
        live &= row_ids >= 0  # a draw that failed leaves -1
        starts += row_ids // ids_per_part * width
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    mask = live[:, None] & (columns < width)[None, :]
    values = tl.load(x + starts[:, None] + columns[None, :], mask=mask)
    places = out + rows.to(tl.int64)[:, None] * out_stride + columns[None, :]
    tl.store(places, narrow(values, out.dtype.element_ty), mask=mask)


@inline
def rescale(
    x: tl.tensor,
    scale: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    at: tl.tensor,
    end: tl.tensor,
) -> tl.tensor:
    """The last step of a norm, on the columns `at`, of which those before `end` are real."""
    x = x * scale[:, None] * tl.load(weight + at, mask=at < end, other=0.0)[None, :]
    if bias is not None:
        x += tl.load(bias + at, mask=at < end, other=0.0)[None, :]
    return x


@kernel()
def _norm(
    out: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    count: tl.tensor,
    limit: tl.tensor,
    eps: tl.tensor,
    out_stride: tl.tensor,
    x_stride: tl.tensor,
    WIDTH: tl.constexpr,
    PADDED_WIDTH: tl.constexpr,
    HEIGHT: tl.constexpr,
    CENTER: tl.constexpr,
) -> None:
    rows = tl.program_id(0).to(tl.int64) * HEIGHT + tl.arange(0, HEIGHT)
    columns = tl.arange(0, PADDED_WIDTH)
    mask = (rows < live_rows(count, limit))[:, None] & (columns < WIDTH)[None, :]
    values = tl.load(x + rows[:, None] * x_stride + columns[None, :], mask=mask, other=0.0)
    if CENTER:
        values = tl.where(mask, values - (tl.sum(values, 1) / WIDTH)[:, None], 0.0)
    scale = 1.0 / tl.sqrt_rn(tl.sum(values * values, 1) / WIDTH + eps)
    values = narrow(rescale(values, scale, weight, bias, columns, WIDTH), out.dtype.element_ty)
    tl.store(out + rows[:, None] * out_stride + columns[None, :], values, mask=mask)


@kernel("x", "parts", "part_width", "x_stride")
def _exchange_columns(
    x: tl.tensor,
    parts: tl.tensor,
    ranges: tl.tensor,
    count: tl.tensor,
    limit: tl.tensor,
    first_row: tl.tensor,
    height: tl.tensor,
    part_width: tl.tensor,
    x_stride: tl.tensor,
    UNIT: tl.constexpr,
    PACK: tl.constexpr,
) -> None:
    """Copy between `parts[r]`, [height, part_width], and the columns `ranges[r]` of `x`."""
    part = tl.program_id(2)
    # Every edge is a multiple of UNIT. Showing the compiler so gets vector accesses.
    start = tl.load(ranges + 2 * part) // UNIT * UNIT
    end = tl.load(ranges + 2 * part + 1) // UNIT * UNIT
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    live = (rows < height) & (first_row + rows < live_rows(count, limit))
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    mask = live[:, None] & (columns < end - start)[None, :]
    spread = x + (first_row + rows).to(tl.int64)[:, None] * x_stride + (start + columns)[None, :]
    packed = parts + (part * height + rows)[:, None] * part_width + columns[None, :]
    if PACK:
        tl.store(packed, tl.load(spread, mask=mask), mask=mask)
    else:
        tl.store(spread, tl.load(packed, mask=mask), mask=mask)


class RowOps(Ops):
    def __init__(
        self, dtype: FloatType, device: Device, use_graphs: bool, communicator: Communicator | None
    ) -> None:
        super().__init__(dtype, device, use_graphs)
        self._communicator = communicator
        self._ranges: dict[tuple[tuple[int, int], ...], Tensor] = {}

    def lookup(self, out: Tensor, table: Tensor, batch: AnyBatch) -> None:
        extent = self._extent(batch.rows, out)
        grid = (ceil_div(extent.limit, COLUMNS.value),)
        args = (out, table, batch.slots, batch.positions, *extent, table.stride(0))
        self._launch(_lookup, grid, *args)

    def take_part(
        self, out: Tensor, parts: Tensor, ids: Tensor, ids_per_part: int, rows: AnyRows = None
    ) -> None:
        self._copy(out, parts, rows, None, ids, ids_per_part)

    def copy_rows(
        self, out: Tensor, x: Tensor, rows: AnyRows = None, *, index: Tensor | None = None
    ) -> None:
        self._copy(out, x, rows, index, None, 1)

    def _copy(
        self, out: Tensor, x: Tensor, rows: AnyRows, index: Tensor, ids: Tensor, ids_per_part: int
    ) -> None:
        extent = self._extent(rows, out)
        width = out.shape[1] if out.ndim > 1 else 1
        grid = (ceil_div(extent.limit, ROWS.value), ceil_div(width, COLUMNS.value))
        sizes = (ids_per_part, width, out.stride(0), x.stride(0))
        self._launch(_copy_rows, grid, out, x, index, ids, *extent, *sizes)

    def norm(self, out: Tensor, x: Tensor, norm: Norm, rows: AnyRows = None) -> None:
        extent = self._extent(rows, out)
        padded_width = power_of_two(x.shape[1])
        height = max(1, 1024 // padded_width)
        self._launch(
            _norm,
            (ceil_div(extent.limit, height),),
            *(out, x, norm.weight, norm.bias, *extent, float(norm.eps), out.stride(0), x.stride(0)),
            WIDTH=x.shape[1],
            PADDED_WIDTH=padded_width,
            HEIGHT=height,
            CENTER=norm.kind == "layer",
            num_warps=min(max(padded_width // 512, 4), 16),
        )

    def all_gather(
        self, x: Tensor, columns: Sequence[tuple[int, int]], rows: AnyRows = None
    ) -> None:
        group = self._communicator
        if group is None or group.size == 1:
            return
        extent = self._extent(rows, x)
        if not group.capturable:
            self._forbid_capture()
        ranges = self._device_ranges(tuple(columns), group.rank)
        width = 16 * ceil_div(max(end - start for start, end in columns), 16)
        if width == 0:
            return
        unit = 1 if any(edge % 16 for span in columns for edge in span) else 16
        row_bytes = width * x.element_size()
        max_height = self.device.scratch_bytes // ((group.size + 1) * row_bytes)
        for first_row in range(0, extent.limit, max_height):
            height = min(max_height, extent.limit - first_row)
            mine = self._borrow((height * row_bytes,), torch.uint8)
            parts = self._borrow((group.size, len(mine)), torch.uint8, offset=len(mine))
            grid = (ceil_div(height, ROWS.value), ceil_div(width, COLUMNS.value))
            sizes = (*extent, first_row, height, width, x.stride(0))
            pack = (x, mine.view(x.dtype), ranges, *sizes)
            self._launch(_exchange_columns, (*grid, 1), *pack, UNIT=unit, PACK=True)
            group.all_gather(parts, mine)
            unpack = (x, parts.view(x.dtype), ranges[1:], *sizes)
            self._launch(_exchange_columns, (*grid, group.size), *unpack, UNIT=unit, PACK=False)

    def _device_ranges(self, columns: tuple[tuple[int, int], ...], rank: int) -> Tensor:
        """This rank's own range, then what to take from each rank: nothing that it has already."""
        if columns not in self._ranges:
            ranges = [columns[rank]]
            for span in columns:
                ranges.append((0, 0) if span in ranges else span)
            table = self._ranges[columns] = self._empty((len(ranges), 2), torch.int32)
            # A body runs eagerly before it is captured, so this copy is never part of a graph.
            self.device.upload(table, np.array(ranges, np.int32))
        return self._ranges[columns]
