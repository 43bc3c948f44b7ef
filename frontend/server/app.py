"""The ASGI application: its routes, and who may call them."""

import asyncio
import hashlib
import hmac
from collections.abc import Sequence
from functools import partial

import msgspec
from starlette import routing
from starlette.applications import Starlette
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from samebit.frontend.protocols.errors import ApiError, to_api_error
from samebit.frontend.protocols.routes import POST_ROUTES, Route
from samebit.frontend.protocols.service import Service
from samebit.frontend.server import openapi
from samebit.frontend.server.control import CONTROL_ROUTES, ROUTES_BY_FLAG
from samebit.frontend.server.exchange import Endpoint, error_response
from samebit.frontend.server.metrics import Metrics
from samebit.frontend.server.pacing import Pacer
from samebit.frontend.server.status import STATUS_ROUTES, methods_of

_JSON = "application/json"


def build_app(
    service: Service,
    *,
    max_open_requests: int,
    api_keys: Sequence[str] = (),
    allowed_origins: Sequence[str] = (),
    more_routes: Sequence[Route] = (),
    pacer: Pacer | None = None,
) -> Starlette:
    metrics, pacer = Metrics(), pacer or Pacer()
    served = [*POST_ROUTES, *STATUS_ROUTES, Route(metrics.expose, "/metrics"), *more_routes]
    description = msgspec.json.encode(openapi.describe(served, needs_key=bool(api_keys)))
    routes = [routing.Route("/openapi.json", lambda _: Response(description, media_type=_JSON))]
    # Requests that a pause keeps waiting must leave room for the one that ends it.
    slots = {is_control: asyncio.Semaphore(max_open_requests) for is_control in (False, True)}
    for route in served:
        is_control = route in CONTROL_ROUTES
        post = Endpoint(service, route, metrics, pacer, slots[is_control], reads_query=is_control)
        endpoint = post if route.request else partial(_get, service, route)
        for path in route.paths:
            pattern = path.replace("}", ":path}")  # a model's name holds a slash
            routes.append(routing.Route(pattern, endpoint, methods=methods_of(route, path)))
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
    """Sends X-Request-Id back as the bytes that came, and writes it nowhere else."""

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
        await error_response(error, scope["path"])(scope, receive, send)

    def _has_key(self, scope: Scope) -> bool:
        headers = Headers(scope=scope)
        scheme, _, key = headers.get("authorization", "").partition(" ")
        is_bearer = self._is_known(key) and scheme.lower() == "bearer"
        return is_bearer or ("x-api-key" in headers and self._is_known(headers["x-api-key"]))

    def _is_known(self, key: str) -> bool:
        # Digests have one length, so the time taken tells nothing of a key, not even its length.
        digest = hashlib.sha256(key.strip().encode("latin-1")).digest()
        return sum(hmac.compare_digest(digest, known) for known in self._digests) > 0


async def _get(service: Service, route: Route, request: Request) -> Response:
    try:
        reply = await route.handler(service, **request.path_params)
    except Exception as error:
        return error_response(to_api_error(error), route.paths[0])
    if isinstance(reply, bytes):
        return Response(reply, media_type="text/plain; version=0.0.4")
    return Response(msgspec.json.encode(reply), media_type=_JSON)


async def _no_such_route(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    path = request.scope["path"]
    message = f"there is no route {request.method} {path}; see /openapi.json"
    for flag, routes in ROUTES_BY_FLAG.items():
        if error.status_code == 404 and any(path in route.paths for route in routes):
            message = f"{path} needs a server that was started with {flag}"
    return error_response(ApiError(message, status=error.status_code), path, error.headers)
