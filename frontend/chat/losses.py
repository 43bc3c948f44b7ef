"""The one test that all that was sent reaches the prompt.

A mark goes into each part of a conversation, the template writes it, and the marks are looked for.
"""

import re
import secrets
from collections.abc import Mapping
from typing import Any

from samebit.frontend.api.errors import RequestError
from samebit.frontend.chat.messages import Message

_ADVICE = "give a chat template that writes them, or put them in a message"


class Marks:
    def __init__(self) -> None:
        self._prefix = f"{secrets.randbelow(10**12):012}"
        self._parts: list[tuple[str, int]] = []  # each mark's field, and its index in that field

    def in_message(self, message: Message, index: int) -> Message:
        """Thoughts get no mark, as models are trained without those of earlier turns."""
        marked = dict(message)
        if message["content"] or "tool_calls" not in message:
            marked["content"] = self._around(message["content"], "messages", index)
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
        """Templates name a document's keys differently, so its longest text counts as its body."""
        items = document.items() if isinstance(document, Mapping) else ()
        if not (texts := {key: value for key, value in items if isinstance(value, str)}):
            return document
        key = "text" if "text" in texts else max(texts, key=lambda key: len(texts[key]))
        return {**document, key: self._around(texts[key], "documents", index)}

    def check(self, prompt: str) -> None:
        """Raises for a part whose mark is not in the prompt."""
        found = set(map(int, re.findall(rf"{self._prefix}(\d+)_", prompt)))
        lost = [part for number, part in enumerate(self._parts) if number not in found]
        for field, index in lost:
            if field != "messages":
                message = f"the chat template does not write {field}[{index}]; {_ADVICE}"
                raise RequestError(message, field)
        if lost:
            message = f"the chat template would drop messages[{lost[0][1]}]"
            raise RequestError(f"{message}; give it a role that the template knows", "messages")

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

    def _new(self, field: str, index: int) -> str:
        self._parts.append((field, index))
        return f"{self._prefix}{len(self._parts) - 1}_"
