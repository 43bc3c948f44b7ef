"""/v1/messages and /v1/messages/count_tokens: Anthropic's protocol."""

import re
from typing import Annotated, Any, Literal, NotRequired, TypedDict

from msgspec import UNSET, Meta, Struct, structs

from samebit.frontend.chat.answer import Block, Event
from samebit.frontend.chat.conversation import ContentPart, Conversation, ReasoningEffort, ToolMode
from samebit.frontend.chat.image_parts import image_part
from samebit.frontend.chat.template import thinking_variables
from samebit.frontend.protocols.blocks import BlocksGeneration, BlocksReply, unsupported
from samebit.frontend.protocols.bodies import require
from samebit.frontend.protocols.errors import ApiError, renaming
from samebit.frontend.protocols.generation import Chunk, GenerationRequest, Output, json_constraint
from samebit.frontend.protocols.messages_tools import ClientTool, read_tools
from samebit.frontend.protocols.service import ReplyMeta, Service

# Claude Code opens its system prompt with this line, for Anthropic's accounts and not for the
# model. Its value changes, so the cache would hold nothing that comes after it.
_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:.*\n?")
# A thought that is not to be shown travels in its signature, and comes back in the history.
_HIDDEN_THOUGHT = "samebit-thought:"
_TOOL_MODES: dict[str, ToolMode] = {
    "auto": "auto",
    "none": "none",
    "any": "required",
    "tool": "named",
}
_DELTAS = {
    "thought": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}
_ERROR_TYPES = {
    401: "authentication_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
}
_FIELD_NAMES = {
    "stop": "stop_sequences",
    "response_format": "output_config.format",
    "reasoning_effort": "thinking",
}

StopReason = Literal[
    "end_turn", "max_tokens", "model_context_window_exceeded", "stop_sequence", "tool_use"
]


class ImageSource(TypedDict):
    type: str  # base64 or url
    data: NotRequired[str]
    url: NotRequired[str]


class ResultPart(ContentPart):
    source: NotRequired[ImageSource | str]
    tool_name: NotRequired[str]  # of a tool_reference


class InputBlock(TypedDict):
    type: str  # text, image, thinking, tool_use or tool_result
    source: NotRequired[ImageSource | str]  # a string in blocks of other types
    text: NotRequired[str]
    thinking: NotRequired[str]
    signature: NotRequired[str | None]
    id: NotRequired[str]
    name: NotRequired[str]
    input: NotRequired[dict[str, Any]]
    tool_use_id: NotRequired[str]
    content: NotRequired[str | list[ResultPart] | None]
    is_error: NotRequired[bool | None]


class InputMessage(TypedDict):
    role: Literal["user", "assistant", "system"]
    content: str | list[InputBlock]


class ToolUse(Struct, forbid_unknown_fields=True):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class Thinking(Struct, forbid_unknown_fields=True):
    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: Annotated[int, Meta(ge=0)] | None = None
    display: Literal["summarized", "omitted"] | None = None


class OutputFormat(Struct, forbid_unknown_fields=True):
    type: Literal["json_schema"]
    schema: dict[str, Any]


class OutputConfig(Struct, forbid_unknown_fields=True):
    effort: ReasoningEffort | None = None
    format: OutputFormat | None = None


class CountTokensRequest(GenerationRequest, kw_only=True):
    messages: Annotated[list[InputMessage], Meta(min_length=1)]
    system: str | list[ContentPart] | None = None
    tools: list[ClientTool] | None = None
    tool_choice: ToolUse | None = None
    thinking: Thinking | None = None
    output_config: OutputConfig | None = None
    chat_template_kwargs: dict[str, Any] | None = None


class MessagesRequest(CountTokensRequest, kw_only=True):
    max_tokens: int
    stop_sequences: list[str] | None = None


class TokenCount(Struct):
    input_tokens: int


class MessageUsage(TokenCount):
    output_tokens: int


class MessageReply(BlocksReply, kw_only=True):
    type: Literal["message"] = "message"
    role: Literal["assistant"] = "assistant"
    content: list[dict[str, Any]]  # thinking, text and tool_use blocks
    stop_reason: StopReason | None
    stop_sequence: str | None
    usage: MessageUsage


class AnthropicErrorDetail(Struct):
    type: str
    message: str


class AnthropicErrorReply(Struct, kw_only=True):
    type: Literal["error"] = "error"
    error: AnthropicErrorDetail


