"""The ops on single rows, for autograd: a kernel gives each value, and torch its gradient.

As in the engine, a matmul's inputs have the model's dtype and all else is float32.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import Function, once_differentiable

from samebit.kernels import interface
from samebit.kernels.interface import Activation, Batch
from samebit.training.kernels import Kernels
from samebit.workers.graph.values import NormWeights, Rope

Gradients = tuple[Tensor | None, ...]
_aten = torch.ops.aten

# From the gradient of the activation's output, and its input, to the gradient of its input.
DERIVATIVES: Mapping[Activation, Callable[[Tensor, Tensor], Tensor]] = {
    "silu": _aten.silu_backward,
    "gelu": _aten.gelu_backward,
    "gelu_tanh": partial(_aten.gelu_backward, approximate="tanh"),
    "relu": lambda grad, x: grad * (x > 0),
    "tanh": lambda grad, x: _aten.tanh_backward(grad, x.tanh()),
    "sigmoid": lambda grad, x: _aten.sigmoid_backward(grad, x.sigmoid()),
}


class Round(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, k: Kernels) -> Tensor:
        out = torch.empty_like(x, dtype=k.dtype)
        k.backend.copy_rows(k.buffer(out), k.buffer(x))
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        return grad.float(), None


class Linear(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, k: Kernels) -> Tensor:
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight)
        out = k.empty(len(x), len(weight))
        k.backend.linear(k.buffer(out), k.buffer(x), k.matrix(weight), bias=k.buffer(bias))
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        x, weight = ctx.saved_tensors
        of_x, of_weight, of_bias, _ = ctx.needs_input_grad
        rounded = grad.to(weight.dtype)
        return (
            rounded @ weight if of_x else None,
            rounded.T @ x if of_weight else None,
            grad.sum(0) if of_bias else None,
            None,
        )


class Norm(Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, scale: Tensor, bias: Tensor | None, norm: NormWeights, k: Kernels
    ) -> Tensor:
        ctx.save_for_backward(x, scale)
        ctx.norm = norm
        out = k.empty(*x.shape)
        settings = interface.Norm(norm.kind, k.buffer(scale), k.buffer(bias), norm.eps)
        k.backend.norm(k.buffer(out), k.buffer(x), settings)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        (x, scale), norm, shape = ctx.saved_tensors, ctx.norm, grad.shape
        _, of_scale, of_bias, *_ = ctx.needs_input_grad
        x, grad = x.reshape(-1, norm.width), grad.reshape(-1, norm.width)
        scaled = grad * scale
        if norm.kind == "layer":
            x = x - x.mean(1, keepdim=True)
            scaled -= scaled.mean(1, keepdim=True)
        squares = torch.linalg.vector_norm(x, dim=1, keepdim=True).square()
        inverse = (squares / norm.width + norm.eps).rsqrt()  # [groups, 1]
        products = grad * x
        along_x = (products @ scale)[:, None] * inverse.square() / norm.width
        return (
            scaled.addcmul_(x, along_x, value=-1).mul_(inverse).view(shape),
            inverse[:, 0] @ products if of_scale else None,
            grad.sum(0) if of_bias else None,
            None,
            None,
        )


class Activate(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, activation: Activation, k: Kernels) -> Tensor:
        ctx.save_for_backward(x)
        ctx.derivative = DERIVATIVES[activation]
        out = k.empty(*x.shape)
        k.backend.pointwise(k.buffer(out), k.buffer(x), activation=activation)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        return ctx.derivative(grad, *ctx.saved_tensors), None, None


class Multiply(Function):
    """Multiplies by `factor`, which is [rows, width], [rows, 1] or [1]."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, factor: Tensor, k: Kernels) -> Tensor:
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, factor)
        out = k.empty(*x.shape)
        k.backend.pointwise(k.buffer(out), k.buffer(x), times=k.buffer(factor))
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        x, factor = ctx.saved_tensors
        return grad * factor, None if x is None else (grad * x).sum_to_size(factor.shape), None


class Add(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, other: Tensor, k: Kernels) -> Tensor:
        out = k.empty(*x.shape)
        k.backend.pointwise(k.buffer(out), k.buffer(x), plus=k.buffer(other))
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        return grad, grad, None


class Rotate(Function):
    """Applies rotary positions. The gradient turns back by the same angles."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, table: Tensor, rope: Rope, batch: Batch, k: Kernels) -> Tensor:
        ctx.arguments = table, rope, batch, k
        return _rotated(x, table, rope, batch, k)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        table, *others = ctx.arguments
        cosines, sines = table.chunk(2, dim=1)
        return _rotated(grad, torch.cat([cosines, -sines], 1), *others), None, None, None, None


def _rotated(x: Tensor, table: Tensor, rope: Rope, batch: Batch, k: Kernels) -> Tensor:
    out = k.empty(*x.shape)
    buffers = k.buffer(out), k.buffer(x), k.buffer(table)
    k.backend.rotate(*buffers, batch, rope.head_dim, interleaved=rope.interleaved)
    return out
