"""Checks of single values from a caller. Each returns the value in its plain Python type."""

import reprlib
from collections.abc import Collection, Iterable, Mapping
from numbers import Integral, Real
from typing import Any, TypeVar

from samebit.frontend.api.errors import RequestError

_T = TypeVar("_T")


def refuse(name: str, wanted: str, value: object) -> RequestError:
    too_long_to_print = isinstance(value, int) and value.bit_length() > 128
    shown = "a number that large" if too_long_to_print else reprlib.repr(value)
    return RequestError(f"{name} must be {wanted}, not {shown}", name)


def integer(name: str, value: Any, low: int, high: int | None = None) -> int:
    is_integer = type(value) is int or (type(value) is not bool and isinstance(value, Integral))
    if not is_integer or value < low or (high is not None and value > high):
        span = f"of at least {low:,}" if high is None else f"from {low:,} to {high:,}"
        raise refuse(name, f"an integer {span}", value)
    return int(value)


def number(name: str, value: Any, low: float, high: float, *, above: bool = False) -> float:
    """Checks a number's range. `above` leaves out `low` itself, and NaN is in no range."""
    is_number = type(value) is float or (type(value) is not bool and isinstance(value, Real))
    if not is_number or not low <= value <= high or (above and value == low):
        span = f"above {low:g} and at most" if above else f"from {low:g} to"
        raise refuse(name, f"a number {span} {high:g}", value)
    return float(value)


def flag(name: str, value: Any) -> bool:
    if type(value) is not bool:
        raise refuse(name, "True or False", value)
    return value


def one_of(name: str, value: Any, options: Collection[_T]) -> _T:
    for option in options:
        if isinstance(value, type(option)) and value == option:
            return option
    raise refuse(name, "one of " + ", ".join(map(repr, options)), value)


def text(name: str, value: Any) -> str:
    if not isinstance(value, str):
        raise refuse(name, "a string", value)
    if not value.isascii():
        try:
            value.encode()
        except UnicodeEncodeError as error:
            message = f"{name} is not valid Unicode: character {error.start} is a lone surrogate"
            raise RequestError(message, name) from None
    return str.__str__(value)


def items(name: str, value: Any, wanted: str) -> list[Any]:
    """Returns a new list, made from any collection, array or tensor."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if not isinstance(value, Iterable) or isinstance(value, str | bytes | Mapping):
        raise refuse(name, wanted, value)
    return list(value)


def token_ids(name: str, value: Any) -> list[int]:
    ids = items(name, value, "a list of token ids")
    if set(map(type, ids)) <= {int}:
        return ids
    for token_id in ids:
        if type(token_id) is bool or not isinstance(token_id, Integral):
            raise refuse(name, "a list of integers", token_id)
    return [int(token_id) for token_id in ids]


def check_in_vocabulary(name: str, ids: Collection[int] | None, vocab_size: int) -> None:
    if ids:
        for token_id in (min(ids), max(ids)):
            if not 0 <= token_id < vocab_size:
                wanted = f"made of token ids in the vocabulary, 0 to {vocab_size - 1}"
                raise refuse(name, wanted, token_id)
