"""One prompt's checked request, and what has come back for it so far.

It has one sequence in the core for each choice. It can describe each of them to a new core at any
time, from where its stream stands, which is all that recovery needs. Only its own methods write
its fields.
"""

import copy
import math
import sys
import time
from abc import ABC, abstractmethod
from collections.abc import Collection
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from samebit.engine_core.protocol import Choice, CoreRequest, Update
from samebit.frontend.api.errors import RequestError, RequestFailedError
from samebit.frontend.api.lora import LoRARequest
from samebit.frontend.api.outputs import (
    CompletionOutput,
    LoglikelihoodOutput,
    Logprob,
    PoolingOutput,
    PoolingRequestOutput,
    RequestMetrics,
    RequestOutput,
)
from samebit.frontend.api.params import PoolingParams, RequestOutputKind, SamplingParams
from samebit.frontend.api.prompts import ImageTile
from samebit.frontend.api.setup import Setup
from samebit.frontend.model.adapters import fingerprint_with
from samebit.frontend.model.tokenizer import Codec
from samebit.frontend.results.checked import CheckedSampling, TokenizedPrompt
from samebit.frontend.results.completion import (
    CompletionBuilder,
    PackedLogprobs,
    Rows,
    as_numpy,
    label_scores,
)
from samebit.frontend.results.detokenizer import Detokenizer
from samebit.workers.protocol import Adapter, Extras, ModelInfo, Outputs, Pooling, TokenScores

TOKEN_ID_BYTES = 40  # an int in a list
_OUTPUT_TOKEN_BYTES = TOKEN_ID_BYTES + 64  # and its piece of text
_CHOICE_BYTES = 4096


class RequestState(ABC):
    __slots__ = (
        *("request_id", "params", "can_change_weights", "prompt", "prompt_literal_spans"),
        *("prompt_token_ids", "_images", "tiles", "num_choices", "max_bytes", "num_generated"),
        *("priority", "fingerprint", "is_submitted", "finished", "has_output", "has_started"),
        *("_failure", "_is_compact", "cache_salt", "_lora_request", "_adapter"),
        *("_num_cached_tokens", "metrics"),
    )

    def __init__(
        self, request_id: str, prompt: TokenizedPrompt, num_choices: int = 1, max_bytes: int = 0
    ) -> None:
        self.request_id = request_id
        self.params: Any = None  # as used
        self.can_change_weights = False  # in mid-request, which only a result with spans can tell
        self.prompt = prompt.text
        self.prompt_literal_spans = prompt.literal_spans
        self.prompt_token_ids = prompt.token_ids
        self._images = prompt.images
        self.tiles = prompt.images.tiles if prompt.images else []
        self.num_choices = num_choices
        self.max_bytes = max_bytes  # the most that its logprobs and arrays can take
        self.num_generated = 0
        self.priority = 0  # a lower number is served sooner
        self.fingerprint = ""  # it follows the weights until there is something to show
        self.is_submitted = False
        self.finished = False
        self.has_output = False  # whether `take` has something new
        self.has_started = False
        self._failure: str | None = None
        self._is_compact = False
        self.cache_salt = prompt.cache_salt
        self._lora_request: LoRARequest | None = None
        self._adapter: Adapter | None = None  # held, so that any new core can be sent it
        self._num_cached_tokens = 0
        self.metrics = RequestMetrics(time.monotonic())

    @property
    def adapter_digest(self) -> str | None:
        return None if self._adapter is None else self._adapter.digest

    def set_adapter(self, lora_request: LoRARequest | None, adapter: Adapter | None) -> None:
        self._lora_request, self._adapter = lora_request, adapter

    def set_priority(self, priority: int) -> None:
        self.priority = priority

    def note_scheduled(self, when: float) -> None:
        """Keeps the earliest time at which a core took one of its sequences into a step."""
        self.metrics.scheduled_time = min(when, self.metrics.scheduled_time or when)

    def confine_cache(self, client: int) -> None:
        """Makes it share cached blocks only with that client's requests, whatever their salts."""
        self.cache_salt = f"{client}:{self.cache_salt or ''}"

    def make_compact(self) -> None:
        """Saves memory and time if results are only read.

        Logprobs are packed, arrays are numpy's, and a stream's deltas after the first are `Delta`s.
        """
        self._is_compact = True

    def memory_bytes(self, num_ahead: int) -> int:
        """Estimates what it takes, if compact, once each choice is `num_ahead` tokens further."""
        prompt = TOKEN_ID_BYTES * len(self.prompt_token_ids) + sys.getsizeof(self.prompt)
        prompt += sum(len(tile.pixels) for tile in self.tiles)
        return prompt + _CHOICE_BYTES * self.num_choices + self._result_bytes(num_ahead)

    def _result_bytes(self, num_ahead: int) -> int:
        return self.max_bytes

    def mark_submitted(self, fingerprint: str) -> None:
        self.is_submitted, self.fingerprint = True, self._own(fingerprint)

    def start(self, fingerprint: str) -> bool:
        """Notes that a sequence goes to a core. Returns whether it is this request's first."""
        if self._images:  # an update may have changed the tower
            self._images.tower_digest = self._images.tower.digest()
        if self.has_started:
            return False
        self.has_started, self.fingerprint = True, self._own(fingerprint)
        return True

    def _own(self, fingerprint: str) -> str:
        """Returns the engine's fingerprint with the adapter and the tower, if it uses them."""
        own = fingerprint_with(fingerprint, self._adapter)
        images = self._images
        return images.tower.fingerprint(own, images.tower_digest) if images else own

    @abstractmethod
    def request(self, core_ids: dict[int, int]) -> CoreRequest:
        """Returns what a core needs to go on with some choices. `core_ids` maps index to id."""

    @abstractmethod
    def apply(self, choice: int, update: Update, now: float) -> bool:
        """Returns whether the choice has ended."""

    def abort(self) -> None:
        self.finished = self.has_output = True

    def fail(self, cause: str) -> None:
        self._failure = cause
        self.finished = self.has_output = True

    def take(self) -> Any:
        """Returns the next output, a RequestFailedError, or None if there is nothing to give."""
        self.has_output = False
        return self._output() if self._failure is None else RequestFailedError(self._failure)

    @abstractmethod
    def _output(self) -> Any: ...

    def _prompt_only(self, core_ids: dict[int, int], **fields: Any) -> CoreRequest:
        return self._request(choices=[Choice(core_ids[0])], max_tokens=0, urgent=False, **fields)

    def _request(self, **fields: Any) -> CoreRequest:
        return CoreRequest(
            prompt_token_ids=self.prompt_token_ids,
            tiles=self.tiles,
            tower_digest=self._images.tower_digest if self._images else "",
            cache_salt=self.cache_salt,
            adapter=self.adapter_digest,
            **fields,
        )


