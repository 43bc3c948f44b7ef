"""Starts small engines, sends them requests, and reduces results to what the promise covers."""

import asyncio

import pytest

from samebit import LLM, SamplingParams
from samebit.frontend.exactness.records import to_record

NGRAM = {"method": "ngram"}


def start(model, *, face=LLM, multiprocess=False, isa=None, **args):
    """An engine on one CPU thread, with no child process or drafts unless they are asked for."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ENGINE_MULTIPROCESSING", str(int(multiprocess)))
        if isa:
            patch.setenv("SAMEBIT_CPU_ISA", isa)
        return face(
            model, **{"num_threads": 1, "device": "cpu", "speculative_config": False} | args
        )


def generate(llm, prompts, params, **options):
    return llm.generate(prompts, params, use_tqdm=False, **options)


def greedy(max_tokens=8, **options):
    return SamplingParams(temperature=0, max_tokens=max_tokens, ignore_eos=True, **options)


def sampled(max_tokens=8, seed=1, **options):
    return SamplingParams(seed=seed, max_tokens=max_tokens, ignore_eos=True, **options)


def one(llm, prompt, params, **options):
    [output] = generate(llm, [prompt], params, **options)
    return output


def verify(llm, outputs):
    return llm.verify(outputs, use_tqdm=False)


async def collect(stream):
    return [output async for output in stream]


def streamed(engine, prompt, params, **options):
    return asyncio.run(collect(engine.generate(prompt, params, **options)))


def chosen(logprobs, token_ids):
    return [entry[token_id] for entry, token_id in zip(logprobs, token_ids, strict=True)]


def is_idle(stats):
    return (stats.running, stats.waiting, stats.kv_blocks_free) == (0, 0, stats.kv_blocks_total)


def bits(outputs):
    """Every token, text, logprob and array byte, with the seed and the fingerprint."""
    records = [to_record(output) | {"request_id": "", "num_cached_tokens": 0} for output in outputs]
    for record in records:
        del record["sampling_params"]["output_kind"]
    return records
