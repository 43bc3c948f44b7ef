"""The softmax of attention: over one segment, from segment to segment, and its result.

The arithmetic is that of `reference/gpu_attention.py`, or for float32 that of the CPU.
"""

import triton.language as tl

from samebit.kernels.reference import gpu_attention, softmax
from samebit.kernels.triton.elementary import LOG2_E, exp2, tanh
from samebit.kernels.triton.kv_cache import cache_offsets
from samebit.kernels.triton.language import INFINITY, dot, inline, multiply, round_to, widen
from samebit.kernels.triton.norms import LANES, sum_lanes

SEGMENT = tl.constexpr(softmax.SEGMENT)
TILE = tl.constexpr(gpu_attention.TILE)
NO_SCORE = tl.constexpr(softmax.NO_SCORE)
BITS_OF_ONE = tl.constexpr(0x3F800000)


@inline
def fold(left: tl.tuple, right: tl.tuple) -> tuple[tl.tensor, ...]:
    """Merges two states: a best score [rows], a total weight [rows], values [rows, dims]."""
    best = tl.maximum(left[0], right[0])
    left_share, right_share = exp2(left[0] - best), exp2(right[0] - best)
    weight = tl.fma(right[1], right_share, left[1] * left_share)
    return best, weight, tl.fma(right[2], right_share[:, None], left[2] * left_share[:, None])


@inline
def output(
    state: tl.tuple, sinks: tl.tensor, DTYPE: tl.constexpr, FLOAT32: tl.constexpr
) -> tl.tensor:
    """Returns the values divided by their weight. `sinks` is None, or points to each row's."""
    best, weight, values = state
    if sinks is None:
        factor = tl.div_rn(1.0, weight)
    else:
        sink = multiply(tl.load(sinks), LOG2_E)
        largest = tl.maximum(best, sink)
        share = exp2(best - largest)
        factor = tl.div_rn(share, tl.fma(weight, share, exp2(sink - largest)))
    # Adding 0 turns -0 into +0: a zero's sign is all that an unseen tile can change.
    if FLOAT32:  # the CPU's attention keeps the sign of a product that underflows
        result = multiply(values + 0.0, factor[:, None])
    else:
        result = multiply(values, factor[:, None]) + 0.0
    return round_to(result, DTYPE)


