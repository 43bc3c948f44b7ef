"""Seeded random weights, for measuring a model's shape without its files."""

import math
import zlib
from collections.abc import Mapping

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from samebit.kernels.dtypes import FloatType, HostArray, convert
from samebit.workers.loading.tensors import Tensor, View
from samebit.workers.loading.weights import Parameter

_NUM_WINDOWS = 1_048_573  # a prime, so that no two rows of a tensor are the same window
_ROW_STRIDE = 400_009


def _dummy(name: str, shape: tuple[int, ...], noise: HostArray | None) -> Tensor:
    """Returns a tensor of ones, or whose rows are windows on `noise`, so a shard is only a copy."""

    def read(start: int, stop: int, dtype: FloatType) -> HostArray:
        if noise is None:
            return convert(np.ones((stop - start, *shape[1:]), np.float32), dtype)
        rows = np.arange(start, stop, dtype=np.int64)
        offsets = (zlib.crc32(name.encode()) + rows * _ROW_STRIDE) % _NUM_WINDOWS
        windows = sliding_window_view(noise, math.prod(shape[1:]))
        return convert(windows[offsets].reshape(stop - start, *shape[1:]), dtype)

    def hashed(dtype: FloatType) -> list[HostArray]:
        return [np.frombuffer(f"dummy {name} {shape} {dtype}".encode(), np.uint8)]

    return View(name=name, shape=shape, stored_type="F32", compute=read, hashed=hashed)


def dummy_tensors(parameters: Mapping[str, Parameter], dtype: FloatType) -> dict[str, Tensor]:
    """Returns weights uniform within 1/32 of zero, about the spread that training starts from."""
    widest = max(math.prod(parameter.shape[1:]) for parameter in parameters.values())
    bits = np.random.PCG64(0).random_raw(_NUM_WINDOWS + widest)  # fixed across NumPy's versions
    noise = convert(((bits >> 48).astype(np.float32) - 2**15) / 2**20, dtype)
    return {
        name: _dummy(name, parameter.shape, None if parameter.weight.is_scale else noise)
        for name, parameter in parameters.items()
    }
