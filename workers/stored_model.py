"""A checkpoint on its way to a device: what its files describe, and the tensors that they hold."""

from dataclasses import fields, replace
from pathlib import Path

import numpy as np

from samebit.kernels.dtypes import FloatType
from samebit.kernels.interface import Backend
from samebit.workers.graph.scope import Scope
from samebit.workers.graph.sharding import Shard
from samebit.workers.graph.values import Input, Value, nodes_of, weights_in
from samebit.workers.loading import quantizing
from samebit.workers.loading.checkpoint import Checkpoint
from samebit.workers.loading.dummy_weights import dummy_tensors
from samebit.workers.loading.names import merge_tied, module_tensors, rename
from samebit.workers.loading.safetensors_header import find_tensors
from samebit.workers.loading.tensors import Tensor, picked_rows
from samebit.workers.loading.weights import Weights, check_names, check_shape
from samebit.workers.models import describe, open_checkpoint
from samebit.workers.protocol import CheckpointError, WorkerConfig


class StoredModel:
    """An opened checkpoint. Opening it reads only the config and the headers."""

    shared_names: tuple[str, ...] = ()  # of the matrices that a draft takes from its target

    def __init__(self, config: WorkerConfig, checkpoint: Checkpoint | None = None) -> None:
        checkpoint = checkpoint or open_checkpoint(Path(config.model), config.hf_overrides)
        self.checkpoint = checkpoint
        described = describe(checkpoint, config.max_model_len)
        self.description = replace(described, head=described.head.overridden(config.pooling))
        self._find_tensors(config)
        self._choose_load_format(config.quantization)

    def _find_tensors(self, config: WorkerConfig) -> None:
        checkpoint, names = self.checkpoint, self.description.names
        self._is_dummy = config.load_format == "dummy"
        self.tensors: dict[str, Tensor] = {}
        if not self._is_dummy:
            modules = module_tensors(checkpoint.path, self.description.module_folders)
            stored = checkpoint.find_tensors(names.canonical)
            self.tensors = rename({**stored, **modules}, names)
        self._rounds_nothing = config.dtype == "auto"
        self.is_quantized = any(tensor.format for tensor in self.tensors.values())

    def _choose_load_format(self, quantization: str | None) -> None:
        self._load_format = quantizing.choose_load_format(
            quantization, self.checkpoint.method, self.is_quantized
        )

    def states(self, m: Scope) -> Value:
        return self.description.model.states(m)

    def check(self) -> None:
        """Runs the equations and compares the tensors with them, as loading does on a device."""
        model, head = self.description.model, self.description.head
        states = model.states(Scope())
        pooled = Input(width=len(head.pool_modes) * states.width)
        outputs = [states, head.run_stages(pooled, logits=model.logits)]
        outputs += [model.logits(states)] if "generate" in head.tasks else []
        if self._is_dummy:
            return
        settings = tuple(getattr(node, f.name) for node in nodes_of(*outputs) for f in fields(node))
        declared = {weight.name: weight for weight in weights_in(settings)}
        tensors = merge_tied(self.tensors, self.description.names, "float32")
        check_names(tensors, declared, complete=True)
        for name, weight in declared.items():
            check_shape(tensors[name], weight)

    def resize_vocabulary(self, size: int) -> None:
        """Cuts a draft model's tables to the target's size, or repeats their last row."""
        model = self.description.model
        rows = np.minimum(np.arange(size), model.vocab_size - 1)
        for name, tensor in self.tensors.items():
            is_table = name.startswith((model.embedding_name, "lm_head."))
            if is_table and tensor.shape[:1] == (model.vocab_size,) != (size,):
                self.tensors[name] = picked_rows(tensor, rows)
        for name in ("vocab_size_per_layer_input", "vocab_size"):
            if getattr(model, name, None) == model.vocab_size:
                setattr(model, name, size)

    def make_weights(self, backend: Backend, shard: Shard, num_threads: int) -> Weights:
        self.tensors = merge_tied(self.tensors, self.description.names, backend.dtype)
        vector_dtype: FloatType = backend.dtype if self.description.rounds_vectors else "float32"
        return Weights(
            backend,
            shard,
            self.tensors,
            load_format=self._load_format,
            vector_dtype=vector_dtype,
            keeps_float32=self._rounds_nothing and vector_dtype != backend.dtype,
            num_threads=num_threads,
        )

    def read(self, weights: Weights) -> dict[str, Tensor]:
        """Returns a tensor for each parameter that has been declared."""
        dtype = weights.backend.dtype
        stored = dummy_tensors(weights.parameters, dtype) if self._is_dummy else self.tensors
        return weights.check(stored, complete=True)

    def read_update(self, weights: Weights, folder: str) -> dict[str, Tensor]:
        """Returns the folder's tensors for the text model, which may be none."""
        if self.is_quantized:
            raise CheckpointError(
                f"update_weights cannot change a checkpoint that is stored quantized "
                f"({self.description.method}); load floats with quantization='q8_0' or 'q4_0'"
            )
        path, names = Path(folder), self.description.names
        parents = {file.parent.relative_to(path) for file in path.rglob("*.safetensors")}
        modules = module_tensors(path, sorted(map(str, parents - {Path()})))
        stored = rename(find_tensors(path) | modules, names)
        return weights.check(merge_tied(stored, names, weights.backend.dtype), complete=False)
