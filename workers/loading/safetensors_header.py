"""The one reader of safetensors files: for models, adapters and weight updates."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from samebit.workers.loading.files import added_shards, path_inside, weight_files
from samebit.workers.loading.tensors import ELEMENT_TYPES, StoredTensor
from samebit.workers.protocol import CheckpointError

_MAX_HEADER_BYTES = 100_000_000  # the format's own limit
_Offset = Annotated[int, Meta(ge=0)]


class _Entry(Struct):
    dtype: str
    shape: tuple[_Offset, ...]
    data_offsets: tuple[_Offset, _Offset]


def find_tensors(folder: Path, optional_files: Iterable[str] = ()) -> dict[str, StoredTensor]:
    """Returns the tensors of the model's files, and those that only a file beside them has."""
    tensors: dict[str, StoredTensor] = {}
    for path in weight_files(folder):
        for tensor in tensors_in(path):
            if other := tensors.get(tensor.name):
                raise CheckpointError(f"{tensor.name} is in both {other.path} and {path}")
            tensors[tensor.name] = tensor
    for name in (*added_shards(folder), *optional_files):
        for tensor in tensors_in(path) if (path := path_inside(folder, name)).exists() else ():
            tensors.setdefault(tensor.name, tensor)
    return tensors


def tensors_in(path: Path) -> list[StoredTensor]:
    """Reads the header. As the format demands, the tensors must fill the rest of the file."""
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

    tensors, end = [], 8 + length
    for name, entry in sorted(entries.items(), key=lambda item: item[1].data_offsets):
        if 8 + length + entry.data_offsets[0] != end:
            raise CheckpointError(
                f"{path} has a broken header: {name} does not start where the tensor before it ends"
            )
        begin, end = end, 8 + length + entry.data_offsets[1]
        if end > file_size:
            raise CheckpointError(
                f"{path} is cut off: it has {file_size:,} bytes, but {name} ends at {end:,}; "
                "download or copy it again"
            )
        tensor = StoredTensor(
            name=name,
            shape=entry.shape,
            stored_type=entry.dtype,
            path=path,
            file_status=status,
            offset=begin,
        )
        size = tensor.num_bytes if entry.dtype in ELEMENT_TYPES else max(end - begin, 0)
        if tensor.format or end - begin != size:
            raise CheckpointError(f"{path} has a broken header: {name}'s size and shape disagree")
        tensors.append(tensor)
    if end != file_size:  # as a restarted download leaves it, with wrong bytes in the tensors too
        raise CheckpointError(
            f"{path} is damaged: it has {file_size:,} bytes, but its last tensor ends at {end:,}; "
            "download or copy it again"
        )
    return tensors
