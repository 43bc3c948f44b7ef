"""Quantized safetensors: a layer's codes, scales and zero points become one matrix of blocks.

No weight changes its value. Sizes are taken from the tensors, so layers may differ in bits and in
group size, and any layer may have stayed in floats.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

import msgspec
import numpy as np
from msgspec import Struct

from samebit.kernels.block_formats import FORMATS
from samebit.kernels.dtypes import FloatType, HostArray, convert
from samebit.workers.loading.tensors import FLOAT_TYPES, StoredTensor, Tensor, label, pieces
from samebit.workers.protocol import CheckpointError

# They calibrate activations or the KV cache, which are never scaled from a checkpoint here.
_CALIBRATION = (
    "input_scale",
    "input_scale_ub",
    "input_zero_point",
    "input_global_scale",
    "activation_scale",
    "output_scale",
    "q_scale",
    "k_scale",
    "v_scale",
    "kv_scale",
)
_AWQ_NIBBLES = [0, 4, 1, 5, 2, 6, 3, 7]  # where each of eight neighbouring rows lies in a word


class _Weights(Struct):
    type: Literal["int", "float"] = "int"
    num_bits: Literal[4, 8] = 8
    group_size: int | None = None
    block_structure: tuple[int, int] | None = None


class _Group(Struct):
    weights: _Weights | None = None
    format: str | None = None


class _Sparsity(Struct):
    format: Literal["dense"] = "dense"


class Settings(Struct):
    """What `quantization_config` may hold, for all methods."""

    quant_method: str = ""
    # GPTQ and AWQ
    bits: Literal[4, 8] = 4
    group_size: int = -1
    checkpoint_format: str | None = None
    version: str | None = None
    # FP8
    weight_block_size: tuple[int, int] | None = None
    # compressed-tensors
    format: str | None = None
    config_groups: dict[str, _Group] = {}
    sparsity_config: _Sparsity | None = None
    transform_config: dict[str, Any] | None = None

    def tiles(self) -> list[tuple[int, int]]:
        """The rows and columns that are said to share a scale. The last tile may be cut short."""
        schemes = [group.weights for group in self.config_groups.values() if group.weights]
        tiles = [self.weight_block_size, (1, self.group_size)]
        tiles += [scheme.block_structure or (1, scheme.group_size or 0) for scheme in schemes]
        return [tile for tile in tiles if tile and min(tile) > 0]


class _Layer:
    """The tensors of one module, by the last part of their names."""

    def __init__(self, name: str, parts: dict[str, StoredTensor], settings: Settings) -> None:
        self.name, self.unused, self.settings = name, parts, settings
        self.used: list[StoredTensor] = []

    def take(self, part: str, *types: str, shape: tuple[int, ...] | None = None) -> StoredTensor:
        """Without a `shape`, any matrix."""
        if (tensor := self.unused.pop(part, None)) is None:
            raise CheckpointError(f"the checkpoint lacks {self.name}.{part}")
        if shape is None and len(tensor.shape) < 2 and set(tensor.shape) <= {1}:
            tensor = replace(tensor, shape=(1, 1))  # one number for the layer
        fits = tensor.shape == shape if shape else len(tensor.shape) == 2 and 0 not in tensor.shape
        if not fits or tensor.stored_type not in types:
            raise self.refuse(
                f"{part} is {tensor.stored_type} {list(tensor.shape)}, where "
                f"{' or '.join(types)} {list(shape) if shape else '[rows, columns]'} is needed"
            )
        self.used.append(tensor)
        return tensor

    def bits(self, num_words: int, num_codes: int) -> int:
        if 32 * num_words not in (4 * num_codes, 8 * num_codes):
            raise self.refuse(f"it has {32 * num_words / num_codes:g} bits a weight, not 4 or 8")
        return 32 * num_words // num_codes

    def refuse(self, problem: str) -> CheckpointError:
        return CheckpointError(
            f"{self.name} cannot be read as {self.settings.quant_method}: {problem}"
        )


@dataclass(frozen=True)
class _Rows:
    """Some rows of a layer, unpacked."""

    codes: Callable[[int, int], HostArray]  # uint8 [rows, columns], counted from the first row
    scales: HostArray  # [tiles, tiles], for the whole layer
    zeros: HostArray | int = 0  # likewise, and to be subtracted from the codes


@dataclass(frozen=True, eq=False, kw_only=True)
class _Packed(Tensor):
    parts: list[StoredTensor]
    meaning: str  # all that decides how the parts are read
    tile: tuple[int, int]
    unpack: Callable[[int, int], _Rows]

    def pieces(self, start: int, stop: int) -> Iterator[tuple[int, int]]:
        """One, as GPTQ and AWQ store a row all over the tensor. It is held whole, packed."""
        if start < stop:
            yield start, stop

    def contents(self, dtype: FloatType) -> Iterator[HostArray]:
        layout = [(part.stored_type, part.shape) for part in self.parts]
        yield label(f"{self.meaning} {self.stored_type} {self.tile} {layout}")
        for part in self.parts:
            for start, stop in part.pieces(0, part.shape[0]):
                yield part.read_raw(start, stop)

    def read(self, start: int, stop: int, dtype: FloatType) -> HostArray:
        format, width = FORMATS[self.stored_type], self.shape[1]
        blocks = np.empty((stop - start, width // format.weights), format.dtype)
        rows = self.unpack(start, stop)
        zeros = np.broadcast_to(rows.zeros, rows.scales.shape).astype(np.int16)
        columns = np.arange(0, width, format.weights) // self.tile[1]
        for first, last in pieces(start, stop, width):
            codes = rows.codes(first - start, last - start)
            if self.column_order is not None:
                codes = codes[:, self.column_order]
            tiles = np.ix_(np.arange(first, last) // self.tile[0], columns)
            _fill(
                blocks[first - start : last - start],
                format.name,
                codes,
                rows.scales[tiles],
                zeros[tiles],
            )
        return blocks.view(np.uint8)


def _fill(
    blocks: HostArray, format: str, codes: HostArray, scales: HostArray, zeros: HostArray
) -> None:
    if format.startswith(("INT4", "MXFP4")):
        halves = codes.reshape(len(codes), -1, 2, 16)
        codes = halves[:, :, 0] | halves[:, :, 1] << 4
    elif format.startswith("INT8"):
        codes, zeros = (codes ^ 0x80).view(np.int8), zeros - 128
    blocks["codes"] = codes.reshape(blocks["codes"].shape)
    blocks["exponent" if format == "MXFP4" else "scale"] = scales
    if format.startswith("INT"):
        blocks["zero"] = zeros


def _whole(tensor: StoredTensor) -> HostArray:
    return tensor.read_raw(0, tensor.shape[0])


def _scales(tensor: StoredTensor) -> HostArray:
    if tensor.stored_type in FLOAT_TYPES:
        return convert(_whole(tensor), "float32")
    return np.ldexp(np.float32(1), _whole(tensor).astype(np.int32) - 127)


def _split(words: HostArray, bits: int) -> HostArray:
    """The 4- or 8-bit fields along each row, the lowest first."""
    data = np.ascontiguousarray(words).view(np.uint8)
    if bits == 8:
        return data
    wide = data.astype("<u2")
    return ((wide | wide << 4) & 0x0F0F).view(np.uint8)


def _join(
    layer: _Layer,
    kind: str,
    shape: tuple[int, int],
    grid: tuple[int, ...],
    unpack: Callable[[int, int], _Rows],
    groups: HostArray | None = None,
) -> _Packed:
    """`grid` is the shape of the scales, and `groups` holds the tile of each column."""
    exact = (shape[0] // grid[0], shape[1] // grid[1])
    for tile in (*layer.settings.tiles(), exact):
        if 0 not in tile and (-(-shape[0] // tile[0]), -(-shape[1] // tile[1])) == grid:
            break
    else:
        raise layer.refuse(f"{list(grid)} scales do not tile a matrix of {list(shape)}")
    if shape[1] % 32 or tile[1] % 32:
        raise layer.refuse(f"32 does not divide its {shape[1]} columns, or its groups of {tile[1]}")
    order = None
    if groups is not None and not np.array_equal(groups, plain := np.arange(shape[1]) // tile[1]):
        order = np.argsort(groups, kind="stable").astype(np.int32)
        if not np.array_equal(groups[order], plain):
            raise layer.refuse(f"g_idx does not put {tile[1]} columns in each group")
    if kind.startswith("INT"):
        kind += "_32" if shape[1] % 128 or tile[1] % 128 else "_128"
    settings = layer.settings
    return _Packed(
        name=layer.used[0].name,
        shape=shape,
        stored_type=kind,
        column_order=order,
        rows_are_outputs=True,
        parts=layer.used,
        meaning=f"{settings.quant_method} {_zeros_are_less_one(settings)}",
        tile=tile,
        unpack=unpack,
    )


def _zeros_are_less_one(settings: Settings) -> bool:
    """GPTQ's first format subtracts 1 from every field of a word of zero points."""
    version = settings.checkpoint_format or settings.format or "gptq"
    return settings.quant_method == "gptq" and version == "gptq"


