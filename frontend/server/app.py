"""HTTP itself: keys, bodies, server-sent events and dropped connections."""

import asyncio
import hashlib
import hmac
import logging
import uuid
from collections.abc import AsyncIterator, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import chain
from types import MappingProxyType

import msgspec
from starlette.applications import Starlette
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp, Message, Receive, Scope, Send

import samebit
from samebit.frontend.protocols.bodies import parse_json, parse_query
from samebit.frontend.protocols.dialects import Dialect, dialect_of
from samebit.frontend.protocols.encoding import encode_in_pieces
from samebit.frontend.protocols.errors import ApiError, to_api_error
from samebit.frontend.protocols.generation import Chunk, Generation
from samebit.frontend.protocols.routes import (
    ADAPTER_ROUTES,
    GET_ROUTES,
    POST_ROUTES,
    GetRoute,
    PostRoute,
)
from samebit.frontend.protocols.service import ReplyMeta, Service
from samebit.frontend.server import openapi
from samebit.frontend.server.control import CONTROL_ROUTES

logger = logging.getLogger(__name__)

LAST_WORDS_SECONDS = 1  # for a stopping server to tell a client so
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
_FLAGGED: Mapping[str, Sequence[GetRoute | PostRoute]] = MappingProxyType(
    {"--enable-control-routes": CONTROL_ROUTES, "--allow-runtime-lora-updating": ADAPTER_ROUTES}
)


def build_app(
    service: Service,
    *,
    max_open_requests: int,
    api_keys: Sequence[str] = (),
    allowed_origins: Sequence[str] = (),
    more_routes: Sequence[GetRoute | PostRoute] = (),
) -> Starlette:
    pages = [*GET_ROUTES, *(route for route in more_routes if isinstance(route, GetRoute))]
    posts = [*POST_ROUTES, *(route for route in more_routes if isinstance(route, PostRoute))]
    description = openapi.describe(samebit.__version__, pages, posts, needs_key=bool(api_keys))

    async def describe(request: Request) -> Response:
        return _json(description)

    routes = [Route("/openapi.json", describe)]
    for page in pages:
        path = page.path.replace("}", ":path}")  # a model's name holds a slash
        routes.append(Route(path, partial(_get, service, page), methods=page.methods))
    # Requests that a pause keeps waiting must leave room for the one that ends it.
    slots, control_slots = (asyncio.Semaphore(max_open_requests) for _ in range(2))
    routes += [
        Route(
            path,
            _Post(service, route, control_slots if route.is_control else slots),
            methods=["POST"],
        )
        for route in posts
        for path in route.paths
    ]
    middleware = [Middleware(_EchoRequestId)]
    if allowed_origins:  # before the key, which a browser's preflight request never carries
        middleware.append(
            Middleware(
                CORSMiddleware,
                allow_origins=allowed_origins,
                allow_methods=["GET", "POST"],
                allow_headers=["*"],
                expose_headers=["Retry-After", "X-Request-Id"],
            )
        )
    if api_keys:
        middleware.append(Middleware(_RequireKey, api_keys))
    app = Starlette(
        routes=routes, middleware=middleware, exception_handlers={HTTPException: _no_such_route}
    )
    # A redirect would be built from the client's own Host header.
    app.router.redirect_slashes = False
    return app


