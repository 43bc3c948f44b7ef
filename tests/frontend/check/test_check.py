import json
import math
import os
import re
import socket
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from samebit import LLM, EngineArgs
from samebit.frontend.check.engine import check_model
from tests.checkpoints import MINILM, SMOL
from tests.servers import Server


def table(out):
    """By condition: results compared, results that differ, and the evidence."""
    rows = re.findall(r"^(.*?) {2,}(\d+|-) +(\d+|-)  (.*)", out, re.MULTILINE)
    return {condition: tuple(rest) for condition, *rest in rows}


GENERATION = {"in one batch", "other order and company", "prefix cache hits", "preemption"}
GENERATION |= {"prefilled, not decoded", "chunked prefill, other block size", "speculation"}
POOLING = {"in one batch", "other order and company", "two prompts a step"}
MACHINE = {"the other process mode", "tensor-parallel size 2", "thread count 1", "thread count 3"}


@pytest.mark.parametrize(
    ("model", "conditions"),
    [
        (lambda tiny: tiny(dtype="bfloat16"), GENERATION),
        (lambda tiny: tiny("bert", head="ForSequenceClassification"), POOLING),
        pytest.param(lambda tiny: SMOL, GENERATION, marks=pytest.mark.slow),
        pytest.param(lambda tiny: MINILM, POOLING, marks=pytest.mark.slow),
    ],
    ids=["decoder", "classifier", "SmolLM2", "MiniLM"],
)
def test_every_condition_arises_and_no_result_differs(samebit, tiny, model, conditions):
    folder, environment = model(tiny), dict(os.environ)
    status, out, _ = samebit("check", folder, "--device", "cpu", "--num-threads", 1)
    rows = table(out)
    assert {name for name in rows if "instruction set" not in name} == conditions | MACHINE
    assert {row[:2] for row in rows.values()} == {("8", "0")}, out
    assert (status, dict(os.environ)) == (0, environment)


def test_one_bit_that_depends_on_the_batch_is_counted(tiny, monkeypatch):
    monkeypatch.setenv("ENGINE_MULTIPROCESSING", "0")
    honest = LLM.generate

    def generate(llm, prompts, *args, **kwargs):
        outputs = honest(llm, prompts, *args, **kwargs)
        if len(prompts) > 1:
            entry = [*outputs[-1].outputs[0].logprobs[5].values()][-1]
            entry.logprob = math.nextafter(entry.logprob, 0)
        return outputs

    monkeypatch.setattr(LLM, "generate", generate)
    rows = check_model(EngineArgs(tiny(), num_threads=1))
    assert [next(rows).differing, next(rows).differing] == [1, 2]
    rows.close()


def test_a_condition_that_did_not_arise_is_not_counted_as_a_pass(tiny, monkeypatch):
    monkeypatch.setenv("ENGINE_MULTIPROCESSING", "0")
    rows = check_model(EngineArgs(tiny(), num_threads=1, enable_prefix_caching=False))
    row = next(row for row in rows if row.condition == "prefix cache hits")
    rows.close()
    assert (row.compared, row.evidence) == (0, "not tested: the condition did not arise")


@pytest.fixture(autouse=True)
def no_proxy(monkeypatch):
    monkeypatch.setenv("no_proxy", "*")


class Mock(BaseHTTPRequestHandler):
    """Asks `server.respond(path, body, load)`, where the load counts the open requests."""

    def do_POST(self):
        server = self.server
        body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "{}")
        server.keys.append(self.headers["Authorization"])
        server.open.add(self)
        time.sleep(0.01)
        load = len(server.open)
        server.open.remove(self)
        status, reply = server.respond(self.path, body, load)
        self.send_response(status)
        self.send_header("Location", "/moved")
        self.end_headers()
        self.wfile.write(reply if isinstance(reply, bytes) else json.dumps(reply).encode())

    do_GET = do_POST

    def log_message(self, *args):
        pass


@contextmanager
def mock(respond):
    class Listener(ThreadingHTTPServer):
        request_queue_size = 64

    with Listener(("127.0.0.1", 0), Mock) as server:
        server.respond, server.open, server.keys = respond, set(), []
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", server.keys
        finally:
            server.shutdown()


def completions(text=lambda load: "same", logprob=lambda load: -0.5):
    def respond(path, body, load):
        if path == "/v1/models":
            return 200, {"data": [{"id": "the-model"}]}
        assert (path, body["model"]) == ("/v1/completions", "the-model")
        scores = {"token_logprobs": [logprob(load)]}
        return 200, {"choices": [{"text": body["prompt"] + text(load), "logprobs": scores}]}

    return respond


@pytest.mark.parametrize("path", ["", "/v1/", "/v1/chat/completions"])
def test_a_reproducible_server_passes(samebit, path):
    with mock(completions()) as (url, keys):
        status, out, _ = samebit("check", "--url", url + path, "--api-key", "k")
    assert status == 0 and out.endswith("0 of 80 results differ.\n")
    assert keys == ["Bearer k"] * 97


def test_samebits_own_server_passes(samebit, tiny):
    with Server(tiny()) as server:
        status, out, _ = samebit("check", "--url", server.url)
    assert status == 0 and out.endswith("0 of 80 results differ.\n")
    assert "0 in logprobs only" in table(out)["seeded, under load"][2]


@pytest.mark.parametrize(
    ("respond", "finding"),
    [
        (completions(text=str), r"[1-9]\d* in text, 0 in logprobs only"),
        (completions(logprob=lambda load: -0.5 - load * 1e-15), r"0 in text, [1-9]\d* in logprobs"),
    ],
)
def test_a_server_that_changes_under_load_is_found_out(samebit, respond, finding):
    with mock(respond) as (url, keys):
        status, out, _ = samebit("check", "--url", url)
    rows = table(out)
    assert (status, rows["greedy, alone again"][:2], set(keys)) == (1, ("8", "0"), {None})
    assert re.match(finding, rows["greedy, under load"][2])


def test_a_server_with_only_chat_and_no_logprobs_is_compared_by_text(samebit):
    def respond(path, body, load):
        if path != "/v1/chat/completions" or "logprobs" in body:
            return 400, {}
        return 200, {"choices": [{"message": body["messages"][0], "logprobs": None}]}

    with mock(respond) as (url, _):
        status, out, _ = samebit("check", "named", "--url", url)
    assert status == 0 and "text only" in table(out)["seeded, under load"][2]


@pytest.mark.parametrize(
    ("status", "reply", "cause"),
    [
        (401, {}, "--api-key"),
        (500, b"out of\nmemory", "out of"),
        (302, {}, "answered 302"),
        (200, b"<html>", "did not answer with JSON"),
        (200, {"data": [{"id": "a"}, {"id": "b"}]}, "name the MODEL"),
        (200, {"data": [{"id": "a"}]}, "OpenAI's shape"),
    ],
)
def test_a_server_that_cannot_be_checked_gets_the_cause(samebit, status, reply, cause):
    with mock(lambda *request: (status, reply)) as (url, keys):
        exit_status, out, err = samebit("check", "--url", url)
    assert (exit_status, out, err.count("\n")) == (2, "", 1) and cause in err
    assert len(keys) <= 2


def test_an_address_without_a_server_gets_the_cause(samebit):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unused.getsockname()[1]}"
        assert "Connection refused" in samebit("check", "--url", f"http://{address}")[2]
        assert "--url must look like" in samebit("check", "--url", address)[2]
