"""Requests in the shapes that Claude Code 2.1, Codex 0.169 and Inspect 0.3 send, in our words."""

import json
import re

import pytest
from openai.types.responses import ResponseStreamEvent
from pydantic import TypeAdapter

from samebit import AsyncLLM
from tests.engines import start
from tests.frontend.batch.batches import Batch
from tests.frontend.chat.templates import FAMILIES
from tests.frontend.protocols.scripted import QUESTION, ROOM, calling, save_scripted
from tests.frontend.protocols.services import App

CALLS = {
    "<|function|>": ("crew__hire", {"role": "cook"}),
    "<|custom|>": ("patch", {"input": '+ "salt"\n'}),
    "<|search|>": ("tool_search", {"query": "hire"}),
}
SCRIPTS = [[cue, *calling(*call)] for cue, call in CALLS.items()]
SCRIPTS += [["<think>", "Clouds, so yes.", "</think>", "Yes.", "</s>"]]
FAILURE = "{% if m.is_error %}<|failed|>{% endif %}"
TEMPLATE = FAMILIES["hermes"]._replace(opening="{{ cue or '<think>' }}", result=FAILURE).template
CONTEXT, POOL = 4096, 3072
GREEDY = {"temperature": 0}

ROLE = {"type": "object", "properties": {"role": {"type": "string"}}}
HIRE = {"type": "function", "name": "hire", "strict": False, "parameters": ROLE}
CREW = {"type": "namespace", "name": "crew", "description": "Staff of the ship.", "tools": [HIRE]}
GRAMMAR = {"type": "grammar", "syntax": "lark", "definition": "start: /[+-].*/ NEWLINE"}
PATCH = {"type": "custom", "name": "patch", "description": "Edits a recipe.", "format": GRAMMAR}
SEARCH = {"type": "tool_search", "execution": "client", "parameters": {"type": "object"}}


@pytest.fixture(scope="module")
def app(tiny, tmp_path_factory):
    model = tiny(vocab_size=ROOM, max_position_embeddings=CONTEXT)
    model = save_scripted(model, tmp_path_factory.mktemp("clients") / "model", SCRIPTS, TEMPLATE)
    token_bytes = 2 * 2 * 2 * 32 * 4  # keys and values, layers, heads, padded width, float32
    with start(model, face=AsyncLLM, kv_cache_memory_bytes=POOL * token_bytes) as engine:
        yield App(engine, GREEDY)


def codex(*items, tools=(), cue=None):
    def message(role, *texts):
        parts = [{"type": "input_text", "text": text} for text in texts]
        return {"type": "message", "id": "msg_1", "role": role, "content": parts}

    opening = [message("developer", "Cook well."), message("developer", "Be brief.", "Be kind.")]
    return {
        "model": "tiny",
        "input": [*opening, message("user", "A galley."), message("user", "Dinner?"), *items],
        "tools": tools,
        "tool_choice": "auto",
        "parallel_tool_calls": True,
        "reasoning": {"summary": "auto"},
        "stream_options": {"reasoning_summary_delivery": "sequential_cutoff"},
        "store": False,
        "include": ["reasoning.encrypted_content"],
        "prompt_cache_key": "1",
        "client_metadata": {"session_id": "1", "x-codex-turn-metadata": "{}"},
        "chat_template_kwargs": {"cue": cue},
    }


def claude_code(*messages, stamp="a1", **more):
    def text(words):
        return {"type": "text", "text": words, "cache_control": {"type": "ephemeral"}}

    billing = f"x-anthropic-billing-header: cc_version=2.1.0.{stamp}; cc_entrypoint=cli;"
    return {
        "model": "tiny",
        "system": [{"type": "text", "text": billing}, text("Forecast."), text("Be brief.")],
        "messages": [QUESTION, {"role": "system", "content": [text("In Cork.")]}, *messages],
        "tools": [
            {"name": "Find", "input_schema": ROLE},
            {"name": "Radar", "description": "Sees rain.", "input_schema": ROLE}
            | {"defer_loading": True},
        ],
        "metadata": {"user_id": "{}"},
        "max_tokens": 20,
        "thinking": {"type": "adaptive", "display": "omitted"},
        "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        "output_config": {"effort": "high"},
        **more,
    }


def tool_turn(**result):
    call = {"type": "tool_use", "id": "1", "name": "Find", "input": {}}
    result = {"type": "tool_result", "tool_use_id": "1", **result}
    return {"role": "assistant", "content": [call]}, {"role": "user", "content": [result]}


