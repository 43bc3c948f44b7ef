"""The two loops of a quantized matmul, which both give the bits of `reference/quantized.py`.

Integer codes meet on the tensor cores as float16, which holds them exactly, as float32 does a
group's dot. Integer MMAs would be no faster: the two or three float32 steps that follow each dot
set the pace. FP8's codes meet the activations in the model's dtype, and take one such step.

The weights are the left operand, which the tensor cores take from registers.
"""

import triton.language as tl

from samebit.kernels.triton.activations import factor_offset
from samebit.kernels.triton.language import INTERPRETED, dot, inline, multiply
from samebit.kernels.triton.matmul import split_columns
from samebit.kernels.triton.packing import (
    PANEL,
    STEP,
    fields_of,
    load_offsets,
    load_runs,
    load_scales,
    panels_of,
    subtract_zero,
)


@inline
def quantized_sums(
    operands: tl.tuple,
    rows: tl.tensor,
    first_column: tl.tensor,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    STAGES: tl.constexpr,
    LAYOUT: tl.constexpr,
) -> tl.tensor:
    """Returns [rows, COLUMNS]. The rows must all exist.

    `operands` are the `Activations` and their height, then the weights, their rows and their depth.
    """
    if DEPTH == STEP:
        sums = _sums_by_panel(operands, rows, first_column, COLUMNS, STAGES, LAYOUT)
    else:
        sums = _sums_by_run(operands, rows, first_column, COLUMNS, DEPTH, STAGES, LAYOUT)
    return tl.trans(sums)


