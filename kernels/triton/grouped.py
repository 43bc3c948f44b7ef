"""The grouped matmul, in which each part of a row names its own matrix.

A program gathers a tile of rows that chose one matrix. It sums them as `linear` does, so a row gets
those bits whichever rows share its tile.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import triton.language as tl

from samebit.kernels.interface import Activation
from samebit.kernels.triton.activations import BYTES_PER_INPUT, part_starts, quantize
from samebit.kernels.triton.choices import Choices, find_choices, sort_choices
from samebit.kernels.triton.language import inline, kernel
from samebit.kernels.triton.launcher import AnyRows, Launcher, Tensor, ceil_div, power_of_two
from samebit.kernels.triton.matmul import (
    DenseMatrix,
    add_product,
    chain_length,
    dense_tiles,
    epilogue,
    is_aligned,
    load_tile,
    own_tile,
)
from samebit.kernels.triton.quantized import tiles_for
from samebit.kernels.triton.quantized_sums import quantized_sums
from samebit.kernels.triton.tiles import Tile, choose_tile, grouped_tiles

UNIT = tl.constexpr(16)  # distances count in this many elements, which shows their alignment


@dataclass(frozen=True)
class Group:
    """Matrices that are not copied together: a kernel finds each by its distance from the first."""

    matrices: tuple[Any, ...]
    distances: Tensor  # int64 [matrices]
    column_orders: Tensor | None  # int32 [matrices, in_features]


@inline
def dense_sums(
    inputs: tl.tensor,
    weights: tl.tensor,
    sizes: tl.tuple,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    STAGES: tl.constexpr,
    SWAP: tl.constexpr,
) -> tl.tensor:
    """Returns the products of the rows that `inputs` points to with COLUMNS rows of weights."""
    first_sum, num_sums, in_features, stride = sizes
    ROWS: tl.constexpr = inputs.shape[0]
    depths = tl.arange(0, DEPTH)[None, :]
    sums = tl.full((COLUMNS if SWAP else ROWS, ROWS if SWAP else COLUMNS), 0.0, tl.float32)
    for k in tl.range(0, chain_length(in_features), DEPTH, num_stages=STAGES):
        a = tl.load(inputs[:, None] + depths + k, mask=depths < in_features - k, other=0.0)
        b = load_tile(weights, stride, first_sum, num_sums, k, stride, COLUMNS, DEPTH)
        sums = add_product(sums, a, b, SWAP)
    return tl.trans(sums) if SWAP else sums


@kernel(
    *("out", "x", "x_factors", "weights", "bias", "width", "in_features", "depth"),
    *("out_stride", "x_stride", "x_part_stride"),
)
def _grouped_matmul(
    out: tl.tensor,
    x: tl.tensor,
    x_factors: tl.tensor,
    weights: tl.tensor,
    distances: tl.tensor,
    bias: tl.tensor,
    scales: tl.tensor,
    order: tl.tensor,
    ranges: tl.tensor,
    ids: tl.tensor,
    enabled: tl.tensor,
    count: tl.tensor,
    limit: tl.tensor,
    first_row: tl.tensor,
    top_k: tl.tensor,
    ids_stride: tl.tensor,
    num_matrices: tl.tensor,
    num_tiles: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    in_features: tl.tensor,
    depth: tl.tensor,
    out_stride: tl.tensor,
    x_stride: tl.tensor,
    x_part_stride: tl.tensor,
    PADDED_MATRICES: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    STAGES: tl.constexpr,
    SWAP: tl.constexpr,
    LAYOUT: tl.constexpr,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
) -> None:
    """With `scales`, one for each matrix, the scaled products are added to `out`.

    With a LAYOUT the matrices are quantized, `x` has `height` rows of codes, and its strides count
    in such rows.
    """
    num_sums = width * (2 if GATED else 1)
    tile, column_tile = own_tile(num_tiles, tl.cdiv(num_sums, COLUMNS))
    chosen = (order, ranges, ids, enabled, count, limit, first_row, top_k, ids_stride, num_matrices)
    matrix, num_choices, choices = find_choices(tile, chosen, PADDED_MATRICES, ROWS)
    if num_choices == 0:
        return

    weights += tl.load(distances + matrix) * UNIT
    starts, first_sum = part_starts(choices, top_k, x_stride, x_part_stride), column_tile * COLUMNS
    if LAYOUT is None:
        sizes = (first_sum, num_sums, in_features, depth)
        sums = dense_sums(x + starts, weights, sizes, COLUMNS, DEPTH, STAGES, SWAP)
    else:
        operands, rows = (x, x_factors, height, weights, num_sums, depth), starts.to(tl.int32)
        sums = quantized_sums(operands, rows, first_sum, COLUMNS, DEPTH, STAGES, LAYOUT)
    if bias is not None:
        bias += matrix * num_sums
    epilogue(
        sums,
        part_starts(choices, top_k, out_stride, width)[:, None],
        tl.arange(0, ROWS)[:, None] < num_choices,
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


def matrix_group(launcher: Launcher, matrices: Sequence[Any]) -> Group:
    orders = None
    if any(m.column_order is not None for m in matrices):
        plain = launcher.table(np.arange(matrices[0].in_features))
        own = [plain if m.column_order is None else m.column_order for m in matrices]
        orders = torch.stack(own)[:, :, 0]
    # torch aligns each allocation to 64 bytes or more, so these are whole numbers.
    unit = UNIT.value * matrices[0].weights.element_size()
    places = np.array([m.weights.data_ptr() // unit for m in matrices], np.int64)
    distances = launcher.empty(places.shape, torch.int64)
    launcher.device.upload(distances, places - places[0])
    return Group(tuple(matrices), distances, orders)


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
    extent, first = launcher.extent(rows, out), group.matrices[0]
    if out.shape[1] == 0:
        return
    row_bytes = 0 if isinstance(first, DenseMatrix) else BYTES_PER_INPUT * first.depth
    row_bytes *= ids.shape[1]
    for choices in sort_choices(launcher, ids, extent, len(group.matrices), row_bytes):
        slab = slice(choices.slab.start, None)
        multiply_chosen(launcher, out[slab], x[slab], group, choices, bias, activation, tile)


def multiply_chosen(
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
    """Multiplies each choice by its matrix. `out` and `x` begin with the slab's first row."""
    first, width = group.matrices[0], out.shape[1] // choices.top_k
    is_shared, aligned = x.shape[1] == first.in_features, is_aligned(out[:, :width])
    if isinstance(first, DenseMatrix):
        layout, factors, tiles = None, None, grouped_tiles(dense_tiles(launcher, first))
        strides = (x.stride(0), 0 if is_shared else first.in_features)
        aligned &= is_aligned(x[:, : first.in_features])
    else:
        # A shared row is quantized once, unless each matrix takes its columns in another order.
        ids = None if is_shared and group.column_orders is None else choices.ids
        rows = (choices.count_on_device, choices.slab)
        x, factors = quantize(launcher, x, first, *rows, group.column_orders, ids)
        layout, tiles = first.layout, tiles_for(launcher, first)
        if first.is_fp8:  # its tallest tile leaves no registers for the choices
            tiles = tuple(t._replace(rows=min(t.rows, 64)) for t in tiles)
        strides = (1, 0) if ids is None else (choices.top_k, 1)
    tile = tile or _tile_for(launcher, tiles, choices, first.num_sums, aligned)
    num_tiles = choices.most_tiles(tile.rows)
    launcher.launch(
        _grouped_matmul,
        (num_tiles * ceil_div(first.num_sums, tile.columns),),
        *(out, x, factors, first.weights, group.distances, bias, scales, *choices.arguments),
        *(num_tiles, len(x), width, first.in_features, first.depth, out.stride(0), *strides),
        PADDED_MATRICES=power_of_two(choices.num_matrices),
        ROWS=tile.rows,
        COLUMNS=tile.columns,
        DEPTH=tile.depth,
        STAGES=tile.num_stages,
        SWAP=tile.swap,
        LAYOUT=layout,
        ACTIVATION=activation,
        GATED=first.gated,
        num_warps=tile.num_warps,
        maxnreg=tile.maxnreg,
    )


def _tile_for(
    launcher: Launcher, tiles: tuple[Tile, ...], choices: Choices, num_sums: int, aligned: bool
) -> Tile:
    """Returns the tile that is best if the choices are spread evenly."""
    chosen = min(choices.num_matrices, choices.size)
    processors = ceil_div(launcher.device.num_processors, chosen)
    return choose_tile(tiles, ceil_div(choices.size, chosen), num_sums, processors, aligned)
