"""Which adapters the workers hold, and which sequences must wait until theirs can be loaded."""

from collections import Counter, OrderedDict
from collections.abc import Callable

from samebit.engine_core.sequence import Sequence
from samebit.workers.protocol import NO_ADAPTER, Adapter

Resume = Callable[[Sequence], None]  # puts a sequence back at the head of the queue that it left


class AdapterSlots:
    """A sequence claims its adapter's slot before it takes anything else, and keeps it to its end.

    If there is none, it waits here, where it costs nothing and others pass it. So that it cannot
    starve, one busy slot then closes to sequences that arrive later, and drains.
    """

    def __init__(self, num_slots: int) -> None:
        self._num_slots = num_slots
        self._slots: dict[str, int] = {}  # by digest
        self._unwritten: set[int] = set()  # slots whose adapter the workers do not have yet
        self._users: Counter[str] = Counter()
        self._idle: OrderedDict[str, None] = OrderedDict()  # the least recently used first
        self._claims: dict[int, str] = {}  # digests by sequence id, granted or waiting
        # By digest, in the order of their first claims. Only the closed one can have a slot.
        self._waiting: OrderedDict[str, dict[int, tuple[Sequence, Resume]]] = OrderedDict()
        self._newest_id = -1
        self._closed: tuple[str, int] | None = None  # a digest, and the last id that may use it

    def note_arrival(self, sequence: Sequence) -> None:
        self._newest_id = max(self._newest_id, sequence.id)

    def claim(self, sequence: Sequence, resume: Resume) -> bool:
        """Returns whether the sequence may go on. If not, `resume` is called once it may."""
        if sequence.adapter is None or sequence.id in self._claims:
            return True
        digest = self._claims[sequence.id] = sequence.adapter.digest
        is_too_late = self._closed and digest == self._closed[0] and sequence.id > self._closed[1]
        if not is_too_late and self._find_slot(digest):
            self._users[digest] += 1
            return True
        self._waiting.setdefault(digest, {})[sequence.id] = sequence, resume
        self._close_a_slot()
        return False

    def slot_of(self, sequence: Sequence, writes: dict[int, Adapter]) -> int:
        """Returns a claimed slot. If workers must load the adapter there, it joins `writes`."""
        if sequence.adapter is None:
            return NO_ADAPTER
        if (slot := self._slots[sequence.adapter.digest]) in self._unwritten:
            self._unwritten.remove(slot)
            writes[slot] = sequence.adapter
        return slot

    def release(self, sequence_id: int) -> None:
        if (digest := self._claims.pop(sequence_id, None)) is None:
            return
        if self._waiting.get(digest, {}).pop(sequence_id, None):
            if not self._waiting[digest]:
                del self._waiting[digest]
        else:
            self._users[digest] -= 1
            if not self._users[digest]:
                del self._users[digest]
                self._idle[digest] = None
        self._serve_waiting()

    def _find_slot(self, digest: str) -> bool:
        """Returns whether the adapter has a slot, after giving it a new or an idle one."""
        if digest not in self._slots:
            if (slot := len(self._slots)) == self._num_slots:
                if not self._idle:
                    return False
                slot = self._slots.pop(evicted := self._idle.popitem(last=False)[0])
                self._reopen(evicted)
            self._slots[digest] = slot
            self._unwritten.add(slot)
        self._idle.pop(digest, None)
        return True

    def _serve_waiting(self) -> None:
        while self._waiting and self._find_slot(digest := next(iter(self._waiting))):
            self._reopen(digest)
            for sequence, resume in reversed(self._waiting.pop(digest).values()):
                self._users[digest] += 1
                resume(sequence)
        if self._waiting:
            self._close_a_slot()
        else:
            self._closed = None

    def _close_a_slot(self) -> None:
        if self._closed is None:
            self._closed = min(self._slots, key=self._users.__getitem__), self._newest_id

    def _reopen(self, digest: str) -> None:
        if self._closed and self._closed[0] == digest:
            self._closed = None
