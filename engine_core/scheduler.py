"""Decides what each step computes, and turns its result into news for the frontend.

There are no prefill and decode phases: a step gives each request some of its uncomputed positions.
No decision here can change a result, only how soon it comes.
"""

import heapq
from collections import OrderedDict
from dataclasses import dataclass, field

from msgspec.structs import replace

from samebit.engine_core.blocks import BlockPool
from samebit.engine_core.constraints import GrammarError
from samebit.engine_core.drafts import ClaimDrafter, Drafter, NgramDrafter
from samebit.engine_core.protocol import CoreStats, Speculation, Update
from samebit.engine_core.sequence import Seat, Sequence
from samebit.workers.protocol import Admit, Extras, Step, StepResult


@dataclass(frozen=True, kw_only=True)
class SchedulerConfig:
    max_num_seqs: int
    max_num_batched_tokens: int
    block_size: int
    num_blocks: int
    is_encoder: bool = False
    enable_prefix_caching: bool = True
    speculation: Speculation | None = None
    # The fixed cost of a step (reading the weights) as a number of rows. It prices a draft.
    step_cost_in_rows: int = 12


@dataclass(slots=True)
class Chunk:
    """One sequence's part of a step."""

    sequence: Sequence
    seat: Seat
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
    block_writes: list[tuple[int, int, int, int]] = field(default_factory=list)

    def to_step(self) -> Step:
        chunks = self.chunks.values()
        return Step(
            step_id=self.step_id,
            admits=self.admits,
            block_writes=self.block_writes,
            slots=[chunk.seat.slot for chunk in chunks],
            starts=[chunk.start for chunk in chunks],
            counts=[chunk.count for chunk in chunks],
            num_samples=[chunk.num_samples for chunk in chunks],
            drafts={i: chunk.drafts for i, chunk in enumerate(chunks) if chunk.drafts},
            masks={i: chunk.mask for i, chunk in enumerate(chunks) if chunk.mask},
        )


