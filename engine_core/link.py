"""The core's end of its connection to the frontend."""

from samebit.engine_core.protocol import FromCore, Ready, ToCore
from samebit.executor.channel import Context, Inbox, Outbox, Watch

# The names of the two sockets, in the engine's private folder or after inproc://.
TO_CORE = "to-core"
FROM_CORE = "from-core"


class ZmqLink:
    def __init__(self, context: Context, inbox: str, outbox: str, *, zero_copy: bool) -> None:
        self.watch: Watch | None = None  # of the ranks, so that an idle core notices their loss
        self.is_ready = False
        self._inbox: Inbox[ToCore] = Inbox(context, [inbox], ToCore)
        self._outbox = Outbox(context, outbox, zero_copy=zero_copy)

    def receive(self, timeout: float | None) -> list[ToCore]:
        if timeout != 0:
            self._inbox.wait(timeout, self.watch)
        messages = []
        while self._inbox.has_message():
            messages.append(self._inbox.take())
        return messages

    def send(self, message: FromCore) -> None:
        self.is_ready = self.is_ready or isinstance(message, Ready)
        self._outbox.send(message)

    def close(self) -> None:
        self._inbox.close()
        self._outbox.close()
