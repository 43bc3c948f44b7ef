"""Measure Samebit and llama.cpp on the same GGUF files, taking turns. Linux only.

    python -m scripts.bench.quantized --prepare    install llama.cpp and make the files
    python -m scripts.bench.quantized              all parts; only "kl" may share the machine

docs/performance.md has the method.
"""

import argparse
import contextlib
import json
import math
import statistics
from dataclasses import replace
from pathlib import Path

import numpy as np
import psutil

from samebit import LLM, SamplingParams
from samebit.frontend.cli.workloads import Workload
from samebit.frontend.model.hub import find_folder
from samebit.kernels.cpu.backend import CpuBackend
from samebit.workers.loading.gguf.header import read_header
from scripts.bench import gguf_files, machine, peers, report
from scripts.bench.compare import log, scaled, take_turn
from scripts.bench.engines import Engine
from scripts.bench.questions import QUESTIONS, as_chat
from scripts.bench.report import Target

NAMES = ("samebit", "llama.cpp")
PARTS = ("start", "speed", "kl")
WORKLOADS = {
    "single": Workload(1, 8, 48),
    "batch": Workload(16, 8, 32),
    "prefill": Workload(1, 512, 1),
}
# Times llama.cpp's rate, or else this share of what the hardware allows.
SPEED_TARGETS = {"single": (1.3, 0.88), "batch": (2.5, 0.3), "prefill": (2.0, 0.45)}
KL_TOKENS = 384
MIB = 2**20


def start(name, path, args):
    return Engine(name, peers.python_of(name), str(path), args.threads, None)


def time_starts(path, args, figures):
    """An uncounted read brings the file into the page cache."""
    with path.open("rb") as file:
        while file.read(16 * MIB):
            pass
    for _ in range(args.starts):
        for name in NAMES:
            with start(name, path, args) as engine:
                figures[name].setdefault("start", []).append(engine.seconds_to_first_token)
            log(f"{path.name} start {name}: {engine.seconds_to_first_token:.2f} s")


def race(path, args, figures):
    vocab_size = read_header(path).tensors["token_embd.weight"].shape[0]
    with contextlib.ExitStack() as stack:
        engines = [stack.enter_context(start(name, path, args)) for name in NAMES]
        for title, workload in WORKLOADS.items():
            for engine in engines:  # in the shape of the workload, but short
                take_turn(engine, replace(workload, tokens_in=2, tokens_out=2), vocab_size, seed=0)
            for number in range(args.rounds):
                for engine in engines[:: -1 if number % 2 else 1]:
                    turn = take_turn(engine, scaled(workload, args.scale), vocab_size, number + 1)
                    figures[engine.name].setdefault(title, []).append(turn["rate"])
                    figures[engine.name].setdefault("other_load", []).append(turn["other_load"])
                    log(f"{path.name} {title} {engine.name}: {turn['rate']:,.1f} tokens/s")
        for engine in engines:
            figures[engine.name] |= {"peak_mib": [engine.peak_mib()], "facts": engine.describe()}


def samebit_logits(path, args):
    """The token ids of a chat full of questions, and the logits after each."""
    with LLM(path, device="cpu", num_threads=args.threads) as llm:
        chat = as_chat(" ".join(QUESTIONS * 2))
        ids = llm.tokenizer.apply_chat_template(chat, return_dict=False)
        ids = ids[: math.ceil(KL_TOKENS * args.scale)]
        params = SamplingParams(max_tokens=1, return_prompt_logits=True)
        (output,) = llm.generate({"prompt_token_ids": ids}, params, use_tqdm=False)
    return ids, output.prompt_logits.numpy()


def mean_kl(reference, logits):
    p, q = (x.astype(np.float64) for x in (reference, logits))
    p, q = (x - np.logaddexp.reduce(x, axis=1, keepdims=True) for x in (p, q))
    return float((np.exp(p) * (p - q)).sum(axis=1).mean())


def measure_limits(threads):
    backend = CpuBackend("float16", num_threads=threads)
    peak = max(backend.measure_integer_peak() for _ in range(3))
    backend.close()
    return machine.measure(threads) | {"integer_ops_per_second": peak}


def work_of(path):
    """What a token costs: bytes read in decoding, and operations with and without its logits."""
    header = read_header(path)
    output = header.tensors.get("output.weight") or header.tensors["token_embd.weight"]
    layers = [tensor for name, tensor in header.tensors.items() if name.startswith("blk.")]
    in_layers = 2 * sum(math.prod(tensor.shape) for tensor in layers)
    kv_rows = sum(t.shape[0] for t in layers if t.name.endswith(("attn_k.weight", "attn_v.weight")))
    longest = max(w.requests * (w.tokens_in + w.tokens_out) for w in WORKLOADS.values())
    return {
        "file_mib": path.stat().st_size / MIB,
        "kv_mib": 2 * kv_rows * longest / MIB,
        "single": sum(tensor.num_bytes for tensor in (*layers, output)),
        "batch": in_layers + 2 * math.prod(output.shape),
        "prefill": in_layers,
    }


def medians(figures):
    return {key: statistics.median(x) for key, x in figures.items() if isinstance(x, list)}


