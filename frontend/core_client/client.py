"""The one thread that talks to the core, and that starts a new core when one is lost.

It owns all state of open requests. Other threads only queue commands for it, which is safe from a
finalizer, and which Ctrl-C cannot leave half done.
"""

import atexit
import itertools
import logging
import os
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any, NamedTuple

from msgspec.structs import asdict
from zmq import ZMQError

from samebit.engine_core import protocol
from samebit.engine_core.protocol import CoreStats, Ready, Reply
from samebit.executor.failures import describe_error
from samebit.frontend.api.errors import EngineDeadError
from samebit.frontend.api.outputs import EngineStats
from samebit.frontend.core_client.crash_policy import (
    CRASHES_UNTIL_SUSPECT,
    LAUNCH_PAUSE_SECONDS,
    MAX_LAUNCH_TRIES,
    StartRecord,
)
from samebit.frontend.core_client.open_requests import OpenRequests, WeightUpdate
from samebit.frontend.core_client.replica import CoreLost, Replica
from samebit.frontend.core_client.weight_updates import WeightHistory
from samebit.frontend.results.stream import OutputCollector
from samebit.workers.protocol import CheckpointError

logger = logging.getLogger("samebit")

_LEVELS = ("running", "waiting", "kv_blocks_free", "kv_blocks_total")
# A busy core is asked for its counts this often, so that a crash loses few of them.
_STATS_SECONDS = 1.0


class _Command(NamedTuple):
    run: Callable[[], object]
    refuse: Callable[[str], object]  # called instead, with the cause, if the engine is dead


