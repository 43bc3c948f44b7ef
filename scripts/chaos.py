"""Kill, stall and cancel at random under mixed load, and compare each result with a calm run's.

Some kills come while the temporary folder takes no bytes. Some grammars are near llguidance's
limits, and those that fail in calm have to fail here too.

python scripts/chaos.py [--requests 1000] [--faults 30] [--sizes 1 2] [--seed 0]
"""

import argparse
import asyncio
import random
import resource
import signal
import sys
import tempfile
import time
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parent.parent))

from samebit import LLM, AsyncLLM, RequestFailedError, SamplingParams, StructuredOutputsParams
from tests.checkpoints import EOS, save_tiny
from tests.processes import engine_processes, has_ended
from tests.traffic import NGRAM, Result, mixed_requests, run_offline, stream

OPEN_AT_ONCE = 24
# A small pool and step budget, so that faults also meet preempted and half-read requests.
ENGINE = dict(
    num_threads=1,
    num_gpu_blocks_override=64,
    max_num_batched_tokens=64,
    speculative_config=NGRAM,
    stall_timeout=1,
)
# With the tiny tokenizer, the first goes over the work budget at about token 30, the second at 100.
COSTLY = [r"(\w{1,30}\s?){1,200}", "([a-z]{1,40} ?){1,500}"]


def with_costly_grammars(requests):
    for index, (prompt, params) in enumerate(requests):
        if index % 25 == 24:
            regex = COSTLY[index // 25 % 2]
            params = SamplingParams(
                structured_outputs=StructuredOutputsParams(regex=regex),
                max_tokens=60,
                logit_bias={EOS: -99},
                seed=index,
            )
        yield prompt, params


def run_calmly(llm, request):
    """Its result, or the error if it fails."""
    try:
        return run_offline(llm, [request])[0]
    except RequestFailedError as error:
        return error


@contextmanager
def full_disk():
    """Every write to a file by this process fails, as on a full disk, with no need to be root."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (0, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@dataclass
class Report:
    size: int
    finished: int = 0
    over_budget: int = 0  # as in calm
    kills: int = 0
    kills_on_a_full_disk: int = 0
    stalls: int = 0
    cancelled: int = 0
    interrupted: int = 0  # streams that were halfway at a kill or a stall
    restarts: int = 0
    preemptions: int = 0
    problems: list[str] = field(default_factory=list)


class Storm:
    """Keeps some requests open, and strikes as the chosen ones are about to start."""

    def __init__(self, engine, report, rng, bystanders):
        self.engine, self.report, self.rng = engine, report, rng
        self._bystanders = bystanders
        self._open = {}  # task: its result so far

    async def run(self, requests, faults):
        moments = self.rng.sample(range(OPEN_AT_ONCE, len(requests)), faults)
        kinds = [("kill", "stall", "cancel", "full disk")[index % 4] for index in range(faults)]
        plan = dict(zip(moments, kinds, strict=True))
        results, tasks = [Result() for _ in requests], []
        for index, (request, result) in enumerate(zip(requests, results, strict=True)):
            if len(self._open) == OPEN_AT_ONCE:
                await asyncio.wait(self._open, return_when=asyncio.FIRST_COMPLETED)
            self._open = {task: r for task, r in self._open.items() if not task.done()}
            tasks.append(asyncio.create_task(stream(self.engine, *request, result)))
            self._open[tasks[-1]] = result
            if index in plan:
                await self._strike(plan[index])
        return await asyncio.gather(*tasks, return_exceptions=True)

    async def _strike(self, kind):
        await asyncio.sleep(self.rng.uniform(0, 0.005))
        if kind == "cancel":
            victims = self.rng.sample(list(self._open), min(3, len(self._open)))
            self.report.cancelled += sum(task.cancel() for task in victims)
            return
        await self.wait_for_progress()
        victim = self.rng.choice([p for p in engine_processes() if p not in self._bystanders])
        self.report.kills += kind != "stall"
        self.report.stalls += kind == "stall"
        self.report.kills_on_a_full_disk += kind == "full disk"
        self.report.interrupted += sum(result.is_midway for result in self._open.values())
        with full_disk() if kind == "full disk" else nullcontext():
            victim.send_signal(signal.SIGSTOP if kind == "stall" else signal.SIGKILL)
            while not has_ended(victim):
                await asyncio.sleep(0.01)
            if kind == "full disk":
                while (await self.engine.stats()).restarts < self.report.kills + self.report.stalls:
                    await asyncio.sleep(0.01)
                await asyncio.sleep(0.5)

    async def wait_for_progress(self):
        """A core that is struck again and again before it can do anything is rightly given up."""
        params = mixed_requests(1, length=1)[0][1]
        await stream(self.engine, "still there?", params, Result())


async def run_chaos(model, size, num_requests, faults, seed):
    requests = mixed_requests(num_requests, seed=seed, length=40)
    requests = list(with_costly_grammars(requests))
    with LLM(model, num_threads=1, speculative_config=False) as llm:
        calm = [run_calmly(llm, request) for request in requests]
    report, bystanders = Report(size), set(engine_processes())
    async with AsyncLLM(model, tensor_parallel_size=size, **ENGINE) as engine:
        storm = Storm(engine, report, random.Random(seed), bystanders)
        results = await storm.run(requests, faults)
        await storm.wait_for_progress()
        stats = await engine.stats()
    for index, result in enumerate(results):
        if isinstance(result, RequestFailedError) and str(result) in str(calm[index]):
            report.over_budget += 1
        elif isinstance(result, Exception):
            report.problems.append(f"request {index} failed: {result!r}")
        elif isinstance(result, Result):
            report.finished += 1
            if result != calm[index]:
                report.problems.append(f"request {index} differs from the calm run's")
    report.restarts, report.preemptions = stats.restarts, stats.preemptions
    checks = {
        "requests went missing": report.finished + report.over_budget + report.cancelled
        == num_requests,
        "restarts do not match the faults": stats.restarts == report.kills + report.stalls,
        "KV blocks were not freed": stats.kv_blocks_free == stats.kv_blocks_total,
        "processes were left behind": set(engine_processes()) <= bystanders,
    }
    report.problems += [problem for problem, passed in checks.items() if not passed]
    return report


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--requests", type=int, default=1000)
    parser.add_argument("--faults", type=int, default=30)
    parser.add_argument("--sizes", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    failed = False
    with tempfile.TemporaryDirectory() as folder:
        model = save_tiny(folder, dtype="bfloat16")
        for size in args.sizes:
            start = time.monotonic()
            report = asyncio.run(run_chaos(model, size, args.requests, args.faults, args.seed))
            print(f"{report} in {time.monotonic() - start:.0f} s", flush=True)
            failed |= bool(report.problems)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
