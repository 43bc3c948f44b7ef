"""The device's adapter slots, and which of them each row of a step reads."""

import numpy as np

from samebit.kernels.dtypes import NUMPY_TYPES, HostArray, convert
from samebit.kernels.interface import Backend, Buffer, LowRank, Matrix
from samebit.workers.graph.values import Part, Weight
from samebit.workers.protocol import NO_ADAPTER, Adapter, LowRankUpdate, Step
from samebit.workers.step_inputs import StepLimits

_UNTOUCHED = LowRankUpdate(rank=0, scale=0.0, a=b"", b=b"")


class Adapters:
    """The adapters on one rank: all of each A, and its columns' rows of B, so no sum is split."""

    def __init__(self, backend: Backend, limits: StepLimits, num_slots: int, max_rank: int) -> None:
        self._backend, self.num_slots, self.max_rank = backend, num_slots, max_rank
        self._projections: dict[tuple[Part, ...], LowRank] = {}
        self._embeddings: dict[Weight, EmbeddingSlots] = {}
        self._by_sequence = np.full(limits.max_sequences, NO_ADAPTER, np.int32)
        self._rows = _RowSlots(backend, limits.max_rows)
        self._wanted_rows = _RowSlots(backend, limits.max_wanted_rows)

    def projection(self, parts: tuple[Part, ...]) -> LowRank:
        """Returns the slots for these parts of one weight, which lie side by side."""
        if parts not in self._projections:
            shape = sum(part.height for part in parts), parts[0].weight.shape[1]
            self._projections[parts] = self._backend.low_rank(self.num_slots, self.max_rank, *shape)
        return self._projections[parts]

    def embedding(self, table: Weight) -> "EmbeddingSlots":
        if table not in self._embeddings:
            slots = EmbeddingSlots(self._backend, table, self.num_slots, self.max_rank)
            self._embeddings[table] = slots
        return self._embeddings[table]

    def slots(self, wanted_rows_only: bool) -> Buffer:
        return (self._wanted_rows if wanted_rows_only else self._rows).buffer

    def update(self, step: Step) -> None:
        for slot, adapter in step.adapter_writes.items():
            self._write(slot, adapter)
        for admit in step.admits:
            self._by_sequence[admit.slot] = admit.adapter_slot

    def set_rows(self, sequences: HostArray, wanted_sequences: HostArray) -> None:
        """Uploads each row's adapter slot. The arrays give each row's slot in the step's tables."""
        self._rows.set(self._by_sequence.take(sequences))
        self._wanted_rows.set(self._by_sequence.take(wanted_sequences))

    def _write(self, slot: int, adapter: Adapter) -> None:
        for parts, low_rank in self._projections.items():
            weight = parts[0].weight
            update = adapter.projections.get(weight.name, _UNTOUCHED)
            a, b = _factors(self._backend, update, *weight.shape)
            own_b = np.concatenate([b[slice(*part.rows)] for part in parts])
            self._backend.write_low_rank(low_rank, slot, a, own_b, update.scale)
        for table, slots in self._embeddings.items():
            slots.write(slot, adapter.embeddings.get(table.name, _UNTOUCHED))


class EmbeddingSlots:
    """The slots for an embedding table, where Ax is the token's column of A.

    Each row looks its token up in every slot's table, and keeps its own slot's part. The A of
    `low_rank` is then an identity matrix.
    """

    def __init__(self, backend: Backend, table: Weight, num_slots: int, max_rank: int) -> None:
        self._backend, self._max_rank = backend, max_rank
        self._num_ids, self._width = table.shape
        self.tables: list[Matrix] = [
            backend.matrix(self._num_ids, max_rank) for _ in range(num_slots)
        ]
        self.low_rank = backend.low_rank(num_slots, max_rank, self._width, max_rank)

    def write(self, slot: int, update: LowRankUpdate) -> None:
        backend, max_rank = self._backend, self._max_rank
        a, b = _factors(backend, update, self._width, self._num_ids)
        if update.rank:
            by_token = np.zeros((self._num_ids, max_rank), a.dtype)
            by_token[:, : update.rank] = a.T
            backend.write_matrix(self.tables[slot], 0, by_token)
        identity = convert(np.eye(update.rank, max_rank, dtype=np.float32), backend.dtype)
        backend.write_low_rank(self.low_rank, slot, identity, b, update.scale)


class _RowSlots:
    def __init__(self, backend: Backend, max_rows: int) -> None:
        self._backend = backend
        self.buffer = backend.zeros((max_rows,), "int32")
        self._uploaded = b""  # while decoding it stays the same

    def set(self, slots: HostArray) -> None:
        if not self._uploaded.startswith(slots.tobytes()):
            self._uploaded = slots.tobytes()
            self._backend.upload(self.buffer[: len(slots)], slots)


def _factors(
    backend: Backend, update: LowRankUpdate, outputs: int, inputs: int
) -> tuple[HostArray, HostArray]:
    a, b = (np.frombuffer(each, NUMPY_TYPES[backend.dtype]) for each in (update.a, update.b))
    return a.reshape(update.rank, inputs), b.reshape(outputs, update.rank)
