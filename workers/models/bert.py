"""BERT, DistilBERT, RoBERTa and XLM-RoBERTa."""

from msgspec import Struct, field
from msgspec.structs import replace

from samebit.workers.heads import make_head
from samebit.workers.settings import (
    Config,
    Dense,
    ModelSettings,
    Purpose,
    Size,
    TensorNames,
    activation_named,
    parse,
    require,
)

_BUFFERS = r"embeddings\.(position|token_type)_ids"
_NAMES = TensorNames(
    base="bert",
    token_embedding="embeddings.word_embeddings",
    position_embedding="embeddings.position_embeddings",
    type_embedding="embeddings.token_type_embeddings",
    outer_norm="embeddings.LayerNorm",
    layer="encoder.layer.{}",
    qkv=("attention.self.query", "attention.self.key", "attention.self.value"),
    attention_out="attention.output.dense",
    attention_norm="attention.output.LayerNorm",
    mlp_in=("intermediate.dense",),
    mlp_out="output.dense",
    mlp_norm="output.LayerNorm",
    unused=rf"{_BUFFERS}|(cls|lm_head|pooler)\..*",
)
_DISTILBERT_NAMES = replace(
    _NAMES,
    base="distilbert",
    type_embedding=None,
    layer="transformer.layer.{}",
    qkv=("attention.q_lin", "attention.k_lin", "attention.v_lin"),
    attention_out="attention.out_lin",
    attention_norm="sa_layer_norm",
    mlp_in=("ffn.lin1",),
    mlp_out="ffn.lin2",
    mlp_norm="output_layer_norm",
    unused=rf"{_BUFFERS}|vocab_(transform|layer_norm|projector)\..*",
)


class _Bert(Struct):
    vocab_size: Size = 30522
    hidden_size: Size = 768
    num_hidden_layers: Size = 12
    num_attention_heads: Size = 12
    intermediate_size: Size = 3072
    hidden_act: str = "gelu"
    max_position_embeddings: Size = 512
    type_vocab_size: Size = 2
    layer_norm_eps: float = 1e-12


class _XlmRoberta(_Bert):
    pad_token_id: int = 1


class _Roberta(_XlmRoberta):
    vocab_size: Size = 50265


class _DistilBert(_Bert):
    hidden_size: Size = field(default=768, name="dim")
    num_hidden_layers: Size = field(default=6, name="n_layers")
    num_attention_heads: Size = field(default=12, name="n_heads")
    intermediate_size: Size = field(default=3072, name="hidden_dim")
    hidden_act: str = field(default="gelu", name="activation")


def describe_bert(config: Config, purpose: Purpose) -> ModelSettings:
    bert = parse(config, _Bert)
    if purpose != "classify":
        return _describe(config, bert, purpose, _NAMES)
    names = replace(_NAMES, unused=rf"{_BUFFERS}|cls\..*")
    return _describe(config, bert, purpose, names, Dense("pooler.dense", bert.hidden_size, "tanh"))


def describe_distilbert(config: Config, purpose: Purpose) -> ModelSettings:
    # Sinusoidal positions need nothing special: the checkpoint holds their table.
    bert = parse(config, _DistilBert)
    before = [Dense("pre_classifier", bert.hidden_size, "relu")] if purpose == "classify" else []
    settings = _describe(config, bert, purpose, _DISTILBERT_NAMES, *before)
    return replace(settings, num_token_types=0, norm_eps=1e-12)


def describe_roberta(config: Config, purpose: Purpose) -> ModelSettings:
    return _describe_roberta(config, parse(config, _Roberta), purpose)


def describe_xlm_roberta(config: Config, purpose: Purpose) -> ModelSettings:
    return _describe_roberta(config, parse(config, _XlmRoberta), purpose)


def _describe_roberta(config: Config, bert: _XlmRoberta, purpose: Purpose) -> ModelSettings:
    names = replace(_NAMES, base="roberta")
    if purpose == "classify":
        dense = Dense("classifier.dense", bert.hidden_size, "tanh")
        settings = _describe(config, bert, purpose, names, dense, classifier="classifier.out_proj")
    else:
        settings = _describe(config, bert, purpose, names)
    return replace(
        settings,
        position_pad_id=bert.pad_token_id,
        max_positions=bert.max_position_embeddings - bert.pad_token_id - 1,
    )


def _describe(
    config: Config,
    bert: _Bert,
    purpose: Purpose,
    names: TensorNames,
    *before: Dense,
    classifier: str = "classifier",
) -> ModelSettings:
    require(config, position_embedding_type="absolute", is_decoder=False, is_causal=False)
    return ModelSettings(
        names=names,
        head=make_head(config, purpose, "first", classifier=classifier, before=before),
        is_encoder=True,
        vocab_size=bert.vocab_size,
        hidden_size=bert.hidden_size,
        intermediate_size=bert.intermediate_size,
        num_layers=bert.num_hidden_layers,
        num_heads=bert.num_attention_heads,
        num_kv_heads=bert.num_attention_heads,
        head_dim=bert.hidden_size // bert.num_attention_heads,
        max_positions=bert.max_position_embeddings,
        activation=activation_named(bert.hidden_act),
        norm="layer",
        norm_eps=bert.layer_norm_eps,
        num_token_types=bert.type_vocab_size,
    )
