"""The running softmax of attention: over one segment, from segment to segment, and its result.

`attention.py` states the order.
"""

import math

import triton.language as tl

from samebit.kernels.triton.kv_cache import cache_offsets
from samebit.kernels.triton.language import INFINITY, dot, inline, multiply, narrow, widen

SEGMENT = tl.constexpr(512)
NO_SCORE = tl.constexpr(-3.0e38)  # finite, so that the difference of two is 0 and not NaN
LOG2_E = tl.constexpr(math.log2(math.e))


@inline
def fold(left: tl.tuple, right: tl.tuple) -> tuple[tl.tensor, ...]:
    """Each side is a best score [rows], a total weight [rows], and values [rows, dims]."""
    best = tl.maximum(left[0], right[0])
    left_scale, right_scale = tl.exp2(left[0] - best), tl.exp2(right[0] - best)
    weight = tl.fma(left[1], left_scale, right[1] * right_scale)
    return best, weight, tl.fma(left[2], left_scale[:, None], right[2] * right_scale[:, None])


@inline
def output(state: tl.tuple, sinks: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """`sinks`, if any, points to each row's."""
    best, weight, values = state
    if sinks is None:
        factor = 1.0 / weight
    else:
        sink = multiply(tl.load(sinks), LOG2_E)
        largest = tl.maximum(best, sink)
        share = tl.exp2(best - largest)
        factor = share / tl.fma(weight, share, tl.exp2(sink - largest))
    # Adding 0 turns -0 into +0: a zero's sign is all that an unseen tile can change.
    return narrow(tl.fma(values, factor[:, None], 0.0), DTYPE)


@inline
def _tanh(x: tl.tensor) -> tl.tensor:
    """For soft caps, which take too many to afford the true division of `elementary.tanh`."""
    # Near 0 the quotient cancels, and the series takes over.
    square = x * x
    series = tl.fma(x * square, tl.fma(square, tl.fma(square, -17 / 315, 2 / 15), -1 / 3), x)
    return tl.where(square < 1 / 32, series, tl.fma(1.0 / (tl.exp(2.0 * x) + 1.0), -2.0, 1.0))


@inline
def attend_segment(
    segment: tl.tensor,
    queries: tl.tensor,
    rope_queries: tl.tensor,
    context: tl.tuple,
    scale: tl.tensor,
    soft_cap: tl.tensor,
    block_table: tl.tensor,
    biases: tl.tensor,
    BLOCK_SIZE: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    ROPE_DIM: tl.constexpr,
    TILE: tl.constexpr,
    GUARD: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """Each row's best score in base 2, total weight, and weighted sum of values."""
    keys, stride, to_values, value_dims, begin, end, own, last_seen, span, reach = context
    ROWS: tl.constexpr = queries.shape[0]
    key_dims = tl.arange(0, queries.shape[1])[None, :]
    best = tl.full((ROWS,), NO_SCORE, tl.float32)
    weight = tl.full((ROWS,), 0.0, tl.float32)
    mixed = tl.full((ROWS, value_dims.shape[1]), 0.0, tl.float32)
    segment_begin = tl.maximum(segment * SEGMENT, begin // TILE * TILE)
    for tile_start in range(segment_begin, tl.minimum((segment + 1) * SEGMENT, end), TILE):
        positions = tile_start + tl.arange(0, TILE)
        seen = (positions >= begin) & (positions < end)
        if block_table is None:
            at = positions.to(tl.int64) * stride
        else:
            at = cache_offsets(
                block_table, positions, seen, stride, BLOCK_SIZE, HEAD_DIM + ROPE_DIM
            )
        tokens, seen = keys + at[:, None], seen[:, None]
        k = tl.load(tokens + key_dims, mask=seen & (key_dims < HEAD_DIM), other=0.0)
        v = tl.load(tokens + value_dims + to_values, mask=seen & (value_dims < HEAD_DIM), other=0.0)
        scores = dot(queries, tl.trans(k), tl.full((ROWS, TILE), 0.0, tl.float32))
        if ROPE_DIM:
            rope_dims = tl.arange(0, rope_queries.shape[1])[None, :]
            k = tl.load(tokens + HEAD_DIM + rope_dims, seen & (rope_dims < ROPE_DIM), other=0.0)
            scores = dot(rope_queries, tl.trans(k), scores)
        if GUARD:
            # As `store_kv` does: a value that is not finite spoils only the rows that see it.
            finite = tl.min((tl.abs(widen(v)) < INFINITY).to(tl.int32), 1) == 1
            v = tl.where(finite[:, None], v, tl.zeros_like(v))
            scores = tl.where(finite[None, :], scores, float("nan"))
        factor = scale
        if biases is not None:
            distances = tl.minimum(tl.maximum(positions[None, :] - own[:, None], -reach), reach)
            scores, factor = tl.fma(scores, scale, tl.load(biases[:, None] + distances)), 1.0
        if soft_cap is None:
            scores = multiply(scores, factor * LOG2_E)
        else:
            scores = multiply(_tanh(scores * (factor / soft_cap)), soft_cap * LOG2_E)
        # As an unsigned number, a later position's age is beyond any span.
        ages = (last_seen - tile_start)[:, None] - tl.arange(0, TILE)[None, :]
        scores = tl.where(ages.to(tl.uint32) < span.to(tl.uint32), scores, -INFINITY)
        new_best = tl.maximum(best, tl.max(scores, 1))
        decay, weights = tl.exp2(best - new_best), tl.exp2(scores - new_best[:, None])
        best, weight = new_best, tl.fma(weight, decay, tl.sum(weights, 1))
        mixed = dot(narrow(weights, v.dtype), v, mixed * decay[:, None])
    return best, weight, mixed
