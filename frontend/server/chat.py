"""/v1/chat/completions"""

from collections.abc import Callable
from functools import partial
from typing import Self

from msgspec import UNSET

from samebit.frontend.api.outputs import CompletionOutput
from samebit.frontend.api.params import StructuredOutputsParams
from samebit.frontend.server import tool_calls
from samebit.frontend.server.errors import ApiError, renaming
from samebit.frontend.server.generation import Generation, constraint_of
from samebit.frontend.server.replies import (
    AssistantMessage,
    ChatChoice,
    ChatCompletion,
    FunctionCall,
    Reply,
    ToolCall,
    Usage,
)
from samebit.frontend.server.requests import ChatRequest
from samebit.frontend.server.service import ReplyMeta, Service
from samebit.frontend.server.tool_calls import CallPiece, ToolParser


class Chat(Generation[ChatRequest, ChatChoice]):
    def __init__(self, service: Service, request: ChatRequest, meta: ReplyMeta) -> None:
        super().__init__(service, request, meta)
        self._parsers: list[ToolParser] = []  # by choice
        self._num_calls: list[int] = []

    @classmethod
    async def prepare(cls, service: Service, request: ChatRequest, meta: ReplyMeta) -> Self:
        self = cls(service, request, meta)
        if request.top_logprobs and not request.logprobs:
            raise ApiError("top_logprobs needs logprobs to be true", param="top_logprobs")
        constraint_name, constraint = constraint_of(request)
        make_parser, forced_call = _plan_tools(request)
        if forced_call and constraint:
            raise ApiError(
                f"tool_choice and {constraint_name} both constrain the output; send one",
                param="tool_choice",
            )
        length_name = "max_tokens"
        if request.max_completion_tokens is not None:
            length_name = "max_completion_tokens"
        with renaming(
            prompt="messages",
            logprobs="top_logprobs",
            max_tokens=length_name,
            structured_outputs="tools" if forced_call else constraint_name,
        ):
            await self._prepare(
                [service.chat_prompt(request, meta, request.cache_salt)],
                None,
                max_tokens=getattr(request, length_name),
                logprobs=(request.top_logprobs or 0) if request.logprobs else None,
                structured_outputs=forced_call or constraint,
            )
        self._parsers = [make_parser() for _ in range(self._params(0).n)]
        self._num_calls = [0] * len(self._parsers)
        return self

    def _opening(self, fingerprint: str) -> list[Reply]:
        role = AssistantMessage(role="assistant", content="")
        chunks = [
            self._reply([ChatChoice(index=index, delta=role)], fingerprint, None)
            for index in range(len(self._parsers))
        ]
        self._add_prompt_fields(chunks[0], 0)
        return list(chunks)

    def _reply(
        self, choices: list[ChatChoice], fingerprint: str, usage: Usage | None
    ) -> ChatCompletion:
        reply = ChatCompletion(
            **self._service.reply_fields("chatcmpl", self.request, self._meta, fingerprint),
            object="chat.completion.chunk" if self.request.stream else "chat.completion",
            seed=self._seed(0),
            choices=choices,
            usage=usage,
        )
        if not self.request.stream:
            self._add_prompt_fields(reply, 0)
        return reply

    def _choice(self, prompt_index: int, news: CompletionOutput) -> ChatChoice:
        request, parser = self.request, self._parsers[news.index]
        content, pieces = parser.feed(news.text, news.finish_reason is not None)
        message = AssistantMessage(content=content)
        if pieces:
            message.content = content or None
            message.tool_calls = [self._tool_call(news.index, piece) for piece in pieces]
        choice = ChatChoice(index=news.index, finish_reason=news.finish_reason)
        # As with OpenAI, a call that the request named ends with "stop".
        chose_to_call = self._num_calls[news.index] and isinstance(request.tool_choice, str)
        if chose_to_call and news.finish_reason == "stop":
            choice.finish_reason = "tool_calls"
        if request.stream:
            choice.delta = message
        else:
            message.role = "assistant"
            choice.message = message
        if request.logprobs or news.logprobs:
            choice.logprobs = self._logprobs.for_chat(
                news.token_ids,
                news.logprobs or [],
                request.top_logprobs or 0,
                frozenset(request.logprob_token_ids or ()),
            )
        return choice

    def _tool_call(self, choice: int, piece: CallPiece) -> ToolCall:
        call = ToolCall(function=FunctionCall(arguments=piece.arguments))
        if piece.name is not None:
            call.id = f"call_{self._meta.id[:24]}_{choice}_{self._num_calls[choice]}"
            call.type, call.function.name = "function", piece.name
            self._num_calls[choice] += 1
        call.index = self._num_calls[choice] - 1 if self.request.stream else UNSET
        return call


def _plan_tools(
    request: ChatRequest,
) -> tuple[Callable[[], ToolParser], StructuredOutputsParams | None]:
    """How to read calls from the output, and the constraint that forces one, if any does."""
    functions = {tool["function"]["name"]: tool["function"] for tool in request.tools or ()}
    if len(functions) < len(request.tools or ()):
        raise ApiError("two tools have the same name", param="tools")
    choice, parallel = request.tool_choice, request.parallel_tool_calls
    if choice == "none" or (choice == "auto" and not functions):
        return tool_calls.NoCalls, None
    if not functions:
        raise ApiError("tool_choice asks for a call, but there are no tools", param="tool_choice")
    if isinstance(choice, dict):
        name = choice["function"]["name"]
        if name not in functions:
            raise ApiError(
                f"tool_choice names {name!r}, which is not in tools", param="tool_choice"
            )
        schema = tool_calls.arguments_schema(functions[name])
        return partial(tool_calls.NamedCall, name), StructuredOutputsParams(json=schema)
    make_parser = partial(tool_calls.WrittenCalls, functions.keys(), parallel=parallel)
    if choice == "auto":
        return make_parser, None
    schema = tool_calls.calls_schema(list(functions.values()), parallel=parallel)
    return make_parser, StructuredOutputsParams(json=schema)
