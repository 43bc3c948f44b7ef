"""Keys, limits, metrics, and what happens when a client or the engine goes away."""

import asyncio
import http.client
import itertools
import json
import logging
import shutil
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import psutil
import pytest

import samebit
from samebit.frontend.server.metrics import log_throughput
from tests.processes import wait_until
from tests.programs import SAMEBIT, run
from tests.servers import Server, read_events, refusal

PATH = "/v1/completions"
# Long enough that it is still running when a test acts, whatever the machine.
ENDLESS = dict(prompt="go", max_tokens=60_000, ignore_eos=True)
AGENT_BODIES = {
    "/v1/responses": dict(input="a"),
    "/v1/messages": dict(max_tokens=1, messages=[{"role": "user", "content": "a"}]),
}
TEMPLATE = "{{ greeting }}{{ messages[0].content }}{{ messages[0][key][key] if key }}"


@pytest.fixture(scope="module")
def long_model(tiny):
    return tiny(max_position_embeddings=65536)


@pytest.fixture(scope="module")
def guarded(long_model, tmp_path_factory):
    template = tmp_path_factory.mktemp("template") / "chat.jinja"
    template.write_text(TEMPLATE)
    flags = ["--api-key", "first", "second", "--admin-key=none", "--chat-template", str(template)]
    flags += ["--max-body-bytes=4000", "--max-json-depth=8", "--max-prompts-per-request=3"]
    flags += ["--max-num-seqs=4", "--max-waiting-requests=2", "--max-logprobs=30"]
    with Server(long_model, *flags, key="second") as server:
        yield server


def test_the_key_guards_every_route_but_the_probes(guarded):
    paths = guarded.http.get("/openapi.json").json()["paths"]
    probes = ("/health", "/ready")
    routes = [(method, path) for path in paths for method in paths[path] if path not in probes]
    assert len(routes) > 15
    with httpx.Client(base_url=guarded.url, trust_env=False) as stranger:
        for method, path in [*routes, ("get", "/openapi.json"), ("get", "/health/")]:
            for header in (b"", b"Bearer", b"Bearer firs", b"Basic first", b"Bearer \xe9"):
                response = stranger.request(method, path, headers={"Authorization": header})
                if path.startswith("/v1/messages"):  # whose errors have Anthropic's shape
                    assert (response.status_code, response.json()["type"]) == (401, "error")
                else:
                    refusal(response, 401)
                assert response.json()["error"]["type"] == "authentication_error"
        assert [stranger.get(path).status_code for path in probes] == [200, 200]
        assert stranger.get("/version", headers={"Authorization": "bearer first"}).json() == {
            "version": samebit.__version__
        }


def test_it_listens_on_loopback_alone(server):
    connections = psutil.Process(server.process.pid).net_connections()
    assert {c.laddr.ip for c in connections if c.status == psutil.CONN_LISTEN} == {"127.0.0.1"}


def test_models_and_the_tokenizer_are_described(server, llm):
    with server.client() as client:
        models = client.models.list().data
    assert [(model.id, model.max_model_len) for model in models] == [
        ("tiny", 1024),
        ("alias", 1024),
    ]
    info = server.http.get("/tokenizer_info").json()
    assert (info["eos_token"], info["chat_template"]) == ("</s>", llm.tokenizer.chat_template)
    tokens = server.post("/tokenize", prompt="the sea", return_token_strs=True)
    assert tokens["tokens"] == llm.tokenizer.encode("the sea")
    assert tokens["token_strs"] == ["<s>", *llm.tokenizer.tokenize("the sea")]
    bare = server.post("/tokenize", prompt="the sea", add_special_tokens=False)["tokens"]
    assert server.post("/detokenize", tokens=bare)["prompt"] == "the sea"


