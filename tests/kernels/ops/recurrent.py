"""The causal convolution, the gated delta rule and the selective scan."""

from functools import partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from samebit.kernels.interface import StateHeads
from tests.kernels.ops.harness import (
    FULL,
    Device,
    assert_like_reference,
    assert_same_bits,
    floats,
    ints,
    normal,
    set_chunks,
)

NUM_STATES = 8


class Conv(NamedTuple):
    width: int
    num_taps: int
    activation: str = "silu"
    has_bias: bool = False

    def sizes(self):
        """Of a row of inputs, a row of outputs and a state."""
        return self.width, self.width, (self.num_taps - 1) * self.width

    def bind(self, device, out, x):
        taps = device.put(normal(1, self.num_taps, self.width) / 2)
        bias = device.put(normal(2, self.width)) if self.has_bias else None
        conv = partial(device.backend.causal_conv, out, x, taps)
        return partial(conv, bias=bias, activation=self.activation)


class Delta(NamedTuple):
    heads: StateHeads
    step_bias: float = -2.0  # a memory of about eight positions

    def sizes(self):
        heads = self.heads
        return sum(heads.widths) + 2 * heads.num_value_heads, heads.widths[2], heads.state_size

    def bind(self, device, out, x):
        count, edge = self.heads.num_value_heads, sum(self.heads.widths)
        rates, biases = device.put(normal(3, count)), device.put(normal(4, count) + self.step_bias)
        rule = partial(device.backend.delta_rule, out, x[:, :edge], x[:, edge:], rates, biases)
        return partial(rule, heads=self.heads)


class Scan(Delta):
    def sizes(self):
        inputs, *others = super().sizes()
        return inputs - self.heads.num_value_heads, *others

    def bind(self, device, out, x):
        rule = super().bind(device, out, x)
        skips = device.put(normal(5, self.heads.num_value_heads))
        return partial(device.backend.selective_scan, *rule.args, skips, heads=self.heads)


def _layers(size):
    layers = [
        Conv(7, 3, "identity", True),
        Conv(150, 4),
        Conv(16, 1),
        Delta(StateHeads(2, 4, 6, 40)),
        Scan(StateHeads(2, 4, 6, 40)),
    ]
    if size is FULL:
        shapes = [(1, 1, 1, 1), (2, 2, 128, 128), (1, 3, 33, 7), (1, 1, 256, 96)]
        layers += [Conv(1024, 4), Conv(333, 7), *(Delta(StateHeads(*shape)) for shape in shapes)]
        layers += [Scan(StateHeads(*shape)) for shape in (*shapes[::2], (1, 2, 128, 80))]
    return layers


class _Run:
    """One recorded op on views, whose states hold NaN until it writes them."""

    def __init__(self, device, layer, max_rows):
        backend, (inputs, outputs, state_size) = device.backend, layer.sizes()
        self._device, self._x = device, device.filled((max_rows, inputs + 3), "float32")[:, 3:]
        self._out = device.filled((max_rows + 1, outputs + 2), "float32")
        self.states = device.put(np.full((NUM_STATES, state_size + 32), np.nan, np.float32))
        self._routes = backend.zeros((max_rows, 2), "int32")
        self._batch = backend.batch(4, max_rows)
        op = layer.bind(device, self._out[:max_rows, 1:-1], self._x)
        self._op = backend.record(lambda: op(self.states[:, 16:-16], self._routes, self._batch))

    def step(self, chunks):
        """Each is (inputs, start, stop, state to read, states to write by position)."""
        device, x = self._device, np.concatenate([rows[a:b] for rows, a, b, _, _ in chunks])
        routes = [
            (read if position == start else -5, writes.get(position + 1, -1))
            for _, start, stop, read, writes in chunks
            for position in range(start, stop)
        ]
        device.backend.upload(self._x[: len(x)], x)
        device.backend.upload(self._routes[: len(x)], ints(routes))
        set_chunks(self._batch, [(0, start, stop - start) for _, start, stop, _, _ in chunks])
        self._op()
        out = device.get(self._out)
        assert (out[-1] == -77).all() and (out[:, [0, -1]] == -77).all(), "wrote outside `out`"
        return np.split(out[: len(x), 1:-1], np.cumsum([b - a for _, a, b, _, _ in chunks])[:-1])


