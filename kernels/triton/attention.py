"""Attention. Prefill and decode run the same binary; encoders run the same source.

Order: positions are cut into segments of 512 and those into tiles, both anchored at position 0.
A segment is a running softmax over its tiles, from nothing. Segments are then folded left to right,
whether one program made them all or each had its own. A tile or a segment that a row cannot see
leaves its state exactly as it was. Queries and weights are rounded to the model's dtype for the two
products, and the output at the store; all else is float32.

A program's rows are (token, query head) pairs of one chunk and one KV head, so that a group's heads
share every load of keys and values.
"""

import math
from typing import Any

import torch
import triton.language as tl

from samebit.kernels.interface import Attention
from samebit.kernels.triton.batch import MAX_GRAPH_ROWS
from samebit.kernels.triton.kv_cache import cache_offsets
from samebit.kernels.triton.language import INFINITY, dot, inline, kernel, live_rows, narrow, tanh
from samebit.kernels.triton.ops import AnyBatch, Ops, Tensor, ceil_div, power_of_two

SEGMENT = tl.constexpr(512)
NO_SCORE = tl.constexpr(-3.0e38)  # finite, so that the difference of two is 0 and not NaN
LOG2_E = tl.constexpr(math.log2(math.e))
NO_WINDOW = 1 << 30
# A step with fewer programs than this spreads its segments over twice as many or more.
ENOUGH_PROGRAMS = 320


@inline
def _find_chunk(
    header: tl.tensor,
    first_rows: tl.tensor,
    tile: tl.tensor,
    GROUP: tl.constexpr,
    ROWS: tl.constexpr,
) -> tl.tensor:
    """Chunk i owns the tiles from `first_rows[i] * GROUP // ROWS + i`, which is always enough."""
    num_chunks = tl.load(header + 1)
    chunk = tl.full((), -1, tl.int32)
    for start in range(0, num_chunks, 256):
        chunks = start + tl.arange(0, 256)
        first_tiles = (
            tl.load(first_rows + chunks, mask=chunks < num_chunks) * GROUP // ROWS + chunks
        )
        chunk += tl.sum(((chunks < num_chunks) & (first_tiles <= tile)).to(tl.int32))
    return chunk


@inline
def _shared_segments(header: tl.tensor, num_pieces: tl.tensor) -> tl.tensor:
    """The scratch memory holds `num_pieces` states for a head, which may be too few.

    Piece 0 is the fold of segments 0 to the returned n, and piece i is segment n + i. Unsplit work
    has no scratch, and is all piece 0.
    """
    num_segments = (tl.load(header + 2) + SEGMENT - 1) // SEGMENT
    return tl.maximum(num_segments - num_pieces, 0)