class GenerationState(RequestState):
    __slots__ = (
        *("_expected", "_sampling", "_outputs", "_grammar", "_bad_words", "_streams", "_codec"),
        *("_eos_token_ids", "_arithmetic", "_setup", "_widths", "_choices", "_num_open"),
        *("_is_delta", "_shared_fields", "_taken_time", "_prompt_rows", "_present_fingerprint"),
    )
    params: SamplingParams

    def __init__(
        self,
        request_id: str,
        prompt: TokenizedPrompt,
        checked: CheckedSampling,
        *,
        model: ModelInfo,
        setup: Setup,
        codec: Codec | None,  # None: write no text
        eos_token_ids: Collection[int],
        expected_token_ids: list[list[int]] | None = None,  # by choice, to verify a claim
    ) -> None:
        params, outputs = checked.params, checked.outputs
        super().__init__(request_id, prompt, params.n, checked.max_bytes)
        self.params = params
        self._expected = expected_token_ids
        self._sampling = checked.sampling
        self._outputs = outputs
        self._grammar = checked.grammar
        self._bad_words = checked.bad_words
        self._streams = params.output_kind is not RequestOutputKind.FINAL_ONLY
        self._codec = codec
        self._eos_token_ids = eos_token_ids
        self._arithmetic, self._setup = model.arithmetic, setup
        self._widths = model.vocab_size, model.hidden_size
        self._choices: list[CompletionBuilder] = []
        self._num_open = params.n
        self._is_delta = params.output_kind is RequestOutputKind.DELTA
        self._shared_fields: dict[str, Any] | None = None  # of all its outputs
        self._taken_time = 0.0  # of the last token that has been taken
        self._prompt_rows = self._new_prompt_rows()
        self._present_fingerprint = ""  # of the weights that its sequences run under now
        self.can_change_weights = bool(params.max_tokens) and expected_token_ids is None

    def _new_prompt_rows(self) -> "_PromptRows | None":
        if not self._outputs.reads_prompt_rows:
            return None
        return _PromptRows(self.prompt_token_ids, self._outputs, self._codec, self._widths)

    @property
    def _has_prompt(self) -> bool:
        """The prompt's rows come with the first choice, and go out whole in the first output."""
        return self._prompt_rows is None or self._prompt_rows.is_whole

    def start(self, fingerprint: str) -> bool:
        is_first = super().start(fingerprint)
        self._present_fingerprint = present = self._own(fingerprint)
        if present != self.fingerprint and not (self.num_generated and self._has_prompt):
            # Nothing has been shown, so the prompt's rows start again and never mix two versions.
            self.fingerprint, self._prompt_rows = present, self._new_prompt_rows()
        return is_first

    def _make_choices(self) -> list[CompletionBuilder]:
        """Makes them on first use, so that a request that is refused or waits costs little."""
        if not self._choices:
            shared = self.prompt_token_ids, self._codec, self._eos_token_ids, self._widths
            self._choices = [
                CompletionBuilder(i, self.params, *shared, is_compact=self._is_compact)
                for i in range(self.num_choices)
            ]
        return self._choices

    def skip_expected(self, counts: list[int]) -> None:
        """Takes that many of each choice's expected tokens as given, so that it resumes there."""
        for index, count in enumerate(counts):
            assert self._expected is not None
            choice, given = self._make_choices()[index], self._expected[index][:count]
            choice.skip(given)
            if len(given) < count or choice.finish_reason or count >= (self.params.max_tokens or 1):
                raise RequestError(f"choice {index} cannot go on after its first {count:,} tokens")

    def _result_bytes(self, num_ahead: int) -> int:
        outputs, (vocab_size, hidden_size) = self._outputs, self._widths

        def logprob_bytes(best: int | None) -> int:
            if best is None:
                return 0
            num_entries = 1 + best + len(outputs.logprob_token_ids)
            return PackedLogprobs.POSITION_BYTES + PackedLogprobs.ENTRY_BYTES * num_entries

        num_prompt = len(self.prompt_token_ids)
        most = self.num_choices * (self.params.max_tokens or 0)
        soon = min(most, self.num_generated + self.num_choices * num_ahead)
        floats = vocab_size * (outputs.logits * most + outputs.prompt_logits * num_prompt)
        floats += hidden_size * outputs.hidden_states * (num_prompt + most)
        tokens = soon * (_OUTPUT_TOKEN_BYTES + logprob_bytes(outputs.logprobs))
        return 4 * floats + tokens + num_prompt * logprob_bytes(outputs.prompt_logprobs)

    def request(self, core_ids: dict[int, int]) -> CoreRequest:
        outputs, rows, expected = self._outputs, self._prompt_rows, self._expected
        if outputs.reads_prompt_rows:
            if rows is None or rows.is_whole:
                outputs = replace(
                    outputs, prompt_logprobs=None, prompt_logits=False, prompt_hidden_states=False
                )
            else:
                outputs = replace(outputs, prompt_from=rows.count)
        for index in core_ids:
            self._make_choices()[index].note_weights(self._present_fingerprint)
        return self._request(
            choices=[
                Choice(core_id, i, self._choices[i].token_ids[:], expected[i] if expected else None)
                for i, core_id in core_ids.items()
            ],
            max_tokens=self.params.max_tokens or 0,
            sampling=self._sampling,
            outputs=outputs,
            grammar=self._grammar,
            bad_words=self._bad_words,
            urgent=self._streams or bool(self.params.stop),
        )

    def apply(self, choice: int, update: Update, now: float) -> bool:
        completion = self._choices[choice]
        if choice == 0 and not completion.token_ids:
            self._num_cached_tokens = update.num_cached_tokens
            if self._prompt_rows is not None and update.extras is not None:
                self._prompt_rows.extend(update.extras, packed=self._is_compact)
        if not update.token_ids and update.finish_reason is None:
            return False
        self.num_generated += completion.extend(update)
        self.metrics.last_token_time = now
        if self.metrics.first_token_time is None:
            self.metrics.first_token_time = now
        if has_ended := completion.finish_reason is not None:
            self._num_open -= 1
            self.finished = not self._num_open
        if self.finished or (self._streams and self._has_prompt):
            self.has_output = True
        return has_ended

    def abort(self) -> None:
        super().abort()
        for choice in self._make_choices():
            if choice.finish_reason is None:
                choice.finish("abort")

    @property
    def lengths(self) -> list[int]:
        return [len(choice.token_ids) for choice in self._choices]

    def _output(self) -> "RequestOutput | Delta":
        delta, outputs = self._is_delta, []
        for choice in self._choices:
            if choice.has_news or not delta:
                outputs.append(choice.take(delta=delta))
        since, self._taken_time = self._taken_time, self.metrics.last_token_time or 0.0
        if self._shared_fields is None:
            self._shared_fields = vars(self._blank_output())
        elif delta and self._is_compact:
            return Delta(self, outputs, self.finished, self._taken_time - since)
        output = object.__new__(RequestOutput)  # as `copy` does, which takes many times as long
        output.__dict__ = self._shared_fields.copy()
        output.outputs, output.finished = outputs, self.finished
        output.num_cached_tokens = self._num_cached_tokens
        output.__post_init__()
        if (rows := self._prompt_rows) is not None and rows.is_whole:
            how = dict(clear=False, is_compact=self._is_compact)
            output.prompt_logprobs = rows.logprobs
            output.prompt_logits = rows.logits.take(**how) if rows.logits else None
            output.prompt_hidden_states = rows.states.take(**how) if rows.states else None
            if delta:
                self._prompt_rows = None
        return output

    def _blank_output(self) -> RequestOutput:
        """Returns the fields that do not change after the first output."""
        prompt_token_ids, params = self.prompt_token_ids, self.params
        if not self.finished:  # the reader may edit these, and a restart still needs ours
            prompt_token_ids, params = list(prompt_token_ids), copy.copy(params)
        assert params.seed is not None
        return RequestOutput(
            request_id=self.request_id,
            prompt=self.prompt,
            prompt_literal_spans=self.prompt_literal_spans,
            prompt_token_ids=prompt_token_ids,
            prompt_tiles=[ImageTile(tile.height, tile.width, tile.pixels) for tile in self.tiles],
            outputs=[],
            finished=False,
            seed=params.seed,
            fingerprint=self.fingerprint,
            setup=self._setup,
            arithmetic=self._images.tower.info.arithmetic if self._images else self._arithmetic,
            sampling_params=params,
            lora_request=self._lora_request,
            metrics=self.metrics,
        )


