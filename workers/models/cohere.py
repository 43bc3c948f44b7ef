"""Cohere's Command R and Aya: attention and the MLP side by side, behind one layer norm."""

from collections.abc import Mapping
from typing import ClassVar

from samebit.workers.graph.scope import Scope
from samebit.workers.graph.values import Rope, Value
from samebit.workers.loading.gguf.model import GgufModel
from samebit.workers.models.config import Config, Size
from samebit.workers.models.llama import Llama, llama_from_gguf
from samebit.workers.models.rope import rope_of


class Cohere(Llama, kw_only=True):
    model_type: ClassVar[str] = "cohere"
    class_prefix: ClassVar[str] = "Cohere"
    default_theta: ClassVar[float] = 500_000.0
    unfollowed: ClassVar[Mapping[str, object]] = dict(Llama.unfollowed, use_qk_norm=False)

    vocab_size: Size = 256000
    hidden_size: Size = 8192
    intermediate_size: Size = 22528
    num_hidden_layers: Size = 40
    num_attention_heads: Size = 64
    max_position_embeddings: Size = 8192
    layer_norm_eps: float = 1e-5
    logit_scale: float = 0.0625
    pad_token_id: int | None = 0
    tie_word_embeddings: bool = True

    def layer(self, m: Scope, h: Value, i: int) -> Value:
        x = self.norm(m, "input_layernorm", h)
        return h + self.attention(m.at("self_attn"), x, i) + self.mlp(m, x)

    def norm(self, m: Scope, name: str, x: Value, width: int = 0) -> Value:
        return m.layer_norm(name, x, self.layer_norm_eps, bias=False)

    def rope(self, i: int) -> Rope:
        return rope_of(self.rotary, self.heads.head_dim, interleaved=True)

    def logits(self, h: Value) -> Value:
        return super().logits(h) * self.logit_scale


def _from_gguf(file: GgufModel) -> Config:
    if file.has("blk.0.attn_q_norm.weight"):
        raise file.refuse("Command R+, with its norms on queries and keys,")
    config = llama_from_gguf(file, "cohere") | {"logit_scale": file.get("logit_scale", 0.0) or 1.0}
    del config["rms_norm_eps"]
    return config | {"layer_norm_eps": file.typed("attention.layer_norm_epsilon", float)}


GGUF = {"command-r": _from_gguf}
