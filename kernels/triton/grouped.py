"""The grouped matmul, in which each part of a row names its own matrix.

A program gathers a tile of rows that chose one matrix. It sums them as `linear` does, in the tiles
of the same table, so a row gets those bits whichever rows share its tile.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import triton.language as tl

from samebit.kernels.interface import Activation
from samebit.kernels.triton.batch import Extent
from samebit.kernels.triton.choices import Choices, find_choices, sort_choices
from samebit.kernels.triton.language import dot, inline, kernel, live_rows
from samebit.kernels.triton.launcher import AnyRows, Launcher, Tensor, ceil_div, power_of_two
from samebit.kernels.triton.matmul import (
    DenseMatrix,
    dense_tiles,
    finish,
    is_aligned,
    load_tile,
    own_tile,
)
from samebit.kernels.triton.quantized import (
    BLOCK,
    BLOCKS_PER_PROGRAM,
    borrow_activations,
    quantize_row,
    quantized_sums,
)
from samebit.kernels.triton.tiles import QUANTIZED, Tile, choose_tile, grouped_tiles

UNIT = tl.constexpr(16)  # distances count in this many elements, which shows their alignment


@dataclass(frozen=True)
class Group:
    """The matrices stay where they are, and kernels reach them from the first."""

    matrices: tuple[Any, ...]
    distances: Tensor  # int64 [matrices, tensors of a matrix]
    column_orders: Tensor | None  # int32 [matrices, in_features]


@inline
def _starts(
    choices: tl.tensor, top_k: tl.tensor, row_stride: tl.tensor, part_stride: tl.tensor
) -> tl.tensor:
    return (choices // top_k).to(tl.int64) * row_stride + choices % top_k * part_stride


@kernel(
    *("out", "x", "weights", "bias", "width", "in_features"),
    *("out_stride", "x_stride", "x_part_stride", "weights_stride"),
)
def _grouped_matmul(
    out: tl.tensor,
    x: tl.tensor,
    weights: tl.tensor,
    scales: tl.tensor,
    x_stride: tl.tensor,
    x_part_stride: tl.tensor,
    weights_stride: tl.tensor,
    distances: tl.tensor,
    bias: tl.tensor,
    order: tl.tensor,
    ranges: tl.tensor,
    top_k: tl.tensor,
    num_matrices: tl.tensor,
    num_tiles: tl.tensor,
    width: tl.tensor,
    in_features: tl.tensor,
    out_stride: tl.tensor,
    PADDED_MATRICES: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    SWAP: tl.constexpr,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
) -> None:
    """With `scales`, one for each matrix, the scaled products are added to `out`."""
    num_sums = width * (2 if GATED else 1)
    tile, column_tile = own_tile(num_tiles, (num_sums + COLUMNS - 1) // COLUMNS)
    matrix, start, end = find_choices(ranges, num_matrices, tile, PADDED_MATRICES, ROWS)
    if start == end:
        return

    # Rows past the end repeat the last choice, and are not stored.
    places = (start + tl.arange(0, ROWS))[:, None]
    choices, depths = tl.load(order + tl.minimum(places, end - 1)), tl.arange(0, DEPTH)[None, :]
    inputs = x + _starts(choices, top_k, x_stride, x_part_stride) + depths
    weights += tl.load(distances + matrix) * UNIT
    first_sum = column_tile * COLUMNS
    sums = tl.full((COLUMNS if SWAP else ROWS, ROWS if SWAP else COLUMNS), 0.0, tl.float32)
    for k in range(0, in_features, DEPTH):
        a = tl.load(inputs + k, mask=depths < in_features - k, other=0.0)
        b = load_tile(
            weights, weights_stride, first_sum, num_sums, k, weights_stride, COLUMNS, DEPTH
        )
        sums = dot(b, tl.trans(a), sums) if SWAP else dot(a, tl.trans(b), sums)

    if bias is not None:
        bias += matrix * num_sums
    finish(
        tl.trans(sums) if SWAP else sums,
        _starts(choices, top_k, out_stride, width),
        places < end,
        column_tile,
        out,
        1,
        None,
        bias,
        width,
        1.0 if scales is None else tl.load(scales + matrix),
        ACTIVATION,
        GATED,
        scales is not None,
    )


@kernel("x_codes", "x", "in_features", "x_stride", "x_part_stride")
def _quantize_parts(
    x_codes: tl.tensor,
    x_scales: tl.tensor,
    x_totals: tl.tensor,
    x: tl.tensor,
    column_orders: tl.tensor,
    ids: tl.tensor,
    count: tl.tensor,
    limit: tl.tensor,
    first_row: tl.tensor,
    num_parts: tl.tensor,
    num_matrices: tl.tensor,
    height: tl.tensor,
    in_features: tl.tensor,
    x_stride: tl.tensor,
    x_part_stride: tl.tensor,
    ids_stride: tl.tensor,
    GROUP: tl.constexpr,
    FLOAT: tl.constexpr,
) -> None:
    part = tl.program_id(0)
    if first_row + part // num_parts >= live_rows(count, limit):
        return
    if column_orders is not None:
        matrix = tl.load(ids + _starts(part, num_parts, ids_stride, 1))
        is_valid = (matrix >= 0) & (matrix < num_matrices)
        column_orders += tl.where(is_valid, matrix, 0.0).to(tl.int32) * in_features
    x += _starts(part, num_parts, x_stride, x_part_stride)
    activations = (x_codes, x_scales, x_totals)
    quantize_row(activations, x, column_orders, part, height, in_features, GROUP, FLOAT)


@kernel(
    *("out", "x_codes", "codes", "scales", "offsets", "zeros", "num_sums"),
    *("bias", "width", "in_features", "out_stride"),
)
def _grouped_quantized(
    out: tl.tensor,
    x_codes: tl.tensor,
    x_scales: tl.tensor,
    x_totals: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    offsets: tl.tensor,
    zeros: tl.tensor,
    zero: tl.tensor,
    num_sums: tl.tensor,
    choices_per_part: tl.tensor,
    height: tl.tensor,
    distances: tl.tensor,
    bias: tl.tensor,
    order: tl.tensor,
    ranges: tl.tensor,
    top_k: tl.tensor,
    num_matrices: tl.tensor,
    num_tiles: tl.tensor,
    width: tl.tensor,
    in_features: tl.tensor,
    out_stride: tl.tensor,
    PADDED_MATRICES: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STAGES: tl.constexpr,
    GROUP: tl.constexpr,
    BITS: tl.constexpr,
    FLOAT: tl.constexpr,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
) -> None:
    tile, column_tile = own_tile(num_tiles, (num_sums + COLUMNS - 1) // COLUMNS)
    matrix, start, end = find_choices(ranges, num_matrices, tile, PADDED_MATRICES, ROWS)
    if start == end:
        return

    places = start + tl.arange(0, ROWS)
    choices = tl.load(order + places, mask=places < end, other=0)
    distances += 4 * matrix
    codes += tl.load(distances) * UNIT
    scales += tl.load(distances + 1) * UNIT
    if offsets is not None:
        offsets += tl.load(distances + 2) * UNIT
    if zeros is not None:
        zeros += tl.load(distances + 3) * UNIT
    if bias is not None:
        bias += matrix * num_sums
    sums = quantized_sums(
        (x_codes, x_scales, x_totals, choices // choices_per_part, height, in_features),
        places < end,
        (codes, scales, zero, column_tile * COLUMNS + tl.arange(0, COLUMNS), num_sums),
        offsets,
        zeros,
        STAGES,
        GROUP,
        BITS,
        FLOAT,
    )
    starts, live = _starts(choices, top_k, out_stride, width)[:, None], (places < end)[:, None]
    finish(
        sums, starts, live, column_tile, out, 1, None, bias, width, 1.0, ACTIVATION, GATED, False
    )


def matrix_group(launcher: Launcher, matrices: Sequence[Any]) -> Group:
    if isinstance(matrices[0], DenseMatrix):
        return Group(tuple(matrices), _distances(launcher, [(m.weights,) for m in matrices]), None)
    orders = None
    if any(m.column_order is not None for m in matrices):
        plain = launcher.table(np.arange(matrices[0].in_features))
        own = [plain if m.column_order is None else m.column_order for m in matrices]
        orders = torch.stack(own)[:, :, 0]
    tensors = [(m.codes, m.scales, m.offsets, m.zeros) for m in matrices]
    return Group(tuple(matrices), _distances(launcher, tensors), orders)


def _distances(launcher: Launcher, tensors: Sequence[Sequence[Tensor]]) -> Tensor:
    """torch aligns each allocation to 64 bytes or more, so these are whole numbers."""
    places = np.array(
        [
            [0 if x is None else x.data_ptr() // (UNIT.value * x.element_size()) for x in own]
            for own in tensors
        ],
        np.int64,
    )
    table = launcher.empty(places.shape, torch.int64)
    launcher.device.upload(table, places - places[0])
    return table


def grouped_linear(
    launcher: Launcher,
    out: Tensor,
    x: Tensor,
    group: Group,
    ids: Tensor,
    rows: AnyRows = None,
    *,
    bias: Tensor | None = None,
    activation: Activation = "identity",
    tile: Tile | None = None,
) -> None:
    """`tile` overrides the table's choice, for the checks that it changes no bit."""
    extent = launcher.extent(rows, out)
    if out.shape[1] == 0:
        return
    if not isinstance(group.matrices[0], DenseMatrix):
        _quantized_products(launcher, out, x, group, ids, extent, bias, activation, tile)
        return
    for choices in sort_choices(launcher, ids, extent, len(group.matrices)):
        slab = slice(choices.first_row, None)
        dense_products(launcher, out[slab], x[slab], group, choices, bias, activation, tile)


