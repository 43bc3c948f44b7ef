"""Choosing tokens, with no sort and no float sum.

Each row is read by many programs, a part each. Every filter keeps a prefix of the order of keys,
so all three come down to one key, the cut. Top-k and top-p find it by bisection over integer counts
and weights, on a shortlist of the row's best tokens; only if the cut lies beyond that list does one
program search the whole row. The tokens from the cut up then race with their Gumbel noise.
"""

import numpy as np
import torch
import triton
import triton.language as tl

from samebit.kernels.interface import Draws
from samebit.kernels.triton.language import INFINITY, inline, kernel, load_float
from samebit.kernels.triton.ops import Ops, Tensor, ceil_div
from samebit.kernels.triton.ranking import (
    LAST_ID,
    NO_KEY,
    PART,
    id_of,
    load_keys,
    load_part_keys,
    logit_of,
    to_keys,
)

# The columns of the table of draws.
ROW, TEMPERATURE, TOP_K, TOP_P, MIN_P, SEED_LOW, SEED_HIGH, CHOICE, POSITION, WRITE_BACK, FIELDS = (
    tl.constexpr(column) for column in range(11)
)
# Level i holds the tokens within 1.5 * (i + 1) of the best logit, and the last level holds all.
LEVELS = tl.constexpr(16)
LEVEL_STEP = tl.constexpr(1.5)
MAX_SHORTLIST = 8192
SEARCH_BLOCK = tl.constexpr(4096)


@inline
def _scaled_keys(
    draw: tl.tensor, logits: tl.tensor, ids: tl.tensor, vocab: tl.tensor, stride: tl.tensor
) -> tl.tensor:
    temperature = load_float(draw + TEMPERATURE)
    row = logits + tl.load(draw + ROW).to(tl.int64) * stride
    return load_keys(row, ids, vocab, tl.where(temperature == 0.0, 1.0, temperature))


