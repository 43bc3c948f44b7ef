"""What the bodies of all APIs share, and how a request's bytes become a checked struct.

Only types are checked here: the engine checks values, for every caller. In a reply, a field that
may be UNSET is ours or vLLM's, and is sent only on request.
"""

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Self, TypeVar

import msgspec
import numpy as np
from msgspec import Struct

from samebit.frontend.api import vllm_options
from samebit.frontend.api.errors import RequestError, UnsupportedOptionError
from samebit.frontend.chat.image_parts import IMAGE_PARTS
from samebit.frontend.protocols.errors import ApiError
from samebit.frontend.results.request_state import TOKEN_ID_BYTES

# Parsing holds the GIL, and a value costs up to 30 times its bytes once parsed.
MAX_CONTAINERS = MAX_STRINGS = 1 << 19
MAX_VALUES = 10_000_000

_TOKENIZER_GROWTH = 320  # its peak for each byte of text, if each byte is a token
_KEYS_ABOVE_ARGUMENTS = frozenset(("body", "messages", "input", "tool_calls", "function"))
_KEYS_ABOVE_IMAGES = frozenset(("messages", "input", "content", "output"))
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


@dataclass
class JsonSize:
    """What a body holds, as far as that decides the cost of parsing it."""

    text_bytes: int  # what its characters take as Python's strings
    containers: int = 0
    strings: int = 0
    values: int = 1

    @property
    def parsed_bytes(self) -> int:
        """Includes the copies that checking it and writing a chat make."""
        return 3 * self.text_bytes + 400 * self.containers + 100 * self.strings + 56 * self.values

    def add(self, containers: int, strings: int, values: int) -> None:
        self.containers += containers
        self.strings += strings
        self.values += values
        for count, limit, what in (
            (self.containers, MAX_CONTAINERS, "arrays and objects"),
            (self.strings, MAX_STRINGS, "strings"),
            (self.values, MAX_VALUES, "values, such as token ids"),
        ):
            if count > limit:
                raise ApiError(f"the JSON holds over {limit:,} {what}; split it up")


def parse_json(data: bytes, max_depth: int) -> dict[str, Any]:
    return decode_json(data, measure_json(data, max_depth))


def decode_json(data: bytes, size: JsonSize) -> dict[str, Any]:
    """Adds to `size` the JSON inside calls' `arguments` strings, which a chat parses later."""
    data = data.removeprefix(b"\xef\xbb\xbf")
    try:
        fields = msgspec.json.decode(data)
    except UnicodeDecodeError:
        raise ApiError("not valid UTF-8; encode the JSON as UTF-8") from None
    except msgspec.DecodeError as error:
        raise ApiError(f"not valid JSON: {error}") from None
    if not isinstance(fields, dict):
        raise ApiError("a request must be a JSON object")
    for text in _find_arguments(fields):
        size.add(text.count("[") + text.count("{"), text.count('"') // 2, text.count(","))
    return fields


def _find_arguments(holder: dict[str, Any]) -> Iterator[str]:
    if isinstance(text := holder.get("arguments"), str):
        yield text
    for key in holder.keys() & _KEYS_ABOVE_ARGUMENTS:
        for item in holder[key] if isinstance(holder[key], list) else [holder[key]]:
            if isinstance(item, dict):
                yield from _find_arguments(item)


def tokenizing_bytes(fields: dict[str, Any], body_bytes: int) -> int:
    """Estimates the peak of tokenizing. A chat is one text, and listed prompts take turns."""
    in_images = len(msgspec.json.encode([*find_images(fields)])) - len("[]")
    at_once, kept = body_bytes - in_images, 0
    for name in ("prompt", "input", "documents", "tokens"):
        listed = fields.get(name)
        if isinstance(listed, list) and dict not in (kinds := set(map(type, listed))):
            lengths = [len(x.encode()) for x in listed if type(x) is str] if str in kinds else [0]
            at_once += max(lengths) - len(msgspec.json.encode(listed))
            kept += sum(lengths)
    return _TOKENIZER_GROWTH * max(at_once, 0) + TOKEN_ID_BYTES * kept


def find_images(holder: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Yields the images' parts in a body of any protocol, before it is checked."""
    if holder.get("type") in IMAGE_PARTS:
        yield holder
    for key in holder.keys() & _KEYS_ABOVE_IMAGES:
        for item in holder[key] if isinstance(holder[key], list) else ():
            if isinstance(item, dict):
                yield from find_images(item)


def parse_request(fields: dict[str, Any], request_type: type[R]) -> R:
    """Parses a request. Null means absent, as clients send it for options that are not set."""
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


def measure_json(data: bytes, max_depth: int) -> JsonSize:
    """Count without parsing, a block at a time, so other threads run and refusals are quick."""
    # One emoji makes every character of its string take four bytes.
    size = JsonSize(len(data) * (1 if data.isascii() and b"\\u" not in data else 4))
    if len(data) <= _BLOCK_BYTES and (opened := data.count(b"[") + data.count(b"{")) <= max_depth:
        size.add(opened, data.count(b'"') // 2, data.count(b","))
        return size
    depth = deepest = num_quotes = 0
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
        num_quotes += int(is_quote.sum())
        if deepest > max_depth:
            raise ApiError(
                f"the JSON is nested {deepest:,} deep but the limit is {max_depth}; "
                "flatten it or raise --max-json-depth"
            )
        size.add(int(opens.sum()), num_quotes // 2 - size.strings, len(marks) - len(brackets))
    return size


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
