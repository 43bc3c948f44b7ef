"""A model's config and tensors, from a folder of safetensors files or from a GGUF file."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from samebit.workers.loading.files import read_json
from samebit.workers.loading.gguf.header import read_header
from samebit.workers.loading.gguf.model import Config, GgufModel
from samebit.workers.loading.packed.methods import join_layers
from samebit.workers.loading.packed.settings import read_settings
from samebit.workers.loading.safetensors_header import find_tensors
from samebit.workers.loading.tensors import Tensor
from samebit.workers.protocol import CheckpointError


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    config: Config  # in the form of transformers' config.json
    method: str | None  # "gguf", the `quant_method` of quantized safetensors, or None for floats
    find_tensors: Callable[[], Mapping[str, Tensor]]  # by transformers' names


def open_gguf(path: Path, readers: Mapping[str, Callable[[GgufModel], Config]]) -> Checkpoint:
    """`readers` are the families' functions, by `general.architecture`."""
    header = read_header(path)
    if (kind := header.metadata.get("general.type", "model")) != "model":
        raise CheckpointError(f"{path} is not a model: its general.type is {kind!r}")
    if (architecture := str(header.metadata.get("general.architecture"))) not in readers:
        raise CheckpointError(
            f"{path} has the architecture {architecture!r}, which is not supported in GGUF files; "
            f"these are: {', '.join(sorted(readers))}"
        )
    file = GgufModel(header, architecture)
    # The type that holds the file's float matrices, and float16 if it has none.
    types = {tensor.stored_type for tensor in header.tensors.values() if len(tensor.shape) > 1}
    dtype = "float32" if types == {"F32"} else "bfloat16" if "BF16" in types else "float16"
    return Checkpoint(path, readers[architecture](file) | {"dtype": dtype}, "gguf", file.tensors)


def open_folder(path: Path) -> Checkpoint:
    if not any(path.glob("*.safetensors")) and (files := sorted(path.glob("*.gguf"))):
        names = ", ".join(file.name for file in files)
        raise CheckpointError(f"{path} holds GGUF files; choose one and give its path: {names}")
    config = read_json(path / "config.json", Config)
    if config.get("quantization"):
        raise CheckpointError(f"{path} is quantized for MLX, which is not supported")
    if not config.get("quantization_config"):
        return Checkpoint(path, config, None, partial(find_tensors, path))
    settings = read_settings(config["quantization_config"])
    method = settings.quant_method
    return Checkpoint(path, config, method, lambda: join_layers(find_tensors(path), settings))
