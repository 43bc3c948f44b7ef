"""Finding the choices that name each matrix, on the device.

Choice c is part c % top_k of row c // top_k. Each matrix's choices are cut into tiles of rows. The
host knows only the most tiles that a step can need: it launches those, and the spare ones return.

A large step sorts its choices first, once for all of a layer's matmuls. A small one does without
that launch: it has a tile for each choice, which looks through the others by itself.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import triton.language as tl

from samebit.kernels.triton.batch import Extent
from samebit.kernels.triton.language import inline, kernel, live_rows
from samebit.kernels.triton.launcher import Launcher, Tensor

BLOCK = tl.constexpr(1024)
MAX_UNSORTED = tl.constexpr(128)


class Choices(NamedTuple):
    """The matrices that the rows of `slab` chose. `ids` and `order` start at its first row."""

    slab: range
    ids: Tensor  # [rows, top_k]
    enabled: Tensor | None  # int32 [matrices]: 0 drops a matrix's choices
    count_on_device: Tensor
    num_matrices: int
    order: Tensor | None = None  # int32 [choices], sorted by matrix
    ranges: Tensor | None = None  # int32 [matrices, 2]: the start in `order`, and the number

    @property
    def top_k(self) -> int:
        return int(self.ids.shape[1])

    @property
    def size(self) -> int:
        return len(self.slab) * self.top_k

    @property
    def arguments(self) -> tuple[Any, ...]:
        """The arguments that `_sort_choices` takes, and that `find_choices` takes as a tuple."""
        rows = (self.count_on_device, self.slab.stop, self.slab.start)
        sizes = (self.top_k, self.ids.stride(0), self.num_matrices)
        return self.order, self.ranges, self.ids, self.enabled, *rows, *sizes

    def most_tiles(self, rows: int) -> int:
        """Returns the tiles of the worst case, in which each matrix's last tile has one row."""
        chosen = min(self.num_matrices, self.size)
        return chosen + (self.size - chosen) // rows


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
    num_matrices: tl.tensor,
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
    tile: tl.tensor, arguments: tl.tuple, PADDED_MATRICES: tl.constexpr, ROWS: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """Returns the tile's matrix, how many of its choices remain, and the next ROWS of those.

    For a spare tile none remain. If fewer than ROWS do, the last one is repeated.
    """
    order, ranges, ids, enabled, count, limit, first_row, top_k, stride, num_matrices = arguments
    if order is None:
        # The tile of a matrix's first choice takes the first ROWS, and so on.
        end, others = (live_rows(count, limit) - first_row) * top_k, tl.arange(0, MAX_UNSORTED)
        named = _load_ids(ids, tile, end, top_k, stride)
        is_valid = (named >= 0) & (named < num_matrices)
        matrix = tl.where(is_valid, named, 0).to(tl.int32)
        own = (_load_ids(ids, others, end, top_k, stride) == named).to(tl.int32)
        before = tl.sum(tl.where(others < tile, own, 0))
        left = tl.where(is_valid & (before % ROWS == 0), tl.sum(own) - before, 0)
        if enabled is not None:
            left *= tl.load(enabled + matrix)
        # The choice of rank r is at the index where the running count of `own` first passes r.
        ranks = before + tl.minimum(tl.arange(0, ROWS), left - 1)
        choices = tl.sum((tl.cumsum(own, 0)[None, :] <= ranks[:, None]).to(tl.int32), 1)
    else:
        matrices = tl.arange(0, PADDED_MATRICES)
        firsts = tl.load(ranges + 2 * matrices, mask=matrices < num_matrices, other=0)
        counts = tl.load(ranges + 2 * matrices + 1, mask=matrices < num_matrices, other=0)
        tiles = (counts + ROWS - 1) // ROWS
        nth = tile - (tl.cumsum(tiles, 0) - tiles)
        own = (nth >= 0) & (nth < tiles)
        matrix = tl.sum(tl.where(own, matrices, 0))
        left = tl.sum(tl.where(own, counts - nth * ROWS, 0))
        start = tl.sum(tl.where(own, firsts + nth * ROWS, 0))
        places = start + tl.minimum(tl.arange(0, ROWS), left - 1)
        choices = tl.load(order + places, mask=places >= start, other=0)
    return matrix, left, choices


def sort_choices(
    launcher: Launcher,
    ids: Tensor,
    extent: Extent,
    num_matrices: int,
    row_bytes: int = 0,
    enabled: Tensor | None = None,
) -> Iterator[Choices]:
    """Yields the choices in slabs whose rows each get `row_bytes` of the scratch's second half.

    The caller's launches must leave the first half alone, where the next op may find the order.
    """
    top_k, half = ids.shape[1], launcher.device.scratch_bytes // 2
    ranges = launcher.borrow((num_matrices, 2), torch.int32)
    most = min((half - ranges.nbytes) // (4 * top_k), half // max(row_bytes, 1))
    for first_row in range(0, extent.limit, most):
        slab = range(first_row, min(first_row + most, extent.limit))
        choices = Choices(slab, ids[first_row:], enabled, extent.count_on_device, num_matrices)
        if choices.size <= min(num_matrices, MAX_UNSORTED.value):
            yield choices
            continue
        order = launcher.borrow((choices.size,), torch.int32, ranges.nbytes)
        choices = choices._replace(order=order, ranges=ranges)
        identity = tuple(x.data_ptr() if torch.is_tensor(x) else x for x in choices.arguments)
        if launcher.scratch_holds != identity:
            launcher.launch(_sort_choices, (num_matrices,), *choices.arguments)
        yield choices
        # Between the calls of a host program, anything may happen to the ids and the rows.
        launcher.scratch_holds = identity if launcher.in_recording else None
