"""Routing, the grouped matmul, the clamped gate and the combine."""

from collections.abc import Callable, Sequence
from functools import reduce

import numpy as np

from samebit.kernels.dtypes import HostArray
from samebit.kernels.interface import Activation, Matrix, Routing, Rows
from samebit.kernels.reference.arrays import Array, biased, leading, softmax, store
from samebit.kernels.reference.elementary import activated, times_sigmoid
from samebit.kernels.reference.float32 import add, div, fma, larger, mul, smaller


class ExpertOps:
    linear: Callable[..., None]

    def matrix_group(self, matrices: Sequence[Matrix]) -> tuple[Matrix, ...]:
        return tuple(matrices)

    def route(
        self,
        ids: Array,
        weights: Array,
        logits: Array,
        routing: Routing,
        rows: Rows | None = None,
        *,
        bias: Array | None = None,
        scales: Array | None = None,
    ) -> None:
        ids = leading(ids, rows)
        logits = logits[: len(ids)]
        scores = softmax(logits) if routing.scoring == "softmax" else activated(logits, "sigmoid")
        for row, merits in enumerate(biased(scores, bias)):
            ids[row] = chosen = _chosen(merits, routing)
            shares = scores[row, chosen]
            if routing.normalize:
                shares = div(shares, add(reduce(add, shares), routing.epsilon))
            weights[row] = mul(mul(shares, routing.scale), 1 if scales is None else scales[chosen])

    def grouped_linear(
        self,
        out: Array,
        x: Array,
        group: tuple[Matrix, ...],
        ids: Array,
        rows: Rows | None = None,
        *,
        bias: Array | None = None,
        activation: Activation = "identity",
    ) -> None:
        out, top_k, depth = leading(out, rows), ids.shape[1], group[0].in_features
        width = out.shape[1] // top_k
        for index, matrix in enumerate(group):
            chosen, choices = np.nonzero(ids[: len(out)] == index)
            if not len(chosen):
                continue
            # A row of `x` that is only one part wide serves every choice.
            columns = (choices[:, None] * depth + np.arange(depth)) % x.shape[1]
            parts = np.empty((len(chosen), width), out.dtype)
            shift = None if bias is None else np.split(bias, len(group))[index]
            self.linear(
                parts, x[chosen[:, None], columns], matrix, bias=shift, activation=activation
            )
            out[chosen[:, None], choices[:, None] * width + np.arange(width)] = parts

    def clamped_gate(
        self,
        out: Array,
        gate: Array,
        up: Array,
        rows: Rows | None = None,
        *,
        alpha: float,
        limit: float,
    ) -> None:
        out = leading(out, rows)
        g, u = smaller(limit, gate[: len(out)]), larger(-limit, smaller(limit, up[: len(out)]))
        store(out, mul(times_sigmoid(g, mul(g, alpha)), add(u, 1.0)))

    def combine(
        self,
        out: Array,
        parts: Array,
        weights: Array,
        rows: Rows | None = None,
        *,
        scale: float = 1.0,
        accumulate: bool = False,
    ) -> None:
        out = leading(out, rows)
        total = np.zeros_like(out)
        for choice, part in enumerate(np.split(parts[: len(out)], weights.shape[1], axis=1)):
            total = fma(weights[: len(out), choice, None], part, total)
        store(out, mul(total, scale), accumulate)


def _chosen(merits: HostArray, routing: Routing) -> HostArray:
    members = np.arange(len(merits)).reshape(routing.groups, -1)
    totals = np.array([reduce(add, merits[ids][_best(merits[ids], 2)]) for ids in members])
    offered = np.sort(members[_best(totals, routing.top_groups)], axis=None)
    return offered[_best(merits[offered], routing.top_k)]


def _best(merits: HostArray, count: int) -> HostArray:
    return np.argsort(-np.where(np.isnan(merits), np.inf, merits), kind="stable")[:count]
