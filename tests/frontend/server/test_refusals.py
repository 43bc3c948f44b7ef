"""A bad request gets a 4xx that names its field, and the server goes on."""

import json
from unittest import mock

import httpx
import pytest
from hypothesis import given
from hypothesis import strategies as st

from samebit.frontend.protocols import bodies
from samebit.frontend.protocols.bodies import MAX_CONTAINERS, MAX_STRINGS, MAX_VALUES, parse_json
from samebit.frontend.protocols.errors import ApiError
from tests.checkpoints import VOCAB_SIZE
from tests.servers import refusal

COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
MESSAGES = [{"role": "user", "content": "hello"}]
TOOL = {"type": "function", "function": {"name": "f"}}
BAD_SCHEMA = {"type": "object", "properties": {"a": {"type": "no such type"}}}

EITHER_ROUTE = [
    ("temperature", -1),
    ("temperature", "hot"),
    ("temperature", 10**400),
    ("top_k", 1.5),
    ("n", 0),
    ("n", 10**30),
    ("n", True),
    ("seed", 2**64),
    ("max_tokens", -1),
    ("max_tokens", 2**64),
    ("min_tokens", 5000),
    ("logit_bias", {str(VOCAB_SIZE): 1}),
    ("logit_bias", {"word": 1}),
    ("stop_token_ids", [VOCAB_SIZE]),
    ("allowed_token_ids", []),
    ("stop", [""]),
    ("stop", ["a"] * 1000),
    ("prompt_logprobs", VOCAB_SIZE + 1),
    ("logprobs_mode", "cooked"),
    ("truncate_prompt_tokens", -5),
    ("response_format", {"type": "yaml"}),
    ("response_format", {"type": "json_schema"}),
    ("response_format", {"type": "json_schema", "json_schema": {"schema": BAD_SCHEMA}}),
    ("structured_outputs", {"regex": "("}),
    ("structured_outputs", {}),
    ("structured_outputs", {"regex": "a", "backend": "other"}),
    ("best_of", 3),
    ("use_beam_search", True),
    ("bad_words", [""]),
    ("priority", 5),
    ("chat_template", "{{ 1 }}"),
    ("temprature", 0),
]
COMPLETIONS_ONLY = [
    ("prompt", ""),
    ("prompt", []),
    ("prompt", [[]]),
    ("prompt", None),
    ("prompt", [VOCAB_SIZE]),
    ("prompt", [-1]),
    ("prompt", [2**70]),
    ("prompt", [1, "mixed"]),
    ("prompt", ["good", [VOCAB_SIZE]]),
    ("prompt", ["a"] * 5000),
    ("prompt", {"prompt": "a"}),
    ("logprobs", VOCAB_SIZE + 1),
    ("suffix", "end"),
]
CHAT_ONLY = [
    ("messages", []),
    ("messages", [{"content": "no role"}]),
    ("messages", [{"role": "user", "content": 5}]),
    ("messages", [{"role": "user", "content": "x" * 2000}]),
    ("messages", [{"role": "user", "content": [{"type": "text"}]}]),
    (
        "messages",
        [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}],
    ),
    ("max_completion_tokens", -1),
    ("top_logprobs", 2),
    ("tools", [{"type": "custom", "custom": {"name": "f"}}]),
    ("tools", [TOOL, TOOL]),
    ("tool_choice", "required"),
    ("tool_choice", "sometimes"),
    ("chat_template_kwargs", {"chat_template": "{{ 1 }}"}),
    ("modalities", ["text", "audio"]),
    ("reasoning_effort", "utmost"),
    ("echo", True),
]
BODIES = {COMPLETIONS: {"prompt": "hello"}, CHAT: {"messages": MESSAGES}}


@pytest.mark.parametrize(
    ("path", "name", "value"),
    [(COMPLETIONS, *case) for case in EITHER_ROUTE + COMPLETIONS_ONLY]
    + [(CHAT, *case) for case in EITHER_ROUTE + CHAT_ONLY],
    ids=lambda value: ascii(value)[:30],
)
def test_a_bad_field_is_named_before_any_stream_starts(server, path, name, value):
    body = {**BODIES[path], "stream": True, "add_special_tokens": False, name: value}
    error = refusal(server.http.post(path, content=json.dumps(body)))
    assert error["param"].startswith(name)
    assert name in error["message"]


