"""Running the application under uvicorn, until a signal drains it."""

import asyncio
import ipaddress
import logging
import signal
import socket
from collections.abc import Sequence

import uvicorn
import uvloop

from samebit.frontend.server.app import LAST_WORDS_SECONDS, build_app
from samebit.frontend.server.metrics import log_throughput
from samebit.frontend.server.service import Service

logger = logging.getLogger(__name__)

_BACKLOG = 4096
# Longer than clients and load balancers keep an idle connection, so that they close it first.
_KEEP_ALIVE_SECONDS = 75


def serve(
    service: Service, listener: socket.socket, *, api_keys: Sequence[str], drain_seconds: int
) -> None:
    config = uvicorn.Config(
        build_app(service, api_keys),
        http="httptools",
        ws="none",
        lifespan="off",
        log_config=None,
        log_level="warning",
        access_log=False,
        server_header=False,
        backlog=_BACKLOG,
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=drain_seconds,
    )
    server = uvicorn.Server(config)
    # uvicorn takes both signals while it runs, and then passes them on to these handlers.
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: setattr(server, "should_exit", True))
    listener.listen(_BACKLOG)
    host, port = listener.getsockname()[:2]
    url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
    name, fingerprint = service.model_names[0], service.engine.fingerprint
    if not api_keys and not ipaddress.ip_address(host).is_loopback:
        logger.warning("anyone who can reach this port can use it; --api-key would guard it")
    logger.info("serving %r (fingerprint %s) at %s", name, fingerprint, url)
    uvloop.run(_run(service, server, listener))


async def _run(service: Service, server: uvicorn.Server, listener: socket.socket) -> None:
    is_quiet = service.engine.args.disable_log_stats
    reporter = None if is_quiet else asyncio.create_task(log_throughput(service.engine))
    try:
        await server.serve([listener])
        # Requests that outlasted the draining have been cancelled, and are telling their clients.
        if server.server_state.tasks and not server.force_exit:
            await asyncio.wait(server.server_state.tasks, timeout=2 * LAST_WORDS_SECONDS)
    finally:
        if reporter:
            reporter.cancel()
