"""Harmony, gpt-oss's format: the output is a row of messages, and a header says what each one is.

    <|start|>assistant to=RECIPIENT <|channel|>CHANNEL to=RECIPIENT <|constrain|>TYPE <|message|>

Any field may be missing, and the recipient stands in either place. The reader takes the fields in
any order. The grammar allows the orders that the model writes, all of which the reader takes.
"""

import json
import re
from collections.abc import Mapping
from typing import Literal, NamedTuple

from samebit.frontend.api.params import StructuredOutputsParams
from samebit.frontend.chat.formats import HARMONY_THOUGHT
from samebit.frontend.chat.grammar import CallGrammar
from samebit.frontend.chat.schemas import Schema
from samebit.frontend.structured_outputs import as_lark_rule

START, CHANNEL, CONSTRAIN, MESSAGE, END, CALL = HARMONY_THOUGHT.layout
FUNCTIONS = "functions."  # before the name of a caller's tool

_HEADER = re.compile(r"[\w\s.:/=<|>-]*")
_CHANNEL = re.compile(re.escape(CHANNEL) + r"\s*(\w+)")
_RECIPIENT = re.compile(r"to=([\w.:/-]+)")

Place = Literal["header", "thought", "text"]  # where the prompt leaves the model


class Header(NamedTuple):
    channel: str
    recipient: str  # empty unless the message is for a tool


def parse_header(text: str) -> Header | None:
    """Parses a header. The last channel counts, as gpt-oss-20b may write a stray one first."""
    if not _HEADER.fullmatch(text):
        return None
    channels = _CHANNEL.findall(text) or [""]
    recipients = [name for name in _RECIPIENT.findall(text) if name not in ("assistant", "user")]
    return Header(channels[-1].lower(), recipients[-1] if recipients else "")


class HarmonyGrammar(CallGrammar):
    def __init__(self, arguments: Mapping[str, Schema], tokens: Mapping[str, int]) -> None:
        super().__init__((), HARMONY_THOUGHT.layout, arguments, tokens, parallel=False)

    def messages(
        self,
        answer: StructuredOutputsParams | Literal["text"] | None,
        place: Place = "header",
        *,
        thinks: bool = True,
    ) -> str:
        """Returns the grammar of thoughts and then one call, or the `answer` if one is allowed."""
        markers = " | ".join(map(json.dumps, HARMONY_THOUGHT.layout))
        text = self._rule(f"TEXT & ~(TEXT? ({markers}) TEXT?)", kind="LEXEME")
        body = self._up_to(END, text)
        # Commentary is shown as text, so it may stand only before an answer that is free.
        earlier = '("analysis" | "commentary")' if answer == "text" else '"analysis"'
        before = f"({self._header(earlier)} {body})*" if thinks else ""
        lasts = [self._call_of(name) for name in self._arguments]
        content = None
        if answer is not None:
            content = f"{text}?" if answer == "text" else self._rule(as_lark_rule(answer))
            channel = '("final" | "commentary")'
            lasts.append(f"{self._header(channel)} {content} {self._literal(END)}?")
        rest = f"{before} {self._any_of(lasts)}"
        if place == "text" and content:
            return self._grammar([content, f"{body} {rest}"] if answer == "text" else [content])
        return self._grammar([rest if place == "header" or not thinks else f"{body} {rest}"])

    def _call_of(self, name: str) -> str:
        recipient = json.dumps(f" to={FUNCTIONS}{name}", ensure_ascii=False)
        channel = '("commentary" | "analysis")'
        headers = [self._header(channel, recipient), self._header(f"{channel} {recipient}")]
        arguments = self._json(self._arguments[name])
        return f"{self._any_of(headers)} SPACE? {arguments} {self._literal(CALL)}?"

    def _header(self, channel: str, recipient: str = "") -> str:
        """Returns a header's rule from two pieces of Lark. Text between tokens is one lexeme."""

        def lexeme(body: str) -> str:
            return self._rule(body, kind="LEXEME")

        start, opener, constrain, message = map(self._literal, (START, CHANNEL, CONSTRAIN, MESSAGE))
        role, kind = lexeme(f'"assistant" {recipient}'), "/[A-Za-z0-9_-]{1,16}/"
        lead = f"({start} {role} | {lexeme(recipient)})" if recipient else f"({start} {role})?"
        stray = lexeme('"commentary" " to=assistant"?')
        plain, spaced = lexeme(f'{channel} (" " {kind})?'), lexeme(f'{channel} " "?')
        fields = f"({plain} | {spaced} {constrain} {lexeme(kind)})"
        return self._rule(f"{lead} ({opener} {stray})? {opener} {fields} {message}")
