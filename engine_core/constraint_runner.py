"""Compiles grammars and computes masks on other threads, where llguidance works without the GIL.

Each request has a queue, which one thread at a time works on, so a slow mask delays only its own
request. Clocks here decide who waits for whom, and never a result.
"""

import heapq
import threading
import time
from collections import Counter, OrderedDict
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from queue import Empty, SimpleQueue
from typing import TYPE_CHECKING
from weakref import WeakValueDictionary

from samebit.engine_core.adapter_slots import AdapterSlots
from samebit.engine_core.constraint import Constraint
from samebit.engine_core.grammar import GrammarError, GrammarMatcher, Matcher, load_tokenizer
from samebit.engine_core.mask_threads import SLOW_SECONDS, MaskThreads
from samebit.engine_core.protocol import Grammar, SetVocabulary, Update
from samebit.engine_core.reasoning import BudgetMatcher, ReasoningMatcher, Spellings
from samebit.engine_core.sequence import Sequence
from samebit.executor.failures import describe_error

if TYPE_CHECKING:
    from llguidance import LLTokenizer

MAX_DRAFTS = 64  # masks that a sequence holds ahead of its output
# A matcher's memory grows with its grammar, so this bounds the copies of one that exist at a time.
_MAX_LIVE_GRAMMAR_CHARS = 8_000_000
# Many prompts may share a slow grammar. If all built at once, the core's thread would starve.
_MAX_BUILDS_OF_A_GRAMMAR = 4

_Spellings = dict[bool, Spellings]  # by whether special tokens are spelled by name


@dataclass(eq=False)
class _Job:
    """Takes a sequence's constraint past an update's tokens. Without an update, it builds one."""

    sequence: Sequence
    queue: "_RequestQueue"
    update: Update | None = None
    drafts: list[int] = field(default_factory=list)

    def __lt__(self, other: "_Job") -> bool:
        """Orders the oldest choice first, so that few of a request's matchers grow at once."""
        return self.sequence.id < other.sequence.id


@dataclass(eq=False)
class _RequestQueue:
    grammar: Grammar
    builds: threading.Semaphore  # shared by the requests that have this grammar
    unstarted: OrderedDict[int, Sequence]  # but for those that wait for their adapter's slot
    live: set[int] = field(default_factory=set)  # choices that have a matcher
    jobs: list[_Job] = field(default_factory=list)  # a heap
    has_thread: bool = False
    job_seconds: float = 0.0  # the CPU time of its last mask


