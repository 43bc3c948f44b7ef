"""The routes that compute. A batch file's line names one of them, as an HTTP request does."""

import inspect
from collections.abc import Awaitable, Callable
from typing import Any, get_type_hints

from msgspec import Struct

from samebit.frontend.protocols import (
    chat_completions,
    completions,
    inference,
    messages,
    pooling,
    responses,
    tokens,
)
from samebit.frontend.protocols.bodies import parse_request
from samebit.frontend.protocols.generation import Generation
from samebit.frontend.protocols.service import ReplyMeta, Service

# A handler answers a request, or hands back a generation that is checked and not yet started.
Answer = Struct | Generation


class Route:
    """A handler's annotations give the types of the bodies, and its docstring gives the summary.

    A handler takes the service, its `request` and a ReplyMeta. One that reads no body takes the
    service and the path's {fields}.
    """

    def __init__(self, handler: Callable[..., Awaitable[Any]], *paths: str) -> None:
        types = get_type_hints(handler)
        self.handler, self.paths, self.summary = handler, paths, inspect.getdoc(handler)
        self.request: Any = types.get("request")
        self.may_stream = issubclass(types["return"], Generation)
        self.reply: type = types["return"].reply_type if self.may_stream else types["return"]

    async def answer(self, service: Service, fields: dict[str, Any], meta: ReplyMeta) -> Answer:
        request = parse_request(fields, self.request)
        service.find_model(request)
        answer: Answer = await self.handler(service, request, meta)
        return answer


POST_ROUTES = (
    Route(completions.answer, "/v1/completions"),
    Route(chat_completions.answer, "/v1/chat/completions"),
    Route(responses.answer, "/v1/responses"),
    Route(messages.answer, "/v1/messages"),
    Route(messages.count_tokens, "/v1/messages/count_tokens"),
    Route(inference.generate, "/inference/v1/generate"),
    Route(inference.render, "/v1/chat/completions/render"),
    Route(pooling.embed, "/v1/embeddings"),
    Route(pooling.classify, "/classify", "/v1/classify"),
    Route(pooling.pool, "/pooling", "/v1/pooling"),
    Route(pooling.score, "/score", "/v1/score"),
    Route(pooling.rerank, "/rerank", "/v1/rerank", "/v2/rerank"),
    Route(tokens.tokenize, "/tokenize"),
    Route(tokens.detokenize, "/detokenize"),
)


def is_anthropic(path: str) -> bool:
    """Whether errors at this path have Anthropic's shape, and not OpenAI's."""
    return f"{path}/".startswith("/v1/messages/")
