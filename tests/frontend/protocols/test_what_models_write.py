"""What models really write, slips included, read alike from a whole reply and from a stream."""

import asyncio
import json
from dataclasses import replace

import pytest

from samebit import CompletionOutput
from samebit.engine_core.constraint_runner import _compile
from samebit.engine_core.grammar import load_tokenizer
from samebit.engine_core.reasoning import Spellings
from samebit.frontend.protocols.service import Service
from tests.checkpoints import EOS
from tests.frontend.chat.templates import FAMILIES
from tests.frontend.protocols.scripted import QUESTION
from tests.frontend.protocols.services import as_read, prepared, written
from tests.frontend.protocols.test_one_conversation import FOLDS

TEXT = {"type": "string"}
PARAMETERS = {"properties": {"path": TEXT, "text": TEXT}, "required": ["path"]}
WRITE = {"name": "write", "parameters": PARAMETERS}
TOOLS, STRICT = [{"function": WRITE}], [{"function": {**WRITE, "strict": True}}]
CALL = [("write", '{"path": "log.txt", "text": "calm"}')]
ARGUMENTS, PORT = CALL[0][1], '{"port":"Cork"}'
BARE = f'{{"name": "write", "arguments": {ARGUMENTS}}}'
TAGGED = f"<tool_call>\n{BARE}\n</tool_call>"
XML = (
    "<tool_call>\n<function=write>\n<parameter=path>\nlog.txt\n</parameter>\n"
    "<parameter=text>\ncalm\n</parameter>\n</function>\n</tool_call>"
)
GLM = (
    "<tool_call>write\n<arg_key>path</arg_key>\n<arg_value>log.txt</arg_value>\n"
    "<arg_key>text</arg_key>\n<arg_value>calm</arg_value>\n</tool_call>"
)
DSML = (
    '<｜DSML｜function_calls>\n<｜DSML｜invoke name="write">\n'
    '<｜DSML｜parameter name="path" string="true">log.txt\n'
    '<｜DSML｜parameter name="text" string="true">calm\n'
    "</｜DSML｜invoke>\n</｜DSML｜function_calls>"
)
THINKS = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
FORMAT = dict(response_format={"type": "json_object"})
CHAT = "/v1/chat/completions"


@pytest.fixture(scope="module")
def masks(scripted):
    """The engine's own matcher for a request's grammar."""
    tokenizer = load_tokenizer(scripted._processor.grammars.vocabulary())
    spellings = {by_name: Spellings(tokenizer, by_name=by_name) for by_name in (False, True)}
    return lambda grammar: _compile(tokenizer, spellings, grammar)


def service_for(engine, family, parser="auto"):
    template = FAMILIES[family]._replace(opening="").template
    parsers = dict(reasoning_parser=parser, tool_call_parser=parser)
    return Service(engine=engine, model_names=("tiny",), chat_template=template, **parsers)


def reply_to(service, path, body, text, finish_reason="stop"):
    """The reply if the model writes `text`, once its stream is known to add up to the same."""
    codec = service.engine.codec
    ids = codec.encode(text, add_special_tokens=False).ids
    body = body | dict(seed=1, return_token_ids=True)

    async def run():
        sample = await prepared(service, path, body | dict(logit_bias={EOS: 99}))
        (output,) = await sample.run()

        def output_of(ids, reason=None):
            choice = CompletionOutput(0, codec.decode(ids, True), ids, finish_reason=reason)
            return replace(output, outputs=[choice])

        whole = await (await prepared(service, path, body)).render([output_of(ids, finish_reason)])
        usage = dict(stream_options={"include_usage": True}) if path == CHAT else {}
        stream = await prepared(service, path, body | usage | dict(stream=True))
        outputs = [*(output_of([token]) for token in ids[:-1]), output_of(ids[-1:], finish_reason)]
        chunks = [chunk for output in outputs for chunk in written(stream, 0, output)]
        return as_read(whole), list(map(as_read, chunks + stream.closing_chunks()))

    whole, chunks = asyncio.run(run())
    assert FOLDS[path](chunks) == whole
    return whole


def chat(service, text, finish_reason="stop", **body):
    reply = reply_to(service, CHAT, dict(messages=[QUESTION], **body), text, finish_reason)
    message = reply["choices"][0]["message"]
    calls = [tuple(call["function"].values()) for call in message.get("tool_calls", ())]
    return message["reasoning"] or "", message["content"] or "", calls


