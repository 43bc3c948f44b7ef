"""Gives a result to a caller, who may have stopped waiting for it."""

from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from typing import Any


def resolve(future: Future[Any], outcome: object) -> None:
    with suppress(InvalidStateError):  # the caller has cancelled it
        if isinstance(outcome, Exception):
            future.set_exception(outcome)
        else:
            future.set_result(outcome)
