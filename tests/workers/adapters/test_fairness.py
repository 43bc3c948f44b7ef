"""A request waits only for what it needs, however many adapters compete for the slots."""

import asyncio
import time

import pytest

from samebit import AsyncLLM, StructuredOutputsParams
from samebit.executor.single import SingleExecutor
from samebit.kernels.cpu.backend import CpuBackend
from tests.engines import collect, generate, sampled, start

DIGITS = sampled(4, structured_outputs=StructuredOutputsParams(regex="[0-9]{3}"))


@pytest.fixture
def one_slot(model, monkeypatch):
    """Its steps are slow, so that a long request surely outlasts all that may pass it."""
    submit = SingleExecutor.submit
    monkeypatch.setattr(SingleExecutor, "submit", lambda *args: (time.sleep(0.01), submit(*args)))
    with start(model, face=AsyncLLM, enable_lora=True, max_num_seqs=2) as engine:
        yield engine


def submit(engine, params, adapter, name=None):
    return asyncio.create_task(collect(engine.generate("a", params, name, lora_request=adapter)))


async def overtaking(engine, adapters, rivals, overtake):
    """Runs `overtake` while the first adapter holds the slot, and `rivals` wait for it."""
    pinned = [await engine.pin_adapter(adapter) for adapter in adapters[:2]]
    holder = engine.generate("a", sampled(900), "holder", lora_request=pinned[0])
    await anext(holder)
    waiting = [submit(engine, params, pinned[1], "rival") for params in rivals]
    while (await engine.stats()).waiting < len(rivals):
        assert not any(task.done() for task in waiting)
    await overtake(pinned[0])
    await engine.abort("holder")
    assert (await collect(holder))[-1].outputs[0].finish_reason == "abort"
    return [outputs[-1].outputs[0] for outputs in await asyncio.gather(*waiting)]


def test_an_aborted_request_for_another_adapter_holds_nobody_back(one_slot, adapters):
    async def overtake(adapter):
        await one_slot.abort("rival")
        await submit(one_slot, sampled(2), adapter)

    [rival] = asyncio.run(overtaking(one_slot, adapters, [sampled(2)], overtake))
    assert rival.finish_reason == "abort"


def test_structured_requests_that_wait_for_an_adapter_hold_no_matcher(one_slot, adapters):
    async def overtake(adapter):
        await submit(one_slot, DIGITS, None)

    rivals = asyncio.run(overtaking(one_slot, adapters, [DIGITS] * 6, overtake))
    assert all(rival.text.isdigit() for rival in rivals)


def test_a_request_goes_to_the_replica_that_has_a_slot_for_it(model, adapters, cores):
    a, b, _ = adapters
    with start(model, enable_lora=True, data_parallel_size=2) as llm:
        generate(llm, ["a"] * 6, sampled(2), lora_request=[a, a, b, b, b, a])
    digests = [[each.adapter for added in core.added for each in added] for core in cores.all]
    assert [(len(each), len(set(each))) for each in digests] == [(3, 1), (3, 1)]


def test_ten_times_the_slots_reserve_ten_times_the_memory(model, monkeypatch):
    reserved, low_rank = [], CpuBackend.low_rank

    def counted(backend, num_slots, max_rank, outputs, inputs):
        reserved[-1] += num_slots * max_rank * (outputs + inputs)
        return low_rank(backend, num_slots, max_rank, outputs, inputs)

    monkeypatch.setattr(CpuBackend, "low_rank", counted)
    for num_slots in (4, 40):
        reserved.append(0)
        start(model, enable_lora=True, max_loras=num_slots).shutdown()
    assert reserved[1] == 10 * reserved[0] > 0
