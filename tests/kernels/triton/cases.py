"""Op cases for choices that only the Triton backend makes. A GPU runs them too, without pytest."""

import copy
from dataclasses import replace
from functools import partial
from unittest import mock

import numpy as np
import torch

from samebit.kernels.block_formats import FORMATS
from samebit.kernels.interface import Attention, Draws, Routing
from samebit.kernels.reference.backend import ReferenceBackend
from samebit.kernels.triton import gpu
from samebit.kernels.triton.backend import TritonBackend
from samebit.kernels.triton.batch import LONG_CONTEXT
from samebit.kernels.triton.choices import BLOCK
from samebit.kernels.triton.quantized import tiles_for
from samebit.kernels.triton.ranking import PART
from samebit.kernels.triton.softmax import SEGMENT
from samebit.kernels.triton.tiles import grouped_tiles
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
from tests.kernels.ops.quantized import quantized_matrix, random_blocks


def with_scratch(backend, scratch_bytes, communicator=None):
    device = copy.copy(backend.device)
    device.scratch_bytes = scratch_bytes
    return TritonBackend(backend.dtype, gpu_index=None, communicator=communicator, device=device)


def a_float32_sum_that_underflows_has_the_cpu_s_sign_in_every_tile(backend, size):
    def run(backend, depth, **tile):
        device = Device(backend)
        out, x = device.filled((1, 8), "float32"), device.put(np.full((1, depth), 1e-30, "f4"))
        backend.linear(out, x, device.matrix(np.full((8, depth), -1e-30, "f4")), **tile)
        return device.get(out)

    gpu = TritonBackend("float32", gpu_index=None, device=backend.device)
    for depth in (16, 32, 48, 128, 160):
        expected = run(ReferenceBackend("float32"), depth)
        assert np.signbit(expected).all() == (depth % 32 == 0)
        for tile in gpu.tiles:
            assert_same_bits(run(gpu, depth, tile=tile), expected, (depth, tile))


def every_matmul_tile_gives_the_same_bits(backend, size):
    """Through pointers, with K ending inside a tile, and on aligned buffers as a model has them."""

    def run(device, gated, width, depth, **tile):
        x, out = device.put(normal(0, 40, depth), device.dtype), device.put(normal(1, 40, width))
        matrix = device.matrix(normal(2, width * (1 + gated), depth) / depth**0.5, gated)
        options = dict(activation="silu", bias=device.put(normal(3, 2 * width))) if gated else {}
        device.backend.linear(out, x, matrix, scale=0.3, accumulate=True, **options, **tile)
        return device.get(out)

    for arguments in ((False, 40, 300), (True, 80, 272)):
        expected = assert_like_reference(backend, run, *arguments, what=arguments)
        for tile in backend.tiles:
            assert_same_bits(run(Device(backend), *arguments, tile=tile), expected, tile)


def row_tiles_in_several_bands_cover_every_row(backend, size):
    def run(device, **tile):
        out, x = device.filled((rows, 130), "float32"), device.put(normal(0, rows, 8), device.dtype)
        device.backend.linear(out, x, device.matrix(normal(1, 130, 8)), **tile)
        return device.get(out)

    tile = backend.tiles[-1]
    rows = 10 * tile.rows + 1
    expected = run(Device(ReferenceBackend(backend.dtype)))
    assert_close(run(Device(backend), tile=tile), expected, "bands")


