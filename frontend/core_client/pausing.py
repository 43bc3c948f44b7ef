"""Pausing and sleeping. Only a holder of the core client's lock calls this.

A pause is an entry in the backlog, which holds back all that stands behind it. Sleep is a pause
that also ends the cores, so all their memory is free, and waking starts them as after a crash: from
the checkpoint and every update since. Older weights have no way to come back.
"""

import logging
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from typing import Literal

from samebit.frontend.api.errors import EnginePausedError
from samebit.frontend.core_client.futures import resolve
from samebit.frontend.core_client.open_requests import OpenRequests, Pause
from samebit.frontend.core_client.routing import ReplicaState
from samebit.frontend.core_client.supervisor import Supervisor
from samebit.frontend.core_client.weight_staging import StagedUpdate

logger = logging.getLogger("samebit")

WakeTag = Literal["weights", "kv_cache", "scheduling"]


class Pausing:
    def __init__(
        self,
        requests: OpenRequests,
        supervisors: Sequence[Supervisor],
        flush: Callable[[Pause], Future[None]],  # done once the cores have gone quiet
    ) -> None:
        # All since the last resume. The latest counts, and an earlier one if that is withdrawn.
        self._pauses: tuple[Pause, ...] = ()
        self._in_backlog: Pause | None = None
        self._requests, self._supervisors, self._flush = requests, supervisors, flush
        self._pausing: list[Future[None]] = []
        self._waking: list[Future[bool]] = []

    @property
    def pause(self) -> Pause | None:
        """The pause in force. Any thread may read this, and `asleep`."""
        return next((each for each in reversed(self._pauses) if not each.is_withdrawn), None)

    @property
    def asleep(self) -> set[str]:
        return {tag for each in self._pauses if not each.is_withdrawn for tag in each.asleep}

    @property
    def is_changing(self) -> bool:
        return bool(self._pausing or self._waking)

    def refusal(self) -> EnginePausedError:
        if tags := sorted(self.asleep):
            return EnginePausedError(f"the engine is asleep; call wake_up, with the tags {tags}")
        return EnginePausedError("the engine is paused; call resume_generation or wake_up")

    def begin(self, pause: Pause, future: Future[None]) -> None:
        if pause.mode == "abort" and not pause.is_withdrawn:
            self._requests.abort(None)
        self._pauses += (pause,)
        self._pausing.append(future)
        self.enforce()

    def wake(self, tags: Iterable[str], future: Future[bool]) -> None:
        """Wakes these tags. "weights" starts the cores, and the last tag ends the pause."""
        for pause in self._pauses:
            pause.asleep = pause.asleep.difference(tags)
        if not self.asleep:
            self._pauses = ()
        self._waking.append(future)
        self.enforce()

    def enforce(self) -> None:
        """Makes the backlog and the cores follow the pause that is now in force, or none."""
        self._pauses = tuple(each for each in self._pauses if not each.is_withdrawn)
        if (pause := self.pause) is not self._in_backlog:
            if self._in_backlog is not None:
                self._requests.backlog.remove(self._in_backlog)
            self._in_backlog = pause
            if pause is None:
                logger.info("resuming")
            else:
                doing = "going to sleep" if pause.asleep else "pausing"
                logger.info("%s, in mode %s", doing, pause.mode)
                self._insert(pause)
        if "weights" not in self.asleep:
            for supervisor in self._supervisors:
                supervisor.give_order("run")

    def queue_update(self, update: StagedUpdate) -> None:
        """Puts an update into the backlog, ahead of any pause, or raises EnginePausedError."""
        self.enforce()
        backlog = self._requests.backlog
        if self._in_backlog is None:
            backlog.append(update)
            return
        if "weights" in self.asleep:
            raise self.refusal()
        held = list(backlog)[backlog.index(self._in_backlog) :]
        if any(isinstance(entry, StagedUpdate) and not entry.is_void for entry in held):
            raise EnginePausedError("an earlier update waits for kept requests; resume them first")
        self._requests.put_ahead_of(self._in_backlog, update)

    def advance(self, states: set[ReplicaState], *, is_updating: bool) -> None:
        """Answers the callers whose pause or wake-up is complete, given the replicas' states."""
        if self._pausing and self._has_stopped(states, is_updating):
            while self._pausing:
                resolve(self._pausing.pop(), None)
        if states - {ReplicaState.GIVEN_UP} == {ReplicaState.READY} or "weights" in self.asleep:
            while self._waking:
                resolve(self._waking.pop(), not self.asleep)

    def _has_stopped(self, states: set[ReplicaState], is_updating: bool) -> bool:
        if (pause := self._in_backlog) is None:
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

    def _insert(self, pause: Pause) -> None:
        backlog, pause.flushed = self._requests.backlog, None
        if self._supervisors[0].order == "sleep":
            backlog.appendleft(pause)
        elif pause.mode == "keep":
            self._requests.take_back()
            num_updates = 0  # that wait for nothing, and so have no reason to be held back
            while num_updates < len(backlog) and isinstance(backlog[num_updates], StagedUpdate):
                num_updates += 1
            backlog.insert(num_updates, pause)
        else:
            backlog.append(pause)
