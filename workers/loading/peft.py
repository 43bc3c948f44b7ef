"""Reads a LoRA adapter that PEFT has saved. Each of its tensors is used, checked or refused."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from hashlib import sha256
from pathlib import Path

import numpy as np

from samebit.kernels.block_formats import FORMATS
from samebit.kernels.dtypes import FloatType, convert
from samebit.workers.loading.names import TensorNames, rename
from samebit.workers.loading.peft_config import CONFIG_FILE, MERGE, LoraConfig, read_config
from samebit.workers.loading.safetensors_header import tensors_in
from samebit.workers.loading.tensors import FLOAT_TYPES, Tensor, View, dequantized
from samebit.workers.protocol import Adapter, AdapterTargets, CheckpointError, LowRankUpdate

# The first that exists counts. Older releases of PEFT wrote the second.
WEIGHT_FILES = ("adapter_model.safetensors", "adapter_model.bin")

# A trainer's own state dict still has the adapter's name, such as "default", after A or B.
_PROJECTION = re.compile(r"(.*)\.lora_([AB])(?:\.\w+)?\.weight")
_EMBEDDING = re.compile(r"(.*)\.lora_embedding_([AB])(?:\.\w+)?")
_OUTPUT_MATRIX = "lm_head.weight"

_Factors = dict[str, Tensor]  # "A" and "B"
# Gives the model's own tensors by their stored names: each update's, newest first, and then all.
_FindWeights = Callable[[], Iterable[Mapping[str, Tensor]]]


def read_adapter(
    folder: Path, model: AdapterTargets, dtype: FloatType, find_weights: _FindWeights
) -> Adapter:
    """Reads an adapter. Its digest covers the numbers that are used, and no name or path."""
    reader = _Reader(read_config(folder), model, dtype, find_weights)
    try:
        projections, embeddings = reader.read(_find_tensors(folder))
    except re.error as error:
        raise CheckpointError(f"{CONFIG_FILE} has a broken pattern: {error}") from None
    if not projections and not embeddings:
        raise CheckpointError(f"{folder} changes none of the model's weights")
    digest = sha256()
    for kind, updates in (("projection", projections), ("embedding", embeddings)):
        for name, update in sorted(updates.items()):
            heading = f"{kind} {name} {update.rank} {update.scale.hex()}\n"
            for part in (heading.encode(), update.a, update.b):
                digest.update(part)
    return Adapter(digest.hexdigest(), projections, embeddings)


class _Reader:
    def __init__(
        self,
        config: LoraConfig,
        model: AdapterTargets,
        dtype: FloatType,
        find_weights: _FindWeights,
    ) -> None:
        self._config, self._model, self._dtype = config, model, dtype
        self._find_weights = find_weights
        self._names = names = TensorNames(*model.names)
        self._output = names.tied[0] if names.tied else _OUTPUT_MATRIX
        self._tied_table = names.tied[1] if names.tied else None

    def read(self, tensors: list[Tensor]) -> tuple[dict[str, LowRankUpdate], ...]:
        """Returns the updates to projections and to embeddings, by the weights' names."""
        projections: dict[str, _Factors] = defaultdict(dict)
        embeddings: dict[str, _Factors] = defaultdict(dict)
        for tensor in tensors:
            key = tensor.name.removeprefix("base_model.model.")
            if match := _PROJECTION.fullmatch(key) or _EMBEDDING.fullmatch(key):
                factors = (projections if match.re is _PROJECTION else embeddings)[match[1]]
                if (other := factors.setdefault(match[2], tensor)) is not tensor:
                    raise CheckpointError(f"it holds both {other.name} and {tensor.name}")
            elif (name := self._names.canonical(key.replace(".base_layer.", "."))) is not None:
                self._check_whole_weight(name, tensor)
        # An output matrix that is tied has an update of its own, under the table's name.
        shapes = dict(self._model.projections)
        if self._tied_table in shapes:
            shapes[self._output] = shapes.pop(self._tied_table)
        changes_output = self._output in {self._names.canonical(f"{m}.weight") for m in projections}
        if self._tied_table and self._config.ensure_weight_tying and (embeddings or changes_output):
            raise CheckpointError(
                f"{CONFIG_FILE} sets ensure_weight_tying=True, which is not supported for an "
                f"adapter of the embedding or the output matrix; {MERGE}"
            )
        updates = self._read_all(projections, shapes, "a projection")
        lookups = self._read_all(embeddings, self._model.embeddings, "a table of token embeddings")
        if self._tied_table and changes_output:
            updates[self._tied_table] = updates.pop(self._output)
        return updates, lookups

    def _read_all(
        self, by_module: Mapping[str, _Factors], shapes: Mapping[str, tuple[int, int]], kind: str
    ) -> dict[str, LowRankUpdate]:
        updates, modules = {}, dict[str, str]()
        for module, factors in by_module.items():
            if (name := self._names.canonical(f"{module}.weight")) is None:
                continue  # such as a vision tower, which no result depends on
            if modules.setdefault(name, module) != module:
                raise CheckpointError(f"{modules[name]} and {module} name the same weight")
            if name not in shapes:
                raise CheckpointError(
                    f"it changes {module}, which is not {kind} that can be adapted here; check "
                    f"that it was trained on this model, and for an expert or a classifier, {MERGE}"
                )
            updates[name] = self._read_update(module, factors, *shapes[name])
        return updates

    def _read_update(
        self, module: str, factors: _Factors, outputs: int, inputs: int
    ) -> LowRankUpdate:
        config, max_rank = self._config, self._model.max_rank
        if not config.targets(module):
            raise CheckpointError(
                f"it has weights for {module}, which {CONFIG_FILE} leaves out by its "
                "target_modules, exclude_modules or layers_to_transform; save the adapter again"
            )
        if (rank := config.rank(module)) > max_rank:
            raise CheckpointError(
                f"{module} has rank {rank:,}, but max_lora_rank is {max_rank:,}; raise it"
            )
        if lacking := {"A", "B"} - factors.keys():
            raise CheckpointError(f"it lacks {module}.lora_{lacking.pop()}")
        a = self._read_factor(factors["A"], (rank, inputs))
        b = self._read_factor(factors["B"], (outputs, rank))
        return LowRankUpdate(rank=rank, scale=config.scale(module), a=a, b=b)

    def _read_factor(self, tensor: Tensor, shape: tuple[int, int]) -> bytes:
        if tensor.shape != shape:
            raise CheckpointError(
                f"{tensor.name} has shape {list(tensor.shape)}, but the model and {CONFIG_FILE} "
                f"need {list(shape)}; check that it was trained on this model"
            )
        _require_floats(tensor)
        values = tensor.read(0, shape[0], self._dtype)
        if not np.isfinite(convert(values, "float32")).all():
            raise CheckpointError(f"{tensor.name} holds NaN, or is too large for {self._dtype}")
        return values.tobytes()

    def _check_whole_weight(self, name: str, saved: Tensor) -> None:
        """Refuses a copy of an embedding, which PEFT may save, unless it is the model's own."""
        if name != self._output and name not in self._model.embeddings:
            bias = self._config.bias
            cause = f" (bias={bias!r})" if bias != "none" and name.endswith(".bias") else ""
            raise CheckpointError(
                f"it holds {saved.name}{cause}, but only LoRA's A and B are supported; {MERGE}"
            )
        _require_floats(saved)
        versions = (rename(tensors, self._names) for tensors in self._find_weights())
        tied = self._names.tied or ()
        spellings = (name, *tied) if name in tied else (name,)
        own = next((found[key] for found in versions for key in spellings if key in found), None)
        if own is None or own.shape != saved.shape:
            raise CheckpointError(
                f"{saved.name} has shape {list(saved.shape)}, which the model's has not; an "
                f"adapter cannot add tokens, so {MERGE}"
            )
        if not (_equal_but_for_quantizing if own.format else _equal_but_for_rounding)(saved, own):
            raise CheckpointError(
                f"{saved.name} differs from the model's own, and an adapter cannot replace a whole "
                f"weight; {MERGE}"
            )


