"""Ops that a model graph may fuse: each by itself, and equal bits fused and unfused."""

import itertools
import math
import typing

from samebit.kernels.interface import Activation, Attention
from tests.kernels.ops.attention import Paged, rotary_table
from tests.kernels.ops.harness import (
    FULL,
    Device,
    assert_like_reference,
    assert_same_bits,
    normal,
    out_dtypes,
)


def pointwise_matches_float64_within_its_views_and_rows(backend, size=FULL):
    def run(device, width, times, plus, out_dtype):
        x, factors, added = (device.put(normal(seed, 6, width + 3)) for seed in range(3))
        named = {"x": x, "times": factors, "plus": added}
        out = named[out_dtype] if out_dtype in named else device.filled(x.shape, out_dtype)
        inside = slice(2, width + 2)
        choices = {"each": factors[:, inside], "row": factors[:, :1], "one": factors[0, :1]}
        choices |= {"column": factors[0, inside], "head": factors[:, : math.gcd(width, 12)]}
        device.backend.pointwise(
            out[:, inside],
            x[:, inside],
            device.batch([(0, 0, 5)], 6).rows,
            bias=device.put(normal(3, width)) if plus else None,
            activation="gelu_tanh" if plus else "identity",
            times=choices.get(times, times),
            plus=added[:, inside] if plus else None,
        )
        return device.get(out)

    variants = [
        *itertools.product((None, 0.3, "each", "row", "one"), (False, True), out_dtypes(backend)),
        *((times, False, backend.dtype) for times in ("column", "head")),
        *(("each", True, name) for name in ("x", "times", "plus")),
    ]
    for width, variant in itertools.product(size.widths, variants):
        assert_like_reference(backend, run, width, *variant, what=f"pointwise {width} {variant}")


def a_fused_epilogue_has_the_bits_of_pointwise(backend, size=FULL):
    device, width = Device(backend), 37
    x, weights = device.put(normal(0, 5, 40), backend.dtype), normal(1, 2 * width, 40) / 4
    bias, residual = device.put(normal(2, 2 * width)), normal(3, 5, width)
    sums = device.filled((5, 2 * width), "float32")
    backend.linear(sums, x, device.matrix(weights))
    partner, y = (device.filled((5, width), "float32") for _ in range(2))
    backend.pointwise(partner, sums[:, width:], bias=bias[width:])

    activations = typing.get_args(Activation)
    for activation, gated, add in itertools.product(activations, (False, True), (False, True)):
        fused, unfused = (device.put(residual, None if add else backend.dtype) for _ in range(2))
        count, times = (2 * width, partner) if gated else (width, None)
        matrix, options = device.matrix(weights[:count], gated), {"activation": activation}
        backend.linear(fused, x, matrix, bias=bias[:count], scale=0.22, accumulate=add, **options)
        backend.pointwise(y, sums[:, :width], bias=bias[:width], times=times, **options)
        backend.pointwise(unfused, y, times=0.22, plus=unfused if add else None)
        what = f"{activation}, gated {gated}, accumulating {add}"
        assert_same_bits(device.get(fused), device.get(unfused), what)


def a_norm_of_groups_has_the_bits_of_each_alone_and_then_an_addition(backend, size=FULL):
    device = Device(backend)
    for width, kind in itertools.product(size.widths, ("rms", "layer")):
        norm, x = device.norm(kind, width, kind == "layer"), device.put(normal(4, 3, 3 * width))
        for out_dtype in reversed(out_dtypes(backend)):
            together, alone = (device.filled(x.shape, out_dtype) for _ in range(2))
            backend.norm(together, x, norm)
            for first in range(0, 3 * width, width):
                backend.norm(alone[:, first : first + width], x[:, first : first + width], norm)
            assert_same_bits(device.get(together), device.get(alone), f"{kind} groups of {width}")
        residual, normed = normal(5, *x.shape), device.filled(x.shape, "float32")
        total = device.put(residual)
        backend.norm(normed, x, norm)
        backend.norm(total, x, norm, accumulate=True)
        assert_same_bits(device.get(total), residual + device.get(normed), f"added {kind} {width}")


