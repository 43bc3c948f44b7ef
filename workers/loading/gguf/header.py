"""Reads the header of a GGUF file, or of each part of a split one.

Every count and length is held against the bytes that are left before anything is read or allocated
for it. The `gguf` package's reader trusts them, and takes seconds over a vocabulary.
"""

import os
import re
import struct
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

import msgspec
import numpy as np

from samebit.kernels.block_formats import FORMATS
from samebit.workers.loading.gguf.repacking import REPACKED, repacked
from samebit.workers.loading.tensors import StoredTensor
from samebit.workers.protocol import CheckpointError

T = TypeVar("T")
_Read = Callable[[int], bytes | bytearray]  # returns at least so many bytes, if the file has them
_MakeTensor = Callable[..., StoredTensor]

# By the number that a file gives them.
TENSOR_TYPES: Mapping[int, str] = {
    0: "F32",
    1: "F16",
    30: "BF16",
    8: "Q8_0",
    14: "Q6_K",
    13: "Q5_K",
    6: "Q5_0",
    7: "Q5_1",
    12: "Q4_K",
    2: "Q4_0",
    3: "Q4_1",
    11: "Q3_K",
    10: "Q2_K",
    20: "IQ4_NL",
    23: "IQ4_XS",
    21: "IQ3_S",
    18: "IQ3_XXS",
    22: "IQ2_S",
    17: "IQ2_XS",
    16: "IQ2_XXS",
    29: "IQ1_M",
    19: "IQ1_S",
    39: "MXFP4",
    40: "NVFP4",
}
# The types of a key's values, likewise.
_NUMBER_TYPES: Mapping[int, str] = {
    **dict(enumerate(("u1", "i1", "<u2", "<i2", "<u4", "<i4", "<f4", "b1"))),
    **dict(enumerate(("<u8", "<i8", "<f8"), 10)),
}
_FLOAT32, _STRING, _ARRAY = 6, 8, 9
_UINT32, _UINT64 = struct.Struct("<I"), struct.Struct("<Q")
MAX_HEADER_BYTES = 64 << 20  # four times that of the largest vocabularies
_MAX_DIMENSIONS = 4
_PART_NAME = re.compile(r"(.*)-(\d{5})-of-(\d{5})\.gguf")


@dataclass(frozen=True)
class Header:
    path: Path
    metadata: dict[str, Any]
    tensors: dict[str, StoredTensor]

    def section(self, prefix: str, shape: type[T]) -> T:
        """Reads the keys under `prefix` into `shape`, with underscores for their dots."""
        values = {
            key.removeprefix(prefix).replace(".", "_"): value
            for key, value in self.metadata.items()
            if key.startswith(prefix)
        }
        try:
            return msgspec.convert(values, shape)
        except msgspec.ValidationError as error:
            raise CheckpointError(f"{self.path} has unusable {prefix}* keys: {error}") from None


class _Split(msgspec.Struct):
    no: int = 0
    count: int = 1
    tensors_count: int | None = None


def read_local_part(path: Path) -> Header:
    try:
        with path.open("rb") as file:
            return parse_part(path, file.read, os.fstat(file.fileno()), StoredTensor)
    except OSError as error:
        raise CheckpointError(f"cannot read {path}: {error.strerror}") from None


def read_header(
    path: Path,
    read_part: Callable[[Path], Header] = read_local_part,
    exists: Callable[[Path], bool] = Path.exists,
) -> Header:
    """Returns the first part's metadata, and the tensors of all parts."""
    header = read_part(path)
    split = header.section("split.", _Split)
    if split.count <= 1:
        return header
    if split.no:
        raise CheckpointError(f"{path} is part {split.no + 1} of {split.count}; give the first")
    paths = part_paths(path)
    if len(paths) != split.count:
        raise CheckpointError(
            f"{path} is the first of {split.count} parts, so its name must end in "
            f"-00001-of-{split.count:05}.gguf for the others to be found"
        )
    for number, part_path in enumerate(paths[1:], 1):
        if not exists(part_path):
            raise CheckpointError(
                f"{part_path} is missing: it is part {number + 1} of {len(paths)}"
            )
        part = read_part(part_path)
        if part.section("split.", _Split).no != number or part.tensors.keys() & header.tensors:
            raise CheckpointError(f"{part_path} is not part {number + 1} of {path.name}")
        header.tensors.update(part.tensors)
    if split.tensors_count not in (None, len(header.tensors)):
        raise CheckpointError(
            f"{path} lists {split.tensors_count} tensors, but its parts hold {len(header.tensors)}"
        )
    return header


def part_paths(path: Path) -> list[Path]:
    """Returns the paths of all parts of a split model, given that of one part."""
    if match := _PART_NAME.fullmatch(path.name):
        stem, _, count = match.groups()
        numbers = range(1, int(count) + 1)
        return [path.with_name(f"{stem}-{number:05}-of-{count}.gguf") for number in numbers]
    return [path]


def parse_part(path: Path, read: _Read, status: os.stat_result, make_tensor: _MakeTensor) -> Header:
    """Parses a file that `read` gives from its start, wherever that file lies."""
    return _Parser(path, read, status, make_tensor).header()


