"""What an engine returns: plain, mutable objects."""

from __future__ import annotations

from dataclasses import dataclass, field, fields, is_dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from samebit import __version__
from samebit.frontend.api.lora import LoRARequest
from samebit.frontend.api.params import SamplingParams
from samebit.frontend.api.prompts import ImageTile
from samebit.frontend.api.setup import Setup
from samebit.workers.protocol import PoolingTask

if TYPE_CHECKING:
    import torch

    from samebit.kernels.dtypes import HostArray


def to_tensor(array: HostArray) -> torch.Tensor:
    """Shares the array's memory. A program that asks for no tensor never pays for this import."""
    import torch

    return torch.from_numpy(array)


@dataclass(slots=True)
class Logprob:
    logprob: float
    rank: int | None = None  # 1 for the best token
    # The text that the token adds in this place. A character goes to the token that completes it.
    decoded_token: str | None = None


@dataclass(slots=True)
class RequestMetrics:
    """Readings of `time.monotonic()`."""

    arrival_time: float
    first_token_time: float | None = None
    last_token_time: float | None = None
    scheduled_time: float | None = None  # when it first left the queue


@dataclass(frozen=True, slots=True)
class WeightSpan:
    """A run of tokens under one set of weights. It lasts until the next span's start."""

    start: int  # an index into the choice's whole output
    fingerprint: str


class _EqualByBits:
    """A dataclass's own `==` would ask a tensor for its truth value, which raises."""

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, type(self)) or not is_dataclass(self):
            return NotImplemented
        names = [each.name for each in fields(self) if each.compare]
        return all(_bits(getattr(self, name)) == _bits(getattr(other, name)) for name in names)


def _bits(value: Any) -> object:
    if not getattr(value, "ndim", 0):
        return value
    array = np.asarray(value)
    return array.dtype, array.shape, array.tobytes()


@dataclass(eq=False)
class CompletionOutput(_EqualByBits):
    """One choice."""

    index: int
    text: str
    token_ids: list[int]
    cumulative_logprob: float | None = None
    logprobs: list[dict[int, Logprob]] | None = None  # the chosen token is each dict's first key
    finish_reason: str | None = None  # "stop", "length" or "abort"
    stop_reason: int | str | None = None  # the stop string or stop token; None for an EOS
    logits: torch.Tensor | None = None  # [tokens, vocab]; row j chose token j
    hidden_states: torch.Tensor | None = None  # [tokens, hidden], after the final norm
    # One, unless an update came in between. Choices with equal bits are equal, whoever made them.
    spans: list[WeightSpan] = field(default_factory=list, compare=False)

    def finished(self) -> bool:
        return self.finish_reason is not None


@dataclass(kw_only=True, eq=False)
class RequestOutput(_EqualByBits):
    """A prompt's choices, and all that it takes to get them again."""

    request_id: str
    prompt: str | None
    # Each (start, end) at which `prompt` spells a control token that was read as ordinary text.
    prompt_literal_spans: list[tuple[int, int]] = field(default_factory=list)
    prompt_token_ids: list[int]
    prompt_tiles: list[ImageTile] = field(default_factory=list)  # the pixels that the model read
    prompt_logprobs: list[dict[int, Logprob] | None] | None = None
    outputs: list[CompletionOutput]
    finished: bool
    num_cached_tokens: int = 0
    seed: int
    fingerprint: str  # of the weights that it began under, and that gave the prompt's rows
    sampling_params: SamplingParams  # as used: with the seed, max_tokens and logprobs_mode settled
    prompt_logits: torch.Tensor | None = None  # [prompt, vocab]; row i follows token i
    prompt_hidden_states: torch.Tensor | None = None  # [prompt, hidden]
    # "cpu", or the family of GPUs to `emulate`. None: its record names none.
    arithmetic: str | None = field(default=None, compare=False)
    release: str | None = field(default=__version__, compare=False)  # None: its record names none
    setup: Setup | None = field(default=None, compare=False, repr=False)  # what to load again
    lora_request: LoRARequest | None = field(default=None, compare=False)  # not in a record
    metrics: RequestMetrics | None = field(default=None, compare=False)

    def __post_init__(self) -> None:
        for choice in self.outputs:
            if choice.token_ids and not choice.spans:
                choice.spans = [WeightSpan(0, self.fingerprint)]

    @property
    def has_one_fingerprint(self) -> bool:
        """Whether every token came from the weights that `fingerprint` names."""
        return all(span.fingerprint == self.fingerprint for c in self.outputs for span in c.spans)


