"""`samebit chat MODEL`"""

import argparse
import contextlib
import sys
from collections.abc import Iterator

from samebit.frontend.api.errors import RequestError
from samebit.frontend.api.prompts import ChatPrompt
from samebit.frontend.cli import answering


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a hub name or a folder")
    answering.add_answer_arguments(parser)


def run(args: argparse.Namespace) -> int:
    with answering.start_engine(args) as engine:
        if not answering.has_chat_template(engine):
            raise ValueError(f"{args.model} has no chat template; use `samebit generate`")
        messages = answering.opening_messages(args)
        for text in _questions():
            if text == "/reset":
                messages = answering.opening_messages(args)
                continue
            asked = [*messages, {"role": "user", "content": text}]
            try:
                output = answering.print_answer(engine, ChatPrompt(asked), args)
            except (KeyboardInterrupt, RequestError) as error:
                if not sys.stdin.isatty():  # nobody is there to try again
                    raise
                print(f"\n[{str(error) or 'stopped'}; the question is dropped]", file=sys.stderr)
            else:
                messages = [*asked, {"role": "assistant", "content": output.outputs[0].text}]
    return 0


def _questions() -> Iterator[str]:
    interactive = sys.stdin.isatty()
    if interactive:
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401  (importing it gives `input` editing and history)
        print("/reset starts again, Ctrl-C stops an answer, Ctrl-D ends.", file=sys.stderr)
    with contextlib.suppress(EOFError):
        while True:
            if text := input("> " if interactive else "").strip():
                yield text
