"""The KV cache, causal attention and encoder attention."""

import itertools
from dataclasses import replace

import numpy as np

from samebit.kernels.dtypes import convert
from samebit.kernels.interface import MAX_HEAD_DIM, Attention
from tests.kernels.ops.float64 import widen
from tests.kernels.ops.harness import (
    FULL,
    LAST_PLACE,
    Device,
    assert_like_reference,
    assert_same_bits,
    normal,
)


def rotary_table(num_positions, head_dim):
    frequencies = 10000.0 ** (-np.arange(0, head_dim, 2) / head_dim)
    angles = np.outer(np.arange(num_positions), frequencies)
    return np.hstack([np.cos(angles), np.sin(angles)]).astype(np.float32)


def _heads(shape, **options):
    # Scores with a spread of 2 favour a few keys, so that a wrong or missing key shows.
    return Attention(*shape, scale=2 / shape[2] ** 0.5, **options)


def _tolerance(backend):
    """A backend may also round queries and probabilities to the model dtype."""
    return 2 * LAST_PLACE[backend.dtype]


def _sequences(heads, lengths):
    width = heads.query_width + heads.kv_width
    return [normal(slot, length, width) for slot, length in enumerate(lengths)]


def _whole(sequences):
    return [(slot, 0, len(rows)) for slot, rows in enumerate(sequences)]


