"""What a request asks for. Whatever needs no model is checked here, on construction."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from enum import Enum
from typing import Any, Self, get_args

from samebit.frontend.api import validation, vllm_options
from samebit.frontend.api.errors import RequestError
from samebit.workers.protocol import LogprobsMode, PoolingTask

# Workers compute in float32. Within these bounds no setting overflows a logit.
_LARGEST = 1e9
_SMALLEST_REPETITION_PENALTY = 1e-9
_LONGEST_MARKER = 64


class RequestOutputKind(Enum):
    CUMULATIVE = 0  # each output holds everything so far
    DELTA = 1  # each output holds what is new
    FINAL_ONLY = 2  # one output, when every choice has finished


@vllm_options.accepting(vllm_options.STRUCTURED_OUTPUTS)
@dataclass
class StructuredOutputsParams:
    """Exactly one constraint on the output's text."""

    json: str | dict[str, Any] | None = None  # a JSON schema
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None
    json_object: bool | None = None  # any JSON object
    disable_any_whitespace: bool = False  # in JSON
    whitespace_pattern: str | None = None
    # With `reasoning_end`, the output is free until it has written that, and constrained after.
    # With `reasoning_start` too, it is free only if it opens with that.
    reasoning_start: str | None = None
    reasoning_end: str | None = None
    # False replays records in which only the special token of `reasoning_end` ended a thought.
    spelled_end: bool = field(default=True, repr=False)

    def __post_init__(self) -> None:
        if write_schema := getattr(self.json, "model_json_schema", None):  # a pydantic model
            self.json = write_schema()
        kinds = ("json", "regex", "choice", "grammar")
        given = [kind for kind in kinds if getattr(self, kind) is not None]
        given += ["json_object"] if self.json_object else []
        if len(given) != 1:
            raise RequestError(
                "structured_outputs takes exactly one of json, regex, choice, grammar and "
                f"json_object, but got {' and '.join(given) or 'none'}",
                "structured_outputs",
            )
        _check_markers(self, "structured_outputs")
        validation.flag("spelled_end", self.spelled_end)


