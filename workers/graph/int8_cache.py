"""The pass that gives a model's attention the 8-bit cache.

Qwen2's keys have biases of a hundred or more, which would leave few codes for what tells two keys
apart. A softmax does not change if all its keys move alike. So each key is stored less its bias, in
the dimensions that the rotary hardly turns, which is where those biases are large.
"""

from collections import Counter
from dataclasses import replace

import numpy as np

from samebit.kernels.interface import Attention
from samebit.workers.graph import values as v
from samebit.workers.graph.values import Value

# A pair is slow if it turns by under a radian in 32,768 positions. Up to there, what is left of its
# bias is smaller than the bias.
_SLOW_FREQUENCY = 2.0**-15


def cached_heads(output: Value) -> set[Attention]:
    return {node.heads for node in v.nodes_of(output) if isinstance(node, v.StoreKV)}


def with_int8_cache(output: Value) -> Value:
    """Returns the graph with an 8-bit cache for all attention that is causal and not latent."""
    readers = [node for node in v.nodes_of(output) if isinstance(node, v.CausalAttention)]
    # A cap and a sink see the scores themselves, and not only their differences.
    unshifted = {node.cache for node in readers if node.sinks or node.heads.soft_cap}

    def changed(node: Value, _: Counter[Value]) -> Value:
        if not isinstance(node, v.StoreKV | v.CausalAttention) or node.heads.rope_dim:
            return node
        if isinstance(node, v.StoreKV) and node.cache not in unshifted:
            node = replace(node, key_shift=_key_shift(node))
        return replace(node, heads=replace(node.heads, int8=True))

    return v.rewrite(output, changed)


def _key_shift(node: v.StoreKV) -> v.KeyShift | None:
    keys, is_slow = node.qkv.inputs[1], np.ones(node.heads.head_dim, bool)
    if isinstance(keys, v.Rotate):
        pairs = keys.rope.table.frequencies < _SLOW_FREQUENCY
        turned = np.repeat(pairs, 2) if keys.rope.interleaved else np.tile(pairs, 2)
        is_slow[: len(turned)], keys = turned, keys.x
    match keys:
        case v.Linear(parts=(v.Part(bias=v.Weight() as bias, rows=rows),)) if is_slow.any():
            return v.KeyShift(v.Part(bias, None, rows), tuple(is_slow.tolist()))
    return None
