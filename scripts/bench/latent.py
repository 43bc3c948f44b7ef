"""Measure latent attention on DeepSeek-V3's heads, against the CPU's peak for multiplying.

python -m scripts.bench.latent
"""

import numpy as np

from samebit.kernels.cpu.backend import CpuBackend
from samebit.kernels.interface import Attention
from scripts.bench import machine
from scripts.bench.report import Target
from scripts.bench.timing import main, take_turns

CONTEXT, BLOCK_SIZE = 8192, 16
# Heads on one rank, and rows of a step.
STEPS = {
    "a prefill of 64 tokens": (128, 64),
    "one decoded token": (128, 1),
    "one decoded token, on one of eight ranks": (16, 1),
}


def attention(rounds):
    backend = CpuBackend("bfloat16", num_threads=machine.count_cores())
    for name, (num_heads, rows) in STEPS.items():
        heads = Attention(num_heads, 1, 512, 0.1, rope_dim=64)
        seconds = _seconds(backend, heads, rows, rounds)
        positions = sum(range(CONTEXT - rows + 1, CONTEXT + 1))
        rate = 2 * positions * num_heads * (heads.kv_width + heads.head_dim) / seconds
        share = rate / backend.measure_multiply_peak()
        measured = f"{seconds * 1e3:.2f} ms a layer, {share:.0%} of the peak"
        yield Target(f"{name} at {CONTEXT:,} positions", "half the peak", measured, share >= 0.5)
    backend.close()


def _seconds(backend, heads, rows, rounds):
    """Of one layer. Enough layers take turns that none of them stays in the CPU's caches."""
    num_blocks, width = CONTEXT // BLOCK_SIZE, heads.query_width + heads.kv_width
    caches = backend.kv_caches(max(2, 32 // rows), num_blocks, BLOCK_SIZE, heads)
    table = np.arange(num_blocks, dtype=np.int32)[None]
    qkv = np.random.default_rng(0).standard_normal((rows, width), np.float32)
    out = backend.zeros((rows, heads.num_heads * heads.head_dim), backend.dtype)
    batch = backend.batch(1, rows)
    for start in range(0, CONTEXT, rows):
        batch.set(*np.array([[0], [start], [rows]], np.int32))
        for cache in caches:
            backend.store_kv(qkv, cache, table, batch, heads)

    def run(_):
        for cache in caches:
            backend.attention(out, qkv, cache, table, batch, heads)

    return take_turns([run], rounds)[0] / len(caches)


if __name__ == "__main__":
    main(__doc__, [attention])
