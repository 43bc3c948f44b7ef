"""Which adapters the workers hold, and which sequences must wait until theirs can be loaded."""

from collections import Counter, OrderedDict

from samebit.engine_core.sequence import Sequence
from samebit.workers.protocol import NO_ADAPTER, Adapter


class AdapterSlots:
    """A sequence whose adapter has no slot is passed by those that can run.

    So that it cannot starve, one busy slot then closes to sequences that arrive later, and drains.
    """

    def __init__(self, num_slots: int) -> None:
        self._num_slots = num_slots
        self._slots: dict[str, int] = {}  # by digest
        self._users: Counter[str] = Counter()
        self._idle: OrderedDict[str, None] = OrderedDict()  # the least recently used first
        self._newest_id = -1
        self._closed: tuple[str, int] | None = None  # a digest, and the last id that may use it

    def note_arrival(self, sequence: Sequence) -> None:
        self._newest_id = max(self._newest_id, sequence.id)

    def can_take(self, sequence: Sequence) -> bool:
        """Call it for the waiting sequences in order. A refusal may close a slot."""
        if sequence.adapter is None:
            return True
        if (digest := sequence.adapter.digest) in self._slots:
            closed = self._closed
            return closed is None or digest != closed[0] or sequence.id <= closed[1]
        if self._idle or len(self._slots) < self._num_slots:
            return True
        if self._closed is None:
            self._closed = min(self._slots, key=self._users.__getitem__), self._newest_id
        return False

    def take(self, sequence: Sequence, writes: dict[int, Adapter]) -> int:
        """Returns the adapter's slot. If workers must load it there, it joins `writes`."""
        if (adapter := sequence.adapter) is None:
            return NO_ADAPTER
        if adapter.digest not in self._slots:
            if (slot := len(self._slots)) == self._num_slots:
                slot = self._slots.pop(self._idle.popitem(last=False)[0])
            self._slots[adapter.digest], writes[slot] = slot, adapter
        self._idle.pop(adapter.digest, None)
        self._users[adapter.digest] += 1
        return self._slots[adapter.digest]

    def release(self, sequence: Sequence) -> None:
        if sequence.adapter is None:
            return
        self._users[digest := sequence.adapter.digest] -= 1
        if not self._users[digest]:
            del self._users[digest]
            self._idle[digest], self._closed = None, None
