"""exp, log and the activations: the arithmetic of `cpu/compute/elementary.h`, step for step."""

import triton.language as tl

from samebit.kernels.triton.language import inline, multiply

LOG2_E, LOG2_E_REST = tl.constexpr(1.44269502), tl.constexpr(1.92596303e-8)
# Adding this rounds to an integer, and leaves that integer's exponent field in the low bits.
ROUNDER = tl.constexpr(1.5 * 2**23 + 127)
ROOT_OF_HALF = tl.constexpr(0x3F3504F3)
KEEP_NAN = tl.constexpr(tl.PropagateNan.ALL)


@inline
def _power_of_two(
    rounded: tl.tensor, fraction: tl.tensor, ROUGH: tl.constexpr = False
) -> tl.tensor:
    """2^(n + fraction), where `rounded` is n + ROUNDER and the fraction is within 1/2 of 0."""
    if ROUGH:
        fit = tl.fma(tl.fma(fraction, 0.0550087579, 0.242211387), fraction, 0.693283021)
    else:
        fit = tl.fma(tl.fma(fraction, 0.00132647459, 0.00967152044), fraction, 0.0555073395)
        fit = tl.fma(tl.fma(fit, fraction, 0.240222424), fraction, 0.693147004)
    power = (rounded.to(tl.int32, bitcast=True) << 23).to(tl.float32, bitcast=True)
    return multiply(power, tl.fma(fit, fraction, 1.0))


@inline
def exp2(x: tl.tensor, ROUGH: tl.constexpr = False) -> tl.tensor:
    """For x <= 127. It is exactly 1 at 0, and exactly 0 below -126."""
    x = tl.maximum(x, -127.0, propagate_nan=KEEP_NAN)
    rounded = x + ROUNDER
    return _power_of_two(rounded, x - (rounded - ROUNDER), ROUGH)


@inline
def exp(x: tl.tensor) -> tl.tensor:
    """Exactly 0 from -88 down, and infinite from 88.4 up."""
    x = tl.minimum(tl.maximum(x, -88.0, propagate_nan=KEEP_NAN), 88.5, propagate_nan=KEEP_NAN)
    rounded = tl.fma(x, LOG2_E, ROUNDER)
    return _power_of_two(rounded, tl.fma(x, LOG2_E_REST, tl.fma(x, LOG2_E, ROUNDER - rounded)))


@inline
def log(x: tl.tensor) -> tl.tensor:
    """For finite x > 0. With x = 2^e * m and m near 1, log(m) = 2 atanh((m - 1) / (m + 1))."""
    offset = x.to(tl.int32, bitcast=True) - ROOT_OF_HALF
    m = ((offset & 0x7FFFFF) + ROOT_OF_HALF).to(tl.float32, bitcast=True)
    s = tl.div_rn(m - 1.0, m + 1.0)
    square = s * s
    series = tl.fma(tl.fma(tl.fma(square, 2 / 9, 2 / 7), square, 2 / 5), square, 2 / 3)
    return tl.fma((offset >> 23).to(tl.float32), 0.693147182, s * tl.fma(series, square, 2.0))


@inline
def tanh(x: tl.tensor) -> tl.tensor:
    # Near 0, 1 - exp(-2x) cancels, so Lambert's continued fraction takes over.
    size, square = tl.abs(x), multiply(x, x)
    decay, small = exp(size * -2.0), size < 0.625
    top = tl.where(small, size * tl.fma(square + 105.0, square, 945.0), 1.0 - decay)
    bottom = tl.where(small, tl.fma(tl.fma(square, 15.0, 420.0), square, 945.0), 1.0 + decay)
    sign = x.to(tl.int32, bitcast=True) >> 31 << 31
    return (tl.div_rn(top, bottom).to(tl.int32, bitcast=True) | sign).to(tl.float32, bitcast=True)


@inline
def times_sigmoid(top: tl.tensor, x: tl.tensor) -> tl.tensor:
    return tl.div_rn(top, 1.0 + exp(0.0 - x))


@inline
def softplus(x: tl.tensor) -> tl.tensor:
    """max(x, 0) + 2 atanh(e / (2 + e)) with e = exp(-|x|), which is accurate for a tiny e."""
    e = exp(0.0 - tl.abs(x))
    s = tl.div_rn(e, 2.0 + e)
    square = s * s
    series = tl.fma(tl.fma(tl.fma(square, 2 / 15, 2 / 13), square, 2 / 11), square, 2 / 9)
    series = tl.fma(tl.fma(tl.fma(series, square, 2 / 7), square, 2 / 5), square, 2 / 3)
    return tl.fma(s, tl.fma(series, square, 2.0), tl.maximum(x, 0.0))


@inline
def gelu(x: tl.tensor) -> tl.tensor:
    """x * Phi(x) = max(x, 0) - |x| * Phi(-|x|). The fit is to log2 Phi(-|x|)."""
    size = tl.minimum(tl.abs(x), 16.0, propagate_nan=KEEP_NAN)
    fit = tl.fma(tl.fma(size, -9.9681256e-07, 1.74128527e-05), size, -8.47397387e-05)
    fit = tl.fma(
        tl.fma(tl.fma(fit, size, -0.000368348992), size, 0.00733956182), size, -0.0526636168
    )
    fit = tl.fma(tl.fma(tl.fma(fit, size, -0.459162563), size, -1.15110922), size, -1.0)
    return tl.where(x < 0.0, 0.0, x) - multiply(size, exp2(fit))


@inline
def activate(x: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    if ACTIVATION == "silu":
        x = times_sigmoid(x, x)
    elif ACTIVATION == "gelu":
        x = gelu(x)
    elif ACTIVATION == "gelu_tanh":  # (1 + tanh(u)) / 2 = sigmoid(2u)
        x = times_sigmoid(x, multiply(x, tl.fma(x * x, 0.0713548163, 1.59576912)))
    elif ACTIVATION == "relu":
        x = tl.where(x < 0.0, 0.0, x)
    elif ACTIVATION == "tanh":
        x = tanh(x)
    elif ACTIVATION == "sigmoid":
        x = times_sigmoid(tl.full(x.shape, 1.0, tl.float32), x)
    return x
