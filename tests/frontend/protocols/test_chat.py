import asyncio
import json
import re

import jsonschema
import openai
import pytest

from samebit import SamplingParams
from tests.checkpoints import BOS

PATH = "/v1/chat/completions"
MESSAGES = [{"role": "user", "content": "is it raining"}]
SCHEMA = {
    "type": "object",
    "$defs": {"City": {"enum": ["Oslo", "Zürich"]}},
    "properties": {"city": {"$ref": "#/$defs/City"}, "metric": {"type": "boolean"}},
    "required": ["city", "metric"],
    "additionalProperties": False,
}
TOOLS = [
    {"type": "function", "function": {"parameters": SCHEMA, "name": "weather", "strict": True}},
    {"function": {"name": "time", "strict": True}, "type": "function"},
]
CALL = '{"name": "weather", "arguments": {"city": "Oslo", "metric": true}}'


@pytest.fixture(scope="module")
def client(server):
    with server.client() as client:
        yield client


def whole_and_streamed(client, **options):
    """The choices of a reply, after checking that the client's own joining gives the same."""
    request = dict(model="tiny", messages=MESSAGES, seed=3, max_completion_tokens=300) | options
    whole = client.chat.completions.create(**request).choices
    state = openai.lib.streaming.chat.ChatCompletionStreamState()
    for chunk in client.chat.completions.create(**request, stream=True):
        state.handle_chunk(chunk)

    def essence(choice):
        calls = [(c.type, c.function.name, c.function.arguments) for c in tool_calls(choice)]
        message = choice.message
        return message.role, message.content or "", calls, choice.finish_reason, choice.logprobs

    streamed = state.current_completion_snapshot.choices
    assert list(map(essence, streamed)) == list(map(essence, whole))
    for choices in (whole, streamed):
        ids = [call.id for choice in choices for call in tool_calls(choice)]
        assert all(ids) and len(set(ids)) == len(ids)
    return whole


def tool_calls(choice):
    return choice.message.tool_calls or []


def test_chat_gives_the_bits_of_the_offline_engine(client, llm):
    params = SamplingParams(n=2, seed=3, max_tokens=20, logprobs=3)
    (offline,) = llm.chat(MESSAGES, params, use_tqdm=False)
    choices = whole_and_streamed(
        client, n=2, max_completion_tokens=20, logprobs=True, top_logprobs=3
    )
    for choice, expected in zip(choices, offline.outputs, strict=True):
        assert choice.message.content == expected.text
        rows = zip(choice.logprobs.content, expected.token_ids, expected.logprobs, strict=True)
        for entry, token_id, position in rows:
            best = sorted((other.logprob for other in position.values()), reverse=True)[:3]
            assert entry.logprob == position[token_id].logprob
            assert [top.logprob for top in entry.top_logprobs] == best


def test_the_async_client_streams_with_usage(server):
    async def chunks():
        async with server.client(openai.AsyncOpenAI) as client:
            stream = await client.chat.completions.create(
                model="alias",
                messages=MESSAGES,
                max_tokens=9,
                stream=True,
                stream_options={"include_usage": True},
                extra_body={"ignore_eos": True},
            )
            return [chunk async for chunk in stream]

    first, *middle, last = asyncio.run(chunks())
    assert first.choices[0].delta.role == "assistant"
    assert middle[-1].choices[0].finish_reason == "length"
    assert (last.choices, last.usage.completion_tokens) == ([], 9)


def test_with_no_limit_a_chat_runs_to_the_end_of_the_context(server):
    messages = [{"role": "user", "content": "x" * 950}]
    assert server.post(PATH, messages=messages, ignore_eos=True)["usage"]["total_tokens"] == 1024


def test_every_route_writes_the_same_prompt_with_one_bos(server, llm):
    history = [
        {"role": "user", "content": [{"type": "text", "text": "is it raining"}]},
        {"role": "assistant", "content": "", "refusal": None, "tool_calls": [
            {"id": "1", "type": "function", "function": {"name": "time", "arguments": "{}"}}
        ]},
        {"role": "tool", "tool_call_id": "1", "content": "noon"},
    ]  # fmt: skip
    body = dict(messages=history, tools=TOOLS)
    ids = server.post(PATH, **body, max_tokens=1, return_token_ids=True)["prompt_token_ids"]
    (offline,) = llm.chat(history, SamplingParams(max_tokens=1), tools=TOOLS, use_tqdm=False)
    assert ids == server.post("/tokenize", **body)["tokens"] == offline.prompt_token_ids
    assert ids.count(BOS) == 1
    text = server.post("/detokenize", tokens=ids)["prompt"]
    assert json.dumps(TOOLS, ensure_ascii=False) in text
    assert text.endswith("<|tool|>noon</s><|assistant|>")


@pytest.mark.parametrize(
    ("text", "content", "num_calls"),
    [
        (f"Wait.\n<tool_call>\n{CALL}\n</tool_call>\n<tool_call>{CALL}</tool_call>", "Wait.", 2),
        (CALL.replace("arguments", "parameters"), None, 1),
    ],
)
def test_calls_that_the_model_writes_come_back_as_tool_calls(client, text, content, num_calls):
    options = dict(tools=TOOLS, n=2, extra_body={"structured_outputs": {"choice": [text]}})
    for choice in whole_and_streamed(client, **options):
        assert (choice.message.content, choice.finish_reason) == (content, "tool_calls")
        calls = [(c.function.name, json.loads(c.function.arguments)) for c in tool_calls(choice)]
        assert calls == [("weather", {"city": "Oslo", "metric": True})] * num_calls
    choice, _ = whole_and_streamed(client, **options, tool_choice="none")
    assert (choice.message.content, choice.message.tool_calls) == (text, None)


def test_a_named_tool_is_called_with_arguments_that_fit(client):
    named = {"type": "function", "function": {"name": "weather"}}
    for choice in whole_and_streamed(client, tools=TOOLS, tool_choice=named, n=4):
        (call,) = tool_calls(choice)
        assert (call.function.name, choice.finish_reason) == ("weather", "stop")
        jsonschema.validate(json.loads(call.function.arguments), SCHEMA)


def test_a_required_call_is_to_one_of_the_tools(client):
    choices = whole_and_streamed(
        client, tools=TOOLS, tool_choice="required", parallel_tool_calls=False, n=12, temperature=5
    )
    schemas = {"weather": SCHEMA, "time": {"const": {}}}
    for choice in choices:
        (call,) = tool_calls(choice)
        assert (choice.message.content, choice.finish_reason) == (None, "tool_calls")
        jsonschema.validate(json.loads(call.function.arguments), schemas[call.function.name])
    assert {tool_calls(choice)[0].function.name for choice in choices} == set(schemas)


def test_response_format_and_structured_outputs_constrain_the_text(client, server):
    wanted = {"type": "json_schema", "json_schema": {"name": "place", "schema": SCHEMA}}
    for choice in whole_and_streamed(client, response_format=wanted, n=4):
        jsonschema.validate(json.loads(choice.message.content), SCHEMA)
    (choice,) = whole_and_streamed(client, response_format={"type": "json_object"})
    assert choice.message.content.lstrip().startswith("{")
    reply = server.post("/v1/completions", prompt="a", structured_outputs={"regex": "[0-9]{3}-x"})
    assert re.fullmatch("[0-9]{3}-x", reply["choices"][0]["text"])


def test_a_developer_message_is_a_system_message_to_a_template_that_lacks_the_role(server):
    developer, system = (
        server.post("/tokenize", messages=[{"role": role, "content": "be brief"}, *MESSAGES])
        for role in ("developer", "system")
    )
    assert developer == system
