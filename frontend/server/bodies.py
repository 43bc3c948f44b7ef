"""From the bytes of a request to a checked struct, or to an error that names the field."""

import json
import math
import re
from collections.abc import Iterator
from typing import Any, TypeVar

import msgspec
import numpy as np

from samebit.frontend.server.errors import ApiError
from samebit.frontend.server.requests import HARMLESS_FIELDS, NEUTRAL_VALUES, RequestBody

R = TypeVar("R", bound=RequestBody)

# Each array or object costs about 30 times its bytes once parsed, and parsing holds the GIL.
MAX_CONTAINERS = 1 << 20

_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}'))
_LOCATION = re.compile(r"(.*) - at (?:`key` in )?`\$\.?(.*)`", re.DOTALL)
_NAMED_FIELD = re.compile(r"Object (?:contains unknown|missing required) field `(.*)`", re.DOTALL)
_SURROGATE = re.compile("[\ud800-\udfff]")


def parse_json(data: bytes, max_depth: int) -> dict[str, Any]:
    data = data.removeprefix(b"\xef\xbb\xbf")
    _check_nesting(data, max_depth)
    try:
        fields = msgspec.json.decode(data)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise _explain_bad_json(data, error) from None
    if not isinstance(fields, dict):
        raise ApiError("a request must be a JSON object")
    return fields


def parse_request(fields: dict[str, Any], request_type: type[R]) -> R:
    """Null means absent, as clients send it for every option that they were not given."""
    known = {}
    for name, value in fields.items():
        if value is None:
            continue
        if name in request_type.__struct_fields__:
            # A table's column of integers turns to floats as soon as one cell is empty.
            is_whole = isinstance(value, float) and value.is_integer() and abs(value) < 2**53
            known[name] = int(value) if is_whole else value
        elif name not in HARMLESS_FIELDS and value not in NEUTRAL_VALUES.get(name, ()):
            raise _unsupported(name)
    try:
        request = msgspec.convert(known, request_type, str_keys=True)
    except msgspec.ValidationError as error:
        raise _name_the_field(str(error)) from None
    # A chat template sees these as they were sent: every key, in its order.
    for name in known.keys() & {"messages", "tools"}:
        setattr(request, name, known[name])
    return request


def _check_nesting(data: bytes, max_depth: int) -> None:
    """Measure the depth without parsing, as the parser recurses."""
    if data.count(b"[") + data.count(b"{") <= max_depth:
        return
    unescaped = data.replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = np.frombuffer(unescaped.translate(None, _NOT_STRUCTURE), np.uint8)
    is_quote = marks == ord('"')
    brackets = marks[~(np.logical_xor.accumulate(is_quote) | is_quote)]
    if len(brackets) > 2 * MAX_CONTAINERS:
        raise ApiError(f"the JSON holds over {MAX_CONTAINERS:,} arrays and objects; split it up")
    opens = (brackets == ord("[")) | (brackets == ord("{"))
    depth = np.where(opens, 1, -1).cumsum().max(initial=0)
    if depth > max_depth:
        raise ApiError(
            f"the JSON is nested {depth:,} deep but the limit is {max_depth}; "
            "flatten it or raise --max-json-depth"
        )


def _explain_bad_json(data: bytes, error: Exception) -> ApiError:
    """Python writes NaN and lone surrogates, which are not JSON. Its parser finds the field."""
    try:
        parsed = json.loads(data.decode(), parse_int=float)
    except ValueError as lenient_error:
        if isinstance(lenient_error, json.JSONDecodeError):
            return ApiError(f"not valid JSON: {lenient_error.msg} (character {lenient_error.pos})")
        return ApiError("not valid UTF-8; encode the JSON as UTF-8")
    for path, value in _leaves(parsed, ""):
        if isinstance(value, float) and not math.isfinite(value):
            return ApiError(f"{path} must be a finite number", param=path)
        if isinstance(value, str) and _SURROGATE.search(value):
            return ApiError(f"{path} holds a lone surrogate, which is not text", param=path)
    return ApiError(f"not valid JSON: {error}")


def _leaves(value: object, path: str) -> Iterator[tuple[str, object]]:
    if isinstance(value, dict):
        for key, item in value.items():
            yield path or "a field's name", key
            yield from _leaves(item, f"{path}.{key}" if path else key)
    elif isinstance(value, list):
        for index, item in enumerate(value):
            yield from _leaves(item, f"{path}[{index}]")
    else:
        yield path or "the request", value


def _unsupported(name: str) -> ApiError:
    advice = "remove it"
    if name in NEUTRAL_VALUES:
        advice += f" or set it to {json.dumps(NEUTRAL_VALUES[name][0])}"
    elif name.startswith("guided_"):
        advice = "use structured_outputs"
    elif name == "chat_template":
        advice = "the template is chosen at start-up, with --chat-template"
    return ApiError(
        f"{name} is not supported here; {advice}", param=name, code="unsupported_parameter"
    )


def _name_the_field(complaint: str) -> ApiError:
    """Reword msgspec's "Expected `int`, got `str` - at `$.a[0].b`"."""
    located = _LOCATION.fullmatch(complaint)
    problem, path = located.groups() if located else (complaint, "")
    if named := _NAMED_FIELD.fullmatch(problem):
        path = f"{path}.{named[1]}" if path else named[1]
        if problem.startswith("Object contains"):
            return _unsupported(path)
        return ApiError(f"{path} is required", param=path)
    return ApiError(f"{path}: {problem[0].lower()}{problem[1:]}", param=path)