def test_two_constraints_or_a_missing_tool_are_refused(server):
    for name, fields in [
        ("tool_choice", {"tool_choice": {"type": "function", "function": {"name": "g"}}}),
        ("tool_choice", {"tool_choice": "required", "response_format": {"type": "json_object"}}),
        (
            "tools",
            {"tool_choice": TOOL, "tools": [{"function": {"name": "f", "parameters": BAD_SCHEMA}}]},
        ),
        (
            "response_format",
            {"response_format": {"type": "json_object"}, "structured_outputs": {"regex": "a"}},
        ),
    ]:
        response = server.http.post(CHAT, json={"messages": MESSAGES, "tools": [TOOL], **fields})
        assert refusal(response)["param"] == name


@pytest.mark.parametrize("path", BODIES)
def test_harmless_neutral_and_null_fields_change_nothing(server, path):
    body = {**BODIES[path], "seed": 1, "max_tokens": 8, "ignore_eos": True}
    extras = dict(user="u", metadata={"a": "b"}, store=False, best_of=1, suffix=None, top_k=2**31)
    extras |= dict(use_beam_search=False, audio=None, stop=None, logit_bias={}, tools=None, n=None)
    extras |= dict(response_format={"type": "text"}, stream=None, logprobs=None, echo=False)
    assert server.post(path, **dict(body, max_tokens=8.0))["usage"]["completion_tokens"] == 8
    assert server.post(path, **body, **extras)["choices"] == server.post(path, **body)["choices"]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "not valid JSON"),
        (b'{"prompt": "a"', "not valid JSON"),
        (b'{"prompt": "caf\xe9"}', "UTF-8"),
        (b"[1]", "JSON object"),
        (b'{"prompt": "a", "seed": ' + b"9" * 5000 + b"}", "out of range"),
        (b'{"\\ud800": 1}', "not valid JSON"),
        (b"[" * 100_000, "nested 100,000 deep"),
        (b"[" + b"[]," * MAX_CONTAINERS + b"1]", "arrays and objects"),
        (b"[" + b'"",' * MAX_STRINGS + b'""]', "strings"),
        (b'{"prompt": [' + b"1," * MAX_VALUES + b"1]}", "token ids"),
        (b'{"temperature": NaN}', "not valid JSON"),
    ],
    ids=lambda value: ascii(value[:20]),
)
def test_a_body_that_is_not_a_json_object_is_refused_with_the_cause(server, content, cause):
    assert cause in refusal(server.http.post(COMPLETIONS, content=content))["message"]


@given(st.text('"\\[]{}a'), st.integers(1, 6), st.sampled_from([1, 2, 3, 7, 4096]))
def test_brackets_inside_strings_are_not_nesting(text, depth, block_bytes):
    value = text
    for _ in range(depth):
        value = {text: value}
    data = json.dumps(value).encode()
    with mock.patch.object(bodies, "_BLOCK_BYTES", block_bytes):
        assert parse_json(data, depth) == value
        with pytest.raises(ApiError, match=f"nested {depth} deep"):
            parse_json(data, depth - 1)


def test_unknown_models_routes_and_tasks_say_what_there_is(server):
    error = refusal(server.http.post(COMPLETIONS, json={"prompt": "a", "model": "other"}), 404)
    assert (error["code"], "'tiny'" in error["message"]) == ("model_not_found", True)
    refusal(server.http.post("/v1/audio/speech", json={}), 404)
    wrong_method = server.http.get(COMPLETIONS)
    refusal(wrong_method, 405)
    assert wrong_method.headers["allow"] == "POST"
    assert "generate" in refusal(server.http.post("/classify", json={"input": "a"}))["message"]
    assert refusal(server.http.post("/detokenize", json={"tokens": [-1]}))["param"] == "tokens"


def test_a_request_that_fails_after_it_starts_fails_alone(server):
    body = {"prompt": "a", "structured_outputs": {"choice": ["b"]}, "allowed_token_ids": [5]}
    assert refusal(server.http.post(COMPLETIONS, json=body), 422)["code"] == "request_failed"
    assert server.stream(COMPLETIONS, **body)[-1]["error"]["code"] == "request_failed"
    assert server.post(COMPLETIONS, prompt="a")["choices"]


def test_user_text_reaches_neither_the_log_nor_the_metrics_unescaped(server):
    secret = "a secret prompt"
    server.post(COMPLETIONS, prompt=secret, max_tokens=1)
    refusal(server.http.post(COMPLETIONS, json={"prompt": secret, "x\nINFO forged\x1b[2J": 1}))
    refusal(server.http.post(COMPLETIONS, json={"prompt": "a", "model": secret}), 404)
    refusal(server.http.get(httpx.URL("/x%0AINFO%20forged")), 404)
    assert "'x\\nINFO forged\\x1b[2J'" in server.log
    for text in (server.log, server.http.get("/metrics").text):
        assert secret not in text and "\nINFO forged" not in text and "\x1b" not in text
