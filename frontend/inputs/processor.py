"""Turns a public call into checked requests. Every entry point comes through here.

It takes two steps, and neither starts any work. The first numbers the call's requests, in the order
of the calls. `prepare` then tokenizes and checks them, which `AsyncLLM` may do on another thread.
"""

import threading
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from samebit.engine_core.protocol import Ready
from samebit.frontend.api import validation
from samebit.frontend.api.engine_args import EngineArgs
from samebit.frontend.api.errors import PromptTooLongError, RequestError
from samebit.frontend.api.lora import LoRARequest, LoRARequests
from samebit.frontend.api.outputs import LoglikelihoodOutput, PoolingRequestOutput
from samebit.frontend.api.params import PoolingParams, RequestOutputKind, SamplingParams
from samebit.frontend.api.prompts import PairPrompt
from samebit.frontend.api.setup import Setup
from samebit.frontend.exactness import verify
from samebit.frontend.inputs.images import ImageReader
from samebit.frontend.inputs.pooling import cosine_scores, output_width, with_pooling_defaults
from samebit.frontend.inputs.pooling_prompts import PoolingPrompts
from samebit.frontend.inputs.request_group import Kind, RawRequest, RequestGroup, for_each, listed
from samebit.frontend.inputs.sampling import SamplingChecker
from samebit.frontend.inputs.tokenize import PromptTokenizer, Tokenization
from samebit.frontend.model.adapters import AdapterLibrary, fingerprint_with
from samebit.frontend.model.files import ModelFiles
from samebit.frontend.model.tower import ModelTower
from samebit.frontend.results.checked import CheckedSampling
from samebit.frontend.results.request_state import (
    GenerationState,
    LoglikelihoodState,
    PoolingState,
    RequestState,
    SampledLoglikelihoodState,
)
from samebit.frontend.structured_outputs import Grammars
from samebit.workers.protocol import Adapter, Pooling, PoolingTask

Options = Mapping[str, Any] | None  # tokenization_kwargs


