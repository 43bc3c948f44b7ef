"""Chooses the engine that checks each stored result, by the setup and arithmetic that it names.

The file may be a stranger's. So it cannot have code run, or a path read that the user has not
opened to it, and it has no say in where or how the engine runs.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import fields
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple, get_args, get_type_hints

import msgspec

from samebit.frontend.api.engine_args import EngineArgs
from samebit.frontend.api.flags import from_json
from samebit.frontend.api.limits import Limits
from samebit.frontend.api.setup import LOCAL, Setup
from samebit.frontend.batch.stored import Stored
from samebit.frontend.chat.formats import CALL_FORMS, THOUGHT_FORMS
from samebit.frontend.protocols.service import DESCRIBED_SETTINGS, Service
from samebit.workers.device import gpu_family
from samebit.workers.protocol import GpuFamily

_POOL_FLAGS = ("num_gpu_blocks_override", "block_size")


class Wanted(NamedTuple):
    """What a line asks to have loaded, less what the user has typed."""

    named: dict[str, Any]  # arguments of the engine, as the file has them
    replies: dict[str, Any]  # settings of the service, likewise
    derived: dict[str, Any]  # arguments that follow from the line's arithmetic and KV pool


def by_engine(
    typed: Mapping[str, Any], lines: Iterable[Stored]
) -> Iterator[tuple[Wanted | None, Iterator[Stored]]]:
    """Yields what to load, or None, and its lines, which must be read before the next engine's.

    `lines` may come from a pipe, so it is read once, and those of a later engine wait in memory.
    """
    device = typed.get("device", "auto")
    is_chosen = typed.get("emulate") or device not in ("auto", "cpu")
    own = (gpu_family() if device == "auto" else None) or "cpu"

    def wanted_by(stored: Stored) -> Wanted:
        setup = stored.setup or Setup()
        named = {k: v for k, v in setup.engine.items() if k not in typed and k not in LOCAL}
        if typed.get("model") not in (None, setup.engine.get("model")):
            named.pop("revision", None)
        derived: dict[str, Any] = {}
        if setup.kv_pool and not typed.keys() & {"kv_cache_memory_bytes", *_POOL_FLAGS}:
            derived |= zip(_POOL_FLAGS, setup.kv_pool, strict=True)
        if not is_chosen and stored.arithmetic != own:
            if stored.arithmetic in get_args(GpuFamily):
                derived["emulate"] = stored.arithmetic
            elif stored.arithmetic == "cpu":
                derived["device"] = "cpu"
        return Wanted(named, setup.replies, derived)

    def take(lines: Iterable[Stored], wanted: Wanted, others: list[Stored]) -> Iterator[Stored]:
        for stored in lines:
            if stored.has_claim and wanted_by(stored) != wanted:
                others.append(stored)
            else:
                yield stored

    rest = iter(lines)
    while first := next(rest, None):
        if first.has_claim:
            waiting: list[Stored] = []
            yield (wanted := wanted_by(first)), take(chain([first], rest), wanted, waiting)
            rest = iter(waiting)
        else:
            yield None, iter([first])


class Paths:
    """The folders in which a file may name paths."""

    def __init__(self, allowed: Sequence[Path], download_dir: str | None) -> None:
        from huggingface_hub.constants import HF_HUB_CACHE

        folders = (Path(), Path(download_dir or HF_HUB_CACHE), *allowed)
        self._folders = [folder.expanduser().resolve() for folder in folders]

    def allow(self, name: str) -> bool:
        """Whether the name is safe to load, be it a path, or a name or revision on the hub."""
        try:
            # A GGUF file's type follows its folder after a colon.
            paths = [Path(each).expanduser() for each in (name, name.rpartition(":")[0])]
            return all(self._holds(path) for path in paths)
        except (OSError, RuntimeError, ValueError):  # no such user, a loop of links, or a null
            return False

    def _holds(self, path: Path) -> bool:
        # The hub's cache joins a revision to a folder of its own, from which this would climb.
        is_inside = any(map(path.resolve().is_relative_to, self._folders))
        return is_inside and (".." not in path.parts or path.exists())


def safe_arguments(
    named: Mapping[str, Any], paths: Paths, refuse: Callable[[str], None]
) -> dict[str, Any]:
    """Returns the engine's arguments that a file may give, and calls `refuse` for each other."""
    declared = {each.name: each for each in (*fields(EngineArgs), *fields(Limits))}
    types = get_type_hints(EngineArgs) | get_type_hints(Limits)
    arguments = {}
    for name, value in named.items():
        flag = "--" + name.replace("_", "-")
        if name not in declared or name == "limits":
            raise ValueError(f"it was run with {flag}, which this release lacks; upgrade Samebit")
        is_json = declared[name].metadata.get("type") is from_json  # EngineArgs checks those
        value = _converted(flag, value, Any if is_json else types[name])
        if name == "trust_remote_code":
            refuse(f"it was run with {flag}, which only you can give")
        # Any text may be a path, so a new argument is confined without being known here.
        elif isinstance(value, str) and not paths.allow(value):
            how = "as MODEL" if name == "model" else f"as {flag}"
            refuse(
                f"it names {value!r}, which is outside this folder and the hub's cache; give it "
                f"or a copy {how}, or its folder as --allow-path"
            )
        else:
            arguments[name] = value
    return arguments


def safe_settings(named: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the settings of a Service. None of them is ever taken for a path."""
    if unknown := named.keys() - set(DESCRIBED_SETTINGS):
        raise ValueError(f"it was run with {min(unknown)}, which this release lacks; upgrade it")
    types = get_type_hints(Service)
    settings = {name: _converted(name, value, types[name]) for name, value in named.items()}
    for name, forms in (("tool_call_parser", CALL_FORMS), ("reasoning_parser", THOUGHT_FORMS)):
        if settings.get(name) not in (None, "auto", *forms):
            raise ValueError(f"it was run with the {name} {settings[name]!r}, which is unknown")
    return settings


def _converted(name: str, value: object, kind: Any) -> Any:
    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        raise ValueError(f"its {name} is malformed: {error}") from None
