"""The reader and the grammar of strict calls, on every format. test_agents.py has the routes."""

import json
import random
import re
from dataclasses import replace
from functools import cache

import jsonschema
import llguidance
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from samebit import ChatPrompt, CompletionOutput, SamplingParams, StructuredOutputsParams
from samebit.frontend.chat import schemas
from samebit.frontend.chat.answer import TokenReader
from samebit.frontend.chat.formats import CALL_FORMS, THOUGHT_FORMS, find_format
from samebit.frontend.chat.grammar import CallGrammar, control_tokens
from samebit.frontend.chat.harmony import HarmonyGrammar
from samebit.frontend.chat.reader import Reader, ReadingPlan
from samebit.frontend.chat.template import render_chat
from samebit.frontend.model.tokenizer import Codec
from samebit.frontend.results.detokenizer import Detokenizer
from tests.checkpoints import EOS
from tests.frontend.chat.templates import FAMILIES

PARAMETERS = {
    "$defs": {"Place": {"properties": {"at": {"type": "array", "maxItems": 2}}, "type": "object"}},
    "properties": {
        "city": {"type": "string"},
        "zip": {"anyOf": [{"type": "string"}, {"type": "null"}]},
        "unit": {"enum": ["C", "F"]},
        "days": {"type": "integer", "minimum": 1, "maximum": 9},
        "metric": {"type": "boolean"},
        "place": {"$ref": "#/$defs/Place"},
    },
    "required": ["zip", "days"],
}
TOOLS = {"get_weather": PARAMETERS, "get": {}}
ARGUMENTS = {
    "city": ' Zürich\'s "old"\ntown 😀 \\ <a>, {b}',
    "zip": "8001",
    "unit": "C",
    "days": 3,
    "metric": True,
    "place": {"at": [-1.5, None]},
}
CALLS = [("get_weather", ARGUMENTS), ("get", {})]
QUESTION = {"role": "user", "content": "Rain?"}


@cache
def setting(name):
    codec = Codec(FAMILIES[name].tokenizer())
    added = [token.content for token in codec.backend.get_added_tokens_decoder().values()]
    format_ = find_format(codec.chat_template, added)
    calls = format_.calls + format_.other_calls
    return codec, format_, ReadingPlan(thought=format_.thought, calls=calls, tools=TOOLS)


def as_message(reasoning, content, calls):
    tool_calls = [
        {"id": f"call_{index}", "function": {"name": name, "arguments": arguments}}
        for index, (name, arguments) in enumerate(dumped(calls))
    ]
    return dict(role="assistant", reasoning=reasoning, content=content, tool_calls=tool_calls)


def written(name, *reply):
    """The text of a reply, as the family's template writes it."""
    chat = ChatPrompt([QUESTION, as_message(*reply)], add_generation_prompt=False)
    text = render_chat(setting(name)[0].chat_tokenizer, chat)
    return text.partition("<|assistant|>")[2].removesuffix("</s>")


def joined(pieces):
    texts, calls = {"thought": "", "text": ""}, []
    for kind, text in pieces:
        if kind == "call":
            calls.append((text, ""))
        elif kind == "arguments":
            calls[-1] = (calls[-1][0], calls[-1][1] + text)
        else:
            texts[kind] += text
    return texts["thought"], texts["text"], calls


def read(plan, pieces):
    reader = Reader(plan)
    for piece in pieces:
        reader.feed(piece)
    reader.end()
    return joined(reader.take())


def read_tokens(plan, codec, groups):
    """Each group of tokens comes with the text that the engine would give for it."""
    reader = TokenReader(plan, codec, SamplingParams(), [EOS])
    detokenizer, pieces = Detokenizer(codec, [EOS], skip_special_tokens=True), []
    for group in groups:
        pieces += reader.read(CompletionOutput(0, "".join(map(detokenizer.push, group)), group))
    last = CompletionOutput(0, detokenizer.flush(), [EOS], finish_reason="stop")
    return joined(pieces + reader.read(last))


def example(name):
    family = FAMILIES[name]
    calls = CALLS[: family.max_calls]
    return "Let me <b>think." * family.has_reasoning, "One moment." * family.has_text, calls


def dumped(calls):
    return [(name, json.dumps(arguments, ensure_ascii=False)) for name, arguments in calls]


