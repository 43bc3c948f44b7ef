"""Hands one line of a batch file to the protocol of its route."""

from typing import Any

from samebit.frontend.batch.input_file import Entry
from samebit.frontend.protocols.errors import ApiError
from samebit.frontend.protocols.routes import POST_ROUTES, Answer
from samebit.frontend.protocols.service import ReplyMeta, Service


async def answer(service: Service, url: str, fields: dict[str, Any], meta: ReplyMeta) -> Answer:
    route = next((route for route in POST_ROUTES if url in route.paths), None)
    if route is None:
        known = ", ".join(route.paths[0] for route in POST_ROUTES)
        raise ApiError(f"url {url!r} is not one of {known}", param="url", status=404)
    if fields.get("stream") is True:
        raise ApiError("stream must be false in a batch file", param="stream")
    return await route.answer(service, fields, meta)


def reply_id(entry: Entry) -> str:
    return entry.digest[:32]
