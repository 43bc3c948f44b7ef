"""One segment's softmax over the 8-bit cache, as `reference/int8_attention.py` defines it.

A program holds the whole segment's scores at once. Every sum is exact, so the compiler may order it
as it likes. The two digits of a 14-bit code take a dot each.
"""

import triton.language as tl

from samebit.kernels.reference import int8_attention
from samebit.kernels.triton.elementary import LOG2_E, exp2, tanh
from samebit.kernels.triton.int8_cache import codes_of, hadamard, scales_in
from samebit.kernels.triton.language import INFINITY, inline, multiply
from samebit.kernels.triton.softmax import NO_SCORE, SEGMENT

DIGIT_BITS = tl.constexpr(int8_attention.DIGIT_BITS)
DIGIT = tl.constexpr(2**int8_attention.DIGIT_BITS - 1)
LARGEST_CODE = tl.constexpr(float(int8_attention.LARGEST_CODE))
CODE_ROUNDER = tl.constexpr(int8_attention.CODE_ROUNDER)
TOTAL_ROUNDER = tl.constexpr(int8_attention.TOTAL_ROUNDER)
KEY_STEP = tl.constexpr(128)  # dimensions of a segment's keys that fit the shared memory


@inline
def encode_queries(
    queries: tl.tensor, scale: tl.tensor, soft_cap: tl.tensor, HEAD_DIM: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Returns the codes, and the factor that turns each row's products into scores."""
    SIZE: tl.constexpr = HEAD_DIM & -HEAD_DIM
    codes, scales = codes_of(hadamard(queries, SIZE), LARGEST_CODE)
    factor = multiply(scale, LOG2_E) if soft_cap is None else tl.div_rn(scale, soft_cap)
    return codes, multiply(scales, multiply(factor, 1.0 / SIZE))


@inline
def _dot(codes: tl.tensor, cached: tl.tensor) -> tl.tensor:
    """Returns the product of 14-bit `codes` with int8 ones."""
    high = tl.dot((codes >> DIGIT_BITS).to(tl.int8), cached, out_dtype=tl.int32)
    return tl.dot((codes & DIGIT).to(tl.int8), cached, high << DIGIT_BITS, out_dtype=tl.int32)


@inline
def _dots_with_keys(
    queries: tl.tensor, keys: tl.tensor, live: tl.tensor, HEAD_DIM: tl.constexpr
) -> tl.tensor:
    """`keys` points to each position's codes."""
    ROWS: tl.constexpr = queries.shape[0]
    STEP: tl.constexpr = min(queries.shape[1], KEY_STEP)
    STEPS: tl.constexpr = queries.shape[1] // STEP
    dots = tl.zeros((ROWS, SEGMENT), tl.int32)
    for step in range(STEPS):
        part = queries
        if STEPS > 1:
            is_own = tl.arange(0, STEPS)[None, :, None] == step
            part = tl.sum(tl.where(is_own, tl.reshape(queries, (ROWS, STEPS, STEP)), 0), 1)
        dims = step * STEP + tl.arange(0, STEP)[:, None]
        codes = tl.load(keys[None, :] + dims, mask=live[None, :] & (dims < HEAD_DIM), other=0)
        dots += _dot(part, codes)
    return dots


@inline
def attend_int8_segment(
    segment: tl.tensor,
    context: tl.tuple,
    soft_cap: tl.tensor,
    block_table: tl.tensor,
    BLOCK_SIZE: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    ROW_BYTES: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """Returns each row's best score, total weight, and weighted sum of values."""
    queries, cache, stride, to_values, dims, begin, end, _, last_seen, span, _, factors = context
    positions = segment * SEGMENT + tl.arange(0, SEGMENT)
    numbers, offsets = positions // BLOCK_SIZE, positions % BLOCK_SIZE
    # Whole blocks are read, in wide loads. Whatever else they hold gets the weight 0.
    live = (numbers >= begin // BLOCK_SIZE) & (numbers <= (end - 1) // BLOCK_SIZE)
    keys = cache + tl.load(block_table + numbers, mask=live, other=0).to(tl.int64) * stride
    key_scales = tl.load(scales_in(keys, offsets, BLOCK_SIZE, ROW_BYTES), mask=live, other=0.0)
    dots = _dots_with_keys(queries, keys + offsets * (ROW_BYTES - 4), live, HEAD_DIM)
    scores = multiply(multiply(dots.to(tl.float32), key_scales[None, :]), factors)
    if soft_cap is not None:
        scores = multiply(tanh(scores), soft_cap * LOG2_E)
    # As an unsigned number, a later position's age is beyond any span.
    ages = last_seen[:, None] - positions[None, :]
    scores = tl.where(ages.to(tl.uint32) < span.to(tl.uint32), scores, -INFINITY)
    best = tl.maximum(tl.max(scores, 1), NO_SCORE)
    weights = exp2(scores - best[:, None], ROUGH=True)
    total = tl.sum(weights + TOTAL_ROUNDER - TOTAL_ROUNDER, 1)

    values = keys + to_values
    value_scales = tl.load(scales_in(values, offsets, BLOCK_SIZE, ROW_BYTES), mask=live, other=0.0)
    weights = multiply(weights, value_scales[None, :])
    scale = tl.div_rn(tl.max(weights, 1, keep_dims=True), LARGEST_CODE)
    # The code is in the low bits, and the casts to int8 drop the others.
    codes = tl.fma(weights, tl.div_rn(1.0, scale), CODE_ROUNDER).to(tl.int32, bitcast=True)
    places = (values + offsets)[:, None] + dims * BLOCK_SIZE
    v = tl.load(places, mask=live[:, None] & (dims < HEAD_DIM), other=0)
    return best, total, multiply(_dot(codes, v).to(tl.float32), scale)
