"""What the engine core sees of its workers, wherever they run."""

from typing import Literal, NamedTuple, Protocol

from samebit.executor.activity import Activity
from samebit.workers.protocol import CheckpointError, Placement, Step, StepResult, WorkerInfo

ExecutorKind = Literal["threads", "mp", "ray"]


class ArgumentError(ValueError):
    """The engine's arguments do not fit the machine or the cluster."""


# What a user can cause at start-up. Any other error is a bug, and keeps its traceback.
BAD_INPUT = (ArgumentError, CheckpointError)


class RankError(RuntimeError):
    """A rank died, stalled or failed to start. The message names the rank and the cause."""


class ReplicaPlace(NamedTuple):
    """Which of an engine's replicas these workers are."""

    number: int = 0
    total: int = 1

    def on_this_machine(self, size: int) -> list[Placement]:
        """Places each rank. All ranks divide the cores and memory; each takes a GPU."""
        ranks = range(self.number * size, (self.number + 1) * size)
        return [Placement(self.total * size, gpu_index=rank) for rank in ranks]


class Executor(Protocol):
    @property
    def infos(self) -> list[WorkerInfo]:
        """What each rank's worker reported when it had loaded."""

    def submit(self, step: Step) -> None: ...

    def collect(self) -> StepResult:
        """Wait for the oldest step in flight."""

    def update_weights(self, folder: str) -> dict[str, str]:
        """Load the folder's tensors on every rank, and return their digests.

        Raises CheckpointError, with nothing changed, if the update does not fit the model.
        """

    def rank_activity(self) -> list[Activity]:
        """Reads each thread that runs steps, but for the core's. Any thread may call this."""

    def close(self) -> None: ...
