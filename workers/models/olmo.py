"""OLMo 2 and 3: the norms follow the branches, and queries and keys are normed as whole rows."""

from typing import ClassVar

from msgspec import field

from samebit.kernels.rotary import Rotary
from samebit.workers.graph.scope import Scope
from samebit.workers.graph.values import Rope, Value
from samebit.workers.loading.gguf.model import GgufModel
from samebit.workers.models.config import Config, Size
from samebit.workers.models.llama import Llama, llama_from_gguf
from samebit.workers.models.rope import read_rotary, rope_of, rope_settings


class Olmo2(Llama, kw_only=True):
    model_type: ClassVar[str] = "olmo2"
    class_prefix: ClassVar[str] = "Olmo2"

    vocab_size: Size = 50304
    rms_norm_eps: float = 1e-5
    pad_token_id: int | None = 1

    def layer(self, m: Scope, h: Value, i: int) -> Value:
        h = h + self.norm(m, "post_attention_layernorm", self.attention(m.at("self_attn"), h, i))
        return h + self.norm(m, "post_feedforward_layernorm", self.mlp(m, h))

    def qkv(self, m: Scope, x: Value) -> list[Value]:
        q, k, v = super().qkv(m, x)
        return [self.norm(m, "q_norm", q), self.norm(m, "k_norm", k), v]


class Olmo3(Olmo2, kw_only=True):
    """Three layers of four slide, and only the others have their rotary scaled."""

    model_type: ClassVar[str] = "olmo3"
    class_prefix: ClassVar[str] = "Olmo3"
    default_theta: ClassVar[float] = 500_000.0
    has_sliding_rotary: ClassVar[bool] = True

    sliding_window: int | None = 4096
    sliding_rotary: Rotary = field(default=Rotary(), name="_sliding_rotary")  # set by `resolve`

    def rope(self, i: int) -> Rope:
        return rope_of(self.sliding_rotary if self.slides(i) else self.rotary, self.heads.head_dim)

    def resolve(self, config: Config, max_model_len: int | None) -> None:
        super().resolve(config, max_model_len)
        given, theta = rope_settings(config, "sliding_attention"), self.rotary.rope_theta
        self.sliding_rotary = read_rotary(config, given, theta, self.max_position_embeddings)

    @property
    def has_windows(self) -> bool:
        return True

    def slides_by_default(self, i: int) -> bool:
        return (i + 1) % 4 != 0


def _from_gguf(file: GgufModel) -> Config:
    file.rename({"post_ffw_norm": "post_feedforward_layernorm"})
    if not file.get("attention.sliding_window", 0):
        return llama_from_gguf(file, "olmo2")
    ropes = file.two_ropes(file.rope(), file.get("rope.freq_base", 1e4))
    return llama_from_gguf(file, "olmo3") | file.windows(4) | ropes


GGUF = {"olmo2": _from_gguf}
