#!/usr/bin/env python3
"""Check the Triton kernels and the engine on this machine's GPU, then time them.

It runs from a plain checkout, downloads nothing unless it is told to fetch wheels, and exits with 1
unless every job passes. A missed speed target is shown, and is no failure.
"""

import argparse
import itertools
import json
import math
import os
import re
import subprocess
import sys
import textwrap
import time
from functools import partial
from importlib import metadata
from pathlib import Path
from types import ModuleType

ROOT = Path(__file__).resolve().parents[1]
sys.path[0] = str(ROOT)
# Stray wheels install packages of these names, which would beat folders that have no __init__.py.
for package in ("scripts", "tests"):
    sys.modules[package] = ModuleType(package)
    sys.modules[package].__path__ = [str(ROOT / package)]

from scripts.gpu.jobs import Job, run_jobs  # noqa: E402

MODELS = (
    "Llama-3-8B",
    "Qwen3-30B-A3B",
    "Qwen3.5-35B-A3B",
    "gemma-4-26B-A4B-it",
    "gemma-4-31B-it",
    "gpt-oss-20b",
    "granite-4.0-h-tiny",
    "NVIDIA-Nemotron-3-Nano-30B-A3B",
)
DTYPES = ("bfloat16", "float16", "float32")
TARGETS = (80, 89, 90, 100, 120)
# What Samebit needs that an image with torch and transformers seldom has.
SMALL_PACKAGES = ("gguf", "llguidance", "msgspec", "pyzmq")
CORES = min(len(os.sched_getaffinity(0)), 16)
WHEELS = ROOT / "build" / "wheels"


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument(
        "--compile-only",
        nargs="*",
        metavar="PART",
        help="without a GPU: compile the kernels for five architectures, and read the machine code",
    )
    mode.add_argument(
        "--interpret",
        action="store_true",
        help="without a GPU: rehearse tiny shapes in Triton's interpreter, following addresses",
    )
    mode.add_argument(
        "--mock",
        action="store_true",
        help="without a GPU: run a worker's warm-up and captures on a driver that takes notes",
    )
    mode.add_argument(
        "--fetch-wheels",
        metavar="PYTHON_VERSION",
        help="download what a GPU machine with no network may lack, into build/wheels",
    )
    parser.add_argument(
        "--only", nargs="+", default=[""], metavar="REGEX", help="the jobs to run, in this order"
    )
    parser.add_argument("--job-seconds", type=float, default=600, help="a job's time limit")
    parser.add_argument("--seconds", type=float, default=math.inf, help="the whole run's")
    parser.add_argument("--results", type=Path, help="a file that gets a JSON line for each job")
    parser.add_argument(
        "--targets", nargs="+", type=int, choices=TARGETS, default=TARGETS, help="to compile for"
    )
    parser.add_argument("--dtypes", nargs="+", choices=DTYPES, default=DTYPES, help="to compile in")
    parser.add_argument(
        "--jobs", type=int, default=CORES, help="processes; each takes 1 GiB of a GPU"
    )
    return parser.parse_args()


def fetch_wheels(python_version):
    platforms = [f"--platform=manylinux_2_{minor}_x86_64" for minor in range(17, 40)]
    options = ["--no-deps", "--only-binary=:all:", f"--python-version={python_version}", *platforms]
    _pip("download", *options, f"--dest={WHEELS}", *SMALL_PACKAGES)


def use_wheels():
    """Install the missing ones into a folder of their own, for this process and its children."""
    missing = [name for name in SMALL_PACKAGES if not any(metadata.distributions(name=name))]
    if missing and WHEELS.is_dir():
        site = WHEELS / "site"
        offline = ["--no-index", "--no-deps", f"--find-links={WHEELS}"]
        if not site.is_dir():
            _pip("install", *offline, f"--target={site}", *missing)
        sys.path.append(str(site))
        paths = [os.getenv("PYTHONPATH"), str(site)]
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))


def _pip(*arguments):
    if subprocess.run([sys.executable, "-m", "pip", "--quiet", *arguments]).returncode:
        sys.exit(f"pip {arguments[0]} failed")


def compile_jobs(parts, targets, dtypes):
    from scripts.gpu.compiling import PARTS, compile_kernels
    from scripts.gpu.mock_driver import compile_published

    known = [*PARTS, *MODELS]
    if unknown := set(parts) - set(known):
        sys.exit(f"there is no part {unknown.pop()!r}; choose from {', '.join(known)}")
    parts = parts or [part for part in known if part != "sample"]  # the others hold its kernels
    for dtype, target, part in itertools.product(dtypes, targets, parts):
        if part in MODELS and dtype != dtypes[0]:
            continue
        function = compile_published if part in MODELS else compile_kernels
        yield Job(f"{part}: sm_{target}, {dtype}", partial(function, target, dtype, part))


def all_jobs(args):
    if args.compile_only is not None:
        return compile_jobs(args.compile_only, args.targets, args.dtypes)
    import torch
    import triton

    from scripts.gpu import mock_driver, stages

    if not (args.mock or args.interpret or torch.cuda.is_available()):
        sys.exit("torch sees no GPU; --compile-only, --interpret and --mock work without one")
    print(f"torch {torch.__version__}, Triton {triton.__version__}", flush=True)
    return mock_driver.all_jobs() if args.mock else stages.all_jobs(args.interpret)


def report(outcome, args):
    print(f"{'FAIL' if outcome.error else 'ok':6}{outcome.seconds:6.1f} s  {outcome.name}")
    if isinstance(text := outcome.error or outcome.found, str):
        print(textwrap.indent(text, " " * 8))
    sys.stdout.flush()
    if args.results:
        with args.results.open("a") as file:
            print(json.dumps(outcome._asdict()), file=file)


def main():
    args = parse_arguments()
    if args.fetch_wheels:
        fetch_wheels(args.fetch_wheels)
        return 0
    use_wheels()
    started = time.monotonic()
    # Triton reads this once, when it is imported.
    os.environ["TRITON_INTERPRET"] = str(int(args.interpret))
    if args.compile_only is not None:  # a binary from the cache would not show its time
        os.environ.setdefault("TRITON_ALWAYS_COMPILE", "1")
    os.environ["HF_HUB_OFFLINE"] = os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
    # torch then looks for a GPU without starting CUDA, which forked processes could not use.
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
    known = list(all_jobs(args))
    jobs = list(dict.fromkeys(j for p in args.only for j in known if re.search(p, j.name)))
    if not jobs:
        sys.exit("no job's name matches --only")
    outcomes, seconds = [], args.seconds - (time.monotonic() - started)
    for outcome in run_jobs(jobs, args.jobs, args.job_seconds, seconds):
        report(outcome, args)
        outcomes.append(outcome)
    failed = [outcome.name for outcome in outcomes if outcome.error]
    left = len(jobs) - len(outcomes)
    print("", *(f"FAIL {name}" for name in failed), sep="\n")
    print(f"{len(outcomes) - len(failed)} passed, {len(failed)} failed, {left} were left undone")
    return int(bool(failed or left))


if __name__ == "__main__":
    sys.exit(main())