class _EchoRequestId:
    """The id goes back as the bytes that came, and nowhere else."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        header = next((pair for pair in scope["headers"] if pair[0] == b"x-request-id"), None)

        async def send_with_id(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message["headers"], header]
            await send(message)

        await self._app(scope, receive, send_with_id if header else send)


class _RequireKey:
    def __init__(self, app: ASGIApp, api_keys: Sequence[str]) -> None:
        self._app = app
        self._digests = [hashlib.sha256(key.encode()).digest() for key in api_keys]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or scope["path"] == "/health" or self._has_key(scope):
            await self._app(scope, receive, send)
            return
        message = "a valid API key is required, as `Authorization: Bearer KEY` or `x-api-key: KEY`"
        error = ApiError(message, status=401, code="invalid_api_key")
        await _error(error, dialect_of(scope["path"]))(scope, receive, send)

    def _has_key(self, scope: Scope) -> bool:
        headers = Headers(scope=scope)
        scheme, _, key = headers.get("authorization", "").partition(" ")
        is_bearer = self._is_known(key) and scheme.lower() == "bearer"
        return is_bearer or ("x-api-key" in headers and self._is_known(headers["x-api-key"]))

    def _is_known(self, key: str) -> bool:
        # Digests have one length, so the time taken tells nothing of a key, not even its length.
        digest = hashlib.sha256(key.strip().encode("latin-1")).digest()
        return sum(hmac.compare_digest(digest, known) for known in self._digests) > 0


@dataclass
class _Post:
    """A bare ASGI endpoint, as Starlette's notice a dropped connection only while they stream."""

    service: Service
    route: PostRoute
    slots: asyncio.Semaphore  # fewer than the connections that fit, so that /health finds one

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        dialect = dialect_of(scope["path"])
        exchange = _Exchange(self.service, self.route, dialect, Request(scope, receive), send)
        try:
            await exchange.run(self.slots)
        except ClientDisconnect:
            pass
        except asyncio.CancelledError:  # by uvicorn, when draining has run out of time
            error = ApiError("the server is stopping", status=503, code="server_stopping")
            with suppress(TimeoutError):
                await asyncio.wait_for(exchange.fail(error), LAST_WORDS_SECONDS)
        except Exception as error:
            await exchange.fail(to_api_error(error))


@dataclass
class _Exchange:
    """One request and its response."""

    service: Service
    route: PostRoute
    dialect: Dialect
    request: Request
    send: Send
    has_started: bool = False
    is_streaming: bool = False

    async def run(self, slots: asyncio.Semaphore) -> None:
        body = await self._read_body_in_time()
        if slots.locked():
            message = "too many requests are open; try again later, or raise the server's ulimit -n"
            raise ApiError(message, status=429, code="too_many_connections")
        async with slots:
            work = asyncio.create_task(self._answer(body))
            hang_up = asyncio.create_task(self._wait_for_disconnect())
            try:
                await asyncio.wait((work, hang_up), return_when=asyncio.FIRST_COMPLETED)
            finally:
                hang_up.cancel()
                work.cancel()
        if work.done():
            work.result()

    async def fail(self, error: ApiError) -> None:
        # The message stays out of the log, as it may quote a prompt.
        logger.info("%s: %d %.80a", self.route.paths[0], error.status, error.param or error.code)
        if self.is_streaming:
            event = self._event(self.dialect.error_event(error))
            await self._write([*event, self.dialect.end_of_stream], is_last=True)
        elif not self.has_started:
            self.service.metrics.statuses[error.status] += 1
            await _error(error, self.dialect)(self.request.scope, self.request.receive, self.send)

    async def _read_body_in_time(self) -> bytes:
        """A client that never ends its body would hold its memory, and hold up draining."""
        limit = self.service.engine.args.limits.max_body_seconds
        try:
            async with asyncio.timeout(limit):
                return await self._read_body()
        except TimeoutError:
            message = f"the body took over {limit:,} s to arrive; retry or raise --max-body-seconds"
            raise ApiError(message, status=408, code="body_too_slow") from None

    async def _read_body(self) -> bytes:
        limit = self.service.engine.args.limits.max_body_bytes
        body = bytearray()
        if int(self.request.headers.get("content-length", 0)) <= limit:
            async for piece in self.request.stream():
                body += piece
                if len(body) > limit:
                    break
            else:
                return bytes(body)
        raise ApiError(
            f"the body is over the limit of {limit:,} bytes; split it or raise --max-body-bytes",
            status=413,
            code="body_too_large",
        )

    async def _wait_for_disconnect(self) -> None:
        while (await self.request.receive())["type"] != "http.disconnect":
            pass

    async def _answer(self, body: bytes) -> None:
        body = body or b"{}" if self.route.is_control else body
        parse = partial(parse_json, body, self.service.engine.args.limits.max_json_depth)
        if len(body) > _LARGE_BODY_BYTES:
            fields = await asyncio.to_thread(parse)
            await asyncio.sleep(0.01)  # parsing held the GIL and checking will, so serve the others
        else:
            fields = parse()
        if self.route.is_control:
            fields |= parse_query(self.request.query_params, self.route.request)
        answer = await self.route.answer(self.service, fields, ReplyMeta(uuid.uuid4().hex))
        if not isinstance(answer, Generation):
            await self._respond(answer)
        elif answer.request.stream:
            with answer.stream() as chunks:
                await self._stream(chunks)
        else:
            await self._respond(await answer.render(await answer.run()))

    async def _respond(self, reply: msgspec.Struct) -> None:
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

    async def _stream(self, chunks: AsyncIterator[Sequence[Chunk]]) -> None:
        await self._start(_STREAM_HEADERS)
        self.is_streaming = True
        # `send` waits while the client is behind, and the engine merges its outputs meanwhile.
        async for group in chunks:
            await self._write(chain.from_iterable(map(self._event, group)))
        await self._write([self.dialect.end_of_stream], is_last=True)

    def _event(self, chunk: Chunk) -> Iterator[bytes]:
        return _frame(*self.dialect.event(chunk))

    async def _start(self, headers: Sequence[tuple[bytes, bytes]]) -> None:
        self.service.metrics.statuses[200] += 1
        self.has_started = True
        await self.send({"type": "http.response.start", "status": 200, "headers": headers})

    async def _write(self, pieces: Iterable[bytes], *, is_last: bool = False) -> None:
        pieces = iter(pieces)
        while len(block := _take_block(pieces)) >= _BLOCK_BYTES:
            await self.send({"type": "http.response.body", "body": block, "more_body": True})
            await asyncio.sleep(0)
        await self.send({"type": "http.response.body", "body": block, "more_body": not is_last})


