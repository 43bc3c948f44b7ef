"""Turns transformers' padded batches into the engine's: real tokens, each with a position."""

from typing import NamedTuple

import numpy as np
from torch import Tensor

from samebit.kernels.dtypes import HostArray
from samebit.kernels.interface import Attention, Batch, KVCache
from samebit.training.kernels import Kernels

_BLOCK_SIZE = 16


class Chunks(NamedTuple):
    """The real tokens in a batch's last columns, as one chunk for each sequence that has any."""

    batch: Batch
    places: Tensor  # of each row, among those columns when they are flattened
    slots: HostArray
    starts: HostArray
    counts: HostArray


class Sequences:
    """A batch's sequences. Padding takes no position, and a position id of 0 starts a new one."""

    def __init__(
        self,
        kernels: Kernels,
        shape: tuple[int, int],
        attention_mask: Tensor | None,
        position_ids: Tensor | None,
        num_past: int,  # columns that are in a cache, and that the mask also covers
    ) -> None:
        self._kernels, self.shape, self.num_past = kernels, shape, num_past
        self._is_real = is_real = _read_mask(attention_mask, (shape[0], num_past + shape[1]))
        given = None if position_ids is None else _read_positions(position_ids, shape)
        is_first = is_real & (is_real.cumsum(1) == 1)
        if given is not None and not num_past:
            is_first |= is_real & (given == 0)
        self.is_packed = bool((is_first.sum(1) > 1).any())
        self._slots = is_first.cumsum().reshape(is_real.shape) - 1
        numbers = is_real.cumsum().reshape(is_real.shape)
        self._positions = numbers - numbers[is_first][self._slots]
        if given is not None and (given != self._positions[:, num_past:])[self._new].any():
            raise ValueError(
                "position_ids must count each sequence's tokens from 0, without its padding, as "
                "the engine does; leave them out to have them counted"
            )
        lengths = np.bincount(self._slots[is_real])
        self.longest = int(lengths.max())
        ends = (-(-lengths // _BLOCK_SIZE)).cumsum()
        blocks = np.r_[0, ends[:-1]][:, None] + np.arange(-(-self.longest // _BLOCK_SIZE))
        self._num_blocks = int(ends[-1])
        self.block_table = kernels.tensor(blocks.clip(max=self._num_blocks - 1).astype(np.int32))
        self._chunks: dict[int, Chunks] = {}
        self._caches: dict[Attention, KVCache] = {}
        self.new = self.last(shape[1])

    @property
    def _new(self) -> HostArray:
        return self._is_real[:, self.num_past :]

    @property
    def positions(self) -> HostArray:
        """Returns the position of each new row in its sequence."""
        return np.asarray(self._positions[:, self.num_past :][self._new])

    def last(self, num_columns: int) -> Chunks:
        if num_columns not in self._chunks:
            is_real = self._is_real[:, -num_columns:]
            slots, firsts, counts = np.unique(
                self._slots[:, -num_columns:][is_real], return_index=True, return_counts=True
            )
            fields = np.array([slots, self._positions[:, -num_columns:][is_real][firsts], counts])
            batch = self._kernels.backend.batch(len(self.block_table), int(counts.sum()))
            batch.set(*fields.astype(np.int32))
            places = self._kernels.tensor(np.flatnonzero(is_real))
            self._chunks[num_columns] = Chunks(batch, places, *fields)
        return self._chunks[num_columns]

    def kv_cache(self, heads: Attention) -> KVCache:
        """Returns room for one layer's keys and values, which the next layer writes over."""
        if heads not in self._caches:
            backend = self._kernels.backend
            (self._caches[heads],) = backend.kv_caches(1, self._num_blocks, _BLOCK_SIZE, heads)
        return self._caches[heads]

    def padded(self, rows: Tensor) -> Tensor:
        """Turns [new rows, width] into [batch, columns, width], with zeros for padding."""
        return spread(rows, self.new.places, self.shape)


def spread(rows: Tensor, places: Tensor, shape: tuple[int, int]) -> Tensor:
    if len(rows) < shape[0] * shape[1]:
        rows = rows.new_zeros(shape[0] * shape[1], rows.shape[1]).index_copy_(0, places, rows)
    return rows.reshape(*shape, rows.shape[1])


def _read_mask(mask: Tensor | None, shape: tuple[int, int]) -> HostArray:
    if mask is None:
        return np.ones(shape, np.bool_)
    if not isinstance(mask, Tensor) or mask.shape != shape:
        found = list(mask.shape) if isinstance(mask, Tensor) else f"a {type(mask).__name__}"
        raise ValueError(
            f"attention_mask must be a tensor of shape {list(shape)}, not {found}; to pack "
            "several sequences into a row, pass position_ids"
        )
    if ((mask != 0) & (mask != 1)).any():
        raise ValueError("attention_mask must hold 1 for tokens and 0 for padding, and no more")
    if not mask.any():
        raise ValueError("attention_mask leaves no token; a batch needs at least one")
    return mask.bool().cpu().numpy()


def _read_positions(positions: Tensor, shape: tuple[int, int]) -> HostArray:
    if positions.shape not in (shape, (1, shape[1])):
        raise ValueError(f"position_ids has shape {list(positions.shape)}, not {list(shape)}")
    return np.broadcast_to(positions.cpu().numpy(), shape)
