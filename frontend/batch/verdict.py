"""What an audit can find of a line, and what the findings add up to."""

from collections import Counter
from enum import Enum
from typing import NamedTuple

FALSE, INCOMPLETE = 1, 4  # exit statuses


class Outcome(Enum):
    """A line has the last of these that any of its checks gives."""

    VERIFIED = "verified"
    RECURS = "with an error that recurs"
    UNCHECKED = "not checked in full"
    UNFINISHED = "unfinished"
    SUCCEEDS = "with an error that now succeeds"
    MISSING = "missing"
    OTHER_RELEASE = "from a release with other rules"
    OTHER_MODEL = "from another model"
    FAILED = "failed"


class Check(NamedTuple):
    outcome: Outcome
    note: str = ""  # the fault, or what is worth telling


def worst(*outcomes: Outcome) -> Outcome:
    return max(outcomes, key=list(Outcome).index)


class Verdict:
    def __init__(self) -> None:
        self._counts: Counter[Outcome] = Counter()
        self._errors: dict[int, Outcome] = {}  # by line, as a batch's may be run more than once

    def __len__(self) -> int:
        return self._counts.total() + len(self._errors)

    def add(self, line: int, outcome: Outcome, *, is_error: bool) -> None:
        if is_error:
            self._errors[line] = worst(outcome, self._errors.get(line, outcome))
        else:
            self._counts[outcome] += 1

    @property
    def status(self) -> int:
        faults = self._faults()
        return FALSE if Outcome.FAILED in faults else INCOMPLETE if faults else 0

    def __str__(self) -> str:
        faults, num_errors = self._faults(), [*self._errors.values()].count(Outcome.RECURS)
        passed = f"{len(self) - sum(faults.values()):,} of {len(self):,} verified"
        passed += f" ({num_errors:,} {Outcome.RECURS.value})" * bool(num_errors)
        return ", ".join([passed, *(f"{count:,} {each.value}" for each, count in faults.items())])

    def _faults(self) -> dict[Outcome, int]:
        """Counts the lines that were not checked in full or are false, the worst first."""
        counts = self._counts + Counter(self._errors.values())
        del counts[Outcome.VERIFIED], counts[Outcome.RECURS]
        return {outcome: counts[outcome] for outcome in reversed(Outcome) if counts[outcome]}
