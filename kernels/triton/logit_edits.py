"""Penalties, biases and masks on logits, and the scatter that stores sampled tokens."""

import numpy as np
import torch
import triton.language as tl

from samebit.kernels.dtypes import HostArray
from samebit.kernels.interface import Penalties
from samebit.kernels.triton.language import INFINITY, kernel, load_float, multiply
from samebit.kernels.triton.launcher import Launcher, Tensor, ceil_div

BLOCK = tl.constexpr(1024)
OWN_TOKENS = tl.constexpr(32)
OTHER_TOKENS = tl.constexpr(128)


@kernel()
def _scatter(
    table: tl.tensor,
    entries: tl.tensor,
    values: tl.tensor,
    num_entries: tl.tensor,
    table_stride: tl.tensor,
    values_stride: tl.tensor,
    ADD: tl.constexpr,
) -> None:
    """An entry is a row, a column and a value, which `values` overrides if it is given."""
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    live = index < num_entries
    entry = entries + 3 * index
    places = table + tl.load(entry, mask=live).to(tl.int64) * table_stride
    places += tl.load(entry + 1, mask=live)
    source = entry + 2 if values is None else values + index * values_stride
    new = tl.load(source, mask=live).to(table.dtype.element_ty, bitcast=True)
    if ADD:
        new += tl.load(places, mask=live)
    tl.store(places, new, mask=live)


@kernel()
def _penalize(
    logits: tl.tensor,
    tokens: tl.tensor,
    entries: tl.tensor,
    vocab: tl.tensor,
    logits_stride: tl.tensor,
    tokens_stride: tl.tensor,
) -> None:
    """Only a token's first place in the history writes its logit, so no two programs race."""
    entry = entries + 7 * tl.program_id(1)
    history = tokens + tl.load(entry + 1).to(tl.int64) * tokens_stride
    prompt_length, length = tl.load(entry + 2), tl.load(entry + 3)
    if tl.program_id(0) * OWN_TOKENS >= length:
        return
    places = tl.program_id(0) * OWN_TOKENS + tl.arange(0, OWN_TOKENS)
    own = tl.load(history + places, mask=places < length, other=-1)
    earlier = tl.full((OWN_TOKENS, OTHER_TOKENS), 0, tl.int32)
    uses = tl.full((OWN_TOKENS, OTHER_TOKENS), 0, tl.int32)
    for start in range(0, length, OTHER_TOKENS):
        others = (start + tl.arange(0, OTHER_TOKENS))[None, :]
        same = own[:, None] == tl.load(history + others, mask=others < length, other=-1)
        earlier += (same & (others < places[:, None])).to(tl.int32)
        uses += (same & (others >= prompt_length)).to(tl.int32)
    first = (tl.sum(earlier, 1) == 0) & (own >= 0) & (own < vocab)
    num_uses = tl.sum(uses, 1).to(tl.float32)

    targets = logits + tl.load(entry).to(tl.int64) * logits_stride + own
    values = tl.load(targets, mask=first, other=0.0)
    repetition = load_float(entry + 4)
    values = tl.where(values > 0.0, tl.div_rn(values, repetition), multiply(values, repetition))
    values -= multiply(num_uses, load_float(entry + 5))
    values -= tl.where(num_uses > 0.0, load_float(entry + 6), 0.0)
    tl.store(targets, values, mask=first)


@kernel()
def _mask(
    logits: tl.tensor,
    entries: tl.tensor,
    vocab: tl.tensor,
    logits_stride: tl.tensor,
    entry_stride: tl.tensor,
) -> None:
    """An entry is a row's number, followed by a bit for each token that is allowed."""
    entry = entries + tl.program_id(0) * entry_stride
    ids = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    words = tl.load(entry + 1 + ids // 32, mask=ids < vocab, other=-1)
    row = logits + tl.load(entry).to(tl.int64) * logits_stride
    tl.store(row + ids, -INFINITY, mask=((words >> (ids % 32)) & 1) == 0)


def scatter(
    launcher: Launcher,
    table: Tensor,
    slots: HostArray,
    columns: HostArray,
    values: Tensor | HostArray,
) -> None:
    if isinstance(values, torch.Tensor):
        entries = launcher.table(slots, columns, np.zeros_like(slots))
        _launch_scatter(launcher, table, entries, values, add=False)
    else:
        _launch_scatter(
            launcher, table, launcher.table(slots, columns, values[: len(slots)]), None, add=False
        )


def add_bias(
    launcher: Launcher, logits: Tensor, rows: HostArray, ids: HostArray, biases: HostArray
) -> None:
    _launch_scatter(
        launcher, logits, launcher.table(rows, ids, biases.astype(np.float32)), None, add=True
    )


def _launch_scatter(
    launcher: Launcher, table: Tensor, entries: Tensor, values: Tensor | None, add: bool
) -> None:
    strides = (table.stride(0), 0 if values is None else values.stride(0))
    grid = (ceil_div(len(entries), BLOCK.value),)
    launcher.launch(_scatter, grid, table, entries, values, len(entries), *strides, ADD=add)


def penalize(launcher: Launcher, logits: Tensor, tokens: Tensor, penalties: Penalties) -> None:
    entries = launcher.table(
        *(penalties.rows, penalties.slots, penalties.prompt_lengths, penalties.lengths),
        *(penalties.repetition, penalties.frequency, penalties.presence),
    )
    grid = (ceil_div(int(penalties.lengths.max(initial=0)), OWN_TOKENS.value), len(entries))
    sizes = (logits.shape[1], logits.stride(0), tokens.stride(0))
    launcher.launch(_penalize, grid, logits, tokens, entries, *sizes, num_warps=8)


def mask(launcher: Launcher, logits: Tensor, rows: HostArray, allowed: HostArray) -> None:
    entries, vocab = launcher.table(rows, allowed), logits.shape[1]
    grid = (len(rows), ceil_div(vocab, BLOCK.value))
    launcher.launch(_mask, grid, logits, entries, vocab, logits.stride(0), entries.stride(0))
