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
INDEX_FILE = "model.safetensors.index.json"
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


def indexed_shards(folder: Path) -> list[str]:
    return sorted(set(read_json(folder / INDEX_FILE, _Index).weight_map.values()))


def weight_files(folder: Path) -> list[Path]:
    single, index = folder / "model.safetensors", folder / INDEX_FILE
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