@pytest.mark.parametrize(
    ("cue", "expected"),
    [
        (
            "<|function|>",
            dict(type="function_call", namespace="crew", name="hire", arguments='{"role": "cook"}'),
        ),
        ("<|custom|>", dict(type="custom_tool_call", name="patch", input='+ "salt"\n')),
        (
            "<|search|>",
            dict(type="tool_search_call", execution="client", arguments={"query": "hire"}),
        ),
    ],
)
def test_each_kind_of_codexs_tools_is_called_and_read_back(app, cue, expected):
    def essence(item):
        return {key: value for key, value in item.items() if key not in ("id", "call_id")}

    tools = [CREW, PATCH, SEARCH]
    (call,) = app.post("/v1/responses", codex(tools=tools, cue=cue))["output"]
    events = app.stream("/v1/responses", codex(tools=tools, cue=cue))
    for event in events:
        TypeAdapter(ResponseStreamEvent).validate_python(event)
    assert essence(call) == essence(events[-2]["item"]) == expected | {"status": "completed"}
    if cue != "<|search|>":
        deltas = "".join(event.get("delta", "") for event in events)
        assert deltas == (call.get("input") or call["arguments"])

    result = dict(type=f"{call['type']}_output", call_id=call["call_id"], output="Done.")
    if cue == "<|search|>":
        result = dict(type="tool_search_output", call_id=call["call_id"], tools=[])
    prompt = app.prompt("/v1/responses", codex(call, result, tools=tools))
    assert "".join(calling(*CALLS[cue])) + "<|tool|>" + result.get("output", "No tool") in prompt
    assert "Staff of the ship." in prompt and GRAMMAR["definition"] in prompt


def test_a_tool_that_a_search_found_can_be_called(app):
    later = CREW | {"tools": [HIRE | {"defer_loading": True}]}
    assert "crew__hire" not in app.prompt("/v1/responses", codex(tools=[SEARCH, later]))
    call = dict(type="tool_search_call", call_id="1", execution="client", arguments={})
    found = dict(type="tool_search_output", call_id="1", execution="client", tools=[later])
    added = dict(type="additional_tools", role="developer", tools=[later])
    for items in ([call, found, call, found], [added]):
        body = codex(*items, tools=[SEARCH], cue="<|function|>")
        assert app.prompt("/v1/responses", body).count('"name": "crew__hire"') == 1
        assert app.post("/v1/responses", body)["output"][0]["namespace"] == "crew"


def test_a_custom_tool_is_held_to_its_regex(app):
    tool = PATCH | {"format": {"type": "grammar", "syntax": "regex", "definition": "yes|no"}}
    body = codex(tools=[tool, CREW], cue="</think>")
    body["tool_choice"] = {"type": "custom", "name": "patch"}
    assert app.post("/v1/responses", body)["output"][0]["input"] in ("yes", "no")


@pytest.mark.parametrize(
    ("tools", "param", "words"),
    [
        ([{"type": "web_search", "external_web_access": False}], "tools[0]", 'web_search = "dis'),
        ([{"type": "tool_search"}], "tools[0]", "runs no tool"),
        ([CREW | {"tools": [CREW]}], "tools[0].tools[0]", "'namespace'"),
        ([CREW, HIRE | {"name": "crew__hire"}], "tools", "same name"),
    ],
)
def test_tools_that_cannot_be_served_are_refused_by_name(app, tools, param, words):
    error = app.send("/v1/responses", codex(tools=tools)).json()["error"]
    assert error["param"] == param and words in error["message"]


def test_the_billing_line_stays_out_of_the_prompt(app):
    first, second = (app.prompt("/v1/messages", claude_code(stamp=each)) for each in ("a1", "b2"))
    joined = "x-anthropic-billing-header: cch=1;\nForecast.\nBe brief."
    assert first == second == app.prompt("/v1/messages", claude_code(system=joined))
    assert "<|system|>Forecast.\nBe brief.</s><|user|>Rain?</s><|system|>In Cork." in first


def test_a_thought_that_is_omitted_comes_back_through_its_signature(app):
    content = app.post("/v1/messages", claude_code())["content"]
    assert (content[0]["thinking"], content[1]["text"]) == ("", "Yes.")
    deltas = [e["delta"] for e in app.stream("/v1/messages", claude_code()) if "delta" in e]
    assert deltas[:2] == [
        {"type": "signature_delta", "signature": content[0]["signature"]},
        {"type": "text_delta", "text": "Yes."},
    ]
    history = claude_code({"role": "assistant", "content": content}, QUESTION)
    assert "<think>\nClouds, so yes.\n</think>" in app.prompt("/v1/messages", history)


