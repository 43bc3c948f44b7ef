"""Runs one engine core, in a process of its own or on a thread of the host's."""

import logging
from contextlib import ExitStack
from typing import NoReturn

import msgspec
import zmq

from samebit.engine_core.link import FROM_CORE, TO_CORE, ZmqLink
from samebit.engine_core.protocol import CoreConfig, Failed
from samebit.executor.channel import socket_address
from samebit.executor.failures import describe_error
from samebit.executor.interface import Executor, RankError
from samebit.executor.lifeline import Lifeline


def run_in_process(lifeline: Lifeline) -> NoReturn:
    config = msgspec.msgpack.decode(lifeline.settings_file.read_bytes(), type=CoreConfig)
    inbox, outbox = (socket_address(lifeline.folder, name) for name in (TO_CORE, FROM_CORE))
    link = ZmqLink(zmq.Context.instance(), inbox, outbox, zero_copy=True)
    run_core(config, link, lifeline)
    lifeline.wait()


def run_core(config: CoreConfig, link: ZmqLink, lifeline: Lifeline | None = None) -> None:
    """Serve until Shutdown, or until an error, which becomes the last message."""
    with ExitStack() as stack:
        try:
            executor = _start_executor(config, link, lifeline, stack)
            # Imported late, as all that follows is, to keep it out of a multiprocess frontend.
            from samebit.engine_core.core import serve

            serve(config, link, executor)
        except BaseException as error:
            link.send(_explain(error, link.is_ready))


def _start_executor(
    config: CoreConfig, link: ZmqLink, lifeline: Lifeline | None, stack: ExitStack
) -> Executor:
    from samebit.executor.single import SingleExecutor

    executor = SingleExecutor(config.worker)
    stack.callback(executor.close)
    return executor


def _explain(error: BaseException, is_ready: bool) -> Failed:
    if isinstance(error, ValueError) and not is_ready:
        cause, bad_input = str(error), True
    elif isinstance(error, RankError):
        cause, bad_input = str(error), False
    else:
        logging.getLogger("samebit").error("the engine core failed", exc_info=error)
        cause, bad_input = f"the engine core failed: {describe_error(error)}", False
    # A file name may hold lone surrogates, which no message can carry.
    return Failed(cause.encode(errors="replace").decode(), bad_input)
