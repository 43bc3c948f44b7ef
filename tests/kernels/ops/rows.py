"""Memory, the ops that move rows, norms, and recorded programs."""

import itertools

import numpy as np

from samebit.kernels.dtypes import convert
from samebit.kernels.interface import Attention
from tests.kernels.ops.attention import rotary_table
from tests.kernels.ops.harness import (
    FULL,
    Device,
    assert_like_reference,
    assert_same_bits,
    floats,
    ints,
    normal,
    out_dtypes,
    set_chunks,
)


def transfers_are_snapshots(backend, size=FULL):
    device, values = Device(backend), normal(0, 5, 9)
    buffer = backend.zeros((5, 9), "float32")
    before = backend.download(buffer)
    scratch = values.copy()
    backend.upload(buffer, scratch)
    scratch[:] = 0
    after = backend.download(buffer)
    backend.upload(buffer[1:3], values[3:5])
    assert_same_bits(before(), np.zeros_like(values), "download before an upload")
    assert_same_bits(after(), values, "download after an upload")
    assert_same_bits(device.get(buffer[1:3, 2:7]), values[3:5, 2:7], "views")


def lookup_follows_the_batch(backend, size=FULL):
    def run(device):
        table = device.put(np.arange(4 * 40, dtype=np.int32).reshape(4, 40))
        batch, out = (
            device.batch([(2, 5, 19), (0, 39, 1), (3, 0, 2)], 30),
            device.filled(30, "int32"),
        )
        device.backend.lookup(out, table, batch)
        return device.get(out), device.get(batch.positions)[:22]

    assert_like_reference(backend, run, what="lookup")


def embed_copies_or_adds_the_rows_it_has(backend, size=FULL):
    def run(device, width, first_id, accumulate):
        out, table = device.put(normal(1, 9, width)), device.matrix(normal(2, 70, width))
        ids = device.put(ints([0, 69, 70, 29, 30, 99, 100, -1, 31]))
        rows = device.batch([(0, 0, 8)], 9).rows
        device.backend.embed(out, table, ids, rows, first_id=first_id, accumulate=accumulate)
        return device.get(out)

    for variant in itertools.product(size.widths, (0, 30), (False, True)):
        assert_like_reference(backend, run, *variant, what=f"embed {variant}", exact=True)


def take_part_picks_the_owners_columns(backend, size=FULL):
    def run(device, width):
        out, parts = device.filled((5, width), "float32"), device.put(normal(3, 5, 3 * width))
        device.backend.take_part(out, parts, device.put(ints([0, 9, 10, 29, -1])), 10)
        return device.get(out)

    for width in size.widths:
        assert_like_reference(backend, run, width, what=f"take_part {width}", exact=True)


def take_columns_puts_ranges_side_by_side(backend, size=FULL):
    device, values = Device(backend), normal(3, 5, 320)
    x, rows = device.put(values), device.batch([(0, 0, 4)], 5).rows
    for columns in ([(16, 320), (0, 16)], [(7, 9), (4, 4), (0, 8)]):
        expected = np.hstack([values[:, start:end] for start, end in columns])
        out, expected[4] = device.filled(expected.shape, "float32"), -77
        backend.take_columns(out, x, columns, rows)
        assert_same_bits(device.get(out), expected, columns)


def copy_rows_gathers_and_rounds_to_nearest_even(backend, size=FULL):
    # Halfway between neighbours, for bfloat16 and then float16, below an even and an odd one.
    ties = floats([1 + 2**-8, 1 + 3 * 2**-8, 1 + 2**-11, 1 + 3 * 2**-11, -0.0, np.inf, 7e4])

    def run(device, width, source, target, index):
        values = normal(4, 6, width)
        values[0, : len(ties)] = ties[:width]
        out = device.filled((4, width + 3), target)
        index = None if index is None else device.put(ints(index))
        device.backend.copy_rows(out[:, 1 : width + 1], device.put(values, source), index=index)
        return device.get(out)

    dtype = backend.dtype
    pairs = sorted({("float32", "float32"), ("float32", dtype), (dtype, dtype)})
    for width, pair, index in itertools.product(size.widths, pairs, (None, [5, 0, 0, 2])):
        what = f"copy_rows {width} {pair} {index}"
        assert_like_reference(backend, run, width, *pair, index, what=what, exact=True)


def columns_of_ids_may_be_copied(backend, size=FULL):
    def run(device):
        out, ids = device.filled((3, 4), "int32"), device.put(ints([[5], [-1], [2**31 - 1], [0]]))
        device.backend.copy_rows(out[:, 2:3], ids, index=device.put(ints([2, 1, 0])))
        return device.get(out)

    assert_like_reference(backend, run, what="copy_rows of int32")


def _norm(device, x, kind, bias, out_dtype):
    source = device.put(x)
    out = source if out_dtype == "in place" else device.filled(x.shape, out_dtype)
    device.backend.norm(out, source, device.norm(kind, x.shape[1], bias))
    return device.get(out)


