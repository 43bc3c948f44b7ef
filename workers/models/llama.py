"""Llama. Most other decoders are written as what they change of it."""

from collections.abc import Mapping
from typing import ClassVar

from msgspec import field

from samebit.kernels.interface import Activation
from samebit.kernels.rotary import Rotary
from samebit.workers.graph.scope import Heads, Scope, after_layer, concat, rotate
from samebit.workers.graph.values import Rope, Value
from samebit.workers.loading.gguf.model import GgufModel
from samebit.workers.models.config import (
    Config,
    LayerType,
    Size,
    activation_named,
    types_of_layers,
)
from samebit.workers.models.heads import Head, Purpose, make_head
from samebit.workers.models.model import Model
from samebit.workers.models.rope import longest_context, read_rotary, rope_of, rope_settings
from samebit.workers.protocol import CheckpointError

QKV = ("q_proj", "k_proj", "v_proj")
MLP = ("gate", "up", "down")


class Llama(Model, kw_only=True):
    model_type: ClassVar[str] = "llama"
    class_prefix: ClassVar[str] = "Llama"
    embedding_name: ClassVar[str] = "embed_tokens"
    default_theta: ClassVar[float] = 10_000.0
    has_sliding_rotary: ClassVar[bool] = False  # whether sliding layers have angles of their own
    # Set by a family whose checkpoints have a draft layer: patterns for the starts of that layer's
    # names, and what `draft_states` calls them. Without any it is stored as the next layer.
    draft_aliases: ClassVar[Mapping[str, str] | None] = None
    unfollowed: ClassVar[Mapping[str, object]] = dict(
        attention_chunk_size=None,
        attn_logit_softcapping=None,
        dual_chunk_attention_config=None,
        final_logit_softcapping=None,
        is_causal=True,
        per_layer_config={},
        rope_interleaved=False,
        use_bidirectional_attention=False,
    )

    vocab_size: Size = 32000
    hidden_size: Size = 4096
    intermediate_size: Size = 11008
    num_hidden_layers: Size = 32
    num_attention_heads: Size = 32
    num_key_value_heads: Size | None = None
    head_dim: Size | None = None
    hidden_act: str = "silu"
    max_position_embeddings: Size = 2048
    rms_norm_eps: float = 1e-6
    tie_word_embeddings: bool = False
    attention_bias: bool = False
    mlp_bias: bool = False
    sliding_window: int | None = None
    layer_types: list[LayerType] | None = None
    pad_token_id: int | None = None
    token_classification_bias: bool = True
    rotary: Rotary = field(default=Rotary(), name="_rotary")  # set by `resolve`

    # Equations

    def states(self, m: Scope) -> Value:
        h = m.with_images(self.embed(m))
        for i in range(self.num_hidden_layers):
            h = self.layer(m.at(f"layers.{i}"), h, i)
            h = m.with_images(h, after_layer(i), add=True)
        return self.norm(m, "norm", h)

    def draft_states(self, m: Scope, states: Value) -> Value:
        """Returns what predicts the token after next, from the next token and the final states."""
        i = self.num_hidden_layers
        tokens, m = self.embed(m), m.at(f"layers.{i}")
        x = concat([self.norm(m, "enorm", tokens), self.norm(m, "hnorm", states)])
        h = self.layer(m, m.linear("eh_proj", x, self.hidden_size), i)
        return self.norm(m, "shared_head.norm", h)

    def embed(self, m: Scope) -> Value:
        return m.embed("embed_tokens", self.vocab_size, self.hidden_size)

    def layer(self, m: Scope, h: Value, i: int) -> Value:
        h = h + self.attention(m.at("self_attn"), self.norm(m, "input_layernorm", h), i)
        return h + self.mlp(m, self.norm(m, "post_attention_layernorm", h))

    def attention(self, m: Scope, x: Value, i: int) -> Value:
        q, k, v = self.qkv(m, x)
        a = self.attend(m, rotate(q, self.rope(i)), rotate(k, self.rope(i)), v, i)
        return m.linear("o_proj", a, self.hidden_size, self.attention_bias)

    def qkv(self, m: Scope, x: Value) -> list[Value]:
        return m.linears(QKV, x, self.heads, self.attention_bias)

    def attend(self, m: Scope, q: Value, k: Value, v: Value, i: int) -> Value:
        return m.attention(q, k, v, self.heads, window=self.window(i))

    def mlp(self, m: Scope, x: Value) -> Value:
        return m.at("mlp").gated_mlp(x, self.intermediate_size, self.activation, self.mlp_bias)

    def norm(self, m: Scope, name: str, x: Value, width: int = 0) -> Value:
        return m.rms_norm(name, x, self.rms_norm_eps, width=width)

    def head(self, config: Config, purpose: Purpose) -> Head:
        bias = purpose == "token_classify" and self.token_classification_bias
        return make_head(
            config,
            purpose,
            "last",
            classifier="score",
            bias=bias,
            trailing_pad_id=self.pad_token_id,
        )

    # Settings

    def resolve(self, config: Config, max_model_len: int | None) -> None:
        self.num_key_value_heads, self.head_dim = self.heads[1:]
        self.rotary = self.read_rotary(config, max_model_len)
        short = self.rotary.original_max_position_embeddings
        if self.rotary.rope_type == "longrope" and (max_model_len or short) <= short:
            # The short factors were chosen, and they reach no further.
            self.max_position_embeddings = min(self.max_position_embeddings, short)
        if not self.has_windows:
            self.sliding_window = self.layer_types = None
            return
        count = self.num_hidden_layers
        self.layer_types = types_of_layers(self.layer_types, self.slides_by_default, count)
        sliding = rope_settings(config, "sliding_attention")
        if sliding not in (None, rope_settings(config)) and not self.has_sliding_rotary:
            raise CheckpointError(
                f"config.json: {self.model_type} has one rotary setting for all layers, but "
                "rope_parameters gives another for sliding_attention"
            )

    def read_rotary(self, config: Config, max_model_len: int | None) -> Rotary:
        theta, trained = config.get("rope_theta", self.default_theta), self.max_position_embeddings
        return read_rotary(config, rope_settings(config), theta, trained, max_model_len)

    @property
    def has_windows(self) -> bool:
        return False

    def slides_by_default(self, i: int) -> bool:
        return True

    def slides(self, i: int) -> bool:
        return self.layer_types is not None and self.layer_types[i] == "sliding_attention"

    def window(self, i: int) -> int | None:
        return self.sliding_window if self.slides(i) else None

    def rope(self, i: int) -> Rope | None:
        return rope_of(self.rotary, self.heads.head_dim)

    def unused_tensors(self, purpose: Purpose) -> str:
        return r".*rotary_emb\.(inv_freq|cos_cached|sin_cached)"

    @property
    def heads(self) -> Heads:
        count = self.num_attention_heads
        return Heads(
            count, self.num_key_value_heads or count, self.head_dim or self.hidden_size // count
        )

    @property
    def activation(self) -> Activation:
        return activation_named(self.hidden_act)

    @property
    def is_tied(self) -> bool:
        return self.tie_word_embeddings

    @property
    def max_positions(self) -> int:
        return longest_context(self.rotary, self.max_position_embeddings)

    @property
    def default_length(self) -> int | None:
        # Some configs with linear scaling give the length before it and some the length after.
        return self.max_position_embeddings if self.rotary.rope_type == "linear" else None


