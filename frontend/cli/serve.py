"""samebit serve"""

import argparse
import ipaddress
import json
import logging
import os
import re
import signal
import socket
import ssl
import time
from contextlib import ExitStack, closing
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from samebit.frontend.api import flags, vllm_options
from samebit.frontend.api.engine_args import EngineArgs
from samebit.frontend.cli import serving

if TYPE_CHECKING:
    from samebit.frontend.server.access import Access

logger = logging.getLogger(__name__)

_ORIGIN = re.compile(r"\*|[a-z][a-z0-9+.-]*://[^/*?#\s]+")
_HOST = re.compile(r"\*|[\w-]+(\.[\w-]+)*")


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
        help="require one of these on every route but /health and /ready; each has a prefix cache "
        "of its own (default: $SAMEBIT_API_KEY, or else $VLLM_API_KEY)",
    )
    parser.add_argument(
        "--admin-key",
        metavar="KEY",
        help="the only key for the routes that change the server, which need it with several API "
        "keys or off loopback, and with several also for /metrics; 'none' opens those routes to "
        "anyone (default: $SAMEBIT_ADMIN_KEY)",
    )
    parser.add_argument(
        "--allowed-hosts",
        nargs="+",
        default=[],
        metavar="NAME",
        help="further names by which a keyless server on loopback may be called, as behind a "
        "proxy, or '*' (default: localhost and IP addresses)",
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
        "--log-level",
        dest="own_log_level",  # `log_level` would be taken for an argument of the engine
        default="INFO",
        type=str.upper,
        choices=("CRITICAL", "ERROR", "WARNING", "INFO", "DEBUG"),
        help="(default: %(default)s)",
    )
    parser.add_argument(
        "--metrics-prefix",
        default="samebit",
        type=_metrics_prefix,
        metavar="NAME",
        help="the start of each metric's name; vllm suits its dashboards (default: %(default)s)",
    )
    parser.add_argument(
        "--record",
        type=Path,
        metavar="FILE",
        help="append each request, prompt included, and its result, for `samebit verify FILE`",
    )
    parser.add_argument(
        "--uvicorn-log-level",
        default="warning",
        choices=("critical", "error", "warning", "info", "debug", "trace"),
        help="info adds an access log (default: %(default)s)",
    )
    parser.add_argument(
        "--disable-uvicorn-access-log",
        action=argparse.BooleanOptionalAction,
        help="keep no access log at any level",
    )
    parser.add_argument(
        "--disable-access-log-for-endpoints",
        default="",
        metavar="PATHS",
        help="leave these out of the access log, such as /health,/metrics",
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
        help="serve routes that load and unload adapters; see --admin-key "
        "(default: $VLLM_ALLOW_RUNTIME_LORA_UPDATING)",
    )
    parser.add_argument(
        "--enable-control-routes",
        action="store_true",
        default=os.environ.get("VLLM_SERVER_DEV_MODE") == "1",
        help="serve routes that pause the engine, put it to sleep and replace its weights; "
        "see --admin-key (default: if VLLM_SERVER_DEV_MODE is 1)",
    )
    serving.add_arguments(parser)
    flags.add_hidden_flags(parser, vllm_options.SERVER)


def run(args: argparse.Namespace) -> int:
    if args.model is None:
        raise ValueError("name the model to serve, as in `samebit serve MODEL`")
    vllm_options.check(flags.given(args, vllm_options.SERVER), vllm_options.SERVER)
    tls = _load_tls(args.ssl_certfile, args.ssl_keyfile)
    engine_args = EngineArgs.from_cli_args(args)
    signal.signal(signal.SIGTERM, _exit_cleanly)
    _set_up_logging(args)
    with closing(_bind(args.host, args.port)) as listener, ExitStack() as stack:
        access, recorder = _read_access(args, listener), None
        if args.record:
            from samebit.frontend.batch.recorder import open_recorder

            recorder = stack.enter_context(open_recorder(args.record.expanduser()))
        logger.info("loading %r; connections are refused until it is ready", args.model)
        began = time.monotonic()
        with serving.open_service(args, engine_args, wait=False) as service:
            from samebit.frontend.server.control import ADAPTER_ROUTES, CONTROL_ROUTES
            from samebit.frontend.server.listener import HttpSettings, serve

            model = service.engine.model_info
            about = f"{model.architecture} in {model.dtype}, for {model.max_model_len:,} tokens"
            logger.info("loaded in %.1f s: %s", time.monotonic() - began, about)
            if recorder:
                recorder.begin(service)
            settings = HttpSettings(
                recorder=recorder,
                access=access,
                tls=tls,
                drain_seconds=args.shutdown_timeout,
                log_level=args.uvicorn_log_level,
                metrics_prefix=args.metrics_prefix,
                stream_pacing=args.stream_pacing,
                more_routes=(
                    *(ADAPTER_ROUTES if args.allow_runtime_lora_updating else ()),
                    *(CONTROL_ROUTES if args.enable_control_routes else ()),
                ),
            )
            serve(service, listener, settings)
    return 0


