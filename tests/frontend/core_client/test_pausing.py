"""Pausing, sleeping, and weights that come one tensor at a time."""

import asyncio
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from samebit import AsyncLLM, EnginePausedError, RequestError
from samebit.engine_core.protocol import Add
from samebit.frontend.core_client.replica import Replica
from tests import processes
from tests.checkpoints import tensors_of
from tests.engines import bits, collect, generate, one, sampled, start

PARAMS, LONG = sampled(6, logprobs=1), sampled(900, logprobs=1)


def state(llm):
    return bits(generate(llm, "the rain", PARAMS))


def load_weights(llm, pairs):
    """As TRL sent them to older releases of vLLM."""
    for pair in pairs:
        llm.llm_engine.model_executor.driver_worker.model_runner.model.load_weights([pair])


@pytest.fixture(scope="module")
def tensors(tiny):
    return list(tensors_of(tiny(seed=1)).items())


@pytest.fixture(scope="module")
def old(llm):
    return state(llm)


@pytest.fixture(scope="module")
def new(tiny):
    with start(tiny(seed=1)) as fresh:
        return state(fresh)


async def under_way(engine):
    """A long request's task, once it has a token."""
    stream = engine.generate("a", LONG)
    await anext(stream)
    return asyncio.create_task(collect(stream))


def test_a_trainers_round_ends_the_processes_and_wakes_with_the_new_weights(tiny, tensors, new):
    others = set(processes.cores())
    with start(tiny(), multiprocess=True, distributed_executor_backend="external_launcher") as llm:
        (core,) = set(processes.cores()) - others
        load_weights(llm, tensors)
        llm.sleep(level=2)
        assert processes.has_ended(core) and set(processes.cores()) == others
        with pytest.raises(EnginePausedError, match="asleep; call wake_up"):
            state(llm)
        assert not llm.wake_up(tags=["weights"]) and llm.is_sleeping()
        with pytest.raises(EnginePausedError, match="kv_cache"):
            state(llm)
        assert llm.wake_up(tags=["kv_cache"])
        assert state(llm) == new
        assert llm.stats().restarts == 0


@pytest.mark.parametrize("replicas", [1, 2])
def test_no_crash_brings_back_older_weights(tiny, cores, tensors, old, new, replicas):
    with start(tiny(), multiprocess=True, data_parallel_size=replicas) as llm:
        llm.sleep(level=2)
        llm.wake_up(tags=["weights"])
        load_weights(llm, tensors[:5])
        cores.kill()
        load_weights(llm, tensors[5:])
        llm.reset_prefix_cache()
        cores.kill()
        llm.wake_up(tags=["kv_cache"])
        assert state(llm) == new != old
        llm.sleep(level=2)
        llm.wake_up()
        cores.kill()
        assert state(llm) == new
        assert llm.stats().restarts


def test_tensors_sent_singly_are_one_update_that_no_other_thread_sees_half_of(
    tiny, cores, tensors, old, new
):
    sent = []
    cores.lose_on_send = lambda message: sent.append(type(message).__name__)
    with start(tiny()) as llm:
        load_weights(llm, tensors[:9])
        with ThreadPoolExecutor(1) as other:
            for call in (llm.reset_prefix_cache, llm.sleep, llm.wake_up):
                other.submit(call).result()
            assert other.submit(state, llm).result() == old
        buffers = [(name, tensor.clone()) for name, tensor in tensors[9:]]
        load_weights(llm, buffers)
        for _, buffer in buffers:  # a trainer goes on with them
            buffer.zero_()
        assert state(llm) == new
    assert sent.count("UpdateWeights") == 1


def test_two_threads_parts_never_mix(tiny, tensors, new):
    with start(tiny()) as llm, ThreadPoolExecutor(1) as other:
        load_weights(llm, tensors[:9])
        other.submit(load_weights, llm, [(name, -value) for name, value in tensors[:9]]).result()
        load_weights(llm, tensors[9:])
        assert state(llm) == new


def test_the_parts_of_a_thread_that_ended_are_dropped_with_an_error(tiny, tensors, old):
    with start(tiny()) as llm:
        with ThreadPoolExecutor(1) as sender:
            sender.submit(load_weights, llm, tensors[:9]).result()
        assert state(llm) == old
        with pytest.raises(ValueError, match="ended, so its parts are dropped"):
            llm.reset_prefix_cache()
        llm.reset_prefix_cache()
        assert state(llm) == old


def test_sleeping_weights_take_no_tensors(tiny, tensors, new):
    with start(tiny()) as llm:
        llm.sleep(mode="keep")
        for send in (llm.update_weights, llm.stage_weights):
            with pytest.raises(EnginePausedError, match="asleep; call wake_up"):
                send(tensors)
        llm.wake_up(tags=["weights"])
        load_weights(llm, tensors)
        llm.llm_engine.add_request("kept", "the rain", PARAMS)
        llm.wake_up()
        while not (output := llm.llm_engine.step()[-1]).finished:
            pass
        assert bits([output]) == new


def test_a_bad_tensor_drops_the_whole_update_with_an_error(tiny, tensors, old):
    with start(tiny()) as llm:
        with pytest.raises(ValueError, match="must be a tensor"):
            load_weights(llm, [*tensors[:3], ("model.norm.weight", None)])
        with pytest.raises(ValueError, match="an earlier part of this update failed"):
            load_weights(llm, tensors[4:])
        assert state(llm) == old
        load_weights(llm, [*tensors[:3], ("no.such.weight", tensors[0][1])])
        with pytest.raises(ValueError, match=r"no\.such\.weight"):
            llm.reset_prefix_cache()
        assert state(llm) == old


