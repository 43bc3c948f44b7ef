"""One POST request and its response: the body, server-sent events and a dropped connection."""

import asyncio
import logging
import math
import time
import traceback
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain
from typing import Any, TypeVar, get_args, get_origin

import msgspec
from starlette.datastructures import QueryParams
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from samebit.frontend.batch.recorder import Recorder, Recording
from samebit.frontend.protocols import messages
from samebit.frontend.protocols.bodies import (
    RequestBody,
    decode_json,
    measure_json,
    tokenizing_bytes,
)
from samebit.frontend.protocols.encoding import encode_in_pieces
from samebit.frontend.protocols.errors import ApiError, to_api_error
from samebit.frontend.protocols.generation import Generation
from samebit.frontend.protocols.memory import Lease, MemoryBudget
from samebit.frontend.protocols.routes import Route, is_anthropic
from samebit.frontend.protocols.service import ReplyMeta, Service
from samebit.frontend.server.corking import TRANSPORT
from samebit.frontend.server.events import EventWriter, encode_events
from samebit.frontend.server.metrics import Metrics
from samebit.frontend.server.pacing import Pacer

logger = logging.getLogger(__name__)

T = TypeVar("T")

CLIENT_NUMBER = "samebit.client"  # its key in a request's scope
LAST_WORDS_SECONDS = 1  # to tell a client why its request is cut off
_LARGE_BODY_BYTES = 1 << 16
_BLOCK_BYTES = 1 << 16  # of a reply: other requests get a turn after each
_UNCHUNKED_BYTES = 1 << 20  # a longer reply is sent as it is written, so its length is not known
_ERROR_HEADERS = {
    401: {"WWW-Authenticate": "Bearer"},
    408: {"Connection": "close"},
    429: {"Retry-After": "1"},
}
_STREAM_HEADERS = (
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx holds the stream back
)


@dataclass
class Endpoint:
    """A bare ASGI endpoint, as Starlette's notice a dropped connection only while they stream."""

    service: Service
    route: Route
    metrics: Metrics
    pacer: Pacer
    slots: asyncio.Semaphore  # fewer than the connections that fit, so that /health finds one
    budget: MemoryBudget
    reads_query: bool  # whether fields may come in the query, and the body be empty
    recorder: Recorder | None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with Lease(self.budget) as memory:
            await _Exchange(self, Request(scope, receive), send, memory).run()


