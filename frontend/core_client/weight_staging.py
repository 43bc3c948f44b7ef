"""Copies a weight update into a private folder of safetensors.

Every rank reads its shard from that folder, and a restarted engine reads it again, so the caller is
free to go on training or to overwrite its checkpoint.
"""

import os
import shutil
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec

if TYPE_CHECKING:
    import torch

Weights = str | os.PathLike[str] | Mapping[str, Any] | Iterable[tuple[str, Any]]

# Staging holds this much in memory, plus one tensor.
SHARD_BYTES = 256 << 20
_INDEX = "model.safetensors.index.json"


class _Index(msgspec.Struct):
    weight_map: dict[str, str]


def stage_weights(weights: Weights, scratch_folder: str | os.PathLike[str]) -> str:
    """Returns a new folder inside `scratch_folder`. After an error nothing is left there."""
    staged = Path(tempfile.mkdtemp(prefix="weights-", dir=scratch_folder))
    try:
        if isinstance(weights, str | os.PathLike):
            _copy_checkpoint(Path(weights).expanduser(), staged)
        else:
            _write_tensors(weights.items() if isinstance(weights, Mapping) else weights, staged)
    except BaseException:
        shutil.rmtree(staged, ignore_errors=True)
        raise
    return str(staged)


def _shard_path(staged: Path, number: int) -> Path:
    return staged / f"model-{number:05}.safetensors"


def _copy_checkpoint(source: Path, staged: Path) -> None:
    files = _weight_files(source)
    versions = [_version(file) for file in files]
    # A hard link would be cheaper, but would follow a trainer that rewrites its file in place.
    for number, file in enumerate(files):
        shutil.copyfile(file, _shard_path(staged, number))
    if versions != [_version(file) for file in files]:
        raise ValueError(f"{source} changed while it was read; finish saving it, then update")


def _version(file: Path) -> tuple[int, int, int]:
    status = file.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns


def _weight_files(source: Path) -> list[Path]:
    """Chosen as transformers does, since a reused folder can hold an earlier save's files."""
    if source.is_file() and source.suffix == ".safetensors":
        return [source]
    if not source.is_dir():
        raise ValueError(f"{source} is neither a folder nor a .safetensors file")
    if (source / "model.safetensors").is_file():
        return [source / "model.safetensors"]
    if (source / _INDEX).is_file():
        try:
            index = msgspec.json.decode((source / _INDEX).read_bytes(), type=_Index)
        except msgspec.DecodeError as error:
            raise ValueError(f"{source / _INDEX} cannot be read: {error}") from None
        files = [source / name for name in sorted(set(index.weight_map.values()))]
    else:
        files = sorted(source.glob("*.safetensors"))
    if not files:
        raise ValueError(f"{source} holds no .safetensors file")
    for file in files:
        if not file.is_file():
            raise ValueError(f"the shard {file} is missing")
    return files


def _write_tensors(pairs: Iterable[tuple[str, Any]], staged: Path) -> None:
    from safetensors.torch import save_file

    if not isinstance(pairs, Iterable):
        raise ValueError(
            f"weights must be a folder, a mapping or (name, tensor) pairs, not "
            f"{type(pairs).__name__}; for a torch module, pass its named_parameters()"
        )
    names: set[str] = set()
    shard: dict[str, torch.Tensor] = {}
    num_shards = held = 0
    for pair in pairs:
        if not (isinstance(pair, tuple | list) and len(pair) == 2 and isinstance(pair[0], str)):
            raise ValueError(f"item {len(names)} of the update is not a (name, tensor) pair")
        name, value = pair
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
