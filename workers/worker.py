"""One rank: loads its shard of a model, sizes its memory, and runs the steps that it is sent."""

from pathlib import Path

from samebit.kernels.interface import Communicator
from samebit.workers import sizing
from samebit.workers.device import Device, open_backend, resolve_device, warm_up
from samebit.workers.graph.program import Forward
from samebit.workers.graph.scope import Scope
from samebit.workers.graph.sharding import Shard
from samebit.workers.graph.values import nodes_of
from samebit.workers.kv_cache import KVLayout, pool_windows
from samebit.workers.loading import quantizing
from samebit.workers.loading.checkpoint import open_checkpoint
from samebit.workers.loading.dummy_weights import dummy_tensors
from samebit.workers.loading.names import merge_tied, module_tensors, rename
from samebit.workers.loading.safetensors_header import find_tensors
from samebit.workers.loading.tensors import Tensor
from samebit.workers.loading.weights import Weights
from samebit.workers.models import describe
from samebit.workers.models.digest import settings_digest
from samebit.workers.outputs.logits import Logits
from samebit.workers.outputs.pooler import Pooler
from samebit.workers.outputs.prompt_rows import PromptRowReader
from samebit.workers.outputs.results import RowReader
from samebit.workers.outputs.sampler import Sampler
from samebit.workers.protocol import (
    CheckpointError,
    KVPool,
    ModelInfo,
    Placement,
    Step,
    StepResult,
    WorkerConfig,
    WorkerInfo,
)
from samebit.workers.resources import usable_cores
from samebit.workers.runner import Runner
from samebit.workers.step_inputs import StepInputs

_ALONE = Placement()


class Worker:
    def __init__(
        self,
        config: WorkerConfig,
        placement: Placement = _ALONE,
        communicator: Communicator | None = None,
    ) -> None:
        self._config, self._placement = config, placement
        shard = Shard(communicator.rank, communicator.size) if communicator else Shard()
        checkpoint = open_checkpoint(Path(config.model))
        self._description = description = describe(
            checkpoint, config.max_model_len, config.hf_overrides
        )
        stored = {}
        if config.load_format != "dummy":
            modules = module_tensors(checkpoint.path, description.module_folders)
            stored = rename({**checkpoint.find_tensors(), **modules}, description.names)
        dtype = sizing.choose_dtype(config, description, stored.values())
        stored = merge_tied(stored, description.names, dtype)
        self._is_quantized = any(tensor.format for tensor in stored.values())
        load_format = quantizing.choose_load_format(
            config.quantization, checkpoint.method, self._is_quantized
        )
        device = resolve_device(config.device)
        self._limits = sizing.choose_limits(config, description, device)
        threads = config.num_threads or max(1, usable_cores() // placement.local_size)
        self._backend = open_backend(device, dtype, config, placement, threads, communicator)
        self._weights = Weights(
            self._backend,
            shard,
            stored,
            load_format=load_format,
            vector_dtype=dtype if description.rounds_vectors else "float32",
            num_threads=threads,
        )
        try:
            self.info = self._start(device, stored)
        except BaseException:
            self._backend.close()
            raise

    def submit(self, step: Step) -> None:
        self._runner.submit(step)

    def collect(self) -> StepResult:
        """Wait for the oldest step in flight."""
        return self._runner.collect()

    def update_weights(self, folder: str) -> dict[str, str]:
        """Replace the weights that the folder has, and return the digest of each.

        A CheckpointError means that nothing has changed. Any other error may leave a mixture.
        """
        if self._is_quantized:
            raise CheckpointError(
                f"update_weights cannot change a checkpoint that is stored quantized "
                f"({self._description.method}); load floats with quantization='q8_0' or 'q4_0'"
            )
        tensors = self._read_update(folder)
        quantizing.check_values(tensors.values())
        return self._weights.write(tensors, hashing=Shard())

    def close(self) -> None:
        # A closed engine may stay in a variable; its weights and KV pool should not.
        vars(self).pop("_runner", None)
        vars(self).pop("_weights", None)
        self._backend.close()

    def _start(self, device: Device, stored: dict[str, Tensor]) -> WorkerInfo:
        backend, weights, limits = self._backend, self._weights, self._limits
        model, head = self._description.model, self._description.head
        backend.self_check()
        graph = model.states(Scope())
        inputs = StepInputs(backend, limits, pool_windows(nodes_of(graph), limits))
        forward = Forward(graph, weights, inputs)
        states = forward.output
        pooler = Pooler(weights, model, head, states, limits)
        readers: list[RowReader] = [pooler]
        sampler = None
        if "generate" in head.tasks:
            logits = Logits(weights, model.logits, states, sizing.choose_logit_rows(limits, device))
            sampler = Sampler(backend, inputs, states, logits)
            readers.append(PromptRowReader(backend, states, logits))
        digests = self._load(stored)
        kv_pools = () if model.is_encoder else self._make_kv_pools(device, forward)
        self._runner = Runner(backend, forward, sampler, readers)
        warm_up(device, backend, self._runner.forward)
        return WorkerInfo(
            model=self._model_info(pooler.width),
            max_num_seqs=limits.max_sequences,
            max_num_batched_tokens=limits.max_rows,
            block_size=limits.block_size,
            kv_pools=kv_pools,
            pipeline_depth=backend.pipeline_depth,
            cpu_isa=backend.cpu_isa,
            weight_bytes=weights.num_bytes,
            settings_digest=settings_digest(self._description, backend.dtype, backend.name),
            tensor_digests=digests,
        )

    def _load(self, stored: dict[str, Tensor]) -> dict[str, str]:
        if self._config.load_format == "dummy":
            stored = dummy_tensors(self._weights.parameters, self._backend.dtype)
        tensors = self._weights.check(stored, complete=True)
        for folder in self._config.weight_updates:
            tensors |= self._read_update(folder)
        return self._weights.write(tensors, hashing=self._weights.shard)

    def _read_update(self, folder: str) -> dict[str, Tensor]:
        path, names = Path(folder), self._description.names
        parents = {file.parent.relative_to(path) for file in path.rglob("*.safetensors")}
        modules = module_tensors(path, sorted(map(str, parents - {Path()})))
        stored = rename(find_tensors(path) | modules, names)
        if not stored:
            raise CheckpointError("the update holds none of the model's weights")
        return self._weights.check(merge_tied(stored, names, self._backend.dtype), complete=False)

    def _make_kv_pools(self, device: Device, forward: Forward) -> tuple[KVPool, ...]:
        layout = KVLayout(self._backend, forward.nodes, self._limits)
        # Kernels and collectives take their memory first, and the pool gets what is left.
        forward.caches = layout.allocate(1)
        warm_up(device, self._backend, forward)
        num_blocks = sizing.choose_num_blocks(
            self._config, self._placement, self._backend, self._limits, layout
        )
        forward.caches = layout.allocate(num_blocks)
        return layout.pools(num_blocks)

    def _model_info(self, pooled_width: int) -> ModelInfo:
        model, head = self._description.model, self._description.head
        return ModelInfo(
            architecture=self._description.architecture,
            dtype=self._backend.dtype,
            vocab_size=model.vocab_size,
            hidden_size=model.hidden_size,
            max_model_len=self._limits.max_model_len,
            is_encoder=model.is_encoder,
            tasks=head.tasks,
            embedding_size=pooled_width if "embed" in head.tasks else 0,
            labels=head.labels,
            num_token_types=model.num_token_types,
            prompt_rules=self._description.prompt_rules,
        )
