"""Routing, the grouped matmul, the clamped gate and the combine."""

import itertools

import numpy as np

from samebit.kernels.block_formats import FORMATS
from samebit.kernels.interface import Routing
from tests.kernels.ops.harness import (
    FULL,
    Device,
    assert_close,
    assert_like_reference,
    assert_same_bits,
    floats,
    normal,
    out_dtypes,
    random_words,
)
from tests.kernels.ops.quantized import quantized_matrix, random_blocks

# The number of experts, and a family's way to route among them.
ROUTINGS = (
    (1, Routing(1)),
    (8, Routing(2)),
    (6, Routing(2, "sigmoid", epsilon=0.25)),
    (37, Routing(5, normalize=False)),
    (24, Routing(24, "sigmoid", normalize=False, scale=0.5)),
    (256, Routing(8, "sigmoid", scale=2.5, groups=8, top_groups=4)),
    (18, Routing(6, "sigmoid", groups=6, top_groups=2)),
)


def routed(device, logits, routing, **vectors):
    """The ids and the weights, which are written side by side into a wider buffer."""
    k, vectors = routing.top_k, {name: device.put(floats(v)) for name, v in vectors.items()}
    out = device.filled((len(logits) + 1, 2 * k + 2), "float32")
    rows = device.batch([(0, 0, len(logits))], len(logits) + 1).rows
    spare = device.put(floats([*logits, logits[0]]))
    device.backend.route(out[:, 1 : k + 1], out[:, k + 1 : -1], spare, routing, rows, **vectors)
    found = device.get(out)
    assert (found[-1] == -77).all() and (found[:, [0, -1]] == -77).all(), "route wrote outside"
    return found[:-1, 1 : k + 1].astype(np.int32), found[:-1, k + 1 : -1]


def routing_matches_float64(backend, size=FULL):
    for (experts, routing), has_vectors in itertools.product(ROUTINGS, (False, True)):
        logits = normal(0, 7, experts)
        vectors = dict(bias=normal(1, experts) / 4 - 1, scales=normal(2, experts))
        options = vectors if has_vectors else {}
        what = f"{routing} of {experts}, {list(options)}"
        assert_like_reference(backend, routed, logits, routing, what=what, **options)


def ties_go_to_the_lowest_id_and_a_bias_only_selects(backend, size=FULL):
    device = Device(backend)
    for scoring in ("softmax", "sigmoid"):
        ids, weights = routed(device, [[0, 2, 1, 2, 1, 1], [0.0, -0.0] * 3], Routing(3, scoring))
        assert ids.tolist() == [[1, 3, 2], [0, 1, 2]], ids
        assert weights[0, 0] == weights[0, 1] > weights[0, 2], weights
    ids, weights = routed(device, [[0, 0, 0, 0]], Routing(2, normalize=False), bias=[0, 0, 5, 9])
    assert ids.tolist() == [[3, 2]], ids
    assert_close(weights, floats([[0.25, 0.25]]), "the weights of biased experts")
    # The best expert is in the worst group, and the other three groups tie.
    grouped = Routing(3, "sigmoid", groups=4, top_groups=2)
    ids, _ = routed(device, [[9, -9, 1, 2, 2, 1, 1, 2]], grouped, bias=[-3] * 8)
    assert ids.tolist() == [[3, 4, 2]], ids


def a_row_that_is_not_finite_gets_valid_ids_and_spoils_only_itself(backend, size=FULL):
    device = Device(backend)
    for experts, routing in ROUTINGS[1:]:
        logits = normal(3, 6, experts)
        clean = routed(device, logits, routing)
        logits[1], logits[2, -1], logits[3], logits[4] = np.nan, np.nan, np.inf, -np.inf
        ids, weights = routed(device, logits, routing)
        assert all(len({*row} & {*range(experts)}) == routing.top_k for row in ids.tolist()), ids
        assert np.isnan(weights[1:3]).any(axis=1).all(), f"{routing} lost a NaN"
        for ours, theirs in zip((ids, weights), clean, strict=True):
            assert_same_bits(ours[[0, 5]], theirs[[0, 5]], f"{routing}: the other rows")


def _matrices(device, count, columns, depth, format, gated):
    height = columns * (1 + gated)
    if format is None:
        return [device.matrix(normal(i, height, depth) / depth**0.5, gated) for i in range(count)]
    orders = [np.random.default_rng(i).permutation(depth).astype(np.int32) for i in range(count)]
    return [
        quantized_matrix(
            device.backend,
            format,
            random_blocks(format, height, depth, seed=i),
            gated,
            column_order=orders[i] if format == "INT4_32" else None,
        )
        for i in range(count)
    ]


