"""The paged KV cache, rotary embeddings, and the kernel that norms, rotates and stores heads.

All of it is float32 until keys and values are rounded into the cache. A pair (a, b) turns into
fma(a, cos, -(b * sin)) and fma(b, cos, a * sin), as on the CPU.
"""

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl

from samebit.kernels.interface import Attention, Norm
from samebit.kernels.triton import int8_cache, norms
from samebit.kernels.triton.language import INFINITY, inline, kernel, live_rows, narrow, widen
from samebit.kernels.triton.launcher import AnyBatch, Launcher, Tensor, ceil_div
from samebit.kernels.triton.norms import mean_and_scale, rescale

HEADS = tl.constexpr(16)  # (row, head) pairs in a program
LATENTS = tl.constexpr(4)  # rows in a program


@inline
def cache_offsets(
    table_rows: tl.tensor,
    positions: tl.tensor,
    live: tl.tensor,
    block_stride: tl.tensor,
    BLOCK_SIZE: tl.constexpr,
    HEAD_DIM: tl.constexpr,
) -> tl.tensor:
    """Returns where head 0's keys are in [blocks, kv_heads, keys or values, block_size, dim]."""
    positions = positions.to(tl.uint32)  # divides in one instruction
    blocks = tl.load(table_rows + positions // BLOCK_SIZE, mask=live, other=0)
    return blocks.to(tl.int64) * block_stride + (positions % BLOCK_SIZE * HEAD_DIM).to(tl.int64)


@inline
def _pair_dims(
    HALF: tl.constexpr, TURNED: tl.constexpr, INTERLEAVED: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """Returns both indices of a head's HALF pairs, and a mask. The first TURNED pairs rotate."""
    pairs = tl.arange(0, triton.next_power_of_2(HALF))[None, :]
    if INTERLEAVED:
        low, high = 2 * pairs, 2 * pairs + 1
    elif TURNED == 0 or TURNED == HALF:
        low, high = pairs, pairs + HALF
    else:
        low = tl.where(pairs < TURNED, pairs, pairs + TURNED)
        high = tl.where(pairs < TURNED, pairs + TURNED, pairs + HALF)
    return low, high, pairs < HALF


@inline
def _load_heads(
    starts: tl.tensor,
    live: tl.tensor,
    dims: tl.tuple,
    weight: tl.tensor,
    bias: tl.tensor,
    eps: tl.tensor,
    CENTER: tl.constexpr,
    HALF: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Returns both elements of each pair, after the head's norm if there is a `weight`."""
    low = tl.load(starts + dims[0], mask=live & dims[2], other=0.0)
    high = tl.load(starts + dims[1], mask=live & dims[2], other=0.0)
    if weight is not None:
        mean, scale = mean_and_scale(starts, live, eps, 2 * HALF, CENTER)
        low = rescale(low, mean, scale, weight, bias, dims[0], dims[2])
        high = rescale(high, mean, scale, weight, bias, dims[1], dims[2])
    return low, high


@inline
def _turn(
    low: tl.tensor, high: tl.tensor, rotary: tl.tensor, positions: tl.tensor, TURNED: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    if rotary is not None:
        pairs = tl.arange(0, low.shape[1])[None, :]
        angles, turns = rotary + positions.to(tl.int64) * (2 * TURNED) + pairs, pairs < TURNED
        cos, sin = tl.load(angles, mask=turns), tl.load(angles + TURNED, mask=turns)
        new_low = tl.where(turns, tl.fma(low, cos, high * (sin * -1.0)), low)
        low, high = new_low, tl.where(turns, tl.fma(high, cos, low * sin), high)
    return low, high


@inline
def _store_heads(
    starts: tl.tensor, live: tl.tensor, dims: tl.tuple, low: tl.tensor, high: tl.tensor
) -> None:
    tl.store(starts + dims[0], narrow(low, starts.dtype.element_ty), mask=live & dims[2])
    tl.store(starts + dims[1], narrow(high, starts.dtype.element_ty), mask=live & dims[2])


@kernel("out", "x", "rotary", "out_stride", "x_stride")
def _rotate(
    out: tl.tensor,
    x: tl.tensor,
    rotary: tl.tensor,
    row_positions: tl.tensor,
    count: tl.tensor,
    limit: tl.tensor,
    num_heads: tl.tensor,
    out_stride: tl.tensor,
    x_stride: tl.tensor,
    HALF: tl.constexpr,
    TURNED: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    BY_ROW: tl.constexpr,
) -> None:
    numbers = (tl.program_id(0) * HEADS + tl.arange(0, HEADS))[:, None]
    rows, columns = (numbers // num_heads).to(tl.int64), numbers % num_heads * (2 * HALF)
    live = rows < live_rows(count, limit)
    dims = _pair_dims(HALF, TURNED, INTERLEAVED)
    low, high = _load_heads(x + rows * x_stride + columns, live, dims, None, None, 0.0, False, HALF)
    places = tl.where(live, rows, 0) if BY_ROW else tl.load(row_positions + rows, live, other=0)
    low, high = _turn(low, high, rotary, places, TURNED)
    tl.debug_barrier()  # `out` may be `x`
    _store_heads(out + rows * out_stride + columns, live, dims, low, high)


@kernel("qkv", "cache", "rotary", "qkv_stride")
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
    v_weight: tl.tensor,
    v_bias: tl.tensor,
    v_eps: tl.tensor,
    V_CENTER: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    HALF: tl.constexpr,
    TURNED: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    BY_ROW: tl.constexpr,
) -> None:
    """The first programs take query heads, and the others a key head with its value head."""
    is_query = tl.program_id(0) < num_query_programs
    numbers = (tl.program_id(0) - tl.where(is_query, 0, num_query_programs)) * HEADS
    numbers += tl.arange(0, HEADS)[:, None]
    heads_per_row = tl.where(is_query, num_heads, num_kv_heads)
    rows, heads = numbers // heads_per_row, numbers % heads_per_row
    live = rows < live_rows(count, limit)
    positions = tl.load(row_positions + rows, mask=live, other=0)
    places = tl.where(live, rows, 0) if BY_ROW else positions
    dims = _pair_dims(HALF, TURNED, INTERLEAVED)
    starts = qkv + rows.to(tl.int64) * qkv_stride + heads * (2 * HALF)
    if is_query:
        low, high = _load_heads(starts, live, dims, q_weight, q_bias, q_eps, Q_CENTER, HALF)
        low, high = _turn(low, high, rotary, places, TURNED)
        tl.debug_barrier()  # every warp has read its heads
        _store_heads(starts, live, dims, low, high)
    else:
        DTYPE: tl.constexpr = cache.dtype.element_ty
        starts += num_heads * (2 * HALF)
        low, high = _load_heads(starts, live, dims, k_weight, k_bias, k_eps, K_CENTER, HALF)
        low, high = _turn(low, high, rotary, places, TURNED)
        starts += num_kv_heads * (2 * HALF)
        v_low, v_high = _load_heads(starts, live, dims, v_weight, v_bias, v_eps, V_CENTER, HALF)
        v_low, v_high = widen(narrow(v_low, DTYPE)), widen(narrow(v_high, DTYPE))
        # Earlier rows of a chunk multiply this value by 0, which must give 0 as it does in decode.
        # So a value that is not finite moves its fault to the key, which only later rows see.
        finite = (tl.abs(v_low) < INFINITY) & (tl.abs(v_high) < INFINITY)
        finite = tl.min(tl.where(dims[2], finite, True).to(tl.int32), 1, keep_dims=True) == 1
        table_rows = block_table + tl.load(slots + rows, mask=live).to(tl.int64) * table_stride
        HEAD_SIZE: tl.constexpr = 2 * BLOCK_SIZE * 2 * HALF
        stride = num_kv_heads * HEAD_SIZE
        keys = cache + heads * HEAD_SIZE
        keys += cache_offsets(table_rows, positions, live, stride, BLOCK_SIZE, 2 * HALF)
        _store_heads(keys, live, dims, tl.where(finite, low, float("nan")), high)
        v_low, v_high = tl.where(finite, v_low, 0.0), tl.where(finite, v_high, 0.0)
        _store_heads(keys + HEAD_SIZE // 2, live, dims, v_low, v_high)


@kernel("x", "cache", "x_stride")
def _store_latent(
    x: tl.tensor,
    cache: tl.tensor,
    block_table: tl.tensor,
    slots: tl.tensor,
    row_positions: tl.tensor,
    count: tl.tensor,
    limit: tl.tensor,
    x_stride: tl.tensor,
    table_stride: tl.tensor,
    BLOCK_SIZE: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """The cache is [blocks, 1, 1, block_size, WIDTH]: the latent, then the rotary key."""
    rows = (tl.program_id(0).to(tl.int64) * LATENTS + tl.arange(0, LATENTS))[:, None]
    dims = tl.arange(0, triton.next_power_of_2(WIDTH))[None, :]
    live = rows < live_rows(count, limit)
    mask = live & (dims < WIDTH)
    values = tl.load(x + rows * x_stride + dims, mask=mask, other=0.0)
    values = widen(narrow(values, cache.dtype.element_ty))
    # As in `_store_kv`. The latent is the value too, so its fault moves to the rotary key.
    finite = (tl.abs(values) < INFINITY) | (dims >= HEAD_DIM)
    finite = tl.min(finite.to(tl.int32), 1, keep_dims=True) == 1
    values = tl.where(finite, values, tl.where(dims < HEAD_DIM, 0.0, float("nan")))
    table_rows = block_table + tl.load(slots + rows, mask=live).to(tl.int64) * table_stride
    positions = tl.load(row_positions + rows, mask=live, other=0)
    cache += cache_offsets(table_rows, positions, live, BLOCK_SIZE * WIDTH, BLOCK_SIZE, WIDTH)
    tl.store(cache + dims, narrow(values, cache.dtype.element_ty), mask=mask)


def kv_block_bytes(launcher: Launcher, num_layers: int, block_size: int, heads: Attention) -> int:
    if heads.int8:
        return num_layers * block_size * 2 * heads.num_kv_heads * int8_cache.row_bytes(heads)
    return num_layers * block_size * heads.kv_bytes(launcher.dtype)


def kv_caches(
    launcher: Launcher, num_layers: int, num_blocks: int, block_size: int, heads: Attention
) -> Sequence[Tensor]:
    shape = (num_blocks, heads.num_kv_heads, 2, block_size, heads.head_dim)
    if heads.int8:
        words = (*shape[:-1], int8_cache.row_bytes(heads) // 4)
        return [launcher.zeros(words, "int32").view(torch.int8) for _ in range(num_layers)]
    if heads.rope_dim:
        shape = (num_blocks, 1, 1, block_size, heads.kv_width)
    return [launcher.zeros(shape, launcher.dtype) for _ in range(num_layers)]


def rotate(
    launcher: Launcher,
    out: Tensor,
    x: Tensor,
    rotary: Tensor,
    batch: AnyBatch,
    head_dim: int,
    *,
    interleaved: bool = False,
    by_row: bool = False,
) -> None:
    extent, num_heads = launcher.extent(batch.rows, out), x.shape[1] // head_dim
    launcher.launch(
        _rotate,
        (ceil_div(extent.limit * num_heads, HEADS.value),),
        *(out, x, rotary, batch.positions, *extent, num_heads, out.stride(0), x.stride(0)),
        **_head_options(head_dim, rotary, interleaved, by_row),
    )


def store_kv(
    launcher: Launcher,
    qkv: Tensor,
    cache: Tensor,
    block_table: Tensor,
    batch: AnyBatch,
    heads: Attention,
    *,
    rotary: Tensor | None = None,
    interleaved: bool = False,
    by_row: bool = False,
    q_norm: Norm | None = None,
    k_norm: Norm | None = None,
    v_norm: Norm | None = None,
    key_shift: Tensor | None = None,
) -> None:
    if heads.int8:
        parts = qkv.split([heads.query_width, *[heads.kv_width // 2] * 2], dim=1)
        for part, norm in zip(parts, (q_norm, k_norm, v_norm), strict=True):
            if norm is not None:
                norms.norm(launcher, part, part, norm, batch.rows)
        if rotary is not None:
            turned = qkv[:, : -heads.kv_width // 2]
            order = dict(interleaved=interleaved, by_row=by_row)
            rotate(launcher, turned, turned, rotary, batch, heads.head_dim, **order)
        int8_cache.store_codes(launcher, qkv, cache, block_table, batch, heads, key_shift)
        return
    extent = launcher.extent(batch.rows, qkv)
    if heads.rope_dim:
        launcher.launch(
            _store_latent,
            (ceil_div(extent.limit, LATENTS.value),),
            *(qkv[:, heads.query_width :], cache, block_table, batch.slots, batch.positions),
            *(*extent, qkv.stride(0), block_table.stride(0)),
            BLOCK_SIZE=cache.shape[3],
            HEAD_DIM=heads.head_dim,
            WIDTH=heads.kv_width,
        )
        return
    changes_queries = rotary is not None or q_norm is not None
    for_queries = ceil_div(extent.limit * heads.num_heads, HEADS.value) * changes_queries
    for_keys = ceil_div(extent.limit * heads.num_kv_heads, HEADS.value)
    launcher.launch(
        _store_kv,
        (for_queries + for_keys,),
        *(qkv, cache, block_table, batch.slots, batch.positions, rotary, *extent),
        *(for_queries, heads.num_heads, heads.num_kv_heads),
        *(qkv.stride(0), block_table.stride(0)),
        *(*_unpack(q_norm), *_unpack(k_norm), *_unpack(v_norm)),
        BLOCK_SIZE=cache.shape[3],
        **_head_options(heads.head_dim, rotary, interleaved, by_row),
    )


def _head_options(
    head_dim: int, rotary: Tensor | None, interleaved: bool, by_row: bool
) -> dict[str, int]:
    turned = 0 if rotary is None else rotary.shape[1] // 2
    return dict(
        HALF=head_dim // 2, TURNED=turned, INTERLEAVED=interleaved, BY_ROW=by_row, num_warps=8
    )


def _unpack(norm: Norm | None) -> tuple[Any, Any, float, bool]:
    if norm is None:
        return None, None, 0.0, False
    return norm.weight, norm.bias, float(norm.eps), norm.kind == "layer"
