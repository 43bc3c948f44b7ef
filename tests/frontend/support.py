"""Small things that several of these tests need."""

import asyncio

from samebit import SamplingParams
from tests.engines import generate


def greedy(max_tokens=8, **options):
    return SamplingParams(temperature=0, max_tokens=max_tokens, ignore_eos=True, **options)


def sampled(max_tokens=8, seed=1, **options):
    return SamplingParams(seed=seed, max_tokens=max_tokens, ignore_eos=True, **options)


def one(llm, prompt, params, **options):
    [output] = generate(llm, [prompt], params, **options)
    return output


async def collect(stream):
    return [output async for output in stream]


def streamed(engine, prompt, params, **options):
    return asyncio.run(collect(engine.generate(prompt, params, **options)))


def chosen(logprobs, token_ids):
    return [entry[token_id] for entry, token_id in zip(logprobs, token_ids, strict=True)]


def is_idle(stats):
    return (stats.running, stats.waiting, stats.kv_blocks_free) == (0, 0, stats.kv_blocks_total)