def error_reply(error: ApiError) -> AnthropicErrorReply:
    usual = "api_error" if error.status >= 500 else "invalid_request_error"
    kind = _ERROR_TYPES.get(error.status, usual)
    return AnthropicErrorReply(error=AnthropicErrorDetail(kind, str(error)))


async def answer(
    service: Service, request: MessagesRequest, meta: ReplyMeta
) -> "MessageGeneration":
    """Answer a conversation, in Anthropic's Messages protocol."""
    generation = MessageGeneration(service, request, meta)
    sampling: dict[str, Any] = {"stop": request.stop_sequences}
    if request.thinking and request.thinking_token_budget is None:
        sampling["thinking_token_budget"] = request.thinking.budget_tokens
    with renaming(**_FIELD_NAMES):
        await generation.prepare_conversation(_read(request), **sampling)
    return generation


async def count_tokens(
    service: Service, request: CountTokensRequest, meta: ReplyMeta
) -> TokenCount:
    """Count the tokens of a conversation in Anthropic's Messages protocol."""
    with renaming(**_FIELD_NAMES):
        prompt = await service.chat_prompt(_read(request), meta)
        return TokenCount(len(await service.engine.tokenize(prompt, request.tokenization_kwargs())))


def _read(request: CountTokensRequest) -> Conversation:
    system = _system_parts(request.system or [])
    messages = [{"role": "system", "content": system}] if system else []
    loaded: set[str] = set()
    for index, message in enumerate(request.messages):
        messages += _messages(message, f"messages[{index}]", loaded)
    use, config = request.tool_choice or ToolUse(), request.output_config or OutputConfig()
    chosen = [require(structs.asdict(use), "tool_choice", "name")] if use.type == "tool" else []
    effort, variables = config.effort, request.chat_template_kwargs
    if request.thinking and request.thinking.type == "disabled":
        effort = "none"
    elif request.thinking:
        variables = thinking_variables(True) | (variables or {})
    return Conversation(
        messages=messages,
        tools=read_tools(request.tools or (), loaded.union(chosen)),
        reasoning_effort=effort,
        template_variables=variables,
        continue_final_message=request.messages[-1]["role"] == "assistant",
        tool_choice=_TOOL_MODES[use.type],
        chosen_tools=chosen,
        parallel_tool_calls=not use.disable_parallel_tool_use,
        response_format=json_constraint("json_schema", config.format.schema)
        if config.format
        else None,
        # A `tool_use` block cannot say that it is broken, so a client has to ask for that risk.
        streams_arguments=any(tool.get("eager_input_streaming") for tool in request.tools or ()),
    )


def _system_parts(system: str | list[ContentPart]) -> list[ContentPart]:
    parts: list[ContentPart] = []
    for part in [ContentPart(type="text", text=system)] if isinstance(system, str) else system:
        text, found = _BILLING_LINE.subn("", part.get("text", ""))
        if not found:
            parts.append(part)
        elif text:
            parts.append({**part, "text": text})
    return parts


def _messages(message: InputMessage, path: str, loaded: set[str]) -> list[dict[str, Any]]:
    """Turns a message into chat messages: one for each tool result, and then the rest.

    The names of the tools that a result refers to are added to `loaded`.
    """
    role, blocks = message["role"], message["content"]
    if isinstance(blocks, str):
        return [{"role": role, "content": blocks}]
    texts, thoughts, calls, results = [], [], [], []
    for index, block in enumerate(blocks):
        place, kind = f"{path}.content[{index}]", block["type"]
        if kind == "text":
            texts.append(require(block, place, "text"))
        elif kind == "image" and role == "user":
            texts.append(_image(block, place))
        elif kind == "thinking" and role == "assistant":
            _, _, hidden = (block.get("signature") or "").partition(_HIDDEN_THOUGHT)
            thoughts.append(require(block, place, "thinking") or hidden)
        elif kind == "tool_use" and role == "assistant":
            function = {"name": require(block, place, "name"), "arguments": block.get("input")}
            calls.append(
                {"id": require(block, place, "id"), "type": "function", "function": function}
            )
        elif kind == "tool_result" and role == "user":
            result = {"role": "tool", "tool_call_id": require(block, place, "tool_use_id")}
            failure = {"is_error": True} if block.get("is_error") else {}
            content = _result_content(block.get("content") or "", place, loaded)
            results.append({**result, "content": content, **failure})
        else:
            advice = (
                "a user has text, image and tool_result, and an assistant text, thinking and "
                "tool_use"
            )
            raise unsupported(place, kind, advice)
    if results and not texts:
        return results
    rest = {"content": texts, "reasoning": "\n".join(thoughts) or None, "tool_calls": calls}
    return [*results, {"role": role, **rest}]


