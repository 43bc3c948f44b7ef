"""The ASGI application: its routes, and what every request passes on its way to them."""

import asyncio
import inspect
from collections.abc import Sequence
from functools import partial
from typing import Any

import msgspec
from starlette import routing
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from samebit.frontend.batch.recorder import Recorder
from samebit.frontend.protocols.errors import ApiError, to_api_error
from samebit.frontend.protocols.memory import MemoryBudget
from samebit.frontend.protocols.routes import POST_ROUTES, Route
from samebit.frontend.protocols.service import Service
from samebit.frontend.server import openapi
from samebit.frontend.server.access import Access
from samebit.frontend.server.control import CONTROL_ROUTES, ROUTES_BY_FLAG
from samebit.frontend.server.exchange import CLIENT_NUMBER, Endpoint, error_response
from samebit.frontend.server.metrics import Metrics
from samebit.frontend.server.pacing import Pacer
from samebit.frontend.server.status import KEYLESS_PATHS, methods_of, status_routes

_JSON = "application/json"


def build_app(
    service: Service,
    *,
    max_open_requests: int,
    access: Access | None = None,
    more_routes: Sequence[Route] = (),
    pacer: Pacer | None = None,
    metrics_prefix: str = "samebit",
    recorder: Recorder | None = None,
) -> ASGIApp:
    # Requests that a pause keeps waiting must leave room for the one that ends it.
    slots = {is_control: asyncio.Semaphore(max_open_requests) for is_control in (False, True)}
    limit = service.engine.args.limits.max_memory_bytes
    budgets = {is_control: MemoryBudget(limit) for is_control in (False, True)}
    metrics = Metrics(budgets[False], metrics_prefix)
    access, pacer = access or Access(), pacer or Pacer()
    served = [*POST_ROUTES, *status_routes(recorder), Route(metrics.expose, "/metrics")]
    served += more_routes
    description = msgspec.json.encode(openapi.describe(served, needs_key=bool(access.api_keys)))
    routes = [routing.Route("/openapi.json", lambda _: Response(description, media_type=_JSON))]
    for route in served:
        is_control = route in CONTROL_ROUTES
        post = Endpoint(
            service,
            route,
            metrics,
            pacer,
            slots[is_control],
            budgets[is_control],
            reads_query=is_control,
            recorder=recorder if route in POST_ROUTES else None,
        )
        endpoint = post if route.request else partial(_get, service, route)
        for path in route.paths:
            pattern = path.replace("}", ":path}")  # a model's name holds a slash
            routes.append(routing.Route(pattern, endpoint, methods=methods_of(route, path)))
    app: ASGIApp = _Guard(_Router(routes), access, served)
    if access.allowed_origins:  # before the key, which a browser's preflight request never carries
        app = CORSMiddleware(
            app,
            allow_origins=access.allowed_origins,
            allow_methods=["GET", "POST"],
            allow_headers=["*"],
            expose_headers=["Retry-After", "X-Request-Id"],
        )
    return _EchoRequestId(app)


class _Router:
    """Starlette's router without its application, which would wrap each event's `send` twice."""

    def __init__(self, routes: Sequence[routing.Route]) -> None:
        # A redirect would be built from the client's own Host header.
        self._router = routing.Router(routes, redirect_slashes=False)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope["app"] = self  # so that it raises, and leaves the reply to us
        try:
            await self._router(scope, receive, send)
        except HTTPException as error:
            await _no_such_route(scope["method"], scope["path"], error)(scope, receive, send)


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


class _Guard:
    """Lets in whom `access` admits, and notes the client's number in the scope."""

    def __init__(self, app: ASGIApp, access: Access, routes: Sequence[Route]) -> None:
        self._app = app
        self._access = access
        self._controls = {
            path: route
            for route in routes
            if any(route in flagged for flagged in ROUTES_BY_FLAG.values())
            for path in route.paths
        }

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app, path = self._app, scope["path"]
        if path not in KEYLESS_PATHS:
            control = self._controls.get(path)
            try:
                scope[CLIENT_NUMBER] = self._access.admit(
                    Headers(scope=scope),
                    is_control=control is not None,
                    changes_server=bool(control and control.request),
                )
                if path == "/metrics":
                    self._access.check_may_watch(scope[CLIENT_NUMBER])
            except ApiError as error:
                app = error_response(error, path)
        await app(scope, receive, send)


async def _get(service: Service, route: Route, request: Request) -> Response:
    try:
        reply = await route.handler(service, **request.path_params, **_read_query(route, request))
    except Exception as error:
        return error_response(to_api_error(error), route.paths[0])
    if isinstance(reply, bytes):
        return Response(reply, media_type="text/plain; version=0.0.4")
    return Response(msgspec.json.encode(reply), media_type=_JSON)


def _read_query(route: Route, request: Request) -> dict[str, Any]:
    """Returns those fields of the query that the handler takes as keyword-only arguments."""
    fields = {}
    for name, parameter in inspect.signature(route.handler).parameters.items():
        if parameter.kind is parameter.KEYWORD_ONLY and name in request.query_params:
            try:
                text = request.query_params[name]
                fields[name] = msgspec.convert(text, parameter.annotation, strict=False)
            except msgspec.ValidationError as error:
                raise ApiError(f"{name}: {error}", param=name) from None
    return fields


def _no_such_route(method: str, path: str, error: HTTPException) -> Response:
    message = f"there is no route {method} {path}; see /openapi.json"
    for flag, routes in ROUTES_BY_FLAG.items():
        if error.status_code == 404 and any(path in route.paths for route in routes):
            message = f"{path} needs a server that was started with {flag}"
    return error_response(ApiError(message, status=error.status_code), path, error.headers)
