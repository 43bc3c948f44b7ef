import jsonschema
import pytest
from hypothesis import given
from hypothesis import strategies as st

from samebit.frontend.server.tool_calls import WrittenCalls, calls_schema

WEATHER = '{"name": "weather", "arguments": {"city": "Zürich"}}'
CALL = ("weather", '{"city": "Zürich"}')
TAGGED = f"<tool_call>\n{WEATHER}\n</tool_call>"
THOUGHT = f"<think>\nI could write {TAGGED}, in <tool_call> tags.\n</think>"


def parse(pieces, parallel=True):
    parser = WrittenCalls({"weather", "time"}, parallel=parallel)
    fed = [parser.feed(piece, False) for piece in pieces] + [parser.feed("", True)]
    return "".join(text for text, _ in fed), [call for _, calls in fed for call in calls]


@pytest.mark.parametrize(
    ("text", "content", "calls"),
    [
        (f"<tool_call>\n{WEATHER}\n</tool_call>", "", [CALL]),
        (f"Let me see.\n<tool_call>{WEATHER}</tool_call>\n", "Let me see.", [CALL]),
        (f"<tool_call>{WEATHER}</tool_call>\n<tool_call>{WEATHER}", "", [CALL, CALL]),
        ('<tool_call>{"name": "time"}</tool_call>', "", [("time", "{}")]),
        (
            '<tool_call>{"name": "time", "arguments": {"a": "</tool_call>"}}</tool_call>',
            "",
            [("time", '{"a": "</tool_call>"}')],
        ),
        ('{"name": "weather", "parameters": {"city": "Zürich"}}', "", [CALL]),
        (
            f'<|python_tag|>{WEATHER}; {{"name": "time", "parameters": {{}}}}',
            "",
            [CALL, ("time", "{}")],
        ),
        (f" [{WEATHER}, {WEATHER}]", "", [CALL, CALL]),
        (f"{THOUGHT}\n\n{TAGGED}", THOUGHT, [CALL]),
        (f"I use <tool_call> tags. {TAGGED}", "I use <tool_call> tags.", [CALL]),
        (f"<tool_call>{{no</tool_call>\n{TAGGED}", "<tool_call>{no</tool_call>", [CALL]),
    ],
)
def test_hermes_and_llama_calls_are_read_whole_and_letter_by_letter(text, content, calls):
    assert parse([text]) == parse(text) == (content, calls)


@pytest.mark.parametrize(
    "text",
    [
        "1 < 2, and <tool is not a tag \n",
        '{"name": "Ada", "arguments": {}}',
        '{"name": "weather", "age": 36}',
        "[1] is a footnote",
        "[]",
        f"<think>{TAGGED}</thi",
        '<tool_call>{"name": "weather", "arguments": {"city": "Zü',
        "<tool_call>not JSON</tool_call> and more",
        '<tool_call>{"name": "time", "arguments": {"a": NaN}}</tool_call>',
        '<tool_call>{"name": "time", "arguments": {"a": "\\ud800"}}</tool_call>',
        pytest.param("[" * 3000, id="deep"),
    ],
)
def test_what_is_not_a_whole_call_stays_content(text):
    assert parse([text]) == parse(text) == (text, [])


def test_plain_text_is_not_held_back():
    parser = WrittenCalls({"weather"}, parallel=True)
    assert parser.feed("It is", False) == ("It is", [])
    assert parser.feed(" warm <tool", False) == (" warm", [])
    assert parser.feed("s>", False) == (" <tools>", [])
    assert parser.feed(" <tool_call> is a tag", False) == (" <tool_call> is a tag", [])


def test_only_the_first_call_is_kept_when_parallel_calls_are_off():
    assert parse(f"<tool_call>{WEATHER}</tool_call>" * 3, parallel=False) == ("", [CALL])


FRAGMENTS = [
    "<tool_call>",
    "</tool_call>",
    WEATHER,
    "<",
    "<think>",
    "</think>",
    "<|python_tag|>",
    " ",
    "\n",
    "a",
    "{",
    ";",
]


@given(st.lists(st.sampled_from(FRAGMENTS), max_size=12), st.integers(1, 20), st.booleans())
def test_the_result_does_not_depend_on_where_the_text_is_cut(fragments, size, parallel):
    text = "".join(fragments)
    pieces = [text[start : start + size] for start in range(0, len(text), size)]
    whole = WrittenCalls({"weather", "time"}, parallel=parallel).feed(text, True)
    assert parse(pieces, parallel) == whole


def test_two_tools_may_define_one_name_differently():
    def tool(name, kind):
        parameters = {"$defs": {"X": {"type": kind}}, "properties": {"x": {"$ref": "#/$defs/X"}}}
        return {"name": name, "parameters": parameters}

    schema = calls_schema([tool("a", "string"), tool("b", "integer")], parallel=False)
    is_valid = jsonschema.Draft202012Validator(schema).is_valid
    text, number = ({"name": "b", "arguments": {"x": x}} for x in ("1", 1))
    assert is_valid([number]) and is_valid([{**text, "name": "a"}])
    assert not is_valid([text]) and not is_valid([]) and not is_valid([number, number])
