"""A tensor that can be read in ranges of rows, whatever file or format it comes from.

Files are read, not mapped: mapped pages would count as this process's memory beside the packed
weights, and a file that shrank would end the process with a signal.
"""

import math
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any, Self

import numpy as np

from samebit.kernels.block_formats import FORMATS
from samebit.kernels.dtypes import FloatType, HostArray, convert
from samebit.workers.protocol import CheckpointError

# By safetensors' names, of which GGUF shares the floats'. Types that NumPy lacks are their bits.
FLOAT_TYPES: Mapping[str, np.dtype[Any]] = {
    "BF16": np.dtype("<u2"),
    "F16": np.dtype("<f2"),
    "F32": np.dtype("<f4"),
    "F64": np.dtype("<f8"),
}
ELEMENT_TYPES: Mapping[str, np.dtype[Any]] = {
    **FLOAT_TYPES,
    **dict.fromkeys(("U8", "F8_E4M3", "F8_E8M0"), np.dtype("u1")),
    "I8": np.dtype("i1"),
    "I32": np.dtype("<i4"),
    "I64": np.dtype("<i8"),
}
_PIECE_ELEMENTS = 1 << 20
_PIECE_ALIGNMENT = 64  # rows: whole panels are quicker to pack
_MAX_SKIPPED_ROWS = 256  # fewer are read and dropped, which is quicker than another read

_Read = Callable[[int, int, FloatType], HostArray]
Piece = tuple[int, HostArray]  # the number of its first row, and the rows
HashPart = Callable[[Any], object]  # takes a contiguous array


@dataclass(frozen=True, eq=False, kw_only=True)
class Tensor(ABC):
    name: str  # as the checkpoint spells it
    shape: tuple[int, ...]
    stored_type: str  # of the elements, or the name of a block format
    # If the blocks hold the columns in another order: the model's column for each of theirs.
    column_order: HostArray | None = None
    rows_are_outputs: bool = False  # even where transformers stores the matrix the other way
    is_scattered: bool = False  # each row lies all over the stored bytes

    @property
    def format(self) -> str | None:
        """The block format, or None for plain elements."""
        return self.stored_type if self.stored_type in FORMATS else None

    @abstractmethod
    def read(self, start: int, stop: int, dtype: FloatType) -> HostArray:
        """Reads a range of rows: floats rounded to `dtype`, or uint8 rows of blocks."""

    def pieces(self, start: int, stop: int) -> Iterator[tuple[int, int]]:
        """Yields small ranges to read, or just one if each would pass over the whole tensor."""
        if self.is_scattered and start < stop:
            return iter([(start, stop)])
        return pieces(start, stop, math.prod(self.shape[1:]))

    def read_pieces(self, start: int, stop: int, dtype: FloatType) -> Iterator[Piece]:
        return ((a, self.read(a, b, dtype)) for a, b in self.pieces(start, stop))

    def scan(self, dtype: FloatType, hash_part: HashPart) -> Iterator[Piece]:
        """Yields all rows, and gives `hash_part` the bytes that stand for them in the fingerprint.

        Those are all that a model gets, so one reading serves both.
        """
        if self.rows_are_outputs:  # so never for float safetensors, whose digests are frozen
            hash_part(label(f"rows of {self.format or dtype}"))
        if self.column_order is not None:
            hash_part(label("in this order of columns"))
            hash_part(np.ascontiguousarray(self.column_order, "<i4"))
        for start, rows in self.read_pieces(0, self.shape[0], dtype):
            hash_part(rows)
            yield start, rows

    def view(self, compute: _Read, **changes: Any) -> "View":
        """Returns a tensor whose rows come from `compute`, like this one but for `changes`."""
        same = {field.name: getattr(self, field.name) for field in fields(Tensor)}
        return View(compute=compute, **same | changes)


@dataclass(frozen=True, eq=False, kw_only=True)
class View(Tensor):
    """Rows that are computed as they are read: picked, transposed or unpacked."""

    compute: _Read
    # What stands for it in the fingerprint, if not its rows.
    hashed: Callable[[FloatType], Iterable[HostArray]] | None = None

    def read(self, start: int, stop: int, dtype: FloatType) -> HostArray:
        return self.compute(start, stop, dtype)

    def scan(self, dtype: FloatType, hash_part: HashPart) -> Iterator[Piece]:
        if self.hashed is None:
            yield from super().scan(dtype, hash_part)
            return
        for part in self.hashed(dtype):
            hash_part(part)
        yield from self.read_pieces(0, self.shape[0], dtype)


