"""Attention. Prefill and decode run the same binary; encoders run the same source.

`reference/gpu_attention.py` defines the bits, or for float32 the CPU does, or for the 8-bit cache
`reference/int8_attention.py`. All fold segments from left to right, so it does not matter whether
one program made them all or each had its own.

A program's rows are (token, query head) pairs of one chunk and one KV head, so that a group's heads
share every load of keys and values. In latent attention all heads are one group.
"""

import math
from typing import Any

import torch
import triton.language as tl

from samebit.kernels.interface import Attention
from samebit.kernels.triton.int8_softmax import attend_int8_segment, encode_queries
from samebit.kernels.triton.language import inline, kernel, live_rows, narrow
from samebit.kernels.triton.launcher import AnyBatch, Launcher, Tensor, ceil_div, power_of_two
from samebit.kernels.triton.softmax import NO_SCORE, SEGMENT, attend_segment, fold, output
from samebit.kernels.triton.tiles import attention_tiles, int8_attention_tiles

NO_WINDOW = 1 << 30
# A step with fewer programs than this spreads its segments over twice as many or more.
ENOUGH_PROGRAMS = 320
# So does a step of up to this many rows if a context is long, as all would wait for that one.
MAX_LOPSIDED_ROWS = 512


@inline
def _find_chunk(
    header: tl.tensor,
    first_rows: tl.tensor,
    tile: tl.tensor,
    group: tl.tensor,
    ROWS: tl.constexpr,
) -> tl.tensor:
    """Returns the tile's chunk. Chunk i's first tile is `first_rows[i] * group // ROWS + i`."""
    num_chunks = tl.load(header + 1)
    chunk = tl.full((), -1, tl.int32)
    for start in range(0, num_chunks, 256):
        chunks = start + tl.arange(0, 256)
        first_tiles = (
            tl.load(first_rows + chunks, mask=chunks < num_chunks) * group // ROWS + chunks
        )
        chunk += tl.sum(((chunks < num_chunks) & (first_tiles <= tile)).to(tl.int32))
    return chunk


@inline
def _shared_segments(header: tl.tensor, num_pieces: tl.tensor) -> tl.tensor:
    """Returns the last segment n of piece 0, when a head has room for only `num_pieces` states.

    Piece 0 is the fold of segments 0 to n, and piece i is segment n + i. Work that is not split
    has `num_pieces` 0, and is all piece 0.
    """
    num_segments = (tl.load(header + 2) + SEGMENT - 1) // SEGMENT
    return tl.maximum(num_segments - num_pieces, 0)


