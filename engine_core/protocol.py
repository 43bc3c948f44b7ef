"""The messages between the frontend and the engine core."""

from typing import Literal, Protocol

from msgspec import Struct

from samebit.executor.interface import ExecutorKind
from samebit.workers.protocol import (
    Adapter,
    Extras,
    ModelInfo,
    Outputs,
    Pooling,
    Sampling,
    Tile,
    WorkerConfig,
)

# "diverged" ends a request that has left, or come to the end of, its `expected_token_ids`.
FinishReason = Literal["stop", "length", "diverged", "error"]


class Speculation(Struct, frozen=True):
    max_draft_tokens: int
    min_ngram: int
    max_ngram: int
    least_chance: float = 0.0  # of an n-gram draft, however little its row costs


class CoreConfig(Struct, frozen=True, kw_only=True):
    worker: WorkerConfig
    executor: ExecutorKind = "mp"
    enable_prefix_caching: bool = True
    speculation: Speculation | None = None
    pipeline_depth: int | None = None  # None: what the device asks for
    stall_timeout: float = 30.0  # seconds of silence after which a process counts as lost
    num_replicas: int = 1  # cores that divide the machine, or the cluster
    replica_index: int = 0
    host_place: tuple[int, int] = (0, 1)  # (number, total) among the programs of one launcher


class ThinkingBudget(Struct, frozen=True):
    """As in SamplingParams: the thought between these markers is closed after `num_tokens`."""

    num_tokens: int
    start: str | None
    end: str


class Grammar(Struct, frozen=True):
    source: str  # in llguidance's form; empty if only the budget constrains the output
    # As in StructuredOutputsParams: the grammar applies to what follows the model's reasoning.
    reasoning_start: str | None = None
    reasoning_end: str | None = None
    spelled_end: bool = True
    budget: ThinkingBudget | None = None


class Choice(Struct, array_like=True):
    """One of a request's outputs, which the core runs as one sequence."""

    id: int  # never used twice
    index: int = 0
    token_ids: list[int] = []  # output delivered before a restart
    # The whole output that someone claims. It is fed as drafts, and so checked at prefill speed.
    expected_token_ids: list[int] | None = None


class CoreRequest(Struct, kw_only=True, omit_defaults=True):
    """One prompt. The frontend has checked every id and count, and that it fits the KV pool."""

    choices: list[Choice]
    prompt_token_ids: list[int]
    max_tokens: int  # for each choice, in all; 0 for scoring and pooling
    sampling: Sampling = Sampling()  # the core fills in `choice`
    outputs: Outputs = Outputs()  # the prompt's rows come with choice 0 alone
    pooling: Pooling | None = None
    cache_salt: str | None = None
    grammar: Grammar | None = None  # a SetVocabulary must have come first
    adapter: str | None = None  # its digest; a SetAdapters must have brought it
    bad_words: list[list[int]] = []  # runs of token ids that no output may hold
    priority: int = 0  # a lower number is admitted sooner and preempted later
    urgent: bool = True  # False lets the core gather its updates for a moment
    tiles: list[Tile] = []  # of its images, in the prompt's order
    tower_digest: str = ""  # with tiles

    @property
    def num_ids(self) -> int:
        """The token ids in its prompt and its parameters, which a worker gets for each choice."""
        sampling = self.sampling
        lists = sampling.logit_bias, sampling.allowed_token_ids or (), sampling.stop_token_ids
        own = self.prompt_token_ids, self.outputs.logprob_token_ids, *self.bad_words
        return sum(map(len, (*own, *lists)))


class Add(Struct, tag=True):
    requests: list[CoreRequest]


class Abort(Struct, tag=True):
    """Ends the choices with these ids. Unknown ids are ignored, and no update confirms it."""

    ids: list[int]


class SetVocabulary(Struct, tag=True):
    tokenizer_json: str
    eos_token_ids: list[int]


class SetAdapters(Struct, tag=True):
    """Changes the adapters that new requests may name. Open requests keep theirs."""

    added: list[Adapter]
    dropped: list[str]  # digests


class GetStats(Struct, tag=True):
    call_id: int


class ResetPrefixCache(Struct, tag=True):
    call_id: int


class UpdateWeights(Struct, tag=True):
    """The core refuses this while any request is open, whose keys and values would be stale."""

    call_id: int
    folder: str


class Shutdown(Struct, tag=True):
    pass


ToCore = (
    Add
    | Abort
    | SetVocabulary
    | SetAdapters
    | GetStats
    | ResetPrefixCache
    | UpdateWeights
    | Shutdown
)


class Ready(Struct, tag=True, kw_only=True):
    model: ModelInfo
    model_digest: str  # the fingerprint, short of the tokenizer and the EOS ids
    kv_capacity: int  # the most tokens that one request can hold
    num_blocks: int | None  # in the first pool; WorkerConfig.num_blocks gives these pools again
    max_num_seqs: int
    cpu_isa: str | None
    weight_bytes: list[int]


class Update(Struct, array_like=True, gc=False):
    """One choice's output. Rows of `extras` beyond `token_ids` lie past a stop: drop them."""

    id: int
    token_ids: list[int]  # a stop token is included
    num_cached_tokens: int = 0
    finish_reason: FinishReason | None = None
    extras: Extras | None = None
    error: str | None = None
    scheduled_time: float | None = None  # in the first update: `time.monotonic()` at its admission


class Updates(Struct, tag=True):
    updates: list[Update]


class CoreStats(Struct, kw_only=True):
    """The first four fields are gauges. The rest are counters, from this core's start."""

    running: int = 0
    waiting: int = 0
    kv_blocks_free: int = 0  # in all pools together
    kv_blocks_total: int = 0
    steps: int = 0
    preemptions: int = 0
    prefix_query_tokens: int = 0
    prefix_hit_tokens: int = 0
    draft_tokens: int = 0
    draft_tokens_accepted: int = 0
    image_tiles: int = 0


class Reply(Struct, tag=True):
    """Answers any message with a `call_id`, after all that was sent before it has been handled."""

    call_id: int
    stats: CoreStats
    model_digest: str
    error: str | None = None


class Failed(Struct, tag=True):
    """The core's last message."""

    cause: str
    bad_input: bool = False  # the checkpoint or the arguments are at fault


FromCore = Ready | Updates | Reply | Failed


class Link(Protocol):
    """The core's end of its connection to the frontend."""

    def receive(self, timeout: float | None) -> list[ToCore]:
        """Returns all messages that have arrived, waiting up to `timeout` seconds for the first."""

    def send(self, message: FromCore) -> None: ...
