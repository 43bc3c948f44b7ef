"""`samebit bench`: the standard workloads, streamed, on the user's own model and machine."""

from __future__ import annotations

import argparse
import asyncio
import json
import math
import statistics
import sys
from typing import TYPE_CHECKING, Any

import samebit
from samebit.frontend.api import validation
from samebit.frontend.api.engine_args import EngineArgs
from samebit.frontend.api.errors import RequestError
from samebit.frontend.cli.workloads import WORKLOADS, Workload, run_round

if TYPE_CHECKING:
    from samebit.frontend.async_llm import AsyncLLM

_ROW = "{:<9}{:>9}{:>7}{:>6}{:>11}{:>20}{:>22}"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a hub name, a folder or a GGUF file")
    parser.add_argument(
        "--workload",
        action="append",
        choices=list(WORKLOADS),
        help="run only this one; may be repeated",
    )
    parser.add_argument(
        "--rounds", type=int, default=3, metavar="N", help="after a warm-up (default: 3)"
    )
    parser.add_argument("--json", action="store_true", help="print a line of JSON per workload")
    EngineArgs.add_cli_args(parser)


def run(args: argparse.Namespace) -> int:
    validation.integer("--rounds", args.rounds, 1)
    engine_args = EngineArgs.from_cli_args(args)
    # Random prompts make a model repeat itself, which would flatter the default drafts.
    engine_args.speculative_config = engine_args.speculative_config or False
    engine = samebit.AsyncLLM.from_engine_args(engine_args)
    return asyncio.run(_bench(engine, args))


async def _bench(engine: AsyncLLM, args: argparse.Namespace) -> int:
    async with engine:
        info, isa = engine.model_info, (await engine.stats()).cpu_isa
        if "generate" not in info.tasks:
            raise ValueError(f"bench needs a model that generates; this one can {info.tasks}")
        if not args.json:
            print(f"{args.model}, {info.dtype}, {isa or 'GPU'}; rounds: {args.rounds}\n")
            print(_ROW.format("", "", "", "", "", "first token, ms", "between tokens, ms"))
            print(
                _ROW.format("workload", "requests", "in", "out", "tokens/s", *["median / p99"] * 2)
            )
        num_run = 0
        for name in dict.fromkeys(args.workload or WORKLOADS):
            try:
                result = await _measure(engine, WORKLOADS[name], args.rounds)
            except RequestError as refusal:  # the model's context or the KV pool is too small
                print(f"samebit: skipped {name}: {refusal}", file=sys.stderr)
                continue
            result = {"workload": name, **result, "fingerprint": engine.fingerprint}
            print(json.dumps(result) if args.json else _format(result), flush=True)
            num_run += 1
        if not num_run:
            raise ValueError("no workload fits this engine")
    return 0


async def _measure(engine: AsyncLLM, workload: Workload, num_rounds: int) -> dict[str, Any]:
    length, limit = workload.tokens_in + workload.tokens_out, engine.model_info.max_model_len
    if length > limit:
        # The engine would cut the output short, and the rate would be of other work.
        raise RequestError(f"it needs {length:,} tokens but max_model_len is {limit:,}")
    await run_round(engine, workload.warm_up(), seed=0)
    rounds = [await run_round(engine, workload, seed + 1) for seed in range(num_rounds)]
    return {
        "requests": workload.requests,
        "tokens_in": workload.tokens_in,
        "tokens_out": workload.tokens_out,
        "tokens_per_second": statistics.median(r.tokens_per_second for r in rounds),
        "first_token_ms": _percentiles([wait for r in rounds for wait in r.to_first_token]),
        "between_tokens_ms": _percentiles([wait for r in rounds for wait in r.between_tokens]),
    }


def _percentiles(seconds: list[float]) -> dict[str, float] | None:
    if not seconds:
        return None
    p99 = sorted(seconds)[math.ceil(len(seconds) * 0.99) - 1]
    return {"median": 1000 * statistics.median(seconds), "p99": 1000 * p99}


def _format(result: dict[str, Any]) -> str:
    counts = (result[key] for key in ("workload", "requests", "tokens_in", "tokens_out"))
    waits = (
        "-" if result[key] is None else "{median:,.1f} / {p99:,.1f}".format(**result[key])
        for key in ("first_token_ms", "between_tokens_ms")
    )
    return _ROW.format(*counts, f"{result['tokens_per_second']:,.1f}", *waits)