@inline
def _pair_offsets(
    pairs: tl.tensor, token_stride: tl.tensor, head_stride: tl.tensor, GROUP: tl.constexpr
) -> tl.tensor:
    return ((pairs // GROUP).to(tl.int64) * token_stride + pairs % GROUP * head_stride)[:, None]


@inline
def _fold_scales(left_max: tl.tensor, right_max: tl.tensor) -> tuple[tl.tensor, ...]:
    new_max = tl.maximum(left_max, right_max)
    return new_max, tl.exp2(left_max - new_max), tl.exp2(right_max - new_max)


@inline
def _output(values: tl.tensor, weight: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    # Adding 0 turns -0 into +0: a zero's sign is all that an unseen tile can change.
    return narrow(values * (1.0 / weight) + 0.0, DTYPE)


@inline
def _attend_segment(
    segment: tl.tensor,
    queries: tl.tensor,
    context: tl.tuple,
    scale: tl.tensor,
    soft_cap: tl.tensor,
    block_table: tl.tensor,
    BLOCK_SIZE: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    TILE: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """Each row's best score in base 2, total weight, and weighted sum of values."""
    keys, stride, to_values, value_dims, begin, end, last_seen, window = context
    ROWS: tl.constexpr = queries.shape[0]
    key_dims = tl.arange(0, queries.shape[1])[None, :]
    best = tl.full((ROWS,), NO_SCORE, tl.float32)
    weight = tl.full((ROWS,), 0.0, tl.float32)
    mixed = tl.full((ROWS, value_dims.shape[1]), 0.0, tl.float32)
    segment_begin = tl.maximum(segment * SEGMENT, begin // TILE * TILE)
    for tile_start in range(segment_begin, tl.minimum((segment + 1) * SEGMENT, end), TILE):
        positions = tile_start + tl.arange(0, TILE)
        seen = (positions >= begin) & (positions < end)
        if block_table is None:
            at = positions.to(tl.int64) * stride
        else:
            at = cache_offsets(block_table, positions, seen, stride, BLOCK_SIZE, HEAD_DIM)
        tokens, seen = keys + at[:, None], seen[:, None]
        k = tl.load(tokens + key_dims, mask=seen & (key_dims < HEAD_DIM), other=0.0)
        v = tl.load(tokens + value_dims + to_values, mask=seen & (value_dims < HEAD_DIM), other=0.0)
        scores = dot(queries, tl.trans(k), tl.full((ROWS, TILE), 0.0, tl.float32))
        if soft_cap is None:
            scores *= scale * LOG2_E
        else:
            scores = tanh(scores * (scale / soft_cap)) * (soft_cap * LOG2_E)
        # As an unsigned number, a later position's age is beyond any window.
        ages = (last_seen - tile_start)[:, None] - tl.arange(0, TILE)[None, :]
        scores = tl.where(ages.to(tl.uint32) < window.to(tl.uint32), scores, -INFINITY)
        new_best = tl.maximum(best, tl.max(scores, 1))
        decay, weights = tl.exp2(best - new_best), tl.exp2(scores - new_best[:, None])
        best, weight = new_best, weight * decay + tl.sum(weights, 1)
        mixed = dot(narrow(weights, v.dtype), v, mixed * decay[:, None])
    return best, weight, mixed


def _attend(
    out: tl.tensor,
    q: tl.tensor,
    keys: tl.tensor,
    block_table: tl.tensor,
    pieces: tl.tensor,
    header: tl.tensor,
    first_rows: tl.tensor,
    slots: tl.tensor,
    row_positions: tl.tensor,
    num_pieces: tl.tensor,
    num_kv_heads: tl.tensor,
    window: tl.tensor,
    scale: tl.tensor,
    soft_cap: tl.tensor,
    out_stride: tl.tensor,
    q_stride: tl.tensor,
    table_stride: tl.tensor,
    BLOCK_SIZE: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    KEY_DIMS: tl.constexpr,
    VALUE_DIMS: tl.constexpr,
    ROWS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Without a `block_table` this is an encoder, whose keys and values are rows like `q`'s."""
    DTYPE: tl.constexpr = keys.dtype.element_ty
    # A chunk's last tiles see the most, so they start first.
    tile = tl.num_programs(0) - 1 - tl.program_id(0)
    chunk = _find_chunk(header, first_rows, tile, GROUP, ROWS)
    first_row = tl.load(first_rows + chunk)
    num_tokens = tl.load(first_rows + chunk + 1) - first_row
    first_pair = (tile - first_row * GROUP // ROWS - chunk) * ROWS
    if first_pair >= num_tokens * GROUP:
        return

    kv_head = tl.program_id(1) % num_kv_heads
    pairs = first_pair + tl.arange(0, ROWS)
    q += first_row.to(tl.int64) * q_stride + kv_head * (GROUP * HEAD_DIM)
    key_dims = tl.arange(0, KEY_DIMS)[None, :]
    value_dims = (tl.program_id(1) // num_kv_heads * VALUE_DIMS + tl.arange(0, VALUE_DIMS))[None, :]
    if VALUE_DIMS == KEY_DIMS:
        value_dims = key_dims
    q_places = q + _pair_offsets(pairs, q_stride, HEAD_DIM, GROUP) + key_dims
    mask = (pairs < num_tokens * GROUP)[:, None] & (key_dims < HEAD_DIM)
    queries = narrow(tl.load(q_places, mask=mask, other=0.0), DTYPE)

    # Some row of this program sees each position from `begin` to `end`, and none sees any other.
    if block_table is None:
        keys += first_row.to(tl.int64) * q_stride + kv_head * HEAD_DIM
        stride, to_values = q_stride, num_kv_heads * HEAD_DIM
        begin, end = 0, num_tokens
        last_seen = tl.full((ROWS,), 0, tl.int32) + num_tokens - 1
    else:
        keys += kv_head * (2 * BLOCK_SIZE * HEAD_DIM)
        stride, to_values = num_kv_heads * (2 * BLOCK_SIZE * HEAD_DIM), BLOCK_SIZE * HEAD_DIM
        start = tl.load(row_positions + first_row)
        begin = tl.maximum(start + first_pair // GROUP - window + 1, 0)
        end = start + tl.minimum((first_pair + ROWS - 1) // GROUP + 1, num_tokens)
        last_seen = start + pairs // GROUP
        block_table += tl.load(slots + first_row).to(tl.int64) * table_stride
    context = (keys, stride, to_values, value_dims, begin, end, last_seen, window)

    shared = _shared_segments(header, num_pieces)
    first_piece = tl.maximum(begin // SEGMENT - shared, 0) + tl.program_id(2)
    last_piece = tl.maximum((end - 1) // SEGMENT - shared, 0)
    for piece in tl.range(first_piece, last_piece + 1, tl.num_programs(2), disable_licm=True):
        first_segment = tl.where(piece == 0, begin // SEGMENT, shared + piece)
        last_segment = tl.minimum(shared + piece, (end - 1) // SEGMENT)
        total_max = tl.full((ROWS,), NO_SCORE, tl.float32)
        total_weight = tl.full((ROWS,), 0.0, tl.float32)
        total = tl.full((ROWS, VALUE_DIMS), 0.0, tl.float32)
        for segment in range(first_segment, last_segment + 1):
            best, weight, mixed = _attend_segment(
                segment, queries, context, scale, soft_cap, block_table, BLOCK_SIZE, HEAD_DIM, TILE
            )
            total_max, left, right = _fold_scales(total_max, best)
            total_weight = total_weight * left + weight * right
            total = total * left[:, None] + mixed * right[:, None]

        # Adding 0 in a way that depends on `piece` keeps the addresses below from being computed
        # ahead of the loops, where they would take registers that the sums need.
        own_pairs = first_pair + tl.minimum(piece, 0) + tl.arange(0, ROWS)
        live = (own_pairs < num_tokens * GROUP)[:, None]
        if num_pieces == 0:
            places = out + (first_row.to(tl.int64) * out_stride + kv_head * (GROUP * HEAD_DIM))
            places += _pair_offsets(own_pairs, out_stride, HEAD_DIM, GROUP) + value_dims
            result = _output(total, total_weight[:, None], DTYPE)
            tl.store(places, result, mask=live & (value_dims < HEAD_DIM))
        else:
            head_size = num_pieces * (HEAD_DIM + 4)
            states = pieces + (first_row * num_kv_heads + kv_head) * GROUP * head_size
            states += piece * (HEAD_DIM + 4)
            states += _pair_offsets(own_pairs, num_kv_heads * GROUP * head_size, head_size, GROUP)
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
    header: tl.tensor,
    limit: tl.tensor,
    row_positions: tl.tensor,
    num_pieces: tl.tensor,
    num_heads: tl.tensor,
    window: tl.tensor,
    out_stride: tl.tensor,
    HEAD_DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    HEADS: tl.constexpr,
) -> None:
    """`pieces` is [rows, heads, num_pieces, HEAD_DIM + 4]: mixed values, maximum, total weight."""
    row = tl.program_id(0)
    if row >= live_rows(header, limit):
        return
    position = tl.load(row_positions + row)
    shared = _shared_segments(header, num_pieces)
    first_piece = tl.maximum(tl.maximum(position - window + 1, 0) // SEGMENT - shared, 0)
    last_piece = tl.maximum(position // SEGMENT - shared, 0)
    heads = (tl.program_id(1) * HEADS + tl.arange(0, HEADS))[:, None]
    dims = tl.arange(0, PADDED_DIM)[None, :]
    live = heads < num_heads
    total_max = tl.full((HEADS, 1), NO_SCORE, tl.float32)
    total_weight = tl.full((HEADS, 1), 0.0, tl.float32)
    total = tl.full((HEADS, PADDED_DIM), 0.0, tl.float32)
    for piece in tl.range(first_piece, last_piece + 1, num_stages=4):
        states = pieces + ((row * num_heads + heads) * num_pieces + piece) * (HEAD_DIM + 4)
        mixed = tl.load(states + dims, mask=live & (dims < HEAD_DIM), other=0.0)
        best = tl.load(states + HEAD_DIM, mask=live, other=0.0)
        weight = tl.load(states + HEAD_DIM + 1, mask=live, other=0.0)
        total_max, left, right = _fold_scales(total_max, best)
        total_weight = total_weight * left + weight * right
        total = total * left + mixed * right
    places = out + row.to(tl.int64) * out_stride + heads * HEAD_DIM + dims
    result = _output(total, total_weight, out.dtype.element_ty)
    tl.store(places, result, mask=live & (dims < HEAD_DIM))


class AttentionOps(Ops):
    def attention(
        self,
        out: Tensor,
        q: Tensor,
        cache: Tensor,
        block_table: Tensor,
        batch: AnyBatch,
        heads: Attention,
        *,
        split: bool | None = None,
    ) -> None:
        """`split` overrides the choice by the step's size, for checks that it changes no bit."""
        extent = self._extent(batch.rows, out)
        if extent.limit == 0 or heads.num_heads == 0:
            return
        programs = math.prod(self._attention_grid(batch, heads))
        max_segments = ceil_div(block_table.shape[1] * cache.shape[3], SEGMENT.value)
        piece_bytes = 4 * extent.limit * heads.num_heads * (heads.head_dim + 4)
        num_pieces = min(max_segments, self.device.scratch_bytes // piece_bytes)
        if split is None:
            lopsided = batch.rows.has_long_context and extent.limit <= MAX_GRAPH_ROWS
            split = lopsided or programs < ENOUGH_PROGRAMS
        if num_pieces < 2 or not split:
            self._attend(out, q, cache, block_table, batch, heads, num_pieces=0, spread=1)
            return
        spread = min(num_pieces, max(ceil_div(2 * ENOUGH_PROGRAMS, programs), 4))
        self._attend(out, q, cache, block_table, batch, heads, num_pieces, spread)
        self._launch(
            _fold_pieces,
            (extent.limit, ceil_div(heads.num_heads, 4)),
            *(out, self._scratch.view(torch.float32), *extent, batch.positions, num_pieces),
            *(heads.num_heads, _window(heads), out.stride(0)),
            HEAD_DIM=heads.head_dim,
            PADDED_DIM=power_of_two(heads.head_dim),
            HEADS=4,
        )

    def encoder_attention(
        self, out: Tensor, qkv: Tensor, batch: AnyBatch, heads: Attention
    ) -> None:
        if self._extent(batch.rows, out).limit == 0 or heads.num_heads == 0:
            return
        keys = qkv[:, heads.num_heads * heads.head_dim :]
        self._attend(out, qkv, keys, None, batch, heads, num_pieces=0, spread=1)

    def _attention_tiles(self, head_dim: int) -> dict[str, int]:
        """These follow the model alone. Registers limit them, as a program keeps two sets of sums.

        Keys hang on a load from the block table, so 2n + 1 stages keep n tiles of them in flight.
        """
        dims = max(power_of_two(head_dim), 16)
        if self.dtype == "float32":
            rows, tile, value_dims, stages = 16, 16, min(dims, 128), 3
        elif dims <= 64:
            rows, tile, value_dims, stages = 64, 64, dims, 5
        elif dims == 128:
            rows, tile, value_dims, stages = 64, 32, dims, 7
        else:
            rows, tile, value_dims, stages = 64, 32, 64, 3
        shape = {"ROWS": rows, "TILE": tile, "KEY_DIMS": dims, "VALUE_DIMS": value_dims}
        if self.dtype == "float32" and dims <= 64:
            # Told no limit, ptxas spills a little here to fit one more program on each SM.
            shape["maxnreg"] = 255
        return {**shape, "num_warps": 4, "num_stages": stages}

    def _attention_grid(self, batch: AnyBatch, heads: Attention) -> tuple[int, int]:
        tiles = self._attention_tiles(heads.head_dim)
        pairs = batch.rows.bucket * (heads.num_heads // heads.num_kv_heads)
        value_parts = ceil_div(heads.head_dim, tiles["VALUE_DIMS"])
        return pairs // tiles["ROWS"] + batch.chunk_limit, heads.num_kv_heads * value_parts

    def _attend(
        self,
        out: Tensor,
        q: Tensor,
        keys: Tensor,
        block_table: Any,
        batch: AnyBatch,
        heads: Attention,
        num_pieces: int,
        spread: int,
    ) -> None:
        paged = block_table is not None
        self._launch(
            _attend_aligned if heads.head_dim % 16 == 0 else _attend_unaligned,
            (*self._attention_grid(batch, heads), spread),
            *(out, q, keys, block_table, self._scratch.view(torch.float32)),
            *(batch.header, batch.first_rows, batch.slots, batch.positions),
            *(num_pieces, heads.num_kv_heads, _window(heads) if paged else NO_WINDOW),
            *(float(heads.scale), heads.soft_cap and float(heads.soft_cap)),
            *(out.stride(0), q.stride(0), block_table.stride(0) if paged else 0),
            BLOCK_SIZE=keys.shape[3] if paged else 0,
            GROUP=heads.num_heads // heads.num_kv_heads,
            HEAD_DIM=heads.head_dim,
            **self._attention_tiles(heads.head_dim),
        )


def _window(heads: Attention) -> int:
    return min(heads.window or NO_WINDOW, NO_WINDOW)
