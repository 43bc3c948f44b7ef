"""The step loop: take the frontend's messages, keep the workers busy, report what they made."""

import time
from collections import deque
from collections.abc import Iterable
from hashlib import sha256

import msgspec

from samebit.engine_core.bad_words import BadWords
from samebit.engine_core.blocks import hash_root
from samebit.engine_core.constraint_runner import MAX_DRAFTS, ConstraintRunner
from samebit.engine_core.protocol import (
    Abort,
    Add,
    CoreConfig,
    CoreRequest,
    GetStats,
    Link,
    Ready,
    Reply,
    ResetPrefixCache,
    SetAdapters,
    SetVocabulary,
    Shutdown,
    ToCore,
    UpdateWeights,
)
from samebit.engine_core.scheduler import Plan, Scheduler, SchedulerConfig
from samebit.engine_core.sequence import Sequence
from samebit.engine_core.states import max_sequences
from samebit.engine_core.update_buffer import UpdateBuffer
from samebit.executor.interface import Executor
from samebit.workers.protocol import Adapter, CheckpointError, KVPool, WorkerInfo

# The next step waits for masks this long, or for half of the last step's time if that is longer.
_MASK_WAIT_SECONDS = 0.002


def serve(config: CoreConfig, link: Link, executor: Executor) -> None:
    """Sends Ready, and then runs until Shutdown."""
    core = EngineCore(config, link, executor)
    try:
        core.run()
    finally:
        core.close()


def _draft_cost(infos: list[WorkerInfo]) -> float | None:
    """Returns a draft step's time as a share of the model's: that of reading their weights."""
    return infos[0].draft_cost if any(info.draft_weight_bytes for info in infos) else None


def _common_pools(ranks: Iterable[WorkerInfo]) -> tuple[KVPool, ...]:
    """Returns each pool at its smallest size on any rank, as ranks share their block tables."""
    by_pool = zip(*(rank.kv_pools for rank in ranks), strict=True)
    return tuple(min(pools, key=lambda pool: pool.num_blocks) for pools in by_pool)


