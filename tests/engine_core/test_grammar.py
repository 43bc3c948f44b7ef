"""Compiling, with llguidance's own matcher as the judge of what a grammar accepts."""

from pathlib import Path

import pydantic
import pytest
from llguidance import LLMatcher, LLTokenizer
from tokenizers import Tokenizer, decoders

from samebit import RequestError, StructuredOutputsParams
from samebit.engine_core.grammar import work_budget
from samebit.frontend.structured_outputs import MAX_GRAMMAR_CHARS, MAX_OPTIONAL_PROPERTIES, Grammars
from tests.checkpoints import EOS, VOCAB_SIZE


class Pet(pydantic.BaseModel):
    legs: int


def chain_of_references(length):
    links = {f"d{i}": {"items": {"$ref": f"#/$defs/d{i + 1}"}} for i in range(length)}
    return {"$defs": links | {f"d{length}": {"type": "null"}}, "$ref": "#/$defs/d0"}


def flat_object(width):
    return {"properties": {f"k{i}": {"type": "null"} for i in range(width)}}


def chain_of_rules(length):
    return (
        "start: r0\n" + "".join(f'r{i}: "a" r{i + 1}\n' for i in range(length)) + f'r{length}: "b"'
    )


@pytest.fixture(scope="module")
def grammars(tiny):
    return Grammars(Tokenizer.from_file(str(Path(tiny(), "tokenizer.json"))), VOCAB_SIZE, [EOS])


@pytest.fixture(scope="module")
def accepts(grammars):
    tokenizer = LLTokenizer(grammars.vocabulary().tokenizer_json, eos_token=EOS)

    def check(constraint, text):
        grammar = grammars.compile(StructuredOutputsParams(**constraint)).source
        matcher = LLMatcher(tokenizer, grammar, log_level=0, limits=work_budget())
        tokens = tokenizer.tokenize_str(text, parse_special=True)
        return matcher.consume_tokens(tokens) and matcher.is_accepting()

    return check


WIDE = flat_object(MAX_OPTIONAL_PROPERTIES)


@pytest.mark.parametrize(
    ("constraint", "good", "bad"),
    [
        ({"json": Pet}, '{"legs": 4}', '{"legs": "4"}'),
        ({"json": '{"type": "boolean"}'}, "true", "1"),
        ({"json": {}}, "[1]", "[1"),
        ({"json": {"exclusiveMinimum": 0, "maximum": 0.5}}, "0.001", "0"),
        ({"json": {"items": {"minimum": -1.5, "exclusiveMaximum": -1}}}, "[-1.01]", "[-1]"),
        ({"json": {"const": {"minProperties": 3}}}, '{"minProperties":3}', "{}"),
        ({"json": WIDE}, '{"k0":null,"k999":null}', '{"k999":1}'),
        ({"json_object": True}, '{\n  "a": [1, 2]\n}', "[]"),
        ({"json_object": True}, "{ }", "{  }"),
        ({"json_object": True}, "{\n}", "{\n\n}"),
        ({"json_object": True}, "{\n" + " " * 24 + "}", "{\n" + " " * 25 + "}"),
        ({"json_object": True, "disable_any_whitespace": True}, '{"a":1}', '{"a": 1}'),
        ({"json_object": True, "whitespace_pattern": r"[\n\t ]*"}, "{\n\n\t}", "{\r}"),
        ({"json_object": True, "whitespace_pattern": ""}, "{}", "{ }"),
        ({"regex": r"\d+/[a-c]"}, "12/b", "12/d"),
        ({"choice": ['a"b\\', "😀\n", "a.c"]}, "😀\n", "abc"),
        ({"choice": ['a"b\\', ""]}, 'a"b\\', 'a"b'),
        ({"choice": ["\x00\x7f\x85\u2028"]}, "\x00\x7f\x85\u2028", "\x00"),
        ({"regex": r"\d[\d.]"}, "1.", "1٣"),
        ({"regex": "a/\n\\\\d"}, "a/\n\\d", "a/\n\\1"),
        ({"choice": ["a", ""]}, "", "b"),
        ({"choice": [""]}, "", "b"),
        ({"choice": [" é"]}, " é", "é"),
        ({"regex": "!"}, "!", ""),
        ({"grammar": "start: <[1]>"}, "<pad>", "a"),
        ({"grammar": 'start: "(" start ")" | "x"'}, "((x))", "((x)"),
        ({"grammar": 'root ::= "a" [0-9]+'}, "a12", "a"),
        ({"grammar": 'start: "a" <pad>'}, "a<pad>", "a"),
    ],
)
def test_each_kind_accepts_its_language_and_no_more(accepts, constraint, good, bad):
    assert accepts(constraint, good)
    assert not accepts(constraint, bad)


