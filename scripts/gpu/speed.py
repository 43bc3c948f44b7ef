"""Times the engine on published models' shapes, beside a baseline, and shows where the time goes.

The engine is timed through `LLM.generate`, with its core in a thread. Its decode step is the
difference between generating one token and many. The baseline is timed as a bare forward pass with
an argmax, and its decode step is replayed from a CUDA graph. A figure is the median of three.
"""

import json
import os
import statistics
import tempfile
import time
from collections import Counter
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy as np
import torch
import transformers

from samebit import LLM, SamplingParams
from samebit.kernels.triton.packing import PANEL
from samebit.workers.loading import quantizing
from samebit.workers.loading.weights import Weights
from scripts.gpu.baseline import Baseline
from tests.checkpoints import save_tiny
from tests.kernels.ops.quantized import random_blocks

LLAMA_3_8B = dict(
    vocab_size=128_256,
    hidden_size=4096,
    intermediate_size=14_336,
    num_hidden_layers=32,
    num_attention_heads=32,
    num_key_value_heads=8,
    max_position_embeddings=8192,
)
QWEN3_30B_A3B = dict(
    vocab_size=151_936,
    hidden_size=2048,
    moe_intermediate_size=768,
    num_experts=128,
    num_experts_per_tok=8,
    norm_topk_prob=True,
    num_hidden_layers=48,
    num_attention_heads=32,
    num_key_value_heads=4,
    head_dim=128,
    max_position_embeddings=8192,
)
TINY = dict(
    vocab_size=512,
    hidden_size=64,
    intermediate_size=128,
    moe_intermediate_size=32,
    num_experts=4,
    num_experts_per_tok=2,
    num_hidden_layers=1,
    num_attention_heads=4,
    num_key_value_heads=1,
    head_dim=16,
    max_position_embeddings=64,
)
BANDWIDTH_TARGET, BASELINE_TARGET = 0.85, 0.95


class Model(NamedTuple):
    title: str
    family: str
    shape: dict
    gib_a_layer: float  # with its share of the cache
    format: str | None = None

    def config(self, shape):
        kind = getattr(transformers, f"{self.family}Config")
        return kind(architectures=[f"{self.family}ForCausalLM"], **shape)


MODELS = {
    "bfloat16": Model("Llama-3-8B, bfloat16", "Llama", LLAMA_3_8B, 0.72),
    "4-bit": Model("Llama-3-8B, Q4_0", "Llama", LLAMA_3_8B, 0.72, "Q4_0"),
    "fp8": Model("Llama-3-8B, FP8", "Llama", LLAMA_3_8B, 0.72, "FP8_32"),
    "mixture": Model("Qwen3-30B-A3B, bfloat16", "Qwen3Moe", QWEN3_30B_A3B, 1.3),
}


class Workload(NamedTuple):
    batch: int
    prompt: int
    steps: int  # of decode; with none, it is the prefill that counts

    @property
    def tokens(self):
        """The tokens of one decode step, or of the prefill."""
        return self.batch * (1 if self.steps else self.prompt)

    def __str__(self):
        if self.steps:
            return f"decode, batch {self.batch}, context {self.prompt + self.steps // 2}"
        return f"prefill, {self.batch} x {self.prompt}"


WORKLOADS = (Workload(1, 128, 128), Workload(256, 128, 128), Workload(8, 1024, 0))
REHEARSAL = (Workload(1, 2, 1), Workload(2, 8, 0))


def measure(folder, name, interpret):
    """Returns a model's table of rates, and on a GPU, each workload's profile."""
    save_tiny(folder)  # for its tokenizer
    workloads, place = (REHEARSAL, "cpu") if interpret else (WORKLOADS, "cuda")
    model, config = MODELS[name], _config(MODELS[name], interpret)
    config.save_pretrained(folder)
    with _engine(folder, model.format, interpret) as llm:
        ours = [_time_engine(llm, workload) for workload in workloads]
        profiles = [_profile(llm, workload) for workload in workloads if not interpret]
        if preemptions := llm.stats().preemptions:
            raise RuntimeError(f"{preemptions} preemptions spoiled the timing; free the GPU")
    layers = f"{config.num_hidden_layers} of {model.shape['num_hidden_layers']} layers"
    lines = [f"{model.title}, {layers}{': a rehearsal, which times nothing' * interpret}"]
    if name == "bfloat16":
        lines += _beside_baseline(config, workloads, ours, place)
    else:
        lines.append(f"  {'tokens a second':34}{'Samebit':>10}")
        lines += [_line(w, w.tokens / t) for w, t in zip(workloads, ours, strict=True)]
    return "\n".join(lines + profiles)


def _config(model, interpret):
    config = model.config(TINY if interpret else model.shape)
    if not interpret:  # smaller cards get fewer layers
        torch.cuda.empty_cache()
        room = int((0.9 * torch.cuda.mem_get_info()[0] / 2**30 - 5) / model.gib_a_layer)
        config.num_hidden_layers = max(1, min(config.num_hidden_layers, room))
    return config


