"""DeepSeek-V3: latent attention, and a mixture of experts that are chosen by groups."""

import math
from collections.abc import Mapping
from typing import ClassVar

from msgspec import Struct, field

from samebit.kernels.interface import Routing
from samebit.kernels.rotary import yarn_amplitude
from samebit.workers.graph.scope import Scope, rotate
from samebit.workers.graph.values import Rope, Value
from samebit.workers.models.config import Config, Count, NonNegative, Positive, Size, parse
from samebit.workers.models.heads import Purpose
from samebit.workers.models.llama import Llama
from samebit.workers.models.rope import rope_of, rope_settings

_LATENT_EPS = 1e-6  # whatever rms_norm_eps is, as in transformers


class _Scaling(Struct):
    mscale_all_dim: NonNegative = 0.0


class DeepseekMoe(Llama, kw_only=True):
    """The layers, which GLM-4-MoE has too."""

    unfollowed: ClassVar[Mapping[str, object]] = dict(
        Llama.unfollowed,
        mlp_bias=False,
        moe_layer_freq=1,
        scoring_func="sigmoid",
        topk_method="noaux_tc",
    )

    first_k_dense_replace: Count = 3
    moe_intermediate_size: Size = 2048
    n_routed_experts: Size = 256
    num_local_experts: Size | None = None  # transformers' other name for it
    n_shared_experts: Count = 1
    num_experts_per_tok: Size = 8
    n_group: Size = 8
    topk_group: Size = 4
    norm_topk_prob: bool = True
    routed_scaling_factor: Positive = 2.5

    def layer(self, m: Scope, h: Value, i: int) -> Value:
        h = h + self.attention(m.at("self_attn"), self.norm(m, "input_layernorm", h), i)
        x = self.norm(m, "post_attention_layernorm", h)
        if i < self.first_k_dense_replace:
            return h + self.mlp(m, x)
        h = h + self.mixture(m.at("mlp"), x)
        if width := self.n_shared_experts * self.moe_intermediate_size:
            h = h + m.at("mlp.shared_experts").gated_mlp(x, width, self.activation)
        return h

    def mixture(self, m: Scope, x: Value) -> Value:
        routing = Routing(
            self.num_experts_per_tok,
            scoring="sigmoid",
            normalize=self.norm_topk_prob,
            scale=self.routed_scaling_factor,
            groups=self.n_group,
            top_groups=self.topk_group,
        )
        logits = m.router("gate", x, self.n_routed_experts)
        choices = m.route(logits, routing, bias="gate.e_score_correction_bias")
        return m.experts("experts", x, choices, self.moe_intermediate_size, self.activation)

    def settle(self, config: Config, max_model_len: int | None) -> None:
        self.n_routed_experts = self.num_local_experts or self.n_routed_experts
        self.num_local_experts = None
        super().settle(config, max_model_len)

    def unused_tensors(self, purpose: Purpose) -> str:
        """The layer after the last predicts a second token. No shared experts are saved empty."""
        unused = [super().unused_tensors(purpose), rf"layers\.{self.num_hidden_layers}\..*"]
        return "|".join(unused + [r".*\.shared_experts\..*"] * (not self.n_shared_experts))


class DeepseekV3(DeepseekMoe, kw_only=True):
    model_type: ClassVar[str] = "deepseek_v3"
    class_prefix: ClassVar[str] = "DeepseekV3"

    vocab_size: Size = 129280
    hidden_size: Size = 7168
    intermediate_size: Size = 18432
    num_hidden_layers: Size = 61
    num_attention_heads: Size = 128
    max_position_embeddings: Size = 4096
    q_lora_rank: Size | None = 1536
    kv_lora_rank: Size = 512
    qk_nope_head_dim: Size = 128
    qk_rope_head_dim: Size = 64
    v_head_dim: Size = 128
    rope_interleave: bool | None = True
    mscale: float = field(default=1.0, name="_mscale")  # set by `settle`

    def attention(self, m: Scope, x: Value, i: int) -> Value:
        """The absorbed form: queries move into the latent's space, and no head's key is made."""
        count, rank, bias = self.num_attention_heads, self.kv_lora_rank, self.attention_bias
        q, q_rope = self.queries(m, x)
        kv = m.linear("kv_a_proj_with_mqa", x, rank + self.qk_rope_head_dim, bias)
        a = m.latent_attention(
            m.each_head("k_b_proj", q, count, rank),
            rotate(q_rope, self.rope(i)),
            m.rms_norm("kv_a_layernorm", kv[:rank], _LATENT_EPS),
            rotate(kv[rank:], self.rope(i)),
            self.mscale * self.mscale / math.sqrt(self.qk_nope_head_dim + self.qk_rope_head_dim),
        )
        a = m.each_head("v_b_proj", a, count, self.v_head_dim)
        return m.linear("o_proj", a, self.hidden_size, bias)

    def queries(self, m: Scope, x: Value) -> list[Value]:
        count, widths = self.num_attention_heads, (self.qk_nope_head_dim, self.qk_rope_head_dim)
        if self.q_lora_rank is None:
            return m.head_parts("q_proj", x, count, widths)
        x = m.linear("q_a_proj", x, self.q_lora_rank, self.attention_bias)
        return m.head_parts("q_b_proj", m.rms_norm("q_a_layernorm", x, _LATENT_EPS), count, widths)

    def rope(self, i: int) -> Rope:
        return rope_of(self.rotary, self.qk_rope_head_dim, interleaved=bool(self.rope_interleave))

    @property
    def latent_head_dims(self) -> tuple[int, int]:
        return self.qk_nope_head_dim, self.v_head_dim

    def settle(self, config: Config, max_model_len: int | None) -> None:
        self.head_dim, self.num_key_value_heads = self.qk_rope_head_dim, None
        super().settle(config, max_model_len)
        scaling = parse(rope_settings(config) or {}, _Scaling)
        self.mscale = yarn_amplitude(self.rotary.factor, scaling.mscale_all_dim)
