"""What can go wrong with a request, and with the engine."""

import copy
from typing import Any, Self


class RequestError(ValueError):
    """A request was refused before any work started.

    `field` names the parameter at fault, and `index` the request's place in a list.
    """

    def __init__(self, message: str, field: str | None = None, index: int | None = None) -> None:
        super().__init__(message)
        self.field = field
        self.index = index

    def reworded(self, message: str, field: str | None, index: int | None = None) -> Self:
        """Returns the same kind of error, in the terms of a caller further out."""
        error = copy.copy(self)
        error.args, error.field, error.index = (message,), field, index
        return error


class PromptTooLongError(RequestError):
    """The prompt does not fit, or leaves its output no room. A shorter one would be answered."""

    def __init__(
        self,
        message: str,
        field: str = "prompt",
        *,
        num_tokens: int = 0,  # 0: it was refused before its tokens were counted
        max_tokens: int = 0,  # 0: the prompt is too long for any output
        limit: int = 0,  # on the sum of the two
    ) -> None:
        super().__init__(message, field)
        self.num_tokens, self.max_tokens, self.limit = num_tokens, max_tokens, limit


class ImageOutOfReachError(RequestError):
    """An image's URL could not be read, or the engine's flags do not allow reading it."""


class UnsupportedOptionError(RequestError, TypeError):
    """A keyword, flag or field is misspelt, or asks for something that Samebit lacks."""


class RequestFailedError(RuntimeError):
    """One request failed after it had started. The engine and the other requests go on.

    A call on a list lets the others finish first, and keeps their results in `outputs`, with None
    for each request that failed.
    """

    def __init__(self, message: str) -> None:
        super().__init__(message)
        self.outputs: list[Any] = []


class RequestAbortedError(RequestFailedError):
    """A request was aborted, as by a pause, and has no partial result to give."""


class QueueFullError(RuntimeError):
    """Too many requests are waiting. The same request may succeed later."""


class EnginePausedError(RuntimeError):
    """The engine is paused or asleep. The same call may succeed once it has been woken."""


class EngineDeadError(RuntimeError):
    """The engine is shut down, or was lost and cannot be started again."""