class Paged:
    """Sequences of `qkv` rows, sequence i in slot i of a fresh cache."""

    def __init__(
        self, device, heads, sequences, block_size=16, *, hostile=False, sinks=None, **transforms
    ):
        """A hostile cache starts full of NaN, has shuffled blocks, and wild ids after them."""
        self.device, self.heads, self.sequences = device, heads, sequences
        self.transforms = transforms
        self.options = {} if sinks is None else {"sinks": device.put(sinks)}
        needs = [-(-len(rows) // block_size) for rows in sequences]
        blocks = np.arange(sum(needs) + 1, dtype=np.int32)
        self.cache = device.backend.kv_caches(2, len(blocks), block_size, heads)[1]
        table = np.zeros((len(sequences), max(needs) + 2), np.int32)
        if hostile:
            self.table = device.put(blocks[None])
            nans = np.full((len(blocks) * block_size, sequences[0].shape[1]), np.nan, np.float32)
            self._store(nans, [(0, 0, len(nans))], {})
            blocks = np.random.default_rng(0).permutation(blocks)
            table[:, ::2], table[:, 1::2] = 2**30, -1
        for slot, end in enumerate(itertools.accumulate(needs)):
            table[slot, : needs[slot]] = blocks[end - needs[slot] : end]
        self.table = device.put(table)

    def _store(self, rows, chunks, transforms):
        qkv, batch = self.device.put(rows), self.device.batch(chunks)
        self.device.backend.store_kv(qkv, self.cache, self.table, batch, self.heads, **transforms)
        return qkv[:, : self.heads.query_width], batch

    def store(self, chunks):
        rows = [self.sequences[slot][start : start + count] for slot, start, count in chunks]
        return self._store(np.concatenate(rows), chunks, self.transforms)

    def step(self, chunks, dtype=None):
        queries, batch = self.store(chunks)
        device, heads, dtype = self.device, self.heads, dtype or self.device.dtype
        out = device.filled((queries.shape[0], heads.num_heads * heads.head_dim), dtype)
        device.backend.attention(out, queries, self.cache, self.table, batch, heads, **self.options)
        return device.get(out)

    def in_chunks(self, chunk_sizes):
        """The rows of `step(whole sequences)`, from steps that take the given sizes in turn."""
        done, results = [0] * len(self.sequences), [[] for _ in self.sequences]
        for limit in itertools.cycle(chunk_sizes):
            left = [(slot, len(rows) - done[slot]) for slot, rows in enumerate(self.sequences)]
            chunks = [(slot, done[slot], min(limit, count)) for slot, count in left[::-1] if count]
            if not chunks:
                break
            out = self.step(chunks)
            for slot, _, count in chunks:
                results[slot].append(out[:count])
                out, done[slot] = out[count:], done[slot] + count
        return np.concatenate([part for parts in results for part in parts])


def _attend(device, heads, sequences, *arguments, **options):
    return Paged(device, heads, sequences, *arguments, **options).step(_whole(sequences))


def _transforms(device, heads, length, kind):
    transforms = {"rotary": device.put(rotary_table(length, heads.head_dim))}
    if kind is not None:
        for seed, name in enumerate(("q_norm", "k_norm")):
            transforms[name] = device.norm(kind, heads.head_dim, kind == "layer", seed)
    return transforms


def attention_into_float32_leaves_out_only_the_last_rounding(backend, size=FULL):
    heads = _heads(size.heads[0])
    sequences = _sequences(heads, size.lengths)
    paged, chunks = Paged(Device(backend), heads, sequences), _whole(sequences)
    wide, narrow = paged.step(chunks, "float32"), paged.step(chunks)
    assert_same_bits(convert(wide, backend.dtype), narrow, "rounded afterwards")
    assert backend.dtype == "float32" or (widen(narrow) != wide).any()


def attention_matches_float64(backend, size=FULL):
    for heads in map(_heads, size.heads):
        sequences, tolerance = _sequences(heads, size.lengths), _tolerance(backend)
        assert_like_reference(backend, _attend, heads, sequences, what=heads, tolerance=tolerance)


def windows_and_soft_caps_match_float64(backend, size=FULL):
    half = size.lengths[0] // 2
    for window, cap in ((1, None), (4, None), (16, None), (half, 1.5), (10**6, None), (None, 30.0)):
        heads = _heads(size.heads[0], window=window, soft_cap=cap)
        sequences, tolerance = _sequences(heads, size.lengths), _tolerance(backend)
        assert_like_reference(backend, _attend, heads, sequences, what=heads, tolerance=tolerance)


def head_norms_and_rotary_match_float64(backend, size=FULL):
    def run(device, heads, kind, op):
        sequences = _sequences(heads, size.lengths[1:])
        transforms = _transforms(device, heads, max(size.lengths), kind)
        paged, chunks = Paged(device, heads, sequences, **transforms), _whole(sequences)
        return paged.step(chunks) if op == "attention" else device.get(paged.store(chunks)[0])

    for heads, kind in itertools.product(map(_heads, size.heads), (None, "rms")):
        for op, tolerance in (("store_kv", 0.0), ("attention", 2 * _tolerance(backend))):
            what = f"{op} with rotary and {kind} norms, {heads}"
            assert_like_reference(backend, run, heads, kind, op, what=what, tolerance=tolerance)


def huge_scores_do_not_overflow(backend, size=FULL):
    # Whole numbers survive any rounding, so the scores are exact: in the hundreds, of either sign.
    heads = Attention(*size.heads[0], scale=8.0)
    sequences = [np.round(rows * 2) for rows in _sequences(heads, size.lengths)]
    tolerance = _tolerance(backend) + 1e-3
    assert_like_reference(backend, _attend, heads, sequences, what="scores", tolerance=tolerance)


def chunks_and_decoding_give_the_bits_of_one_prefill(backend, size=FULL):
    device, half = Device(backend), size.lengths[0] // 2
    variants = [*map(_heads, size.heads), _heads(size.heads[0], window=half, soft_cap=5.0)]
    for number, heads in enumerate(variants):
        sequences = _sequences(heads, size.lengths)
        transforms = _transforms(device, heads, max(size.lengths), "rms")
        whole = _attend(device, heads, sequences, **transforms)
        plans = [(1,), (7, 1, 2, 16, 3, 37)] if number < 2 or heads.window else [(1, 17, 1, 3, 50)]
        for plan in plans:
            chunked = Paged(device, heads, sequences, **transforms).in_chunks(plan)
            assert_same_bits(chunked, whole, f"chunks of {plan}, {heads}")


def a_sequence_gets_the_same_bits_alone(backend, size=FULL):
    device, heads = Device(backend), _heads(size.heads[1])
    sequences = _sequences(heads, size.lengths)
    alone = np.concatenate([_attend(device, heads, [rows]) for rows in sequences])
    assert_same_bits(alone, _attend(device, heads, sequences), "sequences alone")


def a_batch_may_name_a_slot_twice_in_any_order(backend, size=FULL):
    heads, length = _heads(size.heads[0]), size.lengths[0]
    paged = Paged(Device(backend), heads, _sequences(heads, [length]))
    whole = paged.step([(0, 0, length)])
    picked = paged.step([(0, length - 1, 1), (0, 2, 5), (0, 10, 1)])
    assert_same_bits(picked, whole[np.r_[length - 1, 2:7, 10]], "chosen rows of one sequence")


def a_head_gets_the_same_bits_in_any_shard(backend, size=FULL):
    device, heads = Device(backend), _heads(size.heads[0])
    group, dim = heads.num_heads // heads.num_kv_heads, heads.head_dim
    sequences = _sequences(heads, size.lengths)
    whole = _attend(device, heads, sequences)
    shard = replace(heads, num_heads=group, num_kv_heads=1)
    for kv_head in range(heads.num_kv_heads):
        key = heads.num_heads + kv_head
        mine = np.r_[kv_head * group : (kv_head + 1) * group, key, key + heads.num_kv_heads]
        columns = (mine[:, None] * dim + np.arange(dim)).ravel()
        part = _attend(device, shard, [rows[:, columns] for rows in sequences])
        assert_same_bits(part, whole[:, columns[: group * dim]], f"KV head {kv_head} alone")


def block_size_order_and_unused_cache_change_no_bit(backend, size=FULL):
    device, half = Device(backend), size.lengths[0] // 2
    for heads in (_heads(size.heads[0]), _heads(size.heads[1], window=half)):
        sequences = _sequences(heads, size.lengths)
        plain = _attend(device, heads, sequences)
        for block_size in size.block_sizes:
            paged = Paged(device, heads, sequences, block_size, hostile=True)
            what = f"shuffled blocks of {block_size} among NaN, {heads}"
            assert_same_bits(paged.in_chunks((half, 1, 1)), plain, what)


def a_later_nan_in_the_chunk_spoils_no_earlier_row(backend, size=FULL):
    device, heads = Device(backend), _heads(size.heads[0])
    (rows,) = _sequences(heads, [13])
    clean = _attend(device, heads, [rows])
    rows[9] = np.nan
    spoilt = _attend(device, heads, [rows])
    assert_same_bits(spoilt[:9], clean[:9], "rows before a NaN")
    assert np.isnan(widen(spoilt[9:])).all(), "rows that see a NaN hid it"


def long_contexts_are_right_and_equal_in_prefill_and_decode(backend, size=FULL):
    length = size.long_context
    # Tiles and segments end at powers of two.
    edges = [2**power for power in range(6, length.bit_length())]
    chunks = [(0, edge - 2, 4) for edge in edges if edge + 2 < length] + [(0, length - 20, 20)]

    def run(device, heads):
        paged = Paged(device, heads, _sequences(heads, [length, 3]))
        paged.store([(0, 0, length)])
        prefilled = [paged.step([chunk]) for chunk in chunks]
        for (_, start, _), rows in zip(chunks, prefilled, strict=True):
            for offset, others in ((1, []), (2, []), (3, [(1, 0, 3)])):
                decoded = paged.step([(0, start + offset, 1), *others])[0]
                assert_same_bits(decoded, rows[offset], f"decoding {start + offset}, {heads}")
        return np.concatenate(prefilled)

    for window in (None, 9, length // 2 + 3):
        heads = _heads(size.heads[0], window=window)
        assert_like_reference(backend, run, heads, what=heads, tolerance=_tolerance(backend))


def _encode(device, heads, sequences, reach=None):
    qkv = device.put(np.concatenate(sequences), device.dtype)
    out = device.filled((qkv.shape[0], heads.num_heads * heads.head_dim), device.dtype)
    options = {}
    if reach is not None:
        options["position_bias"] = device.put(2 * normal(9, heads.num_heads, 2 * reach + 1))
    device.backend.encoder_attention(out, qkv, device.batch(_whole(sequences)), heads, **options)
    return device.get(out)


def encoder_attention_matches_float64(backend, size=FULL):
    for _, num_heads, head_dim in size.heads:
        heads = _heads((num_heads, num_heads, head_dim))
        sequences, tolerance = _sequences(heads, size.lengths), _tolerance(backend)
        assert_like_reference(backend, _encode, heads, sequences, what=heads, tolerance=tolerance)


def encoder_attention_gives_a_sequence_the_same_bits_alone(backend, size=FULL):
    device, heads = Device(backend), _heads((3, 3, 32))
    sequences = _sequences(heads, size.lengths)
    alone = np.concatenate([_encode(device, heads, [rows]) for rows in sequences])
    nans = np.full_like(sequences[0][:3], np.nan)
    together = _encode(device, heads, [nans, *sequences, nans])
    assert_same_bits(together[3:-3], alone, "sequences packed between NaN")


def encoder_windows_and_position_biases_match_float64(backend, size=FULL):
    half = size.lengths[0] // 2
    variants = [  # window, soft cap, reach
        (1, None, None),
        (4, 1.5, None),
        (half, None, None),
        (None, None, 0),
        (None, None, 3),
        (None, None, 4 * half),
        (half, 3.0, 19),
    ]
    for window, cap, reach in variants:
        heads = _heads(size.heads[0], window=window, soft_cap=cap)
        arguments, tolerance = (heads, _sequences(heads, size.lengths), reach), _tolerance(backend)
        what = f"{heads}, reach {reach}"
        assert_like_reference(backend, _encode, *arguments, what=what, tolerance=tolerance)


def a_long_encoder_window_is_right_and_reads_nothing_outside_it(backend, size=FULL):
    length, window = min(size.long_context, 700), 65
    heads, tolerance = _heads((1, 1, 16), window=window), _tolerance(backend)
    (rows,) = _sequences(heads, [length])
    clean = assert_like_reference(
        backend, _encode, heads, [rows], 40, what=heads, tolerance=tolerance
    )
    rows[301] = np.nan
    spoilt = _encode(Device(backend), heads, [rows], 40)
    near = abs(np.arange(length) - 301) < window
    assert_same_bits(spoilt[~near], clean[~near], "rows whose window has no NaN")
    assert np.isnan(widen(spoilt[near])).all(), "rows that see a NaN hid it"


def the_widest_heads_match_float64(backend, size=FULL):
    heads = _heads((2, 1, MAX_HEAD_DIM))
    rows = normal(8, size.lengths[0], 4 * MAX_HEAD_DIM)

    def run(device):
        rotary = device.put(rotary_table(len(rows), 128))
        paged = Paged(device, heads, [rows], rotary=rotary, v_norm=device.norm("rms", MAX_HEAD_DIM))
        return paged.in_chunks((len(rows) - 1,)), _encode(device, heads, [rows])

    assert_like_reference(backend, run, what=heads, tolerance=2 * _tolerance(backend))


def rows_that_see_ahead_match_float64_in_any_chunks(backend, size=FULL):
    """The last run crosses from one segment of 256 positions into the next."""
    ahead = np.zeros(270, np.int32)
    ahead[3:20], ahead[240:265] = np.arange(17)[::-1], np.arange(25)[::-1]

    def run(device, heads, chunks):
        paged, results = Paged(device, heads, _sequences(heads, [270])), []
        paged.store([(0, 0, 270)])
        for start, stop in chunks:
            paged.options = {"ahead": device.put(ahead[start:stop])}
            results.append(paged.step([(0, start, stop - start)]))
        return np.concatenate(results)

    whole, in_parts = [(0, 22), (238, 270)], [(0, 3), (3, 22), (238, 265), (265, 270)]
    for options in ({}, {"window": 9}, {"window": 9, "int8": True}):
        heads, device = _heads((2, 1, 16), **options), Device(backend)
        assert_same_bits(run(device, heads, whole), run(device, heads, in_parts), heads)
        if not heads.int8:
            tolerance = _tolerance(backend)
            assert_like_reference(backend, run, heads, whole, what=heads, tolerance=tolerance)


CASES = [
    attention_matches_float64,
    attention_into_float32_leaves_out_only_the_last_rounding,
    windows_and_soft_caps_match_float64,
    head_norms_and_rotary_match_float64,
    huge_scores_do_not_overflow,
    rows_that_see_ahead_match_float64_in_any_chunks,
    chunks_and_decoding_give_the_bits_of_one_prefill,
    a_sequence_gets_the_same_bits_alone,
    a_batch_may_name_a_slot_twice_in_any_order,
    a_head_gets_the_same_bits_in_any_shard,
    block_size_order_and_unused_cache_change_no_bit,
    a_later_nan_in_the_chunk_spoils_no_earlier_row,
    long_contexts_are_right_and_equal_in_prefill_and_decode,
    encoder_attention_matches_float64,
    encoder_attention_gives_a_sequence_the_same_bits_alone,
    encoder_windows_and_position_biases_match_float64,
    a_long_encoder_window_is_right_and_reads_nothing_outside_it,
    the_widest_heads_match_float64,
]
