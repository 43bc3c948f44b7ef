"""Puts messages into the form that templates take."""

import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from samebit.frontend.api import validation
from samebit.frontend.api.errors import RequestError
from samebit.frontend.chat.image_parts import IMAGE_PARTS, mark_of

Message = dict[str, Any]

_TEXT_KEY_OF_PART = {
    "text": "text",
    "input_text": "text",
    "output_text": "text",
    "refusal": "refusal",
}
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")  # each template reads one


class Arguments(dict[str, Any]):
    """Parsed arguments, which remember the text that was sent."""

    def __init__(self, values: Mapping[str, Any], sent: str) -> None:
        super().__init__(values)
        self.sent = sent


def plain_messages(messages: object) -> list[Message]:
    given = validation.items("messages", messages, "a list of messages")
    if not given:
        raise RequestError("messages must hold at least one message", "messages")
    return [plain_message(message, index) for index, message in enumerate(given)]


def plain_message(message: Any, index: int) -> Message:
    """Returns a message as templates take it: content is a string, and arguments are parsed."""
    if hasattr(message, "model_dump"):
        message = message.model_dump(exclude_none=True)
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise _refuse(index, "must be a dict with a role")
    plain = {key: value for key, value in message.items() if value is not None}
    content = plain.get("content")
    if content is None and plain["role"] != "assistant":
        raise _refuse(index, "has no content")
    if isinstance(content, list | tuple):
        content = _joined(content, index)
    if not isinstance(content, str | None):
        raise _refuse(index, "must have a string or a list of parts as its content")
    if not isinstance(refusal := plain.pop("refusal", ""), str):
        raise _refuse(index, "must have a string as its refusal")
    plain["content"] = "\n".join(filter(None, (content, refusal)))
    if "function_call" in plain and not plain.get("tool_calls"):  # OpenAI's older form of a call
        plain["tool_calls"] = [{"type": "function", "function": plain.pop("function_call")}]
    # Templates test whether the key is there, not whether its list is empty.
    if calls := plain.pop("tool_calls", None):
        calls = validation.items("messages", calls, "given their tool_calls as a list")
        plain["tool_calls"] = list(map(_plain_call, calls))
    if reasoning := next((plain[key] for key in REASONING_KEYS if plain.get(key)), None):
        plain = dict.fromkeys(REASONING_KEYS, reasoning) | plain
    return plain


def speaker_of(message: Message) -> str:
    """Returns the name of whoever says a message's text, or "" if it has no text or no name.

    The name of a tool's result does not count, as it only repeats that of the call.
    """
    name, is_result = message.get("name"), message["role"] in ("tool", "function")
    return name if isinstance(name, str) and message["content"] and not is_result else ""


def _refuse(index: int, problem: str) -> RequestError:
    return RequestError(f"messages[{index}] {problem}", "messages")


def _joined(parts: Sequence[object], index: int) -> str:
    """Puts a line break between two texts, and a mark for each image."""
    joined, follows_text = [], False
    for place, part in enumerate(parts):
        is_image = isinstance(part, Mapping) and part.get("type") in IMAGE_PARTS
        own = mark_of(index, place) if is_image else _text_of_part(part, index)
        joined.append("\n" * (follows_text and not is_image) + own)
        follows_text = not is_image
    return "".join(joined)


def _text_of_part(part: object, index: int) -> str:
    if isinstance(part, str):
        return part
    kind = part.get("type", "text") if isinstance(part, Mapping) else None
    if not isinstance(part, Mapping) or not isinstance(kind, str) or kind not in _TEXT_KEY_OF_PART:
        known = "only text and images are supported: no audio, video or files"
        raise _refuse(index, f"has a part of type {kind!r:.80}, and {known}")
    text = part.get(_TEXT_KEY_OF_PART[kind])
    if not isinstance(text, str):
        raise _refuse(index, f"has a {kind} part without a string")
    return text


def _plain_call(call: Any) -> Any:
    """Arguments that are not JSON, such as those of a call that was cut short, stay text."""

    def parsed(sent: Any) -> Any:
        if not sent or not isinstance(sent, str):
            return sent or {}
        try:
            value = json.loads(sent)
        except (ValueError, RecursionError):
            return sent
        return Arguments(value, sent) if isinstance(value, dict) else value

    return with_arguments(call.model_dump() if hasattr(call, "model_dump") else call, parsed)


def with_arguments(call: Any, change: Callable[[Any], Any]) -> Any:
    function = call.get("function") if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping):
        return call
    return {**call, "function": {**function, "arguments": change(function.get("arguments"))}}