class Delta(Struct, gc=False):
    """What is new in a compact stream. Its first output has had all that does not change."""

    state: GenerationState
    outputs: list[CompletionOutput]
    finished: bool
    seconds: float  # from the last token before these to the last of these


class _PromptRows:
    """The prompt's logprobs and arrays, which arrive a chunk at a time."""

    def __init__(
        self, token_ids: list[int], outputs: Outputs, codec: Codec | None, widths: tuple[int, int]
    ) -> None:
        self.count = 0
        # The last row scores no token of the prompt, so only the arrays have it.
        self._total = len(token_ids) - (
            not outputs.prompt_logits and not outputs.prompt_hidden_states
        )
        self._labeller = Detokenizer(codec, token_ids[:1]) if codec else None
        self.logprobs: list[dict[int, Logprob] | None] | None = None
        if outputs.prompt_logprobs is not None:
            self.logprobs = [None]
        self.logits = Rows(widths[0], self._total) if outputs.prompt_logits else None
        self.states = Rows(widths[1], self._total) if outputs.prompt_hidden_states else None

    @property
    def is_whole(self) -> bool:
        return self.count >= self._total

    def extend(self, extras: Extras, *, packed: bool) -> None:
        self.count += extras.num_prompt_rows
        if self.logprobs is not None:
            self.logprobs += [
                label_scores(s, self._labeller, packed=packed) for s in extras.prompt_logprobs or ()
            ]
        arrays = (self.logits, extras.prompt_logits), (self.states, extras.prompt_hidden_states)
        for rows, array in arrays:
            if rows is not None and array is not None:
                rows.append(as_numpy(array))