def _take_block(pieces: Iterator[bytes]) -> bytes:
    """Only the last one is shorter than `_BLOCK_BYTES`."""
    taken, size = [], 0
    for piece in pieces:
        taken.append(piece)
        size += len(piece)
        if size >= _BLOCK_BYTES:
            break
    return b"".join(taken)


async def _get(service: Service, route: GetRoute, request: Request) -> Response:
    try:
        reply = await route.handler(service, **request.path_params)
    except Exception as error:
        return _error(to_api_error(error), Dialect())
    if isinstance(reply, bytes):
        return Response(reply, media_type="text/plain; version=0.0.4")
    return _json(reply)


async def _no_such_route(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    message = f"there is no route {request.method} {request.scope['path']}; see /openapi.json"
    for flag, routes in _FLAGGED.items():
        paths = [route.paths[0] if isinstance(route, PostRoute) else route.path for route in routes]
        if error.status_code == 404 and request.scope["path"] in paths:
            message = f"{request.scope['path']} needs a server that was started with {flag}"
    reply = dialect_of(request.scope["path"]).error(ApiError(message, status=error.status_code))
    return _json(reply, error.status_code, error.headers)


def _frame(name: str | None, chunk: Chunk) -> Iterator[bytes]:
    yield f"event: {name}\ndata: ".encode() if name else b"data: "
    for data in encode_in_pieces(chunk):
        if not data.isascii():
            # JSON allows these raw, but clients that split lines as Python does break on them.
            for separator in "\x85\u2028\u2029":
                data = data.replace(separator.encode(), b"\\u%04x" % ord(separator))
        yield data
    yield b"\n\n"


def _error(error: ApiError, dialect: Dialect) -> Response:
    return _json(dialect.error(error), error.status, _ERROR_HEADERS.get(error.status))


def _json(reply: object, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(msgspec.json.encode(reply), status, headers, "application/json")
