"""A Lark grammar for an output whose calls fit their schemas, in the model's own form."""

import json
import re
from collections.abc import Mapping, Sequence

from samebit.frontend.chat import schemas
from samebit.frontend.chat.formats import CallForm, Pairs, words
from samebit.frontend.chat.schemas import Schema
from samebit.frontend.model.tokenizer import Codec
from samebit.frontend.structured_outputs import MAX_GRAMMAR_CHARS, checked_schema

_TERMINALS = r"""
TEXT: /(?s:.+)/
SPACE: /[ \n]{1,4}/
BLANK: /\s+/
ID: /[a-zA-Z0-9]{9}/
KEY: /[a-zA-Z0-9_.-]{1,64}/
"""
_ANNOTATIONS = {"title", "description", "default", "examples", "$schema", "$defs", "definitions"}
_PLAIN_OBJECT = {"type", "properties", "required", "additionalProperties", *_ANNOTATIONS}
_PLAIN_KEY = re.compile(r"\w[\w.-]{0,200}")


def control_tokens(codec: Codec) -> dict[str, int]:
    """Returns the tokens that llguidance never takes for text: special ones and added tags."""
    return {
        token.content: token_id
        for token_id, token in codec.backend.get_added_tokens_decoder().items()
        if token.special or (token.content.startswith("<") and token.content.endswith(">"))
    }