def _inputs(layer, lengths):
    return [normal(seed, length, layer.sizes()[0]) for seed, length in enumerate(lengths)]


def _whole(device, layer, sequences):
    run = _Run(device, layer, sum(map(len, sequences)))
    return tuple(run.step([(rows, 0, len(rows), 0, {}) for rows in sequences]))


def recurrences_match_float64(backend, size=FULL):
    for layer in _layers(size):
        assert_like_reference(backend, _whole, layer, _inputs(layer, size.lengths), what=layer)


def a_recurrence_gives_the_same_bits_in_any_chunks_and_company(backend, size=FULL):
    device = Device(backend)
    for layer in _layers(size):
        sequences = _inputs(layer, size.lengths[::2])
        alone = [_whole(device, layer, [rows])[0] for rows in sequences]
        run, pieces = _Run(device, layer, sum(size.lengths)), ([], [])
        for start, stop in pairwise([0, 1, 2, 5, 6, 8, 27, 10**6]):  # in place, in states 5 and 4
            live = [(i, rows) for i, rows in enumerate(sequences) if len(rows) > start]
            ends = [min(stop, len(rows)) for _, rows in live]
            chunks = [
                (rows, start, end, 5 - i, {end: 5 - i})
                for (i, rows), end in zip(live, ends, strict=True)
            ]
            for (i, _), out in zip(live, run.step(chunks) if live else [], strict=True):
                pieces[i].append(out)
        for own, expected in zip(pieces, alone, strict=True):
            assert_same_bits(np.concatenate(own), expected, f"{layer} in chunks")


def a_state_from_within_a_chunk_is_gone_on_from_with_the_same_bits(backend, size=FULL):
    device = Device(backend)
    for layer in _layers(size):
        (rows,) = _inputs(layer, [9])
        run = _Run(device, layer, 24)
        (whole,) = run.step([(rows, 0, 9, 7, {1: 0, 4: 2})])
        # As with drafts: the state that was read is written over before the chunk ends.
        run.step([(rows, 1, 8, 0, {2: 0, 8: 3})])
        resumed = [(2, 0), (4, 2), (4, 2), (8, 3)]  # two chunks share a snapshot
        outs = run.step([(rows, start, 9, state, {}) for start, state in resumed])
        for (start, _), out in zip(resumed, outs, strict=True):
            assert_same_bits(out, whole[start:], f"{layer} from position {start}")
        untouched = np.isnan(device.get(run.states))
        assert untouched[[1, 4, 5, 6, 7]].all() and untouched[:, np.r_[:16, -16:0]].all(), layer


def extreme_gates_and_keys_of_zeros_match_float64(backend, size=FULL):
    heads = StateHeads(1, 2, 16, 16)
    (rows,) = _inputs(Delta(heads), [12])
    rows[3, :32], rows[5, :32] = 0, rows[5, :32] * 1e4
    rows[6:10, -4:] = floats([[200], [-200], [30], [-30]])
    for step_bias in (-12.0, 0.0):
        for layer in (Delta(heads, step_bias), Scan(heads, step_bias)):
            assert_like_reference(backend, _whole, layer, [rows[:, : layer.sizes()[0]]], what=layer)


def nan_spoils_only_what_follows_it_in_its_own_sequence(backend, size=FULL):
    device = Device(backend)
    for layer in (Conv(20, 3), Delta(StateHeads(1, 2, 8, 8)), Scan(StateHeads(1, 2, 8, 8))):
        sequences = _inputs(layer, [5, 5])
        first, second = _whole(device, layer, sequences)
        sequences[0][3] = np.nan
        spoiled, other = _whole(device, layer, sequences)
        assert np.isnan(spoiled[3:]).all(), layer
        assert_same_bits(spoiled[:3], first[:3], f"{layer} before NaN")
        assert_same_bits(other, second, f"{layer} beside NaN")


CASES = [
    recurrences_match_float64,
    a_recurrence_gives_the_same_bits_in_any_chunks_and_company,
    a_state_from_within_a_chunk_is_gone_on_from_with_the_same_bits,
    extreme_gates_and_keys_of_zeros_match_float64,
    nan_spoils_only_what_follows_it_in_its_own_sequence,
]