@inline
def _read_draw(
    draws: tl.tensor, maxima: tl.tensor, NUM_PARTS: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """This program's draw, its best key, the min-p cut, and whether it is random and truncated."""
    draw = draws + tl.program_id(0) * FIELDS
    best = tl.max(load_part_keys(maxima, tl.program_id(0), NUM_PARTS))
    lowest = tl.maximum(logit_of(best) + tl.log(load_float(draw + MIN_P)), -3.4028234e38)
    random = (load_float(draw + TEMPERATURE) != 0.0) & (tl.abs(logit_of(best)) < INFINITY)
    truncated = random & ((tl.load(draw + TOP_K) > 0) | (load_float(draw + TOP_P) < 1.0))
    return draw, best, to_keys(lowest, LAST_ID), random, truncated


@inline
def _weights(keys: tl.tensor, best: tl.tensor, cut: tl.tensor) -> tl.tensor:
    weights = tl.exp(logit_of(keys) - logit_of(best)) * 4294967296.0
    return tl.where(keys >= cut, weights, 0.0).to(tl.int64)


@inline
def _levels(keys: tl.tensor, best: tl.tensor, cut: tl.tensor) -> tl.tensor:
    levels = tl.minimum((logit_of(best) - logit_of(keys)) * (1 / LEVEL_STEP), LEVELS - 1.0)
    return tl.where(keys >= cut, levels, LEVELS + 0.0).to(tl.int32)


@kernel()
def _find_maxima(
    maxima: tl.tensor, draws: tl.tensor, logits: tl.tensor, vocab: tl.tensor, stride: tl.tensor
) -> None:
    ids = tl.program_id(1) * PART + tl.arange(0, PART)
    keys = _scaled_keys(draws + tl.program_id(0) * FIELDS, logits, ids, vocab, stride)
    tl.store(maxima + tl.program_id(0) * tl.num_programs(1) + tl.program_id(1), tl.max(keys))


@kernel()
def _survey(
    surveys: tl.tensor,
    maxima: tl.tensor,
    draws: tl.tensor,
    logits: tl.tensor,
    vocab: tl.tensor,
    stride: tl.tensor,
    NUM_PARTS: tl.constexpr,
) -> None:
    """`surveys` is [draws, parts, LEVELS + 1]: a part's count at each level, then its weight."""
    draw, best, cut, _, truncated = _read_draw(draws, maxima, NUM_PARTS)
    if truncated:
        ids = tl.program_id(1) * PART + tl.arange(0, PART)
        keys = _scaled_keys(draw, logits, ids, vocab, stride)
        survey = surveys + (tl.program_id(0) * NUM_PARTS + tl.program_id(1)) * (LEVELS + 1)
        levels = _levels(keys, best, cut)
        # One sum counts four levels, in 16 bits each.
        for first in range(0, LEVELS, 4):
            ones = tl.full((PART,), 0x0001000100010001, tl.int64)
            shifts = (16 * tl.minimum(tl.maximum(levels - first, 0), 3)).to(tl.int64)
            packed = tl.sum(tl.where(levels < first + 4, ones << shifts, 0))
            lanes = tl.arange(0, 4)
            tl.store(survey + first + lanes, (packed >> (16 * lanes).to(tl.int64)) & 0xFFFF)
        tl.store(survey + LEVELS, tl.sum(_weights(keys, best, cut)))


@inline
def _read_surveys(
    surveys: tl.tensor, capacity: tl.tensor, NUM_PARTS: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """The deepest level that fits the shortlist (or -1), and each part's count at that level."""
    parts = tl.arange(0, triton.next_power_of_2(NUM_PARTS))
    rows = surveys + (tl.program_id(0) * NUM_PARTS + parts) * (LEVELS + 1)
    inside = parts < NUM_PARTS
    levels = tl.arange(0, LEVELS)[None, :]
    counts = tl.load(rows[:, None] + levels, mask=inside[:, None], other=0)
    level = tl.sum((tl.sum(counts, 0) <= capacity).to(tl.int32)) - 1
    listed = tl.sum(tl.where(levels == level, counts, 0), 1).to(tl.int32)
    num_survivors = tl.sum(tl.load(rows + LEVELS - 1, mask=inside, other=0))
    return level, listed, num_survivors, tl.sum(tl.load(rows + LEVELS, mask=inside, other=0))


@kernel()
def _shortlist(
    shortlists: tl.tensor,
    capacity: tl.tensor,
    surveys: tl.tensor,
    maxima: tl.tensor,
    draws: tl.tensor,
    logits: tl.tensor,
    vocab: tl.tensor,
    stride: tl.tensor,
    NUM_PARTS: tl.constexpr,
) -> None:
    draw, best, cut, _, truncated = _read_draw(draws, maxima, NUM_PARTS)
    if truncated:
        level, listed, _survivors, _weight = _read_surveys(surveys, capacity, NUM_PARTS)
        before = tl.sum(tl.where(tl.arange(0, listed.shape[0]) < tl.program_id(1), listed, 0))
        ids = tl.program_id(1) * PART + tl.arange(0, PART)
        keys = _scaled_keys(draw, logits, ids, vocab, stride)
        chosen = _levels(keys, best, cut) <= level
        places = before + tl.cumsum(chosen.to(tl.int32), 0) - 1
        tl.store(shortlists + tl.program_id(0) * capacity + places, keys, mask=chosen)


@inline
def _measure(
    source: tl.tuple, use_list: tl.tensor, pivot: tl.tensor, WEIGH: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """The count or weight of the keys from `pivot` up, the least of those, and the next below."""
    shortlist, num_listed, draw, logits, vocab, stride, best = source
    amounts = tl.full((SEARCH_BLOCK,), 0, tl.int64)
    above = tl.full((SEARCH_BLOCK,), 0, tl.int64) + best
    below = tl.full((SEARCH_BLOCK,), NO_KEY, tl.int64)
    for start in range(0, tl.where(use_list, num_listed, vocab), SEARCH_BLOCK):
        at = start + tl.arange(0, SEARCH_BLOCK)
        if use_list:
            keys = tl.load(shortlist + at, mask=at < num_listed, other=NO_KEY)
        else:
            keys = _scaled_keys(draw, logits, at, vocab, stride)
        amounts += _weights(keys, best, pivot) if WEIGH else (keys >= pivot).to(tl.int64)
        above = tl.where(keys >= pivot, tl.minimum(above, keys), above)
        below = tl.where(keys >= pivot, below, tl.maximum(below, keys))
    return tl.sum(amounts), tl.min(above), tl.max(below)


@inline
def _bisect(
    source: tl.tuple,
    use_list: tl.tensor,
    low: tl.tensor,
    high: tl.tensor,
    target: tl.tensor,
    WEIGH: tl.constexpr,
) -> tl.tensor:
    """The highest key from which the count or weight reaches `target`. Bounds snap to real keys."""
    while low < high:
        middle = (low | high) - ((low ^ high) >> 1)  # the mean, rounded up, without overflow
        amount, above, below = _measure(source, use_list, middle, WEIGH)
        low = tl.where(amount >= target, above, low)
        high = tl.where(amount >= target, high, below)
    return low


@kernel()
def _find_cut(
    cuts: tl.tensor,
    shortlists: tl.tensor,
    capacity: tl.tensor,
    surveys: tl.tensor,
    maxima: tl.tensor,
    draws: tl.tensor,
    logits: tl.tensor,
    vocab: tl.tensor,
    stride: tl.tensor,
    NUM_PARTS: tl.constexpr,
) -> None:
    draw, best, cut, _, truncated = _read_draw(draws, maxima, NUM_PARTS)
    if truncated:
        _level, listed, num_survivors, total = _read_surveys(surveys, capacity, NUM_PARTS)
        num_listed = tl.sum(listed)
        shortlist = shortlists + tl.program_id(0) * capacity
        source = (shortlist, num_listed, draw, logits, vocab, stride, best)
        top_k, top_p = tl.load(draw + TOP_K), load_float(draw + TOP_P)
        if (top_k > 0) & (top_k < num_survivors):
            cut = _bisect(source, top_k <= num_listed, cut, best, top_k, WEIGH=False)
            total = _measure(source, top_k <= num_listed, cut, WEIGH=True)[0]
        if top_p < 1.0:
            target = tl.ceil(top_p.to(tl.float64) * total.to(tl.float64)).to(tl.int64)
            listed_weight = _measure(source, num_listed >= 0, cut, WEIGH=True)[0]
            cut = _bisect(source, target <= listed_weight, cut, best, target, WEIGH=True)
        tl.store(cuts + tl.program_id(0), cut)


@inline
def _gumbel_noise(draw: tl.tensor, ids: tl.tensor) -> tl.tensor:
    seed = tl.load(draw + SEED_HIGH).to(tl.int64) << 32
    seed |= tl.load(draw + SEED_LOW).to(tl.int64) & 0xFFFFFFFF
    zeros = ids * 0
    position, choice = zeros + tl.load(draw + POSITION), zeros + tl.load(draw + CHOICE)
    bits = tl.philox(seed, ids, position, choice, zeros)[0]
    # Winners have a small `uniform`, where float32 keeps all 32 bits: so take -log(1 - u) by its
    # series there.
    uniform = tl.minimum((bits.to(tl.float32) + 0.5) * 2.3283064365386963e-10, 0.99999994)
    series = uniform * (1.0 + uniform * (0.5 + uniform * (1 / 3)))
    return -tl.log(tl.where(uniform < 1 / 256, series, -tl.log(1.0 - uniform)))


@kernel()
def _race(
    winners: tl.tensor,
    cuts: tl.tensor,
    maxima: tl.tensor,
    draws: tl.tensor,
    logits: tl.tensor,
    vocab: tl.tensor,
    stride: tl.tensor,
    NUM_PARTS: tl.constexpr,
) -> None:
    draw, best, cut, random, truncated = _read_draw(draws, maxima, NUM_PARTS)
    if random:
        if truncated:
            cut = tl.load(cuts + tl.program_id(0))
        part = tl.program_id(0) * NUM_PARTS + tl.program_id(1)
        ids = tl.program_id(1) * PART + tl.arange(0, PART)
        keys = _scaled_keys(draw, logits, ids, vocab, stride)
        scaled = tl.where(keys >= cut, logit_of(keys), -INFINITY)
        winner = tl.full((), NO_KEY, tl.int64)
        if tl.load(maxima + part) >= cut:
            winner = tl.max(to_keys(scaled - logit_of(best) + _gumbel_noise(draw, ids), ids))
        tl.store(winners + part, winner)
        if tl.load(draw + WRITE_BACK) != 0:
            row = logits + tl.load(draw + ROW).to(tl.int64) * stride
            tl.store(row + ids, scaled, mask=ids < vocab)


@kernel()
def _choose(
    out: tl.tensor, winners: tl.tensor, maxima: tl.tensor, draws: tl.tensor, NUM_PARTS: tl.constexpr
) -> None:
    _draw, best, _cut, random, _truncated = _read_draw(draws, maxima, NUM_PARTS)
    token = tl.where(tl.abs(logit_of(best)) < INFINITY, id_of(best), -1)
    if random:
        token = id_of(tl.max(load_part_keys(winners, tl.program_id(0), NUM_PARTS)))
    tl.store(out + tl.program_id(0), token)


class SamplingOps(Ops):
    def sample(self, out: Tensor, logits: Tensor, draws: Draws) -> None:
        count, vocab = len(draws.rows), logits.shape[1]
        table = self._table(
            *(draws.rows, draws.temperatures, draws.top_ks, draws.top_ps, draws.min_ps),
            *(draws.seeds, draws.seeds >> np.uint64(32), draws.choices, draws.positions),
            draws.write_back,
        )
        num_parts = ceil_div(vocab, PART.value)
        by_part = (count, num_parts)
        maxima, winners = self._empty((2, *by_part), torch.int64)
        cuts = self._empty((count,), torch.int64)
        self._launch(_find_maxima, by_part, maxima, table, logits, vocab, logits.stride(0))
        # Each kernel decides for itself, row by row. These tests only save empty launches.
        random = draws.temperatures != 0
        common = (maxima, table, logits, vocab, logits.stride(0), num_parts)
        if (random & ((draws.top_ks > 0) | (draws.top_ps < 1))).any():
            capacity = min(MAX_SHORTLIST, ceil_div(vocab, 8))
            shortlists = self._empty((count, capacity), torch.int64)
            surveys = self._empty((*by_part, LEVELS.value + 1), torch.int64)
            self._launch(_survey, by_part, surveys, *common)
            lists = (shortlists, capacity, surveys)
            self._launch(_shortlist, by_part, *lists, *common, num_warps=8)
            self._launch(_find_cut, (count,), cuts, *lists, *common, num_warps=16)
        if random.any():
            self._launch(_race, by_part, winners, cuts, *common, num_warps=8)
        self._launch(_choose, (count,), out, winners, maxima, table, num_parts, num_warps=1)
