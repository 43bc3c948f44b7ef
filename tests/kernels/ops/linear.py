"""Matmuls and their epilogues."""

import itertools
import typing

import numpy as np

from samebit.kernels.dtypes import convert
from samebit.kernels.interface import Activation
from tests.kernels.ops.harness import (
    FULL,
    Device,
    assert_like_reference,
    assert_same_bits,
    floats,
    normal,
    out_dtypes,
)


def _operands(num_rows, out_features, in_features, gated=False):
    weights = normal(1, out_features * (2 if gated else 1), in_features) / np.float32(
        in_features**0.5
    )
    return normal(0, num_rows, in_features), weights, normal(2, len(weights))


def _linear(device, x, weights, bias=None, *, out_dtype="float32", gated=False, **options):
    shape = (len(x), len(weights) // (2 if gated else 1))
    accumulate = options.get("accumulate")
    out = device.put(normal(3, *shape)) if accumulate else device.filled(shape, out_dtype)
    bias = None if bias is None else device.put(bias)
    x, matrix = device.put(x, device.dtype), device.matrix(weights, gated)
    device.backend.linear(out, x, matrix, bias=bias, **options)
    return device.get(out)


def linear_matches_float64_at_odd_shapes(backend, size=FULL):
    for shape, out_dtype in itertools.product(size.matmuls, out_dtypes(backend)):
        x, weights, _ = _operands(*shape)
        what = f"linear {shape} to {out_dtype}"
        assert_like_reference(backend, _linear, x, weights, out_dtype=out_dtype, what=what)


def linear_epilogues_match_float64(backend, size=FULL):
    outputs = [{"out_dtype": backend.dtype}, {"accumulate": True}]
    for activation, gated, output in itertools.product(
        typing.get_args(Activation), (False, True), outputs
    ):
        options = {"activation": activation, "gated": gated, **output}
        operands = _operands(5, 37, 40, gated)
        assert_like_reference(backend, _linear, *operands, what=f"linear {options}", **options)


def gated_linear_matches_float64_at_odd_shapes(backend, size=FULL):
    for shape in size.matmuls:
        x, weights, _ = _operands(*shape, gated=True)
        options = {"gated": True, "activation": "silu", "tolerance": 5e-5}
        assert_like_reference(backend, _linear, x, weights, what=f"gated {shape}", **options)


def activations_are_accurate_over_their_whole_range(backend, size=FULL):
    far = floats([1e-20, 1e-4, 20, 87, 89, 104, 1e3, 1e10, 1e30])
    bias = np.concatenate([np.linspace(-12, 12, 241, dtype=np.float32), far, -far])
    zeros = np.zeros((1, 2), np.float32), np.zeros((len(bias), 2), np.float32)
    for activation in typing.get_args(Activation):
        assert_like_reference(
            backend, _linear, *zeros, bias, activation=activation, what=activation
        )


def linear_gives_a_row_the_same_bits_in_any_batch(backend, size=FULL):
    device, most = Device(backend), max(size.row_counts)
    for (_, *shape), gated in itertools.product(size.matmuls[-2:], (False, True)):
        x, weights, bias = _operands(most, *shape, gated)
        options = {"gated": gated, "activation": "silu" if gated else "identity"}
        whole = _linear(device, x, weights, bias, **options)
        for count in size.row_counts[:-1]:
            part = _linear(device, x[-count:], weights, bias, **options)
            assert_same_bits(part, whole[-count:], f"{count} of {most} rows, {shape} {options}")


def linear_gives_a_column_the_same_bits_in_any_shard(backend, size=FULL):
    device, (num_rows, _, in_features), width = Device(backend), size.matmuls[-1], 150
    for count, gated in itertools.product((1, num_rows), (False, True)):
        x, weights, bias = _operands(count, width, in_features, gated)
        options = {"gated": gated, "activation": "gelu"}
        whole = _linear(device, x, weights, bias, **options)
        for start, end in ((0, 1), (1, 18), (18, 18), (18, 82), (82, width)):
            mine = np.r_[start:end, width + start : width + end] if gated else np.r_[start:end]
            shard = _linear(device, x, weights[mine], bias[mine], **options)
            what = f"columns {start}:{end} of {count} rows, gated {gated}"
            assert_same_bits(shard, whole[:, start:end], what)


def linear_keeps_within_its_views_and_rows(backend, size=FULL):
    device, (x, weights, _) = Device(backend), _operands(9, 21, 35)
    # A kernel that reads past its view and multiplies by zero turns these into results.
    surrounded = np.full((12, 50), np.nan, np.float32)
    surrounded[1:8, 3:38] = x[:7]
    for out_dtype in out_dtypes(backend):
        out, source = device.filled((12, 40), out_dtype), device.put(surrounded, backend.dtype)
        expected = device.get(out)
        expected[2:9, 5:26] = _linear(device, x[:7], weights, out_dtype=out_dtype)
        rows = device.batch([(0, 0, 7)], 9).rows
        backend.linear(out[2:11, 5:26], source[1:10, 3:38], device.matrix(weights), rows)
        assert_same_bits(device.get(out), expected, f"linear on views, to {out_dtype}")


def a_nan_row_spoils_only_itself(backend, size=FULL):
    device, (x, weights, _) = Device(backend), _operands(5, 21, 35)
    clean = _linear(device, x, weights)
    x[2, 0] = np.nan
    spoilt = _linear(device, x, weights)
    assert np.isnan(spoilt[2]).all(), "a NaN input was lost"
    assert_same_bits(np.delete(spoilt, 2, 0), np.delete(clean, 2, 0), "the neighbours of a NaN row")


def a_matrix_may_be_written_in_pieces(backend, size=FULL):
    device = Device(backend)
    for gated in (False, True):
        x, weights, _ = _operands(3, 70, 33, gated)
        matrix = device.matrix(np.ones_like(weights), gated)
        cuts = [0, 1, 18, 65, *([77] if gated else []), len(weights)]
        for start, end in reversed(list(itertools.pairwise(cuts))):
            backend.write_matrix(matrix, start, convert(weights[start:end], backend.dtype))
        out = device.filled((3, 70), "float32")
        backend.linear(out, device.put(x, backend.dtype), matrix)
        assert_same_bits(device.get(out), _linear(device, x, weights, gated=gated), "pieces")


CASES = [
    linear_matches_float64_at_odd_shapes,
    linear_epilogues_match_float64,
    gated_linear_matches_float64_at_odd_shapes,
    activations_are_accurate_over_their_whole_range,
    linear_gives_a_row_the_same_bits_in_any_batch,
    linear_gives_a_column_the_same_bits_in_any_shard,
    linear_keeps_within_its_views_and_rows,
    a_nan_row_spoils_only_itself,
    a_matrix_may_be_written_in_pieces,
]
