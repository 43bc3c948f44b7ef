"""Weight updates in mid-answer, which come while a pause keeps the open requests."""

import asyncio
from dataclasses import replace

import msgspec
import pytest

from samebit import AsyncLLM, RequestOutputKind, StructuredOutputsParams, WeightSpan
from samebit.engine_core.protocol import Updates, UpdateWeights
from samebit.frontend.protocols.encoding import encode
from samebit.frontend.protocols.routes import POST_ROUTES
from samebit.frontend.protocols.service import ReplyMeta, Service
from tests.engines import bits, collect, one, sampled, start
from tests.fragile import FragileReplica
from tests.frontend.protocols.services import written

PROMPT = list(range(5, 45))


@pytest.fixture(scope="module")
def fresh(tiny):
    with start(tiny(seed=1)) as engine:
        yield engine


@pytest.fixture
def stall(cores, monkeypatch):
    """Lets each core deliver only so many more steps, so that a pause always comes in time."""
    receive, limits = FragileReplica.receive, {}

    def receive_few(replica):
        message = receive(replica)
        is_late = replica.num_updates > limits.get(replica, float("inf"))
        return None if is_late and isinstance(message, Updates) else message

    def set_limits(*steps):
        limits.clear()
        for core, count in zip(cores.all[::-1], steps, strict=False):
            limits[core] = core.num_updates + count

    async def until_stalled():
        while any(core.num_updates <= limit for core, limit in limits.items()):
            await asyncio.sleep(0.002)

    monkeypatch.setattr(FragileReplica, "receive", receive_few)
    set_limits.reached = until_stalled
    return set_limits


async def update_meanwhile(engine, stall, weights, *next_steps):
    await stall.reached()
    await engine.pause_generation(mode="keep")
    stall(*next_steps)
    await engine.update_weights(weights)
    await engine.resume_generation()


def piece(choice, start=0, end=None):
    return choice.token_ids[start:end], choice.logprobs[start:end]


def continuation(engine, choice, start, params):
    """What an engine writes for this choice if its prompt ends with the earlier tokens."""
    rest = replace(params, max_tokens=params.max_tokens - start, prompt_logprobs=None)
    return one(engine, PROMPT + choice.token_ids[:start], rest).outputs[choice.index]


@pytest.mark.parametrize("crash", [None, "during the update", "after it"])
@pytest.mark.parametrize("replicas", [1, 2])
def test_tokens_after_an_update_are_those_of_a_fresh_engine_given_the_earlier_ones(
    tiny, llm, fresh, cores, stall, replicas, crash
):
    params = sampled(20, n=2, logprobs=1, prompt_logprobs=0, detokenize=False)
    cues = [crash]

    async def run(engine):
        stall(*[5] * replicas)
        task = asyncio.create_task(collect(engine.generate(PROMPT, params)))
        await update_meanwhile(engine, stall, tiny(seed=1), *[3] * (crash == "after it"))
        if crash == "after it":
            await stall.reached()
            cores.kill()
        return (await task)[-1], await engine.stats()

    if crash == "during the update":
        cores.lose_on_send = lambda sent: isinstance(sent, UpdateWeights) and cues and cues.pop()
    with start(tiny(), face=AsyncLLM, multiprocess=True, data_parallel_size=replicas) as engine:
        output, stats = asyncio.run(run(engine))
    old = one(llm, PROMPT, params)
    assert stats.restarts == bool(crash)
    assert (output.fingerprint, output.prompt_logprobs) == (old.fingerprint, old.prompt_logprobs)
    assert not output.has_one_fingerprint and old.has_one_fingerprint
    for choice, before in zip(output.outputs, old.outputs, strict=True):
        cut = choice.spans[-1].start
        assert choice.spans == [WeightSpan(0, llm.fingerprint), WeightSpan(cut, fresh.fingerprint)]
        assert piece(choice, 0, cut) == piece(before, 0, cut)
        assert piece(choice, cut) == piece(continuation(fresh, choice, cut, params))
        assert piece(choice, cut) != piece(before, cut)


