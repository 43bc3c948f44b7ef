"""GLM-4.7-Flash: DeepSeek-V3, with a list of the layers that have experts.

Its GGUF files are DeepSeek's.
"""

from typing import ClassVar, Literal

from samebit.workers.models.config import Config, Count, Positive, Size, require_one_a_layer
from samebit.workers.models.deepseek_v3 import DeepseekV3


class Glm4MoeLite(DeepseekV3, kw_only=True):
    model_type: ClassVar[str] = "glm4_moe_lite"
    class_prefix: ClassVar[str] = "Glm4MoeLite"

    vocab_size: Size = 154880
    hidden_size: Size = 2048
    intermediate_size: Size = 10240
    num_hidden_layers: Size = 47
    num_attention_heads: Size = 20
    max_position_embeddings: Size = 202752
    rms_norm_eps: float = 1e-5
    q_lora_rank: Size | None = 768
    qk_nope_head_dim: Size = 192
    v_head_dim: Size = 256
    first_k_dense_replace: Count = 1
    mlp_layer_types: list[Literal["dense", "sparse"]] | None = None
    moe_intermediate_size: Size = 1536
    n_routed_experts: Size = 64
    num_experts_per_tok: Size = 4
    n_group: Size = 1
    topk_group: Size = 1
    routed_scaling_factor: Positive = 1.8

    def has_experts(self, i: int) -> bool:
        return [*(self.mlp_layer_types or ()), "sparse"][i] == "sparse"  # and the draft layer has

    def resolve(self, config: Config, max_model_len: int | None) -> None:
        layers, dense = range(self.num_hidden_layers), self.first_k_dense_replace
        kinds = self.mlp_layer_types or ["dense" if i < dense else "sparse" for i in layers]
        require_one_a_layer("mlp_layer_types", kinds, len(layers))
        self.mlp_layer_types, self.first_k_dense_replace = kinds, 1
        super().resolve(config, max_model_len)
