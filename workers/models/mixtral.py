"""Mixtral: Mistral with a mixture of experts for each MLP."""

from collections.abc import Mapping
from typing import ClassVar

from samebit.kernels.interface import Routing
from samebit.workers.graph.scope import Scope
from samebit.workers.graph.values import Value
from samebit.workers.models.config import Size
from samebit.workers.models.mistral import Mistral


class Mixtral(Mistral, kw_only=True):
    model_type: ClassVar[str] = "mixtral"
    class_prefix: ClassVar[str] = "Mixtral"
    default_theta: ClassVar[float] = 1e6
    tensor_aliases: ClassVar[Mapping[str, str]] = {
        r"\.block_sparse_moe\.": ".mlp.",
        r"\.w1\.": ".gate_proj.",
        r"\.w2\.": ".down_proj.",
        r"\.w3\.": ".up_proj.",
    }

    rms_norm_eps: float = 1e-5
    sliding_window: int | None = None
    num_local_experts: Size = 8
    num_experts_per_tok: Size = 2

    def mlp(self, m: Scope, x: Value) -> Value:
        logits = m.router("mlp.gate", x, self.num_local_experts)
        choices = m.route(logits, Routing(self.num_experts_per_tok))
        return m.experts("mlp.experts", x, choices, self.intermediate_size, self.activation)
