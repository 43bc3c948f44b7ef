"""Gemma 2 and 3: a norm before and after each branch, and sliding layers between full ones.

EmbeddingGemma is Gemma 3 with attention both ways.
"""

import math
from collections.abc import Mapping
from typing import ClassVar

from msgspec import field

from samebit.kernels.rotary import Rotary
from samebit.workers.graph.scope import Scope, soft_cap
from samebit.workers.graph.values import Rope, Value
from samebit.workers.loading.gguf.model import GgufModel, less_one
from samebit.workers.models.config import Config, Positive, Size, require
from samebit.workers.models.llama import Llama, llama_from_gguf
from samebit.workers.models.rope import read_rotary, rope_of, rope_settings


class Gemma2(Llama, kw_only=True):
    model_type: ClassVar[str] = "gemma2"
    class_prefix: ClassVar[str] = "Gemma2"
    unfollowed: ClassVar[Mapping[str, object]] = dict(
        is_causal=True, per_layer_config={}, use_bidirectional_attention=False
    )

    vocab_size: Size = 256000
    hidden_size: Size = 2304
    intermediate_size: Size = 9216
    num_hidden_layers: Size = 26
    num_attention_heads: Size = 8
    num_key_value_heads: Size | None = 4
    head_dim: Size | None = 256
    hidden_act: str = field(default="gelu_pytorch_tanh", name="hidden_activation")
    max_position_embeddings: Size = 8192
    pad_token_id: int | None = 0
    tie_word_embeddings: bool = True
    query_pre_attn_scalar: Positive = 256
    sliding_window: int | None = 4096
    final_logit_softcapping: Positive | None = 30.0
    attn_logit_softcapping: Positive | None = 50.0

    def embed(self, m: Scope) -> Value:
        return super().embed(m) * math.sqrt(self.hidden_size)

    def layer(self, m: Scope, h: Value, i: int) -> Value:
        a = self.attention(m.at("self_attn"), self.norm(m, "input_layernorm", h), i)
        h = h + self.norm(m, "post_attention_layernorm", a)
        y = self.mlp(m, self.norm(m, "pre_feedforward_layernorm", h))
        return h + self.norm(m, "post_feedforward_layernorm", y)

    def attend(self, m: Scope, q: Value, k: Value, v: Value, i: int) -> Value:
        return m.attention(
            q,
            k,
            v,
            self.heads,
            scale=1 / math.sqrt(self.query_pre_attn_scalar),
            window=self.window(i),
            soft_cap=self.attn_logit_softcapping,
            causal=not self.is_encoder,
        )

    def norm(self, m: Scope, name: str, x: Value, width: int = 0) -> Value:
        return m.rms_norm(name, x, self.rms_norm_eps, width=width, offset=1)

    def logits(self, h: Value) -> Value:
        return soft_cap(super().logits(h), self.final_logit_softcapping)

    @property
    def has_windows(self) -> bool:
        return True

    def slides_by_default(self, i: int) -> bool:
        return i % 2 == 0


class Gemma3(Gemma2, kw_only=True):
    model_type: ClassVar[str] = "gemma3_text"
    class_prefix: ClassVar[str] = "Gemma3"
    default_theta: ClassVar[float] = 1e6
    has_sliding_rotary: ClassVar[bool] = True
    unfollowed: ClassVar[Mapping[str, object]] = dict(
        attn_logit_softcapping=None, per_layer_config={}
    )

    vocab_size: Size = 262208
    max_position_embeddings: Size = 131072
    final_logit_softcapping: Positive | None = None
    attn_logit_softcapping: Positive | None = None
    use_bidirectional_attention: bool | None = None
    sliding_window_pattern: Size = 6
    sliding_rotary: Rotary = field(default=Rotary(), name="_sliding_rotary")  # set by `resolve`

    def qkv(self, m: Scope, x: Value) -> list[Value]:
        q, k, v = super().qkv(m, x)
        width = self.heads.head_dim
        return [self.norm(m, "q_norm", q, width), self.norm(m, "k_norm", k, width), v]

    def rope(self, i: int) -> Rope:
        return rope_of(self.sliding_rotary if self.slides(i) else self.rotary, self.heads.head_dim)

    def window(self, i: int) -> int | None:
        window = super().window(i)
        return window // 2 + 1 if window and self.is_encoder else window  # half on each side

    def resolve(self, config: Config, max_model_len: int | None) -> None:
        super().resolve(config, max_model_len)
        given = rope_settings(config, "sliding_attention")
        theta = config.get("rope_local_base_freq", 1e4)
        self.sliding_rotary = read_rotary(config, given, theta, self.max_position_embeddings)
        self.sliding_window_pattern = 6  # `layer_types` now says all
        self.use_bidirectional_attention = self.use_bidirectional_attention or None
        if not self.is_encoder:
            require(config, is_causal=True)

    def slides_by_default(self, i: int) -> bool:
        return (i + 1) % self.sliding_window_pattern != 0

    @property
    def is_encoder(self) -> bool:
        return bool(self.use_bidirectional_attention)

    @property
    def max_positions(self) -> int:
        return self.max_position_embeddings  # its scaling is already counted in


def _from_gguf(file: GgufModel, model_type: str, period: int, layers_of_27b: int) -> Config:
    config = llama_from_gguf(file, model_type) | file.windows(period)
    file.rename(GGUF_NORMS)
    file.restore(r".*norm\.weight", less_one)
    # The file lacks this scale. Like llama.cpp, tell the one size that differs by its depth.
    is_27b = len(file.layers) == layers_of_27b
    return config | {
        "query_pre_attn_scalar": file.hidden_size // file.num_heads if is_27b else file.head_dim,
        "attn_logit_softcapping": file.typed("attn_logit_softcapping", float),
        "final_logit_softcapping": file.typed("final_logit_softcapping", float),
    }


def _gemma2_from_gguf(file: GgufModel) -> Config:
    # The first files lack these, and llama.cpp assumes them.
    file.assume({"attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0})
    file.assume({"attention.sliding_window": 4096})
    file.require_one_rope()
    return _from_gguf(file, "gemma2", 2, 46)


def _gemma3_from_gguf(file: GgufModel) -> Config:
    # Ollama's files hold the vision tower too, and lack settings that Ollama then assumes.
    has_tower, eps = file.drop(("v.", "mm.")), "attention.layer_norm_rms_epsilon"
    if has_tower or not file.get(eps, 0.0) or file.get("rope.local.freq_base", 0.0):
        file.assume({eps: 1e-6, "rope.freq_base": 1e6})
        if file.context_length >= 131072:
            file.assume({"rope.scaling.factor": 8.0})
    return _from_gguf(file, "gemma3_text", 6, 62) | file.two_ropes(file.rope())


GGUF_NORMS = dict(ffn_norm="pre_feedforward_layernorm", post_ffw_norm="post_feedforward_layernorm")
GGUF = {"gemma2": _gemma2_from_gguf, "gemma3": _gemma3_from_gguf}
