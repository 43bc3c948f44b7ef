"""Calls that reach every variant of the kernels: each tile, epilogue, head shape and mode.

Each function yields (label, call). A label's calls differ only in the rows and in the number of
ranks. Constants such as a model's width make further binaries, so this takes common models' shapes.
"""

from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from typing import get_args

import numpy as np

from samebit.kernels.block_formats import FORMATS
from samebit.kernels.interface import (
    Activation,
    Attention,
    Draws,
    Norm,
    Penalties,
    PoolMode,
    RowActivation,
    Segments,
)

VOCAB = 128_256
LLAMA_HEADS = Attention(num_heads=32, num_kv_heads=8, head_dim=128, scale=128**-0.5)
OTHER_HEADS = {
    "9/3 heads of 64": Attention(9, 3, 64, 1.0),
    "8/4 heads of 256, capped": Attention(8, 4, 256, 1.0, window=4096, soft_cap=50.0),
    "8/2 heads of 512": Attention(8, 2, 512, 1.0),
    "6/2 heads of 12": Attention(6, 2, 12, 1.0),
}
# Output type (None: the model's), gated, bias, activation, accumulate.
EPILOGUES = {
    "plain": ("float32", False, False, "identity", False),
    "gated silu": (None, True, False, "silu", False),
    "residual": ("float32", False, False, "identity", True),
    "bias": ("float32", False, True, "identity", False),
    "bias, residual": ("float32", False, True, "identity", True),
    "bias, rounded": (None, False, True, "identity", False),
    "bias, gelu": (None, False, True, "gelu", False),
    "bias, gelu_tanh": (None, False, True, "gelu_tanh", False),
    "bias, relu": (None, False, True, "relu", False),
    "bias, tanh": (None, False, True, "tanh", False),
    "gated gelu_tanh, bias": (None, True, True, "gelu_tanh", False),
}
LLAMA_EPILOGUES = ("plain", "gated silu", "residual")


def launch_sample(backend):
    """The kernels of a Llama-3-8B step, for one row and for many."""
    for rows in (1, 2048):
        yield "linear, gated silu", partial(_linear, backend, "gated silu", rows, 14336)
        yield "linear, residual", partial(_linear, backend, "residual", rows, 4096)
    yield "32/8 heads of 128", partial(attention, backend, LLAMA_HEADS)
    yield "rms norm of 4096", partial(_norm, backend, "rms", 4096, backend.dtype)


def launch_dense(backend):
    yield from _linears(backend)
    for label, heads in {"32/8 heads of 128": LLAMA_HEADS, **OTHER_HEADS}.items():
        yield label, partial(attention, backend, heads)
    yield "normed heads of 128", partial(attention, backend, Attention(16, 8, 128, 1.0), True)
    for head_dim in (128, 256):
        heads = Attention(8, 4, head_dim, 1.0, 1024)
        yield f"heads of {head_dim} with images", partial(attention, backend, heads, images=True)
    for head_dim in (32, 64, 72, 80):
        yield f"encoder heads of {head_dim}", partial(encoder_attention, backend, head_dim)
    yield "encoder, window and bias", partial(encoder_attention, backend, 64, 65)
    for kind, width in (("rms", 576), ("rms", 4096), ("rms", 16384), ("layer", 768)):
        yield f"{kind} norm of {width}", partial(_norm, backend, kind, width, backend.dtype)
    for format in FORMATS:
        yield format, partial(_quantized, backend, format)
    yield "pointwise, rotate", partial(_unfused, backend)
    yield "copies", partial(_copies, backend)
    if backend.dtype == "float32":  # the rest never sees the model's type
        yield "sampling", partial(_sampling, backend)
        yield "pooling", partial(_pooling, backend)


def _linears(backend):
    """Llama's epilogues in every tile. The others in the largest, where registers are scarcest."""
    for name in EPILOGUES:
        for tile in backend.tiles if name in LLAMA_EPILOGUES else backend.tiles[:1]:
            yield f"linear, {name}", partial(_linear, backend, name, 256, 4096, tile=tile)
    for rows in (1, 256):
        yield "linear, odd vocabulary", partial(_linear, backend, "plain", rows, 50257, 768)
        yield "linear, odd shard", partial(_linear, backend, "residual", rows, 1365, first=1365)


def _linear(backend, epilogue, rows, width, depth=4096, tile=None, first=0):
    dtype, gated, has_bias, activation, accumulate = EPILOGUES[epilogue]
    out = backend.zeros((rows, first + width), dtype or backend.dtype)[:, first:]
    x, matrix = backend.zeros((rows, depth), backend.dtype), backend.matrix(width, depth, gated)
    bias = backend.zeros((2 * width,), "float32") if has_bias else None
    options = {"activation": activation, "accumulate": accumulate, "tile": tile}
    backend.linear(out, x, matrix, bias=bias, **options)


def steps(backend):
    """Decode and prefill, at sizes that Triton would tell apart if it were allowed to."""
    batch = backend.batch(256, 2048)
    for chunks, count in ((1, 1), (16, 1), (255, 1), (2, 1024)):
        ones = np.ones(chunks, np.int32)
        batch.set(ones, ones, ones * count)
        yield batch


