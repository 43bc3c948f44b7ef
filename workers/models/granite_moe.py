"""GraniteMoE: Granite with a mixture of experts for each MLP, and perhaps one that all share."""

from collections.abc import Mapping
from typing import ClassVar

from msgspec import field

from samebit.kernels.interface import Routing
from samebit.workers.graph.scope import Scope
from samebit.workers.graph.values import Value
from samebit.workers.loading.gguf.model import GgufModel
from samebit.workers.models.config import Config, Count, Size
from samebit.workers.models.granite import Granite, granite_from_gguf


class GraniteMoe(Granite, kw_only=True):
    model_type: ClassVar[str] = "granitemoe"
    class_prefix: ClassVar[str] = "GraniteMoe"
    tensor_aliases: ClassVar[Mapping[str, str]] = {
        r"\.block_sparse_moe\.router(\.layer)?\.": ".mlp.gate.",
        r"\.block_sparse_moe\.input_linear\.": ".mlp.experts.gate_up_proj.",
        r"\.block_sparse_moe\.output_linear\.": ".mlp.experts.down_proj.",
        r"\.block_sparse_moe\.": ".mlp.",
    }

    num_local_experts: Size = 8
    num_experts_per_tok: Size = 2

    def mlp(self, m: Scope, x: Value) -> Value:
        logits = m.router("mlp.gate", x, self.num_local_experts)
        choices = m.route(logits, Routing(self.num_experts_per_tok))
        return m.experts("mlp.experts", x, choices, self.intermediate_size, self.activation)


class GraniteMoeShared(GraniteMoe, kw_only=True):
    model_type: ClassVar[str] = "granitemoeshared"
    class_prefix: ClassVar[str] = "GraniteMoeShared"

    shared_intermediate_size: Count = 0
    stores_gate_apart: bool = field(default=False, name="_stores_gate_apart")  # as GGUF does

    def mlp(self, m: Scope, x: Value) -> Value:
        routed = super().mlp(m, x)
        return routed + self.shared_mlp(m, x) if self.shared_intermediate_size else routed

    def shared_mlp(self, m: Scope, x: Value) -> Value:
        names = ("gate_proj", "up_proj") if self.stores_gate_apart else "input_linear"
        m, width = m.at("shared_mlp"), self.shared_intermediate_size
        return m.gated_mlp(x, width, self.activation, gate_and_up=names, down="output_linear")


def shared_mlp_from_gguf(file: GgufModel, ending: str = "_shexp") -> Config:
    file.rename({f"ffn_{x}{ending}": f"shared_mlp.{x}_proj" for x in ("gate", "up")})
    file.rename({f"ffn_down{ending}": "shared_mlp.output_linear"})
    width = file.width("expert_shared_feed_forward_length")
    return {"shared_intermediate_size": width, "_stores_gate_apart": True}


def _from_gguf(file: GgufModel) -> Config:
    shared = shared_mlp_from_gguf(file)
    model_type = "granitemoeshared" if shared["shared_intermediate_size"] else "granitemoe"
    return granite_from_gguf(file, model_type) | shared


GGUF = {"granitemoe": _from_gguf}
