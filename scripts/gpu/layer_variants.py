"""As `variants.py`, for the layers that a dense transformer lacks, at published models' shapes."""

from dataclasses import replace
from functools import partial

import numpy as np

from samebit.kernels.block_formats import FORMATS
from samebit.kernels.interface import Attention, Norm, Routing, StateHeads
from samebit.kernels.triton.tiles import grouped_tiles
from scripts.gpu.variants import LLAMA_HEADS, OTHER_HEADS, attention, steps

# The number of experts, and the way to route among them.
ROUTINGS = {
    "Mixtral": (8, Routing(2)),
    "Qwen3.5": (512, Routing(10)),
    "DeepSeek-V3": (256, Routing(8, "sigmoid", scale=2.5, groups=8, top_groups=4)),
}
# The width, the number of experts and the routing. DeepSeek's router is too large to be merged.
MERGED = {
    "Qwen3-30B-A3B": (2048, 128, Routing(8)),
    "gpt-oss": (2880, 32, Routing(4)),
    "Mixtral": (4096, *ROUTINGS["Mixtral"]),
    "DeepSeek-V3": (7168, *ROUTINGS["DeepSeek-V3"]),
}
QWEN3_MOE = dict(experts=128, top_k=8, hidden=2048, width=768)
GPT_OSS = dict(experts=32, top_k=4, hidden=2880, width=2880)


def launch_experts(backend):
    for name, (experts, routing) in ROUTINGS.items():
        yield f"routing of {name}", partial(_route, backend, experts, routing)
    for name, shape in MERGED.items():
        yield f"small ops of {name}", partial(_small_ops, backend, *shape)
    tiles = grouped_tiles(backend.tiles)
    for tile in tiles:
        yield "experts", partial(_experts, backend, 64, tile=tile, **QWEN3_MOE)
    yield "experts, bias", partial(_experts, backend, 2048, clamped=True, **GPT_OSS)
    yield "experts, odd shard", partial(_experts, backend, 2048, **QWEN3_MOE | dict(width=171))
    for rows in (1, 2048):
        for format in FORMATS:
            yield f"{format} experts", partial(_experts, backend, rows, format=format, **QWEN3_MOE)
        options = dict(format="MXFP4", clamped=True)
        yield "MXFP4 experts, bias", partial(_experts, backend, rows, **options, **GPT_OSS)


def launch_adapters(backend):
    for rank in (16, 128):
        yield f"adapters of rank {rank}", partial(_adapters, backend, rank)
    yield "adapted embeddings", partial(_adapters, backend, 16, depth=8 * 16)
    yield "adapted odd vocabulary", partial(_adapters, backend, 16, width=50257)


def launch_attention(backend):
    latent, windowed = Attention(128, 1, 512, 0.1, rope_dim=64), Attention(64, 8, 64, 0.125, 128)
    yield "128 latent heads of 576", partial(_latent_attention, backend, latent)
    yield "64/8 heads of 64, sinks", partial(attention, backend, windowed, has_sinks=True)
    gated = Attention(16, 4, 256, 0.0625)
    yield "16/4 heads of 256, into float32", partial(attention, backend, gated, dtype="float32")


def launch_int8_cache(backend):
    for label, heads in {
        "32/8 heads of 128": LLAMA_HEADS,
        **OTHER_HEADS,
        "32/32 heads of 80": Attention(32, 32, 80, 1.0),
        "32/32 heads of 96": Attention(32, 32, 96, 1.0),
    }.items():
        yield f"int8, {label}", partial(attention, backend, replace(heads, int8=True))
    windowed = Attention(64, 8, 64, 0.125, 128, int8=True)
    yield "int8, norms and sinks", partial(attention, backend, windowed, True, has_sinks=True)


def launch_recurrent(backend):
    if backend.dtype == "float32":  # they never see the model's type
        yield "convolution of LFM2", partial(_conv, backend, 2048, 3, "identity")
        yield "convolution of Qwen3.5", partial(_conv, backend, 8192, 4, "silu")
        yield "16/32 delta heads of 128", partial(_delta, backend, StateHeads(16, 32, 128, 128))
        yield "1/48 Mamba heads of 64", partial(_scan, backend, StateHeads(1, 48, 128, 64))


