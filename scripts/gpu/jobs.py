"""Runs jobs in several processes, so that no fault, crash or hang of one costs any other."""

import multiprocessing
import time
import traceback
from collections import deque
from collections.abc import Callable
from multiprocessing.connection import wait
from typing import NamedTuple


class Job(NamedTuple):
    name: str
    run: Callable  # raises if the check fails, and may return what it found
    alone: bool = False  # it is timed, so nothing else may run meanwhile


class Outcome(NamedTuple):
    name: str
    seconds: float
    error: str | None
    found: object = None


def run_jobs(jobs, num_processes, job_seconds, total_seconds):
    """Yields outcomes as they come. Jobs start in order, and none outlives `total_seconds`.

    Processes are forked, so the caller must not have started CUDA.
    """
    waiting, idle, busy = deque(range(len(jobs))), [], {}
    deadline = time.monotonic() + total_seconds

    def may_start():
        if any(jobs[index].alone for index in (waiting[0], *(p.index for p in busy.values()))):
            return not busy
        return len(busy) < num_processes

    try:
        while (waiting or busy) and time.monotonic() < deadline:
            while waiting and may_start():
                job = jobs[waiting[0]]
                while job.alone and idle:  # they hold the GPU's memory
                    idle.pop().stop()
                process = idle.pop() if idle else _Process(jobs)
                process.start(waiting.popleft(), job_seconds)
                busy[process.pipe] = process
            first_end = min(deadline, *(process.due for process in busy.values()))
            ready = wait(busy, min(first_end - time.monotonic(), 3600))
            for process in [
                p for p in busy.values() if p.pipe in ready or p.due < time.monotonic()
            ]:
                outcome = busy.pop(process.pipe).finish()
                # One error of CUDA's would fail all later work in that process.
                if outcome.error or jobs[process.index].alone:
                    process.stop()
                else:
                    idle.append(process)
                yield outcome
    finally:
        for process in (*idle, *busy.values()):
            process.stop()


class _Process:
    def __init__(self, jobs):
        context = multiprocessing.get_context("fork")
        self._jobs, (self.pipe, theirs) = jobs, context.Pipe()
        self._child = context.Process(target=self._serve, args=(theirs,))
        self._child.start()
        theirs.close()

    def _serve(self, pipe):
        self.pipe.close()
        while True:
            job = self._jobs[pipe.recv()]
            try:
                pipe.send((None, job.run()))
            except Exception:
                pipe.send((traceback.format_exc(limit=-6), None))

    def start(self, index, seconds):
        self.index, self._started = index, time.monotonic()
        self.due = self._started + seconds
        self.pipe.send(index)

    def finish(self):
        seconds = round(time.monotonic() - self._started, 1)
        try:
            answer = self.pipe.recv() if self.pipe.poll() else ("it ran out of time",)
        except (EOFError, ConnectionError):
            self._child.join()
            answer = (f"its process died with status {self._child.exitcode}",)
        return Outcome(self._jobs[self.index].name, seconds, *answer)

    def stop(self):
        self._child.kill()
        self._child.join()
