"""OLMoE: Llama's layers, with OLMo 2's norms of queries and keys, and a mixture of experts."""

from collections.abc import Mapping
from functools import partial
from typing import ClassVar

from samebit.kernels.interface import Routing
from samebit.workers.graph.scope import Scope
from samebit.workers.graph.values import Value
from samebit.workers.models.config import Config, Size
from samebit.workers.models.llama import Llama, llama_from_gguf
from samebit.workers.models.olmo import Olmo2


class Olmoe(Olmo2, kw_only=True):
    model_type: ClassVar[str] = "olmoe"
    class_prefix: ClassVar[str] = "Olmoe"
    unfollowed: ClassVar[Mapping[str, object]] = dict(Llama.unfollowed, clip_qkv=None)

    hidden_size: Size = 2048
    intermediate_size: Size = 2048
    num_hidden_layers: Size = 16
    num_attention_heads: Size = 16
    max_position_embeddings: Size = 4096
    num_experts: Size = 64
    num_local_experts: Size | None = None  # transformers' other name for it
    num_experts_per_tok: Size = 8
    norm_topk_prob: bool = False

    def layer(self, m: Scope, h: Value, i: int) -> Value:
        return Llama.layer(self, m, h, i)

    def mlp(self, m: Scope, x: Value) -> Value:
        routing = Routing(self.num_experts_per_tok, normalize=self.norm_topk_prob)
        choices = m.route(m.router("mlp.gate", x, self.num_experts), routing)
        return m.experts("mlp.experts", x, choices, self.intermediate_size, self.activation)

    def resolve(self, config: Config, max_model_len: int | None) -> None:
        self.num_experts, self.num_local_experts = self.num_local_experts or self.num_experts, None
        super().resolve(config, max_model_len)


GGUF = {"olmoe": partial(llama_from_gguf, model_type="olmoe")}
