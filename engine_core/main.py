"""Runs one engine core, in a process of its own or on a thread of the host's.

The frontend imports this module in either case, so what only a core needs is imported on use.
"""

import logging
from contextlib import ExitStack, closing
from importlib.util import find_spec
from typing import NoReturn

import msgspec
import zmq

from samebit.engine_core.link import FROM_CORE, TO_CORE, ZmqLink
from samebit.engine_core.protocol import CoreConfig, Failed
from samebit.executor.channel import socket_address
from samebit.executor.failures import describe_error, printable
from samebit.executor.group import RankGroup
from samebit.executor.interface import BAD_INPUT, ArgumentError, Executor, RankError, ReplicaPlace
from samebit.executor.lifeline import Lifeline
from samebit.executor.processes import ProcessRanks
from samebit.executor.watchdog import StepWatchdog


def run_in_process(lifeline: Lifeline) -> NoReturn:
    config = msgspec.msgpack.decode(lifeline.settings_file.read_bytes(), type=CoreConfig)
    inbox, outbox = (socket_address(lifeline.folder, name) for name in (TO_CORE, FROM_CORE))
    link = ZmqLink(zmq.Context.instance(), inbox, outbox, zero_copy=True)
    run_core(config, link, lifeline)
    lifeline.wait()


def run_core(config: CoreConfig, link: ZmqLink, lifeline: Lifeline | None = None) -> None:
    """Serves until Shutdown, or until an error, which becomes the last message."""
    with ExitStack() as stack:
        try:
            executor = _start_executor(config, link, lifeline, stack)
            # Only a process can be ended in mid-step. Triton's interpreter has no lowest speed.
            if lifeline is not None and config.worker.device != "interpreter":
                watchdog = StepWatchdog(executor, config.stall_timeout, lifeline.fail)
                executor = stack.enter_context(closing(watchdog))
            from samebit.engine_core.core import serve

            serve(config, link, executor)
        except BaseException as error:
            link.send(_explain(error, link.is_ready))


def _start_executor(
    config: CoreConfig, link: ZmqLink, lifeline: Lifeline | None, stack: ExitStack
) -> Executor:
    (host, num_hosts), size = config.host_place, config.num_replicas
    place = ReplicaPlace(host * size + config.replica_index, num_hosts * size)
    if config.worker.tensor_parallel_size == 1 and config.executor != "ray":
        from samebit.executor.single import SingleExecutor

        return stack.enter_context(closing(SingleExecutor(config.worker, place)))
    ranks = stack.enter_context(closing(_choose_ranks(config, place, lifeline)))
    ranks.start()
    link.watch = ranks.watch
    return ranks


def _choose_ranks(config: CoreConfig, place: ReplicaPlace, lifeline: Lifeline | None) -> RankGroup:
    if config.executor == "ray":
        if lifeline is None:
            raise ArgumentError(
                "distributed_executor_backend='ray' starts processes, which "
                "ENGINE_MULTIPROCESSING=0 forbids; drop one of the two"
            )
        if find_spec("ray") is None:
            raise ArgumentError(
                "distributed_executor_backend='ray' needs Ray; install the extra samebit[ray]"
            )
        from samebit.executor.ray_ranks import RayRanks

        return RayRanks(config.worker, place, config.stall_timeout)
    if config.executor == "threads" or lifeline is None:
        from samebit.executor.threads import ThreadRanks

        return ThreadRanks(config.worker, place)
    return ProcessRanks(config.worker, place, config.stall_timeout, lifeline)


def _explain(error: BaseException, is_ready: bool) -> Failed:
    if isinstance(error, BAD_INPUT) and not is_ready:
        return Failed(printable(str(error)), bad_input=True)
    if isinstance(error, RankError):
        return Failed(printable(str(error)))
    logging.getLogger("samebit").error("the engine core failed", exc_info=error)
    return Failed(f"the engine core failed: {describe_error(error)}")
