"""Bad input at the native boundary is a ValueError that names the cause, and spoils nothing."""

from dataclasses import replace

import numpy as np
import pytest

from samebit.kernels.cpu.backend import CpuBackend, available_isas
from samebit.kernels.interface import (
    Attention,
    Draws,
    Norm,
    Penalties,
    Routing,
    Segments,
    StateHeads,
)
from tests.kernels.ops.harness import Device, floats, ints, normal, set_chunks

HEADS = Attention(num_heads=2, num_kv_heads=1, head_dim=8, scale=1.0)


def f32(*shape):
    return np.zeros(shape, np.float32)


def bf16(*shape):
    return np.zeros(shape, np.uint16)


def i32(*shape):
    return np.zeros(shape, np.int32)


def read_only(array):
    array.flags.writeable = False
    return array


def unaligned(*shape):
    return np.frombuffer(bytearray(f32(*shape).nbytes + 1), np.float32, offset=1).reshape(shape)


def good_arguments(backend):
    """For each op, keyword arguments that it accepts."""
    matrix, (cache,) = backend.matrix(6, 10), backend.kv_caches(1, 4, 16, HEADS)
    batch, zero, one = Device(backend).batch([(1, 15, 3)]), ints([0]), ints([1])
    norm, yes, unit = Norm("rms", f32(10), None, 1e-5), np.array([True]), floats([1])
    paged = dict(cache=cache, block_table=i32(2, 2), batch=batch, heads=HEADS)
    carried = dict(routes=ints([[1, -1], [0, -1], [0, 1]]), states=f32(2, 12), batch=batch)
    delta = dict(log_rates=f32(2), step_biases=f32(2), heads=StateHeads(1, 2, 3, 2), **carried)
    logits = dict(logits=f32(2, 40))
    draws = Draws(zero, unit, zero, unit, floats([0]), np.zeros(1, np.uint64), zero, zero, yes)
    scores = dict(ids=i32(1, 3), values=f32(1, 3), ranks=i32(1, 3), normalize=yes)
    low_rank = backend.low_rank(2, 4, 6, 10)
    return {
        "matrix": dict(out_features=6, in_features=64, format="Q4_0", column_order=i32(64)),
        "write_matrix": dict(matrix=matrix, first_row=4, values=bf16(2, 10)),
        "kv_caches": dict(num_layers=1, num_blocks=1, block_size=1, heads=HEADS),
        "linear": dict(out=f32(3, 6), x=bf16(3, 10), matrix=matrix, rows=batch.rows),
        "low_rank": dict(num_slots=2, max_rank=4, out_features=6, in_features=10),
        "write_low_rank": dict(low_rank=low_rank, slot=1, a=bf16(3, 10), b=bf16(6, 3), scale=1.0),
        "add_low_rank": dict(out=f32(3, 6), x=bf16(3, 10), low_rank=low_rank, slots=i32(3)),
        "lookup": dict(out=i32(3), table=i32(2, 18), batch=batch),
        "route": dict(ids=f32(3, 2), weights=f32(3, 2), logits=f32(3, 6), routing=Routing(2)),
        "grouped_linear": dict(out=f32(3, 12), x=bf16(3, 10), group=(matrix,) * 4, ids=f32(3, 2)),
        "clamped_gate": dict(out=bf16(3, 4), gate=f32(3, 4), up=f32(3, 4), alpha=1.0, limit=7.0),
        "combine": dict(out=f32(3, 6), parts=f32(3, 12), weights=f32(3, 2)),
        "embed": dict(out=f32(3, 10), table=matrix, ids=i32(3)),
        "take_part": dict(out=f32(3, 4), parts=f32(3, 8), ids=ints([0, 5, 9]), ids_per_part=5),
        "copy_rows": dict(out=bf16(3, 4), x=f32(3, 4)),
        "norm": dict(out=f32(3, 10), x=f32(3, 10), norm=norm),
        "pointwise": dict(out=bf16(3, 4), x=f32(3, 4)),
        "rotate": dict(out=bf16(3, 16), x=f32(3, 16), rotary=f32(18, 4), batch=batch, head_dim=8),
        "store_kv": dict(qkv=f32(3, 32), rotary=f32(18, 8), **paged),
        "attention": dict(out=bf16(3, 16), q=f32(3, 16), **paged),
        "encoder_attention": dict(out=bf16(3, 16), qkv=bf16(3, 32), batch=batch, heads=HEADS),
        "causal_conv": dict(out=f32(3, 4), x=f32(3, 4), taps=f32(4, 4), **carried),
        "delta_rule": dict(out=f32(3, 4), qkv=f32(3, 10), gates=f32(3, 4), **delta),
        "selective_scan": dict(
            out=f32(3, 4), qkv=f32(3, 10), gates=f32(3, 2), skips=f32(2), **delta
        ),
        "scatter": dict(table=i32(2, 3), slots=one, columns=one, values=one),
        "penalize": dict(
            tokens=i32(2, 3), penalties=Penalties(zero, zero, zero, one, unit, unit, unit), **logits
        ),
        "add_bias": dict(rows=one, ids=one, biases=unit, **logits),
        "mask": dict(rows=one, allowed=i32(1, 2), **logits),
        "sample": dict(out=i32(1), draws=draws, **logits),
        "logprobs": dict(rows=one, num_given=1, num_top=one, **scores, **logits),
        "pool": dict(
            out=f32(1, 4), x=f32(1, 4), mode="mean", segments=Segments(zero, zero, one, zero, one)
        ),
        "activate_rows": dict(x=f32(1, 4), activation="softmax"),
    }