def targets(file_type, results):
    work, limits = results["work"][file_type], results["machine"]
    ours, theirs = (medians(results["figures"][file_type][name]) for name in NAMES)
    for title, (goal, wanted_share) in SPEED_TARGETS.items():
        if title in ours:
            limit, per_second = "integer peak", limits["integer_ops_per_second"]
            if title == "single":
                limit, per_second = "bandwidth", limits["bytes_per_second"]
            ratio, share = ours[title] / theirs[title], ours[title] * work[title] / per_second
            wanted = f"{goal}× llama.cpp, or {wanted_share:.0%} of the {limit}"
            met = ratio >= goal or share >= wanted_share
            yield Target(title, wanted, f"{ratio:.2f}×; {share:.0%}", met)
    if "peak_mib" in ours:
        bound = min(theirs["peak_mib"], work["file_mib"] + work["kv_mib"] + 400)
        wanted = f"below llama.cpp's, and the file + KV + 400 MiB: {bound:,.0f}"
        yield Target("peak MiB", wanted, f"{ours['peak_mib']:,.0f}", ours["peak_mib"] < bound)
        ratio = results["figures"][file_type]["samebit"]["facts"]["weight_bytes"] / MIB
        ratio /= work["file_mib"]
        yield Target("weights in memory", "at most 1.15× the file", f"{ratio:.2f}×", ratio <= 1.15)
    if "start" in ours:
        bound = max(2.5, theirs["start"] + 1)
        wanted = f"2.5 s, or llama.cpp's + 1 s: {bound:.1f}"
        yield Target("first token, s", wanted, f"{ours['start']:.1f}", ours["start"] <= bound)
    if "kl" in ours:
        ratio = ours["kl"] / theirs["kl"]
        yield Target("KL", "at most 1.05× llama.cpp's", f"{ratio:.2f}×", ratio <= 1.05)


def markdown(results):
    limits, rows, checked, load = results["machine"], [], [], 0
    columns = dict.fromkeys(WORKLOADS, ",.1f") | {"start": ".1f", "peak_mib": ",.0f", "kl": ".4f"}
    for file_type, by_engine in results["figures"].items():
        for name, figures in by_engine.items():
            found, load = medians(figures), max([load, *figures.get("other_load", [])])
            cells = [
                format(found[key], form) if key in found else "" for key, form in columns.items()
            ]
            rows.append([peers.TITLES[name], file_type, *cells])
        if file_type != "F16":
            checked += [
                replace(t, what=f"{file_type} {t.what}") for t in targets(file_type, results)
            ]
    header = ["engine", "weights", *WORKLOADS, "first token, s", "peak MiB", "KL"]
    return "\n".join(
        [
            f"{results['model']} on {limits['threads']} threads of {limits['cpu']}, "
            f"{limits['isa']}.\nMemory reads at {limits['bytes_per_second'] / 1e9:.1f} GB/s, and "
            f"the integer peak is {limits['integer_ops_per_second'] / 1e9:,.0f} GOP/s. Workloads "
            f"are in tokens a second. Other work used up to {load:.0%} of a core.\n",
            report.table(header, rows),
            report.target_table(checked),
        ]
    )


def parse_arguments():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct", help="a hub name or a folder")
    add("--types", nargs="+", default=["Q4_K_M", "Q4_0", "Q8_0", "F16"], help="llama.cpp's names")
    add("--files", type=Path, default=peers.PEERS / "models", help="holds MODEL-TYPE.gguf")
    add("--parts", nargs="*", choices=PARTS, default=PARTS)
    add("--rounds", type=int, default=3)
    add("--starts", type=int, default=3)
    add("--threads", type=int, default=machine.count_cores())
    add("--scale", type=float, default=1.0, help="shrink the token counts, to try the script")
    add("--out", type=Path, default=Path("build/bench"), help="for the JSON and the tables")
    add("--update", action="store_true", help="add to the results that are in --out")
    add("--prepare", action="store_true", help="install and convert, and measure nothing")
    return parser.parse_args()


def main():
    args = parse_arguments()
    folder, stem = find_folder(args.model, weights=True).path, args.files / Path(args.model).name
    paths = {kind: gguf_files.file_of(folder, stem, kind) for kind in args.types}
    peers.python_of("llama.cpp")
    if args.prepare:
        return
    psutil.Process().cpu_affinity(machine.choose_cpus(args.threads))  # engines inherit it
    saved = args.out / "quantized.json"
    results = {"model": args.model, "work": {}, "figures": {}}
    results |= json.loads(saved.read_text()) if args.update else {}
    if "speed" in args.parts or "machine" not in results:
        results["machine"] = measure_limits(args.threads)
    if "kl" in args.parts:
        ids, reference = samebit_logits(folder, args)
    args.out.mkdir(parents=True, exist_ok=True)
    for kind, path in paths.items():
        results["work"][kind] = work_of(path)
        figures = results["figures"].setdefault(kind, {name: {} for name in NAMES})
        if "start" in args.parts:
            time_starts(path, args, figures)
        if "speed" in args.parts:
            race(path, args, figures)
        if "kl" in args.parts and kind != "F16":
            figures["samebit"]["kl"] = [mean_kl(reference, samebit_logits(path, args)[1])]
            figures["llama.cpp"]["kl"] = [mean_kl(reference, gguf_files.logits(path, ids))]
        saved.write_text(json.dumps(results, indent=1))
    tables = markdown(results)
    saved.with_suffix(".md").write_text(tables)
    print(tables)


if __name__ == "__main__":
    main()