def norm_matches_float64(backend, size=FULL):
    kinds = (("rms", False), ("layer", True), ("layer", False))
    for width, kind, out in itertools.product(
        size.widths, kinds, [*out_dtypes(backend), "in place"]
    ):
        x = normal(5, 5, width) * floats([[1], [300], [1e-3], [0], [1]])
        x[4] += 20  # the variance is lost if it is taken as a difference of squares
        what = f"norm {width} {kind} {out}"
        assert_like_reference(backend, _norm, x, *kind, out, what=what, tolerance=5e-5)


def norm_gives_a_row_the_same_bits_in_any_batch(backend, size=FULL):
    device, x = Device(backend), normal(6, max(size.row_counts), size.widths[-1])
    for kind in ("rms", "layer"):
        whole = _norm(device, x, kind, kind == "layer", "float32")
        for count in size.row_counts[::2]:
            part = _norm(device, x[-count:], kind, kind == "layer", "float32")
            assert_same_bits(part, whole[-count:], f"{kind} norm of {count} rows")


def all_gather_with_one_rank_does_nothing(backend, size=FULL):
    device, values = Device(backend), normal(7, 3, 10)
    x = device.put(values)
    backend.all_gather(x, [(0, 10)])
    assert_same_bits(device.get(x), values, "all_gather")


class _Layer:
    """A whole decoder layer on fixed buffers, as a model would record it."""

    heads = Attention(4, 2, 16, 0.25)

    def __init__(self, device, max_rows, record):
        backend, self.device = device.backend, device
        blocks = -(-max_rows * 2 // 16)
        tokens = np.random.default_rng(8).integers(0, 50, (3, max_rows * 2), np.int32)
        tokens = device.put(tokens)
        table = device.put(np.arange(3 * blocks, dtype=np.int32).reshape(3, blocks))
        (cache,) = backend.kv_caches(1, 3 * blocks, 16, self.heads)
        rotary, norm = device.put(rotary_table(max_rows * 2, 16)), device.norm("rms", 64)
        words, project = device.matrix(normal(9, 50, 64)), device.matrix(normal(10, 128, 64) / 8)
        up = device.matrix(normal(11, 80, 64) / 8, gated=True)
        self.down = device.matrix(normal(12, 64, 40) / 6)
        self.batch = batch = backend.batch(3, max_rows)
        ids = backend.zeros((max_rows,), "int32")
        self.hidden, qkv = (backend.zeros((max_rows, width), "float32") for width in (64, 128))
        x, inner = (backend.zeros((max_rows, width), backend.dtype) for width in (64, 40))

        def body():
            backend.lookup(ids, tokens, batch)
            backend.embed(self.hidden, words, ids, batch.rows)
            backend.norm(x, self.hidden, norm, batch.rows)
            backend.linear(qkv, x, project, batch.rows)
            backend.store_kv(qkv, cache, table, batch, self.heads, rotary=rotary)
            backend.attention(x, qkv[:, :64], cache, table, batch, self.heads)
            backend.linear(inner, x, up, batch.rows, activation="silu")
            backend.linear(self.hidden, inner, self.down, batch.rows, accumulate=True)

        set_chunks(batch, [])
        self.run = backend.record(body) if record else body

    def step(self, chunks):
        self.device.backend.upload(self.hidden, np.full(self.hidden.shape, -77, np.float32))
        set_chunks(self.batch, chunks)
        self.run()
        return self.device.get(self.hidden)


def a_recorded_program_equals_direct_calls_as_rows_and_weights_change(backend, size=FULL):
    length = size.lengths[0]
    direct, recorded = (_Layer(Device(backend), length + 4, record) for record in (False, True))
    steps = [
        [(1, 0, length), (0, 0, 3)],
        [(1, length, 1)],
        [(0, 3, 1), (1, length + 1, 1), (2, 0, 1)],
        [],
        [(2, 1, 9), (0, 4, 1)],
        [(0, 5, 1)],
    ]
    for chunks in steps:
        count, result = sum(count for *_, count in chunks), recorded.step(chunks)
        assert_same_bits(result, direct.step(chunks), f"recorded step {chunks}")
        assert (result[:count] != -77).all(), f"step {chunks} left rows unwritten"
        assert (result[count:] == -77).all(), f"step {chunks} wrote past its rows"
    for layer in (direct, recorded):
        backend.write_matrix(layer.down, 0, convert(normal(13, 64, 40), backend.dtype))
    updated = recorded.step(steps[-1])
    assert (updated[0] != result[0]).any(), "the recorded program kept the old weights"
    assert_same_bits(updated, direct.step(steps[-1]), "recorded step after new weights")


def self_check_passes(backend, size=FULL):
    backend.self_check()


CASES = [
    transfers_are_snapshots,
    lookup_follows_the_batch,
    embed_copies_or_adds_the_rows_it_has,
    take_part_picks_the_owners_columns,
    take_columns_puts_ranges_side_by_side,
    copy_rows_gathers_and_rounds_to_nearest_even,
    columns_of_ids_may_be_copied,
    norm_matches_float64,
    norm_gives_a_row_the_same_bits_in_any_batch,
    all_gather_with_one_rank_does_nothing,
    a_recorded_program_equals_direct_calls_as_rows_and_weights_change,
    self_check_passes,
]
