"""The requests of one call of `LLM` or `AsyncLLM`, and how their results combine."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from numbers import Integral
from typing import Any, Generic, Literal, NamedTuple, TypeVar

from samebit.frontend.api import validation
from samebit.frontend.api.errors import RequestError, RequestFailedError
from samebit.frontend.api.params import SamplingParams
from samebit.frontend.api.prompts import ChatPrompt, PairPrompt
from samebit.frontend.inputs.tokenize import Tokenization
from samebit.workers.protocol import PoolingTask

T = TypeVar("T")
Kind = Literal["generate", "pool", "loglikelihood", "verify"]

# Preparing this many characters takes about as long as a hop to another thread and back.
_QUICK_CHARS = 4096
_CHARS_PER_REQUEST = 256


class RawRequest(NamedTuple):
    """One request as its caller gave it. Nothing in it has been checked."""

    kind: Kind
    number: int  # counts the engine's requests
    request_id: str
    prompt: Any  # or the pair to score, or the claim to verify
    params: Any
    default_seed: int | None = None  # if `params` name none
    lora_request: Any = None
    priority: Any = None


def raise_failures(results: list[Any]) -> list[Any]:
    failed = [i for i, result in enumerate(results) if isinstance(result, RequestFailedError)]
    if not failed:
        return results
    others = f" (and {len(failed) - 1} more)" if len(failed) > 1 else ""
    first = results[failed[0]]
    error = type(first)(f"request at index {failed[0]}{others} failed: {first}")
    error.outputs = [None if isinstance(r, RequestFailedError) else r for r in results]
    raise error


@dataclass(eq=False)
class RequestGroup(Generic[T]):
    requests: list[RawRequest]
    tokenization: Tokenization = field(default_factory=Tokenization)
    pooling_task: PoolingTask | None = None
    combine: Callable[[list[Any]], list[T]] = raise_failures
    streams: bool = False  # False: each request gives one output, whatever its output_kind
    known: dict[int, Any] = field(default_factory=dict)  # by index: results that need no core

    @property
    def is_quick(self) -> bool:
        """Whether it is cheap enough to be prepared on an event loop."""
        if len(self.requests) * _CHARS_PER_REQUEST > _QUICK_CHARS:
            return False
        return sum(map(_cost, self.requests)) <= _QUICK_CHARS

    def with_lora(self, lora_request: Any) -> "RequestGroup[T]":
        """Returns a copy with one adapter for all its requests, or with one for each."""
        return self._with("lora_request", lora_request)

    def with_priority(self, priority: Any) -> "RequestGroup[T]":
        return self._with("priority", priority)

    def _with(self, name: str, given: Any) -> "RequestGroup[T]":
        if given is None:
            return self
        each = zip(self.requests, for_each(name, given, len(self.requests)), strict=True)
        return replace(self, requests=[old._replace(**{name: value}) for old, value in each])

    def finish(self, results: list[Any]) -> list[T]:
        """Returns the caller's results, given each request's last output or its failure."""
        computed = iter(results)
        places = range(len(self.requests))
        return self.combine([self.known[i] if i in self.known else next(computed) for i in places])


def listed(prompts: Any) -> list[Any]:
    """Returns one prompt or several as a list. A flat list of ids is one prompt."""
    if isinstance(prompts, str | Mapping | ChatPrompt | PairPrompt):
        return [prompts]
    items = validation.items("prompt", prompts, "a string, a dict or a list of prompts")
    return [items] if items and isinstance(items[0], Integral) else items


def for_each(name: str, given: Any, num_prompts: int) -> Sequence[Any]:
    """Returns a value for each prompt, given one for all or a list with one for each."""
    each = given if isinstance(given, list | tuple) else [given] * num_prompts
    if len(each) != num_prompts:
        raise RequestError(f"{name} has {len(each)} entries for {num_prompts} prompts", name)
    return each


def is_short(prompt: Any) -> bool:
    """Whether the prompt is short enough to be tokenized on an event loop."""
    return _prompt_cost(prompt) <= _QUICK_CHARS


def _cost(given: RawRequest) -> float:
    if given.kind in ("loglikelihood", "verify") or given.lora_request is not None:
        return math.inf
    return _prompt_cost(given.prompt) + _params_cost(given.params)


def _prompt_cost(prompt: Any) -> float:
    """Returns the cost in characters. A malformed prompt may be given any cost."""
    if isinstance(prompt, str | list):
        return len(prompt)
    if isinstance(prompt, dict) and len(prompt) < 8 and prompt.get("multi_modal_data") is None:
        return sum(len(part) for part in prompt.values() if hasattr(part, "__len__"))
    if isinstance(prompt, PairPrompt):
        return _prompt_cost(prompt.query) + _prompt_cost(prompt.document)
    if isinstance(prompt, ChatPrompt) and isinstance(prompt.messages, list):
        is_plain = not (prompt.tools or prompt.chat_template_kwargs) and len(prompt.messages) < 32
        if is_plain and all(isinstance(m, dict) and len(m) == 2 for m in prompt.messages):
            contents = [message.get("content") for message in prompt.messages]
            return sum(len(text) if isinstance(text, str) else math.inf for text in contents)
    return math.inf


def _params_cost(params: Any) -> float:
    if not isinstance(params, SamplingParams):
        return 0
    if params.structured_outputs is not None or params.bad_words or params.returns_tensors:
        return math.inf
    return sum(len(value) for value in vars(params).values() if isinstance(value, list | dict))
