"""Mistral: Llama with a sliding window. Ministral 3 also scales its queries by their position."""

from typing import ClassVar

from msgspec import Struct, field

from samebit.kernels.rotary import QueryScaleTable, Rotary
from samebit.workers.graph.scope import Scope, by_position
from samebit.workers.graph.values import Value
from samebit.workers.loading.gguf.model import GgufModel
from samebit.workers.models.config import Config, Size, parse
from samebit.workers.models.llama import Llama, llama_from_gguf
from samebit.workers.models.rope import read_rotary, rope_settings


class Mistral(Llama, kw_only=True):
    model_type: ClassVar[str] = "mistral"
    class_prefix: ClassVar[str] = "Mistral"

    intermediate_size: Size = 14336
    num_key_value_heads: Size | None = 8
    max_position_embeddings: Size = 131072
    sliding_window: int | None = 4096

    @property
    def has_windows(self) -> bool:
        return True


class _QueryScale(Struct):
    llama_4_scaling_beta: float
    original_max_position_embeddings: Size


def take_query_scale(rope: Config) -> tuple[float, int]:
    """Takes the scale's beta out of the rotary settings, and returns it with its period."""
    scale = parse(rope, _QueryScale, "config.json's rope_parameters")
    del rope["llama_4_scaling_beta"]
    rope.pop("max_position_embeddings", None)
    return scale.llama_4_scaling_beta, scale.original_max_position_embeddings


class Ministral3(Mistral, kw_only=True):
    model_type: ClassVar[str] = "ministral3"
    class_prefix: ClassVar[str] = "Ministral3"

    vocab_size: Size = 131072
    num_hidden_layers: Size = 34
    head_dim: Size | None = 128
    max_position_embeddings: Size = 262144
    rms_norm_eps: float = 1e-5
    pad_token_id: int | None = 11
    sliding_window: int | None = None
    query_scale: tuple[float, int] = field(default=(0.0, 1), name="_query_scale")  # (beta, period)

    def qkv(self, m: Scope, x: Value) -> list[Value]:
        q, k, v = super().qkv(m, x)
        return [q * by_position(QueryScaleTable(*self.query_scale)), k, v]

    def read_rotary(self, config: Config, max_model_len: int | None) -> Rotary:
        given = rope_settings(config) or {}
        if not config.get("rope_parameters") and not config.get("rope_scaling"):
            given = dict(rope_type="yarn", rope_theta=1e6, factor=16, attention_factor=1)
            given |= dict(original_max_position_embeddings=16384, llama_4_scaling_beta=0.1)
        self.query_scale = take_query_scale(given)
        theta, trained = config.get("rope_theta", self.default_theta), self.max_position_embeddings
        return read_rotary(config, given, theta, trained, max_model_len)


def _from_gguf(file: GgufModel) -> Config:
    """Reads Ministral 3, or the text model of Mistral Small, which is a Llama."""
    beta = file.get("attention.temperature_scale", 0.0)
    config = llama_from_gguf(file, "ministral3" if beta else "llama")
    file.unpair_rotary_rows()
    if beta:
        config["rope_parameters"]["llama_4_scaling_beta"] = beta
    return config


GGUF = {"mistral3": _from_gguf}
