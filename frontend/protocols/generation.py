"""What every API that generates shares: the way to the engine, and the way back to a reply."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import fields
from typing import Any, ClassVar, Literal, Self

from msgspec import UNSET, Raw, Struct, UnsetType, structs

from samebit.frontend.api.outputs import CompletionOutput, RequestOutput, WeightSpan
from samebit.frontend.api.params import RequestOutputKind, SamplingParams, StructuredOutputsParams
from samebit.frontend.api.prompts import Prompt
from samebit.frontend.chat.answer import AnswerReader, TokenReader
from samebit.frontend.chat.conversation import Conversation
from samebit.frontend.chat.plan import forbidden_openers, plan_output, plan_reading, plan_thinking
from samebit.frontend.protocols.bodies import Reply, RequestBody, Usage
from samebit.frontend.protocols.encoding import BASE64_GROWTH
from samebit.frontend.protocols.errors import ApiError, renaming
from samebit.frontend.protocols.service import ReplyMeta, Service
from samebit.frontend.results.request_state import Delta, RequestState

Output = RequestOutput | Delta
Chunk = Struct | dict[str, Any] | Raw  # one event of a stream; a dict's "type" is its name

_LARGE_TOKENS = 4096  # writing more on the event loop would hold up the other streams
_SAMPLING_NAMES = tuple(field.name for field in fields(SamplingParams))
_TOKENIZATION_NAMES = ("add_special_tokens", "truncate_prompt_tokens", "truncation_side")


class GenerationRequest(RequestBody, kw_only=True):
    """Here and in each API's request, a field that SamplingParams has too is passed on to it."""

    stream: bool = False
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    seed: int | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: dict[int, float] | None = None
    min_tokens: int | None = None
    ignore_eos: bool | None = None
    thinking_token_budget: int | None = None
    cache_salt: str | None = None
    priority: int = 0
    return_token_ids: bool = False
    truncate_prompt_tokens: int | None = None
    truncation_side: Literal["left", "right"] | None = None

    def tokenization_kwargs(self) -> dict[str, Any]:
        return {name: getattr(self, name, None) for name in _TOKENIZATION_NAMES}


def json_constraint(kind: str, schema: dict[str, Any] | None) -> StructuredOutputsParams | None:
    """Returns the constraint of a format whose `kind` is text, json_object or json_schema."""
    if kind == "text":
        return None
    if kind == "json_object" or schema is None:
        return StructuredOutputsParams(json_object=True)
    return StructuredOutputsParams(json=schema)


