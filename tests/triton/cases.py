"""Op cases for choices that only the Triton backend makes. A GPU runs them too, without pytest."""

import copy
from dataclasses import replace

import numpy as np
import torch

from samebit.kernels.interface import Attention, Draws
from samebit.kernels.reference import ReferenceBackend
from samebit.kernels.triton.attention import SEGMENT
from samebit.kernels.triton.backend import TritonBackend
from samebit.kernels.triton.batch import LONG_CONTEXT
from samebit.kernels.triton.ranking import PART
from samebit.kernels.triton.tiles import Plan
from tests.kernels.ops.harness import (
    LAST_PLACE,
    Device,
    assert_close,
    assert_like_reference,
    assert_same_bits,
    floats,
    ints,
    normal,
    set_chunks,
)


def with_scratch(backend, scratch_bytes, communicator=None):
    device = copy.copy(backend.device)
    device.scratch_bytes = scratch_bytes
    return TritonBackend(backend.dtype, gpu_index=None, communicator=communicator, device=device)


def every_matmul_plan_gives_the_same_bits(backend, size):
    """Three segments where the table has them, the last one short and ending inside a K tile."""
    depth = 3100 if backend.tiles.max_segments > 1 else 200

    def run(device, gated, **plan):
        x, out = device.put(normal(0, 70, depth), device.dtype), device.put(normal(1, 70, 72))
        matrix = device.matrix(normal(2, 144 if gated else 72, depth) / depth**0.5, gated)
        options = dict(activation="silu", bias=device.put(normal(3, 144))) if gated else {}
        device.backend.linear(out, x, matrix, accumulate=not gated, **options, **plan)
        return device.get(out)

    splits = (False, True) if backend.tiles.segments(depth)[0] > 1 else (False,)
    assert len(splits) == 2 or backend.tiles.max_segments == 1
    for gated in (False, True):
        expected = assert_like_reference(backend, run, gated, what=f"gated={gated}")
        for plan in (Plan(tile, split) for tile in backend.tiles.tiles for split in splits):
            assert_same_bits(run(Device(backend), gated, plan=plan), expected, str(plan))


def row_tiles_in_several_bands_cover_every_row(backend, size):
    def run(device, **plan):
        out, x = device.filled((rows, 130), "float32"), device.put(normal(0, rows, 8), device.dtype)
        device.backend.linear(out, x, device.matrix(normal(1, 130, 8)), **plan)
        return device.get(out)

    tile = backend.tiles.tiles[-1]
    rows = 10 * tile.rows + 1
    expected = run(Device(ReferenceBackend(backend.dtype)))
    assert_close(run(Device(backend), plan=Plan(tile, split=False)), expected, "bands")


