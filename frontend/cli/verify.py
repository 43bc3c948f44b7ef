"""`samebit verify MODEL FILE`, or `samebit verify MODEL -i INPUT -o OUTPUT` for a batch."""

import argparse
from collections import Counter
from collections.abc import AsyncIterator
from pathlib import Path
from typing import TYPE_CHECKING

from samebit.frontend.api.engine_args import EngineArgs
from samebit.frontend.cli import serving

if TYPE_CHECKING:
    from samebit.frontend.batch.audit import Finding, Outcome


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Exits with 0 if every result is verified, and with 1 if any is not."
    parser.add_argument("model", metavar="MODEL", help="a hub name, a folder or a GGUF file")
    parser.add_argument(
        "file", metavar="FILE", nargs="?", type=Path, help="results from save_outputs"
    )
    batch = parser.add_argument_group("the files of a run-batch, in place of FILE")
    batch.add_argument("-i", "--input-file", metavar="FILE", type=Path, help="its requests")
    batch.add_argument(
        "-o", "--output-file", metavar="FILE", type=Path, help="its results; only read"
    )
    serving.add_reply_arguments(parser)
    EngineArgs.add_cli_args(parser)


def run(args: argparse.Namespace) -> int:
    import uvloop

    from samebit.frontend.batch.audit import Outcome, audit
    from samebit.frontend.batch.engines import by_engine
    from samebit.frontend.batch.stored import read_batch, read_saved

    paths = [args.input_file, args.output_file] if args.file is None else [args.file]
    if None in paths or (args.file and (args.input_file or args.output_file or args.chat_template)):
        raise ValueError("give either a FILE of saved results, or a batch's -i and -o")
    for path in paths:
        path.stat()  # a wrong name is reported before the wait for the model
    given = EngineArgs.from_cli_args(args)
    if args.file:
        lines = read_saved(args.file)
    else:
        lines = read_batch(args.input_file, args.output_file, given.limits)
    counts: Counter[Outcome] = Counter()
    for engine_args, its_lines in by_engine(given, lines):
        if engine_args.emulate != given.emulate:
            print(f"emulating {engine_args.emulate} GPUs, as the results name them", flush=True)
        with serving.open_service(args, engine_args, wait=True) as service:
            counts += uvloop.run(_report(audit(service, its_lines)))
    num_errors, num_verified = counts.pop(Outcome.ERROR, 0), counts[Outcome.VERIFIED]
    if not counts:
        raise ValueError(f"{paths[-1]} holds no results" + ", only errors" * bool(num_errors))
    others = (Outcome.FAILED, Outcome.OTHER_MODEL, Outcome.OTHER_RELEASE)
    faults = [f"{counts[outcome]:,} {outcome.value}" for outcome in others if counts[outcome]]
    print(", ".join([f"{num_verified:,} of {counts.total():,} verified", *faults]))
    if num_errors:  # or an error put in the place of an answer would pass unseen
        print(f"lines that hold an error, and so were not checked: {num_errors:,}")
    return 1 if faults else 0


async def _report(findings: "AsyncIterator[Finding]") -> "Counter[Outcome]":
    """Prints what there is to say about each line, and counts the outcomes."""
    counts: Counter[Outcome] = Counter()
    async for stored, outcome, notes in findings:
        counts[outcome] += 1
        name = "" if stored.custom_id is None else f" ({stored.custom_id!r})"
        for note in notes:
            # The file may be a stranger's, and must not be able to write lines of its own here.
            note = "".join(c if c.isprintable() else repr(c)[1:-1] for c in note)
            print(f"line {stored.line}{name}: {note}", flush=True)
    return counts
