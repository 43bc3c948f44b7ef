"""The asyncio interface to the engine."""

import asyncio
import os
from collections.abc import AsyncGenerator, Callable, Iterable, Sequence
from typing import Any, Self, TypeVar

from samebit.frontend.api import vllm_options
from samebit.frontend.api.errors import EnginePausedError, RequestAbortedError
from samebit.frontend.api.lora import LoRARequest, LoRARequests
from samebit.frontend.api.outputs import (
    EngineStats,
    LoglikelihoodOutput,
    PoolingRequestOutput,
    RequestOutput,
)
from samebit.frontend.api.params import PoolingParams, SamplingParams
from samebit.frontend.api.prompts import Prompt
from samebit.frontend.base_llm import BaseLLM
from samebit.frontend.core_client.open_requests import PauseMode
from samebit.frontend.core_client.pausing import WakeTag
from samebit.frontend.core_client.weight_staging import Weights
from samebit.frontend.core_client.weight_transfer import is_part
from samebit.frontend.exactness.verify import Verification
from samebit.frontend.inputs.processor import Options
from samebit.frontend.inputs.request_group import Kind, RequestGroup, is_short
from samebit.frontend.inputs.tokenize import Tokenization
from samebit.frontend.results.request_state import RequestState
from samebit.frontend.results.stream import Stream

T = TypeVar("T")
Prompts = Prompt | Iterable[Prompt]
Params = SamplingParams | PoolingParams


