"""Granite: Llama with a multiplier on the embedding, the scores, each branch and the logits."""

from math import sqrt
from typing import ClassVar

from samebit.workers.graph.scope import Scope
from samebit.workers.graph.values import Value
from samebit.workers.loading.gguf.model import GgufModel
from samebit.workers.models.config import Config, Positive
from samebit.workers.models.llama import Llama, llama_from_gguf


class Granite(Llama, kw_only=True):
    model_type: ClassVar[str] = "granite"
    class_prefix: ClassVar[str] = "Granite"

    embedding_multiplier: float = 1.0
    attention_multiplier: float = 1.0
    residual_multiplier: float = 1.0
    logits_scaling: Positive = 1.0

    def embed(self, m: Scope) -> Value:
        return super().embed(m) * self.embedding_multiplier

    def layer(self, m: Scope, h: Value, i: int) -> Value:
        a = self.mixer(m, self.norm(m, "input_layernorm", h), i)
        h = h + a * self.residual_multiplier
        y = self.mlp(m, self.norm(m, "post_attention_layernorm", h))
        return h + y * self.residual_multiplier

    def mixer(self, m: Scope, x: Value, i: int) -> Value:
        return self.attention(m.at("self_attn"), x, i)

    def attend(self, m: Scope, q: Value, k: Value, v: Value, i: int) -> Value:
        return m.attention(q, k, v, self.heads, scale=self.attention_multiplier)

    def logits(self, h: Value) -> Value:
        return super().logits(h) * (1 / self.logits_scaling)


def granite_from_gguf(file: GgufModel, model_type: str = "granite") -> Config:
    if model_type != "granitemoehybrid" and not file.get("rope.scaling.finetuned", True):
        raise file.refuse("Granite without rotary positions (rope.scaling.finetuned=False)")
    config = llama_from_gguf(file, model_type)
    file.unpair_rotary_rows()
    # Granite 4 without experts is left with only the MLP that they would share.
    shared = 0 if file.num_experts else file.width("expert_shared_feed_forward_length")
    return config | {
        "intermediate_size": shared or config["intermediate_size"],
        "attention_multiplier": file.get("attention.scale", 0.0) or 1 / sqrt(file.head_dim or 1),
        "embedding_multiplier": file.get("embedding_scale", 0.0) or 1.0,
        "residual_multiplier": file.get("residual_scale", 0.0) or 1.0,
        "logits_scaling": file.get("logit_scale", 1.0),
    }


GGUF = {"granite": granite_from_gguf}
