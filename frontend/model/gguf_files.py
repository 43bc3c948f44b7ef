"""Tells a GGUF file by its name or its first bytes, and picks one from a repository by its type."""

import re
from collections.abc import Iterable
from pathlib import Path

from samebit.workers.protocol import CheckpointError

_FIRST_PART = re.compile(r"(.*?)(?:-00001-of-\d{5}|(?<!-of-\d{5}))\.gguf", re.I)
# llama.cpp keeps vision towers and drafting heads in files of their own, and knows them by these.
_COMPANION = re.compile(r"mmproj|(^|/)(mtp|dflash|dspark|eagle3)-", re.I)
_MAYBE_COMPANION = re.compile(r"(mtp|dflash|dspark|eagle3)-[^/]*$")


def is_gguf(path: Path) -> bool:
    """Returns whether this is a GGUF file, by its suffix or, for Ollama's, its first bytes."""
    if not path.is_file():
        return False
    if path.suffix.lower() == ".gguf":
        return True
    try:
        with path.open("rb") as file:
            return file.read(4) == b"GGUF"
    except OSError as error:
        raise CheckpointError(f"cannot read {path}: {error.strerror}") from None


def choose_file(repository: str, wanted: str, files: Iterable[str]) -> str:
    """Returns the file that is named `wanted`, or whose name ends so, such as Q4_K_M."""
    stems = {name: match[1].lower() for name in files if (match := _FIRST_PART.fullmatch(name))}
    if wanted in stems:
        return wanted
    stems = {name: stem for name, stem in stems.items() if not _COMPANION.search(name)}
    ending = re.compile(rf"(.*[-_./])?{re.escape(wanted.lower())}")
    found = [name for name, stem in stems.items() if ending.fullmatch(stem)]
    found = [name for name in found if not _MAYBE_COMPANION.search(name)] or found
    if len(found) == 1:
        return found[0]
    if not stems:
        raise CheckpointError(f"{repository!r} has no GGUF file")
    problem = "several GGUF files" if found else "no GGUF file"
    raise CheckpointError(
        f"{repository!r} has {problem} for {wanted!r}; after the colon, give the type or the name "
        f"of one of these: {', '.join(sorted(found or stems))}"
    )
