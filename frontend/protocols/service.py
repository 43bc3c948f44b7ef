"""What every handler works with."""

import hashlib
import json
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, TypedDict

from samebit.frontend.api.errors import RequestError
from samebit.frontend.api.lora import LoRARequest
from samebit.frontend.api.prompts import ChatPrompt, Prompt, TextPrompt, TokensPrompt
from samebit.frontend.async_llm import AsyncLLM
from samebit.frontend.chat.formats import Format, find_format
from samebit.frontend.chat.grammar import control_tokens
from samebit.frontend.chat.template import thinking_variables
from samebit.frontend.model.tokenizer import Codec
from samebit.frontend.protocols.adapters import ServedAdapters
from samebit.frontend.protocols.encoding import FLOAT_GROWTH
from samebit.frontend.protocols.errors import ApiError
from samebit.frontend.protocols.replies import PromptTokensDetails, Usage
from samebit.frontend.protocols.requests import (
    ChatRequest,
    Prompts,
    RequestBody,
    TokenizeRequest,
)
from samebit.frontend.results.request_state import RequestState
from samebit.frontend.server.metrics import Metrics
from samebit.frontend.server.pacing import Pacer

# Raise this once in each release that gives some request another prompt or other parameters.
PROMPT_RULES = 1
_ENVELOPE_BYTES = 512  # the other fields of a reply, or of one of its choices
_MAX_SALT_CHARS = 1024


@dataclass(frozen=True)
class ReplyMeta:
    """All that a reply takes from outside its request and the engine."""

    id: str
    created: int = field(default_factory=lambda: int(time.time()))
    seed_of_prompt: Callable[[int], int] | None = None  # if the request names no seed


class Fingerprints(NamedTuple):
    engine: str
    system: str


class ReplyFields(TypedDict):
    id: str
    created: int
    model: str
    system_fingerprint: str


