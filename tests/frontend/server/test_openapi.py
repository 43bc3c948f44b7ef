"""Schemathesis, on our own description and against our own server."""

import sys

import pytest

from tests.programs import run
from tests.servers import Server

CHECKS = "not_a_server_error,content_type_conformance,response_schema_conformance"

# Random values seldom make a valid request, so half are thinned out to get past the checks.
HOOKS = """
import schemathesis

@schemathesis.hook
def before_call(context, case, kwargs):
    body = case.body
    if isinstance(body, dict) and len(repr(body)) % 2:
        kept = {"prompt", "messages", "input", "query", "queries", "documents", "tokens"}
        kept |= {"max_tokens"} if case.path == "/v1/messages" else set()
        kept |= set(list(body)[len(repr(body)) % 7 :: 7])
        case.body = {name: body[name] for name in body if name in kept and name != "model"}
"""


def fuzz(server, folder, *options):
    (folder / "hooks.py").write_text(HOOKS)
    (folder / "schemathesis.toml").write_text('hooks = "hooks"\n')
    command = [sys.executable, "-m", "schemathesis.cli", "run", f"{server.url}/openapi.json"]
    command += ["--seed=1", f"--checks={CHECKS}", "--suppress-health-check=all", *options]
    answered = server.metric("e2e_request_latency_seconds_count")
    run(*command, cwd=folder)
    assert server.metric("e2e_request_latency_seconds_count") > answered
    assert "unexpected" not in server.log and "Traceback" not in server.log


def test_a_short_run_finds_no_500_and_no_reply_outside_the_description(server, tmp_path):
    fuzz(server, tmp_path, "--phases=fuzzing", "--max-examples=12")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "options"),
    [("llama", {}), ("bert", {"head": "ForSequenceClassification", "num_labels": 1})],
)
def test_a_long_run_finds_none_either(tiny, tmp_path, family, options):
    with Server(tiny(family, **options), "--max-model-len=128", "--max-n=8") as server:
        fuzz(server, tmp_path, "--phases=coverage,fuzzing", "--max-examples=100")
