"""DeepSeek-V3: latent attention, and a mixture of experts that are chosen by groups."""

import math
from collections.abc import Mapping
from typing import ClassVar

from msgspec import Struct, field

from samebit.kernels.interface import Routing
from samebit.kernels.rotary import yarn_amplitude
from samebit.workers.graph.scope import Scope, rotate
from samebit.workers.graph.values import Rope, Route, Value
from samebit.workers.loading.gguf.model import GgufModel
from samebit.workers.models.config import Config, Count, NonNegative, Positive, Size, parse
from samebit.workers.models.heads import Purpose
from samebit.workers.models.llama import MLP, Llama, llama_from_gguf
from samebit.workers.models.rope import rope_of, rope_settings

_LATENT_EPS = 1e-6  # whatever rms_norm_eps is, as in transformers


class _Scaling(Struct):
    mscale_all_dim: NonNegative = 0.0


class DeepseekMoe(Llama, kw_only=True):
    """The layers of experts that DeepSeek-V3 shares with several other families."""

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
        if not self.has_experts(i):
            return h + self.mlp(m, x)
        h = h + self.mixture(m.at("mlp"), x)
        if width := self.n_shared_experts * self.moe_intermediate_size:
            h = h + m.at("mlp.shared_experts").gated_mlp(x, width, self.activation)
        return h

    def mixture(self, m: Scope, x: Value) -> Value:
        choices = self.choose(m, m.router("gate", x, self.n_routed_experts))
        return m.experts("experts", x, choices, self.moe_intermediate_size, self.activation)

    def choose(self, m: Scope, logits: Value) -> Route:
        return m.route(logits, self.routing, bias="gate.e_score_correction_bias")

    def has_experts(self, i: int) -> bool:
        return i >= self.first_k_dense_replace

    @property
    def routing(self) -> Routing:
        return Routing(
            self.num_experts_per_tok,
            scoring="sigmoid",
            normalize=self.norm_topk_prob,
            scale=self.routed_scaling_factor,
            groups=self.n_group,
            top_groups=self.topk_group,
        )

    def resolve(self, config: Config, max_model_len: int | None) -> None:
        self.n_routed_experts = self.num_local_experts or self.n_routed_experts
        self.num_local_experts = None
        super().resolve(config, max_model_len)

    def unused_tensors(self, purpose: Purpose) -> str:
        """Adds the extra layer that predicts a second token, and shared experts saved empty."""
        unused = [super().unused_tensors(purpose), rf"layers\.{self.num_hidden_layers}\..*"]
        return "|".join(unused + [r".*\.shared_experts\..*"] * (not self.n_shared_experts))


class DeepseekV3(DeepseekMoe, kw_only=True):
    model_type: ClassVar[str] = "deepseek_v3"
    class_prefix: ClassVar[str] = "DeepseekV3"
    draft_aliases: ClassVar[Mapping[str, str] | None] = {}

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
    mscale: float = field(default=1.0, name="_mscale")  # set by `resolve`

    def attention(self, m: Scope, x: Value, i: int) -> Value:
        """Uses the absorbed form: queries move into the latent's space, and no key is made."""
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

    def resolve(self, config: Config, max_model_len: int | None) -> None:
        self.head_dim, self.num_key_value_heads = self.qk_rope_head_dim, None
        super().resolve(config, max_model_len)
        scaling = parse(rope_settings(config) or {}, _Scaling)
        self.mscale = yarn_amplitude(self.rotary.factor, scaling.mscale_all_dim)


def require_sigmoid_routing(file: GgufModel) -> None:
    """A file that omits the key shows it by its biases."""
    gating = file.get("expert_gating_func", 0)  # 1 is softmax, and 2 sigmoid
    has_biases = file.has_in_layers("exp_probs_b.bias")
    if gating not in (0, 2) or (file.num_experts and not has_biases):
        raise file.refuse(
            f"routing other than by sigmoid with exp_probs_b, as in DeepSeek-V2 "
            f"(expert_gating_func={gating}),"
        )


def experts_from_gguf(file: GgufModel, model_type: str) -> Config:
    file.rename({f"ffn_{x}_shexp": f"mlp.shared_experts.{x}_proj" for x in MLP})
    file.rename({"exp_probs_b.bias": "mlp.gate.e_score_correction_bias"})
    width, shared = file.width("expert_feed_forward_length"), file.get("expert_shared_count", 0)
    file.fitting("expert_shared_count times expert_feed_forward_length", shared * width)
    return llama_from_gguf(file, model_type) | {
        "first_k_dense_replace": file.get("leading_dense_block_count", 0),
        "moe_intermediate_size": width,
        "n_shared_experts": shared,
        "n_group": file.get("expert_group_count", 0) or 1,
        "topk_group": file.get("expert_group_used_count", 0) or 1,
        "norm_topk_prob": file.get("expert_weights_norm", False),
        "routed_scaling_factor": file.get("expert_weights_scale", 0.0) or 1.0,
    }


def latent_from_gguf(file: GgufModel, model_type: str) -> Config:
    # Older files have kv_b, and newer ones k_b and v_b.
    file.rename({f"attn_{x}": f"self_attn.{x}_proj" for x in ("q_a", "q_b", "kv_b", "k_b", "v_b")})
    file.rename({f"attn_{x}_norm": f"self_attn.{x}_layernorm" for x in ("q_a", "kv_a")})
    file.rename({"attn_kv_a_mqa": "self_attn.kv_a_proj_with_mqa"})
    config, rope_dim = experts_from_gguf(file, model_type), file.get("rope.dimension_count", 0)
    rope = config["rope_parameters"]
    rope.pop("partial_rotary_factor", None)
    if "mscale" in rope:  # this converter writes a tenth of it, and llama.cpp takes it for both
        rope["mscale"] = rope["mscale_all_dim"] = round(10 * rope["mscale_all_dim"], 6)
    value_dim = file.get("attention.value_length_mla", 0) or file.get("attention.value_length", 1)
    file.fitting("attention.head_count times value_length", file.num_heads * value_dim)
    return config | {
        "q_lora_rank": file.width("attention.q_lora_rank") or None,
        "kv_lora_rank": file.width("attention.kv_lora_rank"),
        "qk_nope_head_dim": file.head_dim - rope_dim,
        "qk_rope_head_dim": rope_dim,
        "v_head_dim": value_dim,
    }


def _from_gguf(file: GgufModel) -> Config:
    if file.get("attention.temperature_scale", 0.0):
        raise file.refuse("deepseek2 with attention.temperature_scale")
    require_sigmoid_routing(file)
    return latent_from_gguf(file, "deepseek_v3")


GGUF = {"deepseek2": _from_gguf}
