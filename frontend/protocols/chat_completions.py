"""/v1/chat/completions, and the path that Responses and Messages are translated onto."""

import asyncio
import logging
from functools import partial
from typing import Any, Self

import msgspec
from msgspec import UNSET

from samebit.frontend.api.errors import RequestError
from samebit.frontend.api.outputs import CompletionOutput
from samebit.frontend.api.prompts import ChatPrompt
from samebit.frontend.chat.answer import TokenReader
from samebit.frontend.chat.messages import plain_message
from samebit.frontend.chat.reader import Piece, ReadingPlan
from samebit.frontend.chat.template import render_chat
from samebit.frontend.protocols.errors import ApiError, renaming
from samebit.frontend.protocols.generation import Generation
from samebit.frontend.protocols.output_plan import (
    OutputPlan,
    ThoughtState,
    ToolChoice,
    plan_output,
    thought_state,
)
from samebit.frontend.protocols.replies import (
    AssistantMessage,
    ChatChoice,
    ChatCompletion,
    FunctionCall,
    Reply,
    ToolCall,
    Usage,
)
from samebit.frontend.protocols.requests import ChatRequest
from samebit.frontend.protocols.service import ReplyMeta, Service

logger = logging.getLogger(__name__)


def parse_arguments(text: str) -> dict[str, Any] | None:
    """None for a call that was cut short, or that broke after a stream had begun to send it."""
    try:
        return msgspec.json.decode(text, type=dict[str, Any])
    except (msgspec.DecodeError, RecursionError):
        return None


