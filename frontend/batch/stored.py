"""Reads each kind of file that holds results, into the one form that the audit checks."""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, field, replace
from itertools import chain, islice, pairwise
from pathlib import Path

from msgspec import structs

from samebit.frontend.api.limits import Limits
from samebit.frontend.api.outputs import RequestOutput
from samebit.frontend.api.setup import Setup
from samebit.frontend.batch.input_file import Entry, InputFile
from samebit.frontend.batch.output_file import is_json, read_results
from samebit.frontend.batch.results import Result, parse_header, parse_result
from samebit.frontend.batch.verdict import Check, Outcome
from samebit.frontend.exactness.jsonl import Line, read_lines
from samebit.frontend.exactness.records import NewerFormatError, from_record

_MAX_LEADING_LINES = 100  # within which a file must show that it holds results


@dataclass
class Stored:
    """One line's result."""

    line: int  # of the results' file; of the input file for a result that is missing
    custom_id: str | None = None
    records: list[RequestOutput] = field(default_factory=list)
    exchange: tuple[Entry, Result] | None = None  # a request and its reply; None for a bare record
    setup: Setup | None = None  # None: the line is older than those
    known: Check | None = None  # what needs no model to be seen
    is_error: bool = False
    # The fingerprints whose tokens are true, of those in `records`. Each takes an engine's turn.
    confirmed: set[str] = field(default_factory=set)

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

    @property
    def fingerprints(self) -> set[str]:
        """Those of all the weights that the line says it was made with."""
        named = {self.exchange[1].samebit.fingerprint} if self.exchange else set()
        return named.union(*map(fingerprints_of, self.records))


def fingerprints_of(record: RequestOutput) -> set[str]:
    spans = (span for choice in record.outputs for span in choice.spans)
    return {record.fingerprint, *(span.fingerprint for span in spans)}


def read_file(path: Path) -> Iterator[Stored]:
    """Yields each result of a server's record, of `save_outputs`, or of a batch with no input."""
    served: Setup | None = None  # from the last header
    names = _AdapterNames()
    for line, following in pairwise(chain(_lines_of_results(path), [None])):
        assert line is not None
        try:
            match data := line.parse():
                case {"samebit_server_record": _}:
                    served = parse_header(line.text).setup
                case {"samebit": _} if "samebit_record" not in data:
                    names.add(stored := _read_result(line.number, parse_result(line.text), served))
                    yield stored
                case _:
                    record = from_record(data)
                    yield Stored(line.number, records=[record], setup=record.setup)
        except NewerFormatError as error:
            raise ValueError(f"{path} line {line.number}: {error}") from None
        except ValueError as error:
            yield Stored(line.number, known=_unreadable(line, error, is_last=following is None))
    yield from names.doubts()


def _lines_of_results(path: Path) -> Iterator[Line]:
    """Refuses a file of another kind, whose lines would otherwise count as false results."""
    lines, read = read_lines(path), []
    for line in islice(lines, _MAX_LEADING_LINES):
        read.append(line)
        if line.text.startswith("{") and '"samebit' in line.text:
            return chain(read, lines)
    raise ValueError(
        f"{path} holds no results; give the file as Samebit wrote it, uncompressed and with one "
        "JSON object on each line"
    )


class _AdapterNames:
    """A request for an adapter that is not loaded always fails, so that error could hide an answer.

    A record does not show when a name was served. Such an error therefore passes only if no other
    line has an adapter under that name.
    """

    def __init__(self) -> None:
        self._served: set[str] = set()
        self._refused: list[tuple[int, str | None, str]] = []  # each line's number, id and model

    def add(self, stored: Stored) -> None:
        if stored.exchange and (name := stored.exchange[0].model):
            if stored.setup and stored.setup.adapter:
                self._served.add(name)
            elif stored.is_error:
                self._refused.append((stored.line, stored.custom_id, name))

    def doubts(self) -> Iterator[Stored]:
        for number, custom_id, name in self._refused:
            if name in self._served:
                note = f"it met no adapter named {name!r}, though other lines did"
                yield Stored(number, custom_id, known=Check(Outcome.UNCHECKED, note), is_error=True)


def _unreadable(line: Line, error: Exception, *, is_last: bool) -> Check:
    # A line that is cut inside a character has no text.
    has_begun = line.text.startswith("{") or (line.error and line.number > 1)
    if is_last and has_begun and not is_json(line.text):
        return Check(Outcome.UNFINISHED, "the file ends in the middle of this line")
    return Check(Outcome.FAILED, str(error))