def test_the_given_template_is_used_in_a_sandbox_and_user_text_stays_text(guarded):
    body = {"messages": [{"role": "user", "content": "{{ 7 * 7 }}"}], "max_tokens": 1}
    reply = guarded.post(
        "/v1/chat/completions",
        **body,
        return_token_ids=True,
        chat_template_kwargs={"greeting": "hi "},
    )
    assert (
        guarded.post("/detokenize", tokens=reply["prompt_token_ids"])["prompt"] == "hi {{ 7 * 7 }}"
    )
    body["chat_template_kwargs"] = {"key": "__class__"}
    assert "unsafe" in refusal(guarded.http.post("/v1/chat/completions", json=body))["message"]


def test_a_template_that_cannot_be_parsed_stops_the_start(tiny):
    command = [*SAMEBIT, "serve", tiny(), "--port=0", "--chat-template=a\n{% if %}"]
    assert "--chat-template line 2" in run(*command, status=2, timeout=120).stderr


def test_limits_refuse_with_the_flag_that_raises_them(guarded):
    def post(**request):
        return guarded.http.post(PATH, **request)

    body = json.dumps({"prompt": "a", "user": "x" * 4000}).encode()
    assert "--max-body-bytes" in refusal(post(content=body), 413)["message"]
    refusal(post(content=iter([body[:3000], body[3000:]])), 413)
    for path in AGENT_BODIES:
        response = guarded.http.post(path, content=body)
        assert response.status_code == 413
        assert "--max-body-bytes" in response.json()["error"]["message"]
    deep = {"prompt": "a", "metadata": [[[[[[[[]]]]]]]]}
    assert "--max-json-depth" in refusal(post(json=deep))["message"]
    assert "--max-prompts-per-request" in refusal(post(json={"prompt": ["a"] * 4}))["message"]
    logits = dict(prompt=["a"] * 3, n=2, max_tokens=60_000, logprobs=30)
    assert "--max-array-bytes" in refusal(post(json=logits))["message"]
    assert len(guarded.post(PATH, prompt=["a"] * 3, metadata=[[[[[[[]]]]]]])["choices"]) == 3


def test_a_prompts_logprobs_count_once_for_each_choice_that_repeats_them(server):
    body = dict(prompt="x" * 1000, n=100, echo=True, logprobs=300, max_tokens=0)
    assert "--max-array-bytes" in refusal(server.http.post(PATH, json=body))["message"]


def test_a_full_queue_answers_429_until_there_is_room(guarded):
    with guarded.send_unread(PATH, **ENDLESS, n=6):
        wait_until(lambda: guarded.metric("num_requests_waiting") == 2)
        assert refusal(guarded.http.get("/ready"), 503)["code"] == "queue_full"
        for path, body in [
            (PATH, {"prompt": "a"}),
            (PATH, {"prompt": "a", "stream": True}),
            ("/v1/embeddings", {"input": "a"}),
        ]:
            response = guarded.http.post(path, json=body)
            assert refusal(response, 429)["type"] == "rate_limit_error"
            assert int(response.headers["retry-after"]) > 0
        for path, body in AGENT_BODIES.items():
            response = guarded.http.post(path, json=body | {"stream": True})
            assert response.status_code == 429
            assert response.json()["error"]["type"] == "rate_limit_error"
            assert ("type" in response.json()) == (path == "/v1/messages")
    wait_until(guarded.is_idle)
    assert guarded.post(PATH, prompt="a")["choices"]


def test_a_request_that_no_empty_queue_could_hold_is_not_told_to_retry(guarded):
    response = guarded.http.post(PATH, json={"prompt": ["a"] * 3, "n": 100})
    assert "max_waiting_requests" in refusal(response)["message"].replace("-", "_")


def test_texts_that_do_not_all_fit_the_queue_are_refused_before_they_are_read(guarded):
    unreadable = [[5], [5], [10**6]]
    assert "vocabulary" in guarded.http.post("/pooling", json={"input": unreadable}).text
    with guarded.send_unread(PATH, **ENDLESS, n=4):
        wait_until(lambda: guarded.metric("num_requests_running") == 4)
        refusal(guarded.http.post("/pooling", json={"input": unreadable}), 429)
    wait_until(guarded.is_idle)