class Chat(Generation[ChatRequest, ChatChoice]):
    def __init__(self, service: Service, request: ChatRequest, meta: ReplyMeta) -> None:
        super().__init__(service, request, meta)
        self._tool_choice = ToolChoice.of(request)
        self._splits_reasoning = service.reasoning_parser is not None
        self._streams_arguments = request.stream and service.tool_call_parser is not None
        self._readers: list[TokenReader] = []  # by choice; none if there is nothing to find
        self._num_calls: list[int] = []
        self._arguments: dict[int, list[list[str]]] = {}  # by choice and call, in pieces
        self._asked_ids = frozenset(request.logprob_token_ids or ())

    @classmethod
    async def prepare(cls, service: Service, request: ChatRequest, meta: ReplyMeta) -> Self:
        self = cls(service, request, meta)
        if request.top_logprobs and not request.logprobs:
            raise ApiError("top_logprobs needs logprobs to be true", param="top_logprobs")
        try:
            await self.start()
        except (ApiError, RequestError) as error:
            # Clients send `strict` with schemas that cannot be enforced, and rely on an answer.
            choice = self._tool_choice
            param = error.param if isinstance(error, ApiError) else error.field
            may_relax = choice.mode == "auto" and choice.has_strict_tool
            if not may_relax or param not in ("tools", "response_format"):
                raise
            await self.start(honours_strict=False)
            logger.warning("a strict tool's schema cannot be enforced, so its calls may not fit it")
        return self

    async def start(self, *, honours_strict: bool = True) -> None:
        request, service = self.request, self._service
        prompt = service.chat_prompt(request, self._meta, request.cache_salt)
        length_name = "max_tokens"
        if request.max_completion_tokens is not None:
            length_name = "max_completion_tokens"
        plan = await self._plan(prompt, honours_strict)
        with renaming(
            prompt="messages",
            logprobs="top_logprobs",
            max_tokens=length_name,
            structured_outputs=plan.field,
        ):
            await self._prepare(
                [prompt],
                None,
                max_tokens=getattr(request, length_name),
                logprobs=(request.top_logprobs or 0) if request.logprobs else None,
                structured_outputs=plan.constraint,
            )
        self._num_calls = [0] * self._params(0).n
        if self._splits_reasoning or self._tool_choice.mode != "none":
            self._start_readers(plan)

    async def _plan(self, prompt: ChatPrompt, honours_strict: bool) -> OutputPlan:
        service, format_ = self._service, self._service.chat_format
        make = partial(
            plan_output,
            self.request,
            self._tool_choice,
            format_,
            service.control_tokens,
            honours_strict=honours_strict,
        )
        plan = await asyncio.to_thread(make) if self.request.tools else make()
        # Where thoughts stay in the content, one would spoil a content that has to be JSON.
        may_think = format_.may_think and (self._splits_reasoning or plan.allows_prose)
        if plan.constraint is None or not may_think:
            return plan
        text = await asyncio.to_thread(render_chat, service.require_codec().chat_tokenizer, prompt)
        return plan.after_reasoning(format_.thought, self._thought_state(text))

    def _thought_state(self, prompt: str) -> ThoughtState:
        request = self.request
        begun = plain_message(request.messages[-1], 0) if request.continue_final_message else {}
        return thought_state(prompt, begun.get("content", ""), self._service.chat_format.thought)

    def _start_readers(self, plan: OutputPlan) -> None:
        prompt_token_ids, params = self.states[0].prompt_token_ids, self._params(0)
        constraint = plan.constraint
        # A constraint that holds from the first token leaves no thought, unless it spells one.
        given = self.request.structured_outputs
        may_spell_thought = given and given.json is None and not given.json_object
        is_json_at_once = constraint and not constraint.reasoning_end and not may_spell_thought
        reading = ReadingPlan(
            thought=self._service.chat_format.thought,
            starts_in_thought=not is_json_at_once
            and self._thought_state(self.states[0].prompt or "") == "open",
            splits_reasoning=self._splits_reasoning,
            calls=plan.calls,
            tools=self._tool_choice.parameters(),
            named_tool=plan.named_tool,
            parallel=self.request.parallel_tool_calls,
            streams_arguments=self._streams_arguments,
        )
        codec = self._service.require_codec()
        self._readers = [
            TokenReader(reading, codec, params, prompt_token_ids) for _ in range(params.n)
        ]

    def _count_repeated_bytes(self) -> int:
        """Each choice repeats the name of a named tool, which is no part of its tokens."""
        names = self._tool_choice.functions if self._tool_choice.mode == "named" else ()
        return super()._count_repeated_bytes() + self._params(0).n * len("".join(names).encode())

    def _opening(self, fingerprint: str) -> list[Reply]:
        role = AssistantMessage(role="assistant", content="")
        chunks = [
            self._reply([ChatChoice(index=index, delta=role)], fingerprint, None)
            for index in range(self._params(0).n)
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

    def _read(self, completion: CompletionOutput) -> list[Piece]:
        if not self._readers:
            return [Piece("content", completion.text)]
        return self._readers[completion.index].read(completion)

    def _choice(self, prompt_index: int, completion: CompletionOutput) -> ChatChoice:
        request = self.request
        message = self._message(completion.index, self._read(completion))
        choice = ChatChoice(index=completion.index, finish_reason=completion.finish_reason)
        # As with OpenAI, a call that the request named ends with "stop".
        ends_freely = completion.finish_reason == "stop" and self._tool_choice.mode != "named"
        calls = self._arguments.get(completion.index, ())
        if ends_freely and any(parse_arguments("".join(call)) is not None for call in calls):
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

    def _message(self, choice: int, pieces: list[Piece]) -> AssistantMessage:
        def joined(kind: str) -> str:
            return "".join(piece.text for piece in pieces if piece.kind == kind)

        calls: list[ToolCall] = []
        for kind, text in pieces:
            if kind == "call":
                call_id = self._call_id(choice, self._num_calls[choice])
                function = FunctionCall(name=text, arguments="")
                calls.append(ToolCall(id=call_id, type="function", function=function))
                self._num_calls[choice] += 1
                self._arguments.setdefault(choice, []).append([])
            elif kind == "arguments":
                calls = calls or [ToolCall(function=FunctionCall(arguments=""))]
                calls[-1].function.arguments += text
                self._arguments[choice][-1].append(text)
            if calls and self.request.stream:
                calls[-1].index = self._num_calls[choice] - 1
        return AssistantMessage(
            content=joined("content") or (None if calls else ""),
            reasoning=joined("reasoning") or None,
            tool_calls=calls or UNSET,
        )

    def _call_id(self, choice: int, number: int) -> str:
        return f"call_{self._meta.id[:24]}_{choice}_{number}"
