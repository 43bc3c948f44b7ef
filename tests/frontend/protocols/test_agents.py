"""Reasoning and tool calls through chat, Responses and Messages, with each protocol's client."""

import json
import socket

import anthropic
import jsonschema
import openai
import pytest

from tests.frontend.batch.batches import Batch
from tests.frontend.chat.templates import FAMILIES
from tests.frontend.protocols.scripted import (
    CHAT_TOOLS,
    CORK,
    DRAFT,
    MESSAGES_TOOLS,
    QUESTION,
    RESPONSES_TOOLS,
    SCHEMA,
)
from tests.frontend.protocols.services import App
from tests.frontend.protocols.test_chat import whole_and_streamed
from tests.servers import Server, refusal

ONE_CALL = {"type": "any", "disable_parallel_tool_use": True}
KEY = "sesame"


@pytest.fixture(scope="module")
def plain(scripted_model):
    with Server(scripted_model, "--served-model-name=tiny", f"--api-key={KEY}", key=KEY) as server:
        yield server


@pytest.fixture(scope="module")
def parsing(scripted_model):
    flags = ["--reasoning-parser=auto", "--tool-call-parser=hermes", "--served-model-name=tiny"]
    with Server(
        scripted_model, *flags, '--default-chat-template-kwargs={"note": "default"}'
    ) as server:
        yield server


@pytest.fixture(scope="module")
def client(plain):
    with plain.client() as client:
        yield client


@pytest.fixture(scope="module")
def claude(plain):
    with anthropic.Anthropic(base_url=plain.url, api_key=KEY, max_retries=0) as client:
        yield client


def chat(server, **options):
    with server.client() as client:
        (choice,) = whole_and_streamed(client, **{"messages": [QUESTION]} | options)
    return choice


def calls_of(choice):
    return [(c.function.name, c.function.arguments) for c in choice.message.tool_calls or ()]


def test_a_call_drafted_in_a_thought_that_the_prompt_opened_is_not_a_call(plain, parsing):
    kept, split = chat(plain, tools=CHAT_TOOLS), chat(parsing, tools=CHAT_TOOLS)
    assert calls_of(kept) == calls_of(split) == [("weather", CORK)]
    assert (kept.message.reasoning, kept.message.content) == (None, f"{DRAFT}</think>Wait.")
    assert (split.message.reasoning, split.message.content) == (DRAFT, "Wait.")
    assert kept.finish_reason == split.finish_reason == "tool_calls"


def test_a_stream_that_is_cut_has_sent_arguments_only_under_the_flag(plain, parsing):
    def streamed(server):
        body = dict(messages=[QUESTION], tools=CHAT_TOOLS, max_tokens=6)
        deltas = [c["choices"][0]["delta"] for c in server.stream("/v1/chat/completions", **body)]
        calls = [call for delta in deltas for call in delta.get("tool_calls", ())]
        reasoning = "".join(delta.get("reasoning", "") for delta in deltas)
        return reasoning, "".join(call["function"]["arguments"] for call in calls)

    assert streamed(plain) == ("", "")
    assert streamed(parsing) == (DRAFT, '{"city": "Co')


def test_a_stop_string_cuts_what_the_reader_sees(parsing):
    choice = chat(parsing, tools=CHAT_TOOLS, stop="it.")
    assert (choice.message.content, choice.message.tool_calls) == ("Wa", None)


def test_a_constraint_begins_after_the_reasoning_once_that_has_its_own_field(plain, parsing):
    wanted = {"type": "json_schema", "json_schema": {"name": "place", "schema": SCHEMA}}
    named = {"type": "function", "function": {"name": "weather"}}
    choice = chat(parsing, response_format=wanted)
    assert (choice.message.reasoning, choice.message.content) == (DRAFT, CORK)
    choice = chat(parsing, tools=CHAT_TOOLS, tool_choice=named)
    assert (choice.message.reasoning, calls_of(choice)) == (DRAFT, [("weather", CORK)])
    closed = {**SCHEMA, "additionalProperties": False}
    wanted["json_schema"]["schema"] = closed
    jsonschema.validate(json.loads(chat(plain, response_format=wanted).message.content), closed)
    ((_, arguments),) = calls_of(chat(plain, tools=CHAT_TOOLS, tool_choice=named))
    jsonschema.validate(json.loads(arguments), closed)