@inline
def _score_tile(
    start: tl.tensor,
    context: tl.tuple,
    rope_queries: tl.tensor,
    soft_cap: tl.tensor,
    block_table: tl.tensor,
    biases: tl.tensor,
    SHAPE: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Returns the scores in base 2 of WIDTH positions, with -inf where unseen, and their values."""
    queries, keys, stride, to_values, value_dims, begin, end, own, last_seen, span, reach, scale = (
        context
    )
    BLOCK_SIZE: tl.constexpr = SHAPE[0]
    HEAD_DIM: tl.constexpr = SHAPE[1]
    ROPE_DIM: tl.constexpr = SHAPE[2]
    GUARD: tl.constexpr = SHAPE[3]
    positions, key_dims = start + tl.arange(0, WIDTH), tl.arange(0, queries.shape[1])[None, :]
    seen = (positions >= begin) & (positions < end)
    if block_table is None:
        at = positions.to(tl.int64) * stride
    else:
        at = cache_offsets(block_table, positions, seen, stride, BLOCK_SIZE, HEAD_DIM + ROPE_DIM)
    tokens, seen = keys + at[:, None], seen[:, None]
    k = tl.load(tokens + key_dims, mask=seen & (key_dims < HEAD_DIM), other=0.0)
    v = tl.load(tokens + value_dims + to_values, mask=seen & (value_dims < HEAD_DIM), other=0.0)
    scores = dot(queries, tl.trans(k), tl.full((queries.shape[0], WIDTH), 0.0, tl.float32))
    if ROPE_DIM:
        rope_dims = tl.arange(0, rope_queries.shape[1])[None, :]
        k = tl.load(tokens + HEAD_DIM + rope_dims, seen & (rope_dims < ROPE_DIM), other=0.0)
        scores = dot(rope_queries, tl.trans(k), scores)
    if GUARD:
        # As `store_kv` does: a value that is not finite spoils only the rows that see it.
        finite = tl.min((tl.abs(widen(v)) < INFINITY).to(tl.int32), 1) == 1
        v = tl.where(finite[:, None], v, tl.zeros_like(v))
        scores = tl.where(finite[None, :], scores, float("nan"))
    scores = multiply(scores, scale * LOG2_E if soft_cap is None else tl.div_rn(scale, soft_cap))
    if biases is not None:
        distances = tl.minimum(tl.maximum(positions[None, :] - own[:, None], -reach), reach)
        unit = LOG2_E if soft_cap is None else tl.div_rn(1.0, soft_cap)
        scores = tl.fma(tl.load(biases[:, None] + distances), unit, scores)
    if soft_cap is not None:
        scores = multiply(tanh(scores), soft_cap * LOG2_E)
    # As an unsigned number, a later position's age is beyond any span.
    ages = (last_seen - start)[:, None] - tl.arange(0, WIDTH)[None, :]
    return tl.where(ages.to(tl.uint32) < span.to(tl.uint32), scores, -INFINITY), v


@inline
def attend_segment(
    segment: tl.tensor,
    context: tl.tuple,
    rope_queries: tl.tensor,
    soft_cap: tl.tensor,
    block_table: tl.tensor,
    biases: tl.tensor,
    SHAPE: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """Returns each row's best score, total weight, and weighted sum of values.

    SHAPE is the block size, the head's size, its rotary part, and whether to guard the values.
    """
    queries, value_dims, begin, end = context[0], context[4], context[5], context[6]
    ROWS: tl.constexpr = queries.shape[0]
    WIDTH: tl.constexpr = LANES if queries.dtype == tl.float32 else TILE
    first = tl.maximum(segment * SEGMENT, begin // WIDTH * WIDTH)
    last = tl.minimum((segment + 1) * SEGMENT, end)
    best = tl.full((ROWS,), NO_SCORE, tl.float32)
    mixed = tl.full((ROWS, value_dims.shape[1]), 0.0, tl.float32)
    if queries.dtype == tl.float32:
        # The CPU knows a segment's best score before it weighs any, so scores are computed twice.
        for start in range(first, last, WIDTH):
            scores, v = _score_tile(
                start, context, rope_queries, soft_cap, block_table, biases, SHAPE, WIDTH
            )
            best = tl.maximum(best, tl.max(scores, 1))
        lanes, low = tl.zeros((ROWS, LANES), tl.float32), tl.zeros((ROWS, LANES), tl.float32)
        for start in range(first, last, WIDTH):
            scores, v = _score_tile(
                start, context, rope_queries, soft_cap, block_table, biases, SHAPE, WIDTH
            )
            weights, is_low = exp2(scores - best[:, None]), start % 32 == 0
            # It adds the two halves of 32 positions first, and their sum to the lanes.
            lanes = tl.where(is_low, lanes, lanes + (low + weights))
            low, mixed = tl.where(is_low, weights, 0.0), dot(weights, v, mixed)
        weight = tl.reshape(sum_lanes(lanes + low), (ROWS,))
    else:
        weight = tl.full((ROWS,), 0.0, tl.float32)
        for start in range(first, last, WIDTH):
            scores, v = _score_tile(
                start, context, rope_queries, soft_cap, block_table, biases, SHAPE, WIDTH
            )
            new_best = tl.maximum(best, tl.max(scores, 1))
            decay, weights = exp2(best - new_best), exp2(scores - new_best[:, None], ROUGH=True)
            units = tl.sum((weights + 1.0).to(tl.int32, bitcast=True) - BITS_OF_ONE, 1)
            best, weight = new_best, tl.fma(weight, decay, units.to(tl.float32) * 2.0**-23)
            mixed = dot(round_to(weights, v.dtype), v, mixed * decay[:, None])
    return best, weight, mixed
