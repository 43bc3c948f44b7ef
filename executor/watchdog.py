"""Notices a step that hangs. Heartbeats cannot, as they come from a thread of their own.

A step has stalled when none of its threads has worked for `stall_timeout` seconds, or when one of
them spins: it has used far more CPU time than the step's arithmetic could take. A long prefill does
neither, and nor does a step on an overloaded machine. A thread sleeps while a GPU or its compiler
works, so there it may be idle for as long as it may spin.
"""

import threading
import time
from collections import deque
from collections.abc import Callable

from samebit.executor.activity import Activity, read_activity
from samebit.executor.children import beat_interval
from samebit.executor.interface import Executor
from samebit.workers.protocol import Step, StepResult

# The lowest rates that are believed, in bytes of weights applied to a row in a second: hundreds of
# times below one real core or GPU. Then seconds to spare, which on a GPU are for compiling.
_CPU = 1e8, 5.0
_GPU = 1e12, 120.0


class StepWatchdog:
    """Wraps an Executor for the thread that builds it. Another thread calls `on_stall(cause)`."""

    def __init__(
        self, executor: Executor, stall_timeout: float, on_stall: Callable[[str], object]
    ) -> None:
        self.infos = executor.infos
        self._executor = executor
        self._stall_timeout = stall_timeout
        self._on_stall = on_stall
        self._thread_id = threading.get_native_id()
        self._in_flight: deque[Step] = deque()
        self._num_calls = 0
        self._is_in_call = False
        self._closed = threading.Event()
        threading.Thread(target=self._watch, name="samebit-watchdog", daemon=True).start()

    def submit(self, step: Step) -> None:
        self._in_flight.append(step)
        self._begin_call()
        self._executor.submit(step)
        self._is_in_call = False

    def collect(self) -> StepResult:
        self._begin_call()
        result = self._executor.collect()
        self._is_in_call = False
        self._in_flight.popleft()
        return result

    def update_weights(self, folder: str) -> dict[str, str]:
        return self._executor.update_weights(folder)

    def rank_activity(self) -> list[Activity]:
        return self._executor.rank_activity()

    def close(self) -> None:
        self._closed.set()

    def _begin_call(self) -> None:
        self._num_calls += 1
        self._is_in_call = True

    def _watch(self) -> None:
        """Idleness is counted in checks, so time spent suspended is not held against a step."""
        timeout, interval = self._stall_timeout, beat_interval(self._stall_timeout)
        call, began, idle_seconds, cpu_seconds = 0, 0.0, 0.0, 0.0
        last: list[Activity] = []
        while not self._closed.wait(interval):
            if not self._is_in_call:
                continue
            now = [read_activity(self._thread_id), *self.rank_activity()]
            if call != self._num_calls:
                call, last, idle_seconds, cpu_seconds = self._num_calls, now, 0.0, 0.0
                began = time.monotonic()
                continue
            used, last = _most_cpu_seconds(last, now), now
            works = used > interval / 10 or any(thread.is_active for thread in now)
            idle_seconds = 0.0 if works else idle_seconds + interval
            # Ray's readings are renewed only during a long wait, so the first may be hours old.
            cpu_seconds = min(cpu_seconds + used, time.monotonic() - began)
            allowed = self._allowed_seconds()
            if idle_seconds > (limit := timeout if self.infos[0].cpu_isa else allowed):
                self._on_stall(f"a step stalled: it did no work for {limit:g} seconds")
            if cpu_seconds > allowed:
                self._on_stall(f"a step stalled: it spun for {cpu_seconds:.0f} seconds of CPU time")

    def _allowed_seconds(self) -> float:
        info = self.infos[0]
        rate, spare = _CPU if info.cpu_isa else _GPU
        # Attending to `hidden_size` positions costs a row no more than all of the weights do.
        rows = sum(
            count * (1 + (start + count) / info.model.hidden_size)
            for step in self._in_flight.copy()
            for start, count in zip(step.starts, step.counts, strict=True)
        )
        rows += sum(
            (work.stop - work.start) * (1 + work.tile.num_patches / info.model.hidden_size)
            for step in self._in_flight.copy()
            for work in step.tower_work
        )
        weight_bytes = sum(rank.weight_bytes for rank in self.infos)
        return self._stall_timeout + spare + rows * weight_bytes / rate


def _most_cpu_seconds(before: list[Activity], after: list[Activity]) -> float:
    """Returns the most CPU time that any one thread used. A reading of 0 means unknown."""
    pairs = zip(before, after, strict=True)
    return max((b.cpu_seconds - a.cpu_seconds for a, b in pairs if a.cpu_seconds), default=0.0)
