"""What the sampler, the prompt reader and the pooler share: rows in, a step's result out."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from samebit.kernels.dtypes import HostArray
from samebit.workers.protocol import Admit, Array, Extras, Step, StepResult

Download = Callable[[], HostArray]
# Work is queued on the device at submit. This waits for it at collect, and fills in the result.
Finish = Callable[[StepResult], None]

NOT_FINITE = (
    "the model computed NaN or infinity for this request; its weights may be damaged, "
    "or may overflow this dtype"
)


class Span(NamedTuple):
    """An entry's wanted positions, which may be none. Their final states lie from `row` on."""

    entry: int
    slot: int
    start: int
    length: int
    row: int


class RowReader(Protocol):
    """Uses the final states of rows other than the sampled ones."""

    def admit(self, admit: Admit) -> None: ...

    def plan(self, step: Step, first_row: int) -> list[Span]:
        """Returns the positions that it wants of this step, in rows from `first_row` on."""

    def run(self, step: Step, spans: list[Span]) -> Finish: ...


def lay_out(step: Step, wanted: Sequence[tuple[int, int, int]], first_row: int) -> Iterator[Span]:
    """Gives rows to each (entry, start, stop), cut down to the positions that the step computes."""
    for entry, start, stop in wanted:
        start = max(start, step.starts[entry])
        length = max(0, min(stop, step.starts[entry] + step.counts[entry]) - start)
        yield Span(entry, step.slots[entry], start, length, first_row)
        first_row += length


def extras_of(result: StepResult, entry: int) -> Extras:
    if entry not in result.extras:
        result.extras[entry] = Extras()
    return result.extras[entry]


def checked_array(result: StepResult, entry: int, parts: Sequence[HostArray]) -> Array:
    """Join float32 parts along their first dimension. NaN or infinity fails the entry."""
    if not all(np.isfinite(part).all() for part in parts):
        result.errors[entry] = NOT_FINITE
    shape = (sum(len(part) for part in parts), *parts[0].shape[1:])
    return Array(shape, b"".join(np.ascontiguousarray(part).data for part in parts))
