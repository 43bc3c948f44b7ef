"""The tokens a second that one frontend can carry, behind replicas whose tokens cost nothing.

The frontend's Python runs on one core at a time, so its limit is tokens over its CPU time.
"""

import asyncio
import json
import selectors
import sys
import time
from contextlib import ExitStack
from functools import partial
from statistics import median

import psutil

from samebit import LLM, AsyncLLM, RequestOutputKind, SamplingParams
from scripts.bench import fake_replica
from scripts.bench.report import Figure, speedup
from tests.checkpoints import SMOL
from tests.engines import generate
from tests.servers import Server

STREAMS, TOKENS = 512, 128
_CHAT = [{"role": "user", "content": "Tell me of the sea."}]
# Each has a route, a body, the name of its limit, and a text that every token's event holds.
REQUESTS = {
    "chat completions": ("chat/completions", {"messages": _CHAT}, "max_tokens", b'"delta":{"c'),
    "completions": ("completions", {"prompt": "The sea is"}, "max_tokens", b'"text":'),
    "Responses": ("responses", {"input": _CHAT}, "max_output_tokens", b'"delta":"'),
    "Messages": ("messages", {"messages": _CHAT}, "max_tokens", b'"text_delta"'),
}


def frontend(bench):
    """The tokens a second that one frontend can carry, by its CPU time."""
    length = round(TOKENS * bench.scale)

    def figure(what, work):
        def run(seed):
            began = time.process_time()
            work()
            return time.process_time() - began

        rate = STREAMS * length / median(*bench.take_turns([run]))
        return Figure(what, f"{rate:,.0f} tokens a second")

    async def count_outputs():
        params = SamplingParams(max_tokens=length, output_kind=RequestOutputKind.DELTA)
        return len([None async for _ in engine.generate("The sea is", params)])

    async def stream_all():
        outputs.extend(await asyncio.gather(*(count_outputs() for _ in range(STREAMS))))

    with fake_replica.faking(), LLM(SMOL, data_parallel_size=2) as llm:
        prompts, params = ["The sea is"] * STREAMS, SamplingParams(max_tokens=length)
        yield figure("`LLM.generate`", lambda: generate(llm, prompts, params))
    with fake_replica.faking(), AsyncLLM(SMOL, data_parallel_size=2) as engine:
        outputs = []
        yield figure(
            "`AsyncLLM`, streaming", lambda: asyncio.run(fake_replica.keeping_up(stream_all()))
        )
    yield Figure("tokens in each streamed output", f"{length * len(outputs) / sum(outputs):.2f}")


def streams(bench):
    """The tokens a second that one server can stream over HTTP, by its CPU time."""
    length, pythons = round(TOKENS * bench.scale), [sys.executable]
    if bench.against:
        pythons.append(bench.other_python)
    with ExitStack() as stack:
        servers = [stack.enter_context(_serve(python)) for python in pythons]
        for name, request in REQUESTS.items():
            events = [[] for _ in servers]
            runs = [
                partial(_stream_all, server, request, length, counts)
                for server, counts in zip(servers, events, strict=True)
            ]
            seconds = bench.take_turns(runs)
            for title, taken, counts in zip(("", ", the other"), seconds, events, strict=False):
                rate, merged = STREAMS * length / median(taken), STREAMS * length / median(counts)
                yield Figure(name + title, f"{rate:,.0f} tokens a second, {merged:.2f} an event")
            if bench.against:
                yield speedup(f"{name}, against the other", *seconds, goal=2)


def _serve(python):
    flags = "--data-parallel-size=2", "--served-model-name=m", "--disable-log-stats"
    return Server(SMOL, *flags, program=[python, "-P", fake_replica.__file__])


def _stream_all(server, request, length, event_counts, seed):
    """Returns the server's CPU time, from the first connection to the last byte."""
    route, fields, limit, in_event = request
    body = json.dumps(fields | {"model": "m", "stream": True, limit: length if seed else 4})
    message = (
        f"POST /v1/{route} HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n"
        f"Content-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n{body}"
    )
    process = psutil.Process(server.process.pid)
    began, replies = sum(process.cpu_times()[:2]), []
    with selectors.DefaultSelector() as selector:
        for _ in range(STREAMS):
            connection = server.connect()
            connection.sendall(message.encode())
            replies.append(reply := bytearray())
            selector.register(connection, selectors.EVENT_READ, reply)
        while selector.get_map():  # each event is read as it comes
            for (connection, *_, reply), _ in selector.select():
                reply += (data := connection.recv(1 << 16))
                if not data:
                    selector.unregister(connection)
                    connection.close()
    for reply in replies:
        is_whole = reply.startswith(b"HTTP/1.1 200") and reply.endswith(b"0\r\n\r\n")
        assert is_whole and b'"error":{' not in reply, reply[-500:]
    if seed:
        event_counts.append(sum(reply.count(in_event) for reply in replies))
    return sum(process.cpu_times()[:2]) - began


BENCHMARKS = frontend, streams
