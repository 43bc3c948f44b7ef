"""What `generate` and `chat` share: their flags, and printing an answer as it is written."""

import argparse
import io
import sys
from typing import TYPE_CHECKING, Any

from samebit.frontend.api.engine_args import EngineArgs
from samebit.frontend.api.errors import RequestError
from samebit.frontend.api.outputs import RequestOutput
from samebit.frontend.api.params import SamplingParams
from samebit.frontend.api.prompts import Prompt

if TYPE_CHECKING:
    from samebit.frontend.async_llm import AsyncLLM

# Where these are not given, the model's generation_config.json decides.
_TUNING_FLAGS = (
    "top_p",
    "top_k",
    "min_p",
    "repetition_penalty",
    "presence_penalty",
    "frequency_penalty",
)
_SAMPLING_FLAGS = ("temperature", *_TUNING_FLAGS, "max_tokens", "stop", "seed")


class ContextFullError(RequestError):
    """The prompt leaves no room for an answer."""


def add_answer_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--system", metavar="TEXT", help="a system message")
    group = parser.add_argument_group("sampling")
    group.add_argument("--temperature", type=float, default=0.0, help="default: 0, greedy")
    for name in _TUNING_FLAGS:
        flag, kind = "--" + name.replace("_", "-"), int if name == "top_k" else float
        group.add_argument(flag, type=kind, metavar="N", help="default: the model's")
    purpose = "default: 512; -1: until the context is full"
    group.add_argument("--max-tokens", type=int, default=512, metavar="N", help=purpose)
    group.add_argument("--stop", action="append", metavar="TEXT", help="may be repeated")
    EngineArgs.add_cli_args(parser)


def start_engine(args: argparse.Namespace) -> "AsyncLLM":
    from samebit.frontend.async_llm import AsyncLLM

    _sampling_params(args, {})  # a bad flag is reported before the wait for the model
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # a terminal that lacks one of the characters
    return AsyncLLM.from_engine_args(EngineArgs.from_cli_args(args))


def has_chat_template(engine: "AsyncLLM") -> bool:
    return engine.codec is not None and bool(engine.codec.chat_template)


def opening_messages(args: argparse.Namespace) -> list[dict[str, str]]:
    return [] if args.system is None else [{"role": "system", "content": args.system}]


def print_answer(engine: "AsyncLLM", prompt: Prompt, args: argparse.Namespace) -> RequestOutput:
    import uvloop

    params = _sampling_params(args, engine.default_sampling_fields())
    output = uvloop.run(_stream(engine, prompt, params))
    print(flush=True)
    if output.outputs[0].finish_reason == "length":
        count = len(output.outputs[0].token_ids)
        limit = "--max-tokens" if count == args.max_tokens else "the end of the context"
        print(f"[cut off after {count:,} tokens by {limit}]", file=sys.stderr)
    if args.temperature and args.seed in (None, -1):
        print(f"[repeat this with --seed {output.seed}]", file=sys.stderr)
    return output


def _sampling_params(args: argparse.Namespace, defaults: dict[str, Any]) -> SamplingParams:
    given = {name: value for name in _SAMPLING_FLAGS if (value := getattr(args, name)) is not None}
    if args.max_tokens == -1:
        given["max_tokens"] = None
    return SamplingParams(**defaults | given)


async def _stream(engine: "AsyncLLM", prompt: Prompt, params: SamplingParams) -> RequestOutput:
    shown = 0
    try:
        async for output in engine.generate(prompt, params):
            text = output.outputs[0].text
            print(text[shown:], end="", flush=True)
            shown = len(text)
    except RequestError as error:
        # The engine's own message advises a parameter that no flag here can send.
        limit = engine.model_info.max_model_len
        if error.field == "prompt" and (count := len(await engine.tokenize(prompt))) >= limit:
            raise ContextFullError(
                f"the prompt has {count:,} tokens and the context holds {limit:,}; shorten it, or "
                "raise --max-model-len if the model allows"
            ) from None
        raise
    return output