def test_under_auto_a_strict_tool_is_held_to_its_schema(plain):
    schema = {**SCHEMA, "properties": {"city": {"const": "Oslo"}}}
    tools = [{"function": {"name": "weather", "parameters": schema, "strict": True}}]
    choice = chat(plain, tools=tools, parallel_tool_calls=False)
    ((name, arguments),) = calls_of(choice)
    assert (name, json.loads(arguments)) == ("weather", {"city": "Oslo"})
    assert choice.message.content == f"{DRAFT}</think>Wait."


def test_a_strict_schema_that_cannot_be_enforced_is_refused(plain):
    schema = {"properties": {"a": {"type": "array", "uniqueItems": True}}}
    function = {"name": "weather", "strict": True, "parameters": schema}
    body = dict(messages=[QUESTION], tools=[{"function": function}])
    error = refusal(plain.http.post("/v1/chat/completions", json=body))
    assert error["param"] == "tools" and "uniqueItems" in error["message"]
    body = dict(input="Rain?", tools=[{"type": "function", **function}])
    assert refusal(plain.http.post("/v1/responses", json=body))["param"] == "tools"


def test_a_response_format_leaves_room_for_a_call(parsing):
    options = dict(tools=CHAT_TOOLS, response_format={"type": "json_object"})
    assert chat(parsing, **options).message.content == CORK
    cued = {"chat_template_kwargs": {"cue": "<|bad|>"}}
    assert calls_of(chat(parsing, **options, extra_body=cued)) == [("weather", CORK)]


def test_a_model_that_may_call_no_tool_cannot_open_a_call(plain):
    def written(**options):
        body = dict(chat_template_kwargs={"cue": "<|bad|>"}, tools=CHAT_TOOLS, max_tokens=1)
        body |= dict(seed=1, logprobs=True)
        reply = plain.post("/v1/chat/completions", messages=[QUESTION], **body | options)
        return reply["choices"][0]["logprobs"]["content"][0]["token"]

    assert written() == "<tool_call>" != written(tool_choice="none")


def test_allowed_tools_rules_out_the_others(plain):
    tools = [*CHAT_TOOLS, {"type": "function", "function": {"name": "time", "strict": True}}]
    for mode in ("auto", "required"):
        allowed = {"mode": mode, "tools": tools[1:]}
        choice = {"type": "allowed_tools", "allowed_tools": allowed}
        choice = chat(plain, tools=tools, tool_choice=choice, parallel_tool_calls=False)
        assert calls_of(choice) == [("time", "{}")]


def test_cut_arguments_are_accepted_as_history(plain):
    named = {"type": "function", "function": {"name": "weather"}}
    tools = [{"function": {"name": "weather", "parameters": {"required": ["a long name"]}}}]
    cut = chat(plain, tools=tools, tool_choice=named, max_completion_tokens=3).message
    with pytest.raises(ValueError):
        json.loads(cut.tool_calls[0].function.arguments)
    result = {"role": "tool", "tool_call_id": cut.tool_calls[0].id, "content": "bad JSON"}
    assert chat(plain, messages=[QUESTION, cut, result]).message.content == "It rains in Cork."


def test_every_route_can_turn_thinking_off(plain, client, claude):
    said = "No need to think."
    assert chat(plain, reasoning_effort="none").message.content == said
    assert respond(client, input="Rain?", reasoning={"effort": "none"}).output_text == said
    assert ask(claude, thinking={"type": "disabled"}).content[0].text == said


