"""Sampling, logprobs and pooling."""

import math

import numpy as np

from samebit.kernels.dtypes import HostArray
from samebit.kernels.interface import (
    Draws,
    Penalties,
    PoolMode,
    RowActivation,
    Segments,
)
from samebit.kernels.reference.arrays import (
    Array,
    sigmoid,
    softmax,
    store,
    widen,
)


class OutputOps:
    # Sampling

    def scatter(self, table: Array, slots: HostArray, columns: HostArray, values: Array) -> None:
        table[slots, columns] = values[: len(slots)]

    def penalize(self, logits: Array, tokens: Array, penalties: Penalties) -> None:
        for i, row in enumerate(penalties.rows):
            history = tokens[penalties.slots[i], : penalties.lengths[i]]
            output = history[penalties.prompt_lengths[i] :]
            values, factor = widen(logits[row]), penalties.repetition[i]
            seen = np.unique(history[history >= 0])
            values[seen] = np.where(values[seen] > 0, values[seen] / factor, values[seen] * factor)
            used, uses = np.unique(output[output >= 0], return_counts=True)
            values[used] -= uses * penalties.frequency[i] + penalties.presence[i]
            store(logits[row], values)

    def add_bias(self, logits: Array, rows: HostArray, ids: HostArray, biases: HostArray) -> None:
        logits[rows, ids] += biases

    def mask(self, logits: Array, rows: HostArray, allowed: HostArray) -> None:
        ids = np.arange(logits.shape[1])
        for row, words in zip(rows, allowed, strict=True):
            logits[row, (words[ids // 32] >> (ids % 32)) & 1 == 0] = -np.inf

    def sample(self, out: Array, logits: Array, draws: Draws) -> None:
        for i, row in enumerate(draws.rows):
            if not np.isfinite(logits[row].max()):
                out[i] = -1
            elif draws.temperatures[i] == 0:
                out[i] = logits[row].argmax()
            else:
                scaled = widen(logits[row]) / draws.temperatures[i]
                kept = _survivors(scaled, draws.min_ps[i], draws.top_ks[i], draws.top_ps[i])
                key = [int(part[i]) for part in (draws.seeds, draws.choices, draws.positions)]
                # Token t's noise is the t-th number of the key's stream, whatever was filtered.
                noise = np.random.default_rng(key).gumbel(size=len(scaled))
                out[i] = kept[(scaled + noise)[kept].argmax()]
                if draws.write_back[i]:
                    logits[row] = -np.inf
                    logits[row, kept] = scaled[kept]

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
            scores = widen(logits[row])
            order = _best_first(scores)
            if normalize[i]:
                with np.errstate(invalid="ignore"):
                    scores -= scores.max()
                scores -= np.log(np.exp(scores).sum())
            ids[i, num_given : num_given + num_top[i]] = order[: num_top[i]]
            columns = np.flatnonzero(ids[i, : num_given + num_top[i]] >= 0)
            values[i, columns] = scores[ids[i, columns]]
            ranks[i, columns] = order.argsort()[ids[i, columns]] + 1

    # Pooling

    def pool(self, out: Array, x: Array, mode: PoolMode, segments: Segments) -> None:
        for i, target in enumerate(segments.targets):
            for offset in range(segments.counts[i]):
                position = int(segments.starts[i]) + offset
                row = widen(x[segments.first_rows[i] + offset])
                total = row if position == 0 else _folded(widen(out[target]), row, position, mode)
                if position == segments.lengths[i] - 1:
                    total /= _pool_divisor(position + 1, mode)
                store(out[target], total)

    def activate_rows(self, x: Array, activation: RowActivation) -> None:
        for row in x:
            values = widen(row)
            if activation == "softmax":
                store(row, softmax(values))
            elif activation == "sigmoid":
                store(row, sigmoid(values))
            else:
                store(row, values / max(math.sqrt(np.square(values).sum()), 1e-12))


def _best_first(logits: HostArray) -> HostArray:
    return np.argsort(-logits, kind="stable")


def _survivors(scaled: HostArray, min_p: float, top_k: int, top_p: float) -> HostArray:
    """The ids that pass the filters, best first."""
    order = _best_first(scaled)
    weights = np.exp(scaled[order] - scaled.max())
    count = int(np.count_nonzero(weights >= min_p))
    if top_k > 0:
        count = min(count, int(top_k))
    if top_p < 1:
        running = np.cumsum((weights[:count] * 2.0**32).astype(np.int64))
        count = int(np.searchsorted(running, float(top_p) * int(running[-1]))) + 1
    return order[:count]


def _folded(total: HostArray, row: HostArray, position: int, mode: PoolMode) -> HostArray:
    match mode:
        case "last":
            total = row
        case "max":
            total = np.maximum(total, row)
        case "mean" | "mean_sqrt_len":
            total = total + row
        case "weighted_mean":
            total = total + (position + 1) * row
    return total


def _pool_divisor(length: int, mode: PoolMode) -> float:
    divisors = {
        "mean": length,
        "mean_sqrt_len": math.sqrt(length),
        "weighted_mean": length * (length + 1) / 2,
    }
    return divisors.get(mode, 1)
