"""The blocking controls of the engine, and vLLM's way of polling it for outputs."""

import os
from collections.abc import Iterable
from queue import SimpleQueue
from types import SimpleNamespace
from typing import Any

from samebit.frontend.api import metrics, vllm_options
from samebit.frontend.api.errors import RequestFailedError
from samebit.frontend.api.lora import LoRARequest
from samebit.frontend.api.outputs import EngineStats, PoolingRequestOutput, RequestOutput
from samebit.frontend.api.params import PoolingParams, SamplingParams
from samebit.frontend.api.prompts import Prompt
from samebit.frontend.base_llm import BaseLLM
from samebit.frontend.core_client.open_requests import PauseMode
from samebit.frontend.core_client.pausing import WakeTag
from samebit.frontend.core_client.weight_staging import Tensors, Weights
from samebit.frontend.core_client.weight_transfer import is_part
from samebit.frontend.inputs.processor import Options
from samebit.frontend.results.stream import Stream


class LLMEngine(BaseLLM):
    """One thread adds requests and polls. The engine runs by itself, also between two `step`s."""

    def __init__(self, model: str | os.PathLike[str], **args: Any) -> None:
        super().__init__(model, **args)
        self._streams: dict[Stream, str] = {}  # with each request's id
        self._unread: list[Any] = []  # outputs and failures

    @vllm_options.accepting(vllm_options.CALL)
    def add_request(
        self,
        request_id: str,
        prompt: Prompt,
        params: SamplingParams | PoolingParams,
        *,
        lora_request: LoRARequest | None = None,
        tokenization_kwargs: Options = None,
        priority: int = 0,
    ) -> str:
        group = self._processor.group(None, [prompt], params, tokenization_kwargs, [request_id])
        group.streams = True
        self._apply_staged_weights()
        states = self._processor.prepare(group.with_lora(lora_request).with_priority(priority))
        self._streams[self._submit(states, wait=True)] = request_id
        return request_id

    def abort_request(self, request_ids: str | Iterable[str]) -> None:
        """Stops these requests, which then give no more outputs."""
        ids = {request_ids} if isinstance(request_ids, str) else set(request_ids)
        for stream, request_id in list(self._streams.items()):
            if request_id in ids:
                del self._streams[stream]
                stream.close()

    def step(self) -> list[RequestOutput | PoolingRequestOutput]:
        """Wait until some request has something new, unless none is open or the engine is paused.

        A request that failed raises RequestFailedError, and the next step goes on with the others.
        """
        wake_ups = SimpleQueue[None]()
        while True:
            for stream, request_id in list(self._streams.items()):
                if isinstance(output := stream.poll(wake_ups), RequestFailedError):
                    output = RequestFailedError(f"request {request_id!r} failed: {output}")
                self._unread += [] if output is None else [output]
                if stream.is_exhausted:
                    del self._streams[stream]
            if self._unread or not self._streams or self.is_sleeping():
                break
            wake_ups.get()
        for index, output in enumerate(self._unread):
            if isinstance(output, RequestFailedError):
                raise self._unread.pop(index)
        outputs, self._unread = self._unread, []
        return outputs

    def get_num_unfinished_requests(self) -> int:
        last = [each for each in self._unread if getattr(each, "finished", True)]
        return len(self._streams) + len(last)

    def has_unfinished_requests(self) -> bool:
        return bool(self._streams or self._unread)

    @property
    def model_executor(self) -> SimpleNamespace:
        """The path by which trainers reach vLLM's model, to send it their tensors."""
        model = SimpleNamespace(load_weights=self.stage_weights)
        worker = SimpleNamespace(model_runner=SimpleNamespace(model=model))
        return SimpleNamespace(driver_worker=worker)

    def add_lora(self, lora_request: LoRARequest) -> bool:
        """Read an adapter now, and keep it as it is now, whatever becomes of its folder."""
        self._processor.adapters.add(lora_request)
        return True

    def remove_lora(self, lora_id: int) -> bool:
        return self._processor.adapters.remove(lora_id)

    def list_loras(self) -> set[int]:
        return self._processor.adapters.added_ids()

    def update_weights(self, weights: Weights) -> None:
        """Replace some or all weights, from named tensors or a folder, once open requests end.

        vLLM's request, which holds `update_info`, only adds to what `start_weight_update` began.
        """
        if is_part(weights):
            self._living().transfer.receive(weights)
            return
        self._apply_staged_weights()
        with self._living().updates.begin() as update:
            update.add(weights)
            self._client.update_weights(update).result()

    def init_weight_transfer_engine(self, request: object) -> None:
        """Connects to the trainer that `init_info` names, and drops an earlier one's parts."""
        self._living().transfer.init(request)

    def start_weight_update(self) -> None:
        self._living().transfer.start()

    @vllm_options.accepting(vllm_options.CALL)
    def finish_weight_update(self) -> None:
        """Applies all parts since `start_weight_update` as one update."""
        with self._living().transfer.finish() as update:
            self._client.update_weights(update).result()

    def shutdown_weight_transfer_engine(self) -> None:
        self._living().transfer.close()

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
        """Empties the cache. This always succeeds, as running requests would compute the same."""
        self._apply_staged_weights()
        self._client.updates.check_others_parts()
        self._client.reset_prefix_cache().result()
        return True

    def reset_encoder_cache(self) -> None:
        """Trainers call this after an update, which has already dropped all that it outdates."""
        self._apply_staged_weights()

    @vllm_options.accepting(vllm_options.CALL)
    def sleep(
        self, level: int = 1, mode: PauseMode = "abort", *, tags: Iterable[WakeTag] | None = None
    ) -> None:
        """Level 0 pauses. Levels 1 and 2 also free all memory, unless `tags` lack "weights"."""
        self._apply_staged_weights()
        self._client.updates.check_others_parts()
        with self._falling_asleep(level, mode, tags) as stopped:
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
