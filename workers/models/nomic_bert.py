"""NomicBERT: BERT with rotary, a gated MLP and no biases, under its published tensor names."""

from collections.abc import Mapping
from typing import ClassVar

from msgspec import Struct, field

from samebit.kernels.rotary import Rotary
from samebit.workers.graph.scope import TOKEN_TYPES, Heads, Scope, rotate
from samebit.workers.graph.values import Value
from samebit.workers.models.bert import Bert
from samebit.workers.models.config import Config, Size, activation_named, parse
from samebit.workers.models.heads import Purpose
from samebit.workers.models.rope import read_rotary, rope_of, rope_settings

_TRAINED_POSITIONS = 2048


class _Published(Struct):
    """The settings under the model's original names, which count where transformers' are absent."""

    hidden_size: Size | None = field(default=None, name="n_embd")
    num_hidden_layers: Size | None = field(default=None, name="n_layer")
    num_attention_heads: Size | None = field(default=None, name="n_head")
    intermediate_size: Size | None = field(default=None, name="n_inner")
    layer_norm_eps: float | None = field(default=None, name="layer_norm_epsilon")
    # Past this length that code stretches the angles by the sequence's length.
    max_position_embeddings: Size | None = field(default=None, name="max_trained_positions")


class NomicBert(Bert, kw_only=True):
    model_type: ClassVar[str] = "nomic_bert"
    class_prefix: ClassVar[str] = "NomicBert"
    base_name: ClassVar[str] = "(nomic_)?bert"
    unfollowed: ClassVar[Mapping[str, object]] = dict(
        activation_function="swiglu",
        causal=False,
        is_causal=False,
        moe_every_n_layers=0,
        parallel_block=False,
        per_layer_config={},
        prenorm=False,
        rotary_emb_fraction=1,
        rotary_emb_interleaved=False,
        rotary_emb_scale_base=None,
        scale_attn_by_inverse_layer_idx=False,
        scale_attn_weights=True,
        use_rms_norm=False,
    )

    vocab_size: Size = 30528
    hidden_act: str = "silu"
    max_position_embeddings: Size = _TRAINED_POSITIONS
    head_dim: Size | None = None
    rotary: Rotary = field(default=Rotary(), name="_rotary")  # set by `resolve`

    def states(self, m: Scope) -> Value:
        h = m.embed("embeddings.word_embeddings", self.vocab_size, self.hidden_size)
        types = "embeddings.token_type_embeddings"
        h = self.norm(m, "emb_ln", h + m.embed(types, self.type_vocab_size, h.width, TOKEN_TYPES))
        for i in range(self.num_hidden_layers):
            h = self.layer(m.at(f"encoder.layers.{i}"), h)
        return h

    def layer(self, m: Scope, h: Value) -> Value:
        rope = rope_of(self.rotary, self.heads.head_dim)
        q, k, v = m.linears("attn.Wqkv", h, self.heads)
        a = m.attention(rotate(q, rope), rotate(k, rope), v, self.heads, causal=False)
        h = self.norm(m, "norm1", h + m.linear("attn.out_proj", a, h.width))
        width, activation = self.intermediate_size, activation_named(self.hidden_act)
        y = m.at("mlp").gated_mlp(h, width, activation, gate_and_up=("fc12", "fc11"), down="fc2")
        return self.norm(m, "norm2", h + y)

    def resolve(self, config: Config, max_model_len: int | None) -> None:
        published = parse(config, _Published)
        for name in published.__struct_fields__:
            if name not in config and (value := getattr(published, name)) is not None:
                setattr(self, name, value)
        self.head_dim = self.heads.head_dim
        theta = config.get("rope_theta") or config.get("rotary_emb_base") or 1000.0
        given = rope_settings(config) or {}
        if given["rope_type"] == "dynamic" or (
            given["rope_type"] == "default" and config.get("rotary_scaling_factor")
        ):
            # The angles are the plain ones as far as it was trained, and there we stop.
            trained = published.max_position_embeddings or _TRAINED_POSITIONS
            self.max_position_embeddings = min(self.max_position_embeddings, trained)
            given = {"rope_theta": given.get("rope_theta", theta)}
        self.rotary = read_rotary(config, given, theta, self.max_positions)

    def unused_tensors(self, purpose: Purpose) -> str:
        return rf"{super().unused_tensors(purpose)}|.*inv_freq"

    @property
    def heads(self) -> Heads:
        heads = super().heads
        return heads._replace(head_dim=self.head_dim or heads.head_dim)
