"""Where the dispatcher's thread leaves a call's results, and where the caller waits for them.

News is not queued. It gathers in each job until the reader takes it, so a slow reader costs no
memory beyond the result and holds up nobody.
"""

import asyncio
import threading
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from queue import SimpleQueue
from typing import Any, Self

from samebit.frontend.errors import EngineDeadError, RequestFailedError
from samebit.frontend.jobs import Job

Bell = asyncio.Future[None] | SimpleQueue[None]


class Mailbox:
    def __init__(self, jobs: list[Job]) -> None:
        self.jobs = jobs
        self.lock = threading.Lock()  # guards the jobs too
        self.num_unread = len(jobs)  # jobs whose last output has not been taken
        self._news: deque[int] = deque()
        self._listed: set[int] = set()
        self._failures: dict[int, str] = {}
        self._death: str | None = None
        self._bell: Bell | None = None

    @property
    def has_news(self) -> bool:
        return bool(self._news)

    def post(self, index: int, failure: str | None = None) -> Bell | None:
        """With the lock held. Returns a bell for the caller to ring."""
        if failure is not None:
            self._failures[index] = failure
        if index not in self._listed:
            self._listed.add(index)
            self._news.append(index)
        bell, self._bell = self._bell, None
        return bell

    def report_death(self, cause: str) -> None:
        with self.lock:
            self._death = cause
            bell, self._bell = self._bell, None
        ring([bell])

    def take(self, make_bell: Callable[[], Bell]) -> tuple[int, Any] | Bell | None:
        """A job's index with its output or failure; or a bell to wait for; or None at the end."""
        with self.lock:
            while self._news:
                index = self._news.popleft()
                self._listed.remove(index)
                job = self.jobs[index]
                job.has_news = False
                self.num_unread -= job.finished
                if index in self._failures:
                    return index, RequestFailedError(self._failures[index])
                if (output := job.take()) is not None:
                    return index, output
            if not self.num_unread:
                return None
            if self._death is not None:
                raise EngineDeadError(self._death)
            self._bell = make_bell()
            return self._bell


def ring(bells: Iterable[Bell | None]) -> None:
    """Each event loop is woken once, however many of its streams have news."""
    by_loop: defaultdict[asyncio.AbstractEventLoop, list[asyncio.Future[None]]] = defaultdict(list)
    for bell in bells:
        if isinstance(bell, SimpleQueue):
            bell.put(None)
        elif bell is not None:
            by_loop[bell.get_loop()].append(bell)
    for loop, futures in by_loop.items():
        with suppress(RuntimeError):  # the loop is closed
            loop.call_soon_threadsafe(_resolve, futures)


def _resolve(futures: list[asyncio.Future[None]]) -> None:
    for future in futures:
        if not future.done():
            future.set_result(None)


class Stream:
    """Yields (index of the job, output), to one reader. Closing or dropping it aborts the rest."""

    def __init__(self, mailbox: Mailbox, cancel: Callable[[Mailbox], None]) -> None:
        self._mailbox = mailbox
        self._cancel = cancel
        self._is_closed = False

    @property
    def has_news(self) -> bool:
        """Whether some job has an output that can be taken without waiting."""
        return self._mailbox.has_news

    def wait_for_each(self) -> Iterator[tuple[int, Any]]:
        """Blocks this thread. A job that failed yields its RequestFailedError."""
        while (item := self._mailbox.take(SimpleQueue)) is not None:
            if isinstance(item, SimpleQueue):
                item.get()
            elif isinstance(item, tuple):
                yield item

    async def next_or_failure(self) -> tuple[int, Any] | None:
        """None at the end. A job that failed gives its RequestFailedError."""
        make_bell = asyncio.get_running_loop().create_future
        while isinstance(item := self._mailbox.take(make_bell), asyncio.Future):
            await item
        assert not isinstance(item, SimpleQueue)
        return item

    def close(self) -> None:
        if not self._is_closed and self._mailbox.num_unread:
            self._is_closed = True
            self._cancel(self._mailbox)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> tuple[int, Any]:
        item = await self.next_or_failure()
        if item is None:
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
