"""LFM2: most layers mix positions with a short convolution between two gates, not by attention."""

from collections.abc import Mapping
from functools import partial
from typing import ClassVar, Literal

from samebit.workers.graph.scope import Scope, rotate
from samebit.workers.graph.values import Value
from samebit.workers.loading.gguf.model import GgufModel, unsqueezed
from samebit.workers.models.config import Config, Positive, Size, require_one_a_layer
from samebit.workers.models.llama import GGUF_NAMES, QKV, Llama

MLP_NAMES: Mapping[str, str] = {"gate": "w1", "up": "w3", "down": "w2"}


class Lfm2(Llama, kw_only=True):
    model_type: ClassVar[str] = "lfm2"
    class_prefix: ClassVar[str] = "Lfm2"
    default_theta: ClassVar[float] = 1e6
    reads_block_keys: ClassVar[bool] = True  # later families' configs may keep them, to no effect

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
    # Older spellings, which `resolve` folds into the fields above.
    full_attn_idxs: list[int] | None = None
    block_ff_dim: Size | None = None
    tie_embedding: bool | None = None

    def states(self, m: Scope) -> Value:
        h = self.embed(m)
        for i in range(self.num_hidden_layers):
            h = self.layer(m.at(f"layers.{i}"), h, i)
        return self.norm(m, "embedding_norm", h)

    def layer(self, m: Scope, h: Value, i: int) -> Value:
        h = h + self.operator(m, self.norm(m, "operator_norm", h), i)
        return h + self.feed_forward(m, self.norm(m, "ffn_norm", h), i)

    def operator(self, m: Scope, x: Value, i: int) -> Value:
        if self.layer_types and self.layer_types[i] == "conv":
            return self.convolution(m.at("conv"), x)
        return self.attention(m.at("self_attn"), x, i)

    def convolution(self, m: Scope, x: Value) -> Value:
        before, after, y = m.linears("in_proj", x, [x.width] * 3, self.conv_bias)
        (mixed,) = m.conv("conv", [before * y], self.conv_L_cache, bias=self.conv_bias)
        return m.linear("out_proj", mixed * after, x.width, self.conv_bias)

    def attention(self, m: Scope, x: Value, i: int) -> Value:
        q, k, v = m.linears(QKV, x, self.heads)
        q = rotate(self.norm(m, "q_layernorm", q, self.heads.head_dim), self.rope(i))
        k = rotate(self.norm(m, "k_layernorm", k, self.heads.head_dim), self.rope(i))
        return m.linear("out_proj", self.attend(m, q, k, v, i), x.width)

    def feed_forward(self, m: Scope, x: Value, i: int) -> Value:
        m, (gate, up, down) = m.at("feed_forward"), MLP_NAMES.values()
        return m.gated_mlp(x, self.mlp_width, "silu", gate_and_up=(gate, up), down=down)

    def norm(self, m: Scope, name: str, x: Value, width: int = 0) -> Value:
        return m.rms_norm(name, x, self.norm_eps, width=width)

    def resolve(self, config: Config, max_model_len: int | None) -> None:
        layers, attending = range(self.num_hidden_layers), self.full_attn_idxs
        kinds = self.layer_types or [
            "full_attention" if attending is None or i in attending else "conv" for i in layers
        ]
        require_one_a_layer("layer_types", kinds, len(layers))
        super().resolve(config, max_model_len)
        self.layer_types = kinds
        if not self.reads_block_keys:
            self.block_auto_adjust_ff_dim, self.block_ff_dim = False, None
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


def lfm2_from_gguf(file: GgufModel, model_type: str) -> Config:
    if model_type != "lfm3" and file.get("attention.sliding_window", 0):
        raise file.refuse("LFM2 with attention.sliding_window")
    file.rename({**GGUF_NAMES, **_GGUF_NAMES})
    file.restore(r"shortconv\.conv\.weight", unsqueezed)
    config, kv_heads = file.sizes(model_type), file.by_layer("attention.head_count_kv")
    for i, count in enumerate(kv_heads):
        file.split_qkv(i, file.num_heads * file.head_dim, count * file.head_dim)
    config["norm_eps"] = config.pop("rms_norm_eps")
    return config | {
        "layer_types": ["full_attention" if count else "conv" for count in kv_heads],
        "num_key_value_heads": max(kv_heads) or None,
        "intermediate_size": file.uniform("feed_forward_length"),
        "block_auto_adjust_ff_dim": False,
        "conv_L_cache": file.get("shortconv.l_cache", 0),
        "conv_bias": file.has_in_layers("shortconv.conv.bias"),
        "rope_parameters": file.rope(),
    }


_GGUF_NAMES = {
    "token_embd_norm": "embedding_norm",
    "attn_norm": "operator_norm",
    **{f"attn_{x}_norm": f"self_attn.{x}_layernorm" for x in "qk"},
    "attn_output": "self_attn.out_proj",
    **{f"shortconv.{x}": f"conv.{x}" for x in ("conv", "in_proj", "out_proj")},
    "ffn_norm": "ffn_norm",
    **{f"ffn_{x}": f"feed_forward.{name}" for x, name in MLP_NAMES.items()},
}
GGUF = {"lfm2": partial(lfm2_from_gguf, model_type="lfm2")}
