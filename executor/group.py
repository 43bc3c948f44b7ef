"""The core's side of several ranks. Subclasses say where they run and how messages reach them."""

import logging
from abc import ABC, abstractmethod
from typing import TypeVar

from samebit.executor.activity import Activity
from samebit.executor.channel import Watch
from samebit.executor.interface import ArgumentError, RankError, ReplicaPlace
from samebit.executor.messages import (
    Answer,
    Collect,
    Collected,
    Command,
    LoadWeights,
    RankFailed,
    Start,
    Started,
    Submit,
    WeightsLoaded,
)
from samebit.workers.protocol import (
    CheckpointError,
    Step,
    StepResult,
    WorkerConfig,
    WorkerInfo,
)

FromEveryRank = TypeVar("FromEveryRank", Started, WeightsLoaded)


class RankGroup(ABC):
    """The ranks, as an Executor once `start` has returned. Call `close` even if `start` raises."""

    def __init__(self, config: WorkerConfig, place: ReplicaPlace) -> None:
        self.infos: list[WorkerInfo] = []
        self.watch: Watch | None = None
        self._config = config
        self._place = place
        self._size = config.tensor_parallel_size

    @abstractmethod
    def start(self) -> None:
        """Return when every rank has loaded. Raises ArgumentError for bad input."""

    @abstractmethod
    def rank_activity(self) -> list[Activity]: ...

    @abstractmethod
    def close(self) -> None: ...

    @abstractmethod
    def _broadcast(self, command: Command) -> None: ...

    @abstractmethod
    def _receive(self) -> Answer:
        """Returns any rank's next answer. Raises RankError if one dies or stalls meanwhile."""

    def submit(self, step: Step) -> None:
        self._broadcast(Submit(step))

    def collect(self) -> StepResult:
        self._broadcast(Collect())
        answer = self._next_answer()
        assert isinstance(answer, Collected)
        return answer.result

    def update_weights(self, folder: str) -> dict[str, str]:
        return self._load_weights([folder] * self._size)

    def _start_on_this_machine(self) -> None:
        placements = self._place.on_this_machine(self._size)
        self._start_workers(Start([self._config] * self._size, placements))

    def _start_workers(self, start: Start) -> None:
        self.infos = [answer.info for answer in self._ask_all(start, Started)]
        for rank, info in enumerate(self.infos):
            if info.settings_digest != self.infos[0].settings_digest:
                raise ArgumentError(
                    f"rank {rank} would give other bits than rank 0; all ranks need the same "
                    "model files, kind of device and versions of Samebit and Triton"
                )

    def _load_weights(self, folders: list[str]) -> dict[str, str]:
        answers = self._ask_all(LoadWeights(folders), WeightsLoaded)
        refusals = [answer.refusal for answer in answers if answer.refusal is not None]
        if len(refusals) == self._size:
            raise CheckpointError(refusals[0])
        # The ranks now hold two versions, and only a restart can mend that.
        if refusals:
            raise RankError(f"only some ranks could load the weight update: {refusals[0]}")
        return {name: digest for answer in answers for name, digest in answer.digests.items()}

    def _ask_all(self, command: Command, kind: type[FromEveryRank]) -> list[FromEveryRank]:
        self._broadcast(command)
        answers: list[FromEveryRank] = []
        for _ in range(self._size):
            answer = self._next_answer()
            assert isinstance(answer, kind)
            answers.append(answer)
        return sorted(answers, key=lambda answer: answer.rank)

    def _next_answer(self) -> Answer:
        answer = self._receive()
        if not isinstance(answer, RankFailed):
            return answer
        if answer.bad_input:
            raise ArgumentError(answer.cause)
        logging.getLogger("samebit").error("rank %d failed\n%s", answer.rank, answer.traceback)
        raise RankError(f"rank {answer.rank} failed: {answer.cause}")
