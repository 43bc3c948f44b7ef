"""The kernels against the hardware's limits, the scheduler, threads, ranks, and time by op."""

import contextlib
import gc
import itertools
import json
import tempfile
import time
from functools import partial
from pathlib import Path
from statistics import median

import numpy as np

from samebit.engine_core.protocol import Choice, CoreRequest
from samebit.engine_core.scheduler import Scheduler, SchedulerConfig
from samebit.engine_core.sequence import Sequence
from samebit.frontend.cli.workloads import WORKLOADS, Workload
from samebit.kernels.cpu.backend import CpuBackend, available_isas
from samebit.kernels.dtypes import convert
from samebit.kernels.interface import Attention
from samebit.workers.protocol import Adapter, KVPool, StepResult
from scripts.bench.report import Figure, speedup, table
from scripts.bench.timing import run_offline, start_llm
from tests.checkpoints import LARGE_SMOL, SMOL
from tests.engines import greedy, one, start

# (out_features, in_features, gated) of a SmolLM2-135M layer, which has 30 and an output matrix.
LAYER = ((960, 576, False), (576, 576, False), (1536, 576, True), (576, 1536, False))
NUM_LAYERS = 38  # with the output matrix's bytes as further layers: 269 MB, more than any cache
NUM_WEIGHTS = NUM_LAYERS * sum(rows * (1 + gated) * width for rows, width, gated in LAYER)
PREFILL_ROWS = 512
DECODE_PASSES = 16
CONTEXT, BLOCK_SIZE = 8192, 16
RECURRENCES = "delta_rule", "selective_scan", "causal_conv"
LEAST_SHARE = 0.02  # an op that stays below this in every workload gets no column


def _matmuls(backend):
    """Returns runs over all the matrices: several with one row, and one with many rows."""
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


def matmul(bench):
    """The matmuls at SmolLM2's shapes, on each instruction set."""
    isas = available_isas()[:-1] or available_isas()  # portable, only if there is no other
    backends = [CpuBackend("bfloat16", num_threads=bench.threads, isa=isa) for isa in isas]
    decodes, prefills = zip(*map(_matmuls, backends), strict=True)
    for backend, prefill in zip(backends, prefills, strict=True):
        # Before and after, as a busy moment would lower the peak and so flatter the share.
        peak = backend.measure_multiply_peak()
        seconds = median(*bench.take_turns([prefill]))
        peak = max(peak, backend.measure_multiply_peak())
        reached = 2 * NUM_WEIGHTS * PREFILL_ROWS / seconds
        measured = f"{reached / peak:.0%}: {reached / 1e9:,.0f} of {peak / 1e9:,.0f} GFLOP/s"
        what = f"{backend.cpu_isa} matmuls, {PREFILL_ROWS} rows"
        yield Figure(what, measured, "70% of its multiply peak", reached / peak >= 0.7)
    reads = [DECODE_PASSES * 2 * NUM_WEIGHTS / median(s) for s in bench.take_turns(decodes)]
    limit = backends[0].measure_bandwidth()
    for isa, read in zip(isas, reads, strict=True):
        measured = f"{read / 1e9:.1f} GB/s, where a plain read gets {limit / 1e9:.1f}"
        wanted = "the best path's bandwidth, within 10%"
        yield Figure(f"{isa} matmuls, 1 row", measured, wanted, read >= 0.9 * max(reads))
    for backend in backends:
        backend.close()


def _scheduling_cost(num_waiting, seed, num_steps=1500):
    """Seconds for each running request and step, with a queue that is kept at one length."""
    config = SchedulerConfig(
        max_num_seqs=32, max_num_batched_tokens=512, block_size=16, kv_pools=(KVPool(None, 4096),)
    )
    scheduler, next_id, num_chunks, seconds = Scheduler(config), 0, 0, 0.0
    for step in range(num_steps):
        began = time.perf_counter()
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
            seconds, num_chunks = seconds + time.perf_counter() - began, num_chunks + len(tokens)
    assert scheduler.stats().waiting >= num_waiting
    return seconds / num_chunks


def scheduler(bench):
    """The cost of scheduling, as the queue grows."""
    runs = [partial(_scheduling_cost, length) for length in (100, 1_000, 10_000)]
    costs = [median(each) for each in bench.take_turns(runs)]
    measured = ", ".join(f"{cost * 1e6:.1f}" for cost in costs) + " µs"
    what = "scheduling, for each request and step, with 100, 1,000 and 10,000 waiting"
    yield Figure(what, measured, "flat, within 25%", max(costs) <= 1.25 * costs[0])