class PoolingState(RequestState):
    params: PoolingParams

    def __init__(
        self,
        request_id: str,
        prompt: TokenizedPrompt,
        params: PoolingParams,
        pooling: Pooling,
        labels: tuple[str, ...],
        max_bytes: int,
    ) -> None:
        super().__init__(request_id, prompt, max_bytes=max_bytes)
        self.params = params
        self._pooling = pooling
        self._labels = labels
        self._result: PoolingOutput | None = None

    def request(self, core_ids: dict[int, int]) -> CoreRequest:
        return self._prompt_only(core_ids, pooling=self._pooling)

    def apply(self, choice: int, update: Update, now: float) -> bool:
        if update.finish_reason is not None:
            assert update.extras is not None and update.extras.pooled is not None
            logits = update.extras.pooled_logits
            self._result = PoolingOutput(
                self._pooling.task,
                as_numpy(update.extras.pooled).copy(),
                None if logits is None else as_numpy(logits).copy(),
                self._labels,
            )
            self.metrics.first_token_time = self.metrics.last_token_time = now
            self.finished = self.has_output = True
        return self.finished

    def _output(self) -> PoolingRequestOutput | None:
        if self._result is None:
            return None
        return PoolingRequestOutput(
            request_id=self.request_id,
            outputs=self._result,
            prompt_token_ids=self.prompt_token_ids,
            fingerprint=self.fingerprint,
            metrics=self.metrics,
        )


