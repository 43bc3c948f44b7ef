"""Pausing and sleeping. Only a holder of the core client's lock calls this.

A pause is an entry in the backlog, which holds back all that stands behind it. Sleep is a pause
that also ends the cores, so all their memory is free, and waking starts them as after a crash: from
the checkpoint and every update since. Older weights have no way to come back.
"""

from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from typing import Any, Literal

from samebit.frontend.api.errors import EnginePausedError
from samebit.frontend.core_client.futures import settle
from samebit.frontend.core_client.open_requests import OpenRequests, Pause, WeightUpdate
from samebit.frontend.core_client.supervisor import Supervisor

PauseMode = Literal["abort", "wait", "keep"]
WakeTag = Literal["weights", "kv_cache", "scheduling"]


class Pausing:
    def __init__(
        self,
        requests: OpenRequests,
        supervisors: Sequence[Supervisor],
        flush: Callable[[Pause], None],  # settles its `flushed`, once the cores have gone quiet
    ) -> None:
        # Any thread may read these two.
        self.pause: Pause | None = None
        self.asleep: frozenset[str] = frozenset()  # the tags that `wake_up` has yet to be given
        self._requests, self._supervisors, self._flush = requests, supervisors, flush
        self._is_resting = False  # the cores have been told to end
        self._pausing: list[Future[None]] = []
        self._waking: list[Future[bool]] = []

    @property
    def is_changing(self) -> bool:
        return bool(self._pausing or self._waking)

    @property
    def futures(self) -> list[Future[Any]]:
        return [*self._pausing, *self._waking]

    def refusal(self) -> EnginePausedError:
        if tags := sorted(self.asleep):
            return EnginePausedError(f"the engine is asleep; call wake_up, with the tags {tags}")
        return EnginePausedError("the engine is paused; call resume_generation or wake_up")

    def begin(self, pause: Pause, mode: PauseMode, sleeps: bool, future: Future[None]) -> None:
        """It takes the place of any pause before it."""
        backlog = self._requests.backlog
        self._lift()
        if mode == "abort":
            self._requests.abort_all()
        if self._is_resting:
            backlog.appendleft(pause)
        elif mode == "keep":
            self._requests.take_back()
            num_updates = 0  # that wait for nothing, and so have no reason to be held back
            while num_updates < len(backlog) and isinstance(backlog[num_updates], WeightUpdate):
                num_updates += 1
            backlog.insert(num_updates, pause)
        else:
            backlog.append(pause)
        self.pause = pause
        self.asleep = frozenset(("weights", "kv_cache")) if sleeps else self.asleep
        self._pausing.append(future)

    def wake(self, tags: Iterable[str], future: Future[bool]) -> None:
        """The cores start with the weights. The pause ends once nothing is asleep."""
        self.asleep = self.asleep.difference(tags)
        if "weights" not in self.asleep:
            self._set_resting(False)
        if not self.asleep:
            self._lift()
            self.pause = None
        self._waking.append(future)

    def queue_update(self, update: WeightUpdate) -> None:
        """In a pause it goes ahead of what is held back. Raises if it may not."""
        backlog = self._requests.backlog
        if self.pause is None:
            backlog.append(update)
            return
        if "weights" in self.asleep:
            raise self.refusal()
        place = backlog.index(self.pause)
        held = list(backlog)[place + 1 :]
        if any(isinstance(entry, WeightUpdate) for entry in held):
            raise EnginePausedError("an earlier update waits for kept requests; resume them first")
        if self._requests.any_has_started(held):
            raise EnginePausedError(
                "the pause keeps requests that began under the present weights, and no result may "
                "mix two versions; pause with mode='abort' or 'wait', and update then"
            )
        backlog.insert(place, update)

    def advance(self, *, is_updating: bool, cores_are_up: bool) -> None:
        if self._pausing and self._has_stopped(is_updating):
            while self._pausing:
                settle(self._pausing.pop(), None)
        if cores_are_up or "weights" in self.asleep:
            while self._waking:
                settle(self._waking.pop(), not self.asleep)

    def _has_stopped(self, is_updating: bool) -> bool:
        if (pause := self.pause) is None:
            return True  # it was lifted before it took hold
        if not pause.is_reached:
            if is_updating or not self._requests.stands_at(pause):
                return False
            pause.is_reached = True
            self._flush(pause)
        if not pause.flushed.done() or "weights" not in self.asleep:
            return pause.flushed.done()
        self._set_resting(True)
        return all(supervisor.is_resting for supervisor in self._supervisors)

    def _set_resting(self, is_resting: bool) -> None:
        if is_resting != self._is_resting:
            self._is_resting = is_resting
            for supervisor in self._supervisors:
                supervisor.set_resting(is_resting)

    def _lift(self) -> None:
        if self.pause is not None:
            self._requests.backlog.remove(self.pause)
