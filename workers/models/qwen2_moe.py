"""Qwen1.5-MoE and Qwen2-MoE: Qwen2 with experts, and one more that every token uses by a gate."""

from collections.abc import Mapping
from typing import ClassVar

from samebit.kernels.interface import Activation
from samebit.workers.graph.scope import Scope, activate
from samebit.workers.graph.values import Value
from samebit.workers.loading.gguf.model import GgufModel, reshaped
from samebit.workers.models.config import Config, Count, Size
from samebit.workers.models.llama import MLP, QKV, llama_from_gguf
from samebit.workers.models.qwen3_moe import Qwen3Moe, dense_layers


class Qwen2Moe(Qwen3Moe, kw_only=True):
    model_type: ClassVar[str] = "qwen2_moe"
    class_prefix: ClassVar[str] = "Qwen2Moe"
    unfollowed: ClassVar[Mapping[str, object]] = dict(Qwen3Moe.unfollowed, attention_bias=False)

    intermediate_size: Size = 5632
    num_attention_heads: Size = 16
    num_key_value_heads: Size | None = 16
    moe_intermediate_size: Size = 1408
    shared_expert_intermediate_size: Size = 5632
    num_experts: Count = 60
    num_experts_per_tok: Size = 4
    qkv_bias: bool = True

    def qkv(self, m: Scope, x: Value) -> list[Value]:
        return m.linears(QKV, x, self.heads, self.qkv_bias)

    def mixture(self, m: Scope, x: Value) -> Value:
        width = self.shared_expert_intermediate_size
        return super().mixture(m, x) + shared_expert(m, x, width, self.activation)

    def slides_by_default(self, i: int) -> bool:
        return i % 2 == 0 and i < self.max_window_layers


def shared_expert(m: Scope, x: Value, width: int, activation: Activation) -> Value:
    y = m.at("shared_expert").gated_mlp(x, width, activation)
    return y * activate(m.router("shared_expert_gate", x, 1), "sigmoid")


def qwen_experts_from_gguf(file: GgufModel) -> Config:
    file.rename({f"ffn_{x}_shexp": f"mlp.shared_expert.{x}_proj" for x in MLP})
    file.rename({"ffn_gate_inp_shexp": "mlp.shared_expert_gate"})
    # Some files hold the gate as a vector.
    file.restore(r"ffn_gate_inp_shexp\.weight", lambda gate: reshaped(gate, (1, file.hidden_size)))
    return {
        "num_experts": file.num_experts,
        "moe_intermediate_size": file.width("expert_feed_forward_length"),
        "shared_expert_intermediate_size": file.width("expert_shared_feed_forward_length"),
    }


def _from_gguf(file: GgufModel) -> Config:
    config = llama_from_gguf(file, "qwen2_moe")
    # What llama.cpp takes for the widths that its first files lack.
    width, top_k = config["intermediate_size"], config.get("num_experts_per_tok") or 1
    file.assume({"expert_feed_forward_length": width // top_k})
    file.assume({"expert_shared_feed_forward_length": width})
    return config | {
        **qwen_experts_from_gguf(file),
        "mlp_only_layers": dense_layers(file),
        "qkv_bias": file.has_in_layers("attn_q.bias", "attn_qkv.bias"),
    }


GGUF = {"qwen2moe": _from_gguf}