@pytest.mark.parametrize(
    ("kind", "value", "cause"),
    [
        ("json", {"type": "array", "uniqueItems": True}, "uniqueItems"),
        ("json", {"properties": {"a": {"not": {"type": "null"}}}}, '"not"'),
        ("json", {"if": {"type": "null"}, "then": False}, '"if"'),
        ("json", {"oneOf": [{"type": "integer"}, {"type": "number"}]}, "oneOf"),
        ("json", {"type": "string", "format": "colour"}, "colour"),
        ("json", {"type": "integer", "minimum": 5, "maximum": 2}, "Unsatisfiable"),
        ("json", {"properties": {"enum": {"minProperties": 2}}}, "one key twice"),
        ("json", {"$ref": "#/$defs/missing"}, "missing"),
        ("json", {"x-guidance": {"lenient": True}, "not": {}}, "x-guidance"),
        ("json", {"minimum": float("nan")}, "not JSON compliant"),
        ("json", {"enum": {1, 2}}, "not JSON serializable"),
        ("json", '{"type": ', "line 1 column 10"),
        ("json", "[]", "must be a JSON object"),
        ("json", "[" * 100_000, "nested too deeply"),
        ("json", {"const": "a" * MAX_GRAMMAR_CHARS}, "the limit is 500,000"),
        ("json", chain_of_references(5000), "too deeply"),
        ("json", flat_object(1500), "1,500 optional properties in a row, and the limit is 1,000"),
        ("json", flat_object(15_000), "15,000 optional properties"),
        ("regex", r"a[^\s\S]", "no text matches it"),
        ("grammar", "start: start", "no text matches it"),
        ("regex", "(", "unclosed group"),
        ("regex", "(?=a)b", "look-around"),
        ("regex", "\ud800", "surrogate"),
        ("regex", 7, "must be a string"),
        ("choice", [], "at least one"),
        ("choice", "yes", "a list"),
        ("choice", ["a", 1], "must be a string"),
        ("grammar", "nonsense", "neither Lark"),
        ("grammar", "start: missing", "missing"),
        ("grammar", "start: <|no_such_token|>", "no_such_token"),
        ("grammar", "start: a\na[temperature=0.1]: /a+/", "temperature="),
        ("grammar", 'start: %json {"x-guidance": {"lenient": true}, "not": {}}', '"not"'),
        ("grammar", chain_of_rules(20_000), "too deeply"),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_what_cannot_be_enforced_is_refused_by_name(grammars, kind, value, cause):
    with pytest.raises(RequestError, match=f"structured_outputs.{kind} ") as refusal:
        grammars.compile(StructuredOutputsParams(**{kind: value}))
    assert cause in str(refusal.value)
    assert refusal.value.field == "structured_outputs"


@pytest.mark.parametrize("pattern", [".", "[ *]", r"\s+", "[^ ]", " {2}x", 7])
def test_whitespace_that_json_would_not_allow_is_refused(grammars, pattern):
    with pytest.raises(RequestError, match="whitespace_pattern"):
        grammars.compile(StructuredOutputsParams(json_object=True, whitespace_pattern=pattern))


def test_the_order_of_a_schemas_properties_is_kept_through_the_cache(accepts):
    for first, second in ("ab", "ba"):
        null = {"type": "null"}
        schema = {"properties": {first: null, second: null}, "required": ["a", "b"]}
        assert accepts({"json": schema}, f'{{"{first}":null,"{second}":null}}')


@pytest.mark.parametrize(
    "constraint",
    [
        {"json": {"required": [f"k{i}" for i in range(20_000)]}},
        {"regex": "a?" * 100_000},
    ],
    ids=["required", "regex"],
)
def test_a_long_flat_list_cannot_hold_a_thread_without_end(grammars, monkeypatch, constraint):
    monkeypatch.setattr("samebit.frontend.structured_outputs.MAX_COMPILE_SECONDS", 0.3)
    with pytest.raises(RequestError, match=r"to compile|too deeply"):
        grammars.compile(StructuredOutputsParams(**constraint))


def test_a_tokenizer_that_cannot_write_every_byte_is_refused(tiny):
    tokenizer = Tokenizer.from_file(str(Path(tiny(), "tokenizer.json")))
    tokenizer.decoder = decoders.Metaspace()
    with pytest.raises(RequestError, match="byte fallback"):
        Grammars(tokenizer, VOCAB_SIZE, [EOS]).compile(StructuredOutputsParams(choice=["a"]))
