"""Measure the matmuls against the hardware's limits, the scheduler, threads and ranks.

python -m scripts.bench.internals [matmul] [scheduler] [threads] [ranks]
"""

import contextlib
import itertools
import os
import statistics
import time
from functools import partial

import numpy as np

from samebit import LLM
from samebit.engine_core.protocol import Choice, CoreRequest
from samebit.engine_core.scheduler import Scheduler, SchedulerConfig
from samebit.engine_core.sequence import Sequence
from samebit.frontend.cli.workloads import Workload
from samebit.kernels.cpu.backend import CpuBackend, available_isas
from samebit.kernels.dtypes import convert
from samebit.workers.protocol import KVPool, StepResult
from scripts.bench import machine
from scripts.bench.report import Target
from scripts.bench.timing import main, run_offline, take_turns
from tests.checkpoints import LARGE_SMOL, SMOL

# (out_features, in_features, gated) of a SmolLM2-135M layer, which has 30 and an output matrix.
LAYER = ((960, 576, False), (576, 576, False), (1536, 576, True), (576, 1536, False))
NUM_LAYERS = 38  # with the output matrix's bytes as further layers: 269 MB, more than any cache
NUM_WEIGHTS = NUM_LAYERS * sum(rows * (1 + gated) * width for rows, width, gated in LAYER)
PREFILL_ROWS = 512
DECODE_PASSES = 16


def _matmuls(backend):
    """Return runs over all the matrices: several with one row, and one with many rows."""
    generator, calls = np.random.default_rng(0), [[] for _ in range(NUM_LAYERS)]
    for out_features, in_features, gated in LAYER:
        weights, rows = (
            convert(generator.standard_normal((count, in_features), np.float32) / 8, "bfloat16")
            for count in (out_features * (1 + gated), PREFILL_ROWS)
        )
        x = backend.zeros(rows.shape, "bfloat16")
        backend.upload(x, rows)
        out = backend.zeros((PREFILL_ROWS, out_features), "bfloat16" if gated else "float32")
        for layer in calls:
            matrix = backend.matrix(out_features, in_features, gated)
            backend.write_matrix(matrix, 0, weights)
            layer.append((out, x, matrix, "silu" if gated else "identity"))

    def body(num_rows, passes):
        for out, x, matrix, activation in itertools.chain(*calls * passes):
            backend.linear(out[:num_rows], x[:num_rows], matrix, activation=activation)

    decode = backend.record(partial(body, 1, DECODE_PASSES))
    prefill = backend.record(partial(body, PREFILL_ROWS, 1))
    return (lambda seed: decode()), (lambda seed: prefill())


def matmul(rounds):
    isas = available_isas()[:-1] or available_isas()  # portable, only if there is no other
    backends = [CpuBackend("bfloat16", num_threads=machine.count_cores(), isa=isa) for isa in isas]
    decodes, prefills = zip(*map(_matmuls, backends), strict=True)
    for backend, prefill in zip(backends, prefills, strict=True):
        # Before and after, as a busy moment would lower the peak and so flatter the share.
        peak = backend.measure_multiply_peak()
        (seconds,) = take_turns([prefill], rounds)
        peak = max(peak, backend.measure_multiply_peak())
        reached = 2 * NUM_WEIGHTS * PREFILL_ROWS / seconds
        measured = f"{reached / peak:.0%}: {reached / 1e9:,.0f} of {peak / 1e9:,.0f} GFLOP/s"
        what = f"{backend.cpu_isa} matmuls, {PREFILL_ROWS} rows"
        yield Target(what, "70% of its multiply peak", measured, reached / peak >= 0.7)
    reads = [DECODE_PASSES * 2 * NUM_WEIGHTS / s for s in take_turns(decodes, 3 * rounds)]
    limit = backends[0].measure_bandwidth()
    for isa, read in zip(isas, reads, strict=True):
        measured = f"{read / 1e9:.1f} GB/s, where a plain read gets {limit / 1e9:.1f}"
        wanted = "the best path's bandwidth, within 10%"
        yield Target(f"{isa} matmuls, 1 row", wanted, measured, read >= 0.9 * max(reads))
    for backend in backends:
        backend.close()