@contextmanager
def _engine(folder, format, interpret):
    """Starts an engine whose matrices are made on the device, as quantizing would take minutes."""
    write = Weights.write

    def write_quickly(weights, tensors, hashing):
        for matrix in weights._matrices.values():
            _randomize(weights.backend, matrix)
        return write(weights, {k: x for k, x in tensors.items() if len(x.shape) == 1}, hashing)

    with (
        mock.patch.dict(os.environ, ENGINE_MULTIPROCESSING="0"),
        mock.patch.object(quantizing, "choose_load_format", lambda *_: format),
        mock.patch.object(Weights, "write", write_quickly),
        LLM(
            str(folder),
            device="interpreter" if interpret else "cuda",
            load_format="dummy",
            dtype="bfloat16",
            enable_prefix_caching=False,
            speculative_config=False,
            num_gpu_blocks_override=64 if interpret else 4400,
        ) as llm,
    ):
        yield llm


def _randomize(backend, matrix):
    if matrix.weights.is_floating_point():
        matrix.weights.uniform_(-1 / 32, 1 / 32)
        return
    # Every panel gets the first one's scales, and codes of its own.
    backend.write_matrix(matrix, 0, random_blocks(matrix.format.name, 1, matrix.in_features))
    edge = matrix.layout.scale.first_line * PANEL.value
    fields = matrix.weights[:, :, edge:].unflatten(2, (-1, PANEL.value))
    fields[:] = fields[:1, :, :, :1].clone()
    matrix.weights[:, :, :edge].random_(-(2**31), 2**31)


def _beside_baseline(config, workloads, ours, place):
    bandwidth = _bandwidth(place, (2 << 30) if place == "cuda" else (1 << 20))
    baseline = Baseline(config, place)
    yield f"  {'tokens a second':34}{'Samebit':>10}{'baseline':>10}{'ratio':>7}  target"
    for workload, seconds in zip(workloads, ours, strict=True):
        rates = (workload.tokens / t for t in (seconds, _time_baseline(baseline, workload, place)))
        yield _line(workload, *rates, None if workload.batch == 1 else BASELINE_TARGET)
    yield f"  {'GB a second':34}{'Samebit':>10}{'measured':>10}"
    used = baseline.bytes_per_step / ours[0]
    yield _line("weights read at batch 1", used / 1e9, bandwidth / 1e9, BANDWIDTH_TARGET)


def _line(label, ours, theirs=None, target=None):
    line = f"  {label!s:34}{ours:10,.0f}"
    if theirs:
        line += f"{theirs:10,.0f}{ours / theirs:7.2f}"
    if target:
        line += f"  {target:.2f} {'met' if ours / theirs >= target else 'MISSED'}"
    return line


def _seconds(work, repeats=1):
    """Returns the median of three rounds, after one that compiles and captures."""
    times = []
    for _ in range(4 if torch.cuda.is_available() else 1):
        started = time.perf_counter()
        for _ in range(repeats):
            work()
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        times.append((time.perf_counter() - started) / repeats)
    return statistics.median(times[-3:])


def _generation(llm, workload, count):
    prompts = np.random.default_rng(0).integers(3, llm.model_info.vocab_size, workload[:2]).tolist()
    params = SamplingParams(temperature=0, max_tokens=count, ignore_eos=True, detokenize=False)
    return partial(llm.generate, prompts, params, use_tqdm=False)


def _time_engine(llm, workload):
    prefill = _seconds(_generation(llm, workload, 1))
    if not workload.steps:
        return prefill
    return (_seconds(_generation(llm, workload, 1 + workload.steps)) - prefill) / workload.steps


def _profile(llm, workload):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        _generation(llm, workload, 1 + workload.steps // 2)()
    with tempfile.NamedTemporaryFile(suffix=".json") as file:
        profiler.export_chrome_trace(file.name)
        return time_by_kernel(workload, json.loads(Path(file.name).read_text())["traceEvents"])


def time_by_kernel(workload, events):
    """Returns a table of where the time goes in the middle decode step, or in the prefill.

    A kernel's grid and its predecessor tell a layer's matmuls apart.
    """
    kernels = sorted((e for e in events if e.get("cat") == "kernel"), key=lambda e: e["ts"])
    starts = [i for i, event in enumerate(kernels) if event["name"].endswith("_embed")]
    if not starts:
        return f"  {workload}: the profiler saw no kernels"
    if workload.steps:
        # The last steps lack the sequences that were prefilled first.
        step = workload.steps // 2 - 2
        kernels = kernels[starts[step] : starts[step + 1]]
    times, launches = Counter(), Counter()
    for event, before in zip(kernels, kernels[-1:] + kernels, strict=False):
        name = f"{event['name'][:24]} {event['args']['grid']} after {before['name'][:18]}"
        times[name] += event["dur"]
        launches[name] += 1
    whole = kernels[-1]["ts"] + kernels[-1]["dur"] - kernels[0]["ts"]
    lines = [f"  {workload}: {len(kernels)} launches, {whole:,.0f} microseconds"]
    for name, spent in times.most_common(14):
        each = f"{launches[name]:5} x {spent / launches[name]:.1f}"
        lines.append(f"    {name:62}{spent:8,.0f}{each}")
    return "\n".join([*lines, f"    {'between kernels':62}{whole - times.total():8,.0f}"])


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
    """Returns the better of a read's and a copy's."""
    x, y = torch.ones((2, num_bytes // 4), device=place)
    return num_bytes / min(_seconds(x.sum, 20), _seconds(partial(y.copy_, x), 20) / 2)
