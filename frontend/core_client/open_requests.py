"""The open sequences: which wait here, which are in a core, and what each update means to them.

Only a holder of the core client's lock uses this.
"""

import itertools
import logging
import time
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, Literal

from samebit.engine_core.protocol import CoreRequest, Update
from samebit.executor.failures import describe_error
from samebit.frontend.core_client.crash_policy import OpenSequence, charge_crash
from samebit.frontend.core_client.routing import ReplicaLoad, Router
from samebit.frontend.core_client.weight_staging import StagedUpdate
from samebit.frontend.results.request_state import RequestState
from samebit.frontend.results.stream import OutputCollector, Waiter, wake

logger = logging.getLogger("samebit")

_BYTES_PER_ID = 64  # about what an id takes in a list or a dict

PauseMode = Literal["abort", "wait", "keep"]
Send = Callable[[ReplicaLoad, list[CoreRequest]], None]
_Batch = list[tuple[OpenSequence, CoreRequest]]  # each request with its first choice


@dataclass(eq=False)
class Pause:
    """An entry of the backlog, which holds back all later ones until the engine resumes."""

    mode: PauseMode
    queues_requests: bool  # or else new ones are refused
    clears_cache: bool
    asleep: frozenset[str] = frozenset()  # the tags that `wake_up` has yet to be given
    is_withdrawn: bool = False  # its caller has stopped waiting; any thread may set this
    flushed: Future[Any] | None = None  # the cores' answer, once all earlier entries have ended


