"""The paged KV cache, and the one kernel that norms and rotates heads and writes to it.

All of it is float32 until keys and values are rounded into the cache. A head's norm sums in a tree
that the head's size alone decides.
"""

from collections.abc import Sequence
from typing import Any

import triton.language as tl

from samebit.kernels.dtypes import NUMPY_TYPES
from samebit.kernels.interface import Attention, Norm
from samebit.kernels.triton.language import INFINITY, inline, kernel, live_rows, narrow, widen
from samebit.kernels.triton.ops import AnyBatch, Ops, Tensor, ceil_div, power_of_two
from samebit.kernels.triton.rowwise import rescale

HEADS = tl.constexpr(16)  # (row, head) pairs in a program


@inline
def cache_offsets(
    table_rows: tl.tensor,
    positions: tl.tensor,
    live: tl.tensor,
    block_stride: tl.tensor,
    BLOCK_SIZE: tl.constexpr,
    HEAD_DIM: tl.constexpr,
) -> tl.tensor:
    """Of head 0's keys in [blocks, kv_heads, 2, block_size, head_dim]: keys, then values."""
    positions = positions.to(tl.uint32)  # divides in one instruction
    blocks = tl.load(table_rows + positions // BLOCK_SIZE, mask=live, other=0)
    return blocks.to(tl.int64) * block_stride + (positions % BLOCK_SIZE * HEAD_DIM).to(tl.int64)


@inline
def _prepare_heads(
    places: tl.tensor,
    mask: tl.tensor,
    positions: tl.tensor,
    rotary: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    eps: tl.tensor,
    CENTER: tl.constexpr,
    HALF: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Load both halves of each head, norm them, and turn them."""
    dims = tl.arange(0, places.shape[1])
    low = tl.load(places, mask=mask, other=0.0)
    high = tl.load(places + HALF, mask=mask, other=0.0)
    if weight is not None:
        if CENTER:
            mean = (tl.sum(low + high, 1) / (2 * HALF))[:, None]
            low, high = tl.where(mask, low - mean, 0.0), tl.where(mask, high - mean, 0.0)
        scale = 1.0 / tl.sqrt_rn(tl.sum(low * low + high * high, 1) / (2 * HALF) + eps)
        low = rescale(low, scale, weight, bias, dims, HALF)
        high = rescale(high, scale, weight, bias, HALF + dims, 2 * HALF)
    if rotary is not None:
        angles = rotary + positions.to(tl.int64)[:, None] * (2 * HALF) + dims[None, :]
        cos = tl.load(angles, mask=mask, other=0.0)
        sin = tl.load(angles + HALF, mask=mask, other=0.0)
        low, high = low * cos - high * sin, high * cos + low * sin
    return low, high


@kernel()
def _store_kv(
    qkv: tl.tensor,
    cache: tl.tensor,
    block_table: tl.tensor,
    slots: tl.tensor,
    row_positions: tl.tensor,
    rotary: tl.tensor,
    count: tl.tensor,
    limit: tl.tensor,
    num_query_programs: tl.tensor,
    num_heads: tl.tensor,
    num_kv_heads: tl.tensor,
    qkv_stride: tl.tensor,
    table_stride: tl.tensor,
    q_weight: tl.tensor,
    q_bias: tl.tensor,
    q_eps: tl.tensor,
    Q_CENTER: tl.constexpr,
    k_weight: tl.tensor,
    k_bias: tl.tensor,
    k_eps: tl.tensor,
    K_CENTER: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    HALF: tl.constexpr,
    PADDED_HALF: tl.constexpr,
) -> None:
    """The first programs take query heads, and the others a key head with its value head."""
    is_query = tl.program_id(0) < num_query_programs
    pairs = (tl.program_id(0) - tl.where(is_query, 0, num_query_programs)) * HEADS
    pairs += tl.arange(0, HEADS)
    heads_per_row = tl.where(is_query, num_heads, num_kv_heads)
    rows, heads = pairs // heads_per_row, pairs % heads_per_row
    live = rows < live_rows(count, limit)
    positions = tl.load(row_positions + rows, mask=live, other=0)
    dims = tl.arange(0, PADDED_HALF)[None, :]
    mask = live[:, None] & (dims < HALF)
    places = qkv + (rows.to(tl.int64) * qkv_stride + heads * (2 * HALF))[:, None] + dims
    if is_query:
        low, high = _prepare_heads(
            places, mask, positions, rotary, q_weight, q_bias, q_eps, Q_CENTER, HALF
        )
        tl.store(places, low, mask=mask)
        tl.store(places + HALF, high, mask=mask)
    else:
        DTYPE: tl.constexpr = cache.dtype.element_ty
        places += num_heads * (2 * HALF)
        low, high = _prepare_heads(
            places, mask, positions, rotary, k_weight, k_bias, k_eps, K_CENTER, HALF
        )
        places += num_kv_heads * (2 * HALF)
        v_low = widen(narrow(tl.load(places, mask=mask, other=0.0), DTYPE))
        v_high = widen(narrow(tl.load(places + HALF, mask=mask, other=0.0), DTYPE))
        # Earlier rows of a chunk multiply this value by 0, which must give 0 as it does in decode.
        # So a value that is not finite moves its fault to the key, which only later rows see.
        finite = (tl.abs(v_low) < INFINITY) & (tl.abs(v_high) < INFINITY)
        finite = (tl.min(finite.to(tl.int32), 1) == 1)[:, None]
        table_rows = block_table + tl.load(slots + rows, mask=live).to(tl.int64) * table_stride
        HEAD_SIZE: tl.constexpr = 2 * BLOCK_SIZE * 2 * HALF
        stride = num_kv_heads * HEAD_SIZE
        at = cache_offsets(table_rows, positions, live, stride, BLOCK_SIZE, 2 * HALF)
        keys = cache + (at + heads * HEAD_SIZE)[:, None] + dims
        values = keys + HEAD_SIZE // 2
        tl.store(keys, narrow(tl.where(finite, low, float("nan")), DTYPE), mask=mask)
        tl.store(keys + HALF, narrow(high, DTYPE), mask=mask)
        tl.store(values, narrow(tl.where(finite, v_low, 0.0), DTYPE), mask=mask)
        tl.store(values + HALF, narrow(tl.where(finite, v_high, 0.0), DTYPE), mask=mask)


class CacheOps(Ops):
    def kv_block_bytes(self, num_layers: int, block_size: int, heads: Attention) -> int:
        elements = 2 * num_layers * heads.num_kv_heads * block_size * heads.head_dim
        return elements * NUMPY_TYPES[self.dtype].itemsize

    def kv_caches(
        self, num_layers: int, num_blocks: int, block_size: int, heads: Attention
    ) -> Sequence[Tensor]:
        shape = (num_blocks, heads.num_kv_heads, 2, block_size, heads.head_dim)
        return [self.zeros(shape, self.dtype) for _ in range(num_layers)]

    def store_kv(
        self,
        qkv: Tensor,
        cache: Tensor,
        block_table: Tensor,
        batch: AnyBatch,
        heads: Attention,
        *,
        rotary: Tensor | None = None,
        q_norm: Norm | None = None,
        k_norm: Norm | None = None,
    ) -> None:
        extent = self._extent(batch.rows, qkv)
        changes_queries = rotary is not None or q_norm is not None
        for_queries = ceil_div(extent.limit * heads.num_heads, HEADS.value) * changes_queries
        for_keys = ceil_div(extent.limit * heads.num_kv_heads, HEADS.value)
        self._launch(
            _store_kv,
            (for_queries + for_keys,),
            *(qkv, cache, block_table, batch.slots, batch.positions, rotary, *extent),
            *(for_queries, heads.num_heads, heads.num_kv_heads),
            *(qkv.stride(0), block_table.stride(0), *_unpack(q_norm), *_unpack(k_norm)),
            BLOCK_SIZE=cache.shape[3],
            HALF=heads.head_dim // 2,
            PADDED_HALF=power_of_two(heads.head_dim // 2),
            num_warps=8,
        )


def _unpack(norm: Norm | None) -> tuple[Any, Any, float, bool]:
    if norm is None:
        return None, None, 0.0, False
    return norm.weight, norm.bias, float(norm.eps), norm.kind == "layer"
