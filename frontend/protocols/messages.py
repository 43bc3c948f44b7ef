"""/v1/messages and /v1/messages/count_tokens: Anthropic's protocol, translated onto a chat."""

from typing import Annotated, Any, Literal, NotRequired, TypedDict

from msgspec import Meta, Struct

from samebit.frontend.chat.template import thinking_variables
from samebit.frontend.protocols.requests import (
    ChatRequest,
    ContentPart,
    NamedSchema,
    ReasoningEffort,
    ResponseFormat,
)
from samebit.frontend.protocols.service import ReplyMeta, Service
from samebit.frontend.protocols.turn import (
    Block,
    Event,
    Turn,
    TurnReply,
    TurnRequest,
    function_tool,
    require,
    to_chat_request,
    unsupported,
)

_TOOL_KEYS = {
    "name": "name",
    "description": "description",
    "input_schema": "parameters",
    "strict": "strict",
    "input_examples": "input_examples",
}
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "content": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


class InputBlock(TypedDict):
    type: str  # text, thinking, tool_use or tool_result
    text: NotRequired[str]
    thinking: NotRequired[str]
    id: NotRequired[str]
    name: NotRequired[str]
    input: NotRequired[dict[str, Any]]
    tool_use_id: NotRequired[str]
    content: NotRequired[str | list[ContentPart] | None]
    is_error: NotRequired[bool | None]


class InputMessage(TypedDict):
    role: Literal["user", "assistant", "system"]
    content: str | list[InputBlock]


class ClientTool(TypedDict):
    name: Annotated[str, Meta(min_length=1)]
    type: NotRequired[str | None]
    description: NotRequired[str | None]
    input_schema: NotRequired[dict[str, Any]]
    strict: NotRequired[bool | None]


class ToolUse(Struct, forbid_unknown_fields=True):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class Thinking(Struct, forbid_unknown_fields=True):
    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: int | None = None  # a target, which no open model is trained to meet
    display: Literal["summarized"] | None = None


class OutputFormat(Struct, forbid_unknown_fields=True):
    type: Literal["json_schema"]
    schema: dict[str, Any]


class OutputConfig(Struct, forbid_unknown_fields=True):
    effort: ReasoningEffort | None = None
    format: OutputFormat | None = None


class CountTokensRequest(TurnRequest, kw_only=True):
    messages: Annotated[list[InputMessage], Meta(min_length=1)]
    system: str | list[ContentPart] | None = None
    tools: list[ClientTool] | None = None
    tool_choice: ToolUse | None = None
    thinking: Thinking | None = None
    output_config: OutputConfig | None = None


class MessagesRequest(CountTokensRequest, kw_only=True):
    max_tokens: int
    stop_sequences: list[str] | None = None


class TokenCount(Struct):
    input_tokens: int


class MessageUsage(TokenCount):
    output_tokens: int


class MessageReply(TurnReply, kw_only=True):
    type: Literal["message"] = "message"
    role: Literal["assistant"] = "assistant"
    content: list[dict[str, Any]]  # thinking, text and tool_use blocks
    stop_reason: Literal["end_turn", "max_tokens", "stop_sequence", "tool_use"] | None
    stop_sequence: str | None
    usage: MessageUsage


async def answer(service: Service, request: MessagesRequest, meta: ReplyMeta) -> "Messages":
    with Messages.own_field_names():
        turn = Messages(service, request, meta)
        await turn.start()
    return turn


async def count_tokens(
    service: Service, request: CountTokensRequest, meta: ReplyMeta
) -> TokenCount:
    with Messages.own_field_names():
        prompt = service.chat_prompt(_translate(request), meta)
        return TokenCount(len(await service.engine.tokenize(prompt)))


def _translate(request: CountTokensRequest, **sampling: Any) -> ChatRequest:
    messages = [{"role": "system", "content": request.system}] if request.system else []
    for index, message in enumerate(request.messages):
        messages += _messages(message, f"messages[{index}]")
    for index, tool in enumerate(request.tools or ()):
        if tool.get("type") not in (None, "custom"):
            advice = "only tools that the client runs are supported"
            raise unsupported(f"tools[{index}]", tool["type"], advice)
    use, config = request.tool_choice or ToolUse(), request.output_config or OutputConfig()
    choice: object = "required" if use.type == "any" else use.type
    if use.type == "tool":
        choice = {"function": {"name": require({"name": use.name}, "tool_choice", "name")}}
    effort, variables = config.effort, request.chat_template_kwargs
    if request.thinking and request.thinking.type == "disabled":
        effort = "none"
    elif request.thinking:
        variables = thinking_variables(True) | (variables or {})
    wanted = config.format and ResponseFormat("json_schema", NamedSchema(config.format.schema))
    return to_chat_request(
        request,
        messages=messages,
        continue_final_message=request.messages[-1]["role"] == "assistant",
        tools=[function_tool(tool, _TOOL_KEYS) for tool in request.tools or ()],
        tool_choice=choice,
        parallel_tool_calls=not use.disable_parallel_tool_use,
        response_format=wanted,
        reasoning_effort=effort,
        chat_template_kwargs=variables,
        **sampling,
    )


