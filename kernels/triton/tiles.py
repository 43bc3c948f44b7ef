"""The matmul's static tile tables. A choice made here changes speed, never bits.

Within a table every tile has one depth and compiles to one MMA instruction, which
`scripts/gpu_check.py --compile-only` checks in the PTX.
"""

from dataclasses import dataclass
from typing import NamedTuple

from samebit.kernels.dtypes import FloatType
from samebit.kernels.triton.ops import ceil_div, power_of_two

# Fewer programs than this leave too much of an A100 (108 SMs) or an H100 (132) idle.
ENOUGH_PROGRAMS = 96
MIN_SEGMENT_DEPTH = 1024


class Tile(NamedTuple):
    rows: int
    columns: int
    num_warps: int
    num_stages: int


class Plan(NamedTuple):
    tile: Tile
    split: bool  # each segment of K gets programs of its own


@dataclass(frozen=True)
class TileTable:
    depth: int  # the K tile
    max_segments: int
    tiles: tuple[Tile, ...]  # largest first

    def segments(self, in_features: int) -> tuple[int, int]:
        """How many segments K has, and how many K tiles each has. It follows K alone."""
        wanted = min(max(in_features // MIN_SEGMENT_DEPTH, 1), self.max_segments)
        num_tiles = ceil_div(in_features, self.depth)
        length = ceil_div(num_tiles, wanted)
        return ceil_div(num_tiles, length), length

    def plan(
        self, rows: int, columns: int, in_features: int, scratch_bytes: int, aligned: bool
    ) -> Plan:
        """The largest tile that the rows can fill and that still fills the GPU."""
        num_segments, _ = self.segments(in_features)
        can_split = num_segments > 1 and 4 * num_segments * rows * columns <= scratch_bytes
        for tile in self.tiles:
            if tile.rows > max(power_of_two(rows), self.tiles[-1].rows):
                continue
            if tile.columns > 128 and not aligned:  # no registers are left for scalar accesses
                continue
            programs = ceil_div(rows, tile.rows) * ceil_div(columns, tile.columns)
            if programs >= ENOUGH_PROGRAMS:
                return Plan(tile, split=False)
            if can_split and programs * num_segments >= ENOUGH_PROGRAMS:
                return Plan(tile, split=True)
        return Plan(tile, can_split)


# mma.sync.m16n8k16 serves any tile, so narrow tiles fill the GPU for a few rows. All of them fit
# the 99 KiB of shared memory that sm_86, sm_89 and sm_120 allow.
AMPERE = TileTable(
    depth=64,
    max_segments=1,
    tiles=(
        Tile(128, 256, num_warps=8, num_stages=3),
        Tile(128, 128, num_warps=8, num_stages=4),
        Tile(128, 64, num_warps=4, num_stages=4),
        Tile(64, 64, num_warps=4, num_stages=5),
        Tile(64, 32, num_warps=4, num_stages=6),
        Tile(32, 32, num_warps=2, num_stages=6),
        Tile(16, 64, num_warps=4, num_stages=6),
        Tile(16, 32, num_warps=2, num_stages=8),
    ),
)

# wgmma's name holds the tile's width, and under 64 rows Triton falls back to mma.sync. So every
# tile is built of m64n128k16. That makes only 32 tiles of 4,096 columns, hence the segments.
HOPPER = TileTable(
    depth=64,
    max_segments=8,
    tiles=(
        Tile(128, 128, num_warps=8, num_stages=5),
        Tile(64, 128, num_warps=4, num_stages=4),
    ),
)

# Tensor cores would round float32 to TF32, so these run on FMA units.
FLOAT32 = TileTable(
    depth=16,
    max_segments=1,
    tiles=(
        Tile(64, 64, num_warps=8, num_stages=3),
        Tile(16, 32, num_warps=4, num_stages=6),
    ),
)


def tile_table(capability: int, dtype: FloatType) -> TileTable:
    if dtype == "float32":
        return FLOAT32
    return HOPPER if 90 <= capability < 120 else AMPERE
