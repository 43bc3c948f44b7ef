"""Matmuls and embeddings with quantized weights, for which the reference is an oracle of bits."""

import itertools

import numpy as np

from samebit.kernels.block_formats import FORMATS
from samebit.kernels.dtypes import convert
from samebit.kernels.reference.quantized import quantized_product
from tests.kernels.ops.float64 import widen
from tests.kernels.ops.harness import (
    FULL,
    Device,
    assert_like_reference,
    assert_same_bits,
    ints,
    normal,
    numbers,
    out_dtypes,
    random_words,
)


def random_blocks(format, num_rows, in_features, seed=0, codes=None):
    """uint8 rows of finite weights. Every byte of their codes is `codes`, or else random."""
    format = FORMATS[format]
    stored = random_words(seed, num_rows, format.row_bytes(in_features)).astype(np.uint8)
    blocks = stored.view(format.dtype)
    for number, name in enumerate(format.dtype.names, seed + 1):
        words = random_words(number, *blocks.shape)
        if name in ("scale", "minimum", "offset"):
            # Down to zero, through the denormals of float16.
            blocks[name] = numbers(number + 9, *blocks.shape) / 2.0 ** (6 + words % 5 * (words % 6))
        elif name == "floats":
            blocks[name] = (numbers(number, num_rows, in_features) / 3).reshape(blocks[name].shape)
        elif name == "exponent":
            blocks[name] = 118 + words % 8
        elif name == "divides":
            blocks[name] = divides = (words % 2 == 1) & (blocks["scale"] != 0)
            blocks["scale"][divides] **= -1
        elif name == "zero":
            blocks[name] = words % 17 if "INT4" in format.name else (words % 257).view("i4") - 128
        elif name in ("codes", "high") and codes is not None:
            blocks[name] = np.uint8(codes).view(blocks[name].dtype)
    if format.name == "FP8_32":
        blocks["codes"][blocks["codes"] & 0x7F == 0x7F] -= 1  # from NaN to the largest number
    return stored


