"""Seeded random weights, for measuring a model's shape without its files."""

import math
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from samebit.kernels.dtypes import FloatType, HostArray, convert
from samebit.workers.loading.tensors import Tensor
from samebit.workers.loading.weights import Parameter

_NUM_WINDOWS = 1_048_573  # a prime, so that no two rows of a tensor are the same window
_ROW_STRIDE = 400_009


@dataclass(frozen=True, eq=False, kw_only=True)
class _DummyTensor(Tensor):
    """Each row is a window on one pool of noise, so any shard costs no more than a copy."""

    noise: HostArray | None  # None: all ones

    def read(self, start: int, stop: int, dtype: FloatType) -> HostArray:
        shape = (stop - start, *self.shape[1:])
        if self.noise is None:
            return convert(np.ones(shape, np.float32), dtype)
        rows = np.arange(start, stop, dtype=np.int64)
        offsets = (zlib.crc32(self.name.encode()) + rows * _ROW_STRIDE) % _NUM_WINDOWS
        windows = sliding_window_view(self.noise, math.prod(shape[1:]))
        return convert(windows[offsets].reshape(shape), dtype)

    def contents(self, dtype: FloatType) -> Iterator[HostArray]:
        yield np.frombuffer(f"dummy {self.name} {self.shape} {dtype}".encode(), np.uint8)


def dummy_tensors(parameters: Mapping[str, Parameter], dtype: FloatType) -> dict[str, Tensor]:
    """Uniform within 1/32 of zero, which is about the spread that training starts from."""
    widest = max(math.prod(parameter.shape[1:]) for parameter in parameters.values())
    bits = np.random.PCG64(0).random_raw(_NUM_WINDOWS + widest)  # fixed across NumPy's versions
    noise = convert(((bits >> 48).astype(np.float32) - 2**15) / 2**20, dtype)
    return {
        name: _DummyTensor(
            name=name,
            shape=parameter.shape,
            stored_type="F32",
            noise=None if parameter.weight.is_scale else noise,
        )
        for name, parameter in parameters.items()
    }
