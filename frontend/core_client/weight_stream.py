"""Carries tensors from a trainer to engines over TCP, where vLLM would broadcast them by NCCL.

The trainer listens. Each engine connects, greets it, and says how many ranks it has. For each part
of an update the engine sends one byte, and the trainer answers with a safetensors file for each
tensor, each after its length. A length of 0 ends the part, so one that is cut off is never taken.
"""

import select
import socket
import struct
import time
from collections.abc import Iterator
from contextlib import suppress
from types import SimpleNamespace

from samebit.frontend.core_client.weight_staging import StagedUpdate, Tensors, serialize

_GREETING = b"samebit weights 1"
_HELLO = struct.Struct(f"<{len(_GREETING)}sI")
_LENGTH = struct.Struct("<Q")
_BLOCK_BYTES = 1 << 20
_CONNECT_SECONDS = 30  # a trainer may start to listen after it has told the engine where
_SILENCE_SECONDS = 600  # a sharded trainer gathers each tensor before it sends it


class Sender:
    """The trainer's end."""

    def __init__(self, host: str, port: int) -> None:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        self._listener = socket.create_server((host, port), family=family)
        self._listener.settimeout(_SILENCE_SECONDS)
        self._engines: list[socket.socket] = []
        self.port: int = self._listener.getsockname()[1]
        self.group = SimpleNamespace()  # TRL sets `group.store` to None when it is done

    def accept(self, num_ranks: int) -> None:
        """Waits for engines with that many ranks in all, and for any other that has connected."""
        with self._listener as listener:
            while num_ranks > 0 or select.select([listener], [], [], 0)[0]:
                self._engines.append(engine := listener.accept()[0])
                engine.settimeout(_SILENCE_SECONDS)
                greeting, count = _HELLO.unpack(b"".join(_read(engine, _HELLO.size, "engine")))
                if greeting != _GREETING:
                    raise ConnectionError("what connected for the weights is no Samebit engine")
                num_ranks -= count

    def send(self, tensors: Tensors) -> None:
        """Sends one part, once each engine has asked. A failure makes them drop the update."""
        try:
            for engine in self._engines:
                next(_read(engine, 1, "engine"))
            for file in serialize(tensors):
                self._send_to_all(file)
            self._send_to_all(b"")
        except BaseException:
            self.destroy()
            raise

    def destroy(self) -> None:
        for each in (self._listener, *self._engines):
            _hang_up(each)

    def _send_to_all(self, data: bytes) -> None:
        for engine in self._engines:
            engine.sendall(_LENGTH.pack(len(data)))
            engine.sendall(data)


class Receiver:
    """An engine's end."""

    def __init__(self, host: str, port: int, num_ranks: int) -> None:
        deadline = time.monotonic() + _CONNECT_SECONDS
        while True:
            try:
                self._trainer = socket.create_connection((host, port), _CONNECT_SECONDS)
                break
            except OSError as error:
                if not isinstance(error, ConnectionRefusedError) or time.monotonic() > deadline:
                    raise ConnectionError(
                        f"no trainer listens at {host} port {port} ({error}); on another machine, "
                        "set the trainer's VLLM_HOST_IP to its address"
                    ) from None
            time.sleep(0.05)
        self._trainer.settimeout(_SILENCE_SECONDS)
        self._trainer.sendall(_HELLO.pack(_GREETING, num_ranks))

    def receive(self, update: StagedUpdate) -> list[str]:
        """Adds the next part to the update, and returns its tensors' names."""
        self._trainer.sendall(b"\1")
        names = []
        while size := _LENGTH.unpack(b"".join(_read(self._trainer, _LENGTH.size, "trainer")))[0]:
            names.append(update.add_serialized(_read(self._trainer, size, "trainer")))
        return names

    def close(self) -> None:
        _hang_up(self._trainer)


def _read(peer: socket.socket, size: int, who: str) -> Iterator[bytes]:
    while size:
        if not (block := peer.recv(min(size, _BLOCK_BYTES))):
            raise ConnectionError(
                f"the {who} ended the weight transfer; see its log, and check that it runs under "
                "`samebit as-vllm`"
            )
        size -= len(block)
        yield block


def _hang_up(peer: socket.socket) -> None:
    with suppress(OSError):  # closing alone would not wake a thread that waits on it
        peer.shutdown(socket.SHUT_RDWR)
    peer.close()
