"""/v1/responses: OpenAI's Responses protocol."""

from itertools import count
from typing import Annotated, Any, Literal, NotRequired, TypedDict

from msgspec import Meta, Struct, structs

from samebit.frontend.chat.answer import Block, Event
from samebit.frontend.chat.conversation import Conversation, ReasoningEffort, ToolMode
from samebit.frontend.protocols.blocks import BlocksGeneration, BlocksReply
from samebit.frontend.protocols.bodies import require
from samebit.frontend.protocols.errors import ApiError, renaming
from samebit.frontend.protocols.generation import Chunk, GenerationRequest, json_constraint
from samebit.frontend.protocols.responses_input import InputItem, read_items
from samebit.frontend.protocols.responses_tools import SEARCH, ResponsesTool, Toolbox, function_name
from samebit.frontend.protocols.service import ReplyMeta, Service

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


class NamedTool(TypedDict):
    type: Literal["function", "custom"]
    name: str
    namespace: NotRequired[str | None]


class ToolChoice(TypedDict):
    type: Literal["function", "custom", "allowed_tools"]
    name: NotRequired[str]
    namespace: NotRequired[str | None]
    mode: NotRequired[Literal["auto", "required"]]
    tools: NotRequired[Annotated[list[NamedTool], Meta(min_length=1)]]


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


class ResponseStreamOptions(Struct, forbid_unknown_fields=True):
    include_obfuscation: bool | None = None
    reasoning_summary_delivery: str | None = None  # Codex's; no summary is written


class ResponsesRequest(GenerationRequest, kw_only=True):
    input: str | Annotated[list[InputItem], Meta(min_length=1)]
    instructions: str | None = None
    max_output_tokens: int | None = None
    tools: list[ResponsesTool] | None = None
    tool_choice: Literal["none", "auto", "required"] | ToolChoice = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions | None = None
    reasoning: ReasoningOptions | None = None
    include: list[Literal["reasoning.encrypted_content"]] | None = None  # it comes in the clear
    stream_options: ResponseStreamOptions | None = None
    metadata: dict[str, Any] | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    mm_processor_kwargs: dict[str, Any] | None = None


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
    output: list[dict[str, Any]]  # reasoning, messages and calls
    usage: ResponseUsage | None
    instructions: str | None
    max_output_tokens: int | None
    temperature: float
    top_p: float
    tools: list[ResponsesTool]
    tool_choice: str | ToolChoice
    parallel_tool_calls: bool
    metadata: dict[str, Any]
    store: bool = False


async def answer(
    service: Service, request: ResponsesRequest, meta: ReplyMeta
) -> "ResponseGeneration":
    """Answer a conversation, in OpenAI's Responses protocol."""
    generation = ResponseGeneration(service, request, meta)
    with renaming(**_FIELD_NAMES):
        conversation = _read(request, generation.toolbox)
        await generation.prepare_conversation(conversation, max_tokens=request.max_output_tokens)
    return generation


def _read(request: ResponsesRequest, toolbox: Toolbox) -> Conversation:
    messages = [{"role": "system", "content": request.instructions}] if request.instructions else []
    if isinstance(request.input, str):
        messages.append({"role": "user", "content": request.input})
    else:
        messages += read_items(request.input, toolbox)
    tool_choice, chosen_tools = _tool_choice(request.tool_choice)
    wanted = request.text.format if request.text else None
    return Conversation(
        messages=messages,
        tools=toolbox.functions,
        reasoning_effort=request.reasoning.effort if request.reasoning else None,
        template_variables=request.chat_template_kwargs,
        mm_processor_kwargs=request.mm_processor_kwargs,
        tool_choice=tool_choice,
        chosen_tools=chosen_tools,
        parallel_tool_calls=request.parallel_tool_calls,
        response_format=json_constraint(wanted.type, wanted.schema) if wanted else None,
        streams_arguments=True,
    )


def _tool_choice(choice: ToolMode | ToolChoice) -> tuple[ToolMode, list[str]]:
    if isinstance(choice, str):
        return choice, []
    if choice["type"] != "allowed_tools":
        name = require(choice, "tool_choice", "name")
        return "named", [function_name(name, choice.get("namespace"))]
    allowed = require(choice, "tool_choice", "tools")
    names = [function_name(tool["name"], tool.get("namespace")) for tool in allowed]
    return choice.get("mode", "auto"), names


