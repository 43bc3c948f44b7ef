"""What to do about a lost core: which sequences are suspected, and which are blamed.

Any crash is first taken for an accident. A sequence that sits through two without progress is a
suspect, and runs alone. Only crashes while it is alone count against it.
"""

from collections import Counter
from dataclasses import dataclass

from samebit.frontend.results.request_state import RequestState
from samebit.frontend.results.stream import OutputCollector

CRASHES_UNTIL_SUSPECT = 2
CRASHES_ALONE_UNTIL_BLAMED = 2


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
    core_bytes: int = 0  # of its request in the core; only the last choice of those sent has them

    @property
    def is_suspect(self) -> bool:
        return self.crashes >= CRASHES_UNTIL_SUSPECT

    @property
    def is_culprit(self) -> bool:
        return self.crashes >= CRASHES_UNTIL_SUSPECT + CRASHES_ALONE_UNTIL_BLAMED


def charge_crash(sent: list[OpenSequence], max_num_seqs: int) -> list[OpenSequence]:
    """Counts a crash against those that may have been running. Returns all, suspects first."""
    places: Counter[int] = Counter()  # a core admits the sequences of one priority in order
    for sequence in sent:
        places[sequence.state.priority] += 1
        sequence.crashes += places[sequence.state.priority] <= max_num_seqs
    return sorted(sent, key=lambda sequence: not sequence.is_suspect)
