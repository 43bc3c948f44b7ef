"""What a worker is told and what it answers. Plain data: this module imports only msgspec."""

from collections.abc import Iterator
from typing import Any, Literal

from msgspec import Struct, field

LogprobsMode = Literal["raw_logprobs", "raw_logits", "processed_logprobs", "processed_logits"]
GpuFamily = Literal["hopper", "ampere"]  # those whose bits a CPU can compute
PoolingTask = Literal["embed", "classify", "token_embed", "token_classify"]

MODEL_DRAFT = -1  # in `Step.drafts`: a token for the workers' draft model or layer to choose
NO_ADAPTER = -1  # in place of an adapter's slot


class CheckpointError(ValueError):
    """The model's files, an update to its weights, or an argument for loading it cannot be used."""


class PoolingOverride(Struct, frozen=True):
    mode: Literal["first", "last", "mean"] | None = None  # None: the checkpoint's
    normalizes: bool = False  # True: also the embeddings that the checkpoint leaves as they are


class WorkerConfig(Struct, frozen=True, kw_only=True):
    """None leaves a choice to the worker, which knows the model and the device."""

    model: str  # a local folder or GGUF file
    hub_name: str | None = None  # with `revision`, lets another machine fetch the same files
    revision: str | None = None
    weight_updates: tuple[str, ...] = ()  # folders of safetensors laid over the model, in order
    hf_overrides: dict[str, Any] = field(default_factory=dict)  # laid over config.json
    pooling: PoolingOverride = PoolingOverride()
    load_format: Literal["auto", "dummy"] = "auto"
    quantization: str | None = None
    draft_model: str | None = None  # like `model`
    draft_quantization: str | None = None
    # The most drafts in a step from the model's own draft layer, which `draft_model` may then hold.
    draft_layer_tokens: int = 0
    dtype: Literal["auto", "bfloat16", "float16", "float32"] = "auto"
    kv_cache_dtype: Literal["auto", "int8"] = "auto"
    device: Literal["auto", "cpu", "cuda", "interpreter"] = "auto"  # Triton's, for tests
    emulate: GpuFamily | None = None
    tensor_parallel_size: int = 1
    max_model_len: int | None = None
    max_num_seqs: int | None = None
    max_num_batched_tokens: int | None = None
    block_size: int = 16
    kv_cache_memory_bytes: int | None = None
    num_blocks: int | None = None
    gpu_memory_utilization: float = 0.9
    enforce_eager: bool = False
    num_threads: int | None = None  # for each rank
    cpu_isa: str | None = None
    max_loras: int = 0  # adapter slots
    max_lora_rank: int = 16
    language_model_only: bool = False
    mm_processor_kwargs: dict[str, Any] = field(default_factory=dict)  # laid over its settings


class Placement(Struct, frozen=True):
    """How many ranks share this rank's cores and memory, and which GPU is its own."""

    local_size: int = 1
    gpu_index: int = 0


class PromptRules(Struct, frozen=True, kw_only=True):
    """How a sentence-transformers folder wants the texts to pool written."""

    prompts: dict[str, str] = field(default_factory=dict)  # by name; one goes before a text
    default_name: str | None = None
    pools_prompt: bool = True  # False: its tokens are read, but left out of the pooling
    # Whether the chat template writes a pair, as messages with the roles "query" and "document".
    pair_template: Literal["never", "if_it_fits", "always"] = "never"
    template_variables: dict[str, Any] = field(default_factory=dict)


class AdapterTargets(Struct, frozen=True, kw_only=True):
    """What an adapter has to fit."""

    projections: dict[str, tuple[int, int]]  # [outputs, inputs] of each that it may change
    embeddings: dict[str, tuple[int, int]]  # [width, tokens]
    checkpoint: str  # the model's path
    names: tuple[Any, ...]  # the model's TensorNames
    max_rank: int


class LowRankUpdate(Struct, frozen=True, array_like=True):
    """Adds B(Ax) * scale to one matrix's result. Both are in the model's dtype, in row order."""

    rank: int
    scale: float
    a: bytes  # [rank, inputs]
    b: bytes  # [outputs, rank]


