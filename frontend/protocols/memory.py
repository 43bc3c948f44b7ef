"""One budget for the memory that all open requests take in this process.

A request has a lease, which it resizes before each costly step. It waits if the step does not fit.
Waiting requests hold memory too, so the oldest one is always left room: younger large ones do not
overtake it, and those whose waiting would block it are refused.
"""

import asyncio
import math
import time
from collections.abc import Callable
from itertools import count
from typing import Self

from samebit.frontend.protocols import heap
from samebit.frontend.protocols.errors import ApiError

_LARGE_BYTES = 8 << 20
# Shares of the budget. Each leaves room for the next, and the last for answers that grow.
_ONE_REQUEST = 0.8  # a request that may take more counts as this much, so it gets its turn
_WHEN_LARGE_ONES_WAIT = 0.87
_WHEN_SMALL_ONES_WAIT = 0.91
_WAIT_SECONDS = 120
_UNREAD_SECONDS = 60  # for which a client that reads nothing may keep others waiting
_MEASURE_SECONDS = 1


class Lease:
    """One request's part of a budget, in named shares. Without a budget it only counts."""

    def __init__(self, budget: "MemoryBudget | None" = None) -> None:
        self.number = 0  # older leases have lower ones
        self.held = 0
        self.measure: Callable[[], int] | None = None  # its results' bytes, once it is admitted
        self.on_eviction: Callable[[ApiError], object] = lambda error: None
        self.is_abandoned = False
        self.sending_since = math.inf  # while its reply waits for the client to read
        self._budget = budget
        self._shares: dict[str, int] = {}

    def __enter__(self) -> Self:
        if self._budget:
            self._budget.open(self)
        return self

    def __exit__(self, *exception: object) -> None:
        if self._budget:
            self._budget.close(self)

    @property
    def wanted(self) -> int:
        return sum(self._shares.values())

    @property
    def is_preparing_much(self) -> bool:
        return self.measure is None and self.held > _LARGE_BYTES

    @property
    def is_large_and_unread(self) -> bool:
        return self.held > _LARGE_BYTES and time.monotonic() - self.sending_since > _UNREAD_SECONDS

    async def hold(self, **shares: int) -> None:
        """Sets these shares, in bytes, and keeps the others. Waits for room, or raises a 429."""
        self._shares |= shares
        if self._budget:
            await self._budget.resize(self)

    async def hold_results(self, measure: Callable[[], int]) -> None:
        """Trades what preparing took for what `measure` says, which is asked again as they grow."""
        self.measure = measure
        await self.hold(preparing=0, images=0, results=measure())

    def measure_again(self) -> bool:
        """Returns whether it has results to measure."""
        if self.measure:
            self._shares["results"] = self.measure()
        return self.measure is not None


