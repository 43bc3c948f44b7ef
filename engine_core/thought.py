"""Follows a model's output into its thought and out of it, for budgets and for stop strings."""

from dataclasses import dataclass
from typing import Literal

# Harmony's output is a row of messages. Any of them can be a thought, and each has a header.
_CHANNEL, _END_OF_HEADER = "<|channel|>", "<|message|>"


@dataclass
class ThoughtTracker:
    """Tracks a thought, which `start` may open. Without `start`, it is open already."""

    start: str | None
    end: str
    # "before": the output is white space and a part of `start`. "after": the answer has not begun.
    place: Literal["before", "inside", "after", "answer"] = "before"
    _recent: str = ""  # the last characters that were written in this place

    def __post_init__(self) -> None:
        if self.start is None:
            self.place = "inside"

    @property
    def rest_of_end(self) -> str:
        """What is still to be written to close the thought."""
        sizes = range(len(self.end) - 1, -1, -1)
        return next(self.end[size:] for size in sizes if self._recent.endswith(self.end[:size]))

    def feed(self, text: str) -> int:
        """Returns where in `text` the thought and the layout after it end; 0 if it holds none."""
        count = 0
        for index, character in enumerate(text, 1):
            self._step(character)
            count = index if self.place in ("inside", "after") else count
        return count

    def _step(self, character: str) -> None:
        start, place = self.start or "", self.place
        recent = (self._recent + character)[-max(len(start), len(self.end)) :]
        has_headers = start.startswith(_CHANNEL)
        if place == "inside":
            place = "after" if recent.endswith(self.end) else place
        elif (place == "before" or has_headers) and recent.endswith(start):
            place = "inside"
        elif place == "before":
            place = place if start.startswith(recent.lstrip()) else "answer"
        elif self._recent.endswith(_END_OF_HEADER) if has_headers else not character.isspace():
            place = "answer"
        # Only a marker that is complete has been used up.
        is_used = place != self.place and place != "answer"
        self.place, self._recent = place, "" if is_used else recent
