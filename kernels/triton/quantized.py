"""Matmuls and embeddings with quantized weights, with the bits of `reference/quantized.py`.

Codes meet on the tensor cores as float16, which holds them exactly, as float32 does a group's sum.
Integer MMAs would be no faster: the two or three FMAs that follow each group set the pace.
"""

from dataclasses import dataclass
from types import MappingProxyType
from typing import Any

import numpy as np
import torch
import triton.language as tl

from samebit.kernels.block_formats import FORMATS, BlockFormat, Decoded
from samebit.kernels.dtypes import HostArray
from samebit.kernels.interface import Activation
from samebit.kernels.reference.quantized import ACTIVATION_BLOCK
from samebit.kernels.triton.gather import packed_copy
from samebit.kernels.triton.language import (
    INFINITY,
    INTERPRETED,
    dot,
    flush,
    inline,
    kernel,
    live_rows,
    multiply,
    widen,
)
from samebit.kernels.triton.launcher import AnyRows, Launcher, Tensor, ceil_div
from samebit.kernels.triton.matmul import finish, slabs
from samebit.kernels.triton.tiles import QUANTIZED, Tile, choose_tile

BLOCK = tl.constexpr(ACTIVATION_BLOCK)
BLOCKS_PER_PROGRAM = tl.constexpr(32)
FLOAT_BYTES = MappingProxyType({"FP8_32": 1, "F32_32": 4})  # the formats whose codes are floats
# Codes are stored unsigned, as code + zero. These formats take 4 bits for that, and others 8.
NIBBLE_ZEROS = MappingProxyType(
    {"Q2_K": 0, "Q3_K": 4, "Q4_0": 8, "Q4_1": 0, "Q4_K": 0, "INT4_32": 0, "INT4_128": 0}
)


@dataclass(frozen=True)
class QuantizedMatrix:
    """Group by group, so that a step along K reads one run of memory. Gated rows alternate."""

    format: BlockFormat
    codes: Tensor  # uint8 [groups, rows, bytes]; of a byte's two codes, the first is the low one
    scales: Tensor  # float32 [groups, rows]
    offsets: Tensor | None  # likewise
    zeros: Tensor | None  # int16 [groups, rows], in place of the format's one zero
    column_order: Tensor | None
    gated: bool

    @property
    def in_features(self) -> int:
        return len(self.codes) * self.format.group

    @property
    def zero(self) -> int:
        return NIBBLE_ZEROS.get(self.format.name, 128)

    @property
    def arguments(self) -> tuple[Any, ...]:
        return self.codes, self.scales, self.offsets, self.zeros, self.zero, self.codes.shape[1]

    @property
    def options(self) -> dict[str, int]:
        bits = 8 * self.codes.shape[2] // self.format.group
        return {"GROUP": self.format.group, "BITS": bits, "FLOAT": self.format.name in FLOAT_BYTES}


@inline
def _fma(a: tl.tensor, b: tl.tensor, c: tl.tensor) -> tl.tensor:
    """Denormals count as zero, going in and coming out."""
    if INTERPRETED:
        total = tl.fma(flush(a), flush(b), c)
        total = tl.where(tl.abs(total) < 2.0**-126, total * 0.0, total)
    else:
        total = tl.inline_asm_elementwise(
            "fma.rn.ftz.f32 $0, $1, $2, $3;", "=f,f,f,f", [a, b, c], tl.float32, True, 1
        )
    return total


@inline
def _from_fp8(codes: tl.tensor) -> tl.tensor:
    """Moved into a float16, the bits of an E4M3 number stand for 2^-8 of its value."""
    bits = codes.to(tl.uint16)
    half = ((bits & 0x80) << 8 | (bits & 0x7F) << 7).to(tl.float16, bitcast=True)
    return tl.where(bits & 0x7F == 0x7F, float("nan"), half.to(tl.float32) * 256.0)


