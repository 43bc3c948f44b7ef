"""Ranks as child processes of the engine core, on this machine."""

import os
import time
from typing import NoReturn

import msgspec
import zmq

from samebit.executor.activity import Activity, read_activity
from samebit.executor.channel import Context, Inbox, Outbox, socket_address
from samebit.executor.children import Child, ChildWatch
from samebit.executor.group import RankGroup
from samebit.executor.interface import RankError, ReplicaPlace
from samebit.executor.lifeline import Lifeline
from samebit.executor.messages import Answer, Command, RankFailed
from samebit.kernels.interface import Communicator
from samebit.workers import communicators
from samebit.workers.protocol import WorkerConfig

_ANSWERS = "from-ranks"


class _RankSettings(msgspec.Struct):
    rank: int
    size: int
    shared_memory: int | None  # a descriptor, for ranks that turn out to be on the CPU


class ProcessRanks(RankGroup):
    def __init__(
        self, config: WorkerConfig, place: ReplicaPlace, stall_timeout: float, lifeline: Lifeline
    ) -> None:
        super().__init__(config, place)
        self._stall_timeout = stall_timeout
        self._folder = folder = lifeline.folder
        self._children: list[Child] = []
        context: Context = zmq.Context.instance()
        self._inbox: Inbox[Answer] = Inbox(context, [socket_address(folder, _ANSWERS)], Answer)
        addresses = [socket_address(folder, f"to-rank-{rank}") for rank in range(self._size)]
        self._outbox = Outbox(context, *addresses, zero_copy=True)
        lifeline.at_exit.append(self._end_children)

    def start(self) -> None:
        memory = communicators.create_shared_memory(self._size)
        offered = None if self._config.device == "interpreter" else memory
        try:
            for rank in range(self._size):
                child = Child(
                    f"rank {rank}",
                    "samebit.executor",
                    _RankSettings(rank, self._size, offered),
                    self._folder / f"rank-{rank}.settings",
                    self._stall_timeout,
                    descriptors=[memory],
                )
                self._children.append(child)
        finally:
            os.close(memory)
        self.watch = ChildWatch(self._children, self._stall_timeout, RankError)
        self._start_on_this_machine()

    def rank_activity(self) -> list[Activity]:
        return [read_activity(child.pid) for child in self._children]

    def close(self) -> None:
        self._end_children()
        self._inbox.close()
        self._outbox.close()

    def _end_children(self) -> None:
        # A rank has nothing to save, and may be waiting in a collective for one that is gone.
        for child in self._children:
            child.kill()
        for child in self._children:
            child.reap()

    def _broadcast(self, command: Command) -> None:
        self._outbox.send(command)

    def _receive(self) -> Answer:
        assert self.watch is not None
        self._inbox.wait(None, self.watch)
        answer = self._inbox.take()
        if isinstance(answer, RankFailed) and not answer.bad_input:
            # A collective fails when a peer dies, and that death is the cause to report.
            time.sleep(0.1)
            self.watch.check(self.watch.descriptors)
        return answer


def run_rank(lifeline: Lifeline) -> NoReturn:
    """Runs a rank's process. It outlives its own failure, so that its peers report no other."""
    from samebit.executor.rank import Rank  # the core imports this module too, and has no worker

    settings = msgspec.msgpack.decode(lifeline.settings_file.read_bytes(), type=_RankSettings)
    folder = lifeline.folder

    def connect(gpu_index: int | None) -> Communicator:
        rank, size = settings.rank, settings.size
        if gpu_index is None and settings.shared_memory is not None:
            return communicators.SharedMemoryCommunicator(settings.shared_memory, rank, size)
        store = communicators.file_store(str(folder / "rendezvous"), size)
        return communicators.connect_processes(store, rank, size, gpu_index)

    context: Context = zmq.Context.instance()
    address = socket_address(folder, f"to-rank-{settings.rank}")
    inbox: Inbox[Command] = Inbox(context, [address], Command)
    outbox = Outbox(context, socket_address(folder, _ANSWERS), zero_copy=True)
    rank = Rank(settings.rank, connect)
    while True:
        if answer := rank.handle(inbox.take()):
            outbox.send(answer)