class Scheduler:
    def __init__(self, config: SchedulerConfig) -> None:
        self.config = config
        self.pool = BlockPool(config.num_blocks)
        self._uses_cache = config.enable_prefix_caching and not config.is_encoder
        self._waiting: OrderedDict[int, Sequence] = OrderedDict()
        self._running: dict[int, tuple[Sequence, Seat]] = {}  # oldest first
        self._free_slots = list(range(config.max_num_seqs))  # a heap
        self._stats = CoreStats(kv_blocks_total=config.num_blocks)

    @property
    def num_open(self) -> int:
        return len(self._waiting) + len(self._running)

    def stats(self) -> CoreStats:
        return replace(
            self._stats,
            running=len(self._running),
            waiting=len(self._waiting),
            kv_blocks_free=self.pool.num_free,
        )

    def add(self, sequence: Sequence) -> None:
        self._waiting[sequence.request.id] = sequence

    def remove(self, request_id: int) -> None:
        """A step in flight may still use the freed blocks: steps run in order, so that is safe."""
        self._waiting.pop(request_id, None)
        if request_id in self._running:
            sequence, seat = self._running.pop(request_id)
            sequence.seat = None
            self.pool.release(seat.blocks)
            heapq.heappush(self._free_slots, seat.slot)

    def schedule(self) -> Plan | None:
        """The next step, or None if nothing can run until a step in flight is confirmed."""
        plan = Plan(self._stats.steps, self.config.max_num_batched_tokens)
        has_room = self._advance_each_by_one(plan)
        unfinished = [chunk for chunk in plan.chunks.values() if not chunk.is_last]
        if has_room and unfinished:
            # Short prompts may pass a long one, on at most half of the budget.
            self._admit(plan, keep=plan.budget // 2, whole_only=True)
        for chunk in unfinished:
            self._grant(plan, chunk.sequence, chunk.seat, plan.budget)
        if has_room:
            self._admit(plan, keep=0, whole_only=self.config.is_encoder)
        if not plan.chunks:
            return None
        for chunk in plan.chunks.values():
            if chunk.is_last and chunk.sequence.num_tokens_left:
                self._add_samples(plan, chunk)
        self._stats.steps += 1
        return plan

    def confirm(self, plan: Plan, result: StepResult) -> list[tuple[Sequence, Update]]:
        updates = []
        for index, (sequence, chunk) in enumerate(plan.chunks.items()):
            if sequence.seat is not chunk.seat:
                continue  # ended or preempted since; a recompute will give the same bits
            update = Update(sequence.request.id, [], sequence.num_cached_tokens or 0)
            if index in result.errors:
                update.finish_reason, update.error = "error", result.errors[index]
            else:
                self._accept(chunk, result.token_ids[index], result.extras.get(index), update)
            if update.finish_reason:
                self.remove(update.id)
            if update.token_ids or update.extras or update.finish_reason:
                updates.append((sequence, update))
        return updates

    def _advance_each_by_one(self, plan: Plan) -> bool:
        """Give every running request a position first, so that no stream waits for a prefill.

        Returns False if that took a preemption. The youngest goes, so the oldest always finishes.
        """
        has_room = True
        for sequence, seat in list(self._running.values()):
            if sequence.seat is None or not plan.budget or not sequence.num_unscheduled(seat):
                continue
            while sequence.seat and not self._reserve(plan, seat, seat.num_scheduled + 1):
                self._preempt(next(reversed(self._running.values()))[0])
                has_room = False
            if sequence.seat:
                self._grant(plan, sequence, seat, 1)
        return has_room

    def _preempt(self, sequence: Sequence) -> None:
        self.remove(sequence.request.id)
        self.add(sequence)
        self._waiting.move_to_end(sequence.request.id, last=False)
        self._stats.preemptions += 1

    def _admit(self, plan: Plan, keep: int, whole_only: bool) -> None:
        """Seat requests in order of arrival. None passes one that does not fit, so none starves."""
        size = self.config.block_size
        while self._waiting and self._free_slots and plan.budget > keep:
            sequence = next(iter(self._waiting.values()))
            num_tokens = len(sequence.token_ids)
            num_skippable = sequence.num_skippable() // size if self._uses_cache else 0
            hits = self.pool.find_prefix(sequence.block_hash(i, size) for i in range(num_skippable))
            if whole_only and num_tokens - len(hits) * size > plan.budget - keep:
                return
            # Blocks for the whole prompt, as a prefill that ran out halfway would be wasted.
            num_blocks = 0 if self.config.is_encoder else -(-num_tokens // size)
            if (blocks := self.pool.take(hits, num_blocks - len(hits))) is None:
                return
            seat = Seat(heapq.heappop(self._free_slots), blocks, len(hits) * size, len(hits))
            self._seat(plan, sequence, seat)
            self._grant(plan, sequence, seat, plan.budget - keep)

    def _seat(self, plan: Plan, sequence: Sequence, seat: Seat) -> None:
        request = sequence.request
        del self._waiting[request.id]
        self._running[request.id] = sequence, seat
        sequence.seat = seat
        plan.admits.append(sequence.admit(seat.slot))
        plan.block_writes += [(0, seat.slot, i, block) for i, block in enumerate(seat.blocks)]
        if sequence.num_cached_tokens is None:
            sequence.num_cached_tokens = min(seat.num_scheduled, request.num_prompt_tokens)
            sequence.drafter = self._drafter_for(sequence)
            self._stats.prefix_query_tokens += request.num_prompt_tokens
            self._stats.prefix_hit_tokens += sequence.num_cached_tokens

    def _drafter_for(self, sequence: Sequence) -> Drafter | None:
        if (claim := sequence.request.expected_token_ids) is not None:
            return ClaimDrafter(claim, sequence.num_output_tokens)
        if self.config.speculation is not None and sequence.num_tokens_left > 1:
            return NgramDrafter(self.config.speculation, sequence.token_ids)
        return None

    def _reserve(self, plan: Plan, seat: Seat, num_positions: int) -> bool:
        missing = -(-num_positions // self.config.block_size) - len(seat.blocks)
        if missing <= 0:
            return True
        if (blocks := self.pool.take([], missing)) is None:
            return False
        plan.block_writes += [
            (0, seat.slot, *entry) for entry in enumerate(blocks, len(seat.blocks))
        ]
        seat.blocks += blocks
        return True

    def _grant(self, plan: Plan, sequence: Sequence, seat: Seat, limit: int) -> None:
        if (chunk := plan.chunks.get(sequence)) is None:
            chunk = plan.chunks[sequence] = Chunk(sequence, seat, seat.num_scheduled)
        wanted = sequence.num_unscheduled(seat)
        count = min(wanted, limit)
        chunk.count += count
        chunk.is_last = count == wanted
        seat.num_scheduled += count
        plan.budget -= count
        self._publish(sequence, seat)

    def _publish(self, sequence: Sequence, seat: Seat) -> None:
        """Offer the cache each block whose tokens are confirmed and whose positions are scheduled.

        Every layer writes all of a step's keys and values before it reads any, so requests that
        arrive together share their prefix within one step.
        """
        if not self._uses_cache:
            return
        size = self.config.block_size
        num_full = min(seat.num_scheduled, len(sequence.token_ids)) // size
        for index in range(seat.num_published, num_full):
            self.pool.publish(seat.blocks[index], sequence.block_hash(index, size))
        seat.num_published = num_full

    def _add_samples(self, plan: Plan, chunk: Chunk) -> None:
        """Sample from the chunk's last row, and from drafts if rows and blocks are to spare."""
        sequence, seat = chunk.sequence, chunk.seat
        if sequence.drafter is not None:
            room = (len(seat.blocks) + self.pool.num_free) * self.config.block_size
            limit = min(plan.budget, sequence.num_tokens_left - 1, room - seat.num_scheduled)
            # A draft adds one row's time to the step, and a token if it is right. That pays when
            # its chance is above the tokens that a row's time brings anyway.
            break_even = len(plan.chunks) / (len(plan.chunks) + self.config.step_cost_in_rows)
            chunk.drafts = sequence.drafter.propose(limit, break_even)
        if sequence.constraint is not None:
            chunk.drafts, chunk.mask = sequence.constraint.masks(chunk.drafts)
        if num_drafts := len(chunk.drafts):
            seat.num_scheduled += num_drafts
            self._reserve(plan, seat, seat.num_scheduled)
            chunk.count += num_drafts
            plan.budget -= num_drafts
        chunk.num_samples = 1 + num_drafts
        seat.num_in_flight += chunk.num_samples

    def _accept(
        self, chunk: Chunk, token_ids: list[int], extras: Extras | None, update: Update
    ) -> None:
        sequence, seat = chunk.sequence, chunk.seat
        if extras is not None:
            update.extras = extras
            sequence.prompt_from += extras.num_prompt_rows
        if not chunk.num_samples:
            update.finish_reason = "length" if chunk.is_last else None
            return
        seat.num_in_flight -= chunk.num_samples
        seat.num_scheduled -= chunk.num_samples - len(token_ids)  # the rejected drafts
        update.token_ids, update.finish_reason = sequence.extend(token_ids)
        self._publish(sequence, seat)
        if sequence.request.expected_token_ids is None:
            self._stats.draft_tokens += len(chunk.drafts)
            self._stats.draft_tokens_accepted += len(update.token_ids) - 1
        if update.finish_reason:
            return
        if sequence.drafter is not None:
            sequence.drafter.observe(token_ids)
        if sequence.constraint is not None:
            try:
                sequence.constraint.advance(token_ids)
            except GrammarError as error:
                update.finish_reason, update.error = "error", str(error)
