"""Gemma 4: wider heads in full layers, an embedding for each layer, shared caches, and experts."""

import math
from collections.abc import Mapping
from functools import partial
from typing import ClassVar

from msgspec import Struct, field

from samebit.kernels.interface import Routing
from samebit.kernels.rotary import Rotary
from samebit.workers.graph.scope import Heads, Scope, activate, rotate
from samebit.workers.graph.values import FixedId, Value
from samebit.workers.loading.gguf.model import GgufModel
from samebit.workers.models.config import Config, Count, Size, parse
from samebit.workers.models.gemma import GGUF_NORMS, Gemma3
from samebit.workers.models.heads import Purpose
from samebit.workers.models.llama import GGUF_NAMES, MLP
from samebit.workers.models.rope import read_rotary, rope_of, rope_settings
from samebit.workers.protocol import CheckpointError


class _LayerHeads(Struct, frozen=True, forbid_unknown_fields=True):
    head_dim: Size | None = None
    num_key_value_heads: Size | None = None


class _Overrides(Struct):
    """The full layers' heads, as published configs or transformers' per-layer entries give them."""

    global_head_dim: Size = 512
    num_global_key_value_heads: Size | None = None
    per_layer_config: dict[str, _LayerHeads] | None = None


class Gemma4(Gemma3, kw_only=True):
    model_type: ClassVar[str] = "gemma4_text"
    class_prefix: ClassVar[str] = "Gemma4"
    unfollowed: ClassVar[Mapping[str, object]] = dict(
        attn_logit_softcapping=None,
        use_bidirectional_attention="vision",  # which only concerns images
    )
    tensor_aliases: ClassVar[Mapping[str, str]] = {
        r"\.router\.scale$": ".router.norm.weight",
        r"\.moe\.experts\.": ".experts.",  # vLLM's name, which some NVFP4 checkpoints have
    }

    vocab_size: Size = 262144
    num_hidden_layers: Size = 30
    sliding_window: int | None = 512
    use_bidirectional_attention: bool | None = field(default=None, name="_never_bidirectional")
    vocab_size_per_layer_input: Count = 262144
    hidden_size_per_layer_input: Count | None = 256
    sliding_window_pattern: Size = field(default=6, name="_always_six")
    attention_k_eq_v: bool = False
    num_kv_shared_layers: Count = 0
    use_double_wide_mlp: bool = False
    enable_moe_block: bool | None = False
    num_experts: Count | None = None
    top_k_experts: Count | None = None
    moe_intermediate_size: Count | None = None
    layer_heads: tuple[Heads, ...] = field(default=(), name="_layer_heads")  # set by `resolve`

    def states(self, m: Scope) -> Value:
        h = m.with_images(self.embed(m))
        width = self.hidden_size_per_layer_input
        layer_inputs = self.layer_inputs(m, h, width) if width else None
        latest: dict[bool, list[Value]] = {}  # keys and values, by whether the layer slides
        for i in range(self.num_hidden_layers):
            layer = m.at(f"layers.{i}")
            h = self.branches(layer, h, i, latest)
            if layer_inputs and width:
                gate = activate(layer.linear("per_layer_input_gate", h, width), self.activation)
                y = gate * layer_inputs[i * width : (i + 1) * width]
                y = layer.linear("per_layer_projection", y, h.width)
                h = h + self.norm(layer, "post_per_layer_input_norm", y)
            h = layer.times_scalar("layer_scalar", h)
        return self.norm(m, "norm", h)

    def layer_inputs(self, m: Scope, h: Value, width: int) -> Value:
        total = self.num_hidden_layers * width
        table = partial(m.embed, "embed_tokens_per_layer", self.vocab_size_per_layer_input, total)
        own = m.for_images(table(), table(FixedId(self.pad_token_id or 0)))
        projected = m.linear("per_layer_model_projection", h, total) * (1 / math.sqrt(h.width))
        projected = self.norm(m, "per_layer_projection_norm", projected, width)
        return (projected + own * math.sqrt(width)) * math.sqrt(0.5)

    def branches(self, m: Scope, h: Value, i: int, latest: dict[bool, list[Value]]) -> Value:
        a = self.shared_attention(m.at("self_attn"), self.norm(m, "input_layernorm", h), i, latest)
        h = h + self.norm(m, "post_attention_layernorm", a)
        x = self.norm(m, "pre_feedforward_layernorm", h)
        width = self.intermediate_size * (2 if self.use_double_wide_mlp and self.shares(i) else 1)
        y = m.at("mlp").gated_mlp(x, width, self.activation)
        if self.enable_moe_block:
            y = self.norm(m, "post_feedforward_layernorm_1", y)
            y = y + self.norm(m, "post_feedforward_layernorm_2", self.mixture(m, h))
        return h + self.norm(m, "post_feedforward_layernorm", y)

    def mixture(self, m: Scope, h: Value) -> Value:
        assert self.num_experts and self.top_k_experts and self.moe_intermediate_size
        scaled = self.norm(m, "router.norm", h) * (1 / math.sqrt(h.width))
        logits = m.router("router.proj", scaled, self.num_experts)
        choices = m.route(logits, Routing(self.top_k_experts), scales="router.per_expert_scale")
        x = self.norm(m, "pre_feedforward_layernorm_2", h)
        return m.experts("experts", x, choices, self.moe_intermediate_size, self.activation)

    def shared_attention(
        self, m: Scope, x: Value, i: int, latest: dict[bool, list[Value]]
    ) -> Value:
        heads, slides = self.layer_heads[i], self.slides(i)
        rope = rope_of(self.sliding_rotary if slides else self.rotary, heads.head_dim)
        names = ("q_proj", "k_proj", "k_proj" if self.attention_k_eq_v and not slides else "v_proj")
        q, k, v = m.linears(names, x, heads, self.attention_bias)
        q = rotate(self.norm(m, "q_norm", q, heads.head_dim), rope)
        if not self.shares(i):
            k = rotate(self.norm(m, "k_norm", k, heads.head_dim), rope)
            latest[slides] = [k, m.rms_norm(None, v, self.rms_norm_eps, width=heads.head_dim)]
        k, v = latest[slides]
        a = m.attention(q, k, v, heads, scale=1, window=self.window(i))
        return m.linear("o_proj", a, self.hidden_size, self.attention_bias)

    def norm(self, m: Scope, name: str, x: Value, width: int = 0) -> Value:
        return m.rms_norm(name, x, self.rms_norm_eps, width=width)

    def shares(self, i: int) -> bool:
        """Returns whether layer i reads the cache of an earlier layer of its kind."""
        return i >= self.num_hidden_layers - self.num_kv_shared_layers

    def unused_tensors(self, purpose: Purpose) -> str:
        sharing = "|".join(str(i) for i in range(self.num_hidden_layers) if self.shares(i))
        own = rf"layers\.({sharing})\.self_attn\.[kv]_(proj|norm)\..*"
        return f"{super().unused_tensors(purpose)}|{own}"

    def resolve(self, config: Config, max_model_len: int | None) -> None:
        super().resolve(config, max_model_len)
        assert self.layer_types is not None
        self.layer_types[-1] = "full_attention"  # as transformers forces
        layers = range(self.num_hidden_layers)
        self.layer_heads = tuple(self._heads_of(i, parse(config, _Overrides)) for i in layers)
        owned = {self.slides(i): self.layer_heads[i] for i in layers if not self.shares(i)}
        if any(owned.get(self.slides(i)) != self.layer_heads[i] for i in layers if self.shares(i)):
            raise CheckpointError(
                f"config.json: num_kv_shared_layers={self.num_kv_shared_layers} leaves a layer "
                "with no earlier one of its kind to share keys and values with"
            )
        if self.hidden_size_per_layer_input and self.vocab_size_per_layer_input < self.vocab_size:
            raise CheckpointError("config.json: vocab_size_per_layer_input is below vocab_size")
        self.enable_moe_block = bool(self.enable_moe_block)
        for name in ("num_experts", "top_k_experts", "moe_intermediate_size"):
            if not self.enable_moe_block:
                setattr(self, name, None)  # so that it is not in the fingerprint
            elif not getattr(self, name):
                raise CheckpointError(f"config.json: enable_moe_block needs a positive {name}")

    def read_rotary(self, config: Config, max_model_len: int | None) -> Rotary:
        given = rope_settings(config)
        if not config.get("rope_parameters"):
            given = dict(rope_type="proportional", partial_rotary_factor=0.25)
        return read_rotary(config, given, self.default_theta, self.max_position_embeddings)

    def _heads_of(self, i: int, overrides: _Overrides) -> Heads:
        own = _LayerHeads()
        if overrides.per_layer_config is not None:
            by_layer = {key.lstrip("0") or "0": x for key, x in overrides.per_layer_config.items()}
            own = by_layer.get(str(i), own)
        elif not self.slides(i):
            count = overrides.num_global_key_value_heads if self.attention_k_eq_v else None
            own = _LayerHeads(overrides.global_head_dim, count)
        count, kv_count, width = self.heads
        return Heads(count, own.num_key_value_heads or kv_count, own.head_dim or width)


