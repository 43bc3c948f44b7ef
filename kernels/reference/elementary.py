"""exp, log, tanh and the activations, from additions, FMAs and true divisions.

A maths library or a reciprocal estimate would give other bits on another machine. NaN passes
through all but `log`.
"""

import numpy as np

from samebit.kernels.dtypes import HostArray
from samebit.kernels.interface import Activation
from samebit.kernels.reference.float32 import Floats, add, div, fma, larger, mul, smaller, sub

LOG2_E = 1.44269502
_LOG2_E_REST = 1.92596303e-8
# Adding this rounds to an integer, and leaves that integer's exponent field in the low bits.
_ROUNDER = 1.5 * 2**23 + 127

# Minimax fits, from the highest power down. The first two are to 2^x on [-1/2, 1/2].
_EXP2 = (0.00132647459, 0.00967152044, 0.0555073395, 0.240222424, 0.693147004, 1.0)
_ROUGH_EXP2 = (0.0550087579, 0.242211387, 0.693283021, 1.0)
_LOG2_NORMAL_TAIL = (
    *(-9.9681256e-07, 1.74128527e-05, -8.47397387e-05, -0.000368348992),
    *(0.00733956182, -0.0526636168, -0.459162563, -1.15110922, -1.0),
)


def _polynomial(x: HostArray, *coefficients: float) -> HostArray:
    total = np.asarray(coefficients[0], np.float32)
    for coefficient in coefficients[1:]:
        total = fma(total, x, coefficient)
    return total


def _power_of_two(rounded: HostArray) -> HostArray:
    return np.asarray(rounded.view(np.uint32) << 23).view(np.float32)


def exp2(x: Floats, rough: bool = False) -> HostArray:
    """Returns 2^x for x <= 127. It is exactly 1 at 0, and exactly 0 below -126.

    The error is 1e-7, or 1.1e-4 if `rough`, which serves results that round to bfloat16.
    """
    x = larger(-127.0, x)
    rounded = add(x, _ROUNDER)
    fraction = sub(x, sub(rounded, _ROUNDER))
    return mul(_power_of_two(rounded), _polynomial(fraction, *(_ROUGH_EXP2 if rough else _EXP2)))


def exp(x: Floats) -> HostArray:
    """Returns e^x, which is exactly 0 from -88 down, and infinite from 88.4 up."""
    x = smaller(88.5, larger(-88.0, x))
    rounded = fma(x, LOG2_E, _ROUNDER)
    fraction = fma(x, _LOG2_E_REST, fma(x, LOG2_E, sub(_ROUNDER, rounded)))
    return mul(_power_of_two(rounded), _polynomial(fraction, *_EXP2))


def log(x: Floats) -> HostArray:
    """Returns log(x) for finite x > 0. With x = 2^e * m, log(m) = 2 atanh((m - 1) / (m + 1))."""
    root_of_half = 0x3F3504F3
    offset = np.subtract(np.asarray(x, np.float32).view(np.int32), root_of_half)
    m = np.asarray((offset & 0x7FFFFF) + root_of_half).view(np.float32)
    s = div(sub(m, 1.0), add(m, 1.0))
    series = mul(s, _polynomial(mul(s, s), 2 / 9, 2 / 7, 2 / 5, 2 / 3, 2.0))
    return fma((offset >> 23).astype(np.float32), 0.693147182, series)


def tanh(x: HostArray) -> HostArray:
    # Near 0, 1 - exp(-2x) cancels, so Lambert's continued fraction takes over.
    size, square = abs(x), mul(x, x)
    near = div(mul(size, _polynomial(square, 1, 105, 945)), _polynomial(square, 15, 420, 945))
    decay = exp(mul(size, -2.0))
    far = div(sub(1.0, decay), add(1.0, decay))
    return np.asarray(np.copysign(np.where(size < 0.625, near, far), x))


def softplus(x: HostArray) -> HostArray:
    """max(x, 0) + log(1 + e), with e = exp(-|x|). As 2 atanh(e / (2 + e)) it suits a tiny e."""
    e = exp(sub(0.0, abs(x)))
    s = div(e, add(2.0, e))
    return fma(s, _polynomial(mul(s, s), *(2 / n for n in range(15, 0, -2))), larger(0.0, x))


def times_sigmoid(top: Floats, x: HostArray) -> HostArray:
    return div(top, add(1.0, exp(sub(0.0, x))))


def activated(x: HostArray, activation: Activation) -> HostArray:
    match activation:
        case "identity":
            return x
        case "silu":
            return times_sigmoid(x, x)
        case "gelu":  # x * Phi(x) = max(x, 0) - |x| * Phi(-|x|)
            size = smaller(16.0, abs(x))
            return sub(larger(0.0, x), mul(size, exp2(_polynomial(size, *_LOG2_NORMAL_TAIL))))
        case "gelu_tanh":  # (1 + tanh(u)) / 2 = sigmoid(2u)
            return times_sigmoid(x, mul(x, fma(mul(x, x), 0.0713548163, 1.59576912)))
        case "relu":
            return larger(0.0, x)
        case "tanh":
            return tanh(x)
        case "sigmoid":
            return times_sigmoid(1.0, x)
