"""What `serve` and `run-batch` share: the flags that shape replies, and the service behind them."""

import argparse
import asyncio
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec

from samebit.frontend.api.engine_args import EngineArgs
from samebit.frontend.api.errors import RequestError
from samebit.frontend.api.prompts import ChatPrompt
from samebit.frontend.chat.formats import CALL_FORMS, THOUGHT_FORMS
from samebit.frontend.cli import lora_modules

if TYPE_CHECKING:
    from samebit.frontend.async_llm import AsyncLLM
    from samebit.frontend.protocols.service import Service


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--served-model-name",
        nargs="+",
        metavar="NAME",
        help="the names that requests may give as their model (default: MODEL)",
    )
    add_reply_arguments(parser)
    EngineArgs.add_cli_args(parser)


def add_reply_arguments(parser: argparse.ArgumentParser) -> None:
    """Adds the flags that change an answer, and so its `system_fingerprint`."""
    parser.add_argument(
        "--chat-template",
        type=read_chat_template,
        metavar="TEMPLATE",
        help="a Jinja file, or the template itself (default: the model's)",
    )
    parser.add_argument(
        "--default-chat-template-kwargs",
        type=_read_variables,
        metavar="JSON",
        help="variables for the chat template, unless a request gives its own",
    )
    parser.add_argument(
        "--reasoning-parser",
        choices=("auto", *sorted(THOUGHT_FORMS)),
        metavar="NAME",
        help="move thoughts from a chat's content to its reasoning; auto takes the model's "
        "format (one of: %(choices)s)",
    )
    parser.add_argument(
        "--tool-call-parser",
        choices=("auto", *sorted(CALL_FORMS)),
        metavar="NAME",
        help="read calls in this format, and stream their arguments in a chat; auto takes the "
        "model's format (one of: %(choices)s)",
    )
    parser.add_argument(
        "--enable-auto-tool-choice",
        action="store_true",
        help="accepted for vLLM's sake; calls are always read",
    )
    lora_modules.add_argument(parser)


def _read_variables(value: str) -> dict[str, Any]:
    try:
        return msgspec.json.decode(value, type=dict[str, Any])
    except msgspec.DecodeError as error:
        raise argparse.ArgumentTypeError(f"must be a JSON object: {error}") from None


def read_chat_template(value: str) -> str:
    if os.path.isfile(value):
        try:
            return Path(value).read_text(encoding="utf-8-sig")
        except UnicodeDecodeError:
            raise argparse.ArgumentTypeError(f"{value} is not UTF-8; save it as that") from None
    if "{" not in value:
        raise argparse.ArgumentTypeError(f"{value!r} is neither a file nor a Jinja template")
    return value.removeprefix("\ufeff")  # as from "$(cat FILE)"


@contextmanager
def open_service(
    args: argparse.Namespace, engine_args: EngineArgs, *, wait: bool
) -> Iterator["Service"]:
    from samebit.frontend.async_llm import AsyncLLM

    with AsyncLLM.from_engine_args(engine_args) as engine:
        service = build_service(engine, args, wait=wait)
        asyncio.run(lora_modules.load(service, args.lora_modules))
        yield service


def build_service(engine: "AsyncLLM", args: argparse.Namespace, *, wait: bool) -> "Service":
    """Builds the service from `args`: the model, and the flags of `add_reply_arguments`."""
    from samebit.frontend.protocols.service import Service

    variables = args.default_chat_template_kwargs
    if (args.chat_template or variables) and engine.codec:
        _check_template(engine.codec.chat_tokenizer, args.chat_template, variables)
    names = tuple(getattr(args, "served_model_name", None) or [args.model])
    return Service(
        engine=engine,
        model_names=names,
        chat_template=args.chat_template,
        chat_template_kwargs=variables,
        reasoning_parser=args.reasoning_parser,
        tool_call_parser=args.tool_call_parser,
        wait=wait,
    )


def _check_template(tokenizer: Any, template: str | None, variables: dict[str, Any] | None) -> None:
    """Refuses a template that cannot be parsed, or variables that it may not be given."""
    from jinja2 import TemplateSyntaxError

    from samebit.frontend.chat.template import render_chat

    messages = [{"role": "user", "content": ""}]
    try:
        render_chat(
            tokenizer, ChatPrompt(messages, chat_template=template, chat_template_kwargs=variables)
        )
    except RequestError as error:
        if error.field == "chat_template_kwargs":
            raise ValueError(f"--default-chat-template-kwargs: {error}") from None
        if isinstance(cause := error.__cause__, TemplateSyntaxError):
            raise ValueError(f"--chat-template line {cause.lineno}: {cause.message}") from None