# From GGUF files


def llama_from_gguf(file: GgufModel, model_type: str, query_parts: int = 1) -> Config:
    """Reads the settings that most families' files have in common.

    The queries' matrix has `query_parts` rows for each element. With 0, a joined qkv stays so.
    """
    file.rename(GGUF_NAMES)
    kv_heads = file.uniform("attention.head_count_kv", file.num_heads)
    config = file.sizes(model_type) | {
        "intermediate_size": file.uniform("feed_forward_length"),
        "num_key_value_heads": kv_heads,
        "attention_bias": file.has_in_layers("attn_output.bias"),
        "mlp_bias": file.has("blk.0.ffn_down.bias"),
        "rope_parameters": file.rope(),
    }
    for i in file.layers if query_parts else ():
        file.split_qkv(i, query_parts * file.num_heads * file.head_dim, kv_heads * file.head_dim)
    if file.num_experts:
        config["num_local_experts"] = file.num_experts
        config["num_experts_per_tok"] = file.get("expert_used_count", 0)
    return config


def _from_gguf(file: GgufModel) -> Config:
    """Reads a Llama, or a Mistral or Mixtral, which llama.cpp also calls by that name."""
    config = llama_from_gguf(file, "mixtral" if file.num_experts else "llama")
    file.unpair_rotary_rows()
    return config


GGUF_NAMES: Mapping[str, str] = {
    "token_embd": "embed_tokens",
    "output_norm": "norm",
    "output": "lm_head",
    "blk": "layers",
    "attn_norm": "input_layernorm",
    **{f"attn_{x}": f"self_attn.{x}_proj" for x in "qkv"},
    **{f"attn_{x}_norm": f"self_attn.{x}_norm" for x in "qk"},
    "attn_output": "self_attn.o_proj",
    "ffn_norm": "post_attention_layernorm",
    "post_attention_norm": "post_attention_layernorm",
    "ffn_gate_inp": "mlp.gate",
    **{f"ffn_{x}": f"mlp.{x}_proj" for x in MLP},
    **{f"ffn_{x}_exps": f"mlp.experts.{x}_proj" for x in (*MLP, "gate_up")},
    **{f"nextn.{x}": x for x in ("enorm", "hnorm", "eh_proj", "embed_tokens")},
    **{f"nextn.shared_head_{x}": f"shared_head.{x}" for x in ("norm", "head")},
}
GGUF = {"llama": _from_gguf}
