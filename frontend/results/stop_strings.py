"""Finds stop strings in text that comes a token at a time.

The first token that completes any stop string ends the output. If it completes several, the one
that starts earliest wins. Only text that could still become a stop string is held back.
"""

from collections.abc import Sequence
from typing import NamedTuple

from samebit.engine_core.thought import ThoughtTracker


class _Match(NamedTuple):
    start: int  # as offsets into the text that is shown
    end: int
    string: str


class _Window:
    """The end of a text, back to the earliest place where a stop string could still begin."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self._initials = {stop[0] for stop in stops}
        self._text = ""
        # For each character and then for the end: how much shown text comes before it.
        self.offsets = [0]

    def feed(self, piece: str, shown: bool) -> _Match | None:
        """Finds the earliest stop string that ends inside this piece."""
        at, num_old = self.offsets[-1], len(self._text)
        self.offsets += range(at + 1, at + len(piece) + 1) if shown else [at] * len(piece)
        text, matches = self._text + piece, []
        for stop in self._stops:
            start = text.find(stop, max(0, num_old - len(stop) + 1))
            if start >= 0:
                matches.append(_Match(self.offsets[start], self.offsets[start + len(stop)], stop))
        keep = next((i for i in range(len(text)) if self._could_begin(text, i)), len(text))
        self._text = text[keep:]
        del self.offsets[:keep]
        return min(matches, default=None)

    def _could_begin(self, text: str, start: int) -> bool:
        if text[start] not in self._initials:
            return False
        tail = text[start:]
        return any(stop.startswith(tail) and stop != tail for stop in self._stops)


class StopFinder:
    """Finds stop strings in the text as it is shown, and with its special tokens put back."""

    def __init__(
        self, stops: Sequence[str], include_stop: bool, thought: ThoughtTracker | None = None
    ) -> None:
        """With `thought`, stop strings count only in the answer that follows it."""
        self._stops = stops
        self._include_stop = include_stop
        self._thought = thought
        self.found: str | None = None
        self._begin()

    def _begin(self) -> None:
        self._shown = _Window(self._stops)
        self._whole = _Window(self._stops)
        self._held = ""
        self._num_released = 0

    def feed(self, piece: str, *, shown: bool = True, may_stop: bool = True) -> str:
        """Returns the text that is now certain. Once `found` is set, that was the last of it."""
        if self._thought is None:
            return self._search(piece, shown, may_stop)
        passed = ""
        if count := self._thought.feed(piece):
            passed = self.flush() + piece[:count] * shown
            self._begin()
        may_stop &= self._thought.place == "answer"
        return passed + self._search(piece[count:], shown, may_stop)

    def _search(self, piece: str, shown: bool, may_stop: bool) -> str:
        matches = [self._whole.feed(piece, shown)]
        if shown:
            matches.append(self._shown.feed(piece, shown))
            self._held += piece
        if may_stop and (match := min(filter(None, matches), default=None)):
            self.found = match.string
            return self._release(match.end if self._include_stop else match.start)
        if self._include_stop:
            return self.flush()
        return self._release(min(self._shown.offsets[0], self._whole.offsets[0]))

    def flush(self) -> str:
        return self._release(self._num_released + len(self._held))

    def _release(self, end: int) -> str:
        count = end - self._num_released
        text, self._held, self._num_released = self._held[:count], self._held[count:], end
        return text
