"""One rank: loads its shard of a model, sizes its memory, and runs the steps that it is sent."""

from typing import NamedTuple

from samebit.kernels.interface import Communicator
from samebit.workers import footprint, sizing
from samebit.workers.adapters import Adapters
from samebit.workers.device import (
    Device,
    open_backend,
    report_own_arithmetic,
    resolve_device,
    warm_up,
    warm_up_unchecked,
)
from samebit.workers.draft import Draft, DraftLayerRunner, DraftModelRunner, DraftRunner
from samebit.workers.graph.adapters import adaptable_weights, token_tables
from samebit.workers.graph.arithmetic import takes_tensor_core_steps
from samebit.workers.graph.int8_cache import cached_heads, with_int8_cache
from samebit.workers.graph.scope import Scope
from samebit.workers.graph.sharding import Shard
from samebit.workers.graph.values import Input, Value, nodes_of
from samebit.workers.images import ImageRunner
from samebit.workers.kv_cache import KVLayout, pool_windows
from samebit.workers.loading import quantizing
from samebit.workers.loading.tensors import Tensor
from samebit.workers.loading.weights import Weights
from samebit.workers.models.digest import settings_digest
from samebit.workers.outputs.logits import Logits
from samebit.workers.outputs.pooler import Pooler
from samebit.workers.outputs.prompt_rows import PromptRowReader
from samebit.workers.outputs.results import RowReader
from samebit.workers.outputs.sampler import Sampler
from samebit.workers.program import Forward
from samebit.workers.protocol import (
    AdapterTargets,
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
from samebit.workers.stored_draft import open_draft
from samebit.workers.stored_model import StoredModel
from samebit.workers.stored_tower import StoredTower

_ALONE = Placement()
_DRAFT_LOGIT_ROWS = 32


class _DraftWeights(NamedTuple):
    stored: StoredModel
    weights: Weights


class Worker:
    def __init__(
        self,
        config: WorkerConfig,
        placement: Placement = _ALONE,
        communicator: Communicator | None = None,
    ) -> None:
        self._config, self._placement = config, placement
        self._shard = Shard(communicator.rank, communicator.size) if communicator else Shard()
        self._stored = StoredModel(config)
        self._description = description = self._stored.description
        draft = open_draft(config, self._stored)
        dtype = sizing.choose_dtype(config, description, self._stored.tensors.values())
        device = resolve_device(config.device)
        self._limits = sizing.choose_limits(config, description, device)
        self._threads = config.num_threads or max(1, usable_cores() // placement.local_size)
        self._backend = open_backend(device, dtype, config, placement, self._threads, communicator)
        try:
            self._weights = self._stored.make_weights(self._backend, self._shard, self._threads)
            self._draft = self._declare_draft(draft) if draft else None
            self._require_room()
            self._images, self._no_tower = self._open_tower(device)
            self.info = self._start(device)
        except BaseException:
            self._backend.close()
            raise

    def submit(self, step: Step) -> None:
        self._runner.submit(step)

    def collect(self) -> StepResult:
        """Waits for the oldest step in flight."""
        return self._runner.collect()

    def update_weights(self, folder: str) -> dict[str, str]:
        """Replaces the weights that the folder has, and returns the digest of each.

        A CheckpointError means that nothing has changed. Any other error may leave a mixture.
        """
        tensors = self._stored.read_update(self._weights, folder)
        of_tower = self._images.stored.read_update(folder) if self._images else {}
        of_draft = self._read_draft_update(folder)
        if not (tensors or of_tower or of_draft):
            raise CheckpointError("the update holds none of the model's weights")
        quantizing.check_values([*tensors.values(), *of_draft.values()])
        if self._draft and of_draft:
            self._draft.weights.write(of_draft, hashing=None)
        if self._images:
            self._images.update(of_tower)
        return self._weights.write(tensors, hashing=Shard())

    def close(self) -> None:
        # A closed engine may stay in a variable; its weights and KV pool should not.
        for name in ("_runner", "_weights", "_images", "_draft"):
            vars(self).pop(name, None)
        self._backend.close()

    def _open_tower(self, device: Device) -> tuple[ImageRunner | None, str]:
        """Returns what reads images, or else why nothing does. Text is served either way."""
        config = self._config
        if config.language_model_only:
            return None, "language_model_only or limit_mm_per_prompt turns them off"
        try:
            stored = StoredTower(self._stored.checkpoint, config)
            if device == "cuda":  # which loads it at once, and so must know that it can
                stored.tensors()
        except CheckpointError as error:
            return None, str(error)
        return ImageRunner(stored, self._backend, self._shard, self._threads, self._limits), ""

    def _declare_draft(self, stored: StoredModel) -> _DraftWeights:
        weights = stored.make_weights(self._backend, self._shard, self._threads)
        weights.shared = dict.fromkeys(stored.shared_names, self._weights)
        return _DraftWeights(stored, weights)

    def _require_room(self) -> None:
        needed = footprint.matrix_bytes(self._stored, self._weights)
        needed += footprint.matrix_bytes(*self._draft) if self._draft else 0
        footprint.require_room(needed, self._config, self._placement, self._backend)

    def _draft_cost(self) -> float:
        if self._draft is None:
            return 0.0
        whole = footprint.bytes_for_a_token(self._stored, self._weights)
        return footprint.bytes_for_a_token(*self._draft) / whole

    def _start(self, device: Device) -> WorkerInfo:
        backend, weights, limits = self._backend, self._weights, self._limits
        model, head = self._description.model, self._description.head
        backend.self_check()
        images = self._images
        graph = self._graph_of(self._stored, images)
        caches = cached_heads(graph)
        if self._config.kv_cache_dtype == "int8" and any(heads.rope_dim for heads in caches):
            raise CheckpointError(
                f"kv_cache_dtype is 'int8', but {self._description.architecture} has latent "
                "attention, whose cache keeps the model's dtype; leave kv_cache_dtype out"
            )
        windows = pool_windows(nodes_of(graph), limits, has_draft=self._draft is not None)
        inputs = StepInputs(backend, limits, windows)
        feeds_draft = bool(self._config.draft_layer_tokens)
        forward = Forward(graph, weights, inputs, self._make_adapters(), keeps_all_rows=feeds_draft)
        states = forward.output
        pooler = Pooler(weights, model, head, states, limits)
        readers: list[RowReader] = [pooler]
        sampler = logits = None
        if "generate" in head.tasks:
            logit_rows = sizing.choose_logit_rows(limits, device)
            logits = Logits(weights, model.logits, states, logit_rows, forward.adapters)
            sampler = Sampler(backend, inputs, states, logits)
            readers.append(PromptRowReader(backend, states, logits))
        digests = self._load()
        if images:
            warm_up(device, backend, images.read_blank_tile)
        draft = self._load_draft(*self._draft, inputs) if self._draft else None
        kv_pools, num_states = (
            ((), 0) if model.is_encoder else self._make_kv_pools(device, forward, logits, draft)
        )
        drafter = self._make_drafter(draft, forward, sampler) if draft and sampler else None
        self._runner = Runner(backend, forward, sampler, readers, drafter, images)
        warm_up(device, backend, self._runner.forward)
        if drafter:
            warm_up_unchecked(device, backend, drafter.warm_up)
        report_own_arithmetic(backend)
        info = self._model_info(graph, pooler.width)
        int8 = any(heads.int8 for heads in caches)
        return WorkerInfo(
            model=info,
            max_num_seqs=limits.max_sequences,
            max_num_batched_tokens=limits.max_rows,
            block_size=limits.block_size,
            kv_pools=kv_pools,
            num_states=num_states,
            pipeline_depth=backend.pipeline_depth,
            cpu_isa=backend.cpu_isa,
            weight_bytes=weights.num_bytes,
            draft_weight_bytes=self._draft.weights.num_bytes if self._draft else 0,
            draft_cost=self._draft_cost(),
            settings_digest=settings_digest(self._description, info.dtype, info.arithmetic, int8),
            tensor_digests=digests,
        )

    def _graph_of(self, stored: StoredModel, images: ImageRunner | None = None) -> Value:
        graph = images.text_graph(stored.description.model) if images else stored.states(Scope())
        return with_int8_cache(graph) if self._config.kv_cache_dtype == "int8" else graph

    def _arithmetic(self, graph: Value) -> str:
        """Returns whose bits the model gets. Without a step on tensor cores they are the CPU's."""
        backend, model, head = self._backend, self._description.model, self._description.head
        pooled = Input(width=len(head.pool_modes) * graph.width)
        outputs = [graph, head.run_stages(pooled, logits=model.logits)]
        if "generate" in head.tasks:
            outputs.append(model.logits(graph))
        takes_steps = takes_tensor_core_steps(outputs, self._weights.layout_of)
        is_own = takes_steps or self._config.max_loras or backend.name != backend.arithmetic
        return backend.name if is_own else "cpu"

    def _make_adapters(self) -> Adapters | None:
        num_slots, max_rank = self._config.max_loras, self._config.max_lora_rank
        return Adapters(self._backend, self._limits, num_slots, max_rank) if num_slots else None

    def _load(self) -> dict[str, str]:
        tensors = self._stored.read(self._weights)
        for folder in self._config.weight_updates:
            tensors |= self._stored.read_update(self._weights, folder)
            if self._images:
                self._images.update(self._images.stored.read_update(folder))
        return self._weights.write(tensors, hashing=self._shard)

    def _load_draft(self, stored: StoredModel, weights: Weights, inputs: StepInputs) -> Draft:
        is_layer = bool(self._config.draft_layer_tokens)
        forward = Forward(self._graph_of(stored), weights, inputs.for_draft(int(is_layer)))
        logits = Logits(weights, stored.description.model.logits, forward.output, _DRAFT_LOGIT_ROWS)
        tensors = stored.read(weights)
        for folder in self._config.weight_updates:
            tensors |= self._read_draft_update(folder)
        weights.write(tensors, hashing=None)  # no result depends on them
        return Draft(forward, logits)

    def _read_draft_update(self, folder: str) -> dict[str, Tensor]:
        """Returns the folder's tensors for the draft layer. A second model takes no updates."""
        if self._draft is None or not self._config.draft_layer_tokens:
            return {}
        return self._draft.stored.read_update(self._draft.weights, folder)

    def _make_drafter(self, draft: Draft, target: Forward, sampler: Sampler) -> DraftRunner:
        if max_drafts := self._config.draft_layer_tokens:
            return DraftLayerRunner(self._backend, draft, target, sampler.draws, max_drafts)
        return DraftModelRunner(self._backend, draft, target, sampler.draws)

    def _make_kv_pools(
        self, device: Device, forward: Forward, logits: Logits | None, draft: Draft | None
    ) -> tuple[tuple[KVPool, ...], int]:
        draft_nodes = draft.forward.nodes if draft else []
        layout = KVLayout(self._backend, self._limits, forward.nodes, draft_nodes)
        # Kernels and collectives take their memory first, and the pool gets what is left.
        forward.caches = layout.allocate(1)

        def step() -> None:
            forward()
            if logits:
                logits.warm_up(forward.inputs.wanted.rows.count)

        warm_up(device, self._backend, step)
        for_images = self._images.bytes_to_come() if self._images else 0
        num_blocks = sizing.choose_num_blocks(
            self._config, self._placement, self._backend, self._limits, layout, for_images
        )
        forward.caches = layout.allocate(num_blocks)
        if draft:
            draft.forward.caches = forward.caches
        return layout.pools(num_blocks), layout.num_states(num_blocks)

    def _model_info(self, graph: Value, pooled_width: int) -> ModelInfo:
        model, head = self._description.model, self._description.head
        return ModelInfo(
            architecture=self._description.architecture,
            dtype=self._backend.dtype,
            arithmetic=self._arithmetic(graph),
            vocab_size=model.vocab_size,
            hidden_size=model.hidden_size,
            max_model_len=self._limits.max_model_len,
            is_encoder=model.is_encoder,
            tasks=head.tasks,
            embedding_size=pooled_width if "embed" in head.tasks else 0,
            labels=head.labels,
            num_token_types=model.num_token_types,
            prompt_rules=self._description.prompt_rules,
            adapter_targets=self._adapter_targets(graph) if self._config.max_loras else None,
            tower=self._images.info if self._images else self._no_tower,
        )

    def _adapter_targets(self, graph: Value) -> AdapterTargets:
        projections = adaptable_weights(graph)
        if self._description.head.purpose == "generate":  # a reranker's head takes no adapter
            logits = self._description.model.logits(Input(width=graph.width))
            projections |= adaptable_weights(logits)
        return AdapterTargets(
            projections={w.name: (w.shape[0], w.shape[1]) for w in projections},
            embeddings={w.name: (w.shape[1], w.shape[0]) for w in token_tables(graph)},
            checkpoint=self._config.model,
            names=self._description.names,
            max_rank=self._config.max_lora_rank,
        )