class Gemma4Unified(Gemma4, kw_only=True):
    """The text model of Gemma 4 12B, which has no embeddings for layers and no experts."""

    model_type: ClassVar[str] = "gemma4_unified_text"
    class_prefix: ClassVar[str] = "Gemma4Unified"

    max_position_embeddings: Size = 262144
    sliding_window: int | None = 1024
    hidden_size_per_layer_input: Count | None = field(default=0, name="_no_layer_inputs")
    enable_moe_block: bool | None = field(default=False, name="_no_experts")


def _from_gguf(file: GgufModel) -> Config:
    file.rename({**GGUF_NAMES, **GGUF_NORMS, **_GGUF_NAMES})
    file.keep_scale("ffn_down_exps")  # the converter multiplies NVFP4's scales by the router's
    config = file.sizes("gemma4_text") | file.windows(6)
    widths, kinds = file.by_layer("feed_forward_length"), config["layer_types"]
    kv_heads = file.by_layer("attention.head_count_kv", 1)
    sliding_dim = file.width("attention.key_length_swa")
    first_full = kinds.index("full_attention") if "full_attention" in kinds else 0
    for i, kind in enumerate(kinds):
        head_dim = file.head_dim if kind == "full_attention" else sliding_dim
        file.split_qkv(i, file.num_heads * head_dim, kv_heads[i] * head_dim)
    return config | {
        **file.two_ropes(file.proportional_rope()),
        "head_dim": sliding_dim,
        "global_head_dim": file.head_dim,
        "num_key_value_heads": kv_heads[0],
        "num_global_key_value_heads": kv_heads[first_full],
        "attention_k_eq_v": not any(
            file.has(f"blk.{first_full}.attn_{x}.weight") for x in ("v", "qkv")
        ),
        "intermediate_size": widths[0],
        "use_double_wide_mlp": widths[-1] != widths[0],
        "num_kv_shared_layers": file.get("attention.shared_kv_layers", 0),
        "hidden_size_per_layer_input": file.width("embedding_length_per_layer_input"),
        "vocab_size_per_layer_input": config["vocab_size"],
        "enable_moe_block": file.num_experts > 0,
        "num_experts": file.num_experts,
        "top_k_experts": file.get("expert_used_count", 0),
        "moe_intermediate_size": file.width("expert_feed_forward_length"),
        "final_logit_softcapping": file.typed("final_logit_softcapping", float),
    }


_GGUF_NAMES = {
    "per_layer_token_embd": "embed_tokens_per_layer",
    "per_layer_model_proj": "per_layer_model_projection",
    "per_layer_proj_norm": "per_layer_projection_norm",
    "inp_gate": "per_layer_input_gate",
    "proj": "per_layer_projection",
    "post_norm": "post_per_layer_input_norm",
    "layer_output_scale.weight": "layer_scalar",
    "ffn_gate_inp": "router.proj",
    "ffn_gate_inp.scale": "router.scale",
    "ffn_down_exps.scale": "router.per_expert_scale",
    **{f"ffn_{x}_exps": f"experts.{x}_proj" for x in (*MLP, "gate_up")},
    "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
    **{f"post_ffw_norm_{n}": f"post_feedforward_layernorm_{n}" for n in (1, 2)},
}
GGUF = {"gemma4": _from_gguf}
