"""GGML's types that no kernel reads. As they load, they become formats that hold the same values.

An IQ type's block indexes a table, its grid, whose entries are four or eight weights. Looking them
up would hold back every matmul, so it is done once, here. The grids are the `gguf` package's.
Codes are handled eight at a time, as the bytes of a uint64.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields, replace
from functools import cache
from typing import Any, NamedTuple, Self

import numpy as np

from samebit.kernels.block_formats import FORMATS
from samebit.kernels.dtypes import FloatType, HostArray
from samebit.workers.loading.tensors import StoredTensor
from samebit.workers.protocol import CheckpointError

_Fields = dict[str, Any]  # of the new blocks


@cache
def _grid(kind: str, lowest: int) -> HostArray:
    """Returns a grid with a byte for each weight: `lowest` plus the rank of its value."""
    import gguf

    quant = getattr(gguf.quants, kind)
    quant.init_grid()
    ranks: HostArray = np.searchsorted(quant.grid_map, quant.grid) + lowest
    return ranks.astype(np.uint8).view(f"u{quant.grid_shape[1]}").ravel()


@cache
def _flips(bits: int, num_signs: int) -> HostArray:
    """Returns, for each byte of signs, the mask that negates those of eight codes."""
    signs = [x | x.bit_count() % 2 << 7 if num_signs == 7 else x for x in range(2**num_signs)]
    ones = np.unpackbits(np.array(signs, np.uint8), bitorder="little")
    return np.asarray(ones * (2**bits - 1)).view(np.uint64)


def _signed(kind: str, bits: int, indices: HostArray, signs: HostArray, count: int) -> HostArray:
    """Returns codes as ranks, so that a negative level's is the complement of a positive one's."""
    codes = _grid(kind, 2 ** (bits - 1)).take(indices.ravel()).view(np.uint64)
    return np.asarray(codes ^ _flips(bits, count).take(signs.ravel()))


def _four_bits(codes: HostArray) -> HostArray:
    a, b, c, d = codes.reshape(-1, 4).T
    return np.stack([a | c << 4, b | d << 4], -1).view(np.uint8)


def _three_bits(codes: HostArray) -> HostArray:
    a, b, c, d, e, f, g, h = codes.view(np.uint32).reshape(-1, 8).T
    spread = g << 6 & 0xC0C0C0C0, h << 6 & 0xC0C0C0C0, g << 4 & 0x40404040 | h << 5 & 0x80808080
    words = a | d << 3 | spread[0], b | e << 3 | spread[1], c | f << 3 | spread[2]
    return np.stack(words, -1).view(np.uint8)


def _nibbles(values: HostArray) -> HostArray:
    flat = values.astype(np.uint8).ravel()
    return np.asarray(flat[::2] | flat[1::2] << 4)


def _in_fours(words: HostArray, bits: int) -> HostArray:
    """Returns the four lowest fields of each word, in a new last axis."""
    return np.stack([words >> bits * i & 2**bits - 1 for i in range(4)], -1)


def _iq1(low: HostArray, high: HostArray, is_below: HostArray) -> _Fields:
    a, b, c, d = _grid("IQ1_S", 0).take(low.ravel() | high.ravel() << 8).reshape(-1, 4).T
    codes = (a | b << 2 | c << 4 | d << 6).view(np.uint8)
    return dict(codes=codes, high=np.packbits(~is_below.ravel(), bitorder="little"))


def _iq1_s(block: HostArray) -> _Fields:
    words = block["high"]
    codes = _iq1(block["low"], _in_fours(words, 3), (words >> 15 == 1).repeat(4))
    return dict(codes, scale=block["scale"], scales=(words >> 12 & 7) * 0x11)


def _iq1_m(block: HostArray) -> _Fields:
    high, words = _in_fours(block["high"], 4), block["scales"]
    scale = _nibbles(words >> 12).view(np.float16)
    codes = _iq1(block["low"], high & 7, high >= 8)
    return dict(codes, scale=scale, scales=_nibbles(_in_fours(words, 3)))


def _iq2_xxs(block: HostArray) -> _Fields:
    indices, words = block["words"][:, ::2].copy().view(np.uint8), block["words"][:, 1::2]
    codes = _three_bits(_signed("IQ2_XXS", 3, indices, _in_fours(words, 7), 7))
    return dict(codes=codes, scale=block["scale"], scales=(words >> 28) * 0x11)


def _iq2_xs(block: HostArray) -> _Fields:
    codes = _three_bits(_signed("IQ2_XS", 3, block["words"] & 511, block["words"] >> 9, 7))
    return dict(codes=codes, scale=block["scale"], scales=block["scales"])


def _iq2_s(block: HostArray) -> _Fields:
    high = _in_fours(block["high"].ravel(), 2).astype(np.uint16).reshape(-1, 32)
    codes = _three_bits(_signed("IQ2_S", 3, block["low"] | high << 8, block["signs"], 8))
    return dict(codes=codes, scale=block["scale"], scales=block["scales"])


def _iq3_xxs(block: HostArray) -> _Fields:
    codes = _four_bits(_signed("IQ3_XXS", 4, block["low"], _in_fours(block["words"], 7), 7))
    return dict(codes=codes, scale=block["scale"], scales=_nibbles(block["words"] >> 28))


def _iq3_s(block: HostArray) -> _Fields:
    high = np.unpackbits(block["high"], bitorder="little").astype(np.uint16).reshape(-1, 64)
    codes = _four_bits(_signed("IQ3_S", 4, block["low"] | high << 8, block["signs"], 8))
    return dict(codes=codes, scale=block["scale"], scales=block["scales"])


def _nvfp4(block: HostArray) -> _Fields:
    """GGML pairs codes that are 8 apart, and takes a scale of NaN for zero."""
    packed, low = block["codes"].ravel().view(np.uint64), np.uint64(0x0F0F0F0F0F0F0F0F)
    codes = _four_bits(np.stack([packed & low, packed >> 4 & low], -1))
    scales = np.where(block["scales"] == 0x7F, 0, block["scales"])
    return dict(codes=codes, scale=np.ones(len(block)), scales=scales)


class GgmlType(NamedTuple):
    format: str  # that it becomes, whose blocks have as many weights
    dtype: np.dtype[Any]
    repack: Callable[[HostArray], _Fields]


def _type(format: str, repack: Callable[[HostArray], _Fields], **layout: str) -> GgmlType:
    return GgmlType(format, np.dtype(list(layout.items())), repack)


REPACKED: Mapping[str, GgmlType] = {
    "IQ1_S": _type("IQ1_2BIT", _iq1_s, scale="f2", low="32u1", high="8u2"),
    "IQ1_M": _type("IQ1_2BIT", _iq1_m, low="32u1", high="8u2", scales="4u2"),
    "IQ2_XXS": _type("IQ2_3BIT", _iq2_xxs, scale="f2", words="16u4"),
    "IQ2_XS": _type("IQ2_3BIT", _iq2_xs, scale="f2", words="32u2", scales="8u1"),
    "IQ2_S": _type(
        "IQ2_3BIT", _iq2_s, scale="f2", low="32u1", signs="32u1", high="8u1", scales="8u1"
    ),
    "IQ3_XXS": _type("IQ3_XXS_4BIT", _iq3_xxs, scale="f2", low="64u1", words="8u4"),
    "IQ3_S": _type(
        "IQ3_S_4BIT", _iq3_s, scale="f2", low="64u1", high="8u1", signs="32u1", scales="4u1"
    ),
    "NVFP4": _type("NVFP4_SCALED", _nvfp4, scales="4u1", codes="32u1"),
}


def repack(stored: HostArray, kind: str) -> HostArray:
    """Turns uint8 rows of a GGML type's blocks into an array of its format's blocks."""
    format, dtype, convert = REPACKED[kind]
    source = stored.view(dtype)
    blocks = np.zeros(source.shape, FORMATS[format].dtype)
    for name, values in convert(source.ravel()).items():
        blocks[name] = values.reshape(blocks[name].shape)
    return blocks


@dataclass(frozen=True, eq=False, kw_only=True)
class RepackedTensor(StoredTensor):
    """A tensor of one of those types. Its `stored_type` is the format that it is read in."""

    ggml_type: str
    source: StoredTensor  # which reads the file, on a disk or on the hub
    scale: StoredTensor | None = None  # of an NVFP4 matrix, or of each one in a stack

    def read(self, start: int, stop: int, dtype: FloatType) -> HostArray:
        blocks = repack(self.read_raw(start, stop), self.ggml_type)
        if self.scale is not None:
            scales = self.scale.read(0, self.scale.shape[0], "float32")
            if not np.isfinite(scales).all():
                raise CheckpointError(f"{self.scale.name} holds NaN or infinity")
            blocks["scale"].T[...] = scales[start:stop] if len(scales) > 1 else scales
        return blocks.view(np.uint8)

    def entry(self, index: int) -> Self:
        scale = self.scale
        if scale is not None and scale.shape[0] > 1:
            scale = replace(scale.entry(index), shape=(1,))
        return replace(super().entry(index), scale=scale)

    def _read_into(self, buffer: memoryview, offset: int) -> None:
        self.source._read_into(buffer, offset)

    def _raw_layout(self) -> tuple[np.dtype[Any], tuple[int, ...]]:
        num_blocks = self.shape[-1] // FORMATS[self.stored_type].weights
        row_bytes = num_blocks * REPACKED[self.ggml_type].dtype.itemsize
        return np.dtype("u1"), (*self.shape[:-1], row_bytes)


def repacked(tensor: StoredTensor, kind: str) -> RepackedTensor:
    same = {field.name: getattr(tensor, field.name) for field in fields(StoredTensor)}
    return RepackedTensor(**same, ggml_type=kind, source=tensor)


def with_own_scales(tensors: Mapping[str, StoredTensor]) -> dict[str, StoredTensor]:
    """Moves each NVFP4 tensor's `.scale` into it, and leaves out activation and KV scales."""
    unused = (".input_scale", ".k_scale", ".v_scale")
    kept = {name: tensor for name, tensor in tensors.items() if not name.endswith(unused)}
    for name, tensor in tensors.items():
        if not (isinstance(tensor, RepackedTensor) and tensor.ggml_type == "NVFP4"):
            continue
        if scale := kept.pop(f"{name.removesuffix('.weight')}.scale", None):
            shape = tensor.shape[:-2] or (1,)
            if scale.stored_type != "F32" or scale.shape not in (shape, (1,)):
                raise CheckpointError(
                    f"{scale.name} is {scale.stored_type} {list(scale.shape)}, but {name} needs "
                    f"F32 {list(shape)}"
                )
            kept[name] = replace(tensor, scale=scale)
    return kept
