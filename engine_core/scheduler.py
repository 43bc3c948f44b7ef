"""Decides what each step computes, and turns its result into updates for the frontend.

There are no prefill and decode phases: a step gives each request some of its uncomputed positions.
No decision here can change a result, only how soon it comes.
"""

import heapq
import time
from dataclasses import dataclass, field
from itertools import islice

from msgspec.structs import replace

from samebit.engine_core.adapter_slots import AdapterSlots
from samebit.engine_core.drafts import ClaimDrafter, Drafter, ModelDrafter, NgramDrafter
from samebit.engine_core.kv_cache import Allocation, BlockWrites, KVCache
from samebit.engine_core.priorities import PriorityQueue
from samebit.engine_core.protocol import CoreStats, Speculation, Update
from samebit.engine_core.sequence import Sequence
from samebit.engine_core.states import StatePool
from samebit.engine_core.tiles import TileCache
from samebit.workers.protocol import Adapter, Admit, Extras, KVPool, Step, StepResult, TowerWork

# A step admits no more once it carries this many token ids, as each rank decodes its own copy.
_MAX_ADMITTED_IDS = 1 << 20


@dataclass(frozen=True, kw_only=True)
class SchedulerConfig:
    max_num_seqs: int
    max_num_batched_tokens: int
    block_size: int
    kv_pools: tuple[KVPool, ...]
    num_states: int = 0
    is_encoder: bool = False
    enable_prefix_caching: bool = True
    speculation: Speculation | None = None
    # The fixed cost of a step (reading the weights) as a number of rows. It prices a draft.
    step_cost_in_rows: int = 12
    least_draft_gain: float = 0.0  # the tokens that a sequence forgoes by drafting at all
    draft_cost: float | None = None  # a step of the draft model, if any, as a share of a step
    has_draft_layer: bool = False
    num_adapter_slots: int = 0
    cached_image_tokens: int = 0


@dataclass(slots=True)
class Chunk:
    """One sequence's part of a step."""

    sequence: Sequence
    allocation: Allocation
    start: int
    count: int = 0
    is_last: bool = False  # it reaches the newest token
    num_samples: int = 0
    drafts: list[int] = field(default_factory=list)
    mask: bytes | None = None


@dataclass(slots=True)
class Plan:
    """A step while it is being put together, and then until its result is in."""

    step_id: int
    budget: int  # rows still to give out
    chunks: dict[Sequence, Chunk] = field(default_factory=dict)
    admits: list[Admit] = field(default_factory=list)
    num_admitted_ids: int = 0
    block_writes: BlockWrites = field(default_factory=list)
    deferred: set[Sequence] = field(default_factory=set)  # for another's snapshot, or for the tower
    state_reads: list[int] = field(default_factory=list)
    state_writes: list[tuple[int, int, int]] = field(default_factory=list)
    adapter_writes: dict[int, Adapter] = field(default_factory=dict)
    dropped_tiles: list[bytes] = field(default_factory=list)
    tower_work: list[TowerWork] = field(default_factory=list)

    def to_step(self) -> Step:
        chunks = self.chunks.values()
        return Step(
            step_id=self.step_id,
            admits=self.admits,
            block_writes=self.block_writes,
            slots=[chunk.allocation.slot for chunk in chunks],
            starts=[chunk.start for chunk in chunks],
            counts=[chunk.count for chunk in chunks],
            num_samples=[chunk.num_samples for chunk in chunks],
            drafts={i: chunk.drafts for i, chunk in enumerate(chunks) if chunk.drafts},
            masks={i: chunk.mask for i, chunk in enumerate(chunks) if chunk.mask},
            state_reads=self.state_reads,
            state_writes=self.state_writes,
            adapter_writes=self.adapter_writes,
            dropped_tiles=self.dropped_tiles,
            tower_work=self.tower_work,
        )


