"""The states of a model's recurrent layers: which a sequence reads and writes, and which are kept.

A state sums up all tokens before one position, and can be neither cut nor wound back. So a sequence
updates a state of its own in place, and a step also writes copies where they will be of use:
snapshots for the prefix cache, and one behind the drafts, in case they are all right.
"""

from bisect import bisect_right
from collections.abc import Iterable
from dataclasses import dataclass, field

from samebit.engine_core.blocks import BlockHash, BlockPool

# A prompt gets snapshots this many tokens before its end. A chat template may rewrite the last few
# in the next turn, and the next question about the same document changes many more.
_TEMPLATE_TOKENS, _QUESTION_TOKENS = 8, 256
_LEAST_SAVING = 32  # tokens, for a snapshot at the place where two sequences fork


def max_sequences(max_num_seqs: int, num_states: int) -> int:
    """Returns how many sequences may run. A quarter of the states is for snapshots and drafts."""
    return min(max_num_seqs, num_states * 3 // 4) if num_states else max_num_seqs


@dataclass(slots=True)
class HeldStates:
    """The states of one running sequence. Positions are as the scheduled steps will leave them."""

    block_hash: BlockHash
    own: int
    own_position: int = 0
    copies: dict[int, int] = field(default_factory=dict)  # states by position
    planned: list[int] = field(default_factory=list)  # positions that are to get a snapshot
    # From here on each full block gets one, which replaces the one before. None: nothing is cached.
    reply_start: int | None = None
    reply_snapshot: int = 0  # its position


class StatePool(BlockPool):
    """The pool of states. A cached one is a snapshot, under the hash of the KV block before it."""

    def __init__(self, num_states: int, block_size: int) -> None:
        super().__init__(num_states)
        self._block_size = block_size
        self._planned: set[bytes] = set()

    def last_snapshot(self, block_hash: BlockHash, end: int) -> int:
        """Returns how many of its first `end` blocks a sequence can skip."""
        while end and not self.find_prefix([block_hash(end - 1)]):
            end -= 1
        return end

    def is_planned(self, block_hash: BlockHash, start: int, end: int) -> bool:
        """Returns whether a running sequence will leave a snapshot after one of these blocks."""
        return not self._planned.isdisjoint(map(block_hash, range(start, end)))

    def can_admit(self, block_hash: BlockHash, start: int) -> bool:
        return self.can_take(self._snapshot(block_hash, start), 1)

    def admit(self, block_hash: BlockHash, start: int) -> HeldStates:
        *hit, own = self.take(self._snapshot(block_hash, start), 1)
        return HeldStates(block_hash, own, copies={start: hit[0]} if hit else {})

    def plan_snapshots(
        self, held: HeldStates, start: int, num_prompt_tokens: int, forks: Iterable[int]
    ) -> None:
        """Chooses where to leave snapshots. Other sequences share the tokens up to `forks`."""
        wanted = [num_prompt_tokens - _TEMPLATE_TOKENS]
        if num_prompt_tokens - start >= 2 * _QUESTION_TOKENS:
            wanted.append(num_prompt_tokens - _QUESTION_TOKENS)
        wanted += [position for position in forks if position - start >= _LEAST_SAVING]
        for position in sorted({position - position % self._block_size for position in wanted}):
            if position > start and not self._snapshot(held.block_hash, position):
                held.planned.append(position)
                self._planned.add(self._hash(held.block_hash, position))
        held.reply_start = num_prompt_tokens

    def route(
        self, held: HeldStates, start: int, stop: int, num_drafts: int
    ) -> tuple[int, dict[int, int]]:
        """Returns the state that a chunk reads, and those that it writes, by position."""
        source, writes = held.copies.get(start, held.own), {}
        for position in self._wanted_copies(held, start, stop, num_drafts):
            if self.num_free and position not in writes:
                (writes[position],) = self.take([], 1)
        held.copies |= writes
        if stop - num_drafts not in writes:
            held.own_position = stop - num_drafts
            writes[held.own_position] = held.own
        return source, writes

    def rewind(self, held: HeldStates, position: int) -> int:
        """Drops the states that hold rejected drafts, and returns the position to go on from."""
        for later in [each for each in held.copies if each > position]:
            self.release([held.copies.pop(later)])
        return max([held.own_position, *held.copies])

    def publish_and_trim(self, held: HeldStates, num_final: int) -> None:
        """Publishes the snapshots whose tokens are confirmed, and frees what no step will read.

        Call it after all chunks of a step are routed, so that no state changes hands in a step.
        """
        for position in sorted(held.copies):
            if position <= num_final and position % self._block_size == 0:
                self._publish_snapshot(held, position)
            if position < num_final:
                self.release([held.copies.pop(position)])

    def release_all(self, held: HeldStates) -> None:
        self.release([*held.copies.values(), held.own])
        self._pop_planned(held, max(held.planned, default=0))

    def _wanted_copies(self, held: HeldStates, start: int, stop: int, num_drafts: int) -> list[int]:
        """Returns the positions to copy the state at, best first. Any may be left out."""
        positions = [stop] if num_drafts else []
        if held.planned:
            positions += self._pop_planned(held, stop)
        last_full = stop - stop % self._block_size
        is_in_reply = held.reply_start is not None and last_full >= max(start + 1, held.reply_start)
        # In a crowded pool, a reply's snapshots would only push out those of prompts.
        if is_in_reply and 2 * self.num_free >= self.num_blocks:
            positions.append(last_full)
        return positions

    def _publish_snapshot(self, held: HeldStates, position: int) -> None:
        if held.reply_start is None:
            return
        self.publish(held.copies[position], self._hash(held.block_hash, position))
        if position >= held.reply_start and position > held.reply_snapshot:
            if held.reply_snapshot:
                self.forget(self._hash(held.block_hash, held.reply_snapshot))
            held.reply_snapshot = position

    def _pop_planned(self, held: HeldStates, stop: int) -> list[int]:
        count = bisect_right(held.planned, stop)
        reached, held.planned = held.planned[:count], held.planned[count:]
        self._planned -= {self._hash(held.block_hash, position) for position in reached}
        return reached

    def _hash(self, block_hash: BlockHash, position: int) -> bytes:
        return block_hash(position // self._block_size - 1)

    def _snapshot(self, block_hash: BlockHash, position: int) -> list[int]:
        return self.find_prefix([self._hash(block_hash, position)] if position else [])
