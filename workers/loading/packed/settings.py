"""Reads `quantization_config`, and refuses the schemes that would be read wrongly."""

import re
from typing import Any, Literal

import msgspec
from msgspec import Struct

from samebit.workers.protocol import CheckpointError

_METHODS = ("gptq", "awq", "fp8", "fbgemm_fp8", "mxfp4", "compressed-tensors", "modelopt")
_COMPRESSED_FORMATS = (
    "pack-quantized",
    "int-quantized",
    "float-quantized",
    "naive-quantized",
    "mxfp4-pack-quantized",
    "nvfp4-pack-quantized",
    "mxfp8-quantized",
    "mixed-precision",
)
_MODELOPT_BLOCKS = ("FP8_PB_WO", "FP8_BLOCK_SCALES")
_MODELOPT_ALGORITHMS = (
    "NVFP4",
    "W4A16_NVFP4",
    "FP8",
    "FP8_PER_CHANNEL_PER_TOKEN",
    *_MODELOPT_BLOCKS,
    "MXFP8",
    "MIXED_PRECISION",
)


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


class _ModuleSettings(Struct):
    sym: bool | None = None


class _Algorithm(Struct):
    quant_algo: str | None = None  # None leaves the weights in floats
    group_size: int | None = None


class _ModelOpt(_Algorithm):
    quantized_layers: dict[str, _Algorithm] | None = None


class Settings(Struct):
    """What `quantization_config` may hold, for all methods."""

    quant_method: str = ""
    # GPTQ and AWQ
    bits: Literal[4, 8] = 4
    group_size: int | None = None
    checkpoint_format: str | None = None
    version: str | None = None
    sym: bool = False
    dynamic: dict[str, _ModuleSettings] | None = None  # by a pattern for modules' names
    # FP8
    weight_block_size: tuple[int, int] | None = None
    # compressed-tensors
    format: str | None = None
    config_groups: dict[str, _Group] = {}
    sparsity_config: _Sparsity | None = None
    transform_config: dict[str, Any] | None = None

    def tiles(self) -> list[tuple[int, int]]:
        """Returns the shapes that are said to share a scale. A matrix's last may be cut short."""
        schemes = [group.weights for group in self.config_groups.values() if group.weights]
        tiles = [self.weight_block_size, (1, self.group_size or 0)]
        tiles += [scheme.block_structure or (1, scheme.group_size or 0) for scheme in schemes]
        return [tile for tile in tiles if tile and min(tile) > 0]

    def is_symmetric(self, module: str) -> bool:
        """Returns GPTQ's `sym`, or the override of the first matching pattern in `dynamic`."""
        for pattern, own in (self.dynamic or {}).items():
            try:
                if re.match(pattern.removeprefix("+:").removeprefix("-:"), module):
                    return self.sym if own.sym is None else own.sym
            except re.error as error:
                raise CheckpointError(f"quantization_config: {pattern!r}: {error}") from None
        return self.sym

    @property
    def gptq_format(self) -> str:
        return self.checkpoint_format or self.format or "gptq"

    @property
    def zeros_are_less_one(self) -> bool:
        """Whether zero points are stored less 1, as in GPTQ's first format."""
        return self.quant_method == "gptq" and self.gptq_format == "gptq"


def read_settings(quantization_config: object) -> Settings:
    try:
        given = msgspec.convert(quantization_config, dict[str, Any])
        method = str(given.get("quant_method")).lower()
        has_modelopt_keys = not given.keys().isdisjoint(("quant_algo", "quantization"))
        if method.startswith("modelopt") or (method == "none" and has_modelopt_keys):
            return _read_modelopt(msgspec.convert(given.get("quantization", given), _ModelOpt))
        _require("quant_method", method, *_METHODS)
        settings = msgspec.convert(given | {"quant_method": method}, Settings)
    except msgspec.ValidationError as error:
        raise CheckpointError(f"quantization_config is not supported: {error}") from None
    if method == "gptq":
        _require("format", settings.gptq_format, "gptq", "gptq_v2")
    elif method == "awq":
        for key in ("version", "format", "checkpoint_format"):  # by AutoAWQ, and by GPTQModel
            _require(key, (getattr(settings, key) or "gemm").lower(), "gemm")
    elif method == "compressed-tensors":
        for group in settings.config_groups.values():
            _require("format", group.format or settings.format, *_COMPRESSED_FORMATS)
        _require("transform_config", settings.transform_config or None, None)
    return settings


def _read_modelopt(given: _ModelOpt) -> Settings:
    """The lists of excluded modules are not needed, as each layer's tensors show its format."""
    block = None
    for each in (given, *(given.quantized_layers or {}).values()):
        if algorithm := (each.quant_algo or "").upper():
            _require("quant_algo", algorithm, *_MODELOPT_ALGORITHMS)
        if algorithm in _MODELOPT_BLOCKS:
            block = each.group_size or block
    return Settings("modelopt", weight_block_size=(block or 128, block or 128))


def _require(key: str, value: object, *allowed: str | None) -> None:
    if value not in allowed:
        others = f"; these are: {', '.join(map(str, allowed))}" if allowed[0] else ""
        raise CheckpointError(
            f"quantization_config: {key}={repr(value)[:100]} is not supported{others}"
        )
