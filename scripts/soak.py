"""Check that a long run leaks nothing, and that ten times the work costs about ten times as much.

python scripts/soak.py [--requests 20000] [--usual 1000] [--only soak|scaling]
"""

import argparse
import asyncio
import gc
import multiprocessing
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import psutil

sys.path.append(str(Path(__file__).resolve().parent.parent))

from samebit import LLM, AsyncLLM, SamplingParams
from tests.checkpoints import save_tiny
from tests.processes import cpu_seconds, engine_processes, idle_share, status_bytes
from tests.traffic import NGRAM, Result, mixed_requests, stream

MIB = 2**20
WAVE = 200
WARM_UP = 2000
MAX_GROWTH = 4 * MIB  # for each process: 200 bytes a request, over 20,000
MAX_RATIO = 15  # for ten times the work
MEMORY_NOISE = 8 * MIB
# The pool is small enough to be wholly resident after the warm-up.
ENGINE = dict(num_threads=1, num_gpu_blocks_override=1024)


def everyone():
    return [psutil.Process(), *engine_processes()]


async def run_waves(engine, seeds):
    """No two waves are alike, and one request in twenty is cancelled."""
    for seed in seeds:
        requests = mixed_requests(WAVE, seed=seed, length=12)
        tasks = [asyncio.create_task(stream(engine, *request, Result())) for request in requests]
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        for task in tasks[::20]:
            task.cancel()
        for outcome in await asyncio.gather(*tasks, return_exceptions=True):
            if isinstance(outcome, Exception):
                raise outcome


async def levels(engine):
    stats = await engine.stats()
    gc.collect()
    processes = everyone()
    counts = {
        "descriptors": [process.num_fds() for process in processes],
        "free blocks": stats.kv_blocks_free,
        "open requests": stats.running + stats.waiting,
        "restarts": stats.restarts,
    }
    return counts, [process.memory_info().rss for process in processes]


async def soak(model, num_requests):
    async with AsyncLLM(model, speculative_config=NGRAM, **ENGINE) as engine:
        await run_waves(engine, range(-WARM_UP // WAVE, 0))
        counts, memory = await levels(engine)
        await run_waves(engine, range(WAVE, WAVE + num_requests // WAVE))
        final_counts, final_memory = await levels(engine)
        idle = idle_share(everyone(), 5)
    print(f"after {WARM_UP:,} requests: {counts}\nafter {num_requests:,} more: {final_counts}")
    for name, before, after in zip(("host", "core"), memory, final_memory, strict=True):
        print(f"{name}: {before / MIB:.1f} MiB, then {after / MIB:.1f} MiB")
    print(f"idle: {idle:.2%} of a core", flush=True)
    growth = max(after - before for before, after in zip(memory, final_memory, strict=True))
    return final_counts == counts and growth < MAX_GROWTH and idle < 0.01


def run_soak(model, num_requests):
    return asyncio.run(soak(model, num_requests))


def _params(max_tokens):
    return SamplingParams(max_tokens=max_tokens, ignore_eos=True, logprobs=1, stop=["\0\0\0"])


def prompt_count(llm, count):
    llm.generate([f"prompt number {i}" for i in range(count)], _params(8), use_tqdm=False)


def output_length(engine, length):
    open_streams(engine, 4, length)


def open_streams(engine, count, length=32):
    async def main():
        params = _params(length)
        await asyncio.gather(
            *(stream(engine, f"stream {i}", params, Result()) for i in range(count))
        )

    asyncio.run(main())


def measure(model, face, work, amount):
    """CPU seconds and added peak memory, of the host and the core together."""
    with face(model, **ENGINE | {"num_gpu_blocks_override": 4096}) as engine:
        work(engine, 10)
        processes = everyone()
        for process in processes:
            Path(f"/proc/{process.pid}/clear_refs").write_text("5")  # resets the peak
        memory, seconds = status_bytes(processes, "VmRSS"), cpu_seconds(processes)
        work(engine, amount)
        return cpu_seconds(processes) - seconds, status_bytes(processes, "VmHWM") - memory


def in_fresh_host(function, *arguments):
    """A process that has freed memory would hide growth by using it again."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def scales(model, face, work, usual):
    small, large = (in_fresh_host(measure, model, face, work, n) for n in (usual, 10 * usual))
    print(
        f"{work.__name__.replace('_', ' ')}, {usual:,} and {10 * usual:,}: "
        f"{small[0]:.2f} and {large[0]:.2f} CPU s ({large[0] / small[0]:.1f} times), "
        f"{small[1] / MIB:.1f} and {large[1] / MIB:.1f} MiB more at the peak",
        flush=True,
    )
    return large[0] < MAX_RATIO * small[0] and large[1] < MAX_RATIO * small[1] + MEMORY_NOISE


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--requests", type=int, default=20_000)
    parser.add_argument("--usual", type=int, default=1000, help="prompts, and tokens of output")
    parser.add_argument("--only", choices=("soak", "scaling"))
    args = parser.parse_args()
    passed = True
    with tempfile.TemporaryDirectory() as folder:
        # A sliding window makes attention cost the same at every position.
        model = save_tiny(folder, "mistral", max_position_embeddings=11 * args.usual + 1024)
        if args.only != "scaling":
            passed &= in_fresh_host(run_soak, model, args.requests)
        if args.only != "soak":
            passed &= scales(model, LLM, prompt_count, args.usual)
            passed &= scales(model, AsyncLLM, output_length, args.usual)
            passed &= scales(model, AsyncLLM, open_streams, args.usual // 4)
    print("passed" if passed else "FAILED")
    return int(not passed)


if __name__ == "__main__":
    sys.exit(main())
