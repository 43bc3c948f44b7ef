"""Pooling and the activations of its results, all in float32.

A sequence's rows are folded one by one, in order. Sums along a row are those of `norms.py`.
"""

import triton.language as tl

from samebit.kernels.interface import PoolMode, RowActivation, Segments
from samebit.kernels.triton.elementary import exp, times_sigmoid
from samebit.kernels.triton.language import INFINITY, kernel
from samebit.kernels.triton.launcher import Launcher, Tensor, ceil_div
from samebit.kernels.triton.norms import sum_in_lanes

COLUMNS = tl.constexpr(256)


@kernel()
def _pool(
    out: tl.tensor,
    x: tl.tensor,
    segments: tl.tensor,
    width: tl.tensor,
    out_stride: tl.tensor,
    x_stride: tl.tensor,
    MODE: tl.constexpr,
) -> None:
    segment = segments + 5 * tl.program_id(0)
    count, start, length = tl.load(segment + 2), tl.load(segment + 3), tl.load(segment + 4)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    inside = columns < width
    target = out + tl.load(segment).to(tl.int64) * out_stride + columns
    first_row = tl.load(segment + 1).to(tl.int64)
    total = tl.load(target, mask=inside, other=0.0)
    for offset in tl.range(count, num_stages=4):
        row = tl.load(x + (first_row + offset) * x_stride + columns, mask=inside, other=0.0)
        position = start + offset
        if MODE == "first":
            folded = total
        elif MODE == "last":
            folded = row
        elif MODE == "max":
            folded = tl.maximum(total, row, propagate_nan=tl.PropagateNan.ALL)
        elif MODE == "weighted_mean":
            folded = tl.fma(row, (position + 1).to(tl.float32), total)
        else:
            folded = total + row
        total = tl.where(position == 0, row, folded)
    if start + count == length:
        size = length.to(tl.float32)
        if MODE == "mean":
            total = tl.div_rn(total, size)
        elif MODE == "mean_sqrt_len":
            total = tl.div_rn(total, tl.sqrt_rn(size))
        elif MODE == "weighted_mean":
            total = tl.div_rn(total, (length.to(tl.int64) * (length + 1) // 2).to(tl.float32))
    tl.store(target, total, mask=inside)


@kernel()
def _activate_rows(
    x: tl.tensor, width: tl.tensor, stride: tl.tensor, ACTIVATION: tl.constexpr
) -> None:
    row = x + tl.program_id(0).to(tl.int64) * stride + tl.full((1, 1), 0, tl.int32)
    columns = tl.arange(0, COLUMNS)[None, :]
    if ACTIVATION == "softmax":
        maxima = tl.full((1, COLUMNS), -INFINITY, tl.float32)
        for start in range(0, width, COLUMNS):
            values = tl.load(row + start + columns, mask=start + columns < width, other=-INFINITY)
            maxima = tl.maximum(maxima, values)
        largest = tl.max(maxima)
        total = sum_in_lanes(row, True, largest, width, "exponentials")
    elif ACTIVATION == "normalize":
        total = tl.maximum(tl.sqrt_rn(sum_in_lanes(row, True, 0.0, width, "squares")), 1e-12)
    tl.debug_barrier()  # every warp has read the row
    for start in range(0, width, COLUMNS):
        values = tl.load(row + start + columns, mask=start + columns < width, other=0.0)
        if ACTIVATION == "softmax":
            values = tl.div_rn(exp(values - largest), total)
        elif ACTIVATION == "normalize":
            values = tl.div_rn(values, total)
        else:
            values = times_sigmoid(1.0, values)
        tl.store(row + start + columns, values, mask=start + columns < width)


def pool(launcher: Launcher, out: Tensor, x: Tensor, mode: PoolMode, segments: Segments) -> None:
    table = launcher.table(
        segments.targets,
        segments.first_rows,
        segments.counts,
        segments.starts,
        segments.lengths,
    )
    width = out.shape[1]
    grid = (len(table), ceil_div(width, COLUMNS.value))
    launcher.launch(_pool, grid, out, x, table, width, out.stride(0), x.stride(0), MODE=mode)


def activate_rows(launcher: Launcher, x: Tensor, activation: RowActivation) -> None:
    sizes = (x.shape[1], x.stride(0))
    launcher.launch(_activate_rows, (len(x),), x, *sizes, ACTIVATION=activation, num_warps=4)
