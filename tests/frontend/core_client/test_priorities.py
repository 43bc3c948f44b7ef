"""Priorities change the order in which requests are served, and nothing else."""

import asyncio
import re
from concurrent.futures import ThreadPoolExecutor

import pytest

from samebit import AsyncLLM, RequestError
from tests.checkpoints import tensors_of
from tests.engines import bits, collect, generate, sampled, start
from tests.processes import wait_until
from tests.servers import Server, refusal

PROMPTS, PRIORITIES = list("abcdef"), [3, 0, -(2**63), 3, 2**63 - 1, -1]


@pytest.mark.parametrize("max_waiting", [1, 100], ids=["in the frontend", "in the core"])
def test_a_lower_number_waits_less_and_gets_the_same_bits(tiny, llm, max_waiting):
    args = dict(scheduling_policy="priority", max_num_seqs=1, max_waiting_requests=max_waiting)
    with start(tiny(), **args) as engine:
        outputs = generate(engine, PROMPTS, sampled(), priority=PRIORITIES)
    in_order = sorted(outputs, key=lambda output: output.metrics.scheduled_time)
    assert [output.prompt for output in in_order] == list("cfbade")
    assert bits(outputs) == bits(generate(llm, PROMPTS, sampled()))


def test_no_priority_passes_a_weight_update(tiny):
    async def run(engine):
        first = engine.generate("a", sampled(500), priority=9)
        await anext(first)
        update = asyncio.create_task(engine.update_weights(tensors_of(tiny(seed=1)).items()))
        while not engine._client.open_requests.backlog and not update.done():
            await asyncio.sleep(0)
        return (await collect(engine.generate("b", sampled(), priority=-9)))[-1]

    with start(tiny(), face=AsyncLLM, scheduling_policy="priority") as engine:
        old = engine.fingerprint
        assert asyncio.run(run(engine)).fingerprint == engine.fingerprint != old


@pytest.mark.parametrize(
    ("priority", "words"),
    [(1, "scheduling_policy 'priority'"), (0.5, "integer"), ([0, 0], "2 entries for 1 prompts")],
)
def test_a_priority_that_cannot_be_followed_is_refused(llm, priority, words):
    with pytest.raises(RequestError, match=words):
        generate(llm, "a", sampled(), priority=priority)


def test_a_server_reads_a_priority_from_the_header_or_else_the_body(tiny):
    flags = ["--scheduling-policy=priority", "--max-num-seqs=1", "--enable-log-requests"]
    with Server(tiny(), *flags, "--enable-control-routes") as server, ThreadPoolExecutor() as pool:

        def post(path, header=None, **body):
            headers = {"X-Vllm-Priority": header} if header else {}
            return server.http.post(path, json=body, headers=headers)

        server.post("/pause", mode="keep")
        completion = dict(path="/v1/completions", prompt="a", ignore_eos=True)
        for count, request in enumerate(
            [
                dict(completion, max_tokens=1, priority=4),
                dict(completion, max_tokens=2),
                dict(completion, max_tokens=3, priority=9, header="-2"),
                dict(path="/v1/embeddings", input="a", priority=-1),
            ]
        ):
            pool.submit(post, **request)
            wait_until(lambda count=count: server.metric("num_requests_waiting") > count)
        server.post("/resume")
        wait_until(lambda: server.log.count("finished after") == 4)
        assert re.findall(r"finished after (\d)", server.log) == list("3021")
        assert refusal(post(**completion, header="soon"))["param"] == "priority"
        assert post("/tokenize", "5", prompt="a").status_code == 200