class EngineCore:
    def __init__(self, config: CoreConfig, link: Link, executor: Executor) -> None:
        self._link = link
        self._executor = executor
        self._info = info = executor.infos[0]
        self._depth = config.pipeline_depth or info.pipeline_depth
        num_states = min(rank.num_states for rank in executor.infos)
        tower = info.model.tower
        self._scheduler = Scheduler(
            SchedulerConfig(
                max_num_seqs=max_sequences(info.max_num_seqs, num_states),
                max_num_batched_tokens=info.max_num_batched_tokens,
                block_size=info.block_size,
                kv_pools=_common_pools(executor.infos),
                num_states=num_states,
                is_encoder=info.model.is_encoder,
                enable_prefix_caching=config.enable_prefix_caching,
                speculation=config.speculation,
                # Roughly the multiply rate over the memory bandwidth, on a CPU and on a GPU.
                step_cost_in_rows=12 if info.cpu_isa else 128,
                # With drafts in flight, a sequence cannot join the step that is queued behind them.
                least_draft_gain=self._depth - 1,
                draft_cost=_draft_cost(executor.infos),
                has_draft_layer=bool(config.worker.draft_layer_tokens),
                num_adapter_slots=config.worker.max_loras,
                cached_image_tokens=0 if isinstance(tower, str) else tower.cached_tokens,
            )
        )
        self._updates = UpdateBuffer(link)
        self._in_flight: deque[Plan] = deque()
        self._constraints = ConstraintRunner(
            info.model.vocab_size, info.max_num_seqs, self._scheduler.adapters
        )
        self._adapters: dict[str, Adapter] = {}  # by digest
        self._step_seconds = 0.0  # 0 if there was nothing to run
        self._tensor_digests: dict[str, str] = {}
        self._set_digests({k: v for rank in executor.infos for k, v in rank.tensor_digests.items()})

    def run(self) -> None:
        self._link.send(self._ready())
        while True:
            for message in self._link.receive(self._idle_timeout()):
                if isinstance(message, Shutdown):
                    return
                self._handle(message)
            if self._constraints.is_busy:
                self._take_masks()
            self._step()

    def close(self) -> None:
        self._constraints.close()

    def _idle_timeout(self) -> float | None:
        if self._in_flight or self._num_open():
            return 0
        self._updates.send()
        return None

    def _num_open(self) -> int:
        return self._scheduler.num_open + self._constraints.num_outside_scheduler

    def _step(self) -> None:
        """Submits the next step. At depth 2 the workers are still running the last one."""
        began = time.monotonic()
        if plan := self._scheduler.schedule():
            self._executor.submit(plan.to_step())
            self._in_flight.append(plan)
        has_run = bool(self._in_flight)
        if has_run and (plan is None or len(self._in_flight) == self._depth):
            self._collect()
        self._step_seconds = time.monotonic() - began if has_run else 0.0

    def _collect(self) -> None:
        plan = self._in_flight.popleft()
        for sequence, update in self._scheduler.confirm(plan, self._executor.collect()):
            if sequence.constraint is not None and update.token_ids:
                drafts = [] if update.finish_reason else sequence.drafts[:MAX_DRAFTS]
                self._constraints.advance(sequence, update, drafts)
                continue
            if update.finish_reason:
                self._constraints.remove(sequence.id)
            self._updates.put(update, sequence.request.urgent)
        self._updates.send_if_due()

    def _take_masks(self) -> None:
        patience = max(_MASK_WAIT_SECONDS, self._step_seconds / 2)
        for sequence, update in self._constraints.collect(patience, idle=not self._step_seconds):
            if update is None:
                self._scheduler.add(sequence)
                continue
            if update.finish_reason:
                self._scheduler.remove(sequence.id)
            self._updates.put(update, sequence.request.urgent)
        self._updates.send_if_due()

    def _handle(self, message: ToCore) -> None:
        match message:
            case Add(requests):
                for request in requests:
                    self._add(request)
            case Abort(ids):
                for sequence_id in ids:
                    self._scheduler.remove(sequence_id)
                    self._constraints.remove(sequence_id)
            case SetVocabulary():
                self._constraints.set_vocabulary(message)
            case SetAdapters(added, dropped):
                self._adapters |= {adapter.digest: adapter for adapter in added}
                for digest in dropped:
                    del self._adapters[digest]
            case GetStats(call_id):
                self._reply(call_id)
            case ResetPrefixCache(call_id):
                self._scheduler.forget_cached()
                self._reply(call_id)
            case UpdateWeights(call_id, folder):
                self._reply(call_id, self._update_weights(folder))

    def _add(self, request: CoreRequest) -> None:
        root_hash = hash_root(self._model_digest, request.cache_salt, request.adapter)
        adapter = None if request.adapter is None else self._adapters[request.adapter]
        size, lookahead = self._info.block_size, int(self._scheduler.config.has_draft_layer)
        sequences = [
            Sequence(request, c, root_hash, size, adapter, lookahead) for c in request.choices
        ]
        if request.bad_words:
            bad_words = BadWords(request.bad_words, self._info.model.vocab_size)
            for sequence in sequences:
                sequence.bad_words = bad_words
        if request.grammar is not None:
            self._constraints.add(request.grammar, sequences)
            return
        for sequence in sequences:
            self._scheduler.add(sequence)

    def _update_weights(self, folder: str) -> str | None:
        """Returns the reason if the update was refused."""
        if self._num_open():
            return "weights cannot be updated while requests are open"
        while self._in_flight:
            self._collect()
        try:
            self._set_digests(self._executor.update_weights(folder))
        except CheckpointError as error:
            return str(error)
        self._scheduler.forget_cached()
        return None

    def _set_digests(self, changed: dict[str, str]) -> None:
        self._tensor_digests |= changed
        parts = self._info.settings_digest, sorted(self._tensor_digests.items())
        self._model_digest = sha256(msgspec.json.encode(parts)).hexdigest()

    def _reply(self, call_id: int, error: str | None = None) -> None:
        self._updates.send()
        stats = self._scheduler.stats()
        stats.waiting += self._constraints.num_outside_scheduler
        self._link.send(Reply(call_id, stats, self._model_digest, error))

    def _ready(self) -> Ready:
        info, config = self._info, self._scheduler.config
        return Ready(
            model=info.model,
            model_digest=self._model_digest,
            kv_capacity=self._scheduler.kv_cache.max_sequence_length() or info.model.max_model_len,
            num_blocks=config.kv_pools[0].num_blocks if config.kv_pools else None,
            max_num_seqs=config.max_num_seqs,
            cpu_isa=info.cpu_isa,
            weight_bytes=[rank.weight_bytes for rank in self._executor.infos],
        )