@vllm_options.accepting(vllm_options.SAMPLING)
@dataclass(kw_only=True)
class SamplingParams:
    """How to choose tokens, when to stop, and what to return."""

    n: int = 1
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0  # 0 or -1: no filter
    min_p: float = 0.0
    seed: int | None = None  # None or -1: a fresh one
    max_tokens: int | None = 16  # None: to the context's end; 0: score the prompt only
    min_tokens: int = 0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: dict[int, float] | None = None
    allowed_token_ids: list[int] | None = None
    suppress_tokens: list[int] | None = None  # None: those that the model's files list
    bad_words: list[str] | None = None  # a list, once constructed
    structured_outputs: StructuredOutputsParams | None = None
    thinking_token_budget: int | None = None  # None or -1: no limit
    # The thought that the budget limits, and in which no stop string counts. The output begins
    # inside it, unless `reasoning_start` is given. With a budget, the default is the model's own.
    reasoning_start: str | None = None
    reasoning_end: str | None = None
    stop: str | list[str] | None = None  # a list, once constructed
    stop_token_ids: list[int] | None = None  # likewise
    extra_eos_token_ids: list[int] | None = None  # None: those at which llama.cpp also stops
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    detokenize: bool = True
    skip_special_tokens: bool = True
    spaces_between_special_tokens: bool = True
    output_kind: RequestOutputKind = RequestOutputKind.CUMULATIVE
    logprobs: int | None = None  # how many of the best tokens to add; -1: all
    prompt_logprobs: int | None = None
    logprob_token_ids: list[int] | None = None
    logprobs_mode: LogprobsMode | None = None  # None: the engine's
    return_logits: bool = False
    return_prompt_logits: bool = False
    return_hidden_states: bool = False  # of the prompt and of the output

    def __post_init__(self) -> None:
        self._check_sampling()
        self._check_thinking()
        self._check_stopping()
        self._check_outputs()

    @classmethod
    def from_optional(cls, **given: Any) -> Self:
        """None stands for the default, except in `max_tokens`."""
        return cls(**{k: v for k, v in given.items() if v is not None or k == "max_tokens"})

    @property
    def returns_tensors(self) -> bool:
        return self.return_logits or self.return_prompt_logits or self.return_hidden_states

    def clone(self) -> Self:
        """A copy that shares nothing with this one, checked again."""
        return replace(self, **_set_afterwards(self, vllm_options.SAMPLING))

    def _check_sampling(self) -> None:
        self.n = validation.integer("n", self.n, 1)
        self.temperature = validation.number("temperature", self.temperature, 0, _LARGEST)
        self.top_p = validation.number("top_p", self.top_p, 0, 1, above=True)
        self.top_k = validation.integer("top_k", self.top_k, -1)
        self.min_p = validation.number("min_p", self.min_p, 0, 1)
        if self.seed is not None:
            seed = validation.integer("seed", self.seed, -(2**63), 2**64 - 1)
            self.seed = None if seed == -1 else seed
        self.presence_penalty = validation.number("presence_penalty", self.presence_penalty, -2, 2)
        self.frequency_penalty = validation.number(
            "frequency_penalty", self.frequency_penalty, -2, 2
        )
        self.repetition_penalty = validation.number(
            "repetition_penalty", self.repetition_penalty, _SMALLEST_REPETITION_PENALTY, _LARGEST
        )
        if self.logit_bias is not None:
            self.logit_bias = _checked_bias(self.logit_bias)
        if self.allowed_token_ids is not None:
            self.allowed_token_ids = validation.token_ids(
                "allowed_token_ids", self.allowed_token_ids
            )
            if not self.allowed_token_ids:
                raise validation.refuse("allowed_token_ids", "None or hold at least one id", [])
        if self.suppress_tokens is not None:
            self.suppress_tokens = validation.token_ids("suppress_tokens", self.suppress_tokens)
        words = [] if self.bad_words is None else self.bad_words
        words = validation.items("bad_words", words, "a list of strings")
        self.bad_words = [validation.text("bad_words", word) for word in words]
        if "" in self.bad_words:
            raise RequestError("bad_words must not hold an empty string", "bad_words")
        if self.structured_outputs is not None:
            self.structured_outputs = _copied_constraint(self.structured_outputs)

    def _check_thinking(self) -> None:
        if self.thinking_token_budget is not None:
            name = "thinking_token_budget"
            budget = validation.integer(name, self.thinking_token_budget, -1, 2**63 - 1)
            self.thinking_token_budget = None if budget == -1 else budget
        _check_markers(self, "reasoning_start")

    def _check_stopping(self) -> None:
        if self.max_tokens is not None:
            self.max_tokens = validation.integer("max_tokens", self.max_tokens, 0, 2**63 - 1)
        self.min_tokens = validation.integer("min_tokens", self.min_tokens, 0, 2**63 - 1)
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            wanted = f"at most max_tokens, which is {self.max_tokens:,}"
            raise validation.refuse("min_tokens", wanted, self.min_tokens)
        stop = [] if self.stop is None else [self.stop] if isinstance(self.stop, str) else self.stop
        stop = validation.items("stop", stop, "a string or a list of strings")
        self.stop = [validation.text("stop", string) for string in stop]
        if "" in self.stop:
            raise RequestError("stop must not hold an empty string", "stop")
        if self.stop and not self.detokenize:
            raise RequestError("stop strings need detokenize=True", "stop")
        stop_ids = [] if self.stop_token_ids is None else self.stop_token_ids
        self.stop_token_ids = validation.token_ids("stop_token_ids", stop_ids)
        if (extra := self.extra_eos_token_ids) is not None:
            self.extra_eos_token_ids = validation.token_ids("extra_eos_token_ids", extra)

    def _check_outputs(self) -> None:
        if self.logprobs is not None:
            self.logprobs = validation.integer("logprobs", self.logprobs, -1)
        if self.prompt_logprobs is not None:
            self.prompt_logprobs = validation.integer("prompt_logprobs", self.prompt_logprobs, -1)
        if self.logprob_token_ids is not None:
            self.logprob_token_ids = validation.token_ids(
                "logprob_token_ids", self.logprob_token_ids
            )
        if self.logprobs_mode is not None:
            validation.one_of("logprobs_mode", self.logprobs_mode, get_args(LogprobsMode))
        if not isinstance(self.output_kind, RequestOutputKind):
            raise validation.refuse("output_kind", "a RequestOutputKind", self.output_kind)
        for name in _FLAGS:
            validation.flag(name, getattr(self, name))