def test_a_deferred_tool_is_shown_once_a_result_refers_to_it(app):
    assert "Radar" not in app.prompt("/v1/messages", claude_code())
    turn = tool_turn(content=[{"type": "tool_reference", "tool_name": "Radar"}])
    prompt = app.prompt("/v1/messages", claude_code(*turn))
    assert "Sees rain." in prompt and "<|tool|>The tool Radar can now" in prompt


def test_a_failed_tool_result_reaches_the_template_as_one(app):
    for is_error in (True, False):
        body = claude_code(*tool_turn(content="Gone.", is_error=is_error))
        assert ("<|failed|>" in app.prompt("/v1/messages", body)) == is_error


@pytest.mark.parametrize(
    ("kind", "parameter"),
    [
        ("bash_20250124", "restart"),
        ("text_editor_20250124", "undo_edit"),
        ("text_editor_20250728", "insert_text"),
        ("memory_20250818", "new_path"),
    ],
)
def test_the_model_is_told_the_parameters_of_a_tool_that_anthropic_defines(app, kind, parameter):
    body = claude_code(tools=[{"type": kind, "name": "helper"}])
    assert f'"{parameter}"' in app.prompt("/v1/messages", body)


def test_what_a_reply_hides_or_renames_is_still_verified(app, tmp_path):
    bodies = {
        "/v1/responses": codex(tools=[CREW], cue="<|function|>"),
        "/v1/messages": claude_code(),
    }
    batch = Batch(app.service.engine, tmp_path)
    batch.run(
        json.dumps(dict(custom_id=url, url=url, body=body | {"model": None}))
        for url, body in bodies.items()
    )
    assert not any(batch.problems().values())
    forged = batch.output.read_text().replace('"namespace":"crew"', '"namespace":"root"')
    batch.output.write_text(forged.replace("thought:Clouds", "thought:Sun"))
    assert all(batch.problems().values())


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("length", [POOL + 99, CONTEXT + 99, 99 * CONTEXT, 2**22 + 1])
def test_a_long_prompt_gets_the_code_and_words_on_which_clients_shorten_it(app, length, stream):
    text = "~" * length
    chat = {"messages": [{"role": "user", "content": text}], "max_tokens": 1}
    for path, body in [
        ("/v1/completions", {"prompt": text}),
        ("/v1/chat/completions", chat),
        ("/v1/responses", {"input": text}),
        ("/v1/messages", chat),
    ]:
        response = app.send(path, body | {"stream": stream})
        error = response.json()["error"]
        assert (response.status_code, error["type"]) == (400, "invalid_request_error")
        assert path == "/v1/messages" or error["code"] == "context_length_exceeded"
        assert re.match("prompt is too long.* maximum context length", error["message"])
    if length < 2 * CONTEXT:
        count = app.post("/v1/messages/count_tokens", {"messages": chat["messages"]})
        assert f": {count['input_tokens']} tokens > {length - 99} " in error["message"]


def test_the_advice_to_truncate_can_be_followed(app):
    body = claude_code({"role": "user", "content": "~" * CONTEXT}, truncate_prompt_tokens=9)
    assert app.post("/v1/messages", body)["usage"]["input_tokens"] == 9


def test_claude_code_is_told_how_far_to_lower_max_tokens(app):
    message = app.send("/v1/messages", claude_code(max_tokens=32000)).json()["error"]["message"]
    sizes = r"input length and `max_tokens` exceed context limit: (\d+) \+ \d+ > (\d+)"
    used, limit = map(int, re.match(sizes, message).groups())
    for more, status in ((0, 200), (1, 400)):
        body = claude_code(max_tokens=limit - used + more)
        assert app.send("/v1/messages", body).status_code == status


def test_the_end_of_the_context_is_told_apart_from_max_tokens(scripted):
    body = {"messages": [{"role": "user", "content": "~" * 2000}], "ignore_eos": True}
    body["truncate_prompt_tokens"] = scripted.model_info.max_model_len - 2
    replies = [App(scripted, GREEDY).post("/v1/messages", body | {"max_tokens": n}) for n in (2, 3)]
    assert [r["stop_reason"] for r in replies] == ["max_tokens", "model_context_window_exceeded"]