@inline
def _sums_by_panel(
    operands: tl.tuple,
    rows: tl.tensor,
    first_column: tl.tensor,
    COLUMNS: tl.constexpr,
    STAGES: tl.constexpr,
    LAYOUT: tl.constexpr,
) -> tl.tensor:
    """The loop for many rows: each warp has its own panels, and takes their groups in turn."""
    x_codes, x_factors, height, weights, num_sums, depth = operands
    GROUP: tl.constexpr = LAYOUT.group
    RUN_DEPTH: tl.constexpr = 256 // LAYOUT.bits
    matrix = (weights, num_sums, depth)
    first_panels = panels_of(matrix, first_column + PANEL * tl.arange(0, COLUMNS // PANEL), LAYOUT)
    first_fields = fields_of(matrix, first_column + tl.arange(0, COLUMNS), LAYOUT)
    inputs = x_codes + (rows[:, None] * depth + tl.arange(0, GROUP))
    # A thread's sums are of rows 2c, 2c + 1, 2c + 8 and 2c + 9. With their factors fetched side by
    # side, it reads all four at once.
    by_thread = factor_offset(0, rows, 0, GROUP) + tl.arange(0, 2)[:, None] * (STEP // GROUP)
    by_thread = _deal_pairs(by_thread, 2)

    sums = tl.full((COLUMNS, rows.shape[0]), 0.0, tl.float32)
    for step in tl.range(depth // STEP, num_stages=STAGES):
        panels = first_panels + step * LAYOUT.step_words
        fields = first_fields + step * LAYOUT.step_words
        for k in tl.static_range(0, STEP, GROUP):
            x = tl.trans(tl.load(inputs + step * STEP + k))
            if k % RUN_DEPTH == 0:
                run = tl.reshape(load_runs(panels, k, None, x.dtype, LAYOUT), (COLUMNS, RUN_DEPTH))
                groups = split_columns(run, RUN_DEPTH // GROUP)
            codes = subtract_zero(groups[k % RUN_DEPTH // GROUP], fields, k, None, LAYOUT)
            scales = load_scales(fields, k, None, LAYOUT)[:, None]
            if x.dtype == tl.float32:  # FP8 in a float32 model, which has the CPU's chain of FMAs
                sums = dot(multiply(codes, scales), x, sums)
            elif x_factors is None:
                sums = tl.fma(dot(codes, x, tl.zeros_like(sums)), scales, sums)
            else:
                if rows.shape[0] > 64:
                    scales = _start_basic_block(scales, step + k)
                dots = dot(codes, x, tl.zeros_like(sums))
                places = x_factors + by_thread + step * factor_offset(STEP, 0, height, GROUP)
                x_scales, totals = tl.split(tl.trans(_deal_pairs(tl.load(places + k // GROUP), 4)))
                sums = tl.fma(dots, x_scales * scales, sums)
                if LAYOUT.offset.span:
                    sums = tl.fma(load_offsets(fields, k, None, LAYOUT)[:, None], totals, sums)
    return sums


@inline
def _deal_pairs(x: tl.tensor, HEAPS: tl.constexpr) -> tl.tensor:
    """Cuts each 8 pairs of columns into heaps, and takes from these in turn. 4 undoes 2."""
    pairs = tl.reshape(x, (x.shape[0], x.shape[1] // 16, HEAPS, 8 // HEAPS, 2))
    return tl.reshape(tl.permute(pairs, (0, 1, 3, 2, 4)), x.shape)


@inline
def _start_basic_block(x: tl.tensor, never_negative: tl.tensor) -> tl.tensor:
    """Returns `x`, after a loop that is never taken.

    Within one block, the assembler starts the next dots before it adds the last, and so spills.
    """
    if not INTERPRETED:
        LOOP: tl.constexpr = (
            "{.reg .pred p; setp.lt.s32 p, $2, 0; L: @p nanosleep.u32 0; @p bra L;}"
        )
        x = tl.inline_asm_elementwise(LOOP, "=f,0,r", [x, never_negative], tl.float32, True, 1)
    return x


@inline
def _sums_by_run(
    operands: tl.tuple,
    rows: tl.tensor,
    first_column: tl.tensor,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    STAGES: tl.constexpr,
    LAYOUT: tl.constexpr,
) -> tl.tensor:
    """The loop for few rows: warps share a panel, as one warp each would leave the GPU idle.

    The groups' dots come in parallel, as one batched dot. They meet their factors in a float32 dot
    for each output, which is a chain of FMAs from left to right.
    """
    x_codes, x_factors, height, weights, num_sums, depth = operands
    GROUP: tl.constexpr = LAYOUT.group
    GROUPS: tl.constexpr = DEPTH // GROUP
    RUN_DEPTH: tl.constexpr = 256 // LAYOUT.bits
    RUNS: tl.constexpr = DEPTH // RUN_DEPTH
    SHAPE: tl.constexpr = (GROUPS, COLUMNS, rows.shape[0])
    runs = tl.arange(0, COLUMNS // PANEL * RUNS)
    run_k, matrix = runs % RUNS * RUN_DEPTH, (weights, num_sums, depth)
    first_panels = panels_of(matrix, first_column + runs // RUNS * PANEL, LAYOUT)
    first_fields = fields_of(matrix, first_column + tl.arange(0, COLUMNS)[None, :], LAYOUT)
    # The batch has every run's first group first, so that a run's groups stay with its warp.
    groups = tl.arange(0, GROUPS)[:, None]
    k = groups % RUNS * RUN_DEPTH + groups // RUNS * GROUP
    inputs = x_codes + (k[:, :, None] + rows[:, None] * depth + tl.arange(0, GROUP))

    sums = tl.full((COLUMNS * rows.shape[0], 1, 1), 0.0, tl.float32)
    for step in tl.range(0, depth // STEP, DEPTH // STEP, num_stages=STAGES):
        panels = first_panels + step * LAYOUT.step_words
        fields = first_fields + step * LAYOUT.step_words
        real = k < depth - step * STEP  # the other groups' terms are -0, which changes no sum
        x = tl.permute(tl.load(inputs + step * STEP, real[:, :, None], other=0.0), (0, 2, 1))
        codes = load_runs(panels, run_k, run_k < depth - step * STEP, x.dtype, LAYOUT)
        codes = tl.reshape(codes, (COLUMNS // PANEL, RUNS, PANEL, RUN_DEPTH // GROUP, GROUP))
        codes = tl.reshape(tl.permute(codes, (3, 1, 0, 2, 4)), (GROUPS, COLUMNS, GROUP))
        codes = subtract_zero(codes, fields, k, real, LAYOUT)
        dots = dot(codes, x, tl.full(SHAPE, 0.0, tl.float32))
        scales = tl.where(real, load_scales(fields, k, real, LAYOUT), -0.0)[:, :, None]
        if x_factors is not None:
            places = x_factors + factor_offset(k, rows, height, GROUP)
            places += step * factor_offset(STEP, 0, height, GROUP)
            scales *= tl.load(places, real, other=0.0)[:, None, :]
        left, right = _by_output(dots, SHAPE, RUNS), _by_output(scales, SHAPE, RUNS)
        if LAYOUT.offset.span:
            offsets = tl.where(real, load_offsets(fields, k, real, LAYOUT), -0.0)[:, :, None]
            totals = tl.load(places + STEP // GROUP, real, other=0.0)[:, None, :]
            left = tl.interleave(left, _by_output(offsets, SHAPE, RUNS))
            right = tl.interleave(right, _by_output(totals, SHAPE, RUNS))
        sums = dot(left[:, None, :], right[:, :, None], sums)
    return tl.reshape(sums, (COLUMNS, rows.shape[0]))


@inline
def _by_output(x: tl.tensor, SHAPE: tl.constexpr, RUNS: tl.constexpr) -> tl.tensor:
    """Turns [groups, columns, rows] into [columns * rows, groups], with groups back in order."""
    x = tl.reshape(tl.broadcast_to(x, SHAPE), (SHAPE[0] // RUNS, RUNS, SHAPE[1] * SHAPE[2]))
    return tl.reshape(tl.permute(x, (2, 1, 0)), (SHAPE[1] * SHAPE[2], SHAPE[0]))
