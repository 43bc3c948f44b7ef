"""Runs steps: updates the tables, replays the forward pass, and hands its rows to their readers.

Nothing in `submit` waits for the device or depends on an earlier step's result, so the next step
can be queued while this one runs.
"""

from collections import deque
from collections.abc import Sequence

import numpy as np

from samebit.kernels.dtypes import HostArray
from samebit.kernels.interface import Backend
from samebit.workers.draft import DraftRunner
from samebit.workers.images import ImageRunner
from samebit.workers.outputs.results import Finish, RowReader, Span
from samebit.workers.outputs.sampler import Sampler
from samebit.workers.program import Forward
from samebit.workers.protocol import Step, StepResult


class Runner:
    def __init__(
        self,
        backend: Backend,
        forward: Forward,
        sampler: Sampler | None,
        readers: Sequence[RowReader],
        drafter: DraftRunner | None = None,
        images: ImageRunner | None = None,
    ) -> None:
        self._backend = backend
        self._inputs = forward.inputs
        self._adapters = forward.adapters
        self._sampler = sampler
        self._readers = readers
        self._drafter = drafter
        self._images, self._given = images, forward.given
        self.forward = backend.record(forward)
        self._row_numbers = np.arange(forward.output.shape[0], dtype=np.int32)
        self._wanted_index = b""  # as last uploaded; while decoding it stays the same
        self._in_flight: deque[tuple[Step, list[Finish]]] = deque()

    def submit(self, step: Step) -> None:
        self._update_tables(step)
        if self._images:
            self._images.run(step, self._given)
        drafting = [self._drafter.run(step)] if self._drafter else []
        self._in_flight.append((step, drafting + self._run(step) if step.slots else []))

    def collect(self) -> StepResult:
        step, finishes = self._in_flight.popleft()
        result = StepResult(step_id=step.step_id, token_ids=[[] for _ in step.slots])
        for finish in finishes:
            finish(result)
        for entry in result.errors:
            result.token_ids[entry] = []
            result.extras.pop(entry, None)
        return result

    def _update_tables(self, step: Step) -> None:
        if self._adapters:
            self._adapters.update(step)
        for admit in step.admits:
            self._inputs.admit(admit)
            for reader in self._readers:
                reader.admit(admit)
            if self._sampler:
                self._sampler.admit(admit)
        guesses = [
            (step.slots[entry], step.starts[entry] + step.counts[entry] - len(drafts) + nth, token)
            for entry, drafts in step.drafts.items()
            for nth, token in enumerate(drafts)
        ]
        if step.block_writes:
            self._inputs.write_blocks(step.block_writes)
        if guesses:
            self._backend.scatter(self._inputs.tokens, *_by_field(guesses))

    def _run(self, step: Step) -> list[Finish]:
        slots, starts, counts, num_samples = np.array(
            (step.slots, step.starts, step.counts, step.num_samples), np.int32
        )
        stops = starts + counts
        self._inputs.reach(max(stops.tolist()))
        self._inputs.batch.set(slots, starts, counts)
        if step.state_reads:
            self._inputs.route_states(starts, counts, step.state_reads, step.state_writes)

        # The wanted rows: all that sample, then each reader's.
        num_sampled = next_row = sum(step.num_samples)
        plans = []
        for reader in self._readers:
            if spans := reader.plan(step, next_row):
                plans.append((reader, spans))
                next_row = spans[-1].row + spans[-1].length
        entries = num_samples.nonzero()[0]
        chunks = (entries, (stops - num_samples).take(entries), num_samples.take(entries))
        if plans:
            chunks = _with_spans(chunks, [span for _, spans in plans for span in spans])
        row_slots, row_positions = self._want(slots, counts.cumsum(dtype=np.int32) - stops, *chunks)
        if self._adapters:
            self._adapters.set_rows(slots.repeat(counts), row_slots)

        self.forward()
        finishes = []
        if self._sampler and num_sampled:
            positions = row_positions[:num_sampled] + 1
            finishes.append(self._sampler.run(step, row_slots[:num_sampled], positions))
        if self._drafter:
            self._drafter.follow(step, row_slots[:num_sampled], row_positions[:num_sampled])
        return finishes + [reader.run(step, spans) for reader, spans in plans]

    def _want(
        self,
        slots: HostArray,
        row_offsets: HostArray,
        entries: HostArray,
        starts: HostArray,
        counts: HostArray,
    ) -> tuple[HostArray, HostArray]:
        """Sets the wanted chunks, and returns the slot and position of each of their rows.

        Entry e's position p is row `p + row_offsets[e]` of the whole batch.
        """
        self._inputs.wanted.set(slots.take(entries), starts, counts)
        row_entries = entries.repeat(counts)
        first_rows = counts.cumsum(dtype=np.int32) - counts
        positions = (starts - first_rows).repeat(counts) + self._row_numbers[: len(row_entries)]
        index = positions + row_offsets.take(row_entries)
        if not self._wanted_index.startswith(index.tobytes()):
            self._wanted_index = index.tobytes()
            self._backend.upload(self._inputs.wanted_index[: len(index)], index)
        return slots.take(row_entries), positions


def _by_field(rows: Sequence[tuple[int, int, int]]) -> tuple[HostArray, HostArray, HostArray]:
    first, second, third = np.array(rows, np.int32).reshape(-1, 3).T.copy()
    return first, second, third


def _with_spans(
    chunks: tuple[HostArray, HostArray, HostArray], spans: list[Span]
) -> tuple[HostArray, HostArray, HostArray]:
    more = _by_field([(span.entry, span.start, span.length) for span in spans if span.length])
    entries, starts, counts = (np.concatenate(pair) for pair in zip(chunks, more, strict=True))
    return entries, starts, counts
