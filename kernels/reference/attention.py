"""Rotary positions, the KV cache and attention."""

from typing import Any

import numpy as np

from samebit.kernels.dtypes import FloatType, HostArray
from samebit.kernels.interface import Attention, Norm
from samebit.kernels.reference import cpu_attention, gpu_attention, int8_attention
from samebit.kernels.reference.arrays import Array, leading, normalized, store
from samebit.kernels.reference.float32 import add, fma, mul, widened
from samebit.kernels.reference.tensor_cores import TensorCores


class AttentionOps:
    dtype: FloatType
    cores: TensorCores | None

    def rotate(
        self,
        out: Array,
        x: Array,
        rotary: Array,
        batch: Any,
        head_dim: int,
        *,
        interleaved: bool = False,
        by_row: bool = False,
    ) -> None:
        x, out = leading(x, batch.rows), leading(out, batch.rows)
        by_head = x.reshape(len(x), x.shape[1] // head_dim, head_dim)
        angles = _angles(rotary, batch, by_row)
        store(out, _rotated(by_head, angles, interleaved).reshape(out.shape))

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
        by_row: bool = False,
        q_norm: Norm | None = None,
        k_norm: Norm | None = None,
        v_norm: Norm | None = None,
        key_shift: Array | None = None,
    ) -> None:
        qkv = leading(qkv, batch.rows)
        if not heads.rope_dim:
            queries, keys, values = (
                x if norm is None else normalized(x, norm)
                for x, norm in zip(_split_heads(qkv, heads), (q_norm, k_norm, v_norm), strict=True)
            )
            if rotary is not None:
                angles = _angles(rotary, batch, by_row)
                queries, keys = (_rotated(x, angles, interleaved) for x in (queries, keys))
            if key_shift is not None:
                keys = add(keys, key_shift.reshape(keys.shape[1:]))
            qkv[...] = np.hstack([queries, keys, values]).reshape(qkv.shape)
        entries = qkv[:, heads.query_width :]
        if heads.int8:
            entries = int8_attention.entries_of(*_split_heads(qkv, heads)[1:])
        for entry, (slot, position) in zip(entries, batch.places(), strict=True):
            block, offset = divmod(position, cache.shape[1])
            store(cache[block_table[slot, block], offset], entry)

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
        ahead: Array | None = None,
    ) -> None:
        dim = heads.head_dim
        for rows, slot, start in batch.spans():
            parts = np.split(q[rows, : heads.query_width], [heads.num_heads * dim], axis=1)
            queries = np.dstack([x.reshape(len(x), heads.num_heads, -1) for x in parts if x.size])
            end = start + len(queries)
            distances = np.arange(start, end)[:, None] - np.arange(end)
            later = 0 if ahead is None else ahead[rows, None]
            seen = (distances >= -later) & (distances < (heads.window or end))
            # The blocks that no query sees need not exist.
            needed, entries = seen.any(axis=0), np.zeros((end, cache.shape[2]), cache.dtype)
            blocks, offsets = np.divmod(np.flatnonzero(needed), cache.shape[1])
            entries[needed] = cache[block_table[slot, blocks], offsets].reshape(len(blocks), -1)
            if heads.int8:
                attended = int8_attention.attended(queries, entries, seen, heads, sinks)
                store(out[rows], attended.reshape(len(queries), -1))
                continue
            if heads.rope_dim:
                keys, values = entries[:, None], entries[:, None, :dim]
            else:
                keys, values = np.split(entries.reshape(end, -1, dim), 2, axis=1)
            store(out[rows], self._attended(queries, keys, values, seen, heads, None, sinks))

    def encoder_attention(
        self,
        out: Array,
        qkv: Array,
        batch: Any,
        heads: Attention,
        *,
        position_bias: Array | None = None,
    ) -> None:
        for rows, _, _ in batch.spans():
            queries, keys, values = _split_heads(qkv[rows], heads)
            distances = np.arange(len(keys)) - np.arange(len(keys))[:, None]
            seen, biases = abs(distances) < (heads.window or len(keys)), None
            if position_bias is not None:
                reach = position_bias.shape[1] // 2
                biases = position_bias[:, distances.clip(-reach, reach) + reach].swapaxes(0, 1)
            attended = self._attended(widened(queries), keys, values, seen, heads, biases, None)
            store(out[rows], attended)

    def _attended(
        self,
        queries: HostArray,
        keys: HostArray,
        values: HostArray,
        seen: HostArray,
        heads: Attention,
        biases: HostArray | None,
        sinks: HostArray | None,
    ) -> HostArray:
        """Takes the arguments of `cpu_attention.attended`, and returns a row for each query."""
        if self.cores is None:
            out = cpu_attention.attended(queries, keys, values, seen, heads, biases, sinks)
            return out.reshape(len(queries), -1)
        rows = []
        for row, at in enumerate(seen):
            own = queries[row], keys[at], values[at], int(at.argmax())
            bias = None if biases is None else biases[row][:, at]
            rows.append(gpu_attention.attended(self.cores, self.dtype, *own, heads, bias, sinks))
        return np.stack(rows).reshape(len(queries), -1)


def _split_heads(qkv: HostArray, heads: Attention) -> list[HostArray]:
    """Splits [rows, width] into queries, keys and values, each [rows, heads, head_dim]."""
    by_head = qkv.reshape(len(qkv), qkv.shape[1] // heads.head_dim, heads.head_dim)
    return np.split(by_head, [heads.num_heads, heads.num_heads + heads.num_kv_heads], axis=-2)


def _angles(rotary: Array, batch: Any, by_row: bool) -> HostArray:
    return leading(rotary, batch.rows) if by_row else rotary[leading(batch.positions, batch.rows)]


def _rotated(x: HostArray, angles: HostArray, interleaved: bool) -> HostArray:
    """Rotates `x`, [rows, heads, head_dim], by a row of `angles` for each of its rows."""
    cos, sin = np.split(angles[:, None], 2, axis=-1)
    turning = np.arange(angles.shape[1])
    low, high = (turning[::2], turning[1::2]) if interleaved else np.split(turning, 2)
    out = x.copy()
    out[..., low] = fma(x[..., low], cos, -mul(x[..., high], sin))
    out[..., high] = fma(x[..., high], cos, mul(x[..., low], sin))
    return out
