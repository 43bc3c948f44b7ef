"""A file that results are appended to: a batch's output, or a server's record."""

import fcntl
import io
import mmap
import os
import shutil
import tempfile
from collections.abc import Collection, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Self

import msgspec

from samebit.frontend.batch.results import Header, Result, parse_result
from samebit.frontend.exactness.jsonl import read_lines
from samebit.frontend.exactness.records import NewerFormatError
from samebit.frontend.protocols.encoding import encode_in_pieces

_LINE_START = '{"id":"batch_req_'
_BLOCK_BYTES = 1 << 20


def read_results(path: Path) -> Iterator[tuple[int, Result | None]]:
    """Yields each line's number and result. None is a last line that an interrupt cut short."""
    unreadable: tuple[int, str] | None = None
    for line in read_lines(path):
        if unreadable:
            raise _not_a_result(path, unreadable[0])
        try:
            result = parse_result(line.text)
        except NewerFormatError as error:
            raise ValueError(f"{path} line {line.number}: {error}") from None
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


def is_json(text: str | bytes) -> bool:
    try:
        msgspec.json.decode(text, type=msgspec.Raw)
    except (ValueError, RecursionError):
        return False
    return True


def _is_cut_result(text: str) -> bool:
    return not is_json(text) and _LINE_START.startswith(text[: len(_LINE_START)])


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
    """Appends whole lines, and keeps a second writer out of the file meanwhile."""

    def __init__(self, path: Path, mode: int = 0o666) -> None:
        """`mode` holds the permissions of a new file."""
        self.path = path
        self._torn_at: int | None = None  # where a line began that could not be finished
        self._is_new = not path.exists()
        self.is_resumable = self._is_new or path.is_file()  # a pipe or a terminal is not
        self._file: io.RawIOBase = io.FileIO(path, "ab", opener=partial(os.open, mode=mode))
        if self.is_resumable:
            try:
                fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                self._file.close()
                raise ValueError(f"another run is writing {path}; wait for it to end") from None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        if error_type and self._is_new and not self._size():
            self.path.unlink(missing_ok=True)
        self._file.close()

    def append(self, line: Result | Header) -> None:
        """After a failure the file is as it was, so a later line may still be appended."""
        self._drop_torn_line()
        self._torn_at, block = self._size(), bytearray()
        try:
            for piece in encode_in_pieces(line):
                if len(block) >= _BLOCK_BYTES:
                    self._write(block)
                block += piece
            self._write(block + b"\n")
            self._torn_at = None
        except OSError as error:
            error.filename = str(self.path)
            raise
        finally:
            with suppress(OSError):  # the next line tries again
                self._drop_torn_line()

    def tidy(self, dropped_lines: Collection[int], torn_line: int | None) -> None:
        """Makes a batch's output fit to append to. An interrupt here loses no result."""
        if not self.is_resumable or not self._size():
            return
        # A tool that saved the file again may have ended its lines with carriage returns alone.
        if dropped_lines or not _starts_as_ours(self.path) or b"\r" in self._unended_line():
            self._rewrite({*dropped_lines, torn_line})
        else:
            self.mend_end()

    def mend_end(self) -> bool:
        """Ends the last line, or drops it if it was cut short, and then returns True.

        This works in place, as a full disk has no room for a copy.
        """
        if not (rest := self._unended_line()):
            return False
        if is_json(rest):
            self._write(bytearray(b"\n"))
            return False
        self._torn_at = self._size() - len(rest)
        self._drop_torn_line()
        return True

    def _size(self) -> int:
        return os.fstat(self._file.fileno()).st_size

    def _write(self, data: bytearray) -> None:
        """Empties `data` into the file."""
        while data:
            del data[: self._file.write(data)]

    def _drop_torn_line(self) -> None:
        if self._torn_at is not None:
            self._file.truncate(self._torn_at)
            self._torn_at = None

    def _unended_line(self) -> bytes:
        if not self._size():
            return b""
        with self.path.open("rb") as raw, mmap.mmap(raw.fileno(), 0, prot=mmap.PROT_READ) as data:
            return data[data.rfind(b"\n") + 1 :]

    def _rewrite(self, dropped_lines: Collection[int | None]) -> None:
        target = self.path.resolve()
        descriptor, temporary = tempfile.mkstemp(dir=target.parent, prefix=f".{target.name}.")
        os.close(descriptor)
        tidied = open(temporary, "ab")  # noqa: SIM115
        try:
            fcntl.flock(tidied, fcntl.LOCK_EX)
            for line in read_lines(target):
                if line.number not in dropped_lines:
                    tidied.write(line.text.encode() + b"\n")
            tidied.flush()
            os.fsync(tidied)
            shutil.copymode(target, temporary)
            os.replace(temporary, target)
        except BaseException:
            os.unlink(temporary)
            tidied.close()
            raise
        self._file.close()
        self._file = tidied.detach()
