"""Finds the tensors in a folder of safetensors files, and reads ranges of their rows.

Files are read, not mapped: mapped pages would count as this process's memory beside the packed
weights, and a file that shrank would end the process with a signal.
"""

import hashlib
import math
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Protocol

import msgspec
import numpy as np
from msgspec import Meta, Struct

from samebit.kernels.dtypes import FloatType, HostArray, convert
from samebit.workers.loading.files import weight_files
from samebit.workers.protocol import CheckpointError

FLOAT_TYPES: Mapping[str, np.dtype[Any]] = {
    "BF16": np.dtype("<u2"),
    "F16": np.dtype("<f2"),
    "F32": np.dtype("<f4"),
    "F64": np.dtype("<f8"),
}
_PIECE_ELEMENTS = 1 << 20
_PIECE_ALIGNMENT = 64  # rows: whole panels are quicker to pack
_MAX_HEADER_BYTES = 100_000_000  # the format's own limit
_Offset = Annotated[int, Meta(ge=0)]


class Tensor(Protocol):
    @property
    def shape(self) -> tuple[int, ...]: ...

    def read(self, start: int, stop: int, dtype: FloatType) -> HostArray:
        """A range of the first dimension, rounded to `dtype`."""

    def digest(self, dtype: FloatType) -> str: ...


@dataclass(frozen=True)
class StoredTensor:
    name: str
    path: Path
    version: tuple[int, ...]  # of the file, when its header was read
    offset: int
    stored_type: str
    shape: tuple[int, ...]

    def read(self, start: int, stop: int, dtype: FloatType) -> HostArray:
        stored, width = FLOAT_TYPES[self.stored_type], math.prod(self.shape[1:])
        count, offset = (stop - start) * width, self.offset + start * width * stored.itemsize
        with self.path.open("rb", buffering=0) as file:
            values = np.fromfile(file, stored, count, offset=offset)
            # Otherwise the weights could mix two versions, or not be those that were hashed.
            if values.size != count or _version(os.fstat(file.fileno())) != self.version:
                raise OSError(f"{self.path} changed while it was being loaded")
        return convert(values.reshape(-1, *self.shape[1:]), dtype)

    def digest(self, dtype: FloatType) -> str:
        digest = hashlib.sha256()
        for start, stop in pieces(0, self.shape[0], math.prod(self.shape[1:])):
            digest.update(self.read(start, stop, dtype).data)
        return digest.hexdigest()


class _Entry(Struct):
    dtype: str
    shape: tuple[_Offset, ...]
    data_offsets: tuple[_Offset, _Offset]


def pieces(start: int, stop: int, width: int) -> Iterator[tuple[int, int]]:
    """Cut a range of rows so that memory in passing stays small, however large the tensor."""
    step = max(1, _PIECE_ELEMENTS // (width * _PIECE_ALIGNMENT)) * _PIECE_ALIGNMENT
    for first in range(start, stop, step):
        yield first, min(first + step, stop)


def find_tensors(folder: Path) -> dict[str, StoredTensor]:
    tensors: dict[str, StoredTensor] = {}
    for path in weight_files(folder):
        for tensor in _read_header(path):
            if other := tensors.get(tensor.name):
                raise CheckpointError(f"{tensor.name} is in both {other.path} and {path}")
            tensors[tensor.name] = tensor
    return tensors


def _version(status: os.stat_result) -> tuple[int, ...]:
    return status.st_size, status.st_mtime_ns


def _read_header(path: Path) -> list[StoredTensor]:
    try:
        with path.open("rb") as file:
            status = os.fstat(file.fileno())
            file_size = status.st_size
            length = int.from_bytes(file.read(8), "little")
            if length > min(file_size - 8, _MAX_HEADER_BYTES):
                raise CheckpointError(f"{path} is cut off, or is not a safetensors file")
            header = msgspec.json.decode(file.read(length), type=dict[str, Any])
        header.pop("__metadata__", None)
        entries = msgspec.convert(header, dict[str, _Entry])
    except OSError as error:
        raise CheckpointError(f"cannot read {path}: {error.strerror}") from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise CheckpointError(f"{path} has a broken header: {error}") from None

    tensors = []
    for name, entry in entries.items():
        begin, end = (8 + length + offset for offset in entry.data_offsets)
        if end > file_size:
            raise CheckpointError(
                f"{path} is cut off: it has {file_size:,} bytes, but {name} ends at {end:,}; "
                "download or copy it again"
            )
        stored = FLOAT_TYPES.get(entry.dtype)
        if stored is not None and end - begin != math.prod(entry.shape) * stored.itemsize:
            raise CheckpointError(f"{path} has a broken header: {name}'s size and shape disagree")
        tensors.append(StoredTensor(name, path, _version(status), begin, entry.dtype, entry.shape))
    return tensors
