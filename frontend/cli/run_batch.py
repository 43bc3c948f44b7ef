"""samebit run-batch"""

import argparse
import signal
import sys
from contextlib import closing
from pathlib import Path

from samebit.frontend.cli import serving
from samebit.frontend.engine_args import EngineArgs


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", required=True, help="a hub name or a folder")
    parser.add_argument(
        "-i", "--input-file", required=True, type=Path, metavar="IN", help="one request a line"
    )
    parser.add_argument(
        "-o",
        "--output-file",
        required=True,
        type=Path,
        metavar="OUT",
        help="one result a line; if it holds some already, only the rest are computed",
    )
    serving.add_arguments(parser)


def run(args: argparse.Namespace) -> int:
    import uvloop

    from samebit.frontend.batch.ledger import Ledger
    from samebit.frontend.batch.results import OutputFile
    from samebit.frontend.batch.runner import run_batch, take_stock

    source, target = args.input_file, args.output_file
    if target.is_file() and target.samefile(source):
        raise ValueError(f"{target} is the input file; name another output file")
    engine_args = EngineArgs.from_cli_args(args)
    with closing(Ledger(source, engine_args.limits)) as ledger, OutputFile(target) as output:
        progress = take_stock(ledger, output)
        num_earlier = progress.num_answers + progress.num_errors
        with serving.open_service(args, engine_args, wait=True) as service:
            try:
                uvloop.run(run_batch(service, ledger, output, progress))
            except KeyboardInterrupt:
                print("interrupted; the same command does what is missing", file=sys.stderr)
                return 128 + signal.SIGINT
    earlier = f", {num_earlier:,} of them from earlier runs" if num_earlier else ""
    print(
        f"{target}: {progress.num_answers:,} answers and {progress.num_errors:,} errors{earlier}",
        file=sys.stderr,
    )
    return 0
