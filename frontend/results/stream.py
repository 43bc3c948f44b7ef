"""Where the core client's thread leaves a call's results, and where the caller waits for them.

Outputs are not queued. Tokens gather in each request's state until the reader takes them, so a slow
reader costs no memory beyond the result and holds up nobody.
"""

import asyncio
import threading
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from queue import SimpleQueue
from typing import Any, Self

from samebit.frontend.api.errors import EngineDeadError, RequestFailedError
from samebit.frontend.results.request_state import RequestState

Waiter = asyncio.Future[None] | SimpleQueue[None]


class OutputCollector:
    def __init__(self, states: list[RequestState]) -> None:
        self.states = states
        self.lock = threading.Lock()  # guards the states too
        self.num_unread = len(states)  # requests whose last output has not been taken
        self._ready: deque[int] = deque()
        self._listed: set[int] = set()
        self._death: str | None = None
        self._waiter: Waiter | None = None

    @property
    def has_output(self) -> bool:
        return bool(self._ready)

    def post(self, index: int) -> Waiter | None:
        """Lists a request as ready, under the lock. Returns the waiting reader to wake, if any."""
        if index not in self._listed:
            self._listed.add(index)
            self._ready.append(index)
        waiter, self._waiter = self._waiter, None
        return waiter

    def report_death(self, cause: str) -> None:
        with self.lock:
            self._death = cause
            waiter, self._waiter = self._waiter, None
        wake([waiter])

    def take(self, make_waiter: Callable[[], Waiter]) -> tuple[int, Any] | Waiter | None:
        """Returns (index, output or failure), or a waiter if none is ready, or None at the end."""
        with self.lock:
            while self._ready:
                index = self._ready.popleft()
                self._listed.remove(index)
                state = self.states[index]
                self.num_unread -= state.finished
                if (output := state.take()) is not None:
                    return index, output
            if not self.num_unread:
                return None
            if self._death is not None:
                raise EngineDeadError(self._death)
            self._waiter = make_waiter()
            return self._waiter


def wake(waiters: Iterable[Waiter | None]) -> None:
    """Wakes the readers, with one call for each event loop however many streams it has."""
    by_loop: defaultdict[asyncio.AbstractEventLoop, list[asyncio.Future[None]]] = defaultdict(list)
    for waiter in waiters:
        if isinstance(waiter, SimpleQueue):
            waiter.put(None)
        elif waiter is not None:
            by_loop[waiter.get_loop()].append(waiter)
    for loop, futures in by_loop.items():
        with suppress(RuntimeError):  # the loop is closed
            loop.call_soon_threadsafe(_resolve, futures)


def _resolve(futures: list[asyncio.Future[None]]) -> None:
    for future in futures:
        if not future.done():
            future.set_result(None)


class Stream:
    """Yields (request index, output) to one reader. Closing or dropping it aborts the rest."""

    def __init__(
        self, collector: OutputCollector, cancel: Callable[[OutputCollector], None]
    ) -> None:
        self._collector = collector
        self._cancel = cancel
        self._is_closed = False

    @property
    def has_output(self) -> bool:
        """Whether some request has an output that can be taken without waiting."""
        return self._collector.has_output

    @property
    def is_exhausted(self) -> bool:
        return not self._collector.num_unread

    def poll(self, wake_ups: SimpleQueue[None]) -> Any:
        """Returns the next output or failure, or None. Then `wake_ups` is told when one comes."""
        item = self._collector.take(lambda: wake_ups)
        return item[1] if isinstance(item, tuple) else None

    def wait_for_each(self) -> Iterator[tuple[int, Any]]:
        """Yields each output, blocking this thread. A failed request yields its error."""
        while (item := self._collector.take(SimpleQueue)) is not None:
            if isinstance(item, SimpleQueue):
                item.get()
            elif isinstance(item, tuple):
                yield item

    async def next_or_failure(self) -> tuple[int, Any] | None:
        """Returns (index, output or RequestFailedError), or None at the end."""
        while isinstance(item := self._collector.take(asyncio.Future), asyncio.Future):
            await item
        assert not isinstance(item, SimpleQueue)
        return item

    def close(self) -> None:
        if not self._is_closed and self._collector.num_unread:
            self._is_closed = True
            self._cancel(self._collector)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> tuple[int, Any]:
        while isinstance(item := self._collector.take(asyncio.Future), asyncio.Future):
            await item
        if not isinstance(item, tuple):
            raise StopAsyncIteration
        if isinstance(item[1], RequestFailedError):
            raise item[1]
        return item

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __del__(self) -> None:
        self.close()
