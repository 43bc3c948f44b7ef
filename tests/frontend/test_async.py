"""`AsyncLLM`: streams, event loops, cancellation and admission."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch
import uvloop

from samebit import (
    AsyncEngineArgs,
    AsyncLLM,
    EngineDeadError,
    Limits,
    QueueFullError,
    RequestError,
    RequestOutputKind,
)
from samebit.frontend.model.tokenizer import Codec
from tests.engines import bits, collect, greedy, is_idle, one, sampled, start, streamed

DELTA, FINAL_ONLY = RequestOutputKind.DELTA, RequestOutputKind.FINAL_ONLY
RICH = sampled(200, n=2, logprobs=1, prompt_logprobs=1, return_logits=True, stop="never said")


async def until(engine, condition):
    async with asyncio.timeout(60):
        while not condition(stats := await engine.stats()):
            await asyncio.sleep(0.002)
    return stats


def test_start_leaves_the_event_loop_free_while_the_model_loads(tiny, llm):
    async def run():
        starting, turns = asyncio.create_task(AsyncLLM.start(tiny(), num_threads=1)), 0
        while not starting.done():
            turns += 1
            await asyncio.sleep(0.001)
        async with starting.result() as engine:
            await engine.check_ready()
            return turns, await collect(engine.generate("a", sampled(output_kind=FINAL_ONLY)))

    turns, outputs = asyncio.run(run())
    assert turns > 5 and bits(outputs) == bits([one(llm, "a", sampled())])


def test_deltas_join_to_the_unstreamed_result(async_llm, llm):
    whole = one(llm, "the rain", RICH)
    outputs = streamed(async_llm, "the rain", replace(RICH, output_kind=DELTA), request_id="r")
    assert len(outputs) > 1
    assert [(o.request_id, o.finished) for o in outputs[-2:]] == [("r", False), ("r", True)]
    assert [o.prompt_logprobs for o in outputs if o.prompt_logprobs] == [whole.prompt_logprobs]
    assert outputs[0].prompt_logprobs
    for choice in whole.outputs:
        deltas = [c for output in outputs for c in output.outputs if c.index == choice.index]
        assert "".join(delta.text for delta in deltas) == choice.text
        assert [i for delta in deltas for i in delta.token_ids] == choice.token_ids
        assert [entry for delta in deltas for entry in delta.logprobs] == choice.logprobs
        assert torch.cat([delta.logits for delta in deltas]).equal(choice.logits)
        assert [delta.finish_reason for delta in deltas] == [None] * (len(deltas) - 1) + ["length"]
        assert deltas[-1].cumulative_logprob == choice.cumulative_logprob


def test_cumulative_outputs_are_snapshots_of_the_final_one(async_llm):
    *earlier, last = streamed(async_llm, "the rain", RICH)
    assert len(earlier[0].outputs[0].token_ids) < 200
    for output in earlier:
        for part, whole in zip(output.outputs, last.outputs, strict=True):
            count = len(part.token_ids)
            assert whole.text.startswith(part.text)
            assert (part.token_ids, part.logprobs) == (
                whole.token_ids[:count],
                whole.logprobs[:count],
            )
            assert part.logits.equal(whole.logits[:count])


def test_final_only_gives_one_output_with_every_choice(async_llm, llm):
    outputs = streamed(async_llm, "the rain", replace(RICH, output_kind=FINAL_ONLY))
    assert bits(outputs) == bits([one(llm, "the rain", RICH)])
    times = outputs[0].metrics
    assert times.arrival_time < times.first_token_time <= times.last_token_time


def test_a_reader_that_takes_nothing_loses_nothing_and_blocks_nobody(async_llm, llm):
    async def run():
        jobs = await async_llm.prepare(["a"], sampled(500, output_kind=DELTA))
        stream = async_llm.submit(jobs)
        assert (await collect(async_llm.generate("b", greedy())))[-1].finished
        await until(async_llm, is_idle)
        return await collect(stream)

    [(_, output)] = asyncio.run(run())
    assert output.outputs == one(llm, "a", sampled(500)).outputs


def test_a_waiting_handler_gets_the_rest_merged_and_a_failing_one_harms_no_other(async_llm, llm):
    outputs, params = [], sampled(500, output_kind=DELTA)

    def wait_for_the_end(index, output):
        outputs.append(output.outputs[0])
        return lambda: until(async_llm, is_idle)

    async def read(handler):
        with async_llm.submit(await async_llm.prepare(["a"], params)) as stream:
            await stream.for_each(handler)

    async def run():
        readers = read(lambda *_: 1 / 0), read(wait_for_the_end)
        return await asyncio.gather(*readers, return_exceptions=True)

    failure, result = asyncio.run(run())
    assert isinstance(failure, ZeroDivisionError) and result is None
    assert len(outputs) <= 2
    assert "".join(each.text for each in outputs) == one(llm, "a", sampled(500)).outputs[0].text


def read_after_a_pause(engine, begin):
    """Returns what `begin(stream, other)` gives. Both streams get their one output in one step."""

    async def run():
        jobs = await engine.prepare(["a", "b"], greedy(1))
        await engine.pause_generation(mode="keep")
        with engine.submit(jobs[:1]) as stream, engine.submit(jobs[1:]) as other:
            reading = asyncio.create_task(begin(stream, other))
            await asyncio.sleep(0.01)
            await engine.resume_generation()
            return await asyncio.wait_for(reading, 10)

    return asyncio.run(run())


def test_a_read_that_follows_a_cancelled_one_is_woken(async_llm):
    async def read_twice(stream, other):
        given_up = asyncio.ensure_future(anext(stream))
        await asyncio.wait([given_up], timeout=0)
        given_up.cancel()
        return await anext(stream)

    _, output = read_after_a_pause(async_llm, read_twice)
    assert output.finished


def test_an_error_that_no_future_takes_stops_only_its_own_stream(async_llm):
    async def read_both(stream, other):
        readers = stream.for_each(lambda *_: next(iter(()))), other.for_each(lambda *_: None)
        return await asyncio.gather(*readers, return_exceptions=True)

    failure, result = read_after_a_pause(async_llm, read_both)
    assert isinstance(failure.__cause__, StopIteration) and result is None


@pytest.mark.parametrize("mode", ["1", "0"], ids=["process", "thread"])
def test_one_engine_serves_many_loops_in_turn_and_at_once(tiny, llm, monkeypatch, mode):
    monkeypatch.setenv("ENGINE_MULTIPROCESSING", mode)

    def answer(run):
        return run(collect(engine.generate("a", sampled(50))))[-1].outputs

    # The thread that builds it ends at once, which must not take the core with it.
    with ThreadPoolExecutor(1) as pool:
        args = AsyncEngineArgs(model=tiny(), num_threads=1, device="cpu")
        engine = pool.submit(AsyncLLM.from_engine_args, args).result()
    with engine, ThreadPoolExecutor(4) as pool:
        answers = [answer(asyncio.run), answer(asyncio.run)]
        answers += pool.map(answer, [asyncio.run, uvloop.run] * 2)
        assert asyncio.run(engine.stats()).restarts == 0
    assert answers == [one(llm, "a", sampled(50)).outputs] * 6


async def by_cancelling(engine, params):
    task = asyncio.create_task(collect(engine.generate("a", params)))
    await until(engine, lambda stats: stats.running)
    task.cancel()
    await asyncio.wait([task])


async def by_breaking(engine, params):
    async for _ in engine.generate("a", params):
        break
    for _ in range(3):  # the loop closes a dropped generator in a task of its own
        await asyncio.sleep(0)


async def by_dropping(engine, params):
    stream = engine.submit(await engine.prepare(["a", "b"], params))
    await until(engine, lambda stats: stats.running)
    del stream


@pytest.mark.parametrize(
    ("leave", "kind"),
    [
        (by_cancelling, DELTA),
        (by_cancelling, FINAL_ONLY),
        (by_breaking, DELTA),
        (by_dropping, DELTA),
    ],
)
def test_leaving_a_stream_stops_its_work_and_frees_its_blocks(async_llm, leave, kind):
    async def run():
        before = await async_llm.stats()
        await leave(async_llm, sampled(1000, n=64, output_kind=kind))
        after = await async_llm.stats()
        assert is_idle(after)
        assert after.steps - before.steps < 1000
        await asyncio.sleep(0.05)
        assert (await async_llm.stats()).steps == after.steps

    asyncio.run(run())


def test_abort_ends_every_request_with_that_id_and_no_other(async_llm, llm):
    async def run():
        streams = [async_llm.generate("a", sampled(1000, n=8), name) for name in ("x", "x", "y")]
        await asyncio.gather(*map(anext, streams))
        await async_llm.abort("x")
        await async_llm.abort("nobody")
        return [(await collect(stream))[-1] for stream in streams]

    *aborted, other = asyncio.run(run())
    assert other.outputs[0].finish_reason == "length"
    for output in aborted:
        [choice, *_] = output.outputs
        assert (output.finished, choice.finish_reason) == (True, "abort")
        assert choice.token_ids == other.outputs[0].token_ids[: len(choice.token_ids)]


def test_aborting_a_numbered_request_spares_those_without_an_id(async_llm):
    async def run():
        stream = async_llm.generate("a", greedy(600))
        first = await anext(stream)
        await async_llm.abort(map(str, range(10_000)))
        return first, await collect(stream)

    first, later = asyncio.run(run())
    assert not first.finished
    assert later[-1].outputs[0].finish_reason == "length"


def test_a_long_prompt_is_tokenized_off_the_loop_and_can_be_aborted_meanwhile(
    async_llm, monkeypatch
):
    entered, released, encode = threading.Event(), threading.Event(), Codec.encode

    def slow_encode(self, text, **options):
        if len(text) > 10_000:
            entered.set()
            assert released.wait(60)
        return encode(self, text, **options)

    async def run():
        cut = {"truncate_prompt_tokens": 8}
        stream = async_llm.generate("a " * 10_000, sampled(1000, n=8), "x", tokenization_kwargs=cut)
        task = asyncio.create_task(collect(stream))
        await asyncio.to_thread(entered.wait, 60)
        assert (await collect(async_llm.generate("b", greedy())))[-1].finished
        await async_llm.abort("x")
        released.set()
        return (await task)[-1]

    monkeypatch.setattr(Codec, "encode", slow_encode)
    assert asyncio.run(run()).outputs[0].finish_reason == "abort"


def test_parameters_and_ids_are_copied_when_a_request_is_prepared(async_llm, llm):
    async def run():
        ids, params = [5, 6, 7], sampled(allowed_token_ids=[8, 9])
        jobs = await async_llm.prepare([ids], params)
        ids.clear()
        params.allowed_token_ids.clear()
        params.max_tokens = 1
        return (await collect(async_llm.submit(jobs)))[-1][1]

    output = asyncio.run(run())
    assert output.outputs == one(llm, [5, 6, 7], sampled(allowed_token_ids=[8, 9])).outputs
    assert output.sampling_params.allowed_token_ids == [8, 9]


def test_past_the_waiting_limit_a_request_is_refused_until_there_is_room(tiny):
    async def run():
        limits = Limits(max_waiting_requests=14)
        async with start(tiny(), face=AsyncLLM, max_num_seqs=2, limits=limits) as engine:
            with engine.submit(await engine.prepare(["a"], sampled(1000, n=16))):
                with pytest.raises(QueueFullError, match="max_waiting_requests allow 16"):
                    await collect(engine.generate("b", greedy()))
                patient = engine.submit(await engine.prepare(["b"], greedy()), wait=True)
                assert (await until(engine, lambda stats: stats.running)).waiting == 15
            assert (await collect(patient))[-1][1].finished
            assert (await collect(engine.generate("b", greedy())))[-1].finished
            with pytest.raises(RequestError, match="17 sequences"):
                await collect(engine.generate("b", greedy(n=17)))

    asyncio.run(run())


def test_awaited_calls_give_what_blocking_ones_do(async_llm, llm):
    output, pairs = one(llm, "a", sampled()), [("the rain", " in spain")]

    async def run():
        assert await async_llm.reset_prefix_cache()
        assert await async_llm.tokenize("a") == output.prompt_token_ids
        assert [verdict.ok for verdict in await async_llm.verify([output])] == [True]
        return await async_llm.loglikelihood(pairs)

    assert asyncio.run(run()) == llm.loglikelihood(pairs, use_tqdm=False)


def test_shutdown_ends_open_streams_and_later_calls_with_an_error(tiny):
    async def run():
        engine = start(tiny(), face=AsyncLLM)
        task = asyncio.create_task(collect(engine.generate("a", sampled(1000, n=64))))
        await until(engine, lambda stats: stats.running)
        await engine.check_health()
        engine.shutdown()
        engine.shutdown()
        for call in (task, engine.check_health(), engine.stats(), collect(engine.generate("a"))):
            with pytest.raises(EngineDeadError, match="shut down"):
                await call

    asyncio.run(run())
