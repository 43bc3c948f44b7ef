"""/tokenize, /detokenize and /tokenizer_info"""

import asyncio
from typing import Annotated, Any

from msgspec import Meta, Struct

from samebit.frontend.api import validation
from samebit.frontend.api.prompts import Prompt
from samebit.frontend.chat.conversation import ReasoningEffort, Tool
from samebit.frontend.protocols.bodies import RequestBody
from samebit.frontend.protocols.chat_completions import Message, read_prompt
from samebit.frontend.protocols.errors import ApiError
from samebit.frontend.protocols.service import ReplyMeta, Service

_DECODING_BYTES = 128  # for each token, at the tokenizer's peak


class TokenizeRequest(RequestBody, kw_only=True):
    """Takes `prompt` or `messages`."""

    prompt: str | None = None
    messages: Annotated[list[Message], Meta(min_length=1)] | None = None
    tools: list[Tool] | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    add_special_tokens: bool | None = None  # by default for a prompt, and not for messages
    chat_template_kwargs: dict[str, Any] | None = None
    reasoning_effort: ReasoningEffort | None = None
    documents: list[dict[str, Any]] | None = None
    mm_processor_kwargs: dict[str, Any] | None = None
    return_token_strs: bool = False


class DetokenizeRequest(RequestBody, kw_only=True):
    tokens: list[int]


class Tokens(Struct):
    tokens: list[int]
    count: int
    max_model_len: int
    token_strs: list[str] | None


class Detokenized(Struct):
    prompt: str


class TokenizerInfo(Struct):
    tokenizer_class: str
    vocab_size: int
    bos_token: str | None
    eos_token: str | None
    pad_token: str | None
    unk_token: str | None
    chat_template: str | dict[str, str] | None


async def tokenize(service: Service, request: TokenizeRequest, meta: ReplyMeta) -> Tokens:
    """Turn a prompt or a conversation into token ids."""
    if (request.prompt is None) == (request.messages is None):
        raise ApiError("exactly one of prompt and messages is required", param="prompt")
    codec = service.require_codec()
    engine = service.engine
    prompt: Prompt | None = request.prompt
    if prompt is None:
        prompt = await service.chat_prompt(read_prompt(request), meta)
    token_ids = await engine.tokenize(prompt, {"add_special_tokens": request.add_special_tokens})
    names = None
    if request.return_token_strs:
        names = await asyncio.to_thread(list, map(codec.backend.id_to_token, token_ids))
    return Tokens(token_ids, len(token_ids), engine.model_info.max_model_len, names)


async def detokenize(service: Service, request: DetokenizeRequest, meta: ReplyMeta) -> Detokenized:
    """Turn token ids into text."""
    # No prompt within the limit has more tokens than that.
    limit = service.engine.args.limits.max_prompt_chars
    if len(request.tokens) > limit:
        raise ApiError(
            f"tokens holds {len(request.tokens):,} ids but the limit is {limit:,}; "
            "split them or raise --max-prompt-chars",
            param="tokens",
        )
    validation.check_in_vocabulary("tokens", request.tokens, service.engine.model_info.vocab_size)
    await meta.memory.hold(preparing=_DECODING_BYTES * len(request.tokens))
    return Detokenized(await asyncio.to_thread(service.require_codec().decode, request.tokens))


async def describe_tokenizer(service: Service) -> TokenizerInfo:
    """Show special tokens and the chat template."""
    codec = service.require_codec()
    tokenizer = codec.chat_tokenizer
    return TokenizerInfo(
        tokenizer_class=type(tokenizer).__name__,
        vocab_size=service.engine.model_info.vocab_size,
        bos_token=tokenizer.bos_token,
        eos_token=tokenizer.eos_token,
        pad_token=tokenizer.pad_token,
        unk_token=tokenizer.unk_token,
        chat_template=service.chat_template or codec.chat_template,
    )
