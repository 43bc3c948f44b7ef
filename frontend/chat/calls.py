"""Reads a run of tool calls in one form, from after its opener."""

import json
import re
from collections.abc import Callable, Mapping

from samebit.frontend.chat import literals
from samebit.frontend.chat.cursor import Cursor, MismatchError, Parsing, Write
from samebit.frontend.chat.formats import CallForm, Pairs, Word, words
from samebit.frontend.chat.literals import JSON
from samebit.frontend.chat.schemas import Schema, json_type, property_types

_MAX_FIELD_CHARS = 256
_NAME = re.compile(r"[\w.:/-]*")
_BETWEEN_OBJECTS = re.compile(r"[\s;,]*")


class CallReader:
    """For each call, calls `begin` with its name, and then `write` with its arguments in JSON.

    Their last brace is written only once the call is whole, so those of a broken one never parse.
    """

    def __init__(
        self,
        cursor: Cursor,
        tools: Mapping[str, Schema],
        begin: Callable[[str], None],
        write: Write,
    ) -> None:
        self._cursor = cursor
        self._tools = tools
        self._begin = begin
        self._give = write
        self._held = ""

    def read(self, form: CallForm, name: str = "") -> Parsing[None]:
        """Reads the calls. `name` names the tool if the form's head does not."""
        if form.is_json:
            yield from self._read_objects()
            yield from self._finish(form.closer.removeprefix("]"))
            return
        yield from self._expect(form.start)
        head: dict[str, str] | None = yield from self._expect(form.head)
        while head is not None:
            self._begin(name := head.get("name", name))
            if form.pairs:
                yield from self._read_pairs(form.pairs, self._tools.get(name, {}))
            else:
                yield from self._read_json_arguments(self._write)
            yield from self._finish(form.tail)
            self._end_call()
            if form.separator is None:
                break
            head = yield from self._match(f"{form.separator} {form.head}")
        yield from self._finish(form.closer)

    def _write(self, text: str) -> None:
        if text:
            text, self._held = self._held + text.removesuffix("}"), "}" * text.endswith("}")
            self._give(text)

    def _end_call(self) -> None:
        self._give(self._held)
        self._held = ""

    def _match(self, pattern: str) -> Parsing[dict[str, str] | None]:
        """Matches a pattern and returns its fields. If it does not match, the cursor stays."""
        start = self._cursor.at
        fields: dict[str, str] = {}
        for word in words(pattern):
            if not (yield from self._match_word(word, fields)) and not word.is_optional:
                self._cursor.at = start
                return None
        return fields

    def _expect(self, pattern: str) -> Parsing[dict[str, str]]:
        if (fields := (yield from self._match(pattern))) is None:
            raise MismatchError
        return fields

    def _finish(self, pattern: str) -> Parsing[None]:
        """Matches the pattern after a whole call. The output may end anywhere inside it."""
        for word in words(pattern):
            if (yield from self._match_word(word, {})) or word.is_optional:
                continue
            yield from self._cursor.skip_space()
            if not self._cursor.ends_within(word.prefix):
                raise MismatchError
            self._cursor.at = len(self._cursor.text)

    def _match_word(self, word: Word, fields: dict[str, str]) -> Parsing[bool]:
        cursor, start = self._cursor, self._cursor.at
        yield from cursor.skip_space()
        is_match = yield from cursor.take(word.prefix)
        if is_match and word.field:
            fields[word.field] = yield from self._read_field(word.suffix)
            is_match = bool(fields[word.field])
        if not is_match:
            cursor.at = start
        return is_match

    def _read_field(self, suffix: str) -> Parsing[str]:
        cursor, start = self._cursor, self._cursor.at
        if not suffix:
            return (yield from cursor.span(_NAME))
        while not (yield from cursor.take(suffix)):
            if (yield from cursor.peek()) in "\n<{}" or cursor.at > start + _MAX_FIELD_CHARS:
                return ""
            cursor.at += 1
        return cursor.text[start : cursor.at - len(suffix)].strip()

    def _read_pairs(self, pairs: Pairs, parameters: Schema) -> Parsing[None]:
        yield from self._cursor.skip_space()
        # A grammar asks for JSON where pairs cannot be held to the schema.
        if (yield from self._cursor.sees("{")):
            yield from self._read_json_arguments(self._write)
            yield from self._expect(pairs.end)
            return
        before = "{"
        while (yield from self._match(pairs.end)) is None:
            fields = yield from self._expect(pairs.key)
            self._write(f'{before}"{literals.escaped(fields["key"])}": ')
            before = ", "
            if pairs.notation:
                yield from literals.read_value(self._cursor, pairs.notation, self._write)
                yield from self._match(",")
            elif "string" in fields:
                types = {"string"} if fields["string"] == "true" else set()
                yield from self._read_bare_value(pairs, types)
            else:
                yield from self._read_bare_value(pairs, property_types(parameters, fields["key"]))
        self._write("{}" if before == "{" else "}")

    def _read_bare_value(self, pairs: Pairs, types: set[str]) -> Parsing[None]:
        """Reads unquoted text as a string, or as a value of another type that the schema allows."""
        cursor, is_string = self._cursor, types == {"string"}
        start = cursor.at
        is_padded = bool(pairs.padding) and (yield from cursor.take(pairs.padding))
        ends = [pairs.padding + pairs.value_end, pairs.value_end]
        overruns = [f"\n{marker}" for marker in pairs.overruns]
        if not is_padded:
            overruns += pairs.overruns
        elif (yield from cursor.sees_any(pairs.overruns)):  # the padding is all there is
            cursor.at = start
        pieces: list[str] = []
        if is_string:
            self._write('"')
        write: Write = (lambda t: self._write(literals.escaped(t))) if is_string else pieces.append
        if (end := (yield from cursor.until(ends + overruns, write))) not in overruns:
            yield from cursor.expect(end or pairs.value_end)
        if is_string:
            self._write('"')
            return
        text = "".join(pieces)
        value = literals.to_json(text)
        if value is not None and "string" in types:
            value = value if json_type(json.loads(value)) in types - {"string"} else None
        self._write(value or f'"{literals.escaped(text)}"')

    def _read_objects(self) -> Parsing[None]:
        """Reads JSON calls, one after another or in arrays."""
        cursor, num_calls, in_array = self._cursor, 0, False
        while True:
            start = cursor.at
            yield from cursor.span(_BETWEEN_OBJECTS)
            if in_array and (yield from cursor.take("]")):
                in_array = False
                continue
            opens_array = not in_array and (yield from cursor.take("["))
            yield from cursor.skip_space()
            if not (yield from cursor.take("{")):
                break
            in_array = in_array or opens_array
            yield from self._read_object()
            num_calls += 1
        if in_array or not num_calls:
            raise MismatchError
        cursor.at = start
        yield from cursor.span(_BETWEEN_OBJECTS)

    def _read_object(self) -> Parsing[None]:
        early: list[str] = []  # arguments that come before the name
        has_name = has_arguments = False
        while True:
            key = yield from self._read_string()
            yield from self._expect(":")
            if key == "name" and not has_name:
                has_name = True
                self._begin((yield from self._read_string()))
            elif key in ("arguments", "parameters") and not has_arguments:
                has_arguments = True
                yield from self._read_json_arguments(self._write if has_name else early.append)
            elif key in ("type", "id"):
                yield from literals.read_value(self._cursor, JSON, lambda _: None)
            else:
                raise MismatchError
            if (yield from self._match(",")) is None:
                break
        yield from self._expect("}")
        if not has_name:
            raise MismatchError
        self._write("".join(early) if has_arguments else "{}")
        self._end_call()

    def _read_string(self) -> Parsing[str]:
        pieces: list[str] = []
        yield from self._expect('"')
        yield from literals.read_string(self._cursor, '"', JSON, pieces.append)
        return "".join(pieces)

    def _read_json_arguments(self, write: Write) -> Parsing[None]:
        """Reads an object, or a string that holds one, as Granite writes."""
        if (yield from self._match('"')) is None:
            yield from _read_json_object(self._cursor, write)
            return
        inner = Cursor()
        is_whole = False

        def read_inner() -> Parsing[None]:
            nonlocal is_whole
            try:
                if (yield from inner.peek()):
                    yield from _read_json_object(inner, write)
                    yield from inner.skip_space()
                else:
                    write("{}")
                is_whole = not (yield from inner.peek())
            except MismatchError:
                pass  # told at the string's end, which is the same place for any cuts

        def feed(text: str) -> None:
            inner.append(text)
            next(parser, None)

        parser = read_inner()
        yield from literals.read_string(self._cursor, '"', JSON, feed)
        inner.has_ended = True
        next(parser, None)
        if not is_whole:
            raise MismatchError


def _read_json_object(cursor: Cursor, write: Write) -> Parsing[None]:
    yield from cursor.skip_space()
    if not (yield from cursor.sees("{")):
        raise MismatchError
    yield from literals.read_value(cursor, JSON, write)
