"""The real models that tests use, and tiny random ones saved by transformers."""

import itertools
import json
import shutil
from pathlib import Path

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DISTILGPT2 = "distilbert/distilgpt2"
SST2 = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
MARCO = "cross-encoder/ms-marco-MiniLM-L6-v2"
NER = "dslim/bert-base-NER"
XLMR = "FacebookAI/xlm-roberta-base"

VOCAB_SIZE = 384
BOS, PAD, EOS = 0, 1, 2
CHAT_TEMPLATE = (
    "{{ bos_token }}{% if tools %}<|system|>{{ tools | tojson }}{{ eos_token }}{% endif %}"
    "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)

# Widths that no tile size divides, and head counts that few tensor-parallel sizes do.
_SIZES = dict(hidden_size=72, num_hidden_layers=2, num_attention_heads=6, intermediate_size=136)
_DECODER = dict(_SIZES, num_key_value_heads=2, max_position_embeddings=1024)
_ENCODER = dict(_SIZES, max_position_embeddings=130)
DECODERS = {
    "llama": _DECODER,
    "qwen2": _DECODER,
    "qwen3": dict(_DECODER, head_dim=16),
    "mistral": dict(_DECODER, sliding_window=24),
    "gpt2": dict(n_embd=72, n_layer=2, n_head=6, n_positions=1024),
}
ENCODERS = {
    "bert": _ENCODER,
    "distilbert": dict(dim=72, n_layers=2, n_heads=6, hidden_dim=136, max_position_embeddings=130),
    "roberta": dict(_ENCODER, type_vocab_size=1),
    "xlm-roberta": dict(_ENCODER, type_vocab_size=1),
}


def save_tiny(
    folder, family="llama", dtype="float32", *, head=None, seed=0, max_shard_size="1GB", **config
):
    """Save a random model and a tokenizer, and return the folder's path.

    `head` ends the name of an Auto class: "ForCausalLM" is a decoder's default, "" (the bare
    model) an encoder's. Other keywords go to the model's config.
    """
    import torch
    import transformers

    is_encoder = family in ENCODERS
    settings = dict(vocab_size=VOCAB_SIZE, bos_token_id=BOS, pad_token_id=PAD, eos_token_id=EOS)
    settings |= (DECODERS | ENCODERS)[family] | config
    if head is None:
        head = "" if is_encoder else "ForCausalLM"
    with torch.random.fork_rng(), torch.no_grad():
        torch.manual_seed(seed)
        model = getattr(transformers, f"AutoModel{head}").from_config(
            transformers.AutoConfig.for_model(family, **settings)
        )
        # Fresh models have zero biases and unit norms, which would hide a loader that drops them.
        for name, parameter in model.named_parameters():
            is_scale = parameter.ndim == 1 and name.endswith("weight")
            parameter.normal_(mean=1.0 if is_scale else 0.0, std=0.15)
    model.to(getattr(torch, dtype)).save_pretrained(folder, max_shard_size=max_shard_size)
    _tiny_tokenizer(is_encoder, with_segments=family == "bert").save_pretrained(folder)
    return str(folder)


def edited(folder, copy, name="config.json", *, without=(), **changes):
    """A copy of a checkpoint, with some keys of one JSON file changed or removed."""
    path = Path(shutil.copytree(folder, copy), name)
    kept = {key: value for key, value in json.loads(path.read_text()).items() if key not in without}
    path.write_text(json.dumps(kept | changes))
    return str(copy)


def _tiny_tokenizer(is_encoder, with_segments):
    """Byte-level BPE: the special tokens, all 256 bytes, then pairs of common letters."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
    from transformers import PreTrainedTokenizerFast

    tokens = ["<s>", "<pad>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    merges = list(itertools.product("Ġetaoinshrdl", "etaoinshrdl"))[: VOCAB_SIZE - len(tokens)]
    tokens += ["".join(pair) for pair in merges]
    backend = Tokenizer(models.BPE({token: i for i, token in enumerate(tokens)}, merges))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.post_processor = processors.TemplateProcessing(
        single="<s> $A </s>" if is_encoder else "<s> $A",
        pair="<s> $A </s> $B:1 </s>:1" if with_segments else "<s> $A </s> $B </s>",
        special_tokens=[("<s>", BOS), ("</s>", EOS)],
    )
    segments = ["token_type_ids"] if with_segments else []
    return PreTrainedTokenizerFast(
        tokenizer_object=backend,
        bos_token="<s>",
        pad_token="<pad>",
        eos_token="</s>",
        model_input_names=["input_ids", *segments, "attention_mask"],
        chat_template=None if is_encoder else CHAT_TEMPLATE,
    )
