"""Qwen2 gives Llama's queries, keys and values a bias. Qwen3 norms each query and key head."""

from functools import partial
from typing import ClassVar

from samebit.workers.graph.scope import Scope, rotate
from samebit.workers.graph.values import Value
from samebit.workers.models.config import Size
from samebit.workers.models.llama import QKV, Llama, llama_from_gguf


class _Qwen(Llama, kw_only=True):
    vocab_size: Size = 151936
    intermediate_size: Size = 22016
    num_key_value_heads: Size | None = 32
    max_position_embeddings: Size = 32768
    use_sliding_window: bool = False
    sliding_window: int | None = 4096
    max_window_layers: int = 28

    @property
    def has_windows(self) -> bool:
        return self.use_sliding_window

    def slides_by_default(self, i: int) -> bool:
        return i >= self.max_window_layers


class Qwen2(_Qwen, kw_only=True):
    model_type: ClassVar[str] = "qwen2"
    class_prefix: ClassVar[str] = "Qwen2"

    def attention(self, m: Scope, x: Value, i: int) -> Value:
        q, k, v = m.linears(QKV, x, self.heads, bias=True)
        a = self.attend(m, rotate(q, self.rope(i)), rotate(k, self.rope(i)), v, i)
        return m.linear("o_proj", a, self.hidden_size)


class Qwen3(_Qwen, kw_only=True):
    model_type: ClassVar[str] = "qwen3"
    class_prefix: ClassVar[str] = "Qwen3"

    head_dim: Size | None = 128

    def qkv(self, m: Scope, x: Value) -> list[Value]:
        q, k, v = super().qkv(m, x)
        width = self.heads.head_dim
        return [self.norm(m, "q_norm", q, width), self.norm(m, "k_norm", k, width), v]


GGUF = {name: partial(llama_from_gguf, model_type=name) for name in ("qwen2", "qwen3")}
GGUF |= {"qwen2vl": GGUF["qwen2"], "qwen3vl": GGUF["qwen3"]}
