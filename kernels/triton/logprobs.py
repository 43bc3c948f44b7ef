"""Log-softmax, ranks and best tokens, for the tokens that are asked for and no others.

Order: a logprob is (logit - maximum) - log(the sum of exp(logit - maximum)), which is summed in the
16 lanes of `norms.py`.
"""

import torch
import triton.language as tl

from samebit.kernels.dtypes import HostArray
from samebit.kernels.triton.elementary import exp, log
from samebit.kernels.triton.language import dot, kernel
from samebit.kernels.triton.launcher import Launcher, Tensor, ceil_div
from samebit.kernels.triton.norms import LANES, sum_lanes
from samebit.kernels.triton.ranking import (
    NO_KEY,
    PART,
    id_of,
    load_keys,
    load_part_keys,
    logit_of,
    to_keys,
)

ROW, NUM_TOP, NORMALIZE, FIELDS = (tl.constexpr(column) for column in range(4))
RANK_BLOCK = tl.constexpr(8192)


@kernel()
def _find_maxima(
    maxima: tl.tensor, entries: tl.tensor, logits: tl.tensor, vocab: tl.tensor, stride: tl.tensor
) -> None:
    row = logits + tl.load(entries + tl.program_id(0) * FIELDS + ROW).to(tl.int64) * stride
    keys = load_keys(row, tl.program_id(1) * PART + tl.arange(0, PART), vocab)
    tl.store(maxima + tl.program_id(0) * tl.num_programs(1) + tl.program_id(1), tl.max(keys))


@kernel()
def _sum_exponentials(
    log_sums: tl.tensor,
    maxima: tl.tensor,
    entries: tl.tensor,
    logits: tl.tensor,
    vocab: tl.tensor,
    stride: tl.tensor,
    NUM_PARTS: tl.constexpr,
) -> None:
    """Computes the log of a row's sum. A dot with ones adds each lane's terms in order."""
    entry = tl.program_id(0)
    if tl.load(entries + entry * FIELDS + NORMALIZE) == 0:
        return
    row = logits + tl.load(entries + entry * FIELDS + ROW).to(tl.int64) * stride
    largest = logit_of(tl.max(load_part_keys(maxima, entry, NUM_PARTS)))
    ids = tl.arange(0, PART // LANES)[:, None] * LANES + tl.arange(0, LANES)[None, :]
    ones, sums = tl.full((1, PART // LANES), 1.0, tl.float32), tl.full((1, LANES), 0.0, tl.float32)
    for start in tl.range(0, vocab, PART, num_stages=4):
        values = tl.load(row + start + ids, mask=start + ids < vocab)
        sums = dot(ones, tl.where(start + ids < vocab, exp(values - largest), 0.0), sums)
    total = tl.sum(sum_lanes(sums))
    tl.store(log_sums + entry, tl.where(total >= 1.0, log(total), float("nan")))


@kernel()
def _score(
    ids: tl.tensor,
    values: tl.tensor,
    ranks: tl.tensor,
    ids_stride: tl.tensor,
    values_stride: tl.tensor,
    ranks_stride: tl.tensor,
    num_given: tl.tensor,
    log_sums: tl.tensor,
    maxima: tl.tensor,
    entries: tl.tensor,
    logits: tl.tensor,
    vocab: tl.tensor,
    stride: tl.tensor,
    NUM_PARTS: tl.constexpr,
) -> None:
    """A program for each given token of an entry, and one for its best tokens."""
    entry = (tl.program_id(0) // (num_given + 1)).to(tl.int64)
    column = tl.program_id(0) % (num_given + 1)
    fields = entries + entry * FIELDS
    row = logits + tl.load(fields + ROW).to(tl.int64) * stride
    ids += entry * ids_stride + column
    values += entry * values_stride + column
    ranks += entry * ranks_stride + column

    bests = load_part_keys(maxima, entry, NUM_PARTS)
    parts = tl.arange(0, bests.shape[0])
    normalize = tl.load(fields + NORMALIZE) != 0
    shift = tl.where(normalize, logit_of(tl.max(bests)), 0.0)
    log_sum = tl.load(log_sums + entry, mask=normalize, other=0.0)

    if column < num_given:
        token = tl.load(ids)
        if token >= 0:
            logit = tl.load(row + token)
            key = to_keys(logit, token)
            ahead = tl.full((RANK_BLOCK,), 0, tl.int32)
            for start in range(0, vocab, RANK_BLOCK):
                others = load_keys(row, start + tl.arange(0, RANK_BLOCK), vocab)
                ahead += (others > key).to(tl.int32)
            tl.store(values, logit - shift - log_sum)
            tl.store(ranks, tl.sum(ahead) + 1)
    else:
        # Take the best of the parts' bests, and find its successor within its own part.
        for rank in range(tl.load(fields + NUM_TOP)):
            best = tl.max(bests)
            part = id_of(best) // PART
            tl.store(ids + rank, id_of(best))
            tl.store(values + rank, tl.load(row + id_of(best)) - shift - log_sum)
            tl.store(ranks + rank, rank + 1)
            keys = load_keys(row, part * PART + tl.arange(0, PART), vocab)
            bests = tl.where(parts == part, tl.max(tl.where(keys < best, keys, NO_KEY)), bests)


def logprobs(
    launcher: Launcher,
    ids: Tensor,
    values: Tensor,
    ranks: Tensor,
    logits: Tensor,
    rows: HostArray,
    *,
    num_given: int,
    num_top: HostArray,
    normalize: HostArray,
) -> None:
    vocab = logits.shape[1]
    by_part = (len(rows), ceil_div(vocab, PART.value))
    maxima = launcher.empty(by_part, torch.int64)
    log_sums = launcher.empty((len(rows),), torch.float32)
    entries = launcher.table(rows, num_top, normalize)
    common = (maxima, entries, logits, vocab, logits.stride(0))
    launcher.launch(_find_maxima, by_part, *common)
    launcher.launch(_sum_exponentials, (len(rows),), log_sums, *common, by_part[1])
    outputs = (ids, values, ranks, ids.stride(0), values.stride(0), ranks.stride(0))
    grid = (len(rows) * (num_given + 1),)
    # Without a stated limit, ptxas spills a register to fit one more program on an SM.
    options = {"num_warps": 16, "maxnreg": 64}
    launcher.launch(_score, grid, *outputs, num_given, log_sums, *common, by_part[1], **options)
