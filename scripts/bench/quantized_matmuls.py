"""Quantized matmuls in a whole model: against ik_llama.cpp, and one format against another."""

import os
import re
import tempfile
from collections import defaultdict
from functools import partial
from statistics import median

from samebit.frontend.cli.workloads import Workload
from samebit.frontend.model.hub import find_folder
from scripts.bench import gguf_files, machine
from scripts.bench.models import count_weights, read_config
from scripts.bench.report import Figure, number, speedup, table
from scripts.bench.timing import for_round, run_offline, start_llm
from tests.checkpoints import LARGE_SMOL
from tests.programs import run

# The first token ends the prefill, and 32 decode steps follow.
WORKLOADS = {"single": Workload(1, 512, 33), "batch": Workload(16, 8, 33)}
REPACKED, SMALL_CACHE = "-rtr", "-ctk q8_0 -ctv q8_0"
SETTINGS = "", REPACKED, SMALL_CACHE, f"{REPACKED} {SMALL_CACHE}"
GOALS = {"prefill": 1.5, "single": 1.3, "batch": 1.7}


def time_samebit(llm, workload, seed):
    """Returns the seconds of the prefill, and those of the decode steps."""
    times = [output.metrics for output in run_offline(llm, workload, seed)]
    began, ended = min(t.arrival_time for t in times), max(t.last_token_time for t in times)
    prefilled = min(t.first_token_time for t in times)  # a late prompt counts against decoding
    return prefilled - began, ended - prefilled


def time_peer(program, path, threads, settings, workload, seed):
    """Returns the same two, as `llama-batched-bench` reports them after a warm-up of its own."""
    workload = for_round(workload, seed)
    requests, tokens_in, steps = workload.requests, workload.tokens_in, workload.tokens_out - 1
    sizes = {"-t": threads, "-c": requests * (tokens_in + steps)}
    sizes |= {"-npp": tokens_in, "-ntg": steps, "-npl": requests}
    flags = [str(word) for pair in sizes.items() for word in pair]
    with tempfile.TemporaryDirectory() as scratch:  # for the log that it leaves
        printed = run(program, "-m", path, *flags, *settings.split(), cwd=scratch).stderr
    # | PP | TG | B | N_KV | T_PP s | S_PP t/s | T_TG s | S_TG t/s | T s | S t/s |
    row = re.search(rf"^\| +{tokens_in} \| +{steps} \| +{requests} \|.*", printed, re.M)
    if not row:
        raise RuntimeError(f"{program} printed no result:\n{printed[-3000:]}")
    cells = row[0].split("|")
    return float(cells[5]), float(cells[7])


def _race(bench, timers):
    """Returns {figure: (tokens, {engine: each round's seconds})}."""

    def turn(title, workload, phases, seed):
        taken = timers[title](workload, seed)
        if seed:
            for seconds, phase in zip(phases, taken, strict=True):
                seconds[title].append(phase)

    results = {}
    for name, workload in bench.chosen(WORKLOADS).items():
        prefill, decode = phases = defaultdict(list), defaultdict(list)
        bench.take_turns([partial(turn, title, workload, phases) for title in timers])
        if name == "single":
            results["prefill"] = workload.tokens_in, prefill
        results[name] = workload.requests * (workload.tokens_out - 1), decode
    return results


def _ceilings(bench, limits, folder, path):
    """Returns each figure's limit by name, and the tokens a second that it allows."""
    config, workload = read_config(folder), bench.scaled(WORKLOADS["single"])
    in_layers, hidden_size = 2 * count_weights(folder, "_proj"), config["hidden_size"]
    with_logits = in_layers + 2 * config["vocab_size"] * hidden_size
    positions = workload.tokens_in + workload.tokens_out / 2
    cache = 4 * count_weights(folder, "k_proj.weight") / hidden_size * positions
    return {
        "prefill": ("integer peak", limits.integer_ops / in_layers),
        "single": ("bandwidth", limits.bytes / (path.stat().st_size + cache)),
        "batch": ("integer peak", limits.integer_ops / with_logits),
    }


def ik_llama(bench):
    """SmolLM2-1.7B at Q4_K_M against ik_llama.cpp, with prefill and decode timed apart."""
    folder = find_folder(bench.model or LARGE_SMOL, weights=True).path
    path, limits = gguf_files.file_of(folder, "Q4_K_M"), machine.measure_limits(bench.threads)
    peer = partial(time_peer, bench.ik_program.absolute(), path, bench.threads)
    with start_llm(path, device="cpu", num_threads=bench.threads) as llm:
        timers = {"Samebit": partial(time_samebit, llm)}
        timers |= {f"ik_llama.cpp {each}".strip(): partial(peer, each) for each in SETTINGS}
        results = _race(bench, timers)
    # Before and after, as a busy moment would lower a limit and so flatter the share.
    limits = machine.Limits(*map(max, limits, machine.measure_limits(bench.threads)))
    rows = [
        [title, *(number(tokens / median(seconds[title])) for tokens, seconds in results.values())]
        for title in timers
    ]
    yield from (str(limits), table(["tokens a second", *results], rows))
    ceilings = _ceilings(bench, limits, folder, path)
    for name, (tokens, seconds) in results.items():
        ours, (limit, most) = seconds.pop("Samebit"), ceilings[name]
        best = min(seconds, key=lambda title: median(seconds[title]))
        yield speedup(f"{name}, against {best}", ours, seconds[best], GOALS[name])
        share, wanted = tokens / median(ours) / most, "90%" if name == "single" else ""
        yield Figure(f"{name}, share of the {limit}", f"{share:.0%}", wanted, share >= 0.9)


def q8_prefill(bench):
    """Prefill at Q8_0 against Q4_K_M, on the instructions that SAMEBIT_CPU_ISA names."""
    folder = find_folder(bench.model or LARGE_SMOL, weights=True).path
    workload = bench.scaled(Workload(1, 512, 1))
    start = partial(start_llm, device="cpu", num_threads=bench.threads)
    paths = [gguf_files.file_of(folder, file_type) for file_type in ("Q8_0", "Q4_K_M")]
    with start(paths[0]) as wide, start(paths[1]) as narrow:
        seconds = bench.take_turns([partial(run_offline, llm, workload) for llm in (wide, narrow)])
    isa = os.environ.get("SAMEBIT_CPU_ISA", "the fastest instructions")
    yield speedup(f"{workload.tokens_in} tokens on {isa}, Q8_0 against Q4_K_M", *seconds, 0.8)


BENCHMARKS = ik_llama, q8_prefill
