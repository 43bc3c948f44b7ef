"""Time the engine on the shape of Llama-3-8B, with random weights, beside the baseline.

The engine is timed through `LLM.generate`, scheduler and processes included. Its decode step is the
difference between generating one token and many. The baseline is timed as a bare forward pass with
an argmax, and its decode step is replayed from a CUDA graph. A figure is the median of three.
"""

import statistics
import time
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
import transformers

from samebit import LLM, SamplingParams
from scripts.gpu.baseline import Baseline
from tests.checkpoints import save_tiny

LLAMA_3_8B = dict(
    vocab_size=128_256,
    hidden_size=4096,
    intermediate_size=14_336,
    num_hidden_layers=32,
    num_attention_heads=32,
    num_key_value_heads=8,
    max_position_embeddings=8192,
)
TINY = LLAMA_3_8B | dict(
    vocab_size=500,
    hidden_size=64,
    intermediate_size=128,
    num_hidden_layers=1,
    num_attention_heads=4,
    num_key_value_heads=1,
    max_position_embeddings=64,
)
BANDWIDTH_TARGET, BASELINE_TARGET = 0.78, 0.9


class Workload(NamedTuple):
    batch: int
    prompt: int
    steps: int  # of decode; with none, it is the prefill that counts

    @property
    def tokens(self):
        """Of one decode step, or of the prefill."""
        return self.batch * (1 if self.steps else self.prompt)

    def __str__(self):
        if self.steps:
            return f"decode, batch {self.batch}, context {self.prompt + self.steps // 2}"
        return f"prefill, {self.batch} x {self.prompt}"


WORKLOADS = (Workload(1, 128, 128), Workload(256, 128, 128), Workload(8, 1024, 0))
REHEARSAL = (Workload(1, 4, 4), Workload(3, 4, 4), Workload(2, 16, 0))


def measure(folder, interpret):
    config = transformers.LlamaConfig(
        architectures=["LlamaForCausalLM"], **(TINY if interpret else LLAMA_3_8B)
    )
    torch.cuda.empty_cache()
    if not interpret:
        # A layer takes 0.7 GiB with its share of the cache. Smaller cards get fewer layers.
        free_gib = torch.cuda.mem_get_info()[0] / 2**30
        config.num_hidden_layers = min(32, max(1, int((0.85 * free_gib - 5) / 0.72)))
    save_tiny(folder)  # for its tokenizer
    config.save_pretrained(folder)
    workloads, place = (REHEARSAL, "cpu") if interpret else (WORKLOADS, "cuda")
    args = dict(load_format="dummy", dtype="bfloat16", enable_prefix_caching=False)
    with LLM(str(folder), device="interpreter" if interpret else "cuda", **args) as llm:
        ours = [_time_engine(llm, workload, config.vocab_size) for workload in workloads]
        if preemptions := llm.stats().preemptions:
            raise RuntimeError(
                f"{preemptions} preemptions spoiled the timing; free the GPU's memory"
            )
    bandwidth = _bandwidth(place, (1 << 20) if interpret else (2 << 30))
    baseline = Baseline(config, place)
    theirs = [_time_baseline(baseline, workload, place) for workload in workloads]
    title = f"Llama-3-8B's shape, {config.num_hidden_layers} of 32 layers, bfloat16"
    if interpret:
        title = "A rehearsal on a tiny model: these figures mean nothing"
    used = baseline.bytes_per_step / ours[0]
    return _table(title, zip(workloads, ours, theirs, strict=True), used, bandwidth)


def _table(title, results, used, bandwidth):
    lines = [title, f"  {'tokens a second':34}{'Samebit':>10}{'baseline':>10}{'ratio':>7}  target"]
    for workload, ours, theirs in results:
        rates = f"{workload.tokens / ours:10,.0f}{workload.tokens / theirs:10,.0f}"
        verdict = "" if workload.batch == 1 else _verdict(theirs / ours, BASELINE_TARGET)
        lines.append(f"  {workload!s:34}{rates}{theirs / ours:7.2f}  {verdict}".rstrip())
    lines += [
        f"  {'GB a second':34}{'Samebit':>10}{'measured':>10}",
        f"  {'weights read at batch 1':34}{used / 1e9:10,.0f}{bandwidth / 1e9:10,.0f}"
        f"{used / bandwidth:7.2f}  {_verdict(used / bandwidth, BANDWIDTH_TARGET)}",
    ]
    return "\n".join(lines)


def _verdict(ratio, target):
    return f"{target:.2f} {'met' if ratio >= target else 'MISSED'}"


def _seconds(work, repeats=1):
    """The median of three rounds, after one that compiles and captures."""
    times = []
    for _ in range(4):
        started = time.perf_counter()
        for _ in range(repeats):
            work()
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        times.append((time.perf_counter() - started) / repeats)
    return statistics.median(times[1:])


def _time_engine(llm, workload, vocab_size):
    prompts = np.random.default_rng(0).integers(3, vocab_size, workload[:2]).tolist()

    def generate(count):
        params = SamplingParams(temperature=0, max_tokens=count, ignore_eos=True, detokenize=False)
        return _seconds(partial(llm.generate, prompts, params, use_tqdm=False))

    prefill = generate(1)
    return (generate(1 + workload.steps) - prefill) / workload.steps if workload.steps else prefill


def _time_baseline(baseline, workload, place):
    batch, prompt, steps = workload
    start, count = (prompt + steps // 2, 1) if steps else (0, prompt)
    ids = torch.randint(baseline.config.vocab_size, (batch, count), device=place)
    cache = baseline.cache(batch, start + count)

    def step():
        return baseline.logits(ids, cache, start).argmax(1)

    if steps and place == "cuda":
        step()  # cuBLAS must start before a capture does
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            step()
        return _seconds(graph.replay, steps)
    return _seconds(step)


def _bandwidth(place, num_bytes):
    """The better of a read and a copy."""
    x, y = torch.ones((2, num_bytes // 4), device=place)
    return num_bytes / min(_seconds(x.sum, 20), _seconds(partial(y.copy_, x), 20) / 2)
