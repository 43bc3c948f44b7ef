"""Measure what adapters cost, against an engine that has none, taking turns.

python -m scripts.bench.adapters [batch] [single] [quantized] [swapping]
"""

import json
import tempfile
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from samebit import LLM, LoRARequest, RequestOutputKind
from samebit.frontend.cli.workloads import WORKLOADS
from scripts.bench.report import Target
from scripts.bench.timing import main, take_turns
from tests.checkpoints import SMOL

RANK, NUM_ADAPTERS = 16, 4


def write_adapter(folder, shapes, seed):
    """Random, on every projection of every layer."""
    generator, tensors = np.random.default_rng(seed), {}
    for name, (outputs, inputs) in shapes.items():
        module = f"base_model.model.model.{name.removesuffix('.weight')}"
        for factor, shape in (("A", (RANK, inputs)), ("B", (outputs, RANK))):
            tensors[f"{module}.lora_{factor}.weight"] = generator.standard_normal(shape, "f") / 50
    folder.mkdir()
    save_file(tensors, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps({"r": RANK, "lora_alpha": RANK}))
    return LoRARequest(folder.name, seed + 1, folder)


@contextmanager
def engines(max_loras=NUM_ADAPTERS, **args):
    with (
        tempfile.TemporaryDirectory() as scratch,
        LLM(SMOL, **args) as base,
        LLM(SMOL, enable_lora=True, max_loras=max_loras, **args) as llm,
    ):
        projections = llm.model_info.adapter_targets.projections
        shapes = {name: shape for name, shape in projections.items() if name.startswith("layers.")}
        adapters = [write_adapter(Path(scratch, str(i)), shapes, i) for i in range(NUM_ADAPTERS)]
        yield base, llm, adapters


def run(llm, workload, adapters, seed):
    prompts = workload.prompts(llm.model_info.vocab_size, seed)
    llm.reset_prefix_cache()
    outputs = llm.generate(
        [{"prompt_token_ids": ids} for ids in prompts],
        workload.sampling_params(RequestOutputKind.FINAL_ONLY),
        lora_request=[adapters[i % len(adapters)] for i in range(len(prompts))],
        use_tqdm=False,
    )
    assert len({output.fingerprint for output in outputs}) == min(len(adapters), len(prompts))


def share(what, workload, base, seconds, goal=0):
    rates = (f"{workload.counted_tokens / each:,.0f}" for each in (seconds, base))
    measured = f"{base / seconds:.2f}×: {' against '.join(rates)} tokens a second"
    return Target(what, f"{goal}×" if goal else "", measured, base / seconds >= goal)


def compare(what, name, rounds, goal=0, **args):
    workload = WORKLOADS[name]
    with engines(**args) as (base, llm, adapters):
        ways = (base, [None]), (llm, adapters), (llm, [None])
        plain, adapted, unused = take_turns([partial(run, e, workload, a) for e, a in ways], rounds)
    yield share(what, workload, plain, adapted, goal)
    yield share("the same engine, with no request naming an adapter", workload, plain, unused)


def batch(rounds):
    yield from compare("a batch of 32 over four rank-16 adapters", "batch", rounds, goal=0.8)


def single(rounds):
    yield from compare("one stream with a rank-16 adapter", "single", rounds)


def quantized(rounds):
    yield from compare("that batch on a Q4_0 base", "batch", rounds, quantization="q4_0")


def swapping(rounds):
    yield from compare("that batch with max_loras=1", "batch", rounds, max_loras=1)


if __name__ == "__main__":
    main(__doc__, [batch, single, quantized, swapping])
