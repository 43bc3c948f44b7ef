"""/v1/responses: OpenAI's Responses protocol, translated onto a chat."""

from typing import Annotated, Any, Literal, NotRequired, TypedDict

from msgspec import Meta, Struct

from samebit.frontend.protocols.errors import ApiError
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

_TOOL_KEYS = {key: key for key in ("name", "description", "parameters", "strict")}
_TEXT_EVENTS = {
    "reasoning": "response.reasoning_text",
    "content": "response.output_text",
    "call": "response.function_call_arguments",
}


class InputItem(TypedDict, total=False):
    type: str | None  # message (the default), reasoning, function_call or function_call_output
    role: str
    content: str | list[ContentPart] | None
    summary: list[ContentPart] | None
    encrypted_content: str | None
    call_id: str
    name: str | None
    arguments: str
    output: str | list[ContentPart]


class FunctionTool(TypedDict):
    type: str
    name: NotRequired[Annotated[str, Meta(min_length=1)]]
    description: NotRequired[str | None]
    parameters: NotRequired[dict[str, Any] | None]
    strict: NotRequired[bool | None]


class NamedFunction(TypedDict):
    type: Literal["function"]
    name: str


class ChosenFunctions(TypedDict):
    type: Literal["function", "allowed_tools"]
    name: NotRequired[str]
    mode: NotRequired[Literal["auto", "required"]]
    tools: NotRequired[Annotated[list[NamedFunction], Meta(min_length=1)]]


class TextFormat(Struct, forbid_unknown_fields=True):
    type: Literal["text", "json_object", "json_schema"]
    schema: dict[str, Any] | None = None
    name: str | None = None
    description: str | None = None
    strict: bool | None = None  # a schema is always enforced


class TextOptions(Struct, forbid_unknown_fields=True):
    format: TextFormat | None = None
    verbosity: Literal["medium"] | None = None


class ReasoningOptions(Struct, forbid_unknown_fields=True):
    effort: ReasoningEffort | None = None
    summary: str | None = None  # the reasoning itself is returned, so none is written
    generate_summary: str | None = None


class ResponsesRequest(TurnRequest, kw_only=True):
    input: str | Annotated[list[InputItem], Meta(min_length=1)]
    instructions: str | None = None
    max_output_tokens: int | None = None
    tools: list[FunctionTool] | None = None
    tool_choice: Literal["none", "auto", "required"] | ChosenFunctions = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions | None = None
    reasoning: ReasoningOptions | None = None
    include: list[Literal["reasoning.encrypted_content"]] | None = None  # it comes in the clear
    stream_options: dict[Literal["include_obfuscation"], bool | None] | None = None
    metadata: dict[str, Any] | None = None


class ResponseUsage(Struct):
    input_tokens: int
    input_tokens_details: dict[str, int]
    output_tokens: int
    output_tokens_details: dict[str, int]
    total_tokens: int


class Response(TurnReply, kw_only=True):
    object: Literal["response"] = "response"
    created_at: int
    status: Literal["in_progress", "completed", "incomplete"]
    incomplete_details: dict[str, str] | None
    error: None = None
    output: list[dict[str, Any]]  # reasoning, message and function_call items
    usage: ResponseUsage | None
    instructions: str | None
    max_output_tokens: int | None
    temperature: float
    top_p: float
    tools: list[FunctionTool]
    tool_choice: str | ChosenFunctions
    parallel_tool_calls: bool
    metadata: dict[str, Any]
    store: bool = False


async def respond(service: Service, request: ResponsesRequest, meta: ReplyMeta) -> "Responses":
    with Responses.own_field_names():
        turn = Responses(service, request, meta)
        await turn.start()
    return turn


def _translate(request: ResponsesRequest) -> ChatRequest:
    wanted = request.text and request.text.format
    tools = []
    for index, tool in enumerate(request.tools or ()):
        if tool["type"] != "function":
            raise unsupported(f"tools[{index}]", tool["type"], "only functions are supported")
        require(tool, f"tools[{index}]", "name")
        tools.append(function_tool(tool, _TOOL_KEYS))
    return to_chat_request(
        request,
        messages=_messages(request),
        max_tokens=request.max_output_tokens,
        tools=tools,
        tool_choice=_tool_choice(request.tool_choice),
        parallel_tool_calls=request.parallel_tool_calls,
        response_format=ResponseFormat(wanted.type, NamedSchema(wanted.schema)) if wanted else None,
        reasoning_effort=request.reasoning and request.reasoning.effort,
    )


def _tool_choice(choice: str | ChosenFunctions) -> object:
    if isinstance(choice, str):
        return choice
    if choice["type"] == "function":
        return {"function": {"name": require(choice, "tool_choice", "name")}}
    tools = [{"function": tool} for tool in require(choice, "tool_choice", "tools")]
    allowed = {"mode": choice.get("mode", "auto"), "tools": tools}
    return {"type": "allowed_tools", "allowed_tools": allowed}


