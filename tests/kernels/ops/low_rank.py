"""Adapters' updates to a matmul's result."""

import numpy as np

from samebit.kernels.dtypes import convert
from tests.kernels.ops.harness import (
    FULL,
    LAST_PLACE,
    Device,
    assert_like_reference,
    assert_same_bits,
    ints,
    normal,
)

RANKS = (1, 16, 35, 8)  # by slot


def _update(seed, rank, out_features, in_features):
    a = normal(seed + 10, rank, in_features) / np.float32(in_features**0.5)
    return a, normal(seed + 20, out_features, rank) / np.float32(rank**0.5), 0.3 * (seed + 1)


def _updates(*shape):
    return {slot: _update(slot, rank, *shape) for slot, rank in enumerate(RANKS)}


def write(device, low_rank, slot, a, b, scale):
    a, b = (convert(factor, device.dtype) for factor in (a, b))
    device.backend.write_low_rank(low_rank, slot, a, b, scale)


def loaded(device, updates, num_slots=5, max_rank=40):
    a, b, _ = next(iter(updates.values()))
    low_rank = device.backend.low_rank(num_slots, max_rank, len(b), a.shape[1])
    for slot, update in updates.items():
        write(device, low_rank, slot, *update)
    return low_rank


def added(device, low_rank, base, x, slots):
    out = device.put(base)
    device.backend.add_low_rank(out, device.put(x, device.dtype), low_rank, device.put(ints(slots)))
    return device.get(out)


def _mixed(num_rows):
    """No adapter, each of the four, and an empty slot."""
    return np.arange(1, num_rows + 1) * 5 % 6 - 1


def low_rank_matches_float64_at_odd_shapes(backend, size=FULL):
    def run(device, num_rows, *shape):
        base, x = normal(0, num_rows, shape[0]), normal(1, num_rows, shape[1])
        slots = np.arange(num_rows) % len(RANKS)
        return added(device, loaded(device, _updates(*shape)), base, x, slots)

    for shape in size.matmuls:
        # Backends may round an element of Ax to different neighbours.
        tolerance = 2 * LAST_PLACE[backend.dtype]
        assert_like_reference(backend, run, *shape, what=f"low rank {shape}", tolerance=tolerance)


def low_rank_has_the_bits_of_two_linears(backend, size=FULL):
    """A trainer computes an adapter that way."""
    device = Device(backend)
    for num_rows, *shape in size.matmuls[1:]:
        base, x = normal(0, num_rows, shape[0]), normal(1, num_rows, shape[1])
        low_rank = loaded(device, updates := _updates(*shape))
        for slot, (a, b, scale) in updates.items():
            inner, out = device.filled((num_rows, len(a)), backend.dtype), device.put(base)
            backend.linear(inner, device.put(x, backend.dtype), device.matrix(a))
            backend.linear(out, inner, device.matrix(b), scale=scale, accumulate=True)
            actual = added(device, low_rank, base, x, [slot] * num_rows)
            assert_same_bits(actual, device.get(out), f"rank {len(a)} of {shape}")


def low_rank_gives_a_row_the_same_bits_in_any_batch_slot_and_capacity(backend, size=FULL):
    device, most, (_, *shape) = Device(backend), max(size.row_counts), size.matmuls[-1]
    base, x, slots = normal(0, most, shape[0]), normal(1, most, shape[1]), _mixed(most)
    updates = _updates(*shape)
    whole = added(device, loaded(device, updates), base, x, slots)
    for slot, update in updates.items():
        alone = loaded(device, {0: update}, num_slots=1, max_rank=len(update[0]))
        own = np.flatnonzero(slots == slot)
        for count in size.row_counts if slot == 1 else (1, most):
            rows = own[-count:]
            part = added(device, alone, base[rows], x[rows], [0] * len(rows))
            assert_same_bits(part, whole[rows], f"{len(rows)} rows of rank {len(update[0])}")


def low_rank_gives_a_column_the_same_bits_in_any_shard(backend, size=FULL):
    device, (a, b, scale) = Device(backend), _update(0, 9, 150, 40)
    base, x = normal(0, 3, 150), normal(1, 3, 40)
    whole = added(device, loaded(device, {2: (a, b, scale)}), base, x, [2] * 3)
    for start, end in ((0, 1), (1, 18), (18, 82), (82, 150)):
        shard = loaded(device, {2: (a, b[start:end], scale)})
        part = added(device, shard, base[:, start:end], x, [2] * 3)
        assert_same_bits(part, whole[:, start:end], f"columns {start}:{end}")


def low_rank_leaves_other_rows_and_columns_alone(backend, size=FULL):
    device, slots = Device(backend), _mixed(9)
    low_rank, x = loaded(device, _updates(21, 35)), normal(1, 9, 35)
    has_none = ~np.isin(slots, range(len(RANKS)))
    x[has_none] = np.nan
    surrounded = np.full((12, 50), np.nan, np.float32)
    surrounded[1:8, 3:38] = x[:7]
    expected = np.full((12, 40), -0.0, np.float32)  # adding zero would change its sign
    out, source = device.put(expected), device.put(surrounded, backend.dtype)
    own = np.flatnonzero(~has_none[:7])
    expected[2 + own, 5:26] = added(device, low_rank, expected[own, :21], x[own], slots[own])
    assert np.isfinite(expected).all()
    rows = device.batch([(0, 0, 7)], 9).rows
    backend.add_low_rank(
        out[2:11, 5:26], source[1:10, 3:38], low_rank, device.put(ints(slots)), rows
    )
    assert_same_bits(device.get(out), expected, "low rank on views")


def a_recorded_low_rank_sees_a_slot_rewritten_and_emptied(backend, size=FULL):
    device, base, x = Device(backend), normal(0, 4, 37), normal(1, 4, 50)
    low_rank = loaded(device, {1: _update(0, 35, 37, 50)})
    out, source, slots = device.put(base), device.put(x, backend.dtype), device.put(ints([1] * 4))
    rows = device.batch([(0, 0, 4)]).rows
    program = backend.record(lambda: backend.add_low_rank(out, source, low_rank, slots, rows))
    program()
    smaller = a, b, _ = _update(1, 3, 37, 50)
    for update, expected in (
        (smaller, added(device, loaded(device, {1: smaller}), base, x, [1] * 4)),
        ((a[:0], b[:, :0], 1.0), base),
    ):
        write(device, low_rank, 1, *update)
        backend.upload(out, base)
        program()
        assert_same_bits(device.get(out), expected, f"a slot rewritten to rank {len(update[0])}")


CASES = [
    low_rank_matches_float64_at_odd_shapes,
    low_rank_has_the_bits_of_two_linears,
    low_rank_gives_a_row_the_same_bits_in_any_batch_slot_and_capacity,
    low_rank_gives_a_column_the_same_bits_in_any_shard,
    low_rank_leaves_other_rows_and_columns_alone,
    a_recorded_low_rank_sees_a_slot_rewritten_and_emptied,
]
