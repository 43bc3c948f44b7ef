"""ModernBERT: an encoder with rotary, gated MLPs, norms before its branches and sliding layers."""

from collections.abc import Mapping
from typing import ClassVar, Literal

from msgspec import Struct, field

from samebit.kernels.interface import PoolMode
from samebit.kernels.rotary import Rotary
from samebit.workers.graph.scope import Heads, Scope, rotate
from samebit.workers.graph.values import Value
from samebit.workers.models.config import (
    Config,
    LayerType,
    Size,
    activation_named,
    parse,
    types_of_layers,
)
from samebit.workers.models.heads import Dense, Head, LayerNorm, Purpose, make_head
from samebit.workers.models.model import Model
from samebit.workers.models.rope import read_rotary, rope_of, rope_settings


class _Reach(Struct):
    sliding_window: Size | None = None  # half of `local_attention`, which it overrides


class ModernBert(Model, kw_only=True):
    model_type: ClassVar[str] = "modernbert"
    class_prefix: ClassVar[str] = "ModernBert"
    unfollowed: ClassVar[Mapping[str, object]] = dict(
        causal_mask=False, is_causal=False, per_layer_config={}
    )

    vocab_size: Size = 50368
    hidden_size: Size = 768
    intermediate_size: Size = 1152
    num_hidden_layers: Size = 22
    num_attention_heads: Size = 12
    hidden_activation: str = "gelu"
    max_position_embeddings: Size = 8192
    norm_eps: float = 1e-5
    norm_bias: bool = False
    attention_bias: bool = False
    mlp_bias: bool = False
    local_attention: Size = 128
    global_attn_every_n_layers: Size = 3
    layer_types: list[LayerType] | None = None
    classifier_pooling: Literal["cls", "mean"] = "cls"
    classifier_bias: bool = False
    classifier_activation: str = "gelu"
    # Set by `resolve`.
    rotary: Rotary = field(default=Rotary(), name="_rotary")
    sliding_rotary: Rotary = field(default=Rotary(), name="_sliding_rotary")

    def states(self, m: Scope) -> Value:
        h = m.embed("embeddings.tok_embeddings", self.vocab_size, self.hidden_size)
        h = self.norm(m, "embeddings.norm", h)
        for i, kind in enumerate(self.layer_types or ()):
            layer = m.at(f"layers.{i}")
            x = self.norm(layer, "attn_norm", h) if i else h
            h = h + self.attention(layer.at("attn"), x, slides=kind == "sliding_attention")
            h = h + self.mlp(layer.at("mlp"), self.norm(layer, "mlp_norm", h))
        return self.norm(m, "final_norm", h)

    def attention(self, m: Scope, x: Value, slides: bool) -> Value:
        count = self.num_attention_heads
        heads = Heads(count, count, self.hidden_size // count)
        rope = rope_of(self.sliding_rotary if slides else self.rotary, heads.head_dim)
        window = self.local_attention // 2 + 1 if slides else None  # half on each side
        q, k, v = m.linears("Wqkv", x, heads, self.attention_bias)
        a = m.attention(rotate(q, rope), rotate(k, rope), v, heads, window=window, causal=False)
        return m.linear("Wo", a, self.hidden_size, self.attention_bias)

    def mlp(self, m: Scope, x: Value) -> Value:
        width, activation = self.intermediate_size, activation_named(self.hidden_activation)
        return m.gated_mlp(x, width, activation, self.mlp_bias, gate_and_up="Wi", down="Wo")

    def norm(self, m: Scope, name: str, x: Value) -> Value:
        return m.layer_norm(name, x, self.norm_eps, self.norm_bias)

    def head(self, config: Config, purpose: Purpose) -> Head:
        activation = activation_named(self.classifier_activation)
        before = (
            Dense("head.dense", self.hidden_size, activation, self.classifier_bias),
            LayerNorm("head.norm", self.norm_eps, self.norm_bias),
        )
        is_mean = purpose == "classify" and self.classifier_pooling == "mean"
        mode: PoolMode = "mean" if is_mean else "first"
        return make_head(config, purpose, mode, classifier="classifier", before=before)

    def unused_tensors(self, purpose: Purpose) -> str:
        return r"(decoder|head)\..*" if purpose == "embed" else r"decoder\..*"

    def resolve(self, config: Config, max_model_len: int | None) -> None:
        count, period = self.num_hidden_layers, self.global_attn_every_n_layers
        self.layer_types = types_of_layers(self.layer_types, lambda i: i % period, count)
        self.global_attn_every_n_layers = 3  # `layer_types` now says all
        if reach := parse(config, _Reach).sliding_window:
            self.local_attention = 2 * reach
        full, trained = rope_settings(config), self.max_position_embeddings
        sliding = rope_settings(config, "sliding_attention", scales_all=True)
        theta = config.get("global_rope_theta", 160_000.0)
        local_theta = config.get("local_rope_theta", 10_000.0) or theta
        self.rotary = read_rotary(config, full, theta, trained)
        self.sliding_rotary = read_rotary(config, sliding, local_theta, trained)

    @property
    def is_encoder(self) -> bool:
        return True
