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

    def changes(stored: Stored) -> dict[str, Any]:
        if is_chosen or stored.arithmetic == own:
            return {}
        if stored.arithmetic in get_args(GpuFamily):
            return {"emulate": stored.arithmetic}
        return {"device": "cpu"} if stored.arithmetic == "cpu" else {}

    def sift(lines: Iterable[Stored], wanted: dict[str, Any]) -> Iterator[Stored]:
        for stored in lines:
            if not stored.has_claim or changes(stored) == wanted:
                yield stored
            else:
                waiting.append(stored)

    while True:
        lines, opening = iter(lines), []
        for stored in lines:
            opening.append(stored)
            if stored.has_claim:
                break
        if not opening:
            return
        waiting: list[Stored] = []
        wanted = changes(opening[-1])
        yield replace(given, **wanted), sift(chain(opening, lines), wanted)
        lines = waiting
