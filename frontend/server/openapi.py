"""The OpenAPI description, derived from the structs that requests and replies are made of."""

from collections.abc import Sequence
from typing import Any

import msgspec

import samebit
from samebit.frontend.protocols.errors import ErrorReply
from samebit.frontend.protocols.messages import AnthropicErrorReply
from samebit.frontend.protocols.routes import Route, is_anthropic
from samebit.frontend.server.control import CONTROL_ROUTES
from samebit.frontend.server.status import KEYLESS_PATHS, methods_of


def describe(routes: Sequence[Route], *, needs_key: bool) -> dict[str, Any]:
    types: list[type] = [ErrorReply, AnthropicErrorReply]
    types += [body for route in routes for body in (route.request, route.reply) if body]
    references, components = msgspec.json.schema_components(
        types, ref_template="#/components/schemas/{name}"
    )
    content: dict[type, dict[str, Any]] = {
        body: {"application/json": {"schema": reference}}
        for body, reference in zip(types, references, strict=True)
    }
    text = {"schema": {"type": "string"}}
    content[bytes] = {"text/plain": text}
    paths: dict[str, Any] = {}
    for route in routes:
        events: dict[str, Any] = {"text/event-stream": {}} if route.may_stream else {}
        failure = content[AnthropicErrorReply if is_anthropic(route.paths[0]) else ErrorReply]
        responses = {
            "200": {"description": "Success", "content": content[route.reply] | events},
            "default": {"description": "An error", "content": failure},
        }
        operation: dict[str, Any] = {"summary": route.summary, "responses": responses}
        if route.request:
            is_required = route not in CONTROL_ROUTES
            operation["requestBody"] = {"required": is_required, "content": content[route.request]}
        if "{id}" in route.paths[0]:
            operation["parameters"] = [{"name": "id", "in": "path", "required": True, **text}]
        for path in route.paths:
            paths[path] = {method.lower(): operation for method in methods_of(route, path)}
    description: dict[str, Any] = {
        "openapi": "3.1.0",
        "info": {"title": "Samebit", "version": samebit.__version__},
        "paths": paths,
        "components": {"schemas": components},
    }
    if needs_key:
        description["components"]["securitySchemes"] = {
            "key": {"type": "http", "scheme": "bearer"},
            "key_header": {"type": "apiKey", "in": "header", "name": "x-api-key"},
        }
        description["security"] = [{"key": []}, {"key_header": []}]
        for path in KEYLESS_PATHS:
            paths[path]["get"] = paths[path]["get"] | {"security": []}
    return description