def splitting_attention_changes_no_bit_whatever_the_scratch_holds(backend, size):
    length = 3 * SEGMENT.value + 2
    # A chunk across the last boundary, one row just past another, and one row in segment 0.
    chunks = [(0, length - 4, 4), (0, SEGMENT.value, 1), (0, 7, 1)]
    contents = normal(0, -(-length // 16), 1, 2, 16, 16)

    def run(backend, heads, **split):
        device = Device(backend)
        is_reference = isinstance(backend, ReferenceBackend)
        cache = device.put(contents.transpose(0, 3, 2, 1, 4) if is_reference else contents, dtype)
        table, out = device.put(ints([range(len(contents))])), device.filled((6, 32), dtype)
        q = device.put(normal(1, 6, 32))
        backend.attention(out, q, cache, table, device.batch(chunks), heads, **split)
        return device.get(out)

    dtype, plain = backend.dtype, Attention(2, 1, 16, scale=0.5)
    two_pieces = 2 * 4 * 6 * 2 * (16 + 4)
    for heads in (plain, replace(plain, window=SEGMENT.value + 3)):
        whole = run(backend, heads, split=False)
        assert_close(whole, run(ReferenceBackend(dtype), heads), "whole", LAST_PLACE[dtype])
        assert_same_bits(run(backend, heads, split=True), whole, "split")
        assert_same_bits(
            run(with_scratch(backend, two_pieces), heads, split=True), whole, "cramped"
        )


def a_program_finds_its_chunk_among_hundreds(backend, size):
    """A sequence of one token attends to nothing else, so it gets its own value back."""
    device, count = Device(backend), 260
    qkv, out = (
        device.put(normal(0, count, 48), device.dtype),
        device.filled((count, 16), device.dtype),
    )
    batch = device.batch([(slot, 0, 1) for slot in range(count)])
    backend.encoder_attention(out, qkv, batch, Attention(1, 1, 16, scale=1.0))
    assert_same_bits(device.get(out), device.get(qkv[:, 32:]), "values")


def a_pool_may_hold_more_elements_than_an_int32_counts(backend, size):
    device, heads = Device(backend), Attention(2, 1, 16, scale=0.5)
    (small,) = backend.kv_caches(1, 1, 16, heads)
    last = 2**31 // small.numel() + 1
    # Not zeroed, so that on the host it costs only the pages that are touched.
    large = torch.empty((last + 1, *small.shape[1:]), dtype=small.dtype, device=small.device)
    batch, results = device.batch([(0, 0, 5)]), []
    for cache, block in ((small, 0), (large, last)):
        qkv, out = device.put(normal(0, 5, 64)), device.filled((5, 32), device.dtype)
        table = device.put(ints([[block]]))
        backend.store_kv(qkv, cache, table, batch, heads)
        backend.attention(out, qkv[:, :32], cache, table, batch, heads)
        results.append((device.get(out), device.get(cache[block, 0, :, :5])))
    for high, low in zip(*results, strict=True):
        assert_same_bits(high, low, "the last block")


def cuts_within_and_beyond_the_shortlist_are_exact(backend, size):
    """The list holds an eighth of this vocabulary, which spans three programs."""
    vocab = 2 * PART.value + 77
    # Spread of the logits, top-k, top-p, min-p.
    rows = [(4, 40, 1, 0), (4, 0, 0.9, 0), (4, 3000, 0.5, 0), (0.1, 5, 0.7, 0), (1, 0, 0.8, 0.01)]
    spreads, top_ks, top_ps, min_ps = zip(*rows, strict=True)
    # Rounding makes ties, which the cut must fall between.
    values = np.round(normal(0, len(rows), vocab) * 64) / 64 * floats(spreads)[:, None]

    def run(device):
        logits, out = device.put(values), device.filled((len(rows),), "int32")
        numbers, ones = ints(range(len(rows))), floats([1] * len(rows))
        filters = (ints(top_ks), floats(top_ps), floats(min_ps))
        draws = Draws(
            numbers, ones, *filters, numbers.astype(np.uint64), numbers, numbers, ones > 0
        )
        device.backend.sample(out, logits, draws)
        kept = device.get(logits)
        assert np.isfinite(kept[numbers, device.get(out)]).all()
        return kept

    kept = np.isfinite(assert_like_reference(backend, run, what="filters", exact=True)).sum(1)
    assert kept.min() < vocab / 8 < kept.max()


def best_tokens_and_ranks_cross_the_parts_of_a_row(backend, size):
    vocab = 4 * PART.value + 5
    values = np.round(normal(0, 2, vocab) * 4) / 4
    values[1, : PART.value] = -np.inf

    def run(device):
        ids = device.put(ints([[vocab - 1, 3, *[0] * 12]] * 2))
        scores, ranks = device.filled((2, 14), "float32"), device.filled((2, 14), "int32")
        options = dict(num_given=2, num_top=ints([12, 12]), normalize=np.array([True, True]))
        device.backend.logprobs(ids, scores, ranks, device.put(values), ints([0, 1]), **options)
        return device.get(ids), device.get(scores), device.get(ranks)

    ids, _, _ = assert_like_reference(backend, run, what="logprobs")
    assert len(set(ids[0, 2:] // PART.value)) > 2


def a_graph_serves_its_whole_bucket_and_each_call_counts_once(backend, size):
    device = Device(backend)
    first, second = backend.batch(8, 600), backend.batch(8, 600)
    table, ids = device.matrix(np.ones((1, 4), np.float32)), device.put(ints([0] * 600))
    sums, expected = device.put(np.zeros((600, 8), np.float32)), np.zeros((600, 8), np.float32)
    python_runs = []

    def body():
        python_runs.append(None)
        backend.embed(sums[:, :4], table, ids, first.rows, accumulate=True)
        backend.embed(sums[:, 4:], table, ids, second.rows, accumulate=True)

    program = backend.record(body)
    # Rows of each batch, and how often Python runs: to run and capture, not at all, or only to run.
    steps = [(5, 1, 2), (8, 1, 0), (7, 0, 2), (6, 1, 0), (5, 0, 0), (513, 1, 1), (513, 1, 1)]
    long_steps = [(LONG_CONTEXT, 5, 1, 2), (2 * LONG_CONTEXT, 6, 1, 0)]
    for start, one, other, runs in [(0, *step) for step in steps] + long_steps:
        set_chunks(first, [(0, start, one)])
        set_chunks(second, [(0, 0, other)] * bool(other))
        python_runs.clear()
        program()
        expected[:one, :4] += 1
        expected[:other, 4:] += 1
        assert len(python_runs) == runs, f"{one} and {other} rows: {len(python_runs)} runs"
        assert_same_bits(device.get(sums), expected, f"{one} and {other} rows")


def a_gather_larger_than_the_scratch_goes_in_slabs(backend, size):
    class Echo:
        """Every other rank sends what this one sent."""

        rank, size, capturable, calls = 1, 4, False, 0

        def all_gather(self, out, part):
            self.calls += 1
            out[:] = part

    group = Echo()
    device = Device(with_scratch(backend, 5 * 3 * 32 * 4, group))
    values = normal(0, 9, 40)
    x, batch = device.put(values), device.batch([(0, 0, 7)], max_rows=9)
    columns = [(0, 5), (5, 25), (25, 25), (25, 40)]
    program = device.backend.record(lambda: device.backend.all_gather(x, columns, batch.rows))
    program()
    program()
    values[:7, :5], values[:7, 25:] = values[:7, 5:10], values[:7, 5:20]
    assert_same_bits(device.get(x), values, "gathered")
    assert group.calls == 6, "three slabs a call, and no graph around this communicator"


CASES = [
    every_matmul_plan_gives_the_same_bits,
    row_tiles_in_several_bands_cover_every_row,
    splitting_attention_changes_no_bit_whatever_the_scratch_holds,
    a_program_finds_its_chunk_among_hundreds,
    a_pool_may_hold_more_elements_than_an_int32_counts,
    cuts_within_and_beyond_the_shortlist_are_exact,
    best_tokens_and_ranks_cross_the_parts_of_a_row,
    a_graph_serves_its_whole_bucket_and_each_call_counts_once,
    a_gather_larger_than_the_scratch_goes_in_slabs,
]
