"""Pausing and sleeping. Only a holder of the core client's lock calls this.

A pause is an entry in the backlog, which holds back all that stands behind it. Sleep is a pause
that also ends the cores, so all their memory is free, and waking starts them as after a crash: from
the checkpoint and every update since. Older weights have no way to come back.
"""

from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from typing import Literal

from samebit.frontend.api.errors import EnginePausedError
from samebit.frontend.core_client.futures import resolve
from samebit.frontend.core_client.open_requests import OpenRequests, Pause
from samebit.frontend.core_client.routing import ReplicaState
from samebit.frontend.core_client.supervisor import Supervisor
from samebit.frontend.core_client.weight_staging import StagedUpdate

PauseMode = Literal["abort", "wait", "keep"]
WakeTag = Literal["weights", "kv_cache", "scheduling"]


class Pausing:
    def __init__(
        self,
        requests: OpenRequests,
        supervisors: Sequence[Supervisor],
        flush: Callable[[Pause], Future[None]],  # done once the cores have gone quiet
    ) -> None:
        # Any thread may read these two.
        self.pause: Pause | None = None
        self.asleep: frozenset[str] = frozenset()  # the tags that `wake_up` has yet to be given
        self._requests, self._supervisors, self._flush = requests, supervisors, flush
        self._pausing: list[Future[None]] = []
        self._waking: list[Future[bool]] = []

    @property
    def is_changing(self) -> bool:
        return bool(self._pausing or self._waking)

    def refusal(self) -> EnginePausedError:
        if tags := sorted(self.asleep):
            return EnginePausedError(f"the engine is asleep; call wake_up, with the tags {tags}")
        return EnginePausedError("the engine is paused; call resume_generation or wake_up")

    def begin(self, pause: Pause, mode: PauseMode, sleeps: bool, future: Future[None]) -> None:
        """Starts a pause, which replaces any earlier one."""
        backlog = self._requests.backlog
        self._lift()
        if mode == "abort":
            self._requests.abort_all()
        if self._supervisors[0].order == "sleep":
            backlog.appendleft(pause)
        elif mode == "keep":
            self._requests.take_back()
            num_updates = 0  # that wait for nothing, and so have no reason to be held back
            while num_updates < len(backlog) and isinstance(backlog[num_updates], StagedUpdate):
                num_updates += 1
            backlog.insert(num_updates, pause)
        else:
            backlog.append(pause)
        self.pause = pause
        self.asleep = frozenset(("weights", "kv_cache")) if sleeps else self.asleep
        self._pausing.append(future)

    def wake(self, tags: Iterable[str], future: Future[bool]) -> None:
        """The tag "weights" starts the cores. The pause ends once no tag is asleep."""
        self.asleep = self.asleep.difference(tags)
        if "weights" not in self.asleep:
            for supervisor in self._supervisors:
                supervisor.give_order("run")
        if not self.asleep:
            self._lift()
            self.pause = None
        self._waking.append(future)

    def queue_update(self, update: StagedUpdate) -> None:
        """Puts an update into the backlog, ahead of any pause, or raises EnginePausedError."""
        backlog = self._requests.backlog
        if self.pause is None:
            backlog.append(update)
            return
        if "weights" in self.asleep:
            raise self.refusal()
        place = backlog.index(self.pause)
        held = list(backlog)[place + 1 :]
        if any(isinstance(entry, StagedUpdate) for entry in held):
            raise EnginePausedError("an earlier update waits for kept requests; resume them first")
        if self._requests.any_has_started(held):
            raise EnginePausedError(
                "the pause keeps requests that began under the present weights, and no result may "
                "mix two versions; pause with mode='abort' or 'wait', and update then"
            )
        backlog.insert(place, update)

    def advance(self, states: set[ReplicaState], *, is_updating: bool) -> None:
        """Answers the callers whose pause or wake-up is complete, given the replicas' states."""
        if self._pausing and self._has_stopped(states, is_updating):
            while self._pausing:
                resolve(self._pausing.pop(), None)
        if states - {ReplicaState.GIVEN_UP} == {ReplicaState.READY} or "weights" in self.asleep:
            while self._waking:
                resolve(self._waking.pop(), not self.asleep)

    def _has_stopped(self, states: set[ReplicaState], is_updating: bool) -> bool:
        if (pause := self.pause) is None:
            return True  # it was lifted before it took hold
        if pause.flushed is None:
            if is_updating or not self._requests.has_reached(pause):
                return False
            pause.flushed = self._flush(pause)
        if not pause.flushed.done() or "weights" not in self.asleep:
            return pause.flushed.done()
        for supervisor in self._supervisors:
            supervisor.give_order("sleep")
        return states == {ReplicaState.ASLEEP}

    def _lift(self) -> None:
        if self.pause is not None:
            self._requests.backlog.remove(self.pause)
