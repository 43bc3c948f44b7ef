"""Seeded operands that reach every branch of a tensor core's step, and what mmasim makes of it."""

import functools

import numpy as np
import torch

from samebit.kernels.dtypes import convert

ROWS, COLUMNS, DEPTH = 7, 37, 88  # none is a whole tile, and the last step of Hopper's is short
# Every instruction that the kernels compile to, as mmasim's class, architecture and shape.
INSTRUCTIONS = {
    "hopper": (
        ("WGMMA", "Hopper", "m64n8k16"),
        ("TCGen05MMA", "Blackwell", "m64n8k16.kind::f16"),
        *(("MMA", name, "m16n8k16") for name in ("Hopper", "Blackwell", "RTX Blackwell")),
    ),
    "ampere": (("MMA", "Ampere", "m16n8k16"), ("MMA", "Ada Lovelace", "m16n8k16")),
}
KINDS = (
    *("normal", "mixed exponents", "sparse", "cancelling", "denormal operands", "tiny"),
    *("huge", "largest fractions", "infinities", "any bits"),
)


def operands(kind, dtype):
    """Returns [ROWS, DEPTH] and [COLUMNS, DEPTH]."""
    rng = np.random.default_rng(KINDS.index(kind))
    least, most = (-133, 127) if dtype == "bfloat16" else (-24, 15)
    shape = (ROWS + COLUMNS, DEPTH)

    def spread(low, high, shape=shape):
        return 2.0 ** rng.integers(low, high, shape)

    x = rng.standard_normal(shape)
    match kind:
        case "mixed exponents":
            x *= spread(-14, 12)
        case "sparse":  # a zero has no exponent, however large its partner is
            x *= spread(least // 3, most // 3) * (rng.random(shape) < 0.3)
            x[0], x[-1] = -0.0, 0.0
        case "cancelling":  # within a step, and then against the accumulator
            x *= spread(-8, 8)
            x[:, 1:32:2], x[:, 48:64] = x[:, 0:32:2], x[:, 32:48]
            x[:ROWS, 1:30:2] *= -1
            x[:ROWS, 48:] *= -1
            x[:, 64:] *= 2.0**-9 * (rng.random((len(x), 1)) < 0.5)
        case "denormal operands":
            x[:ROWS] *= spread(least, least + 12, (ROWS, DEPTH))
            x[ROWS:] *= spread(0, most - 3, (COLUMNS, 1))
        case "tiny":  # in bfloat16, the sums are denormals or vanish
            x *= spread(least // 2 - 14, least // 2 + 10, (len(x), 1))
        case "huge":  # in bfloat16, products and sums lie on both sides of 2^128
            x *= spread(most // 2 - 2, most // 2 + 2, (len(x), 1))
        case "largest fractions":  # of one sign, so that a step's sum needs 33 bits
            x = np.full(shape, 2 - 2.0**-7) * np.sign(x[:, :1])
            x[:, :16] *= rng.random((len(x), 1)) / 3
        case "infinities":
            x = np.where(rng.random(shape) < 0.008, x * np.inf, x * (rng.random(shape) < 0.8))
            x[-1, 3] = np.nan
    values = convert(x.astype(np.float32), dtype)
    if kind == "any bits":
        values = rng.integers(0, 1 << 16, shape).astype(np.uint16).view(values.dtype)
        values[~np.isfinite(convert(values, "float32"))] = 0
        values[rng.random(shape) < 0.7] = 0
    return values[:ROWS], values[ROWS:]


@functools.cache
def simulated(kind, dtype, instruction):
    """Returns mmasim's float32 [ROWS, COLUMNS]."""
    from mmasim.nv_ptx import sim  # a GPU machine needs only the operands

    short = {"bfloat16": "bf16", "float16": "f16"}[dtype]
    a, b = (
        torch.from_numpy(convert(x, "float32")).to(getattr(torch, dtype))
        for x in operands(kind, dtype)
    )
    name, architecture, shape = instruction
    types = f"f32.{short}.{short}" + ".f32" * (name == "MMA")
    step = getattr(sim, name)(architecture, f"{shape}.{types}")
    return step(a, b.T, torch.zeros(ROWS, COLUMNS)).numpy()
