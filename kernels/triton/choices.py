"""Sorting a step's choices by the matrix that they name, on the device.

Choice c is part c % top_k of row c // top_k. Each matrix's choices are cut into tiles of rows. The
host knows only the most tiles that a step can need: it launches those, and the spare ones return.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
import triton.language as tl

from samebit.kernels.triton.batch import Extent
from samebit.kernels.triton.language import inline, kernel, live_rows
from samebit.kernels.triton.launcher import Launcher, Tensor

BLOCK = tl.constexpr(1024)


class Choices(NamedTuple):
    """Those of `height` rows from `first_row`, which they count as row 0."""

    order: Tensor  # int32 [height * top_k]
    ranges: Tensor  # int32 [matrices, 2]: where a matrix's choices start in `order`, and how many
    top_k: int
    first_row: int
    height: int

    def most_tiles(self, rows: int) -> int:
        """At worst, every matrix that is chosen ends in a tile of one row."""
        chosen = min(len(self.ranges), len(self.order))
        return chosen + (len(self.order) - chosen) // rows


@inline
def _load_ids(
    ids: tl.tensor, choices: tl.tensor, end: tl.tensor, top_k: tl.tensor, stride: tl.tensor
) -> tl.tensor:
    places = ids + (choices // top_k).to(tl.int64) * stride + choices % top_k
    return tl.load(places, mask=choices < end, other=-1)


@kernel()
def _sort_choices(
    order: tl.tensor,
    ranges: tl.tensor,
    ids: tl.tensor,
    enabled: tl.tensor,
    count: tl.tensor,
    limit: tl.tensor,
    first_row: tl.tensor,
    top_k: tl.tensor,
    stride: tl.tensor,
) -> None:
    """A program counts the choices of the matrices before its own, and lists its own after them."""
    matrix, end = tl.program_id(0), (live_rows(count, limit) - first_row) * top_k
    if enabled is not None:
        end *= tl.load(enabled + matrix)
    earlier = tl.full((BLOCK,), 0, tl.int32)
    for start in range(0, end, BLOCK):
        named = _load_ids(ids, start + tl.arange(0, BLOCK), end, top_k, stride)
        earlier += ((named >= 0) & (named < matrix)).to(tl.int32)
    first, found = tl.sum(earlier), tl.full((), 0, tl.int32)
    for start in range(0, end, BLOCK):
        choices = start + tl.arange(0, BLOCK)
        own = (_load_ids(ids, choices, end, top_k, stride) == matrix).to(tl.int32)
        tl.store(order + (first + found - 1 + tl.cumsum(own, 0)), choices, mask=own == 1)
        found += tl.sum(own)
    tl.store(ranges + 2 * matrix, first)
    tl.store(ranges + 2 * matrix + 1, found)


@inline
def find_choices(
    ranges: tl.tensor,
    num_matrices: tl.tensor,
    tile: tl.tensor,
    PADDED_MATRICES: tl.constexpr,
    ROWS: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """A tile's matrix, and the range of `order` that is left for it: none for a spare tile."""
    matrices = tl.arange(0, PADDED_MATRICES)
    firsts = tl.load(ranges + 2 * matrices, mask=matrices < num_matrices, other=0)
    counts = tl.load(ranges + 2 * matrices + 1, mask=matrices < num_matrices, other=0)
    tiles = (counts + ROWS - 1) // ROWS
    nth = tile - (tl.cumsum(tiles, 0) - tiles)
    own = (nth >= 0) & (nth < tiles)
    start, end = tl.where(own, firsts + nth * ROWS, 0), tl.where(own, firsts + counts, 0)
    return tl.sum(tl.where(own, matrices, 0)), tl.sum(start), tl.sum(end)


def sort_choices(
    launcher: Launcher,
    ids: Tensor,
    extent: Extent,
    num_matrices: int,
    row_bytes: int = 0,
    enabled: Tensor | None = None,
) -> Iterator[Choices]:
    """Slab by slab, so that the scratch memory's second half has `row_bytes` for each row.

    `enabled` is int32, and 0 for a matrix whose choices are to be dropped.
    """
    top_k, half = ids.shape[1], launcher.device.scratch_bytes // 2
    ranges = launcher.borrow((num_matrices, 2), torch.int32)
    most = min((half - ranges.nbytes) // (4 * top_k), half // max(row_bytes, 1))
    for first_row in range(0, extent.limit, most):
        height = min(most, extent.limit - first_row)
        order = launcher.borrow((height * top_k,), torch.int32, ranges.nbytes)
        sizes = (extent.count_on_device, first_row + height, first_row, top_k, ids.stride(0))
        args = (order, ranges, ids[first_row:], enabled, *sizes)
        launcher.launch(_sort_choices, (num_matrices,), *args)
        yield Choices(order, ranges, top_k, first_row, height)