class Scheduler:
    def __init__(self, config: SchedulerConfig) -> None:
        self.config = config
        self.kv_cache = KVCache(config.kv_pools, config.block_size, config.num_states)
        # A window's blocks would be freed a step later, which the smallest pool cannot wait for.
        assert not (config.has_draft_layer and self.kv_cache.has_window), "no family has both"
        self._uses_cache = config.enable_prefix_caching and not config.is_encoder
        self._waiting = PriorityQueue()
        self._awaiting_adapter: set[int] = set()  # ids that have left `_waiting` for a slot
        self._running = PriorityQueue()  # each has an allocation
        self._free_slots = list(range(config.max_num_seqs))  # a heap
        self.adapters = AdapterSlots(config.num_adapter_slots)
        self._tiles = TileCache(config.cached_image_tokens, config.max_num_batched_tokens)
        self._stats = CoreStats(kv_blocks_total=self.kv_cache.num_blocks)

    @property
    def num_open(self) -> int:
        return len(self._waiting) + len(self._awaiting_adapter) + len(self._running)

    def stats(self) -> CoreStats:
        return replace(
            self._stats,
            running=len(self._running),
            waiting=self.num_open - len(self._running),
            kv_blocks_free=self.kv_cache.num_free,
            image_tiles=self._tiles.num_computed,
        )

    def forget_cached(self) -> None:
        self.kv_cache.forget_cached()
        self._tiles.forget_idle()

    def add(self, sequence: Sequence) -> None:
        self._waiting.add(sequence)
        self.adapters.note_arrival(sequence)

    def remove(self, sequence_id: int) -> None:
        self._waiting.pop(sequence_id)
        self._awaiting_adapter.discard(sequence_id)
        self._stop_running(sequence_id)
        self.adapters.release(sequence_id)

    def schedule(self) -> Plan | None:
        """Returns the next step, or None if nothing can run until a step in flight is confirmed."""
        plan = Plan(self._stats.steps, self.config.max_num_batched_tokens)
        if self.kv_cache.has_window:
            # Before anything is granted, so that no block changes hands in a step that reads it.
            for sequence in self._running:
                allocation = sequence.allocation
                assert allocation
                self.kv_cache.release_behind(allocation, sequence.num_final(allocation))
        if not self._uses_cache:
            self._tiles.forget_idle()
        has_room = self._advance_each_by_one(plan)
        unfinished = [chunk for chunk in plan.chunks.values() if not chunk.is_last]
        if has_room and unfinished:
            # Short prompts may pass a long one, on at most half of the budget.
            self._admit(plan, keep=plan.budget // 2, whole_only=True)
        for chunk in unfinished:
            self._grant(plan, chunk.sequence, chunk.allocation, plan.budget)
        if has_room:
            self._admit(plan, keep=0, whole_only=self.config.is_encoder)
        if not (plan.chunks or plan.admits or self._tiles.work):
            return None
        plan.dropped_tiles, plan.tower_work = self._tiles.end_step()
        for chunk in plan.chunks.values():
            if chunk.is_last and chunk.sequence.num_tokens_left:
                self._add_samples(plan, chunk)
        if self.kv_cache.states:
            _route_states(plan, self.kv_cache.states)
        self._stats.steps += 1
        return plan

    def confirm(self, plan: Plan, result: StepResult) -> list[tuple[Sequence, Update]]:
        updates = []
        for index, (sequence, chunk) in enumerate(plan.chunks.items()):
            if sequence.allocation is not chunk.allocation:
                continue  # ended or preempted since; a recompute will give the same bits
            update = Update(sequence.id, [], sequence.num_cached_tokens or 0)
            if index in result.errors:
                update.finish_reason, update.error = "error", result.errors[index]
            else:
                self._accept(chunk, result.token_ids[index], result.extras.get(index), update)
            if update.finish_reason:
                self.remove(update.id)
            if update.token_ids or update.extras or update.finish_reason:
                update.scheduled_time, sequence.scheduled_time = sequence.scheduled_time, None
                updates.append((sequence, update))
        return updates

    def _advance_each_by_one(self, plan: Plan) -> bool:
        """Gives every running request a position first, so that no stream waits for a prefill.

        One that is at an image whose tokens see each other gets all of those.
        Returns False if that took a preemption. The last goes, so the first always finishes.
        """
        has_room = True
        for sequence in list(self._running):
            allocation = sequence.allocation
            if allocation is None or not plan.budget or not sequence.num_unscheduled(allocation):
                continue
            position = allocation.num_scheduled
            count = sequence.run_at(position).stop - position if sequence.tiles else 1
            if count > plan.budget:
                continue
            while sequence.allocation and count > self.kv_cache.reserve(
                allocation, count, plan.block_writes
            ):
                self._preempt(self._running.last())
                has_room = False
            if sequence.allocation:
                self._grant(plan, sequence, allocation, count)
        return has_room

    def _preempt(self, sequence: Sequence) -> None:
        self._stop_running(sequence.id)
        self._put_first(sequence)
        self._stats.preemptions += 1

    def _stop_running(self, sequence_id: int) -> None:
        """Frees its blocks. A step in flight may still use them, as steps run in order."""
        if (sequence := self._running.pop(sequence_id)) and (allocation := sequence.allocation):
            sequence.allocation = None
            self.kv_cache.release(allocation)
            self._tiles.release(sequence_id)
            heapq.heappush(self._free_slots, allocation.slot)

    def _put_first(self, sequence: Sequence) -> None:
        self._awaiting_adapter.discard(sequence.id)
        self._waiting.add(sequence, first=True)

    def _admit(self, plan: Plan, keep: int, whole_only: bool) -> None:
        """Admit in the queue's order. No request passes one that does not fit, so none starves."""
        size = self.config.block_size
        while self._waiting and len(self._free_slots) > len(plan.deferred) and plan.budget > keep:
            # One that was preempted while its mask is being computed keeps its place.
            ready = (s for s in self._waiting if not (s.awaits_mask or s in plan.deferred))
            sequence = next(ready, None)
            if sequence is None or plan.num_admitted_ids >= _MAX_ADMITTED_IDS:
                return
            if not self.adapters.claim(sequence, self._put_first):
                self._waiting.pop(sequence.id)
                self._awaiting_adapter.add(sequence.id)
                continue
            num_tokens = len(sequence.token_ids)
            num_skippable = sequence.num_skippable() // size if self._uses_cache else 0
            num_hits, hits = self.kv_cache.find_prefix(sequence.block_hash, num_skippable)
            num_in_kv = num_hits
            if states := self.kv_cache.states:
                num_hits, hits = self.kv_cache.find_snapshot(sequence.block_hash, num_in_kv)
                if states.is_planned(sequence.block_hash, num_hits, num_in_kv):
                    plan.deferred.add(sequence)
                    continue
            if sequence.tiles and self._tiles.would_wait(sequence, num_hits * size):
                plan.deferred.add(sequence)
                continue
            if whole_only and num_tokens - num_hits * size > plan.budget - keep:
                return
            allocation = Allocation(self._free_slots[0], hits, num_hits * size, num_hits)
            if not self.kv_cache.admit(
                allocation, sequence.block_hash, num_tokens, plan.block_writes
            ):
                return
            heapq.heappop(self._free_slots)
            self._start(plan, sequence, allocation)
            if states and self._uses_cache and not sequence.request.pooling:
                self._plan_snapshots(plan, sequence, states, num_in_kv * size)
            self._grant(plan, sequence, allocation, plan.budget - keep)

    def _start(self, plan: Plan, sequence: Sequence, allocation: Allocation) -> None:
        self._waiting.pop(sequence.id)
        self._running.add(sequence)
        sequence.allocation = allocation
        adapter_slot = self.adapters.slot_of(sequence, plan.adapter_writes)
        plan.admits.append(sequence.admit(allocation.slot, adapter_slot))
        plan.num_admitted_ids += sequence.request.num_ids
        if sequence.num_cached_tokens is None:
            sequence.num_cached_tokens = min(allocation.num_scheduled, sequence.num_prompt_tokens)
            sequence.scheduled_time = time.monotonic()
            sequence.drafter = self._drafter_for(sequence)
            self._propose(sequence)
            self._stats.prefix_query_tokens += sequence.num_prompt_tokens
            self._stats.prefix_hit_tokens += sequence.num_cached_tokens
        if self.config.has_draft_layer and isinstance(sequence.drafter, ModelDrafter):
            sequence.drafts = []  # the layer goes on from a state that its slot has sampled from

    def _plan_snapshots(
        self, plan: Plan, sequence: Sequence, states: StatePool, num_seen_before: int
    ) -> None:
        """Asks for snapshots also where its tokens fork from an earlier or the next sequence's."""
        allocation = sequence.allocation
        assert allocation and allocation.states
        following = islice((s for s in self._waiting if s not in plan.deferred), 1)
        forks = [num_seen_before, *map(sequence.num_shared, following)]
        states.plan_snapshots(
            allocation.states, allocation.num_scheduled, sequence.num_prompt_tokens, forks
        )

    def _drafter_for(self, sequence: Sequence) -> Drafter | None:
        if (claim := sequence.choice.expected_token_ids) is not None:
            return ClaimDrafter(claim, sequence.num_output_tokens)
        settings, cost = self.config.speculation, self.config.draft_cost
        if settings is None or sequence.num_tokens_left <= 1:
            return None
        # Masks follow from the drafts, so the core has to know those beforehand.
        if cost is None or sequence.has_masks:
            return NgramDrafter(settings, sequence.token_ids, self.config.least_draft_gain)
        return ModelDrafter(settings, cost)

    def _propose(self, sequence: Sequence) -> None:
        """Gives a sequence the drafts that are likely enough to pay for their rows."""
        if sequence.drafter is None:
            return
        # A draft adds one row's time to the step, and a token if it is right. That pays when its
        # chance is above the tokens that a row's time brings anyway.
        break_even = len(self._running) / (len(self._running) + self.config.step_cost_in_rows)
        limit = min(self.config.max_num_batched_tokens, sequence.num_tokens_left) - 1
        sequence.drafts = sequence.drafter.propose(limit, break_even)

    def _grant(self, plan: Plan, sequence: Sequence, allocation: Allocation, limit: int) -> None:
        position = allocation.num_scheduled
        chunk = plan.chunks.get(sequence) or Chunk(sequence, allocation, position)
        wanted = sequence.num_unscheduled(allocation)
        limit = min(wanted, limit, sequence.max_step_rows - chunk.count)
        if sequence.tiles:
            stop = self._tiles.reach(sequence, chunk.start, position + limit)
            limit = sequence.run_at(self.kv_cache.room(allocation, stop)).start - position
            if limit <= 0:
                return
        plan.chunks[sequence] = chunk
        count = self.kv_cache.reserve(allocation, limit, plan.block_writes)
        chunk.count += count
        chunk.is_last = count == wanted
        allocation.num_scheduled += count
        plan.budget -= count
        self._publish(sequence, allocation)

    def _publish(self, sequence: Sequence, allocation: Allocation) -> None:
        """Offers the cache each block whose tokens are confirmed and whose positions are scheduled.

        Every layer writes all of a step's keys and values before it reads any, so requests that
        arrive together share their prefix within one step.
        """
        end = sequence.num_final(allocation) // self.config.block_size
        if end > allocation.num_published and self._uses_cache:
            self.kv_cache.publish(allocation, sequence.block_hash, end)

    def _add_samples(self, plan: Plan, chunk: Chunk) -> None:
        """Samples from the chunk's last row, and from drafts if rows and blocks are to spare."""
        sequence, allocation = chunk.sequence, chunk.allocation
        limit = 0
        if sequence.drafts:
            stop = self.kv_cache.room(allocation, allocation.num_scheduled + plan.budget)
            limit = stop - allocation.num_scheduled
        if sequence.constraint is not None:
            chunk.drafts, chunk.mask = sequence.constraint.masks(limit)
        else:
            chunk.drafts = sequence.drafts[:limit]
        chunk.mask = sequence.without_bad_words(chunk.mask, chunk.drafts)
        if num_drafts := len(chunk.drafts):
            self.kv_cache.reserve(allocation, num_drafts, plan.block_writes)
            allocation.num_scheduled += num_drafts
            chunk.count += num_drafts
            plan.budget -= num_drafts
        chunk.num_samples = 1 + num_drafts
        allocation.num_in_flight += chunk.num_samples

    def _accept(
        self, chunk: Chunk, token_ids: list[int], extras: Extras | None, update: Update
    ) -> None:
        sequence, allocation = chunk.sequence, chunk.allocation
        if extras is not None:
            update.extras = extras
            sequence.prompt_from += extras.num_prompt_rows
        if not chunk.num_samples:
            update.finish_reason = "length" if chunk.is_last else None
            return
        allocation.num_in_flight -= chunk.num_samples
        allocation.num_scheduled -= chunk.num_samples - len(token_ids)  # the rejected drafts
        update.token_ids, update.finish_reason = sequence.extend(token_ids)
        if (states := self.kv_cache.states) and allocation.states:
            allocation.num_scheduled = states.rewind(allocation.states, allocation.num_scheduled)
            states.publish_and_trim(allocation.states, sequence.num_final(allocation))
        self._publish(sequence, allocation)
        if sequence.choice.expected_token_ids is None:
            self._stats.draft_tokens += len(chunk.drafts)
            self._stats.draft_tokens_accepted += len(update.token_ids) - 1
        if sequence.drafter is not None and not update.finish_reason:
            sequence.drafter.observe(token_ids, len(chunk.drafts))
            self._propose(sequence)


def _route_states(plan: Plan, states: StatePool) -> None:
    held = [(chunk, own) for chunk in plan.chunks.values() if (own := chunk.allocation.states)]
    for entry, (chunk, own) in enumerate(held):
        read, writes = states.route(own, chunk.start, chunk.start + chunk.count, len(chunk.drafts))
        plan.state_reads.append(read)
        plan.state_writes += [(entry, *write) for write in writes.items()]
    for chunk, own in held:
        states.publish_and_trim(own, chunk.sequence.num_final(chunk.allocation))