@pytest.mark.parametrize("streams", [False, True])
@pytest.mark.parametrize("name", FAMILIES)
def test_what_a_template_writes_is_read_back_wherever_it_is_cut(name, streams):
    codec, _, plan = setting(name)
    plan = replace(plan, streams_arguments=streams)
    reasoning, content, calls = example(name)
    for reply in ((reasoning, content, calls), (reasoning, "It is {dry}.", [])):
        text, expected = written(name, *reply), (*reply[:2], dumped(reply[2]))
        for cut in range(len(text)):
            assert read(plan, [text[:cut], text[cut:]]) == expected
        assert read(plan, text) == expected
        ids = codec.encode(text, add_special_tokens=False).ids
        assert read_tokens(plan, codec, [ids]) == expected
        assert read_tokens(plan, codec, [[token] for token in ids]) == expected


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize("arguments", ['{"city": "Oslo"}', '{"city": "Os', "[1]", ""])
def test_any_reply_of_ours_is_accepted_as_history(name, arguments):
    reply = as_message("Hm.", "Wait.", CALLS)
    reply["tool_calls"][0]["function"]["arguments"] = arguments
    results = [{"role": "tool", "tool_call_id": f"call_{i}", "content": f"r{i}!"} for i in (0, 1)]
    text = render_chat(setting(name)[0].chat_tokenizer, ChatPrompt([QUESTION, reply, *results]))
    if FAMILIES[name].max_calls == 1:  # each result goes after its own call
        chat = ChatPrompt([QUESTION, reply, *reversed(results)])
        assert render_chat(setting(name)[0].chat_tokenizer, chat) == text
    assert text.count("get") == 2 and text.index("r0!") < text.index("r1!")
    assert ("Os" in text) == ("Os" in arguments)


@pytest.mark.parametrize("name", [name for name in FAMILIES if name != "llama3"])  # has no marker
def test_arguments_stream_as_they_are_written(name):
    text = written(name, "", "", CALLS[:1])
    reader = Reader(replace(setting(name)[2], streams_arguments=True))
    reader.feed(text[: text.index("rich")])
    assert joined(reader.take())[2] == [("get_weather", '{"city": " Zü')]


@pytest.mark.parametrize("name", FAMILIES)
def test_a_call_that_is_cut_short_stays_content_unless_it_has_been_streamed(name):
    text = written(name, "", "", CALLS[:1])
    text = text[: text.index("rich")]
    _, content, calls = read(setting(name)[2], text)
    assert not calls and content == text


def test_the_format_follows_the_template_then_the_tokens_unless_a_parser_is_named():
    hermes, mistral = FAMILIES["hermes"].template, ["[TOOL_CALLS]", "[/THINK]"]
    assert find_format(hermes, mistral).calls == CALL_FORMS["hermes"]
    assert find_format("", mistral).calls == CALL_FORMS["mistral"]
    named = find_format(hermes, mistral, "gemma4", "gemma4")
    assert (named.calls, named.other_calls) == (CALL_FORMS["gemma4"], ())
    assert named.thought == THOUGHT_FORMS["gemma4"]


WEATHER = '{"name": "get_weather", "arguments": {"city": "Zürich"}}'
CALL = ("get_weather", '{"city": "Zürich"}')
TAGGED = f"<tool_call>\n{WEATHER}\n</tool_call>"
THOUGHT = f"<think>\nI could write {TAGGED}, in <tool_call> tags.\n</think>"


def plan_for(tool_call_parser=None, reasoning_parser=None, **options):
    format_ = find_format("", [], tool_call_parser, reasoning_parser)
    calls, options = format_.calls + format_.other_calls, {"splits_reasoning": False} | options
    return ReadingPlan(thought=format_.thought, calls=calls, tools=TOOLS, **options)


