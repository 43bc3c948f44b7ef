"""Guesses the next tokens. A wrong guess costs time and can change nothing else.

A draft reads the target's token and block tables, and draws with the target's noise, so that it
tends to agree on sampled tokens too. It is a second model, or the target's own draft layer.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from samebit.kernels.dtypes import HostArray
from samebit.kernels.interface import Backend, Buffer, Draws
from samebit.workers.graph.values import Recurrence
from samebit.workers.outputs.logits import Logits
from samebit.workers.outputs.results import Finish
from samebit.workers.program import Forward
from samebit.workers.protocol import MODEL_DRAFT, Step, StepResult
from samebit.workers.stored_draft import HIDDEN_STATES

_NO_TOKEN = -2  # in place of a draw that failed, which must not match one of the target's that did
_DrawsAt = Callable[[HostArray, HostArray], Draws]  # of slots, at positions


class Draft(NamedTuple):
    forward: Forward
    logits: Logits


class DraftRunner:
    """Draws a step's drafts one after another, each for all the slots that want so many."""

    def __init__(self, backend: Backend, draft: Draft, target: Forward, draws: _DrawsAt) -> None:
        self._backend, self._inputs, self._logits = backend, draft.forward.inputs, draft.logits
        self._tokens, self._draws = target.inputs.tokens, draws
        self._forward = backend.record(draft.forward)
        self._chosen = backend.zeros((self._inputs.limits.max_sequences,), "int32")

    def run(self, step: Step) -> Finish:
        """Writes the drafts into the token table. The returned call copies them into `step`."""
        asking = _asking(step)
        downloads = []
        for nth in range(max((count for _, count in asking), default=0)):
            entries = [entry for entry, count in asking if nth < count]
            slots = np.array([step.slots[entry] for entry in entries], np.int32)
            ends = [step.starts[e] + step.counts[e] - len(step.drafts[e]) + nth for e in entries]
            self._draw(slots, np.array(ends, np.int32), nth)
            downloads.append((entries, self._backend.download(self._chosen[: len(slots)])))

        def fill_in(_: StepResult) -> None:
            for nth, (entries, download) in enumerate(downloads):
                for entry, token in zip(entries, download().tolist(), strict=True):
                    step.drafts[entry][nth] = token if token >= 0 else _NO_TOKEN

        return fill_in

    def follow(self, step: Step, slots: HostArray, positions: HostArray) -> None:
        """Is called once the target has run the step, and has sampled from these rows."""

    def warm_up(self) -> None:
        """Runs both kinds of pass on the batch as it is: with outputs, and only for the cache."""
        self._forward()
        self._inputs.wanted.set(*np.zeros((3, 0), np.int32))
        self._forward()

    def _predict(self, slots: HostArray, positions: HostArray, nth: int) -> None:
        """Computes the states that choose each slot's token at `positions`, its `nth` draft."""
        raise NotImplementedError

    def _draw(self, slots: HostArray, positions: HostArray, nth: int) -> None:
        backend = self._backend
        self._predict(slots, positions, nth)
        for first, last in self._logits.slices(0, len(slots)):
            draws = self._draws(slots[first:last], positions[first:last])
            backend.sample(self._chosen[first:last], self._logits.values[: last - first], draws)
        backend.scatter(self._tokens, slots, positions, self._chosen[: len(slots)])

    def _compute(
        self, slots: HostArray, starts: HostArray, counts: HostArray, *, wants_last: bool
    ) -> None:
        """Fills the cache for these chunks, and if asked outputs the last row of each."""
        inputs, num_wanted = self._inputs, len(slots) * wants_last
        stops = starts + counts
        inputs.reach(int(stops.max()))
        inputs.batch.set(slots, starts, counts)
        inputs.wanted.set(slots[:num_wanted], stops[:num_wanted] - 1, np.ones(num_wanted, np.int32))
        if wants_last:
            last_rows = counts.cumsum(dtype=np.int32) - 1
            self._backend.upload(inputs.wanted_index[:num_wanted], last_rows)
        self._forward()


