"""Many streams write less often, but only where writing would take a core from the kernels."""

import asyncio
from contextlib import ExitStack
from dataclasses import replace
from types import SimpleNamespace

import httpx
import pytest
from msgspec import structs

from samebit.frontend.protocols.service import Service
from samebit.frontend.results.request_state import Delta
from samebit.frontend.results.stream import Stream
from samebit.frontend.server import pacing
from samebit.frontend.server.app import build_app
from tests.servers import read_events

BODY = dict(prompt="go", seed=1, max_tokens=9, ignore_eos=True, return_token_ids=True)


@pytest.fixture
def token_by_token(monkeypatch):
    """A stream gives each token alone, and then has nothing ready, however far the core is."""

    async def split(stream, handler):
        async for index, output in stream:
            (choice,) = output.outputs
            for token_id in choice.token_ids[:-1]:
                early = replace(choice, token_ids=[token_id], text="", finish_reason=None)
                await hand(handler, index, output, outputs=[early], finished=False)
            last = replace(choice, token_ids=choice.token_ids[-1:])
            await hand(handler, index, output, outputs=[last])

    async def hand(handler, index, output, **fields):
        output = (structs.replace if isinstance(output, Delta) else replace)(output, **fields)
        if rest := handler(index, output):
            await rest()

    monkeypatch.setattr(Stream, "for_each", split)
    monkeypatch.setattr(Stream, "has_output", False)


@pytest.mark.parametrize(
    ("is_on", "num_others", "seconds"),
    [(True, 80, [0.1]), (True, 2, [0.004]), (True, 0, []), (False, 80, [])],
)
def test_a_paced_stream_pauses_between_tokens_for_the_others_sake(
    async_llm, token_by_token, monkeypatch, is_on, num_others, seconds
):
    pauses, pacer = [], pacing.Pacer(is_on=is_on)
    clock = SimpleNamespace(sleep=lambda seconds: pauses.append(seconds) or asyncio.sleep(0))
    monkeypatch.setattr(pacing, "asyncio", clock)
    service = Service(engine=async_llm, model_names=("tiny",))
    transport = httpx.ASGITransport(build_app(service, max_open_requests=1, pacer=pacer))
    http = httpx.AsyncClient(transport=transport, base_url="http://localhost")
    with ExitStack() as others:
        for _ in range(num_others):
            others.enter_context(pacer.counting())
        response = asyncio.run(http.post("/v1/completions", json=dict(BODY, stream=True)))
    assert [len(chunk["choices"][0]["token_ids"]) for chunk in read_events(response)] == [1] * 9
    assert pauses == seconds * 8


@pytest.mark.parametrize(("cores", "competes"), [(1, True), (2, False)])
def test_the_server_competes_only_if_the_kernels_leave_it_no_core(
    async_llm, monkeypatch, cores, competes
):
    monkeypatch.setattr(pacing, "usable_cores", lambda: cores)
    assert asyncio.run(pacing.competes_for_cores(async_llm)) is competes
