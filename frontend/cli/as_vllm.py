"""samebit as-vllm COMMAND..."""

import argparse
import os
import signal

import samebit


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "command", nargs=argparse.REMAINDER, metavar="COMMAND...", help="such as: python train.py"
    )


def run(args: argparse.Namespace) -> int:
    """This process becomes the command, so signals and the exit status are its own."""
    command = args.command[1:] if args.command[:1] == ["--"] else args.command
    if not command:
        raise ValueError("name a command, as in `samebit as-vllm python train.py`")
    samebit.as_vllm()
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores them, and that is inherited
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvp(command[0], command)
    except OSError as error:
        raise ValueError(f"cannot run {command[0]}: {error.strerror}") from None