def assert_bits_of_linear(device, ids, count, columns, depth, format, *, gated, shared, dtype):
    """`x` and `out` lie inside wider buffers, with a row to spare."""
    backend, (num_rows, k) = device.backend, ids.shape
    matrices = _matrices(device, count, columns, depth, format, gated)
    x, biases = normal(7, num_rows + 1, 1 if shared else k, depth), normal(8, count, 2 * columns)
    biases, activation = biases[:, : columns * (1 + gated)], "silu" if gated else "identity"
    source = device.put(np.pad(x.reshape(len(x), -1), [(0, 0), (3, 1)]), backend.dtype)
    out = device.filled((num_rows + 1, k * columns + 3), dtype)
    expected = device.get(out)
    backend.grouped_linear(
        out[:, 1:-2],
        source[:, 3:-1],
        backend.matrix_group(matrices),
        device.put(floats(np.pad(ids, [(0, 1), (1, 1)])))[:, 1:-1],
        device.batch([(0, 0, num_rows)], num_rows + 1).rows,
        bias=device.put(biases.ravel()),
        activation=activation,
    )
    for index, matrix in enumerate(matrices):
        rows, choices = np.nonzero(ids == index)
        if len(rows):
            own = device.put(x[rows, 0 if shared else choices], backend.dtype)
            alone = device.filled((len(rows), columns), dtype)
            backend.linear(
                alone, own, matrix, bias=device.put(biases[index]), activation=activation
            )
            places = 1 + choices[:, None] * columns + np.arange(columns)
            expected[rows[:, None], places] = device.get(alone)
    what = f"{format}, {num_rows} x {k} of {count}, {columns} x {depth}, {gated=}, {shared=}"
    assert_same_bits(device.get(out), expected, what)


def a_grouped_matmul_gives_the_bits_of_linear_in_any_batch(backend, size=FULL):
    """Every row chooses matrix 3, and none chooses 0."""
    device, counts = Device(backend), (1, 2, max(size.row_counts))
    for num_rows, format, gated in itertools.product(counts, (None, "Q4_0"), (False, True)):
        words = random_words(num_rows, num_rows)
        ids = np.stack([1 + words % 2, np.full(num_rows, 3), 4 + (words % 7 == 0)], axis=1)
        dtype, depth = backend.dtype if gated else "float32", 64 if format else 45
        options = dict(gated=gated, shared=gated, dtype=dtype)
        assert_bits_of_linear(device, ids, 6, 37, depth, format, **options)


def a_grouped_matmul_takes_every_format(backend, size=FULL):
    device, ids = Device(backend), np.array([[1, 0], [1, 1], [0, 1]])
    for number, format in enumerate(FORMATS):
        options = dict(gated=number % 2 == 0, shared=number % 3 == 0, dtype="float32")
        assert_bits_of_linear(device, ids, 2, 20, FORMATS[format].weights, format, **options)


def an_id_outside_the_group_leaves_its_part_alone(backend, size=FULL):
    device, ids = Device(backend), floats([[-1, 1], [2, np.nan], [0, 1e30], [-np.inf, 0]])
    options = dict(gated=False, shared=True, dtype="float32")
    assert_bits_of_linear(device, ids, 2, 5, 32, None, **options)
    assert_bits_of_linear(device, ids[1:2], 2, 5, 32, "Q8_0", **options)


def a_rank_may_hold_no_column_of_the_experts(backend, size=FULL):
    device = Device(backend)
    out, ids = device.filled((2, 4), "float32"), device.put(floats([[0, 1], [1, 0]]))
    group = backend.matrix_group([backend.matrix(0, 8) for _ in range(2)])
    backend.grouped_linear(out[:, :0], device.put(normal(9, 2, 8), backend.dtype), group, ids)
    backend.combine(out[:, 2:2], out[:, :0], ids)
    assert (device.get(out) == -77).all()


def the_clamped_gate_matches_float64(backend, size=FULL):
    def run(device, width, dtype):
        both = 4 * normal(10, 3, 2 * width)
        both[0, 0], both[1, -1] = np.nan, np.nan
        both, out = device.put(both), device.filled((4, width), dtype)
        rows = device.batch([(0, 0, 3)], 4).rows
        gate, up = both[:, :width], both[:, width:]
        device.backend.clamped_gate(out, gate, up, rows, alpha=1.702, limit=3.0)
        return device.get(out)

    for variant in itertools.product(size.widths, out_dtypes(backend)):
        assert_like_reference(backend, run, *variant, what=f"clamped gate {variant}")


def combining_matches_float64_and_its_unfused_steps(backend, size=FULL):
    def run(device, width, k, fused):
        parts, weights = device.put(normal(11, 4, k * width)), device.put(normal(12, 4, k + 1))
        out, rows = device.put(normal(13, 4, width)), device.batch([(0, 0, 3)], 4).rows
        if fused:
            device.backend.combine(out, parts, weights[:, 1:], rows, scale=0.22, accumulate=True)
        else:
            total = device.filled((4, width), "float32")
            device.backend.combine(total, parts, weights[:, 1:], rows)
            device.backend.pointwise(out, total, rows, times=0.22, plus=out)
        return device.get(out)

    for variant in itertools.product(size.widths, (1, 3)):
        fused = assert_like_reference(backend, run, *variant, True, what=f"combine {variant}")
        assert_same_bits(fused, run(Device(backend), *variant, False), f"unfused {variant}")


CASES = [
    routing_matches_float64,
    ties_go_to_the_lowest_id_and_a_bias_only_selects,
    a_row_that_is_not_finite_gets_valid_ids_and_spoils_only_itself,
    a_grouped_matmul_gives_the_bits_of_linear_in_any_batch,
    a_grouped_matmul_takes_every_format,
    an_id_outside_the_group_leaves_its_part_alone,
    a_rank_may_hold_no_column_of_the_experts,
    the_clamped_gate_matches_float64,
    combining_matches_float64_and_its_unfused_steps,
]
