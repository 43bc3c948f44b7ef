"""Activations as a quantized matmul reads them: copied to the scratch memory, in whole steps.

For integer weights they become the codes and scales of `reference/quantized.py`. For FP8 they keep
their values.
"""

from typing import NamedTuple

import torch
import triton.language as tl

from samebit.kernels.reference.quantized import ACTIVATION_BLOCK
from samebit.kernels.triton.language import (
    INFINITY,
    flush,
    inline,
    kernel,
    live_rows,
    multiply,
    widen,
)
from samebit.kernels.triton.launcher import TORCH_TYPES, Launcher, Tensor, ceil_div
from samebit.kernels.triton.packing import STEP, QuantizedMatrix

BLOCK = tl.constexpr(ACTIVATION_BLOCK)
BLOCKS_PER_PROGRAM = tl.constexpr(32)
BYTES_PER_INPUT = 4  # at most, in the scratch memory's second half


class Activations(NamedTuple):
    codes: Tensor  # [height, depth]
    # float32 [steps, height, 2, groups of a step]: the scales, then the totals. A total is a
    # scale times the sum of its codes. FP8 has none.
    factors: Tensor | None


@inline
def factor_offset(
    k: tl.tensor, rows: tl.tensor, height: tl.tensor, GROUP: tl.constexpr
) -> tl.tensor:
    """Returns where the scale of input `k` is. The total is STEP // GROUP further on."""
    return (k // STEP * height + rows) * (2 * STEP // GROUP) + k % STEP.value // GROUP


@inline
def part_starts(
    parts: tl.tensor, num_parts: tl.tensor, row_stride: tl.tensor, part_stride: tl.tensor
) -> tl.tensor:
    """Returns where each part starts, of rows that have `num_parts`."""
    return (parts // num_parts).to(tl.int64) * row_stride + parts % num_parts * part_stride


@kernel("codes", "x", "in_features", "depth", "x_stride", "x_part_stride")
def _quantize(
    codes: tl.tensor,
    factors: tl.tensor,
    x: tl.tensor,
    column_orders: tl.tensor,
    ids: tl.tensor,
    count: tl.tensor,
    limit: tl.tensor,
    first_row: tl.tensor,
    num_parts: tl.tensor,
    num_matrices: tl.tensor,
    in_features: tl.tensor,
    depth: tl.tensor,
    x_stride: tl.tensor,
    x_part_stride: tl.tensor,
    ids_stride: tl.tensor,
    GROUP: tl.constexpr,
    ROUNDS: tl.constexpr,  # to float16, wherever that is finite
) -> None:
    part, height = tl.program_id(0), tl.num_programs(0)
    if first_row + part // num_parts >= live_rows(count, limit):
        return
    blocks = (tl.program_id(1) * BLOCKS_PER_PROGRAM + tl.arange(0, BLOCKS_PER_PROGRAM))[:, None]
    columns = blocks * BLOCK + tl.arange(0, BLOCK)[None, :]
    real, inside, sources = blocks * BLOCK < in_features, blocks * BLOCK < depth, columns
    if column_orders is not None:
        if ids is not None:
            matrix = tl.load(ids + part_starts(part, num_parts, ids_stride, 1))
            is_valid = (matrix >= 0) & (matrix < num_matrices)
            column_orders += tl.where(is_valid, matrix, 0.0).to(tl.int32) * in_features
        sources = tl.load(column_orders + columns, mask=real)
    x += part_starts(part, num_parts, x_stride, x_part_stride)
    values = tl.load(x + sources, mask=real, other=0.0)
    if ROUNDS:
        halves = widen(values.to(tl.float16))
        values = tl.where(tl.abs(halves) < INFINITY, halves, values)
    if factors is not None:
        values = flush(widen(values))
        largest = tl.max(tl.where(values == values, tl.abs(values), INFINITY), 1, keep_dims=True)
        scales = tl.where(largest < INFINITY, flush(tl.div_rn(largest, 127.0)), float("nan"))
        rounded = multiply(values, tl.div_rn(127.0, largest)) + 1.5 * 2**23
        values = tl.where(scales > 0.0, rounded - 1.5 * 2**23, 0.0)
        sums = tl.sum(tl.reshape(values, (BLOCKS_PER_PROGRAM, BLOCK // GROUP, GROUP)), 2)
        k = blocks * BLOCK + GROUP * tl.arange(0, BLOCK // GROUP)[None, :]
        places = factors + factor_offset(k, part, height, GROUP)
        tl.store(places, scales, mask=inside)
        tl.store(places + STEP // GROUP, multiply(scales, sums), mask=inside)
    tl.store(codes + part * depth + columns, values, mask=inside)


def quantize(
    launcher: Launcher,
    x: Tensor,
    matrix: QuantizedMatrix,
    count_on_device: Tensor,
    slab: range,
    column_orders: Tensor | None,
    ids: Tensor | None = None,
) -> Activations:
    """Prepares the rows of `slab`, which `x` and `ids` begin with, for matrices like `matrix`.

    With `ids`, each of a row's choices gets a row of its own, in its own matrix's column order.
    """
    group, depth, half = matrix.format.group, matrix.depth, launcher.device.scratch_bytes // 2
    num_parts = 1 if ids is None else ids.shape[1]
    height = len(slab) * num_parts
    part_stride = 0 if x.shape[1] == matrix.in_features else matrix.in_features
    if matrix.is_fp8:
        codes, factors = launcher.borrow((height, depth), TORCH_TYPES[launcher.dtype], half), None
    else:
        codes = launcher.borrow((height, depth), torch.float16, half)
        shape = (depth // STEP.value, height, 2, STEP.value // group)
        factors = launcher.borrow(shape, torch.float32, half + codes.nbytes)
    launcher.launch(
        _quantize,
        (height, ceil_div(depth, BLOCK.value * BLOCKS_PER_PROGRAM.value)),
        *(codes, factors, x, column_orders, ids, count_on_device, slab.stop, slab.start, num_parts),
        *(0 if column_orders is None else len(column_orders), matrix.in_features, depth),
        *(x.stride(0), part_stride, 0 if ids is None else ids.stride(0)),
        GROUP=group,
        ROUNDS=launcher.dtype == "float16" and x.dtype == torch.float32,
    )
    return Activations(codes, factors)
