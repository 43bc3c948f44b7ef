"""Feeds the replicas from one backlog, and turns their answers into one engine's.

One lock guards all state of open requests. Only the client's thread and the replicas' take it.
Others queue commands, which is safe from a finalizer, and which Ctrl-C cannot leave half done.
"""

import atexit
import itertools
import logging
import os
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any, NamedTuple

from msgspec.structs import asdict

from samebit.engine_core import protocol
from samebit.engine_core.protocol import CoreStats, Ready, Reply
from samebit.frontend.api.errors import EngineDeadError, EnginePausedError
from samebit.frontend.api.outputs import EngineStats
from samebit.frontend.core_client.crash_policy import CRASHES_UNTIL_SUSPECT
from samebit.frontend.core_client.futures import resolve
from samebit.frontend.core_client.open_requests import OpenRequests, Pause
from samebit.frontend.core_client.pausing import Pausing
from samebit.frontend.core_client.routing import ReplicaLoad, ReplicaState, Router
from samebit.frontend.core_client.startup import Startup
from samebit.frontend.core_client.supervisor import CannotRestart
from samebit.frontend.core_client.weight_staging import StagedUpdate
from samebit.frontend.core_client.weight_transfer import WeightTransfer
from samebit.frontend.results.stream import OutputCollector
from samebit.workers.protocol import Adapter, CheckpointError

logger = logging.getLogger("samebit")

_GAUGES = ("running", "waiting", "kv_blocks_free", "kv_blocks_total")
# Busy cores are asked for their counts this often, so that a crash loses few of them.
_STATS_SECONDS = 1.0


def _ignore(cause: str) -> None:
    pass


class _Command(NamedTuple):
    run: Callable[[], object]
    refuse: Callable[[str], object]  # called instead, with the cause, if the engine is dead


@dataclass
class _Core:
    """What is known of a replica's present core."""

    digest: str
    stats: CoreStats = field(default_factory=CoreStats)
    has_vocabulary: bool = False
    adapters: set[str] = field(default_factory=set)  # digests


@dataclass
class _Query:
    """A message to some replicas that wants a Reply. It ends when each has answered or is lost."""

    waiting: set[int]
    finish: Callable[[list[Reply]], object]
    replies: list[Reply] = field(default_factory=list)


