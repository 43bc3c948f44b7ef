"""Many streams write less often, but only where writing would take a core from the kernels."""

import asyncio
from contextlib import ExitStack

import pytest

from samebit import AsyncLLM
from samebit.frontend.protocols.completions import TextCompletion
from samebit.frontend.protocols.requests import CompletionRequest
from samebit.frontend.protocols.service import ReplyMeta, Service
from samebit.frontend.server import pacing

NUM_TOKENS = 200


@pytest.fixture(scope="module")
def engine(tiny):
    with AsyncLLM(tiny(), num_threads=1, max_num_seqs=1) as engine:
        yield engine


@pytest.fixture
def pauses(monkeypatch):
    """The length of each pause that a stream takes."""
    taken, sleep = [], asyncio.sleep
    monkeypatch.setattr(asyncio, "sleep", lambda seconds: taken.append(seconds) or sleep(seconds))
    return taken


async def read_stream(service, num_others):
    """The texts of a stream's chunks, while others are open behind it in the queue."""
    request = CompletionRequest(
        prompt="go", seed=1, max_tokens=NUM_TOKENS, ignore_eos=True, stream=True
    )
    generations = [
        await TextCompletion.prepare(service, request, ReplyMeta("id"))
        for _ in range(1 + num_others)
    ]
    with ExitStack() as stack:
        first, *_ = [stack.enter_context(generation.stream()) for generation in generations]
        return [chunk.choices[0].text async for group in first for chunk in group]


def serving(engine, *, is_paced):
    return Service(engine=engine, model_names=("tiny",), pacer=pacing.Pacer(is_on=is_paced))


def test_a_crowded_stream_pauses_for_a_tenth_of_a_second_at_most_and_loses_nothing(engine, pauses):
    service = serving(engine, is_paced=True)
    for _ in range(20):  # on a busy machine, every token may be there before the first chunk
        crowded = asyncio.run(read_stream(service, num_others=80))
        if pauses:
            break
    assert set(pauses) == {0.1}
    pauses.clear()
    alone = asyncio.run(read_stream(service, num_others=0))
    assert not pauses
    assert "".join(crowded) == "".join(alone)


def test_without_pacing_no_stream_pauses(engine, pauses):
    assert asyncio.run(read_stream(serving(engine, is_paced=False), num_others=80))
    assert not pauses


@pytest.mark.parametrize(("cores", "competes"), [(1, True), (2, False)])
def test_the_server_competes_only_if_the_kernels_leave_it_no_core(
    engine, monkeypatch, cores, competes
):
    monkeypatch.setattr(pacing, "usable_cores", lambda: cores)
    assert asyncio.run(pacing.competes_for_cores(engine)) is competes
