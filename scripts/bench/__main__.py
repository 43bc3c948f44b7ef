"""Samebit's benchmarks. They need Linux, and docs/performance.md has their method.

    python -m scripts.bench peers start answers
    python -m scripts.bench checkout --against ../samebit-before

Peers are installed and models converted on first use, into .peers/.
"""

import argparse
import inspect
import os
from pathlib import Path

from scripts.bench import (
    comparisons,
    features,
    frontend,
    histories,
    images,
    int8_cache,
    internals,
    machine,
    quantized_matmuls,
    report,
    starting,
    training,
)
from scripts.bench.timing import Bench

BENCHMARKS = {
    benchmark.__name__: benchmark
    for module in (
        comparisons,
        quantized_matmuls,
        starting,
        features,
        int8_cache,
        images,
        training,
        internals,
        frontend,
        histories,
    )
    for benchmark in module.BENCHMARKS
}


def parse_arguments(words):
    summaries = {name: inspect.getdoc(each).splitlines()[0] for name, each in BENCHMARKS.items()}
    parser = argparse.ArgumentParser(
        "python -m scripts.bench",
        description=__doc__,
        epilog="benchmarks:\n"
        + "".join(f"  {name:15}{said}\n" for name, said in summaries.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("names", nargs="+", choices=BENCHMARKS, metavar="BENCHMARK")
    add("--model", help="a hub name or a folder, in place of each benchmark's own")
    add("--against", type=Path, metavar="PATH", help="another checkout, or a Python with Samebit")
    add("--peers", nargs="*", choices=Bench.peers)
    add("--vllm-python", metavar="PYTHON", help="also measure the vLLM that this Python has")
    add("--llama-cpp-python", metavar="PYTHON", help="for first_token, in place of compiling it")
    add("--ik-program", type=Path, metavar="PATH", help="ik_llama.cpp's llama-batched-bench")
    add("--types", nargs="+", help="of GGUF files, by llama.cpp's names")
    add("--workloads", nargs="+", choices=Bench.workloads)
    add("--rounds", type=int, help=f"after a warm-up (default: {Bench.rounds})")
    add("--seconds", type=float, help="add rounds to each figure until it has taken this long")
    add("--scale", type=float, help="multiply the workloads' token counts")
    add("--threads", type=int, default=machine.count_cores())
    add("--out", type=Path, help=f"for results.md and the chart (default: {Bench.out})")
    args = parser.parse_args(words)
    if "checkout" in args.names and not args.against:
        parser.error("checkout needs --against")
    if "ik_llama" in args.names and not args.ik_program:
        parser.error("ik_llama needs --ik-program")
    return {name: value for name, value in vars(args).items() if value is not None}


def main(words=None):
    settings = parse_arguments(words)
    names, bench = settings.pop("names"), Bench(**settings)
    os.sched_setaffinity(0, machine.choose_cpus(bench.threads))  # engines inherit it
    bench.out.mkdir(parents=True, exist_ok=True)
    with (bench.out / "results.md").open("w") as file:
        for name in names:
            section = report.section(name, list(BENCHMARKS[name](bench)), bench)
            print(section, flush=True)
            print(section, file=file, flush=True)


if __name__ == "__main__":
    main()
