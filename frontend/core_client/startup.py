"""Starts an engine's replicas, which load side by side."""

from contextlib import ExitStack
from functools import partial

from msgspec.structs import replace

from samebit.engine_core.protocol import CoreConfig, Failed, Ready
from samebit.frontend.api.errors import EngineDeadError
from samebit.frontend.core_client.replica import CoreLost, Replica
from samebit.frontend.core_client.supervisor import Supervisor
from samebit.frontend.core_client.weight_updates import WeightUpdates
from samebit.workers.protocol import CheckpointError


class Startup:
    """Launches the cores and returns at once. Closing `on_failure` ends them."""

    def __init__(self, config: CoreConfig, multiprocess: bool, on_failure: ExitStack) -> None:
        self.config, self.multiprocess = config, multiprocess
        self.updates = WeightUpdates()
        self.supervisors: list[Supervisor] = []
        self._replicas = []
        for index in range(config.num_replicas):
            self._replicas.append(self._launch(index, config.worker.num_blocks, ()))
            on_failure.callback(self._replicas[-1].close)

    def wait(self) -> Ready:
        """Waits until all have loaded, and returns the answer of the one with the least memory."""
        answers = []
        for index, replica in enumerate(self._replicas):
            answers.append(ready := _wait_until_ready(replica))
            if ready.model_digest != answers[0].model_digest:
                raise CheckpointError(
                    f"replica {index} would give other bits than replica 0; all "
                    "need the same model files, kind of device and versions of Samebit and Triton"
                )
            # Open requests were admitted against this pool, so a restart must not size another.
            launch = partial(self._launch, index, ready.num_blocks)
            name = f"replica {index}" if self._replicas[1:] else "the engine"
            self.supervisors.append(Supervisor(index, name, replica, launch, self.updates))
        self.ready = min(answers, key=lambda ready: ready.kv_capacity)
        return self.ready

    def _launch(self, index: int, num_blocks: int | None, updates: tuple[str, ...]) -> Replica:
        worker = replace(self.config.worker, num_blocks=num_blocks, weight_updates=updates)
        config = replace(self.config, worker=worker, replica_index=index)
        return Replica(config, multiprocess=self.multiprocess, leftovers=[self.updates.scratch])


def _wait_until_ready(replica: Replica) -> Ready:
    try:
        message = replica.receive()
    except CoreLost as loss:
        message = Failed(str(loss))
    if isinstance(message, Failed):
        if message.bad_input:
            raise CheckpointError(message.cause) from None
        raise EngineDeadError(f"the engine failed to start: {message.cause}") from None
    assert isinstance(message, Ready)
    return message
