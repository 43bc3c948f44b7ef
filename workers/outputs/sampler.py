"""Chooses each entry's next tokens, and reports what it asked to know about them.

Logits are changed in this order: the grammar's mask and `allowed_token_ids`, `min_tokens`,
`logit_bias`, penalties. Temperature and the filters are part of the draw.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate

import numpy as np
from msgspec.structs import replace

from samebit.kernels.dtypes import HostArray
from samebit.kernels.interface import Backend, Buffer, Draws, Penalties
from samebit.workers.outputs.logits import Logits, Query
from samebit.workers.outputs.results import NOT_FINITE, Download, Finish, checked_array, extras_of
from samebit.workers.protocol import Admit, Step, StepResult, TokenScores
from samebit.workers.step_inputs import StepInputs

_NO_TOKEN = (
    "no token can be chosen: the model computed NaN or infinity, or this request's constraints "
    "(grammar, allowed_token_ids, min_tokens, logit_bias) leave no token"
)


class _Request:
    """What a request needs beyond the draw, in the form that the ops take."""

    def __init__(self, admit: Admit, mask_words: int) -> None:
        sampling, outputs = admit.sampling, admit.outputs
        self.outputs = outputs
        # The large fields are kept as arrays alone, as every slot has a copy.
        self.sampling = replace(sampling, logit_bias={}, allowed_token_ids=None, stop_token_ids=())
        self.num_prompt_tokens = admit.num_prompt_tokens
        self.first_stop_position = admit.num_prompt_tokens + sampling.min_tokens
        self.stop_ids = np.array(sorted(set(sampling.stop_token_ids)), np.int32)
        self.bias_ids = np.array(list(sampling.logit_bias), np.int32)
        self.biases = np.array(list(sampling.logit_bias.values()), np.float32)
        self.allowed = None
        if sampling.allowed_token_ids is not None:
            flags = np.zeros(32 * mask_words, np.bool_)
            flags[list(sampling.allowed_token_ids)] = True
            self.allowed = np.packbits(flags, bitorder="little").view(np.int32)
        self.penalized = (
            sampling.repetition_penalty != 1
            or sampling.frequency_penalty != 0
            or sampling.presence_penalty != 0
        )
        self.always_changed = self.penalized or bool(sampling.logit_bias)
        self.scored = outputs.logprobs is not None
        self.scores_processed = self.scored and outputs.logprobs_mode.startswith("processed")
        self.is_plain = not (
            self.always_changed
            or self.allowed is not None
            or sampling.min_tokens
            or sampling.forced_token_ids
            or self.scored
            or outputs.logits
            or outputs.hidden_states
        )


@dataclass(slots=True)
class _Row:
    """A sampled row that needs more than the draw."""

    index: int  # among the step's sampled rows
    entry: int
    nth: int  # among its entry's
    slot: int
    position: int  # of the token that it chooses
    request: _Request
    allowed: HostArray | None
    logits: Download | None = None
    state: Download | None = None

    @property
    def bans_stops(self) -> bool:
        return self.position < self.request.first_stop_position and len(self.request.stop_ids) > 0

    @property
    def forced_token_id(self) -> int:
        request = self.request
        return request.sampling.forced_token_ids[self.position - request.num_prompt_tokens]

    @property
    def is_changed(self) -> bool:
        return self.request.always_changed or self.allowed is not None or self.bans_stops


_Scores = tuple[list[_Row], Callable[[], list[TokenScores]]]


class Sampler:
    def __init__(self, backend: Backend, inputs: StepInputs, states: Buffer, logits: Logits):
        self._backend, limits = backend, inputs.limits
        self._states, self._tokens = states, inputs.tokens
        self._logits = logits
        self._mask_words = -(-logits.values.shape[1] // 32)
        self._chosen = backend.zeros((limits.max_rows, 1), "int32")
        self._row_numbers = np.arange(logits.slice_rows, dtype=np.int32)
        # By slot. A step of plain requests reads only the arrays, with no Python for each row.
        slots = limits.max_sequences
        self._temperatures, self._top_ps, self._min_ps = np.zeros((3, slots), np.float32)
        self._top_ks, self._choices = np.zeros((2, slots), np.int32)
        self._seeds = np.zeros(slots, np.uint64)
        self._write_back = np.zeros(slots, np.bool_)
        self._requests: dict[int, _Request] = {}
        self._not_plain: set[int] = set()

    def admit(self, admit: Admit) -> None:
        slot, sampling = admit.slot, admit.sampling
        self._requests[slot] = request = _Request(admit, self._mask_words)
        (self._not_plain.discard if request.is_plain else self._not_plain.add)(slot)
        self._temperatures[slot] = sampling.temperature
        self._top_ks[slot] = sampling.top_k
        self._top_ps[slot] = sampling.top_p
        self._min_ps[slot] = sampling.min_p
        self._seeds[slot] = sampling.seed
        self._choices[slot] = sampling.choice
        self._write_back[slot] = request.scores_processed

    def run(self, step: Step, slots: HostArray, positions: HostArray) -> Finish:
        """Samples from row i of the final states the token at `positions[i]` of `slots[i]`."""
        backend, special = self._backend, self._special_rows(step)
        scores: list[_Scores] = []
        for first, last in self._logits.slices(0, len(slots)):
            rows = [row for row in special if first <= row.index < last]
            queries = self._prepare(rows, first, last) if rows else []
            draws = self.draws(slots[first:last], positions[first:last])
            backend.sample(self._chosen[first:last, 0], self._logits.values[: last - first], draws)
            if forced := [row for row in rows if row.request.sampling.forced_token_ids]:
                places = [(row.index, 0, row.forced_token_id) for row in forced]
                backend.scatter(self._chosen, *np.array(places, np.int32).T.copy())
            if queries:
                scored = [row for row in rows if row.request.scored]
                scores.append((scored, self._logits.score(queries, self._chosen)))
        chosen = self._chosen[: len(slots), 0]
        backend.scatter(self._tokens, slots, positions, chosen)
        download = backend.download(chosen)

        def finish(result: StepResult) -> None:
            _accept(step, download().tolist(), result)
            if special:
                _report(special, scores, result)

        return finish

    def _special_rows(self, step: Step) -> list[_Row]:
        if not step.masks and self._not_plain.isdisjoint(step.slots):
            return []
        rows = []
        ends = accumulate(step.num_samples)
        for entry, (slot, count) in enumerate(zip(step.slots, step.num_samples, strict=True)):
            first = next(ends) - count
            if not count or (slot not in self._not_plain and entry not in step.masks):
                continue
            request = self._requests[slot]
            allowed: Sequence[HostArray | None] = [request.allowed] * count
            if entry in step.masks:
                masks = np.frombuffer(step.masks[entry], np.int32).reshape(count, self._mask_words)
                allowed = list(masks if request.allowed is None else masks & request.allowed)
            position = step.starts[entry] + step.counts[entry] - count + 1
            rows += [
                _Row(first + nth, entry, nth, slot, position + nth, request, allowed[nth])
                for nth in range(count)
            ]
        return rows

    def _prepare(self, rows: list[_Row], first: int, last: int) -> list[Query]:
        """Saves this slice's raw outputs, edits its logits, and returns what to score later."""
        queries, changed = [], []
        kept: list[int] = []
        for row in rows:
            request, outputs, at = row.request, row.request.outputs, row.index - first
            if outputs.logits:
                row.logits = self._backend.download(self._logits.values[at : at + 1])
            if outputs.hidden_states:
                row.state = self._backend.download(self._states[row.index : row.index + 1])
            if row.is_changed:
                changed.append(row)
                if request.scored and not request.scores_processed:
                    kept.append(at)
                    at = last - first + len(kept) - 1
            if request.scored:
                queries.append(Query(at, row.index, outputs.logprobs or 0, outputs))
        if kept:
            self._logits.keep_raw(kept, last - first)
        if changed:
            self._change(changed, first, last)
        return queries

    def _change(self, rows: list[_Row], first: int, last: int) -> None:
        backend, logits = self._backend, self._logits.values[: last - first]

        def places(rows: list[_Row]) -> HostArray:
            return np.array([row.index - first for row in rows], np.int32)

        def add(rows: list[_Row], ids: list[HostArray], biases: list[HostArray]) -> None:
            repeated = places(rows).repeat([len(some) for some in ids])
            backend.add_bias(logits, repeated, np.concatenate(ids), np.concatenate(biases))

        if masks := [row.allowed for row in rows if row.allowed is not None]:
            masked = [row for row in rows if row.allowed is not None]
            backend.mask(logits, places(masked), np.stack(masks))
        if banning := [row for row in rows if row.bans_stops]:
            stops = [row.request.stop_ids for row in banning]
            add(banning, stops, [np.full(len(ids), -np.inf, np.float32) for ids in stops])
        if biased := [row for row in rows if len(row.request.bias_ids)]:
            add(biased, [r.request.bias_ids for r in biased], [r.request.biases for r in biased])
        if penalized := [row for row in rows if row.request.penalized]:
            backend.penalize(logits, self._tokens, _penalties(penalized, places(penalized)))

    def draws(self, slots: HostArray, positions: HostArray) -> Draws:
        return Draws(
            rows=self._row_numbers[: len(slots)],
            temperatures=self._temperatures.take(slots),
            top_ks=self._top_ks.take(slots),
            top_ps=self._top_ps.take(slots),
            min_ps=self._min_ps.take(slots),
            seeds=self._seeds.take(slots),
            choices=self._choices.take(slots),
            positions=positions,
            write_back=self._write_back.take(slots),
        )


