"""From the names in a checkpoint's files to those in a model's equations."""

import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

from samebit.kernels.dtypes import FloatType
from samebit.workers.loading.experts import split_experts
from samebit.workers.loading.latent import split_heads
from samebit.workers.loading.safetensors_header import find_tensors
from samebit.workers.loading.tensors import FLOAT_TYPES, Tensor, pieces
from samebit.workers.protocol import CheckpointError

# What torch.compile, FSDP, activation checkpointing and DDP leave in a state dict's names.
_WRAPPERS = r"\b(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.|^module\."


class TensorNames(NamedTuple):
    base: str  # a pattern for what a model with a head puts before its base model's names
    unused: str  # a pattern for buffers, training heads and towers, which no result depends on
    tied: tuple[str, str] | None  # the output matrix, and the embedding that it equals
    aliases: Mapping[str, str] = {}  # patterns for other spellings, and what replaces them
    interleaves_experts: bool = False
    latent_head_dims: tuple[int, int] | None = None  # of the keys and values made from a latent
    experts_width: int | None = None  # see `split_experts`

    def canonical(self, name: str) -> str | None:
        name = re.sub(f"^(?:{self.base})", "", re.sub(_WRAPPERS, "", name))
        name = re.sub(r"\.gamma$", ".weight", re.sub(r"\.beta$", ".bias", name))
        for pattern, replacement in self.aliases.items():
            name = re.sub(pattern, replacement, name)
        return None if re.fullmatch(self.unused, name) else name


def module_tensors(folder: Path, subfolders: Iterable[str]) -> dict[str, Tensor]:
    """Returns the Dense weights, which a saved pipeline keeps in subfolders."""
    return {
        f"{subfolder}.{name}": tensor
        for subfolder in subfolders
        for name, tensor in find_tensors(folder / subfolder).items()
    }


def rename(stored: Mapping[str, Tensor], names: TensorNames) -> dict[str, Tensor]:
    """Returns the tensors that are used, by names that do not depend on a checkpoint's spelling."""
    tensors: dict[str, Tensor] = {}
    for stored_name, tensor in stored.items():
        if (name := names.canonical(stored_name)) is None:
            continue
        if not tensor.format and tensor.stored_type not in FLOAT_TYPES:
            raise CheckpointError(
                f"{tensor.name} is stored as {tensor.stored_type}; quantized weights need a "
                "quantization_config in config.json, with a method that uses this type"
            )
        if names.latent_head_dims and ".self_attn." in name:
            parts = split_heads(name, tensor, *names.latent_head_dims)
        else:
            parts = split_experts(name, tensor, names.interleaves_experts, names.experts_width)
        for own, part in parts.items():
            if own in tensors:
                raise CheckpointError(f"{tensors[own].name} and {part.name} name the same weight")
            tensors[own] = part
    return tensors


def merge_tied(
    tensors: dict[str, Tensor], names: TensorNames, dtype: FloatType
) -> dict[str, Tensor]:
    """Gives a tied matrix one name. It may come under either, or under both if they agree."""
    tensors = dict(tensors)
    if names.tied and (output := tensors.pop(names.tied[0], None)):
        table = tensors.setdefault(names.tied[1], output)
        if table is not output and not _equal(table, output, dtype):
            raise CheckpointError(
                f"{output.name} differs from {table.name}, but the model ties them; if they "
                "are meant to differ, set tie_word_embeddings to false in config.json"
            )
    return tensors


def _alike(a: Tensor, b: Tensor) -> bool:
    return len(a.shape) == 2 and a.shape == b.shape and 0 not in a.shape and a.format == b.format


def _equal(a: Tensor, b: Tensor, dtype: FloatType) -> bool:
    return _alike(a, b) and all(
        a.read(start, stop, dtype).tobytes() == b.read(start, stop, dtype).tobytes()
        for start, stop in pieces(0, *a.shape)
    )
