"""The op cases hold for the reference, and catch the faults that they are there for."""

from dataclasses import replace

import numpy as np
import pytest

from samebit.kernels.reference.backend import ReferenceBackend
from tests.kernels.op_cases import CASES, SMALL
from tests.kernels.ops import attention, linear, sampling


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.__name__)
def test_the_reference_is_invariant_too(case):
    case(ReferenceBackend("bfloat16"), SMALL)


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
        (WindowIsOneTooLong, attention.windows_and_soft_caps_match_the_reference),
        (MultipliesUnusedCacheByZero, attention.block_size_order_and_unused_cache_change_no_bit),
        (SeedsAreCutTo32Bits, sampling.draws_follow_the_distribution_along_every_key),
        (NoiseFollowsTheRow, sampling.a_draw_is_the_same_alone_and_among_others),
    ],
)
def test_a_planted_fault_is_caught(faulty, case):
    with pytest.raises(AssertionError):
        case(faulty("float32"), SMALL)