def _scheduling_cost(num_waiting, num_steps=1500):
    """Seconds for each running request and step, with a queue that is kept at one length."""
    config = SchedulerConfig(
        max_num_seqs=32, max_num_batched_tokens=512, block_size=16, kv_pools=(KVPool(None, 4096),)
    )
    scheduler, next_id, num_chunks, seconds = Scheduler(config), 0, 0, 0.0
    for step in range(num_steps):
        start = time.perf_counter()
        while scheduler.num_open < num_waiting + config.max_num_seqs:
            choice = Choice(next_id)
            request = CoreRequest(
                choices=[choice], prompt_token_ids=[next_id] * 64, max_tokens=20 + next_id % 25
            )
            scheduler.add(Sequence(request, choice, b"", config.block_size))
            next_id += 1
        plan = scheduler.schedule()
        tokens = [[7] * count for count in plan.to_step().num_samples]
        scheduler.confirm(plan, StepResult(step_id=plan.step_id, token_ids=tokens))
        if step:  # the first one fills the queue
            seconds, num_chunks = seconds + time.perf_counter() - start, num_chunks + len(tokens)
    assert scheduler.stats().waiting >= num_waiting
    return seconds / num_chunks


def scheduler(rounds):
    lengths = (100, 1_000, 10_000)
    costs = [[_scheduling_cost(length) for length in lengths] for _ in range(rounds)]
    medians = [statistics.median(column) for column in zip(*costs, strict=True)]
    measured = ", ".join(f"{cost * 1e6:.1f}" for cost in medians) + " µs"
    what = "scheduling, for each request and step, with 100, 1,000 and 10,000 waiting"
    yield Target(what, "flat, within 25%", measured, max(medians) <= 1.25 * medians[0])


def threads(rounds):
    """The same cores with one thread each, and with four."""
    cores, all_cpus = machine.count_cores(), os.sched_getaffinity(0)
    os.sched_setaffinity(0, machine.choose_cpus(cores))
    with LLM(SMOL, num_threads=cores) as fitting, LLM(SMOL, num_threads=4 * cores) as crowded:
        for name, workload in (
            ("one stream", Workload(1, 32, 64)),
            ("a batch", Workload(16, 64, 16)),
        ):
            runs = [partial(run_offline, llm, workload) for llm in (fitting, crowded)]
            usual, slowed = take_turns(runs, rounds)
            what, share = f"{name} with {4 * cores} threads on {cores} cores", usual / slowed
            yield Target(what, f"80% of the speed with {cores}", f"{share:.0%}", share >= 0.8)
    os.sched_setaffinity(0, all_cpus)


def ranks(rounds):
    """Ranks or replicas of one thread each, against one rank with a thread for each core."""
    cores = machine.count_cores()
    ranked, crowded = (dict(tensor_parallel_size=n * cores) for n in (1, 2))
    single, batch = ("one stream", Workload(1, 8, 48)), ("a batch", Workload(16, 8, 32))
    trials = [
        (SMOL, [single, batch], [(ranked, 0.7), (crowded, 0.35)]),
        (SMOL, [("a batch of 64", Workload(64, 8, 16))], [(dict(data_parallel_size=cores), 0.85)]),
        (LARGE_SMOL, [single, batch], [(ranked, 0.85)]),
    ]
    for model, workloads, variants in trials:
        with contextlib.ExitStack() as stack:
            settings = [dict(num_threads=cores), *(dict(v, num_threads=1) for v, _ in variants)]
            engines = [stack.enter_context(LLM(model, **each)) for each in settings]
            for name, workload in workloads:
                runs = [partial(run_offline, llm, workload) for llm in engines]
                usual, *others = take_turns(runs, rounds)
                for (variant, goal), seconds in zip(variants, others, strict=True):
                    what, share = f"{model}, {name}, {variant}", usual / seconds
                    yield Target(what, f"{goal}× one rank", f"{share:.2f}×", share >= goal)


if __name__ == "__main__":
    main(__doc__, [matmul, scheduler, threads, ranks])
