"""A batch's output file. This is a stored format: every version of it must open for ever."""

import fcntl
import mmap
import os
import shutil
import tempfile
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, BinaryIO, Self

import msgspec
from msgspec import Struct

from samebit.frontend.exactness.jsonl import read_lines

# Raise this only where an older reader would misread a line. It passes over fields it lacks.
FORMAT_VERSION = 2
_LINE_START = '{"id":"batch_req_'


class Response(Struct):
    status_code: int
    request_id: str
    body: Any


class Failure(Struct):
    code: str
    message: str


class Provenance(Struct, omit_defaults=True):
    format_version: int
    request_sha256: str  # ties the result to its input line, wherever that line moves
    fingerprint: str  # the engine's, with the line's adapter
    release: str | None = None  # of Samebit; the first results name none
    system_fingerprint: str | None = None  # from version 2: also covers the template and defaults
    arithmetic: str | None = None  # as in a record
    created: int | None = None  # from version 2: a template may write the date
    settings_sha256: str | None = None  # of the run that gave an error
    records: list[dict[str, Any]] = []  # a generation's outputs, one for each prompt


class Result(Struct):
    id: str
    custom_id: str | None  # None if the input line has no usable one
    response: Response | None
    error: Failure | None
    samebit: Provenance

    @property
    def reply(self) -> dict[str, Any] | None:
        """The body of the response, if that is an answer."""
        body = self.response.body if self.response and self.response.status_code == 200 else None
        return body if isinstance(body, dict) else None


class _Version(Struct):
    format_version: int


class _Versioned(Struct):
    samebit: _Version


def read_results(path: Path) -> Iterator[tuple[int, Result | None]]:
    """Yields each line's number and result. None is a last line that an interrupt cut short."""
    unreadable: tuple[int, str] | None = None
    for line in read_lines(path):
        if unreadable:
            raise _not_a_result(path, unreadable[0])
        try:
            version = msgspec.json.decode(line.text, type=_Versioned).samebit.format_version
            if version > FORMAT_VERSION:
                raise ValueError(
                    f"{path} line {line.number} has format version {version}, and this Samebit "
                    f"reads up to {FORMAT_VERSION}; upgrade it"
                )
            result = msgspec.json.decode(line.text, type=Result)
        except (msgspec.DecodeError, RecursionError):
            unreadable = line.number, line.text
        else:
            yield line.number, result
    if unreadable:
        # A line cut inside a character has no text, so the file's own start must vouch for it.
        number, text = unreadable
        is_ours = _is_cut_result(text) if text else _starts_as_ours(path)
        if not is_ours or _ends_with_newline(path):
            raise _not_a_result(path, number)
        yield number, None


def _is_cut_result(text: str) -> bool:
    try:
        msgspec.json.decode(text)
    except (msgspec.DecodeError, RecursionError):
        return _LINE_START.startswith(text[: len(_LINE_START)])
    return False


def _starts_as_ours(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(len(_LINE_START)) == _LINE_START.encode()


def _ends_with_newline(path: Path) -> bool:
    with path.open("rb") as file:
        file.seek(-1, os.SEEK_END)
        return file.read() == b"\n"


def _not_a_result(path: Path, number: int) -> ValueError:
    return ValueError(
        f"{path} line {number} is not a result of samebit run-batch; name another output file"
    )


class OutputFile:
    """Appends results, and keeps a second run out of the file meanwhile."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._failure: OSError | None = None
        self._is_new = not path.exists()
        self.is_resumable = self._is_new or path.is_file()  # a pipe or a terminal is not
        self._file: BinaryIO = path.open("ab")
        if self.is_resumable:
            try:
                fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                self._file.close()
                raise ValueError(f"another run is writing {path}; wait for it to end") from None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        if error_type and self._is_new and not self._file.tell():
            self.path.unlink(missing_ok=True)
        self._file.close()

    def append(self, result: Result) -> None:
        # A failed write may leave part of a line, which the next run can drop only if it is last.
        if self._failure:
            raise self._failure
        try:
            self._file.write(msgspec.json.encode(result) + b"\n")
            self._file.flush()
        except OSError as error:
            error.filename = str(self.path)
            self._failure = error
            raise

    def tidy(self, dropped_lines: Collection[int], torn_line: int | None) -> None:
        """Make the file fit to append to. An interrupt here loses no result."""
        if not self.is_resumable or not self._file.tell():
            return
        if dropped_lines or not _starts_as_ours(self.path) or not self._mend_end(torn_line):
            self._rewrite({*dropped_lines, torn_line})

    def _mend_end(self, torn_line: int | None) -> bool:
        """Tries to mend the last line in place, as a full disk has no room for a copy."""
        with self.path.open("rb") as raw, mmap.mmap(raw.fileno(), 0, prot=mmap.PROT_READ) as data:
            whole, size = data.rfind(b"\n") + 1, len(data)
            if data.find(b"\r", whole) >= 0:  # saved again by a tool that ends lines so
                return False
        if torn_line is not None:
            self._file.truncate(whole)
        elif whole < size:
            self._file.write(b"\n")
        return True

    def _rewrite(self, dropped_lines: Collection[int | None]) -> None:
        target = self.path.resolve()
        descriptor, temporary = tempfile.mkstemp(dir=target.parent, prefix=f".{target.name}.")
        tidied = os.fdopen(descriptor, "ab")
        try:
            fcntl.flock(tidied, fcntl.LOCK_EX)
            for line in read_lines(target):
                if line.number not in dropped_lines:
                    tidied.write(line.text.encode() + b"\n")
            tidied.flush()
            os.fsync(descriptor)
            shutil.copymode(target, temporary)
            os.replace(temporary, target)
        except BaseException:
            os.unlink(temporary)
            tidied.close()
            raise
        self._file.close()
        self._file = tidied
