"""SmolLM3: Llama, but every fourth layer has no positions at all."""

from typing import ClassVar

from samebit.workers.graph.values import Rope
from samebit.workers.loading.gguf.model import GgufModel
from samebit.workers.models.config import Config, Size, require_one_a_layer
from samebit.workers.models.llama import Llama, llama_from_gguf


class SmolLM3(Llama, kw_only=True):
    model_type: ClassVar[str] = "smollm3"
    class_prefix: ClassVar[str] = "SmolLM3"
    default_theta: ClassVar[float] = 2e6

    vocab_size: Size = 128256
    hidden_size: Size = 2048
    num_hidden_layers: Size = 36
    num_attention_heads: Size = 16
    num_key_value_heads: Size | None = 4
    max_position_embeddings: Size = 32768
    pad_token_id: int | None = 128004
    tie_word_embeddings: bool = True
    use_sliding_window: bool = False
    no_rope_layers: list[int] | None = None  # despite its name, 1 for a layer that has rotary
    no_rope_layer_interval: Size = 4

    def rope(self, i: int) -> Rope | None:
        return super().rope(i) if self.has_rope(i) else None

    def has_rope(self, i: int) -> bool:
        if self.no_rope_layers is None:
            return (i + 1) % self.no_rope_layer_interval != 0
        return bool(self.no_rope_layers[i])

    def resolve(self, config: Config, max_model_len: int | None) -> None:
        count = self.num_hidden_layers
        if self.no_rope_layers is not None:
            require_one_a_layer("no_rope_layers", self.no_rope_layers[:count], count)
        self.no_rope_layers = [int(self.has_rope(i)) for i in range(count)]
        super().resolve(config, max_model_len)

    @property
    def has_windows(self) -> bool:
        return self.sliding_window is not None

    def slides_by_default(self, i: int) -> bool:
        return self.use_sliding_window and not self.has_rope(i)


def _from_gguf(file: GgufModel) -> Config:
    config, key = llama_from_gguf(file, "smollm3"), "attention.rope_pattern"
    file.unpair_rotary_rows()
    return config | {"no_rope_layers": file.typed(key, list[bool]) and file.by_layer(key)}


GGUF = {"smollm3": _from_gguf}
