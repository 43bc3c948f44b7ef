"""Small things that several of these tests need."""

import asyncio
import json
import shutil
import time
from pathlib import Path

from samebit import SamplingParams


def greedy(max_tokens=8, **options):
    return SamplingParams(temperature=0, max_tokens=max_tokens, ignore_eos=True, **options)


def sampled(max_tokens=8, seed=1, **options):
    return SamplingParams(seed=seed, max_tokens=max_tokens, ignore_eos=True, **options)


def one(llm, prompt, params, **options):
    [output] = llm.generate([prompt], params, use_tqdm=False, **options)
    return output


async def collect(stream):
    return [output async for output in stream]


def streamed(engine, prompt, params, **options):
    return asyncio.run(collect(engine.generate(prompt, params, **options)))


def chosen(logprobs, token_ids):
    return [entry[token_id] for entry, token_id in zip(logprobs, token_ids, strict=True)]


def is_idle(stats):
    return (stats.running, stats.waiting, stats.kv_blocks_free) == (0, 0, stats.kv_blocks_total)


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.002)


def edited_copy(folder, destination, name, **changes):
    """A copy of a checkpoint, with some keys of one JSON file changed."""
    copy = Path(shutil.copytree(folder, destination))
    path = copy / name
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    return copy
