"""Weights, the matmul with its fused epilogue, and embedding lookups.

Order: one program sums all of K, from left to right and in float32: 16 products at a time on tensor
cores, or one FMA at a time for float32. No tile changes that. Bias, activation, gate, scale and
residual follow, each rounded to float32 as on the CPU.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from samebit.kernels.block_formats import FORMATS, BlockFormat
from samebit.kernels.dtypes import FloatType, HostArray, flushed
from samebit.kernels.interface import Activation
from samebit.kernels.reference.products import DEPTH_MULTIPLE
from samebit.kernels.triton.elementary import activate
from samebit.kernels.triton.gather import packed_copy
from samebit.kernels.triton.language import (
    dot,
    inline,
    kernel,
    live_rows,
    multiply,
    narrow,
    widen,
)
from samebit.kernels.triton.launcher import AnyRows, Launcher, Tensor, ceil_div
from samebit.kernels.triton.tiles import FLOAT32, Tile, choose_tile, matmul_tiles

ROW_TILES_PER_BAND = tl.constexpr(8)  # programs sweep such a band, which keeps its rows in L2
UPLOAD_BYTES = 16 << 20
PADDED_TO = tl.constexpr(DEPTH_MULTIPLE)


@dataclass(frozen=True)
class DenseMatrix:
    """Gate and up rows alternate, so both factors of an output end up in one thread."""

    weights: Tensor  # [rows, in_features rounded up]: twice the outputs if gated
    in_features: int
    gated: bool
    format: BlockFormat | None  # F32_32, whose weights are float32 whatever the model's dtype
    column_order = None

    @property
    def num_sums(self) -> int:
        return len(self.weights)

    @property
    def depth(self) -> int:
        return int(self.weights.shape[1])


@inline
def chain_length(in_features: tl.tensor) -> tl.tensor:
    """Returns K with the CPU's padding, whose products turn a sum of -0 into +0."""
    return (in_features + PADDED_TO - 1) // PADDED_TO * PADDED_TO


