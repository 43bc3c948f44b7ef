"""What OpenAI's completions and chat completions share: a reply is a list of choices."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, Literal

from msgspec import UNSET, Raw, Struct, UnsetType, structs

from samebit.frontend.api.errors import RequestError
from samebit.frontend.api.outputs import CompletionOutput, RequestOutput, WeightSpan
from samebit.frontend.api.params import StructuredOutputsParams
from samebit.frontend.exactness.records import EncodedArray
from samebit.frontend.protocols.bodies import Reply, Usage
from samebit.frontend.protocols.encoding import as_encoded_array
from samebit.frontend.protocols.errors import ApiError
from samebit.frontend.protocols.generation import (
    Chunk,
    Generation,
    GenerationRequest,
    Output,
    json_constraint,
)
from samebit.frontend.protocols.logprobs import LogprobWriter, by_token_id
from samebit.frontend.protocols.service import ReplyMeta, Service
from samebit.workers.protocol import LogprobsMode

_DONE = Raw(b"[DONE]")


class StreamOptions(Struct, forbid_unknown_fields=True):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None
    include_obfuscation: bool | None = None  # padding that clients discard; none is sent


class NamedSchema(Struct, forbid_unknown_fields=True):
    schema: dict[str, Any] | None = None  # None: any JSON object
    name: str | None = None
    description: str | None = None
    strict: bool | None = None  # a schema is always enforced


class ResponseFormat(Struct, forbid_unknown_fields=True):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None


class StructuredOutputs(Struct, forbid_unknown_fields=True):
    json: dict[str, Any] | str | None = None
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None
    json_object: bool | None = None
    disable_any_whitespace: bool | None = None
    whitespace_pattern: str | None = None


class ChoicesRequest(GenerationRequest, kw_only=True):
    n: int | None = None
    max_tokens: int | None = None
    allowed_token_ids: list[int] | None = None
    bad_words: list[str] | None = None
    suppress_tokens: list[int] | None = None
    extra_eos_token_ids: list[int] | None = None
    stop: str | list[str] | None = None
    stop_token_ids: list[int] | None = None
    include_stop_str_in_output: bool | None = None
    skip_special_tokens: bool | None = None
    spaces_between_special_tokens: bool | None = None
    prompt_logprobs: int | None = None
    logprob_token_ids: list[int] | None = None
    logprobs_mode: LogprobsMode | None = None
    return_logits: bool | None = None
    return_prompt_logits: bool | None = None
    return_hidden_states: bool | None = None
    stream_options: StreamOptions | None = None
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    return_tokens_as_token_ids: bool = False

    def constraints(self) -> tuple[StructuredOutputsParams | None, StructuredOutputsParams | None]:
        """Returns `response_format` and `structured_outputs`. At least one of them is None."""
        wanted = self.response_format or ResponseFormat("text")
        if self.structured_outputs is not None:
            if wanted.type != "text":
                message = "response_format and structured_outputs both constrain the output"
                raise RequestError(f"{message}; send one", "response_format")
            given = structs.asdict(self.structured_outputs).items()
            return None, StructuredOutputsParams(**{k: v for k, v in given if v is not None})
        if wanted.type == "json_schema" and wanted.json_schema is None:
            name = "response_format.json_schema"
            raise RequestError(f"{name} is required for the type json_schema", name)
        return json_constraint(wanted.type, (wanted.json_schema or NamedSchema()).schema), None


class Choice(Struct, kw_only=True):
    index: int
    finish_reason: str | None = None
    stop_reason: int | str | None = None
    token_ids: list[int] | UnsetType = UNSET
    spans: list[WeightSpan] | UnsetType = UNSET  # if the weights were updated meanwhile
    logits: EncodedArray | UnsetType = UNSET
    hidden_states: EncodedArray | UnsetType = UNSET


class ChoicesGeneration(Generation):
    """A chunk has the shape of a whole reply, with what is new of one choice."""

    __slots__ = ("_ends_with_usage", "_envelope", "_logprobs", "_repeats_usage")
    request: ChoicesRequest

    def __init__(self, service: Service, request: ChoicesRequest, meta: ReplyMeta) -> None:
        super().__init__(service, request, meta)
        options = request.stream_options or StreamOptions()
        self._ends_with_usage = options.include_usage
        self._repeats_usage = options.continuous_usage_stats
        self._envelope: Reply | None = None  # what the chunks after the first share
        self._logprobs = LogprobWriter(
            service.engine.codec, ids_as_names=request.return_tokens_as_token_ids
        )

    @abstractmethod
    def _choice(self, prompt_index: int, completion: CompletionOutput) -> Choice: ...

    @abstractmethod
    def _reply(self, choices: list[Any], usage: Usage | None) -> Reply: ...

    def closing_chunks(self, error: ApiError | None = None) -> list[Chunk]:
        if error:
            return [error.reply(), _DONE]
        return [self._reply([], self._usage()), _DONE] if self._ends_with_usage else [_DONE]

    def _chunks(self, index: int, output: Output) -> list[Chunk]:
        so_far = self._usage() if self._repeats_usage else None
        chunks: list[Chunk] = []
        for completion in output.outputs:
            choices = [self._full_choice(index, completion)]
            if self._envelope is None:
                chunks.append(self._reply(choices, so_far))
                self._envelope = self._reply([], None)
            else:
                chunks.append(structs.replace(self._envelope, choices=choices, usage=so_far))
        return chunks

    def _whole(self, outputs: Sequence[RequestOutput]) -> Reply:
        choices = [
            self._full_choice(index, completion)
            for index, output in enumerate(outputs)
            for completion in output.outputs
        ]
        return self._reply(choices, self._usage())

    def _full_choice(self, prompt_index: int, completion: CompletionOutput) -> Choice:
        choice = self._choice(prompt_index, completion)
        choice.stop_reason, choice.spans = completion.stop_reason, self._spans(completion)
        if self.request.return_token_ids:
            choice.token_ids = completion.token_ids
        if completion.logits is not None:
            choice.logits = as_encoded_array(completion.logits)
        if completion.hidden_states is not None:
            choice.hidden_states = as_encoded_array(completion.hidden_states)
        return choice

    def _add_prompt_fields(self, target: Any, index: int, *, arrays: bool = True) -> None:
        """A completion has these fields in each choice, and a chat has them in its reply."""
        first = self._firsts[index]
        if self.request.return_token_ids:
            target.prompt_token_ids = self.states[index].prompt_token_ids
        if self.request.prompt_logprobs is not None and first.prompt_logprobs:
            target.prompt_logprobs = by_token_id(first.prompt_logprobs)
        if arrays and first.prompt_logits is not None:
            target.prompt_logits = as_encoded_array(first.prompt_logits)
        if arrays and first.prompt_hidden_states is not None:
            target.prompt_hidden_states = as_encoded_array(first.prompt_hidden_states)
