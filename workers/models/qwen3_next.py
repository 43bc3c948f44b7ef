"""Qwen3-Next: the equations of Qwen3.5 with experts, from matrices that are joined by key head."""

from collections.abc import Mapping
from typing import ClassVar

from msgspec import field

from samebit.kernels.interface import Routing
from samebit.workers.graph.scope import Scope
from samebit.workers.graph.values import Value
from samebit.workers.loading.gguf.model import GgufModel
from samebit.workers.models.config import Config, Size
from samebit.workers.models.qwen2_moe import qwen_experts_from_gguf
from samebit.workers.models.qwen3_5 import Qwen3_5Moe, delta_net_from_gguf


class Qwen3Next(Qwen3_5Moe, kw_only=True):
    model_type: ClassVar[str] = "qwen3_next"
    class_prefix: ClassVar[str] = "Qwen3Next"
    unfollowed: ClassVar[Mapping[str, object]] = dict(Qwen3_5Moe.unfollowed, decoder_sparse_step=1)

    vocab_size: Size = 151936
    intermediate_size: Size = 5632
    num_hidden_layers: Size = 48
    num_experts: Size = 512
    num_experts_per_tok: Size = 10
    norm_topk_prob: bool = True
    stores_z_apart: bool = field(default=False, name="_stores_z_apart")  # as newer GGUF files do

    def delta_qkvz(self, m: Scope, x: Value) -> list[Value]:
        if self.stores_z_apart:
            return super().delta_qkvz(m, x)
        groups, widths = self.linear_num_key_heads, self.delta_heads.widths
        return m.head_parts("in_proj_qkvz", x, groups, [n // groups for n in (*widths, widths[2])])

    def delta_gates(self, m: Scope, x: Value) -> list[Value]:
        groups = self.linear_num_key_heads
        b, a = m.head_parts("in_proj_ba", x, groups, [self.linear_num_value_heads // groups] * 2)
        return [a, b]

    @property
    def routing(self) -> Routing:
        return Routing(self.num_experts_per_tok, normalize=self.norm_topk_prob)


def _from_gguf(file: GgufModel) -> Config:
    file.rename({"ssm_in": "linear_attn.in_proj_qkvz", "ssm_ba": "linear_attn.in_proj_ba"})
    config = delta_net_from_gguf(file, "qwen3_next") | qwen_experts_from_gguf(file)
    return config | {"_stores_z_apart": file.has_in_layers("attn_gate.weight")}


GGUF = {"qwen3next": _from_gguf}
