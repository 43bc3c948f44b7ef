"""The forward passes of decoders and encoders, over static buffers.

A pass takes every row of a step as far as the last layer's keys and values. Only the rows that
someone wants go on from there, and leave their final states in `Transformer.states`.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from samebit.kernels.dtypes import DType, HostArray
from samebit.kernels.interface import Backend, Batch, Buffer, KVCache, Matrix, Norm, Rows
from samebit.kernels.rotary import RotaryTable
from samebit.workers.layers import (
    Block,
    Linear,
    Splits,
    TokenEmbedding,
    columns,
    make_norm,
    whole,
)
from samebit.workers.protocol import Admit
from samebit.workers.settings import ModelSettings
from samebit.workers.sharding import Shard, Split
from samebit.workers.weights import Weights

_ROTARY_ROWS_AT_ONCE = 512


@dataclass(frozen=True)
class StepLimits:
    max_model_len: int
    max_sequences: int
    max_rows: int
    block_size: int

    @property
    def max_wanted_rows(self) -> int:
        """A prompt's last row may be wanted twice: to sample from, and as a row of the prompt."""
        return self.max_rows + min(self.max_sequences, self.max_rows)

    @property
    def blocks_per_sequence(self) -> int:
        return -(-self.max_model_len // self.block_size)


class Inputs:
    """What a pass reads. The tables have a row for each slot, and live on the device."""

    def __init__(self, backend: Backend, limits: StepLimits) -> None:
        slots = limits.max_sequences
        # The last position samples a token too.
        self.tokens = backend.zeros((slots, limits.max_model_len + 1), "int32")
        self.blocks = backend.zeros((slots, limits.blocks_per_sequence), "int32")
        self.batch = backend.batch(slots, limits.max_rows)
        self.wanted = backend.batch(2 * slots, limits.max_wanted_rows)
        self.wanted_index = backend.zeros((limits.max_wanted_rows,), "int32")  # rows of `batch`


class Transformer(ABC):
    """What decoders and encoders have in common."""

    def __init__(
        self, weights: Weights, settings: ModelSettings, shard: Shard, limits: StepLimits
    ) -> None:
        self._backend = backend = weights.backend
        self._settings = s = settings
        self._limits = limits
        self._splits = splits = Splits(settings, shard)
        self.inputs = Inputs(backend, limits)

        self.embedding = TokenEmbedding(weights, settings, shard, limits.max_rows)
        num_positions = s.max_positions + (
            0 if s.position_pad_id is None else s.position_pad_id + 1
        )
        self._position_embedding = self._table(weights, s.names.position_embedding, num_positions)
        self.blocks = [Block(weights, settings, splits, index) for index in range(s.num_layers)]
        self._outer_norm = make_norm(weights, settings, s.names.outer_norm, s.hidden_size)

        self._ids = backend.zeros((limits.max_rows,), "int32")
        self._hidden = self._rows_of(s.hidden_size, "float32")  # the residual stream
        self._normed = self._rows_of(s.hidden_size, backend.dtype)
        self._attended = self._rows_of(splits.queries.width, backend.dtype)
        self._expanded = self._rows_of(s.intermediate_size, backend.dtype)
        self.states = self._rows_of(s.hidden_size, "float32")

    @abstractmethod
    def forward(self) -> None:
        """Calls the same ops on the same buffers every time, so that it can be recorded."""

    def admit(self, admit: Admit) -> None:
        self._set_row(self.inputs.tokens, admit.slot, admit.token_ids)

    def reach(self, length: int) -> None:  # noqa: B027
        """Prepare for positions below `length`."""

    def _set_row(self, table: Buffer, slot: int, values: Sequence[int] | HostArray) -> None:
        self._backend.upload(table[slot : slot + 1, : len(values)], np.array([values], np.int32))

    def _rows_of(self, width: int, dtype: DType) -> Buffer:
        return self._backend.zeros((self._limits.max_wanted_rows, width), dtype)

    def _table(self, weights: Weights, name: str | None, length: int) -> Matrix | None:
        if name is None:
            return None
        return weights.matrix([whole(f"{name}.weight", length)], self._settings.hidden_size)

    def _embed_tokens(self) -> None:
        self._backend.lookup(self._ids, self.inputs.tokens, self.inputs.batch)
        self.embedding(self._hidden, self._ids, self.inputs.batch.rows)

    def _take_wanted(self, out: Buffer, x: Buffer) -> Buffer:
        self._backend.copy_rows(out, x, self.inputs.wanted.rows, index=self.inputs.wanted_index)
        return out

    def _project(
        self, out: Buffer, x: Buffer, linear: Linear, split: Split, rows: Rows, add: bool = False
    ) -> None:
        linear(columns(out, split.own), x, rows, accumulate=add)
        self._backend.all_gather(out, split.ranges, rows)

    def _add_attention(self, hidden: Buffer, attended: Buffer, block: Block, rows: Rows) -> None:
        self._backend.all_gather(attended, self._splits.queries.ranges, rows)
        self._project(hidden, attended, block.attention_out, self._splits.hidden, rows, add=True)

    def _add_mlp(self, hidden: Buffer, x: Buffer, block: Block, rows: Rows) -> None:
        self._project(self._expanded, x, block.mlp_in, self._splits.mlp, rows)
        self._project(hidden, self._expanded, block.mlp_out, self._splits.hidden, rows, add=True)


class Decoder(Transformer):
    """Causal attention over the KV cache, with a norm before each branch."""

    def __init__(
        self, weights: Weights, settings: ModelSettings, shard: Shard, limits: StepLimits
    ) -> None:
        super().__init__(weights, settings, shard, limits)
        splits = self._splits
        self.caches: Sequence[KVCache] = ()  # set once all else has taken its memory
        self._qkv = self._rows_of(splits.query_width + 2 * splits.key_width, "float32")
        self._wanted_queries = self._rows_of(splits.query_width, "float32")
        self._rotary = self._angles = None
        self._num_angles = 0
        if settings.rotary is not None:
            self._rotary = RotaryTable(settings.rotary, settings.head_dim)
            self._angles = self._backend.zeros((limits.max_model_len, settings.head_dim), "float32")

    def reach(self, length: int) -> None:
        if self._rotary is None or self._angles is None:
            return
        while self._num_angles < min(length, self._limits.max_model_len):
            start = self._num_angles
            self._num_angles = stop = min(start + _ROTARY_ROWS_AT_ONCE, self._limits.max_model_len)
            self._backend.upload(self._angles[start:stop], self._rotary.rows(start, stop))

    def forward(self) -> None:
        backend, inputs = self._backend, self.inputs
        batch, hidden = inputs.batch, self._hidden
        queries = self._qkv[:, : self._splits.query_width]
        self._embed_tokens()
        if (table := self._position_embedding) is not None:
            backend.embed(hidden, table, batch.positions, batch.rows, accumulate=True)
        for block, cache in zip(self.blocks, self.caches, strict=True):
            self._store_keys_and_values(block, cache)
            if block is self.blocks[-1]:
                batch = inputs.wanted
                hidden = self._take_wanted(self.states, hidden)
                queries = self._take_wanted(self._wanted_queries, queries)
            self._finish_layer(hidden, queries, block, cache, batch)
        backend.norm(hidden, hidden, self._outer_norm, batch.rows)

    def _store_keys_and_values(self, block: Block, cache: KVCache) -> None:
        batch = self.inputs.batch
        self._backend.norm(self._normed, self._hidden, block.attention_norm, batch.rows)
        block.qkv(self._qkv, self._normed, batch.rows)
        self._backend.store_kv(
            self._qkv,
            cache,
            self.inputs.blocks,
            batch,
            block.heads,
            rotary=self._angles,
            q_norm=block.q_norm,
            k_norm=block.k_norm,
        )

    def _finish_layer(
        self, hidden: Buffer, queries: Buffer, block: Block, cache: KVCache, batch: Batch
    ) -> None:
        own_heads = columns(self._attended, self._splits.queries.own)
        self._backend.attention(own_heads, queries, cache, self.inputs.blocks, batch, block.heads)
        self._add_attention(hidden, self._attended, block, batch.rows)
        self._backend.norm(self._normed, hidden, block.mlp_norm, batch.rows)
        self._add_mlp(hidden, self._normed, block, batch.rows)


class Encoder(Transformer):
    """Attention within whole sequences, with a norm after each sum."""

    def __init__(
        self, weights: Weights, settings: ModelSettings, shard: Shard, limits: StepLimits
    ) -> None:
        super().__init__(weights, settings, shard, limits)
        backend, splits = self._backend, self._splits
        self._type_embedding = self._table(
            weights, settings.names.type_embedding, settings.num_token_types
        )
        self._token_types = backend.zeros(self.inputs.tokens.shape, "int32")
        self._positions = backend.zeros(self.inputs.tokens.shape, "int32")
        self._qkv = self._rows_of(splits.query_width + 2 * splits.key_width, backend.dtype)
        self._wanted_attended = self._rows_of(splits.queries.width, backend.dtype)

    def admit(self, admit: Admit) -> None:
        super().admit(admit)
        if self._type_embedding is not None:
            given = admit.pooling.token_type_ids if admit.pooling else None
            self._set_row(self._token_types, admit.slot, given or [0] * len(admit.token_ids))
        if (pad := self._settings.position_pad_id) is not None:
            counted = np.array(admit.token_ids) != pad
            self._set_row(self._positions, admit.slot, counted.cumsum() * counted + pad)

    def forward(self) -> None:
        backend, batch = self._backend, self.inputs.batch
        rows, hidden, attended = batch.rows, self._hidden, self._attended
        own_heads = columns(attended, self._splits.queries.own)
        self._embed()
        x = self._norm(hidden, self._outer_norm, rows)
        for block in self.blocks:
            block.qkv(self._qkv, x, rows)
            backend.encoder_attention(own_heads, self._qkv, batch, block.heads)
            if block is self.blocks[-1]:
                rows = self.inputs.wanted.rows
                hidden = self._take_wanted(self.states, hidden)
                attended = self._take_wanted(self._wanted_attended, attended)
            self._add_attention(hidden, attended, block, rows)
            x = self._norm(hidden, block.attention_norm, rows)
            self._add_mlp(hidden, x, block, rows)
            x = self._norm(hidden, block.mlp_norm, rows)

    def _embed(self) -> None:
        backend, batch = self._backend, self.inputs.batch
        self._embed_tokens()
        if (table := self._type_embedding) is not None:
            backend.lookup(self._ids, self._token_types, batch)
            backend.embed(self._hidden, table, self._ids, batch.rows, accumulate=True)
        positions = batch.positions
        if self._settings.position_pad_id is not None:
            positions = self._ids
            backend.lookup(positions, self._positions, batch)
        backend.embed(
            self._hidden, self._position_embedding, positions, batch.rows, accumulate=True
        )

    def _norm(self, hidden: Buffer, norm: Norm, rows: Rows) -> Buffer:
        """Norm the stream in place, and return it in the model dtype for the next product."""
        self._backend.norm(hidden, hidden, norm, rows)
        if self._backend.dtype == "float32":
            return hidden
        self._backend.copy_rows(self._normed, hidden, rows)
        return self._normed
