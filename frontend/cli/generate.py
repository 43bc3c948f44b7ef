"""`samebit generate MODEL PROMPT`"""

import argparse
import sys
from pathlib import Path
from typing import Any

from samebit.frontend.api.prompts import ChatPrompt, Prompt
from samebit.frontend.chat.image_parts import image_part
from samebit.frontend.cli import answering


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a hub name, a folder or a GGUF file")
    parser.add_argument("prompt", metavar="PROMPT", help="the text, or - to read standard input")
    purpose = "an image to put before the text; may be repeated"
    parser.add_argument("--image", action="append", default=[], metavar="FILE", help=purpose)
    parser.add_argument("--raw", action="store_true", help="use no chat template")
    parser.add_argument("--save", metavar="FILE", help="write the result for `samebit verify`")
    answering.add_answer_arguments(parser)


def run(args: argparse.Namespace) -> int:
    text = sys.stdin.read().removeprefix("\ufeff") if args.prompt == "-" else args.prompt
    files = [Path(name).expanduser().read_bytes() for name in args.image]
    with answering.start_engine(args) as engine:
        prompt: Prompt = {"prompt": text, "multi_modal_data": {"image": files}}
        if answering.has_chat_template(engine) and not args.raw:
            parts: list[Any] = [*map(image_part, files, args.image), text]
            question = {"role": "user", "content": parts if files else text}
            prompt = ChatPrompt([*answering.opening_messages(args), question])
        elif args.system is not None:
            raise ValueError("--system needs a chat template, and this prompt uses none")
        output = answering.print_answer(engine, prompt, args)
    if args.save:
        from samebit.frontend.exactness.records import save_outputs

        save_outputs(output, args.save)
    return 0
