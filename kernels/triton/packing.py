"""How quantized weights lie in a GPU's memory, and how kernels read them back.

A matrix is int32 [panels, steps, words]. A panel is 16 of its rows (the product's columns), and a
step is 128 weights of each, padded with zeros. So a program streams whole panels. A step holds:

- Its codes, in runs of 128 words. A warp reads a run at once, and each thread gets the very codes
  that the tensor cores want from it, two to a shift and a mask. Word [r, c, b, h] of [8, 4, 2, 2]
  is of column 8h + r. Its byte j + 2e is code 16b + 8j + 2c + e of the run's 32. With 4 bits a run
  has 64 codes, and nibble n of that byte is code 32b + 16n + 8j + 2c + e.
- Its fields, in lines of a word for each column. They are as narrow as the checkpoint's, except
  that NVFP4's two scales are joined in a float32. Weights are
  `scale * subscale * (code - zero) + offset * suboffset`, less the fields that a format lacks.
"""

from dataclasses import dataclass
from functools import cache
from types import MappingProxyType
from typing import NamedTuple

import numpy as np
import triton.language as tl

from samebit.kernels.block_formats import FORMATS, IQ_LEVELS, BlockFormat
from samebit.kernels.dtypes import NUMPY_TYPES, HostArray
from samebit.kernels.triton.language import INTERPRETED, inline, multiply, narrow
from samebit.kernels.triton.launcher import Tensor, ceil_div

PANEL = tl.constexpr(16)
STEP = tl.constexpr(128)
RUN = tl.constexpr(128)  # words
# These formats' codes take 4 bits, as code + zero. Other integers take 8, as code + 128.
_NIBBLE_ZEROS = MappingProxyType(
    {"Q3_K": 4, "Q4_0": 8}
    | dict.fromkeys(("Q2_K", "Q4_1", "Q4_K", "INT4_32", "INT4_128", "MXFP4", "NVFP4_SCALED"), 0)
    | dict.fromkeys(IQ_LEVELS, 0)
)
_CODE_KINDS = MappingProxyType(
    {"FP8_32": "E4M3", "MXFP4": "E2M1", "NVFP4_SCALED": "E2M1"} | dict.fromkeys(IQ_LEVELS, "levels")
)
_FIELDS = ("scale", "subscale", "offset", "suboffset", "zero")


class Field(NamedTuple):
    first_line: int = 0
    dtype: str = ""  # none, if the format lacks this field
    per_word: int = 0
    span: int = 0  # the weights that share a value


class Layout(NamedTuple):
    """How a format is packed. Kernels take it as a compile-time constant."""

    group: int
    bits: int
    codes: str  # "integers", "levels", or the name of a small float
    sizes: int  # of levels, a byte each. Such a code is a sign bit and an index of these.
    common_zero: int
    step_words: int
    scale: Field
    subscale: Field
    offset: Field
    suboffset: Field
    zero: Field


@dataclass(frozen=True)
class QuantizedMatrix:
    """Gate and up rows alternate, as a dense matrix's do."""

    format: BlockFormat
    weights: Tensor
    num_sums: int  # twice the outputs if gated
    in_features: int
    gated: bool
    column_order: Tensor | None

    @property
    def layout(self) -> Layout:
        return layout_of(self.format.name)

    @property
    def is_fp8(self) -> bool:
        return self.layout.codes == "E4M3"

    @property
    def depth(self) -> int:
        """Returns `in_features`, padded to whole steps."""
        return int(ceil_div(self.in_features, STEP.value) * STEP.value)


