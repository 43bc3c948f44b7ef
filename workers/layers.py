"""The layers that every family shares. Each holds one rank's shard of its weights.

A matrix is split by its outputs alone and the results are gathered, so no sum crosses ranks and
the number of ranks cannot change a bit.
"""

import math
from collections.abc import Sequence

from samebit.kernels.interface import Activation, Attention, Buffer, Norm, Rows
from samebit.workers.settings import ModelSettings
from samebit.workers.sharding import Range, Shard, Split
from samebit.workers.weights import Part, Weights


class Linear:
    """One product with the stacked `parts`, which name modules: ".weight" is added here."""

    def __init__(
        self,
        weights: Weights,
        parts: Sequence[Part],
        in_features: int,
        *,
        bias: bool,
        activation: Activation = "identity",
        gated: bool = False,
        transposed: bool = False,
    ) -> None:
        def named(suffix: str) -> list[Part]:
            return [part._replace(name=f"{part.name}.{suffix}") for part in parts]

        self._backend = weights.backend
        self._activation = activation
        self.matrix = weights.matrix(
            named("weight"), in_features, gated=gated, transposed=transposed
        )
        self._bias = weights.vector(named("bias")) if bias else None

    def __call__(
        self, out: Buffer, x: Buffer, rows: Rows | None = None, *, accumulate: bool = False
    ) -> None:
        self._backend.linear(
            out,
            x,
            self.matrix,
            rows,
            bias=self._bias,
            activation=self._activation,
            accumulate=accumulate,
        )


class TokenEmbedding:
    """Each rank holds a range of the vocabulary, and every row is taken from its owner."""

    def __init__(
        self, weights: Weights, settings: ModelSettings, shard: Shard, max_rows: int
    ) -> None:
        self._backend = backend = weights.backend
        self.split = shard.vocabulary(settings.vocab_size)
        name, width = f"{settings.names.token_embedding}.weight", settings.hidden_size
        self.matrix = weights.matrix([Part(name, self.split.width, self.split.own)], width)
        self._columns = [(rank * width, (rank + 1) * width) for rank in range(shard.size)]
        self._own = self._columns[shard.rank]
        self._parts = None
        if shard.size > 1:
            self._parts = backend.zeros((max_rows, shard.size * width), "float32")

    def __call__(self, out: Buffer, ids: Buffer, rows: Rows) -> None:
        backend, parts = self._backend, self._parts
        if parts is None:
            backend.embed(out, self.matrix, ids, rows)
            return
        backend.embed(columns(parts, self._own), self.matrix, ids, rows, first_id=self.split.own[0])
        backend.all_gather(parts, self._columns, rows)
        backend.take_part(out, parts, ids, self.split.ranges[0][1], rows)


class Splits:
    """How a layer's outputs are divided among the ranks."""

    def __init__(self, settings: ModelSettings, shard: Shard) -> None:
        s = settings
        self.queries = shard.heads(s.num_heads, s.num_kv_heads, s.head_dim)
        self.keys = shard.heads(s.num_kv_heads, s.num_kv_heads, s.head_dim)
        self.hidden = shard.columns(s.hidden_size)
        self.mlp = shard.columns(s.intermediate_size)
        self.query_width = self.queries.own[1] - self.queries.own[0]
        self.key_width = self.keys.own[1] - self.keys.own[0]


class Block:
    """The weights of one transformer layer."""

    def __init__(self, weights: Weights, settings: ModelSettings, splits: Splits, index: int):
        s, names = settings, settings.names
        prefix = names.layer.format(index) + "."

        def linear(
            parts: list[Part], width: int, bias: bool, activation: Activation = "identity"
        ) -> Linear:
            return Linear(
                weights,
                [part._replace(name=prefix + part.name) for part in parts],
                width,
                bias=bias,
                activation=activation,
                gated=len(parts) == 2,
                transposed=names.transposed,
            )

        self.attention_norm = make_norm(weights, s, prefix + names.attention_norm, s.hidden_size)
        self.qkv = linear(_qkv_parts(names.qkv, splits), s.hidden_size, s.qkv_bias)
        self.attention_out = linear(
            [part_of(names.attention_out, splits.hidden)],
            splits.queries.width,
            s.attention_out_bias,
        )
        self.mlp_norm = make_norm(weights, s, prefix + names.mlp_norm, s.hidden_size)
        mlp_parts = [part_of(name, splits.mlp) for name in names.mlp_in]
        self.mlp_in = linear(mlp_parts, s.hidden_size, s.mlp_bias, s.activation)
        self.mlp_out = linear([part_of(names.mlp_out, splits.hidden)], splits.mlp.width, s.mlp_bias)
        self.q_norm, self.k_norm = (
            make_norm(weights, s, prefix + name, s.head_dim) if name else None
            for name in names.qk_norms or (None, None)
        )
        self.heads = Attention(
            num_heads=splits.query_width // s.head_dim,
            num_kv_heads=splits.key_width // s.head_dim,
            head_dim=s.head_dim,
            scale=s.attention_scales[index] if s.attention_scales else 1 / math.sqrt(s.head_dim),
            window=s.windows[index] if s.windows else None,
        )


def make_norm(weights: Weights, settings: ModelSettings, name: str, width: int) -> Norm:
    scale = weights.vector([whole(f"{name}.weight", width)], is_scale=True)
    bias = weights.vector([whole(f"{name}.bias", width)]) if settings.norm == "layer" else None
    return Norm(settings.norm, scale, bias, settings.norm_eps)


def whole(name: str, num_rows: int) -> Part:
    """For what is small enough that every rank holds all of it."""
    return Part(name, num_rows, (0, num_rows))


def part_of(name: str, split: Split) -> Part:
    return Part(name, split.width, split.own)


def columns(x: Buffer, span: Range) -> Buffer:
    return x[:, span[0] : span[1]]


def _qkv_parts(names: Sequence[str], splits: Splits) -> list[Part]:
    three = (splits.queries, splits.keys, splits.keys)
    if len(names) == 3:
        return [part_of(name, split) for name, split in zip(names, three, strict=True)]
    queries, keys = splits.queries.width, splits.keys.width
    return [
        Part(names[0], queries + 2 * keys, (first + split.own[0], first + split.own[1]))
        for first, split in zip((0, queries, queries + keys), three, strict=True)
    ]
