"""Routing, the grouped matmul, the clamped gate and the combine."""

from collections.abc import Callable, Sequence

import numpy as np

from samebit.kernels.dtypes import HostArray
from samebit.kernels.interface import Activation, Matrix, Routing, Rows
from samebit.kernels.reference.arrays import (
    Array,
    rounded,
    row_numbers,
    sigmoid,
    softmax,
    store,
    widen,
)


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
        score = softmax if routing.scoring == "softmax" else sigmoid
        for row in row_numbers(ids, rows):
            with np.errstate(invalid="ignore"):
                scores = rounded(score(widen(logits[row])))
            chosen = _chosen(scores if bias is None else rounded(scores + bias), routing)
            shares = scores[chosen] / (scores[chosen].sum() + 1e-20 if routing.normalize else 1)
            ids[row] = chosen
            store(weights[row], shares * routing.scale * (1 if scales is None else scales[chosen]))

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
        top_k, biases = ids.shape[1], None if bias is None else np.split(bias, len(group))
        is_shared = x.shape[1] == group[0].in_features
        for row in row_numbers(out, rows):
            inputs = [x[row]] * top_k if is_shared else np.split(x[row], top_k)
            for index, part, own in zip(ids[row], np.split(out[row], top_k), inputs, strict=True):
                if 0 <= index < len(group):
                    matrix, shift = group[int(index)], biases and biases[int(index)]
                    self.linear(part[None], own[None], matrix, bias=shift, activation=activation)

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
        for row in row_numbers(out, rows):
            g, u = widen(gate[row]).clip(None, limit), widen(up[row]).clip(-limit, limit)
            with np.errstate(invalid="ignore"):
                store(out[row], rounded(g * sigmoid(alpha * g) * (u + 1)))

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
        for row in row_numbers(out, rows):
            by_choice = widen(parts[row]).reshape(weights.shape[1], out.shape[1])
            total = rounded((weights[row, :, None] * by_choice).sum(axis=0))
            store(out[row], rounded(total * np.float32(scale)), accumulate)


def _chosen(merits: HostArray, routing: Routing) -> HostArray:
    members = np.arange(len(merits)).reshape(routing.groups, -1)
    totals = np.array([merits[ids][_best(merits[ids], 2)].sum() for ids in members])
    offered = np.sort(members[_best(rounded(totals), routing.top_groups)], axis=None)
    return offered[_best(merits[offered], routing.top_k)]


def _best(merits: HostArray, count: int) -> HostArray:
    return np.argsort(-np.where(np.isnan(merits), np.inf, merits), kind="stable")[:count]
