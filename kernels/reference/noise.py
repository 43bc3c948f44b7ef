"""Gumbel noise as a pure function of (seed, choice, position, token id).

The generator is Threefry-2x32 with 20 rounds (Salmon et al., 2011). The seed encrypts
(choice, position) into a key, and that key encrypts each token id into 64 random bits.
"""

import numpy as np

from samebit.kernels.dtypes import HostArray
from samebit.kernels.reference.elementary import log
from samebit.kernels.reference.float32 import add, div, fma, mul, smaller, sub

_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))


def gumbel_noise(ids: HostArray, seed: int, choice: int, position: int) -> HostArray:
    words = np.array([[choice], [position], [seed & 0xFFFFFFFF], [seed >> 32]]).astype(np.uint32)
    coarse, fine = _threefry(ids.astype(np.uint32), np.zeros(1, np.uint32), *_threefry(*words))
    # A rare token wins where u is near 0, which is where floats are dense: u has 48 bits there.
    u = smaller(mul(fma(add(fine >> 8, 0.5), 2.0**-24, coarse >> 8), 2.0**-24), 1 - 2.0**-24)
    rest = sub(1.0, u)
    lost = sub(u, sub(1.0, rest))  # what rounding took from `rest`
    return sub(0.0, log(sub(div(lost, rest), log(rest))))  # -log(-log(1 - u))


def _threefry(
    a: HostArray, b: HostArray, key_low: HostArray, key_high: HostArray
) -> tuple[HostArray, HostArray]:
    """Returns the Threefry block of (a, b). All arguments are uint32 arrays, whose sums wrap."""
    keys = key_low, key_high, key_low ^ key_high ^ 0x1BD11BDA
    a, b = a + keys[0], b + keys[1]
    for group in range(1, 6):
        for turn in _ROTATIONS[(group - 1) % 2]:
            a = a + b
            b = (b << turn | b >> (32 - turn)) ^ a
        a, b = a + keys[group % 3], b + keys[(group + 1) % 3] + group
    return a, b