class CallGrammar:
    """Builds the grammar. `arguments` has each tool's schema, and `tokens` the control tokens."""

    def __init__(
        self,
        forms: Sequence[CallForm],
        layout: Sequence[str],
        arguments: Mapping[str, Schema],
        tokens: Mapping[str, int],
        *,
        parallel: bool,
    ) -> None:
        self._forms = forms
        self._arguments = arguments
        self._parallel = parallel
        markup = repr((forms, layout))
        self._tokens = {text: number for text, number in tokens.items() if text in markup}
        self._token = re.compile(f"({'|'.join(map(re.escape, self._tokens)) or '(?!)'})")
        self._rules: dict[tuple[str, str], str] = {}  # by options and body
        self._num_chars = 0
        self._layout = [self._literal(marker) for marker in layout]

    def among_text(self) -> str:
        """Returns the grammar of free text in which every call fits its schema."""
        filler = f"{self._any_of([f'TEXT? {x}' for x in self._layout])}*" if self._layout else ""
        runs = [
            f"{self._up_to(form.opener)} {self._run(form)}" for form in self._forms if form.opener
        ]
        run = f"({filler} {self._any_of(runs)})" if runs else ""
        starts = [f"{run}* {filler} TEXT?" if self._parallel and run else f"{filler} TEXT?"]
        starts += [run] if run and not self._parallel else []
        for form in (form for form in self._forms if not form.opener):
            first_calls = []
            for name in self._arguments:
                # Whatever the reader would take for a call has to be caught, however it is spaced.
                head = self._words(f"{form.start} {form.head}", name=_quoted(name), space="BLANK")
                first_calls.append(f"{self._rule(head, '[lazy]')} {self._after_head(form, name)}")
            starts.append(f"{self._any_of(first_calls)} {self._after_call(form)}")
        return self._grammar(starts)

    def or_answer(self, answer: Schema) -> str:
        """Returns the grammar of an output that is only calls, or JSON that fits `answer`."""
        runs = [
            self._rule(f"SPACE? {self._literal(form.opener)} {self._run(form)}")
            for form in self._forms
            if form.opener or not form.is_json
        ]
        starts = [self._any_of(runs) + ("+" if self._parallel else "")] if runs else []
        # Two rules cannot both begin with a brace, so bare calls share the answer's schema.
        has_bare = any(form.is_json and not form.opener for form in self._forms)
        if has_bare:
            calls, definitions = schemas.call_schemas(self._arguments, "parameters")
            definitions["answer"] = schemas.moved(answer, "#/$defs/answer")
            answer = {"$defs": definitions, "anyOf": [{"$ref": "#/$defs/answer"}, *calls]}
        starts.append(self._json(answer))
        layout = f"{self._any_of(self._layout)}? " * 2 if self._layout else ""
        return self._grammar([layout + self._any_of(starts)])

    def _grammar(self, starts: list[str]) -> str:
        rules = (f"{name}{options}: {body}" for (options, body), name in self._rules.items())
        return "\n".join([f"start: {' | '.join(starts)}", *rules]) + _TERMINALS

    def _rule(self, body: str, options: str = "", kind: str = "rule") -> str:
        if (options, body) not in self._rules:
            self._rules[options, body] = f"{kind}{len(self._rules)}"
            self._num_chars += len(body)
        if self._num_chars > MAX_GRAMMAR_CHARS:
            raise ValueError(f"its grammar would have over {MAX_GRAMMAR_CHARS:,} characters")
        return self._rules[options, body]

    def _any_of(self, bodies: Sequence[str]) -> str:
        return self._rule(" | ".join(bodies))

    def _json(self, schema: Schema) -> str:
        return self._rule(f"%json {json.dumps(checked_schema(schema))}")

    def _literal(self, text: str) -> str:
        parts = self._token.split(text)
        return " ".join(
            f"<[{self._tokens[part]}]>" if place % 2 else _quoted(part)
            for place, part in enumerate(parts)
            if part
        )

    def _up_to(self, marker: str, text: str = "TEXT") -> str:
        """Returns the rule for any `text` and then the marker, as a token or spelled out."""
        spelled = self._rule(f"{text}? {_quoted(marker)}", "[lazy]")
        if not self._token.search(marker):
            return spelled
        # The lexer never goes back, so what the marker has before its token is one with the text.
        lead = self._token.split(marker)[0]
        before = self._rule(f"{text}? {_quoted(lead)}", kind="LEXEME") if lead else f"{text}?"
        return self._any_of([spelled, f"{before} {self._literal(marker[len(lead) :])}"])

    def _bare_text(self, pairs: Pairs) -> str:
        """Returns the rule for an unquoted value: text without a marker that would end it."""
        if not pairs.overruns:
            return "TEXT"
        before = r'(TEXT? "\n")?' if pairs.padding else "TEXT?"
        overruns = " | ".join(map(_quoted, pairs.overruns))
        return self._rule(f"TEXT & ~({before} ({overruns}) TEXT?)", kind="LEXEME")

    def _words(self, pattern: str, space: str = "SPACE", **fields: str) -> str:
        """Returns a pattern in Lark. `fields` has the Lark for each of its fields."""
        parts = []
        for prefix, field, suffix, is_optional in words(pattern):
            value = {"": "", "id": "ID", **fields}[field]
            gap = space if is_optional and prefix.isalnum() else f"{space}?"  # or it joins a name
            word = f"{gap} {self._literal(prefix)} {value} {self._literal(suffix)}"
            parts.append(f"({word})?" if is_optional else word)
        return " ".join(parts)

    def _run(self, form: CallForm) -> str:
        return f"{self._words(form.start)} {self._call(form)} {self._after_call(form)}"

    def _call(self, form: CallForm) -> str:
        return self._any_of(
            [
                f"{self._words(form.head, name=_quoted(name))} {self._after_head(form, name)}"
                for name in self._arguments
            ]
        )

    def _after_call(self, form: CallForm) -> str:
        closer = self._words(form.closer)
        if form.separator is None or not self._parallel:
            return closer
        return f"({self._words(form.separator)} {self._call(form)})* {closer}"

    def _after_head(self, form: CallForm, name: str) -> str:
        schema, pairs = self._arguments[name], form.pairs
        arguments = self._pairs(pairs, schema) if pairs else None
        if arguments is None:
            arguments = f"SPACE? {self._json(schema)}"
        return f"{arguments} {self._words(pairs.end if pairs else '')} {self._words(form.tail)}"

    def _pairs(self, pairs: Pairs, schema: Schema) -> str | None:
        """Returns the rule for arguments as pairs, or None if pairs cannot follow the schema."""
        comma = '","' if pairs.notation else ""
        if schema == {"type": "object"}:
            any_pair = self._any_pair(pairs)
            return f"({any_pair} ({comma} {any_pair})*)?"
        properties, required = schema.get("properties"), schema.get("required", [])
        if schema.keys() - _PLAIN_OBJECT or schema.get("additionalProperties") is not False:
            return None
        if not isinstance(properties, dict) or not isinstance(required, list):
            return None
        if not all(isinstance(key, str) and key in properties for key in required):
            return None
        needed = set(required)
        # From the last property back: what may come first from here on, and what may come later.
        first = later = '""'
        keyed: list[str] = []  # what may come later, if a value has run on into the next key's tag
        for key, part in reversed(properties.items()):
            pair = self._pair(pairs, key, part, schema)
            if pair is None:
                return None
            skips = key not in needed
            if pairs.padding:
                rests = self._rests_of_padded(pairs, key, part, schema, later, keyed)
                keyed = [self._any_of([*rests, *keyed * skips])]
                tagged = f"SPACE? {_quoted(pairs.overruns[0])} {self._any_of(rests)}"
                first = later = self._any_of([tagged, *[later] * skips])
            else:
                first = self._any_of([f"{pair} {later}", *[first] * skips])
                later = self._rule(f"({comma} {pair}){'?' * skips} {later}")
        return first

    def _rests_of_padded(
        self, pairs: Pairs, key: str, part: Schema, root: Schema, later: str, keyed: list[str]
    ) -> list[str]:
        """Returns the ways from a key to the last value. A string may lack its closing tag.

        Were that slip forbidden, the model would learn so only at the tag's end, too late to mend.
        """
        tag, head = pairs.overruns[0], _quoted(key + words(pairs.key)[0].suffix)
        rests = [f"{head} {self._value(pairs, part, root)} {later}"]
        if keyed and _strings_of(part, root) == "any":
            text = self._up_to(pairs.padding + tag, self._bare_text(pairs))
            rests.append(f"{head} {_quoted(pairs.padding)} {text} {keyed[0]}")
        return rests

    def _any_pair(self, pairs: Pairs) -> str:
        opening, closing = _around_text(pairs)
        text = self._bare_text(pairs)
        values = [f"{self._literal(opening)} {self._up_to(closing, text)}"] if closing else []
        values += [self._json({})] if pairs.notation else []
        head = self._words(pairs.key, key="KEY", string='("true" | "false")')
        return self._rule(f"{head} {self._any_of(values)}")

    def _pair(self, pairs: Pairs, key: str, part: object, root: Schema) -> str | None:
        if not isinstance(part, dict) or not _PLAIN_KEY.fullmatch(key):
            return None
        is_string = _around_text(pairs)[1] and _strings_of(part, root) is not None
        head = self._words(pairs.key, key=_quoted(key), string='"true"' if is_string else '"false"')
        value = self._value(pairs, part, root)
        return value and self._rule(f"{head} {value}")

    def _value(self, pairs: Pairs, part: Schema, root: Schema) -> str | None:
        opening, closing = _around_text(pairs)
        strings = _strings_of(part, root) if closing else None
        start, end = self._literal(opening), self._literal(pairs.padding + closing)
        if strings == "any":
            return f"{start} {self._up_to(closing, self._bare_text(pairs))}"
        if strings is not None:
            return f"{start} {self._any_of(list(map(_quoted, strings)))} {end}"
        value = self._json(_standing_alone(part, root))
        if pairs.notation:
            return value
        # Bare text is read as a string wherever the schema allows one.
        if "string" in schemas.types_of(part, root) and "{string}" not in pairs.key:
            return None
        return f"{start} {value} {end}"


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def _around_text(pairs: Pairs) -> tuple[str, str]:
    """Returns the markers around a string that is written without escapes, if any."""
    if pairs.notation:
        return pairs.notation.verbatim_quote, pairs.notation.verbatim_quote
    return pairs.padding, pairs.value_end


def _strings_of(schema: Schema, root: Schema) -> Sequence[str] | None:
    """Returns an enum's strings, "any" for any string (or null), and None for other schemas."""
    if schema.keys() - _ANNOTATIONS == {"$ref"}:
        schema = schemas.follow(schema, root)
    keywords, types = schema.keys() - _ANNOTATIONS, schemas.types_of(schema, root)
    values, branches = schema.get("enum"), schema.get("anyOf")
    if keywords == {"anyOf"} and isinstance(branches, list):
        is_plain = {"type": "string"} in branches
    else:
        is_plain = keywords == {"type"}
    if is_plain and types - {"null"} == {"string"}:
        return "any"
    is_enum = keywords <= {"type", "enum"} and types == {"string"} and isinstance(values, list)
    if is_enum and values and all(isinstance(value, str) for value in values):
        return list(values)
    return None


def _standing_alone(part: Schema, root: Schema) -> Schema:
    if "$ref" not in repr(part):
        return part
    home = "#/$defs/root"
    return {**schemas.moved(part, home), "$defs": {"root": schemas.moved(root, home)}}
