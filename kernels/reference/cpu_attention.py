"""Attention in the CPU's arithmetic, within the frame of `softmax.py`.

Both products are chains of FMAs. A bfloat16 model rounds its queries and the softmax's weights to
bfloat16, and the others keep them in float32. Weights are summed in 16 lanes, 32 at a time.
"""

from functools import reduce

import numpy as np

from samebit.kernels.dtypes import NUMPY_TYPES, HostArray
from samebit.kernels.interface import Attention
from samebit.kernels.reference.elementary import exp2
from samebit.kernels.reference.float32 import add, fma, in_lanes, narrowed, sub, sum_lanes, widened
from samebit.kernels.reference.products import chain_order, fma_chain, padded
from samebit.kernels.reference.softmax import SEGMENT, Softmax, fold, result_of, scores_of


def attended(
    queries: HostArray,  # float32 [queries, heads, width]
    keys: HostArray,  # the model dtype, [positions, kv_heads, width], from position 0
    values: HostArray,  # the model dtype, [positions, kv_heads, head_dim]
    seen: HostArray,  # bool [queries, positions]
    heads: Attention,
    biases: HostArray | None,  # float32 [queries, heads, positions]
    sinks: HostArray | None,
) -> HostArray:
    """Returns float32 [queries, heads, head_dim]."""
    # From here on there is a key and a value for each head, as [heads, positions, width].
    group = heads.num_heads // heads.num_kv_heads
    keys, values = (np.repeat(x, group, axis=1).swapaxes(0, 1) for x in (keys, values))
    queries = _as_operand(queries, keys).swapaxes(0, 1)

    def segment(number: int) -> Softmax:
        at = slice(number * SEGMENT, (number + 1) * SEGMENT)
        products = fma_chain(queries, keys[:, at]).swapaxes(0, 1)
        scores = scores_of(products, heads, None if biases is None else biases[..., at])
        return _softmax(scores, values[:, at], seen[:, None, at])

    segments = map(segment, np.unique(np.flatnonzero(seen.any(axis=0)) // SEGMENT))
    return result_of(reduce(fold, segments), None if sinks is None else sinks[:, None])


def _as_operand(x: HostArray, partner: HostArray) -> HostArray:
    return widened(narrowed(x, "bfloat16")) if partner.dtype == NUMPY_TYPES["bfloat16"] else x


def _softmax(scores: HostArray, values: HostArray, seen: HostArray) -> Softmax:
    """Returns one segment's softmax. Unseen positions take no part, whatever the cache holds."""
    largest = np.fmax.reduce(np.where(seen, scores, -np.inf), axis=-1, keepdims=True)
    rough = values.dtype == NUMPY_TYPES["bfloat16"]
    weights = np.where(seen, exp2(sub(scores, largest), rough), np.float32(0))

    totals = np.zeros(1, np.float32)
    for panel in in_lanes(weights, lanes=32):
        totals = add(totals, add(*np.split(panel, 2, axis=-1)))

    seen, weights = padded(seen), padded(_as_operand(weights, values))
    wide = padded(widened(values).swapaxes(1, 2))  # [heads, head_dim, positions]
    # bfloat16 takes positions in pairs, and the unseen half of a pair counts as 0 * 0.
    order = chain_order(seen.shape[-1], values)
    is_taken = seen | seen[..., order]
    sums = np.zeros((*largest.shape[:2], wide.shape[1]), np.float32)
    for at in order[is_taken.any(axis=(0, 1))]:
        value = np.where(seen[..., at, None], wide[..., at], np.float32(0))
        sums = np.where(is_taken[..., at, None], fma(weights[..., at, None], value, sums), sums)
    return Softmax(largest, sum_lanes(totals)[..., None], sums)
