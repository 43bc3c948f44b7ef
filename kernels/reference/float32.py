"""Float32 arithmetic as every backend does it: to nearest, with denormals counting as zero.

NumPy's own operators keep denormals and have no FMA, so the definitions use these functions. They
take float32 arrays and Python numbers, round the latter to float32 first, and broadcast.
"""

from collections.abc import Callable

import numpy as np

from samebit.kernels.dtypes import FloatType, HostArray, convert, flushed

Floats = HostArray | np.float32 | float

LANES = 16
_SMALLEST = np.finfo(np.float32).tiny


def widened(x: HostArray) -> HostArray:
    """Returns values of any float type as float32, exactly."""
    return convert(x, "float32")


def narrowed(x: HostArray, dtype: FloatType) -> HostArray:
    """Rounds float32 to `dtype`. bfloat16 has no denormal results; float16 keeps its own."""
    return convert(flushed(x) if dtype == "bfloat16" else x, dtype)


def _operand(x: Floats) -> HostArray:
    return flushed(x).astype(np.float64)


def _result(x: HostArray) -> HostArray:
    # A result is a denormal if it is one after rounding to 24 bits, as on x86-64.
    is_tiny = abs(x) < float(_SMALLEST) * (1 - 2.0**-25)
    return np.where(is_tiny, np.copysign(0.0, x), x).astype(np.float32)


@np.errstate(all="ignore")
def _apply(operation: Callable[..., HostArray], *operands: Floats) -> HostArray:
    # float64 has over twice the bits, so rounding to it first changes no result.
    return _result(operation(*map(_operand, operands)))


def add(a: Floats, b: Floats) -> HostArray:
    return _apply(np.add, a, b)


def sub(a: Floats, b: Floats) -> HostArray:
    return _apply(np.subtract, a, b)


def mul(a: Floats, b: Floats) -> HostArray:
    return _apply(np.multiply, a, b)


def div(a: Floats, b: Floats) -> HostArray:
    return _apply(np.divide, a, b)


def sqrt(x: Floats) -> HostArray:
    return _apply(np.sqrt, x)


def fma(a: Floats, b: Floats, c: Floats) -> HostArray:
    """Returns `a * b + c`, rounded once."""
    return _apply(_sum_to_odd, a, b, c)


def _sum_to_odd(a: HostArray, b: HostArray, c: HostArray) -> HostArray:
    """The product is exact in float64. An inexact sum moves to its odd neighbour, and so cannot
    land on a tie between two float32 values."""
    product = a * b
    total = np.asarray(product + c)
    from_c = total - product
    error = (product - (total - from_c)) + (c - from_c)
    move = (abs(error) > 0) & (total.view(np.int64) & 1 == 0)
    return np.where(move, np.nextafter(total, np.copysign(np.inf, error)), total)


def larger(a: Floats, b: Floats) -> HostArray:
    """Returns `b` on a tie and where either is NaN."""
    a, b = flushed(a), flushed(b)
    return np.where(a > b, a, b)


def smaller(a: Floats, b: Floats) -> HostArray:
    """Returns `b` on a tie and where either is NaN."""
    a, b = flushed(a), flushed(b)
    return np.where(a < b, a, b)


def in_lanes(x: HostArray, fill: float = 0.0, lanes: int = LANES) -> HostArray:
    """Reshapes [..., n] to [vectors, ..., lanes], with `fill` in the spare lanes at the end."""
    spare = np.full((*x.shape[:-1], -x.shape[-1] % lanes), fill, x.dtype)
    padded = np.concatenate([x, spare], axis=-1)
    return np.moveaxis(padded.reshape(*x.shape[:-1], padded.shape[-1] // lanes, lanes), -2, 0)


def sum_lanes(x: HostArray) -> HostArray:
    """Adds up the last axis by the one tree: lane i meets lane i + 8, then + 4, + 2 and + 1."""
    while x.shape[-1] > 1:
        x = add(*np.split(x, 2, axis=-1))
    return x[..., 0]
