"""Runs in llama.cpp's environment: calls the function that stdin names, and answers in JSON."""

import ctypes
import json
import os
import sys

import llama_cpp as api
import numpy as np


def quantize(source, target, file_type, split=False):
    params = api.llama_model_quantize_default_params()
    params.ftype, params.keep_split = getattr(api, f"LLAMA_FTYPE_MOSTLY_{file_type}"), split
    if api.llama_model_quantize(os.fsencode(source), os.fsencode(target), ctypes.byref(params)):
        sys.exit(f"llama.cpp cannot quantize {source} to {file_type}")


def tokenize(path, texts, pre_tokenizers=(None,)):
    """For each pre-tokenizer, put in place of the file's own, the ids of each text."""
    answers = []
    for name in pre_tokenizers:
        overrides = {"tokenizer.ggml.pre": name} if name else None
        model = api.Llama(path, vocab_only=True, kv_overrides=overrides, verbose=False)
        answers.append([model.tokenize(text.encode(), special=True) for text in texts])
    return answers


def save_logits(path, token_ids, target):
    """Those of every position, with the benchmark's settings."""
    size = len(token_ids)
    model = api.Llama(path, n_ctx=size, n_batch=size, logits_all=True, flash_attn=True)
    model.eval(token_ids)
    np.save(target, model.scores[:size])


if __name__ == "__main__":
    name, arguments = json.load(sys.stdin)
    functions = {function.__name__: function for function in (quantize, tokenize, save_logits)}
    print(json.dumps(functions[name](**arguments)))
