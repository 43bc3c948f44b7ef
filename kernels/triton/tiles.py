"""The static tile tables of the matmul and of attention.

A tile changes a kernel's speed, never its bits.
"""

from typing import NamedTuple

from samebit.kernels.dtypes import FloatType
from samebit.kernels.triton.launcher import ceil_div, power_of_two


class Tile(NamedTuple):
    rows: int
    columns: int
    depth: int
    num_warps: int
    num_stages: int
    swap: bool = False  # weights are the left operand, which wgmma needs 64 rows of

    @property
    def maxnreg(self) -> int | None:
        """The register limit. ptxas spills in small tiles without one, and in large ones with."""
        return 255 if self.rows < 128 else None


# Each table runs from the largest tile to the smallest.

# One instruction, mma.sync.m16n8k16. Every tile fits the 99 KiB of sm_86, sm_89 and sm_120.
AMPERE = (
    Tile(128, 128, 64, num_warps=8, num_stages=4),
    Tile(128, 64, 64, num_warps=4, num_stages=4),
    Tile(64, 64, 64, num_warps=4, num_stages=5),
    Tile(64, 32, 64, num_warps=4, num_stages=6),
    Tile(32, 32, 128, num_warps=2, num_stages=5),
    Tile(16, 64, 128, num_warps=4, num_stages=4),
    Tile(16, 32, 128, num_warps=2, num_stages=6),
)

# Every width of wgmma rounds alike, with either operand on the left. Tuned on an H200.
HOPPER = (
    Tile(128, 256, 64, num_warps=8, num_stages=4),
    Tile(128, 128, 128, num_warps=8, num_stages=3),
    Tile(64, 128, 128, num_warps=4, num_stages=4),
    Tile(64, 64, 128, num_warps=4, num_stages=6),
    Tile(32, 64, 256, num_warps=4, num_stages=4, swap=True),
    Tile(16, 64, 256, num_warps=4, num_stages=5, swap=True),
)

# One instruction, tcgen05.mma, which Triton leaves for mma.sync under 64 rows.
BLACKWELL = (
    Tile(128, 256, 64, num_warps=8, num_stages=4),
    Tile(128, 128, 64, num_warps=8, num_stages=6),
    Tile(64, 128, 128, num_warps=4, num_stages=4),
    Tile(64, 64, 128, num_warps=4, num_stages=6),
    Tile(64, 32, 128, num_warps=4, num_stages=8),
)

# Tensor cores would round float32 to TF32, so these run on FMA units. The last is for a router,
# whose few sums are long chains: each thread has one.
FLOAT32 = (
    Tile(64, 64, 16, num_warps=8, num_stages=3),
    Tile(16, 32, 16, num_warps=4, num_stages=6),
    Tile(8, 8, 128, num_warps=2, num_stages=5),
)
FP8_AS_FLOAT32 = (Tile(16, 32, 128, num_warps=4, num_stages=2),)


def quantized_tiles(capability: int, group: int) -> tuple[Tile, ...]:
    """Returns the quantized tiles. In those deeper than a step, the warps split 32 groups."""
    # Blackwell would keep the dots of 64 columns in tensor memory, and spill as it reads them back.
    warps = 2 if capability // 10 in (10, 11) else 4
    tiles = (
        Tile(64, 16 * warps, 128, num_warps=warps, num_stages=4),
        Tile(16, 16 * warps, 128, num_warps=warps, num_stages=5),
        Tile(4, 16, 32 * group, num_warps=4, num_stages=3),
        Tile(2, 16, 32 * group, num_warps=4, num_stages=4),
    )
    # Elsewhere the rows' codes take registers too, or the tile outgrows the shared memory.
    return (Tile(128, 128, 128, num_warps=8, num_stages=4), *tiles) if capability == 90 else tiles


def matmul_tiles(capability: int, dtype: FloatType) -> tuple[Tile, ...]:
    if dtype == "float32":
        return FLOAT32
    return {9: HOPPER, 10: BLACKWELL, 11: BLACKWELL}.get(capability // 10, AMPERE)


def grouped_tiles(tiles: tuple[Tile, ...]) -> tuple[Tile, ...]:
    """Drops the widest tiles, which leave no registers for the pointers to gathered rows.

    It also caps the depth: experts are small, so two programs on an SM beat one deep pipeline.
    """
    return tuple(t._replace(depth=min(t.depth, 128)) for t in tiles if t.columns <= 128)


def choose_tile(
    tiles: tuple[Tile, ...], rows: int, columns: int, num_processors: int, aligned: bool
) -> Tile:
    """Returns the tile with the least estimated time, among those that the rows can fill."""

    def time(tile: Tile) -> int:
        programs = ceil_div(rows, tile.rows) * ceil_div(columns, tile.columns)
        loads, products = tile.rows + tile.columns, tile.rows * tile.columns // 128
        return ceil_div(programs, num_processors) * (loads + products)

    tallest = max(power_of_two(rows), tiles[-1].rows, 16)
    widest = 256 if aligned else 64  # no registers are left for scalar accesses
    return min((t for t in tiles if t.rows <= tallest and t.columns <= widest), key=time)


def attention_tiles(capability: int, dtype: FloatType, head_dim: int) -> dict[str, int]:
    """Returns attention's tile, which is small because a program keeps two sets of sums.

    A key's address comes from the block table, so 2n + 1 stages keep n tiles of keys in flight.
    """
    dims = max(power_of_two(head_dim), 16)
    if dtype == "float32":
        rows, value_dims, stages = 16, min(dims, 128), 3
    elif dims <= 64:
        rows, value_dims, stages = 64, dims, 5
    elif dims == 128 and head_dim % 16:  # as SigLIP's 72, whose scalar loads take registers
        rows, value_dims, stages = 32, 64, 3
    elif dims == 128:
        # Only Hopper has the registers for 64 rows of whole heads.
        by_major = {9: (64, 128, 7), 10: (64, 64, 5), 11: (64, 64, 5)}
        rows, value_dims, stages = by_major.get(capability // 10, (32, 128, 5))
    elif dims == 256 and capability // 10 not in (10, 11):
        rows, value_dims, stages = 64, 64, 3
    else:
        rows, value_dims, stages = 16, 128, 3
    shape = {"ROWS": rows, "KEY_DIMS": dims, "VALUE_DIMS": value_dims}
    # Told no limit, ptxas spills a little in places to fit one more program on each SM.
    return {
        **shape,
        "num_warps": 8 if dtype == "float32" else 4,
        "num_stages": stages,
        "maxnreg": 255,
    }


def int8_attention_tiles(head_dim: int) -> dict[str, int]:
    """A program holds a whole segment's scores, so its rows are few and its warps many."""
    dims = max(power_of_two(head_dim), 32)
    shape = {"ROWS": 32 if dims <= 128 else 16, "KEY_DIMS": dims, "VALUE_DIMS": min(dims, 128)}
    return {**shape, "num_warps": 8, "num_stages": 1, "maxnreg": 255}
