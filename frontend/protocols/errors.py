"""Every failure, as a status and a body in OpenAI's shape."""

import logging
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from msgspec import Struct

from samebit.frontend.api.errors import (
    EngineDeadError,
    EnginePausedError,
    QueueFullError,
    RequestAbortedError,
    RequestError,
    RequestFailedError,
)

logger = logging.getLogger(__name__)

_MAX_QUOTED_CHARS = 2000


class ErrorDetail(Struct):
    message: str
    type: str
    param: str | None
    code: str | None


class ErrorReply(Struct):
    error: ErrorDetail


class ApiError(Exception):
    def __init__(
        self, message: str, *, param: str | None = None, status: int = 400, code: str | None = None
    ) -> None:
        super().__init__(_quotable(message))
        self.param = _quotable(param) if param else None
        self.status = status
        self.code = code

    def reply(self) -> ErrorReply:
        kind = {401: "authentication_error", 429: "rate_limit_error"}.get(
            self.status, "server_error" if self.status >= 500 else "invalid_request_error"
        )
        return ErrorReply(ErrorDetail(str(self), kind, self.param, self.code))


def to_api_error(error: Exception) -> ApiError:
    match error:
        case ApiError():
            return error
        case RequestError():
            return ApiError(str(error), param=error.field)
        case QueueFullError():
            return ApiError(str(error), status=429, code="queue_full")
        case EnginePausedError() | RequestAbortedError():
            return ApiError(str(error), status=503, code="engine_paused")
        case RequestFailedError():
            # Clients retry a 5xx, and the same request would fail in the same way.
            return ApiError(str(error), status=422, code="request_failed")
        case EngineDeadError():
            return ApiError(str(error), status=503, code="engine_dead")
    # The exception's text may quote a request, so only its repr goes into the log.
    logger.error("unexpected %r\n%s", error, "".join(traceback.format_tb(error.__traceback__)))
    return ApiError("the server met a fault of its own; its log has the details", status=500)


@contextmanager
def renaming(**names: str) -> Iterator[None]:
    """Blames the field that the client sent, where the code below knows it by another name."""
    try:
        yield
    except RequestError as error:
        name = names.get(error.field or "")
        if name is None or name == error.field:
            raise
        problem = str(error).removeprefix(f"{error.field}: ")  # from an earlier renaming
        raise RequestError(f"{name}: {problem}", name) from None


def _quotable(text: str) -> str:
    if len(text) > _MAX_QUOTED_CHARS:
        half = _MAX_QUOTED_CHARS // 2
        text = f"{text[:half]}...{text[-half:]}"
    return text.encode(errors="backslashreplace").decode()
