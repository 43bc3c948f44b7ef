"""What completions and chat share: their parameters, and the path from outputs to replies."""

import asyncio
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Generic, TypeVar

from msgspec import Struct, structs

from samebit.frontend.api.outputs import CompletionOutput, RequestOutput
from samebit.frontend.api.params import RequestOutputKind, SamplingParams, StructuredOutputsParams
from samebit.frontend.api.prompts import Prompt
from samebit.frontend.protocols.encoding import BASE64_GROWTH, as_encoded_array
from samebit.frontend.protocols.errors import ApiError
from samebit.frontend.protocols.logprobs import LogprobWriter, by_token_id
from samebit.frontend.protocols.replies import (
    ChatCompletion,
    Choice,
    CompletionChoice,
    Reply,
    Usage,
)
from samebit.frontend.protocols.requests import (
    ChatRequest,
    CompletionRequest,
    GenerationRequest,
    SamplingFields,
)
from samebit.frontend.protocols.service import ReplyMeta, Service, usage
from samebit.frontend.results.request_state import RequestState
from samebit.frontend.results.stream import Stream

RequestT = TypeVar("RequestT", CompletionRequest, ChatRequest)
ChoiceT = TypeVar("ChoiceT", bound=Choice)
Chunk = Struct | dict[str, Any]  # the data of one event

_LARGE_TOKENS = 4096
_SAMPLING_FIELDS = tuple(name for name in SamplingFields.__struct_fields__ if name != "model")