def _messages(request: ResponsesRequest) -> list[dict[str, Any]]:
    """The items of one reply, from its reasoning to its calls, become one message."""
    messages: list[dict[str, Any]] = []
    if request.instructions:
        messages.append({"role": "system", "content": request.instructions})
    if isinstance(request.input, str):
        return [*messages, {"role": "user", "content": request.input}]

    def reply(*, joins_text: bool) -> dict[str, Any]:
        last = messages[-1] if messages else {}
        if last.get("role") != "assistant" or (
            last["content"] and not joins_text and "tool_calls" not in last
        ):
            messages.append({"role": "assistant", "content": []})
        return messages[-1]

    for index, item in enumerate(request.input):
        path, kind = f"input[{index}]", item.get("type") or "message"
        if kind == "message":
            role, content = require(item, path, "role"), require(item, path, "content")
            if role == "assistant":
                parts = [content] if isinstance(content, str) else content
                reply(joins_text=False)["content"] += parts
            else:
                messages.append({"role": role, "content": content})
        elif kind == "reasoning":
            message = reply(joins_text=False)
            thoughts = (message.get("reasoning"), _reasoning_text(item, path))
            message["reasoning"] = "\n".join(filter(None, thoughts))
        elif kind == "function_call":
            function = {key: require(item, path, key) for key in ("name", "arguments")}
            call = {"id": require(item, path, "call_id"), "type": "function", "function": function}
            reply(joins_text=True).setdefault("tool_calls", []).append(call)
        elif kind == "function_call_output":
            call_id, output = require(item, path, "call_id"), require(item, path, "output")
            messages.append({"role": "tool", "tool_call_id": call_id, "content": output})
        else:
            advice = "only messages, reasoning, function calls and their outputs are supported"
            raise unsupported(path, kind, advice)
    return messages


def _reasoning_text(item: InputItem, path: str) -> str:
    parts = item.get("content") or item.get("summary") or ""
    if not parts and item.get("encrypted_content"):
        raise ApiError(f"{path} holds only encrypted reasoning; remove it", param=path)
    return parts if isinstance(parts, str) else "\n".join(part.get("text", "") for part in parts)


class Responses(Turn):
    field_names = {  # noqa: RUF012
        "messages": "input",
        "max_tokens": "max_output_tokens",
        "response_format": "text.format",
        "reasoning_effort": "reasoning.effort",
    }

    def __init__(self, service: Service, request: ResponsesRequest, meta: ReplyMeta) -> None:
        super().__init__(service, _translate(request), meta)
        self._given = request

    def _whole(self) -> Response:
        given, params, is_done = self._given, self._params(0), self._last is not None
        return Response(
            **self._common_fields("resp"),
            created_at=self._meta.created,
            status="incomplete" if self._was_cut else "completed" if is_done else "in_progress",
            incomplete_details={"reason": "max_output_tokens"} if self._was_cut else None,
            output=[self._item(block, is_done=True) for block in self._blocks],
            usage=self._response_usage() if is_done else None,
            instructions=given.instructions,
            max_output_tokens=given.max_output_tokens,
            temperature=params.temperature,
            top_p=params.top_p,
            tools=given.tools or [],
            tool_choice=given.tool_choice,
            parallel_tool_calls=given.parallel_tool_calls,
            metadata=given.metadata or {},
        )

    def _response_usage(self) -> ResponseUsage:
        usage = self._usage()
        return ResponseUsage(
            usage.prompt_tokens,
            {"cached_tokens": usage.prompt_tokens_details.cached_tokens, "cache_write_tokens": 0},
            usage.completion_tokens,
            {"reasoning_tokens": self._readers[0].num_reasoning_tokens},
            usage.total_tokens,
        )

    def _item(self, block: Block, *, is_done: bool) -> dict[str, Any]:
        is_cut = self._was_cut and block is self._blocks[-1]
        is_cut = is_cut or (block.kind == "call" and block.arguments is None)
        status = "in_progress" if not is_done else "incomplete" if is_cut else "completed"
        item = {"id": self._item_id(block), "status": status}
        if block.kind == "call":
            call = {"call_id": block.call_id, "name": block.name, "arguments": block.text}
            return {"type": "function_call", **item, **call}
        content = [_part(block)] if is_done else []
        if block.kind == "reasoning":
            return {"type": "reasoning", **item, "summary": [], "content": content}
        return {"type": "message", **item, "role": "assistant", "content": content}

    def _item_id(self, block: Block) -> str:
        prefix = {"reasoning": "rs", "content": "msg", "call": "fc"}[block.kind]
        return f"{prefix}_{self._meta.id}_{block.number}"

    def _event(self, kind: str, block: Block, **fields: Any) -> Event:
        event = {"type": kind, "item_id": self._item_id(block), "output_index": block.number}
        if block.kind != "call":
            fields["content_index"] = 0
        if kind.startswith("response.output_text"):
            fields["logprobs"] = []
        return event | fields

    def _item_event(self, stage: str, block: Block) -> Event:
        item = self._item(block, is_done=stage == "done")
        return {"type": f"response.output_item.{stage}", "output_index": block.number, "item": item}

    def _start_events(self) -> list[Event]:
        response = self._whole()
        return [{"type": f"response.{s}", "response": response} for s in ("created", "in_progress")]

    def _open_events(self, block: Block) -> list[Event]:
        events = [self._item_event("added", block)]
        if block.kind != "call":
            events.append(self._event("response.content_part.added", block, part=_part(block)))
        return events

    def _delta_event(self, block: Block, text: str) -> Event:
        return self._event(f"{_TEXT_EVENTS[block.kind]}.delta", block, delta=text)

    def _close_events(self, block: Block) -> list[Event]:
        kind = f"{_TEXT_EVENTS[block.kind]}.done"
        if block.kind == "call":
            events = [self._event(kind, block, name=block.name, arguments=block.text)]
        else:
            events = [
                self._event(kind, block, text=block.text),
                self._event("response.content_part.done", block, part=_part(block)),
            ]
        return [*events, self._item_event("done", block)]

    def _end_events(self) -> list[Event]:
        response = self._whole()
        return [{"type": f"response.{response.status}", "response": response}]


def _part(block: Block) -> dict[str, Any]:
    if block.kind == "reasoning":
        return {"type": "reasoning_text", "text": block.text}
    return {"type": "output_text", "text": block.text, "annotations": [], "logprobs": []}
