"""A place in a text that is still being written.

A parser is a generator that yields whenever it needs more text. It decides nothing until the text
decides the question, so its result cannot depend on where the text was cut.
"""

import re
from collections.abc import Callable, Generator, Sequence
from itertools import compress
from typing import TypeVar

T = TypeVar("T")
Parsing = Generator[None, None, T]
Write = Callable[[str], object]

_SPACE = re.compile(r"\s*")


class MismatchError(Exception):
    """The text is not what the parser was looking for."""


class Cursor:
    __slots__ = ("_is_shown", "at", "has_ended", "text")

    def __init__(self) -> None:
        self.text = ""
        self.at = 0
        self.has_ended = False
        self._is_shown = bytearray()  # for each character up to the last hidden one

    def append(self, piece: str, *, shown: bool = True) -> None:
        """Adds text. Markers match text that is not `shown`, but it is never copied out."""
        # With only one reference, the string grows in place.
        text, self.text = self.text, ""
        text += piece
        self.text = text
        if not shown:
            self._is_shown += b"\1" * (len(text) - len(piece) - len(self._is_shown))
            self._is_shown += bytes(len(piece))

    def copy(self, end: int, write: Write) -> None:
        """Moves on to `end`, and writes the text on the way."""
        start, self.at = self.at, end
        text = self.text[start:end]
        if start < len(self._is_shown):
            text = "".join(compress(text, self._is_shown[start:end].ljust(len(text), b"\1")))
        if text:
            write(text)

    def peek(self) -> Parsing[str]:
        """Returns the next character, or "" at the end."""
        while self.at == len(self.text) and not self.has_ended:
            yield
        return self.text[self.at : self.at + 1]

    def sees(self, literal: str) -> Parsing[bool]:
        while not self.has_ended and self.ends_within(literal):
            yield
        return self.text.startswith(literal, self.at)

    def sees_any(self, literals: Sequence[str]) -> Parsing[str | None]:
        for literal in literals:
            if (yield from self.sees(literal)):
                return literal
        return None

    def ends_within(self, literal: str) -> bool:
        return len(self.text) - self.at < len(literal) and literal.startswith(self.text[self.at :])

    def take(self, literal: str) -> Parsing[bool]:
        if is_there := (yield from self.sees(literal)):
            self.at += len(literal)
        return is_there

    def expect(self, literal: str) -> Parsing[None]:
        if not (yield from self.take(literal)):
            raise MismatchError

    def span(self, run: re.Pattern[str]) -> Parsing[str]:
        """Takes and returns what `run` matches: any number of one class of characters."""
        start = self.at
        while match := run.match(self.text, self.at):
            self.at = match.end()
            del match  # it refers to the text
            if self.at < len(self.text) or self.has_ended:
                break
            yield
        return self.text[start : self.at]

    def skip_space(self) -> Parsing[str]:
        return self.span(_SPACE)

    def until(self, markers: Sequence[str], write: Write) -> Parsing[str | None]:
        """Writes the text before the first marker, and returns that marker without taking it."""
        initials = "".join(marker[0] for marker in markers)
        stops = re.compile(f"[{re.escape(initials)}]|\\Z" if initials else r"\Z")
        while self.at < len(self.text) or not self.has_ended:
            self.copy(next(stops.finditer(self.text, self.at)).start(), write)
            if self.at < len(self.text):
                if marker := (yield from self.sees_any(markers)):
                    return marker
                self.copy(self.at + 1, write)
            elif not self.has_ended:
                yield
        return None