@pytest.mark.parametrize(
    ("text", "content", "calls"),
    [
        (f"Let me see.\n<tool_call>{WEATHER}</tool_call>\n", "Let me see.", [CALL]),
        (f"<tool_call>{WEATHER}</tool_call>\n<tool_call>{WEATHER}", "", [CALL, CALL]),
        ('<tool_call>{"name": "time"}</tool_call>', "", [("time", "{}")]),
        ('<tool_call>{"arguments":{"a":1e1},"name":"get"}', "", [("get", '{"a": 10.0}')]),
        (
            '<tool_call>{"name": "get", "arguments": {"a": "</tool_call>\\ud83d\\ude00"}}',
            "",
            [("get", '{"a": "</tool_call>😀"}')],
        ),
        (WEATHER.replace("arguments", "parameters"), "", [CALL]),
        (
            f'<|python_tag|>{WEATHER}; {{"name": "get", "parameters": {{}}}}',
            "",
            [CALL, ("get", "{}")],
        ),
        (f" [{WEATHER}, {WEATHER}]", "", [CALL, CALL]),
        (f"{THOUGHT}\n\n{TAGGED}", THOUGHT, [CALL]),
        (f"{THOUGHT}\n\n{WEATHER}", THOUGHT, [CALL]),
        (f"I use <tool_call> tags. {TAGGED}", "I use <tool_call> tags.", [CALL]),
        (f"<tool_call>{{no</tool_call>\n{TAGGED}", "<tool_call>{no</tool_call>", [CALL]),
    ],
)
def test_with_no_known_format_hermes_tags_and_bare_json_are_read(text, content, calls):
    assert read(plan_for(), [text]) == read(plan_for(), text) == ("", content, calls)


@pytest.mark.parametrize(
    ("parser", "text", "expected"),
    [
        ("llama3_json", '<|python_tag|>get_weather.call(city="Zürich")', ("", "", [CALL])),
        ("pythonic", "[get_weather(city='Zürich')]", ("", "", [CALL])),
        ("mistral", '[TOOL_CALLS]get_weather[ARGS]{"city":"Zürich"}', ("", "", [CALL])),
        ("glm47", "<tool_call>get</tool_call>", ("", "", [("get", "{}")])),
        ("olmo3", "<function_calls>get()\nget()</function_calls>", ("", "", [("get", "{}")] * 2)),
        (
            "lfm2",
            "<|tool_call_start|>[get(a='it's', b=(1,))]<|tool_call_end|>Wait.",
            ("", "Wait.", [("get", '{"a": "it\'s", "b": [1]}')]),
        ),
        (
            "qwen3_coder",
            "<tool_call><function=get_weather><parameter=city>7</parameter><parameter=zip>None"
            "</parameter><parameter=days>many</parameter></function></tool_call>",
            ("", "", [("get_weather", '{"city": "7", "zip": null, "days": "many"}')]),
        ),
        (
            "openai",
            "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>commentary"
            "<|message|>Wait.<|end|><|start|>assistant<|channel|>commentary to=functions.get "
            "<|constrain|>json<|message|>{}",
            ("Hm.", "Wait.", [("get", "{}")]),
        ),
    ],
)
def test_forms_that_models_write_and_templates_seldom_do(parser, text, expected):
    plan = plan_for(parser, "openai_gptoss" * (parser == "openai"), splits_reasoning=True)
    assert read(plan, [text]) == read(plan, text) == expected


@pytest.mark.parametrize(
    "text",
    [
        "1 < 2, and <tool is not a tag \n",
        '{"name": "Ada", "arguments": {}}',
        '{"name": "get_weather", "age": 36}',
        f"{WEATHER} is a call",
        "[1] is a footnote",
        "[]",
        f"<think>{TAGGED}</thi",
        "<tool_call>not JSON</tool_call> and more",
        '<tool_call>{"name": "get", "arguments": {"a": NaN}}</tool_call>',
        '<tool_call>{"name": "get", "arguments": {"a": "\\ud800"}}</tool_call>',
        '<tool_call>{"name": "get", "arguments": "{} and more"}</tool_call>',
        pytest.param('<tool_call>{"name": "get", "arguments": {"a": ' + "[" * 3000, id="deep"),
    ],
)
def test_what_is_not_a_whole_call_stays_content(text):
    assert read(plan_for(), [text]) == read(plan_for(), text) == ("", text, [])


def test_a_call_that_a_cut_call_quotes_is_not_run():
    text = "<tool_call><function=get><parameter=a>Write <tool_call><function=get></function>"
    assert read(plan_for("qwen3_coder"), text) == ("", text, [])


def test_plain_text_is_not_held_back():
    reader = Reader(plan_for())
    for text, settled in [
        ("It is", "It is"),
        (" warm <tool", " warm"),
        ("s>", " <tools>"),
        (" <tool_call> is a tag", " <tool_call> is a tag"),
    ]:
        reader.feed(text)
        assert joined(reader.take()) == ("", settled, [])