class Generation(ABC, Generic[RequestT, ChoiceT]):
    """A request that has passed every check. It is answered once: whole, or as a stream.

    Both ways go through `_choice`, which sees a whole reply as a stream of one output, so the
    chunks of a stream join to the whole reply.
    """

    def __init__(self, service: Service, request: RequestT, meta: ReplyMeta) -> None:
        self.request: RequestT = request
        self.states: Sequence[RequestState] = ()
        self._service = service
        self._meta = meta
        self._arrival = time.monotonic()
        self._logprobs = LogprobWriter(
            service.engine.codec, ids_as_names=request.return_tokens_as_token_ids
        )
        self._firsts: dict[int, RequestOutput] = {}  # by prompt: the output with its prompt fields
        self._last_token_times: dict[int, float | None] = {}
        self._num_prompt_tokens = self._num_cached_tokens = self._num_tokens = 0

    @abstractmethod
    def _choice(self, prompt_index: int, completion: CompletionOutput) -> ChoiceT: ...

    @abstractmethod
    def _reply(self, choices: list[ChoiceT], fingerprint: str, usage: Usage | None) -> Reply: ...

    def _opening(self, fingerprint: str) -> list[Reply]:
        """The chunks that come before a stream's first tokens."""
        return []

    def _count_repeated_bytes(self) -> int:
        """What the reply takes beyond the engine's results."""
        return 0

    async def run(self) -> list[RequestOutput]:
        """The final output of each prompt."""
        outputs = {}
        with self._service.engine.submit(self.states, wait=self._service.wait) as stream:
            async for index, output in stream:
                self._observe(index, output)
                outputs[index] = output
        return [outputs[index] for index in range(len(self.states))]

    async def render(self, outputs: Sequence[RequestOutput]) -> Reply:
        if self._is_large(outputs):
            return await asyncio.to_thread(self._render_whole, outputs)
        return self._render_whole(outputs)

    def _render_whole(self, outputs: Sequence[RequestOutput]) -> Reply:
        choices = [choice for pair in enumerate(outputs) for choice in self._choices(*pair)]
        return self._reply(choices, outputs[0].fingerprint, self._usage())

    @contextmanager
    def stream(self) -> Iterator[AsyncIterator[Sequence[Chunk]]]:
        """Entering starts the work, or raises if the queue is full. Leaving stops it."""
        with self._service.engine.submit(self.states) as outputs, self._service.pacer.counting():
            yield self._chunks(outputs)

    async def _chunks(self, outputs: Stream) -> AsyncIterator[Sequence[Chunk]]:
        fingerprint = ""
        async for index, output in outputs:
            self._observe(index, output)
            fingerprint = output.fingerprint
            if self._is_large([output]):
                yield await asyncio.to_thread(self._render_chunks, index, output)
            else:
                yield self._render_chunks(index, output)
            if not output.finished and not outputs.has_output:
                await self._service.pacer.pause()
        if self.request.stream_options and self.request.stream_options.include_usage:
            yield [self._reply([], fingerprint, self._usage())]

    def _render_chunks(self, index: int, output: RequestOutput) -> Sequence[Chunk]:
        is_first = not self._firsts
        choices = self._choices(index, output)
        options = self.request.stream_options
        so_far = self._usage() if options and options.continuous_usage_stats else None
        chunks = self._opening(output.fingerprint) if is_first else []
        return chunks + [self._reply([choice], output.fingerprint, so_far) for choice in choices]

    def _choices(self, index: int, output: RequestOutput) -> list[ChoiceT]:
        if index not in self._firsts:
            self._firsts[index] = output
            self._num_prompt_tokens += len(output.prompt_token_ids)
            self._num_cached_tokens += output.num_cached_tokens
        choices = []
        for completion in output.outputs:
            self._num_tokens += len(completion.token_ids)
            choice = self._choice(index, completion)
            choice.stop_reason = completion.stop_reason
            if self.request.return_token_ids:
                choice.token_ids = completion.token_ids
            if completion.logits is not None:
                choice.logits = as_encoded_array(completion.logits)
            if completion.hidden_states is not None:
                choice.hidden_states = as_encoded_array(completion.hidden_states)
            choices.append(choice)
        return choices

    def _add_prompt_fields(
        self, target: CompletionChoice | ChatCompletion, index: int, *, arrays: bool = True
    ) -> None:
        first = self._firsts[index]
        if self.request.return_token_ids:
            target.prompt_token_ids = self.states[index].prompt_token_ids
        if self.request.prompt_logprobs is not None and first.prompt_logprobs:
            target.prompt_logprobs = by_token_id(first.prompt_logprobs)
        if arrays and first.prompt_logits is not None:
            target.prompt_logits = as_encoded_array(first.prompt_logits)
        if arrays and first.prompt_hidden_states is not None:
            target.prompt_hidden_states = as_encoded_array(first.prompt_hidden_states)

    def _is_large(self, outputs: Sequence[RequestOutput]) -> bool:
        """Whether rendering them on the event loop would hold up the other streams."""
        echoes = isinstance(self.request, CompletionRequest) and self.request.echo
        num_tokens = sum(
            1 + len(choice.token_ids) + echoes * len(output.prompt_token_ids)
            for output in outputs
            for choice in output.outputs
        )
        return num_tokens > _LARGE_TOKENS

    def _observe(self, index: int, output: RequestOutput) -> None:
        since = self._last_token_times.get(index)
        self._last_token_times[index] = self._service.metrics.observe(output, self._arrival, since)

    def _params(self, index: int) -> SamplingParams:
        params: SamplingParams = self.states[index].params
        return params

    def _seed(self, index: int) -> int:
        return self._params(index).seed or 0

    def _usage(self) -> Usage:
        return usage(self._num_prompt_tokens, self._num_tokens, self._num_cached_tokens)

    async def _prepare(self, prompts: list[Prompt], default_length: int | None, **own: Any) -> None:
        """`own` holds the sampling parameters that the route derives for itself."""
        request, engine = self.request, self._service.engine
        given = {name: getattr(request, name) for name in _SAMPLING_FIELDS}
        given = {name: value for name, value in (given | own).items() if value is not None}
        kind = RequestOutputKind.DELTA if request.stream else RequestOutputKind.FINAL_ONLY
        fields: dict[str, Any] = {"max_tokens": default_length, **engine.sampling_defaults, **given}
        params = SamplingParams(**fields, output_kind=kind)
        seed_of = self._meta.seed_of_prompt
        self._service.check_room(len(prompts) * min(params.n, engine.args.limits.max_n))
        self.states = await engine.prepare(
            prompts,
            params,
            lora_request=self._service.find_model(request),
            default_seeds=list(map(seed_of, range(len(prompts)))) if seed_of else None,
            tokenization_kwargs={
                "add_special_tokens": request.add_special_tokens,
                "truncate_prompt_tokens": request.truncate_prompt_tokens,
                "truncation_side": request.truncation_side,
            },
        )
        growth = BASE64_GROWTH if params.returns_tensors else 1
        self._service.check_size(self.states, growth, self._count_repeated_bytes())


def constraint_of(request: GenerationRequest) -> tuple[str, StructuredOutputsParams | None]:
    """The request's constraint on its text, after the name of the field that holds it."""
    wanted = request.response_format
    if wanted is None or wanted.type == "text":
        given = request.structured_outputs
        if given is None:
            return "structured_outputs", None
        fields = {name: value for name, value in structs.asdict(given).items() if value is not None}
        return "structured_outputs", StructuredOutputsParams(**fields)
    if request.structured_outputs is not None:
        raise ApiError(
            "response_format and structured_outputs both constrain the output; send one",
            param="response_format",
        )
    if wanted.type == "json_schema" and wanted.json_schema is None:
        name = "response_format.json_schema"
        raise ApiError(f"{name} is required for the type json_schema", param=name)
    schema = wanted.json_schema.schema if wanted.json_schema else None
    if wanted.type == "json_object" or schema is None:
        return "response_format", StructuredOutputsParams(json_object=True)
    return "response_format", StructuredOutputsParams(json=schema)
