"""The messages between the engine core and its ranks. Every rank gets every command."""

from msgspec import Struct

from samebit.workers.protocol import Placement, Step, StepResult, WorkerConfig, WorkerInfo


class Start(Struct, tag=True):
    configs: list[WorkerConfig]  # by rank, as paths differ between machines
    placements: list[Placement]


class Submit(Struct, tag=True):
    step: Step


class Collect(Struct, tag=True):
    """A command of its own, so that each worker sees the core's order of submits and collects."""


class LoadWeights(Struct, tag=True):
    folders: list[str]  # by rank


Command = Start | Submit | Collect | LoadWeights


class Started(Struct, tag=True):
    rank: int
    info: WorkerInfo


class Collected(Struct, tag=True):
    """Only rank 0 answers a Collect."""

    result: StepResult


class WeightsLoaded(Struct, tag=True):
    rank: int
    digests: dict[str, str]
    refusal: str | None = None


class RankFailed(Struct, tag=True):
    """A rank's last answer."""

    rank: int
    cause: str
    bad_input: bool
    traceback: str


Answer = Started | Collected | WeightsLoaded | RankFailed