def test_options_that_ask_for_little_are_accepted(plain):
    wanted = {"type": "json_schema", "json_schema": {"name": "any"}}
    assert chat(plain, response_format=wanted, max_completion_tokens=1).message.content[0] == "{"
    constraint = {"structured_outputs": {"choice": ["a"], "disable_any_whitespace": None}}
    assert chat(plain, extra_body=constraint).message.content == "a"


def respond(client, **options):
    """A response, after checking it and its stream against the client's own types."""
    request = dict(model="tiny", extra_body={"seed": 1}) | options
    raw = client.responses.with_raw_response.create(**request)
    whole = openai.types.responses.Response.model_validate(raw.http_response.json())
    events = list(client.responses.create(**request, stream=True))
    for event in events:
        type(event).model_validate(event.to_dict())
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert events[-1].type == f"response.{whole.status}"

    def essence(items):
        return [item.model_dump(exclude={"id", "call_id"}) for item in items]

    done = [event.item for event in events if event.type == "response.output_item.done"]
    assert essence(done) == essence(events[-1].response.output) == essence(whole.output)
    for index, item in enumerate(whole.output):
        deltas = [e.delta for e in events if e.type.endswith(".delta") and e.output_index == index]
        text = item.arguments if item.type == "function_call" else item.content[0].text
        assert "".join(deltas) == text
    return whole


def test_responses_finish_a_tool_loop(client):
    first = respond(client, input=[QUESTION], tools=RESPONSES_TOOLS)
    thought, text, call = first.output
    assert (thought.type, thought.content[0].text) == ("reasoning", DRAFT)
    assert (text.content[0].text, call.name, call.arguments) == ("Wait.", "weather", CORK)
    assert (first.seed, first.usage.output_tokens_details.reasoning_tokens) == (1, 2)
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "wet"}
    history = [QUESTION, *first.output, result]
    with client.responses.stream(model="tiny", input=history, tools=RESPONSES_TOOLS) as stream:
        assert stream.get_final_response().output_text == "It rains in Cork."


def test_responses_take_a_format_a_forced_call_and_a_limit(client):
    wanted = {"format": {"type": "json_schema", "name": "place", "schema": SCHEMA}}
    assert respond(client, input="Rain?", text=wanted).output_text == CORK
    options = dict(input="Rain?", tools=RESPONSES_TOOLS)
    forced = respond(client, **options, tool_choice={"type": "function", "name": "weather"})
    assert [item.type for item in forced.output] == ["reasoning", "function_call"]
    cut = client.responses.create(model="tiny", **options, max_output_tokens=6)
    assert cut.incomplete_details.reason == "max_output_tokens"
    assert (cut.output[-1].type, cut.output[-1].status) == ("function_call", "incomplete")


def test_a_streamed_call_that_breaks_is_not_reported_as_one_to_run(parsing):
    body = dict(messages=[QUESTION], tools=CHAT_TOOLS, stop="rk")
    assert (
        parsing.stream("/v1/chat/completions", **body)[-1]["choices"][0]["finish_reason"] == "stop"
    )
    with parsing.client() as client:
        options = dict(input="?", tools=RESPONSES_TOOLS, max_output_tokens=6, stream=True)
        *_, last = client.responses.create(model="tiny", **options)
    call = last.response.output[-1]
    assert (call.arguments, call.status) == ('{"city": "Co', "incomplete")


def test_default_variables_and_documents_reach_the_template(parsing):
    def prompt(**body):
        tokens = parsing.post("/tokenize", messages=[QUESTION], **body)["tokens"]
        return parsing.post("/detokenize", tokens=tokens)["prompt"]

    assert prompt().startswith("default")
    own = dict(chat_template_kwargs={"note": "own"}, documents=[{"text": " page"}])
    assert prompt(**own).startswith("own page")


def ask(claude, **options):
    """A message, after checking that the client's own joining of its stream gives the same."""
    request = dict(model="tiny", max_tokens=99, messages=[QUESTION], extra_body={"seed": 1})
    raw = claude.messages.with_raw_response.create(**request | options)
    whole = anthropic.types.Message.model_validate(raw.http_response.json())
    with claude.messages.stream(**request | options) as stream:
        streamed = stream.get_final_message()

    def essence(message):
        blocks = [block.model_dump(exclude={"id"}, exclude_none=True) for block in message.content]
        return blocks, message.stop_reason, message.stop_sequence, message.usage, message.seed

    assert essence(streamed) == essence(whole)
    return whole


