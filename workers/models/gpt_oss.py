"""gpt-oss: attention with sinks, and experts with biases and a clamped gate."""

from typing import ClassVar

from samebit.kernels.interface import Routing
from samebit.kernels.rotary import Rotary
from samebit.workers.graph.scope import Scope
from samebit.workers.graph.values import Clamp, Value
from samebit.workers.loading.gguf.model import GgufModel
from samebit.workers.models.config import Config, Positive, Size
from samebit.workers.models.llama import Llama, llama_from_gguf

_YARN = dict(rope_type="yarn", factor=32.0, truncate=False, original_max_position_embeddings=4096)


class GptOss(Llama, kw_only=True):
    model_type: ClassVar[str] = "gpt_oss"
    class_prefix: ClassVar[str] = "GptOss"
    default_theta: ClassVar[float] = 150_000.0
    interleaves_experts: ClassVar[bool] = True

    vocab_size: Size = 201088
    hidden_size: Size = 2880
    intermediate_size: Size = 2880
    num_hidden_layers: Size = 36
    num_attention_heads: Size = 64
    num_key_value_heads: Size | None = 8
    head_dim: Size | None = 64
    max_position_embeddings: Size = 131072
    rms_norm_eps: float = 1e-5
    attention_bias: bool = True
    sliding_window: int | None = 128
    num_local_experts: Size = 128
    num_experts: Size | None = None  # transformers' other name for it
    num_experts_per_tok: Size = 4
    swiglu_alpha: Positive = 1.702
    swiglu_limit: Positive = 7.0

    def attend(self, m: Scope, q: Value, k: Value, v: Value, i: int) -> Value:
        return m.attention(q, k, v, self.heads, window=self.window(i), sinks="sinks")

    def mlp(self, m: Scope, x: Value) -> Value:
        logits = m.router("mlp.router", x, self.num_local_experts, bias=True)
        choices = m.route(logits, Routing(self.num_experts_per_tok))
        gate = Clamp(self.swiglu_alpha, self.swiglu_limit)
        return m.experts("mlp.experts", x, choices, self.intermediate_size, gate, bias=True)

    def resolve(self, config: Config, max_model_len: int | None) -> None:
        self.num_local_experts, self.num_experts = self.num_experts or self.num_local_experts, None
        super().resolve(config, max_model_len)

    def read_rotary(self, config: Config, max_model_len: int | None) -> Rotary:
        if config.get("rope_parameters") is None and config.get("rope_scaling") is None:
            config = config | {"rope_parameters": _YARN}
        return super().read_rotary(config, max_model_len)

    @property
    def has_windows(self) -> bool:
        return True

    def slides_by_default(self, i: int) -> bool:
        return i % 2 == 0


def _from_gguf(file: GgufModel) -> Config:
    file.require_one_rope()
    config = llama_from_gguf(file, "gpt_oss") | file.windows(2)
    file.rename({"attn_sinks.weight": "self_attn.sinks", "ffn_gate_inp": "mlp.router"})
    if config["rope_parameters"]["rope_type"] == "yarn":
        config["rope_parameters"].setdefault("truncate", False)  # older files lack it
    return config


GGUF = {"gpt-oss": _from_gguf}