class AsyncLLM(BaseLLM):
    """Streams results. It belongs to no event loop: any number may use it, on any threads.

    Cancelling a task, or dropping its stream, stops that request's work.
    """

    # Callers often number their own requests, and aborting one must not end an unnamed one.
    _ID_PREFIX = "samebit-"

    def __init__(self, model: str | os.PathLike[str], **args: Any) -> None:
        super().__init__(model, **args)
        self._preparing: dict[RequestGroup[Any], str | None] = {}  # with the request's id

    @classmethod
    async def start(cls, model: str | os.PathLike[str], **args: Any) -> Self:
        """Builds the engine on another thread, so that the event loop goes on meanwhile.

        A cancelled start still loads to its end, and the engine then goes with its last reference.
        """
        return await asyncio.to_thread(cls, model, **args)

    @vllm_options.accepting(vllm_options.CALL)
    async def generate(
        self,
        prompt: Prompt,
        sampling_params: SamplingParams | None = None,
        request_id: str | None = None,
        *,
        lora_request: LoRARequest | None = None,
        tokenization_kwargs: Options = None,
        priority: int = 0,
    ) -> AsyncGenerator[RequestOutput, None]:
        """Raises QueueFullError if too many requests are waiting."""
        params = self.get_default_sampling_params() if sampling_params is None else sampling_params
        options = request_id, tokenization_kwargs, lora_request, priority
        with await self._open(prompt, params, "generate", *options) as stream:
            async for _, output in stream:
                yield output

    @vllm_options.accepting(vllm_options.CALL)
    async def encode(
        self,
        prompt: Prompt,
        pooling_params: PoolingParams | None = None,
        request_id: str | None = None,
        *,
        lora_request: LoRARequest | None = None,
        tokenization_kwargs: Options = None,
        priority: int = 0,
    ) -> AsyncGenerator[PoolingRequestOutput, None]:
        """Yields one output, or none if the request is aborted."""
        params = PoolingParams() if pooling_params is None else pooling_params
        options = request_id, tokenization_kwargs, lora_request, priority
        with await self._open(prompt, params, "pool", *options) as stream:
            async for _, output in stream:
                yield output

    async def abort(self, request_id: str | Iterable[str]) -> None:
        """End every open request with this id. Its last output has the finish reason "abort"."""
        ids = [request_id] if isinstance(request_id, str) else list(map(str, request_id))
        if not self._client.is_in_fork:
            self._abort_unsubmitted(ids)
            await asyncio.wrap_future(self._client.abort(ids))

    async def abort_requests(self, request_ids: Iterable[str] | None = None) -> int:
        """Aborts those submitted requests, or all of them, and returns how many were open."""
        return await asyncio.wrap_future(self._living().abort(request_ids))

    async def prepare(
        self,
        prompts: Sequence[Prompt],
        params: Params | Sequence[Params],
        *,
        lora_request: LoRARequests = None,
        request_ids: Sequence[str] | None = None,
        tokenization_kwargs: Options = None,
        default_seeds: Sequence[int] | None = None,
        priority: int = 0,
    ) -> list[RequestState]:
        """Check several requests and start none, so that all can be refused or all submitted.

        `default_seeds` give each prompt its seed while all share one set of unseeded `params`.
        """
        group = self._processor.group(
            None, list(prompts), params, tokenization_kwargs, request_ids, default_seeds
        )
        group.streams = True
        return await self._prepare(group.with_lora(lora_request).with_priority(priority))

    async def prepare_pairs(
        self,
        queries: Prompts,
        documents: Prompts,
        params: PoolingParams,
        *,
        lora_request: LoRARequests = None,
        tokenization_kwargs: Options = None,
        priority: int = 0,
    ) -> tuple[list[RequestState], Callable[[list[Any]], list[PoolingRequestOutput]]]:
        """Prepares what `score` runs. The function turns those jobs' outputs into the scores."""
        options = tokenization_kwargs, lora_request
        group = self._processor.score_group(queries, documents, params, *options)
        return await self._prepare(group.with_priority(priority)), group.finish

    def check_room(self, count: int = 1) -> None:
        """Raises what `submit` would for `count` sequences, so that none is prepared in vain."""
        self._check_room(count)

    def submit(self, jobs: Sequence[RequestState], *, wait: bool = False) -> Stream:
        """Start prepared jobs. Past the waiting limit they wait too, or raise QueueFullError."""
        return self._submit(list(jobs), wait=wait)

    async def tokenize(self, prompt: Prompt, tokenization_kwargs: Options = None) -> list[int]:
        """Returns the ids that a request with this prompt would have, however many they are."""
        side = self._processor.files.truncation_side
        arguments = prompt, Tokenization.parse(tokenization_kwargs, side)
        read = self._processor.tokenizer.read
        if is_short(prompt):
            return read(*arguments).token_ids
        return (await asyncio.to_thread(read, *arguments)).token_ids

    async def embed(
        self,
        prompts: Prompts,
        pooling_params: PoolingParams | Sequence[PoolingParams] | None = None,
        *,
        lora_request: LoRARequests = None,
        tokenization_kwargs: Options = None,
        wait: bool = True,
    ) -> list[PoolingRequestOutput]:
        group = self._processor.pooling_group(prompts, pooling_params, "embed", tokenization_kwargs)
        return await self._run(group.with_lora(lora_request), wait)

    async def classify(
        self,
        prompts: Prompts,
        pooling_params: PoolingParams | Sequence[PoolingParams] | None = None,
        *,
        lora_request: LoRARequests = None,
        tokenization_kwargs: Options = None,
        wait: bool = True,
    ) -> list[PoolingRequestOutput]:
        group = self._processor.pooling_group(
            prompts, pooling_params, "classify", tokenization_kwargs
        )
        return await self._run(group.with_lora(lora_request), wait)

    async def score(
        self,
        queries: Prompts,
        documents: Prompts,
        pooling_params: PoolingParams | None = None,
        *,
        lora_request: LoRARequests = None,
        tokenization_kwargs: Options = None,
        chat_template: str | None = None,
        wait: bool = True,
    ) -> list[PoolingRequestOutput]:
        group = self._processor.score_group(
            queries, documents, pooling_params, tokenization_kwargs, lora_request, chat_template
        )
        return await self._run(group, wait)

    async def loglikelihood(
        self,
        pairs: Iterable[tuple[str | list[int], str | list[int]]],
        *,
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        lora_request: LoRARequests = None,
    ) -> list[LoglikelihoodOutput]:
        group = self._processor.loglikelihood_group(pairs, sampling_params)
        return await self._run(group.with_lora(lora_request))

    async def verify(
        self, outputs: RequestOutput | Iterable[RequestOutput], *, lora_request: LoRARequests = None
    ) -> list[Verification]:
        group = self._processor.verify_group(outputs, self.fingerprint, lora_request)
        return await self._run(group)

    async def add_lora(self, lora_request: LoRARequest) -> bool:
        await asyncio.to_thread(self._processor.adapters.add, lora_request)
        return True

    async def pin_adapter(self, lora_request: LoRARequest) -> LoRARequest:
        """Returns a request that keeps the adapter as it is now, and needs no id."""
        return await asyncio.to_thread(self._processor.adapters.pin, lora_request)

    async def remove_lora(self, lora_id: int) -> bool:
        return self._processor.adapters.remove(lora_id)

    async def list_loras(self) -> set[int]:
        return self._processor.adapters.added_ids()

    async def update_weights(self, weights: Weights) -> None:
        if is_part(weights):
            with self._living().transfer.dropping_on_failure():  # a cancelled call, too
                await asyncio.to_thread(self._client.transfer.receive, weights)
            return
        with self._living().updates.begin() as update:
            await asyncio.to_thread(update.add, weights)
            await asyncio.wrap_future(self._client.update_weights(update))

    async def init_weight_transfer_engine(self, request: object) -> None:
        await asyncio.to_thread(self._living().transfer.init, request)

    async def start_weight_update(self) -> None:
        self._living().transfer.start()

    @vllm_options.accepting(vllm_options.CALL)
    async def finish_weight_update(self) -> None:
        with self._living().transfer.finish() as update:
            await asyncio.wrap_future(self._client.update_weights(update))

    async def shutdown_weight_transfer_engine(self) -> None:
        await asyncio.to_thread(self._living().transfer.close)

    async def reset_prefix_cache(
        self, reset_running_requests: bool = False, reset_connector: bool = False
    ) -> bool:
        await asyncio.wrap_future(self._living().reset_prefix_cache())
        return True

    async def pause_generation(
        self, *, mode: PauseMode = "abort", clear_cache: bool = True
    ) -> None:
        """Abort the open requests, wait for them, or keep them. Only `keep` takes new ones."""
        with self._pausing(mode, clear_cache) as stopped:
            await asyncio.wrap_future(stopped)

    async def resume_generation(self) -> None:
        if not await self.wake_up(["scheduling"]):
            raise self._client.pausing.refusal()

    async def sleep(
        self,
        level: int = 1,
        mode: PauseMode = "abort",
        reset_connector: bool = True,
        *,
        tags: Iterable[WakeTag] | None = None,
    ) -> None:
        with self._falling_asleep(level, mode, tags) as stopped:
            await asyncio.wrap_future(stopped)

    async def wake_up(self, tags: Iterable[WakeTag] | None = None) -> bool:
        return await asyncio.wrap_future(self._start_waking(tags))

    async def is_paused(self) -> bool:
        return self._client.pausing.pause is not None

    is_sleeping = is_paused  # as in vLLM, where a pause is sleep at level 0

    async def get_supported_tasks(self) -> tuple[str, ...]:
        return self.model_info.tasks

    @property
    def errored(self) -> bool:
        return self._client.death is not None

    @property
    def is_running(self) -> bool:
        return not self.errored

    async def stats(self) -> EngineStats:
        return await asyncio.wrap_future(self._living().stats())

    async def check_health(self) -> None:
        """Raises EngineDeadError. An engine that is restarting is healthy."""
        self._living()

    async def check_ready(self) -> None:
        """Raises unless a request would be served now, with an error that names the cause."""
        client = self._living()
        if client.pausing.pause is not None:
            raise client.pausing.refusal()
        if not client.has_ready_replica:
            raise EnginePausedError("the engine is loading its weights again")
        self.check_room()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await asyncio.to_thread(self.shutdown)

    async def _open(
        self,
        prompt: Prompt,
        params: Params,
        kind: Kind,
        request_id: str | None,
        options: Options,
        lora_request: LoRARequest | None,
        priority: int,
    ) -> Stream:
        self.check_room()
        ids = None if request_id is None else [request_id]
        group = self._processor.group(kind, [prompt], params, options, ids)
        group = group.with_lora(lora_request).with_priority(priority)
        group.streams = True
        # An abort can come while a long prompt is still being tokenized.
        self._preparing[group] = request_id
        try:
            states = await self._prepare(group)
        finally:
            is_aborted = group not in self._preparing
            self._preparing.pop(group, None)
        stream = self._submit(states, wait=False)
        if is_aborted:
            stream.close()
        return stream

    def _abort_unsubmitted(self, ids: list[str]) -> None:
        for group, request_id in self._preparing.copy().items():
            if request_id in ids:
                self._preparing.pop(group, None)

    async def _prepare(self, group: RequestGroup[Any]) -> list[RequestState]:
        self._living()
        prepare = self._processor.prepare
        return prepare(group) if group.is_quick else await asyncio.to_thread(prepare, group)

    async def _run(self, group: RequestGroup[T], wait: bool = True) -> list[T]:
        if not wait:
            self.check_room()
        states = await self._prepare(group)
        results: list[Any] = [RequestAbortedError("it was aborted")] * len(states)
        with self._submit(states, wait=wait) as stream:
            while (item := await stream.next_or_failure()) is not None:
                results[item[0]] = item[1]
        return (
            group.finish(results)
            if group.is_quick
            else await asyncio.to_thread(group.finish, results)
        )


AsyncLLMEngine = AsyncLLM