def _penalties(rows: list[_Row], places: HostArray) -> Penalties:
    samplings = [row.request.sampling for row in rows]
    return Penalties(
        rows=places,
        slots=np.array([row.slot for row in rows], np.int32),
        prompt_lengths=np.array([row.request.num_prompt_tokens for row in rows], np.int32),
        lengths=np.array([row.position for row in rows], np.int32),
        repetition=np.array([sampling.repetition_penalty for sampling in samplings], np.float32),
        frequency=np.array([sampling.frequency_penalty for sampling in samplings], np.float32),
        presence=np.array([sampling.presence_penalty for sampling in samplings], np.float32),
    )


def _accept(step: Step, chosen: list[int], result: StepResult) -> None:
    """Keeps each entry's tokens for as long as the drafts before them were right."""
    ends = accumulate(step.num_samples)
    result.token_ids = [
        chosen[end - n : end] for end, n in zip(ends, step.num_samples, strict=True)
    ]
    for entry, drafts in step.drafts.items():
        tokens = result.token_ids[entry]
        num_right = next((n for n, draft in enumerate(drafts) if draft != tokens[n]), len(drafts))
        del tokens[num_right + 1 :]
    if -1 not in chosen:
        return
    for entry, tokens in enumerate(result.token_ids):
        if tokens and tokens[-1] == -1:
            tokens.pop()
            # After accepted drafts the request may have stopped. If not, it fails in its next step.
            if not tokens:
                result.errors[entry] = _NO_TOKEN


def _report(rows: list[_Row], scores: list[_Scores], result: StepResult) -> None:
    for scored, wait in scores:
        for row, score in zip(scored, wait(), strict=True):
            if row.nth < len(result.token_ids[row.entry]):
                extras = extras_of(result, row.entry)
                extras.logprobs = extras.logprobs or []
                extras.logprobs.append(score)
                if math.isnan(score.values[0]):
                    result.errors[row.entry] = NOT_FINITE

    logits: dict[int, list[HostArray]] = defaultdict(list)
    states: dict[int, list[HostArray]] = defaultdict(list)
    for row in rows:
        if row.nth < len(result.token_ids[row.entry]):
            if row.logits:
                logits[row.entry].append(row.logits())
            if row.state:
                states[row.entry].append(row.state())
    for entry, parts in logits.items():
        extras_of(result, entry).logits = checked_array(result, entry, parts)
    for entry, parts in states.items():
        extras_of(result, entry).hidden_states = checked_array(result, entry, parts)