def _gptq(layer: _Layer) -> _Packed:
    codes, scales = layer.take("qweight", "I32"), layer.take("scales", *FLOAT_TYPES)
    num_words, height = codes.shape
    zeros = layer.take("qzeros", "I32")
    bits = layer.bits(zeros.shape[1], height)
    width, grid = num_words * 32 // bits, (height, zeros.shape[0])
    if scales.shape != grid[::-1]:
        raise layer.refuse(f"its scales have shape {list(scales.shape)}, not {list(grid[::-1])}")
    groups = _whole(layer.take("g_idx", "I32", shape=(width,))) if "g_idx" in layer.unused else None
    ones = (2**32 - 1) // (2**bits - 1) if _zeros_are_less_one(layer.settings) else 0

    def unpack(start: int, stop: int) -> _Rows:
        words = _whole(codes)[:, start:stop]
        points = _split(_whole(zeros).view("<u4") + np.uint32(ones), bits)
        return _Rows(lambda a, b: _split(words[:, a:b].T, bits), _scales(scales).T, points.T)

    return _join(layer, f"INT{bits}", (height, width), grid, unpack, groups)


def _awq(layer: _Layer) -> _Packed:
    codes, scales = layer.take("qweight", "I32"), layer.take("scales", *FLOAT_TYPES)
    (width, num_words), (num_groups, height) = codes.shape, scales.shape
    zeros = layer.take("qzeros", "I32", shape=(num_groups, num_words))
    if layer.bits(num_words, height) != 4:
        raise layer.refuse("it has 8 bits a weight, not 4")

    def rows_of(words: HostArray, start: int, stop: int) -> HostArray:
        first, rows = start // 8, np.arange(start, stop)
        fields = _split(words[:, first : -(-stop // 8)], 4).T
        return np.asarray(
            fields[(rows // 8 - first) * 8 + np.take(_AWQ_NIBBLES, rows % 8)], order="C"
        )

    def unpack(start: int, stop: int) -> _Rows:
        words, points = _whole(codes), rows_of(_whole(zeros), 0, height)
        return _Rows(lambda a, b: rows_of(words, start + a, start + b), _scales(scales).T, points)

    return _join(layer, "INT4", (height, width), (height, num_groups), unpack)


def _by_rows(codes: StoredTensor, start: int, bits: int) -> Callable[[int, int], HostArray]:
    return lambda first, last: _split(codes.read_raw(start + first, start + last), bits)


def _packed_integers(layer: _Layer) -> _Packed:
    """compressed-tensors' pack-quantized. Codes and zero points are stored with an offset."""
    codes, scales = layer.take("weight_packed", "I32"), layer.take("weight_scale", *FLOAT_TYPES)
    height, width = _whole(layer.take("weight_shape", "I64", "I32", shape=(2,))).tolist()
    if height != codes.shape[0] or width <= 0:
        raise layer.refuse(
            f"weight_shape is {[height, width]}, but there are {codes.shape[0]} rows"
        )
    bits, zeros, groups = layer.bits(codes.shape[1], width), None, None
    if "weight_zero_point" in layer.unused:
        shape = (-(-scales.shape[0] * bits // 32), scales.shape[1])
        zeros = layer.take("weight_zero_point", "I32", shape=shape)
    if "weight_g_idx" in layer.unused:
        groups = _whole(layer.take("weight_g_idx", "I32", "I64", shape=(width,)))

    def unpack(start: int, stop: int) -> _Rows:
        points = _split(_whole(zeros).T, bits).T[: scales.shape[0]] if zeros else 2 ** (bits - 1)
        return _Rows(_by_rows(codes, start, bits), _scales(scales), points)

    return _join(layer, f"INT{bits}", (height, width), scales.shape, unpack, groups)


def _plain_integers(layer: _Layer) -> _Packed:
    """compressed-tensors' int-quantized: a signed byte for each weight."""
    codes, scales = layer.take("weight", "I8"), layer.take("weight_scale", *FLOAT_TYPES)
    zeros = layer.take("weight_zero_point", "I8") if "weight_zero_point" in layer.unused else None
    if zeros and zeros.shape != scales.shape:
        raise layer.refuse("its zero points and scales differ in shape")

    def unpack(start: int, stop: int) -> _Rows:
        signed = _by_rows(codes, start, 8)
        points = _whole(zeros).astype(np.int16) + 128 if zeros else 128
        return _Rows(lambda a, b: signed(a, b) ^ 0x80, _scales(scales), points)

    return _join(layer, "INT8", (codes.shape[0], codes.shape[1]), scales.shape, unpack)


def _fp8(layer: _Layer) -> _Packed:
    codes = layer.take("weight", "F8_E4M3")
    # Despite its name, this one multiplies too.
    name = "weight_scale_inv" if "weight_scale_inv" in layer.unused else "weight_scale"
    scales = layer.take(name, *FLOAT_TYPES, "F8_E8M0", "U8")

    def unpack(start: int, stop: int) -> _Rows:
        return _Rows(_by_rows(codes, start, 8), _scales(scales))

    return _join(layer, "FP8_32", (codes.shape[0], codes.shape[1]), scales.shape, unpack)


def _mxfp4(layer: _Layer) -> _Packed:
    codes = layer.take("weight_packed", "U8")
    height, width = codes.shape[0], 2 * codes.shape[1]
    scales = layer.take("weight_scale", "U8", "F8_E8M0", shape=(height, -(-width // 32)))

    def unpack(start: int, stop: int) -> _Rows:
        return _Rows(_by_rows(codes, start, 4), _whole(scales))

    return _join(layer, "MXFP4", (height, width), scales.shape, unpack)


# By `quant_method`, and then by the name and type of the tensor that holds the codes.
_READERS: Mapping[str, Mapping[tuple[str, str], Callable[[_Layer], _Packed]]] = {
    "gptq": {("qweight", "I32"): _gptq},
    "awq": {("qweight", "I32"): _awq},
    "fp8": {("weight", "F8_E4M3"): _fp8},
    "fbgemm_fp8": {("weight", "F8_E4M3"): _fp8},
    "compressed-tensors": {
        ("weight_packed", "I32"): _packed_integers,
        ("weight_packed", "U8"): _mxfp4,
        ("weight", "I8"): _plain_integers,
        ("weight", "F8_E4M3"): _fp8,
    },
}
_COMPRESSED_FORMATS = (
    "pack-quantized",
    "int-quantized",
    "float-quantized",
    "naive-quantized",
    "mxfp4-pack-quantized",
    "mxfp8-quantized",
    "mixed-precision",
)


def join_layers(stored: Mapping[str, StoredTensor], settings: Settings) -> dict[str, Tensor]:
    """Each quantized layer becomes one `weight`. All other tensors stay as they are."""
    layers: dict[str, dict[str, StoredTensor]] = {}
    for name, tensor in stored.items():
        module, _, part = name.rpartition(".")
        if part not in _CALIBRATION:
            layers.setdefault(module, {})[part] = tensor
    tensors: dict[str, Tensor] = {}
    for module, parts in layers.items():
        for (part, stored_type), reader in _READERS[settings.quant_method].items():
            if part in parts and parts[part].stored_type == stored_type:
                tensors[f"{module}.weight"] = reader(_Layer(module, parts, settings))
        tensors |= {tensor.name: tensor for tensor in parts.values()}
    return tensors


def read_settings(quantization_config: object) -> Settings:
    """Refuses what would be read wrongly."""
    try:
        method = msgspec.convert(quantization_config, dict[str, Any]).get("quant_method")
        _require("quant_method", method, *_READERS)
        settings = msgspec.convert(quantization_config, Settings)
    except msgspec.ValidationError as error:
        raise CheckpointError(f"quantization_config is not supported: {error}") from None
    if method == "gptq":
        _require(
            "format", settings.checkpoint_format or settings.format or "gptq", "gptq", "gptq_v2"
        )
    elif method == "awq":
        _require("version", (settings.version or "gemm").lower(), "gemm")
    elif method == "compressed-tensors":
        for group in settings.config_groups.values():
            _require("format", group.format or settings.format, *_COMPRESSED_FORMATS)
        _require("transform_config", settings.transform_config or None, None)
    return settings


def _require(key: str, value: object, *allowed: str | None) -> None:
    if value not in allowed:
        others = f"; these are: {', '.join(map(str, allowed))}" if allowed[0] else ""
        raise CheckpointError(
            f"quantization_config: {key}={repr(value)[:100]} is not supported{others}"
        )
