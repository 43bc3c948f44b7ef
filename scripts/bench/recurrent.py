"""Measure recurrent layers on the shape of Qwen3.5-0.8B, with random weights.

python -m scripts.bench.recurrent [share] [second_turn]
"""

import contextlib
import gc
import json
import os
import statistics
import tempfile
import time
from pathlib import Path

from samebit import LLM, SamplingParams
from samebit.frontend.cli.workloads import Workload
from samebit.kernels.cpu.backend import CpuBackend
from scripts.bench.breakdown import shares_of
from scripts.bench.report import Target
from scripts.bench.timing import main
from tests.workers.published import PUBLISHED

BLOCK_SIZE = 16


@contextlib.contextmanager
def _engine():
    os.environ["ENGINE_MULTIPROCESSING"] = "0"  # so that the backend is within reach
    settings = dict(load_format="dummy", skip_tokenizer_init=True, block_size=BLOCK_SIZE)
    others = _backends()
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(PUBLISHED["Qwen3.5-0.8B"]))
        with LLM(folder, device="cpu", dtype="bfloat16", **settings) as llm:
            (backend,) = (each for each in _backends() if each not in others)
            yield llm, backend


def _backends():
    return [thing for thing in gc.get_objects() if type(thing) is CpuBackend]


def share(rounds):
    workload = Workload(1, 1024, 1)
    with _engine() as (llm, backend):
        results = [shares_of(llm, backend, workload) for _ in range(rounds)]
    rule, conv = (
        statistics.median(shares[op] for _, shares in results)
        for op in ("delta_rule", "causal_conv")
    )
    rate = workload.tokens_in / statistics.median(seconds for seconds, _ in results)
    measured = f"{rule:.1%} delta rule and {conv:.1%} convolution, at {rate:,.0f} tokens a second"
    what = "the recurrences' share of a prefill of 1,024 tokens"
    yield Target(what, "under 25%", measured, rule + conv < 0.25)


def second_turn(rounds):
    def answer(token_ids, max_tokens):
        params = SamplingParams(temperature=0, max_tokens=max_tokens, ignore_eos=True, logprobs=0)
        start = time.perf_counter()
        (output,) = llm.generate({"prompt_token_ids": token_ids}, params, use_tqdm=False)
        return output, time.perf_counter() - start

    redone, seconds = [], []
    with _engine() as (llm, _):
        for seed in range(rounds):
            (text,) = Workload(1, 1000 + 32, 1).prompts(llm.model_info.vocab_size, seed)
            history = [*text[:1000], *answer(text[:1000], 30)[0].outputs[0].token_ids]
            warm, fast = answer(history + text[1000:], 1)
            llm.reset_prefix_cache()
            cold, slow = answer(history + text[1000:], 1)
            assert warm.outputs == cold.outputs and not cold.num_cached_tokens
            redone.append(len(history) - warm.num_cached_tokens)
            seconds.append((fast, slow))
    fast, slow = map(statistics.median, zip(*seconds, strict=True))
    measured = f"{max(redone)}: first token after {fast:.2f} s, against {slow:.2f} s uncached"
    what = f"tokens of a first turn of {len(history):,} that the second computes"
    yield Target(what, f"at most a block of {BLOCK_SIZE}", measured, max(redone) <= BLOCK_SIZE)


if __name__ == "__main__":
    main(__doc__, [share, second_turn])
