"""The stored formats of quantized weights, and what their bytes mean.

A row of a quantized matrix is a run of blocks, each with a fixed number of weights. Every format
comes down to `weight = scale * code + offset` in float32, where 16 or 32 neighbouring weights, a
group, share the scale and the offset. The formats with GGML's names have GGML's bytes.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np

from samebit.kernels.dtypes import HostArray, flushed

# Codes, scales and offsets, each with the axes [rows, blocks, ...].
_Parts = tuple[HostArray, HostArray, HostArray | None]


@dataclass(frozen=True)
class Decoded:
    codes: HostArray  # [rows, groups, group]: int16, or float32 for FP8 and F32
    scales: HostArray  # float32 [rows, groups]
    offsets: HostArray | None  # likewise

    def values(self) -> HostArray:
        """Returns the weights, as float32 [rows, in_features]."""
        with np.errstate(over="ignore", invalid="ignore"):
            values: HostArray = self.scales[..., None] * self.codes
            if self.offsets is not None:
                values += self.offsets[..., None]
        rows, groups, group = values.shape
        return values.reshape(rows, groups * group)


@dataclass(frozen=True)
class BlockFormat:
    name: str
    weights: int  # in a block
    group: int
    dtype: np.dtype[Any]  # a block's fields
    _parts: Callable[[HostArray], _Parts]

    @property
    def bytes(self) -> int:
        return self.dtype.itemsize

    @property
    def is_integer(self) -> bool:
        """Whether a product with these weights quantizes its activations."""
        return self.name not in ("FP8_32", "F32_32")

    def row_bytes(self, in_features: int) -> int:
        if in_features % self.weights:
            raise ValueError(
                f"in_features is {in_features}, but {self.name} needs a multiple of {self.weights}"
            )
        return in_features // self.weights * self.bytes

    def decode(self, rows: HostArray) -> Decoded:
        """Unpacks uint8 [rows, row_bytes] into codes, scales and offsets."""
        blocks = np.ascontiguousarray(rows).view(self.dtype)
        shape = (len(blocks), blocks.shape[1] * self.weights // self.group)
        with np.errstate(invalid="ignore"):
            codes, scales, offsets = self._parts(blocks)
        return Decoded(
            codes.reshape(*shape, self.group),
            scales.reshape(shape),
            None if offsets is None else offsets.reshape(shape),
        )


def _bit_fields(packed: HostArray, bits: int, run: int) -> HostArray:
    """Unpacks bit fields. Each run of bytes gives its lowest fields, then the next, and so on."""
    *outer, length = packed.shape
    runs = packed.reshape(*outer, length // run, 1, run)
    fields = runs >> np.arange(0, 8, bits, dtype=np.uint8)[:, None] & (2**bits - 1)
    return np.asarray(fields, np.int16).reshape(*outer, length * 8 // bits)


def _wide(field: HostArray) -> HostArray:
    return field.astype(np.float32)[..., None]


def _five_bits(block: HostArray) -> HostArray:
    return np.asarray(_bit_fields(block["codes"], 4, 16) + 16 * _bit_fields(block["high"], 1, 1))


def _q2_k(block: HostArray) -> _Parts:
    scales, minima = np.split(_bit_fields(block["scales"], 4, 16), 2, axis=-1)
    codes = _bit_fields(block["codes"], 2, 32)
    return codes, _wide(block["scale"]) * scales, -(_wide(block["minimum"]) * minima)


def _q3_k(block: HostArray) -> _Parts:
    scales = _bit_fields(block["scales"], 4, 8) + 16 * _bit_fields(block["high_scales"], 2, 4)
    codes = _bit_fields(block["codes"], 2, 32) + 4 * _bit_fields(block["high"], 1, 32)
    return codes - 4, _wide(block["scale"]) * (scales - 32), None


def _q4_k(block: HostArray) -> _Parts:
    # Eight 6-bit scales, and as many minima. The last four of each borrow the others' top bits.
    first, last = block["scales"][..., :8], _bit_fields(block["scales"][..., 8:], 4, 4)
    both = np.stack([first & 63, last + 16 * (first >> 6)], axis=-2)
    scales, minima = (part.reshape(*block.shape, 8) for part in np.split(both, 2, axis=-1))
    codes = _bit_fields(block["codes"], 4, 32)
    return codes, _wide(block["scale"]) * scales, -(_wide(block["minimum"]) * minima)


def _q5_k(block: HostArray) -> _Parts:
    codes, scales, offsets = _q4_k(block)
    return codes + 16 * _bit_fields(block["high"], 1, 32), scales, offsets


def _q6_k(block: HostArray) -> _Parts:
    codes = _bit_fields(block["codes"], 4, 64) + 16 * _bit_fields(block["high"], 2, 32)
    return codes - 32, _wide(block["scale"]) * block["scales"], None


def _q4_0(block: HostArray) -> _Parts:
    return _bit_fields(block["codes"], 4, 16) - 8, _wide(block["scale"]), None


def _q4_1(block: HostArray) -> _Parts:
    return _bit_fields(block["codes"], 4, 16), _wide(block["scale"]), _wide(block["offset"])


def _q5_0(block: HostArray) -> _Parts:
    return _five_bits(block) - 16, _wide(block["scale"]), None


def _q5_1(block: HostArray) -> _Parts:
    return _five_bits(block), _wide(block["scale"]), _wide(block["offset"])


def _q8_0(block: HostArray) -> _Parts:
    return block["codes"].astype(np.int16), _wide(block["scale"]), None


_IQ4_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_FP4_DOUBLED = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)


def _looked_up(block: HostArray, table: tuple[int, ...]) -> HostArray:
    return np.asarray(np.array(table, np.int16)[_bit_fields(block["codes"], 4, 16)])


def _iq4_nl(block: HostArray) -> _Parts:
    return _looked_up(block, _IQ4_LEVELS), _wide(block["scale"]), None


def _iq4_xs(block: HostArray) -> _Parts:
    scales = _bit_fields(block["scales"], 4, 1) + 16 * _bit_fields(block["high_scales"], 2, 1)
    return _looked_up(block, _IQ4_LEVELS), _wide(block["scale"]) * (scales - 32), None


def _mxfp4(block: HostArray) -> _Parts:
    scales = np.ldexp(np.float32(1), block["exponent"].astype(np.int32) - 128)
    return _looked_up(block, _FP4_DOUBLED), scales, None


def _nvfp4(block: HostArray) -> _Parts:
    """Each group's unsigned E4M3 scale is multiplied or divided by its tensor's, in float32."""
    halved, whole = _e4m3(block["scales"] & 0x7F) / 2, flushed(_wide(block["scale"]))
    with np.errstate(over="ignore", divide="ignore"):
        scales = np.where(block["divides"][..., None], halved / whole, halved * whole)
    return _looked_up(block, _FP4_DOUBLED), flushed(scales), None


class Levels(NamedTuple):
    """A repacked IQ format's weights are `scale * unit * (2 * s + 1) * level`, for a 4-bit `s`."""

    sizes: tuple[int, ...]  # of the levels, each of which comes with both signs
    unit: float


