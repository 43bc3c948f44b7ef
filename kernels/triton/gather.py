"""Gathering column shards. A collective takes whole buffers, so each shard is packed for it."""

from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch
import triton.language as tl

from samebit.kernels.triton.language import kernel, live_rows
from samebit.kernels.triton.launcher import AnyRows, Launcher, Tensor, ceil_div

ROWS = tl.constexpr(8)
COLUMNS = tl.constexpr(256)


@kernel("x", "parts", "part_width", "x_stride")
def _exchange_columns(
    x: tl.tensor,
    parts: tl.tensor,
    ranges: tl.tensor,
    count: tl.tensor,
    limit: tl.tensor,
    first_row: tl.tensor,
    height: tl.tensor,
    part_width: tl.tensor,
    x_stride: tl.tensor,
    UNIT: tl.constexpr,
    PACK: tl.constexpr,
) -> None:
    """Copy between `parts[r]`, [height, part_width], and the columns `ranges[r]` of `x`."""
    part, num_rows = tl.program_id(2), live_rows(count, limit)
    # Every edge is a multiple of UNIT. Showing the compiler so gets vector accesses.
    start = tl.load(ranges + 2 * part) // UNIT * UNIT
    end = tl.load(ranges + 2 * part + 1) // UNIT * UNIT
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    live = (rows < height) & (first_row + rows < num_rows)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    mask = live[:, None] & (columns < end - start)[None, :]
    spread = x + (first_row + rows).to(tl.int64)[:, None] * x_stride + (start + columns)[None, :]
    packed = parts + (part * height + rows)[:, None] * part_width + columns[None, :]
    if PACK:
        tl.store(packed, tl.load(spread, mask=mask), mask=mask)
    else:
        tl.store(spread, tl.load(packed, mask=mask), mask=mask)


@contextmanager
def packed_copy(launcher: Launcher, out: Tensor, height: int, room: int) -> Iterator[Tensor | None]:
    """If `out` is a shard, where its kernel stores it again to spare the next gather a launch.

    The copy takes at most the first `room` bytes of the scratch memory.
    """
    width = _padded(out.shape[1])
    is_shard = launcher.communicator is not None and out.shape[1] < out.stride(0)
    if not is_shard or height * width * out.element_size() > room:
        yield None
        return
    yield launcher.borrow((height, width), out.dtype)
    launcher.scratch_holds = _identity(out, height, width)


def all_gather(
    launcher: Launcher, x: Tensor, columns: Sequence[tuple[int, int]], rows: AnyRows = None
) -> None:
    group = launcher.communicator
    if group is None:
        return
    extent = launcher.extent(rows, x)
    if not group.capturable:
        launcher.forbid_capture()
    ranges = _device_ranges(launcher, tuple(columns), group.rank)
    width = _padded(max(end - start for start, end in columns))
    if width == 0:
        return
    unit = 1 if any(edge % 16 for span in columns for edge in span) else 16
    row_bytes = width * x.element_size()
    max_height = launcher.device.scratch_bytes // ((group.size + 1) * row_bytes)
    for first_row in range(0, extent.limit, max_height):
        height = min(max_height, extent.limit - first_row)
        mine = launcher.borrow((height * row_bytes,), torch.uint8)
        parts = launcher.borrow((group.size, len(mine)), torch.uint8, offset=len(mine))
        grid = (ceil_div(height, ROWS.value), ceil_div(width, COLUMNS.value))
        sizes = (*extent, first_row, height, width, x.stride(0))
        pack = (x, mine.view(x.dtype), ranges, *sizes)
        if launcher.scratch_holds != _identity(x[:, slice(*columns[group.rank])], height, width):
            launcher.launch(_exchange_columns, (*grid, 1), *pack, UNIT=unit, PACK=True)
        group.all_gather(parts, mine)
        unpack = (x, parts.view(x.dtype), ranges[1:], *sizes)
        launcher.launch(_exchange_columns, (*grid, group.size), *unpack, UNIT=unit, PACK=False)


def _device_ranges(launcher: Launcher, columns: tuple[tuple[int, int], ...], rank: int) -> Tensor:
    """This rank's own range, then what to take from each rank: nothing that it has already."""
    if columns not in launcher.gather_ranges:
        ranges = [columns[rank]]
        for span in columns:
            ranges.append((0, 0) if span in ranges else span)
        table = launcher.gather_ranges[columns] = launcher.empty((len(ranges), 2), torch.int32)
        # A body runs eagerly before it is captured, so this copy is never part of a graph.
        launcher.device.upload(table, np.array(ranges, np.int32))
    return launcher.gather_ranges[columns]


def _padded(width: int) -> int:
    return 16 * ceil_div(width, 16)


def _identity(shard: Tensor, height: int, width: int) -> Hashable:
    return shard.data_ptr(), shard.dtype, shard.stride(0), shard.shape[1], height, width
