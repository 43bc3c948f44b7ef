"""Show where each workload's time goes, by kind of op.

python -m scripts.bench.breakdown [--model MODEL] [--workloads NAME ...]
"""

import argparse
import gc
import os
import time

from samebit import LLM
from samebit.frontend.cli.workloads import WORKLOADS
from samebit.kernels.cpu.backend import CpuBackend
from scripts.bench.report import table
from scripts.bench.timing import run_offline
from tests.checkpoints import SMOL

LEAST_SHARE = 0.02  # an op that stays below this in every workload gets no column


def shares_of(llm, backend, workload):
    """The seconds of one round, and each op's share of them."""
    run_offline(llm, workload, seed=0)  # in full, so that the KV pool's pages are resident
    llm.reset_prefix_cache()
    with backend.profile() as by_op:
        start = time.perf_counter()
        run_offline(llm, workload, seed=1)
        seconds = time.perf_counter() - start
    return seconds, {op: taken / seconds for op, taken in by_op.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default=SMOL)
    parser.add_argument("--workloads", nargs="+", choices=list(WORKLOADS), default=list(WORKLOADS))
    args = parser.parse_args()
    os.environ["ENGINE_MULTIPROCESSING"] = "0"  # so that the backend is within reach
    with LLM(args.model, device="cpu") as llm:
        (backend,) = (thing for thing in gc.get_objects() if type(thing) is CpuBackend)
        results = {name: shares_of(llm, backend, WORKLOADS[name]) for name in args.workloads}
    everything = [pair for _, shares in results.values() for pair in shares.items()]
    ranked = sorted(everything, key=lambda pair: -pair[1])
    ops = list(dict.fromkeys(op for op, share in ranked if share >= LEAST_SHARE))
    rows = []
    for name, (seconds, shares) in results.items():
        named, in_kernels = [shares.get(op, 0) for op in ops], sum(shares.values())
        cells = (f"{share:.0%}" for share in (*named, in_kernels - sum(named), 1 - in_kernels))
        rows.append([name, f"{seconds:.2f}", *cells])
    print(table(["workload", "seconds", *ops, "other ops", "outside the kernels"], rows))


if __name__ == "__main__":
    main()
