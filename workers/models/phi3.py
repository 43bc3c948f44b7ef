"""Phi-3 and Phi-4: Llama with joined matrices, LongRoPE, and rotary on part of each head."""

from typing import ClassVar

from samebit.kernels.rotary import Rotary
from samebit.workers.graph.scope import Scope
from samebit.workers.graph.values import Value
from samebit.workers.loading.gguf.model import GgufModel
from samebit.workers.models.config import Config, Size
from samebit.workers.models.llama import Llama, llama_from_gguf
from samebit.workers.models.rope import read_rotary, rope_settings


class Phi3(Llama, kw_only=True):
    model_type: ClassVar[str] = "phi3"
    class_prefix: ClassVar[str] = "Phi3"

    vocab_size: Size = 32064
    hidden_size: Size = 3072
    intermediate_size: Size = 8192
    max_position_embeddings: Size = 4096
    rms_norm_eps: float = 1e-5
    pad_token_id: int | None = 32000

    def qkv(self, m: Scope, x: Value) -> list[Value]:
        return m.linears("qkv_proj", x, self.heads, self.attention_bias)

    def mlp(self, m: Scope, x: Value) -> Value:
        return m.at("mlp").gated_mlp(
            x, self.intermediate_size, self.activation, self.mlp_bias, gate_and_up="gate_up_proj"
        )

    def read_rotary(self, config: Config, max_model_len: int | None) -> Rotary:
        given = rope_settings(config) or {}
        if given["rope_type"] in ("su", "yarn"):  # its names in the first checkpoints
            given["rope_type"] = "longrope"
        config = {"original_max_position_embeddings": 4096} | config
        theta, trained = config.get("rope_theta", self.default_theta), self.max_position_embeddings
        return read_rotary(config, given, theta, trained, max_model_len, partial=True)

    @property
    def has_windows(self) -> bool:
        return self.sliding_window is not None


def _from_gguf(file: GgufModel) -> Config:
    config = llama_from_gguf(file, "phi3", query_parts=0)
    file.rename(dict(attn_qkv="self_attn.qkv_proj", ffn_up="mlp.gate_up_proj"))
    original = file.get("rope.scaling.original_context_length", 0) or file.context_length
    window = file.get("attention.sliding_window", 0) or None
    return config | {"sliding_window": window, "original_max_position_embeddings": original}


GGUF = {"phi3": _from_gguf}
