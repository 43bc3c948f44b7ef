"""Accepts connections, and bounds what one can take before its request reaches the application.

uvicorn reads headers of any size for any time, and accepts until the descriptors run out. No
setting bounds these under httptools, and `limit_concurrency` would refuse /health too. So this
extends uvicorn's protocol class, and pyproject.toml caps uvicorn's version.
"""

import asyncio
import logging
import os
import resource
import socket
import ssl
from collections import OrderedDict
from collections.abc import Callable
from contextlib import suppress
from typing import cast

import msgspec
import uvicorn
from starlette.types import Scope
from uvicorn.protocols.http.httptools_impl import (
    STATUS_LINE,
    HttpToolsProtocol,
    RequestResponseCycle,
)

from samebit.frontend.api.limits import Limits
from samebit.frontend.protocols.errors import ApiError
from samebit.frontend.server.corking import TRANSPORT, Cork, CorkedTransport

logger = logging.getLogger(__name__)

# Longer than clients and load balancers keep an idle connection, so that they close it first.
KEEP_ALIVE_SECONDS = 75

_WANTED_DESCRIPTORS = 65536
_SPARE_DESCRIPTORS = 64  # for imports, and for the engine to restart
_ACCEPTS_AT_ONCE = 32
_MAX_PIPELINED_REQUESTS = 64
_LINGER_SECONDS = 2


def make_room() -> int:
    """Raises the soft limit of descriptors, often 1,024, and returns how many connections fit."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft == resource.RLIM_INFINITY:
        soft = _WANTED_DESCRIPTORS
    wanted = (
        _WANTED_DESCRIPTORS if hard == resource.RLIM_INFINITY else min(hard, _WANTED_DESCRIPTORS)
    )
    if soft < wanted:
        with suppress(OSError, ValueError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
            soft = wanted
    free = soft - len(os.listdir("/dev/fd"))
    return max(free - _SPARE_DESCRIPTORS, free // 2)


class Connections:
    """When all `capacity` are taken, a newcomer replaces the client that was silent longest."""

    def __init__(self, capacity: int, limits: Limits, tls: ssl.SSLContext | None) -> None:
        self._capacity = capacity
        self._limits = limits
        self._tls = tls
        self._cork = Cork()
        self._open: OrderedDict[_Connection, None] = OrderedDict()  # longest silent first

    async def accept(self, listener: socket.socket, server: uvicorn.Server) -> None:
        """Runs until it is cancelled. uvicorn's loop would hide a connection until TLS is up."""
        loop = asyncio.get_running_loop()
        listener.setblocking(False)
        while True:
            try:
                client, _ = await loop.sock_accept(listener)
                self._add(client, server)
                # Under load a turn of the loop is long, so one client in each would be too few.
                with suppress(BlockingIOError):
                    for _ in range(min(_ACCEPTS_AT_ONCE, self._capacity - len(self._open))):
                        self._add(listener.accept()[0], server)
            except OSError as error:
                logger.warning("cannot accept a connection: %s", error)
                await asyncio.sleep(0.1)

    def _add(self, client: socket.socket, server: uvicorn.Server) -> None:
        if len(self._open) >= self._capacity:
            silent = next((other for other in self._open if other.waits_for_client), None)
            if silent is not None:
                silent.drop()
        _Connection(server, client, self._tls, self._limits, self._cork, self._open)


