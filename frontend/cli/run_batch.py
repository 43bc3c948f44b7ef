"""samebit run-batch"""

import argparse
import signal
import sys
from contextlib import closing
from pathlib import Path

from samebit.frontend.api.engine_args import EngineArgs
from samebit.frontend.cli import serving


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", required=True, help="a hub name, a folder or a GGUF file")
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
    parser.add_argument(
        "--missing-from",
        type=Path,
        metavar="FILE",
        help="another file of results, which is only read; OUT gets just the lines that it lacks",
    )
    serving.add_arguments(parser)


def run(args: argparse.Namespace) -> int:
    import uvloop

    from samebit.frontend.batch.input_file import InputFile
    from samebit.frontend.batch.output_file import OutputFile
    from samebit.frontend.batch.resume import pass_over, take_stock
    from samebit.frontend.batch.runner import run_batch

    input_path, output_path = args.input_file, args.output_file
    if output_path.is_file() and output_path.samefile(input_path):
        raise ValueError(f"{output_path} is the input file; name another output file")
    engine_args = EngineArgs.from_cli_args(args)
    with (
        closing(InputFile(input_path, engine_args.limits)) as source,
        OutputFile(output_path) as output,
    ):
        progress = take_stock(source, output)
        if args.missing_from:
            progress.num_passed_over = pass_over(source, args.missing_from)
        with serving.open_service(args, engine_args, wait=True) as service:
            try:
                uvloop.run(run_batch(service, source, output, progress))
            except KeyboardInterrupt:
                print("interrupted; the same command does what is missing", file=sys.stderr)
                return 128 + signal.SIGINT
    counts = f"answers: {progress.num_answers:,}, errors: {progress.num_errors:,}"
    print(f"{output_path}: {counts} ({progress.num_new:,} from this run)", file=sys.stderr)
    return 0