# An op, an argument, its bad value or the fields to replace in it, and the message.
BAD = [
    ("matrix", "format", "IQ1_S", "unknown format 'IQ1_S'; use one of Q4_0, Q4_1"),
    ("matrix", "format", "Q4_K", "in_features is 64, but Q4_K needs a multiple of 256"),
    ("matrix", "format", None, "only a quantized matrix may have a column_order"),
    ("matrix", "column_order", i32(63), "column_order has 63 entries but needs 64"),
    ("matrix", "column_order", i32(64) + 64, "column_order is 64 but must be from 0 to 63"),
    ("write_matrix", "first_row", 5, "first_row is 5 but must be from 0 to 4"),
    ("write_matrix", "first_row", -1, "first_row is -1"),
    ("write_matrix", "values", bf16(2, 11), "values has 11 columns but needs 10"),
    ("write_matrix", "values", f32(2, 10), "values must be bfloat16"),
    ("low_rank", "num_slots", 0, "num_slots is 0"),
    ("low_rank", "max_rank", 2**40, "max_rank is"),
    ("write_low_rank", "slot", 2, "slot is 2 but must be from 0 to 1"),
    ("write_low_rank", "a", bf16(5, 10), "the rank is 5 but must be from 0 to 4"),
    ("write_low_rank", "a", bf16(3, 11), "a has 11 columns but needs 10"),
    ("write_low_rank", "b", bf16(6, 4), "b has 4 columns but needs 3"),
    ("write_low_rank", "b", bf16(7, 3), "b has 7 rows but needs 6"),
    ("add_low_rank", "out", bf16(3, 6), "out must be float32"),
    ("add_low_rank", "out", f32(3, 7), "out has 7 columns but needs 6"),
    ("add_low_rank", "x", bf16(2, 10), "x has 2 rows but needs 3"),
    ("add_low_rank", "x", bf16(3, 9), "x has 9 columns but needs 10"),
    ("add_low_rank", "slots", i32(2), "slots has 2 rows but needs 3"),
    ("kv_caches", "num_blocks", -1, "num_blocks is -1"),
    ("kv_caches", "num_blocks", 2**62, "num_blocks is"),
    ("kv_caches", "block_size", 0, "block_size is 0"),
    ("kv_caches", "heads", {"head_dim": 514}, "head_dim is 514 but must be from 2 to 512"),
    ("kv_caches", "heads", {"head_dim": 7}, "must be even"),
    ("kv_caches", "heads", {"num_kv_heads": 0}, "num_kv_heads must divide"),
    ("linear", "out", f32(2, 6), "out has 2 rows but needs 3"),
    ("linear", "out", f32(3, 5), "out has 5 columns but needs 6"),
    ("causal_conv", "taps", f32(3, 4), "states has 12 columns but needs 8"),
    ("causal_conv", "taps", f32(0, 4), "the number of taps is 0"),
    ("causal_conv", "x", f32(2, 4), "x has 2 rows but needs 3"),
    ("causal_conv", "bias", f32(3), "bias has 3 entries but needs 4"),
    ("causal_conv", "routes", i32(2, 2), "routes has 2 rows but needs 3"),
    ("causal_conv", "routes", i32(3, 2) - 1, "routes names a state outside states"),
    ("delta_rule", "routes", ints([[1, 2]] * 3), "routes names a state outside states"),
    ("delta_rule", "out", f32(2, 4), "out has 2 rows but needs 3"),
    ("delta_rule", "qkv", f32(3, 9), "qkv has 9 columns but needs 10"),
    ("delta_rule", "gates", f32(2, 4), "gates has 2 rows but needs 3"),
    ("delta_rule", "log_rates", f32(1), "log_rates has 1 entries but needs 2"),
    ("delta_rule", "heads", StateHeads(2, 3, 3, 2), "num_key_heads must divide"),
    ("selective_scan", "gates", f32(3, 4), "gates has 4 columns but needs 2"),
    ("selective_scan", "skips", f32(1), "skips has 1 entries but needs 2"),
    ("selective_scan", "routes", ints([[1, 2]] * 3), "routes names a state outside states"),
    ("linear", "out", i32(3, 6), "out must be bfloat16 .* or float32, not int32"),
    ("linear", "out", np.zeros((3, 6)), "out must be .* not another dtype"),
    ("linear", "out", np.zeros((3, 6), ">f4"), "out must be"),
    ("linear", "out", read_only(f32(3, 6)), "out is read-only"),
    ("linear", "out", unaligned(3, 6), "out is not aligned"),
    ("linear", "out", f32(3, 12)[:, ::2], "the rows of out must be contiguous"),
    ("linear", "out", np.lib.stride_tricks.as_strided(f32(9), (3, 6), (4, 4)), "overlap"),
    ("linear", "out", f32(3, 6, 1), "dimensions is 3"),
    ("linear", "out", f32(), "dimension"),
    ("linear", "x", bf16(2, 10), "x has 2 rows but needs 3"),
    ("linear", "x", bf16(3, 9), "x has 9 columns but needs 10"),
    ("linear", "x", [[0.0] * 10] * 3, "x must be an array"),
    ("linear", "matrix", bf16(6, 10), "the matrix was not made by a CPU backend"),
    ("linear", "matrix", CpuBackend("float32", num_threads=1).matrix(6, 10), "another dtype"),
    ("linear", "rows", 3, "rows was not made by a CPU backend"),
    ("linear", "bias", f32(5), "bias has 5 entries but needs 6"),
    ("linear", "bias", f32(12)[::2], "bias must be contiguous"),
    ("linear", "activation", "swish", "unknown activation 'swish'; use one of identity, silu"),
    ("lookup", "out", i32(2), "out has 2 rows"),
    ("lookup", "table", i32(1, 18), "a slot is 1"),
    ("lookup", "table", i32(2, 17), "a position is 17"),
    ("route", "ids", f32(3, 1), "ids has 1 columns but needs 2"),
    ("route", "weights", f32(2, 2), "weights has 2 rows but needs 3"),
    ("route", "logits", f32(2, 6), "logits has 2 rows but needs 3"),
    ("route", "logits", f32(3, 1), "top_k is 2 but must be from 1 to 1"),
    ("route", "routing", Routing(2, groups=4, top_groups=2), "6 experts do not make 4 equal"),
    ("route", "bias", f32(5), "bias has 5 entries but needs 6"),
    ("route", "scales", f32(5), "scales has 5 entries but needs 6"),
    ("grouped_linear", "group", (), "at least one matrix"),
    ("grouped_linear", "out", f32(3, 6), "out has 6 columns but needs 12"),
    ("grouped_linear", "x", bf16(3, 11), "x has 11 columns but needs 20"),
    ("grouped_linear", "x", bf16(2, 20), "x has 2 rows but needs 3"),
    ("grouped_linear", "ids", f32(2, 2), "ids has 2 rows but needs 3"),
    ("grouped_linear", "bias", f32(6), "bias has 6 entries but needs 24"),
    ("clamped_gate", "gate", f32(3, 3), "gate has 3 columns but needs 4"),
    ("clamped_gate", "up", f32(2, 4), "up has 2 rows but needs 3"),
    ("combine", "parts", f32(3, 6), "parts has 6 columns but needs 12"),
    ("combine", "weights", f32(2, 2), "weights has 2 rows but needs 3"),
    ("embed", "ids", i32(2), "ids has 2 rows"),
    ("embed", "ids", np.zeros(3, np.int64), "ids must be int32"),
    ("embed", "out", f32(3, 11), "out has 11 columns"),
    ("take_part", "ids", ints([0, 10, 0]), "an id belongs to none of the parts"),
    ("take_part", "ids_per_part", 0, "ids_per_part is 0"),
    ("take_part", "parts", f32(2, 8), "parts has 2 rows"),
    ("copy_rows", "index", ints([0, 3, 0]), "index names a row outside x"),
    ("copy_rows", "index", ints([0, -1, 0]), "index names a row outside x"),
    ("copy_rows", "index", i32(2), "index has 2 rows"),
    ("copy_rows", "x", i32(3, 4), "x must be"),
    ("norm", "norm", {"weight": f32(9)}, "weight has 9 entries"),
    ("norm", "norm", {"bias": f32(9)}, "bias has 9 entries"),
    ("norm", "norm", {"kind": "batch"}, "unknown norm"),
    ("norm", "norm", {"weight": f32(0)}, "weight has 0 entries"),
    ("pointwise", "x", f32(2, 4), "x has 2 rows but needs 3"),
    ("pointwise", "out", f32(3, 5), "out has 5 columns but needs 4"),
    ("pointwise", "bias", f32(3), "bias has 3 entries but needs 4"),
    ("pointwise", "times", f32(3), "times has 3 factors in a row, which does not divide 4"),
    ("pointwise", "times", f32(1, 1), "times has 1 rows but needs 3"),
    ("pointwise", "times", f32(8)[::2], "times must be contiguous"),
    ("pointwise", "plus", f32(2, 4), "plus has 2 rows but needs 3"),
    ("pointwise", "plus", f32(3, 1), "plus has 1 columns but needs 4"),
    ("rotate", "head_dim", 6, "x has 16 columns, which are not whole heads of 6"),
    ("rotate", "head_dim", 1024, "head_dim is 1024 but must be from 2 to 512"),
    ("rotate", "rotary", f32(18, 3), "rotary has 3 columns but needs an even number"),
    ("rotate", "rotary", f32(17, 4), "rotary has 17 rows but needs 18"),
    ("rotate", "out", bf16(2, 16), "out has 2 rows but needs 3"),
    ("rotate", "x", f32(2, 16), "x has 2 rows but needs 3"),
    ("store_kv", "block_table", ints([[0, 0], [0, 4]]), "a block outside the KV cache"),
    ("store_kv", "block_table", i32(2, 1), "a position is 17"),
    ("store_kv", "rotary", f32(17, 8), "rotary has 17 rows but needs 18"),
    ("store_kv", "rotary", f32(18, 10), "rotary has 10 columns but needs an even number from 2"),
    ("store_kv", "v_norm", Norm("rms", f32(4), None, 1e-5), "weight has 4 entries"),
    ("store_kv", "qkv", f32(3, 16), "qkv has 16 columns but needs 32"),
    ("store_kv", "k_norm", Norm("rms", f32(7), None, 1e-5), "weight has 7 entries"),
    ("attention", "block_table", ints([[0, 0], [-1, 0]]), "a block outside the KV cache"),
    ("attention", "block_table", i32(1, 2), "a slot is 1"),
    ("attention", "q", f32(3, 15), "q has 15 columns"),
    ("attention", "q", f32(2, 16), "q has 2 rows"),
    ("attention", "heads", {"num_kv_heads": 2}, "the cache was made for other heads"),
    ("attention", "heads", {"window": 0}, "window must be positive"),
    ("attention", "heads", {"soft_cap": 0.0}, "soft_cap must be positive"),
    ("encoder_attention", "qkv", bf16(2, 32), "has 2 rows"),
    ("encoder_attention", "position_bias", f32(1, 5), "position_bias has 1 rows but needs 2"),
    ("encoder_attention", "position_bias", f32(2, 4), "4 columns but needs an odd number"),
    ("scatter", "slots", ints([2]), "slots holds 2 but must be from 0 to 1"),
    ("scatter", "columns", ints([-1]), "columns holds -1"),
    ("scatter", "values", i32(0), "values has 0 rows"),
    ("penalize", "tokens", i32(2, 3) + 40, "a token id in the history is 40"),
    ("penalize", "penalties", {"lengths": ints([4])}, "lengths holds 4"),
    ("penalize", "penalties", {"presence": f32(0)}, "presence has 0 entries but needs 1"),
    ("add_bias", "ids", ints([40]), "ids holds 40"),
    ("mask", "allowed", i32(1, 1), "allowed has 1 columns but needs 2"),
    ("mask", "rows", ints([2]), "rows holds 2"),
    ("sample", "out", i32(0), "out has 0 entries"),
    ("sample", "logits", f32(2, 0), "logits has no columns"),
    ("sample", "draws", {"temperatures": floats([np.nan])}, "temperatures holds a value out of"),
    ("sample", "draws", {"min_ps": floats([1.5])}, "min_ps holds a value out of range"),
    ("sample", "draws", {"top_ks": ints([-1])}, "top_ks holds -1"),
    ("sample", "draws", {"seeds": i32(1)}, "seeds must be uint64"),
    ("logprobs", "ids", i32(1, 3) + 40, "a given token id is 40"),
    ("logprobs", "num_top", ints([3]), "num_top holds 3 but must be from 0 to 2"),
    ("logprobs", "num_given", 4, "num_given is 4"),
    ("logprobs", "ranks", i32(0, 3), "has 0 rows"),
    ("pool", "segments", {"targets": ints([1])}, "targets holds 1"),
    ("pool", "segments", {"first_rows": ints([1])}, "x has 1 rows but needs 2"),
    ("pool", "segments", {"starts": ints([1])}, "past the end of its sequence"),
    ("pool", "mode", "median", "unknown pooling mode"),
    ("activate_rows", "x", bf16(1, 4), "x must be float32"),
]


