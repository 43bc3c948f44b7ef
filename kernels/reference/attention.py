"""Rotary positions, the KV cache and attention."""

from typing import Any

import numpy as np

from samebit.kernels.dtypes import HostArray
from samebit.kernels.interface import (
    Attention,
    Norm,
)
from samebit.kernels.reference.arrays import Array, normalized, softmax, store, widen


class AttentionOps:
    def rotate(
        self,
        out: Array,
        x: Array,
        rotary: Array,
        batch: Any,
        head_dim: int,
        *,
        interleaved: bool = False,
    ) -> None:
        for row, (_, position) in enumerate(batch.places()):
            by_head = widen(x[row]).reshape(-1, head_dim)
            store(out[row], _rotated(by_head, rotary[position], interleaved).ravel())

    def store_kv(
        self,
        qkv: Array,
        cache: Array,
        block_table: Array,
        batch: Any,
        heads: Attention,
        *,
        rotary: Array | None = None,
        interleaved: bool = False,
        q_norm: Norm | None = None,
        k_norm: Norm | None = None,
        v_norm: Norm | None = None,
    ) -> None:
        for row, (slot, position) in enumerate(batch.places()):
            block, offset = divmod(position, cache.shape[1])
            entry = cache[block_table[slot, block], offset]
            if heads.rope_dim:
                store(entry, widen(qkv[row, heads.query_width :]))
                continue
            queries, keys, values = _split_heads(widen(qkv[row]), heads)
            if q_norm is not None:
                queries = normalized(queries, q_norm)
            if k_norm is not None:
                keys = normalized(keys, k_norm)
            if v_norm is not None:
                values = normalized(values, v_norm)
            if rotary is not None:
                queries = _rotated(queries, rotary[position], interleaved)
                keys = _rotated(keys, rotary[position], interleaved)
            store(qkv[row, : queries.size], queries.ravel())
            store(entry, np.stack([keys, values]).ravel())

    def attention(
        self,
        out: Array,
        q: Array,
        cache: Array,
        block_table: Array,
        batch: Any,
        heads: Attention,
        *,
        sinks: Array | None = None,
    ) -> None:
        count, dim = heads.num_heads, heads.head_dim
        for row, (slot, position) in enumerate(batch.places()):
            first = 0 if heads.window is None else max(0, position - heads.window + 1)
            blocks, offsets = np.divmod(np.arange(first, position + 1), cache.shape[1])
            seen = widen(cache[block_table[slot, blocks], offsets])
            if heads.rope_dim:
                keys, values = seen[:, None], seen[:, None, :dim]
            else:
                keys, values = np.split(seen.reshape(len(seen), -1, dim), 2, axis=1)
            parts = np.split(widen(q[row, : heads.query_width]), [count * dim])
            queries = np.hstack([part.reshape(count, -1) for part in parts])
            store(out[row], _attended(queries, keys, values, heads, sinks=sinks))

    def encoder_attention(
        self,
        out: Array,
        qkv: Array,
        batch: Any,
        heads: Attention,
        *,
        position_bias: Array | None = None,
    ) -> None:
        first = 0
        for _, _, count in batch.chunks:
            queries, keys, values = _split_heads(widen(qkv[first : first + count]), heads)
            for position, query in enumerate(queries):
                distances = np.arange(count) - position
                seen, biases = abs(distances) < (heads.window or count), None
                if position_bias is not None:
                    reach = position_bias.shape[1] // 2
                    biases = position_bias[:, distances[seen].clip(-reach, reach) + reach]
                attended = _attended(query, keys[seen], values[seen], heads, biases)
                store(out[first + position], attended)
            first += count


def _split_heads(qkv: HostArray, heads: Attention) -> list[HostArray]:
    """[..., width] becomes queries, keys and values, each [..., heads, head_dim]."""
    by_head = qkv.reshape(*qkv.shape[:-1], -1, heads.head_dim)
    return np.split(by_head, [heads.num_heads, heads.num_heads + heads.num_kv_heads], axis=-2)


def _rotated(x: HostArray, angles: HostArray, interleaved: bool) -> HostArray:
    """`x` is [heads, head_dim]."""
    cos, sin = np.split(angles, 2)
    turning = np.arange(len(angles))
    low, high = (turning[::2], turning[1::2]) if interleaved else np.split(turning, 2)
    out = x.copy()
    out[:, low] = x[:, low] * cos - x[:, high] * sin
    out[:, high] = x[:, high] * cos + x[:, low] * sin
    return out


def _attended(
    queries: HostArray,
    keys: HostArray,
    values: HostArray,
    heads: Attention,
    biases: HostArray | None = None,  # [heads, positions]
    sinks: HostArray | None = None,
) -> HostArray:
    """`queries` is [heads, width]; `keys` and `values` are [positions, kv_heads, width]."""
    out = np.empty((heads.num_heads, heads.head_dim))
    for head, query in enumerate(queries):
        kv_head = head // (heads.num_heads // heads.num_kv_heads)
        scores = (keys[:, kv_head] * query).sum(axis=1) * heads.scale
        if biases is not None:
            scores += biases[head]
        if heads.soft_cap is not None:
            scores = heads.soft_cap * np.tanh(scores / heads.soft_cap)
        weights = softmax(scores) if sinks is None else softmax(np.append(scores, sinks[head]))[:-1]
        out[head] = (weights[:, None] * values[:, kv_head]).sum(axis=0)
    return out.ravel()