def _result_content(content: str | list[ResultPart], path: str, loaded: set[str]) -> Any:
    if isinstance(content, str):
        return content
    parts: list[Any] = list(content)
    for index, part in enumerate(content):
        if part["type"] == "image":
            parts[index] = _image(part, f"{path}.content[{index}]")
        elif part["type"] == "tool_reference":
            loaded.add(name := require(part, f"{path}.content[{index}]", "tool_name"))
            parts[index] = {"type": "text", "text": f"The tool {name} can now be called."}
    return parts


def _image(block: InputBlock | ResultPart, path: str) -> dict[str, Any]:
    source, place = require(block, path, "source"), f"{path}.source"
    match kind := source["type"] if isinstance(source, dict) else None:
        case "base64":
            return image_part("data:;base64," + require(source, place, "data"), path)
        case "url":
            return image_part(require(source, place, "url"), path)
    raise unsupported(place, kind, "only base64 and url are supported")


class MessageGeneration(BlocksGeneration):
    __slots__ = ()
    request: MessagesRequest
    reply_type, id_prefix = MessageReply, "msg_"

    def closing_chunks(self, error: ApiError | None = None) -> list[Chunk]:
        return [structs.asdict(error_reply(error))] if error else []

    def _opening_chunks(self) -> list[Chunk]:
        return [{"type": "message_start", "message": self._reply()}]

    def _chunks(self, index: int, output: Output) -> list[Chunk]:
        """Returns the output's chunks, or else a ping, as while a call is held back."""
        return super()._chunks(index, output) or [{"type": "ping"}]

    def _event_chunks(self, event: Event) -> list[Chunk]:
        block = event.block
        match event.kind:
            case "delta":
                kind, key = _DELTAS[block.kind]
                return [] if self._hides(block) else [_delta(block, kind, key, event.delta)]
            case "open":
                opened = self._content_block(block)
                return [
                    {"type": "content_block_start", "index": block.index, "content_block": opened}
                ]
            case "close":
                stop = {"type": "content_block_stop", "index": block.index}
                if not self._hides(block):
                    return [stop]
                signature = self._content_block(block)["signature"]
                return [_delta(block, "signature_delta", "signature", signature), stop]
            case "end":
                reply = self._reply()
                delta = {"stop_reason": reply.stop_reason, "stop_sequence": reply.stop_sequence}
                ours = {"token_ids": reply.token_ids, "spans": reply.spans}
                ours = {name: value for name, value in ours.items() if value is not UNSET}
                return [
                    {"type": "message_delta", "delta": delta, "usage": reply.usage, **ours},
                    {"type": "message_stop"},
                ]

    def _reply(self) -> MessageReply:
        stop = self._answer.last and self._answer.last.stop_reason
        return MessageReply(
            **self._fields_so_far(),
            content=list(map(self._content_block, self._answer.blocks)),
            stop_reason=self._stop_reason(),
            stop_sequence=stop if isinstance(stop, str) else None,
            usage=MessageUsage(len(self.states[0].prompt_token_ids), len(self._token_ids)),
        )

    def _stop_reason(self) -> StopReason | None:
        answer = self._answer
        if answer.last is None:
            return None
        if answer.was_cut:
            has_all = len(self._token_ids) == self.request.max_tokens
            return "max_tokens" if has_all else "model_context_window_exceeded"
        if isinstance(answer.last.stop_reason, str):
            return "stop_sequence"
        return "tool_use" if answer.has_whole_call else "end_turn"

    def _hides(self, block: Block) -> bool:
        thinking = self.request.thinking if block.kind == "thought" else None
        return thinking is not None and thinking.display == "omitted"

    def _content_block(self, block: Block) -> dict[str, Any]:
        if self._hides(block) and block.deltas:
            return {"type": "thinking", "thinking": "", "signature": _HIDDEN_THOUGHT + block.text}
        if block.kind == "thought":
            return {"type": "thinking", "thinking": block.text, "signature": ""}
        if block.kind == "text":
            return {"type": "text", "text": block.text}
        call = {"id": self._block_call_id(block), "name": block.name}
        return {"type": "tool_use", **call, "input": block.arguments or {}}  # or still to come


def _delta(block: Block, kind: str, key: str, text: str) -> Chunk:
    return {"type": "content_block_delta", "index": block.index, "delta": {"type": kind, key: text}}
