"""Gathering column shards. A collective takes whole buffers, so each shard is packed for it."""

from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
import triton.language as tl

from samebit.kernels.triton.language import kernel, live_rows
from samebit.kernels.triton.launcher import AnyRows, Launcher, Tensor, ceil_div

ROWS = tl.constexpr(8)
COLUMNS = tl.constexpr(256)


class _Move(NamedTuple):
    out_start: int
    x_start: int
    width: int


@kernel("out", "x", "out_stride", "x_stride", "x_move_stride")
def _move_columns(
    out: tl.tensor,
    x: tl.tensor,
    moves: tl.tensor,
    count: tl.tensor,
    limit: tl.tensor,
    first_row: tl.tensor,
    out_stride: tl.tensor,
    x_stride: tl.tensor,
    x_move_stride: tl.tensor,
    UNIT: tl.constexpr,
) -> None:
    """`out` and `x` begin with `first_row`. Move i reads `x_move_stride * i` further on."""
    move = tl.program_id(2)
    # All are multiples of UNIT. Showing the compiler so gets vector accesses.
    out += tl.load(moves + 3 * move) // UNIT * UNIT
    x += tl.load(moves + 3 * move + 1) // UNIT * UNIT + move * x_move_stride
    width = tl.load(moves + 3 * move + 2) // UNIT * UNIT
    rows = (tl.program_id(0) * ROWS + tl.arange(0, ROWS))[:, None].to(tl.int64)
    columns = (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    mask = (first_row + rows < live_rows(count, limit)) & (columns < width)
    values = tl.load(x + rows * x_stride + columns, mask=mask)
    tl.store(out + rows * out_stride + columns, values, mask=mask)


def _move(
    launcher: Launcher,
    out: Tensor,
    x: Tensor,
    moves: tuple[_Move, ...],
    count_on_device: Tensor,
    slab: range,
) -> None:
    """`out` and `x` begin with the slab. With three axes, `x` has a buffer for each move."""
    if moves not in launcher.copy_tables:
        table = launcher.copy_tables[moves] = launcher.empty((len(moves), 3), torch.int32)
        # A body runs eagerly before it is captured, so this copy is never part of a graph.
        launcher.device.upload(table, np.array(moves, np.int32))
    widest = max(move.width for move in moves)
    launcher.launch(
        _move_columns,
        (ceil_div(len(slab), ROWS.value), ceil_div(widest, COLUMNS.value), len(moves)),
        *(out, x, launcher.copy_tables[moves], count_on_device, slab.stop, slab.start),
        *(out.stride(0), x.stride(-2), x.stride(0) if x.ndim == 3 else 0),
        UNIT=1 if any(number % 16 for move in moves for number in move) else 16,
    )


def take_columns(
    launcher: Launcher,
    out: Tensor,
    x: Tensor,
    columns: Sequence[tuple[int, int]],
    rows: AnyRows = None,
) -> None:
    count, limit = launcher.extent(rows, out)
    starts = accumulate((end - start for start, end in columns), initial=0)
    moves = (
        _Move(to, start, end - start) for (start, end), to in zip(columns, starts, strict=False)
    )
    _move(launcher, out, x, tuple(moves), count, range(limit))


@contextmanager
def packed_copy(launcher: Launcher, out: Tensor, height: int, room: int) -> Iterator[Tensor | None]:
    """Yields a buffer for a second, packed copy of a shard, which saves the next gather a launch.

    It yields None if `out` is no shard, or needs more than the scratch's first `room` bytes.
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
    count, limit = launcher.extent(rows, x)
    if not group.capturable:
        launcher.forbid_capture()
    widest, (start, end) = max(end - start for start, end in columns), columns[group.rank]
    if widest == 0:
        return
    if limit == 1 and list(columns) == [(r * widest, (r + 1) * widest) for r in range(group.size)]:
        # Such a row is already laid out as the collective's result.
        shards = x[0, : group.size * widest].view(torch.uint8).view(group.size, -1)
        group.all_gather(shards, shards[group.rank])
        return
    # Ranks may share a range. Unpack each range once, and skip this rank's own.
    is_new = [span not in (*columns[:rank], (start, end)) for rank, span in enumerate(columns)]
    unpack = tuple(_Move(a, 0, (b - a) * new) for (a, b), new in zip(columns, is_new, strict=True))
    width = _padded(widest)
    most = launcher.device.scratch_bytes // ((group.size + 1) * width * x.element_size())
    for first_row in range(0, limit, most):
        slab = range(first_row, min(first_row + most, limit))
        mine = launcher.borrow((len(slab), width), x.dtype)
        parts = launcher.borrow((group.size, *mine.shape), x.dtype, offset=mine.nbytes)
        if launcher.scratch_holds != _identity(x[:, start:end], len(slab), width):
            _move(launcher, mine, x[first_row:], (_Move(0, start, end - start),), count, slab)
        group.all_gather(parts.view(torch.uint8).flatten(1), mine.view(torch.uint8).flatten())
        _move(launcher, x[first_row:], parts, unpack, count, slab)


def _padded(width: int) -> int:
    return 16 * ceil_div(width, 16)


def _identity(shard: Tensor, height: int, width: int) -> Hashable:
    return shard.data_ptr(), shard.dtype, shard.stride(0), shard.shape[1], height, width
