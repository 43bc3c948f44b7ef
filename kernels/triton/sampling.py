"""Choosing tokens, with no sort and no float sum. The same logits give the CPU's token.

A token's gap is (logit - largest) / temperature. Min-p keeps gaps of at least log(min_p). Top-p
adds integer weights, exp(gap) * 2^30 rounded. The winner has the largest gap + noise.

Each row is read by many programs, a part each. Top-k and top-p keep a prefix of the order of keys,
so they come down to one key, the cut. Bisection finds it on a shortlist of the row's best tokens;
only if the cut lies beyond that list does one program search the whole row.
"""

import numpy as np
import torch
import triton
import triton.language as tl

from samebit.kernels.interface import Draws
from samebit.kernels.triton.elementary import exp, log
from samebit.kernels.triton.language import INFINITY, flush, inline, kernel, load_float
from samebit.kernels.triton.launcher import Launcher, Tensor, ceil_div
from samebit.kernels.triton.noise import gumbel_noise
from samebit.kernels.triton.ranking import (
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
# Level i holds the tokens with gaps above -1.5 * (i + 1), and the last level holds all.
LEVELS = tl.constexpr(16)
LEVEL_STEP = tl.constexpr(1.5)
MAX_SHORTLIST = 8192
SEARCH_BLOCK = tl.constexpr(4096)
NO_CUT = tl.constexpr(NO_KEY.value + 1)


@inline
def _read_draw(
    draws: tl.tensor, maxima: tl.tensor, NUM_PARTS: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """Returns this program's draw, its best key, if it is random, and if top-k or top-p apply."""
    draw = draws + tl.program_id(0) * FIELDS
    best = tl.max(load_part_keys(maxima, tl.program_id(0), NUM_PARTS))
    random = (flush(load_float(draw + TEMPERATURE)) != 0.0) & (tl.abs(logit_of(best)) < INFINITY)
    truncated = random & ((tl.load(draw + TOP_K) > 0) | (load_float(draw + TOP_P) < 1.0))
    return draw, best, random, truncated


@inline
def _row(draw: tl.tensor, logits: tl.tensor, stride: tl.tensor) -> tl.tensor:
    return logits + tl.load(draw + ROW).to(tl.int64) * stride


@inline
def _gaps(keys: tl.tensor, draw: tl.tensor, best: tl.tensor) -> tl.tensor:
    return flush(tl.div_rn(flush(logit_of(keys) - logit_of(best)), load_float(draw + TEMPERATURE)))


@inline
def _candidates(
    draw: tl.tensor, best: tl.tensor, row: tl.tensor, ids: tl.tensor, vocab: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Returns the tokens' keys and gaps. A token that fails min-p gets NO_KEY."""
    keys, min_p = load_keys(row, ids, vocab), flush(load_float(draw + MIN_P))
    gaps = _gaps(keys, draw, best)
    least_gap = tl.where(min_p > 0.0, log(min_p), -3.4028234663852886e38)
    return tl.where(gaps >= least_gap, keys, NO_KEY), gaps


@inline
def _weights(gaps: tl.tensor, counted: tl.tensor) -> tl.tensor:
    return tl.where(counted, tl.fma(exp(gaps), 2.0**30, 0.5), 0.0).to(tl.int32).to(tl.int64)


@inline
def _levels(keys: tl.tensor, gaps: tl.tensor) -> tl.tensor:
    levels = tl.minimum(gaps * (-1 / LEVEL_STEP), LEVELS - 1.0)
    return tl.where(keys >= NO_CUT, levels, LEVELS + 0.0).to(tl.int32)


@kernel()
def _find_maxima(
    maxima: tl.tensor, draws: tl.tensor, logits: tl.tensor, vocab: tl.tensor, stride: tl.tensor
) -> None:
    ids = tl.program_id(1) * PART + tl.arange(0, PART)
    keys = load_keys(_row(draws + tl.program_id(0) * FIELDS, logits, stride), ids, vocab)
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
    draw, best, _, truncated = _read_draw(draws, maxima, NUM_PARTS)
    if truncated:
        ids = tl.program_id(1) * PART + tl.arange(0, PART)
        keys, gaps = _candidates(draw, best, _row(draw, logits, stride), ids, vocab)
        survey = surveys + (tl.program_id(0) * NUM_PARTS + tl.program_id(1)) * (LEVELS + 1)
        levels = _levels(keys, gaps)
        # One sum counts four levels, in 16 bits each.
        for first in range(0, LEVELS, 4):
            ones = tl.full((PART,), 0x0001000100010001, tl.int64)
            shifts = (16 * tl.minimum(tl.maximum(levels - first, 0), 3)).to(tl.int64)
            packed = tl.sum(tl.where(levels < first + 4, ones << shifts, 0))
            lanes = tl.arange(0, 4)
            tl.store(survey + first + lanes, (packed >> (16 * lanes).to(tl.int64)) & 0xFFFF)
        tl.store(survey + LEVELS, tl.sum(_weights(gaps, keys >= NO_CUT)))


@inline
def _read_surveys(
    surveys: tl.tensor, capacity: tl.tensor, NUM_PARTS: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """Returns the deepest level that fits the shortlist (or -1), each part's count at that level,
    and the count and weight of all tokens that pass min-p.
    """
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
    draw, best, _, truncated = _read_draw(draws, maxima, NUM_PARTS)
    if truncated:
        level, listed, _survivors, _weight = _read_surveys(surveys, capacity, NUM_PARTS)
        before = tl.sum(tl.where(tl.arange(0, listed.shape[0]) < tl.program_id(1), listed, 0))
        ids = tl.program_id(1) * PART + tl.arange(0, PART)
        keys, gaps = _candidates(draw, best, _row(draw, logits, stride), ids, vocab)
        chosen = _levels(keys, gaps) <= level
        places = before + tl.cumsum(chosen.to(tl.int32), 0) - 1
        tl.store(shortlists + tl.program_id(0) * capacity + places, keys, mask=chosen)


@inline
def _measure(
    source: tl.tuple, use_list: tl.tensor, pivot: tl.tensor, WEIGH: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """Returns the count or weight of the keys from `pivot` up, their least, and the next key."""
    shortlist, num_listed, draw, best, row, vocab = source
    amounts = tl.full((SEARCH_BLOCK,), 0, tl.int64)
    above = tl.full((SEARCH_BLOCK,), 0, tl.int64) + best
    below = tl.full((SEARCH_BLOCK,), NO_KEY, tl.int64)
    for start in range(0, tl.where(use_list, num_listed, vocab), SEARCH_BLOCK):
        at = start + tl.arange(0, SEARCH_BLOCK)
        if use_list:
            keys = tl.load(shortlist + at, mask=at < num_listed, other=NO_KEY)
            gaps = _gaps(keys, draw, best)
        else:
            keys, gaps = _candidates(draw, best, row, at, vocab)
        amounts += _weights(gaps, keys >= pivot) if WEIGH else (keys >= pivot).to(tl.int64)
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
    """Returns the highest key from which the count or weight of the keys reaches `target`."""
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
    draw, best, _, truncated = _read_draw(draws, maxima, NUM_PARTS)
    if truncated:
        _level, listed, num_survivors, total = _read_surveys(surveys, capacity, NUM_PARTS)
        num_listed = tl.sum(listed)
        shortlist = shortlists + tl.program_id(0) * capacity
        source = (shortlist, num_listed, draw, best, _row(draw, logits, stride), vocab)
        cut = tl.full((), NO_CUT, tl.int64)
        top_k, top_p = tl.load(draw + TOP_K), load_float(draw + TOP_P)
        if (top_k > 0) & (top_k < num_survivors):
            cut = _bisect(source, top_k <= num_listed, cut, best, top_k, WEIGH=False)
            total = _measure(source, top_k <= num_listed, cut, WEIGH=True)[0]
        if top_p < 1.0:
            share = top_p.to(tl.float64) * total.to(tl.float64)
            target = tl.maximum(tl.ceil(share).to(tl.int64), 1)
            listed_weight = _measure(source, num_listed >= 0, cut, WEIGH=True)[0]
            cut = _bisect(source, target <= listed_weight, cut, best, target, WEIGH=True)
        tl.store(cuts + tl.program_id(0), cut)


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
    draw, best, random, truncated = _read_draw(draws, maxima, NUM_PARTS)
    if random:
        cut = tl.load(cuts + tl.program_id(0), mask=truncated, other=NO_CUT)
        part = tl.program_id(0) * NUM_PARTS + tl.program_id(1)
        row, ids = _row(draw, logits, stride), tl.program_id(1) * PART + tl.arange(0, PART)
        keys, gaps = _candidates(draw, best, row, ids, vocab)
        winner = tl.full((), NO_KEY, tl.int64)
        if tl.load(maxima + part) >= cut:
            seed = (tl.load(draw + SEED_LOW), tl.load(draw + SEED_HIGH))
            noise = gumbel_noise(seed, tl.load(draw + CHOICE), tl.load(draw + POSITION), ids)
            winner = tl.max(tl.where(keys >= cut, to_keys(gaps + noise, ids), NO_KEY))
        tl.store(winners + part, winner)
        if tl.load(draw + WRITE_BACK) != 0:
            scaled = tl.div_rn(tl.load(row + ids, mask=ids < vocab), load_float(draw + TEMPERATURE))
            tl.store(row + ids, tl.where(keys >= cut, scaled, -INFINITY), mask=ids < vocab)


@kernel()
def _choose(
    out: tl.tensor, winners: tl.tensor, maxima: tl.tensor, draws: tl.tensor, NUM_PARTS: tl.constexpr
) -> None:
    _draw, best, random, _truncated = _read_draw(draws, maxima, NUM_PARTS)
    token = tl.where(tl.abs(logit_of(best)) < INFINITY, id_of(best), -1)
    if random:
        token = id_of(tl.max(load_part_keys(winners, tl.program_id(0), NUM_PARTS)))
    tl.store(out + tl.program_id(0), token)


def sample(launcher: Launcher, out: Tensor, logits: Tensor, draws: Draws) -> None:
    count, vocab = len(draws.rows), logits.shape[1]
    table = launcher.table(
        *(draws.rows, draws.temperatures, draws.top_ks, draws.top_ps, draws.min_ps),
        *(draws.seeds, draws.seeds >> np.uint64(32), draws.choices, draws.positions),
        draws.write_back,
    )
    num_parts = ceil_div(vocab, PART.value)
    by_part = (count, num_parts)
    maxima, winners = launcher.empty((2, *by_part), torch.int64)
    cuts = launcher.empty((count,), torch.int64)
    launcher.launch(_find_maxima, by_part, maxima, table, logits, vocab, logits.stride(0))
    # Each kernel decides for itself, row by row. These tests only save empty launches.
    random = draws.temperatures != 0
    common = (maxima, table, logits, vocab, logits.stride(0), num_parts)
    if (random & ((draws.top_ks > 0) | (draws.top_ps < 1))).any():
        capacity = min(MAX_SHORTLIST, ceil_div(vocab, 8))
        shortlists = launcher.empty((count, capacity), torch.int64)
        surveys = launcher.empty((*by_part, LEVELS.value + 1), torch.int64)
        launcher.launch(_survey, by_part, surveys, *common)
        lists = (shortlists, capacity, surveys)
        launcher.launch(_shortlist, by_part, *lists, *common, num_warps=8)
        launcher.launch(_find_cut, (count,), cuts, *lists, *common, num_warps=16)
    if random.any():
        launcher.launch(_race, by_part, winners, cuts, *common, num_warps=8)
    launcher.launch(_choose, (count,), out, winners, maxima, table, num_parts, num_warps=1)
