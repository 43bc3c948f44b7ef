"""The ops that carry a state from position to position. It is float32 after every position."""

from collections.abc import Callable
from typing import Any

import numpy as np

from samebit.kernels.dtypes import HostArray
from samebit.kernels.interface import Activation, DeltaHeads
from samebit.kernels.reference.arrays import Array, activated, rounded, sigmoid, store, widen

_EPSILON = 1e-6


class RecurrentOps:
    def causal_conv(
        self,
        out: Array,
        x: Array,
        taps: Array,
        states: Array,
        routes: Array,
        batch: Any,
        *,
        bias: Array | None = None,
        activation: Activation = "identity",
    ) -> None:
        def advance(state: HostArray, row: int) -> HostArray:
            inputs = np.concatenate([state, x[row]]).reshape(taps.shape)  # the oldest first
            sums = (inputs * taps).sum(axis=0) + (0 if bias is None else bias)
            store(out[row], activated(rounded(sums), activation))
            return inputs[1:]

        _recur(advance, states, routes, batch)

    def delta_rule(
        self,
        out: Array,
        qkv: Array,
        gates: Array,
        log_rates: Array,
        step_biases: Array,
        states: Array,
        routes: Array,
        batch: Any,
        heads: DeltaHeads,
    ) -> None:
        def unit_heads(x: HostArray) -> HostArray:
            """[value heads, key_dim, 1]"""
            x = x.reshape(heads.num_key_heads, heads.key_dim, 1)
            x = x / np.sqrt(np.square(x).sum(axis=1, keepdims=True) + _EPSILON)
            return np.repeat(x, heads.num_value_heads // heads.num_key_heads, axis=0)

        def advance(state: HostArray, row: int) -> HostArray:
            q, k, v = np.split(widen(qkv[row]), np.cumsum(heads.widths[:2]))
            q, k, v = unit_heads(q), unit_heads(k), v.reshape(-1, 1, heads.value_dim)
            steps, logits = np.split(widen(gates[row]), 2)
            decays = np.exp(-np.exp(widen(log_rates)) * np.logaddexp(0, steps + step_biases))
            state = state.reshape(-1, heads.key_dim, heads.value_dim) * decays[:, None, None]
            recalled = (k * state).sum(axis=1, keepdims=True)
            state = rounded(state + k * (v - recalled) * sigmoid(logits)[:, None, None])
            store(out[row], (q * state).sum(axis=1).ravel() / np.sqrt(heads.key_dim))
            return state

        _recur(advance, states, routes, batch)


@np.errstate(invalid="ignore")
def _recur(
    advance: Callable[[HostArray, int], HostArray], states: Array, routes: Array, batch: Any
) -> None:
    """`advance` computes one row from a flat state, and returns the next state."""
    first = 0
    for _, start, count in batch.chunks:
        state = widen(states[routes[first, 0]]) if start else np.zeros(states.shape[1])
        for row in range(first, first + count):
            state = advance(state, row).ravel()
            if routes[row, 1] >= 0:
                store(states[routes[row, 1]], state)
        first += count
