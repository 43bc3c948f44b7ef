"""Follow every address that an interpreted kernel touches.

The interpreter runs programs one after another on the host's memory, so by itself it forgives
races between programs, reads past a buffer, and reads of memory that nothing has written.
"""

from contextlib import contextmanager
from unittest import mock

import numpy as np
import torch
from triton.runtime.interpreter import interpreter_builder as builder

from samebit.kernels.triton import grouped
from samebit.kernels.triton.interpreter import Interpreter
from samebit.kernels.triton.launcher import Launcher

FRESH = 0xA5  # fills new memory. Four such bytes in a row are taken for a read of it.


@contextmanager
def tracking():
    """Meanwhile, a launch in the interpreter raises AssertionError for any such access."""
    launch, empty, make_group = Interpreter.launch, Launcher.empty, grouped.Group

    def fresh(self, shape, dtype):
        x = empty(self, shape, dtype)
        if x.nbytes < 1 << 30:
            x.view(-1).view(torch.uint8).fill_(FRESH)
        return x

    def noted_group(matrices, distances, *rest):
        distances.reaches = [matrix.weights for matrix in matrices]
        return make_group(matrices, distances, *rest)

    def tracked_launch(self, kernel, grid, args, options):
        launch(self, _Tracked(kernel), grid, args, options)

    with (
        mock.patch.object(Launcher, "empty", fresh),
        mock.patch.object(grouped, "Group", noted_group),
        mock.patch.object(Interpreter, "launch", tracked_launch),
    ):
        yield


class _Tracked:
    """Stands in for a kernel, so that launches replayed from a graph are followed too."""

    def __init__(self, kernel):
        self._kernel, self.__name__ = kernel, kernel.__name__

    def __getitem__(self, grid):
        return lambda *args, **options: self._run(grid, args, options)

    def _run(self, grid, args, options):
        tensors = [getattr(x, "base", x) for x in args]  # a descriptor has its tensor as `base`
        tensors += [x for table in args for x in getattr(table, "reaches", ())]
        views = [x for x in tensors if isinstance(x, torch.Tensor)]
        load, store = builder.create_masked_load, builder.create_masked_store
        reads, writes, faults = [], [], set()

        def note(accesses, pointers, mask, verb):
            """Return the mask without the accesses that would stray."""
            inside = np.any([_is_in(view, pointers.data) for view in views], axis=0)
            if (mask.data & ~inside).any():
                faults.add(f"{verb} out of bounds")
            addresses = pointers.data[mask.data & inside].astype(np.int64)
            program = np.ravel_multi_index(builder.grid_idx, builder.grid_dim)
            accesses.append(np.stack([addresses, np.full_like(addresses, program)]))
            return type(mask)(mask.data & inside, mask.dtype)

        def tracked_load(pointers, mask, *rest, **hints):
            mask = note(reads, pointers, mask, "reads")
            loaded = load(pointers, mask, *rest, **hints)
            values = loaded.data[mask.data]
            if values.itemsize >= 4 and (values.view(np.uint32) == FRESH * 0x01010101).any():
                faults.add("reads memory that nothing has written")
            return loaded

        def tracked_store(pointers, values, mask, *rest):
            return store(pointers, values, note(writes, pointers, mask, "writes"), *rest)

        with mock.patch.multiple(
            builder, create_masked_load=tracked_load, create_masked_store=tracked_store
        ):
            self._kernel[grid](*args, **options)
        if writes and _has_race(np.hstack(writes), np.hstack(reads + writes)):
            faults.add("has a race: one program writes what another touches")
        assert not faults, f"{self.__name__} {' and '.join(sorted(faults))}"


def _is_in(view, addresses):
    offsets = addresses.astype(np.int64) - view.data_ptr()
    inside = (offsets >= 0) & (view.numel() > 0)
    offsets //= view.element_size()
    for stride, size in sorted(zip(view.stride(), view.shape, strict=True), reverse=True):
        if size > 1:
            inside &= offsets // stride < size
            offsets %= stride
    return inside & (offsets == 0)


def _has_race(writes, accesses):
    """Each is [2, n]: addresses, then programs."""
    addresses, first = np.unique(writes[0], return_index=True)
    if not len(addresses):
        return False
    places = np.searchsorted(addresses, accesses[0]).clip(max=len(addresses) - 1)
    return ((addresses[places] == accesses[0]) & (writes[1, first[places]] != accesses[1])).any()
