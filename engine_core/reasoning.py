"""Leaves a model's reasoning free, up to a budget, and applies a grammar to what follows it.

Markers are found in the spelling of the tokens, which has a character for each byte. So `</think>`
ends a thought in whichever tokens it is written, as it does for whoever reads the text. Only the
token `<think>` opens one, or a model that began its answer with `<` would be forced to think.
"""

import copy
import re
from collections.abc import Iterable
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, Self

from samebit.engine_core.grammar import GrammarMatcher, Matcher
from samebit.engine_core.protocol import ThinkingBudget
from samebit.engine_core.thought import ThoughtTracker

if TYPE_CHECKING:
    from llguidance import LLTokenizer

_GAP = "\n\n"  # as much of it as the model likes may stand between a thought and the answer


class Spellings:
    """One tokenizer's tokens, and masks over them as integers. Each is built on first use."""

    def __init__(self, tokenizer: "LLTokenizer", *, by_name: bool = False) -> None:
        """A special token is spelled `by_name`, or else as one character that no text has."""
        self._tokenizer = tokenizer
        self._by_name = by_name
        self.mask_bytes = (tokenizer.vocab_size // 32 + 1) * 4
        # Each looks at the whole vocabulary, and a model has few markers.
        self.in_thought = lru_cache(256)(self._in_thought)
        self.continuing = lru_cache(256)(self._continuing)
        self.within = lru_cache(len(_GAP))(self._within)
        self.of_marker = lru_cache(256)(self._of_marker)
        self.longest_start = lru_cache(256)(self._longest_start)

    @cached_property
    def any_token(self) -> bytes:
        return ((1 << self._tokenizer.vocab_size) - 1).to_bytes(self.mask_bytes, "little")

    @cached_property
    def of_token(self) -> list[str]:
        return list(map(self._spell, range(self._tokenizer.vocab_size)))

    def _spell(self, token: int) -> str:
        text = self._tokenizer.decode_bytes([token]).decode("latin-1")
        # llguidance takes the byte 0xFF for a special token without a name.
        if self._tokenizer.is_special_token(token) and not (self._by_name and text):
            return chr(256 + token)
        return text

    def _of_marker(self, marker: str) -> str:
        text = marker.encode().decode("latin-1")
        names = {
            name: self.of_token[token]
            for token in filter(self._tokenizer.is_special_token, range(len(self.of_token)))
            if (name := self._tokenizer.decode_bytes([token]).decode("latin-1")) and name in text
        }
        longest_first = "|".join(map(re.escape, sorted(names, key=len, reverse=True)))
        return re.sub(longest_first, lambda match: names[match[0]], text) if names else text

    def _longest_start(self, rest: str) -> int:
        """Returns the token that writes the most of a marker's `rest`."""
        fitting = (token for token, text in enumerate(self.of_token) if rest.startswith(text))
        return max(fitting, key=lambda token: len(self.of_token[token]))

    def _in_thought(self, end: str, begun: str) -> int:
        """Returns the mask inside a thought: no EOS, and no token that runs on past `end`."""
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
    """Applies a grammar after a thought, which `start` may open or else is open already."""

    def __init__(
        self,
        grammar: GrammarMatcher,
        spellings: Spellings,
        thought_spellings: Spellings,  # those in which `end` is found
        start: str | None,
        end: str,
    ) -> None:
        self._grammar = grammar  # stays at its beginning
        self._spellings = spellings
        self._thought_spellings = thought_spellings
        self._end = thought_spellings.of_marker(end)
        # What is left to write of `start`, while the output could still be opening a thought.
        self._opening = self._start = "" if start is None else spellings.of_marker(start)
        # Inside a thought: as much of `end` as has just been written.
        self._closing = "" if start is None else None
        self._gap = ""  # what is left of it, just after a thought
        self._answer = None if start is None else grammar.copy()

    def mask(self) -> bytes:
        spellings = self._spellings
        if self._closing is not None:
            bits = self._thought_spellings.in_thought(self._end, self._closing)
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
            self._think(self._closing + self._thought_spellings.of_token[token])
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
        """Consumes a part of `start`. It may begin an answer too, so both stay possible."""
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


class BudgetMatcher:
    """Forces a thought's end once its budget is spent, and otherwise follows `inner`."""

    def __init__(self, inner: Matcher | None, spellings: Spellings, budget: ThinkingBudget) -> None:
        self._inner = inner
        self._spellings = spellings
        start = budget.start and spellings.of_marker(budget.start)
        self._thought = ThoughtTracker(start, spellings.of_marker(budget.end))
        self._num_left = budget.num_tokens

    def mask(self) -> bytes:
        spellings = self._spellings
        mask = self._inner.mask() if self._inner else spellings.any_token
        if self._num_left > 0 or self._thought.place != "inside":
            return mask
        forced = 1 << spellings.longest_start(self._thought.rest_of_end)
        # A grammar may first need the rest of a character.
        is_allowed = forced & int.from_bytes(mask, "little")
        return forced.to_bytes(spellings.mask_bytes, "little") if is_allowed else mask

    def consume(self, token: int) -> None:
        self._num_left -= self._thought.place == "inside"
        self._thought.feed(self._spellings.of_token[token])
        if self._inner:
            self._inner.consume(token)

    def copy(self) -> Self:
        other = copy.copy(self)
        other._inner, other._thought = self._inner and self._inner.copy(), copy.copy(self._thought)
        return other
