"""LFM2: most layers mix positions with a short convolution between two gates, not by attention."""

from typing import ClassVar, Literal

from samebit.workers.graph.scope import Scope, rotate
from samebit.workers.graph.values import Value
from samebit.workers.models.config import Config, Positive, Size, require_one_a_layer
from samebit.workers.models.llama import QKV, Llama


class Lfm2(Llama, kw_only=True):
    model_type: ClassVar[str] = "lfm2"
    class_prefix: ClassVar[str] = "Lfm2"
    default_theta: ClassVar[float] = 1e6

    vocab_size: Size = 65536
    hidden_size: Size = 2560
    intermediate_size: Size = 12288
    num_key_value_heads: Size | None = 8
    max_position_embeddings: Size = 128_000
    tie_word_embeddings: bool = True
    pad_token_id: int | None = 0
    norm_eps: float = 1e-5
    conv_bias: bool = False
    conv_L_cache: Size = 3
    block_auto_adjust_ff_dim: bool = True
    block_ffn_dim_multiplier: Positive | None = 1.0
    block_multiple_of: Size = 256
    layer_types: list[Literal["conv", "full_attention"]] | None = None  # type: ignore[assignment]
    # Older spellings, which `settle` folds into the fields above.
    full_attn_idxs: list[int] | None = None
    block_ff_dim: Size | None = None
    tie_embedding: bool | None = None

    def states(self, m: Scope) -> Value:
        h = self.embed(m)
        for i in range(self.num_hidden_layers):
            h = self.layer(m.at(f"layers.{i}"), h, i)
        return self.norm(m, "embedding_norm", h)

    def layer(self, m: Scope, h: Value, i: int) -> Value:
        x = self.norm(m, "operator_norm", h)
        if self.layer_types and self.layer_types[i] == "conv":
            h = h + self.convolution(m.at("conv"), x)
        else:
            h = h + self.attention(m.at("self_attn"), x, i)
        return h + self.mlp(m.at("feed_forward"), self.norm(m, "ffn_norm", h))

    def convolution(self, m: Scope, x: Value) -> Value:
        before, after, y = m.linears("in_proj", x, [x.width] * 3, self.conv_bias)
        (mixed,) = m.conv("conv", [before * y], self.conv_L_cache, bias=self.conv_bias)
        return m.linear("out_proj", mixed * after, x.width, self.conv_bias)

    def attention(self, m: Scope, x: Value, i: int) -> Value:
        q, k, v = m.linears(QKV, x, self.heads)
        q = rotate(self.norm(m, "q_layernorm", q, self.heads.head_dim), self.rope(i))
        k = rotate(self.norm(m, "k_layernorm", k, self.heads.head_dim), self.rope(i))
        return m.linear("out_proj", self.attend(m, q, k, v, i), x.width)

    def mlp(self, m: Scope, x: Value) -> Value:
        return m.gated_mlp(x, self.mlp_width, "silu", gate_and_up=("w1", "w3"), down="w2")

    def norm(self, m: Scope, name: str, x: Value, width: int = 0) -> Value:
        return m.rms_norm(name, x, self.norm_eps, width=width)

    def settle(self, config: Config, max_model_len: int | None) -> None:
        layers, attending = range(self.num_hidden_layers), self.full_attn_idxs
        kinds = self.layer_types or [
            "full_attention" if attending is None or i in attending else "conv" for i in layers
        ]
        require_one_a_layer("layer_types", kinds, len(layers))
        super().settle(config, max_model_len)
        self.layer_types = kinds
        self.intermediate_size = self.block_ff_dim or self.intermediate_size
        if self.tie_embedding is not None:
            self.tie_word_embeddings = self.tie_embedding
        self.full_attn_idxs = self.block_ff_dim = self.tie_embedding = None

    @property
    def mlp_width(self) -> int:
        if not self.block_auto_adjust_ff_dim:
            return self.intermediate_size
        width, unit = 2 * self.intermediate_size // 3, self.block_multiple_of
        if self.block_ffn_dim_multiplier is None:
            return width
        return -(-int(self.block_ffn_dim_multiplier * width) // unit) * unit
