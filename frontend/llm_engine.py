"""vLLM's `LLMEngine`: requests go in one at a time, and the caller polls for their outputs."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from queue import SimpleQueue
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, Self

from samebit.frontend.api import vllm_options
from samebit.frontend.api.engine_args import EngineArgs
from samebit.frontend.api.errors import RequestFailedError
from samebit.frontend.api.lora import LoRARequest
from samebit.frontend.api.outputs import PoolingRequestOutput, RequestOutput
from samebit.frontend.api.params import PoolingParams, SamplingParams
from samebit.frontend.api.prompts import Prompt
from samebit.frontend.inputs.processor import Options
from samebit.frontend.results.stream import Stream

if TYPE_CHECKING:
    from samebit.frontend.llm import LLM

# What an LLMEngine has in common with its LLM.
_SHARED = frozenset(
    """
    add_lora fingerprint get_metrics get_supported_tasks get_tokenizer is_sleeping list_loras
    model_config remove_lora reset_prefix_cache shutdown sleep stats tokenizer update_weights
    vllm_config wake_up
    """.split()  # noqa: SIM905
)


@dataclass
class AddedRequests:
    streams: dict[Stream, str] = field(default_factory=dict)  # with each request's id
    unread: list[Any] = field(default_factory=list)  # outputs and failures


class LLMEngine:
    """A view of an `LLM`, for one thread. The engine runs by itself, also between two `step`s."""

    def __init__(self, llm: "LLM") -> None:
        self._llm, self._added = llm, llm._added

    @classmethod
    @vllm_options.accepting(vllm_options.CALL)
    def from_engine_args(cls, engine_args: EngineArgs) -> Self:
        from samebit.frontend.llm import LLM

        return cls(LLM.from_engine_args(engine_args))

    @vllm_options.accepting(vllm_options.CALL)
    def add_request(
        self,
        request_id: str,
        prompt: Prompt,
        params: SamplingParams | PoolingParams,
        *,
        lora_request: LoRARequest | None = None,
        tokenization_kwargs: Options = None,
    ) -> str:
        llm = self._llm
        group = llm._processor.group(None, [prompt], params, tokenization_kwargs, [request_id])
        group.streams = True
        llm._apply_staged_weights()
        states = llm._processor.prepare(group.with_lora(lora_request))
        self._added.streams[llm._submit(states, wait=True)] = request_id
        return request_id

    def abort_request(self, request_ids: str | Iterable[str]) -> None:
        """They give no more outputs."""
        ids = {request_ids} if isinstance(request_ids, str) else set(request_ids)
        for stream, request_id in list(self._added.streams.items()):
            if request_id in ids:
                del self._added.streams[stream]
                stream.close()

    def step(self) -> list[RequestOutput | PoolingRequestOutput]:
        """Wait until some request has something new, unless none is open or the engine is paused.

        A request that failed raises RequestFailedError, and the next step goes on with the others.
        """
        added, wake_ups = self._added, SimpleQueue[None]()
        while True:
            for stream, request_id in list(added.streams.items()):
                if isinstance(output := stream.poll(wake_ups), RequestFailedError):
                    output = RequestFailedError(f"request {request_id!r} failed: {output}")
                added.unread += [] if output is None else [output]
                if stream.is_exhausted:
                    del added.streams[stream]
            if added.unread or not added.streams or self._llm.is_sleeping():
                break
            wake_ups.get()
        for index, output in enumerate(added.unread):
            if isinstance(output, RequestFailedError):
                raise added.unread.pop(index)
        outputs, added.unread = added.unread, []
        return outputs

    def get_num_unfinished_requests(self) -> int:
        last = [each for each in self._added.unread if getattr(each, "finished", True)]
        return len(self._added.streams) + len(last)

    def has_unfinished_requests(self) -> bool:
        return bool(self._added.streams or self._added.unread)

    @property
    def model_executor(self) -> SimpleNamespace:
        """The path by which trainers reach vLLM's model, to send it their tensors."""
        model = SimpleNamespace(load_weights=self._llm.stage_weights)
        worker = SimpleNamespace(model_runner=SimpleNamespace(model=model))
        return SimpleNamespace(driver_worker=worker)

    def __getattr__(self, name: str) -> Any:
        if name not in _SHARED:
            raise vllm_options.no_attribute(self, name)
        return getattr(self._llm, name)
