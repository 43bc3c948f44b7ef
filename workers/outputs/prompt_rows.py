"""Logprobs, logits and final states of a prompt's own positions."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from samebit.kernels.dtypes import HostArray
from samebit.kernels.interface import Backend, Buffer
from samebit.workers.outputs.logits import Logits, Query
from samebit.workers.outputs.results import (
    NOT_FINITE,
    Download,
    Finish,
    Span,
    checked_array,
    extras_of,
    lay_out,
)
from samebit.workers.protocol import Admit, Outputs, Step, StepResult, TokenScores


@dataclass(frozen=True)
class _Prompt:
    token_ids: HostArray
    outputs: Outputs

    @property
    def needs_logits(self) -> bool:
        return self.outputs.prompt_logprobs is not None or self.outputs.prompt_logits

    @property
    def stop(self) -> int:
        """The end of the wanted rows. The last scores no prompt token, so only arrays need it."""
        has_arrays = self.outputs.prompt_logits or self.outputs.prompt_hidden_states
        return len(self.token_ids) - (not has_arrays)


@dataclass
class _Reading:
    """One entry's part of one step."""

    span: Span
    prompt: _Prompt
    logits: list[Download] = field(default_factory=list)
    states: Download | None = None
    num_scores: int = 0


class PromptRowReader:
    def __init__(self, backend: Backend, states: Buffer, logits: Logits) -> None:
        self._backend = backend
        self._states = states
        self._logits = logits
        self._next_tokens = backend.zeros((logits.slice_rows, 1), "int32")
        self._prompts: dict[int, _Prompt] = {}  # by slot

    def admit(self, admit: Admit) -> None:
        self._prompts.pop(admit.slot, None)
        if admit.outputs.reads_prompt_rows:
            token_ids = np.array(admit.token_ids[: admit.num_prompt_tokens], np.int32)
            self._prompts[admit.slot] = _Prompt(token_ids, admit.outputs)

    def plan(self, step: Step, first_row: int) -> list[Span]:
        if not self._prompts:
            return []
        prompts = [
            (entry, prompt)
            for entry, slot in enumerate(step.slots)
            if (prompt := self._prompts.get(slot)) and _num_rows(step, entry, prompt) > 0
        ]
        # The rows that need logits come first, so that they share products with the output matrix.
        prompts.sort(key=lambda pair: not pair[1].needs_logits)
        wanted = [(entry, prompt.outputs.prompt_from, prompt.stop) for entry, prompt in prompts]
        return list(lay_out(step, wanted, first_row))

    def run(self, step: Step, spans: list[Span]) -> Finish:
        readings = [_Reading(span, self._prompts[span.slot]) for span in spans]
        for reading in readings:
            if reading.prompt.outputs.prompt_hidden_states:
                row, length = reading.span.row, reading.span.length
                reading.states = self._backend.download(self._states[row : row + length])
        with_logits = [reading for reading in readings if reading.prompt.needs_logits]
        stop = spans[0].row + sum(reading.span.length for reading in with_logits)
        waits = [
            self._read_slice(with_logits, first, last)
            for first, last in self._logits.slices(spans[0].row, stop)
        ]

        def finish(result: StepResult) -> None:
            scores = iter([score for wait in waits for score in wait()])
            for reading in readings:
                own = [next(scores) for _ in range(reading.num_scores)]
                _report(step, reading, own, result)

        return finish

    def _read_slice(
        self, readings: list[_Reading], first: int, last: int
    ) -> Callable[[], list[TokenScores]]:
        queries: list[Query] = []
        next_tokens = np.zeros((last - first, 1), np.int32)
        for reading in readings:
            span, outputs = reading.span, reading.prompt.outputs
            low, high = max(span.row, first) - first, min(span.row + span.length, last) - first
            if low >= high:
                continue
            if outputs.prompt_logits:
                reading.logits.append(self._backend.download(self._logits.values[low:high]))
            if (num_top := outputs.prompt_logprobs) is not None:
                position = span.start + first + low - span.row
                tokens = reading.prompt.token_ids[position + 1 : position + 1 + high - low]
                next_tokens[low : low + len(tokens), 0] = tokens
                queries += [Query(r, r, num_top, outputs) for r in range(low, low + len(tokens))]
                reading.num_scores += len(tokens)
        self._backend.upload(self._next_tokens[: last - first], next_tokens)
        return self._logits.score(queries, self._next_tokens)


def _num_rows(step: Step, entry: int, prompt: _Prompt) -> int:
    start, stop = step.starts[entry], step.starts[entry] + step.counts[entry]
    return min(stop, len(prompt.token_ids)) - max(start, prompt.outputs.prompt_from)


def _report(step: Step, reading: _Reading, scores: list[TokenScores], result: StepResult) -> None:
    entry = reading.span.entry
    extras = extras_of(result, entry)
    extras.num_prompt_rows = _num_rows(step, entry, reading.prompt)
    if reading.prompt.outputs.prompt_logprobs is not None:
        extras.prompt_logprobs = scores
        if any(math.isnan(score.values[0]) for score in scores):
            result.errors[entry] = NOT_FINITE
    if reading.logits:
        extras.prompt_logits = checked_array(result, entry, [part() for part in reading.logits])
    if reading.states:
        extras.prompt_hidden_states = checked_array(result, entry, [reading.states()])
