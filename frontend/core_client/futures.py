"""Answers to callers, who may have stopped waiting."""

from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from typing import Any


def settle(future: Future[Any], outcome: object) -> None:
    with suppress(InvalidStateError):  # the caller has cancelled it
        if isinstance(outcome, Exception):
            future.set_exception(outcome)
        else:
            future.set_result(outcome)
