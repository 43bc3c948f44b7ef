"""Writes a stream's outputs as server-sent events.

This runs for every token of hundreds of streams in turn, so each object that it touches is a miss
in the CPU's cache. That is why the classes on a token's way have slots.
"""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial

import msgspec

from samebit.frontend.batch.recorder import Recording
from samebit.frontend.protocols.encoding import encode_in_pieces
from samebit.frontend.protocols.generation import Chunk, Generation, Output
from samebit.frontend.results.stream import Rest, Stream
from samebit.frontend.server.corking import CorkedTransport
from samebit.frontend.server.pacing import Pacer

_MAX_WHOLE_BYTES = 1 << 16


@dataclass(slots=True)
class EventWriter:
    generation: Generation
    outputs: Stream
    pacer: Pacer
    recording: Recording | None
    transport: CorkedTransport | None  # None under another ASGI server
    send: Callable[[Iterable[bytes]], Awaitable[None]]  # it waits while the client is behind

    def write(self, index: int, output: Output) -> Rest | None:
        """Writes at once, or returns what has to wait. The engine merges outputs meanwhile."""
        is_large = self.generation.note(index, output)
        if is_large or self.pacer.is_on or (self.recording and output.finished):
            return partial(self._write_in_steps, index, output, is_large)
        chunks, transport = self.generation.write(index, output), self.transport
        if transport is None or transport.is_full or (data := _encode_whole(chunks)) is None:
            return partial(self.send, encode_events(chunks))
        transport.write_chunk(data)
        return None

    async def _write_in_steps(self, index: int, output: Output, is_large: bool) -> None:
        write = partial(self.generation.write, index, output)
        chunks = await asyncio.to_thread(write) if is_large else write()
        if self.recording and self.outputs.is_exhausted:
            await self.recording.finish_stream()
        await self.send(encode_events(chunks))
        if self.pacer.is_on and not output.finished and not self.outputs.has_output:
            await self.pacer.pause()


def encode_events(chunks: Iterable[Chunk]) -> Iterator[bytes]:
    for chunk in chunks:
        yield _event_head(chunk)
        yield from map(_on_one_line, encode_in_pieces(chunk))
        yield b"\n\n"


def _encode_whole(chunks: list[Chunk]) -> bytes | None:
    """Returns `encode_events` joined, or None if they are long or have parts that are lazy."""
    data = b""
    try:
        for chunk in chunks:
            data += b"%b%b\n\n" % (_event_head(chunk), msgspec.json.encode(chunk))
            if len(data) > _MAX_WHOLE_BYTES:
                return None
    except TypeError:  # msgspec knows no lazy part
        return None
    return data if data.isascii() else _on_one_line(data)


def _event_head(chunk: Chunk) -> bytes:
    return f"event: {chunk['type']}\ndata: ".encode() if isinstance(chunk, dict) else b"data: "


def _on_one_line(data: bytes) -> bytes:
    """JSON allows these raw, but clients that split lines as Python does break on them."""
    if not data.isascii():
        for separator in "\x85\u2028\u2029":
            data = data.replace(separator.encode(), b"\\u%04x" % ord(separator))
    return data
