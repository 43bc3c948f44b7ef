"""Each limit at its maximum, and `n` at its maximum with each large field, under default limits.

Each gets an answer or a quick refusal, no process passes 1.5 GB, and another client is served.
The same holds for 32 of them at once, if a 429 is followed by a retry.
"""

import json
import re
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import psutil
import pytest

from samebit import Limits
from samebit.frontend.protocols.bodies import MAX_CONTAINERS, MAX_STRINGS, MAX_VALUES
from tests.processes import wait_until
from tests.servers import Server, read_events

pytestmark = pytest.mark.slow

MEMORY_CAP = 1.5e9
DEADLINE_SECONDS = 240
# These two are CPU seconds of the server's own, so that a busy machine fails nothing.
QUICK_SECONDS = 10  # to refuse
STALL_SECONDS = 3  # while /health or a running stream waits

VOCAB, CONTEXT, MOST = 49152, 4096, Limits()
COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
BYSTANDER = dict(prompt="go", seed=1, max_tokens=CONTEXT - 8, ignore_eos=True, stream=True)
EVERY_ID = list(range(VOCAB))


def text(unit, length=MOST.max_prompt_chars):
    return (unit * (length // len(unit) + 1))[:length]


def compact(body):
    return json.dumps(body, ensure_ascii=False, separators=(",", ":")).encode()


def completion(**fields):
    return COMPLETIONS, {"prompt": "a", "max_tokens": 2, **fields}


def chat(content="a", **fields):
    return CHAT, {"messages": [{"role": "user", "content": content}], "max_tokens": 2, **fields}


def schema(num_properties):
    properties = {f"key{i}": {"type": "integer"} for i in range(num_properties)}
    return {"type": "object", "properties": properties, "required": list(properties)}


def forced_call(name, parameters):
    tool = {"type": "function", "function": {"name": name, "parameters": parameters}}
    return dict(tools=[tool], tool_choice={"type": "function", "function": {"name": name}})


LARGE_FIELDS = {
    "cache_salt": lambda: dict(cache_salt=text("é")),
    "logit_bias": lambda: dict(logit_bias=dict.fromkeys(EVERY_ID, 0.5)),
    "allowed_token_ids": lambda: dict(allowed_token_ids=EVERY_ID * 100),
    "stop_token_ids": lambda: dict(stop_token_ids=EVERY_ID[1:] * 100, min_tokens=1),
    "logprob_token_ids": lambda: dict(logprob_token_ids=[5] * 5_000_000),
    "stop": lambda: dict(
        stop=[text(f"{i}🙂", MOST.max_stop_chars) for i in range(MOST.max_stop_strings)]
    ),
    "choice": lambda: dict(structured_outputs={"choice": [f"a{i}" for i in range(100_000)]}),
    "regex": lambda: dict(structured_outputs={"regex": text("a")}),
    "schema": lambda: dict(structured_outputs={"json": schema(1000)}),
}
FULL_PROMPT = [5] * (CONTEXT - 2)
CASES = {
    "body": lambda: completion(user=text("a", MOST.max_body_bytes - 100)),
    "body of escapes": lambda: completion(user=text("\\", MOST.max_body_bytes // 2 - 100)),
    "body of ids": lambda: completion(prompt=[1] * (MOST.max_body_bytes // 2 - 100)),
    "values": lambda: completion(prompt=[999] * (MAX_VALUES - 9)),
    "values, cut": lambda: completion(prompt=[999] * (MAX_VALUES - 9), truncate_prompt_tokens=9),
    "values in prompts": lambda: completion(prompt=[[999] * 2400] * 4095 + [[-1]]),
    "strings": lambda: completion(logit_bias=dict.fromkeys(range(MAX_STRINGS - 9), 0.5)),
    "containers": lambda: completion(prompt=[[999]] * (MAX_CONTAINERS - 9)),
    "messages": lambda: chat(messages=[{"role": "user", "content": "a"}] * (MAX_STRINGS // 4 - 9)),
    "depth": lambda: completion(metadata=json.loads("[" * 63 + "]" * 63)),
    "characters": lambda: completion(prompt=text("the sea ")),
    "characters in a chat": lambda: chat(text("🙂", MOST.max_prompt_chars - 200)),
    "characters, cut": lambda: completion(prompt=text("🙂"), truncate_prompt_tokens=9),
    "characters to tokenize": lambda: (
        "/tokenize",
        dict(prompt=text("🙂"), return_token_strs=True),
    ),
    "ids to detokenize": lambda: ("/detokenize", dict(tokens=[300] * MOST.max_prompt_chars)),
    "waiting sequences": lambda: completion(prompt=["a"] * MOST.max_prompts_per_request, n=4),
    "documents": lambda: (
        "/rerank",
        dict(query=text("a "), documents=["b"] * 4095, truncate_prompt_tokens=9),
    ),
    "prompt logits": lambda: completion(prompt=[5] * 4090, return_prompt_logits=True),
    "prompt logits, streamed": lambda: completion(
        prompt=[5] * 4090, return_prompt_logits=True, stream=True
    ),
    "logits": lambda: completion(max_tokens=4090, ignore_eos=True, return_logits=True),
    "logprobs": lambda: completion(max_tokens=170, ignore_eos=True, logprob_token_ids=EVERY_ID),
    "prompt logprobs": lambda: completion(
        prompt=[5] * 165, prompt_logprobs=0, logprob_token_ids=EVERY_ID
    ),
    "floats": lambda: ("/pooling", dict(input=[[5] * 70] * 4096, task="token_embed")),
    "n, prompt": lambda: completion(n=MOST.max_n, prompt=FULL_PROMPT, return_token_ids=True),
    "n, echo": lambda: completion(n=MOST.max_n, prompt=FULL_PROMPT, echo=True, logprobs=0),
    "n, logits": lambda: completion(n=MOST.max_n, max_tokens=3, return_logits=True),
    "n, stream": lambda: chat(n=MOST.max_n, stream=True, logprobs=True, top_logprobs=20),
    "n, chat logprobs": lambda: chat(n=MOST.max_n, stream=True, logprob_token_ids=[5] * 5_000_000),
    "n, tool schema": lambda: chat(n=MOST.max_n, **forced_call("f", schema(1000))),
    "n, tool name": lambda: chat(n=MOST.max_n, **forced_call(text("f"), schema(1))),
}
for name, field in LARGE_FIELDS.items():
    CASES[f"n, {name}"] = lambda field=field: completion(n=MOST.max_n, **field())
    CASES[f"prompts, {name}"] = lambda field=field: completion(
        prompt=["a"] * MOST.max_prompts_per_request, **field()
    )


@pytest.fixture(scope="module")
def fresh_server(tiny):
    """Gives a running server that holds little memory: the last one, if that still does."""
    model = tiny(vocab_size=VOCAB, max_position_embeddings=CONTEXT)
    # The template only names the tools, so that the context does not bound their size.
    template = "{% for message in messages %}{{ message.content }}{% endfor %}"
    template += "{% for tool in tools or [] %}{{ tool.function.name[:20] }}{% endfor %}"
    flags = f"--chat-template={template}", "--runner=pooling", "--kv-cache-memory-bytes=200000000"
    server = None

    def get():
        nonlocal server
        if not server or server.process.poll() is not None or Watched(server).held_bytes() > 3e8:
            stack.close()
            server = stack.enter_context(Server(model, *flags))
        wait_until(server.is_idle)
        return server

    with ExitStack() as stack:
        yield get


class Watched:
    def __init__(self, server):
        self.server = server
        self.processes = psutil.Process(server.process.pid), server.core()
        self.is_streaming, self.is_over = threading.Event(), threading.Event()

    def cpu_seconds(self):
        return [sum(process.cpu_times()[:2]) for process in self.processes]

    def held_bytes(self):
        return max(process.memory_info().rss for process in self.processes)

    def forget_peaks(self):
        for process in self.processes:
            Path(f"/proc/{process.pid}/clear_refs").write_text("5")

    def peak_bytes(self):
        statuses = [Path(f"/proc/{process.pid}/status").read_text() for process in self.processes]
        return [1024 * int(re.search(r"VmHWM:\s*(\d+)", status)[1]) for status in statuses]

    def enforce_caps(self, seconds=DEADLINE_SECONDS):
        deadline = time.monotonic() + seconds
        while not self.is_over.wait(0.1):
            if max(peaks := self.peak_bytes()) > MEMORY_CAP or time.monotonic() > deadline:
                seconds = self.cpu_seconds()
                self.server.process.kill()
                pytest.fail(f"the server and its core took {peaks} bytes and {seconds} s")

    def longest_stall(self, events):
        """The most CPU time that either process spent between two events."""
        longest, before = 0, self.cpu_seconds()
        for _ in events:
            now = self.cpu_seconds()
            longest = max(longest, *(b - a for a, b in zip(before, now, strict=True)))
            before = now
            if self.is_over.is_set():
                break
        return longest

    def health_checks(self):
        while True:
            yield self.server.http.get("/health").raise_for_status()
            time.sleep(0.05)

    def chunks(self):
        with self.server.http.stream("POST", COMPLETIONS, json=BYSTANDER) as response:
            for chunk in read_events(response):
                assert "choices" in chunk, chunk
                self.is_streaming.set()
                yield chunk

    def endless_chunks(self):
        while True:
            yield from self.chunks()

    def ask(self, path, content):
        """The status, length and end of a reply that is too large to keep."""
        length, end = 0, b""
        with self.server.http.stream("POST", path, content=content, timeout=None) as response:
            for data in response.iter_bytes():
                length, end = length + len(data), (end + data)[-1000:]
        return response.status_code, length, end


@pytest.mark.parametrize("name", CASES)
def test_an_extreme_request_is_answered_or_quickly_refused_and_harms_nobody(fresh_server, name):
    watched = Watched(fresh_server())
    watched.forget_peaks()
    path, body = CASES[name]()
    content = compact(body)
    with ThreadPoolExecutor(3) as pool:
        cap = pool.submit(watched.enforce_caps)
        health = pool.submit(watched.longest_stall, watched.health_checks())
        stream = pool.submit(watched.longest_stall, watched.chunks())
        try:
            assert watched.is_streaming.wait(60)
            before = watched.cpu_seconds()[0]
            status, length, end = watched.ask(path, content)
            seconds = watched.cpu_seconds()[0] - before
        finally:
            watched.is_over.set()
            cap.result()
    peaks, stalls = watched.peak_bytes(), (health.result(), stream.result())
    memory = f"{peaks[0] >> 20} and {peaks[1] >> 20} MiB"
    print(
        f"{name}: {status}, {length:,} bytes, {seconds:.1f} s, {memory}, stall {max(stalls):.1f} s"
    )
    assert status in (200, 400) and length <= MOST.max_array_bytes, end
    assert seconds < QUICK_SECONDS if status == 400 else b'"error"' not in end
    assert max(peaks) < MEMORY_CAP and max(stalls) < STALL_SECONDS
    assert watched.server.metric("engine_restarts_total") == 0


CASES_AT_ONCE = {
    "count_tokens": lambda: (
        "/v1/messages/count_tokens",
        dict(messages=[{"role": "user", "content": text("a.", 2_000_000)}]),
    ),
    **{
        name: CASES[name]
        for name in (
            "body",
            "values, cut",
            "messages",
            "characters, cut",
            "ids to detokenize",
            "prompt logits",
            "n, cache_salt",
        )
    },
}


def test_32_extreme_requests_at_once_are_all_answered_under_the_cap(fresh_server):
    def ask_until_answered(path, content):
        while (reply := watched.ask(path, content))[0] == 429:
            assert b"memory_full" in reply[2]
            time.sleep(1)
        return reply[0]

    watched = Watched(fresh_server())
    watched.forget_peaks()
    requests = [(path, compact(body)) for path, body in (make() for make in CASES_AT_ONCE.values())]
    with ThreadPoolExecutor(35) as pool:
        cap = pool.submit(watched.enforce_caps, 4 * DEADLINE_SECONDS)
        health = pool.submit(watched.longest_stall, watched.health_checks())
        stream = pool.submit(watched.longest_stall, watched.endless_chunks())
        try:
            assert watched.is_streaming.wait(60)
            asked = [pool.submit(ask_until_answered, *request) for request in 4 * requests]
            statuses = [each.result() for each in asked]
        finally:
            watched.is_over.set()
            cap.result()
    peaks, stalls = watched.peak_bytes(), (health.result(), stream.result())
    print(f"{statuses}, {peaks[0] >> 20} and {peaks[1] >> 20} MiB, stall {max(stalls):.1f} s")
    # Only the 131,063 messages do not fit the model's context.
    assert statuses == 4 * [400 if name == "messages" else 200 for name in CASES_AT_ONCE]
    assert max(peaks) < MEMORY_CAP and max(stalls) < STALL_SECONDS