@dataclass(frozen=True, eq=False, kw_only=True)
class StoredTensor(Tensor):
    """One run of bytes in a file."""

    path: Path
    file_status: os.stat_result  # when its header was read
    offset: int

    def read(self, start: int, stop: int, dtype: FloatType) -> HostArray:
        values = self.read_raw(start, stop)
        return convert(values, dtype) if self.stored_type in FLOAT_TYPES else values

    @property
    def num_bytes(self) -> int:
        element, shape = self._raw_layout()
        return math.prod(shape) * element.itemsize

    def entry(self, index: int) -> Self:
        """Returns `self[index]`, which has one dimension less."""
        offset = self.offset + index * (self.num_bytes // self.shape[0])
        return replace(self, name=f"{self.name}[{index}]", shape=self.shape[1:], offset=offset)

    def read_raw(self, start: int, stop: int) -> HostArray:
        element, (_, *row) = self._raw_layout()
        values = np.empty((stop - start, *row), element)
        offset = self.offset + start * math.prod(row) * element.itemsize
        self._read_into(values.reshape(-1).view(np.uint8).data, offset)
        return values

    def _read_into(self, buffer: memoryview, offset: int) -> None:
        with self.path.open("rb") as file:
            file.seek(offset)
            is_whole = file.readinto(buffer) == len(buffer)
            # Otherwise the weights could mix two versions, or not be those that were hashed.
            if not is_whole or _version(os.fstat(file.fileno())) != _version(self.file_status):
                raise OSError(f"{self.path} changed while it was being loaded")

    def _raw_layout(self) -> tuple[np.dtype[Any], tuple[int, ...]]:
        if self.format is None:
            return ELEMENT_TYPES[self.stored_type], self.shape
        return np.dtype("u1"), (*self.shape[:-1], FORMATS[self.format].row_bytes(self.shape[-1]))


def transposed(source: Tensor, *, hashed_as_stored: bool = False) -> Tensor:
    """Returns a transposed view. Set `hashed_as_stored` only if the weight has no other layout.

    Otherwise a square matrix and its transpose could share a digest.
    """

    def as_stored(dtype: FloatType) -> list[HostArray]:
        parts: list[HostArray] = []
        for _ in source.scan(dtype, parts.append):
            pass
        return parts

    return View(
        name=source.name,
        shape=source.shape[::-1],
        stored_type=source.stored_type,
        is_scattered=True,
        compute=lambda a, b, dtype: source.read(0, source.shape[0], dtype)[:, a:b].T.copy(),
        hashed=as_stored if hashed_as_stored else None,
    )


def picked_rows(source: Tensor, rows: range | HostArray, name: str | None = None) -> Tensor:
    """Returns `source[rows]`."""

    def read(start: int, stop: int, dtype: FloatType) -> HostArray:
        wanted = np.asarray(rows[start:stop])
        runs = np.split(wanted, np.flatnonzero(abs(np.diff(wanted)) > _MAX_SKIPPED_ROWS) + 1)
        spans = [(int(run.min()), int(run.max()) + 1, run) for run in runs]
        return np.concatenate([source.read(a, b, dtype)[run - a] for a, b, run in spans])

    return source.view(read, name=name or source.name, shape=(len(rows), *source.shape[1:]))


def regrouped(source: Tensor, num_runs: int) -> Tensor:
    """Cuts the last axis of floats into runs, and gives all their first elements, then the next."""
    if source.format or source.shape[-1] % num_runs:
        raise CheckpointError(f"{source.name} must be floats, in {num_runs} runs to a row")
    order = np.arange(source.shape[-1]).reshape(num_runs, -1).T.ravel()
    if len(source.shape) == 1:
        return picked_rows(source, order)
    return source.view(lambda start, stop, dtype: source.read(start, stop, dtype).take(order, -1))


def dequantized(source: Tensor) -> Tensor:
    """Returns the values of its blocks, or the tensor itself if it holds floats."""

    def read(start: int, stop: int, dtype: FloatType) -> HostArray:
        values = FORMATS[source.stored_type].decode(source.read(start, stop, dtype)).values()
        if source.column_order is not None:
            values = values[:, np.argsort(source.column_order)]
        return convert(values, dtype)

    return source.view(read, stored_type="F32", column_order=None) if source.format else source


def pieces(start: int, stop: int, width: int) -> Iterator[tuple[int, int]]:
    step = max(1, _PIECE_ELEMENTS // (width * _PIECE_ALIGNMENT)) * _PIECE_ALIGNMENT
    for first in range(start, stop, step):
        yield first, min(first + step, stop)


def label(text: str) -> HostArray:
    """Returns a label for the hashed bytes that follow it, padded to whole SHA-256 blocks."""
    return np.frombuffer(text.encode().ljust(len(text) // 64 * 64 + 64), np.uint8)


def _version(status: os.stat_result) -> tuple[int, int]:
    return status.st_size, status.st_mtime_ns