def dense_products(
    launcher: Launcher,
    out: Tensor,
    x: Tensor,
    group: Group,
    choices: Choices,
    bias: Tensor | None = None,
    activation: Activation = "identity",
    tile: Tile | None = None,
    scales: Tensor | None = None,
) -> None:
    first = group.matrices[0]
    part_stride = 0 if x.shape[1] == first.in_features else first.in_features
    aligned = is_aligned(out[:, : out.shape[1] // choices.top_k]) and is_aligned(
        x[:, : first.in_features]
    )
    tiles = grouped_tiles(dense_tiles(launcher))
    tile = tile or _tile_for(launcher, tiles, choices, len(first.weights), aligned)
    grid, args, options = _common(out, group, choices, bias, activation, tile)
    launcher.launch(
        _grouped_matmul,
        grid,
        *(out, x, first.weights, scales, x.stride(0), part_stride, first.weights.stride(0)),
        *args,
        **options,
        DEPTH=tile.depth,
        SWAP=tile.swap,
        num_stages=tile.num_stages,
    )


def _quantized_products(
    launcher: Launcher,
    out: Tensor,
    x: Tensor,
    group: Group,
    ids: Tensor,
    extent: Extent,
    bias: Tensor | None,
    activation: Activation,
    tile: Tile | None,
) -> None:
    first, top_k, num_matrices = group.matrices[0], ids.shape[1], len(group.matrices)
    depth, is_shared = first.in_features, x.shape[1] == first.in_features
    # A shared row is quantized once, unless each matrix takes its columns in another order.
    num_parts = 1 if is_shared and group.column_orders is None else top_k
    for choices in sort_choices(launcher, ids, extent, num_matrices, 4 * depth * num_parts):
        slab, height = slice(choices.first_row, None), choices.height * num_parts
        activations = borrow_activations(launcher, first, height)
        launcher.launch(
            _quantize_parts,
            (height, ceil_div(depth, BLOCK.value * BLOCKS_PER_PROGRAM.value)),
            *(*activations, x[slab], group.column_orders, ids[slab], *extent),
            *(choices.first_row, num_parts, num_matrices, height, depth),
            *(x.stride(0), 0 if is_shared else depth, ids.stride(0)),
            *(first.options["GROUP"], first.options["FLOAT"]),
        )
        own = tile or _tile_for(launcher, QUANTIZED, choices, first.codes.shape[1], True)
        grid, args, options = _common(out, group, choices, bias, activation, own)
        launcher.launch(
            _grouped_quantized,
            grid,
            *(out[slab], *activations, *first.arguments, top_k // num_parts, height, *args),
            **options,
            **first.options,
            STAGES=own.num_stages,
        )


def _tile_for(
    launcher: Launcher, tiles: tuple[Tile, ...], choices: Choices, num_sums: int, aligned: bool
) -> Tile:
    """The best if the choices were spread evenly."""
    chosen = min(len(choices.ranges), len(choices.order))
    rows = ceil_div(len(choices.order), chosen)
    return choose_tile(
        tiles, rows, num_sums, ceil_div(launcher.device.num_processors, chosen), aligned
    )


def _common(
    out: Tensor, group: Group, choices: Choices, bias: Tensor, activation: Activation, tile: Tile
) -> tuple[tuple[int], tuple[Any, ...], dict[str, Any]]:
    """The grid, the last arguments and the options that both kernels take."""
    first, width = group.matrices[0], out.shape[1] // choices.top_k
    num_matrices, num_tiles = len(group.matrices), choices.most_tiles(tile.rows)
    grid = (num_tiles * ceil_div(width * (2 if first.gated else 1), tile.columns),)
    sizes = (choices.top_k, num_matrices, num_tiles, width, first.in_features, out.stride(0))
    options = {
        "PADDED_MATRICES": power_of_two(num_matrices),
        "ROWS": tile.rows,
        "COLUMNS": tile.columns,
        "ACTIVATION": activation,
        "GATED": first.gated,
        "num_warps": tile.num_warps,
    }
    return grid, (group.distances, bias, choices.order, choices.ranges, *sizes), options
