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
from samebit.kernels.triton.kv_cache import cache_offsets
from samebit.kernels.triton.language import (
    INFINITY,
    dot,
    inline,
    kernel,
    live_rows,
    multiply,
    narrow,
    widen,
)
from samebit.kernels.triton.ops import AnyBatch, Ops, Tensor, ceil_div, power_of_two
from samebit.kernels.triton.tiles import attention_tiles

SEGMENT = tl.constexpr(512)
NO_SCORE = tl.constexpr(-3.0e38)  # finite, so that the difference of two is 0 and not NaN
LOG2_E = tl.constexpr(math.log2(math.e))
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
def _fold(left: tl.tuple, right: tl.tuple) -> tuple[tl.tensor, ...]:
    """Each side is a best score [rows], a total weight [rows], and values [rows, dims]."""
    best = tl.maximum(left[0], right[0])
    left_scale, right_scale = tl.exp2(left[0] - best), tl.exp2(right[0] - best)
    weight = tl.fma(left[1], left_scale, right[1] * right_scale)
    return best, weight, tl.fma(left[2], left_scale[:, None], right[2] * right_scale[:, None])


@inline
def _output(values: tl.tensor, weight: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    # Adding 0 turns -0 into +0: a zero's sign is all that an unseen tile can change.
    return narrow(tl.fma(values, (1.0 / weight)[:, None], 0.0), DTYPE)


@inline
def _tanh(x: tl.tensor) -> tl.tensor:
    """For soft caps, which take too many to afford the true division of `elementary.tanh`."""
    # Near 0 the quotient cancels, and the series takes over.
    square = x * x
    series = tl.fma(x * square, tl.fma(square, tl.fma(square, -17 / 315, 2 / 15), -1 / 3), x)
    return tl.where(square < 1 / 32, series, tl.fma(1.0 / (tl.exp(2.0 * x) + 1.0), -2.0, 1.0))


@inline
def _attend_segment(
    segment: tl.tensor,
    queries: tl.tensor,
    context: tl.tuple,
    scale: tl.tensor,
    soft_cap: tl.tensor,
    block_table: tl.tensor,
    biases: tl.tensor,
    BLOCK_SIZE: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    TILE: tl.constexpr,
    GUARD: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """Each row's best score in base 2, total weight, and weighted sum of values."""
    keys, stride, to_values, value_dims, begin, end, own, last_seen, span, reach = context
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
        if GUARD:
            # As `store_kv` does: a value that is not finite spoils only the rows that see it.
            finite = tl.min((tl.abs(widen(v)) < INFINITY).to(tl.int32), 1) == 1
            v = tl.where(finite[:, None], v, tl.zeros_like(v))
            scores = tl.where(finite[None, :], scores, float("nan"))
        factor = scale
        if biases is not None:
            distances = tl.minimum(tl.maximum(positions[None, :] - own[:, None], -reach), reach)
            scores, factor = tl.fma(scores, scale, tl.load(biases[:, None] + distances)), 1.0
        if soft_cap is None:
            scores = multiply(scores, factor * LOG2_E)
        else:
            scores = multiply(_tanh(scores * (factor / soft_cap)), soft_cap * LOG2_E)
        # As an unsigned number, a later position's age is beyond any span.
        ages = (last_seen - tile_start)[:, None] - tl.arange(0, TILE)[None, :]
        scores = tl.where(ages.to(tl.uint32) < span.to(tl.uint32), scores, -INFINITY)
        new_best = tl.maximum(best, tl.max(scores, 1))
        decay, weights = tl.exp2(best - new_best), tl.exp2(scores - new_best[:, None])
        best, weight = new_best, tl.fma(weight, decay, tl.sum(weights, 1))
        mixed = dot(narrow(weights, v.dtype), v, mixed * decay[:, None])
    return best, weight, mixed


def _attend(
    out: tl.tensor,
    q: tl.tensor,
    keys: tl.tensor,
    block_table: tl.tensor,
    position_bias: tl.tensor,
    pieces: tl.tensor,
    count: tl.tensor,
    limit: tl.tensor,
    first_rows: tl.tensor,
    slots: tl.tensor,
    row_positions: tl.tensor,
    num_pieces: tl.tensor,
    num_kv_heads: tl.tensor,
    window: tl.tensor,
    reach: tl.tensor,
    scale: tl.tensor,
    soft_cap: tl.tensor,
    out_stride: tl.tensor,
    q_stride: tl.tensor,
    table_stride: tl.tensor,
    BLOCK_SIZE: tl.constexpr,
    GUARD: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    KEY_DIMS: tl.constexpr,
    VALUE_DIMS: tl.constexpr,
    ROWS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Without a `block_table` this is an encoder, whose keys and values are rows like `q`'s.

    `count` starts the batch's header. `table_stride` is that of whichever table is given.
    """
    DTYPE: tl.constexpr = keys.dtype.element_ty
    if live_rows(count, limit) == 0:
        return
    # A chunk's last tiles see the most, so they start first.
    tile = tl.num_programs(0) - 1 - tl.program_id(0)
    chunk = _find_chunk(count, first_rows, tile, GROUP, ROWS)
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
    # A row at position `own` sees the `span` positions up to `last_seen`.
    start = 0 if block_table is None else tl.load(row_positions + first_row)
    own = start + pairs // GROUP
    begin = tl.maximum(start + first_pair // GROUP - window + 1, 0)
    end = start + tl.minimum((first_pair + ROWS - 1) // GROUP + 1, num_tokens)
    if block_table is None:
        keys += first_row.to(tl.int64) * q_stride + kv_head * HEAD_DIM
        stride, to_values = q_stride, num_kv_heads * HEAD_DIM
        end = tl.minimum(end + window - 1, num_tokens)
        last_seen = tl.minimum(own + window, num_tokens) - 1
        span = tl.maximum(last_seen - own + window, 0)[:, None]
    else:
        keys += kv_head * (2 * BLOCK_SIZE * HEAD_DIM)
        stride, to_values = num_kv_heads * (2 * BLOCK_SIZE * HEAD_DIM), BLOCK_SIZE * HEAD_DIM
        last_seen, span = own, window
        block_table += tl.load(slots + first_row).to(tl.int64) * table_stride
    if position_bias is not None:
        position_bias += (kv_head * GROUP + pairs % GROUP) * table_stride + reach
    context = (keys, stride, to_values, value_dims, begin, end, own, last_seen, span, reach)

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
            state = _attend_segment(
                segment,
                queries,
                context,
                scale,
                soft_cap,
                block_table,
                position_bias,
                BLOCK_SIZE,
                HEAD_DIM,
                TILE,
                GUARD,
            )
            total_max, total_weight, total = _fold((total_max, total_weight, total), state)

        # Adding 0 in a way that depends on `piece` keeps the addresses below from being computed
        # ahead of the loops, where they would take registers that the sums need.
        own_pairs = first_pair + tl.minimum(piece, 0) + tl.arange(0, ROWS)
        live = (own_pairs < num_tokens * GROUP)[:, None]
        if num_pieces == 0:
            places = out + (first_row.to(tl.int64) * out_stride + kv_head * (GROUP * HEAD_DIM))
            places += _pair_offsets(own_pairs, out_stride, HEAD_DIM, GROUP) + value_dims
            result = _output(total, total_weight, out.dtype.element_ty)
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
) -> None:
    """`pieces` is [rows, heads, num_pieces, HEAD_DIM + 4]: mixed values, maximum, total weight."""
    row = tl.program_id(0)
    if row >= live_rows(count, limit):
        return
    position = tl.load(row_positions + row)
    shared = _shared_segments(count, num_pieces)
    first_piece = tl.maximum(tl.maximum(position - window + 1, 0) // SEGMENT - shared, 0)
    last_piece = tl.maximum(position // SEGMENT - shared, 0)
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
        total_max, total_weight, total = _fold((total_max, total_weight, total), state)
    places = out + row.to(tl.int64) * out_stride + heads[:, None] * HEAD_DIM + dims
    tl.store(places, _output(total, total_weight, out.dtype.element_ty), mask=mask)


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
        num_pieces: int | None = None,
    ) -> None:
        """`num_pieces` overrides the choice by the step's size, for checks that it changes no bit.

        With one piece or more, `out` may be float32.
        """
        extent = self._extent(batch.rows, out)
        if extent.limit == 0 or heads.num_heads == 0:
            return
        self._attention_shapes.add((heads, cache.shape[3]))
        programs = math.prod(self._attention_grid(batch, heads))
        if num_pieces is None:
            max_segments = ceil_div(block_table.shape[1] * cache.shape[3], SEGMENT.value)
            piece_bytes = 4 * extent.limit * heads.num_heads * (heads.head_dim + 4)
            most = min(max_segments, self.device.scratch_bytes // piece_bytes)
            lopsided = batch.rows.has_long_context and extent.limit <= MAX_LOPSIDED_ROWS
            num_pieces = most if most > 1 and (lopsided or programs < ENOUGH_PROGRAMS) else 0
        if num_pieces == 0:
            self._attend(out, q, cache, batch, heads, block_table)
            return
        spread = min(num_pieces, max(ceil_div(2 * ENOUGH_PROGRAMS, programs), 4))
        unused = out.view(cache.dtype)  # another type would make another binary
        self._attend(unused, q, cache, batch, heads, block_table, None, num_pieces, spread)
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
        self,
        out: Tensor,
        qkv: Tensor,
        batch: AnyBatch,
        heads: Attention,
        *,
        position_bias: Tensor | None = None,
    ) -> None:
        if self._extent(batch.rows, out).limit == 0 or heads.num_heads == 0:
            return
        keys = qkv[:, heads.num_heads * heads.head_dim :]
        self._attend(out, qkv, keys, batch, heads, None, position_bias)

    def _attention_tiles(self, heads: Attention) -> dict[str, int]:
        return attention_tiles(self.device.capability, self.dtype, heads.head_dim)

    def _attention_grid(self, batch: AnyBatch, heads: Attention) -> tuple[int, int]:
        tiles = self._attention_tiles(heads)
        pairs = batch.rows.bucket * (heads.num_heads // heads.num_kv_heads)
        value_parts = ceil_div(heads.head_dim, tiles["VALUE_DIMS"])
        return pairs // tiles["ROWS"] + batch.chunk_limit, heads.num_kv_heads * value_parts

    def _attend(
        self,
        out: Tensor,
        q: Tensor,
        keys: Tensor,
        batch: AnyBatch,
        heads: Attention,
        block_table: Any,
        position_bias: Any = None,
        num_pieces: int = 0,
        spread: int = 1,
    ) -> None:
        paged = block_table is not None
        table = block_table if paged else position_bias
        self._launch(
            _attend_aligned if heads.head_dim % 16 == 0 else _attend_unaligned,
            (*self._attention_grid(batch, heads), spread),
            *(out, q, keys, block_table, position_bias, self._scratch.view(torch.float32)),
            *(*self._extent(batch.rows, out), batch.first_rows, batch.slots, batch.positions),
            *(num_pieces, heads.num_kv_heads, _window(heads)),
            0 if position_bias is None else position_bias.shape[1] // 2,
            *(float(heads.scale), heads.soft_cap and float(heads.soft_cap)),
            *(out.stride(0), q.stride(0), 0 if table is None else table.stride(0)),
            BLOCK_SIZE=keys.shape[3] if paged else 0,
            GUARD=not paged and heads.window is not None,
            GROUP=heads.num_heads // heads.num_kv_heads,
            HEAD_DIM=heads.head_dim,
            **self._attention_tiles(heads),
        )


def _window(heads: Attention) -> int:
    return min(heads.window or NO_WINDOW, NO_WINDOW)