class ConstraintRunner:
    """Keeps each constrained sequence's masks up to date. Only the core's thread calls it."""

    def __init__(self, vocab_size: int, max_num_seqs: int, adapters: AdapterSlots) -> None:
        self._vocab_size = vocab_size
        self._max_num_seqs = max_num_seqs
        self._adapters = adapters
        self._threads = MaskThreads()
        self._loader = ThreadPoolExecutor(1, thread_name_prefix="samebit-grammar")
        self._vocabulary: Future[tuple[LLTokenizer, _Spellings]] | None = None
        self._queues: dict[int, _RequestQueue] = {}  # by sequence, for each that is open
        self._with_unstarted: OrderedDict[_RequestQueue, None] = OrderedDict()
        self._may_start = False
        self._num_live = 0
        self._num_live_by_grammar: Counter[int] = Counter()  # by hash
        self._builds = WeakValueDictionary[int, threading.Semaphore]()  # likewise
        self._outside_scheduler: set[int] = set()
        self._num_jobs = 0
        self._new_jobs: list[_Job] = []  # since the last `collect`
        self._done: SimpleQueue[_Job] = SimpleQueue()
        self._lock = threading.Lock()  # for each queue's `jobs` and `has_thread`

    @property
    def is_busy(self) -> bool:
        return bool(self._num_jobs or self._with_unstarted)

    @property
    def num_outside_scheduler(self) -> int:
        """Sequences whose constraint is not built yet, or whose last tokens are being checked."""
        return len(self._outside_scheduler)

    def set_vocabulary(self, vocabulary: SetVocabulary) -> None:
        def load() -> tuple["LLTokenizer", _Spellings]:
            tokenizer = load_tokenizer(vocabulary)
            return tokenizer, {b: Spellings(tokenizer, by_name=b) for b in (False, True)}

        self._vocabulary = self._loader.submit(load)

    def add(self, grammar: Grammar, sequences: list[Sequence]) -> None:
        """Takes one request's choices. `collect` returns each when it has its first mask."""
        unshared = threading.Semaphore(_MAX_BUILDS_OF_A_GRAMMAR)
        builds = self._builds.setdefault(hash(grammar), unshared)
        queue = _RequestQueue(grammar, builds, OrderedDict((s.id, s) for s in sequences))
        self._queues |= dict.fromkeys(queue.unstarted, queue)
        self._outside_scheduler.update(queue.unstarted)
        self._with_unstarted[queue] = None
        self._adapters.note_arrival(sequences[-1])
        self._may_start = True

    def advance(self, sequence: Sequence, update: Update, drafts: list[int]) -> None:
        """Starts on the next mask, and holds the update back until its tokens' masks succeed."""
        sequence.awaits_mask = True
        if update.finish_reason:
            self._outside_scheduler.add(sequence.id)
        self._submit(_Job(sequence, self._queues[sequence.id], update, drafts))

    def remove(self, sequence_id: int) -> None:
        if (queue := self._queues.pop(sequence_id, None)) is None:
            return
        self._outside_scheduler.discard(sequence_id)
        if sequence_id in queue.live:
            queue.live.remove(sequence_id)
            self._count_live(queue, -1)
            self._may_start = True
        elif queue.unstarted.pop(sequence_id, None) and not queue.unstarted:
            del self._with_unstarted[queue]

    def collect(self, patience: float, *, idle: bool) -> list[tuple[Sequence, Update | None]]:
        """Returns the updates that may be sent, and with None, the sequences that may start.

        It waits up to `patience` seconds: for new masks that should be quick, so that a batch stays
        together, and for anything at all if the core is `idle`.
        """
        self._start_some()
        self._threads.relieve_stuck()
        deadline = time.monotonic() + patience
        awaited = {job for job in self._new_jobs if job.update and job.queue.job_seconds < patience}
        self._new_jobs.clear()
        results: list[tuple[Sequence, Update | None]] = []
        while self._num_jobs:
            waits = bool(awaited) or (idle and not results)
            try:
                job = self._done.get(waits, max(deadline - time.monotonic(), 0))
            except Empty:
                break
            self._num_jobs -= 1
            awaited.discard(job)
            if job.sequence.id in self._queues:
                job.sequence.awaits_mask = False
                self._outside_scheduler.discard(job.sequence.id)
                if job.update is not None and job.update.finish_reason:
                    self.remove(job.sequence.id)
                results.append((job.sequence, job.update))
        return results

    def close(self) -> None:
        self._queues.clear()
        self._threads.close()
        self._loader.shutdown()

    def _start_some(self) -> None:
        """Builds the matchers that are needed soon, and leaves room for other requests'."""
        if not self._may_start:
            return
        self._may_start, started = False, []
        for queue in self._with_unstarted:
            if self._num_live >= 2 * self._max_num_seqs:
                break
            copies = max(_MAX_LIVE_GRAMMAR_CHARS // (len(queue.grammar.source) or 1), 1)
            while (
                queue.unstarted
                and len(queue.live) < max(self._max_num_seqs // 2, 1)
                and self._num_live_by_grammar[hash(queue.grammar)] < copies
            ):
                sequence = queue.unstarted.popitem(last=False)[1]
                if self._adapters.claim(sequence, self._put_first):
                    queue.live.add(sequence.id)
                    self._count_live(queue, 1)
                    self._submit(_Job(sequence, queue))
            if not queue.unstarted:
                started.append(queue)
        for queue in started:
            del self._with_unstarted[queue]

    def _put_first(self, sequence: Sequence) -> None:
        queue = self._queues[sequence.id]
        queue.unstarted[sequence.id], self._with_unstarted[queue] = sequence, None
        queue.unstarted.move_to_end(sequence.id, last=False)
        self._with_unstarted.move_to_end(queue, last=False)
        self._may_start = True

    def _count_live(self, queue: _RequestQueue, change: int) -> None:
        key = hash(queue.grammar)
        self._num_live += change
        self._num_live_by_grammar[key] += change
        if not self._num_live_by_grammar[key]:
            del self._num_live_by_grammar[key]

    def _submit(self, job: _Job) -> None:
        self._num_jobs += 1
        self._new_jobs.append(job)
        with self._lock:
            heapq.heappush(job.queue.jobs, job)
            if job.queue.has_thread:
                return
            job.queue.has_thread = True
        self._ask_for_thread(job.queue)

    def _ask_for_thread(self, queue: _RequestQueue) -> None:
        is_slow = queue.job_seconds > SLOW_SECONDS
        self._threads.submit(partial(self._run_next, queue), is_slow=is_slow)

    # On the threads.

    def _run_next(self, queue: _RequestQueue) -> None:
        """Runs one job, and then puts the queue behind any that wait for a thread."""
        with self._lock:
            job = heapq.heappop(queue.jobs)
        try:
            if job.update is None:
                with queue.builds:
                    self._build(job.sequence, queue.grammar)
            else:
                began = time.thread_time()
                self._advance(job.sequence, job.update, job.drafts)
                queue.job_seconds = time.thread_time() - began
        except BaseException as error:  # a panic in Rust is no Exception
            job.update = job.update or Update(job.sequence.id, [])
            job.update.finish_reason = "error"
            job.update.error = str(error) if type(error) is GrammarError else describe_error(error)
        with self._lock:
            has_more = queue.has_thread = bool(queue.jobs)
        self._done.put(job)
        if has_more:
            self._ask_for_thread(queue)

    def _build(self, sequence: Sequence, grammar: Grammar) -> None:
        assert self._vocabulary is not None, "SetVocabulary must come before a grammar"
        if sequence.id not in self._queues:
            return
        tokenizer, spellings = self._vocabulary.result()
        compile_matcher = partial(_compile, tokenizer, spellings, grammar)
        eos = tokenizer.eos_tokens if grammar.source else ()  # a budget alone follows ignore_eos
        sequence.constraint = Constraint(compile_matcher, self._vocab_size, eos)
        for token in sequence.choice.token_ids:
            if sequence.id in self._queues:
                sequence.constraint.advance(token)

    def _advance(self, sequence: Sequence, update: Update, drafts: list[int]) -> None:
        """Feeds the update's tokens. If a mask fails, the update keeps only those before it."""
        assert sequence.constraint is not None
        tokens, update.token_ids = update.token_ids, []
        for token in tokens:
            update.token_ids.append(token)
            is_last = update.finish_reason and len(update.token_ids) == len(tokens)
            if is_last or sequence.id not in self._queues:
                return
            sequence.constraint.advance(token)
        sequence.constraint.draft(drafts)


def _compile(tokenizer: "LLTokenizer", spellings: _Spellings, grammar: Grammar) -> Matcher:
    matcher: Matcher | None = None
    if grammar.source:
        matcher = answer = GrammarMatcher.compile(tokenizer, grammar.source)
        if grammar.reasoning_end is not None:
            markers = grammar.reasoning_start, grammar.reasoning_end
            in_thought = spellings[grammar.spelled_end]
            matcher = ReasoningMatcher(answer, spellings[False], in_thought, *markers)
    if grammar.budget is not None:
        matcher = BudgetMatcher(matcher, spellings[True], grammar.budget)
    assert matcher is not None
    return matcher