def quantized_matrix(backend, format, stored, gated=False, **options):
    in_features = stored.shape[1] // FORMATS[format].bytes * FORMATS[format].weights
    matrix = backend.matrix(len(stored) // (1 + gated), in_features, gated, format, **options)
    backend.write_matrix(matrix, 0, stored)
    return matrix


def _product(device, x, format, stored, **options):
    out = device.filled((len(x), len(stored)), "float32")
    matrix = quantized_matrix(device.backend, format, stored, **options)
    device.backend.linear(out, device.put(x, device.dtype), matrix)
    return device.get(out)


def _depth(format, blocks):
    return blocks * FORMATS[format].weights


def every_format_gives_the_bits_of_the_reference(backend, size=FULL):
    for format, (num_rows, columns, blocks) in itertools.product(FORMATS, ((1, 1, 1), (5, 37, 3))):
        depth = _depth(format, blocks)
        x, stored = normal(0, num_rows, depth), random_blocks(format, columns, depth)
        what = f"{format}, {num_rows} x {columns} x {depth}"
        assert_like_reference(backend, _product, x, format, stored, what=what, exact=True)


def activations_beyond_float16_stay_finite_and_the_others_are_rounded(backend, size=FULL):
    device, x, stored = Device(backend), normal(2, 4, 96), random_blocks("Q8_0", 20, 96)
    x[0] /= 2**18  # float16's denormals
    x[2, 5], x[3, [40, 70]] = 150_000.3, (-65_519, 65_520)
    rounded = convert(convert(x, backend.dtype), "float32")
    carried = np.where(np.isfinite(rounded), rounded, x)
    expected = quantized_product(carried, FORMATS["Q8_0"].decode(stored))
    given = device.put(x, "float32" if backend.dtype == "float16" else backend.dtype)
    matrix = quantized_matrix(backend, "Q8_0", stored)
    plain, grouped = (device.filled((4, 20), "float32") for _ in range(2))
    backend.linear(plain, given, matrix)
    ids = device.put(np.zeros((4, 1), np.float32))
    backend.grouped_linear(grouped, given, backend.matrix_group([matrix]), ids)
    assert np.isfinite(expected).all()
    assert_same_bits(device.get(plain), expected, "linear")
    assert_same_bits(device.get(grouped), expected, "grouped_linear")
    assert_same_bits(_product(device, x[:2], "Q8_0", stored), expected[:2], "rows that fit")


def every_format_is_near_the_product_of_its_values(backend, size=FULL):
    for format in FORMATS:
        x, stored = normal(1, 2, 256), random_blocks(format, 20, 256)
        x, weights = widen(convert(x, backend.dtype)), FORMATS[format].decode(stored).values()
        # An activation moves by at most half a step, and its block's largest is 127 steps.
        steps = abs(x).reshape(2, -1, 32).max(axis=-1).repeat(32, axis=-1) / 127
        error = _product(Device(backend), x, format, stored) - x @ weights.T
        assert (abs(error) <= 1.5 * np.sqrt(steps**2 @ weights.T**2)).all(), format


def the_largest_codes_overflow_no_sum(backend, size=FULL):
    for format in FORMATS:
        depth = _depth(format, 1)
        x = np.stack([np.resize(signs, depth) for signs in ([1], [-1], [1, 1, -1, -1], [1, -1])])
        extremes = (0x00, 0x77, 0x7F, 0x80, 0xFF)
        stored = np.concatenate([random_blocks(format, 3, depth, codes=byte) for byte in extremes])
        assert_like_reference(backend, _product, x * 3.0, format, stored, what=format, exact=True)


def activations_round_to_even_and_a_row_that_is_not_finite_spoils_only_itself(backend, size=FULL):
    for format in ("Q4_0", "Q8_0", "Q4_K", "Q6_K", "INT8_32"):
        x, stored = normal(2, 8, 256), random_blocks(format, 20, 256)
        x[0], x[1, 32:64] = 0, 0
        x[2] = np.resize([127, *np.arange(-15, 16) + 0.5], 256)
        x[3] *= np.repeat(2.0 ** np.arange(-20, 12, 4), 32)
        finite = assert_like_reference(
            backend, _product, x, format, stored, what=format, exact=True
        )
        x[4, 0], x[5, 255], x[6, 100] = np.nan, np.inf, -np.inf
        spoilt = _product(Device(backend), x, format, stored)
        assert np.isnan(spoilt[4:7]).all(), f"{format} lost a NaN or an infinity"
        kept = [0, 1, 2, 3, 7]
        assert_same_bits(spoilt[kept], finite[kept], f"{format}: the neighbours of such rows")


def a_quantized_row_has_the_same_bits_in_any_batch(backend, size=FULL):
    device, most = Device(backend), max(size.row_counts)
    for format in ("Q8_0", "Q4_K", "Q6_K", "FP8_32"):
        depth = _depth(format, 2)
        x, stored = normal(3, most, depth), random_blocks(format, 40, depth)
        whole = assert_like_reference(backend, _product, x, format, stored, what=format, exact=True)
        for count in size.row_counts[:-1]:
            part = _product(device, x[-count:], format, stored)
            assert_same_bits(part, whole[-count:], f"{format}, {count} of {most} rows")


def a_quantized_matrix_may_be_gated_written_in_pieces_and_used_on_views(backend, size=FULL):
    device, width = Device(backend), 21
    for format, out_dtype in itertools.product(("Q5_0", "Q4_K"), out_dtypes(backend)):
        depth = _depth(format, 2)
        x, stored = normal(4, 7, depth), random_blocks(format, 2 * width, depth)
        matrix = quantized_matrix(backend, format, random_blocks(format, 2 * width, depth, 9), True)
        for start, end in reversed(list(itertools.pairwise([0, 1, 18, 30, 2 * width]))):
            backend.write_matrix(matrix, start, stored[start:end])
        surrounded = np.full((9, depth + 5), np.nan, np.float32)
        surrounded[:7, 3:-2] = x
        source, bias = device.put(surrounded, backend.dtype), device.put(normal(5, 2 * width))
        fused, unfused = (device.filled((9, width + 4), out_dtype) for _ in range(2))
        rows, inside = device.batch([(0, 0, 7)], 9).rows, slice(1, width + 1)
        backend.linear(
            fused[:, inside], source[:, 3:-2], matrix, rows, bias=bias, activation="silu"
        )
        sums = device.put(_product(device, x, format, stored))
        backend.pointwise(sums, sums, bias=bias)
        gate, partner = sums[:, :width], sums[:, width:]
        backend.pointwise(unfused[:, inside], gate, rows, activation="silu", times=partner)
        assert_same_bits(device.get(fused), device.get(unfused), f"gated {format} to {out_dtype}")


def a_column_order_gathers_the_activations(backend, size=FULL):
    device, x = Device(backend), normal(6, 3, 256)
    order = np.random.default_rng(0).permutation(256).astype(np.int32)
    for format in ("INT4_128", "FP8_32"):
        stored = random_blocks(format, 20, 256)
        ordered = _product(device, x, format, stored, column_order=order)
        assert_same_bits(ordered, _product(device, x[:, order], format, stored), format)


def embed_gives_every_formats_values(backend, size=FULL):
    def run(device, format, accumulate):
        depth = _depth(format, 2)
        table = quantized_matrix(device.backend, format, random_blocks(format, 70, depth))
        out, ids = device.put(normal(7, 7, depth)), device.put(ints([30, 99, 100, 29, 47, 55, 73]))
        device.backend.embed(out, table, ids, first_id=30, accumulate=accumulate)
        return device.get(out)

    for variant in (*((format, False) for format in FORMATS), ("Q4_K", True)):
        assert_like_reference(backend, run, *variant, what=f"embed {variant}", exact=True)


CASES = [
    every_format_gives_the_bits_of_the_reference,
    activations_beyond_float16_stay_finite_and_the_others_are_rounded,
    every_format_is_near_the_product_of_its_values,
    the_largest_codes_overflow_no_sum,
    activations_round_to_even_and_a_row_that_is_not_finite_spoils_only_itself,
    a_quantized_row_has_the_same_bits_in_any_batch,
    a_quantized_matrix_may_be_gated_written_in_pieces_and_used_on_views,
    a_column_order_gathers_the_activations,
    embed_gives_every_formats_values,
]