def test_a_body_that_never_ends_is_given_up_and_does_not_hold_up_draining(tiny):
    with (
        Server(tiny(), "--max-body-seconds=2") as server,
        socket.create_connection(("127.0.0.1", httpx.URL(server.url).port), 60) as connection,
    ):
        head = f"POST {PATH} HTTP/1.1\r\nHost: localhost\r\nContent-Length: 99\r\n"
        connection.sendall(f"{head}Expect: 100-continue\r\n\r\n{{".encode())
        assert b"100 Continue" in connection.recv(25)  # so the request is open
        server.process.send_signal(signal.SIGTERM)
        with connection.makefile("rb") as reply:
            said = reply.read()
        assert said.startswith(b"HTTP/1.1 408") and b"--max-body-seconds" in said
        assert server.process.wait(30) == 0


@pytest.mark.parametrize("stream", [False, True])
def test_a_dropped_connection_stops_all_of_its_work(guarded, stream):
    finished = guarded.metric("request_success_total")
    with guarded.send_unread(PATH, **dict(ENDLESS, prompt=["a", "b"]), n=2, stream=stream):
        wait_until(lambda: guarded.metric("num_requests_running") == 4)
        assert guarded.metric("kv_cache_usage_perc") > 0
    wait_until(guarded.is_idle, timeout=10)
    assert guarded.metric("kv_cache_usage_perc") == 0
    assert guarded.metric("request_success_total") == finished
    assert "Traceback" not in guarded.log


def test_a_reader_that_takes_nothing_loses_nothing_and_blocks_nobody(server):
    # The logprobs make the stream larger than any socket's buffers.
    body = dict(prompt="go", max_tokens=500, ignore_eos=True, seed=1, logprobs=300, n=2)
    generated = server.metric("generation_tokens_total")
    with server.send_unread(PATH, **body, stream=True) as connection:
        wait_until(lambda: server.metric("generation_tokens_total") == generated + 1000)
        expected = server.post(PATH, **dict(body, logprobs=0))["choices"]
        response = http.client.HTTPResponse(connection)
        response.begin()
        data = response.read()
    pieces = [chunk["choices"][0] for chunk in read_events(httpx.Response(200, content=data))]
    assert len(data) > 6 << 20
    for choice in expected:
        own = [piece for piece in pieces if piece["index"] == choice["index"]]
        logprobs = [value for piece in own for value in piece["logprobs"]["token_logprobs"]]
        assert "".join(piece["text"] for piece in own) == choice["text"]
        assert logprobs == choice["logprobs"]["token_logprobs"]


def test_other_requests_are_answered_while_a_huge_prompt_is_tokenized(server):
    with ThreadPoolExecutor(1) as pool:
        huge = pool.submit(server.post, "/tokenize", prompt="the sea is wide " * 100_000)
        answered = 0
        while not huge.done():
            answered += len(server.post(PATH, prompt="a", max_tokens=1)["choices"])
    assert huge.result()["count"] > 500_000
    assert answered > 10


@pytest.mark.parametrize("stream", [False, True])
def test_metrics_count_tokens_and_time_them(server, stream):
    growth = {
        "prompt_tokens_total": 5,
        "generation_tokens_total": 12,
        "request_success_total": 1,
        "http_requests_total": 1,
        "time_to_first_token_seconds_count": 1,
        "inter_token_latency_seconds_count": 11,
        "e2e_request_latency_seconds_count": 1,
        "request_queue_time_seconds_count": 1,
        "request_prefill_time_seconds_count": 1,
        "request_decode_time_seconds_count": 1,
        "request_time_per_output_token_seconds_count": 1,
        "request_prompt_tokens_sum": 5,
        "request_generation_tokens_sum": 12,
        "request_max_num_generation_tokens_sum": 12,
        "num_preemptions_total": 0,
        "prefix_cache_hits_total": 0,
    }
    before = {name: server.metric(name) for name in growth}
    send = server.stream if stream else server.post
    send(PATH, prompt=[5, 6, 7, 8, 9], max_tokens=12, ignore_eos=True)
    assert {name: server.metric(name) - before[name] for name in growth} == growth
    phases = [f"request_{phase}_time_seconds_sum" for phase in ("queue", "prefill", "decode")]
    seconds = [server.metric(name) for name in phases]
    assert min(seconds) > 0 and sum(seconds) < server.metric("e2e_request_latency_seconds_sum")
    assert server.metric("time_to_first_token_seconds_sum") > sum(seconds[:2])


