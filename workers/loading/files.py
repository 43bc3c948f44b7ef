"""Which files of a model's folder hold its weights, and reading the JSON files beside them."""

import json
import re
from collections import Counter
from pathlib import Path
from typing import Any, TypeVar

import msgspec
from msgspec import Struct

from samebit.workers.protocol import CheckpointError

T = TypeVar("T")
SINGLE_FILE, INDEX_FILE = "model.safetensors", "model.safetensors.index.json"
DRAFT_FILES = ("mtp.safetensors", "model_mtp.safetensors")  # which an index often leaves out
MODELOPT_FILE = "hf_quant_config.json"
_SHARD_NAME = re.compile(r"(.*)-\d{5,6}-of-(\d{5,6})\.safetensors")


class _Index(Struct):
    weight_map: dict[str, str]


def read_json(path: Path, shape: type[T]) -> T:
    """Takes what Python's `json` writes, `Infinity` too, and a byte-order mark."""
    try:
        return msgspec.convert(json.loads(path.read_bytes()), shape)
    except OSError as error:
        raise CheckpointError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise CheckpointError(f"{path} is not valid: {error}") from None


def read_optional_json(path: Path) -> dict[str, Any]:
    """Returns a JSON object, which is empty if the file is not there."""
    return read_json(path, dict[str, Any]) if path.exists() else {}


def path_inside(folder: Path, name: str) -> Path:
    if Path(name).is_absolute() or ".." in Path(name).parts:
        raise CheckpointError(f"the checkpoint names {name!r}, which is outside its folder")
    return folder / name


def read_index(folder: Path) -> dict[str, str]:
    """Returns the name of each tensor's shard, or nothing if the folder has no index."""
    return read_json(path, _Index).weight_map if (path := folder / INDEX_FILE).exists() else {}


def indexed_shards(folder: Path) -> list[str]:
    return sorted(set(read_index(folder).values()))


def added_shards(folder: Path) -> list[str]:
    """Returns the files that an index lists beside model.safetensors.

    llm-compressor adds a tower and a draft layer so. Any other index was left by an earlier save.
    """
    try:
        names = indexed_shards(folder)
    except CheckpointError:
        return []
    return [name for name in names if name != SINGLE_FILE] if SINGLE_FILE in names else []


def weight_files(folder: Path) -> list[Path]:
    single, index = folder / SINGLE_FILE, folder / INDEX_FILE
    if single.exists():
        return [single]
    if index.exists():
        names = indexed_shards(folder)
        if missing := [name for name in names if not path_inside(folder, name).exists()]:
            raise CheckpointError(f"{index} lists shards that are missing: {', '.join(missing)}")
        return [folder / name for name in names]
    if files := sorted(folder.glob("*.safetensors")):
        _require_all_shards(folder, files)
        return files
    refuse_gguf_files(folder)
    for pattern in ("pytorch_model*.bin", "*.pt", "*.pth"):
        for other in folder.glob(pattern):
            raise CheckpointError(
                f"{folder} has {other.name} but no safetensors file; "
                "load the model with transformers and call save_pretrained"
            )
    raise CheckpointError(f"{folder} has no safetensors file")


def refuse_gguf_files(folder: Path) -> None:
    if names := ", ".join(sorted(file.name for file in folder.glob("*.gguf"))):
        raise CheckpointError(f"{folder} holds GGUF files; choose one and give its path: {names}")


def _require_all_shards(folder: Path, files: list[Path]) -> None:
    """Refuses missing shards by the others' names, as the index is the last file to be saved."""
    counts = Counter(match.groups() for f in files if (match := _SHARD_NAME.fullmatch(f.name)))
    for (stem, total), count in counts.items():
        if count < int(total):
            raise CheckpointError(
                f"{folder} has only {count} of the {int(total)} shards {stem}-*-of-{total}"
                ".safetensors; finish saving or copying it"
            )
