"""Qwen3-MoE: Qwen3 with a mixture of experts for the MLP of most layers, or of all."""

from typing import ClassVar

from samebit.kernels.interface import Routing
from samebit.workers.graph.scope import Scope
from samebit.workers.graph.values import Value
from samebit.workers.loading.gguf.model import GgufModel
from samebit.workers.models.config import Config, Count, Size
from samebit.workers.models.llama import llama_from_gguf
from samebit.workers.models.qwen import Qwen3


class Qwen3Moe(Qwen3, kw_only=True):
    model_type: ClassVar[str] = "qwen3_moe"
    class_prefix: ClassVar[str] = "Qwen3Moe"

    hidden_size: Size = 2048
    intermediate_size: Size = 6144
    num_hidden_layers: Size = 24
    num_key_value_heads: Size | None = 4
    head_dim: Size | None = None
    moe_intermediate_size: Size = 768
    num_experts: Count = 128
    num_local_experts: Count | None = None  # transformers' other name for it
    num_experts_per_tok: Size = 8
    norm_topk_prob: bool = False
    decoder_sparse_step: Size = 1
    mlp_only_layers: list[int] | None = None

    def layer(self, m: Scope, h: Value, i: int) -> Value:
        h = h + self.attention(m.at("self_attn"), self.norm(m, "input_layernorm", h), i)
        x = self.norm(m, "post_attention_layernorm", h)
        return h + (self.mixture(m.at("mlp"), x) if self.has_experts(i) else self.mlp(m, x))

    def mixture(self, m: Scope, x: Value) -> Value:
        routing = Routing(self.num_experts_per_tok, normalize=self.norm_topk_prob)
        choices = m.route(m.router("gate", x, self.num_experts), routing)
        return m.experts("experts", x, choices, self.moe_intermediate_size, self.activation)

    def has_experts(self, i: int) -> bool:
        is_dense = i in (self.mlp_only_layers or ()) or (i + 1) % self.decoder_sparse_step
        return self.num_experts > 0 and not is_dense

    def slides_by_default(self, i: int) -> bool:
        return True

    def resolve(self, config: Config, max_model_len: int | None) -> None:
        if self.num_local_experts is not None:
            self.num_experts, self.num_local_experts = self.num_local_experts, None
        self.mlp_only_layers = self.mlp_only_layers or None
        super().resolve(config, max_model_len)


def dense_layers(file: GgufModel) -> list[int]:
    return [i for i in file.layers if not file.has(f"blk.{i}.ffn_gate_inp.weight")]


def _from_gguf(file: GgufModel) -> Config:
    return llama_from_gguf(file, "qwen3_moe") | {
        "moe_intermediate_size": file.width("expert_feed_forward_length"),
        "mlp_only_layers": dense_layers(file),
        "norm_topk_prob": True,  # the file lacks this setting, and llama.cpp assumes it
    }


GGUF = {"qwen3moe": _from_gguf, "qwen3vlmoe": _from_gguf}