def _rotary_widths(head_dim):
    return sorted({2, max(2, head_dim // 8 * 6), head_dim})


def rotate_matches_float64(backend, size=FULL):
    def run(device, head_dim, turned, interleaved, out_dtype):
        x = device.put(normal(6, 6, 3 * head_dim + 2))
        out = x if out_dtype == "in place" else device.filled(x.shape, out_dtype)
        rotary, batch = device.put(rotary_table(30, turned)), device.batch([(1, 27, 3), (0, 4, 2)])
        views = out[:, 1:-1], x[:, 1:-1]
        device.backend.rotate(*views, rotary, batch, head_dim, interleaved=interleaved)
        return device.get(out)

    outs = [*out_dtypes(backend), "in place"]
    for *_, head_dim in size.heads:
        for variant in itertools.product(_rotary_widths(head_dim), (False, True), outs):
            what = f"rotate {head_dim} {variant}"
            assert_like_reference(backend, run, head_dim, *variant, what=what)


def store_kv_has_the_bits_of_norm_then_rotate_then_a_plain_store(backend, size=FULL):
    device, chunks = Device(backend), [(0, 0, 7)]
    for (num_heads, num_kv_heads, dim), interleaved in itertools.product(size.heads, (False, True)):
        heads, keys = Attention(num_heads, num_kv_heads, dim, dim**-0.5), num_heads * dim
        values = keys + num_kv_heads * dim
        rows = normal(7, 7, values + num_kv_heads * dim)
        parts = {
            "q_norm": slice(keys),
            "k_norm": slice(keys, values),
            "v_norm": slice(values, None),
        }
        norms = {name: device.norm("rms", dim, seed=seed) for seed, name in enumerate(parts)}
        for turned in _rotary_widths(dim)[-2:]:
            qkv, rotary = device.put(rows), device.put(rotary_table(7, turned))
            for name, columns in parts.items():
                backend.norm(qkv[:, columns], qkv[:, columns], norms[name])
            turning, batch = qkv[:, :values], device.batch(chunks)
            backend.rotate(turning, turning, rotary, batch, dim, interleaved=interleaved)
            unfused = Paged(device, heads, [device.get(qkv)])
            fused = Paged(device, heads, [rows], rotary=rotary, interleaved=interleaved, **norms)
            what = f"{heads}, {turned} turned, interleaved {interleaved}"
            assert_same_bits(fused.step(chunks), unfused.step(chunks), what)
            queries, _ = fused.store(chunks)
            assert_same_bits(device.get(queries), device.get(qkv[:, :keys]), f"queries of {what}")


def angles_by_row_give_the_bits_of_those_by_position(backend, size=FULL):
    device, chunks = Device(backend), [(1, 0, 4), (0, 0, 3)]
    num_heads, num_kv_heads, dim = size.heads[0]
    table, rows = rotary_table(4, dim), normal(7, 7, (num_heads + 2 * num_kv_heads) * dim)
    by_row = dict(rotary=device.put(table[[0, 1, 2, 3, 0, 1, 2]]), by_row=True)
    for int8 in (False, True):
        heads, results = Attention(num_heads, num_kv_heads, dim, dim**-0.5, int8=int8), []
        for angles in (dict(rotary=device.put(table)), by_row):
            x = device.put(rows)
            backend.rotate(x, x, batch=device.batch(chunks), head_dim=dim, **angles)
            paged = Paged(device, heads, [rows[4:], rows[:4]], **angles)
            results.append((device.get(x), paged.step(chunks)))
        for ours, expected in zip(*results, strict=True):
            assert_same_bits(ours, expected, f"{heads}")


CASES = [
    pointwise_matches_float64_within_its_views_and_rows,
    a_fused_epilogue_has_the_bits_of_pointwise,
    a_norm_of_groups_has_the_bits_of_each_alone_and_then_an_addition,
    rotate_matches_float64,
    angles_by_row_give_the_bits_of_those_by_position,
    store_kv_has_the_bits_of_norm_then_rotate_then_a_plain_store,
]
