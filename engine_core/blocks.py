"""A pool of KV blocks, which is also the prefix cache."""

import heapq
from array import array
from collections import OrderedDict
from collections.abc import Callable, Iterable
from hashlib import blake2b

BlockHash = Callable[[int], bytes]  # of a sequence's block, by index


def hash_block(parent: bytes, token_ids: list[int], tiles: bytes = b"") -> bytes:
    """Hashes a block with its parent's hash, so the result covers every token before it too.

    `tiles` stands for the images' tiles that start in the block.
    """
    return blake2b(parent + array("i", token_ids).tobytes() + tiles, digest_size=20).digest()


def hash_root(
    model_digest: str, cache_salt: str | None, adapter_digest: str | None = None
) -> bytes:
    parts = model_digest, cache_salt, adapter_digest
    return blake2b(ascii(parts).encode(), digest_size=20).digest()


class BlockPool:
    """Counts the users of each block. A cached block that nobody uses is free, but taken last.

    The order of allocation is: released blocks, then untouched ones, then cached ones from the
    least recently used. On a CPU an untouched block costs no memory, nor any bookkeeping here.
    """

    def __init__(self, num_blocks: int) -> None:
        self.num_blocks = num_blocks
        self._users: dict[int, int] = {}
        self._released: list[int] = []  # a heap, so that a sequence's blocks tend to be adjacent
        self._first_untouched = 0
        self._idle_cached: OrderedDict[int, None] = OrderedDict()
        self._block_by_hash: dict[bytes, int] = {}
        self._hash_by_block: dict[int, bytes] = {}

    @property
    def num_free(self) -> int:
        return self.num_blocks - len(self._users)

    def find_prefix(self, hashes: Iterable[bytes]) -> list[int]:
        blocks = []
        for block_hash in hashes:
            if (block := self._block_by_hash.get(block_hash)) is None:
                break
            blocks.append(block)
        return blocks

    def can_take(self, cached: list[int], num_new: int) -> bool:
        return num_new + sum(block in self._idle_cached for block in cached) <= self.num_free

    def take(self, cached: list[int], num_new: int) -> list[int]:
        """Adds a user to the `cached` blocks and to `num_new` free ones, and returns them all."""
        for block in cached:
            self._idle_cached.pop(block, None)
            self._users[block] = self._users.get(block, 0) + 1
        new = [self._pop_free() for _ in range(num_new)]
        self._users.update(dict.fromkeys(new, 1))
        return cached + new

    def release(self, blocks: list[int]) -> None:
        # From the end, so that a prefix outlives the blocks that are useless without it.
        for block in reversed(blocks):
            self._users[block] -= 1
            if self._users[block]:
                continue
            del self._users[block]
            if block in self._hash_by_block:
                self._idle_cached[block] = None
            else:
                heapq.heappush(self._released, block)

    def publish(self, block: int, block_hash: bytes) -> None:
        if self._block_by_hash.setdefault(block_hash, block) == block:
            self._hash_by_block[block] = block_hash

    def forget(self, block_hash: bytes) -> None:
        if (block := self._block_by_hash.pop(block_hash, None)) is None:
            return
        del self._hash_by_block[block]
        if block in self._idle_cached:
            del self._idle_cached[block]
            heapq.heappush(self._released, block)

    def forget_cached(self) -> None:
        self._released = sorted([*self._released, *self._idle_cached])
        self._idle_cached.clear()
        self._block_by_hash.clear()
        self._hash_by_block.clear()

    def _pop_free(self) -> int:
        if self._released:
            return heapq.heappop(self._released)
        if self._first_untouched < self.num_blocks:
            self._first_untouched += 1
            return self._first_untouched - 1
        block, _ = self._idle_cached.popitem(last=False)
        del self._block_by_hash[self._hash_by_block.pop(block)]
        return block