def attention(backend, all_heads, normed=False, has_sinks=False, dtype=None, images=False):
    group, head_dim = all_heads.num_heads // all_heads.num_kv_heads, all_heads.head_dim
    table = backend.zeros((256, 512), "int32")
    norm = Norm("rms", backend.zeros((head_dim,), "float32"), None, 1e-6) if normed else None
    options = dict.fromkeys(("q_norm", "k_norm", "v_norm"), norm)
    options["rotary"] = backend.zeros((8192, head_dim), "float32")
    options["by_row"] = images
    more = {"ahead": backend.zeros((2048,), "int32") if images else None}
    # One rank with every head, and the last of as many ranks as there are KV heads.
    for heads in (all_heads, replace(all_heads, num_heads=group, num_kv_heads=1)):
        width = heads.num_heads * head_dim
        qkv = backend.zeros((2048, width + 2 * heads.num_kv_heads * head_dim), "float32")
        whole = backend.zeros((2048, all_heads.num_heads * head_dim), dtype or backend.dtype)
        out = whole[:, -width:]
        more["sinks"] = backend.zeros((heads.num_heads,), "float32") if has_sinks else None
        (cache,) = backend.kv_caches(1, 64, 16, heads)
        if heads.int8 and not normed:
            options["key_shift"] = backend.zeros((heads.kv_width // 2,), "float32")
        for batch in steps(backend):
            backend.store_kv(qkv, cache, table, batch, heads, **options)
            backend.attention(out, qkv[:, :width], cache, table, batch, heads, **more)


def encoder_attention(backend, head_dim, window=None):
    bias = window and backend.zeros((12, 257), "float32")
    for num_heads in (12, 1):
        qkv = backend.zeros((2048, 3 * num_heads * head_dim), backend.dtype)
        out = backend.zeros((2048, num_heads * head_dim), backend.dtype)
        for batch in steps(backend):
            heads = Attention(num_heads, num_heads, head_dim, 1, window)
            backend.encoder_attention(out, qkv, batch, heads, position_bias=bias)


def _norm(backend, kind, width, dtype):
    weight = backend.zeros((width,), "float32")
    norm = Norm(kind, weight, weight if kind == "layer" else None, 1e-5)
    x, out = backend.zeros((2048, width + 1), "float32"), backend.zeros((2048, width), dtype)
    for batch in steps(backend):
        backend.norm(out, x[:, :-1], norm, batch.rows)
        backend.norm(out[:16], x[:, 1:], norm)


def _quantized(backend, format):
    matrix = backend.matrix(4096, 4096, gated=True, format=format)
    for rows in (1, 4, 16, 64, 2048):
        x = backend.zeros((rows, 4096), backend.dtype)
        backend.linear(x, x, matrix, activation="silu")
    backend.embed(backend.zeros((1, 4096), "float32"), matrix, backend.zeros((1,), "int32"))


def _unfused(backend):
    x, out = backend.zeros((16, 768), "float32"), backend.zeros((16, 768), backend.dtype)
    for activation in get_args(Activation):
        backend.pointwise(out, x, bias=x[0], activation=activation, times=x, plus=x)
    backend.pointwise(out, x, times=x[:, :6])  # a gate for each head
    for interleaved in (False, True):
        backend.rotate(out, x, x[:, :48], next(steps(backend)), 64, interleaved=interleaved)
    backend.rotate(out, x, x[:, :64], next(steps(backend)), 64, by_row=True)


def _copies(backend):
    batch = next(steps(backend))
    ids, x = backend.zeros((16,), "int32"), backend.zeros((16, 4096), "float32")
    rounded = backend.zeros((16, 4096), backend.dtype)
    backend.lookup(ids, backend.zeros((4, 8193), "int32"), batch)
    for accumulate in (False, True):
        backend.embed(x, backend.matrix(VOCAB, 4096), ids, accumulate=accumulate)
    backend.take_part(x[:, :2048], x, ids, 100)
    backend.copy_rows(rounded, x)
    backend.copy_rows(rounded, rounded, index=ids)
    backend.copy_rows(ids[:, None], ids[:, None], index=ids)
    group = SimpleNamespace(rank=0, size=2, capturable=True, all_gather=lambda out, part: None)
    sharded = type(backend)(
        backend.dtype, gpu_index=None, communicator=group, device=backend.device
    )
    for edge in (2048, 2047):
        sharded.all_gather(rounded, [(0, edge), (edge, 4096)])


def _sampling(backend):
    logits, table = backend.zeros((17, VOCAB), "float32"), backend.zeros((4, 8193), "int32")
    for count in (1, 16):
        ints, floats = np.ones(count, np.int32), np.ones(count, np.float32)
        ids, values = backend.zeros((count, count), "int32"), logits[:count, :count]
        backend.scatter(table, ints, ints, ints)
        backend.scatter(table, ints, ints, ids[:, 0])
        backend.add_bias(logits, ints, ints, floats)
        backend.penalize(logits, table, Penalties(ints, ints, ints, ints, floats, floats, floats))
        backend.mask(logits, ints, np.ones((count, VOCAB // 32), np.int32))
        seeds = ints.astype(np.uint64)
        draws = Draws(ints, floats, ints, floats, floats, seeds, ints, ints, ints > 0)
        backend.sample(ids[0], logits, draws)
        options = {"num_given": count, "num_top": ints, "normalize": ints > 0}
        backend.logprobs(ids, values, ids, logits, ints, **options)


def _pooling(backend):
    x, ints = backend.zeros((16, 768), "float32"), np.ones(1, np.int32)
    for mode in get_args(PoolMode):
        backend.pool(x, x, mode, Segments(ints, ints, ints, ints, ints))
    for activation in get_args(RowActivation):
        backend.activate_rows(x, activation)
