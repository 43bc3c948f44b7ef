"""Latent attention, and attention sinks."""

from dataclasses import replace

import numpy as np

from samebit.kernels.dtypes import NUMPY_TYPES
from samebit.kernels.interface import Attention
from tests.kernels.ops.attention import Paged, _attend, _heads, _sequences, _tolerance
from tests.kernels.ops.float64 import widen
from tests.kernels.ops.harness import (
    FULL,
    Device,
    assert_like_reference,
    assert_same_bits,
    floats,
    normal,
)


def _latent(num_heads, head_dim, rope_dim):
    return Attention(num_heads, 1, head_dim, 2 / (head_dim + rope_dim) ** 0.5, rope_dim=rope_dim)


def latent_attention_matches_float64(backend, size=FULL):
    for heads in (_latent(3, 6, 2), _latent(5, 40, 34)):
        sequences, tolerance = _sequences(heads, size.lengths), _tolerance(backend)
        assert_like_reference(backend, _attend, heads, sequences, what=heads, tolerance=tolerance)


def deepseeks_latent_matches_float64_and_is_all_that_is_cached(backend, size=FULL):
    heads = _latent(128 if size is FULL else 4, 512, 64)
    sequences, tolerance = _sequences(heads, [19]), _tolerance(backend)
    assert_like_reference(backend, _attend, heads, sequences, what=heads, tolerance=tolerance)
    assert (
        backend.kv_block_bytes(3, 16, heads) == 3 * 16 * 576 * NUMPY_TYPES[backend.dtype].itemsize
    )


def latent_attention_has_the_same_bits_in_any_chunks_and_blocks(backend, size=FULL):
    device, heads = Device(backend), _latent(5, 40, 8)
    sequences = _sequences(heads, size.lengths)
    whole = _attend(device, heads, sequences)
    for block_size in size.block_sizes:
        paged = Paged(device, heads, sequences, block_size, hostile=True)
        what = f"latents in shuffled blocks of {block_size} among NaN"
        assert_same_bits(paged.in_chunks((1, 7, 1, 2, 37)), whole, what)


def a_latent_head_gets_the_same_bits_in_any_shard(backend, size=FULL):
    device, heads = Device(backend), _latent(4, 16, 4)
    (rows,) = _sequences(heads, size.lengths[:1])
    last_two = rows[:, np.r_[32:64, 72:100]]  # their latent parts, their rotary parts, and the key
    part = _attend(device, replace(heads, num_heads=2), [last_two])
    assert_same_bits(part, _attend(device, heads, [rows])[:, 32:], "two heads of four")


def a_later_nan_in_a_latent_spoils_no_earlier_row(backend, size=FULL):
    device, heads = Device(backend), _latent(2, 16, 4)
    (rows,) = _sequences(heads, [13])
    clean = _attend(device, heads, [rows])
    rows[9, heads.query_width + 3] = np.nan
    spoilt = _attend(device, heads, [rows])
    assert_same_bits(spoilt[:9], clean[:9], "rows before a NaN")
    assert np.isnan(widen(spoilt[9:])).all(), "rows that see a NaN hid it"


def sinks_match_float64_at_any_size(backend, size=FULL):
    usual, extreme = 3 * normal(1, 4), floats([-np.inf, -500, 0, 500])
    for sinks, options in ((usual, {}), (usual, dict(window=3, soft_cap=1.5)), (extreme, {})):
        heads = _heads((4, 2, 16), **options)
        arguments, what = (heads, _sequences(heads, size.lengths)), f"sinks {sinks}, {heads}"
        tolerance = _tolerance(backend)
        assert_like_reference(
            backend, _attend, *arguments, sinks=sinks, what=what, tolerance=tolerance
        )


def long_latents_and_sinks_are_right_and_equal_in_prefill_and_decode(backend, size=FULL):
    """However a backend divides the segments, a sink counts once."""
    length = size.long_context

    def run(device, heads, sinks):
        paged = Paged(device, heads, _sequences(heads, [length]), sinks=sinks)
        paged.store([(0, 0, length)])
        prefilled = paged.step([(0, length - 30, 30)])
        assert_same_bits(paged.step([(0, length - 1, 1)])[0], prefilled[-1], f"decoding, {heads}")
        return prefilled

    for heads, sinks in ((_latent(4, 16, 4), None), (_heads((4, 2, 16)), floats([5, 7, 9, 11]))):
        assert_like_reference(backend, run, heads, sinks, what=heads, tolerance=_tolerance(backend))


CASES = [
    latent_attention_matches_float64,
    deepseeks_latent_matches_float64_and_is_all_that_is_cached,
    latent_attention_has_the_same_bits_in_any_chunks_and_blocks,
    a_latent_head_gets_the_same_bits_in_any_shard,
    a_later_nan_in_a_latent_spoils_no_earlier_row,
    sinks_match_float64_at_any_size,
    long_latents_and_sinks_are_right_and_equal_in_prefill_and_decode,
]
