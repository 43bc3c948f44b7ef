"""HTTP itself: keys, bodies, server-sent events and dropped connections."""

import asyncio
import hashlib
import hmac
import logging
import uuid
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import msgspec
from starlette.applications import Starlette
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

import samebit
from samebit.frontend.server import openapi
from samebit.frontend.server.bodies import parse_json
from samebit.frontend.server.errors import ApiError, to_api_error
from samebit.frontend.server.generation import Generation
from samebit.frontend.server.replies import Reply
from samebit.frontend.server.routes import GET_ROUTES, POST_ROUTES, GetRoute, PostRoute
from samebit.frontend.server.service import ReplyMeta, Service

logger = logging.getLogger(__name__)

LAST_WORDS_SECONDS = 1  # for a stopping server to tell a client so
_LARGE_BODY_BYTES = 1 << 16
_ERROR_HEADERS = {
    401: {"WWW-Authenticate": "Bearer"},
    408: {"Connection": "close"},
    429: {"Retry-After": "1"},
}
_DONE = b"data: [DONE]\n\n"
_STREAM_HEADERS = (
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx holds the stream back
)


def build_app(service: Service, api_keys: Sequence[str] = ()) -> Starlette:
    description = openapi.describe(samebit.__version__, needs_key=bool(api_keys))

    async def describe(request: Request) -> Response:
        return _json(description)

    routes = [Route("/openapi.json", describe)]
    routes += [Route(page.path, partial(_get, service, page)) for page in GET_ROUTES]
    routes += [
        Route(path, _Post(service, route), methods=["POST"])
        for route in POST_ROUTES
        for path in route.paths
    ]
    app = Starlette(
        routes=routes,
        middleware=[Middleware(_RequireKey, api_keys)] if api_keys else [],
        exception_handlers={HTTPException: _no_such_route},
    )
    # A redirect would be built from the client's own Host header.
    app.router.redirect_slashes = False
    return app


class _RequireKey:
    def __init__(self, app: ASGIApp, api_keys: Sequence[str]) -> None:
        self._app = app
        self._digests = [hashlib.sha256(key.encode()).digest() for key in api_keys]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or scope["path"] == "/health" or self._has_key(scope):
            await self._app(scope, receive, send)
            return
        message = "a valid API key is required, in the header `Authorization: Bearer KEY`"
        await _error(ApiError(message, status=401, code="invalid_api_key"))(scope, receive, send)

    def _has_key(self, scope: Scope) -> bool:
        scheme, _, key = Headers(scope=scope).get("authorization", "").partition(" ")
        # Digests have one length, so the time taken tells nothing of a key, not even its length.
        digest = hashlib.sha256(key.strip().encode("latin-1")).digest()
        matches = sum(hmac.compare_digest(digest, known) for known in self._digests)
        return matches > 0 and scheme.lower() == "bearer"


@dataclass
class _Post:
    """A bare ASGI endpoint, as Starlette's notice a dropped connection only while they stream."""

    service: Service
    route: PostRoute

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange = _Exchange(self.service, self.route, Request(scope, receive), send)
        try:
            await exchange.run()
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
    request: Request
    send: Send
    is_streaming: bool = False

    async def run(self) -> None:
        work = asyncio.create_task(self._answer(await self._read_body_in_time()))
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
            await self.send({"type": "http.response.body", "body": _event(error.reply()) + _DONE})
        else:
            await self._respond(_error(error))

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
        parse = partial(parse_json, body, self.service.engine.args.limits.max_json_depth)
        fields = await asyncio.to_thread(parse) if len(body) > _LARGE_BODY_BYTES else parse()
        answer = await self.route.answer(self.service, fields, ReplyMeta(uuid.uuid4().hex))
        if not isinstance(answer, Generation):
            await self._respond(_json(answer))
        elif answer.request.stream:
            with answer.stream() as chunks:
                await self._stream(chunks)
        else:
            await self._respond(_json(await answer.render(await answer.run())))

    async def _respond(self, response: Response) -> None:
        self.service.metrics.statuses[response.status_code] += 1
        await response(self.request.scope, self.request.receive, self.send)

    async def _stream(self, chunks: AsyncIterator[list[Reply]]) -> None:
        self.service.metrics.statuses[200] += 1
        await self.send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        self.is_streaming = True
        # `send` waits while the client is behind, and the engine merges its news meanwhile.
        async for group in chunks:
            events = b"".join(map(_event, group))
            await self.send({"type": "http.response.body", "body": events, "more_body": True})
        await self.send({"type": "http.response.body", "body": _DONE})


async def _get(service: Service, route: GetRoute, request: Request) -> Response:
    try:
        reply = await route.handler(service)
    except Exception as error:
        return _error(to_api_error(error))
    if isinstance(reply, bytes):
        return Response(reply, media_type="text/plain; version=0.0.4")
    return _json(reply)


async def _no_such_route(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    message = f"there is no route {request.method} {request.scope['path']}; see /openapi.json"
    return _json(ApiError(message).reply(), error.status_code, error.headers)


def _event(chunk: msgspec.Struct) -> bytes:
    data = msgspec.json.encode(chunk)
    if not data.isascii():
        # JSON allows these raw, but clients that split lines as Python does would break on them.
        for separator in "\x85\u2028\u2029":
            data = data.replace(separator.encode(), b"\\u%04x" % ord(separator))
    return b"data: %b\n\n" % data


def _error(error: ApiError) -> Response:
    return _json(error.reply(), error.status, _ERROR_HEADERS.get(error.status))


def _json(reply: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(msgspec.json.encode(reply), status, headers, "application/json")
