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
        """As even as aligned edges allow."""
        units = -(-width // _ALIGNMENT)
        return self._between(width, [-(-units * r // self.size) for r in range(self.size + 1)])

    def vocabulary(self, width: int) -> Split:
        """Ranges of one length, until the ids run out, so that a division finds an id's owner."""
        units = -(-width // (_ALIGNMENT * self.size))
        return self._between(width, [units * r for r in range(self.size + 1)])

    def heads(self, num_heads: int, num_kv_heads: int, head_dim: int) -> Split:
        """Whole key-value heads stay together. Where they are too few, ranks repeat a shard."""
        num_shards = math.gcd(self.size, num_kv_heads)
        length = num_heads // num_shards * head_dim
        shards = [rank * num_shards // self.size for rank in range(self.size)]
        ranges = tuple((shard * length, (shard + 1) * length) for shard in shards)
        return Split(num_heads * head_dim, ranges, ranges[self.rank])

    def _between(self, width: int, edges_in_units: list[int]) -> Split:
        edges = [min(edge * _ALIGNMENT, width) for edge in edges_in_units]
        ranges = tuple(pairwise(edges))
        return Split(width, ranges, ranges[self.rank])
