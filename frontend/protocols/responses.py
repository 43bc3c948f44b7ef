"""/v1/responses: OpenAI's Responses protocol."""

from itertools import count
from typing import Annotated, Any, Literal, NotRequired, TypedDict

from msgspec import Meta, Struct, structs

from samebit.frontend.api.errors import RequestError
from samebit.frontend.chat.answer import Block, Event
from samebit.frontend.chat.conversation import ContentPart, Conversation, ReasoningEffort, ToolMode
from samebit.frontend.protocols.blocks import (
    BlocksGeneration,
    BlocksReply,
    function_tool,
    unsupported,
)
from samebit.frontend.protocols.bodies import require
from samebit.frontend.protocols.errors import ApiError, renaming
from samebit.frontend.protocols.generation import Chunk, GenerationRequest, json_constraint
from samebit.frontend.protocols.service import ReplyMeta, Service

_TOOL_KEYS = {key: key for key in ("name", "description", "parameters", "strict")}
_TEXT_EVENTS = {
    "thought": "response.reasoning_text",
    "text": "response.output_text",
    "call": "response.function_call_arguments",
}
_FIELD_NAMES = {
    "messages": "input",
    "max_tokens": "max_output_tokens",
    "response_format": "text.format",
    "reasoning_effort": "reasoning.effort",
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


class ResponsesRequest(GenerationRequest, kw_only=True):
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
    chat_template_kwargs: dict[str, Any] | None = None


class ResponseUsage(Struct):
    input_tokens: int
    input_tokens_details: dict[str, int]
    output_tokens: int
    output_tokens_details: dict[str, int]
    total_tokens: int


class Response(BlocksReply, kw_only=True):
    object: Literal["response"] = "response"
    created_at: int
    status: Literal["in_progress", "completed", "incomplete", "failed"]
    incomplete_details: dict[str, str] | None
    error: dict[str, str] | None = None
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


async def answer(
    service: Service, request: ResponsesRequest, meta: ReplyMeta
) -> "ResponseGeneration":
    """Answer a conversation, in OpenAI's Responses protocol."""
    generation = ResponseGeneration(service, request, meta)
    with renaming(**_FIELD_NAMES):
        await generation.prepare_conversation(_read(request), max_tokens=request.max_output_tokens)
    return generation


def _read(request: ResponsesRequest) -> Conversation:
    for index, tool in enumerate(request.tools or ()):
        if tool["type"] != "function":
            raise unsupported(f"tools[{index}]", tool["type"], "only functions are supported")
        require(tool, f"tools[{index}]", "name")
    tool_choice, chosen_tools = _tool_choice(request.tool_choice)
    wanted = request.text.format if request.text else None
    return Conversation(
        messages=_messages(request),
        tools=[function_tool(tool, _TOOL_KEYS) for tool in request.tools or ()],
        reasoning_effort=request.reasoning.effort if request.reasoning else None,
        template_variables=request.chat_template_kwargs,
        tool_choice=tool_choice,
        chosen_tools=chosen_tools,
        parallel_tool_calls=request.parallel_tool_calls,
        response_format=json_constraint(wanted.type, wanted.schema) if wanted else None,
        streams_arguments=True,
    )


def _tool_choice(choice: ToolMode | ChosenFunctions) -> tuple[ToolMode, list[str]]:
    if isinstance(choice, str):
        return choice, []
    if choice["type"] == "function":
        return "named", [require(choice, "tool_choice", "name")]
    names = [tool["name"] for tool in require(choice, "tool_choice", "tools")]
    return choice.get("mode", "auto"), names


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
        raise RequestError(f"{path} holds only encrypted reasoning; remove it", path)
    return parts if isinstance(parts, str) else "\n".join(part.get("text", "") for part in parts)


class ResponseGeneration(BlocksGeneration):
    request: ResponsesRequest
    reply_type, id_prefix = Response, "resp_"

    def __init__(self, service: Service, request: ResponsesRequest, meta: ReplyMeta) -> None:
        super().__init__(service, request, meta)
        self._sequence_numbers = count()

    def closing_chunks(self, error: ApiError | None = None) -> list[Chunk]:
        if error is None:
            return []
        # The protocol has the fields at the top, but OpenAI's client raises only on `error`.
        # Codex passes over that event, and reads the failed response.
        detail = error.reply().error
        cause = {"code": error.code or "server_error", "message": detail.message}
        failed = structs.replace(self._reply(), status="failed", error=cause, output=[])
        return [
            self._chunk("error", **structs.asdict(detail), error=detail),
            self._chunk("response.failed", response=failed),
        ]

    def _opening_chunks(self) -> list[Chunk]:
        response = self._reply()
        return [self._chunk(f"response.{s}", response=response) for s in ("created", "in_progress")]

    def _event_chunks(self, event: Event) -> list[Chunk]:
        block, text_event = event.block, _TEXT_EVENTS[event.block.kind]
        match event.kind:
            case "open" if block.kind == "call":
                return [self._item_chunk("added", block)]
            case "open":
                return [
                    self._item_chunk("added", block),
                    self._part_chunk("response.content_part.added", block, part=_part(block)),
                ]
            case "delta":
                return [self._part_chunk(f"{text_event}.delta", block, delta=event.delta)]
            case "close" if block.kind == "call":
                return [
                    self._part_chunk(
                        f"{text_event}.done", block, name=block.name, arguments=block.text
                    ),
                    self._item_chunk("done", block),
                ]
            case "close":
                return [
                    self._part_chunk(f"{text_event}.done", block, text=block.text),
                    self._part_chunk("response.content_part.done", block, part=_part(block)),
                    self._item_chunk("done", block),
                ]
            case "end":
                response = self._reply()
                return [self._chunk(f"response.{response.status}", response=response)]

    def _chunk(self, kind: str, /, **fields: Any) -> Chunk:
        return fields | {"type": kind, "sequence_number": next(self._sequence_numbers)}

    def _item_chunk(self, stage: str, block: Block) -> Chunk:
        item = self._item(block, is_done=stage == "done")
        return self._chunk(f"response.output_item.{stage}", output_index=block.index, item=item)

    def _part_chunk(self, kind: str, block: Block, **fields: Any) -> Chunk:
        if block.kind != "call":
            fields["content_index"] = 0
        if kind.startswith("response.output_text"):
            fields["logprobs"] = []
        return self._chunk(kind, item_id=self._item_id(block), output_index=block.index, **fields)

    def _reply(self) -> Response:
        given, params, answer = self.request, self._params(), self._answer
        is_done = answer.last is not None
        return Response(
            **self._reply_fields(),
            created_at=self._meta.created,
            status="incomplete" if answer.was_cut else "completed" if is_done else "in_progress",
            incomplete_details={"reason": "max_output_tokens"} if answer.was_cut else None,
            output=[self._item(block, is_done=True) for block in answer.blocks],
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
            {"reasoning_tokens": self._answer.num_reasoning_tokens},
            usage.total_tokens,
        )

    def _item(self, block: Block, *, is_done: bool) -> dict[str, Any]:
        is_cut = self._answer.was_cut and block is self._answer.blocks[-1]
        is_cut = is_cut or (block.kind == "call" and block.arguments is None)
        status = "in_progress" if not is_done else "incomplete" if is_cut else "completed"
        item = {"id": self._item_id(block), "status": status}
        if block.kind == "call":
            call = {
                "call_id": self._block_call_id(block),
                "name": block.name,
                "arguments": block.text,
            }
            return {"type": "function_call", **item, **call}
        content = [_part(block)] if is_done else []
        if block.kind == "thought":
            return {"type": "reasoning", **item, "summary": [], "content": content}
        return {"type": "message", **item, "role": "assistant", "content": content}

    def _item_id(self, block: Block) -> str:
        prefix = {"thought": "rs", "text": "msg", "call": "fc"}[block.kind]
        return f"{prefix}_{self._meta.id}_{block.index}"


def _part(block: Block) -> dict[str, Any]:
    if block.kind == "thought":
        return {"type": "reasoning_text", "text": block.text}
    return {"type": "output_text", "text": block.text, "annotations": [], "logprobs": []}
