"""Who gets in, and what one client can learn of another."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.programs import SAMEBIT, run
from tests.servers import Server, refusal

BODY = dict(prompt="the rain", max_tokens=1)
PATH = "/v1/completions"
CHANGES = (
    "/pause",
    "/resume",
    "/sleep",
    "/wake_up",
    "/reset_prefix_cache",
    "/update_weights_from_folder",
    "/v1/load_lora_adapter",
    "/v1/unload_lora_adapter",
)


def bearer(key):
    return {"Authorization": f"Bearer {key}"}


@pytest.fixture(scope="module")
def shared(tiny):
    flags = "--api-key", "ann", "bob", "--enable-control-routes", "--allow-runtime-lora-updating"
    flags += ("--runner=pooling",)
    with Server(tiny(), *flags, key="ann", environment={"SAMEBIT_ADMIN_KEY": "root"}) as server:
        yield server


def test_vllms_variable_guards_the_routes_that_its_other_variable_opens(tiny):
    environment = {"VLLM_API_KEY": "secret", "VLLM_SERVER_DEV_MODE": "1"}
    with Server(tiny(), environment=environment) as server:
        for path in ("/pause", PATH):
            assert refusal(server.http.post(path, json=BODY), 401)["code"] == "invalid_api_key"
        assert server.http.post("/pause", headers=bearer("secret")).json() == {"status": "paused"}


def test_only_the_admin_key_changes_the_server(shared):
    with shared.new_http() as stranger:
        for path in CHANGES:
            assert "--admin-key" in refusal(shared.http.post(path), 403)["message"]
            assert "admin key" in refusal(stranger.post(path), 401)["message"]
        refusal(stranger.get("/is_paused"), 401)
        assert shared.http.get("/is_paused").json() == {"is_paused": False}
        assert stranger.post("/pause", headers={"x-api-key": "root"}).status_code == 200
        assert shared.http.get("/is_paused").json() == {"is_paused": True}
        assert stranger.post("/resume", headers=bearer("root")).status_code == 200
        assert stranger.post(PATH, json=BODY, headers=bearer("root")).status_code == 200


def test_one_of_several_clients_cannot_watch_the_others_in_the_metrics(shared):
    assert "--admin-key" in refusal(shared.http.get("/metrics"), 403)["message"]
    assert "prompt_tokens_total" in shared.http.get("/metrics", headers=bearer("root")).text


def test_admin_key_none_lets_in_a_trainer_without_a_key_but_no_web_page(tiny):
    flags = "--api-key", "ann", "bob", "--admin-key=none", "--enable-control-routes"
    with Server(tiny(), *flags, "--allowed-hosts", "LLM.example") as server:
        assert server.http.post("/pause").json() == {"status": "paused"}
        assert server.http.get("/is_paused").json() == {"is_paused": True}
        refusal(server.http.post("/resume", headers={"Origin": "https://page.example"}), 403)
        refusal(server.http.post("/resume", headers={"Host": "page.example"}), 403)
        proxied = {"Host": "llm.example:443", "Origin": "https://llm.example:443"}
        assert server.http.post("/resume", headers=proxied).status_code == 200
        for headers in ({}, bearer("none")):
            refusal(server.http.post(PATH, json=BODY, headers=headers), 401)


def test_a_server_that_would_let_in_too_many_does_not_start(tmp_path):
    causes = {
        "--api-key a b --enable-control-routes": "several API keys",
        "--host=0.0.0.0 --allow-runtime-lora-updating": "--admin-key KEY",  # it never listens
        "--enable-control-routes --admin-key=": "--admin-key must not be empty",
        "--allowed-hosts=llm.example:80": "with no port",
    }

    def complaint(flags):
        return run(*SAMEBIT, "serve", str(tmp_path), "--port=0", *flags.split(), status=2).stderr

    with ThreadPoolExecutor(2) as pool:
        for said, cause in zip(pool.map(complaint, causes), causes.values(), strict=True):
            assert cause in said


@pytest.mark.parametrize(
    ("headers", "code"),
    [
        ({"Origin": "https://page.example", "Content-Type": "text/plain"}, "origin_not_allowed"),
        ({"Origin": "null"}, "origin_not_allowed"),
        ({"Origin": "http://localhost:3000", "Host": "localhost:8000"}, "origin_not_allowed"),
        ({"Host": "page.example:8000"}, "host_not_allowed"),
        ({"Host": "page.example", "Origin": "http://page.example"}, "host_not_allowed"),
        ({"Host": "localhost.page.example"}, "host_not_allowed"),
        ({"Host": "127.0.0.1.page.example"}, "host_not_allowed"),
        ({"Host": "LocalHost:8000", "Origin": "http://localhost:8000"}, None),
        ({"Host": "[::1]:8000"}, None),
        ({"Host": "0.0.0.0:8000", "Content-Type": "application/x-www-form-urlencoded"}, None),
    ],
)
def test_a_web_page_cannot_use_a_keyless_server(server, shared, headers, code):
    for reply in (
        server.http.post(PATH, json=BODY, headers=headers),
        server.http.get("/metrics", headers=headers),
    ):
        assert refusal(reply, 403)["code"] == code if code else reply.status_code == 200
    assert server.http.get("/health", headers=headers).status_code == 200
    assert shared.http.post(PATH, json=BODY, headers=headers).status_code == 200


@pytest.mark.parametrize(
    ("path", "body"),
    [
        (PATH, lambda text: dict(prompt=text, max_tokens=1)),
        ("/v1/responses", lambda text: dict(input=text, max_output_tokens=1)),
        ("/v1/embeddings", lambda text: dict(input=text)),
        ("/score", lambda text: dict(queries="a", documents=text)),
    ],
)
def test_no_route_leaves_a_prompt_in_the_cache_of_another_key(shared, path, body):
    def cached(key, **fields):
        guess = dict(prompt=ids, max_tokens=1, **fields)
        reply = shared.http.post(PATH, json=guess, headers=bearer(key)).json()
        return reply["usage"]["prompt_tokens_details"]["cached_tokens"]

    text = f"{path} is where the rain falls on the sea. " * 2
    shared.post(path, **body(text))
    chat = dict(messages=[{"role": "user", "content": text}])
    ids = shared.post("/tokenize", **chat if "responses" in path else dict(prompt=text))["tokens"]
    assert [cached("bob", cache_salt=salt) for salt in (None, "0", "0:")] == [0, 0, 0]
    assert cached("ann") > 0