class _Parser:
    def __init__(
        self, path: Path, read: _Read, status: os.stat_result, make_tensor: _MakeTensor
    ) -> None:
        self._path, self._read, self._status, self._make_tensor = path, read, status, make_tensor
        self._data, self._position = bytearray(), 0  # the file, as far as it has been read
        self._place = "its counts"  # what is being read, for errors

    def header(self) -> Header:
        if self._status.st_size < 4 or self._take(4) != b"GGUF":
            raise CheckpointError(f"{self._path} is not a GGUF file")
        if (version := self._integer(_UINT32)) not in (2, 3):
            raise CheckpointError(
                f"{self._path} has GGUF version {version}; only little-endian files of "
                "versions 2 and 3 are supported"
            )
        num_tensors, num_keys = self._integer(_UINT64), self._integer(_UINT64)
        self._expect(24 * num_tensors + 13 * num_keys)  # the least that each takes
        metadata: dict[str, Any] = {}
        for _ in range(num_keys):
            key = self._new_name(metadata)
            metadata[key] = self._value()
        tensors: dict[str, StoredTensor] = {}
        for _ in range(num_tensors):
            name = self._new_name(tensors)
            tensors[name] = self._tensor(name)
        start = self._data_start(metadata.get("general.alignment", 32))
        tensors = {name: replace(t, offset=start + t.offset) for name, t in tensors.items()}
        self._check_extents(tensors, start)
        return Header(self._path, metadata, tensors)

    def _new_name(self, taken: Mapping[str, object]) -> str:
        (name,) = self._strings(1)
        self._place = repr(name[:100])
        if name in taken:
            raise self._broken("comes twice")
        return name

    def _value(self) -> Any:
        code = self._integer(_UINT32)
        if code == _ARRAY:
            return self._values(self._integer(_UINT32), self._integer(_UINT64))
        (value,) = self._values(code, 1)
        # The shortest decimal of a float32 is what config.json had: 1e-05, not 9.99999974e-06.
        return float(str(np.float32(value))) if code == _FLOAT32 else value

    def _values(self, code: int, count: int) -> list[Any]:
        if code == _STRING:
            return self._strings(count)
        if code not in _NUMBER_TYPES:
            raise self._broken(f"has values of the unknown type {code}")
        dtype = np.dtype(_NUMBER_TYPES[code])
        values: list[Any] = np.frombuffer(self._take(count * dtype.itemsize), dtype).tolist()
        return values

    def _strings(self, count: int) -> list[str]:
        self._expect(8 * count)
        # A vocabulary has up to a million, so this loop calls a method only to read more.
        data, end, unpack, strings = self._data, self._position, _UINT64.unpack_from, []
        for _ in range(count):
            if (start := end + 8) > len(data):
                self._read_to(start)
            if (end := start + unpack(data, end)[0]) > len(data):
                self._read_to(end)
            strings.append(data[start:end].decode("utf-8", "replace"))
        self._position = end
        return strings

    def _tensor(self, name: str) -> StoredTensor:
        """Reads a tensor's entry: dimensions in reverse, and an offset from the data's start."""
        if not 1 <= (rank := self._integer(_UINT32)) <= _MAX_DIMENSIONS:
            raise self._broken(f"has {rank} dimensions")
        shape = tuple(self._integer(_UINT64) for _ in range(rank))[::-1]
        code, offset = self._integer(_UINT32), self._integer(_UINT64)
        if code not in TENSOR_TYPES:
            raise CheckpointError(
                f"{self._path}: {self._place} is stored as {_type_name(code)}, which is not "
                f"supported; these are: {', '.join(TENSOR_TYPES.values())}"
            )
        kind = TENSOR_TYPES[code]
        format = REPACKED[kind].format if kind in REPACKED else kind
        if 0 in shape or (format in FORMATS and shape[-1] % FORMATS[format].weights):
            raise self._broken(f"has shape {list(shape)}, which {kind} cannot store")
        tensor = self._make_tensor(
            name=name,
            shape=shape,
            stored_type=format,
            path=self._path,
            file_status=self._status,
            offset=offset,
            rows_are_outputs=True,
        )
        return repacked(tensor, kind) if kind in REPACKED else tensor

    def _data_start(self, alignment: object) -> int:
        if type(alignment) is not int or alignment <= 0 or alignment.bit_count() != 1:
            self._place = "general.alignment"
            raise self._broken("is not a power of two")
        return -(-self._position // alignment) * alignment

    def _check_extents(self, tensors: Mapping[str, StoredTensor], end: int) -> None:
        """Refuses tensors that overlap, so that the file's size bounds the weights' memory."""
        for tensor in sorted(tensors.values(), key=lambda tensor: tensor.offset):
            self._place = repr(tensor.name[:100])
            if tensor.offset < end:
                raise self._broken("overlaps the tensor before it")
            if (end := tensor.offset + tensor.num_bytes) > self._status.st_size:
                raise self._cut_off(end)

    def _integer(self, layout: struct.Struct) -> int:
        value: int = layout.unpack(self._take(layout.size))[0]
        return value

    def _take(self, size: int) -> bytearray:
        self._expect(size)
        self._position += size
        return self._data[self._position - size : self._position]

    def _expect(self, size: int) -> None:
        if self._position + size > len(self._data):
            self._read_to(self._position + size)

    def _read_to(self, end: int) -> None:
        if end > self._status.st_size:
            raise self._cut_off(end)
        if end > MAX_HEADER_BYTES:
            raise self._broken(f"would make it longer than {MAX_HEADER_BYTES >> 20} MiB")
        self._data += self._read(max(end - len(self._data), 1 << 20))
        if len(self._data) < end:
            raise CheckpointError(f"{self._path} changed while it was being read")

    def _cut_off(self, end: int) -> CheckpointError:
        return CheckpointError(
            f"{self._path} is cut off, or its header is broken: it has {self._status.st_size:,} "
            f"bytes, but needs {end:,} for {self._place}; download or copy it again"
        )

    def _broken(self, problem: str) -> CheckpointError:
        return CheckpointError(f"{self._path} has a broken header: {self._place} {problem}")


def _type_name(code: int) -> str:
    from gguf import GGMLQuantizationType

    return {kind.value: kind.name for kind in GGMLQuantizationType}.get(code, f"type {code}")
