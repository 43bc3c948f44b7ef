"""What a connection may take, over HTTP and HTTPS, and the flags that open a server to others."""

import http.client
import json
import re
import signal
import socket
from contextlib import ExitStack, suppress

import httpx
import pytest

from samebit.frontend.cli import main
from samebit.frontend.server.connections import KEEP_ALIVE_SECONDS
from tests.processes import wait_until
from tests.programs import run
from tests.servers import Server, read_events, refusal

PATH = "/v1/completions"
ORIGIN = "https://app.example"
HEALTH = b"GET /health HTTP/1.1\r\nHost: test\r\n"
POST = b"POST /tokenize HTTP/1.1\r\nHost: test\r\nAuthorization: Bearer 0123\r\n"
ENDLESS = dict(prompt="go", max_tokens=60_000, ignore_eos=True)


def make_certificate(folder, *options):
    folder.mkdir(exist_ok=True)
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -subj /CN=test"
    command += " -addext subjectAltName=IP:127.0.0.1 -keyout key.pem -out cert.pem"
    options = options or ["-nodes"]
    run(*command.split(), *options, cwd=folder)
    return folder / "cert.pem", folder / "key.pem"


@pytest.fixture(scope="module")
def model(tiny):
    return tiny(max_position_embeddings=65536)


@pytest.fixture(scope="module")
def plain(model):
    flags = "--api-key=0123", "--max_header_seconds=2", "--max-num-seqs=1"
    with Server(f"--model={model}", *flags, key="0123", descriptors=256) as server:
        yield server


@pytest.fixture(scope="module")
def secure(model, tmp_path_factory):
    """Its deadline for headers is too far off to free any connection during a test."""
    folder = tmp_path_factory.mktemp("secure")
    certificate, key = make_certificate(folder)
    settings = f"""
        # The command line overrides the port.
        model: {model}
        port: 1
        api_key: 0123
        served-model-name: [owner/name, other]
        ssl-certfile: {certificate}
        ssl-keyfile: {key}
        allowed-origins: '["{ORIGIN}/"]'
        uvicorn-log-level: info
        max-header-seconds: 600
        stream-pacing: true
        enable-prefix-caching: false
        speculative-config: {{method: ngram}}
        dtype:
    """
    config = folder / "config.yaml"
    config.write_text(settings, encoding="utf-8-sig", newline="\r\n")
    options = dict(key="0123", descriptors=256, certificate=certificate)
    with Server(f"--config={config}", **options) as server:
        yield server


@pytest.fixture(params=["plain", "secure"])
def either(request):
    server = request.getfixturevalue(request.param)
    yield server
    assert "Traceback" not in server.log


def read_reply(connection):
    response = http.client.HTTPResponse(connection)
    response.begin()
    return httpx.Response(response.status, content=response.read())


def wait_until_closed(connection):
    """Raises TimeoutError if the server keeps it open."""
    with suppress(ConnectionError):
        while connection.recv(1 << 16):
            pass


@pytest.mark.parametrize(
    "start",
    [HEALTH + b"Cookie: " + b"a" * 70_000, HEALTH + b"a: b\r\n" * 12_000, b"GET /" + b"a" * 70_000],
    ids=["one header", "many headers", "path"],
)
def test_large_headers_are_refused_before_they_end(either, start):
    with either.connect() as connection:
        connection.sendall(HEALTH + b"\r\n")
        assert read_reply(connection).status_code == 200
        connection.sendall(start)
        assert "--max-header-bytes" in refusal(read_reply(connection), 431)["message"]


def test_headers_at_the_limit_pass_each_time_and_a_body_does_not_count(either):
    body = json.dumps({"prompt": "a", "user": "a" * 200_000}).encode()
    start = POST + b"Content-Length: %d\r\nCookie: " % len(body)
    with either.connect() as connection:
        for size, status in [(65536, 200), (65536, 200), (65537, 431)]:
            connection.sendall(start.ljust(size - 4, b"a") + b"\r\n\r\n" + body)
            assert read_reply(connection).status_code == status


@pytest.mark.parametrize(
    "endless",
    [
        POST + b"Transfer-Encoding: chunked\r\n\r\n1\r\n{\r\n0\r\n" + b"a: b\r\n" * 30_000,
        (HEALTH + b"\r\n") * 5000,
    ],
    ids=["trailers", "pipelined requests"],
)
def test_nothing_else_piles_up_on_a_connection(plain, endless):
    with plain.connect() as connection:
        with suppress(ConnectionError):
            connection.sendall(endless)
        wait_until_closed(connection)
    assert "Traceback" not in plain.log