class Generation(ABC):
    """One request and the writer of its reply. It is prepared, and then answered once.

    A whole reply is `render(await run())`. A stream is what `write` gives for each output of the
    submitted `states`, after `note`, and then `closing_chunks`. A whole reply is read as a stream
    of one output.
    """

    __slots__ = (
        *("request", "states", "_service", "_meta", "_answers", "_new_answers", "_firsts"),
        *("_fingerprint", "_has_opened", "_num_prompt_tokens", "_num_cached_tokens", "_num_tokens"),
    )
    reply_type: ClassVar[type[Reply]]
    id_prefix: ClassVar[str]

    def __init__(self, service: Service, request: GenerationRequest, meta: ReplyMeta) -> None:
        self.request = request
        self.states: Sequence[RequestState] = ()  # one for each prompt
        self._service = service
        self._meta = meta
        self._answers: list[AnswerReader] = []  # of a conversation: one for each choice
        self._new_answers: Callable[[], list[AnswerReader]] = list
        self._firsts: dict[int, RequestOutput] = {}  # by prompt: the output with its prompt fields
        self._fingerprint = ""
        self._has_opened = False
        self._num_prompt_tokens = self._num_cached_tokens = self._num_tokens = 0

    @property
    def reply_id(self) -> str:
        """The engine knows the request by this id too, so that it can be aborted."""
        return self.id_prefix + self._meta.id

    async def prepare_conversation(self, conversation: Conversation, **sampling: Any) -> None:
        model = self._service.chat_model
        prompt = await self._service.chat_prompt(conversation, self._meta, self.request.cache_salt)
        plan = await plan_output(model, conversation, prompt)
        given = {name: getattr(self.request, name, None) for name in _SAMPLING_NAMES} | sampling
        budget, has_stops = given["thinking_token_budget"], bool(given["stop"])
        sampling |= await plan_thinking(
            model, conversation, prompt, plan, budget, has_stops=has_stops
        )
        if openers := forbidden_openers(model, conversation, plan):
            if (suppressed := given["suppress_tokens"]) is None:
                suppressed = self._service.engine.sampling_defaults.get("suppress_tokens", [])
            sampling["suppress_tokens"] = [*suppressed, *openers]
        with renaming(prompt="messages", structured_outputs=plan.field):
            await self.prepare([prompt], None, structured_outputs=plan.constraint, **sampling)
        state, params = self.states[0], self._params()
        reading = plan_reading(model, conversation, plan, state.prompt or "")
        prompt_ids = state.prompt_token_ids
        self._new_answers = lambda: [
            AnswerReader(TokenReader(reading, model.codec, params, prompt_ids) if reading else None)
            for _ in range(params.n)
        ]
        self._answers = self._new_answers()

    async def prepare(
        self, prompts: list[Prompt], default_length: int | None, **sampling: Any
    ) -> None:
        """Checks and tokenizes, and starts nothing. `sampling` overrides the request's fields."""
        request, service, engine = self.request, self._service, self._service.engine
        given: dict[str, Any] = {name: getattr(request, name, None) for name in _SAMPLING_NAMES}
        given = {name: value for name, value in (given | sampling).items() if value is not None}
        given = {"max_tokens": default_length, **self._default_sampling(), **given}
        kind = RequestOutputKind.DELTA if request.stream else RequestOutputKind.FINAL_ONLY
        params = SamplingParams(**given, output_kind=kind)
        seed_of = self._meta.seed_of_prompt
        service.check_room(len(prompts) * min(params.n, engine.args.limits.max_n))
        self.states = await engine.prepare(
            prompts,
            params,
            lora_request=service.find_model(request),
            request_ids=[self.reply_id] * len(prompts),
            default_seeds=list(map(seed_of, range(len(prompts)))) if seed_of else None,
            tokenization_kwargs=request.tokenization_kwargs(),
            priority=request.priority,
        )
        growth = BASE64_GROWTH if params.returns_tensors else 1
        await service.admit(self.states, self._meta, growth, self._count_repeated_bytes())

    async def run(self) -> list[RequestOutput]:
        """Returns the final output of each prompt."""
        outputs = {}
        with self._service.engine.submit(self.states, wait=self._service.wait) as stream:
            async for index, output in stream:
                self._meta.on_output(index, output)
                outputs[index] = output
        return [outputs[index] for index in range(len(self.states))]

    async def render(self, outputs: Sequence[RequestOutput]) -> Reply:
        if sum(self._count(index, output) for index, output in enumerate(outputs)) > _LARGE_TOKENS:
            return await asyncio.to_thread(self._whole, outputs)
        return self._whole(outputs)

    def unstreamed(self) -> Self:
        """Returns a fresh writer for this prepared request, to render what a stream adds up to."""
        whole = type(self)(self._service, structs.replace(self.request, stream=False), self._meta)
        whole.states, whole._answers = self.states, self._new_answers()
        return whole

    def note(self, index: int, output: Output) -> bool:
        """Counts a stream's output. Returns whether it is so large that a thread should write."""
        self._meta.on_output(index, output)
        return self._count(index, output) > _LARGE_TOKENS

    def write(self, index: int, output: Output) -> list[Chunk]:
        if self._has_opened:
            return self._chunks(index, output)
        self._has_opened = True
        return self._opening_chunks() + self._chunks(index, output)

    @abstractmethod
    def closing_chunks(self, error: ApiError | None = None) -> list[Chunk]:
        """Returns what ends a stream, after its last output or after a failure."""

    def _default_sampling(self) -> dict[str, Any]:
        return self._service.engine.default_sampling_fields()

    def _opening_chunks(self) -> list[Chunk]:
        return []

    @abstractmethod
    def _chunks(self, index: int, output: Output) -> list[Chunk]: ...

    @abstractmethod
    def _whole(self, outputs: Sequence[RequestOutput]) -> Reply: ...

    def _count_repeated_bytes(self) -> int:
        """Returns what the reply takes beyond the engine's results."""
        return 0

    def _count(self, index: int, output: Output) -> int:
        """Adds an output to the usage. Returns about how many tokens are to be written for it."""
        if isinstance(output, RequestOutput) and index not in self._firsts:
            self._fingerprint = self._fingerprint or output.fingerprint
            self._firsts[index] = output
            self._num_prompt_tokens += len(output.prompt_token_ids)
            self._num_cached_tokens += output.num_cached_tokens
        num_tokens = 0
        for choice in output.outputs:
            num_tokens += len(choice.token_ids)
        self._num_tokens += num_tokens
        return num_tokens + len(output.outputs)

    def _params(self, index: int = 0) -> SamplingParams:
        params: SamplingParams = self.states[index].params
        return params

    def _spans(self, completion: CompletionOutput) -> list[WeightSpan] | UnsetType:
        """Returns a choice's spans, unless the reply's fingerprint says all that they would."""
        for span in completion.spans:
            if span.fingerprint != self._fingerprint:
                return completion.spans
        return UNSET

    def _usage(self) -> Usage:
        return Usage.of(self._num_prompt_tokens, self._num_tokens, self._num_cached_tokens)

    def _reply_fields(self) -> dict[str, Any]:
        """Returns what all chunks share. The fingerprint is that of the first output."""
        common = self._service.reply_fields(
            self.id_prefix, self.request, self._meta, self._fingerprint
        )
        return common | {"seed": self._params().seed or 0}

    def _call_id(self, choice: int, number: int) -> str:
        return f"call_{self._meta.id[:24]}_{choice}_{number}"
