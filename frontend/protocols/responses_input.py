"""The items of a Responses request's `input`, as the messages that templates take."""

from collections.abc import Sequence
from typing import Any, TypedDict

from samebit.frontend.api.errors import RequestError
from samebit.frontend.chat.conversation import ContentPart
from samebit.frontend.chat.image_parts import image_part, read_part
from samebit.frontend.protocols.blocks import unsupported
from samebit.frontend.protocols.bodies import require
from samebit.frontend.protocols.responses_tools import SEARCH, ResponsesTool, Toolbox, function_name


class InputItem(TypedDict, total=False):
    type: str | None  # None: message
    role: str
    content: str | list[ContentPart] | None
    summary: list[ContentPart] | None
    encrypted_content: str | None
    call_id: str
    name: str | None
    namespace: str | None
    arguments: str | dict[str, Any]  # a tool search has them parsed
    input: str  # of a custom tool's call
    output: str | list[ContentPart]
    tools: list[ResponsesTool]


def read_items(items: Sequence[InputItem], toolbox: Toolbox) -> list[dict[str, Any]]:
    """The items of one reply, from its reasoning to its calls, become one message.

    Tools that the items bring are loaded into `toolbox`.
    """
    messages: list[dict[str, Any]] = []

    def reply(*, joins_text: bool) -> dict[str, Any]:
        last = messages[-1] if messages else {}
        if last.get("role") != "assistant" or (
            last["content"] and not joins_text and "tool_calls" not in last
        ):
            messages.append({"role": "assistant", "content": []})
        return messages[-1]

    def add_result(content: Any) -> None:
        call_id = require(item, path, "call_id")
        messages.append({"role": "tool", "tool_call_id": call_id, "content": content})

    for index, item in enumerate(items):
        path = f"input[{index}]"
        match kind := item.get("type") or "message":
            case "message":
                role, content = require(item, path, "role"), require(item, path, "content")
                if role == "assistant":
                    parts = [content] if isinstance(content, str) else content
                    reply(joins_text=False)["content"] += parts
                else:
                    messages.append({"role": role, "content": _placed(content, f"{path}.content")})
            case "reasoning":
                reply(joins_text=False).setdefault("reasoning", []).append(_thought(item, path))
            case "function_call" | "custom_tool_call" | "tool_search_call":
                reply(joins_text=True).setdefault("tool_calls", []).append(_call(item, path))
            case "function_call_output" | "custom_tool_call_output":
                add_result(_placed(require(item, path, "output"), f"{path}.output"))
            case "tool_search_output":
                add_result(toolbox.load(require(item, path, "tools"), f"{path}.tools"))
            case "additional_tools":
                toolbox.load(require(item, path, "tools"), f"{path}.tools")
            case _:
                advice = "only messages, reasoning, and a client's tools and calls are supported"
                raise unsupported(path, kind, advice)
    for message in messages:
        if "reasoning" in message:
            message["reasoning"] = "\n".join(filter(None, message["reasoning"]))
    return messages


def _placed(content: str | list[ContentPart], path: str) -> Any:
    """Gives each image its place in `input`, which is not its place among the messages."""
    if isinstance(content, str):
        return content
    return [
        image_part(*read_part(part, f"{path}[{index}]")) if part["type"] == "input_image" else part
        for index, part in enumerate(content)
    ]


def _thought(item: InputItem, path: str) -> str:
    parts = item.get("content") or item.get("summary") or ""
    if not parts and item.get("encrypted_content"):
        raise RequestError(f"{path} holds only encrypted reasoning; remove it", path)
    return parts if isinstance(parts, str) else "\n".join(part.get("text", "") for part in parts)


def _call(item: InputItem, path: str) -> dict[str, Any]:
    name = SEARCH if item["type"] == "tool_search_call" else require(item, path, "name")
    if item["type"] == "custom_tool_call":
        arguments = {"input": require(item, path, "input")}
    else:
        arguments = require(item, path, "arguments")
    function = {"name": function_name(name, item.get("namespace")), "arguments": arguments}
    return {"id": require(item, path, "call_id"), "type": "function", "function": function}
