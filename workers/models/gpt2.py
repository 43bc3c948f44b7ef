"""GPT-2: learned positions, layer norms, and matrices that are stored as [inputs, outputs]."""

import math
from collections.abc import Mapping
from functools import partial
from typing import ClassVar

from msgspec import field

from samebit.workers.graph.scope import POSITIONS, Heads, Scope, activate
from samebit.workers.graph.values import Value
from samebit.workers.loading.gguf.model import GgufModel
from samebit.workers.models.config import Config, Size, activation_named
from samebit.workers.models.heads import Head, Purpose, make_head
from samebit.workers.models.model import Model


# `reorder_and_upcast_attn` asks for float32 scores, which they always are.
class GPT2(Model, kw_only=True):
    model_type: ClassVar[str] = "gpt2"
    class_prefix: ClassVar[str] = "GPT2"
    base_name: ClassVar[str] = "transformer"
    embedding_name: ClassVar[str] = "wte"
    unfollowed: ClassVar[Mapping[str, object]] = dict(is_causal=True, per_layer_config={})

    vocab_size: Size = 50257
    max_position_embeddings: Size = field(default=1024, name="n_positions")
    hidden_size: Size = field(default=768, name="n_embd")
    n_layer: Size = 12
    n_head: Size = 12
    n_inner: Size | None = None
    activation_function: str = "gelu_new"
    layer_norm_epsilon: float = 1e-5
    scale_attn_weights: bool = True
    scale_attn_by_inverse_layer_idx: bool = False
    tie_word_embeddings: bool = True
    pad_token_id: int | None = None

    def states(self, m: Scope) -> Value:
        h = m.embed("wte", self.vocab_size, self.hidden_size)
        h = h + m.embed("wpe", self.max_positions, self.hidden_size, POSITIONS)
        for i in range(self.n_layer):
            h = self.layer(m.at(f"h.{i}"), h, i)
        return m.layer_norm("ln_f", h, self.layer_norm_epsilon)

    def layer(self, m: Scope, h: Value, i: int) -> Value:
        linear = partial(m.linear, bias=True, transposed=True)
        x = m.layer_norm("ln_1", h, self.layer_norm_epsilon)
        q, k, v = m.linears("attn.c_attn", x, self.heads, bias=True, transposed=True)
        a = m.attention(q, k, v, self.heads, scale=self.attention_scale(i))
        h = h + linear("attn.c_proj", a, h.width)
        x = m.layer_norm("ln_2", h, self.layer_norm_epsilon)
        y = linear("mlp.c_fc", x, self.intermediate_size)
        y = activate(y, activation_named(self.activation_function))
        return h + linear("mlp.c_proj", y, h.width)

    def head(self, config: Config, purpose: Purpose) -> Head:
        per_token = purpose == "token_classify"
        return make_head(
            config,
            purpose,
            "last",
            classifier="classifier" if per_token else "score",
            bias=per_token,
            trailing_pad_id=self.pad_token_id,
        )

    def unused_tensors(self, purpose: Purpose) -> str:
        return r"h\.\d+\.attn\.(masked_)?bias"

    def attention_scale(self, i: int) -> float:
        scale = 1 / math.sqrt(self.heads.head_dim or 1) if self.scale_attn_weights else 1.0
        return scale / (i + 1 if self.scale_attn_by_inverse_layer_idx else 1)

    @property
    def heads(self) -> Heads:
        return Heads(self.n_head, self.n_head, self.hidden_size // self.n_head)

    @property
    def intermediate_size(self) -> int:
        return self.n_inner or 4 * self.hidden_size

    @property
    def is_tied(self) -> bool:
        return self.tie_word_embeddings


def _from_gguf(file: GgufModel) -> Config:
    file.rename(dict(token_embd="wte", position_embd="wpe", output_norm="ln_f", output="lm_head"))
    file.rename(dict(blk="h", attn_norm="ln_1", attn_qkv="attn.c_attn", attn_output="attn.c_proj"))
    file.rename(dict(ffn_norm="ln_2", ffn_up="mlp.c_fc", ffn_down="mlp.c_proj"))
    return file.sizes("gpt2") | {
        "n_embd": file.hidden_size,
        "n_layer": len(file.layers),
        "n_head": file.num_heads,
        "n_positions": file.context_length,
        "n_inner": file.uniform("feed_forward_length"),
        "layer_norm_epsilon": file.typed("attention.layer_norm_epsilon", float),
    }


GGUF = {"gpt2": _from_gguf}
