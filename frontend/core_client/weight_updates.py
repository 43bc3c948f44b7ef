"""An engine's weight updates on disk: those that are being staged, and those that it has taken."""

import logging
import os
import secrets
import shutil
import tempfile
import threading

from samebit.frontend.api.errors import EngineDeadError
from samebit.frontend.core_client.weight_staging import StagedUpdate

logger = logging.getLogger("samebit")


class WeightUpdates:
    def __init__(self) -> None:
        # Named now, so that every core can be told to clear it, but made only on first use.
        name = f"samebit-weights-{secrets.token_hex(12)}"
        self.scratch = os.path.join(os.path.abspath(tempfile.gettempdir()), name)
        self._committed: list[StagedUpdate] = []  # oldest first
        self._in_parts: dict[threading.Thread, StagedUpdate] = {}  # by owner
        self._is_made = self._is_closed = False
        self._lock = threading.Lock()

    @property
    def folders(self) -> tuple[str, ...]:
        """What a new core has to lay over its checkpoint, in this order."""
        return tuple(update.folder for update in self._committed)

    def begin(self) -> StagedUpdate:
        with self._lock:
            if self._is_closed:
                raise EngineDeadError("the engine has been shut down")
            if not self._is_made:
                os.mkdir(self.scratch, 0o700)  # which refuses one that another user has made
                self._is_made = True
            return StagedUpdate(self.scratch)

    def own_parts(self) -> StagedUpdate:
        """Returns the update that this thread sends in parts. No other thread can apply it."""
        if (owner := threading.current_thread()) not in self._in_parts:
            self._in_parts[owner] = self.begin()
        if (update := self._in_parts[owner]).is_void:
            raise ValueError(
                "an earlier part of this update failed, so all of its parts are dropped; call "
                "reset_prefix_cache() to end it, and send the whole update again"
            )
        return update

    def take_own_parts(self) -> StagedUpdate | None:
        """Ends this thread's update, and returns it if there is anything to apply."""
        update = self._in_parts.pop(threading.current_thread(), None)
        if update and not update.files:
            update.void()
        return None if update is None or update.is_void else update

    def check_others_parts(self) -> None:
        """Warns of parts that another thread is staging, or raises if that thread has ended."""
        advice = "only the thread that stages weights can apply them, by reset_prefix_cache()"
        for owner, update in list(self._in_parts.items()):
            if update.is_void or not update.files:
                continue
            if not owner.is_alive():
                self._in_parts.pop(owner, None)
                update.void()
                raise ValueError(f"thread {owner.name!r} ended, so its parts are dropped; {advice}")
            logger.warning("thread %r is still staging weights; %s", owner.name, advice)

    def end_failed_parts(self) -> None:
        """Lets this thread start again, as when it wakes an engine that refused its parts."""
        if (update := self._in_parts.get(threading.current_thread())) and update.is_void:
            self.take_own_parts()

    def commit(self, update: StagedUpdate) -> None:
        """Records an update that the cores took, and deletes those that later ones cover."""
        kept, covered = [update], set(update.files)
        earlier_ones = self._committed
        for earlier in reversed(earlier_ones):
            if not covered.issuperset(earlier.files):
                kept.insert(0, earlier)
                covered.update(earlier.files)
        self._committed = kept
        for earlier in set(earlier_ones).difference(kept):
            shutil.rmtree(earlier.folder, ignore_errors=True)

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            if self._is_made:
                shutil.rmtree(self.scratch, ignore_errors=True)