def test_a_few_pipelined_requests_are_all_answered(plain):
    with plain.connect() as connection, connection.makefile("rb") as replies:
        connection.sendall((HEALTH + b"\r\n") * 9 + HEALTH + b"Connection: close\r\n\r\n")
        assert replies.read().count(b"200 OK") == 10


@pytest.mark.parametrize("before", [b"", HEALTH + b"\r\n"], ids=["first", "second"])
def test_a_dropped_connection_stops_a_stream_that_has_a_request_behind_it(plain, before):
    body = json.dumps(ENDLESS | {"stream": True}).encode()
    head = POST.replace(b"/tokenize", PATH.encode()) + b"Content-Length: %d\r\n\r\n" % len(body)
    finished = plain.metric("request_success_total")
    with plain.connect() as connection:
        connection.sendall(before + head + body + HEALTH + b"\r\n")
        wait_until(lambda: plain.metric("num_requests_running"))
    wait_until(plain.is_idle, timeout=10)
    assert plain.metric("request_success_total") == finished


def test_headers_have_a_deadline_that_spares_a_running_request(plain):
    with (
        plain.send_unread(PATH, **ENDLESS),
        plain.connect() as silent,
        plain.connect() as slow,
        plain.connect() as reused,
    ):
        reused.sendall(HEALTH + b"\r\n")
        assert read_reply(reused).status_code == 200
        for connection in (slow, reused):
            connection.sendall(HEALTH)
        for connection in (slow, reused):
            assert "--max-header-seconds" in refusal(read_reply(connection), 408)["message"]
        wait_until_closed(silent)
        assert plain.metric("num_requests_running") == 1
    wait_until(plain.is_idle)


@pytest.mark.slow
def test_an_idle_connection_is_closed(secure):
    with secure.connect() as idle:
        idle.sendall(HEALTH + b"\r\n")
        assert read_reply(idle).status_code == 200
        idle.settimeout(2 * KEEP_ALIVE_SECONDS)
        assert idle.recv(1) == b""


@pytest.mark.parametrize(
    ("name", "said"),
    [("secure", b""), ("plain", HEALTH + b"\r\n"), ("plain", POST + b"Content-Length: 9\r\n\r\n{")],
    ids=["nothing", "a request", "half a body"],
)
def test_more_silent_clients_than_descriptors_lock_nobody_out(request, name, said):
    server = request.getfixturevalue(name)
    with ExitStack() as stack, server.new_http(headers=server.http.headers) as newcomer:
        body = {**ENDLESS, "stream": True}
        events = read_events(stack.enter_context(server.http.stream("POST", PATH, json=body)))
        assert "choices" in next(events)
        for _ in range(300):
            stack.enter_context(server.connect(handshake=False)).sendall(said)
        assert newcomer.get("/health", timeout=30).status_code == 200
        assert server.metric("num_requests_running") == 1
    wait_until(server.is_idle)
    assert "Traceback" not in server.log


def test_waiting_requests_leave_descriptors_for_health(plain):
    with ExitStack() as stack:
        for _ in range(300):
            connection = stack.enter_context(plain.send_unread(PATH, **ENDLESS, stream=True))
            if connection.recv(12) != b"HTTP/1.1 200":
                break
        assert plain.metric("num_requests_waiting") > 100
        with plain.new_http(headers=plain.http.headers) as newcomer:
            assert "ulimit" in refusal(newcomer.post(PATH, json=ENDLESS), 429)["message"]
            assert newcomer.get("/health").status_code == 200
    wait_until(plain.is_idle)
    assert plain.post(PATH, prompt="a")["choices"]


def test_https_gives_the_same_answer_and_takes_no_plain_http(plain, secure):
    body = dict(prompt="the sea", seed=3, max_tokens=8)
    assert secure.url.startswith("https://")
    assert secure.post(PATH, **body)["choices"] == plain.post(PATH, **body)["choices"]
    with pytest.raises(httpx.TransportError):
        httpx.get(secure.url.replace("https", "http") + "/health", trust_env=False)


