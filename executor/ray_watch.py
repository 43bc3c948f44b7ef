"""Notices a Ray actor that has died or stalled."""

import time
from collections.abc import Collection
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from samebit.executor.activity import UNKNOWN
from samebit.executor.children import beat_interval, is_runnable
from samebit.executor.failures import describe_stall
from samebit.executor.interface import RankError

# Ray's handles, which have no types of their own to check.
Actor = Any
Call = Any

_START_SECONDS = 120.0  # for Ray to start a process


def result_of(rank: int, call: Call, timeout: float | None = None) -> Any:
    try:
        return ray.get(call, timeout=timeout)
    except ray.exceptions.RayTaskError as error:
        raise RankError(f"rank {rank} failed: {error.cause!r}") from None
    except ray.exceptions.RayError as error:
        raise RankError(f"rank {rank} was lost: {' '.join(str(error).split())}") from None


class ActorWatch:
    """Keeps one ping on its way to each actor. Silence is counted in checks, as for children."""

    def __init__(self, actors: list[Actor], nodes: list[str], stall_timeout: float) -> None:
        """Waits for the actors' processes to start."""
        self.interval = beat_interval(stall_timeout)
        self.descriptors: list[int] = []
        self._actors, self._nodes = actors, nodes
        self._stall_timeout = stall_timeout
        self._pings = [actor.ping.remote() for actor in actors]
        self.activity = [UNKNOWN] * len(actors)  # from the latest pings
        self._pids = [result_of(r, ping, _START_SECONDS)[0] for r, ping in enumerate(self._pings)]
        self._silence = [0.0] * len(actors)
        self._next_check = 0.0

    def check(self, readable: Collection[object]) -> None:
        if time.monotonic() < self._next_check:
            return
        self._next_check = time.monotonic() + self.interval
        for rank, ping in enumerate(self._pings):
            self._silence[rank] += self.interval
            if _is_done(ping):
                self.activity[rank] = result_of(rank, ping)[1]
                self._pings[rank], self._silence[rank] = self._actors[rank].ping.remote(), 0.0
                continue
            self.activity[rank] = UNKNOWN
            if self._silence[rank] > self._stall_timeout:
                if not self._is_runnable(rank) and not _is_done(ping):
                    raise RankError(f"rank {rank} {describe_stall(self._stall_timeout)}")
                self._silence[rank] = 0.0

    def _is_runnable(self, rank: int) -> bool:
        """Asks its node, as a rank that is short of CPU time is as silent as a stopped one."""
        there = NodeAffinitySchedulingStrategy(self._nodes[rank], soft=False)
        ask = ray.remote(num_cpus=0, max_retries=0, scheduling_strategy=there)(is_runnable)
        return bool(result_of(rank, ask.remote(self._pids[rank]), _START_SECONDS))


def _is_done(call: Call) -> bool:
    return bool(ray.wait([call], timeout=0)[0])
