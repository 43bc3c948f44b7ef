"""Running the application under uvicorn, until a signal drains it."""

import asyncio
import ipaddress
import logging
import signal
import socket
import ssl
from collections.abc import Sequence
from dataclasses import dataclass

import uvicorn
import uvloop

from samebit.frontend.batch.recorder import Recorder
from samebit.frontend.protocols import heap
from samebit.frontend.protocols.routes import Route
from samebit.frontend.protocols.service import Service
from samebit.frontend.server.access import Access
from samebit.frontend.server.app import build_app
from samebit.frontend.server.connections import KEEP_ALIVE_SECONDS, Connections, make_room
from samebit.frontend.server.exchange import LAST_WORDS_SECONDS
from samebit.frontend.server.metrics import log_throughput
from samebit.frontend.server.pacing import Pacer, competes_for_cores

logger = logging.getLogger(__name__)

_BACKLOG = 4096
_SPARE_CONNECTIONS = 32  # that no generation may take, so that /health and /metrics get through


@dataclass(frozen=True, kw_only=True)
class HttpSettings:
    access: Access
    tls: ssl.SSLContext | None
    drain_seconds: int
    log_level: str  # uvicorn's
    metrics_prefix: str
    stream_pacing: bool | None  # None: where the server competes with the kernels for cores
    more_routes: Sequence[Route]  # those that a flag turns on
    recorder: Recorder | None


def serve(service: Service, listener: socket.socket, settings: HttpSettings) -> None:
    heap.keep_little()
    with heap.short_collections():
        uvloop.run(_run(service, listener, settings))


class _Server(uvicorn.Server):
    """Leaves accepting to `connections`."""

    def __init__(
        self, config: uvicorn.Config, listener: socket.socket, connections: Connections
    ) -> None:
        super().__init__(config)
        self._listener = listener
        self._connections = connections

    async def main_loop(self) -> None:
        with self._listener:
            async with asyncio.TaskGroup() as tasks:
                accepting = tasks.create_task(self._connections.accept(self._listener, self))
                await super().main_loop()
                accepting.cancel()
        logger.info(
            "shutting down; %d open requests have %d s to end",
            len(self.server_state.tasks),
            self.config.timeout_graceful_shutdown,
        )


async def _run(service: Service, listener: socket.socket, settings: HttpSettings) -> None:
    engine, is_paced = service.engine, settings.stream_pacing
    if is_paced is None:
        is_paced = await competes_for_cores(engine)
    if is_paced:
        logger.info("streams are paced, to leave the cores to the model; see --no-stream-pacing")
    server = _build_server(service, listener, settings, Pacer(is_on=is_paced))
    # uvicorn takes both signals while it runs, and then passes them on to these handlers.
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: setattr(server, "should_exit", True))
    listener.listen(_BACKLOG)
    _announce(service, listener, settings)
    is_quiet = engine.args.disable_log_stats
    reporter = None if is_quiet else asyncio.create_task(log_throughput(engine))
    try:
        await server.serve(sockets=[])
        # Requests that outlasted the draining have been cancelled, and are telling their clients.
        if server.server_state.tasks and not server.force_exit:
            await asyncio.wait(server.server_state.tasks, timeout=2 * LAST_WORDS_SECONDS)
    finally:
        if reporter:
            reporter.cancel()


def _build_server(
    service: Service, listener: socket.socket, settings: HttpSettings, pacer: Pacer
) -> _Server:
    capacity = make_room()
    app = build_app(
        service,
        max_open_requests=max(capacity - _SPARE_CONNECTIONS, capacity // 2),
        access=settings.access,
        more_routes=settings.more_routes,
        pacer=pacer,
        metrics_prefix=settings.metrics_prefix,
        recorder=settings.recorder,
    )
    config = uvicorn.Config(
        app,
        http="httptools",
        ws="none",
        lifespan="off",
        log_config=None,
        log_level=settings.log_level,
        access_log=settings.log_level in ("info", "debug", "trace"),
        server_header=False,
        timeout_keep_alive=KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=settings.drain_seconds,
    )
    connections = Connections(capacity, service.engine.args.limits, settings.tls)
    return _Server(config, listener, connections)


def _announce(service: Service, listener: socket.socket, settings: HttpSettings) -> None:
    host, port = listener.getsockname()[:2]
    if not settings.access.api_keys and not ipaddress.ip_address(host).is_loopback:
        logger.warning("anyone who can reach this port can use it; --api-key would guard it")
    scheme = "https" if settings.tls else "http"
    url = f"{scheme}://[{host}]:{port}" if ":" in host else f"{scheme}://{host}:{port}"
    logger.info(
        "serving %r (fingerprint %s) at %s", service.model_names[0], service.fingerprint, url
    )
