"""How each protocol writes an error and the events of a stream."""

from typing import Any, ClassVar, Literal

from msgspec import Struct, structs

from samebit.frontend.protocols.errors import ApiError
from samebit.frontend.protocols.replies import ErrorReply

_ANTHROPIC_ERRORS = {
    401: "authentication_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
}


class AnthropicErrorDetail(Struct):
    type: str
    message: str


class AnthropicErrorReply(Struct, kw_only=True):
    type: Literal["error"] = "error"
    error: AnthropicErrorDetail


class Dialect:
    """OpenAI's, before Responses. An instance serves one exchange."""

    error_type: ClassVar[type[Struct]] = ErrorReply
    end_of_stream: ClassVar[bytes] = b"data: [DONE]\n\n"

    def error(self, error: ApiError) -> Struct:
        return error.reply()

    def error_event(self, error: ApiError) -> Any:
        return self.error(error)

    def event(self, chunk: Any) -> tuple[str | None, Any]:
        """The event's name, if events have names, and its data."""
        return None, chunk


class ResponsesDialect(Dialect):
    end_of_stream = b""

    def __init__(self) -> None:
        self._num_events = 0

    def error_event(self, error: ApiError) -> Any:
        # The protocol has the fields at the top, but OpenAI's client raises only on `error`.
        detail = error.reply().error
        return {**structs.asdict(detail), "type": "error", "error": detail}

    def event(self, chunk: Any) -> tuple[str | None, Any]:
        self._num_events += 1
        return chunk["type"], chunk | {"sequence_number": self._num_events - 1}


class MessagesDialect(Dialect):
    error_type = AnthropicErrorReply
    end_of_stream = b""

    def error(self, error: ApiError) -> Struct:
        usual = "api_error" if error.status >= 500 else "invalid_request_error"
        kind = _ANTHROPIC_ERRORS.get(error.status, usual)
        return AnthropicErrorReply(error=AnthropicErrorDetail(kind, str(error)))

    def error_event(self, error: ApiError) -> Any:
        return structs.asdict(self.error(error))

    def event(self, chunk: Any) -> tuple[str | None, Any]:
        return chunk["type"], chunk


def dialect_of(path: str) -> Dialect:
    if f"{path}/".startswith("/v1/messages/"):
        return MessagesDialect()
    return ResponsesDialect() if path == "/v1/responses" else Dialect()
