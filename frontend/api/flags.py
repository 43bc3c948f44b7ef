"""Flags as vLLM's users write them."""

import argparse
import json
import re
from decimal import Decimal
from typing import Any

from samebit.frontend.api.vllm_options import Table

_SHORT = {
    "compilation_config": "-cc",
    "data_parallel_size": "-dp",
    "optimization_level": "-O",
    "pipeline_parallel_size": "-pp",
    "speculative_config": "-sc",
    "tensor_parallel_size": "-tp",
}
_UNITS = {"k": 10**3, "m": 10**6, "g": 10**9, "K": 2**10, "M": 2**20, "G": 2**30}


def add_flag(
    parser: argparse.ArgumentParser, group: "argparse._ArgumentGroup", name: str, **flag: Any
) -> None:
    """Adds a flag to the group, unless the program already has one of that name."""
    spellings = ["--" + name.replace("_", "-"), *([_SHORT[name]] if name in _SHORT else [])]
    taken = parser._option_string_actions
    if spellings[0] not in taken:
        group.add_argument(*(each for each in spellings if each not in taken), **flag)


def add_hidden_flags(parser: argparse.ArgumentParser, table: Table) -> None:
    """Adds flags that --help leaves out, and that reach the namespace only if given."""
    group = parser.add_argument_group()
    for name, option in table.items():
        kind = (
            dict(action=argparse.BooleanOptionalAction) if option.is_switch else dict(type=_value)
        )
        add_flag(parser, group, name, **kind, default=argparse.SUPPRESS, help=argparse.SUPPRESS)


def let_later_flags_win(parser: argparse.ArgumentParser) -> None:
    """Lets the program add a flag later that has the name of one of ours."""
    for container in (parser, *parser._action_groups):
        container.conflict_handler = "resolve"


def given(args: argparse.Namespace, names: Any) -> dict[str, Any]:
    return {name: value for name, value in vars(args).items() if name in names}


def count(text: str) -> int | None:
    """Parses a count, where 4k is 4,000 and 4K is 4,096. `auto` leaves it to the engine."""
    if text == "auto":
        return None
    if match := re.fullmatch(r"(\d+(?:\.\d+)?)([kmgKMG])", text):
        return int(Decimal(match[1]) * _UNITS[match[2]])
    return int(text)


def from_json(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"{text!r:.80} is not JSON: {error}") from None


def _value(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        return text
