"""The order in which sequences are served."""

from bisect import bisect_left, insort
from collections import OrderedDict
from collections.abc import Iterator

from samebit.engine_core.sequence import Sequence


class PriorityQueue:
    """Sequences by priority, the lowest number first, and in order of arrival within each."""

    def __init__(self) -> None:
        self._by_id: dict[int, Sequence] = {}
        self._levels: dict[int, OrderedDict[int, Sequence]] = {}
        self._priorities: list[int] = []  # the keys of `_levels`, sorted

    def __len__(self) -> int:
        return len(self._by_id)

    def __iter__(self) -> Iterator[Sequence]:
        for priority in self._priorities:
            yield from self._levels[priority].values()

    def last(self) -> Sequence:
        return next(reversed(self._levels[self._priorities[-1]].values()))

    def add(self, sequence: Sequence, *, first: bool = False) -> None:
        """Puts a sequence last among those of its priority, or first."""
        if (priority := sequence.request.priority) not in self._levels:
            self._levels[priority] = OrderedDict()
            insort(self._priorities, priority)
        self._by_id[sequence.id] = self._levels[priority][sequence.id] = sequence
        self._levels[priority].move_to_end(sequence.id, last=not first)

    def pop(self, sequence_id: int) -> Sequence | None:
        if (sequence := self._by_id.pop(sequence_id, None)) is not None:
            priority = sequence.request.priority
            del self._levels[priority][sequence_id]
            if not self._levels[priority]:
                del (
                    self._levels[priority],
                    self._priorities[bisect_left(self._priorities, priority)],
                )
        return sequence