@pytest.fixture
def backend():
    return CpuBackend("bfloat16", num_threads=1)


@pytest.mark.parametrize(
    ("op", "name", "bad", "message"), BAD, ids=[f"{row[0]}-{row[1]}" for row in BAD]
)
def test_a_bad_argument_is_refused_by_name(backend, op, name, bad, message):
    good, call = good_arguments(backend)[op], getattr(backend, op)
    with pytest.raises(ValueError, match=message):
        call(**good | {name: replace(good[name], **bad) if isinstance(bad, dict) else bad})
    call(**good)


def test_a_quantized_matrix_takes_whole_rows_of_bytes_and_keeps_its_own_column_order(backend):
    order = i32(64)
    matrix = backend.matrix(6, 64, format="Q4_0", column_order=order)
    with pytest.raises(ValueError, match="values must be uint8, not bfloat16"):
        backend.write_matrix(matrix, 0, bf16(6, 36))
    with pytest.raises(ValueError, match="values has 18 columns but needs 36"):
        backend.write_matrix(matrix, 0, np.zeros((6, 18), np.uint8))
    with pytest.raises(ValueError, match="a matrix with a column_order is no embedding table"):
        backend.embed(f32(1, 64), matrix, i32(1))
    order[:] = 1
    out, x = f32(1, 6) + 1, bf16(1, 64)
    x[0, 1] = 0x7FC0  # NaN
    backend.linear(out, x, matrix)
    assert not out.any()


