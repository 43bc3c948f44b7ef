"""The blocking interface to the engine."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any, TypeVar

from samebit.frontend.api import metrics, validation, vllm_options
from samebit.frontend.api.errors import RequestAbortedError
from samebit.frontend.api.lora import LoRARequest, LoRARequests
from samebit.frontend.api.outputs import (
    EngineStats,
    LoglikelihoodOutput,
    PoolingRequestOutput,
    RequestOutput,
)
from samebit.frontend.api.params import PoolingParams, SamplingParams
from samebit.frontend.api.prompts import ChatPrompt, Prompt
from samebit.frontend.base_llm import BaseLLM
from samebit.frontend.core_client.open_requests import PauseMode
from samebit.frontend.core_client.pausing import WakeTag
from samebit.frontend.core_client.weight_staging import Tensors, Weights
from samebit.frontend.exactness.verify import Verification
from samebit.frontend.inputs.processor import Options
from samebit.frontend.inputs.request_group import RequestGroup, listed
from samebit.frontend.llm_engine import AddedRequests, LLMEngine
from samebit.workers.protocol import PoolingTask

T = TypeVar("T")
Prompts = Prompt | Iterable[Prompt]
Conversation = Sequence[Mapping[str, Any]]
UseTqdm = bool | Callable[..., Any]  # or a stand-in for tqdm

_with_vllm_options = vllm_options.accepting(vllm_options.CALL)


class LLM(BaseLLM):
    """Takes lists of prompts, and returns their results in order. Any thread may call it.

    A list is checked whole before any work starts. Ctrl-C stops a call's work and nothing else.
    """

    def __init__(self, model: str | os.PathLike[str], **args: Any) -> None:
        super().__init__(model, **args)
        self._added = AddedRequests()

    @property
    def llm_engine(self) -> LLMEngine:
        return LLMEngine(self)

    @_with_vllm_options
    def generate(
        self,
        prompts: Prompts,
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        use_tqdm: UseTqdm = True,
        *,
        lora_request: LoRARequests = None,
        tokenization_kwargs: Options = None,
    ) -> list[RequestOutput]:
        params = self.get_default_sampling_params() if sampling_params is None else sampling_params
        group = self._processor.group("generate", listed(prompts), params, tokenization_kwargs)
        return self._run(group.with_lora(lora_request), use_tqdm)

    @_with_vllm_options
    def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        use_tqdm: UseTqdm = True,
        *,
        lora_request: LoRARequests = None,
        chat_template: str | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        tools: Sequence[Mapping[str, Any]] | None = None,
        chat_template_kwargs: Options = None,
        tokenization_kwargs: Options = None,
    ) -> list[RequestOutput]:
        """Answer one conversation, or each of a list."""
        given = validation.items("messages", messages, "a list of messages")
        conversations = given if given and isinstance(given[0], list | tuple) else [given]
        prompts = [
            ChatPrompt(
                conversation,
                chat_template=chat_template,
                add_generation_prompt=add_generation_prompt,
                continue_final_message=continue_final_message,
                tools=tools,
                chat_template_kwargs=chat_template_kwargs,
            )
            for conversation in conversations
        ]
        return self.generate(
            prompts,
            sampling_params,
            use_tqdm,
            lora_request=lora_request,
            tokenization_kwargs=tokenization_kwargs,
        )

    @_with_vllm_options
    def encode(
        self,
        prompts: Prompts,
        pooling_params: PoolingParams | Sequence[PoolingParams] | None = None,
        use_tqdm: UseTqdm = True,
        *,
        lora_request: LoRARequests = None,
        pooling_task: PoolingTask | None = None,
        tokenization_kwargs: Options = None,
    ) -> list[PoolingRequestOutput]:
        """Run any pooling task, pooled or per token. Read `.outputs.data`."""
        group = self._processor.pooling_group(
            prompts, pooling_params, pooling_task, tokenization_kwargs
        )
        return self._run(group.with_lora(lora_request), use_tqdm)

    @_with_vllm_options
    def embed(
        self,
        prompts: Prompts,
        pooling_params: PoolingParams | Sequence[PoolingParams] | None = None,
        use_tqdm: UseTqdm = True,
        *,
        lora_request: LoRARequests = None,
        tokenization_kwargs: Options = None,
    ) -> list[PoolingRequestOutput]:
        """Read `.outputs.embedding`."""
        group = self._processor.pooling_group(prompts, pooling_params, "embed", tokenization_kwargs)
        return self._run(group.with_lora(lora_request), use_tqdm)

    @_with_vllm_options
    def classify(
        self,
        prompts: Prompts,
        pooling_params: PoolingParams | Sequence[PoolingParams] | None = None,
        use_tqdm: UseTqdm = True,
        *,
        lora_request: LoRARequests = None,
        tokenization_kwargs: Options = None,
    ) -> list[PoolingRequestOutput]:
        """Read `.outputs.probs`, `.outputs.label` and `.outputs.logits`."""
        group = self._processor.pooling_group(
            prompts, pooling_params, "classify", tokenization_kwargs
        )
        return self._run(group.with_lora(lora_request), use_tqdm)

    @_with_vllm_options
    def score(
        self,
        queries: Prompts,
        documents: Prompts,
        pooling_params: PoolingParams | None = None,
        use_tqdm: UseTqdm = True,
        *,
        lora_request: LoRARequests = None,
        tokenization_kwargs: Options = None,
        chat_template: str | None = None,
    ) -> list[PoolingRequestOutput]:
        """Score one query against each document, or pair them in order. Read `.outputs.score`."""
        group = self._processor.score_group(
            queries, documents, pooling_params, tokenization_kwargs, lora_request, chat_template
        )
        return self._run(group, use_tqdm)

    def loglikelihood(
        self,
        pairs: Iterable[tuple[str | list[int], str | list[int]]],
        use_tqdm: UseTqdm = True,
        *,
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        lora_request: LoRARequests = None,
    ) -> list[LoglikelihoodOutput]:
        """How likely each continuation is after its context, to the model or to the sampler."""
        group = self._processor.loglikelihood_group(pairs, sampling_params)
        return self._run(group.with_lora(lora_request), use_tqdm)

    def verify(
        self,
        outputs: RequestOutput | Iterable[RequestOutput],
        use_tqdm: UseTqdm = True,
        *,
        lora_request: LoRARequests = None,
    ) -> list[Verification]:
        """Check that this model gave exactly these results."""
        self._apply_staged_weights()
        group = self._processor.verify_group(outputs, self.fingerprint)
        return self._run(group.with_lora(lora_request), use_tqdm)

    def add_lora(self, lora_request: LoRARequest) -> bool:
        """Read an adapter now, and keep it as it is now, whatever becomes of its folder."""
        self._processor.adapters.add(lora_request)
        return True

    def remove_lora(self, lora_id: int) -> bool:
        return self._processor.adapters.remove(lora_id)

    def list_loras(self) -> set[int]:
        return self._processor.adapters.added_ids()

    def update_weights(self, weights: Weights) -> None:
        """Replace some or all weights, from named tensors or a folder, once open requests end."""
        self._apply_staged_weights()
        with self._living().updates.begin() as update:
            update.add(weights)
            self._client.update_weights(update).result()

    def stage_weights(self, tensors: Tensors) -> set[str]:
        """Add to an update that comes in parts, and return the names. An error drops all parts.

        This thread's next request, `reset_prefix_cache` or `sleep` applies them as one.
        """
        with self._living().updates.own_parts() as update:
            if "weights" in self._client.pausing.asleep:
                raise self._client.pausing.refusal()
            return update.add(tensors)

    def reset_prefix_cache(
        self, reset_running_requests: bool = False, reset_connector: bool = False
    ) -> bool:
        """It always succeeds: what running requests have computed is what they would again."""
        self._apply_staged_weights()
        self._client.updates.check_others_parts()
        self._client.reset_prefix_cache().result()
        return True

    @_with_vllm_options
    def sleep(self, level: int = 1, mode: PauseMode = "abort") -> None:
        """Level 0 pauses. Levels 1 and 2 also free the weights, the caches and the processes."""
        self._apply_staged_weights()
        self._client.updates.check_others_parts()
        with self._falling_asleep(level, mode) as stopped:
            stopped.result()

    def wake_up(self, tags: Iterable[WakeTag] | None = None) -> bool:
        """Returns whether it is wholly awake. It has the weights that it had last."""
        return self._start_waking(tags).result()

    def is_sleeping(self) -> bool:
        return self._client.pausing.pause is not None

    def get_supported_tasks(self) -> tuple[str, ...]:
        return self.model_info.tasks

    def get_metrics(self) -> list[metrics.Metric]:
        return metrics.engine_metrics(self.stats(), "vllm", self.args.model)

    def stats(self) -> EngineStats:
        return self._living().stats().result()

    def _apply_staged_weights(self) -> None:
        # It goes on after Ctrl-C, or the sender would be left with older weights.
        if update := self._living().updates.take_own_parts():
            self._client.update_weights(update).result()

    def _run(self, group: RequestGroup[T], use_tqdm: UseTqdm) -> list[T]:
        if self._living().pausing.pause is not None:  # this thread may be the one to wake it
            raise self._client.pausing.refusal()
        self._apply_staged_weights()
        states = self._processor.prepare(group)
        results: list[Any] = [RequestAbortedError("it was aborted")] * len(states)
        with ExitStack() as stack:
            stream = stack.enter_context(self._submit(states, wait=True))
            bar = (
                stack.enter_context(_open_bar(use_tqdm, len(states)))
                if use_tqdm and states
                else None
            )
            for index, result in stream.wait_for_each():
                results[index] = result
                if bar is not None:
                    bar.update(1)
        return group.finish(results)


def _open_bar(use_tqdm: UseTqdm, total: int) -> Any:
    from samebit.frontend.progress import ProgressBar

    make = use_tqdm if callable(use_tqdm) else ProgressBar
    return make(total=total, desc="Processed prompts", dynamic_ncols=True, miniters=1)
