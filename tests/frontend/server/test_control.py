"""The routes that stop the engine or change its weights."""

import json
import re
from concurrent.futures import ThreadPoolExecutor

from tests.engines import generate, sampled, start
from tests.processes import wait_until
from tests.servers import Server, refusal

BODY = dict(prompt="the rain", seed=1, max_tokens=8, temperature=1, ignore_eos=True)


def text(server):
    return server.post("/v1/completions", **BODY)["choices"][0]["text"]


def test_they_exist_only_behind_their_flag(server):
    for path in ("/sleep", "/pause", "/reset_prefix_cache", "/update_weights_from_folder"):
        assert "--enable-control-routes" in refusal(server.http.post(path), 404)["message"]
        assert path not in server.http.get("/openapi.json").json()["paths"]


def test_a_server_pauses_takes_new_weights_sleeps_and_wakes_with_them(tiny, tmp_path):
    with start(tiny(seed=1)) as fresh:
        new = generate(fresh, "the rain", sampled())[0].outputs[0].text
    with Server(tiny(), "--enable-control-routes", "--api-key=k", key="k") as server:
        http, old = server.http, text(server)
        with server.new_http() as stranger:
            refusal(stranger.post("/sleep"), 401)
        assert http.post("/reset_prefix_cache").json()["success"]
        assert refusal(http.post("/pause?mode=later"))["param"] == "mode"
        assert http.post("/pause?mode=wait&clear_cache=false").json() == {"status": "paused"}
        assert refusal(http.post("/v1/completions", json=BODY), 503)["code"] == "engine_paused"
        assert "paused" in refusal(http.get("/ready"), 503)["message"]
        empty = http.post("/update_weights_from_folder", json={"folder": str(tmp_path)})
        assert "the old weights stay" in refusal(empty)["message"]
        reply = server.post("/update_weights_from_folder", folder=tiny(seed=1))
        assert reply["system_fingerprint"].startswith(fresh.fingerprint)
        server.post("/resume")
        assert text(server) == new != old

        core = server.core()
        assert http.post("/sleep?level=2").status_code == 200
        assert not core.is_running() and http.get("/is_sleeping").json() == {"is_sleeping": True}
        assert http.get("/health").status_code == http.get("/metrics").status_code == 200
        assert http.post("/wake_up?tags=weights").json()["status"] == "sleeping"
        assert "asleep" in refusal(http.get("/ready"), 503)["message"]
        assert http.post("/wake_up").json()["status"] == "awake"
        assert text(server) == new and http.get("/ready").status_code == 200
        events = ["pausing, in mode wait", f"is {fresh.fingerprint}", "resuming", "going to sleep"]
        assert re.search(".*".join([*events, "resuming"]), server.log, re.DOTALL)


def test_a_pause_that_aborts_requests_answers_each_by_its_kind(tiny):
    chat = dict(messages=[{"role": "user", "content": "a"}], max_tokens=8)
    bodies = {
        "/v1/embeddings": dict(input="a"),
        "/score": dict(queries="a", documents="b"),  # two sequences
        "/v1/completions": dict(BODY, echo=True, logprobs=1),
        "/v1/chat/completions": dict(chat, logprobs=True),
        "/v1/messages": chat,
        "/v1/responses": dict(input="a", max_output_tokens=8),
        "/v1/messages?beta=true": dict(chat, stream=True),
        "/v1/responses?streamed": dict(input="a", stream=True),
    }
    flags = "--enable-control-routes", "--runner=pooling"
    with ThreadPoolExecutor(len(bodies)) as pool, Server(tiny(), *flags) as s:
        s.post("/pause", mode="keep")
        sent = [pool.submit(s.http.post, path, json=body) for path, body in bodies.items()]
        wait_until(lambda: s.metric("num_requests_waiting") == len(bodies) + 1)
        s.post("/pause", mode="abort")
        embedding, score, completion, chat, message, response, *streams = (
            each.result() for each in sent
        )
    assert {refusal(each, 503)["code"] for each in (embedding, score, response)} == {
        "engine_paused"
    }
    assert {each.json()["choices"][0]["finish_reason"] for each in (completion, chat)} == {"abort"}
    assert (message.status_code, message.json()["error"]["type"]) == (503, "api_error")
    error, failure = (json.loads(each.text.rpartition("data: ")[2]) for each in streams)
    assert error == message.json()
    assert failure["type"] == "response.failed"
    assert failure["response"]["error"]["code"] == "engine_paused"
    assert "a pause or /abort_requests" in failure["response"]["error"]["message"]
