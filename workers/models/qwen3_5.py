"""Qwen3.5: three layers of the gated delta rule to each one of gated attention.

The larger models have a mixture of experts for each MLP, with one more that every token uses.
"""

from collections.abc import Mapping
from typing import ClassVar, Literal

from samebit.kernels.interface import DeltaHeads, Routing
from samebit.kernels.rotary import Rotary
from samebit.workers.graph.scope import Scope, activate, rotate
from samebit.workers.graph.values import Value
from samebit.workers.models.config import Config, Size, require_one_a_layer
from samebit.workers.models.heads import Purpose
from samebit.workers.models.llama import Llama
from samebit.workers.models.rope import read_rotary, rope_settings

_LayerType = Literal["linear_attention", "full_attention"]


class Qwen3_5(Llama, kw_only=True):
    model_type: ClassVar[str] = "qwen3_5_text"
    class_prefix: ClassVar[str] = "Qwen3_5"
    unfollowed: ClassVar[Mapping[str, object]] = dict(
        Llama.unfollowed, attn_output_gate=True, mlp_only_layers=[], output_gate_type="swish"
    )

    vocab_size: Size = 248_320
    intermediate_size: Size = 12288
    num_attention_heads: Size = 16
    num_key_value_heads: Size | None = 4
    head_dim: Size | None = 256
    max_position_embeddings: Size = 32768
    linear_conv_kernel_dim: Size = 4
    linear_num_key_heads: Size = 16
    linear_num_value_heads: Size = 32
    linear_key_head_dim: Size = 128
    linear_value_head_dim: Size = 128
    full_attention_interval: Size = 4
    layer_types: list[_LayerType] | None = None  # type: ignore[assignment]

    def layer(self, m: Scope, h: Value, i: int) -> Value:
        x = self.norm(m, "input_layernorm", h)
        if self.layer_types and self.layer_types[i] == "linear_attention":
            h = h + self.delta_net(m.at("linear_attn"), x)
        else:
            h = h + self.attention(m.at("self_attn"), x, i)
        return h + self.mlp(m, self.norm(m, "post_attention_layernorm", h))

    def delta_net(self, m: Scope, x: Value) -> Value:
        heads = self.delta_heads
        groups, count = heads.num_key_heads, heads.num_value_heads
        qkv = m.linears("in_proj_qkv", x, heads.widths, groups=groups)
        (z,) = m.linears("in_proj_z", x, heads.widths[2:], groups=groups)
        gates = m.linears(("in_proj_a", "in_proj_b"), x, (count, count), groups=groups)
        qkv = m.conv("conv1d", qkv, self.linear_conv_kernel_dim, self.activation)
        y = m.delta_rule(qkv, gates, heads)
        y = m.rms_norm("norm", y, self.rms_norm_eps, width=heads.value_dim)
        return m.linear("out_proj", y * activate(z, "silu"), x.width)

    def attention(self, m: Scope, x: Value, i: int) -> Value:
        heads, bias = self.heads, self.attention_bias
        count, groups, size = heads
        q, gate = m.head_parts("q_proj", x, count, (size, size), bias, groups=groups)
        k, v = m.linears(("k_proj", "v_proj"), x, heads.widths[1:], bias, groups=groups)
        q = rotate(self.norm(m, "q_norm", q, heads.head_dim), self.rope(i))
        k = rotate(self.norm(m, "k_norm", k, heads.head_dim), self.rope(i))
        a = m.attention(q, k, v, heads, rounded=False)
        return m.linear("o_proj", a * activate(gate, "sigmoid"), x.width, bias)

    def mlp(self, m: Scope, x: Value) -> Value:
        return m.at("mlp").gated_mlp(x, self.intermediate_size, self.activation)

    def norm(self, m: Scope, name: str, x: Value, width: int = 0) -> Value:
        return m.rms_norm(name, x, self.rms_norm_eps, width=width, offset=1)

    def settle(self, config: Config, max_model_len: int | None) -> None:
        layers, interval = range(self.num_hidden_layers), self.full_attention_interval
        kinds = self.layer_types or [
            "linear_attention" if (i + 1) % interval else "full_attention" for i in layers
        ]
        require_one_a_layer("layer_types", kinds, len(layers))
        super().settle(config, max_model_len)
        self.layer_types, self.full_attention_interval = kinds, 4

    def read_rotary(self, config: Config, max_model_len: int | None) -> Rotary:
        # The sections share the angles out among an image's axes. A text has one axis.
        given = {k: x for k, x in (rope_settings(config) or {}).items() if "mrope" not in k}
        config = {"partial_rotary_factor": 0.25} | config
        theta, trained = config.get("rope_theta", self.default_theta), self.max_position_embeddings
        return read_rotary(config, given, theta, trained, max_model_len, partial=True)

    def unused_tensors(self, purpose: Purpose) -> str:
        return super().unused_tensors(purpose) + r"|(mtp|visual)\..*"

    @property
    def delta_heads(self) -> DeltaHeads:
        return DeltaHeads(
            self.linear_num_key_heads,
            self.linear_num_value_heads,
            self.linear_key_head_dim,
            self.linear_value_head_dim,
        )


class Qwen3_5Moe(Qwen3_5, kw_only=True):
    model_type: ClassVar[str] = "qwen3_5_moe_text"
    class_prefix: ClassVar[str] = "Qwen3_5Moe"

    hidden_size: Size = 2048
    num_hidden_layers: Size = 40
    num_key_value_heads: Size | None = 2
    num_experts: Size = 256
    num_experts_per_tok: Size = 8
    moe_intermediate_size: Size = 512
    shared_expert_intermediate_size: Size = 512

    def mlp(self, m: Scope, x: Value) -> Value:
        m, activation = m.at("mlp"), self.activation
        choices = m.route(m.router("gate", x, self.num_experts), Routing(self.num_experts_per_tok))
        routed = m.experts("experts", x, choices, self.moe_intermediate_size, activation)
        shared = m.at("shared_expert").gated_mlp(
            x, self.shared_expert_intermediate_size, activation
        )
        return routed + shared * activate(m.router("shared_expert_gate", x, 1), "sigmoid")
