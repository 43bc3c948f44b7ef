"""--lora-modules: the adapters that a server or a batch knows by name."""

import argparse
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import msgspec

from samebit.frontend.api.errors import RequestError

if TYPE_CHECKING:
    from samebit.frontend.protocols.service import Service


class Module(msgspec.Struct, forbid_unknown_fields=True):
    name: str
    path: str
    base_model_name: str | None = None  # there is only one


class _AddModules(argparse.Action):
    def __call__(self, parser: Any, args: Any, modules: Any, flag: str | None = None) -> None:
        args.lora_modules, args.enable_lora = [*(args.lora_modules or ()), *modules], True


def add_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--lora-modules",
        nargs="+",
        action=_AddModules,
        type=_parse,
        default=[],
        metavar="NAME=PATH",
        help="adapters that requests may give as their model; implies --enable-lora",
    )


async def load(service: "Service", modules: Iterable[Module]) -> None:
    from samebit.frontend.protocols.errors import ApiError

    for module in modules:
        if module.name in service.adapters.by_name:
            raise ValueError(f"--lora-modules names {module.name!r} twice")
        try:
            await service.adapters.load(
                service.engine, module.name, module.path, service.model_names
            )
        except (ApiError, RequestError) as error:
            raise ValueError(f"--lora-modules: {error}") from None


def _parse(value: str) -> Module:
    name, equals, path = value.partition("=")
    if equals and not value.startswith("{"):
        return Module(name, path)
    try:
        return msgspec.json.decode(value, type=Module)
    except msgspec.DecodeError as error:
        wanted = 'NAME=PATH, or JSON such as {"name": "sql", "path": "./sql"}'
        raise argparse.ArgumentTypeError(f"{value!r} must be {wanted} ({error})") from None
