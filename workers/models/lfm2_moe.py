"""LFM2-MoE: LFM2 with a mixture of experts for the MLP of all layers but the first few."""

from collections.abc import Mapping
from typing import ClassVar

from samebit.kernels.interface import Routing
from samebit.workers.graph.scope import Scope
from samebit.workers.graph.values import Value
from samebit.workers.loading.gguf.model import GgufModel
from samebit.workers.models.config import Config, Count, Positive, Size
from samebit.workers.models.lfm2 import MLP_NAMES, Lfm2, lfm2_from_gguf
from samebit.workers.models.llama import MLP


class Lfm2Moe(Lfm2, kw_only=True):
    model_type: ClassVar[str] = "lfm2_moe"
    class_prefix: ClassVar[str] = "Lfm2Moe"
    reads_block_keys: ClassVar[bool] = False
    tensor_aliases: ClassVar[Mapping[str, str]] = {
        rf"(\.experts\.\d+)\.{name}\.": rf"\1.{x}_proj." for x, name in MLP_NAMES.items()
    }

    hidden_size: Size = 2048
    intermediate_size: Size = 7168
    block_auto_adjust_ff_dim: bool = False
    num_dense_layers: Count = 2
    moe_intermediate_size: Size = 1792
    num_experts: Size = 32
    num_experts_per_tok: Size = 4
    use_expert_bias: bool = True
    norm_topk_prob: bool = True
    routed_scaling_factor: Positive = 1.0

    def feed_forward(self, m: Scope, x: Value, i: int) -> Value:
        if i < self.num_dense_layers:
            return super().feed_forward(m, x, i)
        routing = Routing(
            self.num_experts_per_tok,
            scoring="sigmoid",
            normalize=self.norm_topk_prob,
            scale=self.routed_scaling_factor,
            epsilon=1e-6,
        )
        m, bias = m.at("feed_forward"), "expert_bias" if self.use_expert_bias else None
        choices = m.route(m.router("gate", x, self.num_experts), routing, bias=bias)
        return m.experts("experts", x, choices, self.moe_intermediate_size, "silu")


def _from_gguf(file: GgufModel) -> Config:
    if (gating := file.get("expert_gating_func", 0)) != 2:  # which is sigmoid
        raise file.refuse(f"LFM2 with expert_gating_func={gating}")
    config = lfm2_from_gguf(file, "lfm2_moe")
    file.rename({f"ffn_{x}_exps": f"feed_forward.experts.{x}_proj" for x in (*MLP, "gate_up")})
    file.rename(
        {"ffn_gate_inp": "feed_forward.gate", "exp_probs_b.bias": "feed_forward.expert_bias"}
    )
    return config | {
        "num_dense_layers": file.get("leading_dense_block_count", 0),
        "moe_intermediate_size": file.width("expert_feed_forward_length"),
        "num_experts": file.num_experts,
        "num_experts_per_tok": file.get("expert_used_count", 0),
        "use_expert_bias": file.has_in_layers("exp_probs_b.bias"),
        "routed_scaling_factor": file.get("expert_weights_scale", 0.0) or 1.0,
    }


GGUF = {"lfm2moe": _from_gguf}