class MemoryBudget:
    """Grants, delays and evicts leases. Only the event loop calls it, so it takes no lock."""

    def __init__(self, limit: int) -> None:
        self.used = 0
        self._limit = limit
        self._freed = 0  # by large requests, since the allocator last gave memory back
        self._numbers = count()
        self._leases: set[Lease] = set()
        self._waiting: dict[Lease, asyncio.Future[bool]] = {}  # whether it was given room
        self._timer: asyncio.TimerHandle | None = None

    @property
    def num_waiting(self) -> int:
        return len(self._waiting)

    def open(self, lease: Lease) -> None:
        lease.number = next(self._numbers)
        self._leases.add(lease)
        if self._timer is None:
            self._measure_soon()

    def close(self, lease: Lease) -> None:
        self._leases.remove(lease)
        self._change(lease, -lease.held)
        self.abandon(lease)

    def abandon(self, lease: Lease) -> None:
        """Ends a lease's wait, and refuses its next step. It keeps what it holds."""
        lease.is_abandoned = True
        self._end_wait(lease, has_room=False)
        self._serve_waiting()

    async def resize(self, lease: Lease) -> None:
        if lease.is_abandoned:
            raise self.refusal()
        if self._growth(lease) <= 0 or (not self._waiting and self._fits(lease)):
            self._grant(lease)
            self._serve_waiting()
            return
        loop = asyncio.get_running_loop()
        self._waiting[lease] = outcome = loop.create_future()
        deadline = loop.call_later(_WAIT_SECONDS, self.abandon, lease)
        self._serve_waiting()
        try:
            if not await outcome:
                raise self.refusal()
        finally:
            deadline.cancel()

    def _growth(self, lease: Lease) -> int:
        return min(lease.wanted, int(_ONE_REQUEST * self._limit)) - lease.held

    def _ceiling(self, lease: Lease) -> float:
        is_large = lease.wanted > _LARGE_BYTES
        return self._limit * (_WHEN_LARGE_ONES_WAIT if is_large else _WHEN_SMALL_ONES_WAIT)

    def _fits(self, lease: Lease) -> bool:
        return self.used + self._growth(lease) <= self._ceiling(lease)

    def _room_beside(self, lease: Lease) -> float:
        """Returns the most that others may hold when this lease gets what it wants."""
        return self._ceiling(lease) - lease.held - self._growth(lease)

    def _grant(self, lease: Lease) -> None:
        self._change(lease, self._growth(lease))

    def _change(self, lease: Lease, growth: int) -> None:
        if growth < -_LARGE_BYTES:
            self._freed -= growth
        self.used += growth
        lease.held += growth
        if growth > 0 and self._freed and self.used + self._freed > self._limit:
            self._freed = 0
            heap.trim()

    def _end_wait(self, lease: Lease, *, has_room: bool) -> None:
        if (outcome := self._waiting.pop(lease, None)) and not outcome.cancelled():
            outcome.set_result(has_room)

    def _serve_waiting(self) -> None:
        oldest, spare = None, 0.0  # spare: what younger leases may still take without delaying it
        for lease in sorted(self._waiting, key=lambda lease: lease.number):
            growth = self._growth(lease)
            may_pass = oldest is None or lease.wanted <= _LARGE_BYTES or growth <= spare
            if may_pass and self._fits(lease):
                self._grant(lease)
                self._end_wait(lease, has_room=True)
                spare -= growth
            elif oldest is None:
                younger = sum(other.held for other in self._leases if other.number > lease.number)
                oldest, spare = lease, self._room_beside(lease) - younger
        if oldest is not None:
            others = sorted(self._waiting.keys() - {oldest}, key=lambda lease: lease.held)
            excess = sum(lease.held for lease in others) - self._room_beside(oldest)
            while excess > 0 and others:
                excess -= others[-1].held
                self._end_wait(others.pop(), has_room=False)

    def _measure_soon(self) -> None:
        self._timer = asyncio.get_running_loop().call_later(_MEASURE_SECONDS, self._measure)

    def _measure(self) -> None:
        """Counts answers as they grow. They cannot wait, so past the limit the largest ends."""
        running = [each for each in self._leases - self._waiting.keys() if not each.is_abandoned]
        for lease in running:
            if lease.measure_again():
                self._grant(lease)
        excess = sum(each.held for each in (*running, *self._waiting)) - self._limit
        if excess > 0 or self._waiting:
            for lease in sorted(running, key=lambda lease: -lease.held):
                has_grown = excess > 0 and lease.measure is not None
                if has_grown or (self._waiting and lease.is_large_and_unread):
                    excess -= lease.held
                    lease.is_abandoned = True
                    lease.on_eviction(self.refusal())
        if self.used > self._limit / 2:  # steps free memory as they go, and some after they end
            heap.trim()
        self._timer = None
        if self._leases:
            self._measure_soon()

    def refusal(self) -> ApiError:
        return ApiError(
            f"open requests leave this one no room in the {self._limit:,} bytes that they may "
            "take; try again later, or raise --max-memory-bytes",
            status=429,
            code="memory_full",
        )
