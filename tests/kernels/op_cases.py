"""What every backend must do, as plain functions: `case(backend, size)` raises AssertionError.

Nothing here imports pytest, so the cases also run from a script on a machine with a GPU.
"""

import hashlib

import numpy as np

from samebit.kernels.dtypes import convert
from tests.kernels.ops import (
    attention,
    experts,
    fusion,
    int8_cache,
    latent_and_sinks,
    linear,
    low_rank,
    pooling,
    quantized,
    recurrent,
    rows,
    sampling,
)
from tests.kernels.ops.harness import FULL, SMALL, Size

__all__ = ["CASES", "FULL", "SMALL", "Size", "digest"]

_FORWARD = (rows, linear, attention, int8_cache, fusion, quantized, experts, recurrent, low_rank)
CASES = [case for ops in (*_FORWARD, latent_and_sinks, sampling, pooling) for case in ops.CASES]


def digest(case, backend, size=FULL):
    """Run a case and hash all that it downloads, to compare instruction sets or thread counts."""
    watched = _Watched(backend)
    case(watched, size)
    return watched.hash.hexdigest()[:16]


class _Watched:
    def __init__(self, backend):
        self._backend = backend
        self.hash = hashlib.sha256()

    def __getattr__(self, name):
        return getattr(self._backend, name)

    def download(self, x):
        wait = self._backend.download(x)

        def result():
            values = plain = wait()
            if values.dtype != np.int32:
                # No promise is made about a NaN's sign or payload.
                plain = convert(values, "float32")
                plain = np.where(np.isnan(plain), np.float32("nan"), plain)
            self.hash.update(plain.tobytes())
            return values

        return result
