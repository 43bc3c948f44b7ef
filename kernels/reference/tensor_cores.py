"""The sums of NVIDIA's tensor cores, for bfloat16 and float16 operands and a float32 accumulator.

One step takes some exact products and the accumulator:

1. A term's exponent is its operands' exponents added up, whatever the product of their fractions
   is. A denormal has the smallest exponent of its type, and is kept. A term that is zero has none.
2. With E the largest exponent, each term is cut toward zero to a multiple of 2^(E - kept bits).
3. The terms are added exactly, and the sum is cut toward zero to float32. It may be a denormal, it
   is never -0, and from 2^128 up it is infinite.

A dot product chains such steps from left to right. Zeros at its end change nothing.
"""

from dataclasses import dataclass

import numpy as np

from samebit.kernels.dtypes import HostArray, convert
from samebit.kernels.interface import GpuFamily

_NO_EXPONENT = -1000


@dataclass(frozen=True)
class TensorCores:
    products: int  # in one step
    kept_bits: int
    least_exponent: int  # E is never below it

    @np.errstate(invalid="ignore", over="ignore")
    def dot(self, a: HostArray, b: HostArray, sums: HostArray | None = None) -> HostArray:
        """Returns float32 `sums + a @ b.T`, where `a` is [..., m, k] and `b` is [..., n, k].

        Both are bfloat16 bits or both are float16. Without float32 `sums` the chain starts at +0.
        """
        assert a.dtype == b.dtype and a.dtype in (np.uint16, np.float16)
        shape = (*np.broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-2])
        sums = np.broadcast_to(np.float32(0) if sums is None else sums, shape)
        a_values, a_exponents = _split(a[..., :, None, :])
        b_values, b_exponents = _split(b[..., None, :, :])
        for first in range(0, a.shape[-1], self.products):
            k = np.s_[..., first : first + self.products]
            sums = self._step(a_values[k] * b_values[k], a_exponents[k] + b_exponents[k], sums)
        return np.array(sums, np.float32)

    def _step(self, products: HostArray, exponents: HostArray, sums: HostArray) -> HostArray:
        carried, carried_exponents = _split(sums)
        largest = np.maximum(exponents.max(axis=-1), carried_exponents).clip(self.least_exponent)
        quantum = np.ldexp(1.0, largest - self.kept_bits)
        quanta = np.trunc(products / quantum[..., None]).sum(axis=-1) + np.trunc(carried / quantum)
        return _toward_zero(quanta * quantum)


TENSOR_CORES: dict[GpuFamily, TensorCores] = {
    "hopper": TensorCores(products=16, kept_bits=25, least_exponent=-133),  # and Blackwell
    "ampere": TensorCores(products=8, kept_bits=24, least_exponent=-132),  # and Ada
}


def _split(x: HostArray) -> tuple[HostArray, HostArray]:
    """Returns the values as float64, in which their products are exact, and their exponents."""
    smallest = -14 if x.dtype == np.float16 else -126
    values = convert(x, "float32").astype(np.float64)
    exponents = np.maximum(np.frexp(values)[1] - 1, smallest)
    return values, np.where(values == 0, _NO_EXPONENT, exponents).astype(np.int16)


def _toward_zero(x: HostArray) -> HostArray:
    nearest = x.astype(np.float32)
    too_far = (abs(nearest) > abs(x)) & (abs(x) < 2.0**128)
    return np.asarray(np.where(too_far, np.nextafter(nearest, np.float32(0)), nearest) + 0)
