"""Mistral Small 4: DeepSeek-V3 with softmax routing, and Ministral 3's scale of the queries."""

from collections.abc import Mapping
from dataclasses import replace
from typing import ClassVar

from msgspec import field

from samebit.kernels.rotary import QueryScaleTable
from samebit.workers.graph.scope import Scope, by_position
from samebit.workers.graph.values import Route, Value
from samebit.workers.loading.gguf.model import GgufModel
from samebit.workers.models.config import Config, Count, Positive, Size
from samebit.workers.models.deepseek_v3 import DeepseekV3, latent_from_gguf
from samebit.workers.models.mistral import take_query_scale
from samebit.workers.models.rope import rope_settings

_DEFAULT_ROPE: Mapping[str, object] = dict(
    rope_type="yarn",
    factor=128.0,
    original_max_position_embeddings=8192,
    mscale=1.0,
    mscale_all_dim=1.0,
    llama_4_scaling_beta=0.1,
)


class Mistral4(DeepseekV3, kw_only=True):
    model_type: ClassVar[str] = "mistral4"
    class_prefix: ClassVar[str] = "Mistral4"
    draft_aliases: ClassVar[Mapping[str, str] | None] = None
    unfollowed: ClassVar[Mapping[str, object]] = dict(DeepseekV3.unfollowed, scoring_func="softmax")

    vocab_size: Size = 131072
    hidden_size: Size = 4096
    intermediate_size: Size = 12288
    num_hidden_layers: Size = 36
    num_attention_heads: Size = 32
    max_position_embeddings: Size = 1048576
    pad_token_id: int | None = 11
    q_lora_rank: Size | None = 1024
    kv_lora_rank: Size = 256
    qk_nope_head_dim: Size = 64
    first_k_dense_replace: Count = 0
    n_routed_experts: Size = 128
    num_experts_per_tok: Size = 4
    n_group: Size = 1
    topk_group: Size = 1
    routed_scaling_factor: Positive = 1.0
    query_scale: tuple[float, int] = field(default=(0.0, 1), name="_query_scale")  # (beta, period)

    def queries(self, m: Scope, x: Value) -> list[Value]:
        scale = by_position(QueryScaleTable(*self.query_scale))
        return [q * scale for q in super().queries(m, x)]

    def choose(self, m: Scope, logits: Value) -> Route:
        return m.route(logits, replace(self.routing, scoring="softmax"))

    def resolve(self, config: Config, max_model_len: int | None) -> None:
        is_given = config.get("rope_parameters") or config.get("rope_scaling")
        given = (rope_settings(config) or {}) if is_given else dict(_DEFAULT_ROPE)
        self.query_scale = take_query_scale(given)
        # transformers says that qk_rope_head_dim turns as its share of the whole head.
        share = self.qk_rope_head_dim / (self.qk_nope_head_dim + self.qk_rope_head_dim)
        if given.get("partial_rotary_factor") == share:
            del given["partial_rotary_factor"]
        super().resolve(config | {"rope_parameters": given, "rope_scaling": None}, max_model_len)


def _from_gguf(file: GgufModel) -> Config:
    if (gating := file.get("expert_gating_func", 0)) > 1:  # 1 is softmax
        raise file.refuse(f"Mistral 4 with expert_gating_func={gating}")
    config = latent_from_gguf(file, "mistral4")
    rope = config["rope_parameters"]
    period = rope.setdefault("original_max_position_embeddings", file.context_length)
    if file.get("attention.temperature_length", period) != period:
        raise file.refuse("attention.temperature_length, other than original_context_length,")
    # A file without this key leaves its queries alone, as it does in llama.cpp.
    rope["llama_4_scaling_beta"] = file.get("attention.temperature_scale", 0.0)
    return config


GGUF = {"mistral4": _from_gguf}