def splitting_attention_changes_no_bit_whatever_the_scratch_holds(backend, size):
    length = 3 * SEGMENT.value + 2
    # A chunk across the last boundary, one row just past another, and one row in segment 0.
    chunks = [(0, length - 4, 4), (0, SEGMENT.value, 1), (0, 7, 1)]
    contents = normal(0, -(-length // 16), 1, 2, 16, 16)
    by_position = contents.transpose(0, 3, 2, 1, 4).reshape(-1, 16, 32)  # the reference's layout

    def run(backend, heads, **pieces):
        device = Device(backend)
        is_reference = isinstance(backend, ReferenceBackend)
        cache = device.put(by_position if is_reference else contents, dtype)
        table, out = device.put(ints([range(len(contents))])), device.filled((6, 32), dtype)
        q = device.put(normal(1, 6, 32))
        backend.attention(out, q, cache, table, device.batch(chunks), heads, **pieces)
        return device.get(out)

    dtype, plain = backend.dtype, Attention(2, 1, 16, scale=0.5)
    two_pieces = 2 * 4 * 6 * 2 * (16 + 4)
    for heads in (plain, replace(plain, window=SEGMENT.value + 3)):
        whole = run(backend, heads, num_pieces=0)
        assert_close(whole, run(ReferenceBackend(dtype), heads), "whole", LAST_PLACE[dtype])
        assert_same_bits(run(backend, heads), whole, "split")
        assert_same_bits(run(with_scratch(backend, two_pieces), heads), whole, "cramped")


def _in_every_quantized_tile(backend, format, stored, x):
    """Yields each tile, its product of `x` with those blocks, and the definition's."""

    def run(device, **tile):
        out = device.filled((len(x), len(stored)), "float32")
        matrix = quantized_matrix(device.backend, format, stored)
        device.backend.linear(out, device.put(x, device.dtype), matrix, **tile)
        return device.get(out)

    expected = run(Device(ReferenceBackend(backend.dtype, arithmetic=backend.arithmetic)))
    for tile in tiles_for(backend, quantized_matrix(backend, format, stored)):
        yield f"{format}, {tile}", run(Device(backend), tile=tile), expected


def quantized_tiles_and_slabs_give_the_bits_of_the_reference(backend, size):
    """The deepest tiles end in the middle of their second trip."""
    cramped = with_scratch(backend, 2 * 16 * 4 * 1280)  # holds 16 rows
    depths = dict(Q2_K=768, Q4_K=1280, INT4_128=1152, FP8_32=1056, IQ2_3BIT=768, NVFP4_SCALED=576)
    for format, depth in depths.items():
        stored, x = random_blocks(format, 20, depth), normal(0, 19, depth)
        for what, found, expected in _in_every_quantized_tile(cramped, format, stored, x):
            assert_same_bits(found, expected, what)


def the_padding_of_a_step_leaves_a_sum_of_minus_zero_alone(backend, size):
    """The first group's term is the least normal number, and the second nearly cancels it."""
    stored, x = np.zeros((1, 2), FORMATS["INT4_32"].dtype), np.full((1, 64), 127, np.float32)
    stored["codes"][..., 0], stored["scale"] = 1, floats([1, -1.001]) * 2.0**-126
    for what, found, _ in _in_every_quantized_tile(backend, "INT4_32", stored.view(np.uint8), x):
        assert_same_bits(found, floats([[-0.0]]), what)


def a_nan_among_fp8_codes_spoils_only_its_own_column(backend, size):
    stored = random_blocks("FP8_32", 3, 64)
    stored.view(FORMATS["FP8_32"].dtype)["codes"][1, 1, 5] = 0xFF
    what, found, expected = next(
        _in_every_quantized_tile(backend, "FP8_32", stored, normal(0, 1, 64))
    )
    assert np.isnan(found[0, 1]), what
    assert_same_bits(found[:, ::2], expected[:, ::2], what)


def grouped_tiles_and_slabs_give_the_bits_of_linear(backend, size):
    """Matrix 2 has several tiles of rows, and a cramped backend takes several slabs."""
    device, ids = Device(backend), np.stack([np.full(40, 2), np.arange(40) % 2], axis=1)
    x, choices = device.put(normal(0, 40, 64), device.dtype), device.put(floats(ids))
    dense = [device.matrix(normal(i, 160, 64) / 8, gated=True) for i in range(3)]
    blocks = [random_blocks("Q4_1", 160, 64, seed=i) for i in range(3)]
    packed = [quantized_matrix(backend, "Q4_1", stored, True) for stored in blocks]
    for matrices, tiles, room in (
        (dense, grouped_tiles(backend.tiles), 512),
        (packed, tiles_for(backend, packed[0]), 16384),
    ):
        alone = device.filled((3, 40, 80), "float32")
        for own, matrix in zip(alone, matrices, strict=True):
            backend.linear(own, x, matrix, activation="silu")
        expected = device.get(alone)[ids, np.arange(40)[:, None]].reshape(40, 160)
        group, cramped = backend.matrix_group(matrices), with_scratch(backend, room)
        for runner, tile in [(cramped, None), *((backend, tile) for tile in tiles)]:
            out = device.filled((40, 160), "float32")
            runner.grouped_linear(out, x, group, choices, activation="silu", tile=tile)
            assert_same_bits(device.get(out), expected, tile or "slabs")


def one_graph_serves_any_choice_of_experts(backend, size):
    """Matrix i multiplies by i + 1. The most rows have more choices than are sorted at once."""
    device, most = Device(backend), BLOCK.value // 2 + 9
    group = backend.matrix_group([device.matrix(floats([[i + 1]])) for i in range(3)])
    values = floats(np.arange(most)[:, None] % 50)
    x, batch = device.put(values, device.dtype), backend.batch(1, most)
    ids, out = (device.filled((most, 2), "float32") for _ in range(2))
    program = backend.record(lambda: backend.grouped_linear(out, x, group, ids, batch.rows))
    for count, chosen in ((most - 1, np.ones(2 * most)), (most, np.arange(2 * most) % 7 % 3)):
        backend.upload(ids, chosen := floats(chosen).reshape(most, 2))
        set_chunks(batch, [(0, 0, count)])
        program()
        expected = np.where(np.arange(most)[:, None] < count, values * (chosen + 1), -77)
        assert_same_bits(device.get(out), expected, f"{count} rows")


def a_layer_sorts_its_choices_once_and_a_small_step_not_at_all(backend, size):
    """Matrix i multiplies by i + 1. Matrix 5 has more rows than a tile. Some ids are invalid."""
    device, launched = Device(with_scratch(backend, 1 << 20)), []
    own, launch = device.backend, device.backend.device.launch
    own.device.launch = lambda *call: (launched.append(call[0].__name__), launch(*call))
    group = own.matrix_group([device.matrix(floats([[i + 1]])) for i in range(6)] * 11)
    for count, num_sorts in ((22, 0), (40, 1)):
        chosen = floats([[5, (5, 5, -1, 2, 66)[row % 5]] for row in range(count)])
        values = floats(np.arange(count)[:, None])
        x, ids = device.put(values, device.dtype), device.put(chosen)
        outs = device.filled((2, count, 2), "float32")
        launched.clear()
        own.record(partial(_each, own.grouped_linear, outs, x, group, ids))()
        assert launched.count("_sort_choices") == 2 * num_sorts, "once to run, once to capture"
        expected = np.where((chosen >= 0) & (chosen < 66), values * (chosen + 1), -77)
        assert_same_bits(device.get(outs), np.stack([expected] * 2), f"{count} rows")


def _each(op, outs, *arguments):
    for out in outs:
        op(out, *arguments)


def merged_ops_take_one_launch_and_give_the_bits_of_the_reference(backend, size):
    """Six of seven rows are live, so the second program of the routing has a row to spare."""

    def run(device, width, experts, routing, kind, has_vectors):
        own, rows, k = device.backend, device.batch([(0, 0, 6)], 7).rows, routing.top_k
        x, parts = device.put(normal(0, 7, width)), device.put(normal(1, 7, k * width))
        first, second = (device.filled((7, width), device.dtype) for _ in range(2))
        logits, chosen = device.filled((7, experts), "float32"), device.put(normal(2, 7, 2 * k))
        router = device.matrix(normal(3, experts, width) / width**0.5)
        shift, bias, scales = device.put(normal(4, 3, experts)) if has_vectors else [None] * 3
        norm, ids, weights = device.norm(kind, width, has_vectors), chosen[:, :k], chosen[:, k:]
        calls = [
            partial(own.combine, x, parts, weights, rows, scale=0.3, accumulate=has_vectors),
            partial(own.norm, first, x, norm, rows),
            partial(own.norm, second, x, norm, rows),
            partial(own.linear, logits, second, router, rows, bias=shift),
            partial(own.route, ids, weights, logits, routing, rows, bias=bias, scales=scales),
        ]
        for call in own.merge(calls):
            call()
        return [device.get(buffer) for buffer in (x, first, second, logits, chosen)]

    device, launched = Device(with_scratch(backend, 1 << 20)), []
    launch = device.backend.device.launch
    device.backend.device.launch = lambda *call: (launched.append(call[0]), launch(*call))
    reference = Device(ReferenceBackend(backend.dtype, arithmetic=backend.arithmetic))
    for variant in (
        (160, 128, Routing(8), "rms", False),
        (72, 18, Routing(5, "sigmoid", scale=2.5, groups=6, top_groups=2), "layer", True),
    ):
        launched.clear()
        for found, expected in zip(run(device, *variant), run(reference, *variant), strict=True):
            assert_same_bits(found, expected, variant)
        assert len(launched) == (4 if backend.dtype == "float32" else 2)


def a_convolution_may_reach_past_a_tile_and_write_one_state_from_every_row(backend, size):
    def run(device, num_taps):
        x, taps = device.put(normal(0, 40, 3)), device.put(normal(1, num_taps, 3) / 4)
        out, states = device.filled((40, 3), "float32"), device.put(normal(2, 1, 3 * num_taps - 3))
        routes, batch = device.put(ints([[0, 0]] * 40)), device.batch([(0, 9, 40)])
        device.backend.causal_conv(out, x, taps, states, routes, batch)
        return device.get(out), device.get(states)

    for num_taps in (4, 18):
        assert_like_reference(backend, run, num_taps, what=f"{num_taps} taps")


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
    # Rows of each batch, and how often Python runs: to run and capture, or not at all.
    steps = [(5, 1, 2), (8, 1, 0), (7, 0, 2), (6, 1, 0), (5, 0, 0), (513, 1, 2), (600, 1, 0)]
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


def a_warm_up_changes_nothing_and_leaves_a_graph_for_every_bucket(backend, size):
    device, heads, python_runs = Device(backend), Attention(2, 1, 16, scale=0.5), []
    batch, (cache,) = backend.batch(2, 6), backend.kv_caches(1, 1, 16, heads)
    x, matrix = device.put(normal(0, 6, 16), device.dtype), device.matrix(normal(1, 64, 16))
    qkv, table = device.put(normal(2, 6, 64)), device.put(ints([[0]]))
    out = device.filled((6, 32), device.dtype)

    def body():
        python_runs.append(None)
        backend.linear(qkv, x, matrix, batch.rows)
        backend.store_kv(qkv, cache, table, batch, heads)
        backend.attention(out, qkv[:, :32], cache, table, batch, heads)

    program, before = backend.record(body), [device.get(buffer) for buffer in (qkv, cache, out)]
    set_chunks(batch, [(0, 0, 3)])
    backend.warm_up(program)
    for buffer, expected in zip((qkv, cache, out), before, strict=True):
        assert_same_bits(device.get(buffer), expected, "after a warm-up")
    python_runs.clear()
    for count in range(1, 7):
        set_chunks(batch, [(0, 0, count)])
        program()
    assert not python_runs, f"{len(python_runs)} runs of Python after a warm-up"
    replayed = device.get(out)
    body()
    assert_same_bits(replayed, device.get(out), "a graph from the warm-up")


def downloads_keep_their_values_when_more_are_in_flight_than_may_be_pinned(backend, size):
    x, waits = backend.zeros((1000,), "int32"), []
    with mock.patch.object(gpu, "STAGING_BYTES", 2 * x.nbytes):
        for value in range(6):
            backend.upload(x, ints([value] * 1000))
            waits.append(backend.download(x))
    assert sum(getattr(wait, "pinned_bytes", 0) for wait in waits) <= 2 * x.nbytes
    assert [set(wait().tolist()) for wait in waits] == [{value} for value in range(6)]


class Echo:
    """Every other rank sends what this one sent."""

    rank, size, capturable, calls = 1, 4, False, 0

    def all_gather(self, out, part):
        self.calls += 1
        out[:] = part.clone()


def a_matmul_packs_its_shard_for_the_gather_that_follows(backend, size):
    device, launched = Device(with_scratch(backend, 1 << 20, Echo())), []
    sharded, launch = device.backend, device.backend.device.launch
    sharded.device.launch = lambda *call: (launched.append(call[0]), launch(*call))
    x, matrix = device.put(normal(0, 5, 16), device.dtype), device.matrix(normal(1, 20, 16))
    columns = [(start, start + 20) for start in range(0, 80, 20)]
    for spoil, num_launches in ((False, 2), (True, 3)):
        out = device.put(normal(2, 5, 80))
        launched.clear()
        sharded.linear(out[:, 20:40], x, matrix, accumulate=True)
        if spoil:
            sharded.upload(out[:, 20:40], normal(3, 5, 20))
        sharded.all_gather(out, columns)
        gathered = device.get(out)
        assert_same_bits(gathered, np.tile(gathered[:, 20:40], 4), f"gathered, spoilt {spoil}")
        assert len(launched) == num_launches


def one_row_in_equal_shards_is_gathered_in_place(backend, size):
    device, values = Device(with_scratch(backend, 1 << 20, Echo())), normal(0, 2, 32)
    device.backend.device.launch = None  # so a launch would raise
    x, columns = device.put(values), [(start, start + 8) for start in range(0, 32, 8)]
    device.backend.all_gather(x[:1], columns)
    values[0] = np.tile(values[0, 8:16], 4)
    assert_same_bits(device.get(x), values, "gathered")


def a_gather_larger_than_the_scratch_goes_in_slabs(backend, size):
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
    a_float32_sum_that_underflows_has_the_cpu_s_sign_in_every_tile,
    every_matmul_tile_gives_the_same_bits,
    row_tiles_in_several_bands_cover_every_row,
    splitting_attention_changes_no_bit_whatever_the_scratch_holds,
    quantized_tiles_and_slabs_give_the_bits_of_the_reference,
    the_padding_of_a_step_leaves_a_sum_of_minus_zero_alone,
    a_nan_among_fp8_codes_spoils_only_its_own_column,
    grouped_tiles_and_slabs_give_the_bits_of_linear,
    a_layer_sorts_its_choices_once_and_a_small_step_not_at_all,
    one_graph_serves_any_choice_of_experts,
    merged_ops_take_one_launch_and_give_the_bits_of_the_reference,
    a_convolution_may_reach_past_a_tile_and_write_one_state_from_every_row,
    a_program_finds_its_chunk_among_hundreds,
    a_pool_may_hold_more_elements_than_an_int32_counts,
    cuts_within_and_beyond_the_shortlist_are_exact,
    best_tokens_and_ranks_cross_the_parts_of_a_row,
    a_graph_serves_its_whole_bucket_and_each_call_counts_once,
    a_warm_up_changes_nothing_and_leaves_a_graph_for_every_bucket,
    downloads_keep_their_values_when_more_are_in_flight_than_may_be_pinned,
    a_matmul_packs_its_shard_for_the_gather_that_follows,
    one_row_in_equal_shards_is_gathered_in_place,
    a_gather_larger_than_the_scratch_goes_in_slabs,
]
