from collections import Counter

from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from samebit.engine_core.blocks import BlockPool

NUM_BLOCKS = 8


class PoolAgainstAModel(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.pool = BlockPool(NUM_BLOCKS)
        self.holders = []
        self.content = {}  # by block: the hash of what was last written to it

    @rule(text=st.text("ab", min_size=1, max_size=4))
    def take(self, text):
        hashes = [text[: i + 1].encode() for i in range(len(text))]
        in_use = {block for blocks in self.holders for block in blocks}
        hits = self.pool.find_prefix(hashes)
        assert [self.content[block] for block in hits] == hashes[: len(hits)]
        fits = len(in_use | set(hits)) + len(hashes) - len(hits) <= NUM_BLOCKS
        assert self.pool.can_take(hits, len(hashes) - len(hits)) == fits
        if fits:
            blocks = self.pool.take(hits, len(hashes) - len(hits))
            assert len(set(blocks)) == len(hashes)
            assert not in_use & set(blocks[len(hits) :])
            for block, block_hash in list(zip(blocks, hashes, strict=True))[len(hits) :]:
                self.content[block] = block_hash
                self.pool.publish(block, block_hash)
            self.holders.append(blocks)

    @precondition(lambda self: self.holders)
    @rule(index=st.integers(0, 7))
    def release(self, index):
        self.pool.release(self.holders.pop(index % len(self.holders)))

    @rule()
    def forget(self):
        self.pool.forget_cached()
        self.content.clear()

    @invariant()
    def every_block_is_free_or_held(self):
        held = Counter(block for blocks in self.holders for block in blocks)
        assert self.pool.num_free == NUM_BLOCKS - len(held)
        assert set(held) <= set(range(NUM_BLOCKS))


TestPoolAgainstAModel = PoolAgainstAModel.TestCase


def test_released_blocks_go_before_untouched_ones_and_cached_ones_go_last():
    pool = BlockPool(5)
    blocks = pool.take([], 3)
    pool.publish(0, b"head")
    pool.publish(1, b"tail")
    pool.release(blocks)
    assert pool.take([], 5) == [2, 3, 4, 1, 0]