def allows(masks, service, text, **body):
    """Whether the request's constraint lets the model write `text` and end there."""
    generation = asyncio.run(prepared(service, CHAT, dict(messages=[QUESTION], **body)))
    matcher = masks(generation.states[0]._grammar)
    for token in [*service.engine.codec.encode(text, add_special_tokens=False).ids, EOS]:
        if not int.from_bytes(matcher.mask(), "little") >> token & 1:
            return False
        matcher.consume(token)
    return True


@pytest.mark.parametrize(
    "header",
    [
        "<|channel|>final",
        "<|channel|>final <|constrain|>json",
        "<|channel|>final <|constrain|>JSON",
        "<|channel|>final<|constrain|>json",
        "<|channel|>final code",
        "<|channel|>commentary <|constrain|>json",
        "<|channel|>commentary to=assistant<|channel|>final",
    ],
)
def test_a_format_starts_after_any_header_of_an_answer(scripted, masks, header):
    service, text = service_for(scripted, "harmony"), f"{THINKS}{header}<|message|>"
    assert chat(service, text + PORT, **FORMAT) == ("Hm.", PORT, [])
    choice = dict(structured_outputs={"choice": [PORT]})
    for body in (FORMAT, FORMAT | dict(tools=TOOLS), choice):
        assert allows(masks, service, text + PORT, **body)
        assert allows(masks, service, f"{header}<|message|>{PORT}", **body)
        assert not allows(masks, service, text + "Cork", **body)


@pytest.mark.parametrize(
    "header",
    [
        " to=functions.write<|channel|>commentary json",
        " to=functions.write<|channel|>analysis",
        " to=functions.write<|channel|>commentary <|constrain|>JSON",
        "<|channel|>commentary to=functions.write",
        "<|channel|>commentary to=functions.write <|constrain|>json",
        "<|channel|>commentary to=functions.write<|constrain|>json",
        "<|channel|>analysis to=functions.write code",
        "<|channel|>commentary<|channel|>commentary to=functions.write",
    ],
)
def test_a_strict_call_fits_its_schema_after_any_header(scripted, masks, header):
    service, text = service_for(scripted, "harmony"), f"{THINKS}{header}<|message|>"
    assert chat(service, f"{text}{ARGUMENTS}<|call|>", tools=TOOLS) == ("Hm.", "", CALL)
    for body in (dict(tools=STRICT), dict(tools=TOOLS, tool_choice="required")):
        assert allows(masks, service, text + ARGUMENTS, **body)
        assert not allows(masks, service, text + PORT, **body)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (f"<|channel|>commentary to=assistant{THINKS}<|channel|>final<|message|>A", ("Hm.", "A")),
        ("<|channel|>analysis<|message|>Hm.<|channel|>final<|message|>A", ("Hm.", "A")),
        ("<|channel|>analysis to=python code<|message|>1+1<|call|>", ("1+1", "")),
        ("<|channel|>final<|message|>Use to=functions.write", ("", "Use to=functions.write")),
    ],
)
def test_no_header_reaches_the_text_even_without_the_flags(scripted, text, expected):
    assert chat(service_for(scripted, "harmony", None), text) == (*expected, [])


def test_a_header_that_is_cut_short_is_no_text(scripted):
    service = service_for(scripted, "harmony")
    assert chat(service, f"{THINKS}<|channel|>fin", "length") == ("Hm.", "", [])


def test_harmonys_budget_closes_every_thought(scripted, masks):
    service, final = service_for(scripted, "harmony"), "<|channel|>final<|message|>{}"
    for body in (FORMAT, {}):
        assert allows(masks, service, THINKS + final, thinking_token_budget=3, **body)
        assert not allows(masks, service, THINKS + final, thinking_token_budget=1, **body)
        assert not allows(masks, service, THINKS * 2 + final, thinking_token_budget=3, **body)


FIRST_LEFT_OPEN = XML.replace("</parameter>\n", "", 1)


@pytest.mark.parametrize(
    ("family", "text"),
    [
        ("qwen3.5", FIRST_LEFT_OPEN),
        ("qwen3.5", XML.replace("</parameter>\n", "")),
        ("qwen3.5", FIRST_LEFT_OPEN.replace("\n", "")),
        ("qwen3.5", XML.removeprefix("<tool_call>\n")),
        ("glm", GLM.replace("</arg_value>", "")),
        ("deepseek-v3.2", DSML),
        ("hermes", TAGGED.removeprefix("<tool_call>")),
    ],
)
@pytest.mark.parametrize("before", ["", "Wait.\n"])
def test_a_call_that_lacks_a_tag_has_the_right_arguments(scripted, family, text, before):
    for parser in ("auto", None):
        service = service_for(scripted, family, parser)
        assert chat(service, before + text, tools=TOOLS) == ("", before.strip(), CALL)