_FLAGS = tuple(name for name, kind in SamplingParams.__annotations__.items() if kind is bool)


def _check_markers(params: SamplingParams | StructuredOutputsParams, blamed: str) -> None:
    if params.reasoning_start is not None and params.reasoning_end is None:
        raise RequestError("reasoning_start needs reasoning_end", blamed)
    for name in ("reasoning_start", "reasoning_end"):
        marker = getattr(params, name)
        if marker is not None and not 0 < len(validation.text(name, marker)) <= _LONGEST_MARKER:
            raise validation.refuse(name, f"1 to {_LONGEST_MARKER} characters long", marker)


def _set_afterwards(params: object, table: vllm_options.Table) -> dict[str, Any]:
    """Frameworks assign vLLM's options to parameters that they have built."""
    return {name: value for name, value in vars(params).items() if name in table}


def _checked_bias(bias: object) -> dict[int, float]:
    if not isinstance(bias, Mapping):
        raise validation.refuse("logit_bias", "a dict from token ids to numbers", bias)
    # JSON has only strings for keys.
    keys = [int(k) if isinstance(k, str) and k.isdecimal() and len(k) < 20 else k for k in bias]
    amounts = [
        validation.number("logit_bias", value, -_LARGEST, _LARGEST) for value in bias.values()
    ]
    return dict(zip(validation.token_ids("logit_bias", keys), amounts, strict=True))


def _copied_constraint(constraint: object) -> StructuredOutputsParams:
    if not isinstance(constraint, StructuredOutputsParams):
        raise validation.refuse("structured_outputs", "a StructuredOutputsParams", constraint)
    try:
        return replace(copy.deepcopy(constraint))
    except RecursionError:
        message = "structured_outputs holds a schema that is nested too deeply"
        raise RequestError(message, "structured_outputs") from None


@vllm_options.accepting(vllm_options.POOLING)
@dataclass(kw_only=True)
class PoolingParams:
    """What to make of a prompt's hidden states."""

    task: PoolingTask | None = None  # None: the call's, or else the checkpoint's own
    use_activation: bool | None = None  # False: raw logits, or embeddings that are not normalised
    dimensions: int | None = None
    truncate_prompt_tokens: int | None = None  # -1: the model's limit
    prompt_name: str | None = None  # of a sentence-transformers folder; None: its default one

    def __post_init__(self) -> None:
        if self.prompt_name is not None:
            validation.text("prompt_name", self.prompt_name)
        if self.task is not None:
            validation.one_of("task", self.task, get_args(PoolingTask))
        if self.use_activation is not None:
            validation.flag("use_activation", self.use_activation)
        if self.dimensions is not None:
            self.dimensions = validation.integer("dimensions", self.dimensions, 1)
        if self.truncate_prompt_tokens is not None:
            self.truncate_prompt_tokens = validation.integer(
                "truncate_prompt_tokens", self.truncate_prompt_tokens, -1
            )

    def clone(self) -> Self:
        """A copy, checked again."""
        return replace(self, **_set_afterwards(self, vllm_options.POOLING))
