"""The 8-bit cache. Its bits are the same on every backend and in every arithmetic."""

import hashlib
from dataclasses import replace

import numpy as np

from samebit.kernels.dtypes import convert
from samebit.kernels.interface import Attention
from tests.kernels.ops.attention import Paged
from tests.kernels.ops.float64 import Float64Backend
from tests.kernels.ops.harness import FULL, Device, assert_same_bits, floats, normal, numbers

# A released version's hashes change only together with NUMERICS_VERSION.
GOLDEN = {
    "heads of 6": "f7b5ce836ec2c33e",
    "heads of 64": "d8362087f366f53e",
    "heads of 80": "f5c456ccbdb29088",
    "heads of 96": "e69c8b9af0c464ec",
    "heads of 128": "9c50c4824fcf721d",
    "heads of 256": "940bd737ae3169b4",
    "heads of 512": "4103efc338e29f12",
    "three segments": "7890529cfadeb1f9",
    "every option": "2db3e0fc0fdacc18",
}


def _heads(num_heads, num_kv_heads, head_dim, **options):
    return Attention(num_heads, num_kv_heads, head_dim, 2 / head_dim**0.5, int8=True, **options)


def _attend(device, heads, rows, *arguments, last=None, **options):
    """Stores a sequence, and returns the float32 result of all its rows or of the `last`."""
    paged, count = Paged(device, heads, [rows], *arguments, **options), last or len(rows)
    if last:
        paged.store([(0, 0, len(rows) - last)])
    return paged.step([(0, len(rows) - count, count)], "float32")


def _error(device, heads, rows, sinks=None, **options):
    """Returns the result's distance from float64's over a float32 cache, relative to its size."""
    oracle = Device(Float64Backend("float32"))
    exact = _attend(oracle, replace(heads, int8=False), rows, last=4, sinks=sinks)
    found = _attend(device, heads, rows, last=4, sinks=sinks, **options)
    return np.linalg.norm(found - exact) / np.linalg.norm(exact)


def the_int8_cache_gives_its_pinned_bits(backend, size=FULL):
    device, found = Device(backend), {}
    trials = {f"heads of {dim}": (_heads(2, 1, dim), 9) for dim in (6, 64, 80, 96, 128, 256, 512)}
    trials["three segments"] = _heads(3, 1, 8), 520
    trials["every option"] = _heads(4, 2, 8, window=100, soft_cap=4.0), 270
    for name, (heads, length) in trials.items():
        rows, options = numbers(1, length, heads.query_width + heads.kv_width, size=2), {}
        if heads.window:
            options = {f"{x}_norm": device.norm("rms", 8) for x in "qkv"}
            for norm in options.values():
                backend.upload(norm.weight, numbers(2, 8, size=2))
            options |= dict(rotary=device.put(numbers(3, length, 4)), interleaved=True)
            options |= dict(key_shift=device.put(numbers(4, 16)), sinks=floats([-3, 0.7, 2, 6]))
        out = _attend(device, heads, rows, last=min(length - 1, 18), **options)
        found[name] = hashlib.sha256(out.tobytes()).hexdigest()[:16]
    assert found == GOLDEN, found


def the_int8_cache_is_near_float64(backend, size=FULL):
    half = size.lengths[0] // 2
    for heads in (*map(_heads, *zip(*size.heads, strict=True)), _heads(2, 1, 16, soft_cap=1.5)):
        rows = normal(0, size.lengths[0], heads.query_width + heads.kv_width)
        assert _error(Device(backend), heads, rows) < 0.03, heads
    assert _error(Device(backend), replace(heads, window=half), rows, floats([0.5, 2])) < 0.03


def the_int8_cache_bears_keys_with_large_biases(backend, size=FULL):
    """As in Qwen2, two dimensions of every key lie far from 0."""
    device, heads = Device(backend), _heads(1, 1, 64)
    for bias, is_shifted, most in ((20, False, 0.06), (400, True, 0.03)):
        rows, shift = normal(0, size.lengths[0], 3 * 64), np.zeros(64, np.float32)
        shift[[30, 63]] = bias, -bias
        rows[:, 64:128] -= shift
        options = {"key_shift": device.put(shift)} if is_shifted else {}
        assert _error(device, heads, rows, **options) < most, bias


def the_int8_cache_gives_the_same_bits_in_any_chunks_and_blocks(backend, size=FULL):
    device, half = Device(backend), size.lengths[0] // 2
    for heads in (_heads(*size.heads[0]), _heads(*size.heads[1], window=half)):
        rows = normal(0, size.lengths[0], heads.query_width + heads.kv_width)
        whole = convert(_attend(device, heads, rows), backend.dtype)
        for block_size in size.block_sizes:
            paged = Paged(device, heads, [rows], block_size, hostile=True)
            what = f"shuffled blocks of {block_size} among NaN, {heads}"
            assert_same_bits(paged.in_chunks((half, 1)), whole, what)


def in_the_int8_cache_a_nan_spoils_only_the_rows_that_see_it(backend, size=FULL):
    device, heads = Device(backend), _heads(1, 1, 16, window=3, soft_cap=5.0)
    rows = normal(0, 20, 48)
    clean = _attend(device, heads, rows)
    rows[2, 5], rows[6, 16], rows[12, 40] = np.inf, np.nan, -np.inf  # a query, a key and a value
    found, is_spoilt = _attend(device, heads, rows), np.isin(range(20), [2, 6, 7, 8, 12, 13, 14])
    assert_same_bits(found[~is_spoilt], clean[~is_spoilt], "rows that see no NaN")
    assert np.isnan(found[is_spoilt]).all(), "rows that see a NaN hid it"


def the_largest_int8_codes_overflow_no_sum(backend, size=FULL):
    """All scores are equal, so a whole segment has the largest weight and the largest values."""
    heads, rows = _heads(1, 1, 2), np.tile(floats([1, 0, -1, 0, 3, -3]), (256, 1))
    found = _attend(Device(backend), heads, rows, last=1)
    np.testing.assert_allclose(found, [[3, -3]], rtol=1e-6)


CASES = [
    the_int8_cache_gives_its_pinned_bits,
    the_int8_cache_is_near_float64,
    the_int8_cache_bears_keys_with_large_biases,
    the_int8_cache_gives_the_same_bits_in_any_chunks_and_blocks,
    in_the_int8_cache_a_nan_spoils_only_the_rows_that_see_it,
    the_largest_int8_codes_overflow_no_sum,
]
