"""What every handler works with: the engine, the names and settings that it is served under."""

import hashlib
import json
import time
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, fields
from datetime import tzinfo
from functools import cached_property
from typing import Any, NamedTuple

from msgspec import structs

from samebit.frontend.api.errors import RequestError
from samebit.frontend.api.lora import LoRARequest
from samebit.frontend.api.prompts import ChatPrompt, Prompt, TextPrompt, TokensPrompt
from samebit.frontend.api.setup import Setup
from samebit.frontend.async_llm import AsyncLLM
from samebit.frontend.chat.conversation import ChatModel, Conversation
from samebit.frontend.model.tokenizer import Codec
from samebit.frontend.protocols.adapters import ServedAdapters
from samebit.frontend.protocols.bodies import RequestBody
from samebit.frontend.protocols.encoding import FLOAT_GROWTH
from samebit.frontend.protocols.errors import ApiError
from samebit.frontend.protocols.images import read_images
from samebit.frontend.protocols.memory import Lease
from samebit.frontend.results.request_state import RequestState

# One text, one list of token ids, or a list of either.
Prompts = str | list[str | int | list[int]]

# Raise this once in each release that gives some request another prompt or other parameters.
PROMPT_RULES = 1
_ENVELOPE_BYTES = 512  # the other fields of a reply, or of one of its choices
_MAX_SALT_CHARS = 1024
# Most answers end long before their max_tokens, so memory is set aside only this far ahead.
_TOKENS_AHEAD = 1024


@dataclass(frozen=True, slots=True)
class ReplyMeta:
    """What the server or a batch adds to one request."""

    id: str
    created: int = field(default_factory=lambda: int(time.time()))
    seed_of_prompt: Callable[[int], int] | None = None  # if the request names no seed
    # Is shown each output of the engine, after the index of its prompt.
    on_output: Callable[[int, Any], None] = lambda index, output: None
    client: int | None = None  # its key's place among the server's keys, if there are any
    memory: Lease = field(default_factory=Lease)


class Fingerprints(NamedTuple):
    engine: str
    system: str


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
    started: int = field(default_factory=lambda: int(time.time()))
    time_zone: tzinfo | None = None  # in which a template sees the date; None: the machine's

    @cached_property
    def setup(self) -> Setup:
        settings = {name: value for name in DESCRIBED_SETTINGS if (value := getattr(self, name))}
        return structs.replace(self.engine.setup, replies=settings)

    @property
    def fingerprint(self) -> str:
        """The `system_fingerprint` of replies: the engine's, then a hash of our own settings."""
        return self.fingerprints(None).system

    def fingerprints(self, model: str | None, claimed: Collection[str] = ()) -> Fingerprints:
        """Returns the fingerprints of the adapter named `model`, or else of the base model."""
        engine = self.fingerprint_among(claimed, self.adapters.by_name.get(model or ""))
        return Fingerprints(engine, self.system_fingerprint(engine))

    def fingerprint_among(self, claimed: Collection[str], adapter: LoRARequest | None) -> str:
        """Returns the engine's fingerprint for text, unless that for images is the one claimed."""
        of_text = self.engine.fingerprint_with(adapter)
        if claimed and of_text not in claimed:
            with suppress(RequestError):  # the model takes no images
                if (own := self.engine.fingerprint_with(adapter, images=True)) in claimed:
                    return own
        return of_text

    def system_fingerprint(self, fingerprint: str) -> str:
        return f"{fingerprint}-{self._settings_digest}"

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
    def chat_model(self) -> ChatModel:
        template = self.chat_template, self.chat_template_kwargs
        parsers = self.tool_call_parser, self.reasoning_parser
        return ChatModel(self.require_codec(), *template, *parsers, self.time_zone)

    async def chat_prompt(
        self, conversation: Conversation, meta: ReplyMeta, cache_salt: str | None = None
    ) -> ChatPrompt:
        prompt = self.chat_model.prompt(conversation, meta.created, cache_salt)
        return await read_images(prompt, self.engine.image_reader, meta.memory)

    def require_codec(self) -> Codec:
        if self.engine.codec is None:
            raise ApiError("this needs a tokenizer, and --skip-tokenizer-init loads none")
        return self.engine.codec

    def find_model(self, request: RequestBody) -> LoRARequest | None:
        """Returns the adapter that the request names, or None for the base model."""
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
        """Lets an overloaded server refuse a request before it is tokenized."""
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

    async def admit(
        self, states: Sequence[RequestState], meta: ReplyMeta, growth: float, more_bytes: int = 0
    ) -> None:
        """Checks a prepared request's size, confines its cache hits, and waits for its memory."""
        self._check_size(states, growth, more_bytes)
        for state in states:
            state.make_compact()
            if meta.client is not None:  # a hit would confirm a guess at another's prompt
                state.confine_cache(meta.client)
        await meta.memory.hold_results(
            lambda: more_bytes + sum(state.memory_bytes(_TOKENS_AHEAD) for state in states)
        )

    def _check_size(self, states: Sequence[RequestState], growth: float, more_bytes: int) -> None:
        """Limits a whole reply, which holds every prompt's arrays, `growth` times as large."""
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
        """Returns one text or list of ids for each prompt."""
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

    def reply_fields(
        self, id_prefix: str, request: RequestBody, meta: ReplyMeta, fingerprint: str
    ) -> dict[str, Any]:
        """Returns the fields of `Reply`."""
        return dict(
            id=id_prefix + meta.id,
            created=meta.created,
            model=request.model or self.model_names[0],
            system_fingerprint=self.system_fingerprint(fingerprint),
        )


# Stored results name these, so a new setting is among them until it is excepted here.
DESCRIBED_SETTINGS = tuple(
    each.name
    for each in fields(Service)
    if each.name not in ("engine", "adapters", "wait", "started", "time_zone")
)