@pytest.mark.parametrize(
    ("chunks", "message"),
    [
        ([(0, 0, 1)] * 3, "the number of chunks is 3"),
        ([(0, 0, 9)], "the number of rows is 9"),
        ([(0, 0, 0)], "a chunk's count is 0"),
        ([(-1, 0, 1)], "a slot is -1"),
        ([(0, 2**31 - 1, 2)], "a chunk's start is"),
    ],
)
def test_a_bad_batch_is_refused_and_leaves_the_last_one(backend, chunks, message):
    batch = backend.batch(2, 8)
    set_chunks(batch, [(0, 5, 2)])
    with pytest.raises(ValueError, match=message):
        set_chunks(batch, chunks)
    assert (batch.rows.count, batch.positions[:2].tolist()) == (2, [5, 6])


@pytest.mark.parametrize("block_size", [16, 5])
def test_a_replay_checks_the_batch_and_the_table_of_the_moment(backend, block_size):
    (cache,) = backend.kv_caches(1, 4, block_size, HEADS)
    batch, table, qkv, out = backend.batch(1, 9), ints([[0, 1]]), normal(0, 4, 32), bf16(4, 16)

    def body():
        backend.store_kv(qkv, cache, table, batch, HEADS)
        backend.attention(out, qkv, cache, table, batch, HEADS)

    replay = backend.record(body)
    for chunk, message in (((0, 0, 5), "rows"), ((1, 0, 1), "slot"), ((0, 32, 1), "position")):
        set_chunks(batch, [chunk])
        with pytest.raises(ValueError, match=message):
            replay()
    assert not out.any()
    table[0, 0] = 4
    set_chunks(batch, [(0, block_size, 1)])  # stores into a good block, and reads a bad one
    with pytest.raises(ValueError, match="outside the KV cache"):
        replay()
    table[0, 0] = 3
    replay()
    assert out[0].any()


