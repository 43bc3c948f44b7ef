"""Every failure, as a status and a body in OpenAI's shape."""

import logging
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from msgspec import Struct

from samebit.frontend.api.errors import (
    EngineDeadError,
    EnginePausedError,
    PromptTooLongError,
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
        case PromptTooLongError():
            message = f"{_overflow_words(error)} ({error})"
            return ApiError(message, param=error.field, code="context_length_exceeded")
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
        raise error.reworded(f"{name}: {problem}", name) from None


def _overflow_words(error: PromptTooLongError) -> str:
    """Returns the words that clients look for. They are part of the protocols, so keep them.

    Claude Code and Inspect know Anthropic's two sentences, and Claude Code reads the numbers: it
    shortens its history after the one, and lowers `max_tokens` after the other. Clients of vLLM
    look for "maximum context length". Codex and other clients of OpenAI read the error's code.
    """
    if error.max_tokens:
        sizes = f"{error.num_tokens} + {error.max_tokens} > {error.limit}"
        return f"input length and `max_tokens` exceed context limit: {sizes} maximum context length"
    sizes = f": {error.num_tokens} tokens > {error.limit}" if error.num_tokens else " for the"
    return f"prompt is too long{sizes} maximum context length"


def _quotable(text: str) -> str:
    if len(text) > _MAX_QUOTED_CHARS:
        half = _MAX_QUOTED_CHARS // 2
        text = f"{text[:half]}...{text[-half:]}"
    return text.encode(errors="backslashreplace").decode()
