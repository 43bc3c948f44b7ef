"""The OpenAPI description, derived from the structs that requests and replies are made of."""

from collections.abc import Sequence
from typing import Any

import msgspec

from samebit.frontend.protocols.dialects import AnthropicErrorReply, dialect_of
from samebit.frontend.protocols.messages import CountTokensRequest
from samebit.frontend.protocols.replies import ErrorReply
from samebit.frontend.protocols.routes import GetRoute, PostRoute


def describe(
    version: str, pages: Sequence[GetRoute], posts: Sequence[PostRoute], *, needs_key: bool
) -> dict[str, Any]:
    types: list[type] = [ErrorReply, AnthropicErrorReply]
    types += [route.reply for route in pages if route.reply]
    types += [body for route in posts for body in (route.request, route.reply)]
    references, components = msgspec.json.schema_components(
        types, ref_template="#/components/schemas/{name}"
    )
    content = {
        body: {"application/json": {"schema": reference}}
        for body, reference in zip(types, references, strict=True)
    }
    text = {"schema": {"type": "string"}}

    def operation(path: str, summary: str, success: dict[str, Any]) -> dict[str, Any]:
        responses = {
            "200": {"description": "Success", "content": success},
            "default": {"description": "An error", "content": content[dialect_of(path).error_type]},
        }
        return {"summary": summary, "responses": responses}

    paths: dict[str, Any] = {}
    for page in pages:
        success = content[page.reply] if page.reply else {"text/plain": text}
        get = operation(page.path, page.summary, success)
        if "{id}" in page.path:
            get["parameters"] = [{"name": "id", "in": "path", "required": True, **text}]
        paths[page.path] = {method.lower(): get for method in page.methods}
    for route in posts:
        streams = "stream" in route.request.__struct_fields__
        streams = streams and route.request is not CountTokensRequest
        events: dict[str, Any] = {"text/event-stream": {}} if streams else {}
        post = operation(route.paths[0], route.summary, {**content[route.reply], **events})
        post["requestBody"] = {"required": not route.is_control, "content": content[route.request]}
        paths |= {path: {"post": post} for path in route.paths}
    description: dict[str, Any] = {
        "openapi": "3.1.0",
        "info": {"title": "Samebit", "version": version},
        "paths": paths,
        "components": {"schemas": components},
    }
    if needs_key:
        description["components"]["securitySchemes"] = {
            "key": {"type": "http", "scheme": "bearer"},
            "key_header": {"type": "apiKey", "in": "header", "name": "x-api-key"},
        }
        description["security"] = [{"key": []}, {"key_header": []}]
        paths["/health"]["get"]["security"] = []
    return description
