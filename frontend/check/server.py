"""Tests whether someone's OpenAI-compatible server answers alike when alone and under load."""

import http.client
import json
import time
import urllib.error
import urllib.request
from collections.abc import Iterator
from multiprocessing.pool import ThreadPool
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from samebit.frontend.check.engine import PROMPTS, Row

_MAX_TOKENS = 48
_ROUNDS_UNDER_LOAD = 4
_TIMEOUT_SECONDS = 300
_MAX_REPLY_BYTES = 16 << 20
# Servers offer one route or both, and some refuse logprobs. The first that works is used.
_DIALECTS: tuple[tuple[str, dict[str, Any]], ...] = (
    ("completions", {"logprobs": 1}),
    ("chat/completions", {"logprobs": True}),
    ("completions", {}),
    ("chat/completions", {}),
)


class _Answer(NamedTuple):
    text: object
    logprobs: list[float]
    sent: float
    received: float


class _Refused(ValueError):
    """The server does not offer this route or field."""


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    """The prompts and the key go to the server that the user named, and to no other."""

    def redirect_request(self, *args: Any, **kwargs: Any) -> None:
        return None


class _Server:
    def __init__(self, url: str, model: str | None, api_key: str | None) -> None:
        parts = urlsplit(url)
        if parts.scheme not in ("http", "https") or not parts.hostname:
            raise ValueError(f"--url must look like http://127.0.0.1:8000/v1, not {url!r}")
        path = parts.path.rstrip("/").removesuffix("/completions").removesuffix("/chat")
        self._base = f"{parts.scheme}://{parts.netloc}{path or '/v1'}"
        self._headers = {"Content-Type": "application/json", "User-Agent": "samebit-check"}
        if api_key is not None:
            self._headers["Authorization"] = f"Bearer {api_key.strip()}"
        self._opener = urllib.request.build_opener(_NoRedirects)
        self._model = model or self._only_model()
        self._dialects = list(_DIALECTS)

    def first_answer(self, request: dict[str, Any]) -> _Answer:
        """Returns the server's first answer, and keeps the first dialect that it takes."""
        refusals = []
        while self._dialects:
            try:
                return self.answer(request)
            except _Refused as refusal:
                refusals.append(refusal)
                del self._dialects[0]
        raise ValueError("; ".join(map(str, refusals[-2:])))

    def answer(self, request: dict[str, Any]) -> _Answer:
        route, extra = self._dialects[0]
        body = {"model": self._model, "max_tokens": _MAX_TOKENS, **extra, **request}
        if route == "chat/completions":
            body["messages"] = [{"role": "user", "content": body.pop("prompt")}]
        sent, reply = time.monotonic(), self._call(route, body)
        try:
            choice = reply["choices"][0]
            scores = choice.get("logprobs") or {}
            logprobs = scores.get("token_logprobs") or [
                entry["logprob"] for entry in scores.get("content") or ()
            ]
            # A reasoning model may spend every token before its content begins.
            keys = ("content", "reasoning", "reasoning_content")
            text = choice["text"] if "text" in choice else [*map(choice["message"].get, keys)]
        except (AttributeError, LookupError, TypeError):
            raise ValueError(f"{self._base}/{route} did not answer in OpenAI's shape") from None
        return _Answer(text, logprobs, sent, time.monotonic())

    def _only_model(self) -> str:
        try:
            names = [str(model["id"]) for model in self._call("models")["data"]]
        except (_Refused, LookupError, TypeError):
            names = []
        if len(names) != 1:
            raise ValueError(f"name the MODEL to check; {self._base}/models lists {names[:10]}")
        return names[0]

    def _call(self, route: str, body: dict[str, Any] | None = None) -> Any:
        url, data = f"{self._base}/{route}", body and json.dumps(body).encode()
        try:
            request = urllib.request.Request(url, data or None, self._headers)
            with self._opener.open(request, timeout=_TIMEOUT_SECONDS) as response:
                return json.loads(response.read(_MAX_REPLY_BYTES))
        except urllib.error.HTTPError as error:
            with error:
                said = error.read(200).decode(errors="replace")
            hint = "; pass its key with --api-key" if error.code == 401 else ""
            kind = _Refused if error.code in (400, 404, 405, 422, 501) else ValueError
            raise kind(f"{url} answered {error.code}, {said!r}{hint}") from None
        except (OSError, http.client.HTTPException) as error:
            raise ValueError(f"{url} did not answer: {getattr(error, 'reason', error)}") from None
        except (json.JSONDecodeError, UnicodeDecodeError, RecursionError):
            raise ValueError(f"{url} did not answer with JSON") from None


def check_server(url: str, model: str | None, api_key: str | None) -> Iterator[Row]:
    server = _Server(url, model, api_key)
    styles = {"greedy": {"temperature": 0}, "seeded": {"temperature": 1, "seed": 7}}
    for name, style in styles.items():
        requests = [{"prompt": prompt, **style} for prompt in PROMPTS]
        alone = [server.first_answer(requests[0]), *map(server.answer, requests[1:])]
        again = [server.answer(request) for request in requests]
        yield _compare(f"{name}, alone again", list(zip(alone, again, strict=True)))
        # This pool's threads are daemons, so Ctrl-C does not wait for a server that hangs.
        with ThreadPool(len(requests) * _ROUNDS_UNDER_LOAD) as threads:
            loaded = threads.map(server.answer, requests * _ROUNDS_UNDER_LOAD, chunksize=1)
        pairs = list(zip(alone * _ROUNDS_UNDER_LOAD, loaded, strict=True))
        peak = max(sum(o.sent <= answer.sent < o.received for o in loaded) for answer in loaded)
        row = _compare(f"{name}, under load", pairs, f"; {peak} requests open at once")
        arose = peak > 1 or row.differing
        yield row if arose else Row(row.condition, "not tested: no two requests overlapped")


def _compare(condition: str, pairs: list[tuple[_Answer, _Answer]], load: str = "") -> Row:
    texts = sum(first.text != second.text for first, second in pairs)
    scores = sum(a.text == b.text and a.logprobs != b.logprobs for a, b in pairs)
    if any(first.logprobs for first, _ in pairs):
        evidence = f"{texts} in text, {scores} in logprobs only"
    else:
        evidence = "text only, as the server gives no logprobs"
    return Row(condition, evidence + load, len(pairs), texts + scores)