def _equal_but_for_rounding(a: Tensor, b: Tensor) -> bool:
    """Compares within 16-bit rounding, as a trainer may have loaded the model in either type."""
    return all(
        np.allclose(a.read(*rows, "float32"), b.read(*rows, "float32"), rtol=2**-7, atol=2**-24)
        for rows in a.pieces(0, a.shape[0])
    )


def _equal_but_for_quantizing(floats: Tensor, blocks: Tensor) -> bool:
    """Compares rows within a few times what a quantizer with so many bits usually loses."""
    bits = 8 * FORMATS[blocks.stored_type].row_bytes(blocks.shape[1]) / blocks.shape[1]
    share = min(max(2 ** (3 - bits), 0.08), 0.7)
    for rows in blocks.pieces(0, blocks.shape[0]):
        ours, theirs = (tensor.read(*rows, "float32") for tensor in (dequantized(blocks), floats))
        sizes = np.linalg.norm(ours, axis=1)
        if not (np.linalg.norm(ours - theirs, axis=1) <= share * sizes.clip(sizes.mean())).all():
            return False
    return True


def _require_floats(tensor: Tensor) -> None:
    if tensor.stored_type not in FLOAT_TYPES:
        raise CheckpointError(f"{tensor.name} is stored as {tensor.stored_type}, not as floats")


def _find_tensors(folder: Path) -> list[Tensor]:
    current, legacy = (folder / name for name in WEIGHT_FILES)
    if current.exists():
        return [*tensors_in(current)]
    if legacy.exists():
        return _torch_tensors(legacy)
    raise CheckpointError(f"{folder} has no {current.name}")


def _torch_tensors(path: Path) -> list[Tensor]:
    """Reads a torch file with `weights_only`, which runs no code from the file."""
    import torch

    def view(name: object, tensor: torch.Tensor) -> Tensor:
        values = tensor.detach().float().numpy()
        return View(
            name=str(name),
            shape=values.shape,
            stored_type="F32" if tensor.is_floating_point() else str(tensor.dtype),
            compute=lambda start, stop, dtype: convert(values[start:stop].copy(), dtype),
        )

    try:
        loaded = torch.load(path, map_location="cpu", weights_only=True)
        return [view(name, tensor) for name, tensor in loaded.items()]
    except Exception as error:  # a damaged file can raise almost anything
        raise CheckpointError(
            f"{path} is damaged, or holds more than named tensors ({type(error).__name__})"
        ) from None