class OpenRequests:
    def __init__(self, router: Router, max_num_seqs: int, *, logs_requests: bool) -> None:
        # An update waits for all entries before it to end, and holds back those behind it.
        self.backlog: deque[OpenSequence | StagedUpdate | Pause] = deque()
        self.sent: dict[int, OpenSequence] = {}  # by id, on all replicas
        self.num_opened = self.num_closed = 0
        self.prompt_tokens = self.generation_tokens = 0
        self._max_num_seqs = max_num_seqs
        self._logs_requests = logs_requests
        self._router = router
        self._ids = itertools.count()
        # Request ids may repeat, so each leads to any number of open requests.
        self._by_request_id: dict[str, dict[tuple[OutputCollector, int], list[OpenSequence]]] = {}
        self._waiters: list[Waiter | None] = []

    @property
    def num_unsent(self) -> int:
        return self.num_opened - self.num_closed - len(self.sent)

    def open(self, collector: OutputCollector) -> None:
        opened = []
        for index, state in enumerate(collector.states):
            choices = range(state.num_choices)
            sequences = [
                OpenSequence(next(self._ids), state, choice, collector, index) for choice in choices
            ]
            self._by_request_id.setdefault(state.request_id, {})[collector, index] = sequences
            opened += sequences
            self._log(state, f"begins with {len(state.prompt_token_ids):,} prompt tokens")
        self.num_opened += len(opened)
        self._enqueue(opened)

    def send_requests(self, send: Send, fingerprint: str) -> None:
        """Send the cores all that may go now. A request that cannot be sent fails alone."""
        while batches := self._next_batches(fingerprint):  # again, as a failure makes room
            for load, batch in batches.items():
                self._send(send, load, batch)

    def take_weight_update(self) -> StagedUpdate | None:
        if self.backlog and not self.sent and isinstance(update := self.backlog[0], StagedUpdate):
            self.backlog.popleft()
            return update
        return None

    def has_reached(self, pause: Pause) -> bool:
        """Returns whether every entry before the pause has ended."""
        return not self.sent and self._next_sequence() is None and self.backlog[0] is pause

    def put_ahead_of(self, pause: Pause, update: StagedUpdate) -> None:
        """Lets an update pass the generations that a pause keeps, to go on under its weights.

        A call that pools, scores or verifies has no spans, so it finishes first if it has begun.
        """
        entries = list(self.backlog)
        place = entries.index(pause)
        kept = [each for each in entries[place:] if isinstance(each, OpenSequence)]
        bound = {each.collector for each in kept if not each.state.can_change_weights}
        begun = {each for each in bound if any(state.has_started for state in each.states)}
        first = dict.fromkeys(
            each for each in kept if each.collector in begun and not each.state.can_change_weights
        )
        entries[place:] = [*first, update, *(each for each in entries[place:] if each not in first)]
        self.backlog = deque(entries)

    def wake_readers(self) -> None:
        if self._waiters:
            waiters, self._waiters = self._waiters, []
            wake(waiters)

    def apply(self, updates: list[Update]) -> None:
        now = time.monotonic()
        for update in updates:
            if (sequence := self.sent.get(update.id)) is None:
                continue  # aborted, and the core had run ahead
            if sequence.crashes:
                self._router.loads[sequence.replica].num_suspects -= sequence.is_suspect
                sequence.crashes = 0
            failure = None
            if update.finish_reason == "error":
                # Its tokens count first: they may hold a stop string that the core ran past.
                failure, update.finish_reason = update.error or "the engine gave no cause", None
            try:
                self._apply(sequence, update, now)
            except Exception as error:  # whatever it is, it must not reach the other requests
                self._end(sequence.collector, sequence.index, f"{type(error).__name__}: {error}")
            if failure is not None and not sequence.is_done:
                self._end(sequence.collector, sequence.index, failure)

    def abort(self, request_ids: Iterable[str] | None) -> int:
        """Aborts those requests, or all for None, and returns how many were open."""
        ids = dict.fromkeys(self._by_request_id if request_ids is None else request_ids)
        requests = [each for id_ in ids for each in self._by_request_id.get(id_, ())]
        for collector, index in requests:
            self._end(collector, index)
        return len(requests)

    def take_back(self) -> None:
        """Moves the cores' sequences to the head of the backlog, to go on as after a crash."""
        for sequence in reversed(list(self.sent.values())):
            self._withdraw(sequence, in_core=True)
            sequence.id = next(self._ids)  # updates under its old one may be on their way
            self.backlog.appendleft(sequence)

    def cancel(self, collector: OutputCollector) -> None:
        for index, state in enumerate(collector.states):
            # Ctrl-C can drop a stream that was never opened.
            if (collector, index) in self._by_request_id.get(state.request_id, ()):
                self._end(collector, index)

    def recall(self, load: ReplicaLoad, cause: str) -> None:
        """Moves a lost core's sequences to the head of the backlog, and fails the culprits."""
        for sequence_id in load.sent:
            del self.sent[sequence_id]
        sequences = charge_crash(list(load.sent.values()), self._max_num_seqs)
        load.clear()
        self.backlog.extendleft(reversed(sequences))
        for sequence in sequences:
            if sequence.is_culprit and not sequence.is_done:
                failure = f"this request crashed the engine each time it ran, also alone: {cause}"
                self._end(sequence.collector, sequence.index, failure)

    def report_death(self, cause: str) -> None:
        self.wake_readers()
        for collector in {key[0] for states in self._by_request_id.values() for key in states}:
            collector.report_death(cause)
        self._by_request_id.clear()
        self.sent.clear()
        for load in self._router.loads:
            load.clear()
        self.backlog.clear()

    def _enqueue(self, sequences: list[OpenSequence]) -> None:
        """Adds sequences to the backlog by priority. None passes a pause or an update."""
        least, passed = min((each.state.priority for each in sequences), default=0), []
        while self.backlog and isinstance(last := self.backlog[-1], OpenSequence):
            if last.state.priority <= least:
                break
            passed.append(last)
            self.backlog.pop()
        self.backlog += sorted([*passed[::-1], *sequences], key=lambda each: each.state.priority)

    def _log(self, state: RequestState, event: str) -> None:
        if self._logs_requests:
            logger.info("request %.100a %s", state.request_id, event)

    def _next_batches(self, fingerprint: str) -> dict[ReplicaLoad, _Batch]:
        batches: dict[ReplicaLoad, _Batch] = {}
        while (first := self._next_sequence()) and (load := self._router.choose(first)):
            try:
                request = self._assign(load, self._take_choices(first), fingerprint)
            except Exception as error:
                self._fail_unsent(first, error)
            else:
                batches.setdefault(load, []).append((first, request))
        return batches

    def _next_sequence(self) -> OpenSequence | None:
        """Drops what has ended from the backlog's head, and returns that if it is a sequence."""
        while self.backlog:
            head = self.backlog[0]
            if isinstance(head, OpenSequence):
                if not head.is_done:
                    return head
            elif not (isinstance(head, StagedUpdate) and head.is_void):
                break
            self.backlog.popleft()
        return None

    def _take_choices(self, first: OpenSequence) -> list[OpenSequence]:
        """Takes one replica's share of a request's choices from the backlog, or one suspect."""
        share = 1 if first.is_suspect else -(-first.state.num_choices // len(self._router.loads))
        taken = [first]
        self.backlog.popleft()
        while len(taken) < share and (other := self._next_sequence()):
            if other.state is not first.state or other.is_suspect:
                break
            taken.append(other)
            self.backlog.popleft()
        return taken

    def _assign(
        self, load: ReplicaLoad, sequences: list[OpenSequence], fingerprint: str
    ) -> CoreRequest:
        """Counts the sequences as that replica's, and returns the request to send to it."""
        state = sequences[0].state
        if state.start(fingerprint):
            self.prompt_tokens += len(state.prompt_token_ids)
        with sequences[0].collector.lock:
            request = state.request({sequence.choice: sequence.id for sequence in sequences})
        request.priority = state.priority
        for sequence in sequences:
            # Progress that the core had only gathered would be lost in the next crash too.
            request.urgent |= sequence.crashes > 0
            load.num_suspects += sequence.is_suspect
            load.count_adapter(sequence, 1)
            self.sent[sequence.id] = load.sent[sequence.id] = sequence
            sequence.replica, sequence.core_bytes = load.index, 0
        texts = request.cache_salt or "", request.grammar.source if request.grammar else ""
        sequences[-1].core_bytes = _BYTES_PER_ID * request.num_ids + sum(map(len, texts))
        sequences[-1].core_bytes += sum(len(tile.pixels) for tile in request.tiles)
        load.num_bytes += sequences[-1].core_bytes
        return request

    def _send(self, send: Send, load: ReplicaLoad, batch: _Batch) -> None:
        try:
            send(load, [request for _, request in batch])
        except Exception as error:
            if len(batch) == 1:
                self._fail_unsent(batch[0][0], error)
            else:
                for entry in batch:
                    self._send(send, load, [entry])

    def _fail_unsent(self, sequence: OpenSequence, error: Exception) -> None:
        if not sequence.is_done:
            cause = f"the request could not be sent to the engine core: {describe_error(error)}"
            self._end(sequence.collector, sequence.index, cause)

    def _apply(self, sequence: OpenSequence, update: Update, now: float) -> None:
        state, collector = sequence.state, sequence.collector
        num_before = state.num_generated
        with collector.lock:
            if update.scheduled_time is not None:
                state.note_scheduled(update.scheduled_time)
            had_output = state.has_output
            has_ended = state.apply(sequence.choice, update, now)
            if state.has_output and not had_output:
                self._waiters.append(collector.post(sequence.index))
        self.generation_tokens += state.num_generated - num_before
        if has_ended:
            self._close(sequence, in_core=update.finish_reason is None)
        if state.finished:
            self._forget(collector, sequence.index, "finished")

    def _end(self, collector: OutputCollector, index: int, failure: str | None = None) -> None:
        """Abort a request, or fail it."""
        for sequence in self._forget(collector, index, "aborted" if failure is None else "failed"):
            if not sequence.is_done:
                self._close(sequence, in_core=True)
        state = collector.states[index]
        with collector.lock:
            had_output = state.has_output
            if failure is None:
                state.abort()
            else:
                state.fail(failure)
            if not had_output:
                self._waiters.append(collector.post(index))

    def _close(self, sequence: OpenSequence, *, in_core: bool) -> None:
        sequence.is_done = True
        self.num_closed += 1
        self._withdraw(sequence, in_core=in_core)

    def _withdraw(self, sequence: OpenSequence, *, in_core: bool) -> None:
        if self.sent.pop(sequence.id, None) is not None:
            load = self._router.loads[sequence.replica]
            del load.sent[sequence.id]
            load.num_suspects -= sequence.is_suspect
            load.count_adapter(sequence, -1)
            load.num_bytes -= sequence.core_bytes
            if in_core:
                load.to_abort.append(sequence.id)

    def _forget(self, collector: OutputCollector, index: int, how: str) -> list[OpenSequence]:
        state = collector.states[index]
        self._log(state, f"{how} after {state.num_generated:,} output tokens")
        states = self._by_request_id[state.request_id]
        sequences = states.pop((collector, index))
        if not states:
            del self._by_request_id[state.request_id]
        return sequences
