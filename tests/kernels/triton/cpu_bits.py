"""Ops that have one definition on the CPU and the GPU, and the hashes that both must give.

Pinning them lets a GPU be checked on a machine that has no CPU library.
"""

import hashlib
import typing

import numpy as np

from samebit.kernels.interface import (
    DeltaHeads,
    Draws,
    Norm,
    Penalties,
    PoolMode,
    Routing,
    Segments,
)
from tests.kernels.ops.harness import Device, floats, ints


def _words(seed, *shape):
    """PCG64's raw stream is the same in every version of NumPy."""
    return np.random.PCG64(seed).random_raw(shape)


def _numbers(seed, *shape, size=1):
    return ((_words(seed, *shape) >> 40) * (size / 2**23) - size).astype(np.float32)


def activations(device, kinds=("identity", "silu", "gelu", "gelu_tanh", "relu", "tanh")):
    x, times, plus = (device.put(_numbers(seed, 8, 250, size=8)) for seed in range(3))
    for activation in kinds:
        out = device.filled(x.shape, "float32")
        device.backend.pointwise(out, x, bias=x[0], activation=activation, times=times, plus=plus)
        yield out


def sigmoid(device):
    return activations(device, ["sigmoid"])


def norms(device):
    x, weight = device.put(_numbers(3, 4, 666, size=8)), device.put(_numbers(4, 333))
    for kind, bias in (("rms", None), ("layer", weight)):
        out = device.put(_numbers(5, 4, 666))
        device.backend.norm(out, x, Norm(kind, weight, bias, 1e-5), accumulate=kind == "rms")
        yield out


def rotations(device):
    x, rotary = device.put(_numbers(6, 8, 120)), device.put(_numbers(7, 11, 38))
    for interleaved in (False, True):
        out, batch = device.filled(x.shape, "float32"), device.batch([(0, 2, 8)])
        device.backend.rotate(out, x, rotary, batch, 60, interleaved=interleaved)
        yield out


def pooling(device):
    x = device.put(_numbers(8, 7, 100, size=4))
    for mode in typing.get_args(PoolMode):
        out = device.filled((1, 100), "float32")
        device.backend.pool(out, x, mode, Segments(*ints([[0], [0], [7], [0], [7]])))
        yield out
    for activation in ("softmax", "sigmoid", "normalize"):
        out = device.put(_numbers(9, 2, 100, size=4))
        device.backend.activate_rows(out, activation)
        yield out


def tokens(device, count=12, vocab=2100):
    logits, rows = device.put(_numbers(10, count, vocab, size=4)), ints(range(count))
    history = device.put((_words(11, count, 30) % vocab).astype(np.int32))
    strengths = (floats([value] * count) for value in (1.3, 0.2, 0.4))
    device.backend.penalize(logits, history, Penalties(rows, rows, rows % 7, rows % 30, *strengths))
    draws = Draws(
        rows=rows,
        temperatures=np.resize(floats([0, 0.7, 1, 1.9, 0.1]), count),
        top_ks=np.resize(ints([0, 40, 0]), count),
        top_ps=np.resize(floats([1, 0.9, 0.3, 1]), count),
        min_ps=np.resize(floats([0] * 6 + [0.05]), count),
        seeds=_words(12, count),
        choices=rows % 3,
        positions=rows * 7,
        write_back=rows >= 0,
    )
    chosen = device.filled((count,), "int32")
    device.backend.sample(chosen, logits, draws)
    yield from (chosen, logits)


def experts(device):
    logits = device.put(_numbers(13, 4, 54, size=4))
    bias, scales = device.put(_numbers(14, 54, size=0.25)), device.put(_numbers(15, 54))
    for routing in (Routing(5), Routing(5, "sigmoid", False, 2.5, groups=6, top_groups=2)):
        ids, weights = (device.filled((4, 5), "float32") for _ in range(2))
        device.backend.route(ids, weights, logits, routing, bias=bias, scales=scales)
        yield from (ids, weights)
    parts, out = device.put(_numbers(16, 4, 200, size=8)), device.filled((4, 100), "float32")
    device.backend.clamped_gate(out, parts[:, :100], parts[:, 100:], alpha=1.702, limit=7.0)
    yield out
    device.backend.combine(out[:, :40], parts, weights, scale=0.22, accumulate=True)
    yield out


def recurrences(device):
    heads = DeltaHeads(1, 2, 19, 20)
    x, gates = device.put(_numbers(17, 5, 78, size=4)), device.put(_numbers(18, 5, 4, size=8))
    batch, routes = device.batch([(0, 0, 5)]), device.put(np.full((5, 2), -1, np.int32))
    states, taps = device.filled((1, heads.state_size), "float32"), device.put(_numbers(19, 4, 78))
    mixed, out = device.filled((5, 78), "float32"), device.filled((5, 40), "float32")
    options = dict(bias=x[0], activation="silu")
    device.backend.causal_conv(mixed, x, taps, states[:, :234], routes, batch, **options)
    by_head = (device.put(_numbers(seed, 2)) for seed in (20, 21))
    device.backend.delta_rule(out, mixed, gates, *by_head, states, routes, batch, heads)
    yield from (mixed, out)


HASHES = {
    experts: "d60b649217d536b1",
    recurrences: "eb1b4d317deb0f3c",
    activations: "7d32f3cd44e6efd6",
    sigmoid: "8c4e31a47c0c9a84",
    norms: "640eb6fc5249c81d",
    rotations: "5155792055cfb492",
    pooling: "fa7784799ed85e76",
    tokens: "27d1acba39f99f3a",
}


def digest(backend, outputs, **options):
    device = Device(backend)
    data = b"".join(device.get(out).tobytes() for out in outputs(device, **options))
    return hashlib.sha256(data).hexdigest()[:16]


def shared_ops_give_the_bits_of_the_cpu(backend, size):
    found = {outputs.__name__: digest(backend, outputs) for outputs in HASHES}
    wrong = [outputs.__name__ for outputs in HASHES if found[outputs.__name__] != HASHES[outputs]]
    assert not wrong, f"other bits in {wrong}: {found}"
