"""The definition of the CPU's bits: pinned hashes, the order of a sum, and each rounding."""

import ctypes
import hashlib
import math
import os
import platform
import shutil
import subprocess
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest

from samebit.kernels.block_formats import FORMATS
from samebit.kernels.cpu.backend import CpuBackend
from samebit.kernels.dtypes import NUMPY_TYPES, convert
from samebit.kernels.interface import Attention, Draws, Norm, Penalties, Segments, StateHeads
from samebit.kernels.reference.backend import ReferenceBackend
from tests.kernels.ops.harness import Device, assert_same_bits, floats, ints, numbers, random_words
from tests.kernels.ops.quantized import quantized_matrix, random_blocks
from tests.kernels.test_cpu_ops import DTYPES, ISAS, backend_for

ACTIVATIONS = ["identity", "silu", "gelu", "gelu_tanh", "relu", "tanh"]

# A released version's hashes change only together with NUMERICS_VERSION.
GOLDEN = {
    "bfloat16": {
        "linear": "512c17ed5612a152",
        "norm": "c55869658d128a59",
        "pointwise": "394e00dd5c53e0ac",
        "rotate": "1b207a8445d39be4",
        "encoder": "7754abafae8e5d50",
        "attention": "9352d0b567cba873",
        "latent": "d391736727239d83",
        "sinks": "a407d4c3aabc1764",
        "sampling": "d518d57908fbf3b3",
        "pooling": "3f054633baf4a962",
    },
    "float16": {
        "linear": "4152cc79ffb051ed",
        "norm": "b26c981f0149521f",
        "pointwise": "5870d32fab5d63fb",
        "rotate": "68fa090c018d231f",
        "encoder": "1adce61a46af0c77",
        "attention": "93c859a049a098a2",
        "latent": "3f00773326b52936",
        "sinks": "3a81bfe9d62c8296",
        "sampling": "d518d57908fbf3b3",
        "pooling": "3f054633baf4a962",
    },
    "float32": {
        "linear": "2a5b993749027fc7",
        "norm": "8c5ffa3834ac29aa",
        "pointwise": "a64694ff652c6320",
        "rotate": "efedf36ae73e6c36",
        "encoder": "1086708bbef6e874",
        "attention": "09bd20899158ea01",
        "latent": "90a176880bf76854",
        "sinks": "8e8086fe95630d08",
        "sampling": "d518d57908fbf3b3",
        "pooling": "3f054633baf4a962",
    },
}
GOLDEN_RECURRENT = {
    "causal_conv": "ab74f4d51241b3eb",
    "delta_rule": "1fa96f3c54d0629d",
    "sigmoid": "8b0f65ccb42f945c",
    "selective_scan": "ab6f65985b35d604",
}
GOLDEN_QUANTIZED = {
    "Q4_0": "e3e9460da077d514",
    "Q4_1": "bfa82ec8a762cb23",
    "Q5_0": "54b8b6a3c19da832",
    "Q5_1": "a69667cce668189b",
    "Q8_0": "bd1ec70ca2d34afe",
    "Q2_K": "811457b6ada18cd4",
    "Q3_K": "76137ff6575ed65a",
    "Q4_K": "7af047814ae2dad8",
    "Q5_K": "97c8b77196717db3",
    "Q6_K": "151074ea3fc08e7d",
    "IQ4_NL": "b22c0f4dd7af20a7",
    "IQ4_XS": "011136f04dcd4256",
    "MXFP4": "4d463a46fd416d53",
    "INT4_32": "a0b516329c7ca6db",
    "INT4_128": "d4cdac9d02f51cdf",
    "INT8_32": "123469aa19df263a",
    "INT8_128": "0db52f0797802ea8",
    "FP8_32": "c74618a341700ef9",
    "F32_32": "c08b2727f5903ccd",
    "NVFP4_SCALED": "f407e3d8997e7fb0",
    "IQ1_2BIT": "f8e913fd4f07a5e0",
    "IQ2_3BIT": "361e550d047f78f0",
    "IQ3_XXS_4BIT": "a91887a8a15bd624",
    "IQ3_S_4BIT": "f6a65645e35918be",
}


