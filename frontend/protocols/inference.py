"""vLLM's protocol for trainers: /inference/v1/generate takes token ids and gives token ids, and
/v1/chat/completions/render turns a chat into such a request.
"""

import sys
from collections.abc import Sequence
from dataclasses import asdict, fields
from typing import Any, Literal

from msgspec import UNSET, Struct, UnsetType, structs

from samebit.frontend.api import vllm_options
from samebit.frontend.api.errors import RequestError
from samebit.frontend.api.outputs import CompletionOutput
from samebit.frontend.api.params import SamplingParams
from samebit.frontend.exactness.records import EncodedArray
from samebit.frontend.protocols import chat_completions
from samebit.frontend.protocols.bodies import Reply, Usage, parse_request
from samebit.frontend.protocols.chat_completions import ChatRequest
from samebit.frontend.protocols.choices import (
    Choice,
    ChoicesGeneration,
    ChoicesRequest,
    StreamOptions,
    StructuredOutputs,
)
from samebit.frontend.protocols.encoding import LazyList
from samebit.frontend.protocols.errors import renaming
from samebit.frontend.protocols.logprobs import RankedLogprob, by_token_id
from samebit.frontend.protocols.service import ReplyMeta, Service

# `stream` decides the kind of output.
_SAMPLING_NAMES = frozenset(field.name for field in fields(SamplingParams)) - {"output_kind"}

OutputMode = Literal["tokens", "text"]


class ConstraintAfterThought(StructuredOutputs):
    reasoning_start: str | None = None
    reasoning_end: str | None = None


class GenerateRequest(ChoicesRequest, kw_only=True):
    """`sampling_params` holds fields of SamplingParams, which are laid over this request's own."""

    token_ids: list[int]
    sampling_params: dict[str, Any]
    request_id: str | None = None  # for /abort_requests
    output_mode: OutputMode = "tokens"
    logprobs: int | None = None
    detokenize: bool | None = None
    reasoning_start: str | None = None
    reasoning_end: str | None = None
    structured_outputs: ConstraintAfterThought | None = None


class RenderedRequest(Struct, kw_only=True):
    """A body for /inference/v1/generate."""

    request_id: str
    model: str | None
    token_ids: list[int]
    sampling_params: dict[str, Any]
    features: None = None  # of images
    stream: bool
    stream_options: StreamOptions | None
    return_token_ids: bool
    cache_salt: str | None


class ScoredToken(Struct):
    token_id: int
    logprob: float
    rank: int | None


class ChosenToken(ScoredToken):
    top_logprobs: list[ScoredToken]


class TokenLogprobs(Struct):
    content: Sequence[ChosenToken]


class GenerateChoice(Choice, kw_only=True):
    text: str | UnsetType = UNSET
    logprobs: Any = None  # TokenLogprobs, or a chat's with the output_mode "text"


class GenerateReply(Reply, kw_only=True):
    """A whole reply, or one chunk of a stream."""

    request_id: str
    output_mode: OutputMode
    seed: int
    choices: list[GenerateChoice]
    usage: Usage | None = None
    prompt_token_ids: list[int] | UnsetType = UNSET
    prompt_logprobs: Sequence[dict[int, RankedLogprob] | None] | UnsetType = UNSET
    prompt_logits: EncodedArray | UnsetType = UNSET
    prompt_hidden_states: EncodedArray | UnsetType = UNSET


async def generate(
    service: Service, request: GenerateRequest, meta: ReplyMeta
) -> "TokensGeneration":
    """Continue token ids."""
    request = _with_sampling_params(request)
    if request.output_mode == "text":
        service.require_codec()
    prompts = service.split_prompts([request.token_ids], "token_ids", request.cache_salt)
    response_format, structured_outputs = request.constraints()
    generation = TokensGeneration(service, request, meta)
    with renaming(prompt="token_ids"):
        await generation.prepare(
            prompts, None, structured_outputs=response_format or structured_outputs
        )
    return generation


async def render(service: Service, request: ChatRequest, meta: ReplyMeta) -> RenderedRequest:
    """Turn a conversation into a request for /inference/v1/generate."""
    chat = await chat_completions.answer(service, request, meta)
    [state] = chat.states
    if state.tiles:
        message = "token ids cannot carry images; send this chat to /v1/chat/completions"
        raise RequestError(message, "messages")
    # A seed of our own choice would make each use of this request give the same sample.
    params: dict[str, Any] = asdict(state.params) | {"seed": request.seed, "output_kind": None}
    if constraint := params["structured_outputs"]:
        del constraint["spelled_end"]
    return RenderedRequest(
        request_id=chat.reply_id,
        model=request.model,
        token_ids=state.prompt_token_ids,
        sampling_params={name: value for name, value in params.items() if value is not None},
        stream=request.stream,
        stream_options=request.stream_options,
        return_token_ids=request.return_token_ids,
        cache_salt=request.cache_salt,
    )


def _with_sampling_params(request: GenerateRequest) -> GenerateRequest:
    given = {k: v for k, v in request.sampling_params.items() if k != "output_kind"}
    own = {name: given.pop(name) for name in given.keys() & _SAMPLING_NAMES}
    vllm_options.check(given, vllm_options.SAMPLING, _SAMPLING_NAMES)
    parsed = parse_request(own | {"token_ids": [], "sampling_params": {}}, GenerateRequest)
    return structs.replace(request, **{name: getattr(parsed, name) for name in own})


class TokensGeneration(ChoicesGeneration):
    request: GenerateRequest
    reply_type, id_prefix = GenerateReply, "generate-tokens-"
    _has_sent_prompt = False

    @property
    def reply_id(self) -> str:
        return self.request.request_id or super().reply_id

    def _default_sampling(self) -> dict[str, Any]:
        """As in vLLM: a trainer means the plain distribution, whatever the model recommends."""
        return {"max_tokens": self._service.engine.sampling_defaults.get("max_tokens")}

    def _reply(self, choices: list[GenerateChoice], usage: Usage | None) -> GenerateReply:
        reply = GenerateReply(
            **self._reply_fields(),
            request_id=self.reply_id,
            output_mode=self.request.output_mode,
            choices=choices,
            usage=usage,
        )
        if not (self._has_sent_prompt and self.request.stream):
            self._has_sent_prompt = True
            self._add_prompt_fields(reply, 0)
        return reply

    def _choice(self, prompt_index: int, completion: CompletionOutput) -> GenerateChoice:
        ids, positions = completion.token_ids, completion.logprobs
        choice = GenerateChoice(
            index=completion.index, finish_reason=completion.finish_reason, token_ids=ids
        )
        if self.request.output_mode == "text":
            choice.text = completion.text
            if positions is not None:
                choice.logprobs = self._logprobs.for_chat(ids, positions, sys.maxsize, ())
        elif positions is not None:
            choice.logprobs = TokenLogprobs(LazyList(_chosen_token, ids, by_token_id(positions)))
        return choice


def _chosen_token(token_id: int, position: dict[int, RankedLogprob]) -> ChosenToken:
    top = [ScoredToken(other, entry.logprob, entry.rank) for other, entry in position.items()]
    return ChosenToken(token_id, position[token_id].logprob, position[token_id].rank, top)
