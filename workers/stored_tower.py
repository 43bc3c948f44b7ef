"""A checkpoint's tower before it is loaded: its settings, its tensors and their digest.

The frontend opens one too, as it resizes images and labels results.
"""

import hashlib
import json
import math
from collections.abc import Mapping
from dataclasses import fields
from functools import cached_property
from pathlib import Path

from samebit.kernels.dtypes import FloatType
from samebit.workers.graph.scope import Scope
from samebit.workers.graph.values import Outputs, Weight, nodes_of, weights_in
from samebit.workers.loading.checkpoint import Checkpoint
from samebit.workers.loading.names import TensorNames, rename
from samebit.workers.loading.safetensors_header import find_tensors
from samebit.workers.loading.tensors import Tensor
from samebit.workers.loading.weights import check_names, check_shape
from samebit.workers.models.config import parse
from samebit.workers.models.digest import plain
from samebit.workers.protocol import WorkerConfig
from samebit.workers.towers import read_tower


class StoredTower:
    """Opening it reads only settings. A CheckpointError says why the model takes no images."""

    def __init__(self, checkpoint: Checkpoint, config: WorkerConfig) -> None:
        self.tower, processor, self._checkpoint = read_tower(checkpoint)
        self.resizing = parse(
            processor | config.mm_processor_kwargs, self.tower.resizing, "the image processor"
        )
        rows = self.tower.rows(Scope())
        self.graph = Outputs(width=0, names=tuple(rows), values=tuple(rows.values()))
        self.widths = {name: value.width for name, value in rows.items()}
        settings = (getattr(node, f.name) for node in nodes_of(self.graph) for f in fields(node))
        self.declared = {weight.name: weight for weight in weights_in(tuple(settings))}
        self.is_dummy = config.load_format == "dummy"
        self._names = TensorNames(
            base=r"model\.",
            unused=f"(?!{self.tower.tensors}).*",
            tied=None,
            aliases=self.tower.tensor_aliases,
        )
        self.updated: dict[str, Tensor] = {}  # laid over the checkpoint's
        self._digests: dict[Tensor, str] = {}

    def tensors(self) -> dict[str, Tensor]:
        return self._stored | self.updated

    def read_update(self, folder: str) -> dict[str, Tensor]:
        """Returns the folder's tensors for the tower, which may be none."""
        return self._fitted(find_tensors(Path(folder)), complete=False)

    def digest(self, dtype: FloatType) -> str:
        """Hashes the settings and the values that a tower of that dtype computes with."""
        tensors = self.tensors()
        self._digests = {t: self._digests.get(t) or _digest(t, dtype) for t in tensors.values()}
        by_name = {name: self._digests[tensor] for name, tensor in tensors.items()}
        parts = self.tower.model_types[0], plain(self.tower), by_name
        return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()

    @cached_property
    def _stored(self) -> dict[str, Tensor]:
        if self.is_dummy:
            return {}
        return self._fitted(self._checkpoint.find_tensors(self._names.canonical), complete=True)

    def _fitted(self, stored: Mapping[str, Tensor], *, complete: bool) -> dict[str, Tensor]:
        tensors = rename(stored, self._names)
        check_names(tensors, self.declared, complete=complete)
        return {
            name: _as_declared(self.tower.arranged(tensors[name], weight), weight)
            for name, weight in self.declared.items()
            if name in tensors
        }


def _as_declared(tensor: Tensor, weight: Weight) -> Tensor:
    """A convolution over whole patches is a matrix, with a row for each of its kernels."""
    source = tensor
    if len(source.shape) > 2 == len(weight.shape):
        tensor = source.view(
            lambda start, stop, dtype: source.read(start, stop, dtype).reshape(stop - start, -1),
            shape=(source.shape[0], math.prod(source.shape[1:])),
        )
    check_shape(tensor, weight)
    return tensor


def _digest(tensor: Tensor, dtype: FloatType) -> str:
    digest = hashlib.sha256()
    for _ in tensor.scan(dtype if len(tensor.shape) == 2 else "float32", digest.update):
        pass
    return digest.hexdigest()