def _set_up_logging(args: argparse.Namespace) -> None:
    unlogged = {path.strip() for path in args.disable_access_log_for_endpoints.split(",")}

    def is_wanted(record: Any) -> bool:
        _client, _method, target, *_ = record.args
        return not args.disable_uvicorn_access_log and target.partition("?")[0] not in unlogged

    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", datefmt="%F %T")
    logging.getLogger("samebit").setLevel(args.own_log_level)
    logging.getLogger("uvicorn.access").addFilter(is_wanted)


def _metrics_prefix(text: str) -> str:
    if not (match := re.fullmatch(r"([a-zA-Z_][a-zA-Z0-9_]*):?", text)):
        raise argparse.ArgumentTypeError("takes letters, digits and underscores, such as vllm")
    return match[1]


def _read_access(args: argparse.Namespace, listener: socket.socket) -> "Access":
    from samebit.frontend.server.access import Access

    api_keys = _keys("--api-key", args.api_key, "SAMEBIT_API_KEY", "VLLM_API_KEY")
    given = None if args.admin_key is None else [args.admin_key]
    admin_key = next(iter(_keys("--admin-key", given, "SAMEBIT_ADMIN_KEY")), None)
    is_loopback = ipaddress.ip_address(listener.getsockname()[0]).is_loopback
    has_controls = args.enable_control_routes or args.allow_runtime_lora_updating
    if has_controls and admin_key is None and (len(set(api_keys)) > 1 or not is_loopback):
        where = "with several API keys" if is_loopback else f"on --host {args.host!r}"
        raise ValueError(
            f"{where}, the routes that pause the engine or load weights or adapters need "
            "--admin-key KEY; `--admin-key none` opens them to anyone who can reach the port"
        )
    origins = _names("--allowed-origins", args.allowed_origins, _ORIGIN, "https://host:8443")
    hosts = _names("--allowed-hosts", args.allowed_hosts, _HOST, "llm.example, with no port")
    return Access(
        api_keys=api_keys,
        admin_key=admin_key,
        allowed_origins=origins,
        allowed_hosts=[*hosts, args.host.lower()],
        checks_host=is_loopback or bool(hosts),
    )


def _keys(flag: str, given: list[str] | None, *variables: str) -> list[str]:
    """Returns the flag's keys, or else that of the first variable that is set."""
    source = flag if given else next((name for name in variables if name in os.environ), None)
    if source is None:
        return []
    keys = given or [os.environ[source]]
    # An unset shell variable must not leave the server open.
    if any(not key or key != key.strip() for key in keys):
        raise ValueError(f"a key in {source} must not be empty, or begin or end with a space")
    return keys


def _names(flag: str, given: list[str], form: re.Pattern[str], example: str) -> list[str]:
    """Returns origins or hosts as browsers spell them. vLLM takes origins as one JSON list."""
    if len(given) == 1 and given[0].startswith("["):
        try:
            given = list(map(str, json.loads(given[0])))
        except json.JSONDecodeError as error:
            raise ValueError(f"{flag} is not a JSON list: {error}") from None
    names = [name.lower().removesuffix("/") for name in given]
    for name in names:
        if not form.fullmatch(name):
            raise ValueError(f"{flag} takes '*' or the like of {example}, not {name!r}")
    return names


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
    """Binds the port before the model loads, so a busy one fails early. It does not listen yet."""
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
