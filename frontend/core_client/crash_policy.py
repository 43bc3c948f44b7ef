"""What to do about a lost core: who is suspected, who is blamed, and when to give up.

Any crash is first taken for an accident. A sequence that sits through two without progress is a
suspect, and runs alone. Only crashes while it is alone count against it.
"""

import time
from dataclasses import dataclass

from samebit.frontend.results.request_state import RequestState
from samebit.frontend.results.stream import OutputCollector

CRASHES_UNTIL_SUSPECT = 2
CRASHES_ALONE_UNTIL_BLAMED = 2
MAX_FAILED_STARTS = 8
# A core that lasts this long has started well, even if nobody asked it anything.
_SOUND_AFTER_SECONDS = 10.0
_PAUSE_SECONDS = 0.1


@dataclass(slots=True, eq=False)
class OpenSequence:
    """One choice of one request."""

    id: int
    state: RequestState
    choice: int
    collector: OutputCollector
    index: int  # the request's, in its collector
    is_done: bool = False
    crashes: int = 0  # since its last progress
    replica: int = 0  # while it is sent
    core_bytes: int = 0  # of a request's choices that went together, the last counts them all

    @property
    def is_suspect(self) -> bool:
        return self.crashes >= CRASHES_UNTIL_SUSPECT

    @property
    def is_culprit(self) -> bool:
        return self.crashes >= CRASHES_UNTIL_SUSPECT + CRASHES_ALONE_UNTIL_BLAMED


def charge_crash(sent: list[OpenSequence], max_num_seqs: int) -> list[OpenSequence]:
    """Count a crash against those that can have been running. Returns the order to go on in."""
    for sequence in sent[:max_num_seqs]:
        sequence.crashes += 1
    return sorted(sent, key=lambda sequence: not sequence.is_suspect)


class StartRecord:
    """Counts the cores in a row that were lost with no request to blame."""

    def __init__(self) -> None:
        self.num_failed = 0
        self._ready_at: float | None = time.monotonic()

    def note_ready(self) -> None:
        self._ready_at = time.monotonic()

    def note_use(self) -> None:
        self.num_failed = 0

    def note_loss(self, *, was_busy: bool) -> None:
        ready_at, self._ready_at = self._ready_at, None
        if ready_at is not None and (
            was_busy or time.monotonic() - ready_at > _SOUND_AFTER_SECONDS
        ):
            self.num_failed = 0
        else:
            self.num_failed += 1

    @property
    def is_hopeless(self) -> bool:
        return self.num_failed >= MAX_FAILED_STARTS

    @property
    def pause(self) -> float:
        """Seconds to wait before the next start, for a device's memory to come back."""
        return _PAUSE_SECONDS * max(0, self.num_failed - 1)
