"""The settings of a run, and the one way in which its contestants take turns."""

import math
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from samebit import LLM, RequestOutputKind
from samebit.frontend.cli.workloads import WORKLOADS
from scripts.bench import machine

NOISY_LOAD = 0.1  # cores' worth of other work during a turn


@dataclass
class Bench:
    threads: int
    model: str | None = None
    against: Path | None = None
    peers: Sequence[str] = ("llama.cpp", "openvino", "transformers")
    vllm_python: str | None = None
    llama_cpp_python: str | None = None
    ik_program: Path | None = None
    types: Sequence[str] = ("Q4_K_M", "Q4_0", "Q8_0", "F16")
    workloads: Sequence[str] = (*WORKLOADS, "http")
    rounds: int = 3
    seconds: float = 0.0
    scale: float = 1.0
    out: Path = Path("build/bench")
    noisy_turns: int = 0  # since the last section of the report

    @property
    def other_python(self):
        python = self.against / ".venv/bin/python" if self.against.is_dir() else self.against
        return python.absolute()

    def take_turns(self, runs):
        """Returns the seconds that each `run(seed)` took in each round.

        Seed 0 is a warm-up, which does not count. A run that times itself returns its seconds.
        The order rotates, and runs backwards in every other round, so that none always follows the
        same one.
        """
        for run in runs:
            run(0)
        seconds, deadline = [[] for _ in runs], time.monotonic() + self.seconds
        while (seed := len(seconds[0]) + 1) <= self.rounds or time.monotonic() < deadline:
            for turn in range(len(runs)):
                index = (seed + (turn if seed % 2 else -turn)) % len(runs)
                seconds[index].append(self._time(runs[index], seed))
            latest = ", ".join(f"{taken[-1]:.4g}" for taken in seconds)
            print(f"round {seed}: {latest} s", file=sys.stderr, flush=True)
        return seconds

    def _time(self, run, seed):
        machine.wait_until_idle()
        others, start = machine.others_seconds(), time.perf_counter()
        own_timing = run(seed)
        elapsed = time.perf_counter() - start
        # CPU time is counted in ticks, so a short turn cannot be judged by its own length.
        self.noisy_turns += machine.others_seconds() - others > NOISY_LOAD * max(elapsed, 1)
        return own_timing if isinstance(own_timing, float) else elapsed

    def scaled(self, workload):
        tokens_in, tokens_out = workload.tokens_in, workload.tokens_out
        if tokens_out > 1:
            tokens_out = max(2, math.ceil(tokens_out * self.scale))
        return replace(workload, tokens_in=math.ceil(tokens_in * self.scale), tokens_out=tokens_out)

    def chosen(self, workloads):
        """Those of the named workloads that were asked for, scaled."""
        return {name: self.scaled(w) for name, w in workloads.items() if name in self.workloads}


def start_llm(model, **args):
    """An engine with no drafts unless they are asked for, as random prompts would flatter them."""
    return LLM(model, **{"speculative_config": False} | args)


def for_round(workload, seed):
    return workload if seed else workload.warm_up()


def run_offline(llm, workload, seed, **options):
    """Runs a round on an engine in this process."""
    workload = for_round(workload, seed)
    prompts = workload.prompts(llm.model_info.vocab_size, seed)
    params = workload.sampling_params(RequestOutputKind.FINAL_ONLY)
    llm.reset_prefix_cache()
    prompts = [{"prompt_token_ids": ids} for ids in prompts]
    return llm.generate(prompts, params, use_tqdm=False, **options)