class _Exchange:
    def __init__(self, endpoint: Endpoint, request: Request, send: Send, memory: Lease) -> None:
        self._endpoint = endpoint
        self._limits = endpoint.service.engine.args.limits
        self._request = request
        self._send = send
        self._memory = memory
        self._has_started = False
        self._streaming: Generation | None = None
        self._recording: Recording | None = None

    async def run(self) -> None:
        try:
            await self._read_and_answer()
        except ClientDisconnect:
            pass
        except asyncio.CancelledError:  # by uvicorn, when draining has run out of time
            error = ApiError("the server is stopping", status=503, code="server_stopping")
            await self._fail_quickly(error)
        except Exception as error:
            # The frames and the error refer to each other, and would keep the body until a GC.
            traceback.clear_frames(error.__traceback__)
            await self._fail(to_api_error(error))

    async def _read_and_answer(self) -> None:
        body, slots = await self._read_body_in_time(), self._endpoint.slots
        if recorder := self._endpoint.recorder:
            self._recording = await recorder.open(self._endpoint.route.paths[0], body)
        if slots.locked():
            message = "too many requests are open; try again later, or raise the server's ulimit -n"
            raise ApiError(message, status=429, code="too_many_connections")
        async with slots:
            work = asyncio.create_task(self._answer(body))
            hang_up = asyncio.create_task(self._wait_for_disconnect())
            eviction: asyncio.Future[ApiError] = asyncio.Future()
            self._memory.on_eviction = eviction.set_result
            try:
                await asyncio.wait((work, hang_up, eviction), return_when=asyncio.FIRST_COMPLETED)
                if hang_up.done() and self._memory.is_preparing_much:
                    # A thread cannot be cancelled, so its memory counts until its step has ended.
                    self._endpoint.budget.abandon(self._memory)
                    await asyncio.wait([work])
            finally:
                hang_up.cancel()
                work.cancel()
        if work.done():
            work.result()
        elif eviction.done():
            await self._fail_quickly(eviction.result())
        elif self._recording:
            await self._recording.abandon()

    async def _fail_quickly(self, error: ApiError) -> None:
        """Does not wait for a client that reads nothing."""
        with suppress(TimeoutError):
            await asyncio.wait_for(self._fail(error), LAST_WORDS_SECONDS)

    async def _fail(self, error: ApiError) -> None:
        path = self._endpoint.route.paths[0]
        # The message stays out of the log, as it may quote a prompt.
        logger.info("%s: %d %.80a", path, error.status, error.param or error.code)
        if self._recording:
            await self._recording.fail(error)
        if self._streaming:
            await self._write(encode_events(self._streaming.closing_chunks(error)), is_last=True)
        elif not self._has_started:
            self._endpoint.metrics.statuses[error.status] += 1
            await error_response(error, path)(
                self._request.scope, self._request.receive, self._send
            )

    async def _read_body_in_time(self) -> bytes:
        """Reads the body within its time limit, so that no client holds memory for ever."""
        limit = self._limits.max_body_seconds
        try:
            async with asyncio.timeout(limit):
                return await self._read_body()
        except TimeoutError:
            if self._memory.held < self._memory.wanted:  # the wait was ours
                raise self._endpoint.budget.refusal() from None
            message = f"the body took over {limit:,} s to arrive; retry or raise --max-body-seconds"
            raise ApiError(message, status=408, code="body_too_slow") from None

    async def _read_body(self) -> bytes:
        limit = self._limits.max_body_bytes
        body = bytearray()
        if int(self._request.headers.get("content-length", 0)) <= limit:
            async for piece in self._request.stream():
                body += piece
                if len(body) > limit:
                    break
                if piece:  # counted as it comes, so that a mere promise holds nothing
                    await self._memory.hold(body=len(body))
            else:
                return bytes(body)
        raise ApiError(
            f"the body is over the limit of {limit:,} bytes; split it or raise --max-body-bytes",
            status=413,
            code="body_too_large",
        )

    async def _wait_for_disconnect(self) -> None:
        while (await self._request.receive())["type"] != "http.disconnect":
            pass

    async def _answer(self, body: bytes) -> None:
        endpoint = self._endpoint
        fields = await self._parse(body or b"{}" if endpoint.reads_query else body)
        if endpoint.reads_query:
            fields |= _parse_query(self._request.query_params, endpoint.route.request)
        priority = self._request.headers.get("x-vllm-priority")  # gateways add it on any route
        if priority and "priority" in endpoint.route.request.__struct_fields__:
            fields |= _parse_query(QueryParams(priority=priority), endpoint.route.request)
        meta = ReplyMeta(
            uuid.uuid4().hex,
            on_output=endpoint.metrics.watch_request(),
            client=self._request.scope[CLIENT_NUMBER],
            memory=self._memory,
        )
        if self._recording:
            meta = self._recording.follow(fields, meta)
        # Requests that came together take each stage together. Its code then stays in the CPU's
        # cache, and the core client's thread wakes once for all of them.
        await asyncio.sleep(0)
        answer = await endpoint.route.answer(endpoint.service, fields, meta)
        if self._recording and isinstance(answer, Generation):
            self._recording.generation = answer
        await asyncio.sleep(0)
        if not isinstance(answer, Generation):
            await self._respond(answer)
        elif answer.request.stream:
            await self._stream(answer)
        else:
            await self._respond(await answer.render(await answer.run()))

    async def _parse(self, body: bytes) -> dict[str, Any]:
        """Holds the memory for parsing a body, and then for preparing its request."""
        is_large = len(body) > _LARGE_BODY_BYTES

        async def call(step: Callable[..., T], *arguments: Any) -> T:
            return await asyncio.to_thread(step, *arguments) if is_large else step(*arguments)

        size = await call(measure_json, body, self._limits.max_json_depth)
        await self._memory.hold(fields=size.parsed_bytes)
        fields = await call(decode_json, body, size)
        preparing = await call(tokenizing_bytes, fields, len(body))
        await self._memory.hold(fields=size.parsed_bytes, preparing=preparing)
        if is_large:
            await asyncio.sleep(0.01)  # parsing held the GIL and checking will, so serve the others
        return fields

    async def _respond(self, reply: msgspec.Struct) -> None:
        if self._recording:
            await self._recording.finish(reply)
        pieces, held = encode_in_pieces(reply), b""
        headers = [(b"content-type", b"application/json")]
        while len(held) < _UNCHUNKED_BYTES:
            block = _take_block(pieces)
            held += block
            if len(block) < _BLOCK_BYTES:
                headers.append((b"content-length", b"%d" % len(held)))
                break
            await asyncio.sleep(0)
        await self._start(headers)
        await self._write(chain([held], pieces), is_last=True)

    async def _stream(self, generation: Generation) -> None:
        engine, pacer = self._endpoint.service.engine, self._endpoint.pacer
        with engine.submit(generation.states) as outputs, pacer.counting():
            await self._start(_STREAM_HEADERS)
            self._streaming = generation
            transport, recording = self._request.scope.get(TRANSPORT), self._recording
            writer = EventWriter(generation, outputs, pacer, recording, transport, self._write)
            await outputs.for_each(writer.write)
        await self._write(encode_events(generation.closing_chunks()), is_last=True)

    async def _start(self, headers: Sequence[tuple[bytes, bytes]]) -> None:
        self._endpoint.metrics.statuses[200] += 1
        self._has_started = True
        await self._send({"type": "http.response.start", "status": 200, "headers": headers})

    async def _write(self, pieces: Iterable[bytes], *, is_last: bool = False) -> None:
        pieces, is_full = iter(pieces), True
        while is_full:
            block = _take_block(pieces)
            is_full = len(block) >= _BLOCK_BYTES
            more = is_full or not is_last
            self._memory.sending_since = time.monotonic()
            await self._send({"type": "http.response.body", "body": block, "more_body": more})
            self._memory.sending_since = math.inf
            if is_full:
                await asyncio.sleep(0)