@dataclass(frozen=True, kw_only=True)
class Service:
    engine: AsyncLLM
    model_names: tuple[str, ...]
    adapters: ServedAdapters = field(default_factory=ServedAdapters)
    chat_template: str | None = None  # None: the model's
    chat_template_kwargs: dict[str, Any] | None = None  # a request's own go over these
    reasoning_parser: str | None = None
    tool_call_parser: str | None = None
    wait: bool = False  # whether a request waits for room in a full queue, or is refused
    metrics: Metrics = field(default_factory=Metrics)
    pacer: Pacer = field(default_factory=Pacer)
    started: int = field(default_factory=lambda: int(time.time()))

    @property
    def fingerprint(self) -> str:
        """The `system_fingerprint` of replies: the engine's, then a hash of our own settings."""
        return self.fingerprints(None).system

    def fingerprints(self, model: str | None) -> Fingerprints:
        """Of the replies under a name. Any name that is no adapter's means the base model."""
        engine = self.engine.fingerprint_with(self.adapters.by_name.get(model or ""))
        return Fingerprints(engine, f"{engine}-{self._settings_digest}")

    @cached_property
    def _settings_digest(self) -> str:
        """Hashes all that turns one request into different work on engines of one fingerprint."""
        codec = self.engine.codec
        settings = {
            "prompt_rules": PROMPT_RULES,
            "chat_template": self.chat_template or (codec and codec.chat_template),
            "bos_token_id": codec and codec.bos_token_id,  # which templates write
            "sampling_defaults": self.engine.sampling_defaults,
            "logprobs_mode": self.engine.args.logprobs_mode,
            "chat_template_kwargs": self.chat_template_kwargs or None,
            "reasoning_parser": self.reasoning_parser,
            "tool_call_parser": self.tool_call_parser,
        }
        return hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()[:8]

    @cached_property
    def chat_format(self) -> Format:
        codec = self.engine.codec
        template = self.chat_template or (codec and codec.chat_template)
        added = codec.backend.get_added_tokens_decoder().values() if codec else ()
        tokens = {token.content for token in added}
        return find_format(str(template), tokens, self.tool_call_parser, self.reasoning_parser)

    @cached_property
    def control_tokens(self) -> dict[str, int]:
        return control_tokens(self.engine.codec) if self.engine.codec else {}

    def require_codec(self) -> Codec:
        if self.engine.codec is None:
            raise ApiError("this needs a tokenizer, and --skip-tokenizer-init loads none")
        return self.engine.codec

    def find_model(self, request: RequestBody) -> LoRARequest | None:
        """The adapter that the request names, or None for the base model."""
        adapter = self.adapters.by_name.get(request.model or "")
        if adapter is None and request.model and request.model not in self.model_names:
            served = " or ".join(map(repr, [*self.model_names, *self.adapters.by_name]))
            raise ApiError(
                f"model {request.model!r} is not served here; ask for {served}",
                param="model",
                status=404,
                code="model_not_found",
            )
        return adapter

    def check_room(self, num_sequences: int) -> None:
        """So that an overloaded server refuses a request before it tokenizes it."""
        if not self.wait:
            self.engine.check_room(num_sequences)

    def check_count(self, num_prompts: int, name: str) -> None:
        limit = self.engine.args.limits.max_prompts_per_request
        if num_prompts > limit:
            raise ApiError(
                f"{name} holds {num_prompts:,} prompts but the limit is {limit:,}; "
                "split the request or raise --max-prompts-per-request",
                param=name,
            )

    def check_size(
        self, states: Sequence[RequestState], growth: float, more_bytes: int = 0
    ) -> None:
        """The engine limits each prompt's arrays. A reply holds all, `growth` times as large."""
        total = int(growth * sum(state.max_bytes for state in states)) + more_bytes
        if total:
            total += _ENVELOPE_BYTES * (1 + sum(state.num_choices for state in states))
        limit = self.engine.args.limits.max_array_bytes
        if total > limit:
            advice = 'ask for encoding_format "base64", ' if growth == FLOAT_GROWTH else ""
            raise RequestError(
                f"the reply could take {total:,} bytes but the limit is {limit:,}; "
                f"{advice}split the request or raise --max-array-bytes",
                "prompt",
            )

    def split_prompts(self, prompts: Prompts, name: str, cache_salt: str | None) -> list[Prompt]:
        if cache_salt and len(cache_salt) > _MAX_SALT_CHARS:  # each prompt takes it to the core
            cache_salt = hashlib.sha256(cache_salt.encode()).hexdigest()
        return [
            TextPrompt(prompt=prompt, cache_salt=cache_salt)
            if isinstance(prompt, str)
            else TokensPrompt(prompt_token_ids=prompt, cache_salt=cache_salt)
            for prompt in self._split(prompts, name)
        ]

    def _split(self, prompts: Prompts, name: str) -> list[Any]:
        """One text or list of ids for each prompt."""
        if isinstance(prompts, str):
            return [prompts]
        if not prompts:
            raise ApiError(f"{name} is empty", param=name)
        kinds = set(map(type, prompts))
        if kinds == {int}:
            return [prompts]
        if int in kinds:
            raise ApiError(f"{name} mixes token ids with whole prompts", param=name)
        self.check_count(len(prompts), name)
        return prompts

    def chat_prompt(
        self, request: ChatRequest | TokenizeRequest, meta: ReplyMeta, cache_salt: str | None = None
    ) -> ChatPrompt:
        add_generation_prompt = request.add_generation_prompt
        if add_generation_prompt is None:
            add_generation_prompt = not request.continue_final_message
        return ChatPrompt(
            request.messages or [],
            tools=request.tools or None,
            chat_template=self.chat_template,
            chat_template_kwargs=self._template_variables(request),
            add_generation_prompt=add_generation_prompt,
            continue_final_message=request.continue_final_message,
            cache_salt=cache_salt,
            now=meta.created,  # so that a batch verifies on any day
        )

    def _template_variables(self, request: ChatRequest | TokenizeRequest) -> dict[str, Any]:
        variables = dict(self.chat_template_kwargs or {})
        if (effort := request.reasoning_effort) is not None:
            if effort == "none" and self.chat_format.thought.answer:
                message = 'this model always reasons; ask for the effort "low"'
                raise ApiError(message, param="reasoning_effort")
            variables |= {"reasoning_effort": effort, **thinking_variables(effort != "none")}
        if request.documents is not None:
            variables["documents"] = request.documents
        return variables | (request.chat_template_kwargs or {})

    def reply_fields(
        self, kind: str, request: RequestBody, meta: ReplyMeta, fingerprint: str
    ) -> ReplyFields:
        return ReplyFields(
            id=f"{kind}-{meta.id}",
            created=meta.created,
            model=request.model or self.model_names[0],
            system_fingerprint=f"{fingerprint}-{self._settings_digest}",
        )


def usage(prompt_tokens: int, completion_tokens: int, cached_tokens: int) -> Usage:
    total = prompt_tokens + completion_tokens
    return Usage(prompt_tokens, completion_tokens, total, PromptTokensDetails(cached_tokens))
