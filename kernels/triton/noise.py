"""Gumbel noise as a pure function of (seed, choice, position, token id), with the CPU's bits.

The generator is Threefry-2x32 with 20 rounds (Salmon et al., 2011). The seed encrypts
(choice, position) into a key, and that key encrypts each token id into 64 random bits.
"""

import triton.language as tl

from samebit.kernels.triton.elementary import log
from samebit.kernels.triton.language import inline


@inline
def _round(a: tl.tensor, b: tl.tensor, TURN: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    a += b
    return a, ((b << TURN) | (b >> (32 - TURN))) ^ a


@inline
def _threefry(a: tl.tensor, b: tl.tensor, key: tl.tuple) -> tuple[tl.tensor, tl.tensor]:
    low, high = key[0].to(tl.uint32), key[1].to(tl.uint32)
    keys = (low, high, low ^ high ^ 0x1BD11BDA)
    a, b = a.to(tl.uint32) + low, b.to(tl.uint32) + high
    for group in tl.static_range(1, 6):
        a, b = _round(a, b, 13 if group % 2 else 17)
        a, b = _round(a, b, 15 if group % 2 else 29)
        a, b = _round(a, b, 26 if group % 2 else 16)
        a, b = _round(a, b, 6 if group % 2 else 24)
        a, b = a + keys[group % 3], b + (keys[(group + 1) % 3] + group)
    return a, b


@inline
def gumbel_noise(
    seed: tl.tuple, choice: tl.tensor, position: tl.tensor, ids: tl.tensor
) -> tl.tensor:
    """`seed` is its low and its high word."""
    coarse, fine = _threefry(ids, tl.zeros_like(ids), _threefry(choice, position, seed))
    # A rare token wins where `uniform` is near 0, which is where floats are dense.
    uniform = tl.fma((fine >> 8).to(tl.float32) + 0.5, 2.0**-24, (coarse >> 8).to(tl.float32))
    uniform = tl.minimum(uniform * 2.0**-24, 1 - 2.0**-24)
    rest = 1.0 - uniform
    lost = uniform - (1.0 - rest)  # what rounding took from `rest`
    return 0.0 - log(tl.div_rn(lost, rest) - log(rest))
