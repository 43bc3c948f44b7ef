"""The stores, and the sums along a row, that the reference's ops share.

Element i of a row goes to partial sum i % 16, from left to right, and the 16 meet in one tree.
"""

from typing import Any

import numpy as np

from samebit.kernels.dtypes import NUMPY_TYPES, HostArray
from samebit.kernels.interface import Norm, Rows
from samebit.kernels.reference.elementary import exp
from samebit.kernels.reference.float32 import (
    add,
    div,
    fma,
    in_lanes,
    mul,
    narrowed,
    sqrt,
    sub,
    sum_lanes,
)

# The interface's `Buffer`, which here is always a NumPy array.
Array = Any


def leading(x: HostArray, rows: Rows | None) -> HostArray:
    """Returns a view of the rows that an op works on."""
    return x if rows is None else x[: rows.count]


def store(out: HostArray, values: HostArray, accumulate: bool = False) -> None:
    """Writes float32 `values`, rounded to the type of `out`."""
    if accumulate:
        values = add(out, values)
    with np.errstate(over="ignore", invalid="ignore"):
        out[...] = narrowed(values, "bfloat16") if out.dtype == NUMPY_TYPES["bfloat16"] else values


def sum_of(x: HostArray) -> HostArray:
    """Adds up the last axis, and keeps it with length 1."""
    sums = np.zeros(1, np.float32)
    for vector in in_lanes(x):
        sums = add(sums, vector)
    return sum_lanes(sums)[..., None]


def sum_of_squares(x: HostArray) -> HostArray:
    sums = np.zeros(1, np.float32)
    for vector in in_lanes(x):
        sums = fma(vector, vector, sums)
    return sum_lanes(sums)[..., None]


def softmax_parts(x: HostArray) -> tuple[HostArray, HostArray, HostArray]:
    """Returns each element less its row's largest, their exponentials, and each row's total."""
    gaps = sub(x, add(x.max(axis=-1, keepdims=True), 0.0))
    weights = exp(gaps)
    # No sum of these is a denormal, so NumPy's own running sum serves, and is far quicker.
    return gaps, weights, sum_lanes(np.add.accumulate(in_lanes(weights))[-1])[..., None]


def softmax(x: HostArray) -> HostArray:
    _, weights, total = softmax_parts(x)
    return div(weights, total)


def normalized(x: HostArray, norm: Norm) -> HostArray:
    width = x.shape[-1]
    if norm.kind == "layer":
        x = sub(x, div(sum_of(x), width))
    scale = div(1.0, sqrt(add(div(sum_of_squares(x), width), norm.eps)))
    y = mul(mul(x, scale), np.asarray(norm.weight))
    return y if norm.bias is None else add(y, np.asarray(norm.bias))


def biased(x: HostArray, bias: Array | None) -> HostArray:
    """Adds the bias, or else -0, which changes no value and not even a zero's sign."""
    return add(x, -0.0 if bias is None else bias)
