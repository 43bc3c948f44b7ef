"""One replica's thread, which receives from its core and starts a new one when that is lost.

While the engine sleeps the replica has no core.
"""

import logging
import threading
import time
from collections.abc import Callable
from typing import Literal, Protocol

from zmq import ZMQError

from samebit.engine_core.protocol import Failed, FromCore, Ready
from samebit.executor.failures import describe_error
from samebit.frontend.core_client.replica import CoreLost, Replica
from samebit.frontend.core_client.routing import ReplicaState
from samebit.frontend.core_client.weight_updates import WeightUpdates

logger = logging.getLogger("samebit")

MAX_FAILED_STARTS = 8  # in a row
# A core that lasts this long has started well, even if nobody asked it anything.
_SOUND_AFTER_SECONDS = 10.0
# Each failed start adds this to the wait before the next, for a device's memory to come back.
_PAUSE_SECONDS = 0.1
# While the system will not even launch a core, it is asked again for five minutes.
_LAUNCH_PAUSE_SECONDS = 0.25
_MAX_LAUNCH_TRIES = 1200
# A replica that was given up is tried again this often, for as long as another one serves.
_REVIVAL_SECONDS = 60.0

Launch = Callable[[tuple[str, ...]], Replica]  # given the weight updates to load
Order = Literal["run", "sleep", "close"]


class CannotRestart(CoreLost):
    """Another start would end the same way. The message says so, with the cause."""


class Listener(Protocol):
    def on_message(self, index: int, message: FromCore) -> None:
        """Handles a message from the core. It may raise CoreLost."""

    def on_loss(self, index: int, cause: str) -> bool:
        """Returns whether the core had any work."""

    def on_state(self, index: int, state: ReplicaState, cause: str = "") -> None: ...

    def on_bug(self, error: Exception) -> None: ...


class Supervisor:
    def __init__(
        self, index: int, name: str, replica: Replica, launch: Launch, updates: WeightUpdates
    ) -> None:
        self.replica = replica
        self.folders: tuple[str, ...] = ()  # the weight updates that its core has been given
        self.order: Order = "run"
        self.num_restarts = 0
        self._index, self._name = index, name
        self._launch, self._updates = launch, updates
        self._num_failed_starts = 0  # cores in a row that were lost with no request to blame
        self._ready_at: float | None = time.monotonic()  # of the present core
        self._new_order = threading.Condition()
        self.thread = threading.Thread(target=self._run, name="samebit-replica", daemon=True)

    def start(self, listener: Listener, *, restarts: bool) -> None:
        """Starts the thread. A core on a thread never `restarts`: it may leave anything behind."""
        self._listener, self._restarts = listener, restarts
        self.thread.start()

    def give_order(self, order: Order) -> None:
        with self._new_order:
            if self.order in (order, "close"):
                return
            self.order = order
            self._new_order.notify()
        self.replica.wake()

    def _run(self) -> None:
        try:
            while self.order != "close":
                if self.order == "sleep":
                    self._listener.on_loss(self._index, "the engine went to sleep")
                    self.replica.close()
                    self._launch_after(0)
                    continue
                try:
                    if message := self.replica.receive():
                        self._handle(message)
                except CoreLost as loss:
                    self._launch_after(self._handle_loss(loss))
        except Exception as error:
            self._listener.on_bug(error)
        finally:
            self.replica.close()

    def _handle(self, message: FromCore) -> None:
        if isinstance(message, Failed):
            # A newer update may have deleted one that this core was loading.
            if message.bad_input and self.folders == self._updates.folders:
                raise CannotRestart(f"was lost, and cannot load again: {message.cause}")
            raise CoreLost(message.cause)
        if isinstance(message, Ready):
            self._ready_at = time.monotonic()
        else:
            self._num_failed_starts = 0
        self._listener.on_message(self._index, message)

    def _handle_loss(self, loss: CoreLost) -> float | None:
        """Closes the core, and returns the seconds until the next is launched. None is never."""
        self.num_restarts += self._restarts
        # First, as closing a stalled core takes seconds, and other replicas can take over at once.
        was_busy = self._listener.on_loss(self._index, str(loss))
        ready_at, self._ready_at = self._ready_at, None
        was_sound = ready_at and (was_busy or time.monotonic() - ready_at > _SOUND_AFTER_SECONDS)
        self._num_failed_starts = 0 if was_sound else self._num_failed_starts + 1
        self.replica.close()
        if not self._restarts:
            self._give_up(f"failed, and cannot restart on a thread: {loss}")
            return None
        if isinstance(loss, CannotRestart):
            return self._give_up(str(loss))
        if self._num_failed_starts >= MAX_FAILED_STARTS:
            return self._give_up(f"was lost, and restarts keep failing: {loss}")
        logger.warning("restarting %s: %s", self._name, loss)
        return _PAUSE_SECONDS * max(0, self._num_failed_starts - 1)

    def _launch_after(self, pause: float | None) -> None:
        """Launches a new core, and retries: a lack of disk, memory or descriptors may pass."""
        tries = 0
        while self._wait_to_launch(pause):
            try:
                self.folders = self._updates.folders
                self.replica = self._launch(self.folders)
                return
            except (OSError, MemoryError, ZMQError) as error:
                cause = describe_error(error)
            if not tries:
                logger.warning("cannot restart %s yet: %s", self._name, cause)
            pause, tries = _LAUNCH_PAUSE_SECONDS, tries + 1
            if tries >= _MAX_LAUNCH_TRIES:
                pause = self._give_up(f"was lost, and no new core can start: {cause}")

    def _wait_to_launch(self, pause: float | None) -> bool:
        """Waits out the pause, or the engine's sleep. Returns False once the engine is closing."""
        self._wait_while("run", pause)
        while self.order == "sleep":
            self._listener.on_state(self._index, ReplicaState.ASLEEP)
            self._wait_while("sleep")
            self._listener.on_state(self._index, ReplicaState.STARTING)
        return self.order != "close"

    def _wait_while(self, order: Order, timeout: float | None = None) -> None:
        with self._new_order:
            self._new_order.wait_for(lambda: self.order != order, timeout)

    def _give_up(self, why: str) -> float:
        """Returns the pause before the replica is tried again."""
        logger.error("%s %s", self._name, why)
        self._listener.on_state(self._index, ReplicaState.GIVEN_UP, f"{self._name} {why}")
        return _REVIVAL_SECONDS
