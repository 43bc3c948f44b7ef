"""Builds one choice of a generation from the core's updates: tokens, text, logprobs and arrays."""

from __future__ import annotations

import math
import sys
from collections.abc import Collection, ItemsView, Iterator, Mapping
from functools import cache
from typing import TYPE_CHECKING, cast

import numpy as np
from msgspec import msgpack

from samebit.engine_core.protocol import Update
from samebit.engine_core.thought import ThoughtTracker
from samebit.frontend.api.outputs import CompletionOutput, Logprob, WeightSpan, to_tensor
from samebit.frontend.api.params import RequestOutputKind, SamplingParams
from samebit.frontend.model.tokenizer import Codec
from samebit.frontend.results.detokenizer import Detokenizer
from samebit.frontend.results.stop_strings import StopFinder
from samebit.kernels.dtypes import HostArray
from samebit.workers.protocol import Array, Extras, TokenScores

if TYPE_CHECKING:
    import torch


def as_numpy(array: Array) -> HostArray:
    """Returns a read-only view of the array."""
    return np.frombuffer(array.data, "<f4").reshape(array.shape)


_Columns = tuple[list[int], list[float], list[int], list[str | None]]


@cache
def _shared(number: int) -> int:
    """Interns an id or a rank, as many positions hold the same ones."""
    return number


def _as_dict(columns: _Columns) -> dict[int, Logprob]:
    entries: dict[int, Logprob] = {}
    for token_id, value, rank, text in zip(*columns, strict=True):
        if token_id not in entries:
            entries[_shared(token_id)] = Logprob(value, _shared(rank), text and sys.intern(text))
    return entries


class PackedLogprobs(Mapping[int, Logprob]):
    """One position's logprobs in a sixth of a dict's memory, for a reply that only reads them."""

    __slots__ = ("_data",)

    POSITION_BYTES, ENTRY_BYTES = 100, 32  # about what it takes

    def __init__(self, columns: _Columns) -> None:
        self._data = msgpack.encode(columns)

    def __getitem__(self, token_id: int) -> Logprob:
        ids, values, ranks, texts = msgpack.decode(self._data)
        if token_id not in ids:
            raise KeyError(token_id)
        place = ids.index(token_id)
        return Logprob(values[place], ranks[place], texts[place])

    def __iter__(self) -> Iterator[int]:
        return iter(dict.fromkeys(msgpack.decode(self._data)[0]))

    def __len__(self) -> int:
        return len(set(msgpack.decode(self._data)[0]))

    def __bool__(self) -> bool:
        return True  # it has its own token

    def items(self) -> ItemsView[int, Logprob]:
        ids, *rest = msgpack.decode(self._data)
        return dict(zip(ids, map(Logprob, *rest), strict=True)).items()


def label_scores(
    scores: TokenScores, labeller: Detokenizer | None, *, packed: bool = False
) -> dict[int, Logprob]:
    """Returns one position's logprobs, and moves `labeller` past the position's own token."""
    if any(map(math.isnan, scores.values)):
        raise ArithmeticError("the model gave NaN for a logprob")
    texts: list[str | None] = [None] * len(scores.ids)
    if labeller is not None:
        texts = list(map(labeller.peek, scores.ids))
        labeller.push(scores.ids[0])
    columns = scores.ids, scores.values, scores.ranks, texts
    return cast(dict[int, Logprob], PackedLogprobs(columns)) if packed else _as_dict(columns)


class Rows:
    """A matrix that grows at its end. What has been handed out is never written again."""

    def __init__(self, width: int, expected: int = 0) -> None:
        self._buffer: HostArray = np.empty((0, width), np.float32)
        self._count = 0
        self._expected = expected

    def append(self, rows: HostArray) -> None:
        end = self._count + len(rows)
        if end > len(self._buffer):
            size = max(end, 2 * self._count, self._expected)
            grown = np.empty((size, self._buffer.shape[1]), np.float32)
            grown[: self._count] = self._buffer[: self._count]
            self._buffer = grown
        self._buffer[self._count : end] = rows
        self._count = end

    def take(self, *, clear: bool, is_compact: bool) -> torch.Tensor:
        """A compact result keeps numpy's array, as importing torch takes 180 MB."""
        rows = self._buffer[: self._count]
        tensor = cast("torch.Tensor", rows) if is_compact else to_tensor(rows)
        if clear:
            self._buffer, self._count = np.empty_like(self._buffer[:0]), 0
        return tensor


