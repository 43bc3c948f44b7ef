"""Starts an engine's replicas, which load side by side."""

from contextlib import ExitStack
from functools import partial

from msgspec.structs import replace

from samebit.engine_core.protocol import CoreConfig, Failed, Ready
from samebit.frontend.api.errors import EngineDeadError
from samebit.frontend.core_client.client import StartedReplica
from samebit.frontend.core_client.replica import CoreLost, Replica
from samebit.frontend.core_client.routing import Router
from samebit.frontend.core_client.weight_updates import WeightHistory
from samebit.workers.protocol import CheckpointError


class Startup:
    """Returns at once. `on_failure` is given what closes the replicas."""

    def __init__(
        self, config: CoreConfig, multiprocess: bool, on_failure: ExitStack, *, may_sleep: bool
    ) -> None:
        reloads = multiprocess or may_sleep or config.num_replicas > 1
        self.weights = WeightHistory(keeps_updates=reloads)
        self.started: list[StartedReplica] = []
        self._multiprocess = multiprocess
        self._configs = [replace(config, replica_index=i) for i in range(config.num_replicas)]
        self._replicas = []
        for each in self._configs:
            self._replicas.append(_launch(each, multiprocess, self.weights.scratch, ()))
            on_failure.callback(self._replicas[-1].close)

    def wait(self) -> Ready:
        """What every replica can do."""
        for config, replica in zip(self._configs, self._replicas, strict=True):
            ready = _wait_until_ready(replica)
            # Open requests were admitted against this pool, so a restart must not size another.
            pinned = replace(config, worker=replace(config.worker, num_blocks=ready.num_blocks))
            launch = partial(_launch, pinned, self._multiprocess, self.weights.scratch)
            self.started.append(StartedReplica(replica, ready, launch, self._multiprocess))
            if ready.model_digest != self.started[0].ready.model_digest:
                raise CheckpointError(
                    f"replica {config.replica_index} would give other bits than replica 0; all "
                    "need the same model files, kind of device and versions of Samebit and Triton"
                )
        return min((each.ready for each in self.started), key=lambda ready: ready.kv_capacity)

    def router(self, max_waiting: int) -> Router:
        config, ready = self._configs[0], self.started[0].ready
        num_blocks = (ready.num_blocks or 0) if config.enable_prefix_caching else 0
        cached_tokens = num_blocks * config.worker.block_size
        return Router(config.num_replicas, ready.max_num_seqs, max_waiting, cached_tokens)


def _launch(
    config: CoreConfig, multiprocess: bool, scratch: str, updates: tuple[str, ...]
) -> Replica:
    config = replace(config, worker=replace(config.worker, weight_updates=updates))
    return Replica(config, multiprocess=multiprocess, leftovers=[scratch])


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