class LoglikelihoodState(RequestState):
    """Prompt logprobs from the context's last row on, so the rest can come from the cache."""

    def __init__(self, request_id: str, context: list[int], continuation: list[int]) -> None:
        super().__init__(request_id, TokenizedPrompt(context + continuation))
        self._num_context = len(context)
        self._logprobs: list[float] = []
        self._is_greedy = True
        self._is_scored = False

    def request(self, core_ids: dict[int, int]) -> CoreRequest:
        outputs = Outputs(
            prompt_logprobs=0, prompt_from=self._num_context - 1 + len(self._logprobs)
        )
        return self._prompt_only(core_ids, outputs=outputs)

    def apply(self, choice: int, update: Update, now: float) -> bool:
        self._num_cached_tokens = update.num_cached_tokens
        for scores in self._scores(update.extras or Extras(), len(update.token_ids)):
            own = label_scores(scores, None)[scores.ids[0]]
            self._logprobs.append(own.logprob)
            self._is_greedy &= own.rank == 1
        self.finished = self.has_output = self._is_scored = update.finish_reason is not None
        return self.finished

    def _scores(self, extras: Extras, num_tokens: int) -> list[TokenScores]:
        return extras.prompt_logprobs or []

    def _output(self) -> LoglikelihoodOutput | None:
        if not self._is_scored:
            return None
        # Nothing can follow a token that a grammar forbids, or that ends it.
        num_left = len(self.prompt_token_ids) - self._num_context - len(self._logprobs)
        logprobs, total = self._logprobs + [-math.inf] * num_left, 0.0
        for logprob in logprobs:  # `sum` compensates from Python 3.12 on, and so differs
            total += logprob
        return LoglikelihoodOutput(
            logprob=total,
            token_logprobs=logprobs,
            is_greedy=self._is_greedy and not num_left,
            token_ids=self.prompt_token_ids[self._num_context :],
            context_token_ids=self.prompt_token_ids[: self._num_context],
            num_cached_tokens=self._num_cached_tokens,
            fingerprint=self.fingerprint,
        )


class SampledLoglikelihoodState(LoglikelihoodState):
    """A generation that is made to choose the continuation, which it also gets as drafts.

    So it meets the very sampler and grammar that generating does, at the speed of a prefill.
    """

    def __init__(
        self, request_id: str, context: list[int], continuation: list[int], checked: CheckedSampling
    ) -> None:
        super().__init__(request_id, context, continuation)
        self._checked = checked

    def request(self, core_ids: dict[int, int]) -> CoreRequest:
        checked, continuation = self._checked, self.prompt_token_ids[self._num_context :]
        return CoreRequest(
            choices=[Choice(core_ids[0], 0, continuation[: len(self._logprobs)], continuation)],
            prompt_token_ids=self.prompt_token_ids[: self._num_context],
            max_tokens=len(continuation),
            sampling=replace(checked.sampling, forced_token_ids=tuple(continuation)),
            outputs=checked.outputs,
            adapter=self.adapter_digest,
            grammar=checked.grammar,
            bad_words=checked.bad_words,
            urgent=False,
        )

    def _scores(self, extras: Extras, num_tokens: int) -> list[TokenScores]:
        return (extras.logprobs or [])[:num_tokens]
