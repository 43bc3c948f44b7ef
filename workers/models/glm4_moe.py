"""GLM-4.5 and later: DeepSeek's experts, under plain attention that turns half of each head."""

from collections.abc import Mapping
from typing import ClassVar

from samebit.kernels.rotary import Rotary
from samebit.workers.graph.scope import Scope, rotate
from samebit.workers.graph.values import Value
from samebit.workers.loading.gguf.model import GgufModel
from samebit.workers.models.config import Config, Count, Positive, Size
from samebit.workers.models.deepseek_v3 import (
    DeepseekMoe,
    experts_from_gguf,
    require_sigmoid_routing,
)
from samebit.workers.models.rope import read_rotary, rope_settings


class Glm4Moe(DeepseekMoe, kw_only=True):
    model_type: ClassVar[str] = "glm4_moe"
    class_prefix: ClassVar[str] = "Glm4Moe"
    draft_aliases: ClassVar[Mapping[str, str] | None] = {}

    vocab_size: Size = 151552
    intermediate_size: Size = 10944
    num_hidden_layers: Size = 46
    num_attention_heads: Size = 96
    num_key_value_heads: Size | None = 8
    max_position_embeddings: Size = 131072
    rms_norm_eps: float = 1e-5
    use_qk_norm: bool = False
    first_k_dense_replace: Count = 1
    moe_intermediate_size: Size = 1408
    n_routed_experts: Size = 128
    n_group: Size = 1
    topk_group: Size = 1
    routed_scaling_factor: Positive = 1.0

    def attention(self, m: Scope, x: Value, i: int) -> Value:
        q, k, v = self.qkv(m, x)
        if self.use_qk_norm:
            width = self.heads.head_dim
            q, k = self.norm(m, "q_norm", q, width), self.norm(m, "k_norm", k, width)
        a = self.attend(m, rotate(q, self.rope(i)), rotate(k, self.rope(i)), v, i)
        return m.linear("o_proj", a, self.hidden_size)

    def read_rotary(self, config: Config, max_model_len: int | None) -> Rotary:
        given, config = rope_settings(config), {"partial_rotary_factor": 0.5} | config
        theta, trained = config.get("rope_theta", self.default_theta), self.max_position_embeddings
        return read_rotary(config, given, theta, trained, max_model_len, partial=True)


def _from_gguf(file: GgufModel) -> Config:
    require_sigmoid_routing(file)
    config = experts_from_gguf(file, "glm4_moe")
    config["rope_parameters"].setdefault("partial_rotary_factor", 1.0)
    return config | {
        "attention_bias": file.has("blk.0.attn_q.bias") or file.has("blk.0.attn_qkv.bias"),
        "use_qk_norm": file.has("blk.0.attn_q_norm.weight"),
    }


GGUF = {"glm4moe": _from_gguf}
