"""What the scripts that compare Samebit with itself have in common."""

import argparse
import statistics
import sys
import time

from samebit import RequestOutputKind
from scripts.bench import machine
from scripts.bench.report import target_table


def take_turns(runs, rounds):
    """The median seconds of each `run(seed)`. Round 0 is a warm-up, and the order alternates."""
    seconds = [[] for _ in runs]
    for seed in range(rounds + 1):
        for run, taken in list(zip(runs, seconds, strict=True))[:: -1 if seed % 2 else 1]:
            time.sleep(0.1)  # the last run's threads stop spinning
            start = time.perf_counter()
            run(seed)
            taken.append(time.perf_counter() - start)
    return [statistics.median(taken[1:]) for taken in seconds]


def run_offline(llm, workload, seed):
    prompts = workload.prompts(llm.model_info.vocab_size, seed)
    params = workload.sampling_params(RequestOutputKind.FINAL_ONLY)
    llm.generate([{"prompt_token_ids": ids} for ids in prompts], params, use_tqdm=False)


def main(description, benchmarks):
    """Each benchmark takes the number of rounds and yields Targets."""
    by_name = {benchmark.__name__: benchmark for benchmark in benchmarks}
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("names", nargs="*", metavar="NAME", help="all, if none is given")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    if unknown := set(args.names) - set(by_name):
        parser.error(f"no benchmark is called {unknown.pop()}; choose from {', '.join(by_name)}")
    targets = []
    for name in args.names or by_name:
        for target in by_name[name](args.rounds):
            print(f"{target.what}: {target.measured}", file=sys.stderr, flush=True)
            targets.append(target)
    print(f"{machine.count_cores()} cores of {machine.cpu_name()}.\n\n{target_table(targets)}")