def test_only_allowed_origins_may_call_from_a_browser(plain, secure):
    def ask(server, origin):
        headers = {"Origin": origin, "Access-Control-Request-Method": "POST"}
        headers["Access-Control-Request-Headers"] = "authorization, x-api-key"
        with server.new_http() as browser:
            replies = browser.options(PATH, headers=headers), browser.post(PATH, headers=headers)
        return [(r.status_code, r.headers.get("access-control-allow-origin")) for r in replies]

    assert ask(secure, ORIGIN) == [(200, ORIGIN), (401, ORIGIN)]
    assert ask(secure, "https://other.example") == [(400, None), (401, None)]
    assert ask(plain, ORIGIN) == [(401, None), (401, None)]


def test_a_request_id_comes_back_as_it_was_sent_and_stays_out_of_the_log(secure):
    sent = b"id 7; \xe9 %0d%0a{{x}}"
    for key, body in [("0123", {"prompt": "a", "stream": True}), ("0123", {}), ("wrong", {})]:
        headers = {"X-Request-Id": sent, "Authorization": f"Bearer {key}"}
        reply = secure.http.post(PATH, json=body, headers=headers)
        assert dict(reply.headers.raw)[b"x-request-id"] == sent
    assert "x-request-id" not in secure.http.get("/health").headers
    with secure.connect() as connection:
        connection.sendall(HEALTH + b"X-Request-Id: a\x1b[2J\r\n\r\n")
        assert read_reply(connection).status_code == 400
    assert "id 7" not in secure.log and "\x1b" not in secure.log


def test_the_log_follows_the_start_and_has_requests_only_if_asked(plain, secure):
    for server in (plain, secure):
        server.http.get("/version")
        assert re.search(r"loading .*loaded in .* 65,536 tokens.*serving", server.log, re.DOTALL)
    assert "GET /version" in secure.log and "GET /version" not in plain.log
    assert "streams are paced" in secure.log


def test_a_model_is_described_under_its_name(secure):
    listed = secure.http.get("/v1/models").json()["data"]
    assert [card["id"] for card in listed] == ["owner/name", "other"]
    for name in ("owner/name", "owner%2Fname"):
        assert secure.http.get(f"/v1/models/{name}").json() == listed[0]
    assert refusal(secure.http.get("/v1/models/name"), 404)["code"] == "model_not_found"
    assert secure.http.get("/ping").status_code == secure.http.post("/ping").status_code == 200


@pytest.mark.parametrize(
    ("flags", "config", "cause"),
    [
        ("", "", "name the model"),
        ("a --model b", "", "not allowed with"),
        ("a --no-such-flag", "", "`samebit serve --help`"),
        ("a --allowed-origins app.example", "", "https://host"),
        ("a --allowed-origins [*]", "", "not a JSON list"),
        ("a --ssl-keyfile key.pem", "", "needs --ssl-certfile"),
        ("a --ssl-certfile cert.pem --ssl-keyfile none.pem", "", "none.pem: No such file"),
        ("a --ssl-certfile cert.pem", "", "certificate and its key"),
        ("a --ssl-certfile cert.pem --ssl-keyfile key.pem", "", "key.pem is encrypted"),
        ("a --chat-template cert.der", "", "not UTF-8"),
        ("--config none.yaml", "", "none.yaml: No such file"),
        ("--config c.yaml", "prot: 1", "c.yaml sets 'prot'"),
        ("--config c.yaml", "port: [", "c.yaml is not valid YAML"),
        ("--config c.yaml", "--port 1", "`port: 8000`"),
        ("--config c.yaml", "port: many", "--port"),
        ("a --config c.yaml", "api-key: ''", "must not be empty"),
    ],
)
def test_a_bad_flag_names_its_cause(tmp_path, monkeypatch, capsys, flags, config, cause):
    monkeypatch.chdir(tmp_path)
    make_certificate(tmp_path, "-passout", "pass:secret")
    (tmp_path / "cert.der").write_bytes(b"\x30\x82")
    (tmp_path / "c.yaml").write_text(config)
    try:
        status = main(["serve", *flags.split()])
    except SystemExit as ending:
        status = ending.code
    assert status == 2 and cause in capsys.readouterr().err


def test_a_client_that_has_closed_its_sending_half_still_gets_a_quick_reply(plain):
    with plain.connect() as connection:
        plain.process.send_signal(signal.SIGSTOP)  # so that the request and its end come together
        try:
            connection.sendall(HEALTH + b"\r\n")
            connection.shutdown(socket.SHUT_WR)
        finally:
            plain.process.send_signal(signal.SIGCONT)
        assert connection.makefile("rb").read().startswith(b"HTTP/1.1 200")