def test_an_unknown_tag_is_refused(llm):
    with pytest.raises(RequestError, match="tags"):
        llm.wake_up(["wieghts"])


@pytest.mark.parametrize("sleeps", [False, True])
def test_kept_requests_stand_still_and_then_go_on_with_the_same_bits(async_llm, llm, sleeps):
    async def run():
        task = await under_way(async_llm)
        await (async_llm.sleep(mode="keep") if sleeps else async_llm.pause_generation(mode="keep"))
        later = asyncio.create_task(collect(async_llm.generate("the rain", PARAMS)))
        before = await async_llm.stats()
        await asyncio.sleep(0.05)
        after = await async_llm.stats()
        assert (after.generation_tokens, after.running) == (before.generation_tokens, 0)
        assert await async_llm.is_paused() and not task.done() and not later.done()
        await (async_llm.wake_up() if sleeps else async_llm.resume_generation())
        return (await task)[-1], (await later)[-1]

    assert bits(asyncio.run(run())) == bits([one(llm, "a", LONG), one(llm, "the rain", PARAMS)])


@pytest.mark.parametrize(("mode", "reason"), [("abort", "abort"), ("wait", "length")])
def test_a_pause_ends_the_open_requests_and_takes_an_update(tiny, tensors, new, mode, reason):
    async def run(engine):
        task = await under_way(engine)
        await engine.pause_generation(mode=mode)
        assert (await engine.stats()).running == 0
        assert (await task)[-1].outputs[0].finish_reason == reason
        with pytest.raises(EnginePausedError, match="resume_generation"):
            await collect(engine.generate("a", PARAMS))
        await engine.update_weights(tensors)
        await engine.resume_generation()
        return await collect(engine.generate("the rain", PARAMS))

    with start(tiny(), face=AsyncLLM) as engine:
        assert bits(asyncio.run(run(engine))[-1:]) == new


@pytest.fixture
def endless(async_llm, monkeypatch):
    """A request that lasts until it is aborted, as the core never hears of it."""
    send = Replica.send

    def send_others(replica, message):
        if isinstance(message, Add):
            message = Add([each for each in message.requests if each.max_tokens != LONG.max_tokens])
        send(replica, message)

    async def begin():
        task = asyncio.create_task(collect(async_llm.generate("a", LONG, "endless")))
        await asyncio.sleep(0)
        await async_llm.stats()
        return task

    monkeypatch.setattr(Replica, "send", send_others)
    return begin


@pytest.mark.parametrize("call", ["update_weights", "pause_generation", "sleep"])
def test_a_call_that_timed_out_holds_nothing_back(async_llm, endless, tensors, old, call):
    async def run():
        task = await endless()
        arguments = dict(weights=tensors) if call == "update_weights" else dict(mode="wait")
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(getattr(async_llm, call)(**arguments), 0.3)
        assert not await async_llm.is_paused()
        outputs = await asyncio.wait_for(collect(async_llm.generate("the rain", PARAMS)), 60)
        await async_llm.abort("endless")
        await task
        return outputs[-1], (await collect(async_llm.generate("the rain", PARAMS)))[-1]

    assert bits(asyncio.run(run())) == old * 2


def test_a_pause_that_timed_out_leaves_the_earlier_one_in_force(async_llm, endless):
    async def run():
        task = await endless()
        await async_llm.pause_generation(mode="keep")
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(async_llm.pause_generation(mode="wait"), 0.05)
        later = asyncio.create_task(collect(async_llm.generate("the rain", PARAMS)))
        await asyncio.sleep(0.05)
        assert await async_llm.is_paused() and (await async_llm.stats()).waiting == 2
        await async_llm.resume_generation()
        await async_llm.abort("endless")
        return [(await each)[-1].outputs[0].finish_reason for each in (task, later)]

    assert asyncio.run(run()) == ["abort", "length"]


def test_an_update_that_is_cancelled_while_it_is_copied_is_never_applied(async_llm, tensors):
    began, may_go_on = threading.Event(), threading.Event()

    def slowly():
        began.set()
        assert may_go_on.wait(60)
        yield from tensors

    async def run():
        update = asyncio.create_task(async_llm.update_weights(slowly()))
        await asyncio.to_thread(began.wait)
        update.cancel()
        await asyncio.wait([update])
        may_go_on.set()

    before = async_llm.fingerprint
    asyncio.run(run())  # which waits for the copying thread
    assert asyncio.run(collect(async_llm.generate("a", PARAMS)))[-1].fingerprint == before
    assert not os.listdir(async_llm._client.updates.scratch)


def test_a_check_that_a_pause_aborts_blames_no_token(async_llm, llm):
    async def run(claim):
        await async_llm.pause_generation(mode="keep")
        check = asyncio.create_task(async_llm.verify(claim))
        while not (await async_llm.stats()).waiting:
            await asyncio.sleep(0.01)
        await async_llm.pause_generation(mode="abort")
        await async_llm.resume_generation()
        return await check

    [verdict] = asyncio.run(run(one(llm, "a", PARAMS)))
    assert not verdict and verdict.first_mismatch is None and "aborted" in verdict.reason


def test_shutdown_ends_a_sleeping_engine_and_its_kept_requests(tiny):
    async def run(engine):
        task = await under_way(engine)
        await engine.sleep(mode="keep")
        engine.shutdown()
        with pytest.raises(RuntimeError, match="shut down"):
            await task

    asyncio.run(run(start(tiny(), face=AsyncLLM)))