def _messages(message: InputMessage, path: str) -> list[dict[str, Any]]:
    """Each tool result becomes a message of its own, before the rest."""
    role, blocks = message["role"], message["content"]
    if isinstance(blocks, str):
        return [{"role": role, "content": blocks}]
    texts, thoughts, calls, results = [], [], [], []
    for index, block in enumerate(blocks):
        place, kind = f"{path}.content[{index}]", block["type"]
        if kind == "text":
            texts.append(require(block, place, "text"))
        elif kind == "thinking" and role == "assistant":
            thoughts.append(require(block, place, "thinking"))
        elif kind == "tool_use" and role == "assistant":
            function = {"name": require(block, place, "name"), "arguments": block.get("input")}
            calls.append(
                {"id": require(block, place, "id"), "type": "function", "function": function}
            )
        elif kind == "tool_result" and role == "user":
            result = {"role": "tool", "tool_call_id": require(block, place, "tool_use_id")}
            failure = {"is_error": True} if block.get("is_error") else {}
            results.append({**result, "content": block.get("content") or "", **failure})
        else:
            advice = "a user has text and tool_result, and an assistant text, thinking and tool_use"
            raise unsupported(place, kind, advice)
    if results and not texts:
        return results
    rest = {"content": texts, "reasoning": "\n".join(thoughts) or None, "tool_calls": calls}
    return [*results, {"role": role, **rest}]


class Messages(Turn):
    field_names = {  # noqa: RUF012
        "stop": "stop_sequences",
        "response_format": "output_config.format",
        "reasoning_effort": "thinking",
    }

    def __init__(self, service: Service, request: MessagesRequest, meta: ReplyMeta) -> None:
        chat = _translate(request, max_tokens=request.max_tokens, stop=request.stop_sequences)
        super().__init__(service, chat, meta)

    def _whole(self) -> MessageReply:
        stop = self._last and self._last.stop_reason
        return MessageReply(
            **self._common_fields("msg"),
            content=list(map(_content_block, self._blocks)),
            stop_reason=self._stop_reason(),
            stop_sequence=stop if isinstance(stop, str) else None,
            usage=MessageUsage(len(self.states[0].prompt_token_ids), len(self._token_ids)),
        )

    def _stop_reason(self) -> Literal["end_turn", "max_tokens", "stop_sequence", "tool_use"] | None:
        if self._last is None:
            return None
        if self._was_cut:
            return "max_tokens"
        if isinstance(self._last.stop_reason, str):
            return "stop_sequence"
        has_call = any(block.arguments is not None for block in self._blocks)
        return "tool_use" if has_call else "end_turn"

    def _start_events(self) -> list[Event]:
        return [{"type": "message_start", "message": self._whole()}]

    def _open_events(self, block: Block) -> list[Event]:
        opened = _content_block(block)
        return [{"type": "content_block_start", "index": block.number, "content_block": opened}]

    def _delta_event(self, block: Block, text: str) -> Event:
        kind, key = _DELTAS[block.kind]
        delta = {"type": kind, key: text}
        return {"type": "content_block_delta", "index": block.number, "delta": delta}

    def _close_events(self, block: Block) -> list[Event]:
        return [{"type": "content_block_stop", "index": block.number}]

    def _end_events(self) -> list[Event]:
        whole = self._whole()
        delta = {"stop_reason": whole.stop_reason, "stop_sequence": whole.stop_sequence}
        ids = {"token_ids": whole.token_ids} if self.request.return_token_ids else {}
        return [
            {"type": "message_delta", "delta": delta, "usage": whole.usage, **ids},
            {"type": "message_stop"},
        ]


def _content_block(block: Block) -> dict[str, Any]:
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": block.text, "signature": ""}
    if block.kind == "content":
        return {"type": "text", "text": block.text}
    arguments = block.arguments or {}  # they may be still to come
    return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": arguments}