class CompletionBuilder:
    __slots__ = (
        *("token_ids", "finish_reason", "has_news", "_spans", "_new_weights", "_index", "_params"),
        *("_codec", "_eos_token_ids", "_stop_reason", "_num_taken", "_text", "_detokenizer"),
        *("_labeller", "_stops", "_logprobs", "_is_compact", "_cumulative_logprob", "_logits"),
        "_states",
    )

    def __init__(
        self,
        index: int,
        params: SamplingParams,
        prompt_token_ids: list[int],
        codec: Codec | None,
        eos_token_ids: Collection[int],
        widths: tuple[int, int],  # of logits and of hidden states
        is_compact: bool = False,
    ) -> None:
        self.token_ids: list[int] = []
        self.finish_reason: str | None = None
        self.has_news = False  # since the last `take`
        self._spans: tuple[WeightSpan, ...] = ()
        self._new_weights: str | None = None  # their fingerprint, until their first token
        self._index = index
        self._params = params
        self._codec = codec
        self._eos_token_ids = eos_token_ids
        self._stop_reason: int | str | None = None
        self._num_taken = 0
        self._text = ""
        self._detokenizer = self._labeller = self._stops = None
        self._logprobs: list[dict[int, Logprob]] | None = None
        self._is_compact = is_compact
        self._cumulative_logprob = 0.0
        if params.logprobs is not None:
            self._logprobs = []
            self._labeller = Detokenizer(codec, prompt_token_ids) if codec else None
        if codec is not None:
            special = params.skip_special_tokens, params.spaces_between_special_tokens
            self._detokenizer = Detokenizer(codec, prompt_token_ids, *special)
        if params.stop:
            start, end = params.reasoning_start, params.reasoning_end
            thought = ThoughtTracker(start, end) if end else None
            self._stops = StopFinder(params.stop, params.include_stop_str_in_output, thought)
        # Growing by copies would take twice the memory, and rows that stay unwritten take none.
        is_whole = is_compact and params.output_kind is RequestOutputKind.FINAL_ONLY
        num_rows = (params.max_tokens or 0) if is_whole else 0
        self._logits = Rows(widths[0], num_rows) if params.return_logits else None
        self._states = Rows(widths[1], num_rows) if params.return_hidden_states else None

    def note_weights(self, fingerprint: str) -> None:
        """Notes that the next tokens come from the weights with this fingerprint."""
        is_new = not self._spans or self._spans[-1].fingerprint != fingerprint
        self._new_weights = fingerprint if is_new else None

    def extend(self, update: Update) -> int:
        """Returns how many of the update's tokens count: those up to a stop string."""
        token_ids, self.has_news = update.token_ids, True
        if self._new_weights is not None and token_ids:
            self._spans += (WeightSpan(len(self.token_ids), self._new_weights),)
            self._new_weights = None
        ends_on_stop_token = update.finish_reason == "stop"
        count = self._write_text(token_ids, ends_on_stop_token)
        self.token_ids += token_ids[:count]
        if update.extras is not None and count:
            self._keep_extras(update.extras, count)
        if self.finish_reason is None and update.finish_reason is not None:
            if ends_on_stop_token:
                is_eos = token_ids[-1] in self._eos_token_ids and not self._params.ignore_eos
                is_listed = token_ids[-1] in (self._params.stop_token_ids or ())
                self._stop_reason = token_ids[-1] if is_listed and not is_eos else None
            self.finish(update.finish_reason)
        return count

    def skip(self, token_ids: list[int]) -> None:
        """Writes the text of tokens that were given, and so have no logprobs or arrays."""
        self.extend(Update(0, token_ids))
        if self._labeller is not None:
            for token_id in token_ids:
                self._labeller.push(token_id)

    def finish(self, reason: str) -> None:
        self.finish_reason, self.has_news = reason, True
        if self._detokenizer is not None and self.token_ids:
            self._text += (self._stops.flush() if self._stops else "") + self._detokenizer.flush()

    def take(self, *, delta: bool) -> CompletionOutput:
        """Returns the choice so far or, with `delta`, what is new since the last call."""
        output = CompletionOutput(self._index, self._text, self.token_ids[self._num_taken :])
        output.finish_reason, output.stop_reason = self.finish_reason, self._stop_reason
        output.spans += self._spans
        self.has_news = False
        if self._logits:
            output.logits = self._logits.take(clear=delta, is_compact=self._is_compact)
        if self._states:
            output.hidden_states = self._states.take(clear=delta, is_compact=self._is_compact)
        if self._logprobs is not None:
            output.cumulative_logprob = self._cumulative_logprob
            output.logprobs = self._logprobs
            self._logprobs = [] if delta else list(self._logprobs)
        if delta:
            self._text, self._num_taken = "", len(self.token_ids)
        return output

    def _write_text(self, token_ids: list[int], ends_on_stop_token: bool) -> int:
        if self._detokenizer is None:
            return len(token_ids)
        hides_last = ends_on_stop_token and not self._params.include_stop_str_in_output
        written = token_ids[:-1] if hides_last else token_ids
        text, self._text = self._text, ""  # with only one reference, a string grows in place
        push, count = self._detokenizer.push, len(token_ids)
        if self._stops is None:
            for token_id in written:
                text += push(token_id)
        else:
            assert self._codec is not None
            omitted = self._codec.special_ids if self._params.skip_special_tokens else ()
            for place, token_id in enumerate(written, 1):
                shown = token_id not in omitted
                piece = push(token_id) if shown else self._codec.decode([token_id])
                may_stop = len(self.token_ids) + place > self._params.min_tokens
                text += self._stops.feed(piece, shown=shown, may_stop=may_stop)
                if self._stops.found is not None:
                    self.finish_reason, self._stop_reason, count = "stop", self._stops.found, place
                    break
        self._text = text
        return count

    def _keep_extras(self, extras: Extras, count: int) -> None:
        if self._logprobs is not None:
            for scores in (extras.logprobs or [])[:count]:
                self._logprobs.append(label_scores(scores, self._labeller, packed=self._is_compact))
                self._cumulative_logprob += scores.values[0]
        for rows, array in ((self._logits, extras.logits), (self._states, extras.hidden_states)):
            if rows is not None and array is not None:
                rows.append(as_numpy(array)[:count])