def product(backend, x, weights, gated=False, **options):
    device = Device(backend)
    out = backend.zeros((len(x), len(weights) // (1 + gated)), "float32")
    backend.linear(out, convert(x, backend.dtype), device.matrix(weights, gated), **options)
    return out


def linear_outputs(backend):
    x, weights = numbers(1, 27, 1001), numbers(2, 90, 1001, size=0.25)
    for activation in ACTIVATIONS:
        for gated in (False, True):
            yield product(backend, x, weights, gated, bias=numbers(3, 90), activation=activation)


def norm_outputs(backend):
    for kind, bias in (("rms", None), ("layer", numbers(4, 333))):
        for dtype in ("float32", backend.dtype):
            out = backend.zeros((5, 333), dtype)
            backend.norm(out, numbers(5, 5, 333, size=8), Norm(kind, numbers(6, 333), bias, 1e-5))
            yield out


def attention_outputs(backend):
    rows, batch = 600, Device(backend).batch([(0, 0, 600)])
    table, norm = ints([range(38)]), Norm("rms", numbers(7, 40, size=2), None, 1e-6)
    for options in ({}, {"window": 300, "soft_cap": 4.0}):
        heads, qkv = Attention(2, 1, 40, 0.5, **options), numbers(8, rows, 160, size=2)
        (cache,) = backend.kv_caches(1, 38, 16, heads)
        rotary, out = numbers(9, rows, 40), backend.zeros((rows, 80), backend.dtype)
        backend.store_kv(qkv, cache, table, batch, heads, rotary=rotary, q_norm=norm, k_norm=norm)
        backend.attention(out, qkv, cache, table, batch, heads)
        yield out
    backend.encoder_attention(out, convert(qkv, backend.dtype), batch, Attention(2, 1, 40, 0.5))
    yield out


def latent_outputs(backend):
    rows, batch = 600, Device(backend).batch([(0, 0, 600)])
    heads, qkv = Attention(3, 1, 40, 0.5, rope_dim=10), numbers(31, rows, 200, size=2)
    (cache,), table = backend.kv_caches(1, 38, 16, heads), ints([range(38)])
    out = backend.zeros((rows, 120), backend.dtype)
    backend.store_kv(qkv, cache, table, batch, heads)
    backend.attention(out, qkv, cache, table, batch, heads)
    yield out


def sinks_outputs(backend):
    rows, batch = 600, Device(backend).batch([(0, 0, 600)])
    heads, qkv = Attention(4, 1, 20, 0.5, window=300), numbers(32, rows, 120, size=2)
    (cache,), table = backend.kv_caches(1, 38, 16, heads), ints([range(38)])
    out = backend.zeros((rows, 80), backend.dtype)
    backend.store_kv(qkv, cache, table, batch, heads)
    backend.attention(out, qkv, cache, table, batch, heads, sinks=floats([-3.1, 0.7, 6.3, 11.9]))
    yield out


def pointwise_outputs(backend):
    x, times, plus = (numbers(seed, 5, 333, size=4) for seed in (16, 17, 18))
    for activation in ACTIVATIONS:
        out = backend.zeros(x.shape, backend.dtype)
        backend.pointwise(out, x, bias=x[0], activation=activation, times=times, plus=plus)
        yield out
    yield product(backend, x, times, scale=0.22)
    backend.norm(plus, x, Norm("layer", numbers(6, 111), None, 1e-5), accumulate=True)
    yield plus


def rotate_outputs(backend):
    x, batch = numbers(19, 9, 120), Device(backend).batch([(0, 2, 9)])
    for interleaved in (False, True):
        for dtype in ("float32", backend.dtype):
            out = backend.zeros(x.shape, dtype)
            backend.rotate(out, x, numbers(20, 11, 38), batch, 60, interleaved=interleaved)
            yield out


def encoder_outputs(backend):
    batch = Device(backend).batch([(0, 0, 530), (1, 0, 70)])
    qkv, bias = convert(numbers(21, 600, 160, size=2), backend.dtype), numbers(22, 2, 41, size=2)
    for options in ({}, {"window": 65}, {"window": 20, "soft_cap": 4.0}):
        out, heads = backend.zeros((600, 80), backend.dtype), Attention(2, 1, 40, 0.5, **options)
        backend.encoder_attention(out, qkv, batch, heads, position_bias=bias)
        yield out


def sampling_outputs(backend):
    count, vocab = 60, 3001
    logits, rows = numbers(10, count, vocab, size=4), ints(range(count))
    tokens = (random_words(11, count, 50) % vocab).astype(np.int32)
    strengths = (floats([value] * count) for value in (1.3, 0.2, 0.4))
    backend.penalize(logits, tokens, Penalties(rows, rows, rows % 7, rows % 50, *strengths))
    ids, ranks = tokens[:, :4].copy(), backend.zeros((count, 4), "int32")
    values, top = backend.zeros((count, 4), "float32"), ints([3] * count)
    backend.logprobs(
        ids, values, ranks, logits, rows, num_given=1, num_top=top, normalize=rows >= 0
    )
    draws = Draws(
        rows=rows,
        temperatures=np.resize(floats([0, 0.7, 1, 1.9, 0.1]), count),
        top_ks=np.resize(ints([0, 40, 0]), count),
        top_ps=np.resize(floats([1, 0.9, 0.3, 1]), count),
        min_ps=np.resize(floats([0] * 6 + [0.05]), count),
        seeds=random_words(12, count).astype(np.uint64) * 0xFFFFFFFF,
        choices=rows % 3,
        positions=rows * 7,
        write_back=rows >= 0,
    )
    chosen = backend.zeros((count,), "int32")
    backend.sample(chosen, logits, draws)
    return ids, values, ranks, chosen, logits


def pooling_outputs(backend):
    whole = Segments(*(ints([value]) for value in (0, 0, 37, 0, 37)))
    for mode in ("first", "last", "mean", "max", "mean_sqrt_len", "weighted_mean"):
        for activation in ("softmax", "sigmoid", "normalize"):
            out = backend.zeros((1, 100), "float32")
            backend.pool(out, numbers(13, 37, 100, size=8), mode, whole)
            backend.activate_rows(out, activation)
            yield out


def hashes(backend):
    found = {}
    for op in (
        linear_outputs,
        norm_outputs,
        pointwise_outputs,
        rotate_outputs,
        attention_outputs,
        latent_outputs,
        sinks_outputs,
        encoder_outputs,
        sampling_outputs,
        pooling_outputs,
    ):
        data = b"".join(array.tobytes() for array in op(backend))
        found[op.__name__.removesuffix("_outputs")] = hashlib.sha256(data).hexdigest()[:16]
    return found


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("isa", [pytest.param("reference", marks=pytest.mark.slow), *ISAS])
def test_bits_are_those_of_every_other_machine(isa, dtype):
    assert hashes(backend_for(isa, dtype, num_threads=2)) == GOLDEN[dtype]


@pytest.mark.parametrize("isa", ["reference", *ISAS])
def test_recurrent_bits_are_those_of_every_other_machine(isa):
    backend, heads = backend_for(isa, "bfloat16", num_threads=2), StateHeads(2, 4, 40, 50)
    x, gates = numbers(26, 70, 360, size=4), numbers(27, 70, 8, size=8)
    batch, routes = Device(backend).batch([(0, 0, 70)]), np.full((70, 2), -1, np.int32)
    outs = [backend.zeros((70, width), "float32") for width in (360, 200, 360, 200)]
    conv, delta, sigmoid, scan = outs
    taps, states = numbers(28, 4, 360), backend.zeros((1, heads.state_size), "float32")
    backend.causal_conv(
        conv, x, taps, states[:, :1080], routes, batch, bias=x[0], activation="silu"
    )
    backend.delta_rule(
        delta, x, gates, numbers(29, 4), numbers(30, 4), states, routes, batch, heads
    )
    by_head = (numbers(seed, 4) for seed in (29, 30, 31))
    backend.selective_scan(scan, x, gates[:, :4], *by_head, states, routes, batch, heads)
    backend.pointwise(sigmoid, x, activation="sigmoid")
    found = (hashlib.sha256(out.tobytes()).hexdigest()[:16] for out in outs)
    assert dict(zip(GOLDEN_RECURRENT, found, strict=True)) == GOLDEN_RECURRENT


def quantized_hash(backend, format):
    x = convert(numbers(23, 7, 768, size=8) * numbers(24, 7, 768), backend.dtype)
    matrix = quantized_matrix(backend, format, random_blocks(format, 45, 768))
    product, rows = backend.zeros((7, 45), "float32"), backend.zeros((3, 768), "float32")
    backend.linear(product, x, matrix)
    backend.embed(rows, matrix, ints([0, 21, 44]))
    return hashlib.sha256(product.tobytes() + rows.tobytes()).hexdigest()[:16]


@pytest.mark.parametrize("isa", ["reference", *ISAS])
def test_quantized_bits_are_those_of_every_other_machine(isa):
    backend = backend_for(isa, "float16", 2)
    assert {format: quantized_hash(backend, format) for format in FORMATS} == GOLDEN_QUANTIZED


@pytest.mark.parametrize("format", ["Q4_0", "Q4_K", "Q8_0", "FP8_32"])
@pytest.mark.parametrize("isa", ISAS)
def test_quantized_products_flush_and_overflow_as_the_reference_does(isa, format):
    x = numbers(25, 24, 256) * np.exp2(np.r_[-130:-98:2, 120:128], dtype=np.float32)[:, None]
    stored, results = random_blocks(format, 40, 256), []
    for backend in (backend_for(isa, "float32"), ReferenceBackend("float32")):
        results.append(backend.zeros((24, 40), "float32"))
        backend.linear(results[-1], x, quantized_matrix(backend, format, stored))
    np.testing.assert_array_equal(*results)


def exact_fma(a, b, c):
    """One rounding to float32, with denormals flushed on the way in and out."""
    a, b, c = (Fraction(float(x)) if abs(x) >= 2.0**-126 else 0 for x in (a, b, c))
    exact = a * b + c
    step = Fraction(2) ** (math.frexp(exact)[1] - 24)
    rounded = float(round(exact / step) * step)
    return rounded if abs(rounded) >= 2.0**-126 else 0.0


@pytest.mark.parametrize("size", [1, 2.0**-62], ids=["ordinary", "nearly denormal"])
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("isa", ISAS)
def test_a_product_is_one_chain_of_fmas_in_the_stated_order(isa, dtype, size):
    size = max(size, 2.0**-14) if dtype == "float16" else size
    spread = 2.0 ** -(random_words(14, 21, 64) % 8).astype(np.float32)
    factors = convert(convert(numbers(15, 21, 64, size=size) * spread, dtype), "float32")
    x, weights = factors[:1], factors[1:]
    expected = np.zeros((1, len(weights)), np.float32)
    for column, row in enumerate(weights):
        for k in range(64):
            k ^= dtype == "bfloat16"
            expected[0, column] = exact_fma(x[0, k], row[k], expected[0, column])
    assert expected.any()
    np.testing.assert_array_equal(product(backend_for(isa, dtype), x, weights), expected)


@pytest.mark.parametrize("isa", ISAS)
def test_an_fma_rounds_once_where_doubles_would_round_twice(isa):
    # The second product is 2^-24 - 2^-60, so the sum lies just under a tie.
    x, weights = floats([[1, 1 + 2**-18]]), floats([[1 + 2**-23, 2**-24 - 2**-42]])
    assert product(backend_for(isa, "float32"), x, weights)[0, 0] == np.float32(1 + 2**-23)
    assert np.float32(x[0].astype(float) @ weights[0].astype(float)) == np.float32(1 + 2**-22)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("isa", ISAS)
def test_every_half_widens_exactly_and_every_tie_rounds_to_even(isa, dtype):
    backend = backend_for(isa, dtype)
    halves = np.arange(2**16, dtype=np.uint16).view(NUMPY_TYPES[dtype]).reshape(1, -1)
    wide = backend.zeros(halves.shape, "float32")
    backend.embed(wide, Device(backend).matrix(halves), ints([0]))
    np.testing.assert_array_equal(wide, convert(halves, "float32"))

    # Every pattern of the upper 20 bits, each with its neighbours.
    patterns = (np.arange(2**20, dtype=np.uint32) << 12) + np.array([[0], [1], [0xFFF]], np.uint32)
    x, out = patterns.view(np.float32), backend.zeros(patterns.shape, dtype)
    backend.copy_rows(out, x)
    flushed = np.where(patterns & 0x7F800000, patterns, patterns & 0x80000000).view(np.float32)
    nan = np.isnan(x)
    assert_same_bits(out[~nan], convert(flushed[~nan], dtype), "narrowed")
    assert np.isnan(convert(out[nan], "float32")).all()


@pytest.mark.parametrize("activation", [*ACTIVATIONS[1:], "sigmoid"])
def test_activations_are_accurate_at_every_size_and_pass_nan_on(activation):
    sizes = np.concatenate([np.geomspace(1e-30, 1e30, 601), np.linspace(0, 20, 4001)])
    x = np.concatenate([sizes, -sizes, [np.nan]]).astype(np.float32).astype(float)

    def sigmoid(y):
        return (np.exp(np.minimum(y, 0))) / (1 + np.exp(-abs(y)))

    expected = {
        "silu": x * sigmoid(x),
        "gelu": x / 2 * np.vectorize(math.erfc)(-x / math.sqrt(2)),
        "gelu_tanh": x * sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x**3)),
        "relu": np.maximum(x, 0),
        "tanh": np.tanh(x),
        "sigmoid": sigmoid(x),
    }[activation]
    backend = CpuBackend("float32", num_threads=1)
    (actual,) = product(backend, floats([[1]]), x[:, None], activation=activation)
    np.testing.assert_allclose(
        actual, expected, rtol=4e-7, atol=2e-7 * ("gelu" in activation) + 1e-36
    )