IQ_LEVELS = MappingProxyType(
    {
        "IQ1_2BIT": Levels((1, 7, 9, 15, 17), 1 / 8),
        "IQ2_3BIT": Levels((8, 25, 43, 43), 1 / 8),
        "IQ3_XXS_4BIT": Levels((2, 6, 10, 14, 18, 22, 26, 31), 1 / 2),
        "IQ3_S_4BIT": Levels((1, 3, 5, 7, 9, 11, 13, 15), 1),
    }
)


def _three_bits(packed: HostArray) -> HostArray:
    """Twelve bytes hold 12 codes in bits 0 to 2, 12 in bits 3 to 5, and 8 in the bits left."""
    runs = packed.reshape(*packed.shape[:-1], -1, 12)
    last = runs[..., :8] >> 6 | _bit_fields(runs[..., 8:] >> 6, 1, 4)[..., :8] << 2
    return np.concatenate([runs & 7, runs >> 3 & 7, last], -1)


def _iq(block: HostArray, levels: Levels, bits: int) -> _Parts:
    if bits == 2:  # each eight codes share a bit that moves them from 1 below to 1 above
        shifts = _bit_fields(block["high"], 1, 1).repeat(8, -1)
        codes = 8 * _bit_fields(block["codes"], 2, 8) + 2 * shifts - 9
    else:  # a code is its level's rank
        ranks = _three_bits(block["codes"]) if bits == 3 else _bit_fields(block["codes"], 4, 16)
        codes = np.sort(np.outer([-1, 1], levels.sizes), None).astype(np.int16)[ranks]
    factors = 2 * _bit_fields(block["scales"], 4, 1) + 1
    return codes, _wide(block["scale"]) * levels.unit * factors, None


