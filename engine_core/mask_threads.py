"""The threads that compile grammars and compute masks. Slow work cannot take them all."""

import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

_NUM_THREADS = 16  # for quick jobs, and as many for slow ones
_MAX_SPARE_THREADS = 128
# A job that needs more CPU time is slow. Quick threads that start none for as long are stuck.
SLOW_SECONDS = 0.02


class MaskThreads:
    """Jobs that are expected to be slow have threads of their own, and wait only for each other.

    A slow grammar shows only once it runs. So if every quick thread is stuck, the jobs that wait
    for one get a spare thread each.
    """

    def __init__(self) -> None:
        self._quick, self._slow, self._spare = (
            ThreadPoolExecutor(size, thread_name_prefix="samebit-grammar")
            for size in (_NUM_THREADS, _NUM_THREADS, _MAX_SPARE_THREADS)
        )
        self._queued: deque[tuple[Future[None], Callable[[], None]]] = deque()  # as quick
        self._last_start = 0.0

    def submit(self, job: Callable[[], None], *, is_slow: bool = False) -> None:
        """Queues a job on the slow threads or the quick ones. Any thread may call this."""
        if is_slow:
            self._slow.submit(job)
            return
        if not self._queued:
            self._last_start = time.monotonic()
        self._queued.append((self._quick.submit(self._run_quick, job), job))

    def relieve_stuck(self) -> None:
        """Moves queued jobs to spare threads if the quick ones are stuck. Call between steps."""
        is_stuck = time.monotonic() - self._last_start > SLOW_SECONDS
        while self._queued and (is_stuck or _has_started(self._queued[0][0])):
            future, job = self._queued.popleft()
            if future.cancel():
                self._spare.submit(job)

    def close(self) -> None:
        for pool in (self._quick, self._slow, self._spare):
            pool.shutdown(cancel_futures=True)

    def _run_quick(self, job: Callable[[], None]) -> None:
        self._last_start = time.monotonic()
        job()


def _has_started(future: Future[None]) -> bool:
    return future.running() or future.done()
