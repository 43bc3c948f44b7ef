"""Reads each kind of file that holds results, into the one form that the audit checks."""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path

from samebit.frontend.api.limits import Limits
from samebit.frontend.api.outputs import RequestOutput
from samebit.frontend.batch.input_file import Entry, InputFile
from samebit.frontend.batch.output_file import Result, read_results
from samebit.frontend.exactness.records import from_record, read_records


@dataclass
class Stored:
    """One line's result."""

    line: int  # of the results' file; of the input file for a result that is missing
    custom_id: str | None = None
    records: list[RequestOutput] = field(default_factory=list)
    exchange: tuple[Entry, Result] | None = None  # a request and its reply; None for a bare record
    problem: str | None = None  # why it is false, whatever the model would say
    is_error: bool = False  # then it claims nothing

    @property
    def has_claim(self) -> bool:
        """Whether it takes a model to judge the line."""
        return bool(self.records or self.exchange)

    @property
    def arithmetic(self) -> str | None:
        """The arithmetic that the line says it was made with."""
        if self.exchange:
            return self.exchange[1].samebit.arithmetic
        return self.records[0].arithmetic if self.records else None


def read_saved(path: Path) -> Iterator[Stored]:
    """Yields each line of a file from `save_outputs`."""
    for number, output in read_records(path):
        if isinstance(output, ValueError):
            yield Stored(number, problem=str(output))
        else:
            yield Stored(number, records=[output])


def read_batch(input_path: Path, output_path: Path, limits: Limits) -> Iterator[Stored]:
    """Yields each result of a batch, and then a problem for each input line that has none."""
    with closing(InputFile(input_path, limits)) as source:
        for number, result in read_results(output_path):
            if result is None:
                continue
            digest = result.samebit.request_sha256
            entry = source.check_off(digest)
            if result.error and result.reply is None:
                yield Stored(number, result.custom_id, is_error=True)
            elif entry:
                yield pair(number, entry, result)
            else:
                problem = f"it {source.explain_stray(result.custom_id, digest)}"
                yield Stored(number, result.custom_id, problem=problem)
                if changed := source.find(result.custom_id):
                    source.check_off(changed.digest)
        for entry in source.missing():
            problem = f"line {entry.number} of the input has no result"
            yield Stored(entry.number, entry.custom_id, problem=problem)


def pair(number: int, entry: Entry, result: Result) -> Stored:
    """Returns an answer together with the request that it names."""
    try:
        if entry.problem or result.reply is None:
            raise ValueError("its response does not belong to its input line")
        if result.custom_id != entry.custom_id:
            raise ValueError(f"it answers custom_id {entry.custom_id!r}")
        records = list(map(from_record, result.samebit.records))
    except ValueError as error:
        return Stored(number, result.custom_id, problem=str(error))
    return Stored(number, result.custom_id, records, (entry, result))
