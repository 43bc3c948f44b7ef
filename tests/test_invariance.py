"""The promise, end to end: each request's result alone is its result under every condition."""

import asyncio
import random
from dataclasses import replace
from typing import NamedTuple

import psutil
import pytest

from samebit import AsyncLLM, SamplingParams, TokensPrompt
from samebit.engine_core import core
from samebit.kernels.cpu.backend import CpuBackend, available_isas
from tests.checkpoints import SMOL
from tests.engines import bits, generate, start

ISAS = ["portable", "dotprod", "avx2", "avx_vnni", "avx512", "avx512_vnni", "avx512_bf16"]
STYLES = [
    dict(temperature=0),
    dict(temperature=0, repetition_penalty=2.0, prompt_logprobs=1),
    dict(temperature=0.8, top_p=0.9, return_logits=True),
    dict(temperature=1.0, n=2, frequency_penalty=0.5, presence_penalty=0.3),
    dict(temperature=1.3, top_k=20, min_p=0.01, logprobs_mode="processed_logprobs"),
    dict(temperature=0, logit_bias={7: 2.0}, return_hidden_states=True, return_prompt_logits=True),
]
LENGTHS = [15, 16, 17, 33, 1, 64, 65, 40, 130, 5, 48, 300]
NUM_TOKENS = 20


class Workload(NamedTuple):
    model: str
    prompts: list
    params: list
    alone: list

    def run(self, **args):
        """Assert that all requests at once give what each gave alone, and return the stats."""
        with start(self.model, **args) as llm:
            assert bits(generate(llm, self.prompts, self.params)) == self.alone
            return llm.stats()


@pytest.fixture(
    scope="module",
    params=[
        ("llama", "bfloat16"),
        ("qwen3", "float16"),
        ("mistral", "bfloat16"),
        ("gpt2", "float32"),
        pytest.param(("qwen2", "float32"), marks=pytest.mark.slow),
        pytest.param(None, marks=pytest.mark.slow),
    ],
    ids=lambda kind: "-".join(kind) if kind else "smol",
)
def workload(request, tiny):
    model = tiny(*request.param) if request.param else SMOL
    rng = random.Random(0)
    stem = rng.choices(range(3, 300), k=32)
    prompts = [
        TokensPrompt(prompt_token_ids=(stem + rng.choices(range(3, 300), k=length))[:length])
        for length in LENGTHS
    ]
    common = dict(max_tokens=NUM_TOKENS, ignore_eos=True, logprobs=2)
    params = [
        SamplingParams(seed=index, **common, **STYLES[index % len(STYLES)])
        for index in range(len(prompts))
    ]
    with start(model, enable_prefix_caching=False, max_num_seqs=1) as llm:
        alone = [generate(llm, [p], [s])[0] for p, s in zip(prompts, params, strict=True)]
    return Workload(model, prompts, params, bits(alone))


def test_the_batch_changes_no_bit(workload):
    stats = workload.run(enable_prefix_caching=False)
    assert stats.steps < 2 * NUM_TOKENS  # so the requests did share their steps


def test_the_process_mode_changes_no_bit(workload):
    workload.run(multiprocess=True)


def test_arrival_order_and_timing_change_no_bit(workload):
    order = random.Random(1).sample(range(len(LENGTHS)), len(LENGTHS))
    results, joined_a_running_batch = {}, []

    async def send(engine, index, started):
        async for output in engine.generate(workload.prompts[index], workload.params[index]):
            results[index] = output
            started.set()

    async def send_all(engine):
        # A request that outlasts the rest, so that each of them joins a batch in mid-flight.
        endless = SamplingParams(max_tokens=1000, ignore_eos=True, n=2)
        background = engine.generate({"prompt_token_ids": [5]}, endless)
        await anext(background)
        async with asyncio.TaskGroup() as tasks:
            for index in order:
                joined_a_running_batch.append((await engine.stats()).running > 0)
                tasks.create_task(send(engine, index, started := asyncio.Event()))
                await started.wait()
        await background.aclose()

    with start(workload.model, face=AsyncLLM) as engine:
        asyncio.run(send_all(engine))
    assert any(joined_a_running_batch)
    assert bits(results[index] for index in range(len(LENGTHS))) == workload.alone


@pytest.mark.parametrize("budget", [3, 16, 50])
def test_the_step_budget_changes_no_bit(workload, budget):
    stats = workload.run(max_num_batched_tokens=budget, enable_prefix_caching=False)
    assert stats.steps >= (sum(LENGTHS) + len(LENGTHS) * (NUM_TOKENS - 1)) / budget


@pytest.mark.parametrize("block_size", [1, 7, 32, 128])
def test_the_block_size_changes_no_bit(workload, block_size):
    with start(workload.model, block_size=block_size) as llm:
        assert bits(generate(llm, workload.prompts, workload.params)) == workload.alone
        again = generate(llm, [workload.prompts[8]], SamplingParams(max_tokens=1))
    assert again[0].num_cached_tokens == (LENGTHS[8] - 1) // block_size * block_size


def test_cache_hits_change_no_bit(workload):
    with start(workload.model) as llm:
        generate(llm, workload.prompts, workload.params)
        warm = generate(llm, workload.prompts, workload.params)
    assert warm[8].num_cached_tokens == 128
    assert bits(warm) == workload.alone


@pytest.mark.parametrize("caching", [True, False])
def test_preemption_changes_no_bit(workload, caching):
    stats = workload.run(
        num_gpu_blocks_override=20, max_num_batched_tokens=64, enable_prefix_caching=caching
    )
    assert stats.preemptions > 0
    assert stats.kv_blocks_free == stats.kv_blocks_total == 20


@pytest.mark.parametrize("num_threads", [2, 3, 7])
def test_the_thread_count_changes_no_bit(workload, num_threads):
    before = psutil.Process().num_threads()
    with start(workload.model, num_threads=num_threads) as llm:
        assert bits(generate(llm, workload.prompts, workload.params)) == workload.alone
        with_pool = psutil.Process().num_threads() - before
    with start(workload.model, num_threads=1) as llm:
        generate(llm, workload.prompts[:1], workload.params[:1])
        assert with_pool - (psutil.Process().num_threads() - before) == num_threads - 1


@pytest.mark.parametrize("isa", ISAS)
def test_the_instruction_set_changes_no_bit(workload, isa):
    if isa not in available_isas():
        pytest.skip(f"this CPU has no {isa}")
    assert workload.run(isa=isa).cpu_isa == isa


def test_scheduling_a_step_ahead_changes_no_bit(workload, monkeypatch):
    depths, collect = set(), core.EngineCore._collect

    def collect_and_note_depth(self):
        depths.add(len(self._in_flight))
        collect(self)

    monkeypatch.setattr(CpuBackend, "pipeline_depth", 2)
    monkeypatch.setattr(core.EngineCore, "_collect", collect_and_note_depth)
    assert workload.run(num_gpu_blocks_override=20).preemptions > 0
    assert max(depths) == 2


def test_what_else_a_request_asks_for_changes_no_token(workload):
    bare = dict(
        logprobs=None,
        prompt_logprobs=None,
        return_logits=False,
        return_prompt_logits=False,
        return_hidden_states=False,
    )
    with start(workload.model) as llm:
        full = generate(llm, workload.prompts, workload.params)
        plain = generate(llm, workload.prompts, [replace(p, **bare) for p in workload.params])
    assert [[c.token_ids for c in o.outputs] for o in plain] == [
        [c.token_ids for c in o.outputs] for o in full
    ]