class Adapter(Struct, frozen=True, weakref=True):
    digest: str
    projections: dict[str, LowRankUpdate]  # by the weight's name
    embeddings: dict[str, LowRankUpdate] = {}  # there, x has a 1 for the token and else zeros

    @property
    def num_bytes(self) -> int:
        updates = [*self.projections.values(), *self.embeddings.values()]
        return sum(len(update.a) + len(update.b) for update in updates)


class TowerInfo(Struct, frozen=True, kw_only=True):
    arithmetic: str  # as in ModelInfo, for a request with images
    max_tile_tokens: int
    max_step_tokens: int  # which bounds a tile that `sees_ahead`
    cached_tokens: int  # the workers have room for the rows of this many


class ModelInfo(Struct, frozen=True, kw_only=True):
    """What the frontend needs to check a request and to label its result."""

    architecture: str
    dtype: str
    arithmetic: str = "cpu"  # whose bits it gives: "cpu", a family of GPUs, or one GPU's own
    vocab_size: int
    hidden_size: int
    max_model_len: int
    is_encoder: bool  # takes a whole sequence in one step, and has no KV cache
    tasks: tuple[str, ...]  # "generate" and the values of PoolingTask
    embedding_size: int = 0
    labels: tuple[str, ...] = ()
    num_token_types: int = 0  # 0: the model takes no segment ids
    prompt_rules: PromptRules = field(default_factory=PromptRules)
    adapter_targets: AdapterTargets | None = None  # None: it has no adapter slots
    tower: TowerInfo | str = "it has no tower"  # a string says why it takes no images


class KVPool(Struct, frozen=True):
    """The KV blocks of all layers that have one window. Each pool has its own block tables."""

    window: int | None  # position p reads positions p - window + 1 to p; None: all before it
    num_blocks: int


class WorkerInfo(Struct, frozen=True, kw_only=True):
    model: ModelInfo
    max_num_seqs: int
    max_num_batched_tokens: int  # for an encoder, at least max_model_len
    block_size: int
    kv_pools: tuple[KVPool, ...]  # the widest window first; an encoder has none
    num_states: int = 0  # each holds all recurrent layers' states at one position
    pipeline_depth: int
    cpu_isa: str | None
    weight_bytes: int
    draft_weight_bytes: int = 0
    draft_cost: float = 0.0  # the weights that a drafted token reads, as a share of the model's
    settings_digest: str  # parsed settings, dtype, numerics version and backend
    tensor_digests: dict[str, str]  # this rank's share; together the ranks cover each tensor once


class Sampling(Struct, frozen=True, kw_only=True, omit_defaults=True):
    temperature: float = 0.0  # exactly 0 for greedy
    top_k: int = 0  # 0, or below the vocabulary's size
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int = 0  # 0 to 2**64 - 1
    choice: int = 0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: dict[int, float] = field(default_factory=dict)
    allowed_token_ids: tuple[int, ...] | None = None
    stop_token_ids: tuple[int, ...] = ()  # with the EOS ids, unless the request ignores them
    min_tokens: int = 0  # until there are this many, stop tokens are banned
    forced_token_ids: tuple[int, ...] = ()  # the whole output, to be scored and not drawn


