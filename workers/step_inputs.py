"""What a forward pass reads besides weights: the step's chunks, and tables on the device."""

from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from samebit.kernels.dtypes import HostArray
from samebit.kernels.interface import Backend, Buffer
from samebit.kernels.rotary import PositionTable
from samebit.workers.graph.scope import POSITIONS, TOKENS
from samebit.workers.graph.values import Ids
from samebit.workers.protocol import Admit

_POSITIONS_AT_ONCE = 512


@dataclass(frozen=True)
class StepLimits:
    max_model_len: int
    max_sequences: int
    max_rows: int
    block_size: int

    @property
    def max_wanted_rows(self) -> int:
        """The most rows to output. A prompt's last may count twice: sampled, and as a prompt's."""
        return self.max_rows + min(self.max_sequences, self.max_rows)

    @property
    def blocks_per_sequence(self) -> int:
        return -(-self.max_model_len // self.block_size)

    def pool_window(self, window: int | None) -> int | None:
        """Returns the window of the pool to use. One that no request can outgrow needs no pool."""
        return window if window is not None and window < self.max_model_len else None


class StepInputs:
    """The device's tables of ids and blocks, with a row for each slot. Most are made lazily."""

    def __init__(self, backend: Backend, limits: StepLimits, windows: Sequence[int | None]) -> None:
        """`windows` are those of the KV pools, in their order."""
        self._backend, self.limits, self._windows = backend, limits, windows
        slots = limits.max_sequences
        # The last position samples a token too.
        self.tokens = backend.zeros((slots, limits.max_model_len + 1), "int32")
        self._blocks = backend.zeros((len(windows) * slots, limits.blocks_per_sequence), "int32")
        self._make_own_inputs()

    def for_draft(self, lookahead: int) -> "StepInputs":
        """Returns a draft's inputs, which share these tokens and the first pool's blocks.

        Its position p reads token `p + lookahead`.
        """
        inputs = copy(self)
        inputs.tokens = self.tokens[:, lookahead:]
        inputs._windows = self._windows[:1]
        inputs._make_own_inputs()
        return inputs

    def _make_own_inputs(self) -> None:
        backend, limits, slots = self._backend, self.limits, self.limits.max_sequences
        self.batch = backend.batch(slots, limits.max_rows)
        self.wanted = backend.batch(2 * slots, limits.max_wanted_rows)
        self.wanted_index = backend.zeros((limits.max_wanted_rows,), "int32")  # rows of `batch`
        self._id_tables = {TOKENS: self.tokens}
        self._position_tables: dict[PositionTable, Buffer] = {}
        self._fixed_ids: dict[int, Buffer] = {}
        self._num_positions = 0
        self._state_routes: Buffer | None = None

    def id_table(self, ids: Ids) -> Buffer | None:
        """Returns the table of these ids, or None for plain positions, which a batch knows."""
        if ids != POSITIONS and ids not in self._id_tables:
            self._id_tables[ids] = self._backend.zeros(self.tokens.shape, "int32")
        return self._id_tables.get(ids)

    def fixed_ids(self, value: int) -> Buffer:
        if value not in self._fixed_ids:
            ids = np.full(self.limits.max_wanted_rows, value, np.int32)
            self._fixed_ids[value] = self._backend.zeros(ids.shape, "int32")
            self._backend.upload(self._fixed_ids[value], ids)
        return self._fixed_ids[value]

    def position_table(self, table: PositionTable) -> Buffer:
        if table not in self._position_tables:
            shape = (self.limits.max_model_len, table.width)
            self._position_tables[table] = self._backend.zeros(shape, "float32")
        return self._position_tables[table]

    def block_table(self, window: int | None) -> Buffer:
        """Returns the blocks of that window's pool, or of the first, which keeps every position."""
        pool = self._windows.index(window) if window in self._windows else 0
        slots = self.tokens.shape[0]
        return self._blocks[pool * slots : (pool + 1) * slots]

    def state_routes(self) -> Buffer:
        if self._state_routes is None:
            self._state_routes = self._backend.zeros((self.limits.max_rows, 2), "int32")
        return self._state_routes

    def route_states(
        self, starts: HostArray, counts: HostArray, reads: ArrayLike, writes: ArrayLike
    ) -> None:
        """Uploads the states that the batch's chunks read and write, given as in a Step."""
        first_rows = counts.cumsum() - counts
        routes = np.full((counts.sum(), 2), -1, np.int32)
        entries, positions, states = np.transpose(writes)
        routes[first_rows, 0] = reads
        routes[(first_rows - starts - 1)[entries] + positions, 1] = states
        self._backend.upload(self.state_routes()[: len(routes)], routes)

    def admit(self, admit: Admit) -> None:
        for ids, table in self._id_tables.items():
            values = np.array([_ids_of(admit, ids)], np.int32)
            self._backend.upload(table[admit.slot : admit.slot + 1, : values.shape[1]], values)

    def write_blocks(self, writes: Sequence[tuple[int, int, int, int]]) -> None:
        pools, slots, indices, blocks = np.array(writes, np.int32).T.copy()
        self._backend.scatter(self._blocks, pools * self.tokens.shape[0] + slots, indices, blocks)

    def reach(self, length: int) -> None:
        """Fills in the positions below `length`, so a long context costs nothing until used."""
        limit = self.limits.max_model_len
        while (start := self._num_positions) < min(length, limit):
            self._num_positions = stop = min(start + _POSITIONS_AT_ONCE, limit)
            for table, buffer in self._position_tables.items():
                self._backend.upload(buffer[start:stop], table.rows(start, stop))


def _ids_of(admit: Admit, ids: Ids) -> Sequence[int] | HostArray:
    if ids.source == "tokens":
        return admit.token_ids
    if ids.source == "token_types":
        given = admit.pooling.token_type_ids if admit.pooling else None
        return given or [0] * len(admit.token_ids)
    counted = np.array(admit.token_ids) != ids.pad_id
    return np.asarray(counted.cumsum() * counted + ids.pad_id)
