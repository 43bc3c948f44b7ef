"""What `serve` and `run-batch` share: the flags that shape replies, and the service behind them."""

import argparse
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from samebit.frontend.api.engine_args import EngineArgs
from samebit.frontend.api.errors import RequestError
from samebit.frontend.api.prompts import ChatPrompt

if TYPE_CHECKING:
    from samebit.frontend.server.service import Service


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--served-model-name",
        nargs="+",
        metavar="NAME",
        help="the names that requests may give as their model (default: MODEL)",
    )
    parser.add_argument(
        "--chat-template",
        type=read_chat_template,
        metavar="TEMPLATE",
        help="a Jinja file, or the template itself (default: the model's)",
    )
    unneeded = "accepted for vLLM's sake; both formats of tool call are always read"
    parser.add_argument("--enable-auto-tool-choice", action="store_true", help=unneeded)
    parser.add_argument("--tool-call-parser", choices=("hermes", "llama3_json"), help=unneeded)
    EngineArgs.add_cli_args(parser)


def read_chat_template(value: str) -> str:
    if os.path.isfile(value):
        return Path(value).read_text(encoding="utf-8-sig")
    if "{" not in value:
        raise argparse.ArgumentTypeError(f"{value!r} is neither a file nor a Jinja template")
    return value


@contextmanager
def open_service(
    args: argparse.Namespace, engine_args: EngineArgs, *, wait: bool
) -> Iterator["Service"]:
    from samebit.frontend.async_llm import AsyncLLM
    from samebit.frontend.server.service import Service

    engine = AsyncLLM.from_engine_args(engine_args)
    try:
        if args.chat_template and engine.codec:
            _check_syntax(engine.codec.chat_tokenizer, args.chat_template)
        names = tuple(args.served_model_name or [args.model])
        yield Service(engine=engine, model_names=names, chat_template=args.chat_template, wait=wait)
    finally:
        engine.shutdown()


def _check_syntax(tokenizer: Any, template: str) -> None:
    """A template may refuse this conversation. One that cannot be parsed would refuse them all."""
    from jinja2 import TemplateSyntaxError

    from samebit.frontend.inputs.chat import render_chat

    try:
        render_chat(
            tokenizer, ChatPrompt([{"role": "user", "content": ""}], chat_template=template)
        )
    except RequestError as error:
        if isinstance(cause := error.__cause__, TemplateSyntaxError):
            raise ValueError(f"--chat-template line {cause.lineno}: {cause.message}") from None