def test_an_operator_chooses_the_metrics_prefix_and_a_log_of_requests_without_their_text(tiny):
    flags = "--metrics-prefix=vllm", "--enable-log-requests", "--uvicorn-log-level=info"
    with Server(tiny(), *flags, "--disable-access-log-for-endpoints=/health, /metrics") as server:
        reply = server.post(PATH, prompt="a secret", max_tokens=3, ignore_eos=True)
        metrics, log = server.http.get("/metrics?a=b").text, server.log
    assert 'vllm:request_success_total{finished_reason="length",model_name=' in metrics
    assert "samebit:" not in metrics
    assert f"begins with {reply['usage']['prompt_tokens']} prompt tokens" in log
    assert "finished after 3 output tokens" in log and "secret" not in log
    assert f'"POST {PATH} ' in log and '"GET /metrics' not in log


def test_the_access_log_can_be_turned_off_at_any_level(tiny):
    with Server(tiny(), "--uvicorn-log-level=info", "--disable-uvicorn-access-log") as server:
        server.post(PATH, prompt="a", max_tokens=1)
        assert "Started server process" in server.log and '"POST' not in server.log


@pytest.mark.parametrize(
    ("flag", "words"),
    [
        ("--enable-log-outputs", "--record"),
        ("--log-error-stack", "logged with its stack"),
        ("--metrics-prefix=a b", "letters, digits and underscores"),
    ],
)
def test_a_flag_for_logs_or_metrics_that_cannot_be_followed_is_refused(flag, words):
    assert words in run(*SAMEBIT, "serve", "m", flag, status=2).stderr


def test_throughput_is_logged_only_while_busy(tiny, caplog):
    async def idle_then_busy():
        async with samebit.AsyncLLM(tiny(), num_threads=1) as engine:
            caplog.clear()
            reporter = asyncio.create_task(log_throughput(engine, interval=0.01))
            await asyncio.sleep(0.1)
            assert not caplog.messages
            while not caplog.messages:
                async for _ in engine.generate("a", samebit.SamplingParams()):
                    pass
            reporter.cancel()

    with caplog.at_level(logging.INFO, "samebit.frontend.server"):
        asyncio.run(idle_then_busy())
    assert "output tokens/s" in caplog.messages[0]


def scored_tokens(chunks):
    for (choice,) in (chunk["choices"] for chunk in chunks):
        yield from zip(choice["token_ids"], choice["logprobs"]["token_logprobs"], strict=True)


SCORED = dict(ENDLESS, seed=5, logprobs=0, return_token_ids=True)


def test_a_stream_survives_a_killed_core_and_health_reports_a_lost_one(long_model, tmp_path):
    model = shutil.copytree(long_model, tmp_path / "model")
    with Server(str(model)) as server:
        with server.http.stream("POST", PATH, json={**SCORED, "stream": True}) as response:
            tokens = scored_tokens(read_events(response))
            first = next(tokens)
            server.core().kill()
            wait_until(lambda: server.http.get("/ready").status_code == 503)
            assert server.http.get("/health").status_code == 200
            wait_until(lambda: server.metric("engine_restarts_total"))
            count = int(server.metric("generation_tokens_total")) + 50
            streamed = [first, *itertools.islice(tokens, count - 1)]
        calm = server.post(PATH, **dict(SCORED, max_tokens=count))
        assert streamed == list(scored_tokens([calm]))
        assert server.metric("engine_restarts_total") == 1
        assert server.http.get("/health").status_code == 200

        Path(model, "model.safetensors").unlink()
        with server.http.stream("POST", PATH, json={**ENDLESS, "stream": True}) as response:
            server.core().kill()
            assert list(read_events(response))[-1]["error"]["code"] == "engine_dead"
        assert "safetensors" in refusal(server.http.get("/health"), 503)["message"]
        refusal(server.http.post(PATH, json={"prompt": "a"}), 503)
        refusal(server.http.get("/ready"), 503)
        assert server.metric("engine_alive") == 0


