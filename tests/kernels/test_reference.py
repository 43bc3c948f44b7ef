"""The reference has the CPU's bits, and the op cases catch the faults that they are there for."""

from dataclasses import replace
from itertools import product

import numpy as np
import pytest

from samebit.kernels.cpu.backend import CpuBackend
from samebit.kernels.reference.backend import ReferenceBackend
from tests.kernels.op_cases import CASES, SMALL, digest
from tests.kernels.ops import attention, linear, quantized, recurrent, sampling
from tests.kernels.ops.extremes import extreme_outputs
from tests.kernels.ops.harness import Device, bits

# These cases reach every place where the order of a sum depends on the dtype.
BY_DTYPE = [
    linear.linear_matches_float64_at_odd_shapes,
    attention.windows_and_soft_caps_match_float64,
    quantized.activations_beyond_float16_stay_finite_and_the_others_are_rounded,
]


@pytest.mark.parametrize(
    ("case", "dtype"),
    [*((case, "bfloat16") for case in CASES), *product(BY_DTYPE, ["float16", "float32"])],
)
def test_the_reference_passes_each_case_with_the_cpus_bits(case, dtype):
    ours = digest(case, ReferenceBackend(dtype), SMALL)
    # This case downloads states, whose layout is each backend's own.
    if case is not recurrent.a_state_from_within_a_chunk_is_gone_on_from_with_the_same_bits:
        assert ours == digest(case, CpuBackend(dtype, num_threads=1), SMALL)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
def test_the_reference_flushes_and_overflows_as_the_cpu_does(dtype):
    ours, cpu = Device(ReferenceBackend(dtype)), Device(CpuBackend(dtype, num_threads=1))
    for (op, a), (_, b) in zip(extreme_outputs(ours), extreme_outputs(cpu), strict=True):
        np.testing.assert_array_equal(bits(a), bits(b), op)


class OneRowIsSpecial(ReferenceBackend):
    def linear(self, out, *arguments, **options):
        super().linear(out, *arguments, **options)
        if len(out) == 1:
            out[...] = np.nextafter(out, np.inf)


class WindowIsOneTooLong(ReferenceBackend):
    def attention(self, out, q, cache, table, batch, heads):
        heads = replace(heads, window=heads.window and heads.window + 1)
        super().attention(out, q, cache, table, batch, heads)


class MultipliesUnusedCacheByZero(ReferenceBackend):
    def attention(self, out, q, cache, table, batch, heads):
        super().attention(out, q, cache, table, batch, heads)
        for row, (slot, position) in enumerate(batch.places()):
            out[row] += 0 * cache[table[slot, position // cache.shape[1]]].sum()


class SeedsAreCutTo32Bits(ReferenceBackend):
    def sample(self, out, logits, draws):
        super().sample(out, logits, replace(draws, seeds=draws.seeds.astype(np.uint32)))


class NoiseFollowsTheRow(ReferenceBackend):
    def sample(self, out, logits, draws):
        super().sample(out, logits, replace(draws, choices=draws.choices + draws.rows))


@pytest.mark.parametrize(
    ("faulty", "case"),
    [
        (OneRowIsSpecial, linear.linear_gives_a_row_the_same_bits_in_any_batch),
        (WindowIsOneTooLong, attention.windows_and_soft_caps_match_float64),
        (MultipliesUnusedCacheByZero, attention.block_size_order_and_unused_cache_change_no_bit),
        (SeedsAreCutTo32Bits, sampling.draws_follow_the_distribution_along_every_key),
        (NoiseFollowsTheRow, sampling.a_draw_is_the_same_alone_and_among_others),
    ],
)
def test_a_planted_fault_is_caught(faulty, case):
    with pytest.raises(AssertionError):
        case(faulty("float32"), SMALL)
