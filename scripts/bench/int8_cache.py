"""The 8-bit cache against the 16-bit one, at 4,096 positions."""

from functools import partial
from pathlib import Path

import numpy as np

from samebit import SamplingParams
from samebit.frontend.cli.workloads import Workload
from scripts.bench.gguf_files import file_of, mean_kl
from scripts.bench.report import Figure, speedup
from scripts.bench.timing import start_llm
from tests.checkpoints import GRANITE, LARGE_SMOL, SMOL
from tests.programs import ROOT

POSITIONS = 4096
POOL_BYTES = 1 << 30
COMPARED = 256  # of the last positions


def int8_cache(bench):
    """The 8-bit cache's speed and capacity, on SmolLM2-1.7B at Q4_K_M."""
    workload = bench.scaled(Workload(1, POSITIONS, 32))

    def run(llm, max_tokens, length):
        (prompt,) = Workload(1, length, 1).prompts(llm.model_info.vocab_size, 0)
        params = SamplingParams(temperature=0, max_tokens=max_tokens, ignore_eos=True)
        return llm.generate({"prompt_token_ids": prompt}, params, use_tqdm=False)[0]

    def prefill(llm, seed):
        llm.reset_prefix_cache()
        run(llm, 1, workload.tokens_in + 1 if seed else 64)

    def decode(llm, seed):
        """The prefix cache holds the prompt, so every step is a decode step."""
        output = run(llm, workload.tokens_out, workload.tokens_in + 1)
        assert output.num_cached_tokens > workload.tokens_in - 16

    path = file_of(bench.model or LARGE_SMOL, "Q4_K_M")
    args = dict(kv_cache_memory_bytes=POOL_BYTES)
    with start_llm(path, kv_cache_dtype="int8", **args) as ours, start_llm(path, **args) as plain:
        for way, goal in ((prefill, 1), (decode, 1.2)):
            seconds = bench.take_turns([partial(way, ours), partial(way, plain)])
            what = f"{way.__name__} at {workload.tokens_in:,} positions, {ours.stats().cpu_isa}"
            yield speedup(what, *seconds, goal)
        ratio = ours.stats().kv_blocks_total / plain.stats().kv_blocks_total
    yield Figure("tokens in a pool of the same size", f"{ratio:.2f}×", "1.8×", ratio >= 1.8)


def int8_accuracy(bench):
    """The 8-bit cache's divergence from the 16-bit one, on the text of the manual."""
    text = "".join(path.read_text() for path in sorted(ROOT.glob("docs/*.md")))
    length = bench.scaled(Workload(1, POSITIONS, 1)).tokens_in

    def last_logits(model, kv_cache_dtype):
        with start_llm(
            model,
            kv_cache_dtype=kv_cache_dtype,
            max_model_len=length + 1,
            num_threads=bench.threads,
        ) as llm:
            ids = llm.get_tokenizer().encode(text, truncation=True, max_length=length)
            ends = range(max(length - COMPARED, 0) + 1, length + 1)
            prompts = [{"prompt_token_ids": ids[:end]} for end in ends]
            params = SamplingParams(max_tokens=1, return_logits=True)
            outputs = llm.generate(prompts, params, use_tqdm=False)
            return np.concatenate([output.outputs[0].logits for output in outputs])

    for model in [bench.model] if bench.model else [SMOL, GRANITE]:
        kl = mean_kl(last_logits(model, "auto"), last_logits(model, "int8"))
        what = f"mean KL over the last {COMPARED} of {length:,} positions, {Path(model).name}"
        yield Figure(what, f"{kl:.2e}", "1e-3", kl < 1e-3)


BENCHMARKS = (int8_cache, int8_accuracy)
