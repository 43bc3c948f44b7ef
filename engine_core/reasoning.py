"""Leaves a model's reasoning free, and applies a grammar to what follows it.

Markers are found in the spelling of the tokens: a character for each byte of an ordinary token, and
one character of its own for a special token. So text that only spells `</think>` ends no thought.
"""

import copy
import re
from collections.abc import Iterable
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, Self

from samebit.engine_core.grammar import GrammarMatcher

if TYPE_CHECKING:
    from llguidance import LLTokenizer

_GAP = "\n\n"  # as much of it as the model likes may stand between a thought and the answer


class Spellings:
    """One tokenizer's tokens, and masks over them as integers. Each is built on first use."""

    def __init__(self, tokenizer: "LLTokenizer") -> None:
        self._tokenizer = tokenizer
        self.mask_bytes = (tokenizer.vocab_size // 32 + 1) * 4
        # Each looks at the whole vocabulary, and a model has few markers.
        self.in_thought = lru_cache(256)(self._in_thought)
        self.continuing = lru_cache(256)(self._continuing)
        self.within = lru_cache(len(_GAP))(self._within)
        self.of_marker = lru_cache(256)(self._of_marker)

    @cached_property
    def of_token(self) -> list[str]:
        tokenizer = self._tokenizer
        return [
            chr(256 + token)
            if tokenizer.is_special_token(token)
            else tokenizer.decode_bytes([token]).decode("latin-1")
            for token in range(tokenizer.vocab_size)
        ]

    def _of_marker(self, marker: str) -> str:
        text = marker.encode().decode("latin-1")
        names = {
            name: self.of_token[token]
            for token in filter(self._tokenizer.is_special_token, range(len(self.of_token)))
            if (name := self._tokenizer.decode_bytes([token]).decode("latin-1")) and name in text
        }
        longest_first = "|".join(map(re.escape, sorted(names, key=len, reverse=True)))
        return re.sub(longest_first, lambda match: names[match[0]], text) if names else text

    def _in_thought(self, end: str, begun: str) -> int:
        """All tokens but EOS, and but those that would finish `end` and run on into the answer."""
        eos = set(self._tokenizer.eos_tokens)
        return self._mask(
            bool(text) and token not in eos and _GAP.startswith((begun + text).partition(end)[2])
            for token, text in enumerate(self.of_token)
        )

    def _continuing(self, rest: str) -> int:
        return self._mask(bool(text) and _continues(text, rest) for text in self.of_token)

    def _within(self, gap: str) -> int:
        return self._mask(bool(text) and gap.startswith(text) for text in self.of_token)

    @staticmethod
    def _mask(allowed: Iterable[bool]) -> int:
        return int("".join("01"[bit] for bit in allowed)[::-1], 2)


def _continues(text: str, rest: str) -> bool:
    """Whether a token writes more of a marker's `rest`, or all of it and then only whitespace."""
    return rest.startswith(text) or (text.startswith(rest) and text[len(rest) :].isspace())


class ReasoningMatcher:
    """Without `start`, the output begins inside a thought. With it, the output may open one."""

    def __init__(
        self, grammar: GrammarMatcher, spellings: Spellings, start: str | None, end: str
    ) -> None:
        self._grammar = grammar  # stays at its beginning
        self._spellings = spellings
        self._end = spellings.of_marker(end)
        # What is left to write of `start`, while the output could still be opening a thought.
        self._opening = self._start = "" if start is None else spellings.of_marker(start)
        # Inside a thought: as much of `end` as has just been written.
        self._closing = "" if start is None else None
        self._gap = ""  # what is left of it, just after a thought
        self._answer = None if start is None else grammar.copy()

    def mask(self) -> bytes:
        spellings = self._spellings
        if self._closing is not None:
            bits = spellings.in_thought(self._end, self._closing)
        elif self._answer is None:
            bits = spellings.continuing(self._opening)
        elif self._opening or self._gap:
            bits = int.from_bytes(self._answer.mask(), "little")
            bits |= (
                spellings.within(self._gap) if self._gap else spellings.continuing(self._opening)
            )
        else:
            return self._answer.mask()
        return bits.to_bytes(spellings.mask_bytes, "little")

    def consume(self, token: int) -> None:
        text = self._spellings.of_token[token]
        if self._closing is not None:
            self._think(self._closing + text)
        elif self._opening and _continues(text, self._opening):
            self._open(token, text)
        elif self._gap and self._gap.startswith(text):
            self._gap = self._gap[len(text) :]
        else:
            assert self._answer is not None
            self._gap = ""
            # Some models write a line break first, where the grammar lets them.
            if not (self._opening == self._start and text.isspace()):
                self._opening = ""
            self._answer.consume(token)

    def copy(self) -> Self:
        other = copy.copy(self)
        other._answer = self._answer and self._answer.copy()
        return other

    def _open(self, token: int, text: str) -> None:
        """The first characters of `start` may begin an answer as well, so both stay possible."""
        self._opening = self._opening[len(text) :]
        if not self._opening:
            self._closing, self._answer = "", None
        elif self._answer is not None and self._answer.allows(token):
            self._answer.consume(token)
        else:
            self._answer = None

    def _think(self, text: str) -> None:
        _, has_ended, after = text.partition(self._end)
        if has_ended:
            self._closing, self._gap, self._answer = None, _GAP[len(after) :], self._grammar.copy()
        else:
            suffixes = (text[start:] for start in range(len(text) + 1))
            self._closing = next(filter(self._end.startswith, suffixes))
