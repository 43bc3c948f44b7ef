"""Inputs at the ends of float32's range, where backends must flush and overflow alike."""

import typing

import numpy as np

from samebit.kernels.dtypes import convert
from samebit.kernels.interface import Activation, Attention, Norm, RowActivation
from tests.kernels.ops.harness import numbers


def extreme_outputs(device):
    """Yields each op's name and result. Each row has another size, from denormal to infinite."""
    sizes = np.exp2(np.r_[-140:-110:2, -70:-56, 0:8, 60:68, 120:128], dtype=np.float32)[:, None]
    with np.errstate(over="ignore"):
        values = convert(convert(numbers(1, len(sizes), 48, size=4) * sizes, "bfloat16"), "float32")
    backend, batch = device.backend, device.batch([(0, 0, len(values))])
    x, other, narrow = (
        device.put(values),
        device.put(values[::-1]),
        device.put(values, device.dtype),
    )

    def written(op, *arguments, width=48, dtype="float32", **options):
        out = backend.zeros((len(values), width), dtype)
        op(out, *arguments, **options)
        return op.__name__, device.get(out)

    for activation in typing.get_args(Activation):
        yield written(backend.pointwise, x, activation=activation, times=other, plus=x)
    for kind in ("rms", "layer"):
        yield written(backend.norm, x, Norm(kind, device.put(numbers(2, 48)), None, 1e-38))
    yield written(backend.copy_rows, x, dtype=device.dtype)
    yield written(backend.rotate, x, device.put(numbers(3, len(values), 16)), batch, 24)
    yield written(backend.linear, narrow, device.matrix(values[:48]))
    yield written(backend.clamped_gate, x, other, alpha=1.7, limit=7.0)
    yield written(backend.combine, x, other[:, :2], width=24)
    heads = Attention(1, 1, 16, 0.25, window=2)
    op, out = written(backend.encoder_attention, narrow, batch, heads, width=16)
    yield op, np.where(np.isfinite(out).all(1, keepdims=True), out + 0, np.float32("nan"))
    for activation in typing.get_args(RowActivation):
        backend.activate_rows(out := device.put(values), activation)
        yield activation, device.get(out)