def test_a_server_of_two_replicas_counts_both_and_streams_on_when_one_is_killed(long_model):
    with Server(long_model, "-dp", "2") as server:
        assert server.metric("replicas_ready") == 2
        calm = server.post(PATH, **dict(SCORED, max_tokens=200, n=2))
        assert server.metric("generation_tokens_total") == 400
        cores = psutil.Process(server.process.pid).children()
        cores[0].suspend()  # so that its choice is still open when it is killed
        body = dict(SCORED, max_tokens=200, n=2, stream=True)
        with server.http.stream("POST", PATH, json=body) as response:
            events = read_events(response)
            chunks = [next(events)]
            cores[0].kill()
            chunks += events
        for choice in calm["choices"]:
            own = [each for each in chunks if each["choices"][0]["index"] == choice["index"]]
            assert list(scored_tokens(own)) == list(scored_tokens([{"choices": [choice]}]))
        assert (len(cores), server.metric("engine_restarts_total")) == (2, 1)


def test_sigterm_lets_open_requests_finish_and_leaves_nothing(long_model):
    with Server(long_model) as server:
        core, port = server.core(), httpx.URL(server.url).port
        core.suspend()  # holds the request open until the server has begun to drain
        body = dict(SCORED, max_tokens=100, stream=True)
        with server.http.stream("POST", PATH, json=body) as response:
            server.process.send_signal(signal.SIGTERM)
            wait_until(lambda: not is_listening(port))
            assert server.process.poll() is None
            core.resume()
            assert len(list(scored_tokens(read_events(response)))) == 100
        assert server.process.wait(30) == 0
        assert not core.is_running() and "shutting down; 1 open requests" in server.log


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def test_draining_ends_at_the_timeout_in_one_process_mode_too(long_model):
    environment = {"ENGINE_MULTIPROCESSING": "0", "SAMEBIT_API_KEY": "k"}
    flags = "--shutdown-timeout=0", "--max-logprobs=100"
    with Server(long_model, *flags, key="k", environment=environment) as server:
        refusal(server.http.get("/version", headers={"Authorization": "Bearer other"}), 401)
        with (
            server.send_unread(PATH, **ENDLESS) as connection,
            server.send_unread(PATH, **ENDLESS, logprobs=100, stream=True),
            server.http.stream("POST", PATH, json={**ENDLESS, "stream": True}) as stream,
        ):
            wait_until(lambda: server.metric("num_requests_running") == 3)
            server.process.send_signal(signal.SIGTERM)
            assert list(read_events(stream))[-1]["error"]["code"] == "server_stopping"
            assert connection.recv(12) == b"HTTP/1.1 503"
            assert server.process.wait(30) == 0
        assert "Traceback" not in server.log


@pytest.mark.parametrize(
    ("flag", "cause"),
    [
        ("--port={port}", "cannot listen"),
        ("--api-key=", "empty"),
        ("--chat-template=a.j2", "neither"),
    ],
)
def test_a_bad_flag_is_reported_before_the_model_is_looked_for(server, tmp_path, flag, cause):
    command = [*SAMEBIT, "serve", str(tmp_path), flag.format(port=httpx.URL(server.url).port)]
    result = run(*command, status=2)
    assert cause in result.stderr and "Traceback" not in result.stderr