def test_the_strict_grammar_ends_a_value_where_the_reader_does(scripted, masks):
    service = service_for(scripted, "qwen3.5")
    quoting = XML.replace("calm", "a <parameter=b>\n</function>")
    for text in (XML, FIRST_LEFT_OPEN, XML.removeprefix("<tool_call>\n"), quoting):
        assert allows(masks, service, text, tools=STRICT)
    assert "a <parameter=b>\\n</function>" in chat(service, quoting, tools=TOOLS)[2][0][1]
    for text in (
        FIRST_LEFT_OPEN.replace("=text", "=other"),
        XML.replace("calm", "calm\n<parameter=path>\nx"),
        XML.replace("calm", "<parameter=path>\nx"),
        XML.removeprefix("<tool_call>\n").replace("=path", "=other"),
    ):
        assert not allows(masks, service, text, tools=STRICT)


@pytest.mark.parametrize(
    ("family", "text"),
    [
        ("hermes", f"{BARE} is only an example."),
        ("llama3", f"{BARE} is only an example."),
        ("hermes", f"For example:\n{BARE}"),
        ("qwen3.5", "Write <function=write></function> to call it."),
        ("qwen3.5", "<function=unknown>\n</function>\n</tool_call>"),
    ],
)
def test_an_example_of_a_call_is_text(scripted, family, text):
    assert chat(service_for(scripted, family), text, tools=TOOLS) == ("", text, [])


@pytest.mark.parametrize(
    ("family", "text"),
    [
        ("hermes", TAGGED[: TAGGED.index("calm")]),
        ("hermes", TAGGED.replace('"calm"', "calm")),
        ("hermes", TAGGED.replace('txt", "text": "calm"}', 'txt"}, "text": "calm"')),
        ("qwen3.5", XML.replace("</function>", "")),
        ("lfm2", "<|tool_call_start|>[write(path='log.txt, text='calm')]<|tool_call_end|>"),
    ],
)
def test_a_broken_call_is_never_one_to_run_in_any_protocol(scripted, family, text):
    service = service_for(scripted, family)
    ((_, arguments),) = chat(service, text, tools=TOOLS)[2]
    with pytest.raises(ValueError):
        json.loads(arguments)
    assert not chat(service_for(scripted, family, None), text, tools=TOOLS)[2]
    body = dict(input="?", tools=[{"type": "function", **WRITE}])
    call = reply_to(service, "/v1/responses", body, text)["output"][0]
    assert (call["arguments"], call["status"]) == (arguments, "incomplete")
    tools = [{"name": "write", "input_schema": PARAMETERS}]
    body = dict(messages=[QUESTION], tools=tools, max_tokens=9)
    message = reply_to(service, "/v1/messages", body, text)
    assert [block["type"] for block in message["content"]] == ["text"]


@pytest.mark.parametrize(("family", "call"), [("hermes", TAGGED), ("qwen3.5", XML), ("glm", GLM)])
def test_a_call_in_a_thought_counts_only_if_the_model_ends_its_turn_there(scripted, family, call):
    def read(text, finish_reason="stop"):
        return chat(service_for(scripted, family), f"<think>{text}", finish_reason, tools=TOOLS)

    assert read(f"Hm.\n{call}\n") == ("Hm.", "", CALL)
    assert read(f"{call} No.\n{call}\n{call}")[1:] == ("", CALL * 2)
    assert read(f"Hm.\n{call}</think>No.")[1:] == ("No.", [])
    assert read(f"Hm.\n{call[: call.index('calm')]}</think>No.")[1:] == ("No.", [])
    assert read(f"Hm.\n{call} No.")[2] == read(f"Hm.\n{call}", "length")[2] == []


def test_a_named_call_that_is_cut_is_no_tool_use(scripted):
    tools, named = [{"name": "write", "input_schema": PARAMETERS}], dict(type="tool", name="write")
    body = dict(messages=[QUESTION], tools=tools, tool_choice=named, max_tokens=9)
    service = service_for(scripted, "granite3")
    message = reply_to(service, "/v1/messages", body, ARGUMENTS[:-3], "length")
    assert message["content"] == [{"type": "text", "text": ARGUMENTS[:-3]}]


def test_a_model_that_opens_its_own_thought_closes_it_if_it_is_not_to_think(scripted, masks):
    service = service_for(scripted, "hermes")
    assert allows(masks, service, "<think></think>No.", reasoning_effort="none")
    assert not allows(masks, service, "<think>Hm.</think>No.", reasoning_effort="none")