@dataclass(eq=False)
class PoolingOutput:
    """One array, under the name that suits its task."""

    task: PoolingTask
    array: HostArray  # float32 [width], or [tokens, width] for a per-token task
    logits_array: HostArray | None = None  # a classifier's output before its activation
    labels: tuple[str, ...] = field(default=(), repr=False)

    @cached_property
    def data(self) -> torch.Tensor:
        return to_tensor(self.array)

    @cached_property
    def embedding(self) -> list[float]:
        return self._floats("embedding", "embed")

    @cached_property
    def probs(self) -> list[float]:
        return self._floats("probs", "classify")

    @cached_property
    def logits(self) -> torch.Tensor | None:
        return None if self.logits_array is None else to_tensor(self.logits_array)

    @cached_property
    def label(self) -> str:
        self._require("label", "classify")
        # An activation can round two different logits to one probability.
        best = int((self.array if self.logits_array is None else self.logits_array).argmax())
        return self.labels[best] if self.labels else f"LABEL_{best}"

    @cached_property
    def score(self) -> float:
        if self.array.shape != (1,):
            raise AttributeError(f"an output of shape {self.array.shape} has no score; use data")
        return float(self.array[0])

    @property
    def num_classes(self) -> int:
        return len(self.probs)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, PoolingOutput) and self._bits() == other._bits()

    def _bits(self) -> tuple[object, ...]:
        return self.task, self.array.shape, self.array.tobytes()

    def _floats(self, name: str, task: PoolingTask) -> list[float]:
        self._require(name, task)
        floats: list[float] = self.array.tolist()
        return floats

    def _require(self, name: str, task: PoolingTask) -> None:
        if self.task != task:
            raise AttributeError(f"the output of task {self.task!r} has no {name}; use data")


@dataclass(kw_only=True)
class PoolingRequestOutput:
    request_id: str
    outputs: PoolingOutput
    prompt_token_ids: list[int]
    fingerprint: str
    num_cached_tokens: int = 0
    finished: bool = True
    metrics: RequestMetrics | None = field(default=None, compare=False)


# vLLM has a pair of classes for each task.
EmbeddingOutput = ClassificationOutput = ScoringOutput = PoolingOutput
EmbeddingRequestOutput = ClassificationRequestOutput = ScoringRequestOutput = PoolingRequestOutput


@dataclass(kw_only=True)
class LoglikelihoodOutput:
    """How likely a continuation is after its context."""

    logprob: float  # `token_logprobs`, summed in order
    token_logprobs: list[float]
    is_greedy: bool  # greedy decoding would have written this very continuation
    token_ids: list[int]  # the continuation's
    context_token_ids: list[int]
    num_cached_tokens: int
    fingerprint: str


@dataclass(kw_only=True)
class EngineStats:
    """The first four are levels. Counts run from the engine's start, through any restart."""

    running: int
    waiting: int
    kv_blocks_free: int
    kv_blocks_total: int
    steps: int
    preemptions: int
    prefix_query_tokens: int
    prefix_hit_tokens: int
    draft_tokens: int
    draft_tokens_accepted: int
    prompt_tokens: int
    generation_tokens: int
    restarts: int
    cpu_isa: str | None
    weight_bytes: list[int]  # one for each rank of each replica
    replicas_ready: int = 1  # a level: those that are not restarting
    image_tiles: int = 0  # that a tower has read