class CoreClient:
    def __init__(
        self,
        replica: Replica,
        ready: Ready,
        *,
        reconnect: Callable[[], Replica] | None,  # None: a lost core cannot be replaced
        weights: WeightHistory,
        fingerprint_of: Callable[[str], str],
        vocabulary: Callable[[], protocol.SetVocabulary] | None,
        max_waiting: int,
    ) -> None:
        self.fingerprint = fingerprint_of(ready.model_digest)
        self.death: str | None = None  # the cause
        self.open_requests = OpenRequests(ready.max_num_seqs, max_waiting)
        self.replica = replica
        self._reconnect = reconnect
        self._weights = weights
        self._fingerprint_of = fingerprint_of
        self._vocabulary = vocabulary
        self._ready = ready
        self._is_ready = True
        self._has_vocabulary = False
        self._commands: SimpleQueue[_Command] = SimpleQueue()
        self._call_ids = itertools.count()
        self._stats_calls: dict[int, Future[EngineStats]] = {}
        self._reset_calls: dict[int, Future[None]] = {}
        self._updating: tuple[int, WeightUpdate] | None = None
        self._starts = StartRecord()
        self._num_restarts = 0
        self._core_stats = CoreStats()
        self._stats_due = 0.0
        self._earlier_counts: Counter[str] = Counter()
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._run, name="samebit-core-client", daemon=True)
        self._owner = os.getpid()
        atexit.register(self.close)
        self._thread.start()

    # From any thread.

    @property
    def is_in_fork(self) -> bool:
        return os.getpid() != self._owner

    def submit(self, collector: OutputCollector) -> None:
        self._post(lambda: self.open_requests.open(collector), collector.report_death)

    def cancel(self, collector: OutputCollector) -> None:
        self._post(lambda: self.open_requests.cancel(collector), lambda cause: None)

    def abort(self, request_ids: Iterable[str]) -> Future[None]:
        def run() -> None:
            for request_id in request_ids:
                self.open_requests.abort(request_id)
            _settle(future, None)

        future: Future[None] = Future()
        self._post(run, lambda cause: _settle(future, None))
        return future

    def stats(self) -> Future[EngineStats]:
        return self._call(self._ask_stats)

    def reset_prefix_cache(self) -> Future[None]:
        return self._call(self._ask_reset)

    def update_weights(self, folder: str) -> Future[None]:
        return self._call(
            lambda future: self.open_requests.backlog.append(WeightUpdate(folder, future))
        )

    def close(self, *, wait: bool = True) -> None:
        if self.is_in_fork:
            return
        self._closing.set()
        self.replica.wake()
        if wait and threading.current_thread() is not self._thread:
            self._thread.join()

    def _call(self, start: Callable[[Future[Any]], object]) -> Future[Any]:
        future: Future[Any] = Future()
        self._post(lambda: start(future), lambda cause: _settle(future, EngineDeadError(cause)))
        return future

    def _post(self, run: Callable[[], object], refuse: Callable[[str], object]) -> None:
        self._commands.put(_Command(run, refuse))
        if self.death is None:
            self.replica.wake()
        else:
            self._run_commands()

    def _run_commands(self) -> None:
        while True:
            try:
                command = self._commands.get_nowait()
            except Empty:
                return
            if self.death is None:
                command.run()
            else:
                command.refuse(self.death)

    # On the client's thread.

    def _run(self) -> None:
        cause = "the engine has been shut down"
        try:
            while not self._closing.is_set():
                self._run_commands()
                self._feed()
                self.open_requests.wake_readers()
                try:
                    self._handle(self.replica.receive())
                except CoreLost as loss:
                    self._restart(str(loss))
        except EngineDeadError as error:
            cause = str(error)
            logger.error("%s", cause)
        except Exception as error:
            cause = f"the engine's frontend failed: {error!r}"
            logger.exception("%s", cause)
        finally:
            self._die(cause)

    def _feed(self) -> None:
        """Tell the core all that it should know by now."""
        if ids := self.open_requests.take_aborts():
            self.replica.send(protocol.Abort(ids))
        while self._is_ready and self._updating is None:
            self.open_requests.send_requests(self._send_requests, self.fingerprint)
            if (update := self.open_requests.take_weight_update()) is None:
                return
            if update.future.running() or update.future.set_running_or_notify_cancel():
                self._updating = next(self._call_ids), update
                self.replica.send(protocol.UpdateWeights(self._updating[0], update.folder))
            else:
                self._weights.discard(update.folder)

    def _send_requests(self, requests: list[protocol.CoreRequest]) -> None:
        if not self._has_vocabulary and any(request.grammar for request in requests):
            assert self._vocabulary is not None
            self.replica.send(self._vocabulary())
            self._has_vocabulary = True
        self.replica.send(protocol.Add(requests))

    def _handle(self, message: protocol.FromCore | None) -> None:
        match message:
            case protocol.Updates(updates):
                self.open_requests.apply(updates)
                self._starts.note_use()
                if time.monotonic() >= self._stats_due:
                    self._ask_stats(Future())
            case Reply():
                self._starts.note_use()
                self._take_reply(message)
            case Ready():
                self._resume(message)
            case protocol.Failed(cause, bad_input=True):
                raise EngineDeadError(f"the engine was lost, and cannot load again: {cause}")
            case protocol.Failed(cause):
                raise CoreLost(cause)

    def _ask_stats(self, future: Future[EngineStats]) -> None:
        if not self._is_ready:
            _settle(future, self._stats())
            return
        self._feed()  # so that the answer counts what was submitted and aborted before
        self._stats_due = time.monotonic() + _STATS_SECONDS
        self._stats_calls[call_id := next(self._call_ids)] = future
        self.replica.send(protocol.GetStats(call_id))

    def _ask_reset(self, future: Future[None]) -> None:
        if not self._is_ready:
            _settle(future, None)  # a new core's cache is empty
            return
        self._reset_calls[call_id := next(self._call_ids)] = future
        self.replica.send(protocol.ResetPrefixCache(call_id))

    def _take_reply(self, reply: Reply) -> None:
        self._core_stats = reply.stats
        if reply.call_id in self._stats_calls:
            _settle(self._stats_calls.pop(reply.call_id), self._stats())
        elif reply.call_id in self._reset_calls:
            _settle(self._reset_calls.pop(reply.call_id), None)
        elif self._updating is not None and reply.call_id == self._updating[0]:
            update = self._updating[1]
            if reply.error is None:
                self._weights.commit(update.folder)
                self.fingerprint = self._fingerprint_of(reply.model_digest)
            else:
                self._weights.discard(update.folder)
            self._updating = None
            _settle(update.future, None if reply.error is None else CheckpointError(reply.error))

    def _stats(self) -> EngineStats:
        figures = {k: v + self._earlier_counts[k] for k, v in asdict(self._core_stats).items()}
        figures["waiting"] += self.open_requests.num_unsent
        return EngineStats(
            **figures,
            prompt_tokens=self.open_requests.prompt_tokens,
            generation_tokens=self.open_requests.generation_tokens,
            restarts=self._num_restarts,
            cpu_isa=self._ready.cpu_isa,
            weight_bytes=list(self._ready.weight_bytes),
        )

    def _restart(self, cause: str) -> None:
        if self._reconnect is None:
            raise EngineDeadError(f"the engine failed, and cannot restart on a thread: {cause}")
        self.replica.close()
        self._starts.note_loss(was_busy=bool(self.open_requests.sent or self._updating))
        if self._starts.is_hopeless:
            raise EngineDeadError(f"the engine was lost, and restarts keep failing: {cause}")
        logger.warning("restarting the engine: %s", cause)
        self._is_ready = self._has_vocabulary = False
        self._num_restarts += 1
        self.open_requests.recall(cause)
        self.open_requests.wake_readers()
        self._recall_calls(cause)
        self._start_again(self._reconnect)

    def _start_again(self, reconnect: Callable[[], Replica]) -> None:
        """A full temporary folder, or a lack of memory or descriptors, may pass in a moment."""
        pause, tries = self._starts.pause, 0
        while not self._closing.wait(pause):
            try:
                self.replica = reconnect()
                return
            except (OSError, MemoryError, ZMQError) as error:
                cause = describe_error(error)
            if not tries:
                logger.warning("cannot start a new engine core yet: %s", cause)
            pause, tries = LAUNCH_PAUSE_SECONDS, tries + 1
            if tries == MAX_LAUNCH_TRIES:
                raise EngineDeadError(f"the engine was lost, and no new core can start: {cause}")
            self._run_commands()
            self.open_requests.wake_readers()

    def _recall_calls(self, cause: str) -> None:
        counts, total = asdict(self._core_stats), self._core_stats.kv_blocks_total
        self._earlier_counts.update({k: v for k, v in counts.items() if k not in _LEVELS})
        self._core_stats = CoreStats(kv_blocks_free=total, kv_blocks_total=total)
        while self._stats_calls:
            _settle(self._stats_calls.popitem()[1], self._stats())
        while self._reset_calls:
            _settle(self._reset_calls.popitem()[1], None)
        if self._updating is not None:
            update, self._updating = self._updating[1], None
            update.crashes += 1
            if update.crashes <= CRASHES_UNTIL_SUSPECT:
                self.open_requests.backlog.appendleft(update)
            else:
                self._weights.discard(update.folder)
                message = f"the update crashed the engine each time; the old weights stay: {cause}"
                _settle(update.future, RuntimeError(message))

    def _resume(self, ready: Ready) -> None:
        fingerprint = self._fingerprint_of(ready.model_digest)
        if fingerprint != self.fingerprint:
            raise EngineDeadError(
                "the engine was lost, and the model's files have changed since it started: the "
                f"fingerprint was {self.fingerprint} and would now be {fingerprint}"
            )
        self._is_ready = True
        self._starts.note_ready()

    def _die(self, cause: str) -> None:
        self.death = cause
        try:
            self.replica.close()
            self._weights.close()
        finally:
            futures: list[Future[Any]] = [*self._stats_calls.values(), *self._reset_calls.values()]
            waiting = [*self.open_requests.backlog, self._updating[1] if self._updating else None]
            futures += [entry.future for entry in waiting if isinstance(entry, WeightUpdate)]
            for future in futures:
                _settle(future, EngineDeadError(cause))
            self.open_requests.report_death(cause)
            self._run_commands()
            atexit.unregister(self.close)


def _settle(future: Future[Any], outcome: object) -> None:
    with suppress(InvalidStateError):  # the caller has cancelled it
        if isinstance(outcome, Exception):
            future.set_exception(outcome)
        else:
            future.set_result(outcome)
