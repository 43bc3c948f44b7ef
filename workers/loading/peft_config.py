"""A LoRA adapter's settings, as PEFT saves them. Each is followed or refused."""

import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, TypeVar

import msgspec
import numpy as np
from msgspec import Meta, Struct

from samebit.workers.loading.files import read_json
from samebit.workers.protocol import CheckpointError

T = TypeVar("T")
CONFIG_FILE = "adapter_config.json"
MERGE = "merge the adapter into its model with PEFT's merge_and_unload, and load that"

_Rank = Annotated[int, Meta(ge=1)]
_Alpha = Annotated[float, Meta(ge=-1e30, le=1e30)]
# Settings that only describe an adapter, or say how it was trained.
_WITHOUT_EFFECT = frozenset(
    (
        *("auto_mapping", "base_model_name_or_path", "peft_version", "revision", "task_type"),
        *("inference_mode", "lora_dropout", "runtime_config"),
        *("fan_in_fan_out", "megatron_core", "qalora_group_size", "layers_pattern"),
        *("astra_config", "corda_config", "eva_config", "loftq_config", "lora_ga_config"),
    )
)
# The others, such as PiSSA, OLoRA and LoftQ, also change the base model's weights.
_PLAIN_INITIALIZATIONS = ("true", "false", "gaussian", "eva", "orthogonal", "nora", "mica")


class LoraConfig(Struct):
    r: _Rank = 8
    lora_alpha: _Alpha = 8.0
    use_rslora: bool | None = None
    rank_pattern: dict[str, _Rank] | None = None
    alpha_pattern: dict[str, _Alpha] | None = None
    target_modules: str | list[str] | None = None
    exclude_modules: str | list[str] | None = None
    layers_to_transform: int | list[int] | None = None
    ensure_weight_tying: bool | None = None
    bias: str = "none"  # it has no effect on a model without biases
    init_lora_weights: bool | str = True

    def rank(self, module: str) -> int:
        return _by_pattern(self.rank_pattern, module, self.r)

    def scale(self, module: str) -> float:
        alpha, rank = _by_pattern(self.alpha_pattern, module, self.lora_alpha), self.rank(module)
        return float(np.float32(alpha / (math.sqrt(rank) if self.use_rslora else rank)))

    def targets(self, module: str) -> bool:
        chosen, layers = self.target_modules, self.layers_to_transform
        if self.exclude_modules and _is_among(module, self.exclude_modules):
            return False
        if not chosen or chosen == "all-linear" or (isinstance(chosen, list) and module in chosen):
            return True
        layers = [layers] if isinstance(layers, int) else layers
        is_in_layers = not layers or any(f".{layer}." in module for layer in layers)
        return is_in_layers and _is_among(module, chosen)


def read_config(folder: Path) -> LoraConfig:
    if not (folder / CONFIG_FILE).exists() and (inner := sorted(folder.glob(f"*/{CONFIG_FILE}"))):
        raise CheckpointError(f"{folder} has no {CONFIG_FILE}, but {inner[0].parent} has one")
    settings = read_json(folder / CONFIG_FILE, dict[str, Any])
    if str(kind := settings.get("peft_type") or "LORA").upper() != "LORA":
        raise CheckpointError(f"{CONFIG_FILE} has peft_type={kind!r}, and only LORA is supported")
    try:
        config = msgspec.convert(settings, LoraConfig)
    except msgspec.ValidationError as error:
        raise CheckpointError(f"{folder / CONFIG_FILE} is not valid: {error}") from None
    known = {"peft_type", *_WITHOUT_EFFECT, *LoraConfig.__struct_fields__}
    refused = [key for key, value in settings.items() if value and key not in known]
    if str(config.init_lora_weights).lower() not in _PLAIN_INITIALIZATIONS:
        refused.append("init_lora_weights")
    if refused:
        listed = ", ".join(f"{key}={settings[key]!r:.60}" for key in refused)
        raise CheckpointError(f"{CONFIG_FILE} sets {listed}, which is not supported; {MERGE}")
    return config


def _by_pattern(patterns: Mapping[str, T] | None, module: str, default: T) -> T:
    """Returns the value of the first pattern that matches the name's end, from a dot."""
    for pattern, value in (patterns or {}).items():
        if re.fullmatch(rf"(.*\.)?({pattern})", module):
            return value
    return default


def _is_among(module: str, modules: str | list[str]) -> bool:
    """Matches a string as a pattern for the whole name, and a list as names or their ends."""
    if isinstance(modules, str):
        return re.fullmatch(modules, module) is not None
    return any(f".{module}".endswith(f".{end}") for end in modules)
