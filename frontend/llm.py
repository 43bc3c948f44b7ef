"""The blocking interface to the engine."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any, TypeVar

from samebit.frontend.api import validation, vllm_options
from samebit.frontend.api.errors import RequestAbortedError
from samebit.frontend.api.lora import LoRARequests
from samebit.frontend.api.outputs import LoglikelihoodOutput, PoolingRequestOutput, RequestOutput
from samebit.frontend.api.params import PoolingParams, SamplingParams
from samebit.frontend.api.prompts import ChatPrompt, Prompt
from samebit.frontend.exactness.verify import Verification
from samebit.frontend.inputs.processor import Options
from samebit.frontend.inputs.request_group import RequestGroup, listed
from samebit.frontend.llm_engine import LLMEngine
from samebit.workers.protocol import PoolingTask

T = TypeVar("T")
Prompts = Prompt | Iterable[Prompt]
Conversation = Sequence[Mapping[str, Any]]
UseTqdm = bool | Callable[..., Any]  # or a stand-in for tqdm

_with_vllm_options = vllm_options.accepting(vllm_options.CALL)


class LLM(LLMEngine):
    """Takes lists of prompts, and returns their results in order. Any thread may call it.

    A list is checked whole before any work starts. Ctrl-C stops a call's work and nothing else.
    """

    @property
    def llm_engine(self) -> LLMEngine:
        """vLLM's LLM holds an LLMEngine, and ours is one."""
        return self

    @_with_vllm_options
    def generate(
        self,
        prompts: Prompts,
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        use_tqdm: UseTqdm = True,
        *,
        lora_request: LoRARequests = None,
        tokenization_kwargs: Options = None,
        priority: int | Sequence[int] | None = None,
    ) -> list[RequestOutput]:
        params = self.get_default_sampling_params() if sampling_params is None else sampling_params
        group = self._processor.group("generate", listed(prompts), params, tokenization_kwargs)
        return self._run(group.with_lora(lora_request).with_priority(priority), use_tqdm)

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
        mm_processor_kwargs: Options = None,
        tokenization_kwargs: Options = None,
        priority: int | Sequence[int] | None = None,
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
                mm_processor_kwargs=mm_processor_kwargs,
            )
            for conversation in conversations
        ]
        return self.generate(
            prompts,
            sampling_params,
            use_tqdm,
            lora_request=lora_request,
            tokenization_kwargs=tokenization_kwargs,
            priority=priority,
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
        """Scores each continuation after its context, as the model or the sampler sees it."""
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
        group = self._processor.verify_group(outputs, self.fingerprint, lora_request)
        return self._run(group, use_tqdm)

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
