"""Ops that take each element by itself: lookups, copies, and a matmul's epilogue as an op."""

import torch
import triton.language as tl

from samebit.kernels.interface import Activation
from samebit.kernels.triton.elementary import activate
from samebit.kernels.triton.language import kernel, live_rows, multiply, narrow
from samebit.kernels.triton.launcher import AnyBatch, AnyRows, Launcher, Tensor, ceil_div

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


@kernel(
    *("out", "x", "times", "plus", "bias", "width"),
    *("out_stride", "x_stride", "times_stride", "plus_stride"),
)
def _pointwise(
    out: tl.tensor,
    x: tl.tensor,
    times: tl.tensor,
    plus: tl.tensor,
    bias: tl.tensor,
    count: tl.tensor,
    limit: tl.tensor,
    width: tl.tensor,
    out_stride: tl.tensor,
    x_stride: tl.tensor,
    times_stride: tl.tensor,
    plus_stride: tl.tensor,
    ACTIVATION: tl.constexpr,
    FACTORS: tl.constexpr,
    SPAN: tl.constexpr,
) -> None:
    """`times` is a number, or points to one factor for a row or for each SPAN of its elements."""
    rows = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    columns = (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    live = rows < live_rows(count, limit)
    mask = live & (columns < width)
    values = tl.load(x + rows * x_stride + columns, mask=mask)
    if bias is not None:
        values += tl.load(bias + columns, mask=columns < width)
    if FACTORS == "elements":
        times = tl.load(times + rows * times_stride + columns // SPAN, mask=mask)
    elif FACTORS == "rows":
        times = tl.load(times + rows * times_stride, mask=live)
    values = multiply(activate(values, ACTIVATION), times)
    if plus is not None:
        values += tl.load(plus + rows * plus_stride + columns, mask=mask)
    tl.store(out + rows * out_stride + columns, narrow(values, out.dtype.element_ty), mask=mask)


def lookup(launcher: Launcher, out: Tensor, table: Tensor, batch: AnyBatch) -> None:
    extent = launcher.extent(batch.rows, out)
    grid = (ceil_div(extent.limit, COLUMNS.value),)
    args = (out, table, batch.slots, batch.positions, *extent, table.stride(0))
    launcher.launch(_lookup, grid, *args)


def take_part(
    launcher: Launcher,
    out: Tensor,
    parts: Tensor,
    ids: Tensor,
    ids_per_part: int,
    rows: AnyRows = None,
) -> None:
    _copy(launcher, out, parts, rows, None, ids, ids_per_part)


def copy_rows(
    launcher: Launcher, out: Tensor, x: Tensor, rows: AnyRows = None, *, index: Tensor | None = None
) -> None:
    _copy(launcher, out, x, rows, index, None, 1)


def _copy(
    launcher: Launcher,
    out: Tensor,
    x: Tensor,
    rows: AnyRows,
    index: Tensor,
    ids: Tensor,
    ids_per_part: int,
) -> None:
    extent = launcher.extent(rows, out)
    width = out.shape[1] if out.ndim > 1 else 1
    grid = (ceil_div(extent.limit, ROWS.value), ceil_div(width, COLUMNS.value))
    sizes = (ids_per_part, width, out.stride(0), x.stride(0))
    launcher.launch(_copy_rows, grid, out, x, index, ids, *extent, *sizes)


def pointwise(
    launcher: Launcher,
    out: Tensor,
    x: Tensor,
    rows: AnyRows = None,
    *,
    bias: Tensor | None = None,
    activation: Activation = "identity",
    times: Tensor | float | None = None,
    plus: Tensor | None = None,
) -> None:
    extent, width = launcher.extent(rows, out), out.shape[1]
    if isinstance(times, torch.Tensor):
        factors = "elements" if times.shape[-1] > 1 else "rows"
        times_stride = times.stride(0) if times.ndim > 1 else 0
        span = width // times.shape[-1] if factors == "elements" else 1
    else:
        times, factors, times_stride, span = 1.0 if times is None else float(times), "number", 0, 1
    launcher.launch(
        _pointwise,
        (ceil_div(extent.limit, ROWS.value), ceil_div(width, COLUMNS.value)),
        *(out, x, times, plus, bias, *extent, width, out.stride(0), x.stride(0)),
        *(times_stride, 0 if plus is None else plus.stride(0)),
        ACTIVATION=activation,
        FACTORS=factors,
        SPAN=span,
    )
