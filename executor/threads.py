"""Ranks as threads of the engine core's process."""

import threading
from queue import SimpleQueue

import msgspec

from samebit.executor.activity import Activity, read_activity
from samebit.executor.group import RankGroup
from samebit.executor.interface import ReplicaPlace
from samebit.executor.messages import Answer, Command, RankFailed
from samebit.executor.rank import Rank
from samebit.workers.communicators import ThreadCommunicator, ThreadGroup
from samebit.workers.protocol import WorkerConfig


class ThreadRanks(RankGroup):
    def __init__(self, config: WorkerConfig, place: ReplicaPlace) -> None:
        super().__init__(config, place)
        self._group = ThreadGroup(self._size)
        self._commands: list[SimpleQueue[bytes]] = [SimpleQueue() for _ in range(self._size)]
        self._answers: SimpleQueue[Answer] = SimpleQueue()
        self._threads: list[threading.Thread] = []

    def start(self) -> None:
        for rank in range(self._size):
            thread = threading.Thread(
                target=self._run, args=(rank,), name=f"samebit-rank-{rank}", daemon=True
            )
            thread.start()
            self._threads.append(thread)
        self._start_on_this_machine()

    def rank_activity(self) -> list[Activity]:
        return [read_activity(thread.native_id or 0) for thread in self._threads]

    def close(self) -> None:
        self._group.abort()
        for commands in self._commands:
            commands.put(b"")
        for thread in self._threads:
            thread.join()

    def _broadcast(self, command: Command) -> None:
        # Encoded, because a step shares lists with the scheduler, which goes on changing them.
        data = msgspec.msgpack.encode(command)
        for commands in self._commands:
            commands.put(data)

    def _receive(self) -> Answer:
        return self._answers.get()

    def _run(self, index: int) -> None:
        rank = Rank(index, lambda _: ThreadCommunicator(self._group, index))
        decoder = msgspec.msgpack.Decoder(Command)
        while data := self._commands[index].get():
            if answer := rank.handle(decoder.decode(data)):
                self._answers.put(answer)
            # Second, so that the cause is ahead of the failures that it brings about.
            if isinstance(answer, RankFailed):
                self._group.abort()
        rank.close()
