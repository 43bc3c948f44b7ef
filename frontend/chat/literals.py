"""Rewrites a value as JSON while it is being written in JSON, in Python or in Gemma's notation.

The output has the layout of `json.dumps`, so a call reads the same however the model spaced it.
"""

import json
import math
import re
from dataclasses import dataclass

from samebit.frontend.chat.cursor import Cursor, MismatchError, Parsing, Write


@dataclass(frozen=True)
class Notation:
    is_strict: bool = False  # JSON and nothing else
    verbatim_quote: str = ""  # encloses a string that has no escapes


JSON = Notation(is_strict=True)
PYTHON = Notation()
GEMMA = Notation(verbatim_quote='<|"|>')

_MAX_DEPTH = 100
_SCALAR = re.compile(r"[\w.+-]*")
_BARE_KEY = re.compile(r"[^:,{}\n]*")
_NEXT_ARGUMENT = re.compile(r",\s*\w+\s*=\s*[\[{(]*'\Z")
_PYTHON_CONSTANTS = {"True": "true", "False": "false", "None": "null"}
_ESCAPES = dict(zip('"\\/bfnrt', '"\\/\b\f\n\r\t', strict=True))
_HEX_DIGITS = {"u": 4, "x": 2, "U": 8}
_CONTROLS = tuple(map(chr, range(32)))


def escaped(text: str) -> str:
    """Returns the text as it stands between the quotes of a JSON string."""
    return json.dumps(text, ensure_ascii=False)[1:-1]


def read_value(cursor: Cursor, notation: Notation, write: Write, depth: int = 0) -> Parsing[None]:
    yield from cursor.skip_space()
    first = yield from cursor.peek()
    if depth > _MAX_DEPTH:
        raise MismatchError
    if first in ("{", "[") or (first == "(" and not notation.is_strict):
        yield from _read_container(cursor, notation, write, depth)
    elif not (yield from _read_quoted(cursor, notation, write)):
        scalar = _scalar((yield from cursor.span(_SCALAR)), notation)
        write(scalar)


def to_json(text: str) -> str | None:
    """Returns the one value that `text` spells in JSON or in Python, if it spells one."""
    cursor = Cursor()
    cursor.append(text.strip())
    cursor.has_ended = True
    pieces: list[str] = []
    try:
        next(read_value(cursor, PYTHON, pieces.append), None)
    except MismatchError:
        return None
    return "".join(pieces) if cursor.at == len(cursor.text) else None


def read_string(cursor: Cursor, quote: str, notation: Notation, write: Write) -> Parsing[None]:
    """Reads a string from after its opening quote, and writes its unescaped characters."""
    markers = (quote, "\\", *(_CONTROLS if notation.is_strict else ()))
    while True:
        marker = yield from cursor.until(markers, write)
        if marker not in (quote, "\\"):
            raise MismatchError
        cursor.at += 1
        if marker != quote:
            write((yield from _read_escape(cursor, notation)))
        elif quote == '"' or (yield from _ends_a_value(cursor)):
            return
        elif _NEXT_ARGUMENT.search(cursor.text, max(cursor.at - 100, 0), cursor.at):
            raise MismatchError  # the string was never closed, and this quote opens the next
        else:
            write(quote)  # some templates do not escape an apostrophe


def _ends_a_value(cursor: Cursor) -> Parsing[bool]:
    start = cursor.at
    yield from cursor.skip_space()
    following = yield from cursor.peek()
    cursor.at = start
    return following in ",:)]}"


def _read_quoted(cursor: Cursor, notation: Notation, write: Write) -> Parsing[bool]:
    def write_escaped(text: str) -> None:
        write(escaped(text))

    quote = notation.verbatim_quote
    if quote and (yield from cursor.take(quote)):
        write('"')
        yield from cursor.until([quote], write_escaped)
        yield from cursor.expect(quote)
    else:
        quote = yield from cursor.peek()
        if quote != '"' and (quote != "'" or notation.is_strict):
            return False
        cursor.at += 1
        write('"')
        yield from read_string(cursor, quote, notation, write_escaped)
    write('"')
    return True


def _read_escape(cursor: Cursor, notation: Notation) -> Parsing[str]:
    letter = yield from cursor.peek()
    if not letter or (notation.is_strict and letter not in (*_ESCAPES, "u")):
        raise MismatchError
    cursor.at += 1
    if letter not in _HEX_DIGITS:
        return _ESCAPES.get(letter, letter if letter == "'" else f"\\{letter}")
    code = yield from _read_hex(cursor, _HEX_DIGITS[letter])
    if 0xD800 <= code < 0xDC00:
        yield from cursor.expect("\\u")
        low = yield from _read_hex(cursor, 4)
        if 0xDC00 <= low < 0xE000:
            code = 0x10000 + (code - 0xD800 << 10) + low - 0xDC00
    if 0xD800 <= code < 0xE000 or code > 0x10FFFF:  # not text, so it could not be sent
        raise MismatchError
    return chr(code)


def _read_hex(cursor: Cursor, num_digits: int) -> Parsing[int]:
    for _ in range(num_digits):
        digit = yield from cursor.peek()
        if not digit or digit not in "0123456789abcdefABCDEF":
            raise MismatchError
        cursor.at += 1
    return int(cursor.text[cursor.at - num_digits : cursor.at], 16)


def _read_container(cursor: Cursor, notation: Notation, write: Write, depth: int) -> Parsing[None]:
    closer = {"{": "}", "[": "]", "(": ")"}[cursor.text[cursor.at]]
    cursor.at += 1
    write("{" if closer == "}" else "[")
    yield from cursor.skip_space()
    is_first = True
    while not (yield from cursor.take(closer)):
        if not is_first:
            yield from cursor.expect(",")
            yield from cursor.skip_space()
            if not notation.is_strict and (yield from cursor.take(closer)):
                break
            write(", ")
        is_first = False
        if closer == "}":
            yield from _read_key(cursor, notation, write)
        yield from read_value(cursor, notation, write, depth + 1)
        yield from cursor.skip_space()
    write("}" if closer == "}" else "]")


def _read_key(cursor: Cursor, notation: Notation, write: Write) -> Parsing[None]:
    if not (yield from _read_quoted(cursor, notation, write)):
        if notation.is_strict or not (key := (yield from cursor.span(_BARE_KEY)).strip()):
            raise MismatchError
        write(f'"{escaped(key)}"')
    yield from cursor.skip_space()
    yield from cursor.expect(":")
    write(": ")


def _scalar(word: str, notation: Notation) -> str:
    try:
        value = json.loads(word if notation.is_strict else _PYTHON_CONSTANTS.get(word, word))
    except ValueError:
        raise MismatchError from None
    if isinstance(value, float) and not math.isfinite(value):
        raise MismatchError
    return json.dumps(value)
