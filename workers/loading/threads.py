"""Advances several iterators at once, as a tensor is hashed in order but tensors in any order."""

from collections.abc import Generator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice
from queue import SimpleQueue
from typing import TypeVar

T = TypeVar("T")


def side_by_side(iterators: Iterator[Iterator[T]], num_threads: int) -> Generator[T, None, None]:
    """Yields the items of all, as they come. Each open iterator runs at most one item ahead."""
    threads = ThreadPoolExecutor(num_threads, "samebit-read")
    running: dict[Future[T | None], Iterator[T]] = {}
    done: SimpleQueue[Future[T | None]] = SimpleQueue()

    def advance(iterator: Iterator[T]) -> None:
        future = threads.submit(lambda: next(iterator, None))
        running[future] = iterator
        future.add_done_callback(done.put)

    try:
        for iterator in islice(iterators, num_threads + 2):  # so that no thread waits for ours
            advance(iterator)
        while running:
            iterator = running.pop(future := done.get())
            if (item := future.result()) is not None:
                advance(iterator)
                yield item
            elif following := next(iterators, None):
                advance(following)
    finally:
        threads.shutdown(cancel_futures=True)
