"""Ops that have one definition on the CPU and the GPU, and the hashes that both must give.

Pinning them lets a GPU be checked on a machine that has no CPU library.
"""

import hashlib
import typing

import numpy as np

from samebit.kernels.interface import Activation, Draws, Norm, Penalties, PoolMode, Segments
from tests.kernels.ops.harness import Device, floats, ints


def _words(seed, *shape):
    """PCG64's raw stream is the same in every version of NumPy."""
    return np.random.PCG64(seed).random_raw(shape)


def _numbers(seed, *shape, size=1):
    return ((_words(seed, *shape) >> 40) * (size / 2**23) - size).astype(np.float32)


def activations(device):
    x, times, plus = (device.put(_numbers(seed, 8, 250, size=8)) for seed in range(3))
    for activation in typing.get_args(Activation):
        out = device.filled(x.shape, "float32")
        device.backend.pointwise(out, x, bias=x[0], activation=activation, times=times, plus=plus)
        yield out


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


HASHES = {
    activations: "7d32f3cd44e6efd6",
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
