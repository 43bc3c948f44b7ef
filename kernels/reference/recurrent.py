"""The ops that carry a state from position to position. It is float32 after every position."""

from collections.abc import Callable
from typing import Any

import numpy as np

from samebit.kernels.dtypes import HostArray
from samebit.kernels.interface import Activation, StateHeads
from samebit.kernels.reference.arrays import Array, sum_of_squares
from samebit.kernels.reference.elementary import activated, exp, softplus
from samebit.kernels.reference.float32 import add, div, fma, mul, sqrt, sub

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
            out[row] = activated(_chain(taps, inputs, 0.0 if bias is None else bias), activation)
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
        heads: StateHeads,
    ) -> None:
        def advance(state: HostArray, row: int) -> HostArray:
            q, k, v = _by_value_head(qkv[row], heads)
            q_scale = div(1.0, sqrt(mul(add(sum_of_squares(q), _EPSILON), heads.key_dim)))
            k_scale = div(1.0, sqrt(add(sum_of_squares(k), _EPSILON)))
            steps, logits = np.split(gates[row], 2)
            decay = _decay(log_rates, softplus(add(steps, step_biases)))[:, None]
            strength = activated(logits, "sigmoid")[:, None]

            state = state.reshape(-1, heads.key_dim, heads.value_dim)
            recalled = mul(_chain(k.T[..., None], state.swapaxes(0, 1)), mul(decay, k_scale))
            change = mul(sub(v, recalled), mul(strength, k_scale))
            state = fma(k[..., None], change[:, None], mul(state, decay[..., None]))
            out[row] = mul(_chain(q.T[..., None], state.swapaxes(0, 1)), q_scale).ravel()
            return state

        _recur(advance, states, routes, batch)

    def selective_scan(
        self,
        out: Array,
        qkv: Array,
        gates: Array,
        log_rates: Array,
        step_biases: Array,
        skips: Array,
        states: Array,
        routes: Array,
        batch: Any,
        heads: StateHeads,
    ) -> None:
        def advance(state: HostArray, row: int) -> HostArray:
            q, k, v = _by_value_head(qkv[row], heads)
            step = softplus(add(gates[row], step_biases))
            state = state.reshape(-1, heads.key_dim, heads.value_dim)
            state = mul(state, _decay(log_rates, step)[:, None, None])
            state = fma(k[..., None], mul(v, step[:, None])[:, None], state)
            out[row] = fma(skips[:, None], v, _chain(q.T[..., None], state.swapaxes(0, 1))).ravel()
            return state

        _recur(advance, states, routes, batch)


def _by_value_head(qkv: HostArray, heads: StateHeads) -> tuple[HostArray, HostArray, HostArray]:
    """Returns one position's queries, keys and values, each with a row for each value head."""
    group = heads.num_value_heads // heads.num_key_heads
    q, k, v = np.split(qkv, np.cumsum(heads.widths[:2]))
    q, k = (np.repeat(x.reshape(-1, heads.key_dim), group, axis=0) for x in (q, k))
    return q, k, v.reshape(-1, heads.value_dim)


def _decay(log_rates: HostArray, steps: HostArray) -> HostArray:
    return exp(sub(0.0, mul(exp(log_rates), steps)))


def _chain(a: HostArray, b: HostArray, total: Array = 0.0) -> HostArray:
    """Adds a[0] * b[0], a[1] * b[1] and so on to `total`, each in one FMA."""
    for left, right in zip(a, b, strict=True):
        total = fma(left, right, total)
    return np.asarray(total)


def _recur(
    advance: Callable[[HostArray, int], HostArray], states: Array, routes: Array, batch: Any
) -> None:
    """Runs a recurrence. `advance` computes a row from a flat state, and returns the next state."""
    for rows, _, start in batch.spans():
        state = states[routes[rows.start, 0]] if start else np.zeros(states.shape[1], np.float32)
        for row in range(rows.start, rows.stop):
            state = advance(state, row).ravel()
            if routes[row, 1] >= 0:
                states[routes[row, 1]] = state
