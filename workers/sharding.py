"""Which columns each rank computes. Any number of ranks works, as a range may be empty."""

import math
from dataclasses import dataclass
from itertools import pairwise

Range = tuple[int, int]

_ALIGNMENT = 16  # columns: both backends are quickest from such an edge


@dataclass(frozen=True)
class Split:
    """A width, and each rank's range of it."""

    width: int
    ranges: tuple[Range, ...]
    own: Range


@dataclass(frozen=True)
class Shard:
    rank: int = 0
    size: int = 1

    def columns(self, width: int) -> Split:
        """Each edge is the aligned one nearest to an even division."""
        edges = [round(width * r / self.size / _ALIGNMENT) * _ALIGNMENT for r in range(self.size)]
        return self._from_starts(width, edges)

    def vocabulary(self, width: int) -> Split:
        """Ranges of one length, until the ids run out, so that a division finds an id's owner."""
        length = -(-width // (_ALIGNMENT * self.size)) * _ALIGNMENT
        return self._from_starts(width, [length * r for r in range(self.size)])

    def heads(self, num_heads: int, num_kv_heads: int, head_dim: int) -> Split:
        """Whole key-value heads stay together. Where they are too few, ranks repeat a shard."""
        num_shards = math.gcd(self.size, num_kv_heads)
        length = num_heads // num_shards * head_dim
        shards = [rank * num_shards // self.size for rank in range(self.size)]
        ranges = tuple((shard * length, (shard + 1) * length) for shard in shards)
        return Split(num_heads * head_dim, ranges, ranges[self.rank])

    def _from_starts(self, width: int, starts: list[int]) -> Split:
        ranges = tuple(pairwise(min(edge, width) for edge in (*starts, width)))
        return Split(width, ranges, ranges[self.rank])
