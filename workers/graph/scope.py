"""The words that a model's equations are written in. Each declares the weights that it reads."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate, pairwise
from typing import Literal, NamedTuple, TypeGuard

from samebit.kernels.interface import (
    MAX_HEAD_DIM,
    MAX_TAPS,
    Activation,
    Attention,
    Routing,
    StateHeads,
)
from samebit.kernels.rotary import PositionTable, Rotary, RotaryTable
from samebit.workers.graph import values as v
from samebit.workers.graph.values import Ids, NormWeights, Part, Rope, Value, Weight
from samebit.workers.protocol import CheckpointError

TOKENS, TOKEN_TYPES, POSITIONS = Ids("tokens"), Ids("token_types"), Ids("positions")
IS_IMAGE = v.GivenIds("is_image")  # 1 for an image's tokens, and else 0
IMAGE_EMBEDDINGS = "image_embeddings"  # the name of a tower's main output
Nonlinearity = Activation | Literal["relu2"]


class Heads(NamedTuple):
    num_heads: int
    num_kv_heads: int
    head_dim: int

    @property
    def widths(self) -> tuple[int, int, int]:
        """The widths of the queries, keys and values."""
        keys = self.num_kv_heads * self.head_dim
        return self.num_heads * self.head_dim, keys, keys


@dataclass(frozen=True)
class Scope:
    """A place among a checkpoint's names, such as one layer. Names leave out ".weight"."""

    prefix: str = ""
    image_widths: Mapping[str, int] = field(default_factory=dict)  # of a tower's outputs, by name
    _rounded: dict[Value, Value] = field(default_factory=dict)
    _caches: dict[tuple[Value, Value], v.Cache] = field(default_factory=dict)

    def at(self, name: str) -> "Scope":
        return replace(self, prefix=f"{self.prefix}{name}.")

    def with_images(self, h: Value, name: str = IMAGE_EMBEDDINGS, *, add: bool = False) -> Value:
        """Puts a tower's output in place of the images' rows of `h`, or adds it to them.

        Other rows are copied, so text has the same bits with and without a tower.
        """
        if name not in self.image_widths:
            return h
        rows = v.Input(name=name, width=self.image_widths[name])
        return self.for_images(h, h + rows if add else rows)

    def for_images(self, text: Value, images: Value) -> Value:
        """Takes the images' rows from one value, and all other rows from another."""
        if not self.image_widths:
            return text
        return v.TakePart(width=text.width, x=concat([text, images]), ids=IS_IMAGE, ids_per_part=1)

    def embed(self, name: str, num_ids: int, width: int, ids: v.AnyIds = TOKENS) -> Value:
        table = Part(self._weight(name, num_ids, width), None, (0, num_ids), "vocabulary")
        return v.Embed(width=width, table=table, ids=ids)

    def unembed(self, name: str, x: Value, vocab_size: int) -> Value:
        """Returns logits. `name` may be that of the embedding, whose matrix is then shared."""
        part = Part(self._weight(name, vocab_size, x.width), None, (0, vocab_size), "vocabulary")
        return self._product(x, part)

    def linear(
        self, name: str, x: Value, width: int, bias: bool = False, *, transposed: bool = False
    ) -> Value:
        return self.linears(name, x, [width], bias, transposed=transposed)[0]

    def linears(
        self,
        names: str | Sequence[str],
        x: Value,
        widths: Sequence[int] | Heads,
        bias: bool = False,
        *,
        transposed: bool = False,
        groups: int = 0,
    ) -> list[Value]:
        """Returns several projections of `x`, stored under their own names or as one matrix.

        With `Heads` they are the queries, keys and values, or as many of those as have names.
        Ranks keep each of `groups` equal ranges of a projection whole.
        """
        split_by: Literal["columns"] | int = groups or "columns"
        if isinstance(widths, Heads):
            split_by, widths = widths.num_kv_heads, widths.widths
        if isinstance(names, str):
            stored = [(names, sum(widths), rows) for rows in pairwise(accumulate([0, *widths]))]
        else:
            stored = [(name, n, (0, n)) for name, n in zip(names, widths, strict=False)]
        products = []
        for name, height, rows in stored:
            weight = self._weight(name, height, x.width)._replace(transposed=transposed)
            part = Part(weight, self._bias(name, height) if bias else None, rows, split_by)
            products.append(self._product(x, part))
        return products

    def head_parts(
        self,
        name: str,
        x: Value,
        num_heads: int,
        widths: Sequence[int],
        bias: bool = False,
        *,
        groups: int = 0,
    ) -> list[Value]:
        """Projects to a value for each of `widths`. In the matrix, each head has all in turn.

        Ranks divide the heads, but keep each of `groups` whole.
        """
        size = sum(widths)
        weight = self._weight(name, num_heads * size, x.width)
        shift = self._bias(name, num_heads * size) if bias else None
        products: list[Value] = []
        for start, stop in pairwise(accumulate([0, *widths])):
            rows = [(head * size + start, head * size + stop) for head in range(num_heads)]
            parts = tuple(Part(weight, shift, own, groups or num_heads) for own in rows)
            width = num_heads * (stop - start)
            products.append(v.Linear(width=width, x=self._round(x), parts=parts))
        return products

    def each_head(self, name: str, x: Value, num_heads: int, width: int) -> Value:
        """Multiplies head i by the matrix `name.i`, which gives it `width` columns."""
        shape = (width, x.width // num_heads)
        weights = [self._weight(f"{name}.{head}", *shape) for head in range(num_heads)]
        matrices = tuple(Part(weight, None, (0, width)) for weight in weights)
        return v.HeadLinear(width=num_heads * width, x=self._round(x), matrices=matrices)

    def gated_mlp(
        self,
        x: Value,
        width: int,
        activation: Activation,
        bias: bool = False,
        *,
        gate_and_up: str | Sequence[str] = ("gate_proj", "up_proj"),
        down: str = "down_proj",
    ) -> Value:
        gate, up = self.linears(gate_and_up, x, (width, width), bias)
        return self.linear(down, activate(gate, activation) * up, x.width, bias)

    def router(self, name: str, x: Value, width: int, bias: bool = False) -> Value:
        """Returns a projection that is so narrow that every rank computes all of it."""
        weight, shift = self._weight(name, width, x.width), self._bias(name, width)
        return self._product(x, Part(weight, shift if bias else None, (0, width), split_by=1))

    def route(
        self, logits: Value, routing: Routing, *, bias: str | None = None, scales: str | None = None
    ) -> v.Route:
        """Chooses experts. `bias` and `scales` name vectors with an entry for each expert."""
        _check_routing(routing, logits.width)
        return v.Route(
            width=2 * routing.top_k,
            logits=logits,
            routing=routing,
            bias=Weight(self.prefix + bias, (logits.width,)) if bias else None,
            scales=Weight(self.prefix + scales, (logits.width,), is_scale=True) if scales else None,
        )

    def experts(
        self,
        name: str,
        x: Value,
        choices: v.Route,
        width: int,
        activation: Nonlinearity | v.Clamp,
        bias: bool = False,
        *,
        gated: bool = True,
    ) -> Value:
        """Returns the weighted sum of the MLPs that each row has chosen."""
        top_k = choices.routing.top_k
        ids, weights = choices[:top_k], choices[top_k:]

        def project(projection: str, x: Value, height: int, depth: int) -> Value:
            names = [f"{name}.{expert}.{projection}" for expert in range(choices.logits.width)]
            biases = [self._bias(each, height) if bias else None for each in names]
            matrices = tuple(
                (Part(self._weight(each, height, depth), shift, (0, height)),)
                for each, shift in zip(names, biases, strict=True)
            )
            return v.GroupedLinear(
                width=top_k * height, x=self._round(x), ids=ids, matrices=matrices
            )

        gate, up = (project(each, x, width, x.width) for each in ("gate_proj", "up_proj"))
        if isinstance(activation, v.Clamp):
            inner: Value = v.ClampedGate(width=up.width, gate=gate, up=up, clamp=activation)
        else:
            inner = activate(gate, activation) * up if gated else activate(up, activation)
        outputs = project("down_proj", inner, x.width, width)
        return v.Combine(width=x.width, x=outputs, weights=weights)

    def rms_norm(
        self, name: str | None, x: Value, eps: float, *, width: int = 0, offset: float = 0
    ) -> Value:
        """Norms each `width` columns, or else whole rows. Without a `name` it has no weight."""
        width = width or x.width
        weight = None if name is None else self._weight(name, width, is_scale=not offset)
        return v.Norm(
            width=x.width, x=x, weights=NormWeights("rms", width, eps, weight, offset=offset)
        )

    def group_norm(self, name: str, x: Value, eps: float, groups: int) -> Value:
        """An RMS norm of each of `groups` ranges, whose weight has an entry for every column."""
        if groups == 1:
            return self.rms_norm(name, x, eps)
        x = self.rms_norm(None, x, eps, width=x.width // groups)
        return self.times_vector(f"{name}.weight", x)

    def layer_norm(self, name: str, x: Value, eps: float, bias: bool = True) -> Value:
        weight = self._weight(name, x.width, is_scale=True)
        shift = self._bias(name, x.width) if bias else None
        return v.Norm(width=x.width, x=x, weights=NormWeights("layer", x.width, eps, weight, shift))

    def times_scalar(self, full_name: str, x: Value) -> Value:
        factor = Weight(self.prefix + full_name, (1,), is_scale=True)
        return v.Pointwise(width=x.width, x=x, times=factor)

    def times_vector(self, full_name: str, x: Value) -> Value:
        factors = Weight(self.prefix + full_name, (x.width,), is_scale=True)
        return v.Pointwise(width=x.width, x=x, times=factors)

    def biased(
        self,
        full_name: str,
        x: Value,
        activation: Activation = "identity",
        times: float | None = None,
        plus: Value | None = None,
    ) -> Value:
        bias = Weight(self.prefix + full_name, (x.width,))
        return v.Biased(
            width=x.width, x=x, bias=bias, activation=activation, times=times, plus=plus
        )

    def position_bias(
        self, name: str, num_buckets: int, num_heads: int, buckets: Sequence[int]
    ) -> v.PositionBias:
        weight = self._weight(name, num_buckets, num_heads)
        return v.PositionBias(weight, tuple(buckets), (0, num_heads))

    def attention(
        self,
        q: Value,
        k: Value,
        values: Value,
        heads: Heads,
        *,
        scale: float | None = None,
        window: int | None = None,
        soft_cap: float | None = None,
        causal: bool = True,
        position_bias: v.PositionBias | None = None,
        rounded: bool = True,
        sinks: str | None = None,
        within: v.GivenIds | None = None,
    ) -> Value:
        """Attends to keys less than `window` away. Layers with the same keys share a cache."""
        _check(heads, window)
        scale = 1 / math.sqrt(heads.head_dim) if scale is None else scale
        settings = Attention(*heads, scale=scale, window=window, soft_cap=soft_cap)
        if not causal:
            qkv = concat([self._round(x) for x in (q, k, values)])
            return v.EncoderAttention(
                width=q.width,
                rounded=rounded,
                qkv=qkv,
                heads=settings,
                position_bias=position_bias,
                within=within,
            )
        assert position_bias is None, "only encoders have a position bias"
        is_shared = (k, values) in self._caches
        cache = self._caches.setdefault((k, values), v.Cache())
        if not is_shared:
            q = v.StoreKV(width=q.width, qkv=concat([q, k, values]), cache=cache, heads=settings)
        count = heads.num_heads
        scores = Part(Weight(self.prefix + sinks, (count,)), None, (0, count)) if sinks else None
        return v.CausalAttention(
            width=q.width, rounded=rounded, q=q, cache=cache, heads=settings, sinks=scores
        )

    def latent_attention(
        self, q: Value, q_rope: Value, latent: Value, k_rope: Value, scale: float
    ) -> Value:
        """Attends with the key `latent, k_rope` and the value `latent`, which all heads share."""
        for key, size in (("kv_lora_rank", latent.width), ("qk_rope_head_dim", k_rope.width)):
            _check_head_dim(key, size)
        heads = Attention(q.width // latent.width, 1, latent.width, scale, rope_dim=k_rope.width)
        qkv, cache = concat([q, q_rope, latent, k_rope]), v.Cache()
        stored = v.StoreKV(width=heads.query_width, qkv=qkv, cache=cache, heads=heads)
        return v.CausalAttention(width=q.width, q=stored, cache=cache, heads=heads)

    def conv(
        self,
        name: str,
        xs: Sequence[Value],
        num_taps: int,
        activation: Activation = "identity",
        bias: bool = False,
    ) -> list[Value]:
        """Convolves each column over its last positions. One weight holds the taps of all `xs`."""
        if num_taps > MAX_TAPS:
            raise CheckpointError(
                f"config.json: a convolution takes {num_taps} positions, but may take at most "
                f"{MAX_TAPS}"
            )
        edges = list(accumulate([0, *(x.width for x in xs)]))
        weight = self._weight(name, edges[-1], 1, num_taps)
        shift = self._bias(name, edges[-1]) if bias else None
        parts = (Part(weight, shift, rows) for rows in pairwise(edges))
        return [
            v.Conv(width=x.width, x=x, parts=(part,), activation=activation, cache=v.Cache())
            for x, part in zip(xs, parts, strict=True)
        ]

    def delta_rule(self, qkv: Sequence[Value], gates: Sequence[Value], heads: StateHeads) -> Value:
        """Runs the gated delta rule. `gates` set how much each value head forgets and writes."""
        return self._head_recurrence(qkv, gates, heads, heads.num_key_heads)

    def selective_scan(
        self, cbx: Sequence[Value], steps: Value, heads: StateHeads, groups: int
    ) -> Value:
        """Runs Mamba-2's scan. Ranks keep each of `groups` equal ranges of the heads whole."""
        return self._head_recurrence(cbx, [steps], heads, groups, skips="D")

    def _head_recurrence(
        self,
        qkv: Sequence[Value],
        gates: Sequence[Value],
        heads: StateHeads,
        groups: int,
        skips: str | None = None,
    ) -> Value:
        def by_head(name: str) -> Part:
            count = heads.num_value_heads
            return Part(Weight(self.prefix + name, (count,)), None, (0, count))

        _check_state(heads)
        return v.HeadRecurrence(
            width=heads.widths[2],
            qkv=concat(qkv),
            gates=concat(gates),
            log_rates=by_head("A_log"),
            step_biases=by_head("dt_bias"),
            skips=by_head(skips) if skips else None,
            heads=heads,
            groups=groups,
            cache=v.Cache(),
        )

    def _weight(self, name: str, *shape: int, is_scale: bool = False) -> Weight:
        return Weight(f"{self.prefix}{name}.weight", shape, is_scale=is_scale)

    def _bias(self, name: str, width: int) -> Weight:
        return Weight(f"{self.prefix}{name}.bias", (width,))

    def _product(self, x: Value, part: Part) -> Value:
        return v.Linear(width=part.rows[1] - part.rows[0], x=self._round(x), parts=(part,))

    def _round(self, x: Value) -> Value:
        """Rounds `x` to the model's dtype, as is done only where a value enters a product."""
        return x if x.rounded else self._rounded.setdefault(x, v.Round(width=x.width, x=x))


def after_layer(i: int) -> str:
    """Returns the name of a tower's output that is added to what text layer i gives."""
    return f"after layer {i}"


def activate(x: Value, activation: Nonlinearity) -> Value:
    if activation == "relu2":
        x = activate(x, "relu")
        return x * x
    return x if activation == "identity" else v.Pointwise(width=x.width, x=x, activation=activation)


def soft_cap(x: Value, cap: float | None) -> Value:
    return x if cap is None else activate(x * (1 / cap), "tanh") * cap


def rotate(x: Value, rope: Rope | None) -> Value:
    return x if rope is None else v.Rotate(width=x.width, x=x, rope=rope)


def rotate_rows(x: Value, angles: Value) -> Value:
    """Turns whole heads, which are as wide as `angles`."""
    rope = Rope(RotaryTable(Rotary(), angles.width), angles.width)  # only its sizes count
    return v.Rotate(width=x.width, x=x, rope=rope, angles=angles)


def by_position(table: PositionTable) -> Value:
    return v.ByPosition(width=table.width, table=table)


def merge_rows(x: Value, count: int) -> Value:
    return v.MergeRows(width=count * x.width, rounded=x.rounded, x=x, count=count)


def mean_rows(x: Value, count: int) -> Value:
    merged = merge_rows(x, count)
    first, *others = (merged[start : start + x.width] for start in range(0, merged.width, x.width))
    return sum(others, first) * (1 / count)


def is_of_tokens(node: Value) -> TypeGuard[v.Embed]:
    """Returns whether it reads a table with a row for each token of the vocabulary."""
    return isinstance(node, v.Embed) and (node.ids == TOKENS or isinstance(node.ids, v.FixedId))


def pick_rows(x: Value, ids: v.GivenIds) -> Value:
    return v.PickRows(width=x.width, rounded=x.rounded, x=x, ids=ids)


def unit_length(x: Value) -> Value:
    return v.UnitLength(width=x.width, x=x)


def concat(parts: Sequence[Value]) -> Value:
    return v.Concat(width=sum(x.width for x in parts), rounded=parts[0].rounded, parts=tuple(parts))


def _check_state(heads: StateHeads) -> None:
    if heads.num_value_heads % heads.num_key_heads:
        raise CheckpointError(
            f"config.json: {heads.num_value_heads} linear value heads cannot share "
            f"{heads.num_key_heads} key heads or groups evenly"
        )
    for size in (heads.key_dim, heads.value_dim):
        if not 0 < size <= MAX_HEAD_DIM:
            raise CheckpointError(
                f"config.json: a linear head has {size} elements, but may have 1 to {MAX_HEAD_DIM}"
            )


def _check(heads: Heads, window: int | None) -> None:
    if heads.num_heads % heads.num_kv_heads:
        raise CheckpointError(
            f"config.json: {heads.num_heads} attention heads cannot share "
            f"{heads.num_kv_heads} key-value heads evenly"
        )
    _check_head_dim("head_dim", heads.head_dim)
    if window is not None and window < 1:
        raise CheckpointError(f"config.json: sliding_window={window} is not positive")


def _check_head_dim(key: str, size: int) -> None:
    if size % 2 or not 0 < size <= MAX_HEAD_DIM:
        raise CheckpointError(
            f"config.json: {key} is {size}, but must be even and at most {MAX_HEAD_DIM}"
        )


def _check_routing(routing: Routing, num_experts: int) -> None:
    groups, kept = routing.groups, routing.top_groups
    if num_experts % groups or kept > groups or kept < groups == num_experts:
        raise CheckpointError(
            f"config.json: {num_experts} experts do not make {groups} equal groups of two or "
            f"more, of which a token keeps {kept}"
        )
    if not 0 < routing.top_k <= (offered := num_experts // groups * kept):
        raise CheckpointError(
            f"config.json: a token cannot choose {routing.top_k} of {offered} experts"
        )