class CoreClient:
    def __init__(
        self,
        startup: Startup,
        max_waiting: int,
        *,
        logs_requests: bool,
        fingerprint_of: Callable[[str], str],
        vocabulary: Callable[[], protocol.SetVocabulary] | None,
        adapters: Mapping[str, Adapter],  # by digest: all that a request may still use
    ) -> None:
        self._ready = ready = startup.ready
        self.fingerprint = fingerprint_of(ready.model_digest)
        self.death: str | None = None  # the cause
        self._router = Router(startup.config, ready, max_waiting)
        self.open_requests = OpenRequests(
            self._router, ready.max_num_seqs, logs_requests=logs_requests
        )
        self.supervisors, self.updates = startup.supervisors, startup.updates
        self.transfer = WeightTransfer(
            self.updates, len(ready.weight_bytes) * len(self.supervisors)
        )
        self.pausing = Pausing(self.open_requests, self.supervisors, self._flush)
        self._fingerprint_of = fingerprint_of
        self._vocabulary = vocabulary
        self._adapters = adapters
        self._cores = [_Core(ready.model_digest) for _ in self.supervisors]
        self._lock = threading.Lock()
        self._commands: SimpleQueue[_Command | str] = SimpleQueue()  # a cause ends the engine
        self._call_ids = itertools.count()
        self._queries: dict[int, _Query] = {}  # by call id
        self._unanswered: set[Future[Any]] = set()  # they fail if the engine dies
        self._updating: StagedUpdate | None = None
        self._last_loss = ""  # its cause
        self._stats_due = 0.0
        self._earlier_counts: Counter[str] = Counter()
        self._thread = threading.Thread(target=self._run, name="samebit-core-client", daemon=True)
        self._owner = os.getpid()
        atexit.register(self.close)
        for supervisor in self.supervisors:
            supervisor.start(self, restarts=startup.multiprocess)
        self._thread.start()

    # From any thread.

    @property
    def is_in_fork(self) -> bool:
        return os.getpid() != self._owner

    @property
    def has_ready_replica(self) -> bool:
        return bool(self._ready_indices())

    def submit(self, collector: OutputCollector) -> None:
        self._post(lambda: self.open_requests.open(collector), collector.report_death)

    def cancel(self, collector: OutputCollector) -> None:
        self._post(lambda: self.open_requests.cancel(collector))

    def abort(self, request_ids: Iterable[str] | None) -> Future[int]:
        """Aborts those requests, or all for None. The future gives how many were open."""
        future: Future[int] = Future()
        self._post(
            lambda: resolve(future, self.open_requests.abort(request_ids)),
            lambda cause: resolve(future, 0),
        )
        return future

    def stats(self) -> Future[EngineStats]:
        return self._call(self._ask_stats)

    def reset_prefix_cache(self) -> Future[None]:
        return self._call(self._ask_reset)

    def update_weights(self, update: StagedUpdate) -> Future[None]:
        def queue(future: Future[None]) -> None:
            try:
                self.pausing.queue_update(update)
            except EnginePausedError as error:
                update.fail(error)

        if not update.files:
            raise ValueError("the update holds no tensors; was its iterator already used?")
        # A cancelled update holds nothing back, and any command makes the backlog move on.
        update.applied.add_done_callback(lambda _: self._post(lambda: None))
        return self._call(queue, update.applied)

    @contextmanager
    def pause(self, pause: Pause) -> Iterator[Future[None]]:
        """Yields the future to wait for. A timeout or Ctrl-C meanwhile withdraws the pause."""
        try:
            yield self._call(partial(self.pausing.begin, pause))
        except BaseException:
            pause.is_withdrawn = True
            self._post(self.pausing.enforce)
            raise

    def wake(self, tags: Iterable[str]) -> Future[bool]:
        return self._call(partial(self.pausing.wake, tags))

    def close(self, *, wait: bool = True) -> None:
        if self.is_in_fork:
            return
        self._commands.put("the engine has been shut down")
        own = [self._thread, *(supervisor.thread for supervisor in self.supervisors)]
        if wait and threading.current_thread() not in own:
            self._thread.join()

    def _call(
        self, start: Callable[[Any], object], given: Future[Any] | None = None
    ) -> Future[Any]:
        """Has the client's thread call `start` with the future that this returns."""
        self._unanswered.add(future := given or Future())
        future.add_done_callback(self._unanswered.discard)
        self._post(lambda: start(future), lambda cause: resolve(future, EngineDeadError(cause)))
        return future

    def _post(self, run: Callable[[], object], refuse: Callable[[str], object] = _ignore) -> None:
        self._commands.put(_Command(run, refuse))
        if self.death is not None:
            self._refuse_commands(self.death)

    def _refuse_commands(self, cause: str) -> None:
        with suppress(Empty):
            while True:
                if isinstance(command := self._commands.get_nowait(), _Command):
                    command.refuse(cause)

    # On the client's thread.

    def _run(self) -> None:
        cause: str | None = None
        try:
            while cause is None:
                cause = self._run_commands(self._commands.get())
        except Exception as error:
            cause = _report_bug(error)
        finally:
            self._die(cause or "the engine's frontend failed")

    def _run_commands(self, command: _Command | str) -> str | None:
        """Runs all queued commands, so that their requests go out as one message.

        Returns the cause if the engine is to end.
        """
        with self._changing(), suppress(Empty):
            while not isinstance(command, str):
                command.run()
                command = self._commands.get_nowait()
            return command
        return None

    def _die(self, cause: str) -> None:
        self.death = cause
        try:
            for supervisor in self.supervisors:
                supervisor.give_order("close")
            for supervisor in self.supervisors:
                supervisor.thread.join()
            self.transfer.close()
            self.updates.close()
        finally:
            for future in list(self._unanswered):
                resolve(future, EngineDeadError(cause))
            self.open_requests.report_death(cause)
            self._refuse_commands(cause)
            atexit.unregister(self.close)

    # On the replicas' threads.

    def on_message(self, index: int, message: protocol.FromCore) -> None:
        with self._changing():
            match message:
                case protocol.Updates(updates):
                    self.open_requests.apply(updates)
                    if time.monotonic() >= self._stats_due:
                        self._ask_stats(Future())
                case Reply():
                    core = self._cores[index]
                    core.stats, core.digest = message.stats, message.model_digest
                    self._queries[message.call_id].replies.append(message)
                    self._stop_waiting(message.call_id, index)
                case Ready():
                    self._cores[index].digest = message.model_digest
                    self._bring_up_to_date(index)

    def on_loss(self, index: int, cause: str) -> bool:
        with self._changing():
            load, stats = self._router.loads[index], self._cores[index].stats
            was_busy = bool(load.sent or (load.is_ready and self._updating))
            if load.is_ready:
                load.state = ReplicaState.STARTING
            self._last_loss = cause
            self.open_requests.recall(load, cause)
            self._earlier_counts.update(
                {k: v for k, v in asdict(stats).items() if k not in _GAUGES}
            )
            total = stats.kv_blocks_total
            self._cores[index] = _Core("", CoreStats(kv_blocks_free=total, kv_blocks_total=total))
            for call_id in list(self._queries):
                self._stop_waiting(call_id, index)
            return was_busy

    def on_state(self, index: int, state: ReplicaState, cause: str = "") -> None:
        with self._changing():
            self._router.loads[index].state = state
            if self._states() == {ReplicaState.GIVEN_UP}:
                self._commands.put(cause)

    def on_bug(self, error: Exception) -> None:
        self._commands.put(_report_bug(error))

    # With the lock.

    @contextmanager
    def _changing(self) -> Iterator[None]:
        with self._lock:
            yield
            self._feed()
            if self.pausing.is_changing:
                self.pausing.advance(self._states(), is_updating=self._updating is not None)
            self.open_requests.wake_readers()

    def _states(self) -> set[ReplicaState]:
        return {load.state for load in self._router.loads}

    def _flush(self, pause: Pause) -> Future[Any]:
        """Asks the cores for a reset or their stats, as sleep would lose their last counts."""
        (self._ask_reset if pause.clears_cache else self._ask_stats)(flushed := Future[Any]())
        return flushed

    def _feed(self) -> None:
        """Sends the cores their aborts, and all requests and weight updates that may go now."""
        self._send_aborts()
        while self.open_requests.backlog and not self._updating and self._ready_indices():
            self.open_requests.send_requests(self._send_requests, self.fingerprint)
            self._send_aborts()  # a failed send ends its request on the other replicas too
            if (update := self.open_requests.take_weight_update()) is None:
                return
            if update.applied.running() or update.applied.set_running_or_notify_cancel():
                self._updating = update
                message = partial(protocol.UpdateWeights, folder=update.folder)
                self._ask(message, partial(self._finish_update, update))

    def _send_aborts(self) -> None:
        for load in self._router.loads:
            if load.to_abort:
                self.supervisors[load.index].replica.send(protocol.Abort(load.to_abort))
                load.to_abort = []

    def _send_requests(self, load: ReplicaLoad, requests: list[protocol.CoreRequest]) -> None:
        core, replica = self._cores[load.index], self.supervisors[load.index].replica
        if not core.has_vocabulary and any(request.grammar for request in requests):
            assert self._vocabulary is not None
            replica.send(self._vocabulary())
            core.has_vocabulary = True
        if added := {request.adapter for request in requests if request.adapter} - core.adapters:
            dropped = [digest for digest in core.adapters if digest not in self._adapters]
            replica.send(protocol.SetAdapters([self._adapters[d] for d in added], dropped))
            core.adapters = core.adapters.difference(dropped) | added
        replica.send(protocol.Add(requests))

    def _ready_indices(self) -> list[int]:
        return [load.index for load in self._router.loads if load.is_ready]

    def _ask(
        self,
        message: Callable[[int], protocol.ToCore],  # given the call's id
        finish: Callable[[list[Reply]], object],
        indices: list[int] | None = None,  # None: all that are ready
    ) -> None:
        if not (indices := indices or self._ready_indices()):
            finish([])
            return
        self._queries[call_id := next(self._call_ids)] = _Query(set(indices), finish)
        for index in indices:
            self.supervisors[index].replica.send(message(call_id))

    def _stop_waiting(self, call_id: int, index: int) -> None:
        query = self._queries[call_id]
        query.waiting.discard(index)
        if not query.waiting:
            del self._queries[call_id]
            query.finish(query.replies)

    def _ask_stats(self, future: Future[EngineStats]) -> None:
        self._feed()  # so that the answer counts what was submitted and aborted before
        self._stats_due = time.monotonic() + _STATS_SECONDS
        self._ask(protocol.GetStats, lambda _: resolve(future, self._stats()))

    def _ask_reset(self, future: Future[None]) -> None:
        """Resets the ready cores' prefix caches. The other cores have nothing cached."""
        self._router.forget_prefixes()
        self._ask(protocol.ResetPrefixCache, lambda _: resolve(future, None))

    def _stats(self) -> EngineStats:
        each = [asdict(core.stats) for core in self._cores]
        figures = {k: self._earlier_counts[k] + sum(stats[k] for stats in each) for k in each[0]}
        figures["waiting"] += self.open_requests.num_unsent
        return EngineStats(
            **figures,
            prompt_tokens=self.open_requests.prompt_tokens,
            generation_tokens=self.open_requests.generation_tokens,
            restarts=sum(supervisor.num_restarts for supervisor in self.supervisors),
            cpu_isa=self._ready.cpu_isa,
            weight_bytes=self._ready.weight_bytes * len(self._cores),
            replicas_ready=len(self._ready_indices()),
        )

    def _finish_update(self, update: StagedUpdate, replies: list[Reply]) -> None:
        """Commits the update if any replica took it. The others catch up before they serve."""
        self._updating = None
        if digests := [reply.model_digest for reply in replies if reply.error is None]:
            self.updates.commit(update)
            old, self.fingerprint = self.fingerprint, self._fingerprint_of(digests[0])
            logger.info(
                "updated the weights: the fingerprint was %s and is %s", old, self.fingerprint
            )
            self._router.forget_prefixes()
            for index in self._ready_indices():
                self._bring_up_to_date(index)
            resolve(update.applied, None)
        elif replies:
            update.fail(CheckpointError(replies[0].error))
        elif update.crashes < CRASHES_UNTIL_SUSPECT:
            update.crashes += 1
            self.open_requests.backlog.appendleft(update)
        else:
            cause = "the update crashed the engine each time; the old weights stay"
            update.fail(RuntimeError(f"{cause}: {self._last_loss}"))

    def _bring_up_to_date(self, index: int) -> None:
        """Marks a replica ready if it has the engine's fingerprint, or sends a missed update."""

        def check_again(replies: list[Reply]) -> None:
            if replies:  # or else the core is lost
                self._bring_up_to_date(index)

        supervisor, load = self.supervisors[index], self._router.loads[index]
        fingerprint = self._fingerprint_of(self._cores[index].digest)
        load.state = ReplicaState.STARTING if load.is_ready else load.state
        if fingerprint == self.fingerprint:
            load.state, supervisor.folders = ReplicaState.READY, self.updates.folders
        elif missed := [f for f in self.updates.folders if f not in supervisor.folders]:
            supervisor.folders += (missed[0],)
            message = partial(protocol.UpdateWeights, folder=missed[0])
            self._ask(message, check_again, [index])
        else:
            raise CannotRestart(
                "was lost, and the model's files have changed since it started: the "
                f"fingerprint was {self.fingerprint} and would now be {fingerprint}"
            )


def _report_bug(error: Exception) -> str:
    logger.error("the engine's frontend failed", exc_info=error)
    return f"the engine's frontend failed: {error!r}"
