"""Hands a stored request to the protocol of its route."""

from samebit.frontend.batch.input_file import Entry
from samebit.frontend.protocols.bodies import parse_json
from samebit.frontend.protocols.errors import ApiError
from samebit.frontend.protocols.routes import POST_ROUTES, Answer
from samebit.frontend.protocols.service import ReplyMeta, Service


async def answer(
    service: Service, entry: Entry, meta: ReplyMeta, *, may_stream: bool = False
) -> Answer:
    """With `may_stream`, a request for a stream is answered whole. Without, it is refused."""
    route = next((route for route in POST_ROUTES if entry.url in route.paths), None)
    if route is None:
        known = ", ".join(route.paths[0] for route in POST_ROUTES)
        raise ApiError(f"url {entry.url!r} is not one of {known}", param="url", status=404)
    fields = parse_json(entry.body, service.engine.args.limits.max_json_depth)
    if fields.get("stream") is True:
        if not may_stream:
            raise ApiError("stream must be false in a batch file", param="stream")
        if route.may_stream:
            fields["stream"] = False
    return await route.answer(service, fields, meta)


def reply_id(entry: Entry) -> str:
    return entry.digest[:32]