@cache
def layout_of(name: str) -> Layout:
    format, bits = FORMATS[name], 4 if name in _NIBBLE_ZEROS else 8
    _, values = _split(format, np.zeros((1, format.row_bytes(256)), np.uint8))
    fields, line = dict.fromkeys(_FIELDS, Field()), STEP.value * bits // 32
    for field, x in values.items():
        dtype = "bfloat16" if x.dtype == NUMPY_TYPES["bfloat16"] else x.dtype.name
        span = min(256 // x.size, STEP.value)
        fields[field] = Field(line, dtype, 4 // x.itemsize, span)
        line += ceil_div(STEP.value // span * x.itemsize, 4)
    codes, zero = _CODE_KINDS.get(name, "integers"), _NIBBLE_ZEROS.get(name, 128)
    sizes = int.from_bytes(IQ_LEVELS[name].sizes, "little") if name in IQ_LEVELS else 0
    return Layout(format.group, bits, codes, sizes, zero, line * PANEL.value, **fields)


@np.errstate(invalid="ignore")
def _split(format: BlockFormat, stored: HostArray) -> tuple[HostArray, dict[str, HostArray]]:
    """Returns the rows' unsigned codes and their fields, each as [rows, values]."""
    blocks, names = stored.copy().view(format.dtype), format.dtype.names or ()
    fields: dict[str, HostArray] = {"scale": blocks["scale"].copy()} if "scale" in names else {}
    if format.name == "FP8_32":
        # Kernels widen a NaN code as if it were a number, so its group's scale carries the NaN.
        fields["scale"][(blocks["codes"] & 0x7F == 0x7F).any(-1)] = np.nan
        return blocks["codes"].reshape(len(blocks), -1), fields
    if _CODE_KINDS.get(format.name) == "E2M1":
        packed, scales = blocks["codes"].reshape(len(blocks), -1, 16), format.decode(stored).scales
        codes = np.concatenate([packed & 15, packed >> 4], -1)
        codes[codes == 8] = 0  # the formats have no -0
        if format.name == "MXFP4":  # whose scales are powers of two
            scales = (scales.view(np.uint32) >> 16).astype(np.uint16)
        return codes.reshape(len(blocks), -1), {"scale": scales}
    if levels := IQ_LEVELS.get(format.name):
        fields["scale"] = blocks["scale"].astype(np.float32) * levels.unit
    if "offset" in names:
        fields["offset"] = blocks["offset"]
    if "minimum" in names:
        fields["offset"], blocks["minimum"] = -blocks["minimum"], -1
    if "scales" in names:
        # So that decoding gives the groups' own factors.
        blocks["scale"] = 1 / levels.unit if levels else 1
    decoded = format.decode(blocks.view(np.uint8))
    codes = decoded.codes.reshape(*blocks.shape, -1) + _NIBBLE_ZEROS.get(format.name, 128)
    if "scales" in names:
        fields["subscale"] = decoded.scales.astype(np.int8)
    if "minimum" in names and decoded.offsets is not None:
        fields["suboffset"] = decoded.offsets.astype(np.int8)
    if "zero" in names:
        codes += blocks["zero"][..., None]
        fields["zero"] = (blocks["zero"] + _NIBBLE_ZEROS.get(format.name, 128)).astype(np.float16)
    if levels:
        nibbles, sizes = np.zeros(256, np.uint8), np.array(levels.sizes)
        nibbles[sizes], nibbles[-sizes] = range(len(sizes)), range(8, 8 + len(sizes))
        codes = nibbles[codes]
    return codes.astype(np.uint8).reshape(len(blocks), -1), fields


def pack(format: BlockFormat, stored: HostArray) -> tuple[HostArray, HostArray]:
    """Returns the words of codes [rows, steps, runs, c, b] and of fields [rows, steps, lines]."""
    layout, (codes, fields) = layout_of(format.name), _split(format, stored)
    shape, width = (len(stored), ceil_div(codes.shape[1], STEP.value)), codes.shape[1]

    def by_step(x: HostArray, span: int, padding: int = 0) -> HostArray:
        bits = x.view(f"u{x.itemsize}").repeat(width // span // x.shape[1], 1)
        bits = np.pad(bits, [(0, 0), (0, -width % STEP.value // span)], constant_values=padding)
        bits = bits.reshape(*shape, -1)
        return np.pad(bits, [(0, 0), (0, 0), (0, -bits.shape[2] % (4 // x.itemsize))])

    # The axes are [rows, steps, runs, b, n, j, c, e].
    codes = by_step(codes, 1).reshape(*shape, -1, 2, 8 // layout.bits, 2, 4, 2)
    codes = codes[..., 0, :, :, :] | codes[..., -1, :, :, :] << (8 - layout.bits)
    words = np.einsum("...bjce->...cbej", codes).reshape(*shape, -1, 4, 8).view(np.int32)
    # The padding's fields are -0, so that its terms change no sum.
    lines = [
        by_step(x, getattr(layout, name).span, 1 << 8 * x.itemsize - 1).view(np.int32)
        for name, x in fields.items()
    ]
    return words, np.concatenate(lines, -1)


@inline
def panels_of(matrix: tl.tuple, columns: tl.tensor, LAYOUT: tl.constexpr) -> tl.tensor:
    """Points to each column's panel, or to the last one for a column that does not exist."""
    weights, num_sums, depth = matrix
    panels = tl.minimum(columns, num_sums - 1) // PANEL
    return weights + panels.to(tl.int64) * (depth // STEP * LAYOUT.step_words)


@inline
def fields_of(matrix: tl.tuple, columns: tl.tensor, LAYOUT: tl.constexpr) -> tl.tensor:
    return panels_of(matrix, columns, LAYOUT) + columns % PANEL


# The functions below take such pointers, which may have moved on by whole steps, and name a weight
# by its distance `k` from there. What a `mask` leaves out is zero.


@inline
def _load(words: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.load(words) if mask is None else tl.load(words, mask, other=0)


@inline
def _load_field(
    fields: tl.tensor, k: tl.tensor, mask: tl.tensor, NAME: tl.constexpr, LAYOUT: tl.constexpr
) -> tl.tensor:
    """Returns float32. Whole words are loaded, as nothing narrower can be fetched ahead."""
    FIELD: tl.constexpr = getattr(LAYOUT, NAME)
    line = FIELD.first_line + k % STEP.value // (FIELD.span * FIELD.per_word)
    word = _load(fields + (k // STEP * LAYOUT.step_words + line * PANEL), mask)
    word >>= k % STEP.value // FIELD.span % FIELD.per_word * (32 // FIELD.per_word)
    if FIELD.dtype == "float32":
        value = word.to(tl.float32, bitcast=True)
    elif FIELD.dtype == "bfloat16":
        value = (word << 16).to(tl.float32, bitcast=True)
    elif FIELD.dtype == "float16":
        value = word.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)
    else:
        value = word.to(tl.int8).to(tl.float32)
    return value


@inline
def load_scales(
    fields: tl.tensor, k: tl.tensor, mask: tl.tensor, LAYOUT: tl.constexpr
) -> tl.tensor:
    scales = _load_field(fields, k, mask, "scale", LAYOUT)
    if LAYOUT.subscale.span:
        scales *= _load_field(fields, k, mask, "subscale", LAYOUT)
    return scales


@inline
def load_offsets(
    fields: tl.tensor, k: tl.tensor, mask: tl.tensor, LAYOUT: tl.constexpr
) -> tl.tensor:
    offsets = _load_field(fields, k, mask, "offset", LAYOUT)
    if LAYOUT.suboffset.span:
        offsets = multiply(offsets, _load_field(fields, k, mask, "suboffset", LAYOUT))
    return offsets


@inline
def _half(pairs: tl.tensor, e: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Returns the low half of each word where `e` is 0, and elsewhere the high half."""
    if INTERPRETED:
        low, high = pairs.to(tl.int16), (pairs >> 16).to(tl.int16)
    else:
        # With these moves the assembler keeps the pair in one register, and emits no shift.
        low = tl.inline_asm_elementwise("mov.b32 {$0, _}, $1;", "=h,r", [pairs], tl.int16, True, 1)
        high = tl.inline_asm_elementwise("mov.b32 {_, $0}, $1;", "=h,r", [pairs], tl.int16, True, 1)
    return tl.where(e == 0, low, high).to(DTYPE, bitcast=True)


@inline
def _and_or(a: tl.tensor, MASK: tl.constexpr, b: tl.tensor) -> tl.tensor:
    """Returns `a & MASK | b`, in the one instruction that the compiler does not find."""
    if INTERPRETED:
        bits = a & MASK | b
    else:
        bits = tl.inline_asm_elementwise(
            "lop3.b32 $0, $1, $2, $3, 0xEA;", "=r,r,r,r", [a, MASK, b], tl.uint32, True, 1
        )
    return bits


@inline
def _look_up(indices: tl.tensor, TABLE: tl.constexpr) -> tl.tensor:
    """Each half of `indices` is from 0 to 7. Its low byte becomes that byte of the table."""
    if INTERPRETED:
        table = tl.full((), TABLE, tl.int64)
        low, high = table >> (indices & 7) * 8 & 255, table >> (indices >> 16) * 8 & 255
        found = (low | high << 16).to(tl.uint32)
    else:
        operands = [TABLE & 0xFFFFFFFF, TABLE >> 32, indices | indices >> 8]
        found = tl.inline_asm_elementwise(
            "prmt.b32 $0, $1, $2, $3;", "=r,r,r,r", operands, tl.uint32, True, 1
        )
    return found


@inline
def _widen_codes(
    pairs: tl.tensor, e: tl.tensor, DTYPE: tl.constexpr, LAYOUT: tl.constexpr
) -> tl.tensor:
    """Each half of `pairs` has a code in its lowest bits. Integers come back as 1024 + code."""
    pairs = pairs.to(tl.uint32)
    if LAYOUT.codes == "integers":
        MASK: tl.constexpr = 0x000F000F if LAYOUT.bits == 4 else 0x00FF00FF
        values = _half(_and_or(pairs, MASK, 0x64006400), e, tl.float16)
    elif LAYOUT.codes == "levels":  # as +-(1024 + size) less +-1024
        bases = _and_or(pairs << 12, 0x80008000, 0x64006400)
        raised = _and_or(_look_up(pairs & 0x00070007, LAYOUT.sizes), 0x00FF00FF, bases)
        values = _half(raised, e, tl.float16) - _half(bases, e, tl.float16)
    else:
        # A small float's bits move into a wider one, and a product mends the exponent's bias.
        # NumPy has no bfloat16 to do that in.
        WIDE: tl.constexpr = tl.float16 if INTERPRETED or tl.float32 == DTYPE else DTYPE
        IS_FP8: tl.constexpr = LAYOUT.codes == "E4M3"  # or else the codes are twice E2M1's values
        SIGNS: tl.constexpr = 0x00800080 if IS_FP8 else 0x00080008
        sizes = (pairs & SIGNS - 0x00010001) << WIDE.fp_mantissa_width - (3 if IS_FP8 else 1)
        values = _half(_and_or(pairs << 16 - LAYOUT.bits, 0x80008000, sizes), e, WIDE)
        values *= tl.full((), 2.0 ** (WIDE.exponent_bias - (7 if IS_FP8 else 0)), WIDE)
        if WIDE != DTYPE:
            values = narrow(values.to(tl.float32), DTYPE)
    return values


@inline
def _run_offset(k: tl.tensor, LAYOUT: tl.constexpr) -> tl.tensor:
    return k // STEP * LAYOUT.step_words + k % STEP.value // (256 // LAYOUT.bits) * RUN


@inline
def load_runs(
    panels: tl.tensor, k: tl.tensor, mask: tl.tensor, DTYPE: tl.constexpr, LAYOUT: tl.constexpr
) -> tl.tensor:
    """Returns the codes of n runs as [n, 16 columns, weights], which no thread has to exchange."""
    NIBBLES: tl.constexpr = 8 // LAYOUT.bits
    runs = (panels + _run_offset(k, LAYOUT))[:, None, None, None, None] + tl.arange(0, RUN)
    if mask is not None:
        mask = mask[:, None, None, None, None]
    n, j = tl.arange(0, NIBBLES)[:, None, None, None], tl.arange(0, 2)[:, None, None]
    pairs = _load(runs, mask) >> 4 * n + 8 * j
    codes = _widen_codes(pairs, tl.arange(0, 2)[:, None], DTYPE, LAYOUT)
    # [run, n, j, e, r, c, b, h] becomes [run, h, r, b, n, j, c, e].
    codes = tl.reshape(codes, (runs.shape[0], NIBBLES, 2, 2, 8, 4, 2, 2))
    codes = tl.permute(codes, (0, 7, 4, 6, 1, 2, 5, 3))
    return tl.reshape(codes, (runs.shape[0], PANEL, 32 * NIBBLES))


@inline
def load_column(
    panel: tl.tensor, column: tl.tensor, k: tl.tensor, mask: tl.tensor, LAYOUT: tl.constexpr
) -> tl.tensor:
    """Returns single codes of one of a panel's columns."""
    NIBBLES: tl.constexpr = 8 // LAYOUT.bits
    word = column % 8 * 16 + k % 8 // 2 * 4 + k // (16 * NIBBLES) % 2 * 2 + column // 8
    pairs = _load(panel + _run_offset(k, LAYOUT) + word, mask)
    return _widen_codes(pairs >> k // 16 % NIBBLES * 4 + k // 8 % 2 * 8, k % 2, tl.float32, LAYOUT)


@inline
def subtract_zero(
    codes: tl.tensor, fields: tl.tensor, k: tl.tensor, mask: tl.tensor, LAYOUT: tl.constexpr
) -> tl.tensor:
    """Turns integer codes into their values. `codes` has one more axis than `fields`."""
    if LAYOUT.zero.span:
        zeros = _load_field(fields, k, mask, "zero", LAYOUT)
        codes -= tl.expand_dims(zeros + 1024.0, -1).to(tl.float16)
    elif LAYOUT.codes == "integers":
        codes -= tl.full((), 1024 + LAYOUT.common_zero, tl.float16)
    return codes