def _take_block(pieces: Iterator[bytes]) -> bytes:
    """Joins pieces into a block. Only the last block is shorter than `_BLOCK_BYTES`."""
    taken, size = [], 0
    for piece in pieces:
        taken.append(piece)
        size += len(piece)
        if size >= _BLOCK_BYTES:
            break
    return b"".join(taken)


def _parse_query(query: QueryParams, request_type: type[RequestBody]) -> dict[str, Any]:
    """Returns the query as the fields of a body. vLLM's control routes take theirs this way."""
    fields: dict[str, Any] = dict(query)
    for field in msgspec.structs.fields(request_type):
        if field.name in query:
            is_list = any(get_origin(kind) is list for kind in get_args(field.type))
            given = query.getlist(field.name) if is_list else query[field.name]
            with suppress(msgspec.ValidationError):  # which `parse_request` then explains
                fields[field.name] = given
                fields[field.name] = msgspec.convert(given, field.type, strict=False)
    return fields


def error_response(
    error: ApiError, path: str, headers: Mapping[str, str] | None = None
) -> Response:
    reply = messages.error_reply(error) if is_anthropic(path) else error.reply()
    headers = headers or _ERROR_HEADERS.get(error.status)
    return Response(msgspec.json.encode(reply), error.status, headers, "application/json")
