"""Mixtures of experts for autograd. No gradient passes through the choice, only through weights."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import Function, once_differentiable

from samebit.kernels.interface import Routing
from samebit.training.kernels import Kernels
from samebit.training.ops import Gradients


class Route(Function):
    """Chooses experts. Each row of the result has their ids, and then their weights."""

    @staticmethod
    def forward(
        ctx: Any,
        logits: Tensor,
        bias: Tensor | None,
        scales: Tensor | None,
        routing: Routing,
        k: Kernels,
    ) -> Tensor:
        out = k.empty(len(logits), 2 * routing.top_k)
        ids, weights = out.chunk(2, dim=1)
        buffers = k.buffer(ids), k.buffer(weights), k.buffer(logits)
        k.backend.route(*buffers, routing, bias=k.buffer(bias), scales=k.buffer(scales))
        ctx.save_for_backward(logits, scales, ids.long())
        ctx.routing = routing
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        (logits, scales, ids), routing = ctx.saved_tensors, ctx.routing
        scales = torch.ones_like(logits[0]) if scales is None else scales
        with torch.enable_grad():
            logits, scales = logits.detach().requires_grad_(), scales.detach().requires_grad_()
            scores = logits.softmax(1) if routing.scoring == "softmax" else logits.sigmoid()
            weights = scores.gather(1, ids)
            if routing.normalize:
                weights = weights / (weights.sum(1, keepdim=True) + 1e-20)
            weights = weights * routing.scale * scales[ids]
        found = torch.autograd.grad(weights, (logits, scales), grad[:, routing.top_k :])
        return found[0], None, found[1] if ctx.needs_input_grad[2] else None, None, None


class Combine(Function):
    @staticmethod
    def forward(ctx: Any, parts: Tensor, weights: Tensor, k: Kernels) -> Tensor:
        ctx.save_for_backward(parts, weights)
        out = k.empty(len(parts), parts.shape[1] // weights.shape[1])
        k.backend.combine(k.buffer(out), k.buffer(parts), k.buffer(weights))
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        parts, weights = ctx.saved_tensors
        parts, grad = parts.unflatten(1, (weights.shape[1], -1)), grad[:, None]
        return (weights[..., None] * grad).flatten(1), (parts * grad).sum(2), None


def project(
    x: Tensor, ids: Tensor, projections: Sequence[Callable[[Tensor], Tensor]], depth: int
) -> Tensor:
    """Projects each expert's rows by a plain matmul, which has the grouped matmul's bits.

    `x` is [rows, depth], or has `depth` columns for each of a row's `ids`.
    """
    experts, order = ids.detach().long().flatten().sort(stable=True)
    sources = order // ids.shape[1] if x.shape[1] == depth else order
    groups = x.reshape(-1, depth).index_select(0, sources).split(experts.bincount().tolist())
    products = torch.cat([projections[i](rows) for i, rows in enumerate(groups) if len(rows)])
    return products.index_select(0, order.argsort()).view(len(x), -1)
