"""samebit serve"""

import argparse
import json
import logging
import os
import re
import signal
import socket
import ssl
import time
from contextlib import closing
from pathlib import Path
from typing import NoReturn

from samebit.frontend.api import flags, vllm_options
from samebit.frontend.api.engine_args import EngineArgs
from samebit.frontend.cli import serving

logger = logging.getLogger(__name__)

_ORIGIN = re.compile(r"\*|[a-z][a-z0-9+.-]*://[^/*?#\s]+")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    model = parser.add_mutually_exclusive_group()
    model.add_argument(
        "model",
        nargs="?",
        default=argparse.SUPPRESS,
        metavar="MODEL",
        help="a hub name or a folder",
    )
    model.add_argument("--model", help="the same, as a flag")
    parser.add_argument(
        "--config", type=Path, metavar="FILE", help="flags in YAML; the command line overrides them"
    )
    parser.add_argument("--host", default="127.0.0.1", help="(default: %(default)s)")
    parser.add_argument(
        "--port", type=int, default=8000, help="0 picks a free one (default: %(default)s)"
    )
    parser.add_argument(
        "--api-key",
        nargs="+",
        action="extend",
        metavar="KEY",
        help="require one of these on every route but /health (default: $SAMEBIT_API_KEY)",
    )
    parser.add_argument(
        "--allowed-origins",
        nargs="+",
        default=[],
        metavar="ORIGIN",
        help="web pages that may call this server from a browser, or '*' (default: none)",
    )
    parser.add_argument(
        "--ssl-certfile", type=Path, metavar="FILE", help="serve HTTPS with this PEM certificate"
    )
    parser.add_argument(
        "--ssl-keyfile", type=Path, metavar="FILE", help="its key, unless that file holds it too"
    )
    parser.add_argument(
        "--uvicorn-log-level",
        default="warning",
        choices=("critical", "error", "warning", "info", "debug", "trace"),
        help="info adds an access log (default: %(default)s)",
    )
    parser.add_argument(
        "--stream-pacing",
        action=argparse.BooleanOptionalAction,
        help="group the tokens of many streams (default: if the model's threads take every core)",
    )
    parser.add_argument(
        "--shutdown-timeout",
        type=int,
        default=300,
        metavar="SECONDS",
        help="how long open requests may go on after SIGTERM (default: %(default)s)",
    )
    parser.add_argument(
        "--allow-runtime-lora-updating",
        action="store_true",
        default=os.environ.get("VLLM_ALLOW_RUNTIME_LORA_UPDATING", "").lower() in ("1", "true"),
        help="let clients load and unload adapters (default: $VLLM_ALLOW_RUNTIME_LORA_UPDATING)",
    )
    parser.add_argument(
        "--enable-control-routes",
        action="store_true",
        default=os.environ.get("VLLM_SERVER_DEV_MODE") == "1",
        help="let clients pause the engine, put it to sleep and replace its weights "
        "(default: if VLLM_SERVER_DEV_MODE is 1)",
    )
    serving.add_arguments(parser)
    flags.add_hidden_flags(parser, vllm_options.SERVER)


def run(args: argparse.Namespace) -> int:
    if args.model is None:
        raise ValueError("name the model to serve, as in `samebit serve MODEL`")
    vllm_options.check(flags.given(args, vllm_options.SERVER), vllm_options.SERVER)
    api_keys, origins = _api_keys(args), _origins(args.allowed_origins)
    tls = _load_tls(args.ssl_certfile, args.ssl_keyfile)
    engine_args = EngineArgs.from_cli_args(args)
    signal.signal(signal.SIGTERM, _exit_cleanly)
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", datefmt="%F %T")
    logging.getLogger("samebit").setLevel(logging.INFO)
    with closing(_bind(args.host, args.port)) as listener:
        logger.info("loading %r; connections are refused until it is ready", args.model)
        began = time.monotonic()
        with serving.open_service(args, engine_args, wait=False) as service:
            from samebit.frontend.server.control import ADAPTER_ROUTES, CONTROL_ROUTES
            from samebit.frontend.server.listener import HttpSettings, serve

            model = service.engine.model_info
            about = f"{model.architecture} in {model.dtype}, for {model.max_model_len:,} tokens"
            logger.info("loaded in %.1f s: %s", time.monotonic() - began, about)
            settings = HttpSettings(
                api_keys=api_keys,
                allowed_origins=origins,
                tls=tls,
                drain_seconds=args.shutdown_timeout,
                log_level=args.uvicorn_log_level,
                stream_pacing=args.stream_pacing,
                more_routes=(
                    *(ADAPTER_ROUTES if args.allow_runtime_lora_updating else ()),
                    *(CONTROL_ROUTES if args.enable_control_routes else ()),
                ),
            )
            serve(service, listener, settings)
    return 0


def _api_keys(args: argparse.Namespace) -> list[str]:
    from_environment = os.environ.get("SAMEBIT_API_KEY")
    keys: list[str] = args.api_key or ([] if from_environment is None else [from_environment])
    # An unset shell variable must not leave the server open.
    if any(not key or key != key.strip() for key in keys):
        raise ValueError("an API key must not be empty, or begin or end with a space")
    return keys


def _origins(given: list[str]) -> list[str]:
    """As browsers send them. vLLM takes them as one JSON list."""
    if len(given) == 1 and given[0].startswith("["):
        try:
            given = list(map(str, json.loads(given[0])))
        except json.JSONDecodeError as error:
            raise ValueError(f"--allowed-origins is not a JSON list: {error}") from None
    origins = [origin.lower().removesuffix("/") for origin in given]
    for origin in origins:
        if not _ORIGIN.fullmatch(origin):
            raise ValueError(
                f"--allowed-origins takes '*' or the like of https://host:8443, not {origin!r}"
            )
    return origins


def _load_tls(certificate: Path | None, key: Path | None) -> ssl.SSLContext | None:
    def refuse_password() -> NoReturn:
        raise ValueError(f"{key or certificate} is encrypted; give a key without a password")

    if certificate is None:
        if key is not None:
            raise ValueError("--ssl-keyfile needs --ssl-certfile")
        return None
    for path in (certificate, key or certificate):
        path.open("rb").close()  # OpenSSL would not say which file it cannot read
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        context.load_cert_chain(certificate, key, refuse_password)
    except ssl.SSLError as error:
        raise ValueError(
            f"--ssl-certfile and --ssl-keyfile must hold a certificate and its key, in PEM: {error}"
        ) from None
    return context


def _bind(host: str, port: int) -> socket.socket:
    """Before the model loads, so that a busy port costs no time. Until then, nobody can connect."""
    listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
    try:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind((host, port))
    except (OSError, OverflowError) as error:
        listener.close()
        raise ValueError(f"cannot listen on {host} port {port}: {error}") from None
    return listener


def _exit_cleanly(*_: object) -> None:
    raise SystemExit(0)
