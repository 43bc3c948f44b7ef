"""BERT, RoBERTa, XLM-RoBERTa and DistilBERT: attention both ways, and a norm after each sum."""

from collections.abc import Mapping
from typing import ClassVar

from msgspec import field

from samebit.workers.graph.scope import POSITIONS, TOKEN_TYPES, Heads, Scope, activate
from samebit.workers.graph.values import Ids, Value
from samebit.workers.models.config import Config, Size, activation_named
from samebit.workers.models.heads import Dense, Head, Purpose, make_head
from samebit.workers.models.model import Model

_BUFFERS = r"embeddings\.(position|token_type)_ids"


class Bert(Model, kw_only=True):
    model_type: ClassVar[str] = "bert"
    class_prefix: ClassVar[str] = "Bert"
    base_name: ClassVar[str] = "bert"
    layers_name: ClassVar[str] = "encoder.layer"
    unfollowed: ClassVar[Mapping[str, object]] = dict(
        position_embedding_type="absolute", is_decoder=False, is_causal=False, per_layer_config={}
    )

    vocab_size: Size = 30522
    hidden_size: Size = 768
    num_hidden_layers: Size = 12
    num_attention_heads: Size = 12
    intermediate_size: Size = 3072
    hidden_act: str = "gelu"
    max_position_embeddings: Size = 512
    type_vocab_size: Size = 2
    layer_norm_eps: float = 1e-12

    def states(self, m: Scope) -> Value:
        h = self.norm(m, "embeddings.LayerNorm", self.embed(m.at("embeddings")))
        for i in range(self.num_hidden_layers):
            h = self.layer(m.at(f"{self.layers_name}.{i}"), h)
        return h

    def embed(self, m: Scope) -> Value:
        h = m.embed("word_embeddings", self.vocab_size, self.hidden_size)
        if self.num_token_types:
            h = h + m.embed("token_type_embeddings", self.num_token_types, h.width, TOKEN_TYPES)
        length = self.max_position_embeddings
        return h + m.embed("position_embeddings", length, h.width, self.position_ids)

    def layer(self, m: Scope, h: Value) -> Value:
        q, k, v = m.at("attention.self").linears(("query", "key", "value"), h, self.heads, True)
        a = m.attention(q, k, v, self.heads, causal=False)
        h = h + m.linear("attention.output.dense", a, h.width, bias=True)
        h = self.norm(m, "attention.output.LayerNorm", h)
        return self.norm(m, "output.LayerNorm", h + self.mlp(m, h))

    def mlp(
        self, m: Scope, x: Value, up: str = "intermediate.dense", down: str = "output.dense"
    ) -> Value:
        y = m.linear(up, x, self.intermediate_size, bias=True)
        return m.linear(down, activate(y, activation_named(self.hidden_act)), x.width, bias=True)

    def norm(self, m: Scope, name: str, x: Value) -> Value:
        return m.layer_norm(name, x, self.layer_norm_eps)

    def head(self, config: Config, purpose: Purpose) -> Head:
        before = (Dense("pooler.dense", self.hidden_size, "tanh"),) * (purpose == "classify")
        return make_head(config, purpose, "first", classifier="classifier", before=before)

    def unused_tensors(self, purpose: Purpose) -> str:
        return rf"{_BUFFERS}|cls\..*" + ("" if purpose == "classify" else r"|(lm_head|pooler)\..*")

    @property
    def heads(self) -> Heads:
        count = self.num_attention_heads
        return Heads(count, count, self.hidden_size // count)

    @property
    def position_ids(self) -> Ids:
        return POSITIONS

    @property
    def is_encoder(self) -> bool:
        return True

    @property
    def num_token_types(self) -> int:
        return self.type_vocab_size


class XLMRoberta(Bert, kw_only=True):
    model_type: ClassVar[str] = "xlm-roberta"
    class_prefix: ClassVar[str] = "XLMRoberta"
    base_name: ClassVar[str] = "roberta"

    pad_token_id: int = 1

    def head(self, config: Config, purpose: Purpose) -> Head:
        if purpose != "classify":
            return super().head(config, purpose)
        before = (Dense("classifier.dense", self.hidden_size, "tanh"),)
        return make_head(config, purpose, "first", classifier="classifier.out_proj", before=before)

    def unused_tensors(self, purpose: Purpose) -> str:
        return rf"{_BUFFERS}|(cls|lm_head|pooler)\..*"

    @property
    def position_ids(self) -> Ids:
        return Ids("positions", self.pad_token_id)

    @property
    def max_positions(self) -> int:
        return self.max_position_embeddings - self.pad_token_id - 1


class Roberta(XLMRoberta, kw_only=True):
    model_type: ClassVar[str] = "roberta"
    class_prefix: ClassVar[str] = "Roberta"

    vocab_size: Size = 50265


# Sinusoidal positions need nothing special: the checkpoint holds their table.
class DistilBert(Bert, kw_only=True):
    model_type: ClassVar[str] = "distilbert"
    class_prefix: ClassVar[str] = "DistilBert"
    base_name: ClassVar[str] = "distilbert"
    layers_name: ClassVar[str] = "transformer.layer"

    hidden_size: Size = field(default=768, name="dim")
    num_hidden_layers: Size = field(default=6, name="n_layers")
    num_attention_heads: Size = field(default=12, name="n_heads")
    intermediate_size: Size = field(default=3072, name="hidden_dim")
    hidden_act: str = field(default="gelu", name="activation")

    def resolve(self, config: Config, max_model_len: int | None) -> None:
        self.layer_norm_eps = 1e-12  # whatever the config says, as in transformers

    def layer(self, m: Scope, h: Value) -> Value:
        q, k, v = m.at("attention").linears(("q_lin", "k_lin", "v_lin"), h, self.heads, bias=True)
        a = m.attention(q, k, v, self.heads, causal=False)
        h = self.norm(m, "sa_layer_norm", h + m.linear("attention.out_lin", a, h.width, bias=True))
        return self.norm(m, "output_layer_norm", h + self.mlp(m, h, "ffn.lin1", "ffn.lin2"))

    def head(self, config: Config, purpose: Purpose) -> Head:
        before = (Dense("pre_classifier", self.hidden_size, "relu"),) * (purpose == "classify")
        return make_head(config, purpose, "first", classifier="classifier", before=before)

    def unused_tensors(self, purpose: Purpose) -> str:
        return rf"{_BUFFERS}|vocab_(transform|layer_norm|projector)\..*"

    @property
    def num_token_types(self) -> int:
        return 0
