"""The frame of attention, which all arithmetics share.

Positions fall into segments of 256, counted from position 0. Each segment gets a softmax of its
own, in base 2, and the segments are folded from left to right. A sink is folded in last, as a
segment with one score and a value of zero.
"""

from typing import NamedTuple

import numpy as np

from samebit.kernels.dtypes import HostArray
from samebit.kernels.interface import Attention
from samebit.kernels.reference.elementary import LOG2_E, exp2, tanh
from samebit.kernels.reference.float32 import div, fma, larger, mul, sub

SEGMENT = 256
NO_SCORE = -3.0e38  # finite, so that the difference of two is 0 and not NaN


class Softmax(NamedTuple):
    """Some positions' share of each query's result. Where the total is 0, it saw none of them."""

    largest: HostArray  # [..., 1]: the largest score
    total: HostArray  # [..., 1]: the sum of the weights, exp2(score - largest)
    sums: HostArray  # [..., head_dim]: the weighted sum of the values


def scores_of(products: HostArray, heads: Attention, biases: HostArray | None) -> HostArray:
    """Scales, biases and caps the products of queries and keys, into scores in base 2."""
    scores = mul(products, score_factor(heads))
    if biases is not None:
        scores = fma(biases, div(1.0, heads.soft_cap) if heads.soft_cap else LOG2_E, scores)
    return capped(scores, heads)


def score_factor(heads: Attention) -> HostArray:
    """Returns what turns a product into a score in base 2, or into the argument of a cap's tanh."""
    return div(heads.scale, heads.soft_cap) if heads.soft_cap else mul(heads.scale, LOG2_E)


def capped(scores: HostArray, heads: Attention) -> HostArray:
    return mul(tanh(scores), mul(heads.soft_cap, LOG2_E)) if heads.soft_cap else scores


def fold(left: Softmax, right: Softmax) -> Softmax:
    largest = larger(left.largest, right.largest)
    old_share, new_share = exp2(sub(left.largest, largest)), exp2(sub(right.largest, largest))
    total = fma(right.total, new_share, mul(left.total, old_share))
    both = largest, total, fma(right.sums, new_share, mul(left.sums, old_share))
    return Softmax._make(
        np.where(right.total == 0, ours, np.where(left.total == 0, theirs, folded))
        for ours, theirs, folded in zip(left, right, both, strict=True)
    )


def result_of(softmax: Softmax, sinks: HostArray | None) -> HostArray:
    """Divides the sums by the total, which counts `sinks`. They broadcast against it."""
    if sinks is None:
        return mul(softmax.sums, div(1.0, softmax.total))
    sinks = mul(sinks, LOG2_E)
    largest = larger(softmax.largest, sinks)
    share = exp2(sub(softmax.largest, largest))
    return mul(softmax.sums, div(share, fma(softmax.total, share, exp2(sub(sinks, largest)))))
