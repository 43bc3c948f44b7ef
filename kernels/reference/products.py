"""Products of two float matrices, which is where the arithmetics differ."""

import numpy as np

from samebit.kernels.dtypes import NUMPY_TYPES, HostArray
from samebit.kernels.reference.float32 import fma, widened
from samebit.kernels.reference.tensor_cores import TensorCores

DEPTH_MULTIPLE = 32


def dense_product(x: HostArray, weights: HostArray, cores: TensorCores | None) -> HostArray:
    """Returns float32 `x @ weights.T`. Both have the model dtype."""
    return fma_chain(x, weights) if cores is None else cores.dot(x, weights)


def fma_chain(a: HostArray, b: HostArray) -> HostArray:
    """Returns the CPU's `a @ b.T`, where `a` is [..., m, k] and `b` is [..., n, k].

    Each output is one chain of FMAs from +0, over k padded with zeros to a multiple of 32.
    """
    sums = np.zeros(1, np.float32)
    order = chain_order(a.shape[-1] + -a.shape[-1] % DEPTH_MULTIPLE, b)
    a, b = padded(widened(a)), padded(widened(b))
    for k in order:
        sums = fma(a[..., :, None, k], b[..., None, :, k], sums)
    return sums


def chain_order(depth: int, operand: HostArray) -> HostArray:
    """Returns the order of a sum. bfloat16 takes each pair's second first, as `vdpbf16ps` does."""
    return np.arange(depth) ^ int(operand.dtype == NUMPY_TYPES["bfloat16"])


def padded(x: HostArray) -> HostArray:
    """Adds zeros to the last axis, up to a multiple of 32."""
    return np.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, -x.shape[-1] % DEPTH_MULTIPLE)])
