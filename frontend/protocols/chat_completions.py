"""/v1/chat/completions: OpenAI's protocol for chats."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Any, Literal, NotRequired, TypedDict

from msgspec import UNSET, Meta, Struct, UnsetType

from samebit.frontend.api.errors import RequestError
from samebit.frontend.api.outputs import CompletionOutput
from samebit.frontend.chat.answer import Event
from samebit.frontend.chat.conversation import (
    ContentPart,
    Conversation,
    Function,
    ReasoningEffort,
    Tool,
    ToolMode,
)
from samebit.frontend.exactness.records import EncodedArray
from samebit.frontend.protocols.bodies import Reply, Usage, require
from samebit.frontend.protocols.choices import Choice, ChoicesGeneration, ChoicesRequest
from samebit.frontend.protocols.errors import renaming
from samebit.frontend.protocols.generation import Chunk
from samebit.frontend.protocols.logprobs import ChatLogprobs, RankedLogprob
from samebit.frontend.protocols.service import ReplyMeta, Service


class PastFunctionCall(TypedDict):
    name: str
    arguments: str | dict[str, Any]


class PastToolCall(TypedDict):
    function: PastFunctionCall
    id: NotRequired[str | None]


class Message(TypedDict):
    role: str
    content: NotRequired[str | list[ContentPart] | None]
    name: NotRequired[str | None]
    reasoning: NotRequired[Any]
    tool_calls: NotRequired[list[PastToolCall] | None]
    tool_call_id: NotRequired[str | None]
    audio: NotRequired[None]
    function_call: NotRequired[None]


class AllowedTools(TypedDict):
    mode: NotRequired[Literal["auto", "required"]]
    tools: Annotated[list[Tool], Meta(min_length=1)]


class ChosenTools(TypedDict, total=False):
    type: Literal["function", "allowed_tools"]
    function: Function
    allowed_tools: AllowedTools


class ChatRequest(ChoicesRequest, kw_only=True):
    messages: Annotated[list[Message], Meta(min_length=1)]
    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: Annotated[int, Meta(ge=0)] | None = None
    tools: list[Tool] | None = None
    tool_choice: Literal["none", "auto", "required"] | ChosenTools = "auto"
    parallel_tool_calls: bool = True
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    add_special_tokens: bool = False
    chat_template_kwargs: dict[str, Any] | None = None
    reasoning_effort: ReasoningEffort | None = None
    documents: list[dict[str, Any]] | None = None
    mm_processor_kwargs: dict[str, Any] | None = None


class FunctionCall(Struct, kw_only=True):
    name: str | UnsetType = UNSET
    arguments: str


class ToolCall(Struct, kw_only=True):
    """In a stream, the first piece of a call has its id, type and name."""

    index: int | UnsetType = UNSET  # in streams only
    id: str | UnsetType = UNSET
    type: Literal["function"] | UnsetType = UNSET
    function: FunctionCall


class AssistantMessage(Struct, kw_only=True):
    role: Literal["assistant"] | UnsetType = UNSET
    content: str | None
    reasoning: str | UnsetType | None = UNSET  # in a stream, only where there is some
    tool_calls: list[ToolCall] | UnsetType = UNSET


class ChatChoice(Choice, kw_only=True):
    message: AssistantMessage | UnsetType = UNSET
    delta: AssistantMessage | UnsetType = UNSET  # in a stream, in place of `message`
    logprobs: ChatLogprobs | None = None


class ChatCompletion(Reply, kw_only=True):
    object: Literal["chat.completion", "chat.completion.chunk"]
    seed: int
    choices: list[ChatChoice]
    usage: Usage | None = None
    prompt_token_ids: list[int] | UnsetType = UNSET
    prompt_logprobs: Sequence[dict[int, RankedLogprob] | None] | UnsetType = UNSET
    prompt_logits: EncodedArray | UnsetType = UNSET
    prompt_hidden_states: EncodedArray | UnsetType = UNSET


async def answer(service: Service, request: ChatRequest, meta: ReplyMeta) -> "ChatGeneration":
    """Answer a conversation."""
    if request.top_logprobs and not request.logprobs:
        raise RequestError("top_logprobs needs logprobs to be true", "top_logprobs")
    conversation = _read(service, request)
    length = "max_tokens" if request.max_completion_tokens is None else "max_completion_tokens"
    sampling = {
        "max_tokens": getattr(request, length),
        "logprobs": (request.top_logprobs or 0) if request.logprobs else None,
    }
    generation = ChatGeneration(service, request, meta)
    with renaming(logprobs="top_logprobs", max_tokens=length):
        await generation.prepare_conversation(conversation, **sampling)
    return generation


def read_prompt(request: Any) -> Conversation:
    """Reads the fields that shape the prompt, which /tokenize takes under the same names."""
    return Conversation(
        messages=request.messages,
        tools=request.tools or (),
        documents=request.documents,
        reasoning_effort=request.reasoning_effort,
        template_variables=request.chat_template_kwargs,
        mm_processor_kwargs=request.mm_processor_kwargs,
        continue_final_message=request.continue_final_message,
        add_generation_prompt=request.add_generation_prompt,
    )


def _read(service: Service, request: ChatRequest) -> Conversation:
    tool_choice, chosen_tools = _tool_choice(request.tool_choice)
    response_format, structured_outputs = request.constraints()
    return replace(
        read_prompt(request),
        tool_choice=tool_choice,
        chosen_tools=chosen_tools,
        parallel_tool_calls=request.parallel_tool_calls,
        response_format=response_format,
        structured_outputs=structured_outputs,
        # As in vLLM, these two take a flag. Responses and Messages always do both.
        splits_reasoning=service.reasoning_parser is not None,
        streams_arguments=service.tool_call_parser is not None or tool_choice == "named",
    )


def _tool_choice(choice: ToolMode | ChosenTools) -> tuple[ToolMode, list[str]]:
    if isinstance(choice, str):
        return choice, []
    if choice.get("type") != "allowed_tools":
        return "named", [require(choice, "tool_choice", "function")["name"]]
    allowed = require(choice, "tool_choice", "allowed_tools")
    return allowed.get("mode", "auto"), [tool["function"]["name"] for tool in allowed["tools"]]


class ChatGeneration(ChoicesGeneration):
    __slots__ = ("_asked_ids", "_named_tool", "_num_calls")
    request: ChatRequest
    reply_type, id_prefix = ChatCompletion, "chatcmpl-"

    def __init__(self, service: Service, request: ChatRequest, meta: ReplyMeta) -> None:
        super().__init__(service, request, meta)
        tool_choice, chosen_tools = _tool_choice(request.tool_choice)
        self._named_tool = chosen_tools[0] if tool_choice == "named" else ""
        self._num_calls = Counter[int]()  # by choice
        self._asked_ids = frozenset(request.logprob_token_ids or ())

    def _count_repeated_bytes(self) -> int:
        """Each choice repeats the name of a named tool, which is no part of its tokens."""
        return self._params().n * len(self._named_tool.encode())

    def _opening_chunks(self) -> list[Chunk]:
        role = AssistantMessage(role="assistant", content="")
        choices = [ChatChoice(index=index, delta=role) for index in range(self._params().n)]
        chunks: list[Chunk] = [self._reply([choice], None) for choice in choices]
        self._add_prompt_fields(chunks[0], 0)
        return chunks

    def _reply(self, choices: list[ChatChoice], usage: Usage | None) -> ChatCompletion:
        reply = ChatCompletion(
            **self._reply_fields(),
            object="chat.completion.chunk" if self.request.stream else "chat.completion",
            choices=choices,
            usage=usage,
        )
        if not self.request.stream:
            self._add_prompt_fields(reply, 0)
        return reply

    def _choice(self, prompt_index: int, completion: CompletionOutput) -> ChatChoice:
        request, answer = self.request, self._answers[completion.index]
        message = self._message(completion.index, answer.read(completion))
        choice = ChatChoice(index=completion.index, finish_reason=completion.finish_reason)
        # As with OpenAI, a call that the request named ends with "stop".
        if completion.finish_reason == "stop" and not self._named_tool and answer.has_whole_call:
            choice.finish_reason = "tool_calls"
        if request.stream:
            message.reasoning = message.reasoning or UNSET
            choice.delta = message
        else:
            message.role = "assistant"
            choice.message = message
        if request.logprobs or completion.logprobs:
            choice.logprobs = self._logprobs.for_chat(
                completion.token_ids,
                completion.logprobs or [],
                request.top_logprobs or 0,
                self._asked_ids,
            )
        return choice

    def _message(self, choice: int, events: list[Event]) -> AssistantMessage:
        """Folds events into a whole message, or into the delta of one chunk."""
        text = thought = ""
        calls: list[ToolCall] = []
        for event in events:
            if event.block.kind == "text":
                text += event.delta
            elif event.block.kind == "thought":
                thought += event.delta
            else:
                self._add_to_calls(calls, choice, event)
        return AssistantMessage(
            content=text or (None if calls else ""),
            reasoning=thought or None,
            tool_calls=calls or UNSET,
        )

    def _add_to_calls(self, calls: list[ToolCall], choice: int, event: Event) -> None:
        if event.kind == "open":
            call_id = self._call_id(choice, self._num_calls[choice])
            function = FunctionCall(name=event.block.name, arguments="")
            calls.append(ToolCall(id=call_id, type="function", function=function))
            self._num_calls[choice] += 1
        elif event.kind == "delta":
            if not calls:  # it opened in an earlier chunk
                calls.append(ToolCall(function=FunctionCall(arguments="")))
            calls[-1].function.arguments += event.delta
        if calls and self.request.stream:
            calls[-1].index = self._num_calls[choice] - 1