class Processor:
    """Safe on any thread."""

    def __init__(
        self,
        args: EngineArgs,
        ready: Ready,
        files: ModelFiles,
        setup: Setup,
        tower: ModelTower,
        id_prefix: str,  # of the requests that their callers do not name
    ) -> None:
        self.model = model = ready.model
        self.files = files
        self.eos_token_ids = eos_ids = files.eos_token_ids(model.vocab_size)
        self._tower = tower
        self.images = ImageReader(args, tower, model.max_model_len)
        self.tokenizer = PromptTokenizer(files.codec, model, args.limits, self.images)
        self.grammars = (
            Grammars(files.codec.backend, model.vocab_size, eos_ids) if files.codec else None
        )
        self.adapters = AdapterLibrary(args, model)
        own_ids = {
            "suppress_tokens": files.sampling_defaults.get("suppress_tokens", []),
            "extra_eos_token_ids": [i for i in files.extra_eos_ids if i < model.vocab_size],
        }
        self._sampling = SamplingChecker(
            args, ready, self.tokenizer, self.grammars, eos_ids, own_ids
        )
        self._pooling_prompts = PoolingPrompts(model, self.tokenizer)
        self._args = args
        self._ready = ready
        self._setup = setup
        self._id_prefix = id_prefix
        self._num_requests = 0
        self._lock = threading.Lock()

    def fingerprint_of(self, model_digest: str) -> str:
        return self.files.fingerprint(model_digest, self.model.vocab_size)

    def with_tower(self, fingerprint: str) -> str:
        return self._tower.fingerprint(fingerprint, self._tower.digest())

    def require(self, task: str) -> None:
        if task not in self.model.tasks:
            raise RequestError(
                f"this model ({self.model.architecture}) cannot {task}; its tasks are "
                + ", ".join(self.model.tasks),
                "task",
            )
        if refusal := self.files.refusals.get(task):
            raise RequestError(refusal, "task")

    def group(
        self,
        kind: Kind | None,  # None: generate or pool, as each request's parameters say
        prompts: Sequence[Any],
        params: Any = None,  # one for all, or one for each
        options: Options = None,
        request_ids: Sequence[str] | None = None,
        default_seeds: Sequence[int] | None = None,
    ) -> RequestGroup[Any]:
        with self._lock:
            numbers = range(self._num_requests, self._num_requests + len(prompts))
            self._num_requests = numbers.stop
        ids = [f"{self._id_prefix}{n}" for n in numbers] if request_ids is None else request_ids
        name = "pooling_params" if kind == "pool" else "sampling_params"
        each, ids = (
            for_each(name, params, len(prompts)),
            for_each("request_ids", [*ids], len(prompts)),
        )
        kinds = [kind or ("pool" if isinstance(p, PoolingParams) else "generate") for p in each]
        seeds: Sequence[int | None] = default_seeds or [None] * len(prompts)
        requests = list(map(RawRequest, kinds, numbers, ids, prompts, each, seeds))
        return RequestGroup(requests, Tokenization.parse(options, self.files.truncation_side))

    def pooling_group(
        self, prompts: Any, params: Any, task: PoolingTask | None, options: Options
    ) -> RequestGroup[PoolingRequestOutput]:
        params = PoolingParams() if params is None else params
        return replace(self.group("pool", listed(prompts), params, options), pooling_task=task)

    def score_group(
        self,
        queries: Any,
        documents: Any,
        params: PoolingParams | None,
        options: Options,
        lora_request: LoRARequests = None,
        chat_template: str | None = None,
    ) -> RequestGroup[PoolingRequestOutput]:
        """A cross-encoder reads each pair together. An embedding model gives their cosine."""
        queries, documents = listed(queries), listed(documents)
        if not queries or len(queries) not in (1, len(documents)):
            raise RequestError(
                "score takes one query, or one for each document, but got "
                f"{len(queries)} for {len(documents)}",
                "queries",
            )
        query_of = [index if len(queries) > 1 else 0 for index in range(len(documents))]
        loras = for_each("lora_request", lora_request, len(documents))
        if "classify" in self.model.tasks:
            if (num_labels := len(self.model.labels)) != 1:
                message = f"score needs a classifier with one label, and this one has {num_labels}"
                tasks = ", ".join(self.model.tasks)
                raise RequestError(f"{message}; its tasks are {tasks}", "task")
            pairs = [
                PairPrompt(queries[q], text, chat_template)
                for q, text in zip(query_of, documents, strict=True)
            ]
            return self.pooling_group(pairs, params, "classify", options).with_lora(loras)
        if chat_template:
            message = "chat_template writes a pair, and this model embeds each text alone"
            raise RequestError(f"{message}; remove it", "chat_template")
        if (pooler := self._args.pooler_config) and pooler.is_per_token:
            message = "score compares one embedding with another, and pooler_config asks for one "
            raise RequestError(f"{message}for each token; compare those of `encode`", "task")
        if "generate" in self.model.tasks and not (self.files.names_pooling or self._args.pools):
            raise RequestError(
                "this is a generative model, and the cosine of its embeddings does not rank texts; "
                "for a yes/no reranker pass hf_overrides={'classifier_from_token': ['no', 'yes']}, "
                "and for a model that was trained to embed, runner='pooling'",
                "task",
            )
        if isinstance(lora_request, list | tuple):  # a query is embedded under each pair's adapter
            queries, query_of = [queries[q] for q in query_of], list(range(len(documents)))
            lora_request = [*loras, *loras]
        # Documents first, so that an error's index is the pair's.
        group = self.pooling_group(documents + queries, params, "embed", options).with_lora(
            lora_request
        )
        return replace(group, combine=partial(cosine_scores, query_of))

    def loglikelihood_group(
        self, pairs: Iterable[Any], params: Any
    ) -> RequestGroup[LoglikelihoodOutput]:
        self.require("generate")
        given = validation.items("pairs", pairs, "a list of (context, continuation)")
        return self.group("loglikelihood", given, params)

    def verify_group(
        self, outputs: Any, fingerprint: str, lora_request: LoRARequests
    ) -> RequestGroup[verify.Verification]:
        """Claims take no numbers, so verifying moves no later request's seed."""
        self.require("generate")
        given = list(outputs) if isinstance(outputs, Iterable) else [outputs]
        engine = fingerprint, self.model.arithmetic, self._args.emulate
        claims = [verify.claims_of(output, *engine) for output in given]
        if lora_request is None and self.model.adapter_targets is not None:
            # A result that has not been saved still knows its adapter.
            lora_request = [getattr(output, "lora_request", None) for output in given]
        loras = for_each("lora_request", lora_request, len(given))
        requests = [
            RawRequest("verify", 0, f"{self._id_prefix}verify", claim, None, lora_request=lora)
            for own, lora in zip(claims, loras, strict=True)
            for claim in own
        ]
        return RequestGroup(requests, combine=partial(verify.judge_each, claims))

    def prepare(self, group: RequestGroup[Any]) -> list[RequestState]:
        """Raises for the first request that is refused, so that none or all can start."""
        checked: dict[int, Any] = {}  # shared parameters are checked once, by their identity
        adapters: dict[LoRARequest, Adapter] = {}  # so that a call sees one version of each
        states = []
        for index, given in enumerate(group.requests):
            try:
                adapter = self._adapter(given.lora_request, adapters)
                priority = self._check_priority(given.priority)
                made = self._prepare_one(group, given, checked, adapter)
            except RequestError as error:
                where = f"request at index {index}: " if len(group.requests) > 1 else ""
                raise error.reworded(f"{where}{error}", error.field, index) from error.__cause__
            if isinstance(made, RequestState):
                made.set_adapter(given.lora_request, adapter)
                made.set_priority(priority)
                states.append(made)
            else:
                group.known[index] = made
        return states

    def _check_priority(self, given: object) -> int:
        priority = (
            0 if given is None else validation.integer("priority", given, -(2**63), 2**63 - 1)
        )
        if priority and self._args.scheduling_policy != "priority":
            raise RequestError(
                "this engine serves requests in their order of arrival; remove priority, or start "
                "the engine with scheduling_policy 'priority'",
                "priority",
            )
        return priority

    def _adapter(self, given: object, known: dict[LoRARequest, Adapter]) -> Adapter | None:
        if given is None:
            return None
        if (request := self.adapters.check(given)) not in known:
            known[request] = self.adapters.get(request)
        return known[request]

    def _prepare_one(
        self,
        group: RequestGroup[Any],
        given: RawRequest,
        checked: dict[int, Any],
        adapter: Adapter | None,
    ) -> RequestState | verify.Verification:
        validation.text("request_id", given.request_id)
        key = id(given.params)
        match given.kind:
            case "generate":
                if key not in checked:
                    checked[key] = self._check_sampling(given.params, streams=group.streams)
                return self._generation(given, checked[key], group.tokenization)
            case "pool":
                if key not in checked:
                    checked[key] = self._check_pooling(given.params, group.pooling_task)
                return self._pooling(given, checked[key], group.tokenization)
            case "loglikelihood":
                context, continuation = self.tokenizer.read_continuation(given.prompt)
                self._check_length(len(context) + len(continuation))
                if given.params is None:
                    return LoglikelihoodState(given.request_id, context, continuation)
                if key not in checked:
                    checked[key] = self._sampling.check_for_scoring(_sampling_params(given.params))
                return SampledLoglikelihoodState(
                    given.request_id, context, continuation, checked[key]
                )
            case "verify":
                return self._replay(given, adapter)

    def _check_sampling(self, params: object, *, streams: bool = False) -> CheckedSampling:
        params = _sampling_params(params)
        self.require("generate")
        checked = self._sampling.check(params)
        if not streams:
            checked.params.output_kind = RequestOutputKind.FINAL_ONLY
        return checked

    def _check_pooling(self, given: object, task: PoolingTask | None) -> PoolingParams:
        if not isinstance(given, PoolingParams):
            raise validation.refuse("pooling_params", "a PoolingParams", given)
        params = with_pooling_defaults(self.model, given, task, self._args.pooler_config)
        assert params.task is not None
        self.require(params.task)
        if params.dimensions is not None:
            if params.task not in ("embed", "token_embed"):
                raise RequestError(f"dimensions does not apply to {params.task}", "dimensions")
            width = output_width(self.model, params.task)
            validation.integer("dimensions", params.dimensions, 1, width)
        return params

    def _generation(
        self,
        given: RawRequest,
        checked: CheckedSampling,
        options: Tokenization,
        expected_token_ids: list[list[int]] | None = None,
    ) -> GenerationState:
        params = checked.params
        reserve = 1 if params.max_tokens is None else params.max_tokens
        prompt = self.tokenizer.read(given.prompt, options, reserve=reserve)
        if any(prompt.token_type_ids or ()):
            raise RequestError("generation takes no token_type_ids", "token_type_ids")
        self._check_length(len(prompt.token_ids))
        return GenerationState(
            given.request_id,
            prompt,
            self._sampling.for_prompt(checked, prompt.token_ids, given.number, given.default_seed),
            model=self.model,
            setup=self._setup,
            codec=self.files.codec if params.detokenize else None,
            eos_token_ids=self.eos_token_ids,
            expected_token_ids=expected_token_ids,
        )

    def _replay(
        self, given: RawRequest, adapter: Adapter | None
    ) -> GenerationState | verify.Verification:
        """Returns a request that ends at the first token that differs from the claim's."""
        claim: verify.Claim = given.prompt
        claim.fingerprint = fingerprint_with(claim.fingerprint, adapter)
        if tiles := getattr(claim.output, "prompt_tiles", None):
            with suppress(RequestError):  # without a tower, it is another model's
                claim.fingerprint = self.with_tower(claim.fingerprint)
                claim.arithmetic = self._tower.info.arithmetic
        plan = verify.plan(claim, self.model.vocab_size, self.tokenizer.encode, self.files.codec)
        if isinstance(plan, verify.Verification):
            return plan
        try:
            checked = self._check_sampling(plan.sampling_params)
            prompt = {
                "prompt_token_ids": plan.prompt_token_ids,
                "multi_modal_data": {"image": tiles},
            }
            given = given._replace(prompt=prompt)
            state = self._generation(given, checked, Tokenization(), plan.expected_token_ids)
            state.skip_expected(plan.starts)
            return state
        except RequestError as error:
            return verify.unrunnable(error)

    def _pooling(
        self, given: RawRequest, params: PoolingParams, options: Tokenization
    ) -> PoolingState:
        assert params.task is not None
        if params.truncate_prompt_tokens is not None:
            options = replace(options, max_tokens=params.truncate_prompt_tokens)
        if options.side is None:
            options = replace(options, side=self.files.truncation_side)
        prompt, first = self._pooling_prompts.read(given.prompt, params.prompt_name, options)
        self._check_length(len(prompt.token_ids))
        types = prompt.token_type_ids
        pooling = Pooling(
            task=params.task,
            use_activation=bool(params.use_activation),
            dimensions=params.dimensions,
            token_type_ids=tuple(types) if types and any(types) else None,
            first_position=first,
        )
        num_rows = len(prompt.token_ids) if params.task.startswith("token_") else 1
        num_bytes = 4 * num_rows * output_width(self.model, params.task)
        self._args.limits.check_array_bytes(num_bytes, "task")
        return PoolingState(given.request_id, prompt, params, pooling, self.model.labels, num_bytes)

    def _check_length(self, num_tokens: int) -> None:
        if not num_tokens:
            raise RequestError("prompt is empty; it needs at least one token", "prompt")
        self.tokenizer.check_length(num_tokens)
        if num_tokens > (capacity := self._ready.kv_capacity):
            raise PromptTooLongError(
                f"prompt has {num_tokens:,} tokens but the KV cache holds {capacity:,}; "
                "shorten it or raise kv_cache_memory_bytes",
                num_tokens=num_tokens,
                limit=capacity,
            )


def _sampling_params(given: object) -> SamplingParams:
    if not isinstance(given, SamplingParams):
        raise validation.refuse("sampling_params", "a SamplingParams", given)
    return given