def _less_zero(block: HostArray, codes: HostArray) -> _Parts:
    scales = _wide(block["scale"]).repeat(codes.shape[-1] // 32, axis=-1)
    return codes - block["zero"].astype(np.int16)[..., None], scales, None


def _int4(block: HostArray) -> _Parts:
    return _less_zero(block, _bit_fields(block["codes"], 4, 16))


def _int8(block: HostArray) -> _Parts:
    return _less_zero(block, block["codes"])


def _e4m3(codes: HostArray) -> HostArray:
    """Decodes E4M3, with 480 for NaN. In a float16, its bits stand for 2^-8 of its value."""
    bits = codes.astype(np.uint16)
    return ((bits & 0x80) << 8 | (bits & 0x7F) << 7).view(np.float16).astype(np.float32) * 256


def _fp8(block: HostArray) -> _Parts:
    codes = np.where(block["codes"] & 0x7F == 0x7F, np.float32("nan"), _e4m3(block["codes"]))
    return codes, _wide(block["scale"]), None


def _f32(block: HostArray) -> _Parts:
    return block["floats"], np.ones(block.shape, np.float32), None


def _format(
    name: str, weights: int, parts: Callable[[HostArray], _Parts], group: int = 32, **fields: str
) -> BlockFormat:
    return BlockFormat(name, weights, group, np.dtype(list(fields.items())), parts)


def _iq_format(name: str, bits: int, group: int, **more: str) -> BlockFormat:
    parts = partial(_iq, levels=IQ_LEVELS[name], bits=bits)
    fields = {"scales": f"{128 // group}u1", **more, "codes": f"{32 * bits}u1", "scale": "f2"}
    return _format(name, 256, parts, group, **fields)


_ALL = (
    _format("Q4_0", 32, _q4_0, scale="f2", codes="16u1"),
    _format("Q4_1", 32, _q4_1, scale="f2", offset="f2", codes="16u1"),
    _format("Q5_0", 32, _q5_0, scale="f2", high="4u1", codes="16u1"),
    _format("Q5_1", 32, _q5_1, scale="f2", offset="f2", high="4u1", codes="16u1"),
    _format("Q8_0", 32, _q8_0, scale="f2", codes="32i1"),
    _format("Q2_K", 256, _q2_k, 16, scales="16u1", codes="64u1", scale="f2", minimum="f2"),
    _format(
        "Q3_K",
        256,
        _q3_k,
        16,
        high="32u1",
        codes="64u1",
        scales="8u1",
        high_scales="4u1",
        scale="f2",
    ),
    _format("Q4_K", 256, _q4_k, scale="f2", minimum="f2", scales="12u1", codes="128u1"),
    _format(
        "Q5_K", 256, _q5_k, scale="f2", minimum="f2", scales="12u1", high="32u1", codes="128u1"
    ),
    _format("Q6_K", 256, _q6_k, 16, codes="128u1", high="64u1", scales="16i1", scale="f2"),
    _format("IQ4_NL", 32, _iq4_nl, scale="f2", codes="16u1"),
    _format("IQ4_XS", 256, _iq4_xs, scale="f2", high_scales="2u1", scales="4u1", codes="128u1"),
    _format("MXFP4", 32, _mxfp4, exponent="u1", codes="16u1"),
    # These hold GPTQ, AWQ and compressed-tensors weights as scale * (code - zero). Each 32 4-bit
    # codes lie as in Q4_0. `zero` is from 0 to 16 for those, and from -128 to 128 for 8-bit codes.
    _format("INT4_32", 32, _int4, scale="f4", zero="u1", codes="16u1"),
    _format("INT4_128", 128, _int4, scale="f4", zero="u1", codes="64u1"),
    _format("INT8_32", 32, _int8, scale="f4", zero="i2", codes="32i1"),
    _format("INT8_128", 128, _int8, scale="f4", zero="i2", codes="128i1"),
    _format("FP8_32", 32, _fp8, scale="f4", codes="32u1"),
    _format("F32_32", 32, _f32, floats="32f4"),  # for a float32 matrix in a 16-bit model
    # Every block repeats its tensor's scale, so that rows of several tensors can share a matrix.
    _format("NVFP4_SCALED", 64, _nvfp4, 16, scale="f4", scales="4u1", codes="32u1", divides="u1"),
    # GGML's IQ1, IQ2 and IQ3 types index tables of weights. These hold a code for each weight.
    _iq_format("IQ1_2BIT", 2, 16, high="4u1"),
    _iq_format("IQ2_3BIT", 3, 16),
    _iq_format("IQ3_XXS_4BIT", 4, 32),
    _iq_format("IQ3_S_4BIT", 4, 32),
)
FORMATS = {format.name: format for format in _ALL}


def quantize(values: HostArray, format: str) -> HostArray:
    """Turns float32 [rows, in_features] into uint8 [rows, row_bytes] of Q8_0 or Q4_0."""
    import gguf

    # NaN and infinity have no code, and which one they would get differs between machines.
    if not np.isfinite(values).all():
        raise ValueError("NaN or infinity cannot be quantized")
    # It takes 16 rows at a time, and blocks are independent, so give it rows of a good length.
    rows = values.reshape(-1, math.gcd(values.size, 4096))
    return gguf.quantize(rows, gguf.GGMLQuantizationType[format]).reshape(len(values), -1)
