"""Loads several tensors at once, as a tensor is hashed in order but tensors in any order."""

from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice
from queue import SimpleQueue

_Write = Callable[[], None]
Load = Iterator[_Write]  # reads one tensor a piece at a time, and yields the calls that write it


def write_on_readers(loads: Iterator[Load], num_threads: int) -> None:
    """Writes each piece on the thread that read it, whose cache still holds it."""

    def finish(load: Load) -> None:
        for write in load:
            write()

    with ThreadPoolExecutor(num_threads, "samebit-read") as threads:
        list(threads.map(finish, loads))


def write_on_caller(loads: Iterator[Load], num_threads: int) -> None:
    """Writes each piece on this thread, as it comes. Each open load runs one piece ahead."""
    threads = ThreadPoolExecutor(num_threads, "samebit-read")
    running: dict[Future[_Write | None], Load] = {}
    done: SimpleQueue[Future[_Write | None]] = SimpleQueue()

    def advance(load: Load) -> None:
        future = threads.submit(lambda: next(load, None))
        running[future] = load
        future.add_done_callback(done.put)

    try:
        for load in islice(loads, num_threads + 2):  # so that no thread waits for ours
            advance(load)
        while running:
            load = running.pop(future := done.get())
            if write := future.result():
                advance(load)
                write()
            elif following := next(loads, None):
                advance(following)
    finally:
        threads.shutdown(cancel_futures=True)
