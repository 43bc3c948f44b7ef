"""The `samebit` command. A subcommand is a module here with `add_arguments` and `run`."""

import argparse
import importlib
import os
import signal
import sys
from collections.abc import Sequence
from types import MappingProxyType

import samebit
from samebit.frontend.cli.parser import BAD_INPUT, CommandParser, Parser

COMMANDS = MappingProxyType(
    {
        "generate": "answer one prompt",
        "chat": "hold a conversation",
        "serve": "run an OpenAI-compatible server",
        "run-batch": "answer a file of OpenAI batch requests",
        "verify": "check that a model produced saved results",
        "check": "test whether a model here, or a server, gives the same bits under load",
        "bench": "measure speed on this machine",
        "as-vllm": "run a command in which `import vllm` and the `vllm` program are Samebit",
    }
)

# A subcommand returns 0, or 1 for a finding such as a mismatch. An error is BAD_INPUT, or this.
ENGINE_FAILED = 3


def main(argv: Sequence[str] | None = None, **defaults: object) -> int:
    """Runs a subcommand. `defaults` replace those of its flags."""
    argv = (sys.argv[1:] if argv is None else argv) or ["--help"]
    try:
        args = _build_parser(argv[0], defaults).parse_args(argv)
        status: int = args.run(args)
        sys.stdout.flush()
        return status
    except KeyboardInterrupt:
        print(file=sys.stderr)
        return 128 + signal.SIGINT
    except BrokenPipeError:
        # Python flushes stdout again at exit, and would complain.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except (samebit.EngineDeadError, samebit.RequestFailedError) as error:
        return _report(error, ENGINE_FAILED)
    except (ValueError, OSError) as error:
        return _report(error, BAD_INPUT)


def _build_parser(chosen: str, defaults: dict[str, object]) -> argparse.ArgumentParser:
    parser = Parser(
        prog="samebit", description="An LLM inference engine that returns the same bits, always."
    )
    parser.add_argument("--version", action="version", version=f"samebit {samebit.__version__}")
    commands = parser.add_subparsers(
        title="commands", metavar="COMMAND", required=True, parser_class=CommandParser
    )
    for name, summary in COMMANDS.items():
        # Abbreviated flags would break as soon as a release added one that starts alike.
        command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        if name == chosen:
            module = importlib.import_module(f"{__name__}.{name.replace('-', '_')}")
            module.add_arguments(command)
            command.set_defaults(run=module.run, **defaults)
    return parser


def _report(error: Exception, status: int) -> int:
    message = str(error)
    if isinstance(error, OSError) and error.filename and error.strerror:
        message = f"{error.filename}: {error.strerror}"
    print(f"samebit: error: {message}", file=sys.stderr)
    return status
