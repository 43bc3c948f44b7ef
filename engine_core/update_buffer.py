"""Gathers updates that nobody is waiting for, as every message takes a core from the kernels."""

import time

from samebit.engine_core.protocol import Link, Update, Updates
from samebit.executor.failures import describe_error

# Short enough that a progress bar moves and that a crash loses little work.
_MAX_DELAY_SECONDS = 0.25


class UpdateBuffer:
    def __init__(self, link: Link) -> None:
        self._link = link
        self._updates: list[Update] = []
        self._tokens_only: dict[int, Update] = {}  # by request: an update that can grow
        self._due = float("inf")

    def put(self, update: Update, urgent: bool) -> None:
        # A prompt's rows can be large, and gathering them would hold several steps' at once.
        if urgent or update.finish_reason or (update.extras and update.extras.num_prompt_rows):
            self._due = 0.0
        elif not self._updates:
            self._due = time.monotonic() + _MAX_DELAY_SECONDS
        earlier = self._tokens_only.pop(update.id, None)
        if update.extras is not None or update.finish_reason:
            self._updates.append(update)
        elif earlier is None:
            self._updates.append(update)
            self._tokens_only[update.id] = update
        else:
            earlier.token_ids += update.token_ids
            self._tokens_only[update.id] = earlier

    def send_if_due(self) -> None:
        if time.monotonic() >= self._due:
            self.send()

    def send(self) -> None:
        if self._updates:
            self._send(self._updates)
            self._updates, self._tokens_only, self._due = [], {}, float("inf")

    def _send(self, updates: list[Update]) -> None:
        """Sends the updates. One that cannot be sent fails only its own request."""
        try:
            self._link.send(Updates(updates))
        except Exception as error:
            if len(updates) > 1:
                for update in updates:
                    self._send([update])
                return
            cause = f"the engine core could not send its output: {describe_error(error)}"
            self._link.send(Updates([Update(updates[0].id, [], 0, "error", error=cause)]))