def _draining_cost(num_requests, num_adapters, num_slots, seed):
    """The scheduler's CPU seconds for requests that arrive together, and use adapters in turn."""
    config = SchedulerConfig(
        max_num_seqs=32,
        max_num_batched_tokens=512,
        block_size=16,
        kv_pools=(KVPool(None, 4096),),
        num_adapter_slots=num_slots,
    )
    scheduler, adapters = Scheduler(config), [Adapter(str(i), {}) for i in range(num_adapters)]
    gc.collect()  # so that no run pays for an earlier one's garbage
    began = time.process_time()
    for i in range(num_requests):
        request = CoreRequest(choices=[Choice(i)], prompt_token_ids=[i] * 8, max_tokens=4)
        scheduler.add(Sequence(request, Choice(i), b"", 16, adapters[i % num_adapters]))
    while plan := scheduler.schedule():
        tokens = [[7] * count for count in plan.to_step().num_samples]
        scheduler.confirm(plan, StepResult(step_id=plan.step_id, token_ids=tokens))
    assert not scheduler.num_open
    return time.process_time() - began


def adapter_queue(bench):
    """The scheduler's CPU time for ten times the adapters and waiting requests."""
    sizes = [(600, 40, 4), (6000, 400, 4), (6000, 400, 40), (6000, 1, 4)]
    runs = [partial(_draining_cost, *size) for size in sizes]
    small, large, more_slots, single = (median(each) for each in bench.take_turns(runs))
    for what, ratio, goal in (
        ("against 600 over 40", large / small, 12),
        ("and 40 slots, against 600 over 40 and 4 slots", more_slots / small, 12),
        ("against 6,000 on one", large / single, 1.5),
    ):
        what = f"scheduling 6,000 requests over 400 adapters, {what}"
        yield Figure(what, f"{ratio:.1f} times the CPU time", f"at most {goal}", ratio <= goal)


def threads(bench):
    """Four threads on each core, against one."""
    workloads = {"one stream": Workload(1, 32, 64), "a batch": Workload(16, 64, 16)}
    crowded = dict(num_threads=4 * bench.threads)
    return _against_one_rank(bench, SMOL, workloads, [(crowded, 0.8)])


def ranks(bench):
    """Ranks or replicas of one thread each, against one rank with a thread for each core."""
    ranked, crowded = (dict(tensor_parallel_size=n * bench.threads, num_threads=1) for n in (1, 2))
    replicas = dict(data_parallel_size=bench.threads, num_threads=1)
    short = {"one stream": Workload(1, 8, 48), "a batch": Workload(16, 8, 32)}
    yield from _against_one_rank(bench, SMOL, short, [(ranked, 0.7), (crowded, 0.35)])
    wide = {"a batch of 64": Workload(64, 8, 16)}
    yield from _against_one_rank(bench, SMOL, wide, [(replicas, 0.85)])
    yield from _against_one_rank(bench, LARGE_SMOL, short, [(ranked, 0.85)])


def _against_one_rank(bench, model, workloads, variants):
    """A variant is an engine's arguments and its goal."""
    model, settings = bench.model or model, [{}, *(args for args, _ in variants)]
    with contextlib.ExitStack() as stack:
        engines = [stack.enter_context(start_llm(model, **args)) for args in settings]
        for name, workload in workloads.items():
            runs = [partial(run_offline, llm, bench.scaled(workload)) for llm in engines]
            usual, *others = bench.take_turns(runs)
            for (args, goal), seconds in zip(variants, others, strict=True):
                yield speedup(f"{model}, {name}, {args}", seconds, usual, goal)


def latent(bench):
    """Latent attention on DeepSeek-V3's heads, against the multiply peak."""
    steps = {  # heads on one rank, and rows
        "a prefill of 64 tokens": (128, 64),
        "one decoded token": (128, 1),
        "one decoded token, on one of eight ranks": (16, 1),
    }
    backend = CpuBackend("bfloat16", num_threads=bench.threads)
    for name, (num_heads, rows) in steps.items():
        heads = Attention(num_heads, 1, 512, 0.1, rope_dim=64)
        seconds = _attention_seconds(bench, backend, heads, rows)
        positions = sum(range(CONTEXT - rows + 1, CONTEXT + 1))
        rate = 2 * positions * num_heads * (heads.kv_width + heads.head_dim) / seconds
        share = rate / backend.measure_multiply_peak()
        measured = f"{seconds * 1e3:.2f} ms a layer, {share:.0%} of the peak"
        yield Figure(f"{name} at {CONTEXT:,} positions", measured, "half the peak", share >= 0.5)
    backend.close()