@inline
def _pair_offsets(
    pairs: tl.tensor, token_stride: tl.tensor, head_stride: tl.tensor, group: tl.tensor
) -> tl.tensor:
    return ((pairs // group).to(tl.int64) * token_stride + pairs % group * head_stride)[:, None]


def _attend(
    out: tl.tensor,
    q: tl.tensor,
    keys: tl.tensor,
    block_table: tl.tensor,
    position_bias: tl.tensor,
    sinks: tl.tensor,
    ahead: tl.tensor,
    pieces: tl.tensor,
    count: tl.tensor,
    limit: tl.tensor,
    first_rows: tl.tensor,
    slots: tl.tensor,
    row_positions: tl.tensor,
    num_pieces: tl.tensor,
    num_heads: tl.tensor,
    num_kv_heads: tl.tensor,
    window: tl.tensor,
    reach: tl.tensor,
    scale: tl.tensor,
    soft_cap: tl.tensor,
    out_stride: tl.tensor,
    q_stride: tl.tensor,
    table_stride: tl.tensor,
    BLOCK_SIZE: tl.constexpr,
    CACHE_ROW: tl.constexpr,
    GUARD: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    ROPE_DIM: tl.constexpr,
    ROPE_DIMS: tl.constexpr,
    KEY_DIMS: tl.constexpr,
    VALUE_DIMS: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """Without a `block_table` this is an encoder, whose keys and values are rows like `q`'s.

    `count` starts the batch's header. `table_stride` is that of whichever table is given.
    """
    DTYPE: tl.constexpr = keys.dtype.element_ty
    # Ranks divide a latent's group, and no binary may follow their number.
    group = num_heads if ROPE_DIM else GROUP
    if live_rows(count, limit) == 0:
        return
    # A chunk's last tiles see the most, so they start first.
    tile = tl.num_programs(0) - 1 - tl.program_id(0)
    chunk = _find_chunk(count, first_rows, tile, group, ROWS)
    first_row = tl.load(first_rows + chunk)
    num_tokens = tl.load(first_rows + chunk + 1) - first_row
    first_pair = (tile - first_row * group // ROWS - chunk) * ROWS
    if first_pair >= num_tokens * group:
        return

    kv_head = tl.program_id(1) % num_kv_heads
    pairs = first_pair + tl.arange(0, ROWS)
    q += first_row.to(tl.int64) * q_stride + kv_head * (group * HEAD_DIM)
    key_dims = tl.arange(0, KEY_DIMS)[None, :]
    value_dims = (tl.program_id(1) // num_kv_heads * VALUE_DIMS + tl.arange(0, VALUE_DIMS))[None, :]
    if VALUE_DIMS == KEY_DIMS:
        value_dims = key_dims
    q_places = q + _pair_offsets(pairs, q_stride, HEAD_DIM, group) + key_dims
    real = (pairs < num_tokens * group)[:, None]
    queries = tl.load(q_places, mask=real & (key_dims < HEAD_DIM), other=0.0)
    if tl.int8 == DTYPE:
        queries, factors = encode_queries(queries, scale, soft_cap, HEAD_DIM)
    else:
        queries, factors = narrow(queries, DTYPE), scale
    rope_queries = None
    if ROPE_DIM:
        rope_dims = tl.arange(0, ROPE_DIMS)[None, :]
        ropes = q + group * HEAD_DIM + _pair_offsets(pairs, q_stride, ROPE_DIM, group) + rope_dims
        rope_queries = narrow(tl.load(ropes, mask=real & (rope_dims < ROPE_DIM), other=0.0), DTYPE)

    # Some row of this program sees each position from `begin` to `end`, and none sees any other.
    # A row at position `own` sees the `span` positions up to `last_seen`.
    start = 0 if block_table is None else tl.load(row_positions + first_row)
    own = start + pairs // group
    begin = tl.maximum(start + first_pair // group - window + 1, 0)
    end = start + tl.minimum((first_pair + ROWS - 1) // group + 1, num_tokens)
    if block_table is None:
        keys += first_row.to(tl.int64) * q_stride + kv_head * HEAD_DIM
        stride, to_values = q_stride, num_kv_heads * HEAD_DIM
        end = tl.minimum(end + window - 1, num_tokens)
        last_seen = tl.minimum(own + window, num_tokens) - 1
        span = tl.maximum(last_seen - own + window, 0)[:, None]
    else:
        keys += kv_head * (2 * BLOCK_SIZE * CACHE_ROW)
        stride, to_values = num_kv_heads * (2 * BLOCK_SIZE * CACHE_ROW), BLOCK_SIZE * CACHE_ROW
        if ROPE_DIM:
            stride, to_values = BLOCK_SIZE * CACHE_ROW, 0
        last_seen, span = own, window
        if ahead is not None:
            later = tl.load(ahead + first_row + pairs // group, pairs < num_tokens * group, other=0)
            last_seen, span = own + later, (window + later)[:, None]
            end += tl.load(ahead + first_row + end - 1 - start)
        block_table += tl.load(slots + first_row).to(tl.int64) * table_stride
    if position_bias is not None:
        position_bias += (kv_head * group + pairs % group) * table_stride + reach
    context = (
        queries,
        keys,
        stride,
        to_values,
        value_dims,
        begin,
        end,
        own,
        last_seen,
        span,
        reach,
        factors,
    )
    SHAPE: tl.constexpr = (BLOCK_SIZE, HEAD_DIM, ROPE_DIM, GUARD)

    shared = _shared_segments(count, num_pieces)
    first_piece = tl.maximum(begin // SEGMENT - shared, 0) + tl.program_id(2)
    last_piece = tl.maximum((end - 1) // SEGMENT - shared, 0)
    for piece in tl.range(first_piece, last_piece + 1, tl.num_programs(2), disable_licm=True):
        first_segment = tl.where(piece == 0, begin // SEGMENT, shared + piece)
        last_segment = tl.minimum(shared + piece, (end - 1) // SEGMENT)
        total_max = tl.full((ROWS,), NO_SCORE, tl.float32)
        total_weight = tl.full((ROWS,), 0.0, tl.float32)
        total = tl.full((ROWS, VALUE_DIMS), 0.0, tl.float32)
        for segment in range(first_segment, last_segment + 1):
            if tl.int8 == DTYPE:
                state = attend_int8_segment(
                    segment, context, soft_cap, block_table, BLOCK_SIZE, HEAD_DIM, CACHE_ROW
                )
            else:
                state = attend_segment(
                    segment, context, rope_queries, soft_cap, block_table, position_bias, SHAPE
                )
            total_max, total_weight, total = fold((total_max, total_weight, total), state)

        # Adding 0 in a way that depends on `piece` keeps the addresses below from being computed
        # ahead of the loops, where they would take registers that the sums need.
        own_pairs = first_pair + tl.minimum(piece, 0) + tl.arange(0, ROWS)
        live = (own_pairs < num_tokens * group)[:, None]
        if num_pieces == 0:
            places = out + (first_row.to(tl.int64) * out_stride + kv_head * (group * HEAD_DIM))
            places += _pair_offsets(own_pairs, out_stride, HEAD_DIM, group) + value_dims
            own_sinks = None if sinks is None else sinks + kv_head * group + own_pairs % group
            whole = total_max, total_weight, total
            result = output(
                whole, own_sinks, out.dtype.element_ty, keys.dtype.element_ty == tl.float32
            )
            tl.store(places, result, mask=live & (value_dims < HEAD_DIM))
        else:
            head_size = num_pieces * (HEAD_DIM + 4)
            states = pieces + (first_row * num_kv_heads + kv_head) * group * head_size
            states += piece * (HEAD_DIM + 4)
            states += _pair_offsets(own_pairs, num_kv_heads * group * head_size, head_size, group)
            tl.store(states + value_dims, total, mask=live & (value_dims < HEAD_DIM))
            if tl.program_id(1) < num_kv_heads:
                tl.store(states + HEAD_DIM, total_max[:, None], mask=live)
                tl.store(states + HEAD_DIM + 1, total_weight[:, None], mask=live)


# Buffers are cut between heads. If those are multiples of 16 wide, every cut is aligned alike;
# if not, alignment would follow the number of ranks, and so no binary may follow it.
_attend_aligned = kernel("out", "q", "keys", "pieces", "out_stride", "q_stride")(_attend)
_attend_unaligned = kernel()(_attend)


@kernel()
def _fold_pieces(
    out: tl.tensor,
    pieces: tl.tensor,
    sinks: tl.tensor,
    ahead: tl.tensor,
    count: tl.tensor,
    limit: tl.tensor,
    row_positions: tl.tensor,
    num_pieces: tl.tensor,
    num_heads: tl.tensor,
    window: tl.tensor,
    out_stride: tl.tensor,
    HEAD_DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    HEADS: tl.constexpr,
    FLOAT32: tl.constexpr,
) -> None:
    """`pieces` is [rows, heads, num_pieces, HEAD_DIM + 4]: mixed values, maximum, total weight."""
    row = tl.program_id(0)
    if row >= live_rows(count, limit):
        return
    position = tl.load(row_positions + row)
    shared = _shared_segments(count, num_pieces)
    first_piece = tl.maximum(tl.maximum(position - window + 1, 0) // SEGMENT - shared, 0)
    last_seen = position if ahead is None else position + tl.load(ahead + row)
    last_piece = tl.maximum(last_seen // SEGMENT - shared, 0)
    heads = tl.program_id(1) * HEADS + tl.arange(0, HEADS)
    dims = tl.arange(0, PADDED_DIM)[None, :]
    live = heads < num_heads
    mask = live[:, None] & (dims < HEAD_DIM)
    total_max = tl.full((HEADS,), NO_SCORE, tl.float32)
    total_weight = tl.full((HEADS,), 0.0, tl.float32)
    total = tl.full((HEADS, PADDED_DIM), 0.0, tl.float32)
    for piece in tl.range(first_piece, last_piece + 1, num_stages=4):
        states = pieces + ((row * num_heads + heads) * num_pieces + piece) * (HEAD_DIM + 4)
        state = (
            tl.load(states + HEAD_DIM, mask=live, other=0.0),
            tl.load(states + HEAD_DIM + 1, mask=live, other=0.0),
            tl.load(states[:, None] + dims, mask=mask, other=0.0),
        )
        total_max, total_weight, total = fold((total_max, total_weight, total), state)
    places = out + row.to(tl.int64) * out_stride + heads[:, None] * HEAD_DIM + dims
    own_sinks = None if sinks is None else sinks + heads % num_heads
    result = output((total_max, total_weight, total), own_sinks, out.dtype.element_ty, FLOAT32)
    tl.store(places, result, mask=mask)


def attention(
    launcher: Launcher,
    out: Tensor,
    q: Tensor,
    cache: Tensor,
    block_table: Tensor,
    batch: AnyBatch,
    heads: Attention,
    *,
    sinks: Tensor | None = None,
    ahead: Tensor | None = None,
    num_pieces: int | None = None,
    unrounded: Tensor | None = None,
) -> None:
    """`num_pieces` overrides the choice by the step's size, for checks that it changes no bit.

    With one piece or more, the result may go to float32 `unrounded` in place of `out`.
    """
    extent = launcher.extent(batch.rows, out)
    if extent.limit == 0 or heads.num_heads == 0:
        return
    programs = math.prod(_grid(launcher, batch, heads))
    if num_pieces is None:
        max_segments = ceil_div(block_table.shape[1] * cache.shape[3], SEGMENT.value)
        piece_bytes = 4 * extent.limit * heads.num_heads * (heads.head_dim + 4)
        most = min(max_segments, launcher.device.scratch_bytes // piece_bytes)
        lopsided = batch.rows.has_long_context and extent.limit <= MAX_LOPSIDED_ROWS
        num_pieces = most if most > 1 and (lopsided or programs < ENOUGH_PROGRAMS) else 0
    if num_pieces == 0:
        _launch_attend(launcher, out, q, cache, batch, heads, block_table, None, sinks, ahead)
        return
    spread = min(num_pieces, max(ceil_div(2 * ENOUGH_PROGRAMS, programs), 4))
    _launch_attend(
        launcher, out, q, cache, batch, heads, block_table, None, sinks, ahead, num_pieces, spread
    )
    out = out if unrounded is None else unrounded
    launcher.launch(
        _fold_pieces,
        (extent.limit, ceil_div(heads.num_heads, 4)),
        *(out, launcher.scratch.view(torch.float32), sinks, ahead, *extent, batch.positions),
        *(num_pieces, heads.num_heads, _window(heads), out.stride(0)),
        HEAD_DIM=heads.head_dim,
        PADDED_DIM=power_of_two(heads.head_dim),
        HEADS=4,
        FLOAT32=cache.dtype == torch.float32,
    )


def encoder_attention(
    launcher: Launcher,
    out: Tensor,
    qkv: Tensor,
    batch: AnyBatch,
    heads: Attention,
    *,
    position_bias: Tensor | None = None,
) -> None:
    if launcher.extent(batch.rows, out).limit == 0 or heads.num_heads == 0:
        return
    keys = qkv[:, heads.num_heads * heads.head_dim :]
    _launch_attend(launcher, out, qkv, keys, batch, heads, None, position_bias)


def _tiles(launcher: Launcher, heads: Attention) -> dict[str, int]:
    if heads.int8:
        return int8_attention_tiles(heads.head_dim)
    return attention_tiles(launcher.device.capability, launcher.dtype, heads.head_dim)


def _grid(launcher: Launcher, batch: AnyBatch, heads: Attention) -> tuple[int, int]:
    tiles = _tiles(launcher, heads)
    pairs = batch.rows.bucket * (heads.num_heads // heads.num_kv_heads)
    value_parts = ceil_div(heads.head_dim, tiles["VALUE_DIMS"])
    return pairs // tiles["ROWS"] + batch.chunk_limit, heads.num_kv_heads * value_parts


def _launch_attend(
    launcher: Launcher,
    out: Tensor,
    q: Tensor,
    keys: Tensor,
    batch: AnyBatch,
    heads: Attention,
    block_table: Any,
    position_bias: Any = None,
    sinks: Any = None,
    ahead: Any = None,
    num_pieces: int = 0,
    spread: int = 1,
) -> None:
    paged = block_table is not None
    table = block_table if paged else position_bias
    launcher.launch(
        _attend_aligned if heads.head_dim % 16 == heads.rope_dim % 16 == 0 else _attend_unaligned,
        (*_grid(launcher, batch, heads), spread),
        *(out, q, keys, block_table, position_bias, sinks, ahead),
        launcher.scratch.view(torch.float32),
        *(*launcher.extent(batch.rows, out), batch.first_rows, batch.slots, batch.positions),
        *(num_pieces, heads.num_heads, heads.num_kv_heads, _window(heads)),
        0 if position_bias is None else position_bias.shape[1] // 2,
        *(float(heads.scale), heads.soft_cap and float(heads.soft_cap)),
        *(out.stride(0), q.stride(0), 0 if table is None else table.stride(0)),
        BLOCK_SIZE=keys.shape[3] if paged else 0,
        CACHE_ROW=keys.shape[4] if paged else 0,
        GUARD=not paged and heads.window is not None,
        GROUP=None if heads.rope_dim else heads.num_heads // heads.num_kv_heads,
        HEAD_DIM=heads.head_dim,
        ROPE_DIM=heads.rope_dim,
        ROPE_DIMS=max(power_of_two(heads.rope_dim), 16),
        **_tiles(launcher, heads),
    )


def _window(heads: Attention) -> int:
    return min(heads.window or NO_WINDOW, NO_WINDOW)
