#!/usr/bin/env python3
"""Check the Triton kernels and the engine on this machine's GPU, then time them.

It runs from a plain checkout with torch, triton, transformers, numpy, pyzmq and msgspec, downloads
nothing, and exits with 1 if a check fails. A missed speed target is shown, and is no failure.
"""

import argparse
import multiprocessing
import os
import sys
import tempfile
import textwrap
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from types import ModuleType

ROOT = Path(__file__).resolve().parents[1]
sys.path[0] = str(ROOT)
# Stray wheels install packages of these names, which would beat folders that have no __init__.py.
for package in ("scripts", "tests"):
    sys.modules[package] = ModuleType(package)
    sys.modules[package].__path__ = [str(ROOT / package)]

STAGES = ("kernels", "engine", "speed")
TARGETS = (80, 90)


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument(
        "--compile-only",
        nargs="?",
        const="all",
        choices=("all", "sample"),
        help="without a GPU: compile the kernels for sm_80 and sm_90, and show what they need",
    )
    mode.add_argument(
        "--interpret",
        action="store_true",
        help="without a GPU: rehearse everything on tiny shapes, in Triton's interpreter",
    )
    parser.add_argument("--only", nargs="+", choices=STAGES, default=STAGES, help="stages to run")
    return parser.parse_args()


def processes(wanted):
    """Most of the time goes to Triton's compiler, which uses one core."""
    count = min(wanted, len(os.sched_getaffinity(0)))
    return ProcessPoolExecutor(count, mp_context=multiprocessing.get_context("spawn"))


def compile_only(sample):
    from scripts.gpu.compiling import compile_kernels

    dtypes = ("bfloat16",) if sample else ("bfloat16", "float16", "float32")
    jobs = [(target, dtype) for target in TARGETS for dtype in dtypes]
    faults = []
    with processes(len(jobs)) as pool:
        for table, more in pool.map(
            partial(compile_kernels, sample=sample), *zip(*jobs, strict=True)
        ):
            print(table, end="\n\n", flush=True)
            faults += more
    return faults


def check(interpret, stages):
    import torch
    import triton

    from scripts.gpu import engine, kernels, speed

    if not interpret and not torch.cuda.is_available():
        sys.exit("torch sees no GPU; --compile-only and --interpret work without one")
    name = "Triton's interpreter" if interpret else torch.cuda.get_device_name(0)
    print(f"{name}, torch {torch.__version__}, Triton {triton.__version__}")
    faults = []
    if "kernels" in stages:
        with processes(8) as pool:
            faults += report("Kernels", pool.map(kernels.run, kernels.jobs(interpret)))
    with tempfile.TemporaryDirectory() as folder:
        if "engine" in stages:
            faults += report("Engine", engine.run_all(Path(folder, "small"), interpret))
        if "speed" in stages:
            print()
            error = kernels.error_of(lambda: print(speed.measure(Path(folder, "llama"), interpret)))
            faults += report("Speed", [("timing", error)]) if error else []
    return faults


def report(title, outcomes):
    print(f"\n{title}")
    faults = []
    for name, error in outcomes:
        print(f"  {'FAIL' if error else 'ok':6}{name}", flush=True)
        if error:
            print(textwrap.indent(error, " " * 8), flush=True)
            faults.append(name)
    return faults


def main():
    args = parse_arguments()
    started = time.monotonic()
    # Triton reads this once, when it is imported.
    os.environ["TRITON_INTERPRET"] = str(int(args.interpret))
    os.environ["HF_HUB_OFFLINE"] = os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
    if args.compile_only:
        faults = compile_only(sample=args.compile_only == "sample")
    else:
        faults = check(args.interpret, args.only)
    for fault in faults:
        print(f"FAIL {fault}")
    print(f"\n{len(faults)} failed, in {time.monotonic() - started:.0f} s")
    return int(bool(faults))


if __name__ == "__main__":
    sys.exit(main())
