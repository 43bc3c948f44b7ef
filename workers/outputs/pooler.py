"""Turns final states into embeddings and class scores, for a whole sequence or for each token."""

from dataclasses import dataclass, field
from functools import partial
from itertools import groupby

import numpy as np

from samebit.kernels.dtypes import HostArray
from samebit.kernels.interface import Buffer, RowActivation, Segments
from samebit.workers.loading.weights import Weights
from samebit.workers.models.heads import Head
from samebit.workers.models.model import Model
from samebit.workers.outputs.results import (
    Download,
    Finish,
    Span,
    checked_array,
    extras_of,
    lay_out,
)
from samebit.workers.program import RowFunction
from samebit.workers.protocol import Admit, Pooling, Step, StepResult
from samebit.workers.step_inputs import StepLimits


@dataclass
class _Request:
    pooling: Pooling
    length: int
    start: int  # the result depends on the final states from here...
    stop: int  # ...to here
    # A per-token task's chunks so far.
    values: list[HostArray] = field(default_factory=list)
    logits: list[HostArray] = field(default_factory=list)

    @property
    def per_token(self) -> bool:
        return self.pooling.task.startswith("token_")


class Pooler:
    def __init__(
        self, weights: Weights, model: Model, head: Head, states: Buffer, limits: StepLimits
    ) -> None:
        self._backend = backend = weights.backend
        self._head = head
        self._states = states
        self._requests: dict[int, _Request] = {}  # by slot
        slots, width = limits.max_sequences, len(head.pool_modes) * states.shape[1]
        self._running = backend.zeros((slots, width), "float32")  # by slot, from chunk to chunk
        self._finished = backend.zeros((slots, width), "float32")
        self._finished_slots = backend.zeros((slots,), "int32")
        max_rows = limits.max_rows if head.purpose == "token_classify" else slots
        self._run_stages = RowFunction(
            partial(head.run_stages, logits=model.logits), width, weights, max_rows
        )
        self.width = self._run_stages.output.shape[1]

    def admit(self, admit: Admit) -> None:
        self._requests.pop(admit.slot, None)
        if admit.pooling is None:
            return
        length = admit.num_prompt_tokens
        self._requests[admit.slot] = request = _Request(admit.pooling, length, 0, length)
        if request.per_token:
            return
        request.start = admit.pooling.first_position
        if self._head.pool_modes == ("first",):
            request.stop = request.start + 1
        elif self._head.pool_modes == ("last",):
            pad = self._head.trailing_pad_id
            while request.stop > 1 and admit.token_ids[request.stop - 1] == pad:
                request.stop -= 1
            request.start = request.stop - 1

    def plan(self, step: Step, first_row: int) -> list[Span]:
        if not self._requests:
            return []
        wanted = [
            (entry, request.start, request.stop)
            for entry, slot in enumerate(step.slots)
            if (request := self._requests.get(slot))
        ]
        return list(lay_out(step, wanted, first_row))

    def run(self, step: Step, spans: list[Span]) -> Finish:
        def is_last(span: Span) -> bool:
            stop = step.starts[span.entry] + step.counts[span.entry]
            return stop == self._requests[span.slot].length

        by_token = [span for span in spans if self._requests[span.slot].per_token]
        pooled = [span for span in spans if not self._requests[span.slot].per_token]
        self._fold([span for span in pooled if span.length])
        finishes = [self._run_tokens(span, is_last(span)) for span in by_token]
        finishes += self._run_sequences([span for span in pooled if is_last(span)])

        def finish(result: StepResult) -> None:
            for each in finishes:
                each(result)

        return finish

    def _fold(self, spans: list[Span]) -> None:
        if not spans:
            return
        table = []
        for span in spans:
            request = self._requests[span.slot]
            start, length = span.start - request.start, request.stop - request.start
            table.append((span.slot, span.row, span.length, start, length))
        segments = Segments(*np.array(table, np.int32).T.copy())
        width = self._states.shape[1]
        for index, mode in enumerate(self._head.pool_modes):
            out = self._running[:, index * width : (index + 1) * width]
            self._backend.pool(out, self._states, mode, segments)

    def _run_sequences(self, spans: list[Span]) -> list[Finish]:
        if not spans:
            return []

        def ending(span: Span) -> tuple[bool, int]:
            pooling = self._requests[span.slot].pooling
            return pooling.use_activation, pooling.dimensions or 0

        spans = sorted(spans, key=ending)  # requests that end alike share their last ops
        slots, x = self._finished_slots[: len(spans)], self._finished[: len(spans)]
        self._backend.upload(slots, np.array([span.slot for span in spans], np.int32))
        self._backend.copy_rows(x, self._running, index=slots)
        x = self._run_stages(x)
        finishes, row = [], 0
        for _, group in groupby(spans, ending):
            alike = list(group)
            pooling = self._requests[alike[0].slot].pooling
            downloads = self._activate(x[row : row + len(alike)], pooling, self._head.activation)
            finishes.append(_report_sequences(alike, *downloads))
            row += len(alike)
        return finishes

    def _run_tokens(self, span: Span, is_last: bool) -> Finish:
        request = self._requests[span.slot]
        x = self._states[span.row : span.row + span.length]
        if request.pooling.task == "token_embed":
            values, logits = self._activate(x, request.pooling, "normalize")
        else:
            x = self._run_stages(x)
            values, logits = self._activate(x, request.pooling, self._head.activation)

        def finish(result: StepResult) -> None:
            request.values.append(values())
            if logits:
                request.logits.append(logits())
            if is_last:
                _report(result, span.entry, request.values, request.logits)
                request.values, request.logits = [], []

        return finish

    def _activate(
        self, x: Buffer, pooling: Pooling, activation: RowActivation | None
    ) -> tuple[Download, Download | None]:
        """Cuts to `dimensions` and activates. Returns the values, and a classifier's logits."""
        x = x[:, : pooling.dimensions]
        logits = self._backend.download(x) if self._head.labels else None
        if pooling.use_activation and activation:
            self._backend.activate_rows(x, activation)
        return self._backend.download(x), logits


def _report_sequences(spans: list[Span], values: Download, logits: Download | None) -> Finish:
    def finish(result: StepResult) -> None:
        rows, logit_rows = values(), logits() if logits else None
        for row, span in enumerate(spans):
            _report(
                result, span.entry, [rows[row]], [] if logit_rows is None else [logit_rows[row]]
            )

    return finish


def _report(
    result: StepResult, entry: int, values: list[HostArray], logits: list[HostArray]
) -> None:
    extras = extras_of(result, entry)
    extras.pooled = checked_array(result, entry, values)
    if logits:
        extras.pooled_logits = checked_array(result, entry, logits)
