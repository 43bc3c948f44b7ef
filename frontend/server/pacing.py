"""Spaces out the events of many streams, as writing them takes a core from the kernels."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager

# An event costs about 0.1 ms, so this holds the server to about a twentieth of a core.
_SECONDS_PER_STREAM = 0.002
_LONGEST_PAUSE_SECONDS = 0.1


class Pacer:
    """Tokens that come during a pause go into the next event. A lone stream never pauses."""

    def __init__(self) -> None:
        self._num_streams = 0

    @property
    def pause_seconds(self) -> float:
        return min(_LONGEST_PAUSE_SECONDS, _SECONDS_PER_STREAM * max(0, self._num_streams - 1))

    @contextmanager
    def counting(self) -> Iterator[None]:
        self._num_streams += 1
        try:
            yield
        finally:
            self._num_streams -= 1

    async def pause(self) -> None:
        if seconds := self.pause_seconds:
            await asyncio.sleep(seconds)