def test_messages_finish_a_tool_loop(claude):
    first = ask(claude, tools=MESSAGES_TOOLS)
    thought, text, call = first.content
    assert (thought.thinking, text.text, first.stop_reason) == (DRAFT, "Wait.", "tool_use")
    assert (call.name, call.input) == ("weather", {"city": "Cork"})
    result = {"type": "tool_result", "tool_use_id": call.id, "content": "wet"}
    history = [
        QUESTION,
        {"role": "assistant", "content": first.content},
        {"role": "user", "content": [result]},
    ]
    second = ask(claude, messages=history, tools=MESSAGES_TOOLS)
    assert (second.content[0].text, second.stop_reason) == ("It rains in Cork.", "end_turn")
    count = claude.messages.count_tokens(model="tiny", messages=history, tools=MESSAGES_TOOLS)
    assert count.input_tokens == second.usage.input_tokens


def test_messages_take_a_forced_call_a_stop_sequence_and_a_begun_reply(claude):
    forced = ask(claude, tools=MESSAGES_TOOLS, tool_choice={"type": "tool", "name": "weather"})
    assert (forced.content[-1].input, forced.stop_reason) == ({"city": "Cork"}, "tool_use")
    stopped = ask(claude, stop_sequences=["Wait"])
    assert (stopped.stop_reason, stopped.stop_sequence) == ("stop_sequence", "Wait")
    begun = ask(claude, messages=[QUESTION, {"role": "assistant", "content": "It rains"}])
    assert begun.content[0].text == " in Cork."


def test_the_flags_are_in_the_fingerprint(plain, parsing):
    cards = [server.http.get("/v1/models").json()["data"][0] for server in (plain, parsing)]
    assert cards[0]["system_fingerprint"] != cards[1]["system_fingerprint"]


@pytest.mark.parametrize(
    ("body", "param"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id"),
        ({"background": True}, "background"),
        ({"max_output_tokens": -1}, "max_output_tokens"),
        ({"tools": [{"type": "web_search"}]}, "tools[0]"),
        ({"input": [{"type": "item_reference", "id": "1"}]}, "input[0]"),
        ({"input": [{"type": "function_call_output", "output": ""}]}, "input[0].call_id"),
        ({"input": [{"role": "critic", "content": "no"}]}, "input"),
        ({"text": {"format": {"type": "json_schema", "schema": {"not": {}}}}}, "text.format"),
    ],
)
def test_responses_refuse_by_name(plain, body, param):
    error = refusal(plain.http.post("/v1/responses", json={"input": "Rain?", **body}))
    assert error["param"] == param and param in error["message"]


def test_errors_of_messages_have_anthropics_shape(plain, claude):
    def error(response):
        assert response.json()["type"] == "error"
        return response.status_code, response.json()["error"]["type"]

    body = dict(model="tiny", max_tokens=1, messages=[QUESTION])
    for path, change, expected in [
        ("/v1/messages", {"max_tokens": None}, (400, "invalid_request_error")),
        ("/v1/messages", {"model": "other"}, (404, "not_found_error")),
        ("/v1/messages/batches", {}, (404, "not_found_error")),
    ]:
        assert error(plain.http.post(path, json=body | change)) == expected
    with pytest.raises(anthropic.AuthenticationError) as caught:
        claude.with_options(api_key="wrong").messages.create(**body)
    assert error(caught.value.response) == (401, "authentication_error")
    response = plain.http.post("/v1/responses", json={}, headers={"Authorization": ""})
    assert refusal(response, 401)["code"] == "invalid_api_key"


