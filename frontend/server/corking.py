"""Puts off a connection's small writes until the event loop's next turn.

A step of the engine wakes hundreds of streams at once. This way all of them make their events, and
then all write, which is quicker than a system call between each two. A short reply takes one call.
"""

import asyncio
from typing import Any

TRANSPORT = "samebit.transport"  # its key in a request's scope
_MAX_HELD_BYTES = 1 << 14  # more goes out at once, so that a slow client still stops its writer


class Cork:
    """Flushes all the transports that hold bytes, in one call of the loop."""

    def __init__(self) -> None:
        self._holding: list[CorkedTransport] = []

    def add(self, transport: "CorkedTransport") -> None:
        if not self._holding:
            asyncio.get_running_loop().call_soon(self._flush)
        self._holding.append(transport)

    def _flush(self) -> None:
        holding, self._holding = self._holding, []
        for transport in holding:
            transport.flush()


class CorkedTransport:
    __slots__ = ("_cork", "_held", "_transport", "is_full")

    def __init__(self, transport: asyncio.Transport, cork: Cork) -> None:
        self._transport, self._cork = transport, cork
        self._held = b""
        self.is_full = False  # while the client is behind

    def write(self, data: bytes) -> None:
        if not self._held:
            self._cork.add(self)
        self._held += data
        if len(self._held) > _MAX_HELD_BYTES:
            self.flush()

    def write_chunk(self, data: bytes) -> None:
        """Adds to a chunked body, as ASGI's `send` would. An empty chunk would end the body."""
        if data:
            self.write(b"%x\r\n%b\r\n" % (len(data), data))

    def flush(self) -> None:
        held, self._held = self._held, b""
        if held and not self._transport.is_closing():
            self._transport.write(held)

    def close(self) -> None:
        self.flush()
        self._transport.close()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._transport, name)
