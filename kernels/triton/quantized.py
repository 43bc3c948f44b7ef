"""Matmuls and embeddings with quantized weights."""

import torch
import triton.language as tl

from samebit.kernels.block_formats import FORMATS
from samebit.kernels.dtypes import HostArray
from samebit.kernels.interface import Activation
from samebit.kernels.triton.activations import BYTES_PER_INPUT, quantize
from samebit.kernels.triton.gather import packed_copy
from samebit.kernels.triton.language import kernel, live_rows, multiply
from samebit.kernels.triton.launcher import AnyRows, Launcher, Tensor, ceil_div
from samebit.kernels.triton.matmul import epilogue, is_aligned, own_tile, slabs
from samebit.kernels.triton.packing import (
    PANEL,
    STEP,
    QuantizedMatrix,
    fields_of,
    layout_of,
    load_column,
    load_offsets,
    load_scales,
    pack,
    panels_of,
    subtract_zero,
)
from samebit.kernels.triton.quantized_sums import quantized_sums
from samebit.kernels.triton.tiles import FP8_AS_FLOAT32, Tile, choose_tile, quantized_tiles

EMBED_GROUPS = tl.constexpr(16)  # in a program


@kernel("out", "copy", "x_codes", "x_factors", "weights", "bias", "width", "depth", "out_stride")
def _quantized_matmul(
    out: tl.tensor,
    copy: tl.tensor,
    x_codes: tl.tensor,
    x_factors: tl.tensor,
    weights: tl.tensor,
    bias: tl.tensor,
    count: tl.tensor,
    limit: tl.tensor,
    first_row: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    depth: tl.tensor,
    scale: tl.tensor,
    out_stride: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    STAGES: tl.constexpr,
    LAYOUT: tl.constexpr,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
    ACCUMULATE: tl.constexpr,
) -> None:
    """The activations are those of `height` rows from `first_row`."""
    num_sums = width * (2 if GATED else 1)
    row_tile, column_tile = own_tile(tl.cdiv(height, ROWS), tl.cdiv(num_sums, COLUMNS))
    num_rows = tl.minimum(live_rows(count, limit) - first_row, height)
    if row_tile * ROWS >= num_rows:
        return
    rows = row_tile * ROWS + tl.arange(0, ROWS)
    operands = (x_codes, x_factors, height, weights, num_sums, depth)
    sources, first_column = tl.minimum(rows, num_rows - 1), column_tile * COLUMNS
    sums = quantized_sums(operands, sources, first_column, COLUMNS, DEPTH, STAGES, LAYOUT)
    epilogue(
        sums,
        (first_row + rows).to(tl.int64)[:, None],
        (rows < num_rows)[:, None],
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


@kernel()
def _quantized_embed(
    out: tl.tensor,
    weights: tl.tensor,
    ids: tl.tensor,
    count: tl.tensor,
    limit: tl.tensor,
    first_id: tl.tensor,
    num_ids: tl.tensor,
    width: tl.tensor,
    out_stride: tl.tensor,
    LAYOUT: tl.constexpr,
    ACCUMULATE: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    if row >= live_rows(count, limit):
        return
    index = tl.load(ids + row) - first_id
    if (index < 0) | (index >= num_ids):
        return
    groups = (tl.program_id(1) * EMBED_GROUPS + tl.arange(0, EMBED_GROUPS)) * LAYOUT.group
    k, inside = groups[:, None] + tl.arange(0, LAYOUT.group), groups < width
    matrix = (weights, num_ids, tl.cdiv(width, STEP) * STEP)
    codes = load_column(panels_of(matrix, index, LAYOUT), index % PANEL, k, k < width, LAYOUT)
    fields = fields_of(matrix, index, LAYOUT)
    values = subtract_zero(codes, fields, groups, inside, LAYOUT).to(tl.float32)
    values = multiply(values, load_scales(fields, groups, inside, LAYOUT)[:, None])
    if LAYOUT.offset.span:
        values += load_offsets(fields, groups, inside, LAYOUT)[:, None]
    places = out + row.to(tl.int64) * out_stride + k
    if ACCUMULATE:
        values += tl.load(places, mask=k < width)
    tl.store(places, values, mask=k < width)


def matrix(
    launcher: Launcher,
    out_features: int,
    in_features: int,
    gated: bool,
    format: str,
    column_order: HostArray | None,
) -> QuantizedMatrix:
    FORMATS[format].row_bytes(in_features)  # refuses a row that ends within a block
    num_sums, step_words = out_features * (2 if gated else 1), layout_of(format).step_words
    shape = (ceil_div(num_sums, PANEL.value), ceil_div(in_features, STEP.value), step_words)
    order = None if column_order is None else launcher.table(column_order)
    weights = launcher.zeros(shape, "int32")
    return QuantizedMatrix(FORMATS[format], weights, num_sums, in_features, gated, order)


def write_matrix(
    launcher: Launcher, matrix: QuantizedMatrix, first_row: int, values: HostArray
) -> None:
    edge = matrix.layout.scale.first_line * PANEL.value
    # Both become [panels, h, r, steps, ...], as a row is 16 * panel + 8h + r.
    codes = matrix.weights[:, :, :edge].unflatten(2, (-1, 8, 4, 2, 2)).permute(0, 6, 3, 1, 2, 4, 5)
    fields = matrix.weights[:, :, edge:].unflatten(2, (-1, 2, 8)).permute(0, 3, 4, 1, 2)
    for rows, slab in slabs(launcher, matrix.num_sums, matrix.gated, first_row, values):
        for target, words in zip((codes, fields), pack(matrix.format, slab), strict=True):
            staged = launcher.empty(words.shape, torch.int32)
            launcher.upload(staged, words)
            target[rows // 16, rows // 8 % 2, rows % 8] = staged


def embed(
    launcher: Launcher,
    out: Tensor,
    table: QuantizedMatrix,
    ids: Tensor,
    rows: AnyRows = None,
    *,
    first_id: int = 0,
    accumulate: bool = False,
) -> None:
    extent, width = launcher.extent(rows, out), table.in_features
    if table.num_sums == 0:
        return
    launcher.launch(
        _quantized_embed,
        (extent.limit, ceil_div(width, EMBED_GROUPS.value * table.format.group)),
        *(out, table.weights, ids, *extent, first_id, table.num_sums, width, out.stride(0)),
        LAYOUT=table.layout,
        ACCUMULATE=accumulate,
    )


def tiles_for(launcher: Launcher, matrix: QuantizedMatrix) -> tuple[Tile, ...]:
    if matrix.is_fp8 and launcher.dtype == "float32":
        return FP8_AS_FLOAT32
    return quantized_tiles(launcher.device.capability, matrix.format.group)


def linear(
    launcher: Launcher,
    out: Tensor,
    x: Tensor,
    matrix: QuantizedMatrix,
    rows: AnyRows = None,
    *,
    bias: Tensor | None = None,
    activation: Activation = "identity",
    scale: float = 1.0,
    accumulate: bool = False,
    tile: Tile | None = None,
) -> None:
    extent, num_sums = launcher.extent(rows, out), matrix.num_sums
    if extent.limit == 0 or num_sums == 0:
        return
    tiles, processors = tiles_for(launcher, matrix), launcher.device.num_processors
    tile = tile or choose_tile(tiles, extent.limit, num_sums, processors, is_aligned(out))
    half = launcher.device.scratch_bytes // 2
    most = half // (BYTES_PER_INPUT * matrix.depth)
    most = most // tile.rows * tile.rows or most
    with packed_copy(launcher, out, extent.limit, half) as copy:
        for first_row in range(0, extent.limit, most):
            slab = range(first_row, min(first_row + most, extent.limit))
            source = (x[first_row:], matrix, extent.count_on_device, slab, matrix.column_order)
            activations = quantize(launcher, *source)
            launcher.launch(
                _quantized_matmul,
                (ceil_div(len(slab), tile.rows) * ceil_div(num_sums, tile.columns),),
                *(out, copy, *activations, matrix.weights, bias, *extent, first_row, len(slab)),
                *(out.shape[1], matrix.depth, float(scale), out.stride(0)),
                ROWS=tile.rows,
                COLUMNS=tile.columns,
                DEPTH=tile.depth,
                STAGES=tile.num_stages,
                LAYOUT=matrix.layout,
                ACTIVATION=activation,
                GATED=matrix.gated,
                ACCUMULATE=accumulate,
                num_warps=tile.num_warps,
                maxnreg=tile.maxnreg,
            )
