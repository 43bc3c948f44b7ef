"""`samebit chat MODEL`"""

import argparse
import contextlib
import select
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING

from samebit.frontend.api.errors import RequestError
from samebit.frontend.api.prompts import ChatPrompt
from samebit.frontend.cli import answering

if TYPE_CHECKING:
    from samebit.frontend.async_llm import AsyncLLM

_HELP = '/clear starts again, /bye or Ctrl-D ends, Ctrl-C stops an answer, and """ quotes lines.'
# Ollama's and llama.cpp's other commands. Any other text, such as Qwen's /think, is the model's.
_OTHER_COMMANDS = ("/set", "/show", "/list", "/load", "/save", "/regen", "/read", "/glob", "/image")
_QUOTES = '"""'
_PASTE_SECONDS = 0.02  # nobody types a line's first key this soon after the last line's end


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a hub name, a folder or a GGUF file")
    answering.add_answer_arguments(parser)


def run(args: argparse.Namespace) -> int:
    with answering.start_engine(args) as engine:
        if not answering.has_chat_template(engine):
            raise ValueError(f"{args.model} has no chat template; use `samebit generate`")
        messages = answering.opening_messages(args)
        for text in _entries():
            if text in ("/bye", "/exit", "/quit"):
                break
            if text in ("/clear", "/reset"):
                messages = answering.opening_messages(args)
            elif text in ("/help", "/?"):
                print(_HELP, file=sys.stderr)
            else:
                messages += _take_turn(engine, messages, text, args)
    return 0


def _take_turn(
    engine: "AsyncLLM", messages: list[dict[str, str]], text: str, args: argparse.Namespace
) -> list[dict[str, str]]:
    """Returns the question and its answer, or nothing if it failed at a terminal."""
    try:
        if (word := text.split()[0]) in _OTHER_COMMANDS:
            raise RequestError(f"there is no {word} here; `samebit chat --help` lists the settings")
        question = {"role": "user", "content": _unquoted(text)}
        output = answering.print_answer(engine, ChatPrompt([*messages, question]), args)
    except (KeyboardInterrupt, RequestError) as error:
        if not sys.stdin.isatty():  # nobody is there to try again
            raise
        advice = (
            ", and /clear starts again" if isinstance(error, answering.ContextFullError) else ""
        )
        print(f"\n[{str(error) or 'stopped'}; the question is dropped{advice}]", file=sys.stderr)
        return []
    return [question, {"role": "assistant", "content": output.outputs[0].text}]


def _entries() -> Iterator[str]:
    """Yields each line. Lines that are pasted together, or put in triple quotes, are one entry."""
    interactive = sys.stdin.isatty()
    if interactive:
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401  (importing it gives `input` editing and history)
        print(_HELP, file=sys.stderr)
    text, is_last = "", False
    while not is_last:
        try:
            text += input(("... " if text else "> ") if interactive else "") + "\n"
            is_pasting = interactive and select.select([sys.stdin], [], [], _PASTE_SECONDS)[0]
            if is_pasting or (text.startswith(_QUOTES) and _QUOTES not in text[len(_QUOTES) :]):
                continue
        except EOFError:
            is_last = True
        if text.strip():
            yield text.strip()
        text = ""


def _unquoted(text: str) -> str:
    is_quoted = text.startswith(_QUOTES) and text.endswith(_QUOTES)
    return text[len(_QUOTES) : -len(_QUOTES)].strip("\n") if is_quoted else text
