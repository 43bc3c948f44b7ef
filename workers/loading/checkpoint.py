"""A model's config and tensors, from a folder of safetensors files or from a GGUF file."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from samebit.workers.loading.files import (
    DRAFT_FILES,
    INDEX_FILE,
    MODELOPT_FILE,
    SINGLE_FILE,
    read_json,
    refuse_gguf_files,
)
from samebit.workers.loading.gguf.header import Header
from samebit.workers.loading.gguf.model import Config, GgufModel
from samebit.workers.loading.packed.methods import join_layers
from samebit.workers.loading.packed.settings import read_settings
from samebit.workers.loading.safetensors_header import find_tensors, tensors_in
from samebit.workers.loading.tensors import Tensor
from samebit.workers.protocol import CheckpointError

_IsUsed = Callable[[str], object]


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    config: Config  # in the form of transformers' config.json
    method: str | None  # "gguf", the `quant_method` of quantized safetensors, or None for floats
    _find: Callable[[_IsUsed], Mapping[str, Tensor]] = lambda _: {}
    metadata: Config = field(default_factory=dict)  # a GGUF file's keys

    def find_tensors(self, is_used: _IsUsed = bool) -> Mapping[str, Tensor]:
        """Returns tensors by transformers' names, without quantized layers that are not used."""
        return self._find(is_used)


def open_gguf(
    header: Header,
    overrides: Config,
    readers: Mapping[str, Callable[[GgufModel], Config]],
    draft_layer: bool = False,
) -> Checkpoint:
    """Opens a GGUF file with the family's reader for its `general.architecture`."""
    path = header.path
    if (kind := header.metadata.get("general.type", "model")) != "model":
        raise CheckpointError(f"{path} is not a model: its general.type is {kind!r}")
    if (architecture := str(header.metadata.get("general.architecture"))) not in readers:
        raise CheckpointError(
            f"{path} has the architecture {architecture!r}, which is not supported in GGUF files; "
            f"these are: {', '.join(sorted(readers))}"
        )
    if draft_layer and not any(".nextn." in name for name in header.tensors):
        return Checkpoint(path, {}, "gguf")
    file = GgufModel(header, architecture, draft_layer)
    # The type that holds the file's float matrices, and float16 if it has none.
    types = {tensor.stored_type for tensor in header.tensors.values() if len(tensor.shape) > 1}
    dtype = "float32" if types == {"F32"} else "bfloat16" if "BF16" in types else "float16"
    config = readers[architecture](file) | {"dtype": dtype} | overrides
    if _quantization_config(config):
        raise CheckpointError("hf_overrides sets quantization_config, but the model is a GGUF file")
    return Checkpoint(path, config, "gguf", lambda _: file.tensors(), header.metadata)


def open_folder(path: Path, overrides: Config, draft_layer: bool = False) -> Checkpoint:
    if not (path / "config.json").exists():
        refuse_gguf_files(path)
    config = _overridden(read_json(path / "config.json", Config), overrides)
    if config.get("quantization"):
        raise CheckpointError(f"{path} is quantized for MLX, which is not supported")
    if (name := config.get("transformers_weights")) not in (None, SINGLE_FILE, INDEX_FILE):
        raise CheckpointError(f"config.json: transformers_weights={name!r} is not supported")
    optional_files = DRAFT_FILES if draft_layer else ()
    if not (given := _quantization_config(config) or _modelopt_config(path)):
        return Checkpoint(path, config, None, lambda _: find_tensors(path, optional_files))
    settings = read_settings(given)
    return Checkpoint(
        path,
        config,
        settings.quant_method,
        lambda used: join_layers(find_tensors(path, optional_files), settings, used),
    )


def _quantization_config(config: Config) -> object:
    """Returns the first quantization config in the places that vLLM searches, in its order."""
    text = config.get("text_config")
    inner = text.get("quantization_config") if isinstance(text, dict) else None
    return config.get("quantization_config") or inner or config.get("compression_config")


def _modelopt_config(folder: Path) -> Config | None:
    """Returns the settings that ModelOpt saves apart, unless a dequantized copy has kept them."""
    if not (folder / MODELOPT_FILE).exists():
        return None
    files = sorted(folder.glob("*.safetensors"))
    if files and not any(".weight_scale" in t.name for f in files for t in tensors_in(f)):
        return None
    return {"quant_method": "modelopt"} | read_json(folder / MODELOPT_FILE, Config)


def _overridden(config: Config, overrides: Config) -> Config:
    """Lays overrides over the config as vLLM does: whole values, but `text_config` key by key."""
    own, given = (each.get("text_config") for each in (config, overrides))
    if isinstance(own, dict) and isinstance(given, dict):
        overrides = overrides | {"text_config": own | given}
    return config | overrides
