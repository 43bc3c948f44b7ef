"""One budget bounds the memory of all requests. test_extremes.py measures that it does."""

import asyncio
import json
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace

import httpx
import pytest

from samebit.frontend.protocols import memory
from samebit.frontend.protocols.bodies import MAX_CONTAINERS
from samebit.frontend.protocols.errors import ApiError
from samebit.frontend.protocols.memory import Lease, MemoryBudget
from samebit.frontend.protocols.service import Service
from samebit.frontend.results.completion import PackedLogprobs, label_scores
from samebit.frontend.results.detokenizer import Detokenizer
from samebit.frontend.server.app import build_app
from samebit.workers.protocol import TokenScores
from tests.processes import wait_until
from tests.servers import Server, refusal

MB = 10**6
PATH = "/v1/completions"


def test_a_large_request_waits_for_room_while_small_ones_pass(tiny):
    # Its logprobs could take most of the budget.
    large = dict(prompt="a", n=16, max_tokens=400, logprobs=300)
    small = dict(prompt="a", max_tokens=1)
    count = dict(messages=[{"role": "user", "content": "the sea " * 20_000}])
    flags = f"--max-memory-bytes={50 * MB}", "--max-logprobs=-1", "--enable-control-routes"
    with ThreadPoolExecutor(2) as pool, Server(tiny(), *flags) as server:
        server.post("/pause", mode="keep")
        with server.send_unread(PATH, **large):
            wait_until(lambda: server.metric("num_requests_waiting") == 16)
            counted = pool.submit(server.post, "/v1/messages/count_tokens", **count)
            wait_until(lambda: server.metric("num_requests_waiting_for_memory") == 1)
            passing = pool.submit(server.post, PATH, **small)
            wait_until(lambda: server.metric("num_requests_waiting") == 17)
            assert not counted.done()
        assert counted.result()["input_tokens"] > 20_000
        server.post("/resume")
        assert passing.result()["usage"]["completion_tokens"] == 1
        wait_until(lambda: server.metric("request_memory_bytes") == 0)


@pytest.mark.parametrize("path", ["/v1/chat/completions", "/v1/responses"])
def test_the_json_inside_calls_arguments_counts_against_the_bodys_limits(server, path):
    call = dict(name="f", arguments=json.dumps({"a": [[]] * (MAX_CONTAINERS // 2)}))
    calls = [dict(id="c", type="function", function=call)] * 2
    chat = dict(messages=[dict(role="assistant", tool_calls=calls)])
    items = dict(input=[dict(type="function_call", call_id="c", **call)] * 2)
    reply = server.http.post(path, json=chat if "chat" in path else items)
    assert "over 524,288 arrays and objects" in refusal(reply)["message"]


@pytest.mark.parametrize("count", [1, 21, 1000])
def test_packed_logprobs_say_the_same_within_the_bytes_that_they_count(smol_codec, count):
    ids = [40_000, *range(40_000, 40_000 + count - 1)]
    scores = TokenScores(ids, [-i / 8 for i in ids], [i + 1 for i in ids])
    plain, packed = (label_scores(scores, Detokenizer(smol_codec), packed=p) for p in (False, True))
    assert list(packed.items()) == list(plain.items()) and packed[ids[-1]] == plain[ids[-1]]
    assert (list(packed), len(packed), 7 in packed) == (list(plain), len(plain), False)
    size = sys.getsizeof(packed) + sys.getsizeof(packed._data)
    assert size <= PackedLogprobs.POSITION_BYTES + PackedLogprobs.ENTRY_BYTES * count


def on_a_budget(test):
    """Runs `test(budget, lease, ask)` on 1,000 MB. `ask` returns its task once that has settled."""

    async def main():
        budget = MemoryBudget(1000 * MB)

        def lease():
            return stack.enter_context(Lease(budget))

        async def ask(lease, megabytes):
            task = asyncio.create_task(lease.hold(all=megabytes * MB))
            for _ in range(3):
                await asyncio.sleep(0)
            return task

        with ExitStack() as stack:
            await test(budget, lease, ask)
        assert budget.used == 0

    return lambda: asyncio.run(main())


@on_a_budget
async def test_younger_requests_pass_one_that_waits_only_while_they_leave_it_room(
    budget, lease, ask
):
    running, oldest, modest, greedy = lease(), lease(), lease(), lease()
    await ask(running, 400)
    waits = await ask(oldest, 5000)
    assert (await ask(modest, 60)).done()
    overtakes = await ask(greedy, 60)
    assert not waits.done() and not overtakes.done()
    await ask(running, 0)
    assert waits.done() and not overtakes.done() and budget.used == 860 * MB
    await ask(oldest, 1)
    assert overtakes.result() is None


@on_a_budget
async def test_requests_that_would_wait_for_each_other_do_not(budget, lease, ask):
    older, younger = lease(), lease()
    for each in (older, younger):
        await ask(each, 400)
    refused, waits = await ask(younger, 700), await ask(older, 700)
    assert refused.exception().status == 429 and not waits.done()
    budget.abandon(younger)
    assert budget.used == 800 * MB  # until its exchange has ended


def test_a_wait_ends_in_a_429_and_so_does_the_largest_answer_that_outgrows_the_budget(monkeypatch):
    monkeypatch.setattr(memory, "_WAIT_SECONDS", 0)
    monkeypatch.setattr(memory, "_MEASURE_SECONDS", 0)

    @on_a_budget
    async def check(budget, lease, ask):
        sizes, evicted = {lease(): 300, lease(): 500}, asyncio.Queue()
        for each in sizes:
            each.on_eviction = lambda error, each=each: evicted.put_nowait((each, error.status))
            await each.hold_results(lambda each=each: sizes[each] * MB)
        with pytest.raises(ApiError, match="--max-memory-bytes"):
            await lease().hold(all=100 * MB)
        smaller, larger = sizes
        sizes[smaller], sizes[larger] = 400, 700
        assert await asyncio.wait_for(evicted.get(), 60) == (larger, 429) and evicted.empty()

    check()


def test_a_client_that_reads_nothing_loses_its_memory_to_one_that_waits(async_llm, monkeypatch):
    monkeypatch.setattr(memory, "_UNREAD_SECONDS", 0)
    monkeypatch.setattr(memory, "_MEASURE_SECONDS", 0.01)
    limits = replace(async_llm.args.limits, max_memory_bytes=50 * MB)
    monkeypatch.setattr(async_llm, "args", replace(async_llm.args, limits=limits))
    app = build_app(Service(engine=async_llm, model_names=("tiny",)), max_open_requests=9)
    body = dict(prompt="the sea " * 20_000)

    async def main():
        is_stuck = asyncio.Event()

        async def app_of_a_stuck_client(scope, receive, send):
            async def send_head_only(message):
                await send(message | {"more_body": True})
                if message["type"] == "http.response.body":
                    is_stuck.set()
                    await asyncio.Future()

            await app(scope, receive, send_head_only)
            await send({"type": "http.response.body"})

        async def ask(app):
            async with httpx.AsyncClient(transport=httpx.ASGITransport(app)) as http:
                return await http.post("http://localhost/tokenize", json=body)

        stuck = asyncio.create_task(ask(app_of_a_stuck_client))
        await is_stuck.wait()
        assert (await ask(app)).json()["count"] > 20_000
        await asyncio.wait_for(stuck, 60)

    asyncio.run(main())
