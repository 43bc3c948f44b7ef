"""Tiny quantized checkpoints, and reading weights back from one."""

import json
from pathlib import Path

import gguf
import numpy as np
from safetensors.numpy import load_file

from samebit import SamplingParams
from samebit.kernels.block_formats import FORMATS
from samebit.workers.models import open_checkpoint
from tests.checkpoints import BOS, CHAT_TEMPLATE, EOS
from tests.engines import generate, start
from tests.kernels.ops.harness import random_words

# Widths that blocks of 32 and groups of 128 divide.
SIZES = dict(hidden_size=128, num_attention_heads=4, intermediate_size=256)
PROMPT = {"prompt_token_ids": list(range(3, 300, 5))}
_LOGITS = SamplingParams(max_tokens=1, temperature=0, return_prompt_logits=True)


def write_gguf(folder, path, kind="F32", keys=None, *, tensors_per_part=0, **tensors):
    """A Llama's folder as a GGUF file. `kind` is the matrices' type, or gives it by name.

    `keys` and `tensors` replace the file's own, and None leaves one out.
    """
    config = json.loads(Path(folder, "config.json").read_text())
    bpe = json.loads(Path(folder, "tokenizer.json").read_text())["model"]
    tokens = sorted(bpe["vocab"], key=bpe["vocab"].get)
    metadata = {
        "llama.block_count": config["num_hidden_layers"],
        "llama.context_length": config["max_position_embeddings"],
        "llama.embedding_length": config["hidden_size"],
        "llama.feed_forward_length": config["intermediate_size"],
        "llama.attention.head_count": config["num_attention_heads"],
        "llama.attention.head_count_kv": config["num_key_value_heads"],
        "llama.attention.layer_norm_rms_epsilon": config["rms_norm_eps"],
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "gpt-2",
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.token_type": [3] * 3 + [1] * (len(tokens) - 3),
        "tokenizer.ggml.merges": [" ".join(pair) for pair in bpe["merges"]],
        "tokenizer.ggml.bos_token_id": BOS,
        "tokenizer.ggml.eos_token_id": EOS,
        "tokenizer.ggml.add_bos_token": True,
        "tokenizer.chat_template": CHAT_TEMPLATE,
    }
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    arrays = {}
    for name, values in load_file(Path(folder, "model.safetensors")).items():
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            halves = values.reshape(-1, 2, config["head_dim"] // 2, values.shape[1])
            values = halves.swapaxes(1, 2).reshape(values.shape)
        arrays[names.get_name(name, try_suffixes=[".weight"])] = values
    return write_raw_gguf(path, metadata | (keys or {}), arrays | tensors, kind, tensors_per_part)


def write_raw_gguf(path, metadata, arrays, kind="F32", tensors_per_part=0):
    metadata = {key: value for key, value in metadata.items() if value is not None}
    architecture = metadata.pop("general.architecture", "llama")
    writer = gguf.GGUFWriter(path, architecture, split_max_tensors=tensors_per_part)
    for key, value in metadata.items():
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, values in arrays.items():
        if values is not None:
            chosen = "F32" if values.ndim == 1 else kind(name) if callable(kind) else kind
            stored = gguf.GGMLQuantizationType[chosen]
            writer.add_tensor(name, gguf.quantize(values, stored), raw_dtype=stored)
    finish(writer)
    return str(writer.format_shard_names(Path(path))[0])


def random_ggml_blocks(kind, num_rows, width, seed=0):
    """Rows of a type that is repacked, with every bit random but for those that bound the scale."""
    weights, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]]
    blocks = random_words(seed, num_rows, width // weights, size).astype(np.uint8)
    if kind != "NVFP4":  # the float16's highest exponent bits, which IQ1_M has in its last byte
        blocks[..., -1 if kind == "IQ1_M" else 1] &= 0x8F
    return blocks.reshape(num_rows, -1)


def finish(writer):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def loaded_weights(model):
    """Each quantized matrix's values, read in two ranges of rows as two ranks would."""
    weights = {}
    for name, tensor in open_checkpoint(Path(model)).find_tensors().items():
        if tensor.format:
            ranges = ((0, 21), (21, tensor.shape[0]))
            rows = np.concatenate([tensor.read(*own, "float32") for own in ranges])
            values = FORMATS[tensor.format].decode(rows).values()
            order = tensor.column_order
            weights[name] = values if order is None else values[:, np.argsort(order)]
    return weights


def prompt_logits(llm):
    return np.asarray(generate(llm, PROMPT, _LOGITS)[0].prompt_logits)


def start_bare(model, **args):
    """Loading a tokenizer takes far longer than loading one of these models."""
    return start(model, **args | {"skip_tokenizer_init": True})


def logits_of(model, **args):
    with start_bare(model, **args) as llm:
        return prompt_logits(llm)


def relative_error(values, expected):
    return np.linalg.norm(values - expected) / np.linalg.norm(expected)
