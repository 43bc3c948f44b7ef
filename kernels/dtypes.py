"""Element types, and exact conversion between them on the host."""

from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

FloatType = Literal["bfloat16", "float16", "float32"]
DType = Literal["bfloat16", "float16", "float32", "int32"]
HostArray = NDArray[Any]

# NumPy has no bfloat16, so a uint16 array always stands for bfloat16 bits.
NUMPY_TYPES: dict[DType, np.dtype[Any]] = {
    "bfloat16": np.dtype(np.uint16),
    "float16": np.dtype(np.float16),
    "float32": np.dtype(np.float32),
    "int32": np.dtype(np.int32),
}


def flushed(x: HostArray | np.float32 | float) -> HostArray:
    """Returns `x` as float32, with a zero of the same sign for each denormal."""
    x = np.asarray(x, np.float32)
    return np.where(abs(x) < np.finfo(np.float32).tiny, np.copysign(np.float32(0), x), x)


def convert(values: HostArray, dtype: FloatType) -> HostArray:
    """Round to nearest, ties to even. Values already of that type are returned as they are."""
    if values.dtype == NUMPY_TYPES[dtype]:
        return values
    if values.dtype == np.uint16:
        values = np.left_shift(values, 16, dtype=np.uint32).view(np.float32)
    if dtype != "bfloat16":
        with np.errstate(over="ignore"):
            return values.astype(NUMPY_TYPES[dtype], copy=False)
    bits = values.astype(np.float32, copy=False).view(np.uint32)
    rounded = ((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16).astype(np.uint16)
    return np.where(np.isnan(values), np.uint16(0x7FC0), rounded)