class Outputs(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """What a request wants besides tokens. A count of logprobs is that of the best tokens."""

    logprobs: int | None = None
    prompt_logprobs: int | None = None
    logprob_token_ids: tuple[int, ...] = ()  # also scored, wherever logprobs are
    logprobs_mode: LogprobsMode = "raw_logprobs"  # prompts have no processing: only the raw form
    logits: bool = False
    hidden_states: bool = False
    prompt_logits: bool = False
    prompt_hidden_states: bool = False
    prompt_from: int = 0  # prompt rows before this position are delivered already, or not wanted

    @property
    def reads_prompt_rows(self) -> bool:
        return self.prompt_logprobs is not None or self.prompt_logits or self.prompt_hidden_states


class Pooling(Struct, frozen=True, kw_only=True, omit_defaults=True):
    task: PoolingTask
    use_activation: bool = True
    dimensions: int | None = None
    token_type_ids: tuple[int, ...] | None = None
    first_position: int = 0  # earlier ones are left out of a pooled result


class Tile(Struct, frozen=True, array_like=True):
    """What a tower reads at once, an image or a piece of one, and where its rows go in a prompt."""

    digest: bytes  # of its size and pixels
    height: int
    width: int
    num_patches: int
    runs: tuple[tuple[int, int], ...]  # the first position and the length of each
    pixels: bytes  # uint8 [height, width, 3]; empty where they are not needed
    sees_ahead: bool = False  # a run's tokens see its later ones, so no chunk may end inside it

    @property
    def start(self) -> int:
        return self.runs[0][0]

    @property
    def stop(self) -> int:
        return sum(self.runs[-1])

    @property
    def num_tokens(self) -> int:
        return sum(length for _, length in self.runs)

    def runs_within(self, start: int, stop: int) -> Iterator[tuple[int, int, int]]:
        """Yields the position, the tile's row and the length of each run between two positions."""
        row = 0
        for first, length in self.runs:
            if (low := max(first, start)) < (high := min(first + length, stop)):
                yield low, row + low - first, high - low
            row += length


class TowerWork(Struct, frozen=True, array_like=True):
    """A share of the tower's pass over a tile. The whole is from 0 to the tile's `num_patches`."""

    tile: Tile  # with its pixels if `start` is 0, which abandons any other tile under way
    tower_digest: str  # the one that the request's fingerprint names
    start: int
    stop: int


class Admit(Struct, kw_only=True, omit_defaults=True):
    """Gives a slot to a request. New, preempted and recovered requests look alike."""

    slot: int
    token_ids: list[int]  # the prompt, then the output so far
    num_prompt_tokens: int
    sampling: Sampling
    outputs: Outputs
    pooling: Pooling | None = None  # such a request is always computed from position 0
    adapter_slot: int = NO_ADAPTER
    tiles: list[Tile] = []


class Step(Struct, kw_only=True, omit_defaults=True):
    """Entry i computes `counts[i]` positions from `starts[i]` of the request in `slots[i]`.

    Its last `num_samples[i]` rows each choose the next token, and the worker writes that token into
    its own table, so a step may be sent before the one ahead of it has been collected.
    """

    step_id: int
    admits: list[Admit]
    block_writes: list[tuple[int, int, int, int]]  # (pool, slot, index in its table, block)
    slots: list[int]
    starts: list[int]
    counts: list[int]
    num_samples: list[int]  # 0, or 1 + the number of drafts
    # By entry. Drafts are guesses at its last tokens; its output ends with the first wrong guess.
    drafts: dict[int, list[int]] = field(default_factory=dict)
    # By entry: the allowed tokens, as int32 [num_samples, ceil(vocab / 32)] bits.
    masks: dict[int, bytes] = field(default_factory=dict)
    # With recurrent layers. By entry: the state that it goes on from, unless it starts at 0.
    state_reads: list[int] = []
    # (entry, position, state): it takes in all before that position. No other entry uses it.
    state_writes: list[tuple[int, int, int]] = []
    # By adapter slot. No entry reads what these slots held before.
    adapter_writes: dict[int, Adapter] = field(default_factory=dict)
    # In this order, before the entries: every tile that they reach then has its rows.
    dropped_tiles: list[bytes] = []
    tower_work: list[TowerWork] = []


class Array(Struct, array_like=True):
    """Raw little-endian float32, in row order."""

    shape: tuple[int, ...]
    data: bytes


class TokenScores(Struct, array_like=True, gc=False):
    """One position: its own token, then `logprob_token_ids`, then the best. Ids may repeat."""

    ids: list[int]
    values: list[float]
    ranks: list[int]


class Extras(Struct, kw_only=True, omit_defaults=True):
    """What one entry computed besides tokens. Output fields have a row for each new token."""

    logprobs: list[TokenScores] | None = None
    logits: Array | None = None
    hidden_states: Array | None = None
    # Prompt fields go on from where the last ones ended. Row p scores token p + 1, so the prompt's
    # last row has logits and a state but no logprobs.
    num_prompt_rows: int = 0
    prompt_logprobs: list[TokenScores] | None = None
    prompt_logits: Array | None = None
    prompt_hidden_states: Array | None = None
    # Whole, with the last chunk: [width], or [tokens, width] for a per-token task.
    pooled: Array | None = None
    pooled_logits: Array | None = None  # a classifier's output before its activation


class StepResult(Struct, kw_only=True, omit_defaults=True):
    step_id: int
    token_ids: list[list[int]]  # by entry: the accepted drafts and one more, or nothing
    extras: dict[int, Extras] = field(default_factory=dict)  # by entry
    errors: dict[int, str] = field(default_factory=dict)  # by entry; fails that request alone
