"""Copies a weight update into a private folder of safetensors.

Every rank reads its shard from that folder, and a restarted engine reads it again, so the caller is
free to go on training or to overwrite its checkpoint.
"""

import os
import shutil
import tempfile
import threading
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec

from samebit.workers.loading.files import path_inside, read_json, weight_files

if TYPE_CHECKING:
    import torch

Tensors = Mapping[str, Any] | Iterable[tuple[str, Any]]
Weights = str | os.PathLike[str] | Tensors

# Staging holds this much in memory, plus one tensor.
SHARD_BYTES = 256 << 20


class _Module(msgspec.Struct):
    path: str = ""


def stage_weights(weights: Weights, scratch_folder: str | os.PathLike[str]) -> str:
    """Returns a new folder inside `scratch_folder`. After an error nothing is left there."""
    staged = Path(tempfile.mkdtemp(prefix="weights-", dir=scratch_folder))
    try:
        if isinstance(weights, str | os.PathLike):
            _copy_checkpoint(Path(weights).expanduser(), staged)
        else:
            _write_tensors(weights, staged)
    except BaseException:
        shutil.rmtree(staged, ignore_errors=True)
        raise
    return str(staged)


class UpdateInParts:
    """Tensors that come over many calls. Each has a file, which the next of its name replaces."""

    def __init__(self, scratch_folder: str) -> None:
        self.folder = tempfile.mkdtemp(prefix="weights-", dir=scratch_folder)
        self.sender = threading.current_thread()
        self._numbers: dict[str, int] = {}

    def __len__(self) -> int:
        return len(self._numbers)

    def add(self, tensors: Tensors) -> set[str]:
        from safetensors.torch import save_file

        self.sender, names = threading.current_thread(), set()
        for name, value in _named(tensors):
            number = self._numbers.setdefault(name, len(self._numbers))
            save_file({name: _snapshot(name, value)}, _shard_path(Path(self.folder), number))
            names.add(name)
        return names


def _shard_path(staged: Path, number: int) -> Path:
    return staged / f"model-{number:05}.safetensors"


def _copy_checkpoint(source: Path, staged: Path) -> None:
    if source.is_file() and source.suffix == ".safetensors":
        copies = {source: _shard_path(staged, 0)}
    elif source.is_dir():
        copies = {
            file: _shard_path(staged / name, number)
            for name in ("", *_module_folders(source))
            for number, file in enumerate(weight_files(source / name))
        }
    else:
        raise ValueError(f"{source} is neither a folder nor a .safetensors file")
    versions = list(map(_version, copies))
    # A hard link would be cheaper, but would follow a trainer that rewrites its file in place.
    for file, copy in copies.items():
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, copy)
    if versions != list(map(_version, copies)):
        raise ValueError(f"{source} changed while it was read; finish saving it, then update")


def _module_folders(source: Path) -> list[str]:
    """The subfolders in which a sentence-transformers pipeline keeps weights of its own."""
    if (source / "modules.json").exists():
        names = [module.path for module in read_json(source / "modules.json", list[_Module])]
    else:
        names = [path.name for path in source.glob("[0-9]_*")]
    folders = {name: path_inside(source, name) for name in names if Path(name) != Path()}
    kinds = ("*.safetensors", "*.bin")  # `weight_files` refuses the second by name
    return [name for name, path in folders.items() if any(any(path.glob(k)) for k in kinds)]


def _version(file: Path) -> tuple[int, int, int]:
    status = file.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns


def _named(tensors: Tensors) -> Iterator[tuple[str, Any]]:
    if not isinstance(tensors, Iterable):
        raise ValueError(
            f"weights must be a folder, a mapping or (name, tensor) pairs, not "
            f"{type(tensors).__name__}; for a torch module, pass its named_parameters()"
        )
    for index, pair in enumerate(tensors.items() if isinstance(tensors, Mapping) else tensors):
        if not (isinstance(pair, tuple | list) and len(pair) == 2 and isinstance(pair[0], str)):
            raise ValueError(f"item {index} of the update is not a (name, tensor) pair")
        yield pair[0], pair[1]


def _write_tensors(tensors: Tensors, staged: Path) -> None:
    from safetensors.torch import save_file

    names: set[str] = set()
    shard: dict[str, torch.Tensor] = {}
    num_shards = held = 0
    for name, value in _named(tensors):
        if name in names:
            raise ValueError(f"the update holds {name!r} twice")
        names.add(name)
        if held >= SHARD_BYTES:
            save_file(shard, _shard_path(staged, num_shards))
            shard, num_shards, held = {}, num_shards + 1, 0
        shard[name] = _snapshot(name, value)
        held += shard[name].nbytes
    if not names:
        raise ValueError("the update holds no tensors; was its iterator already used?")
    save_file(shard, _shard_path(staged, num_shards))


def _snapshot(name: str, value: object) -> "torch.Tensor":
    """Always a copy: tensors may share storage, and an iterator may reuse one buffer."""
    import numpy as np
    import torch

    if isinstance(value, np.ndarray) and value.dtype.kind in "fiub":
        return torch.from_numpy(np.array(value, value.dtype.newbyteorder("="), order="C"))
    if not isinstance(value, torch.Tensor):
        raise ValueError(f"{name!r} must be a tensor, not {type(value).__name__}")
    if hasattr(value, "full_tensor"):
        raise ValueError(f"{name!r} is one rank's share of a tensor; pass its full_tensor()")
    if value.is_meta or value.is_quantized or value.layout != torch.strided:
        raise ValueError(f"{name!r} is a meta, quantized or sparse tensor; pass its dense values")
    return value.detach().to("cpu", copy=True).contiguous()
