"""samebit serve"""

import argparse
import logging
import os
import resource
import signal
import socket
from contextlib import closing, suppress

from samebit.frontend.api.engine_args import EngineArgs
from samebit.frontend.cli import serving


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a hub name or a folder")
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
        "--shutdown-timeout",
        type=int,
        default=300,
        metavar="SECONDS",
        help="how long open requests may go on after SIGTERM (default: %(default)s)",
    )
    serving.add_arguments(parser)


def run(args: argparse.Namespace) -> int:
    api_keys = _api_keys(args)
    engine_args = EngineArgs.from_cli_args(args)
    signal.signal(signal.SIGTERM, _exit_cleanly)
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", datefmt="%F %T")
    logging.getLogger("samebit").setLevel(logging.INFO)
    _allow_many_connections()
    with (
        closing(_bind(args.host, args.port)) as listener,
        serving.open_service(args, engine_args, wait=False) as service,
    ):
        from samebit.frontend.server.listener import serve

        serve(service, listener, api_keys=api_keys, drain_seconds=args.shutdown_timeout)
    return 0


def _api_keys(args: argparse.Namespace) -> list[str]:
    from_environment = os.environ.get("SAMEBIT_API_KEY")
    keys: list[str] = args.api_key or ([] if from_environment is None else [from_environment])
    # An unset shell variable must not leave the server open.
    if any(not key or key != key.strip() for key in keys):
        raise ValueError("an API key must not be empty, or begin or end with a space")
    return keys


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


def _allow_many_connections() -> None:
    """Each open stream holds a descriptor, and the usual soft limit is 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 65536 if hard == resource.RLIM_INFINITY else min(hard, 65536)
    if 0 <= soft < wanted:
        with suppress(OSError, ValueError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def _exit_cleanly(*_: object) -> None:
    raise SystemExit(0)
