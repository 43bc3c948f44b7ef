"""A step's chunks, in device memory, so that one CUDA graph serves many steps."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch

from samebit.kernels.dtypes import HostArray
from samebit.kernels.triton.device import Device

# From this many positions on, one sequence can keep a whole step waiting for its attention.
LONG_CONTEXT = 8192


class Extent(NamedTuple):
    """A launch covers `limit` rows, of which only the first `count_on_device[0]` are real."""

    count_on_device: torch.Tensor
    limit: int


def bucket_of(count: int) -> int:
    """Rounds a step's rows up to a power of two, or from 384 on, also to 3/4 of one."""
    power = count and 1 << (count - 1).bit_length()
    return power * 3 // 4 if power >= 512 and count <= power * 3 // 4 else power


def buckets(max_rows: int) -> Iterator[int]:
    bucket = 0
    while bucket < max_rows:
        yield (bucket := bucket_of(bucket + 1))


class TritonRows:
    def __init__(self, count_on_device: torch.Tensor, capacity: int) -> None:
        self.count = 0
        self.has_long_context = False
        self.count_on_device = count_on_device
        self.capacity = capacity

    @property
    def bucket(self) -> int:
        return min(bucket_of(self.count), self.capacity)

    @property
    def graph_key(self) -> tuple[int, bool]:
        """Selects the CUDA graph, so no launch may depend on anything else about the batch."""
        return self.bucket, self.has_long_context


class TritonBatch:
    def __init__(self, device: Device, max_sequences: int, max_rows: int) -> None:
        self._device = device
        self.max_sequences = max_sequences
        sizes = [3, max_sequences + 1, max_rows, max_rows]
        self._host = np.zeros(sum(sizes), np.int32)
        self._host_parts = np.split(self._host, np.cumsum(sizes[:-1]))
        self._memory = torch.zeros(sum(sizes), dtype=torch.int32, device=device.place)
        # The header is the number of rows, of chunks, and of positions in the longest context.
        # `first_rows` has an entry for each chunk and one for the end; the others, for each row.
        self.header, self.first_rows, self.slots, self.positions = self._memory.split(sizes)
        self.rows = TritonRows(self.header, max_rows)

    @property
    def chunk_limit(self) -> int:
        """An upper bound on the number of chunks, which depends only on the bucket."""
        return min(self.rows.bucket, self.max_sequences)

    def set(self, slots: HostArray, starts: HostArray, counts: HostArray) -> None:
        header, first_rows, row_slots, positions = self._host_parts
        num_chunks, num_rows = len(counts), int(counts.sum())
        if num_chunks > self.max_sequences or num_rows > len(positions):
            raise ValueError(
                f"a batch of {num_chunks} chunks and {num_rows} rows exceeds the limits of "
                f"{self.max_sequences} and {len(positions)}"
            )
        longest = int((starts + counts).max(initial=0))
        header[:] = num_rows, num_chunks, longest
        first_rows[1 : num_chunks + 1] = np.cumsum(counts)
        row_slots[:num_rows] = np.repeat(slots, counts)
        offsets = np.repeat(starts - first_rows[:num_chunks], counts)
        positions[:num_rows] = offsets + np.arange(num_rows)
        self._device.upload(self._memory, self._host)
        self.rows.count = num_rows
        self.rows.has_long_context = longest >= LONG_CONTEXT

    def set_empty(self, launched_as: int) -> None:
        """Empties the batch, but has ops launch their kernels as for `launched_as` rows."""
        self.set(*np.zeros((3, 0), np.int32))
        self.rows.count = min(launched_as, self.rows.capacity)
