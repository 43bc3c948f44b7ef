"""One rank: a worker that follows commands, the same on a thread, in a process and on Ray."""

import traceback
from collections.abc import Callable

from samebit.executor.failures import describe_error, printable
from samebit.executor.interface import BAD_INPUT, ArgumentError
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
from samebit.kernels.interface import Communicator
from samebit.workers.device import count_gpus, resolve_device
from samebit.workers.protocol import CheckpointError, Placement, WorkerConfig
from samebit.workers.worker import Worker


def check_gpus(config: WorkerConfig, placements: list[Placement]) -> bool:
    """Returns whether these ranks run on GPUs. Raises if the machine has too few."""
    if resolve_device(config.device) != "cuda":
        return False
    if max(placement.gpu_index for placement in placements) >= (count := count_gpus()):
        size, total = config.tensor_parallel_size, placements[0].local_size
        name = "tensor_parallel_size" + (" times data_parallel_size" if total > size else "")
        raise ArgumentError(
            f"{name} is {max(size, total)} but this machine shows {count} GPU(s); lower it, or use "
            "distributed_executor_backend='ray'"
        )
    return True


class Rank:
    """Runs one worker. `connect` joins the other ranks, given this rank's GPU or None."""

    def __init__(self, rank: int, connect: Callable[[int | None], Communicator | None]) -> None:
        self._rank = rank
        self._connect = connect
        self._worker: Worker | None = None
        self._has_failed = False

    def handle(self, command: Command) -> Answer | None:
        """Runs a command and never raises. After one failure it ignores all, being out of step."""
        if self._has_failed:
            return None
        try:
            return self._run(command)
        except BaseException as error:
            self._has_failed = True
            bad_input = isinstance(command, Start) and isinstance(error, BAD_INPUT)
            cause = printable(str(error)) if bad_input else describe_error(error)
            return RankFailed(self._rank, cause, bad_input, printable(traceback.format_exc()))

    def close(self) -> None:
        if self._worker is not None:
            self._worker.close()

    def _run(self, command: Command) -> Answer | None:
        if isinstance(command, Start):
            return self._start(command.configs[self._rank], command.placements)
        assert self._worker is not None, "Start must come first"
        match command:
            case Submit(step):
                self._worker.submit(step)
                return None
            case Collect():
                result = self._worker.collect()
                return Collected(result) if self._rank == 0 else None
            case LoadWeights(folders):
                try:
                    digests = self._worker.update_weights(folders[self._rank])
                except CheckpointError as error:
                    return WeightsLoaded(self._rank, {}, printable(str(error)))
                return WeightsLoaded(self._rank, digests)

    def _start(self, config: WorkerConfig, placements: list[Placement]) -> Started:
        placement = placements[self._rank]
        on_gpu = check_gpus(config, placements)
        communicator = self._connect(placement.gpu_index if on_gpu else None)
        self._worker = Worker(config, placement, communicator)
        return Started(self._rank, self._worker.info)
