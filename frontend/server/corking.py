"""Puts off a connection's small writes until the event loop's next turn.

A step of the engine wakes hundreds of streams at once. This way all of them make their events, and
then all write, which is quicker than a system call between each two. A short reply takes one call.
"""

import asyncio
from typing import Any

_MAX_HELD_BYTES = 1 << 14  # more goes out at once, so that a slow client still stops its writer


class CorkedTransport:
    __slots__ = ("_held", "_loop", "_transport")

    def __init__(self, transport: asyncio.Transport, loop: asyncio.AbstractEventLoop) -> None:
        self._transport, self._loop = transport, loop
        self._held = b""

    def write(self, data: bytes) -> None:
        if not self._held:
            self._loop.call_soon(self.flush)
        self._held += data
        if len(self._held) > _MAX_HELD_BYTES:
            self.flush()

    def flush(self) -> None:
        held, self._held = self._held, b""
        if held and not self._transport.is_closing():
            self._transport.write(held)

    def close(self) -> None:
        self.flush()
        self._transport.close()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._transport, name)
