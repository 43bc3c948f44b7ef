"""Finding tool calls in a model's text, and the schemas that force it to write one."""

import json
import re
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple, Protocol

from samebit.frontend.server.requests import Function

_OPEN, _CLOSE = "<tool_call>", "</tool_call>"
_THINK, _END_THINK = "<think>", "</think>"
_LLAMA_MARK = "<|python_tag|>"
_BETWEEN_CALLS = re.compile(r"[\s;,]*")


class CallPiece(NamedTuple):
    name: str | None  # None: more arguments for the call before
    arguments: str


class ToolParser(Protocol):
    def feed(self, text: str, last: bool) -> tuple[str, list[CallPiece]]:
        """The content and calls that `text` settles. Their sum does not depend on the cuts."""


class NoCalls:
    def feed(self, text: str, last: bool) -> tuple[str, list[CallPiece]]:
        return text, []


class NamedCall:
    """The whole output is the arguments of one function."""

    def __init__(self, name: str) -> None:
        self._unsent_name: str | None = name

    def feed(self, text: str, last: bool) -> tuple[str, list[CallPiece]]:
        name, self._unsent_name = self._unsent_name, None
        return "", [CallPiece(name, text)] if name is not None or text else []


class WrittenCalls:
    """Calls between Hermes tags, as Qwen writes them, or as the whole output, as Llama 3 does.

    A call is held until it is whole. One that is cut short or is not JSON stays content, so no
    text is lost and a client never gets arguments that it cannot parse. So does one that the
    model only drafts while it thinks, as Qwen3 does, or the client would run it twice.
    """

    def __init__(self, names: Collection[str], *, parallel: bool) -> None:
        self._names = names
        self._parallel = parallel
        self._held = ""
        self._at_start = True
        self._is_thinking = False
        self._after_call = False
        self._num_calls = 0

    def feed(self, text: str, last: bool) -> tuple[str, list[CallPiece]]:
        self._held += text
        if self._at_start:
            head = self._held.lstrip()
            is_unclear = _LLAMA_MARK.startswith(head) or _THINK.startswith(head)
            if is_unclear or head.startswith(("{", "[", _LLAMA_MARK)):
                if not last:
                    return "", []
                calls, rest = _parse_calls(head.removeprefix(_LLAMA_MARK))
                # With no tags, only a tool's name tells a call from an answer in JSON.
                if calls and not rest and all(call.name in self._names for call in calls):
                    return "", self._allow(calls)
            self._at_start, self._is_thinking = False, head.startswith(_THINK)
        thought = self._take_thought(last) if self._is_thinking else ""
        content, calls = ("", []) if self._is_thinking else self._take_tagged(last)
        return thought + content, self._allow(calls)

    def _take_thought(self, last: bool) -> str:
        thought, tag, _ = self._held.partition(_END_THINK)
        self._is_thinking = not tag
        thought = thought + tag if tag or last else _without_partial(_END_THINK, thought)
        self._held = self._held[len(thought) :]
        return thought

    def _take_tagged(self, last: bool) -> tuple[str, list[CallPiece]]:
        """White space beside a call is layout, not content."""
        content, calls = "", []
        while True:
            if self._after_call:
                self._held = self._held.lstrip()
                self._after_call = not self._held
            before, tag, inside = self._held.partition(_OPEN)
            is_prose = inside.lstrip()[:1] not in ("", "{", "[")
            is_whole = not is_prose and (last or _CLOSE in inside)
            found, rest = _parse_calls(inside) if is_whole else ([], "")
            if found and (rest or last):
                content += before.rstrip()
                calls += found
                self._held, self._after_call = rest.removeprefix(_CLOSE), True
            elif tag and (is_prose or last):  # no call, but one may follow
                content += before + tag
                self._held = inside
            else:
                break
        certain = before if tag else _without_partial(_OPEN, before)
        settled = self._held if last else certain.rstrip()
        self._held = self._held[len(settled) :]
        return content + settled, calls

    def _allow(self, calls: list[CallPiece]) -> list[CallPiece]:
        if not self._parallel:
            calls = calls[: 1 - self._num_calls]
        self._num_calls += len(calls)
        return calls


def _without_partial(tag: str, text: str) -> str:
    start = text.rfind("<")
    return text[:start] if start >= 0 and tag.startswith(text[start:]) else text


def _parse_calls(text: str) -> tuple[list[CallPiece], str]:
    """Calls in a row or in an array, up to a closing tag or the end, and the text from there on.

    Nothing, if anything else stands among them.
    """
    values: list[Any] = []
    position = 0
    try:
        while gap := _BETWEEN_CALLS.match(text, position):
            position = gap.end()
            if position == len(text) or text.startswith(_CLOSE, position):
                break
            value, position = json.JSONDecoder().raw_decode(text, position)
            values += value if isinstance(value, list) else [value]
        return [_to_call(value) for value in values], text[position:]
    except (ValueError, RecursionError):
        return [], ""


def _to_call(value: Any) -> CallPiece:
    if isinstance(value, dict) and value.keys() <= {"type", "name", "arguments", "parameters"}:
        name, arguments = value.get("name"), value.get("arguments", value.get("parameters", {}))
        if isinstance(name, str) and isinstance(arguments, dict):
            encoded = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
            (name + encoded).encode()  # an escaped lone surrogate could not be sent
            return CallPiece(name, encoded)
    raise ValueError("not a tool call")


def arguments_schema(function: Function) -> dict[str, Any]:
    no_arguments = {"properties": {}, "additionalProperties": False}
    return {"type": "object", **(function.get("parameters") or no_arguments)}


def calls_schema(functions: Sequence[Function], *, parallel: bool) -> dict[str, Any]:
    """A JSON array of calls, in a form that `WrittenCalls` reads."""
    definitions, calls = {}, []
    for index, function in enumerate(functions):
        home = f"#/$defs/tool{index}"
        definitions[f"tool{index}"] = _move_references(arguments_schema(function), home)
        calls.append(
            {
                "type": "object",
                "properties": {"name": {"const": function["name"]}, "arguments": {"$ref": home}},
                "required": ["name", "arguments"],
                "additionalProperties": False,
            }
        )
    schema = {"$defs": definitions, "type": "array", "items": {"anyOf": calls}, "minItems": 1}
    return schema if parallel else {**schema, "maxItems": 1}


def _move_references(schema: Any, home: str) -> Any:
    """A schema's references count from its root, which now lies at `home`."""
    if isinstance(schema, list):
        return [_move_references(item, home) for item in schema]
    if not isinstance(schema, dict):
        return schema
    moved = {key: _move_references(value, home) for key, value in schema.items()}
    reference = schema.get("$ref")
    if isinstance(reference, str) and (reference == "#" or reference.startswith("#/")):
        moved["$ref"] = home + reference[1:]
    return moved