def _attention_seconds(bench, backend, heads, rows):
    """Of one layer. Enough layers take turns that none of them stays in the CPU's caches."""
    num_blocks, width = CONTEXT // BLOCK_SIZE, heads.query_width + heads.kv_width
    caches = backend.kv_caches(max(2, 32 // rows), num_blocks, BLOCK_SIZE, heads)
    blocks = np.arange(num_blocks, dtype=np.int32)[None]
    qkv = np.random.default_rng(0).standard_normal((rows, width), np.float32)
    out = backend.zeros((rows, heads.num_heads * heads.head_dim), backend.dtype)
    batch = backend.batch(1, rows)
    for first in range(0, CONTEXT, rows):
        batch.set(*np.array([[0], [first], [rows]], np.int32))
        for cache in caches:
            backend.store_kv(qkv, cache, blocks, batch, heads)

    def run(_):
        for cache in caches:
            backend.attention(out, qkv, cache, blocks, batch, heads)

    return median(*bench.take_turns([run])) / len(caches)


@contextlib.contextmanager
def _engine_and_backend(bench, model, **args):
    """The engine's core runs in this process, so that its backend is within reach."""

    def backends():
        return [thing for thing in gc.get_objects() if type(thing) is CpuBackend]

    others = backends()
    with start(model, num_threads=bench.threads, **args) as llm:
        (backend,) = (each for each in backends() if each not in others)
        yield llm, backend


def _shares_by_op(bench, llm, backend, workload):
    """Returns the median seconds of a round, and each op's median share of them."""
    profiles = []

    def run(seed):
        with backend.profile() as by_op:
            run_offline(llm, workload, seed + 1)  # never cut short, so the KV pool is resident
        profiles.append(by_op)

    seconds = median(*bench.take_turns([run]))
    return seconds, {op: median(each[op] for each in profiles[1:]) / seconds for op in profiles[1]}


def breakdown(bench):
    """Where each workload's time goes, by kind of op."""
    with _engine_and_backend(bench, bench.model or SMOL) as engine:
        results = {n: _shares_by_op(bench, *engine, w) for n, w in bench.chosen(WORKLOADS).items()}
    everything = [pair for _, shares in results.values() for pair in shares.items()]
    ranked = sorted(everything, key=lambda pair: -pair[1])
    ops = list(dict.fromkeys(op for op, share in ranked if share >= LEAST_SHARE))
    rows = []
    for name, (seconds, shares) in results.items():
        named, in_kernels = [shares.get(op, 0) for op in ops], sum(shares.values())
        cells = (f"{share:.0%}" for share in (*named, in_kernels - sum(named), 1 - in_kernels))
        rows.append([name, f"{seconds:.2f}", *cells])
    yield table(["workload", "seconds", *ops, "other ops", "outside the kernels"], rows)


def recurrent(bench):
    """Recurrent layers in a prefill and a chat's second turn, on two published shapes."""
    from tests.workers.published import PUBLISHED

    args = dict(load_format="dummy", skip_tokenizer_init=True, block_size=BLOCK_SIZE)
    workload = bench.scaled(Workload(1, 1024, 1))
    for name in [bench.model] if bench.model else ["Qwen3.5-0.8B", "granite-4.0-h-1b"]:
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "config.json").write_text(json.dumps(PUBLISHED.get(name)))
            model = folder if name in PUBLISHED else name
            with _engine_and_backend(bench, model, dtype="bfloat16", **args) as engine:
                seconds, shares = _shares_by_op(bench, *engine, workload)
                own = {op: shares[op] for op in RECURRENCES if op in shares}
                what = f"{name}: the recurrences in a prefill of {workload.tokens_in:,} tokens"
                measured = " and ".join(f"{share:.1%} {op}" for op, share in own.items())
                is_met = sum(own.values()) < 0.25
                yield Figure(what, f"{measured}, of {seconds:.2f} s", "under 25%", is_met)
                yield from _second_turn(bench, engine[0], round(1000 * bench.scale))


def _second_turn(bench, llm, length):
    outputs, redone = {}, []

    def second_turn(is_cached, seed):
        (text,) = Workload(1, length + 32, 1).prompts(llm.model_info.vocab_size, seed)
        llm.reset_prefix_cache()
        history = [*text[:length], *one(llm, text[:length], greedy(30)).outputs[0].token_ids]
        if not is_cached:
            llm.reset_prefix_cache()
        began = time.perf_counter()
        output = one(llm, history + text[length:], greedy(1, logprobs=0))
        seconds = time.perf_counter() - began
        assert outputs.setdefault(seed, output.outputs) == output.outputs
        if is_cached:
            redone.append(len(history) - output.num_cached_tokens)
        return seconds

    seconds = bench.take_turns([partial(second_turn, True), partial(second_turn, False)])
    yield speedup("a second turn's first token, against no cache", *seconds)
    what = f"tokens of a first turn of {length + 30:,} that the second computes"
    yield Figure(what, str(max(redone)), f"at most {BLOCK_SIZE}", max(redone) <= BLOCK_SIZE)


BENCHMARKS = matmul, scheduler, adapter_queue, threads, ranks, latent, breakdown, recurrent