def test_only_the_first_call_is_kept_when_parallel_calls_are_off():
    assert read(plan_for(parallel=False), TAGGED * 3) == ("", "", [CALL])


@st.composite
def damaged_replies(draw):
    """A family's reply, with slices of it and stray characters put in and taken out."""
    name = draw(st.sampled_from(list(FAMILIES)))
    text = whole = reference_text(name)
    places = st.integers(0, len(whole))
    for _ in range(draw(st.integers(0, 3))):
        at, source = draw(places), draw(places)
        stray = st.text('"\\{}[]<>,\n u0', max_size=3) | st.just(whole[source : source + 30])
        text = text[:at] + draw(stray) + text[at + draw(st.sampled_from([0, 1, 9, 999])) :]
    return name, text


@cache
def reference_text(name):
    return written(name, "Hm.", "", CALLS[: FAMILIES[name].max_calls])


@settings(max_examples=150)
@given(damaged_replies(), st.integers(1, 9), st.booleans(), st.booleans())
def test_damaged_text_never_raises_and_reads_the_same_at_any_cuts(reply, size, streams, splits):
    name, text = reply
    plan = replace(setting(name)[2], streams_arguments=streams, splits_reasoning=splits)
    whole = read(plan, [text])
    assert read(plan, [text[at : at + size] for at in range(0, len(text), size)]) == whole
    _, content, calls = whole
    if not streams:
        assert all(isinstance(json.loads(arguments), dict) for _, arguments in calls)
    if not calls and not splits and name != "harmony":  # whose thoughts are always split off
        assert content == text


@settings(max_examples=100)
@given(damaged_replies(), st.booleans())
def test_no_text_is_lost(reply, streams):
    """Every word of the reply comes out, as reasoning, content or arguments."""
    name, text = reply
    reasoning, content, calls = read(replace(setting(name)[2], streams_arguments=streams), [text])
    found = reasoning + content + "".join(name + arguments for name, arguments in calls)
    for word in ("Hm.", "Zürich", "😀", "8001", "metric"):
        assert found.count(word) == text.count(word)


STRICT = {
    **{name: schemas.arguments_schema(parameters) for name, parameters in TOOLS.items()},
    "code": schemas.arguments_schema({"properties": {"a": {"type": "string", "pattern": "^x+$"}}}),
    "loose": {"type": "object"},
}


def matcher_for(name, answer=None):
    codec, format_, plan = setting(name)
    forms = format_.calls if answer else format_.exact_calls()
    tokens = control_tokens(codec)
    grammar = CallGrammar(forms, format_.thought.layout, STRICT, tokens, parallel=True)
    tokenizer = llguidance.LLTokenizer(codec.backend.to_str(), eos_token=EOS)
    if name == "harmony":
        wanted = StructuredOutputsParams(json=answer) if answer else "text"
        lark = HarmonyGrammar(STRICT, tokens).messages(wanted)
    else:
        lark = grammar.or_answer(answer) if answer else grammar.among_text()
    matcher = llguidance.LLMatcher(tokenizer, lark, log_level=0)
    assert not matcher.is_error(), matcher.get_error()
    return matcher, replace(plan, calls=forms, tools=STRICT)


# The grammar has Granite 4 write its arguments as an object, and not as a string.
@pytest.mark.parametrize("name", [name for name in FAMILIES if name != "granite4"])
def test_the_strict_grammar_lets_a_model_write_what_its_template_does(name):
    codec, family = setting(name)[0], FAMILIES[name]
    calls = [("get_weather", {"city": "a b", "zip": "1", "days": 3}), ("loose", {"x": "y"})]

    def accepts(matcher, content, calls):
        text = written(name, "", content, calls[: family.max_calls]).lstrip("\n")
        # The grammar asks for JSON's quotes, and for no id.
        text = text.replace("'", '"') if name == "lfm2" else text
        text = re.sub(r', "id": "\w+"', "", text)
        matcher = matcher.deep_copy()
        ids = codec.encode(text, add_special_tokens=False).ids
        return matcher.try_consume_tokens(ids) == len(ids) and matcher.is_accepting()

    among_text, or_answer = matcher_for(name)[0], matcher_for(name, {"const": [1]})[0]
    assert accepts(among_text, "Wait." * family.has_text, calls)
    assert accepts(among_text, '{"name": "Ada"} <b>', [])
    assert not accepts(among_text, "", [("get_weather", {"zip": "1", "days": 0})])
    assert accepts(or_answer, "", calls) and accepts(or_answer, "[1]", [])
    assert not accepts(or_answer, "[2]", []) and not accepts(or_answer, "Hello", [])


