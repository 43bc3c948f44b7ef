"""Every route: its paths, its bodies and its handler."""

import contextlib
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple

from msgspec import Struct

import samebit
from samebit.frontend.api.errors import EngineDeadError
from samebit.frontend.protocols import messages, pooling, replies, requests, responses, tokens
from samebit.frontend.protocols.bodies import parse_request
from samebit.frontend.protocols.chat_completions import Chat
from samebit.frontend.protocols.completions import TextCompletion
from samebit.frontend.protocols.generation import Generation
from samebit.frontend.protocols.service import ReplyMeta, Service

# A handler answers a request, or hands back a generation that is checked and not yet started.
Answer = Struct | Generation[Any, Any]


class PostRoute(NamedTuple):
    paths: tuple[str, ...]
    summary: str
    request: type[requests.RequestBody]
    reply: type[Struct]
    handler: Callable[[Service, Any, ReplyMeta], Awaitable[Answer]]
    is_control: bool = False  # it takes fields from the query too, and works under any load

    async def answer(self, service: Service, fields: dict[str, Any], meta: ReplyMeta) -> Answer:
        request = parse_request(fields, self.request)
        service.find_model(request)
        return await self.handler(service, request, meta)


class GetRoute(NamedTuple):
    path: str
    summary: str
    reply: type[Struct] | None  # None: plain text
    handler: Callable[..., Awaitable[Struct | bytes]]  # takes the service, and the path's {fields}
    methods: tuple[str, ...] = ("GET",)


async def _list_models(service: Service) -> replies.Models:
    names = [*service.model_names, *service.adapters.by_name]
    return replies.Models([await _describe_model(service, name) for name in names])


async def _describe_model(service: Service, id: str) -> replies.ModelCard:
    adapter = service.find_model(requests.RequestBody(model=id))
    info = service.engine.model_info
    return replies.ModelCard(
        id=id or service.model_names[0],
        created=service.started,
        max_model_len=info.max_model_len,
        tasks=list(info.tasks),
        system_fingerprint=service.fingerprints(id).system,
        parent=service.model_names[0] if adapter else None,
    )


async def _load_adapter(
    service: Service, request: requests.LoadAdapterRequest, meta: ReplyMeta
) -> replies.AdapterChange:
    name, path, taken = request.lora_name, request.lora_path, service.model_names
    await service.adapters.load(service.engine, name, path, taken, request.load_inplace)
    return replies.AdapterChange(f"Success: the adapter {name!r} is loaded")


async def _unload_adapter(
    service: Service, request: requests.UnloadAdapterRequest, meta: ReplyMeta
) -> replies.AdapterChange:
    service.adapters.unload(request.lora_name)
    return replies.AdapterChange(f"Success: the adapter {request.lora_name!r} is unloaded")


async def _check_health(service: Service) -> replies.Health:
    await service.engine.check_health()
    return replies.Health()


async def _tell_version(service: Service) -> replies.Version:
    return replies.Version(samebit.__version__)


async def _expose_metrics(service: Service) -> bytes:
    stats = None
    with contextlib.suppress(EngineDeadError):
        stats = await service.engine.stats()
    return service.metrics.exposition(service.model_names[0], stats)


POST_ROUTES = (
    PostRoute(
        ("/v1/completions",),
        "Continue prompts",
        requests.CompletionRequest,
        replies.Completion,
        TextCompletion.prepare,
    ),
    PostRoute(
        ("/v1/chat/completions",),
        "Answer a conversation",
        requests.ChatRequest,
        replies.ChatCompletion,
        Chat.prepare,
    ),
    PostRoute(
        ("/v1/responses",),
        "Answer a conversation, in OpenAI's Responses protocol",
        responses.ResponsesRequest,
        responses.Response,
        responses.respond,
    ),
    PostRoute(
        ("/v1/messages",),
        "Answer a conversation, in Anthropic's Messages protocol",
        messages.MessagesRequest,
        messages.MessageReply,
        messages.answer,
    ),
    PostRoute(
        ("/v1/messages/count_tokens",),
        "Count the tokens of a conversation in Anthropic's Messages protocol",
        messages.CountTokensRequest,
        messages.TokenCount,
        messages.count_tokens,
    ),
    PostRoute(
        ("/v1/embeddings",),
        "Embed texts",
        requests.EmbeddingRequest,
        replies.Embeddings,
        pooling.embed,
    ),
    PostRoute(
        ("/classify", "/v1/classify"),
        "Classify texts",
        requests.ClassifyRequest,
        replies.Classifications,
        pooling.classify,
    ),
    PostRoute(
        ("/pooling", "/v1/pooling"),
        "Run any pooling task, per text or per token",
        requests.PoolingRequest,
        replies.Poolings,
        pooling.pool,
    ),
    PostRoute(
        ("/score", "/v1/score"),
        "Score pairs of queries and documents",
        requests.ScoreRequest,
        replies.Scores,
        pooling.score,
    ),
    PostRoute(
        ("/rerank", "/v1/rerank", "/v2/rerank"),
        "Order documents by their relevance to a query",
        requests.RerankRequest,
        replies.Ranking,
        pooling.rerank,
    ),
    PostRoute(
        ("/tokenize",),
        "Turn a prompt or a conversation into token ids",
        requests.TokenizeRequest,
        replies.Tokens,
        tokens.tokenize,
    ),
    PostRoute(
        ("/detokenize",),
        "Turn token ids into text",
        requests.DetokenizeRequest,
        replies.Detokenized,
        tokens.detokenize,
    ),
)

# These read the server's disk and change what others are served, so they exist only on request.
ADAPTER_ROUTES = (
    PostRoute(
        ("/v1/load_lora_adapter",),
        "Serve an adapter under a model name",
        requests.LoadAdapterRequest,
        replies.AdapterChange,
        _load_adapter,
    ),
    PostRoute(
        ("/v1/unload_lora_adapter",),
        "Stop serving an adapter",
        requests.UnloadAdapterRequest,
        replies.AdapterChange,
        _unload_adapter,
    ),
)

GET_ROUTES = (
    GetRoute("/v1/models", "List the model's names", replies.Models, _list_models),
    GetRoute("/v1/models/{id}", "Describe the model", replies.ModelCard, _describe_model),
    GetRoute(
        "/tokenizer_info",
        "Show special tokens and the chat template",
        replies.TokenizerInfo,
        tokens.describe_tokenizer,
    ),
    GetRoute("/health", "Tell whether the engine is alive", replies.Health, _check_health),
    GetRoute("/ping", "The same, for SageMaker", replies.Health, _check_health, ("GET", "POST")),
    GetRoute("/version", "Show Samebit's version", replies.Version, _tell_version),
    GetRoute("/metrics", "Show metrics for Prometheus", None, _expose_metrics),
)
