"""A conversation in the form that templates take, and the changes that some of them need."""

import hashlib
import json
from collections.abc import Callable, Mapping
from contextlib import suppress
from itertools import groupby, takewhile
from typing import Any

from samebit.frontend.api import validation
from samebit.frontend.api.errors import RequestError

Message = dict[str, Any]
Adaptation = Callable[[list[Message]], list[Message]]

_TEXT_KEY_OF_PART = {
    "text": "text",
    "input_text": "text",
    "output_text": "text",
    "refusal": "refusal",
}
_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")  # each template reads one
_SHORT_ID_CHARS = 9


class _Arguments(dict[str, Any]):
    """Parsed arguments, which remember the text that was sent."""

    sent: str


def plain_message(message: Any, index: int) -> Message:
    """Returns a message as templates take it: content is a string, and arguments are parsed."""
    if hasattr(message, "model_dump"):
        message = message.model_dump(exclude_none=True)
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise refuse(index, "must be a dict with a role")
    plain = {key: value for key, value in message.items() if value is not None}
    content = plain.get("content")
    if content is None and plain["role"] != "assistant":
        raise refuse(index, "has no content")
    if isinstance(content, list | tuple):
        content = "\n".join(_text_of_part(part, index) for part in content)
    if not isinstance(content, str | None):
        raise refuse(index, "must have a string or a list of parts as its content")
    plain["content"] = content or ""
    # Templates test whether the key is there, not whether its list is empty.
    if calls := plain.pop("tool_calls", None):
        calls = validation.items("messages", calls, "given their tool_calls as a list")
        plain["tool_calls"] = list(map(_plain_call, calls))
    if reasoning := next((plain[key] for key in _REASONING_KEYS if plain.get(key)), None):
        plain = dict.fromkeys(_REASONING_KEYS, reasoning) | plain
    return plain


def refuse(index: int, problem: str) -> RequestError:
    return RequestError(f"messages[{index}] {problem}", "messages")


def _text_of_part(part: object, index: int) -> str:
    if isinstance(part, str):
        return part
    kind = part.get("type", "text") if isinstance(part, Mapping) else None
    if not isinstance(part, Mapping) or not isinstance(kind, str) or kind not in _TEXT_KEY_OF_PART:
        raise refuse(index, f"has a part of type {kind!r}, and only text is supported")
    text = part.get(_TEXT_KEY_OF_PART[kind])
    if not isinstance(text, str):
        raise refuse(index, f"has a {kind} part without a string")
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
        if isinstance(value, dict):
            value = _Arguments(value)
            value.sent = sent
        return value

    return _with_arguments(call.model_dump() if hasattr(call, "model_dump") else call, parsed)


def _with_arguments(call: Any, change: Callable[[Any], Any]) -> Any:
    function = call.get("function") if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping):
        return call
    return {**call, "function": {**function, "arguments": change(function.get("arguments"))}}


def _change_calls(messages: list[Message], change: Callable[[Any], Any]) -> list[Message]:
    return [
        m | {"tool_calls": list(map(change, m["tool_calls"]))} if "tool_calls" in m else m
        for m in messages
    ]


def _shorten_ids(messages: list[Message]) -> list[Message]:
    """Mistral's templates take only call ids of nine letters and digits."""

    def shortened(holder: Any, key: str) -> Any:
        given = holder.get(key) if isinstance(holder, Mapping) else None
        if not isinstance(given, str) or (len(given) == _SHORT_ID_CHARS and given.isalnum()):
            return holder
        return {**holder, key: hashlib.sha256(ascii(given).encode()).hexdigest()[:_SHORT_ID_CHARS]}

    messages = [shortened(message, "tool_call_id") for message in messages]
    return _change_calls(messages, lambda call: shortened(call, "id"))


def write_arguments_as_text(messages: list[Message]) -> list[Message]:
    """DeepSeek's templates add the arguments to a string."""

    def as_text(value: Any) -> Any:
        if isinstance(value, _Arguments):
            return value.sent
        with suppress(TypeError, ValueError, RecursionError):  # a Python value that JSON lacks
            return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        return value

    return _change_calls(messages, lambda call: _with_arguments(call, as_text))


def _wrap_odd_arguments(messages: list[Message]) -> list[Message]:
    """A template that writes arguments one by one takes nothing but an object."""

    def as_object(value: Any) -> Any:
        return value if isinstance(value, Mapping) else {"arguments": value}

    return _change_calls(messages, lambda call: _with_arguments(call, as_object))


def _make_one_call_a_turn(messages: list[Message]) -> list[Message]:
    """Llama 3's and gpt-oss's templates write one call in a message, and then its result."""
    turns: list[Message] = []
    for is_result, run in groupby(messages, lambda message: message["role"] == "tool"):
        if not is_result:
            turns += run
            continue
        results, calls = list(run), turns[-1].get("tool_calls", []) if turns else []
        if len(calls) < 2:
            turns += results
            continue
        reply = turns.pop()
        ids = [call.get("id") if isinstance(call, Mapping) else None for call in calls]
        result_of = {str(result.get("tool_call_id")): result for result in results}
        if len(results) == len(calls) and result_of.keys() == set(map(str, ids)):
            results = [result_of[str(i)] for i in ids] if len(result_of) == len(ids) else results
        for place, call in enumerate(calls):
            speaker = {"role": "assistant", "content": ""} if place else reply
            turns += [speaker | {"tool_calls": [call]}, *results[place : place + 1]]
        turns += results[len(calls) :]
    return turns


def _join_opening_instructions(messages: list[Message]) -> list[Message]:
    """Many templates take one system message, at the start."""
    opening = list(takewhile(lambda message: message["role"] in ("system", "developer"), messages))
    if len(opening) < 2:
        return messages
    text = "\n\n".join(message["content"] for message in opening)
    return [opening[0] | {"content": text}, *messages[len(opening) :]]


def _join_reasoning_to_content(messages: list[Message]) -> list[Message]:
    """Beside a call, gpt-oss's template takes one of the two, and writes it as reasoning."""

    def joined(message: Message) -> Message:
        rest = {key: value for key, value in message.items() if key not in _REASONING_KEYS}
        return rest | {"content": f"{message['thinking']}\n\n{message['content']}"}

    return [
        joined(m) if m.get("tool_calls") and m.get("thinking") and m["content"] else m
        for m in messages
    ]


def _fill_empty_replies(messages: list[Message]) -> list[Message]:
    """Mistral's newer templates refuse a reply with nothing in it, which a model can write."""
    return [
        m | {"content": " "}
        if m["role"] == "assistant" and not m["content"] and "tool_calls" not in m
        else m
        for m in messages
    ]


def _move_system_to_question(messages: list[Message]) -> list[Message]:
    """Mistral's older templates join the two, but only while the question is the last message."""
    questions = [index for index, message in enumerate(messages) if message["role"] == "user"]
    if not questions or messages[0]["role"] != "system" or messages[-1]["role"] != "tool":
        return messages
    last = questions[-1]
    joined = messages[last] | {
        "content": f"{messages[0]['content']}\n\n{messages[last]['content']}"
    }
    return [*messages[1:last], joined, *messages[last + 1 :]]


# Each is made only for a template that cannot take the conversation without it.
ADAPTATIONS: tuple[Adaptation, ...] = (
    _shorten_ids,
    _join_opening_instructions,
    _wrap_odd_arguments,
    _make_one_call_a_turn,
    _join_reasoning_to_content,
    _fill_empty_replies,
    _move_system_to_question,
    write_arguments_as_text,
)