@inline
def load_tile(
    x: tl.tensor,
    stride: tl.tensor,
    first_row: tl.tensor,
    num_rows: tl.tensor,
    first_column: tl.tensor,
    num_columns: tl.tensor,
    ROWS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> tl.tensor:
    """Loads a tile, padded with zeros. Without a `stride`, `x` is a TMA descriptor."""
    if stride is None:
        tile = x.load([first_row, first_column])
    else:
        rows, depths = (first_row + tl.arange(0, ROWS))[:, None], tl.arange(0, DEPTH)[None, :]
        mask = (rows < num_rows) & (depths < num_columns - first_column)
        tile = tl.load(x + (rows.to(tl.int64) * stride + depths) + first_column, mask, other=0.0)
    return tile


@inline
def add_product(sums: tl.tensor, x: tl.tensor, weights: tl.tensor, SWAP: tl.constexpr) -> tl.tensor:
    """Adds `x @ weights.T` to `sums`, or with SWAP its transpose."""
    if x.dtype != weights.dtype:
        x = widen(x)
    return dot(weights, tl.trans(x), sums) if SWAP else dot(x, tl.trans(weights), sums)


@inline
def _halves(x: tl.tensor) -> tuple[tl.tensor, ...]:
    left, right = tl.split(tl.permute(tl.reshape(x, (x.shape[0], 2, x.shape[1] // 2)), (0, 2, 1)))
    return left, right


@inline
def split_columns(x: tl.tensor, COUNT: tl.constexpr) -> tuple[tl.tensor, ...]:
    """Cuts `x` into 1, 2 or 4 strips."""
    strips = (x,)
    if COUNT >= 2:
        strips = _halves(x)
    if COUNT == 4:
        strips = _halves(strips[0]) + _halves(strips[1])  # type: ignore[misc]
    return strips


@inline
def _strip_epilogue(
    sums: tl.tensor,
    rows: tl.tensor,
    live: tl.tensor,
    column_tile: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    copy: tl.tensor,
    bias: tl.tensor,
    width: tl.tensor,
    scale: tl.tensor,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
    ACCUMULATE: tl.constexpr,
) -> None:
    OUTPUTS: tl.constexpr = sums.shape[1] // (2 if GATED else 1)
    columns = (column_tile * OUTPUTS + tl.arange(0, OUTPUTS))[None, :]
    inside = columns < width
    if GATED:
        sums, up = tl.split(tl.reshape(sums, (sums.shape[0], OUTPUTS, 2)))
    if bias is not None:
        # After a single dot, Triton would make a plain sum's bias the start of the dot's chain.
        sums = tl.fma(sums, 1.0, tl.load(bias + columns, mask=inside))
        if GATED:
            up += tl.load(bias + width + columns, mask=inside)
    sums = activate(sums, ACTIVATION)
    if GATED:
        sums *= up
    sums = multiply(sums, scale)
    places = out + rows * out_stride + columns
    if ACCUMULATE:
        sums += tl.load(places, mask=live & inside)
    results = narrow(sums, out.dtype.element_ty)
    tl.store(places, results, mask=live & inside)
    if copy is not None:
        tl.store(copy + rows * ((width + 15) // 16 * 16) + columns, results, mask=live & inside)


@inline
def epilogue(
    sums: tl.tensor,
    rows: tl.tensor,
    live: tl.tensor,
    column_tile: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    copy: tl.tensor,
    bias: tl.tensor,
    width: tl.tensor,
    scale: tl.tensor,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
    ACCUMULATE: tl.constexpr,
) -> None:
    """Applies the epilogue and stores the tile, in strips so that its temporaries do not spill."""
    strips = split_columns(sums, (sums.shape[1] + 63) // 64)
    for i in tl.static_range(len(strips)):
        _strip_epilogue(
            strips[i],
            rows,
            live,
            len(strips) * column_tile + i,
            out,
            out_stride,
            copy,
            bias,
            width,
            scale,
            ACTIVATION,
            GATED,
            ACCUMULATE,
        )


@inline
def own_tile(num_row_tiles: tl.tensor, num_column_tiles: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Returns this program's row tile and column tile, in a grid of one dimension."""
    band_size = ROW_TILES_PER_BAND * num_column_tiles
    band_start = tl.program_id(0) // band_size * ROW_TILES_PER_BAND
    band_height = tl.minimum(num_row_tiles - band_start, ROW_TILES_PER_BAND)
    place = tl.program_id(0) % band_size
    return band_start + place % band_height, place // band_height


@kernel(
    *("out", "copy", "x", "weights", "bias"),
    *("width", "in_features", "out_stride", "x_stride", "weights_stride"),
)
def _matmul(
    out: tl.tensor,
    copy: tl.tensor,
    x: tl.tensor,
    weights: tl.tensor,
    bias: tl.tensor,
    count: tl.tensor,
    limit: tl.tensor,
    width: tl.tensor,
    in_features: tl.tensor,
    scale: tl.tensor,
    out_stride: tl.tensor,
    x_stride: tl.tensor,
    weights_stride: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    SWAP: tl.constexpr,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
    ACCUMULATE: tl.constexpr,
) -> None:
    num_sums = width * (2 if GATED else 1)
    row_tile, column_tile = own_tile(
        (limit + ROWS - 1) // ROWS, (num_sums + COLUMNS - 1) // COLUMNS
    )
    first_row, first_sum = row_tile * ROWS, column_tile * COLUMNS
    num_rows = live_rows(count, limit)
    if first_row >= num_rows:
        return

    sums = tl.full((COLUMNS if SWAP else ROWS, ROWS if SWAP else COLUMNS), 0.0, tl.float32)
    for k in range(0, chain_length(in_features), DEPTH):
        a = load_tile(x, x_stride, first_row, num_rows, k, in_features, ROWS, DEPTH)
        b = load_tile(
            weights, weights_stride, first_sum, num_sums, k, weights_stride, COLUMNS, DEPTH
        )
        sums = add_product(sums, a, b, SWAP)
    sums = tl.trans(sums) if SWAP else sums

    rows = (first_row + tl.arange(0, ROWS))[:, None].to(tl.int64)
    epilogue(
        sums,
        rows,
        rows < num_rows,
        column_tile,
        out,
        out_stride,
        copy,
        bias,
        width,
        scale,
        ACTIVATION,
        GATED,
        ACCUMULATE,
    )


@kernel("out", "weights", "width", "out_stride", "weights_stride")
def _embed(
    out: tl.tensor,
    weights: tl.tensor,
    ids: tl.tensor,
    count: tl.tensor,
    limit: tl.tensor,
    first_id: tl.tensor,
    num_ids: tl.tensor,
    width: tl.tensor,
    out_stride: tl.tensor,
    weights_stride: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    ACCUMULATE: tl.constexpr,
) -> None:
    rows = (tl.program_id(0) * ROWS + tl.arange(0, ROWS))[:, None].to(tl.int64)
    live = rows < live_rows(count, limit)
    indices = tl.load(ids + rows, mask=live, other=0).to(tl.int64) - first_id
    columns = (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    mask = live & (indices >= 0) & (indices < num_ids) & (columns < width)
    values = widen(tl.load(weights + indices * weights_stride + columns, mask=mask))
    places = out + rows * out_stride + columns
    if ACCUMULATE:
        values += tl.load(places, mask=mask)
    tl.store(places, values, mask=mask)


def dense_tiles(launcher: Launcher, matrix: DenseMatrix) -> tuple[Tile, ...]:
    return matmul_tiles(launcher.device.capability, "float32" if matrix.format else launcher.dtype)


def matrix(
    launcher: Launcher,
    out_features: int,
    in_features: int,
    gated: bool = False,
    format: str | None = None,
) -> DenseMatrix:
    dtype: FloatType = "float32" if format else launcher.dtype
    unit = max(tile.depth for tile in FLOAT32) if dtype == "float32" else 16
    shape = (out_features * (2 if gated else 1), unit * ceil_div(in_features, unit))
    weights = launcher.zeros(shape, dtype)
    if dtype == "float32":
        # A deep tile goes on past the CPU's padding, and only a product of -0 changes no sum.
        weights[:, DEPTH_MULTIPLE * ceil_div(in_features, DEPTH_MULTIPLE) :] = -0.0
    return DenseMatrix(weights, in_features, gated, FORMATS[format] if format else None)


def write_matrix(
    launcher: Launcher, matrix: DenseMatrix, first_row: int, values: HostArray
) -> None:
    if matrix.format:
        values = flushed(np.ascontiguousarray(values).view(np.float32))
    for rows, slab in slabs(launcher, matrix.num_sums, matrix.gated, first_row, values):
        staged: Tensor = slab  # the exact trainer's weights are on the device already
        if not torch.is_tensor(slab):
            launcher.upload(staged := launcher.empty(slab.shape, matrix.weights.dtype), slab)
        matrix.weights[rows, : matrix.in_features] = staged


def slabs(
    launcher: Launcher, num_rows: int, gated: bool, first_row: int, values: HostArray
) -> Iterator[tuple[Tensor, HostArray]]:
    """Yields `values` in pieces of bounded size, each after the matrix's rows that it fills."""
    if not 0 <= first_row <= num_rows - len(values):
        raise ValueError(
            f"{len(values)} rows from row {first_row} do not fit a matrix of {num_rows}"
        )
    step = max(1, UPLOAD_BYTES // max(values[:1].nbytes, 1))
    for start in range(0, len(values), step):
        slab = values[start : start + step]
        rows = torch.arange(len(slab), device=launcher.device.place) + (first_row + start)
        yield rows % (num_rows // 2) * 2 + rows // (num_rows // 2) if gated else rows, slab


def embed(
    launcher: Launcher,
    out: Tensor,
    table: DenseMatrix,
    ids: Tensor,
    rows: AnyRows = None,
    *,
    first_id: int = 0,
    accumulate: bool = False,
) -> None:
    extent, weights = launcher.extent(rows, out), table.weights
    if len(weights) == 0:
        return
    grid = (ceil_div(extent.limit, 8), ceil_div(table.in_features, 256))
    sizes = (first_id, len(weights), table.in_features, out.stride(0), weights.stride(0))
    options = {"ROWS": 8, "COLUMNS": 256, "ACCUMULATE": accumulate}
    launcher.launch(_embed, grid, out, weights, ids, *extent, *sizes, **options)


def linear(
    launcher: Launcher,
    out: Tensor,
    x: Tensor,
    matrix: DenseMatrix,
    rows: AnyRows = None,
    *,
    bias: Tensor | None = None,
    activation: Activation = "identity",
    scale: float = 1.0,
    accumulate: bool = False,
    tile: Tile | None = None,
) -> None:
    """`tile` overrides the table's choice, for the checks that it changes no bit."""
    count, limit = launcher.extent(rows, out)
    weights, num_sums = matrix.weights, len(matrix.weights)
    if limit == 0 or num_sums == 0:
        return
    aligned = is_aligned(out) and is_aligned(x)
    tiles, device = dense_tiles(launcher, matrix), launcher.device
    tile = tile or choose_tile(tiles, limit, num_sums, device.num_processors, aligned)
    strides: tuple[int | None, ...] = (x.stride(0), weights.stride(0))
    if device.capability // 10 in (9, 10) and weights.dtype != torch.float32 and is_aligned(x):
        # All of `x`, as TMA is slow to fill in rows that are out of bounds.
        x = TensorDescriptor.from_tensor(x, [tile.rows, tile.depth])
        weights = TensorDescriptor.from_tensor(weights, [tile.columns, tile.depth])
        strides = (None, None)
    with packed_copy(launcher, out, limit, launcher.device.scratch_bytes) as copy:
        launcher.launch(
            _matmul,
            (ceil_div(limit, tile.rows) * ceil_div(num_sums, tile.columns),),
            *(out, copy, x, weights, bias, count, limit, out.shape[1]),
            *(matrix.in_features, float(scale), out.stride(0), *strides),
            ROWS=tile.rows,
            COLUMNS=tile.columns,
            DEPTH=tile.depth,
            SWAP=tile.swap,
            ACTIVATION=activation,
            GATED=matrix.gated,
            ACCUMULATE=accumulate,
            num_warps=tile.num_warps,
            num_stages=tile.num_stages,
        )


def is_aligned(x: Tensor) -> bool:
    return not (x.shape[1] % 16 or x.stride(0) % 16 or x.data_ptr() % 16)
