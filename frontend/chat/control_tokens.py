"""Keeps the caller's text literal, so that only the template writes control tokens.

While the template runs, a number stands in for each control token that the caller's text spells.
The spelling is then put back, and its place is noted as a literal span for the tokenizer.
"""

import hashlib
import re
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

from samebit.frontend.api.errors import RequestError
from samebit.frontend.api.prompts import ChatPrompt
from samebit.frontend.chat.adaptations import RESULT_TAGS
from samebit.frontend.chat.formats import find_format
from samebit.frontend.chat.image_parts import IMAGE_MARK
from samebit.frontend.chat.messages import REASONING_KEYS, Arguments, Message, plain_messages
from samebit.frontend.chat.template import render_chat, template_source
from samebit.frontend.model.literal_text import Span
from samebit.frontend.model.tokenizer import Codec

# A template can build these from a role's name, and some tokenizers do not flag them as special.
_BETWEEN_BARS = re.compile(r"<[|｜].*[|｜]>")
_ROLES_WITH_MARKERS = ("system", "developer", "assistant")
# Digits pass through a template's filters unchanged. With one 9, no two marks can overlap.
_FIRST_MARK = "918273645001"
_INDEX_DIGITS = 6


class WrittenChat(NamedTuple):
    text: str
    literal_spans: list[Span]
    image_marks: list[str]  # in the order of the text


def write_chat(codec: Codec, chat: ChatPrompt, image_marker: str = "") -> WrittenChat:
    """Returns the prompt, and the places where it only spells a control token.

    `image_marker` is the token that the template writes for an image.
    """
    try:
        chat = replace(chat, messages=plain_messages(chat.messages))
        stand_ins = _StandIns(codec, chat, _FIRST_MARK)
        hidden = stand_ins.hide()
        if stand_ins.tokens and _FIRST_MARK in (sent := ascii(chat)):
            # No text holds its own hash.
            mark = str(int.from_bytes(hashlib.sha256(sent.encode()).digest()[:12]))
            stand_ins = _StandIns(codec, chat, mark)
            hidden = stand_ins.hide()
    except RecursionError:
        raise RequestError("the conversation is nested too deeply", "messages") from None
    text = render_chat(codec.chat_tokenizer, hidden, image_marker)
    restored = stand_ins.restore(IMAGE_MARK.sub(lambda _: image_marker, text))
    return WrittenChat(*restored, IMAGE_MARK.findall(text))


class _StandIns:
    def __init__(self, codec: Codec, chat: ChatPrompt, mark: str) -> None:
        self._codec = codec
        self._chat = chat
        self._mark = mark
        self._tags = codec.literal.tags
        self._written_as: dict[tuple[str, bool], str] = {}
        self.tokens: dict[str, str] = {}  # those that are hidden, by their stand-ins

    def hide(self) -> ChatPrompt:
        chat = self._chat
        messages = [self._hide_in_message(dict(message)) for message in chat.messages]
        if chat.continue_final_message and messages[-1]["role"] == "assistant":
            messages[-1] = dict(chat.messages[-1])  # it is the start of the model's own output
        variables = chat.chat_template_kwargs
        if isinstance(variables, Mapping) and "documents" in variables:
            variables = {**variables, "documents": self._hide(variables["documents"])}
        tools = self._hide(chat.tools)
        return replace(chat, messages=messages, tools=tools, chat_template_kwargs=variables)

    def restore(self, text: str) -> tuple[str, list[Span]]:
        if not self.tokens:
            return text, []
        parts = re.split(f"({self._mark}[0-9]{{{_INDEX_DIGITS}}})", text)
        spans, position = [], 0
        for place in range(1, len(parts), 2):
            # A template can cut a stand-in short, or join two texts into what looks like one.
            parts[place] = token = self.tokens.get(parts[place], parts[place])
            start = position + len(parts[place - 1])
            spans.append((start, position := start + len(token)))
        return "".join(parts), spans

    def _hide_in_message(self, message: Message) -> Message:
        own_words = ("content", *REASONING_KEYS) if message["role"] in _ROLES_WITH_MARKERS else ()
        return {self._hide(k): self._hide(value, k in own_words) for k, value in message.items()}

    def _hide(self, value: Any, keeps_markers: bool = False) -> Any:
        if isinstance(value, str):
            return self._tags.sub(lambda tag: self._stand_in(tag[0], keeps_markers), value)
        if isinstance(value, list | tuple):
            items = [self._hide(item) for item in value]
            return items if isinstance(value, list) else tuple(items)
        if isinstance(value, Mapping):
            hidden = {self._hide(key): self._hide(item) for key, item in value.items()}
            if isinstance(value, Arguments):
                return Arguments(hidden, self._hide(value.sent))
            return hidden
        return value

    def _stand_in(self, tag: str, keeps_markers: bool) -> str:
        if (tag, keeps_markers) not in self._written_as:
            written = tag
            if self._is_literal(tag, keeps_markers):
                written = f"{self._mark}{len(self.tokens):0{_INDEX_DIGITS}}"
                self.tokens[written] = tag
            self._written_as[tag, keeps_markers] = written
        return self._written_as[tag, keeps_markers]

    def _is_literal(self, tag: str, keeps_markers: bool) -> bool:
        """Returns whether to hide this tag. Unknown ones, such as HTML's, need no hiding."""
        if tag in self._thought_and_call_markers:
            return not keeps_markers
        if self._codec.backend.token_to_id(tag) in self._codec.special_ids:
            return True
        if _BETWEEN_BARS.fullmatch(tag):
            return True
        listed = getattr(self._codec.chat_tokenizer, "chat_control_tokens", None) or ()
        return not keeps_markers and (tag in self._source or tag in (*listed, *RESULT_TAGS))

    @cached_property
    def _source(self) -> str:
        return template_source(self._codec.chat_tokenizer, self._chat)

    @cached_property
    def _thought_and_call_markers(self) -> str:
        """The markers of thoughts and calls, in one string to search in."""
        format_ = find_format(self._source, set(self._codec.added_tokens.values()))
        return f"{format_.thought.opener} {format_.thought.closer} {format_.calls}"
