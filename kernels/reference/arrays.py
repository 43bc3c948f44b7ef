"""Loads, stores and elementary functions that the reference's ops share."""

import math
from typing import Any

import numpy as np

from samebit.kernels.dtypes import HostArray, convert
from samebit.kernels.interface import (
    Activation,
    Norm,
    Rows,
)

# The interface's `Buffer`, which here is always a NumPy array.
Array = Any


def widen(values: HostArray) -> HostArray:
    """An exact float64 copy of an array of any of the float types."""
    return convert(values, "float32").astype(np.float64)


def rounded(values: HostArray) -> HostArray:
    with np.errstate(over="ignore"):
        return values.astype(np.float32).astype(np.float64)


def store(out: HostArray, values: HostArray, accumulate: bool = False) -> None:
    values = convert(values + out if accumulate else values, "float32")
    with np.errstate(over="ignore"):
        out[...] = convert(values, "bfloat16") if out.dtype == np.uint16 else values


def row_numbers(out: HostArray, rows: Rows | None) -> range:
    return range(len(out) if rows is None else rows.count)


def normalized(x: HostArray, norm: Norm) -> HostArray:
    if norm.kind == "layer":
        x = x - x.mean(axis=-1, keepdims=True)
    size = np.sqrt(np.square(x).mean(axis=-1, keepdims=True) + norm.eps)
    bias = 0 if norm.bias is None else np.asarray(norm.bias)
    return rounded(x / size * np.asarray(norm.weight) + bias)


def biased(x: HostArray, bias: Array | None) -> HostArray:
    return x if bias is None else rounded(x + bias)


def sigmoid(x: HostArray) -> HostArray:
    return np.asarray(np.exp(-np.logaddexp(0, -x)))


def softmax(x: HostArray) -> HostArray:
    weights: HostArray = np.exp(x - x.max())
    return np.asarray(weights / weights.sum())


def activated(x: HostArray, activation: Activation) -> HostArray:
    match activation:
        case "silu":
            x = x * sigmoid(x)
        case "gelu":
            x = x / 2 * np.array([math.erfc(-value / math.sqrt(2)) for value in x])
        case "gelu_tanh":
            x = x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))
        case "relu":
            x = np.maximum(x, 0)
        case "sigmoid":
            x = sigmoid(x)
        case "tanh":
            x = np.tanh(x)
    return rounded(x)
