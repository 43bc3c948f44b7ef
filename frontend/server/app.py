"""HTTP itself: keys, bodies, server-sent events and dropped connections."""

import asyncio
import hashlib
import hmac
import logging
import uuid
from collections.abc import AsyncIterator, Mapping, Sequence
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
from samebit.frontend.server.service import Service, Stamp

logger = logging.getLogger(__name__)

_LARGE_BODY_BYTES = 1 << 16
_ERROR_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}
_EVENT_STREAM_HEADERS = (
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


class _Post:
    """A bare ASGI endpoint, as Starlette's notice a dropped connection only while they stream."""

    def __init__(self, service: Service, route: PostRoute) -> None:
        self._service = service
        self._route = route

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            body = await self._read_body(Request(scope, receive))
        except ClientDisconnect:
            return
        except ApiError as error:
            await self._refuse(error)(scope, receive, send)
            return
        work = asyncio.create_task(self._respond(body, scope, receive, send))
        hang_up = asyncio.create_task(_wait_for_disconnect(receive))
        try:
            await asyncio.wait((work, hang_up), return_when=asyncio.FIRST_COMPLETED)
        finally:
            hang_up.cancel()
            work.cancel()
        if work.done():
            work.result()

    async def _read_body(self, request: Request) -> bytes:
        limit = self._service.engine.args.limits.max_body_bytes
        too_large = ApiError(
            f"the body is over the limit of {limit:,} bytes; split it or raise --max-body-bytes",
            status=413,
            code="body_too_large",
        )
        if int(request.headers.get("content-length", 0)) > limit:
            raise too_large
        body = bytearray()
        async for piece in request.stream():
            body += piece
            if len(body) > limit:
                raise too_large
        return bytes(body)

    async def _respond(self, body: bytes, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            parse = partial(parse_json, body, self._service.engine.args.limits.max_json_depth)
            fields = await asyncio.to_thread(parse) if len(body) > _LARGE_BODY_BYTES else parse()
            answer = await self._route.answer(self._service, fields, Stamp(uuid.uuid4().hex))
            if not isinstance(answer, Generation):
                response = _json(answer)
            elif answer.request.stream:
                with answer.stream() as chunks:
                    await self._send_events(chunks, send)
                return
            else:
                response = _json(await answer.render(await answer.run()))
            self._service.metrics.statuses[200] += 1
        except Exception as error:
            response = self._refuse(error)
        await response(scope, receive, send)

    async def _send_events(self, chunks: AsyncIterator[list[Reply]], send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": _EVENT_STREAM_HEADERS})
        self._service.metrics.statuses[200] += 1
        ending = b"data: [DONE]\n\n"
        try:
            # `send` waits while the client is behind, and the engine merges its news meanwhile.
            async for group in chunks:
                events = b"".join(map(_event, group))
                await send({"type": "http.response.body", "body": events, "more_body": True})
        except Exception as error:
            ending = _event(to_api_error(error).reply()) + ending
        await send({"type": "http.response.body", "body": ending})

    def _refuse(self, cause: Exception) -> Response:
        error = to_api_error(cause)
        self._service.metrics.statuses[error.status] += 1
        # The message may quote a prompt.
        logger.info("%s: %d %.80a", self._route.paths[0], error.status, error.param or error.code)
        return _error(error)


async def _wait_for_disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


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
