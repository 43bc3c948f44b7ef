"""The 8-bit cache: its codes, its layout, and the kernel that stores them.

`reference/int8_attention.py` defines the bits. A cache is int8 [blocks, kv_heads, 2, block_size,
row bytes], and each slab holds a block's codes, then its float32 scales. A tensor core wants the
terms of a sum side by side, so keys are [position, dimension] and values [dimension, position].
"""

import triton.language as tl

from samebit.kernels.interface import Attention
from samebit.kernels.reference.int8_attention import hadamard_size
from samebit.kernels.triton.language import INFINITY, flush, inline, kernel, live_rows, multiply
from samebit.kernels.triton.launcher import AnyBatch, Launcher, Tensor, ceil_div, power_of_two


def row_bytes(heads: Attention) -> int:
    """Returns the bytes of one key or value: whole words of codes, and the scale."""
    return 4 * ceil_div(heads.head_dim, 4) + 4


@inline
def scales_in(
    slabs: tl.tensor, offsets: tl.tensor, BLOCK_SIZE: tl.constexpr, ROW_BYTES: tl.constexpr
) -> tl.tensor:
    """Returns where the scales are, of the positions at those offsets in their blocks."""
    return (slabs + BLOCK_SIZE * (ROW_BYTES - 4)).to(tl.pointer_type(tl.float32)) + offsets


@inline
def hadamard(x: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    """Rotates each SIZE elements of the rows of `x`."""
    dims = tl.broadcast_to(tl.arange(0, x.shape[1])[None, :], x.shape)
    for level in tl.static_range(SIZE.bit_length() - 1):
        signs = tl.where(dims >> level & 1 == 0, 1.0, -1.0)
        x = tl.fma(x, signs, tl.gather(x, dims ^ (1 << level), 1))
    return x


@inline
def codes_of(x: tl.tensor, MOST: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Returns each row's int32 codes, from -MOST to MOST, and its scale as [rows, 1]."""
    x = flush(x)
    largest = tl.max(tl.where(x == x, tl.abs(x), INFINITY), 1, keep_dims=True)
    scales = tl.where(largest < INFINITY, flush(tl.div_rn(largest, MOST)), float("nan"))
    rounded = multiply(x, tl.div_rn(MOST, largest)) + 1.5 * 2**23
    return tl.where(scales > 0.0, rounded - 1.5 * 2**23, 0.0).to(tl.int32), scales


@kernel("cache")
def _store_codes(
    cache: tl.tensor,
    x: tl.tensor,
    block_table: tl.tensor,
    slots: tl.tensor,
    row_positions: tl.tensor,
    key_shift: tl.tensor,
    count: tl.tensor,
    limit: tl.tensor,
    num_kv_heads: tl.tensor,
    x_stride: tl.tensor,
    table_stride: tl.tensor,
    BLOCK_SIZE: tl.constexpr,
    ROW_BYTES: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    DIMS: tl.constexpr,
    HADAMARD: tl.constexpr,
    HEADS: tl.constexpr,
) -> None:
    """A row of `x` is its keys, then its values. A program takes HEADS (row, head) pairs."""
    numbers = (tl.program_id(0) * HEADS + tl.arange(0, HEADS))[:, None]
    rows, heads = numbers // num_kv_heads, numbers % num_kv_heads
    dims, live = tl.arange(0, DIMS)[None, :], rows < live_rows(count, limit)
    mask, columns = live & (dims < HEAD_DIM), heads * HEAD_DIM + dims
    x += rows.to(tl.int64) * x_stride + columns
    keys = tl.load(x, mask=mask, other=0.0)
    if key_shift is not None:
        keys += tl.load(key_shift + columns, mask=mask, other=0.0)
    keys, key_scales = codes_of(hadamard(keys, HADAMARD), 127.0)
    values = tl.load(x + num_kv_heads * HEAD_DIM, mask=mask, other=0.0)
    values, value_scales = codes_of(values, 127.0)
    # Rows that cannot see this position multiply the value's scale by 0, so its NaN moves.
    key_scales = tl.where(value_scales == value_scales, key_scales, value_scales)
    value_scales = tl.where(value_scales == value_scales, value_scales, 0.0)

    positions = tl.load(row_positions + rows, mask=live, other=0)
    table_rows = block_table + tl.load(slots + rows, mask=live).to(tl.int64) * table_stride
    blocks = tl.load(table_rows + positions // BLOCK_SIZE, mask=live, other=0).to(tl.int64)
    SLAB: tl.constexpr = BLOCK_SIZE * ROW_BYTES
    slabs, offsets = cache + (blocks * num_kv_heads + heads) * (2 * SLAB), positions % BLOCK_SIZE
    tl.store(slabs + offsets * (ROW_BYTES - 4) + dims, keys.to(tl.int8), mask=mask)
    tl.store(scales_in(slabs, offsets, BLOCK_SIZE, ROW_BYTES), key_scales, mask=live)
    tl.store(slabs + SLAB + dims * BLOCK_SIZE + offsets, values.to(tl.int8), mask=mask)
    tl.store(scales_in(slabs + SLAB, offsets, BLOCK_SIZE, ROW_BYTES), value_scales, mask=live)


def store_codes(
    launcher: Launcher,
    qkv: Tensor,
    cache: Tensor,
    block_table: Tensor,
    batch: AnyBatch,
    heads: Attention,
    key_shift: Tensor | None,
) -> None:
    """Stores keys and values that have had their norms and their rotary."""
    extent, dims = launcher.extent(batch.rows, qkv), power_of_two(heads.head_dim)
    height = min(max(512 // dims, 1), 16)
    launcher.launch(
        _store_codes,
        (ceil_div(extent.limit * heads.num_kv_heads, height),),
        *(cache, qkv[:, heads.query_width :], block_table, batch.slots, batch.positions, key_shift),
        *(*extent, heads.num_kv_heads, qkv.stride(0), block_table.stride(0)),
        BLOCK_SIZE=cache.shape[3],
        ROW_BYTES=cache.shape[4],
        HEAD_DIM=heads.head_dim,
        DIMS=dims,
        HADAMARD=hadamard_size(heads.head_dim),
        HEADS=height,
    )
