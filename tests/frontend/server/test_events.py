"""Events that are written at once are those that ASGI would carry, and stop for a slow client."""

import asyncio
import socket
from types import SimpleNamespace

import pytest
import uvicorn
import uvloop

from samebit import Limits
from samebit.frontend.protocols.encoding import LazyList
from samebit.frontend.server.connections import Connections
from samebit.frontend.server.corking import TRANSPORT
from samebit.frontend.server.events import EventWriter
from samebit.frontend.server.pacing import Pacer


def write(chunks, *, is_full=False):
    """Returns the bytes that were written at once, and those that went through `send`."""
    at_once, sent = [], []

    async def send(pieces):
        sent.extend(pieces)

    generation = SimpleNamespace(note=lambda *_: False, write=lambda *_: chunks)
    transport = SimpleNamespace(is_full=is_full, write_chunk=at_once.append)
    if rest := EventWriter(generation, None, Pacer(), None, transport, send).write(0, None):
        asyncio.run(rest())
    return b"".join(at_once), b"".join(sent)


def test_events_wait_for_a_client_that_is_behind_and_are_the_same():
    chunks = [{"type": "a", "text": "é\u2028"}, [1]]
    data = 'event: a\ndata: {"type":"a","text":"é\\u2028"}\n\ndata: [1]\n\n'.encode()
    assert write(chunks) == (data, b"")
    assert write(chunks, is_full=True) == (b"", data)


@pytest.mark.parametrize(
    ("chunks", "data"),
    [
        ([[1], LazyList(abs, [-2, 3])], b"data: [1]\n\ndata: [2,3]\n\n"),
        (["x" * 40_000] * 2, b'data: "%b"\n\n' % (b"x" * 40_000) * 2),
    ],
    ids=["lazy", "long"],
)
def test_lazy_and_long_events_go_out_a_piece_at_a_time(chunks, data):
    assert write(chunks) == (b"", data)


def test_a_transport_is_full_only_while_its_client_is_behind():
    async def run():
        transports = asyncio.Queue()

        async def app(scope, receive, send):
            transports.put_nowait(scope[TRANSPORT])
            await asyncio.Future()

        server = uvicorn.Server(uvicorn.Config(app, ws="none", lifespan="off", log_config=None))
        with socket.create_server(("127.0.0.1", 0)) as listener:
            accepting = asyncio.create_task(Connections(9, Limits(), None).accept(listener, server))
            reader, writer = await asyncio.open_connection(*listener.getsockname())
            writer.write(b"GET / HTTP/1.1\r\n\r\n")
            transport, size = await transports.get(), 0
            while not transport.is_full:
                assert size < 64 << 20
                transport.write(bytes(1 << 16))
                size += 1 << 16
            await reader.readexactly(size)
            assert not transport.is_full
            accepting.cancel()
            writer.close()

    uvloop.run(run())