class DraftModelRunner(DraftRunner):
    """A second model computes a request's positions only once a draft is asked for.

    A recurrent one has two states for each slot: after the confirmed tokens, and after its guesses.
    """

    def __init__(self, backend: Backend, draft: Draft, target: Forward, draws: _DrawsAt) -> None:
        super().__init__(backend, draft, target, draws)
        self._num_computed = np.zeros(self._inputs.limits.max_sequences, np.int32)  # by slot
        self._is_recurrent = any(isinstance(node, Recurrence) for node in draft.forward.nodes)

    def run(self, step: Step) -> Finish:
        self._num_computed[[admit.slot for admit in step.admits]] = 0
        # Where a step starts, the drafts that were rejected end.
        self._num_computed[step.slots] = np.minimum(self._num_computed[step.slots], step.starts)
        finish = super().run(step)
        if self._is_recurrent:  # it goes on from the confirmed tokens, whichever guesses are right
            for entry, count in _asking(step):
                self._num_computed[step.slots[entry]] -= count - 1
        return finish

    def _predict(self, slots: HostArray, positions: HostArray, nth: int) -> None:
        for chunk in list(self._backlog(slots, positions)):
            slot, start, count = np.array(chunk, np.int32)[:, None]
            self._route_states(slot, start, count, nth)
            self._compute(slot, start, count, wants_last=False)
        starts = self._num_computed[slots]
        self._route_states(slots, starts, positions - starts, nth)
        self._compute(slots, starts, positions - starts, wants_last=True)
        self._num_computed[slots] = positions

    def _route_states(
        self, slots: HostArray, starts: HostArray, counts: HostArray, nth: int
    ) -> None:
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


class DraftLayerRunner(DraftRunner):
    """A draft layer's row p takes the target's final state at p and token p + 1, and guesses p + 2.

    The target's states are gone after their step, so the layer stores its keys and values in that
    same step, for the same rows. By then the sampler has replaced each draft by the true token, so
    whichever drafts are kept, the cache is right up to there, and the host need not know yet.

    A first draft goes on from the state that chose the newest token, so a slot keeps the states of
    all the rows that it last sampled from. Each further draft goes on from the layer's own output.
    """

    def __init__(
        self, backend: Backend, draft: Draft, target: Forward, draws: _DrawsAt, max_drafts: int
    ) -> None:
        super().__init__(backend, draft, target, draws)
        self._target, self._output = target, draft.forward.output
        self._given = draft.forward.given[HIDDEN_STATES]
        limits, self._rows_per_slot = self._inputs.limits, max_drafts + 1
        # The kept states, and behind them room for those that are on their way in.
        self._num_kept = limits.max_sequences * self._rows_per_slot
        num_rows = self._num_kept + min(self._num_kept, limits.max_rows)
        self._kept = backend.zeros((num_rows, self._given.shape[1]), "float32")
        self._index = backend.zeros((self._num_kept,), "int32")
        self._last_slots: HostArray = np.zeros(0, np.int32)  # of the rows of `_output`

    def follow(self, step: Step, slots: HostArray, positions: HostArray) -> None:
        num_rows = sum(step.counts)
        self._backend.copy_rows(self._given[:num_rows], self._target.all_states[:num_rows])
        self._compute(*np.array((step.slots, step.starts, step.counts), np.int32), wants_last=False)
        if len(slots):
            self._keep(self._target.output, slots, positions)

    def _predict(self, slots: HostArray, positions: HostArray, nth: int) -> None:
        if nth == 0:
            self._pick(self._given, self._kept, self._places(slots, positions - 2))
        else:
            self._pick(self._given, self._output, np.flatnonzero(np.isin(self._last_slots, slots)))
        self._compute(slots, positions - 2, np.ones_like(slots), wants_last=True)
        self._last_slots = slots

    def _keep(self, states: Buffer, slots: HostArray, positions: HostArray) -> None:
        """Puts the rows in their places. No op scatters rows, so the others pick themselves."""
        places, rows = np.unique(self._places(slots, positions), return_index=True)
        self._pick(self._kept[self._num_kept :], states, rows)
        sources = np.arange(places[-1] + 1)
        sources[places] = self._num_kept + np.arange(len(places))
        self._pick(self._kept, self._kept, sources)

    def _places(self, slots: HostArray, positions: HostArray) -> HostArray:
        return np.asarray(slots * self._rows_per_slot + positions % self._rows_per_slot)

    def _pick(self, out: Buffer, x: Buffer, rows: HostArray) -> None:
        index = self._index[: len(rows)]
        self._backend.upload(index, rows.astype(np.int32))
        self._backend.copy_rows(out[: len(rows)], x, index=index)


def _asking(step: Step) -> list[tuple[int, int]]:
    """Returns the entries whose drafts are to be drawn here, each with their number."""
    return [(entry, len(drafts)) for entry, drafts in step.drafts.items() if MODEL_DRAFT in drafts]
