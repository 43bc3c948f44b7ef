"""A small model that guesses the next tokens. A wrong guess costs time and can change nothing else.

It reads the target's token and block tables, and draws with the target's noise, so that it tends to
agree on sampled tokens too. It computes a request's positions only once a draft is asked for.

A recurrent one has two states for each slot: after the confirmed tokens, and after its own guesses.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from samebit.kernels.dtypes import HostArray
from samebit.kernels.interface import Backend, Draws
from samebit.workers.graph.values import Recurrence
from samebit.workers.outputs.logits import Logits
from samebit.workers.outputs.results import Finish
from samebit.workers.program import Forward
from samebit.workers.protocol import MODEL_DRAFT, Step, StepResult

_NO_TOKEN = -2  # in place of a draw that failed, which must not match one of the target's that did


class DraftModel(NamedTuple):
    forward: Forward
    logits: Logits
    weight_bytes: int


class DraftRunner:
    def __init__(
        self,
        backend: Backend,
        model: DraftModel,
        draws: Callable[[HostArray, HostArray], Draws],  # of slots, at positions
    ) -> None:
        self._backend, self._inputs, self._logits = backend, model.forward.inputs, model.logits
        self._draws = draws
        self._forward = backend.record(model.forward)
        limits = self._inputs.limits
        self._chosen = backend.zeros((limits.max_sequences,), "int32")
        self._num_computed = np.zeros(limits.max_sequences, np.int32)  # by slot
        self._is_recurrent = any(isinstance(node, Recurrence) for node in model.forward.nodes)

    def run(self, step: Step) -> Finish:
        """Writes the drafts into the token table. The returned call copies them into `step`."""
        self._num_computed[[admit.slot for admit in step.admits]] = 0
        # Where a step starts, the drafts that were rejected end.
        self._num_computed[step.slots] = np.minimum(self._num_computed[step.slots], step.starts)
        asking = [(e, len(drafts)) for e, drafts in step.drafts.items() if MODEL_DRAFT in drafts]
        downloads = []
        for nth in range(max((count for _, count in asking), default=0)):
            entries = [entry for entry, count in asking if nth < count]
            slots = np.array([step.slots[entry] for entry in entries], np.int32)
            ends = [step.starts[e] + step.counts[e] - len(step.drafts[e]) + nth for e in entries]
            self._draw(slots, np.array(ends, np.int32), nth)
            downloads.append((entries, self._backend.download(self._chosen[: len(slots)])))
        if self._is_recurrent:  # it goes on from the confirmed tokens, whichever guesses are right
            for entry, count in asking:
                self._num_computed[step.slots[entry]] -= count - 1

        def fill_in(_: StepResult) -> None:
            for nth, (entries, download) in enumerate(downloads):
                for entry, token in zip(entries, download().tolist(), strict=True):
                    step.drafts[entry][nth] = token if token >= 0 else _NO_TOKEN

        return fill_in

    def _draw(self, slots: HostArray, positions: HostArray, nth: int) -> None:
        """Draws each slot's token at `positions`. The last `nth` tokens before it are drafts."""
        inputs, backend = self._inputs, self._backend
        inputs.reach(int(positions.max()))
        for chunk in list(self._backlog(slots, positions)):
            slot, start, count = np.array(chunk, np.int32)[:, None]
            self._set_chunks(slot, start, count, nth)
            inputs.wanted.set(*np.zeros((3, 0), np.int32))
            self._forward()
        starts = self._num_computed[slots]
        counts = positions - starts
        self._set_chunks(slots, starts, counts, nth)
        inputs.wanted.set(slots, positions - 1, np.ones_like(slots))
        backend.upload(inputs.wanted_index[: len(slots)], counts.cumsum(dtype=np.int32) - 1)
        self._forward()
        self._num_computed[slots] = positions
        for first, last in self._logits.slices(0, len(slots)):
            draws = self._draws(slots[first:last], positions[first:last])
            backend.sample(self._chosen[first:last], self._logits.values[: last - first], draws)
        backend.scatter(inputs.tokens, slots, positions, self._chosen[: len(slots)])

    def _set_chunks(self, slots: HostArray, starts: HostArray, counts: HostArray, nth: int) -> None:
        self._inputs.batch.set(slots, starts, counts)
        if self._is_recurrent:
            reads, written = 2 * slots + (nth > 1), 2 * slots + (nth > 0)
            writes = np.column_stack([np.arange(len(slots)), starts + counts, written])
            self._inputs.route_states(starts, counts, reads, writes)

    def _backlog(self, slots: HostArray, positions: HostArray) -> Iterator[tuple[int, int, int]]:
        """Yields the chunks to compute first, so that the rest of all slots fits one pass."""
        max_rows = self._inputs.limits.max_rows
        share = max_rows // len(slots)
        for slot, position in zip(slots.tolist(), positions.tolist(), strict=True):
            while position - (start := int(self._num_computed[slot])) > share:
                count = min(position - 1 - start, max_rows)
                self._num_computed[slot] += count
                yield slot, start, count