class _Connection(HttpToolsProtocol):
    def __init__(
        self,
        server: uvicorn.Server,
        client: socket.socket,
        tls: ssl.SSLContext | None,
        limits: Limits,
        cork: Cork,
        everyone: "OrderedDict[_Connection, None]",
    ) -> None:
        super().__init__(server.config, server.server_state, {})
        self._socket = client
        self._limits = limits
        self._cork = cork
        self._everyone = everyone
        self._header_bytes = 0  # since the last of any body, so trailers count too
        self._is_refused = False
        self._running: RequestResponseCycle | None = None  # `cycle` may be pipelined behind it
        self._timer = self.loop.call_later(limits.max_header_seconds, self.drop)
        everyone[self] = None
        self._opening = self.loop.create_task(self._open(tls))

    @property
    def waits_for_client(self) -> bool:
        """Whether the client has yet to begin a request, to finish one, or to read its reply."""
        cycle = self.cycle
        return not cycle or cycle.response_complete or cycle.more_body or self.flow.write_paused

    def drop(self) -> None:
        """Shuts the socket down, as a transport may not exist yet or may be waiting to flush."""
        self._forget()
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)  # type: ignore[arg-type]
        self._corked = CorkedTransport(self.transport, self._cork)
        self.transport = cast(asyncio.Transport, self._corked)

    def eof_received(self) -> None:
        self._corked.flush()  # the loop closes the transport next, and the client may still read

    def data_received(self, data: bytes) -> None:
        self._mark_active()
        limit, start = self._limits.max_header_bytes, 0
        while start < len(data) and not self._is_refused and not self.transport.is_closing():
            piece = data[start : start + limit - self._header_bytes]
            if not piece:
                self._refuse_large_headers()
                return
            start += len(piece)
            self._header_bytes += len(piece)
            super().data_received(piece)
            if len(self.pipeline) > _MAX_PIPELINED_REQUESTS:
                self.transport.abort()

    def pause_writing(self) -> None:
        self._corked.is_full = True
        super().pause_writing()

    def resume_writing(self) -> None:
        self._corked.is_full = False
        self._mark_active()
        super().resume_writing()

    def connection_lost(self, exc: Exception | None) -> None:
        self._forget()
        if cycle := self._running:  # uvicorn tells only the newest request
            cycle.disconnected = True
            cycle.message_event.set()
        super().connection_lost(exc)

    def on_message_begin(self) -> None:
        super().on_message_begin()
        cast(Scope, self.scope)[TRANSPORT] = self._corked
        if not self.cycle or self.cycle.response_complete:
            self._restart_timer(self._limits.max_header_seconds, self._refuse_slow_headers)

    def on_headers_complete(self) -> None:
        self._header_bytes = 0
        self._timer.cancel()
        super().on_headers_complete()
        self._running = self._running or self.cycle

    def on_body(self, body: bytes) -> None:
        self._header_bytes = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._header_bytes = 0
        super().on_message_complete()

    def on_response_complete(self) -> None:
        self._mark_active()
        self._running = self.pipeline[-1][0] if self.pipeline else None
        # Any byte stops uvicorn's own timer: a blank line, or more of a body that was refused.
        if not self.pipeline and self in self._everyone:
            self._restart_timer(KEEP_ALIVE_SECONDS, self.transport.close)
        super().on_response_complete()

    async def _open(self, tls: ssl.SSLContext | None) -> None:
        try:
            await self.loop.connect_accepted_socket(lambda: self, self._socket, ssl=tls)
        except OSError:  # a failed handshake, after which the loop closes the socket
            self._forget()

    def _refuse_large_headers(self) -> None:
        message = (
            f"the headers are over the limit of {self._limits.max_header_bytes:,} bytes; "
            "shorten them or raise --max-header-bytes"
        )
        self._refuse(ApiError(message, status=431, code="headers_too_large"))

    def _refuse_slow_headers(self) -> None:
        message = (
            f"the headers took over {self._limits.max_header_seconds:,} s to arrive; "
            "retry or raise --max-header-seconds"
        )
        self._refuse(ApiError(message, status=408, code="headers_too_slow"))

    def _refuse(self, error: ApiError) -> None:
        self._is_refused = True
        if self.transport.is_closing() or (self.cycle and not self.cycle.response_complete):
            self.drop()  # the application may be writing
            return
        body = msgspec.json.encode(error.reply())
        head = b"content-type: application/json\r\ncontent-length: %d\r\nconnection: close\r\n\r\n"
        self.transport.write(STATUS_LINE[error.status] + head % len(body) + body)
        # Closing with input unread resets the connection, and the client may then lose the reply.
        self._restart_timer(_LINGER_SECONDS, self.drop)

    def _restart_timer(self, seconds: float, then: Callable[[], None]) -> None:
        self._timer.cancel()
        self._timer = self.loop.call_later(seconds, then)

    def _mark_active(self) -> None:
        if self in self._everyone:
            self._everyone.move_to_end(self)

    def _forget(self) -> None:
        self._timer.cancel()
        self._everyone.pop(self, None)