@inline
def _load_floats(places: tl.tensor, mask: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    """`places` point to the first byte of each code."""
    if BITS == 8:
        values = _from_fp8(tl.load(places, mask=mask, other=0))
    else:
        values = tl.load(places.to(tl.pointer_type(tl.float32)), mask=mask, other=0.0)
    return values


@inline
def quantize_row(
    activations: tl.tuple,
    x: tl.tensor,
    column_order: tl.tensor,
    row: tl.tensor,
    height: tl.tensor,
    in_features: tl.tensor,
    GROUP: tl.constexpr,
    FLOAT: tl.constexpr,
) -> None:
    """Each group gets its scale, and that times the sum of its codes. With FLOAT, only a copy."""
    x_codes, x_scales, x_totals = activations
    blocks = (tl.program_id(1) * BLOCKS_PER_PROGRAM + tl.arange(0, BLOCKS_PER_PROGRAM))[:, None]
    columns = blocks * BLOCK + tl.arange(0, BLOCK)[None, :]
    inside = blocks * BLOCK < in_features
    sources = columns if column_order is None else tl.load(column_order + columns, mask=inside)
    values = flush(widen(tl.load(x + sources, mask=inside, other=0.0)))
    if not FLOAT:
        largest = tl.max(tl.where(values == values, tl.abs(values), INFINITY), 1, keep_dims=True)
        scales = tl.where(largest < INFINITY, flush(tl.div_rn(largest, 127.0)), float("nan"))
        rounded = multiply(values, tl.div_rn(127.0, largest)) + 1.5 * 2**23
        values = tl.where(scales > 0.0, rounded - 1.5 * 2**23, 0.0)
        sums = tl.sum(tl.reshape(values, (BLOCKS_PER_PROGRAM, BLOCK // GROUP, GROUP)), 2)
        places = (blocks * (BLOCK // GROUP) + tl.arange(0, BLOCK // GROUP)[None, :]) * height + row
        tl.store(x_scales + places, scales, mask=inside)
        tl.store(x_totals + places, multiply(scales, sums), mask=inside)
    tl.store(x_codes + row * in_features + columns, values, mask=inside)


@kernel("x_codes", "x", "in_features", "x_stride")
def _quantize_rows(
    x_codes: tl.tensor,
    x_scales: tl.tensor,
    x_totals: tl.tensor,
    x: tl.tensor,
    column_order: tl.tensor,
    count: tl.tensor,
    limit: tl.tensor,
    first_row: tl.tensor,
    height: tl.tensor,
    in_features: tl.tensor,
    x_stride: tl.tensor,
    GROUP: tl.constexpr,
    FLOAT: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    if first_row + row >= live_rows(count, limit):
        return
    x += (first_row + row).to(tl.int64) * x_stride
    quantize_row(
        (x_codes, x_scales, x_totals), x, column_order, row, height, in_features, GROUP, FLOAT
    )


@inline
def quantized_sums(
    activations: tl.tuple,
    live: tl.tensor,
    matrix: tl.tuple,
    offsets: tl.tensor,
    zeros: tl.tensor,
    STAGES: tl.constexpr,
    GROUP: tl.constexpr,
    BITS: tl.constexpr,
    FLOAT: tl.constexpr,
) -> tl.tensor:
    """[rows, columns]"""
    x_codes, x_scales, x_totals, rows, height, in_features = activations
    codes, scales, zero, columns, num_sums = matrix
    inside = columns < num_sums
    BYTES: tl.constexpr = GROUP * BITS // 8
    sums = tl.full((columns.shape[0], rows.shape[0]), 0.0, tl.float32)
    for group in tl.range(in_features // GROUP, num_stages=STAGES):
        places = group * num_sums + columns
        weight_scales = tl.load(scales + places, mask=inside, other=0.0)[:, None]
        stored = codes + places.to(tl.int64)[:, None] * BYTES
        inputs = x_codes + rows * in_features + group * GROUP
        if FLOAT:
            for k in tl.range(GROUP, loop_unroll_factor=8):
                weights = _load_floats(stored + k * (BITS // 8), inside[:, None], BITS)
                a = tl.load(inputs + k, mask=live, other=0.0)[None, :]
                sums = _fma(a, multiply(weights, weight_scales), sums)
        else:
            b = tl.load(stored + tl.arange(0, BYTES)[None, :], mask=inside[:, None], other=0)
            if BITS == 4:
                b = tl.interleave(b & 15, b >> 4)
            own_zero = zero if zeros is None else tl.load(zeros + places, mask=inside)[:, None]
            # These bits are the float16 1024 + b, which is cheaper to make than b.
            b = (b.to(tl.uint16) | 0x6400).to(tl.float16, bitcast=True)
            b -= (own_zero + 1024).to(tl.float16)
            a = tl.load(inputs[None, :] + tl.arange(0, GROUP)[:, None], live[None, :], other=0.0)
            dots = dot(b, a, tl.zeros_like(sums))
            row_scales = tl.load(x_scales + group * height + rows, mask=live, other=0.0)[None, :]
            sums = _fma(dots, _fma(row_scales, weight_scales, 0.0), sums)
            if offsets is not None:
                totals = tl.load(x_totals + group * height + rows, mask=live, other=0.0)[None, :]
                sums = _fma(tl.load(offsets + places, mask=inside)[:, None], totals, sums)
    return tl.trans(sums)


@kernel(
    *("out", "copy", "x_codes", "x_scales", "x_totals", "codes", "scales", "offsets", "zeros"),
    *("num_sums", "bias", "width", "in_features", "out_stride", "height"),
)
def _quantized_matmul(
    out: tl.tensor,
    copy: tl.tensor,
    x_codes: tl.tensor,
    x_scales: tl.tensor,
    x_totals: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    offsets: tl.tensor,
    zeros: tl.tensor,
    zero: tl.tensor,
    num_sums: tl.tensor,
    bias: tl.tensor,
    count: tl.tensor,
    limit: tl.tensor,
    first_row: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    in_features: tl.tensor,
    scale: tl.tensor,
    out_stride: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STAGES: tl.constexpr,
    GROUP: tl.constexpr,
    BITS: tl.constexpr,
    FLOAT: tl.constexpr,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
    ACCUMULATE: tl.constexpr,
) -> None:
    """The activations are those of `height` rows from `first_row`, a multiple of ROWS."""
    num_rows = live_rows(count, limit)
    if first_row + tl.program_id(0) * ROWS >= num_rows:
        return
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    live = first_row + rows < num_rows
    sums = quantized_sums(
        (x_codes, x_scales, x_totals, rows, height, in_features),
        live,
        (codes, scales, zero, columns, num_sums),
        offsets,
        zeros,
        STAGES,
        GROUP,
        BITS,
        FLOAT,
    )
    finish(
        sums,
        (first_row + rows).to(tl.int64)[:, None],
        live[:, None],
        tl.program_id(1),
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
    codes: tl.tensor,
    scales: tl.tensor,
    offsets: tl.tensor,
    zeros: tl.tensor,
    zero: tl.tensor,
    num_ids: tl.tensor,
    ids: tl.tensor,
    count: tl.tensor,
    limit: tl.tensor,
    first_id: tl.tensor,
    width: tl.tensor,
    out_stride: tl.tensor,
    COLUMNS: tl.constexpr,
    GROUP: tl.constexpr,
    BITS: tl.constexpr,
    FLOAT: tl.constexpr,
    ACCUMULATE: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    if row >= live_rows(count, limit):
        return
    index = tl.load(ids + row + tl.arange(0, 1)) - first_id
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    mask = (index >= 0) & (index < num_ids) & (columns < width)
    groups, bits = (columns // GROUP).to(tl.int64) * num_ids + index, columns % GROUP * BITS
    codes += groups * (GROUP * BITS // 8) + bits // 8
    if FLOAT:
        values = _load_floats(codes, mask, BITS)
    else:
        stored = tl.load(codes, mask=mask, other=0)
        own_zero = zero if zeros is None else tl.load(zeros + groups, mask=mask)
        values = ((stored.to(tl.int32) >> bits % 8) % (1 << BITS) - own_zero).to(tl.float32)
    values = multiply(values, tl.load(scales + groups, mask=mask))
    if offsets is not None:
        values += tl.load(offsets + groups, mask=mask)
    places = out + row.to(tl.int64) * out_stride + columns
    if ACCUMULATE:
        values += tl.load(places, mask=mask)
    tl.store(places, values, mask=mask)


def matrix(
    launcher: Launcher,
    out_features: int,
    in_features: int,
    gated: bool,
    format: str,
    column_order: HostArray | None,
) -> QuantizedMatrix:
    stored = FORMATS[format]
    has_offsets = stored.decode(np.zeros((0, stored.row_bytes(in_features)), np.uint8)).offsets
    shape = (in_features // stored.group, out_features * (2 if gated else 1))
    code_bytes = stored.group * FLOAT_BYTES.get(format, 1) // (1 + (format in NIBBLE_ZEROS))
    return QuantizedMatrix(
        format=stored,
        codes=launcher.empty((*shape, code_bytes), torch.uint8).zero_(),
        scales=launcher.zeros(shape, "float32"),
        offsets=None if has_offsets is None else launcher.zeros(shape, "float32"),
        zeros=launcher.empty(shape, torch.int16).zero_() if "INT" in format else None,
        column_order=None if column_order is None else launcher.table(column_order),
        gated=gated,
    )


def write_matrix(
    launcher: Launcher, matrix: QuantizedMatrix, first_row: int, values: HostArray
) -> None:
    for rows, slab in slabs(launcher, matrix.codes.shape[1], matrix.gated, first_row, values):
        decoded = matrix.format.decode(slab)
        codes, zeros = _stored_codes(matrix, slab, decoded)
        for target, part in (
            (matrix.codes, codes),
            (matrix.scales, decoded.scales),
            (matrix.offsets, decoded.offsets),
            (matrix.zeros, zeros),
        ):
            if target is not None and part is not None:
                staged = launcher.empty(part.shape, target.dtype)
                launcher.device.upload(staged, part)
                target[:, rows] = staged.transpose(0, 1)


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
    launcher.launch(
        _quantized_embed,
        (extent.limit if table.codes.shape[1] else 0, ceil_div(width, 1024)),
        *(out, *table.arguments, ids, *extent, first_id, width, out.stride(0)),
        COLUMNS=1024,
        **table.options,
        ACCUMULATE=accumulate,
    )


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
    extent, num_sums, depth = launcher.extent(rows, out), matrix.codes.shape[1], matrix.in_features
    if extent.limit == 0 or num_sums == 0:
        return
    tile = tile or choose_tile(
        QUANTIZED, extent.limit, num_sums, launcher.device.num_processors, True
    )
    options, half = matrix.options, launcher.device.scratch_bytes // 2
    height = min(ceil_div(extent.limit, tile.rows), half // (4 * depth * tile.rows)) * tile.rows
    activations = borrow_activations(launcher, matrix, height)
    with packed_copy(launcher, out, extent.limit, half) as copy:
        for first_row in range(0, extent.limit, height):
            slab, count = (*extent, first_row, height), min(height, extent.limit - first_row)
            launcher.launch(
                _quantize_rows,
                (count, ceil_div(depth, BLOCK.value * BLOCKS_PER_PROGRAM.value)),
                *(*activations, x, matrix.column_order, *slab),
                *(depth, x.stride(0), options["GROUP"], options["FLOAT"]),
            )
            launcher.launch(
                _quantized_matmul,
                (ceil_div(count, tile.rows), ceil_div(num_sums, tile.columns)),
                *(out, copy, *activations, *matrix.arguments, bias, *slab),
                *(num_sums // (2 if matrix.gated else 1), depth, float(scale), out.stride(0)),
                ROWS=tile.rows,
                COLUMNS=tile.columns,
                STAGES=tile.num_stages,
                **options,
                ACTIVATION=activation,
                GATED=matrix.gated,
                ACCUMULATE=accumulate,
                num_warps=tile.num_warps,
            )


def borrow_activations(
    launcher: Launcher, matrix: QuantizedMatrix, height: int
) -> tuple[Tensor, ...]:
    """Codes, scales and totals: at most 4 bytes an input, in the scratch's second half."""
    shape, half = (height, matrix.in_features), launcher.device.scratch_bytes // 2
    codes = launcher.borrow(shape, torch.float16, half)
    factors = launcher.borrow((2, len(matrix.codes), height), torch.float32, half + codes.nbytes)
    if matrix.options["FLOAT"]:
        codes = launcher.borrow(shape, torch.float32, half)
    return codes, *factors


def _stored_codes(
    matrix: QuantizedMatrix, stored: HostArray, decoded: Decoded
) -> tuple[HostArray, Any]:
    """uint8 [rows, groups, bytes], and the zero that was added to each group."""
    if matrix.format.name == "F32_32":
        return stored.reshape(len(stored), -1, matrix.format.bytes), None
    if matrix.format.name == "FP8_32":
        return np.ascontiguousarray(stored).view(matrix.format.dtype)["codes"], None
    zeros = np.asarray(matrix.zero if matrix.zeros is None else -decoded.codes.min(-1), np.int16)
    codes: HostArray = (decoded.codes + zeros[..., None]).astype(np.uint8)
    if matrix.format.name in NIBBLE_ZEROS:
        codes = codes[..., ::2] | codes[..., 1::2] << 4
    return codes, zeros
