"""Attention on tensor cores, for bfloat16 and float16. A float32 model takes the CPU's attention.

The frame is that of `softmax.py`. Inside a segment, this differs from the CPU's attention:

- Both products are the tensor cores' steps. Queries and weights are rounded to the model's type.
- The softmax is a running one, over tiles of 32 positions, as a GPU has no room for more scores.
- A tile's weights are summed as integers, which gives the same total in any order.

A position that a query cannot see has the weight 0, and a tile or a segment of such positions
changes nothing. A result is never -0. Where it is not finite, no more than that is defined.
"""

from functools import reduce

import numpy as np

from samebit.kernels.dtypes import FloatType, HostArray
from samebit.kernels.interface import Attention
from samebit.kernels.reference.elementary import exp2
from samebit.kernels.reference.float32 import add, fma, larger, mul, narrowed, sub
from samebit.kernels.reference.softmax import NO_SCORE, SEGMENT, Softmax, fold, result_of, scores_of
from samebit.kernels.reference.tensor_cores import TensorCores

TILE = 32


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

    queries, keys, dim = narrowed(by_kv_head(queries), dtype), keys.swapaxes(0, 1), heads.head_dim
    products = cores.dot(queries[..., :dim], keys[..., :dim])
    # The rotary part of a latent key starts a step of its own.
    products = cores.dot(queries[..., dim:], keys[..., dim:], products)
    scores = scores_of(products, heads, None if biases is None else by_kv_head(biases))

    # Pad to whole tiles, and cut at the segments' edges.
    before = first_position % TILE
    padding = [(0, 0), (0, 0), (before, -(before + len(keys)) % TILE)]
    scores = np.pad(scores, padding, constant_values=-np.inf)
    values = np.pad(values.transpose(1, 2, 0), padding)  # [kv_heads, head_dim, positions]
    edges = range(SEGMENT - (first_position - before) % SEGMENT, scores.shape[-1], SEGMENT)
    segments = zip(np.split(scores, edges, -1), np.split(values, edges, -1), strict=True)
    whole = reduce(fold, (_segment(cores, dtype, *each) for each in segments))
    result = result_of(whole, None if sinks is None else by_kv_head(sinks))
    return add(result, 0.0).reshape(heads.num_heads, dim)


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
