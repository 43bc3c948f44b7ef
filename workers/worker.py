"""One rank: loads its shard of a model, sizes its memory, and runs the steps that it is sent."""

import hashlib
import json
from pathlib import Path

from samebit.kernels.interface import NUMERICS_VERSION, Communicator
from samebit.workers import sizing
from samebit.workers.checkpoint import StoredTensor, Tensor
from samebit.workers.device import Device, open_backend, resolve_device
from samebit.workers.dummy_weights import dummy_tensors
from samebit.workers.logits import Logits
from samebit.workers.models import describe
from samebit.workers.pooler import Pooler
from samebit.workers.prompt_rows import PromptRowReader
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
from samebit.workers.results import RowReader
from samebit.workers.runner import Runner
from samebit.workers.sampler import Sampler
from samebit.workers.settings import canonical_form
from samebit.workers.sharding import Shard
from samebit.workers.transformer import Decoder, Encoder, Transformer
from samebit.workers.weights import Weights, read_tensors

_ALONE = Placement()


class Worker:
    def __init__(
        self,
        config: WorkerConfig,
        placement: Placement = _ALONE,
        communicator: Communicator | None = None,
    ) -> None:
        self._config, self._placement = config, placement
        self._shard = Shard(communicator.rank, communicator.size) if communicator else Shard()
        folder = Path(config.model)
        self._architecture, self._settings, declared_dtype, self._subfolders = describe(folder)
        is_dummy = config.load_format == "dummy"
        stored = {} if is_dummy else read_tensors(folder, self._settings, self._subfolders)
        dtype = sizing.choose_dtype(config, declared_dtype, stored.values())
        device = resolve_device(config.device)
        self._limits = sizing.choose_limits(config, self._settings, device)
        threads = config.num_threads or max(1, usable_cores() // placement.local_size)
        self._backend = open_backend(device, dtype, config, placement, threads, communicator)
        self._weights = Weights(self._backend, self._settings, threads)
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
        return self._weights.write(self._read_update(folder), hashing=Shard())

    def close(self) -> None:
        # A closed engine may stay in a variable; its weights and KV pool should not.
        vars(self).pop("_runner", None)
        self._weights.parameters.clear()
        self._backend.close()

    def _start(self, device: Device, stored: dict[str, StoredTensor]) -> WorkerInfo:
        backend, settings = self._backend, self._settings
        weights, limits = self._weights, self._limits
        backend.self_check()
        model = (Encoder if settings.is_encoder else Decoder)(
            weights, settings, self._shard, limits
        )
        pooler = Pooler(weights, settings, model.states, limits)
        readers: list[RowReader] = [pooler]
        sampler = None
        if "generate" in settings.tasks:
            logits = Logits(weights, settings, model, sizing.choose_logit_rows(limits, device))
            sampler = Sampler(backend, model, logits, limits)
            readers.append(PromptRowReader(backend, model.states, logits))
        digests = self._load(stored)
        num_blocks = self._make_kv_pool(model)
        self._runner = Runner(backend, model, sampler, readers)
        identity = (canonical_form(settings), backend.dtype, NUMERICS_VERSION, backend.name)
        return WorkerInfo(
            model=self._model_info(pooler.width),
            max_num_seqs=limits.max_sequences,
            max_num_batched_tokens=limits.max_rows,
            block_size=limits.block_size,
            kv_pools=(KVPool(None, num_blocks),) if num_blocks else (),
            pipeline_depth=backend.pipeline_depth,
            cpu_isa=backend.cpu_isa,
            weight_bytes=weights.num_bytes,
            settings_digest=hashlib.sha256(
                json.dumps(identity, sort_keys=True).encode()
            ).hexdigest(),
            tensor_digests=digests,
        )

    def _load(self, stored: dict[str, StoredTensor]) -> dict[str, str]:
        if self._config.load_format == "dummy":
            tensors = dummy_tensors(self._weights.parameters, self._backend.dtype)
        else:
            tensors = self._weights.check(stored, complete=True)
        for folder in self._config.weight_updates:
            tensors |= self._read_update(folder)
        return self._weights.write(tensors, hashing=self._shard)

    def _read_update(self, folder: str) -> dict[str, Tensor]:
        # A saved pipeline keeps its Dense weights in subfolders.
        subfolders = [name for name in self._subfolders if (Path(folder) / name).is_dir()]
        stored = read_tensors(Path(folder), self._settings, subfolders)
        if not stored:
            raise CheckpointError("the update holds none of the model's weights")
        return self._weights.check(stored, complete=False)

    def _make_kv_pool(self, model: Transformer) -> int:
        if not isinstance(model, Decoder):
            return 0
        backend, limits = self._backend, self._limits
        num_layers, heads = len(model.blocks), model.blocks[0].heads
        block_bytes = backend.kv_block_bytes(num_layers, limits.block_size, heads)
        num_blocks = sizing.choose_num_blocks(
            self._config, self._placement, backend, limits, block_bytes
        )
        model.caches = backend.kv_caches(num_layers, num_blocks, limits.block_size, heads)
        return num_blocks

    def _model_info(self, pooled_width: int) -> ModelInfo:
        settings = self._settings
        return ModelInfo(
            architecture=self._architecture,
            dtype=self._backend.dtype,
            vocab_size=settings.vocab_size,
            hidden_size=settings.hidden_size,
            max_model_len=self._limits.max_model_len,
            is_encoder=settings.is_encoder,
            tasks=settings.tasks,
            embedding_size=pooled_width if "embed" in settings.tasks else 0,
            labels=settings.head.labels,
            num_token_types=settings.num_token_types,
        )
