"""Attention on tensor cores, for bfloat16 and float16. A float32 model takes the CPU's attention.

The frame is the CPU's: positions fall into segments of 256, counted from position 0, each with a
softmax of its own. Segments are folded from left to right, and a sink is folded in last. Scores are
scaled to base 2, biased and capped in the same way. What differs is inside a segment:

- Both products are the tensor cores' steps. Queries and weights are rounded to the model's type.
- The softmax is a running one, over tiles of 32 positions, as a GPU has no room for more scores.
- A tile's weights are summed as integers, which gives the same total in any order.

A position that a query cannot see has the weight 0, and a tile or a segment of such positions
changes nothing. A result is never -0. Where it is not finite, no more than that is defined.
"""

from functools import reduce
from typing import NamedTuple

import numpy as np

from samebit.kernels.dtypes import FloatType, HostArray
from samebit.kernels.interface import Attention
from samebit.kernels.reference.elementary import LOG2_E, exp2, tanh
from samebit.kernels.reference.float32 import add, div, fma, larger, mul, narrowed, sub
from samebit.kernels.reference.tensor_cores import TensorCores

SEGMENT = 256
TILE = 32
NO_SCORE = -3.0e38  # finite, so that the difference of two is 0 and not NaN


class Softmax(NamedTuple):
    """Each field is [kv_heads, the queries of one, ...]."""

    largest: HostArray  # [..., 1]: the largest score
    total: HostArray  # [..., 1]: the sum of the weights
    sums: HostArray  # [..., head_dim]: the weighted sum of the values


@np.errstate(all="ignore")
def attended(
    cores: TensorCores,
    dtype: FloatType,
    queries: HostArray,
    keys: HostArray,
    values: HostArray,
    first_position: int,
    heads: Attention,
    biases: HostArray | None = None,
    sinks: HostArray | None = None,
) -> HostArray:
    """Returns one token's float32 result, [heads, head_dim], for float32 `queries` [heads, width].

    `keys` and `values` are [positions, kv_heads, width] in `dtype`: the positions that the token
    sees, from `first_position` on. `biases` is [heads, positions], and `sinks` is [heads].
    """

    def by_kv_head(x: HostArray) -> HostArray:
        return x.reshape(heads.num_kv_heads, heads.num_heads // heads.num_kv_heads, -1)

    queries, biases = (
        narrowed(by_kv_head(queries), dtype),
        None if biases is None else by_kv_head(biases),
    )
    scores = _scores(cores, queries, keys.transpose(1, 0, 2), heads, biases)

    # Pad to whole tiles, and cut at the segments' edges.
    before = first_position % TILE
    padding = [(0, 0), (0, 0), (before, -(before + len(keys)) % TILE)]
    scores = np.pad(scores, padding, constant_values=-np.inf)
    values = np.pad(values.transpose(1, 2, 0), padding)  # [kv_heads, head_dim, positions]
    edges = range(SEGMENT - (first_position - before) % SEGMENT, scores.shape[-1], SEGMENT)
    segments = zip(np.split(scores, edges, -1), np.split(values, edges, -1), strict=True)
    largest, total, sums = reduce(_fold, (_segment(cores, dtype, *each) for each in segments))

    if sinks is None:
        factor = div(1.0, total)
    else:
        sinks = mul(by_kv_head(sinks), LOG2_E)
        overall = larger(largest, sinks)
        share = exp2(sub(largest, overall))
        factor = div(share, fma(total, share, exp2(sub(sinks, overall))))
    return add(mul(sums, factor), 0.0).reshape(heads.num_heads, heads.head_dim)


def _scores(
    cores: TensorCores,
    queries: HostArray,
    keys: HostArray,
    heads: Attention,
    biases: HostArray | None,
) -> HostArray:
    """Returns scores in base 2. The rotary part of a latent key starts a step of its own."""
    dim, cap = heads.head_dim, heads.soft_cap
    scores = cores.dot(queries[..., :dim], keys[..., :dim])
    scores = cores.dot(queries[..., dim:], keys[..., dim:], scores)
    scores = mul(scores, div(heads.scale, cap) if cap else mul(heads.scale, LOG2_E))
    if biases is not None:
        scores = fma(biases, div(1.0, cap) if cap else LOG2_E, scores)
    return mul(tanh(scores), mul(cap, LOG2_E)) if cap else scores


def _segment(cores: TensorCores, dtype: FloatType, scores: HostArray, values: HostArray) -> Softmax:
    largest = np.full((*scores.shape[:2], 1), NO_SCORE, np.float32)
    total = sums = np.zeros_like(largest)
    for first in range(0, scores.shape[-1], TILE):
        tile = np.s_[..., first : first + TILE]
        earlier, largest = largest, larger(scores[tile].max(-1, keepdims=True), largest)
        decay, weights = exp2(sub(earlier, largest)), exp2(sub(scores[tile], largest), rough=True)
        # Adding 1 rounds a weight to a whole number of 2^-23, which the low bits then hold.
        units = add(weights, 1.0).view(np.int32) - np.float32(1).view(np.int32)
        total = fma(total, decay, mul(units.sum(-1, keepdims=True).astype(np.float32), 2.0**-23))
        sums = cores.dot(narrowed(weights, dtype), values[tile], mul(sums, decay))
    return Softmax(largest, total, sums)


def _fold(left: Softmax, right: Softmax) -> Softmax:
    largest = larger(left.largest, right.largest)
    old_share, new_share = exp2(sub(left.largest, largest)), exp2(sub(right.largest, largest))
    total = fma(right.total, new_share, mul(left.total, old_share))
    return Softmax(largest, total, fma(right.sums, new_share, mul(left.sums, old_share)))
