"""Sampling, logprobs and pooling."""

import math

import numpy as np

from samebit.kernels.dtypes import HostArray, flushed
from samebit.kernels.interface import (
    Draws,
    Penalties,
    PoolMode,
    RowActivation,
    Segments,
)
from samebit.kernels.reference.arrays import Array, softmax, softmax_parts, sum_of_squares
from samebit.kernels.reference.elementary import activated, exp, log
from samebit.kernels.reference.float32 import add, div, fma, larger, mul, sqrt, sub
from samebit.kernels.reference.noise import gumbel_noise


class OutputOps:
    # Sampling

    def scatter(self, table: Array, slots: HostArray, columns: HostArray, values: Array) -> None:
        table[slots, columns] = values[: len(slots)]

    def penalize(self, logits: Array, tokens: Array, penalties: Penalties) -> None:
        for i, row in enumerate(penalties.rows):
            history = tokens[penalties.slots[i], : penalties.lengths[i]]
            output = history[penalties.prompt_lengths[i] :]
            seen, factor = np.unique(history[history >= 0]), penalties.repetition[i]
            values = logits[row, seen]
            logits[row, seen] = np.where(values > 0, div(values, factor), mul(values, factor))
            used, uses = np.unique(output[output >= 0], return_counts=True)
            values = sub(logits[row, used], mul(penalties.frequency[i], uses))
            logits[row, used] = sub(values, penalties.presence[i])

    def add_bias(self, logits: Array, rows: HostArray, ids: HostArray, biases: HostArray) -> None:
        logits[rows, ids] = add(logits[rows, ids], biases)

    def mask(self, logits: Array, rows: HostArray, allowed: HostArray) -> None:
        ids = np.arange(logits.shape[1])
        for row, words in zip(rows, allowed, strict=True):
            logits[row, (words[ids // 32] >> (ids % 32)) & 1 == 0] = -np.inf

    def sample(self, out: Array, logits: Array, draws: Draws) -> None:
        for i, row in enumerate(draws.rows):
            values, temperature = flushed(logits[row]), draws.temperatures[i]
            if not np.isfinite(values.max()):
                out[i] = -1
            elif temperature == 0:
                out[i] = values.argmax()
            else:
                gaps = div(sub(values, values.max()), temperature)
                kept = _survivors(values, gaps, draws.min_ps[i], draws.top_ks[i], draws.top_ps[i])
                key = (int(part[i]) for part in (draws.seeds, draws.choices, draws.positions))
                out[i] = kept[add(gaps[kept], gumbel_noise(kept, *key)).argmax()]
                if draws.write_back[i]:
                    logits[row] = -np.inf
                    logits[row, kept] = div(values[kept], temperature)

    def logprobs(
        self,
        ids: Array,
        values: Array,
        ranks: Array,
        logits: Array,
        rows: HostArray,
        *,
        num_given: int,
        num_top: HostArray,
        normalize: HostArray,
    ) -> None:
        for i, row in enumerate(rows):
            scores = flushed(logits[row])
            order = _best_first(scores)
            if normalize[i]:
                gaps, _, total = softmax_parts(scores)
                scores = sub(gaps, np.where(total >= 1, log(total), np.nan))
            ids[i, num_given : num_given + num_top[i]] = order[: num_top[i]]
            columns = np.flatnonzero(ids[i, : num_given + num_top[i]] >= 0)
            values[i, columns] = scores[ids[i, columns]]
            ranks[i, columns] = order.argsort()[ids[i, columns]] + 1

    # Pooling

    def pool(self, out: Array, x: Array, mode: PoolMode, segments: Segments) -> None:
        for i, target in enumerate(segments.targets):
            for offset in range(segments.counts[i]):
                position = int(segments.starts[i]) + offset
                row = x[segments.first_rows[i] + offset]
                total = row if position == 0 else _folded(out[target], row, position, mode)
                if position == segments.lengths[i] - 1:
                    total = div(total, _pool_divisor(position + 1, mode))
                out[target] = total

    def activate_rows(self, x: Array, activation: RowActivation) -> None:
        if activation == "softmax":
            x[...] = softmax(x)
        elif activation == "sigmoid":
            x[...] = activated(x, "sigmoid")
        else:
            x[...] = div(x, larger(1e-12, sqrt(sum_of_squares(x))))


def _best_first(logits: HostArray) -> HostArray:
    return np.argsort(-logits, kind="stable")


def _survivors(
    logits: HostArray, gaps: HostArray, min_p: float, top_k: int, top_p: float
) -> HostArray:
    """Returns the ids that pass the filters, in rising order."""
    order = _best_first(logits)
    order = order[gaps[order] >= (log(min_p) if min_p > 0 else np.finfo(np.float32).min)]
    if top_k > 0:
        order = order[:top_k]
    if top_p < 1:
        running = np.cumsum(fma(exp(gaps[order]), 2.0**30, 0.5).astype(np.int64))
        order = order[: np.searchsorted(running, math.ceil(float(top_p) * int(running[-1]))) + 1]
    return np.sort(order)


def _folded(total: HostArray, row: HostArray, position: int, mode: PoolMode) -> HostArray:
    match mode:
        case "first":
            return total
        case "last":
            return row
        case "max":
            return np.where(np.isnan(total), total, larger(total, row))
        case "mean" | "mean_sqrt_len":
            return add(total, row)
        case "weighted_mean":
            return fma(row, position + 1, total)


def _pool_divisor(length: int, mode: PoolMode) -> float:
    divisors = {
        "mean": length,
        "mean_sqrt_len": math.sqrt(length),
        "weighted_mean": length * (length + 1) / 2,
    }
    return divisors.get(mode, 1)
