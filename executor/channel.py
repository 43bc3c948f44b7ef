"""msgspec messages over ZMQ: between frontend and core, and between core and ranks."""

import math
import time
from collections.abc import Collection, Sequence
from typing import Any, Generic, Protocol, TypeVar

import msgspec
import zmq

Incoming = TypeVar("Incoming")
Context = zmq.Context[zmq.Socket[bytes]]

# Plain integers: pyzmq's flag arithmetic would cost more than the call that it serves.
_EVENTS, _POLLIN = int(zmq.EVENTS), int(zmq.POLLIN)


class Watch(Protocol):
    """Checks on other processes while this one waits for a message, with no thread of its own."""

    interval: float  # the longest wait between checks
    descriptors: list[int]  # one that turns readable asks for a check at once

    def check(self, readable: Collection[object]) -> None:
        """Raise if a process is lost."""


def socket_address(folder: object, name: str) -> str:
    return f"ipc://{folder}/{name}"


class Outbox:
    """Sends each message to every address. It never blocks and never drops, peer or no peer.

    `zero_copy` is for child processes: pyzmq serves it with a thread that lives until exit.
    """

    def __init__(self, context: Context, *addresses: str, zero_copy: bool = False) -> None:
        self._copy = not zero_copy
        self._sockets: list[zmq.Socket[bytes]] = []
        for address in addresses:
            socket = context.socket(zmq.PUSH)
            self._sockets.append(socket)
            socket.sndhwm = 0
            socket.linger = 0
            socket.reconnect_ivl = 10  # milliseconds; the peer may bind after this connects
            socket.connect(address)

    def send(self, message: msgspec.Struct | None) -> None:
        data = msgspec.msgpack.encode(message)
        for socket in self._sockets:
            socket.send(data, 0, copy=self._copy)

    def close(self) -> None:
        for socket in self._sockets:
            socket.close()


class Inbox(Generic[Incoming]):
    def __init__(self, context: Context, addresses: Sequence[str], message_type: Any) -> None:
        self._decoder: msgspec.msgpack.Decoder[Incoming] = msgspec.msgpack.Decoder(message_type)
        self._socket = context.socket(zmq.PULL)
        self._socket.rcvhwm = 0
        self._socket.linger = 0
        for address in addresses:
            self._socket.bind(address)

    def has_message(self) -> bool:
        return bool(int(self._socket.get(_EVENTS)) & _POLLIN)

    def wait(self, timeout: float | None, watch: Watch | None = None) -> bool:
        """Returns whether a message came within `timeout` seconds."""
        deadline = math.inf if timeout is None else time.monotonic() + timeout
        sources = [self._socket, *(watch.descriptors if watch else ())]
        items = [(source, _POLLIN) for source in sources]
        while (left := deadline - time.monotonic()) > 0:
            seconds = min(left, watch.interval if watch else 3600.0)
            readable = dict(zmq.zmq_poll(items, math.ceil(seconds * 1000)))
            if watch:
                watch.check(readable)
            if self._socket in readable:
                return True
        return self.has_message()

    def take(self) -> Incoming:
        """Returns the next message, decoded straight from ZMQ's buffer."""
        return self._decoder.decode(self._socket.recv(copy=False).buffer)

    def close(self) -> None:
        self._socket.close()
