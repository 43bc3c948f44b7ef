"""Pooling and the activations of heads."""

import itertools
import typing

import numpy as np

from samebit.kernels.interface import PoolMode, RowActivation, Segments
from tests.kernels.ops.harness import (
    FULL,
    Device,
    assert_like_reference,
    assert_same_bits,
    floats,
    ints,
    normal,
)


def _pool(device, sequences, mode, chunk_size):
    """Pool sequence i into row `2 - i`, of four, in steps of at most `chunk_size` rows each."""
    out = device.put(np.full((4, sequences[0].shape[1]), np.nan, np.float32))
    for start in range(0, max(map(len, sequences)), chunk_size):
        live = [i for i, rows in enumerate(sequences) if len(rows) > start]
        chunks = [sequences[i][start : start + chunk_size] for i in live]
        counts = ints([len(chunk) for chunk in chunks])
        segments = Segments(
            targets=2 - ints(live),
            first_rows=ints(counts.cumsum() - counts),
            counts=counts,
            starts=ints([start] * len(live)),
            lengths=ints([len(sequences[i]) for i in live]),
        )
        device.backend.pool(out, device.put(np.concatenate(chunks)), mode, segments)
    return device.get(out)


def _sequences(size, width):
    # Mostly negative, so that a maximum that starts from zero shows.
    return [normal(seed, length, width) - 2 for seed, length in enumerate(size.lengths)]


def pooling_matches_float64(backend, size=FULL):
    for mode, width in itertools.product(typing.get_args(PoolMode), size.widths[1::2]):
        what = f"{mode} pooling of width {width}"
        assert_like_reference(backend, _pool, _sequences(size, width), mode, 10**6, what=what)


def pooling_by_chunks_changes_no_bit(backend, size=FULL):
    device, sequences = Device(backend), _sequences(size, 33)
    for mode in typing.get_args(PoolMode):
        whole = _pool(device, sequences, mode, 10**6)[:3]
        for chunk_size in (1, 5, 16):
            chunked = _pool(device, sequences, mode, chunk_size)[:3]
            assert_same_bits(chunked, whole, f"{mode} pooling in chunks of {chunk_size}")


def _activate(device, x, activation):
    """Work on a view, as when an embedding is cut to fewer dimensions."""
    buffer = device.put(np.pad(x, ((0, 0), (0, 3)), constant_values=5))
    device.backend.activate_rows(buffer[:, : x.shape[1]], activation)
    return device.get(buffer)


def row_activations_match_float64_and_ignore_the_batch(backend, size=FULL):
    for activation, width in itertools.product(typing.get_args(RowActivation), size.widths):
        x, what = normal(3, 4, width) * floats([[1], [200], [0], [3]]), f"{activation} of {width}"
        together = assert_like_reference(backend, _activate, x, activation, what=what)
        alone = _activate(Device(backend), x[3:], activation)
        assert_same_bits(alone, together[3:], f"{what} alone")


CASES = [
    pooling_matches_float64,
    pooling_by_chunks_changes_no_bit,
    row_activations_match_float64_and_ignore_the_batch,
]
