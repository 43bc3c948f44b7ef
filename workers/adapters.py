"""The device's adapter slots, and which of them each row of a step reads."""

import numpy as np

from samebit.kernels.dtypes import NUMPY_TYPES, HostArray
from samebit.kernels.interface import Backend, Buffer, LowRank
from samebit.workers.graph.values import Part
from samebit.workers.protocol import NO_ADAPTER, Adapter, LowRankUpdate, Step
from samebit.workers.step_inputs import StepLimits

_UNTOUCHED = LowRankUpdate(rank=0, scale=0.0, a=b"", b=b"")


class Adapters:
    """Every rank holds all of each A, and the rows of B for its own columns: no sum is split."""

    def __init__(self, backend: Backend, limits: StepLimits, num_slots: int, max_rank: int) -> None:
        self._backend, self._num_slots, self._max_rank = backend, num_slots, max_rank
        self._low_ranks: dict[Part, LowRank] = {}
        self._by_sequence = np.full(limits.max_sequences, NO_ADAPTER, np.int32)
        self._rows = _RowSlots(backend, limits.max_rows)
        self._wanted_rows = _RowSlots(backend, limits.max_wanted_rows)

    def low_rank(self, part: Part) -> LowRank:
        if part not in self._low_ranks:
            shape = part.height, part.weight.shape[1]
            self._low_ranks[part] = self._backend.low_rank(self._num_slots, self._max_rank, *shape)
        return self._low_ranks[part]

    def slots(self, wanted_rows_only: bool) -> Buffer:
        return (self._wanted_rows if wanted_rows_only else self._rows).buffer

    def update(self, step: Step) -> None:
        for slot, adapter in step.adapter_writes.items():
            self._write(slot, adapter)
        for admit in step.admits:
            self._by_sequence[admit.slot] = admit.adapter_slot

    def set_rows(self, sequences: HostArray, wanted_sequences: HostArray) -> None:
        """Both give each row's sequence, by its slot in the step's tables."""
        self._rows.set(self._by_sequence.take(sequences))
        self._wanted_rows.set(self._by_sequence.take(wanted_sequences))

    def _write(self, slot: int, adapter: Adapter) -> None:
        dtype = NUMPY_TYPES[self._backend.dtype]
        for part, low_rank in self._low_ranks.items():
            update = adapter.updates.get(part.weight.name, _UNTOUCHED)
            height, width = part.weight.shape
            a = np.frombuffer(update.a, dtype).reshape(update.rank, width)
            b = np.frombuffer(update.b, dtype).reshape(height, update.rank)
            self._backend.write_low_rank(low_rank, slot, a, b[slice(*part.rows)], update.scale)


class _RowSlots:
    def __init__(self, backend: Backend, max_rows: int) -> None:
        self._backend = backend
        self.buffer = backend.zeros((max_rows,), "int32")
        self._uploaded = b""  # while decoding it stays the same

    def set(self, slots: HostArray) -> None:
        if not self._uploaded.startswith(slots.tobytes()):
            self._uploaded = slots.tobytes()
            self._backend.upload(self.buffer[: len(slots)], slots)
