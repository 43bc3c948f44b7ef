"""Grammars near llguidance's limits: whether a request fails depends on that request alone."""

import asyncio
import bisect
import os
import signal
import threading
from dataclasses import replace

import pytest

from samebit import AsyncLLM, RequestFailedError, SamplingParams, StructuredOutputsParams
from samebit.engine_core.constraint import Constraint
from tests.checkpoints import SMOL
from tests.engines import NGRAM, bits, generate, start, verify


def constrained(max_tokens, *, regex, **options):
    constraint = StructuredOutputsParams(regex=regex)
    return SamplingParams(structured_outputs=constraint, max_tokens=max_tokens, **options)


def fails(llm, params, prompt="a"):
    try:
        generate(llm, prompt, params)
    except RequestFailedError as error:
        assert "budget" in str(error)
        return True
    return False


async def answer(engine, params, prompt="a"):
    return [output async for output in engine.generate(prompt, params)][-1]


def test_a_request_fails_at_one_token_whatever_ran_before_and_however_it_is_drafted(tiny, llm):
    pair = llm.tokenizer.convert_tokens_to_ids(["e", "tt"])  # few, so that there are drafts
    regex = r"(\w{1,30}\s?){1,200}"
    params = constrained(32, regex=regex, seed=1, temperature=9, allowed_token_ids=pair)
    # An output's last token needs no mask after it, so the length finds the mask that fails.
    longest = bisect.bisect(
        range(1, 32), False, key=lambda count: fails(llm, replace(params, max_tokens=count))
    )
    assert 10 < longest < 31
    fits, too_long = (replace(params, max_tokens=count) for count in (longest, longest + 1))
    alone = generate(llm, "a", fits)
    assert all(verify(llm, alone))
    with start(tiny(), speculative_config=NGRAM) as drafting:
        with pytest.raises(RequestFailedError, match="index 0") as failure:
            generate(drafting, ["a", "a"], [too_long, fits])
        stats = drafting.stats()
    assert bits(failure.value.outputs[1:]) == bits(alone)
    assert stats.draft_tokens > stats.draft_tokens_accepted > 0


def test_slow_masks_delay_neither_plain_requests_nor_other_grammars(tiny, monkeypatch):
    began, may_end, advance = threading.Semaphore(0), threading.Event(), Constraint.advance

    def advance_slowly(self, token):
        if token == slow_token:
            began.release()
            assert may_end.wait(60)
        advance(self, token)

    async def run():
        slow = [asyncio.create_task(answer(engine, constrained(2, regex="x+", n=n))) for n in sizes]
        for _ in sizes:
            assert await asyncio.to_thread(began.acquire, timeout=60)
        assert (await answer(engine, constrained(9, regex="[0-9]{4}"))).outputs[0].text.isdigit()
        assert (await answer(engine, SamplingParams())).finished
        assert not any(task.done() for task in slow)
        may_end.set()
        assert [len(output.outputs) for output in await asyncio.gather(*slow)] == sizes

    sizes = [1] * 20 + [60]  # more than there are threads, and more choices than slots
    monkeypatch.setattr(Constraint, "advance", advance_slowly)
    with start(tiny(), face=AsyncLLM, max_num_seqs=48) as engine:
        slow_token = engine.tokenizer.convert_tokens_to_ids("x")
        try:
            asyncio.run(run())
        finally:
            may_end.set()


@pytest.mark.slow
def test_a_plain_stream_outruns_a_really_ambiguous_grammar(tiny):
    ambiguous = StructuredOutputsParams(grammar="start: e\ne: e e | /[a-z ]/")
    params = SamplingParams(structured_outputs=ambiguous, seed=1, max_tokens=200, min_tokens=200)

    async def run():
        slow = engine.generate("a", params)
        while (before := len((await anext(slow)).outputs[0].token_ids)) < 50:
            pass
        await answer(engine, SamplingParams(max_tokens=48, ignore_eos=True))
        after = len((await anext(slow)).outputs[0].token_ids)
        await slow.aclose()
        return after - before

    with start(tiny(), face=AsyncLLM) as engine:
        assert asyncio.run(run()) < 40  # in step with each other, both would write 48 tokens


@pytest.mark.slow
def test_a_real_models_request_is_not_failed_by_an_earlier_one():
    short = constrained(4, regex=r"(\w+\s?){1,200}", seed=1)
    with start(SMOL) as llm:
        prompt = "Once upon a time there was a "
        before = generate(llm, prompt, short)
        assert fails(llm, replace(short, seed=2, max_tokens=60, min_tokens=60), prompt)
        assert bits(generate(llm, prompt, short)) == bits(before)


@pytest.mark.slow
def test_a_real_models_costly_grammar_goes_on_after_a_kill():
    params = constrained(40, regex=r"(\w+\s?){1,110}", temperature=0, seed=0)
    prompt = "Once upon a time there was a "

    async def run():
        calm, victims = (
            await answer(engine, params, prompt),
            [engine._client.supervisors[0].replica.pid],
        )
        async for output in engine.generate(prompt, params):
            if len(output.outputs[0].token_ids) >= 25 and victims:
                assert not output.finished
                os.kill(victims.pop(), signal.SIGKILL)
        assert bits([output]) == bits([calm])
        assert (await engine.stats()).restarts == 1

    with start(SMOL, face=AsyncLLM, multiprocess=True) as engine:
        asyncio.run(run())
