"""Finds the `mmproj` file that holds a GGUF model's tower. Only the names say that they belong."""

import re
from collections.abc import Iterable
from pathlib import Path

_TYPES = ("f16", "bf16", "f32", "q8_0")  # the preferred one first
_TYPE = re.compile(rf"(?<![a-z0-9])({'|'.join(_TYPES)})(?![a-z0-9])")


def choose_mmproj(model: Path, files: Iterable[Path]) -> Path | None:
    """Returns a file beside the model that is named after it, or else one that names no model."""
    ranks = {}
    for file in files:
        if file.parent in _folders(model) and re.search(r"mmproj.*\.gguf$", file.name, re.I):
            name = file.stem.lower()
            owner = _letters(re.sub(r"mmproj|\bmodel\b", "", _TYPE.sub("", name)))
            kind = _TYPES.index(match[1]) if (match := _TYPE.search(name)) else len(_TYPES)
            if owner in _letters(model.stem):
                ranks[file] = -len(owner), kind, str(file)
    return min(ranks, key=ranks.__getitem__, default=None)


def find_mmproj(model: Path) -> Path | None:
    return choose_mmproj(model, (file for at in _folders(model) for file in at.glob("*.gguf")))


def _folders(model: Path) -> list[Path]:
    """A split model often lies in a subfolder that is named after its type."""
    folder = model.parent
    is_for_type = folder.name and f"{folder.name}-00001-of-".lower() in model.name.lower()
    return [folder, folder.parent] if is_for_type else [folder]


def _letters(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower())