def _read_result(number: int, result: Result, served: Setup | None) -> Stored:
    request, made = result.request, result.samebit
    setup = made.setup
    if served:  # the line then names only its adapter
        setup = structs.replace(served, adapter=setup and setup.adapter)
    if request is None:
        known = Check(Outcome.UNCHECKED, "its request is not in this file; give the batch's -i")
        records = list(map(from_record, made.records))
        return Stored(number, result.custom_id, records, setup=setup, known=known)
    if request.digest(result.custom_id) != made.request_sha256:
        fault = "its request has been changed, if only in the order of keys or a number's spelling"
        return _false(number, result, fault)
    body = bytes(request.body) if request.unparsed is None else request.unparsed
    entry = Entry(number, made.request_sha256, result.custom_id, request.url, body, None)
    return replace(pair(number, entry, result), setup=setup)


def read_batch(input_path: Path, output_path: Path, limits: Limits) -> Iterator[Stored]:
    """Yields a batch's answers, then its errors, and then the input lines that have neither."""
    results = ((number, result) for number, result in read_results(output_path) if result)
    first = next(results, None)
    errors, answered = [], _Answered()
    with closing(InputFile(input_path, _as_raised(limits, first and first[1]))) as source:
        for number, result in chain([first] if first else [], results):
            if result.error and result.reply is None:
                errors.append((number, result))
            elif entry := source.check_off(digest := result.samebit.request_sha256):
                answered.add(entry, result)
                yield pair(number, entry, result)
            else:
                yield _false(number, result, f"it {source.explain_stray(result.custom_id, digest)}")
                if changed := source.find(result.custom_id):
                    source.check_off(changed.digest)
        for number, result in errors:
            if entry := source.check_off(digest := result.samebit.request_sha256):
                yield from answered.trials_of(pair(number, entry, result))
            else:  # such as the error of a line that has been mended since
                note = f"this error {source.explain_stray(result.custom_id, digest)}"
                yield Stored(number, result.custom_id, known=Check(Outcome.UNCHECKED, note))
        for entry in source.missing():
            note = f"line {entry.number} of the input has no result"
            yield Stored(entry.number, entry.custom_id, known=Check(Outcome.MISSING, note))


def _as_raised(limits: Limits, result: Result | None) -> Limits:
    """Returns limits under which the input is read as far as the run read it."""
    flags = result.samebit.setup.engine if result and result.samebit.setup else {}
    given = {name: flags.get(name) for name in ("max_body_bytes", "max_json_depth")}
    raised = {k: v for k, v in given.items() if type(v) is int and getattr(limits, k) < v < 2**40}
    return replace(limits, **raised)


class _Answered:
    """The setups of a batch's answers.

    A line that names its own setup could name one under which it must fail, such as a tiny
    context. So an error has to recur under those of the answers too.
    """

    def __init__(self) -> None:
        self._setups: list[Setup | None] = []  # without their adapters
        self._adapters: dict[str | None, str] = {}  # by the name that requests give

    def add(self, entry: Entry, result: Result) -> None:
        if (setup := result.samebit.setup) and setup.adapter:
            self._adapters[entry.model] = setup.adapter
            setup = structs.replace(setup, adapter=None)
        if setup not in self._setups:
            self._setups.append(setup)

    def trials_of(self, error: Stored) -> Iterator[Stored]:
        yield error
        if error.exchange:
            entry, result = error.exchange
            adapter = self._adapters.get(entry.model) or (error.setup and error.setup.adapter)
            any_error = structs.replace(result, response=None)
            for answers in self._setups:
                if (setup := answers and structs.replace(answers, adapter=adapter)) != error.setup:
                    yield replace(error, records=[], exchange=(entry, any_error), setup=setup)


def pair(number: int, entry: Entry, result: Result) -> Stored:
    """Returns a result together with the request that it names."""
    is_error = result.error is not None
    if is_error and entry.problem and result.reply is None:
        return Stored(number, result.custom_id, known=Check(Outcome.RECURS), is_error=True)
    try:
        if entry.problem:
            raise ValueError("its response does not belong to its input line")
        if is_error == (result.reply is not None):
            raise ValueError("it must hold either an answer or an error")
        if result.custom_id != entry.custom_id:
            raise ValueError(f"it answers custom_id {entry.custom_id!r}")
        records = list(map(from_record, result.samebit.records))
    except NewerFormatError:
        raise
    except ValueError as error:
        return _false(number, result, str(error))
    setup = result.samebit.setup
    return Stored(number, result.custom_id, records, (entry, result), setup, is_error=is_error)


def _false(number: int, result: Result, fault: str) -> Stored:
    return Stored(number, result.custom_id, known=Check(Outcome.FAILED, fault))