def test_the_hosts_rounding_mode_neither_matters_nor_changes():
    libc, upward = ctypes.CDLL(None), 0x800 if platform.machine() == "x86_64" else 0x400000
    one, tiny = np.float32(1), np.float32(1e-30)
    x, weights = numbers(1, 27, 1001), numbers(2, 90, 1001)
    expected = product(CpuBackend("float32", num_threads=1), x, weights)
    assert libc.fesetround(upward) == 0
    try:
        actual = product(CpuBackend("float32", num_threads=3), x, weights)
        still_upward = one + tiny > one
    finally:
        libc.fesetround(0)
    assert still_upward
    assert_same_bits(actual, expected, "rounding upward")
    assert (tiny * np.float32(1e-10)).view(np.uint32) > 0, "denormals are still being flushed"


@pytest.mark.parametrize("isa", ISAS)
def test_the_self_check_passes_and_notices_one_wrong_bit(isa, monkeypatch):
    backend = backend_for(isa, "bfloat16")
    backend.self_check()
    linear = backend.linear

    def faulty(out, *arguments, **options):
        linear(out, *arguments, **options)
        out.view(np.uint32)[0, 3] ^= 1

    monkeypatch.setattr(backend, "linear", faulty)
    with pytest.raises(RuntimeError, match=f"{isa} instructions do not give the expected bits"):
        backend.self_check()


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        "kernels",
        "int8_cache_kernels",
        "quantized_kernels",
        "recurrent_kernels",
        "tensor_core_kernels",
    ],
)
def test_kernels_share_no_code_between_instruction_sets(tmp_path, name):
    """The linker could give a CPU without AVX-512 the AVX-512 copy of a shared function."""
    if not (shutil.which("c++") and shutil.which("nm")):
        pytest.skip("needs a compiler and nm")
    source, built = Path(__file__).parents[2] / f"kernels/cpu/compute/{name}.cpp", tmp_path / "o"
    flags = [
        "-std=c++20",
        "-O0",
        f"-DSAMEBIT_KERNELS=portable_{name}",
        "-DSAMEBIT_REGISTER_BYTES=16",
    ]
    environment = {"PATH": os.environ["PATH"]}
    subprocess.run(["c++", *flags, "-c", source, "-o", built], check=True, env=environment)
    symbols = subprocess.check_output(["nm", "-gC", "--defined-only", built], text=True)
    functions = [line[19:] for line in symbols.splitlines() if line[17] in "TW"]
    assert [function.split("(")[0] for function in functions] == [f"samebit::portable_{name}"]
