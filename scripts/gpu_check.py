#!/usr/bin/env python3
"""Check the Triton kernels and the engine on this machine's GPU, then time them.

It runs from a plain checkout, downloads nothing unless it is told to fetch wheels, and exits with 1
if a check fails. A missed speed target is shown, and is no failure.
"""

import argparse
import multiprocessing
import os
import subprocess
import sys
import tempfile
import textwrap
import time
from concurrent.futures import ProcessPoolExecutor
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

STAGES = ("kernels", "families", "engine", "speed")
PARTS = ("dense", "experts", "attention", "adapters", "recurrent")
DTYPES = ("bfloat16", "float16", "float32")
TARGETS = (80, 89, 90, 100, 120)
# What Samebit needs that an image with torch and transformers seldom has.
SMALL_PACKAGES = ("gguf", "llguidance", "msgspec", "pyzmq")
WHEELS = ROOT / "build" / "wheels"


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument(
        "--compile-only",
        nargs="*",
        choices=("sample", *PARTS),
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
    parser.add_argument("--only", nargs="+", choices=STAGES, default=STAGES, help="stages to run")
    parser.add_argument(
        "--targets", nargs="+", type=int, choices=TARGETS, default=TARGETS, help="to compile for"
    )
    parser.add_argument("--dtypes", nargs="+", choices=DTYPES, default=DTYPES, help="to compile in")
    parser.add_argument("--jobs", type=int, default=8, help="processes; each takes 1 GiB of a GPU")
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


def processes(wanted):
    """Most of the time goes to Triton's compiler, which uses one core."""
    count = min(wanted, len(os.sched_getaffinity(0)))
    return ProcessPoolExecutor(count, mp_context=multiprocessing.get_context("spawn"))


def compile_only(parts, targets, dtypes, num_jobs):
    from scripts.gpu.compiling import compile_kernels

    jobs = [(target, dtype) for dtype in dtypes for target in targets]
    faults = []
    with processes(num_jobs) as pool:
        for table, more in pool.map(
            partial(compile_kernels, parts=parts), *zip(*jobs, strict=True)
        ):
            print(table, end="\n\n", flush=True)
            faults += more
    return faults


def mock():
    from scripts.gpu.mock_driver import rehearse, rehearse_family
    from tests.checkpoints import DECODERS

    jobs = [partial(rehearse, num_ranks=count) for count in (1, 2)]
    jobs += [partial(rehearse_family, family=family) for family in DECODERS]
    jobs += [partial(rehearse_family, family="llama", max_loras=2)]
    faults = []
    for job in jobs:
        with tempfile.TemporaryDirectory() as folder:
            counts, more = job(folder)
        print(counts)
        faults += more
    return faults


def check(interpret, stages, num_jobs):
    import torch
    import triton

    from scripts.gpu import engine, families, kernels, speed

    if not interpret and not torch.cuda.is_available():
        sys.exit("torch sees no GPU; --compile-only, --interpret and --mock work without one")
    name = "Triton's interpreter" if interpret else torch.cuda.get_device_name(0)
    print(f"{name}, torch {torch.__version__}, Triton {triton.__version__}")
    faults = []
    with processes(num_jobs) as pool:
        # All are queued at once, so that no process waits for the end of a stage.
        queued = {
            name: pool.map(stage.run, stage.jobs(interpret))
            for name, stage in (("kernels", kernels), ("families", families))
            if name in stages
        }
        for name, outcomes in queued.items():
            faults += report(name.capitalize(), outcomes)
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
    if args.fetch_wheels:
        fetch_wheels(args.fetch_wheels)
        return 0
    use_wheels()
    started = time.monotonic()
    # Triton reads this once, when it is imported.
    os.environ["TRITON_INTERPRET"] = str(int(args.interpret))
    os.environ["HF_HUB_OFFLINE"] = os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
    if args.compile_only is not None:
        faults = compile_only(args.compile_only or PARTS, args.targets, args.dtypes, args.jobs)
    elif args.mock:
        faults = mock()
    else:
        faults = check(args.interpret, args.only, args.jobs)
    for fault in faults:
        print(f"FAIL {fault}")
    print(f"\n{len(faults)} failed, in {time.monotonic() - started:.0f} s")
    return int(bool(faults))


if __name__ == "__main__":
    sys.exit(main())