def test_a_failure_in_a_stream_raises_in_each_client(client, claude):
    # The schema ends the output after one token, and min_tokens forbids that.
    doomed = {"chat_template_kwargs": {"cue": "</think>"}, "min_tokens": 9}
    wanted = {"type": "json_schema", "schema": {"const": 1}}
    with pytest.raises(openai.APIError, match="token"):
        options = dict(model="tiny", input="?", stream=True, extra_body=doomed)
        list(client.responses.create(**options, text={"format": wanted}))
    with pytest.raises(anthropic.APIStatusError, match="token"):
        ask_for = dict(model="tiny", max_tokens=20, messages=[QUESTION], extra_body=doomed)
        list(claude.messages.create(**ask_for, output_config={"format": wanted}, stream=True))


def test_no_url_in_a_request_is_fetched(plain):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/a"
        image = {"type": "input_image", "image_url": url}
        document = {"type": "document", "source": {"type": "url", "url": url}}
        tool = {"type": "function", "name": "a", "strict": True, "parameters": {"$ref": url}}
        for path, body in [
            ("/v1/responses", dict(input=[{"role": "user", "content": [image]}])),
            ("/v1/responses", dict(input="?", tools=[tool])),
            (
                "/v1/messages",
                dict(max_tokens=1, messages=[{"role": "user", "content": [document]}]),
            ),
        ]:
            assert plain.http.post(path, json=body).status_code == 400
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


def test_a_batch_of_responses_and_messages_verifies(scripted, tmp_path):
    bodies = {
        "/v1/responses": dict(input="Rain?", tools=[{**RESPONSES_TOOLS[0], "strict": True}]),
        "/v1/messages": dict(messages=[QUESTION], tools=MESSAGES_TOOLS, max_tokens=20),
    }
    batch = Batch(scripted, tmp_path)
    results = batch.run(json.dumps(dict(custom_id=u, url=u, body=b)) for u, b in bodies.items())
    replies = {result["custom_id"]: result["response"]["body"] for result in results}
    assert replies["/v1/responses"]["output"][-1]["arguments"] == CORK
    assert replies["/v1/messages"]["stop_reason"] == "tool_use"
    assert not any(batch.problems().values())
    batch.output.write_text(batch.output.read_text().replace("Wait.", "Go on."))
    assert all(batch.problems().values())


@pytest.mark.parametrize("name", FAMILIES)
def test_each_family_finishes_a_tool_loop(scripted, name):
    """One engine has every family's tokens, and each gets an app with its own template."""
    app = App(scripted, chat_template=FAMILIES[name]._replace(opening="").template)
    call = {"id": "123456789", "function": {"name": "weather", "arguments": CORK}}
    written = [QUESTION, {"role": "assistant", "tool_calls": [call]}]
    before = app.post("/tokenize", dict(messages=[QUESTION]))["tokens"]
    after = app.post("/tokenize", dict(messages=written, add_generation_prompt=False))["tokens"]
    script = "start: " + " ".join(f"<[{token}]>" for token in after[len(before) : -1])
    path, body = "/v1/chat/completions", dict(tools=CHAT_TOOLS, messages=[QUESTION])
    reply = app.post(path, dict(body, structured_outputs={"grammar": script}))
    message = reply["choices"][0]["message"]
    (made,) = message["tool_calls"]
    assert (made["function"], message["content"]) == (call["function"], None)
    body["messages"] += [message, dict(role="tool", tool_call_id=made["id"], content="wet")]
    app.post(path, dict(body, max_tokens=1))

    # A prompt that opens a thought, which the model is pushed to close.
    format_ = app.service.chat_model.format
    closer = scripted.codec.backend.token_to_id(format_.thought.closer)
    body = dict(messages=[QUESTION], max_tokens=200, seed=1, logit_bias={closer: 6})
    if format_.may_think and name != "harmony":
        body["messages"] += [{"role": "assistant", "content": format_.thought.opener + "Hm"}]
    reply = app.post("/v1/messages", dict(body, tools=MESSAGES_TOOLS, tool_choice=ONE_CALL))
    jsonschema.validate(reply["content"][-1]["input"], SCHEMA)
