"""`samebit serve` in a child process, on a free port of loopback."""

import json
import os
import re
import socket
import ssl
import subprocess
import tempfile

import httpx
import openai
import psutil
from prometheus_client.parser import text_string_to_metric_families

from tests.processes import wait_until
from tests.programs import SAMEBIT


def read_events(response):
    """The JSON of each server-sent event, as it comes. The stream must end with [DONE]."""
    assert response.status_code == 200, response.read()
    lines = (line for line in response.iter_lines() if line)
    for line in lines:
        if line == "data: [DONE]":
            assert not list(lines)
            return
        yield strict_json(line.removeprefix("data: "))
    raise AssertionError("the stream was cut short")


def strict_json(text):
    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    return json.loads(text, parse_constant=refuse)


def refusal(response, status=400):
    """The error of a response, which must have OpenAI's shape."""
    assert response.status_code == status, response.text
    error = response.json()["error"]
    assert set(error) == {"message", "type", "param", "code"}
    return error


class Server:
    """It computes on one thread, unless `flags` say otherwise. `program` takes the word "serve"."""

    def __init__(
        self,
        model,
        *flags,
        program=SAMEBIT,
        key=None,
        environment=(),
        descriptors=None,
        certificate=None,
    ):
        self._log = tempfile.NamedTemporaryFile("r")  # noqa: SIM115
        command = [*program, "serve", model, "--port=0", "--num-threads=1", *flags]
        if descriptors:
            command = ["sh", "-c", f'ulimit -n {descriptors} && exec "$@"', "sh", *command]
        with open(self._log.name, "a") as log:
            self.process = subprocess.Popen(
                command, stderr=log, env={**os.environ, **dict(environment)}
            )
        try:
            self.url = wait_until(self._announced_url)
        except BaseException:
            self.process.kill()
            raise
        self.port, self.key = httpx.URL(self.url).port, key
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        self.tls = certificate and ssl.create_default_context(cafile=certificate)
        self.http = self.new_http(headers=headers)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.http.close()
        self.process.terminate()
        try:
            self.process.wait(30)
        finally:
            self.process.kill()
            self._log.close()

    @property
    def log(self):
        self._log.seek(0)
        return self._log.read()

    def _announced_url(self):
        assert self.process.poll() is None, self.log
        announced = re.search(r"serving .* at (https?://\S+)\n", self.log)
        return announced and announced[1]

    def new_http(self, **options):
        return httpx.Client(
            base_url=self.url, timeout=120, trust_env=False, verify=self.tls or False, **options
        )

    def connect(self, *, handshake=True):
        connection = socket.create_connection(("127.0.0.1", self.port), 60)
        if self.tls and handshake:
            return self.tls.wrap_socket(connection, server_hostname="127.0.0.1")
        return connection

    def client(self, kind=openai.OpenAI):
        return kind(base_url=f"{self.url}/v1", api_key=self.key or "unused", max_retries=0)

    def post(self, path, **body):
        response = self.http.post(path, json=body)
        assert response.status_code == 200, response.text
        return strict_json(response.text)

    def stream(self, path, **body):
        with self.http.stream("POST", path, json={**body, "stream": True}) as response:
            return list(read_events(response))

    def send_unread(self, path, **body):
        """Send a request on a socket of its own, with a small buffer, and read nothing."""
        data = json.dumps(body).encode()
        head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(data)}\r\n"
        head += f"Authorization: Bearer {self.key}\r\n\r\n"
        connection = socket.socket()
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        connection.connect(("127.0.0.1", self.port))
        connection.sendall(head.encode() + data)
        return connection

    def metric(self, name):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        samples = [sample for family in families for sample in family.samples]
        values = [sample.value for sample in samples if sample.name.partition(":")[2] == name]
        assert values, f"no metric {name}"
        return sum(values)

    def is_idle(self):
        return not self.metric("num_requests_running") + self.metric("num_requests_waiting")

    def core(self):
        (child,) = psutil.Process(self.process.pid).children()
        return child
