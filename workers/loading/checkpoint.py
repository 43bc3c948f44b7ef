"""A model's config and tensors, from a folder of safetensors files or from a GGUF file."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from samebit.workers.loading.files import read_json
from samebit.workers.loading.gguf.config import read_config
from samebit.workers.loading.gguf.header import read_header
from samebit.workers.loading.gguf.tensors import rename_tensors
from samebit.workers.loading.packed.methods import join_layers
from samebit.workers.loading.packed.settings import read_settings
from samebit.workers.loading.safetensors_header import find_tensors
from samebit.workers.loading.tensors import Tensor
from samebit.workers.protocol import CheckpointError


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    config: dict[str, Any]  # in the form of transformers' config.json
    method: str | None  # "gguf", the `quant_method` of quantized safetensors, or None for floats
    find_tensors: Callable[[], Mapping[str, Tensor]]  # by transformers' names


def open_checkpoint(path: Path) -> Checkpoint:
    if path.is_file():
        header = read_header(path)
        config = read_config(header)
        tensors = rename_tensors(header, config)
        return Checkpoint(path, config, "gguf", lambda: tensors)
    if not any(path.glob("*.safetensors")) and (files := sorted(path.glob("*.gguf"))):
        names = ", ".join(file.name for file in files)
        raise CheckpointError(f"{path} holds GGUF files; choose one and give its path: {names}")
    config = read_json(path / "config.json", dict[str, Any])
    if config.get("quantization"):
        raise CheckpointError(f"{path} is quantized for MLX, which is not supported")
    if not config.get("quantization_config"):
        return Checkpoint(path, config, None, partial(find_tensors, path))
    settings = read_settings(config["quantization_config"])
    return Checkpoint(
        path,
        config,
        settings.quant_method,
        lambda: join_layers(find_tensors(path), settings),
    )
