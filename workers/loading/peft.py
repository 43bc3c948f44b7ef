"""Reads a LoRA adapter that PEFT has saved. Each of its settings is followed or refused."""

import math
import re
from collections import defaultdict
from collections.abc import Mapping
from hashlib import sha256
from pathlib import Path
from typing import Annotated, Any, TypeVar

import msgspec
import numpy as np
from msgspec import Meta, Struct

from samebit.kernels.dtypes import FloatType, convert
from samebit.workers.loading.files import read_json
from samebit.workers.loading.names import TensorNames
from samebit.workers.loading.safetensors_header import tensors_in
from samebit.workers.loading.tensors import FLOAT_TYPES, Tensor
from samebit.workers.protocol import Adapter, AdapterTargets, CheckpointError, LowRankUpdate

T = TypeVar("T")
CONFIG_FILE, WEIGHTS_FILE = "adapter_config.json", "adapter_model.safetensors"

_Rank = Annotated[int, Meta(ge=1)]
_Alpha = Annotated[float, Meta(ge=-1e30, le=1e30)]
_FACTOR = re.compile(r"(.*)\.lora_([AB])\.weight")
_MERGE = "merge the adapter into its model with PEFT's merge_and_unload, and load that"
# Settings that only describe an adapter, or say how it was trained.
_WITHOUT_EFFECT = frozenset(
    (
        *("auto_mapping", "base_model_name_or_path", "peft_version", "revision", "task_type"),
        *("inference_mode", "lora_dropout", "runtime_config", "ensure_weight_tying"),
        *("fan_in_fan_out", "megatron_core", "qalora_group_size", "layers_pattern"),
        *("astra_config", "corda_config", "eva_config", "loftq_config", "lora_ga_config"),
    )
)
# The others, such as PiSSA, OLoRA and LoftQ, also change the base model's weights.
_PLAIN_INITIALIZATIONS = (True, False, "gaussian", "eva", "orthogonal", "nora")


class _Config(Struct):
    r: _Rank = 8
    lora_alpha: _Alpha = 8.0
    use_rslora: bool | None = None
    rank_pattern: dict[str, _Rank] | None = None
    alpha_pattern: dict[str, _Alpha] | None = None
    target_modules: str | list[str] | None = None
    exclude_modules: str | list[str] | None = None
    layers_to_transform: int | list[int] | None = None
    bias: str = "none"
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


def read_adapter(folder: Path, model: AdapterTargets, dtype: FloatType) -> Adapter:
    """Its digest covers the numbers that are used, and no name or path."""
    config = _read_config(folder)
    if not (folder / WEIGHTS_FILE).exists():
        remedy = "; load the adapter with PEFT and call save_pretrained"
        has_pickle = (folder / "adapter_model.bin").exists()
        raise CheckpointError(f"{folder} has no {WEIGHTS_FILE}{remedy * has_pickle}")
    updates = {}
    for name, (module, factors) in sorted(_find_factors(folder / WEIGHTS_FILE, model).items()):
        try:
            updates[name] = _read_update(module, factors, model.shapes[name], config, model, dtype)
        except re.error as error:
            raise CheckpointError(f"{CONFIG_FILE} has a broken pattern: {error}") from None
    if not updates:
        raise CheckpointError(f"{folder / WEIGHTS_FILE} changes none of the model's weights")
    digest = sha256()
    for name, update in updates.items():
        for part in (f"{name} {update.rank} {update.scale.hex()}\n".encode(), update.a, update.b):
            digest.update(part)
    return Adapter(digest.hexdigest(), updates)


def _read_config(folder: Path) -> _Config:
    settings = read_json(folder / CONFIG_FILE, dict[str, Any])
    if str(kind := settings.get("peft_type") or "LORA").upper() != "LORA":
        raise CheckpointError(f"{CONFIG_FILE} has peft_type={kind!r}, and only LORA is supported")
    try:
        config = msgspec.convert(settings, _Config)
    except msgspec.ValidationError as error:
        raise CheckpointError(f"{folder / CONFIG_FILE} is not valid: {error}") from None
    known = {"peft_type", *_WITHOUT_EFFECT, *_Config.__struct_fields__}
    refused = [key for key, value in settings.items() if value and key not in known]
    refused += ["bias"] * (config.bias != "none")
    refused += ["init_lora_weights"] * (config.init_lora_weights not in _PLAIN_INITIALIZATIONS)
    if refused:
        listed = ", ".join(f"{key}={settings[key]!r:.60}" for key in refused)
        raise CheckpointError(f"{CONFIG_FILE} sets {listed}, which is not supported; {_MERGE}")
    return config


