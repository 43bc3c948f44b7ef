"""What the bodies of all APIs share, and how a request's bytes become a checked struct.

Only types are checked here: the engine checks values, for every caller. In a reply, a field that
may be UNSET is ours or vLLM's, and is sent only on request.
"""

import json
import re
from collections.abc import Iterable, Mapping
from typing import Any, Self, TypeVar

import msgspec
import numpy as np
from msgspec import Struct

from samebit.frontend.api import vllm_options
from samebit.frontend.api.errors import RequestError, UnsupportedOptionError
from samebit.frontend.protocols.errors import ApiError

# Parsing holds the GIL, and a value costs up to 30 times its bytes once parsed.
MAX_CONTAINERS = MAX_STRINGS = 1 << 19
MAX_VALUES = 10_000_000

_BLOCK_BYTES = 1 << 18
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{},'))
_LOCATION = re.compile(r"(.*) - at (?:`key` in )?`\$\.?(.*)`", re.DOTALL)
_NAMED_FIELD = re.compile(r"Object (?:contains unknown|missing required) field `(.*)`", re.DOTALL)


class RequestBody(Struct, kw_only=True):
    model: str | None = None


class Reply(Struct, kw_only=True):
    id: str
    created: int
    model: str
    system_fingerprint: str


class PromptTokensDetails(Struct):
    cached_tokens: int


class Usage(Struct):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: PromptTokensDetails

    @classmethod
    def of(cls, prompt_tokens: int, completion_tokens: int, cached_tokens: int) -> Self:
        total = prompt_tokens + completion_tokens
        return cls(prompt_tokens, completion_tokens, total, PromptTokensDetails(cached_tokens))


R = TypeVar("R", bound=RequestBody)


def parse_json(data: bytes, max_depth: int) -> dict[str, Any]:
    data = data.removeprefix(b"\xef\xbb\xbf")
    _check_structure(data, max_depth)
    try:
        fields = msgspec.json.decode(data)
    except UnicodeDecodeError:
        raise ApiError("not valid UTF-8; encode the JSON as UTF-8") from None
    except msgspec.DecodeError as error:
        raise ApiError(f"not valid JSON: {error}") from None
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
        else:
            _check_other(name, value, request_type.__struct_fields__)
    try:
        request = msgspec.convert(known, request_type, str_keys=True)
    except msgspec.ValidationError as error:
        raise _name_the_field(str(error)) from None
    # A chat template sees these as they were sent: every key, in its order.
    for name in known.keys() & {"messages", "tools"}:
        setattr(request, name, known[name])
    return request


def require(holder: Mapping[str, Any], path: str, key: str) -> Any:
    """Returns a field that only some kinds of `holder` need, so that no struct can require it."""
    if holder.get(key) is None:
        raise RequestError(f"{path}.{key} is required", f"{path}.{key}")
    return holder[key]


def _check_structure(data: bytes, max_depth: int) -> None:
    """Count without parsing, a block at a time, so other threads run and refusals are quick."""
    if len(data) <= _BLOCK_BYTES and data.count(b"[") + data.count(b"{") <= max_depth:
        return
    depth = deepest = num_containers = num_quotes = num_commas = 0
    escape = b""
    for start in range(0, len(data), _BLOCK_BYTES):
        block = (escape + data[start : start + _BLOCK_BYTES]).replace(b"\\\\", b"")
        escape = b"\\" if block.endswith(b"\\") else b""
        marks = np.frombuffer(block.replace(b'\\"', b"").translate(None, _NOT_STRUCTURE), np.uint8)
        is_quote = marks == ord('"')
        in_string = np.logical_xor.accumulate(is_quote) ^ bool(num_quotes % 2)
        marks = marks[~(in_string | is_quote)]
        brackets = marks[marks != ord(",")]
        opens = (brackets == ord("[")) | (brackets == ord("{"))
        steps = np.where(opens, 1, -1)
        deepest = max(deepest, depth + steps.cumsum().max(initial=0))
        depth += steps.sum()
        num_containers += int(opens.sum())
        num_quotes += int(is_quote.sum())
        num_commas += len(marks) - len(brackets)
        if deepest > max_depth:
            raise ApiError(
                f"the JSON is nested {deepest:,} deep but the limit is {max_depth}; "
                "flatten it or raise --max-json-depth"
            )
        for count, limit, what in (
            (num_containers, MAX_CONTAINERS, "arrays and objects"),
            (num_quotes // 2, MAX_STRINGS, "strings"),
            (num_commas + 1, MAX_VALUES, "values, such as token ids"),
        ):
            if count > limit:
                raise ApiError(f"the JSON holds over {limit:,} {what}; split it up")


def _check_other(name: str, value: object, known: Iterable[str]) -> None:
    try:
        vllm_options.check({name: value}, vllm_options.BODY, known, json.dumps)
    except UnsupportedOptionError as error:
        raise ApiError(str(error), param=error.field, code="unsupported_parameter") from None


def _name_the_field(complaint: str) -> ApiError:
    """Reword msgspec's "Expected `int`, got `str` - at `$.a[0].b`"."""
    located = _LOCATION.fullmatch(complaint)
    problem, path = located.groups() if located else (complaint, "")
    if named := _NAMED_FIELD.fullmatch(problem):
        path = f"{path}.{named[1]}" if path else named[1]
        if problem.startswith("Object contains"):
            message = f"{path} is not supported here; remove it"
            return ApiError(message, param=path, code="unsupported_parameter")
        return ApiError(f"{path} is required", param=path)
    return ApiError(f"{path}: {problem[0].lower()}{problem[1:]}", param=path)
