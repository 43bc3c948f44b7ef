"""Finds the files beside a GGUF model: `mmproj` holds its tower, and `mtp-` its draft layer.

Only the names say that they belong.
"""

import re
from collections.abc import Iterable
from pathlib import Path

_TYPES = ("f16", "bf16", "f32", "q8_0")  # the preferred one first
_TYPE = re.compile(rf"(?<![a-z0-9])({'|'.join(_TYPES)})(?![a-z0-9])")
_ANY_TYPE = re.compile(r"(?<![a-z0-9])((ud-)?[it]?q\d\w*|b?f(16|32)|(mx|nv)fp4\w*)(?![a-z0-9])")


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
    return choose_mmproj(model, _files_in(_folders(model)))


def choose_mtp(model: Path, files: Iterable[Path]) -> Path | None:
    """Returns the file beside the model with the most words of its name, and with no others.

    The converter leaves the model's size out of this name. The model's own type is preferred.
    """
    ranks, (words, kind) = {}, _words_and_type(model.stem)
    for file in files:
        match = re.fullmatch(r"mtp-(.*?)(-00001-of-\d{5})?\.gguf", file.name, re.I)
        if match and file.parent in _mtp_folders(model) and not model.name.startswith("mtp-"):
            own, own_kind = _words_and_type(match[1])
            if own <= words:
                ranks[file] = -len(own), own_kind != kind, own_kind != "q8_0", str(file)
    return min(ranks, key=ranks.__getitem__, default=None)


def find_mtp(model: Path) -> Path | None:
    return choose_mtp(model, _files_in(_mtp_folders(model)))


def _files_in(folders: list[Path]) -> list[Path]:
    return [file for folder in folders for file in folder.glob("*.gguf")]


def _words_and_type(name: str) -> tuple[set[str], str]:
    name = name.lower()
    words = set(re.findall(r"[^\W_]+", _ANY_TYPE.sub("", name))) - {"model"}
    return words, match[0] if (match := _ANY_TYPE.search(name)) else ""


def _folders(model: Path) -> list[Path]:
    """A split model often lies in a subfolder that is named after its type."""
    folder = model.parent
    is_for_type = folder.name and f"{folder.name}-00001-of-".lower() in model.name.lower()
    return [folder, folder.parent] if is_for_type else [folder]


def _mtp_folders(model: Path) -> list[Path]:
    """Unsloth gives these files a subfolder."""
    return [folder / inner for folder in _folders(model) for inner in ("", "MTP")]


def _letters(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower())
