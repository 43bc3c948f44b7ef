"""The definition of a matmul with quantized weights. Every backend gives exactly these bits.

1. Each 32 activations of a row become int8 codes and a float32 scale.
2. The dot product of a group's weight codes with their activation codes is an exact integer.
3. A column's sum starts at +0 and takes the groups from left to right, each in one or two FMAs.

FP8 and F32 weights are no integers. As float32, they meet the activations as they are, in one
chain of FMAs. Only FP8 on a GPU differs: see `fp8_product`.
Every step rounds to float32, where denormals count as zero.
"""

import numpy as np

from samebit.kernels.block_formats import Decoded
from samebit.kernels.dtypes import HostArray, convert, flushed
from samebit.kernels.reference.float32 import fma, mul
from samebit.kernels.reference.products import fma_chain
from samebit.kernels.reference.tensor_cores import TensorCores

ACTIVATION_BLOCK = 32


def quantized_product(x: HostArray, weights: Decoded) -> HostArray:
    """Multiplies float32 [rows, in_features] by the weights' transpose, to a float32 result."""
    with np.errstate(all="ignore"):
        if weights.codes.dtype == np.float32:
            return fma_chain(x, weights.values())
        return _integer_product(*_quantized(flushed(x)), weights)


def codes_of(x: HostArray, most: int = 127) -> tuple[HostArray, HostArray]:
    """Returns codes from -most to most, and the last axis's scale: NaN unless it is all finite."""
    largest = abs(x).max(axis=-1, keepdims=True)
    scales = np.where(np.isfinite(largest), flushed(largest / most), np.float32("nan"))
    return np.where(scales > 0, np.rint(x * (most / largest)), 0).astype(np.int32), scales


def _quantized(x: HostArray) -> tuple[HostArray, HostArray]:
    """Returns each activation's code, and its block's scale."""
    blocks = x.reshape(len(x), x.shape[1] // ACTIVATION_BLOCK, ACTIVATION_BLOCK)
    codes, scales = codes_of(blocks)
    return codes.reshape(x.shape), np.broadcast_to(scales, blocks.shape).reshape(x.shape)


def _integer_product(x_codes: HostArray, x_scales: HostArray, weights: Decoded) -> HostArray:
    columns, groups, size = weights.codes.shape
    sums = np.zeros((len(x_codes), columns), np.float32)
    for group in range(groups):
        codes = x_codes[:, group * size : (group + 1) * size]
        scale = x_scales[:, group * size, None]
        dots = codes @ weights.codes[:, group].T  # under 2^24, so float32 holds them exactly
        sums = fma(dots, mul(scale, weights.scales[:, group]), sums)
        if weights.offsets is not None:
            total = mul(scale, codes.sum(axis=1, keepdims=True))
            sums = fma(weights.offsets[:, group], total, sums)
    return sums


def fp8_product(x: HostArray, weights: Decoded, cores: TensorCores) -> HostArray:
    """Returns a GPU's product of 16-bit `x` with FP8 weights, whose codes widen exactly.

    Each group's dot product is a chain of the tensor cores' steps from +0. A column's sum takes
    the groups from left to right, as fma(dot product, scale, sum).
    """
    _, groups, size = weights.codes.shape
    codes = convert(weights.codes, "float16" if x.dtype == np.float16 else "bfloat16")
    dots = cores.dot(x.reshape(len(x), groups, size).swapaxes(0, 1), codes.swapaxes(0, 1))
    sums = np.zeros(dots.shape[1:], np.float32)
    for dot, scales in zip(dots, weights.scales.T, strict=True):
        sums = fma(dot, scales, sums)
    return sums
