"""Chooses the engine that checks each stored result, by the arithmetic that the result names."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain
from typing import Any, get_args

from samebit.frontend.api.engine_args import EngineArgs
from samebit.frontend.batch.stored import Stored
from samebit.workers.device import gpu_family
from samebit.workers.protocol import GpuFamily


def by_engine(
    given: EngineArgs, lines: Iterable[Stored]
) -> Iterator[tuple[EngineArgs, Iterator[Stored]]]:
    """Yields an engine's arguments and its lines, which must be read before the next engine's.

    `lines` may come from a pipe, so it is read once, and those of a later engine wait in memory.
    """
    is_chosen = given.emulate or given.device not in ("auto", "cpu")
    own = (gpu_family() if given.device == "auto" else None) or "cpu"

    def changes_for(stored: Stored) -> dict[str, Any]:
        if is_chosen or stored.arithmetic == own:
            return {}
        if stored.arithmetic in get_args(GpuFamily):
            return {"emulate": stored.arithmetic}
        return {"device": "cpu"} if stored.arithmetic == "cpu" else {}

    def take(
        lines: Iterable[Stored], changes: dict[str, Any], others: list[Stored]
    ) -> Iterator[Stored]:
        for stored in lines:
            if stored.has_claim and changes_for(stored) != changes:
                others.append(stored)
            else:
                yield stored

    rest = iter(lines)
    while opening := _up_to_a_claim(rest):
        changes = changes_for(opening[-1])
        waiting: list[Stored] = []
        yield replace(given, **changes), take(chain(opening, rest), changes, waiting)
        rest = iter(waiting)


def _up_to_a_claim(lines: Iterator[Stored]) -> list[Stored]:
    """Reads lines until one needs a model, and returns them with that one."""
    opening = []
    for stored in lines:
        opening.append(stored)
        if stored.has_claim:
            break
    return opening
