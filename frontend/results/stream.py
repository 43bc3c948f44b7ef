"""Where the core client's thread leaves a call's results, and where the caller waits for them.

Outputs are not queued. Tokens gather in each request's state until the reader takes them, so a slow
reader costs no memory beyond the result and holds up nobody.
"""

import asyncio
import threading
from collections import defaultdict, deque
from collections.abc import Awaitable, Callable, Iterable, Iterator
from contextlib import suppress
from queue import SimpleQueue
from typing import Any, Self

from samebit.frontend.api.errors import EngineDeadError, RequestFailedError
from samebit.frontend.results.request_state import RequestState

Rest = Callable[[], Awaitable[object]]
# Takes a request's index and its output. If it has to wait for something, it returns the rest of
# its work, and gets no output until that is done.
Handler = Callable[[int, Any], Rest | None]


class LoopReader:
    """One wait on an event loop. A handler reads meanwhile, without waking the task that waits."""

    __slots__ = ("_collector", "_handler", "loop", "stopped")

    def __init__(self, collector: "OutputCollector", handler: Handler | None) -> None:
        self._collector, self._handler = collector, handler
        self.loop = asyncio.get_running_loop()
        # An error is its result, as `set_exception` would refuse a StopIteration.
        self.stopped: asyncio.Future[Rest | Exception | None] = self.loop.create_future()

    def read(self) -> None:
        """Hands over what is ready, and ends the wait if the task has something to do."""
        collector, handler, stopped = self._collector, self._handler, self.stopped
        if stopped.done():  # or cancelled
            return
        if handler is None:
            if collector.ready or collector.death is not None:
                stopped.set_result(None)
            return
        try:
            rest = None
            while rest is None and (item := collector.take()):
                index, output = item
                if isinstance(output, RequestFailedError):
                    raise output
                rest = handler(index, output)
        except Exception as error:  # it is this reader's alone
            stopped.set_result(error)
        else:
            if rest is not None or not collector.num_unread:
                stopped.set_result(rest)


Waiter = LoopReader | SimpleQueue[None]


class OutputCollector:
    __slots__ = ("death", "lock", "num_unread", "ready", "states", "waiter")

    def __init__(self, states: list[RequestState]) -> None:
        self.states = states
        self.lock = threading.Lock()  # guards the states too
        self.num_unread = len(states)  # requests whose last output has not been taken
        self.ready: deque[int] = deque()  # the indices of the states that have an output
        self.waiter: Waiter | None = None  # a reader sets it before it looks at `ready`
        self.death: str | None = None  # its cause, once the engine is dead

    def post(self, index: int) -> Waiter | None:
        """Lists a request that had no output and has one now. Returns the reader to wake.

        The caller holds the lock. No reader waits while `ready` has an entry, so only the first
        entry has to wake one.
        """
        self.ready.append(index)
        return self.waiter if len(self.ready) == 1 else None

    def report_death(self, cause: str) -> None:
        self.death = cause
        wake([self.waiter])

    def take(self) -> tuple[int, Any] | None:
        """Returns (index, output or failure), or None if no request is ready."""
        death = self.death  # read first, as outputs that came before it are still given out
        while self.ready:
            with self.lock:
                index = self.ready.popleft()
                state = self.states[index]
                self.num_unread -= state.finished
                if (output := state.take()) is not None:
                    return index, output
        if death is not None and self.num_unread:
            raise EngineDeadError(death)
        return None


def wake(waiters: Iterable[Waiter | None]) -> None:
    """Wakes the readers, with one call for each event loop however many streams it has."""
    by_loop: defaultdict[asyncio.AbstractEventLoop, list[LoopReader]] = defaultdict(list)
    for waiter in waiters:
        if isinstance(waiter, LoopReader):
            by_loop[waiter.loop].append(waiter)
        elif waiter is not None:
            waiter.put(None)
    for loop, readers in by_loop.items():
        with suppress(RuntimeError):  # the loop is closed
            loop.call_soon_threadsafe(_read_each, readers)


def _read_each(readers: list[LoopReader]) -> None:
    for reader in readers:
        reader.read()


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
        return bool(self._collector.ready)

    @property
    def is_exhausted(self) -> bool:
        return not self._collector.num_unread

    def poll(self, wake_ups: SimpleQueue[None]) -> Any:
        """Returns the next output or failure, or None. Then `wake_ups` is told when one comes."""
        self._collector.waiter = wake_ups
        item = self._collector.take()
        return item and item[1]

    def wait_for_each(self) -> Iterator[tuple[int, Any]]:
        """Yields each output, blocking this thread. A failed request yields its error."""
        self._collector.waiter = wake_ups = SimpleQueue[None]()
        while self._collector.num_unread:
            if item := self._collector.take():
                yield item
            elif self._collector.num_unread:
                wake_ups.get()

    async def next_or_failure(self) -> tuple[int, Any] | None:
        """Returns (index, output or RequestFailedError), or None at the end."""
        while (item := self._collector.take()) is None and self._collector.num_unread:
            await self._wait(None)
        return item

    async def for_each(self, handler: Handler) -> None:
        """Like `async for`, but the loop calls `handler` itself, with no switch to this task.

        So one wake-up of the loop carries a whole step's outputs to all their handlers.
        """
        while rest := await self._wait(handler):
            await rest()

    async def _wait(self, handler: Handler | None) -> Rest | None:
        self._collector.waiter = reader = LoopReader(self._collector, handler)
        try:
            reader.read()
            if isinstance(outcome := await reader.stopped, Exception):
                raise outcome
            return outcome
        finally:
            if self._collector.waiter is reader:  # a cancelled wait can end after the next began
                self._collector.waiter = None  # or a cycle would keep the results until a GC

    def close(self) -> None:
        if not self._is_closed and self._collector.num_unread:
            self._is_closed = True
            self._cancel(self._collector)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> tuple[int, Any]:
        if (item := await self.next_or_failure()) is None:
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