def _route(backend, experts, routing):
    logits, out = backend.zeros((2048, experts), "float32"), backend.zeros((2048, 32), "float32")
    ids, weights = out[:, : routing.top_k], out[:, routing.top_k : 2 * routing.top_k]
    vector = logits[0] if routing.scoring == "sigmoid" else None
    backend.route(ids, weights, logits, routing, bias=vector, scales=vector)


def _small_ops(backend, width, experts, routing):
    rows, k = next(steps(backend)).rows, routing.top_k
    x, parts, logits, chosen = (
        backend.zeros((1, size), "float32") for size in (width, k * width, experts, 2 * k)
    )
    normed, norm = backend.zeros((1, width), backend.dtype), Norm("rms", x[0], None, 1e-6)
    calls = [
        partial(backend.combine, x, parts, chosen[:, k:], rows, accumulate=True),
        *[partial(backend.norm, normed, x, norm, rows)] * 2,
        partial(backend.linear, logits, normed, backend.matrix(experts, width), rows),
        partial(backend.route, chosen[:, :k], chosen[:, k:], logits, routing, rows),
    ]
    for call in backend.merge(calls):
        call()


def _experts(backend, rows, experts, top_k, hidden, width, format=None, clamped=False, tile=None):
    def product(out, x, *shape, gated=False):
        order = np.arange(shape[1]) if format == "INT4_128" else None
        group = backend.matrix_group([backend.matrix(*shape, gated, format, order)] * experts)
        bias = backend.zeros((experts * shape[0],), "float32") if clamped else None
        activation = "silu" if gated else "identity"
        backend.grouped_linear(out, x, group, ids, bias=bias, activation=activation, tile=tile)

    x, inner = (backend.zeros((rows, size), backend.dtype) for size in (hidden, top_k * width))
    ids, wide, parts, out = (
        backend.zeros((rows, size), "float32")
        for size in (top_k, top_k * width, top_k * hidden, hidden)
    )
    if clamped:
        product(wide, x, width, hidden)
        backend.clamped_gate(inner, wide, wide, alpha=1.702, limit=7.0)
    else:
        product(inner, x, width, hidden, gated=True)
    product(parts, inner, hidden, width)
    backend.combine(out, parts, ids, accumulate=True)


def _adapters(backend, rank, width=4096, depth=4096):
    low_rank, slots = backend.low_rank(8, rank, width, depth), backend.zeros((2048,), "int32")
    out, x = backend.zeros((2048, width), "float32"), backend.zeros((2048, depth), backend.dtype)
    for batch in steps(backend):
        backend.add_low_rank(out, x, low_rank, slots, batch.rows)


def _latent_attention(backend, all_heads):
    table, (cache,) = backend.zeros((256, 512), "int32"), backend.kv_caches(1, 64, 16, all_heads)
    for heads in (all_heads, replace(all_heads, num_heads=16), replace(all_heads, num_heads=1)):
        qkv = backend.zeros((2048, heads.query_width + heads.kv_width), "float32")
        out = backend.zeros((2048, heads.num_heads * heads.head_dim), backend.dtype)
        for batch in steps(backend):
            backend.store_kv(qkv, cache, table, batch, heads)
            backend.attention(out, qkv[:, : heads.query_width], cache, table, batch, heads)


def _conv(backend, width, num_taps, activation):
    x, routes = backend.zeros((2048, width), "float32"), backend.zeros((2048, 2), "int32")
    states = backend.zeros((8, (num_taps - 1) * width), "float32")
    options = dict(activation=activation, bias=x[0] if activation == "identity" else None)
    for batch in steps(backend):
        backend.causal_conv(x, x, x[:num_taps], states, routes, batch, **options)


def _head_buffers(backend, heads, gates_a_head):
    qkv = backend.zeros((2048, sum(heads.widths)), "float32")
    routes = backend.zeros((2048, 2), "int32")
    out, gates = qkv[:, : heads.widths[2]], qkv[:, : gates_a_head * heads.num_value_heads]
    states = backend.zeros((8, heads.state_size), "float32")
    return (out, qkv, gates), qkv[0], (states, routes)


def _delta(backend, heads):
    rows, vector, carried = _head_buffers(backend, heads, 2)
    for batch in steps(backend):
        backend.delta_rule(*rows, vector, vector, *carried, batch, heads)


def _scan(backend, heads):
    rows, vector, carried = _head_buffers(backend, heads, 1)
    for batch in steps(backend):
        backend.selective_scan(*rows, vector, vector, vector, *carried, batch, heads)
