"""Spaces out the events of many streams, as writing them takes a core from the kernels."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager

from samebit.frontend.async_llm import AsyncLLM
from samebit.workers.resources import usable_cores

# An event costs about 0.1 ms, so this holds the server to about a twentieth of a core.
_SECONDS_PER_STREAM = 0.002
_LONGEST_PAUSE_SECONDS = 0.1


async def competes_for_cores(engine: AsyncLLM) -> bool:
    """Whether the kernels run on the CPU, and their threads leave the server no core."""
    if (await engine.stats()).cpu_isa is None:
        return False
    cores, num_ranks = (
        usable_cores(),
        engine.args.tensor_parallel_size * engine.args.data_parallel_size,
    )
    return num_ranks * (engine.args.num_threads or max(1, cores // num_ranks)) >= cores


class Pacer:
    """Tokens that come during a pause go into the next event. A lone stream never pauses."""

    def __init__(self, *, is_on: bool = False) -> None:
        self.is_on = is_on
        self._num_streams = 0

    @contextmanager
    def counting(self) -> Iterator[None]:
        self._num_streams += 1
        try:
            yield
        finally:
            self._num_streams -= 1

    async def pause(self) -> None:
        if num_others := self._num_streams - 1:
            await asyncio.sleep(min(_LONGEST_PAUSE_SECONDS, _SECONDS_PER_STREAM * num_others))
