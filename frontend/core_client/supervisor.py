"""One replica's thread, which receives from its core and starts a new one when that is lost.

While the engine sleeps the thread rests, and the replica has no core.
"""

import logging
import threading
from collections.abc import Callable
from typing import Protocol

from zmq import ZMQError

from samebit.engine_core.protocol import Failed, FromCore, Ready
from samebit.executor.failures import describe_error
from samebit.frontend.core_client.crash_policy import StartRecord
from samebit.frontend.core_client.replica import CoreLost, Replica
from samebit.frontend.core_client.weight_updates import WeightHistory

logger = logging.getLogger("samebit")

# While the system will not even launch a core, it is asked again for five minutes.
_LAUNCH_PAUSE_SECONDS = 0.25
_MAX_LAUNCH_TRIES = 1200
# A replica that was given up is tried again this often, for as long as another one serves.
_REVIVAL_SECONDS = 60.0

Launch = Callable[[tuple[str, ...]], Replica]  # given the weight updates to load


class CannotRestart(CoreLost):
    """Another start would end the same way. The message says so, with the cause."""


class Listener(Protocol):
    def on_message(self, index: int, message: FromCore) -> None:
        """May raise CoreLost."""

    def on_loss(self, index: int, cause: str) -> bool:
        """Returns whether the core had any work."""

    def on_rest(self) -> None: ...

    def on_give_up(self, index: int, cause: str) -> None: ...

    def on_bug(self, error: Exception) -> None: ...


class Supervisor:
    def __init__(
        self,
        index: int,
        name: str,
        replica: Replica,
        launch: Launch,
        weights: WeightHistory,
        listener: Listener,
        *,
        restarts: bool,  # False: a lost core was a thread, and may have left anything behind
    ) -> None:
        self.replica = replica
        self.folders: tuple[str, ...] = ()  # the weight updates that its core has been given
        self.num_restarts = 0
        self.is_resting = False
        self._index, self._name = index, name
        self._launch, self._restarts = launch, restarts
        self._weights = weights
        self._listener = listener
        self._starts = StartRecord()
        self._orders = threading.Condition()  # for a change in the next two
        self._is_closing = self._should_rest = False
        self.thread = threading.Thread(target=self._run, name="samebit-replica", daemon=True)

    def close(self) -> None:
        """Its thread closes the core, and ends."""
        with self._orders:
            self._is_closing = True
            self._orders.notify()
        self.replica.wake()

    def set_resting(self, should_rest: bool) -> None:
        with self._orders:
            self._should_rest = should_rest
            self._orders.notify()
        self.replica.wake()

    def _run(self) -> None:
        try:
            while not self._is_closing:
                if self._should_rest:
                    self._listener.on_loss(self._index, "the engine went to sleep")
                    self.replica.close()
                    self._launch_after(0)
                    continue
                try:
                    self._handle(self.replica.receive())
                except CoreLost as loss:
                    self._restart(loss)
        except Exception as error:
            self._listener.on_bug(error)
        finally:
            self.replica.close()

    def _handle(self, message: FromCore | None) -> None:
        if message is None:
            return
        if isinstance(message, Failed):
            # A newer update may have deleted one that this core was loading.
            if message.bad_input and self.folders == self._weights.folders:
                raise CannotRestart(f"was lost, and cannot load again: {message.cause}")
            raise CoreLost(message.cause)
        if isinstance(message, Ready):
            self._starts.note_ready()
        else:
            self._starts.note_use()
        self._listener.on_message(self._index, message)

    def _restart(self, loss: CoreLost) -> None:
        self.num_restarts += self._restarts
        # First, as closing a stalled core takes seconds, and other replicas can take over at once.
        self._starts.note_loss(was_busy=self._listener.on_loss(self._index, str(loss)))
        self.replica.close()
        if not self._restarts:
            self._give_up(f"failed, and cannot restart on a thread: {loss}")
            self._launch_after(None)
        elif isinstance(loss, CannotRestart):
            self._launch_after(self._give_up(str(loss)))
        elif self._starts.is_hopeless:
            pause = self._give_up(f"was lost, and restarts keep failing: {loss}")
            self._launch_after(pause)
        else:
            logger.warning("restarting %s: %s", self._name, loss)
            self._launch_after(self._starts.pause)

    def _launch_after(self, pause: float | None) -> None:
        """A full temporary folder, or a lack of memory or descriptors, may pass in a moment."""
        tries = 0
        while self._wait_to_launch(pause):
            try:
                self.folders = self._weights.folders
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
        """A rest takes the place of the pause. Returns False once the engine is closing."""
        with self._orders:
            self._orders.wait_for(lambda: self._is_closing or self._should_rest, pause)
            self.is_resting = self._should_rest and not self._is_closing
        if self.is_resting:
            self._listener.on_rest()
            with self._orders:
                self._orders.wait_for(lambda: self._is_closing or not self._should_rest)
                self.is_resting = False
        return not self._is_closing

    def _give_up(self, why: str) -> float:
        """Returns the pause before it is tried again."""
        logger.error("%s %s", self._name, why)
        self._listener.on_give_up(self._index, f"{self._name} {why}")
        return _REVIVAL_SECONDS
