"""Tensor-parallel size 1: the worker lives on the engine core's own thread."""

from samebit.executor.activity import Activity
from samebit.executor.interface import ReplicaPlace
from samebit.executor.rank import check_gpus
from samebit.workers.protocol import Step, StepResult, WorkerConfig
from samebit.workers.worker import Worker


class SingleExecutor:
    def __init__(self, config: WorkerConfig, place: ReplicaPlace) -> None:
        placements = place.on_this_machine(1)
        if place.number:  # the worker itself refuses a machine with no GPU
            check_gpus(config, placements)
        self._worker = Worker(config, placements[0])
        self.infos = [self._worker.info]

    def submit(self, step: Step) -> None:
        self._worker.submit(step)

    def collect(self) -> StepResult:
        return self._worker.collect()

    def update_weights(self, folder: str) -> dict[str, str]:
        return self._worker.update_weights(folder)

    def rank_activity(self) -> list[Activity]:
        return []

    def close(self) -> None:
        self._worker.close()
