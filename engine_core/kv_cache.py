"""Which KV blocks each running sequence holds, in each of the model's pools."""

from collections.abc import Iterable
from dataclasses import dataclass

from samebit.engine_core.blocks import BlockHash, BlockPool
from samebit.engine_core.states import HeldStates, StatePool
from samebit.workers.protocol import KVPool

BlockWrites = list[tuple[int, int, int, int]]  # as in Step


@dataclass(slots=True)
class BlockTable:
    """A sequence's blocks in one pool, from index `start`. Earlier ones are behind the window."""

    start: int
    blocks: list[int]

    @property
    def end(self) -> int:
        return self.start + len(self.blocks)


@dataclass(slots=True, eq=False)
class Allocation:
    """What a sequence holds on the workers, from admission until it ends or is preempted.

    A step's result counts only if the sequence still has the allocation that it was scheduled with.
    """

    slot: int
    tables: list[BlockTable]  # by pool
    num_scheduled: int  # positions computed, or in a step that will compute them
    num_published: int  # blocks offered to the prefix cache
    num_reserved: int = 0  # positions known to have a block in every pool
    num_in_flight: int = 0  # tokens being sampled, whose values only the workers know
    states: HeldStates | None = None  # of a model with recurrent layers


class AttentionPool(BlockPool):
    """The blocks of all layers that have one window, or that have none."""

    def __init__(self, spec: KVPool, block_size: int) -> None:
        super().__init__(spec.num_blocks)
        self.window = spec.window
        self._block_size = block_size
        # The most blocks that one position reads; a sequence that holds them can always go on.
        self.span = None if spec.window is None else -(-(spec.window - 1) // block_size) + 1

    def first_block_read(self, position: int) -> int:
        if self.window is None:
            return 0
        return max(position - self.window + 1, 0) // self._block_size

    def longest_hit(self, block_hash: BlockHash, end: int) -> BlockTable:
        """Returns the cached blocks that let a sequence skip the most of its first `end` blocks."""
        while True:
            start = self.first_block_read(end * self._block_size)
            hit = BlockTable(start, self.find_prefix(map(block_hash, range(start, end))))
            if hit.end == end or not start:
                return hit
            end = hit.end  # every window that ends later contains the missing block

    def num_new_to_admit(self, hit: BlockTable, end: int) -> int:
        """Counts blocks for the whole prompt or window, as a prefill that ran out is wasted."""
        return (end if self.span is None else min(end, hit.start + self.span)) - hit.end

    def release_behind(self, table: BlockTable, position: int) -> None:
        if (count := self.first_block_read(position) - table.start) > 0:
            self.release(table.blocks[:count])
            del table.blocks[:count]
            table.start += count


class KVCache:
    """All pools together. An encoder has none, so everything fits and nothing is cached."""

    def __init__(self, pools: Iterable[KVPool], block_size: int, num_states: int = 0) -> None:
        self._pools = [AttentionPool(spec, block_size) for spec in pools]
        self.states = StatePool(num_states, block_size) if num_states else None
        self._every_pool: list[BlockPool] = [*self._pools, *filter(None, [self.states])]
        self._block_size = block_size
        self.has_window = any(pool.window is not None for pool in self._pools)
        self.num_blocks = sum(pool.num_blocks for pool in self._every_pool)

    @property
    def num_free(self) -> int:
        return sum(pool.num_free for pool in self._every_pool)

    def max_sequence_length(self) -> int | None:
        """Returns the most positions that a lone sequence can have, or None for no limit."""
        sizes = [p.num_blocks for p in self._pools if p.span is None or p.num_blocks < p.span]
        return min(sizes) * self._block_size if sizes else None

    def find_prefix(self, block_hash: BlockHash, end: int) -> tuple[int, list[BlockTable]]:
        """Returns how many of the first `end` blocks are cached, and each pool's hit."""
        while True:
            hits = [pool.longest_hit(block_hash, end) for pool in self._pools]
            end = min((hit.end for hit in hits), default=0)
            if all(hit.end == end for hit in hits):
                return end, hits

    def find_snapshot(self, block_hash: BlockHash, end: int) -> tuple[int, list[BlockTable]]:
        """Does as `find_prefix`, but the prefix must also end at a cached state."""
        assert self.states
        while True:
            snapshot = self.states.last_snapshot(block_hash, end)
            end, hits = self.find_prefix(block_hash, snapshot)
            if end == snapshot:
                return end, hits

    def admit(
        self, allocation: Allocation, block_hash: BlockHash, num_tokens: int, writes: BlockWrites
    ) -> bool:
        """Takes the allocation's cache hits and new blocks. If any are missing it takes none."""
        end = -(-num_tokens // self._block_size)
        wanted = [
            (pool, table, pool.num_new_to_admit(table, end))
            for pool, table in zip(self._pools, allocation.tables, strict=True)
        ]
        if not all(pool.can_take(table.blocks, num_new) for pool, table, num_new in wanted):
            return False
        if self.states:
            if not self.states.can_admit(block_hash, allocation.num_scheduled):
                return False
            allocation.states = self.states.admit(block_hash, allocation.num_scheduled)
        for index, (pool, table, num_new) in enumerate(wanted):
            table.blocks = pool.take(table.blocks, num_new)
            writes += [(index, allocation.slot, *at) for at in enumerate(table.blocks, table.start)]
        return True

    def room(self, allocation: Allocation, num_positions: int) -> int:
        """Returns how many of the first `num_positions` positions have a block or can get one."""
        for pool, table in zip(self._pools, allocation.tables, strict=True):
            num_positions = min(num_positions, (table.end + pool.num_free) * self._block_size)
        return num_positions

    def reserve(self, allocation: Allocation, count: int, writes: BlockWrites) -> int:
        """Takes blocks for up to `count` more positions, and returns how many got one."""
        if (stop := allocation.num_scheduled + count) <= allocation.num_reserved:
            return count
        stop = self.room(allocation, stop)
        end = -(-stop // self._block_size)
        for index, (pool, table) in enumerate(zip(self._pools, allocation.tables, strict=True)):
            if end > table.end:
                blocks = pool.take([], end - table.end)
                writes += [(index, allocation.slot, *at) for at in enumerate(blocks, table.end)]
                table.blocks += blocks
        allocation.num_reserved = end * self._block_size
        return stop - allocation.num_scheduled

    def publish(self, allocation: Allocation, block_hash: BlockHash, end: int) -> None:
        """Offers the prefix cache a sequence's blocks up to index `end`."""
        for pool, table in zip(self._pools, allocation.tables, strict=True):
            for index in range(allocation.num_published, end):
                pool.publish(table.blocks[index - table.start], block_hash(index))
        allocation.num_published = end

    def release_behind(self, allocation: Allocation, position: int) -> None:
        """Frees the blocks that neither `position` nor any later one reads. They stay cached."""
        for pool, table in zip(self._pools, allocation.tables, strict=True):
            pool.release_behind(table, position)

    def release(self, allocation: Allocation) -> None:
        for pool, table in zip(self._pools, allocation.tables, strict=True):
            pool.release(table.blocks)
        if self.states and allocation.states:
            self.states.release_all(allocation.states)

    def forget_cached(self) -> None:
        for pool in self._every_pool:
            pool.forget_cached()