@pytest.mark.parametrize("name", FAMILIES)
def test_whatever_the_strict_grammar_allows_is_a_call_that_fits(name):
    codec = setting(name)[0]
    fresh, plan = matcher_for(name)
    text = written(name, "", "", CALLS[:1])
    trigger = '"parameters":' if name == "llama3" else "get"
    opening = encoded(codec, text[: text.index(trigger) + len(trigger)])
    closers = [i for i in range(codec.backend.get_vocab_size()) if is_closer(codec.decode([i]))]
    generator, num_calls = random.Random(0), 0
    for _ in range(6):
        matcher, ids = fresh.deep_copy(), list(opening)
        assert matcher.consume_tokens(ids)
        while len(ids) < 300 and not (matcher.is_accepting() and len(ids) > len(opening)):
            bits = np.unpackbits(
                np.frombuffer(matcher.compute_bitmask(), np.uint8), bitorder="little"
            )
            assert not matcher.is_error(), (codec.decode(ids), matcher.get_error())
            allowed = np.flatnonzero(bits).tolist()
            # Left to chance, bare text would never reach its end marker.
            ends = [end for end in ENDS if matcher.validate_tokens(encoded(codec, end)) > 3]
            likely = [token for token in closers if bits[token]]
            step = [generator.choice(likely if likely and generator.random() < 0.5 else allowed)]
            step = encoded(codec, ends[0]) if ends and generator.random() < 0.3 else step
            ids += step[: matcher.try_consume_tokens(step)]
        if matcher.is_accepting():
            _, content, calls = read_tokens(plan, codec, [ids])
            assert calls and not content, codec.decode(ids)
            for tool, arguments in calls:
                jsonschema.validate(json.loads(arguments), STRICT[tool])
            num_calls += 1
    assert num_calls


@pytest.mark.parametrize("kind", [{}, {"type": "function"}])
@pytest.mark.parametrize("days", [3, 0])
def test_a_bare_call_is_held_to_its_schema_however_it_is_spaced(kind, days):
    matcher, plan = matcher_for("llama3")
    head = json.dumps({**kind, "name": "get_weather", "parameters": 0}, indent=8)[:-3]
    text = head + json.dumps({"zip": "1", "days": days}) + "}"
    ids = encoded(setting("llama3")[0], text)
    assert (matcher.try_consume_tokens(ids) == len(ids)) == (days == 3)
    assert read(plan, text)[2]


ENDS = ("</parameter>", "</｜DSML｜parameter>")


def encoded(codec, text):
    return codec.encode(text, add_special_tokens=False).ids


def is_closer(text):
    return text in ('"', "}", "]", ")", ",") or len(text) > 3


def test_a_listed_object_is_closed_and_a_free_one_or_an_intersection_is_not():
    def fits(parameters, value):
        return jsonschema.Draft202012Validator(schemas.arguments_schema(parameters)).is_valid(value)

    inner = {"properties": {"a": {}}}
    assert not fits({}, {"x": 1}) and not fits(inner, {"x": 1})
    assert not fits({"properties": {"o": inner}}, {"o": {"x": 1}})
    assert fits({"properties": {"o": {"type": "object"}}}, {"o": {"x": 1}})
    assert fits({**inner, "additionalProperties": True}, {"x": 1})
    assert fits({**inner, "required": ["x"]}, {"x": 1})
    assert fits({"allOf": [inner, {"properties": {"x": {}}}]}, {"a": 1, "x": 1})


def test_two_tools_may_define_one_name_differently():
    def parameters(kind):
        return {"$defs": {"X": {"type": kind}}, "properties": {"x": {"$ref": "#/$defs/X"}}}

    tools = {"a": parameters("string"), "b": parameters("integer")}
    is_valid = jsonschema.Draft202012Validator(
        schemas.array_of_calls(tools, parallel=False)
    ).is_valid
    text, number = ({"name": "b", "arguments": {"x": x}} for x in ("1", 1))
    assert is_valid([number]) and is_valid([{**text, "name": "a"}])
    assert not is_valid([text]) and not is_valid([]) and not is_valid([number, number])