class ResponseGeneration(BlocksGeneration):
    __slots__ = ("_delta_chunk", "_sequence_numbers", "toolbox")
    request: ResponsesRequest
    reply_type, id_prefix = Response, "resp_"

    def __init__(self, service: Service, request: ResponsesRequest, meta: ReplyMeta) -> None:
        super().__init__(service, request, meta)
        self.toolbox = Toolbox(request.tools or ())
        self._sequence_numbers = count()
        self._delta_chunk: dict[str, Any] | None = None  # for the open block, unless it is held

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
        if event.kind == "delta":  # one for each token, so it only fills in a copy
            if self._delta_chunk is None:
                return []
            chunk = self._delta_chunk.copy()
            chunk["delta"], chunk["sequence_number"] = event.delta, next(self._sequence_numbers)
            return [chunk]
        block, text_event = event.block, _TEXT_EVENTS[event.block.kind]
        is_held = block.kind == "call" and self.toolbox.callee(block.name).kind != "function"
        if event.kind == "open":
            fields = self._part_fields(f"{text_event}.delta", block, delta="")
            self._delta_chunk = None if is_held else fields | {"type": f"{text_event}.delta"}
        match event.kind:
            case "open" if block.kind == "call":
                return [self._item_chunk("added", block)]
            case "open":
                return [
                    self._item_chunk("added", block),
                    self._part_chunk("response.content_part.added", block, part=_part(block)),
                ]
            case "close" if is_held:
                return self._held_call_chunks(block)
            case "close" if block.kind == "call":
                name = self.toolbox.callee(block.name).name
                return [
                    self._part_chunk(f"{text_event}.done", block, name=name, arguments=block.text),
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

    def _held_call_chunks(self, block: Block) -> list[Chunk]:
        """Returns the chunks of a call that is sent whole, as the client takes it parsed."""
        chunks, event = [], "response.custom_tool_call_input"
        if (text := self._call_fields(block).get("input")) is not None:
            chunks.append(self._part_chunk(f"{event}.delta", block, delta=text))
            chunks.append(self._part_chunk(f"{event}.done", block, input=text))
        return [*chunks, self._item_chunk("done", block)]

    def _chunk(self, kind: str, /, **fields: Any) -> Chunk:
        return fields | {"type": kind, "sequence_number": next(self._sequence_numbers)}

    def _item_chunk(self, stage: str, block: Block) -> Chunk:
        item = self._item(block, is_done=stage == "done")
        return self._chunk(f"response.output_item.{stage}", output_index=block.index, item=item)

    def _part_chunk(self, kind: str, block: Block, **fields: Any) -> Chunk:
        return self._chunk(kind, **self._part_fields(kind, block, **fields))

    def _part_fields(self, kind: str, block: Block, **fields: Any) -> dict[str, Any]:
        if block.kind != "call":
            fields["content_index"] = 0
        if kind.startswith("response.output_text"):
            fields["logprobs"] = ()
        return {"item_id": self._item_id(block), "output_index": block.index, **fields}

    def _reply(self) -> Response:
        given, params, answer = self.request, self._params(), self._answer
        is_done = answer.last is not None
        return Response(
            **self._fields_so_far(),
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
            return item | self._call_fields(block)
        content = [_part(block)] if is_done else []
        if block.kind == "thought":
            return {"type": "reasoning", **item, "summary": [], "content": content}
        return {"type": "message", **item, "role": "assistant", "content": content}

    def _call_fields(self, block: Block) -> dict[str, Any]:
        kind, name, namespace = self.toolbox.callee(block.name)
        call = {"call_id": self._block_call_id(block)}
        if kind == SEARCH:
            arguments = block.arguments or {}
            return {"type": f"{SEARCH}_call", **call, "execution": "client", "arguments": arguments}
        call |= {"name": name, "namespace": namespace} if namespace else {"name": name}
        if kind == "custom":
            text = (block.arguments or {}).get("input", "")
            return {"type": "custom_tool_call", **call, "input": text}
        return {"type": "function_call", **call, "arguments": block.text}

    def _item_id(self, block: Block) -> str:
        prefix = {"thought": "rs", "text": "msg", "call": "fc"}[block.kind]
        return f"{prefix}_{self._meta.id}_{block.index}"


def _part(block: Block) -> dict[str, Any]:
    if block.kind == "thought":
        return {"type": "reasoning_text", "text": block.text}
    return {"type": "output_text", "text": block.text, "annotations": [], "logprobs": []}
