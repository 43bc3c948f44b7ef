"""Each public call, written once: the jobs that it needs, and how their results become its own.

`LLM` runs a call by blocking, and `AsyncLLM` by awaiting.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any, Generic, TypeVar

import numpy as np

from samebit.frontend.api import validation
from samebit.frontend.api.errors import RequestError, RequestFailedError
from samebit.frontend.api.outputs import LoglikelihoodOutput, PoolingOutput, PoolingRequestOutput
from samebit.frontend.api.params import PoolingParams, RequestOutputKind, SamplingParams
from samebit.frontend.api.prompts import ChatPrompt, PairPrompt, Prompt
from samebit.frontend.exactness import verify
from samebit.frontend.inputs.processor import CheckedSampling, Processor
from samebit.frontend.inputs.tokenize import Tokenization
from samebit.frontend.results.request_state import RequestState
from samebit.workers.protocol import PoolingTask

T = TypeVar("T")
Options = Mapping[str, Any] | None

# Preparing this many characters takes about as long as a hop to another thread and back.
_QUICK_CHARS = 4096
_CHARS_PER_REQUEST = 256


@dataclass(eq=False)
class Call(Generic[T]):
    prepare: Callable[[], list[RequestState]]  # checks everything, and starts nothing
    finish: Callable[[list[Any]], list[T]]  # from each job's last output, or its failure
    is_quick: bool = False  # may be prepared on an event loop


def listed(prompts: Any) -> list[Any]:
    """One prompt, or a collection of them. A flat list of ids is one prompt."""
    if isinstance(prompts, str | Mapping | ChatPrompt | PairPrompt):
        return [prompts]
    items = validation.items("prompt", prompts, "a string, a dict or a list of prompts")
    return [items] if items and isinstance(items[0], Integral) else items


def requests(
    processor: Processor,
    prompts: list[Prompt],
    params: Any,  # SamplingParams or PoolingParams: one for all, or one for each
    options: Options = None,
    *,
    request_ids: Sequence[str] | None = None,
    pooling_task: PoolingTask | None = None,
    accept: tuple[type, ...] = (SamplingParams, PoolingParams),
    final_only: bool = False,
) -> Call[Any]:
    """Generation and pooling."""
    name = "pooling_params" if accept == (PoolingParams,) else "sampling_params"
    each = params if isinstance(params, list | tuple) else [params] * len(prompts)
    numbers = processor.take_numbers(len(prompts))
    ids = [f"{processor.id_prefix}{n}" for n in numbers] if request_ids is None else request_ids
    for field, given in ((name, each), ("request_ids", ids)):
        if len(given) != len(prompts):
            raise RequestError(
                f"{field} has {len(given)} entries for {len(prompts)} prompts", field
            )
    tokenization = Tokenization.parse(options)
    checked: dict[int, CheckedSampling | PoolingParams] = {}  # by the given object's identity

    def check(given: Any) -> CheckedSampling | PoolingParams:
        if not isinstance(given, accept):
            raise validation.refuse(
                name, "a " + " or a ".join(kind.__name__ for kind in accept), given
            )
        if isinstance(given, PoolingParams):
            return processor.check_pooling(given, pooling_task)
        assert isinstance(given, SamplingParams)
        sampling = processor.check_sampling(given)
        if final_only:
            sampling.params.output_kind = RequestOutputKind.FINAL_ONLY
        return sampling

    def make(index: int) -> RequestState:
        if (key := id(each[index])) not in checked:
            checked[key] = check(each[index])
        settings, request_id = checked[key], validation.text("request_id", ids[index])
        if isinstance(settings, PoolingParams):
            return processor.pooling(request_id, prompts[index], settings, tokenization)
        return processor.generation(
            numbers[index], request_id, prompts[index], settings, tokenization
        )

    return Call(lambda: _make_each(make, len(prompts)), _raise_failures, is_quick(prompts, each))


def pooling(
    processor: Processor, prompts: Any, params: Any, task: PoolingTask | None, options: Options
) -> Call[PoolingRequestOutput]:
    params = PoolingParams() if params is None else params
    return requests(
        processor, listed(prompts), params, options, pooling_task=task, accept=(PoolingParams,)
    )


def score(
    processor: Processor,
    queries: Any,
    documents: Any,
    params: PoolingParams | None,
    options: Options,
) -> Call[PoolingRequestOutput]:
    """A cross-encoder reads each pair together. Any other model embeds both, for their cosine."""
    queries, documents = listed(queries), listed(documents)
    if not queries or len(queries) not in (1, len(documents)):
        raise RequestError(
            "score takes one query, or one for each document, but got "
            f"{len(queries)} for {len(documents)}",
            "queries",
        )
    query_of = [index if len(queries) > 1 else 0 for index in range(len(documents))]
    if "classify" in processor.model.tasks:
        if (num_labels := len(processor.model.labels)) != 1:
            message = f"score needs a classifier with one label, and this one has {num_labels}"
            tasks = ", ".join(processor.model.tasks)
            raise RequestError(f"{message}; its tasks are {tasks}", "task")
        pairs = [PairPrompt(queries[q], text) for q, text in zip(query_of, documents, strict=True)]
        return pooling(processor, pairs, params, "classify", options)

    def finish(results: list[Any]) -> list[PoolingRequestOutput]:
        of_queries = results[len(documents) :]
        scores = [_cosine(of_queries[q], results[index]) for index, q in enumerate(query_of)]
        return _raise_failures(scores)

    # Documents first, so that an error's index is the pair's.
    return replace(pooling(processor, documents + queries, params, "embed", options), finish=finish)


def loglikelihood(processor: Processor, pairs: Iterable[Any]) -> Call[LoglikelihoodOutput]:
    processor.require("generate")
    given = validation.items("pairs", pairs, "a list of (context, continuation)")
    numbers = processor.take_numbers(len(given))

    def make(index: int) -> RequestState:
        return processor.loglikelihood(f"{processor.id_prefix}{numbers[index]}", given[index])

    return Call(lambda: _make_each(make, len(given)), _raise_failures)


def verification(processor: Processor, outputs: Any, fingerprint: str) -> Call[verify.Verification]:
    """Each claim is replayed as a request that ends at the first token that differs."""
    processor.require("generate")
    claims = list(outputs) if isinstance(outputs, Iterable) else [outputs]
    settled: dict[int, verify.Verification] = {}

    def replay(index: int, claim: Any) -> RequestState | None:
        plan = verify.plan(
            claim,
            fingerprint=fingerprint,
            vocab_size=processor.model.vocab_size,
            encode=processor.reader.encode,
        )
        if isinstance(plan, verify.Verification):
            settled[index] = plan
            return None
        try:
            checked = processor.check_sampling(plan.sampling_params)
            checked.params.output_kind = RequestOutputKind.FINAL_ONLY
            name = f"{processor.id_prefix}verify"
            job = processor.generation(0, name, plan.prompt_token_ids, checked, Tokenization())
        except RequestError as error:
            settled[index] = verify.judge(claim, error)
            return None
        job.expected_token_ids = plan.expected_token_ids
        return job

    def finish(results: list[Any]) -> list[verify.Verification]:
        replayed = iter(results)
        return [
            settled[index] if index in settled else verify.judge(claim, next(replayed))
            for index, claim in enumerate(claims)
        ]

    return Call(lambda: list(filter(None, map(replay, range(len(claims)), claims))), finish)


def is_quick(prompts: Sequence[Any], each: Sequence[Any] = ()) -> bool:
    if len(prompts) * _CHARS_PER_REQUEST > _QUICK_CHARS:
        return False
    return sum(map(_prompt_cost, prompts)) + sum(map(_params_cost, each)) <= _QUICK_CHARS


def _prompt_cost(prompt: Any) -> float:
    """In characters. A prompt that is malformed may be given any cost."""
    if isinstance(prompt, str | list):
        return len(prompt)
    if isinstance(prompt, dict) and len(prompt) < 8:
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
    if params.structured_outputs is not None or params.returns_tensors:
        return math.inf
    return sum(len(value) for value in vars(params).values() if isinstance(value, list | dict))


def _make_each(make: Callable[[int], RequestState], count: int) -> list[RequestState]:
    jobs: list[RequestState] = []
    try:
        for index in range(count):
            jobs.append(make(index))
    except RequestError as error:
        where = f"request at index {len(jobs)}: " if count > 1 else ""
        raise RequestError(f"{where}{error}", error.field, len(jobs)) from error.__cause__
    return jobs


def _raise_failures(results: list[Any]) -> list[Any]:
    failed = [i for i, result in enumerate(results) if isinstance(result, RequestFailedError)]
    if not failed:
        return results
    others = f" (and {len(failed) - 1} more)" if len(failed) > 1 else ""
    error = RequestFailedError(f"request at index {failed[0]}{others} failed: {results[failed[0]]}")
    error.outputs = [None if isinstance(r, RequestFailedError) else r for r in results]
    raise error


def _cosine(query: Any, document: Any) -> Any:
    """Products of float32 values are exact in float64, and fsum rounds once, in any order."""
    for result in (query, document):
        if isinstance(result, RequestFailedError):
            return result
    a, b = (result.outputs.array.astype(np.float64) for result in (query, document))
    dot, a_squared, b_squared = (math.fsum(terms.tolist()) for terms in (a * b, a * a, b * b))
    norms = math.sqrt(a_squared * b_squared)
    return replace(
        document,
        outputs=PoolingOutput("embed", np.array([dot / norms if norms else 0.0], np.float32)),
        prompt_token_ids=query.prompt_token_ids + document.prompt_token_ids,
    )
