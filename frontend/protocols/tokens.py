"""/tokenize, /detokenize and /tokenizer_info"""

import asyncio

from samebit.frontend.api import validation
from samebit.frontend.protocols.errors import ApiError
from samebit.frontend.protocols.replies import Detokenized, TokenizerInfo, Tokens
from samebit.frontend.protocols.requests import DetokenizeRequest, TokenizeRequest
from samebit.frontend.protocols.service import ReplyMeta, Service


async def tokenize(service: Service, request: TokenizeRequest, meta: ReplyMeta) -> Tokens:
    if (request.prompt is None) == (request.messages is None):
        raise ApiError("exactly one of prompt and messages is required", param="prompt")
    codec = service.require_codec()
    engine = service.engine
    token_ids = await engine.tokenize(
        service.chat_prompt(request, meta) if request.prompt is None else request.prompt,
        {"add_special_tokens": request.add_special_tokens},
    )
    names = None
    if request.return_token_strs:
        names = await asyncio.to_thread(list, map(codec.backend.id_to_token, token_ids))
    return Tokens(token_ids, len(token_ids), engine.model_info.max_model_len, names)


async def detokenize(service: Service, request: DetokenizeRequest, meta: ReplyMeta) -> Detokenized:
    # No prompt within the limit has more tokens than that.
    limit = service.engine.args.limits.max_prompt_chars
    if len(request.tokens) > limit:
        raise ApiError(
            f"tokens holds {len(request.tokens):,} ids but the limit is {limit:,}; "
            "split them or raise --max-prompt-chars",
            param="tokens",
        )
    validation.check_in_vocabulary("tokens", request.tokens, service.engine.model_info.vocab_size)
    return Detokenized(await asyncio.to_thread(service.require_codec().decode, request.tokens))


async def describe_tokenizer(service: Service) -> TokenizerInfo:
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
