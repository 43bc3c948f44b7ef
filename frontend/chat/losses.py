"""The one test that all that was sent reaches the prompt.

A mark goes into each part of a conversation, the template writes it, and the marks are looked for.
"""

import re
import secrets
from collections.abc import Mapping
from typing import Any, NamedTuple

from samebit.frontend.api.errors import RequestError
from samebit.frontend.chat.messages import Message, speaker_of

_MARK_NUMBER = re.compile(r"(\d+)_")
_ADVICE = "give a chat template that writes them, or put them in a message"


class _Part(NamedTuple):
    field: str
    place: int  # in that field
    detail: str | None = None  # a document's key that is not its body, such as a title


class Marks:
    def __init__(self) -> None:
        self._prefix = f"{secrets.randbelow(10**12):012}"
        self._parts: list[_Part] = []  # by the number of the mark

    def in_message(self, message: Message, index: int) -> Message:
        """Thoughts get no mark, as models are trained without those of earlier turns."""
        marked = dict(message)
        if message["content"] or "tool_calls" not in message:
            marked["content"] = self._around(message["content"], "messages", index)
        if speaker := speaker_of(message):
            marked["name"] = speaker + self._new("messages", index)
        if "tool_calls" in message:
            marked["tool_calls"] = [self._in_call(call, index) for call in message["tool_calls"]]
        return marked

    def in_tool(self, tool: Any, index: int) -> Any:
        if not isinstance(tool, Mapping):  # a Python function, which transformers describes
            parameters = {"type": "object", "properties": {}}
            tool = {"type": "function", "function": {"description": "", "parameters": parameters}}
        name = {"name": self._new("tools", index)}
        if isinstance(tool.get("function"), Mapping):
            return {**tool, "function": {**tool["function"], **name}}
        return {**tool, **name}

    def in_document(self, document: Any, index: int) -> Any:
        if (body := _body_key(document)) is None:
            return document
        marked = {**document, body: self._around(document[body], "documents", index)}
        for key, value in document.items():
            if key != body and value and isinstance(value, str):
                marked[key] = value + self._new("documents", index, key)
        return marked

    def check(self, prompt: str) -> dict[int, list[str]]:
        """Raises for a part whose mark is not in the prompt, unless it is a document's detail.

        Returns the keys of the lost details, by document.
        """
        # A pattern with the prefix in it would be compiled anew for each chat.
        marks = map(_MARK_NUMBER.match, prompt.split(self._prefix)[1:])
        found = {int(mark[1]) for mark in marks if mark}
        lost = [part for number, part in enumerate(self._parts) if number not in found]
        details: dict[int, list[str]] = {}
        for field, place, detail in lost:
            if detail is not None:
                details.setdefault(place, []).append(detail)
            elif field != "messages":
                message = f"the chat template does not write {field}[{place}]; {_ADVICE}"
                raise RequestError(message, field)
        if dropped := [part.place for part in lost if part.field == "messages"]:
            message = f"the chat template would drop messages[{dropped[0]}]"
            advice = "give it a role that the template knows, or give another template"
            raise RequestError(f"{message}; {advice}", "messages")
        return details

    def _in_call(self, call: Any, index: int) -> Any:
        if not isinstance(call, Mapping) or not isinstance(call.get("function"), Mapping):
            return call
        function = {**call["function"], "name": self._new("messages", index)}
        if arguments := function["arguments"]:
            mark = self._new("messages", index)
            if isinstance(arguments, Mapping):
                function["arguments"] = {**arguments, mark: mark}
            elif isinstance(arguments, str):
                function["arguments"] = arguments + mark
            else:
                function["arguments"] = [mark]
        return {**call, "function": function}

    def _around(self, text: str, field: str, index: int) -> str:
        """Either end counts, as a template may keep only what follows a thought."""
        mark = self._new(field, index)
        return f"{mark}{text} {mark}"

    def _new(self, field: str, index: int, detail: str | None = None) -> str:
        self._parts.append(_Part(field, index, detail))
        return f"{self._prefix}{len(self._parts) - 1}_"


def with_details_in_body(document: Any, keys: list[str]) -> Any:
    """Returns a document whose body opens with a line for each of these keys."""
    if not keys:
        return document
    body, lines = _body_key(document), [f"{key}: {document[key]}\n" for key in keys]
    return {**document, body: "".join(lines) + document[body]}


def _body_key(document: Any) -> str | None:
    """Templates name a document's keys differently, so its longest text counts as its body."""
    items = document.items() if isinstance(document, Mapping) else ()
    lengths = {key: len(value) for key, value in items if isinstance(value, str)}
    return "text" if "text" in lengths else max(lengths, key=lengths.__getitem__, default=None)
