"""Logits as integer keys, read in parts, for sampling and logprobs.

A key is an int64 that orders tokens by logit descending, then id ascending, and gives both back.
No two in a row are equal, and their maxima and counts are exact in any order.
"""

import triton
import triton.language as tl

from samebit.kernels.triton.language import INFINITY, flush, inline

PART = tl.constexpr(2048)  # logits in a program
NO_KEY = tl.constexpr(-(2**63) + 1)  # below that of any token
LAST_ID = tl.constexpr(2**31 - 1)


@inline
def to_keys(logits: tl.tensor, ids: tl.tensor) -> tl.tensor:
    # NaN ranks as +inf, so a row's best key shows it.
    bits = tl.where(logits == logits, flush(logits), INFINITY).to(tl.int32, bitcast=True)
    ordered = tl.where(bits < 0, bits ^ 0x7FFFFFFF, bits)
    return (ordered.to(tl.int64) << 32) + (ids ^ LAST_ID)


@inline
def logit_of(keys: tl.tensor) -> tl.tensor:
    ordered = (keys >> 32).to(tl.int32)
    return tl.where(ordered < 0, ordered ^ 0x7FFFFFFF, ordered).to(tl.float32, bitcast=True)


@inline
def id_of(keys: tl.tensor) -> tl.tensor:
    return keys.to(tl.int32) ^ LAST_ID


@inline
def load_keys(row: tl.tensor, ids: tl.tensor, vocab: tl.tensor) -> tl.tensor:
    logits = tl.load(row + ids, mask=ids < vocab, other=0.0)
    return tl.where(ids < vocab, to_keys(logits, ids), NO_KEY)


@inline
def load_part_keys(keys: tl.tensor, entry: tl.tensor, NUM_PARTS: tl.constexpr) -> tl.tensor:
    """Loads row `entry` of [entries, NUM_PARTS], padded to a power of two."""
    parts = tl.arange(0, triton.next_power_of_2(NUM_PARTS))
    return tl.load(keys + entry * NUM_PARTS + parts, mask=parts < NUM_PARTS, other=NO_KEY)
