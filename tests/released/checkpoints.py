"""Checkpoints of the families of commit cb0e5a8, the first release."""

from pathlib import Path

from tests.released.files import all_floats, write_json, write_safetensors

VOCAB, HIDDEN, INNER, LAYERS, HEADS, LABELS, POSITIONS = 96, 48, 88, 2, 6, 3, 320
_SIZES = dict(
    hidden_size=HIDDEN,
    intermediate_size=INNER,
    num_hidden_layers=LAYERS,
    num_attention_heads=HEADS,
    max_position_embeddings=POSITIONS,
)
_DECODER = dict(_SIZES, num_key_value_heads=2, head_dim=8)
_LLAMA3 = dict(rope_type="llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0)
_YARN = dict(type="yarn", factor=2.0, original_max_position_embeddings=160)
_SLIDING = dict(use_sliding_window=True, sliding_window=20, max_window_layers=1)
_GPT2 = dict(n_embd=HIDDEN, n_inner=INNER, n_layer=LAYERS, n_head=HEADS, n_positions=POSITIONS)
_DISTILBERT = dict(
    dim=HIDDEN, hidden_dim=INNER, n_layers=LAYERS, n_heads=HEADS, max_position_embeddings=POSITIONS
)
# (model_type, class, settings)
MODELS = {
    "llama": ("llama", "LlamaForCausalLM", dict(_DECODER, rope_scaling=_LLAMA3)),
    "llama, tied, with biases": (
        "llama",
        "LlamaForCausalLM",
        dict(
            _DECODER,
            tie_word_embeddings=True,
            attention_bias=True,
            mlp_bias=True,
            rope_scaling=dict(type="linear", factor=2),
        ),
    ),
    "mistral": ("mistral", "MistralForCausalLM", dict(_DECODER, sliding_window=24)),
    "mistral, no window": ("mistral", "MistralModel", dict(_DECODER, sliding_window=None)),
    "qwen2": ("qwen2", "Qwen2ForCausalLM", dict(_DECODER, rope_scaling=_YARN, **_SLIDING)),
    "qwen3": ("qwen3", "Qwen3ForCausalLM", dict(_DECODER, rope_theta=1e6)),
    "qwen3 classifier": ("qwen3", "Qwen3ForSequenceClassification", _DECODER),
    "gpt2": ("gpt2", "GPT2LMHeadModel", dict(_GPT2, scale_attn_by_inverse_layer_idx=True)),
    "bert": ("bert", "BertForSequenceClassification", _SIZES),
    "bert pipeline": ("bert", "BertModel", _SIZES),
    "distilbert": ("distilbert", "DistilBertForSequenceClassification", _DISTILBERT),
    "roberta": ("roberta", "RobertaForTokenClassification", dict(_SIZES, type_vocab_size=1)),
    "xlm-roberta": ("xlm-roberta", "XLMRobertaForSequenceClassification", _SIZES),
}


def save(folder, name):
    folder = Path(folder)
    model_type, architecture, settings = MODELS[name]
    config = dict(model_type=model_type, architectures=[architecture], vocab_size=VOCAB)
    config |= dict(settings, num_labels=LABELS, pad_token_id=1, eos_token_id=2)
    write_json(folder / "config.json", config)
    write_json(folder / "tokenizer.json", _tokenizer())
    write_json(folder / "tokenizer_config.json", {"tokenizer_class": "PreTrainedTokenizerFast"})
    shapes = {"gpt2": _gpt2, "distilbert": _distilbert}.get(
        model_type, _bert if "bert" in model_type else _llama
    )
    write_safetensors(folder / "model.safetensors", all_floats(shapes(config)))
    if name.endswith("pipeline"):
        _save_pipeline(folder)
    return str(folder)


def _linear(name, outputs, inputs=HIDDEN, bias=True):
    return {f"{name}.weight": (outputs, inputs)} | ({f"{name}.bias": (outputs,)} if bias else {})


def _layer_norm(name):
    return {f"{name}.weight": (HIDDEN,), f"{name}.bias": (HIDDEN,)}


def _layers(prefix, shapes):
    return {f"{prefix}.{i}.{name}": shape for i in range(LAYERS) for name, shape in shapes.items()}


def _llama(config):
    bias, kind = config.get("attention_bias", False), config["model_type"]
    layer = {"input_layernorm.weight": (HIDDEN,), "post_attention_layernorm.weight": (HIDDEN,)}
    for name, width in (("q", HIDDEN), ("k", 16), ("v", 16)):
        layer |= _linear(f"self_attn.{name}_proj", width, bias=bias or kind == "qwen2")
    layer |= _linear("self_attn.o_proj", HIDDEN, bias=bias)
    layer |= _linear("mlp.gate_proj", INNER, bias=bias) | _linear("mlp.up_proj", INNER, bias=bias)
    layer |= _linear("mlp.down_proj", HIDDEN, INNER, bias)
    if kind == "qwen3":
        layer |= {"self_attn.q_norm.weight": (8,), "self_attn.k_norm.weight": (8,)}
    shapes = {"model.embed_tokens.weight": (VOCAB, HIDDEN), "model.norm.weight": (HIDDEN,)}
    if config["architectures"][0].endswith("Classification"):
        shapes |= _linear("score", LABELS, bias=False)
    elif not config.get("tie_word_embeddings"):
        shapes |= _linear("lm_head", VOCAB, bias=False)
    return shapes | _layers("model.layers", layer)


def _gpt2(config):
    layer = _layer_norm("ln_1") | _layer_norm("ln_2")
    for name, inputs, outputs in [
        ("attn.c_attn", HIDDEN, 3 * HIDDEN),
        ("attn.c_proj", HIDDEN, HIDDEN),
        ("mlp.c_fc", HIDDEN, INNER),
        ("mlp.c_proj", INNER, HIDDEN),
    ]:
        layer |= {f"{name}.weight": (inputs, outputs), f"{name}.bias": (outputs,)}
    tables = {"wte.weight": (VOCAB, HIDDEN), "wpe.weight": (POSITIONS, HIDDEN)}
    return tables | _layer_norm("ln_f") | _layers("h", layer)


def _encoder(prefix, square, expand, contract, norms):
    layer = _linear(expand, INNER) | _linear(contract, HIDDEN, INNER)
    layer |= {k: v for name in square for k, v in _linear(name, HIDDEN).items()}
    layer |= _layer_norm(norms[0]) | _layer_norm(norms[1])
    tables = {
        "embeddings.word_embeddings.weight": (VOCAB, HIDDEN),
        "embeddings.position_embeddings.weight": (POSITIONS, HIDDEN),
    }
    return tables | _layer_norm("embeddings.LayerNorm") | _layers(prefix, layer)


def _bert(config):
    square = [f"attention.{n}" for n in ("self.query", "self.key", "self.value", "output.dense")]
    norms = ("attention.output.LayerNorm", "output.LayerNorm")
    shapes = _encoder("encoder.layer", square, "intermediate.dense", "output.dense", norms)
    shapes["embeddings.token_type_embeddings.weight"] = (config.get("type_vocab_size", 2), HIDDEN)
    heads = {
        "BertModel": {},
        "BertForSequenceClassification": _linear("pooler.dense", HIDDEN)
        | _linear("classifier", LABELS),
        "RobertaForTokenClassification": _linear("classifier", LABELS),
        "XLMRobertaForSequenceClassification": _linear("classifier.dense", HIDDEN)
        | _linear("classifier.out_proj", LABELS),
    }
    return shapes | heads[config["architectures"][0]]


def _distilbert(config):
    square = [f"attention.{name}_lin" for name in ("q", "k", "v", "out")]
    norms = ("sa_layer_norm", "output_layer_norm")
    shapes = _encoder("transformer.layer", square, "ffn.lin1", "ffn.lin2", norms)
    return shapes | _linear("pre_classifier", HIDDEN) | _linear("classifier", LABELS)


def _save_pipeline(folder):
    paths = {"Transformer": "", "Pooling": "1_Pooling", "Dense": "2_Dense", "Normalize": "3_Norm"}
    modules = [dict(type=f"sentence_transformers.models.{k}", path=v) for k, v in paths.items()]
    write_json(folder / "modules.json", modules)
    write_json(folder / "sentence_bert_config.json", {"max_seq_length": 300})
    write_json(folder / "1_Pooling/config.json", {"pooling_mode_mean_tokens": True})
    write_json(folder / "2_Dense/config.json", {"out_features": 20})
    write_safetensors(folder / "2_Dense/model.safetensors", all_floats(_linear("linear", 20)))


def _tokenizer():
    model = dict(type="WordLevel", vocab={f"w{i}": i for i in range(VOCAB)}, unk_token="w0")
    return dict(version="1.0", added_tokens=[], pre_tokenizer={"type": "Whitespace"}, model=model)
