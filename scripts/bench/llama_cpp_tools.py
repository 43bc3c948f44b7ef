"""Runs in llama.cpp's environment: calls the function that stdin names, and answers in JSON."""

import ctypes
import json
import os
import sys

import llama_cpp as api
import numpy as np


class GgmlTensor(ctypes.Structure):
    """`ggml_tensor`, up to its name."""

    _fields_ = (
        ("type", ctypes.c_int),
        ("buffer", ctypes.c_void_p),
        ("ne", ctypes.c_int64 * 4),
        ("nb", ctypes.c_size_t * 4),
        ("op", ctypes.c_int),
        ("op_params", ctypes.c_int32 * 16),
        ("flags", ctypes.c_int32),
        ("src", ctypes.c_void_p * 10),
        ("view_src", ctypes.c_void_p),
        ("view_offs", ctypes.c_size_t),
        ("data", ctypes.POINTER(ctypes.c_float)),
        ("name", ctypes.c_char * 64),
    )


def save_importance(path, chunks, target):
    """Saves what llama-imatrix finds in a dense model: the mean square of each matrix's inputs.

    `chunks` are lists of token ids, all of one length.
    """
    squares, size = {}, len(chunks[0])

    @api.ggml_backend_sched_eval_callback
    def collect(address, is_asking, _):
        left, right = GgmlTensor.from_address(address).src[:2]
        name = GgmlTensor.from_address(left).name.decode() if left and right else ""
        meets_weights = name.startswith("blk.") and name.endswith(".weight")
        if meets_weights and not is_asking:
            x = GgmlTensor.from_address(right)
            rows = np.ctypeslib.as_array(x.data, (x.ne[1], x.nb[1] // 4))[:, : x.ne[0]]
            squares[name] = squares.get(name, 0) + np.square(rows).mean(axis=0) / len(chunks)
        return meets_weights or not is_asking

    model = api.llama_model_load_from_file(os.fsencode(path), api.llama_model_default_params())
    params = api.llama_context_default_params()
    params.n_ctx, params.cb_eval = size, collect
    params.n_threads_batch = len(os.sched_getaffinity(0))
    context, batch = api.llama_init_from_model(model, params), api.llama_batch_init(size, 0, 1)
    batch.n_tokens = size
    for chunk in chunks:
        for i, token in enumerate(chunk):
            batch.token[i], batch.pos[i], batch.logits[i] = token, i, True
            batch.n_seq_id[i], batch.seq_id[i][0] = 1, 0
        api.llama_memory_clear(api.llama_get_memory(context), True)
        if api.llama_decode(context, batch):
            sys.exit(f"llama.cpp cannot run {path}")
    np.savez(target, **squares)


def quantize(source, target, file_type, split=False, importance=None):
    params = api.llama_model_quantize_default_params()
    params.ftype, params.keep_split = getattr(api, f"LLAMA_FTYPE_MOSTLY_{file_type}"), split
    if importance:
        squares, entry = dict(np.load(importance)), api.llama_model_imatrix_data
        entries = [entry(k.encode(), np.ctypeslib.as_ctypes(x), len(x)) for k, x in squares.items()]
        params.imatrix = (entry * (len(entries) + 1))(*entries)  # an empty one ends the list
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
    functions = save_importance, quantize, tokenize, save_logits
    print(json.dumps({each.__name__: each for each in functions}[name](**arguments)))