def test_a_stream_names_its_spans_so_far_and_its_grammar_goes_on(tiny, llm, fresh, stall):
    constraint = StructuredOutputsParams(regex="[a-c]{8}[x-z]{30}")
    params = sampled(40, structured_outputs=constraint, output_kind=RequestOutputKind.DELTA)

    async def run(engine):
        stall(3)
        task = asyncio.create_task(collect(engine.generate(PROMPT, params)))
        await update_meanwhile(engine, stall, tiny(seed=1), 2)
        await update_meanwhile(engine, stall, tiny())
        return [output.outputs[0] for output in await task]

    with start(tiny(), face=AsyncLLM) as engine:
        deltas = asyncio.run(run(engine))
    old, new = llm.fingerprint, fresh.fingerprint
    assert deltas[0].spans == [WeightSpan(0, old)]
    assert [span.fingerprint for span in deltas[-1].spans] == [old, new, old]
    text = "".join(delta.text for delta in deltas)
    assert len(text) == 38 and set(text[:8]) <= set("abc") and set(text[8:]) <= set("xyz")


CHAT = dict(messages=[{"role": "user", "content": "a"}], max_tokens=12)
BODIES = {
    "/v1/completions": dict(prompt="a", max_tokens=12),
    "/v1/chat/completions": CHAT,
    "/v1/messages": CHAT,
    "/v1/responses": dict(input="a", max_output_tokens=12),
    "/inference/v1/generate": dict(token_ids=PROMPT, sampling_params=dict(max_tokens=12)),
}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", BODIES)
def test_a_reply_has_spans_only_if_it_met_an_update(tiny, llm, fresh, stall, path, stream):
    [route] = (route for route in POST_ROUTES if path in route.paths)

    async def last_words(engine):
        body = dict(BODIES[path], ignore_eos=True, stream=stream)
        service = Service(engine=engine, model_names=("tiny",))
        generation = await route.answer(service, body, ReplyMeta("id"))
        if not stream:
            return encode(await generation.render(await generation.run()))
        with engine.submit(generation.states) as outputs:
            chunks = [written(generation, *item) async for item in outputs]
        return encode(chunks[-1] + generation.closing_chunks())

    async def run(engine):
        stall(4)
        task = asyncio.create_task(last_words(engine))
        await update_meanwhile(engine, stall, tiny(seed=1))
        return await task, await last_words(engine)

    with start(tiny(), face=AsyncLLM) as engine:
        mixed, plain = asyncio.run(run(engine))
    spans = [WeightSpan(0, llm.fingerprint), WeightSpan(4, fresh.fingerprint)]
    assert b'"spans":' + msgspec.json.encode(spans) in mixed
    assert b'"spans"' not in plain


def test_a_request_with_only_part_of_its_prompts_rows_starts_again(tiny, fresh, stall):
    params = sampled(4, logprobs=0, prompt_logprobs=1, return_hidden_states=True)

    async def run(engine):
        stall(1)
        task = asyncio.create_task(collect(engine.generate(PROMPT, params)))
        await update_meanwhile(engine, stall, tiny(seed=1))
        return (await task)[-1]

    with start(tiny(), face=AsyncLLM, max_num_batched_tokens=16, max_num_seqs=2) as engine:
        assert bits([asyncio.run(run(engine))]) == bits([one(fresh, PROMPT, params)])


@pytest.mark.parametrize("call", ["embed", "loglikelihood", "verify"])
def test_a_call_without_spans_finishes_under_the_weights_that_it_began_with(tiny, llm, stall, call):
    given = {
        "embed": [PROMPT, PROMPT[1:], PROMPT[2:]],
        "loglikelihood": [(PROMPT[:2], PROMPT[2:])],
        "verify": one(llm, PROMPT, sampled(60)),
    }[call]

    async def run(engine):
        stall(1)
        task = asyncio.create_task(getattr(engine, call)(given))
        await update_meanwhile(engine, stall, tiny(seed=1))
        return await task

    def values(results):
        return [getattr(r, "outputs", None) or getattr(r, "logprob", None) or r for r in results]

    with start(tiny(), face=AsyncLLM, max_num_batched_tokens=16, max_num_seqs=2) as engine:
        assert values(asyncio.run(run(engine))) == values(getattr(llm, call)(given, use_tqdm=False))
        assert engine.fingerprint != llm.fingerprint
