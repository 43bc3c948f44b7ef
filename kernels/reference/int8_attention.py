"""The 8-bit cache, and attention over it. Every backend and arithmetic gives exactly these bits.

A head's key and value each become int8 codes and one scale, and its query 14-bit codes and one
scale. Queries and keys first take a Hadamard rotation, which spreads their outliers over the head
and keeps their products.

The frame is that of `softmax.py`. Every sum inside a segment is exact, and so has no order:

1. A score is the dot product of the codes, times the key's scale, times the query's.
2. The weights are rounded to multiples of 2^-16 for their total.
3. Each weight, times its value's scale, becomes a 14-bit code, with one scale for the segment. A
   weighted sum is the dot product of these codes with the values' codes, times that scale.

A head whose query is not finite gets NaN, as does one that sees such a key or value. A result is
never -0.
"""

from functools import reduce

import numpy as np

from samebit.kernels.dtypes import HostArray, flushed
from samebit.kernels.interface import Attention
from samebit.kernels.reference.elementary import exp2
from samebit.kernels.reference.float32 import add, div, fma, mul, sub
from samebit.kernels.reference.quantized import codes_of
from samebit.kernels.reference.softmax import (
    NO_SCORE,
    SEGMENT,
    Softmax,
    capped,
    fold,
    result_of,
    score_factor,
)

DIGIT_BITS = 7  # a query's or a weight's code is two digits, each of which fits an int8
LARGEST_CODE = 2 ** (2 * DIGIT_BITS) - 1
# Adding these rounds to a whole number, and to a multiple of 2^-16.
CODE_ROUNDER, TOTAL_ROUNDER = 2.0**23, 2.0**7


def hadamard_size(head_dim: int) -> int:
    """Returns the width of the blocks that are rotated: the largest power of two that divides."""
    return head_dim & -head_dim


def hadamard(x: HostArray) -> HostArray:
    """Each pair (a, b) becomes (a + b, a - b): first neighbours, then those 2, 4, ... apart.

    That makes a product of two such vectors `hadamard_size` times as large.
    """
    for level in range(hadamard_size(x.shape[-1]).bit_length() - 1):
        a, b = x.reshape(-1, 2, 2**level).swapaxes(0, 1)
        x = np.stack([add(a, b), sub(a, b)], axis=1).reshape(x.shape)
    return x


@np.errstate(all="ignore")
def entries_of(keys: HostArray, values: HostArray) -> HostArray:
    """Returns the bytes that each row leaves in the cache. Both are [rows, kv_heads, head_dim]."""
    codes, scales = codes_of(np.hstack([hadamard(keys), flushed(values)]))
    entries = np.dstack([codes.astype(np.int8), scales.view(np.int8)])
    return entries.reshape(len(keys), np.prod(entries.shape[1:]))


@np.errstate(all="ignore")
def attended(
    queries: HostArray,  # float32 [queries, heads, head_dim]
    entries: HostArray,  # int8 [positions, bytes], from position 0
    seen: HostArray,  # bool [queries, positions]
    heads: Attention,
    sinks: HostArray | None,
) -> HostArray:
    """Returns float32 [queries, heads, head_dim]."""
    dim, group = heads.head_dim, heads.num_heads // heads.num_kv_heads
    # From here on heads come first, and there is a key and a value for each.
    entries = np.repeat(entries.reshape(len(entries), -1, dim + 4).swapaxes(0, 1), group, axis=0)
    keys, values = np.split(entries[..., :dim].astype(np.float64), 2)  # which sums them exactly
    key_scales, value_scales = np.split(entries[..., dim:].view(np.float32).swapaxes(1, 2), 2)
    queries, query_scales = codes_of(hadamard(queries.swapaxes(0, 1)), LARGEST_CODE)
    factors = mul(query_scales, mul(score_factor(heads), 1 / hadamard_size(dim)))

    def segment(number: int) -> Softmax:
        at = slice(number * SEGMENT, (number + 1) * SEGMENT)
        dots = queries @ keys[:, at].swapaxes(1, 2)
        scores = capped(mul(mul(dots, key_scales[..., at]), factors), heads)
        scales = np.where(seen[:, at], value_scales[..., at], np.float32(0))
        return _softmax(np.where(seen[:, at], scores, -np.inf), values[:, at], scales)

    segments = map(segment, np.unique(np.flatnonzero(seen.any(axis=0)) // SEGMENT))
    result = result_of(reduce(fold, segments), None if sinks is None else sinks[:, None, None])
    return add(result, 0.0).swapaxes(0, 1)


def _softmax(scores: HostArray, values: HostArray, value_scales: HostArray) -> Softmax:
    largest = scores.max(axis=-1, keepdims=True, initial=NO_SCORE)
    weights = exp2(sub(scores, largest), rough=True)
    total = sub(add(weights, TOTAL_ROUNDER), TOTAL_ROUNDER).sum(axis=-1, keepdims=True)

    weights = mul(weights, value_scales)
    scale = div(weights.max(axis=-1, keepdims=True), LARGEST_CODE)
    codes = sub(fma(weights, div(1.0, scale), CODE_ROUNDER), CODE_ROUNDER)
    return Softmax(largest, total, mul(np.where(scale > 0, codes, 0) @ values, scale))
