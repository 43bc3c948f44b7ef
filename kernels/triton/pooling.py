"""Pooling and the activations of its results, all in float32.

A sequence's rows are folded one by one, in order. A row's sum runs down 256 lanes, and then through
a fixed tree.
"""

import triton.language as tl

from samebit.kernels.interface import PoolMode, RowActivation, Segments
from samebit.kernels.triton.language import INFINITY, kernel, sigmoid
from samebit.kernels.triton.ops import Ops, Tensor, ceil_div

LANES = tl.constexpr(256)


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
    columns = tl.program_id(1) * LANES + tl.arange(0, LANES)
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
            folded = total + (position + 1).to(tl.float32) * row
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
            total = tl.div_rn(total, size * (size + 1.0) * 0.5)
    tl.store(target, total, mask=inside)


@kernel()
def _activate_rows(
    x: tl.tensor, width: tl.tensor, stride: tl.tensor, ACTIVATION: tl.constexpr
) -> None:
    row = x + tl.program_id(0).to(tl.int64) * stride
    lanes = tl.arange(0, LANES)
    if ACTIVATION == "softmax":
        maxima = tl.full((LANES,), -INFINITY, tl.float32)
        for start in range(0, width, LANES):
            values = tl.load(row + start + lanes, mask=start + lanes < width, other=-INFINITY)
            maxima = tl.maximum(maxima, values)
        largest = tl.max(maxima)
    if ACTIVATION != "sigmoid":
        sums = tl.full((LANES,), 0.0, tl.float32)
        for start in range(0, width, LANES):
            values = tl.load(row + start + lanes, mask=start + lanes < width, other=0.0)
            terms = tl.exp(values - largest) if ACTIVATION == "softmax" else values * values
            sums += tl.where(start + lanes < width, terms, 0.0)
        total = tl.sum(sums)
    for start in range(0, width, LANES):
        values = tl.load(row + start + lanes, mask=start + lanes < width, other=0.0)
        if ACTIVATION == "softmax":
            values = tl.div_rn(tl.exp(values - largest), total)
        elif ACTIVATION == "normalize":
            values = tl.div_rn(values, tl.maximum(tl.sqrt_rn(total), 1e-12))
        else:
            values = sigmoid(values)
        tl.store(row + start + lanes, values, mask=start + lanes < width)


class PoolingOps(Ops):
    def pool(self, out: Tensor, x: Tensor, mode: PoolMode, segments: Segments) -> None:
        table = self._table(
            segments.targets,
            segments.first_rows,
            segments.counts,
            segments.starts,
            segments.lengths,
        )
        width = out.shape[1]
        grid = (len(table), ceil_div(width, LANES.value))
        self._launch(_pool, grid, out, x, table, width, out.stride(0), x.stride(0), MODE=mode)

    def activate_rows(self, x: Tensor, activation: RowActivation) -> None:
        sizes = (x.shape[1], x.stride(0))
        self._launch(_activate_rows, (len(x),), x, *sizes, ACTIVATION=activation, num_warps=4)