def test_a_program_keeps_its_arguments_alive():
    def record(out):
        backend = CpuBackend("float32", num_threads=2)
        matrix = Device(backend).matrix(np.ones((4, 50_000), np.float32))
        rows = Device(backend).batch([(0, 0, 1)]).rows
        return backend.record(lambda: backend.linear(out, f32(1, 50_000) + 2, matrix, rows))

    out = f32(1, 4)
    record(out)()
    assert out.tolist() == [[100_000] * 4]


@pytest.mark.parametrize("op", ["sample", "scatter", "write_matrix", "download", "record"])
def test_what_a_replay_would_get_wrong_cannot_be_recorded(backend, op):
    arguments = good_arguments(backend) | {"download": {"x": f32(1)}, "record": {"body": int}}
    with pytest.raises(ValueError, match="recorded"):
        backend.record(lambda: getattr(backend, op)(**arguments[op]))
    getattr(backend, op)(**arguments[op])


def test_weights_may_be_unaligned_or_transposed_and_rows_may_run_backwards():
    backend, weights = CpuBackend("float32", num_threads=1), unaligned(5, 7)
    weights[:] = np.arange(35).reshape(5, 7)
    for values in (weights, np.asfortranarray(weights)):
        matrix, out = backend.matrix(5, 7), f32(7, 5)
        backend.write_matrix(matrix, 0, values)
        backend.linear(out[::-1], np.eye(7, dtype=np.float32)[::-1], matrix)
        np.testing.assert_array_equal(out, weights.T)


def test_bad_settings_name_the_choices():
    with pytest.raises(ValueError, match=f"'amx' is not .* one of {', '.join(available_isas())}"):
        CpuBackend("float32", num_threads=1, isa="amx")
    with pytest.raises(ValueError, match="unknown dtype 'int32'; use one of bfloat16"):
        CpuBackend("int32", num_threads=1)
    with pytest.raises(ValueError, match="num_threads is 0"):
        CpuBackend("float32", num_threads=0)


def test_a_closed_backend_refuses_work(backend):
    backend.close()
    backend.close()
    with pytest.raises(ValueError, match="closed"):
        backend.activate_rows(f32(1, 1), "softmax")
