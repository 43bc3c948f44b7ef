"""Gathers one request's result while it is answered, for a batch and for a server alike."""

import time
from dataclasses import replace
from typing import Any, cast

import numpy as np
from msgspec import Struct, structs

from samebit import __version__
from samebit.frontend.api.outputs import CompletionOutput, RequestOutput
from samebit.frontend.batch.results import FORMAT_VERSION, Failure, Provenance, Response, Result
from samebit.frontend.exactness.records import to_record
from samebit.frontend.protocols.encoding import LazyList
from samebit.frontend.protocols.errors import ApiError
from samebit.frontend.protocols.generation import Generation, Output
from samebit.frontend.protocols.service import ReplyMeta, Service


class Receipt:
    """Its results hold the engine's own outputs, which `encode_in_pieces` converts as it writes."""

    def __init__(self, service: Service, meta: ReplyMeta) -> None:
        self.meta = meta
        self.model: object = None  # as the request names it
        self.generation: Generation | None = None
        self._service = service
        self._fingerprint = ""  # of the first output
        self._prompts: dict[int, _Gathered] = {}

    def watch(self, index: int, output: Any) -> None:
        """Takes each output of the engine, as a ReplyMeta's `on_output`."""
        self._fingerprint = self._fingerprint or output.fingerprint
        if index in self._prompts:
            self._prompts[index].add(output)
        elif isinstance(output, RequestOutput):
            self._prompts[index] = _Gathered(output)

    def outputs(self) -> list[RequestOutput]:
        """Returns each prompt's output so far. A prompt that has given nothing is left out."""
        return [self._prompts[index].whole() for index in sorted(self._prompts)]

    def answered(self, reply: Struct) -> Result:
        return self._result(Response(200, self.meta.id, reply), None)

    def failed(self, error: ApiError, place: str = "") -> Result:
        failure = Failure(error.code or "invalid_request", f"{place}{error}")
        result = self._result(Response(error.status, self.meta.id, error.reply()), failure)
        if self.generation:
            result.samebit.seeds = [state.params.seed for state in self.generation.states]
        return result

    def _result(self, response: Response, error: Failure | None) -> Result:
        """The caller adds what ties the result to its request."""
        service, outputs = self._service, self.outputs()
        # The name may have been given to another adapter since, and the weights updated.
        adapter = service.adapters.by_name.get(self.model) if isinstance(self.model, str) else None
        fingerprint = self._fingerprint or service.engine.fingerprint_with(adapter)
        if outputs:
            adapter, fingerprint = outputs[0].lora_request, outputs[0].fingerprint
        setup = structs.replace(service.setup, adapter=adapter and adapter.path)
        local_time = time.localtime(self.meta.created)
        made = Provenance(
            format_version=FORMAT_VERSION,
            request_sha256="",
            fingerprint=fingerprint,
            release=__version__,
            system_fingerprint=service.system_fingerprint(fingerprint),
            arithmetic=outputs[0].arithmetic if outputs else service.engine.model_info.arithmetic,
            created=self.meta.created,
            time_zone=(local_time.tm_gmtoff, local_time.tm_zone),
            setup=setup,
            records=cast(list[Any], LazyList(to_record, outputs)) if outputs else [],
        )
        return Result(id=self.meta.id, custom_id=None, response=response, error=error, samebit=made)


class _Gathered:
    """Adds up the outputs of one prompt, each of which holds what is new."""

    def __init__(self, first: RequestOutput) -> None:
        self._first = first  # which has the prompt's logprobs and arrays
        self._choices = [_GatheredChoice(index) for index in range(first.sampling_params.n)]
        self.add(first)

    def add(self, output: Output) -> None:
        self._is_finished = output.finished
        for completion in output.outputs:
            self._choices[completion.index].add(completion)

    def whole(self) -> RequestOutput:
        choices = [choice.whole() for choice in self._choices]
        return replace(self._first, outputs=choices, finished=self._is_finished)


class _GatheredChoice:
    def __init__(self, index: int) -> None:
        self._last = CompletionOutput(index, "", [])  # it has the totals, and the ending
        self._texts: list[str] = []
        self._token_ids: list[int] = []
        self._logprobs: list[Any] = []
        self._logits: list[Any] = []
        self._states: list[Any] = []

    def add(self, completion: CompletionOutput) -> None:
        self._last = completion
        self._texts.append(completion.text)
        self._token_ids += completion.token_ids
        self._logprobs += completion.logprobs or ()
        if completion.logits is not None:
            self._logits.append(completion.logits)
        if completion.hidden_states is not None:
            self._states.append(completion.hidden_states)

    def whole(self) -> CompletionOutput:
        return replace(
            self._last,
            text="".join(self._texts),
            token_ids=self._token_ids,
            logprobs=None if self._last.logprobs is None else self._logprobs,
            logits=_join(self._logits),
            hidden_states=_join(self._states),
        )


def _join(arrays: list[Any]) -> Any:
    """Joins the arrays in place, so that only one copy stays in memory."""
    if len(arrays) > 1:
        arrays[:] = [np.concatenate(arrays)]
    return arrays[0] if arrays else None