def _find_factors(path: Path, model: AdapterTargets) -> dict[str, tuple[str, dict[str, Tensor]]]:
    """By the name of the model's weight: PEFT's name for its module, and the tensors A and B."""
    names = TensorNames(*model.names)
    by_module: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for tensor in tensors_in(path):
        key = tensor.name.removeprefix("base_model.model.")
        if match := _FACTOR.fullmatch(key):
            by_module[match[1]][match[2]] = tensor
        elif names.canonical(key.replace(".base_layer.", ".")) is not None:
            raise CheckpointError(
                f"it holds {tensor.name}, but only the lora_A and lora_B of projections are "
                f"supported, and no embedding or whole weight; {_MERGE}"
            )
    found: dict[str, tuple[str, dict[str, Tensor]]] = {}
    for module, factors in by_module.items():
        if (name := names.canonical(f"{module}.weight")) is None:
            continue  # such as a vision tower, which no result depends on
        if name in found:
            raise CheckpointError(f"{found[name][0]} and {module} name the same weight")
        if name not in model.shapes:
            raise CheckpointError(
                f"it changes {module}, which is not a projection in this model's layers; check "
                f"that it was trained on this model, and for a head or an expert, {_MERGE}"
            )
        found[name] = module, factors
    return found


def _read_update(
    module: str,
    factors: Mapping[str, Tensor],
    shape: tuple[int, int],
    config: _Config,
    model: AdapterTargets,
    dtype: FloatType,
) -> LowRankUpdate:
    if not config.targets(module):
        raise CheckpointError(
            f"it has weights for {module}, which {CONFIG_FILE} leaves out by its target_modules, "
            "exclude_modules or layers_to_transform; save the adapter again"
        )
    if (rank := config.rank(module)) > model.max_rank:
        raise CheckpointError(
            f"{module} has rank {rank:,}, but max_lora_rank is {model.max_rank:,}; raise it"
        )
    if lacking := {"A", "B"} - factors.keys():
        raise CheckpointError(f"it lacks {module}.lora_{lacking.pop()}.weight")
    a = _read_factor(factors["A"], (rank, shape[1]), dtype)
    b = _read_factor(factors["B"], (shape[0], rank), dtype)
    return LowRankUpdate(rank=rank, scale=config.scale(module), a=a, b=b)


def _read_factor(tensor: Tensor, shape: tuple[int, int], dtype: FloatType) -> bytes:
    if tensor.shape != shape:
        raise CheckpointError(
            f"{tensor.name} has shape {list(tensor.shape)}, but the model and {CONFIG_FILE} need "
            f"{list(shape)}; check that it was trained on this model"
        )
    if tensor.stored_type not in FLOAT_TYPES:
        raise CheckpointError(f"{tensor.name} is stored as {tensor.stored_type}, not as floats")
    values = tensor.read(0, shape[0], dtype)
    if not np.isfinite(convert(values, "float32")).all():
        raise CheckpointError(f"{tensor.name} holds NaN, or a number too large for {dtype}")
    return values.tobytes()


def _by_pattern(patterns: Mapping[str, T] | None, module: str, default: T) -> T:
    """The first pattern that matches the end of the module's name, from a dot."""
    for pattern, value in (patterns or {}).items():
        if re.fullmatch(rf"(.*\.)?({pattern})", module):
            return value
    return default


def _is_among(module: str, modules: str | list[str]) -> bool:
    """A string is a pattern for the whole name. A list holds names, or their ends."""
    if isinstance(modules, str):
        return re.fullmatch(modules, module) is not None
    return any(f".{module}".endswith(f".{end}") for end in modules)
