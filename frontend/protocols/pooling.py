"""/v1/embeddings, /classify, /pooling, /score and /rerank"""

import asyncio
from collections.abc import Sequence
from typing import Annotated, Any, Literal

from msgspec import UNSET, Meta, Struct, UnsetType

from samebit.frontend.api.errors import RequestAbortedError
from samebit.frontend.api.outputs import PoolingRequestOutput
from samebit.frontend.api.params import PoolingParams
from samebit.frontend.protocols import encoding
from samebit.frontend.protocols.bodies import Reply, RequestBody, Usage
from samebit.frontend.protocols.errors import ApiError, renaming
from samebit.frontend.protocols.service import Prompts, ReplyMeta, Service
from samebit.frontend.results.request_state import TOKEN_ID_BYTES, RequestState
from samebit.workers.protocol import PoolingTask

Texts = str | Annotated[list[str], Meta(min_length=1)]


class PooledRequest(RequestBody, kw_only=True):
    prompt_name: str | None = None
    priority: int = 0
    use_activation: bool | None = None
    truncate_prompt_tokens: int | None = None
    truncation_side: Literal["left", "right"] | None = None


class ClassifyRequest(PooledRequest, kw_only=True):
    input: Prompts
    cache_salt: str | None = None
    add_special_tokens: bool = True


class EmbeddingRequest(ClassifyRequest, kw_only=True):
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None


class PoolingRequest(EmbeddingRequest, kw_only=True):
    task: PoolingTask | None = None


class ScoreRequest(PooledRequest, kw_only=True):
    queries: Texts | None = None
    documents: Texts | None = None
    text_1: Texts | None = None  # older names of the same two
    text_2: Texts | None = None


class Document(Struct, forbid_unknown_fields=True):
    text: str


class RerankRequest(PooledRequest, kw_only=True):
    query: str
    documents: Annotated[list[str | Document], Meta(min_length=1)]
    top_n: Annotated[int, Meta(ge=0)] = 0  # 0: all
    return_documents: bool = True


class Embedding(Struct):
    index: int
    embedding: list[float] | str
    object: Literal["embedding"] = "embedding"


class Classification(Struct):
    index: int
    label: str | None
    probs: list[float]
    num_classes: int


class Score(Struct):
    index: int
    score: float
    object: Literal["score"] = "score"


class Pooled(Struct):
    index: int
    data: list[Any] | str  # nested numbers, or their base64
    shape: list[int]
    dtype: Literal["float32"] = "float32"
    object: Literal["pooling"] = "pooling"


class ListReply(Reply, kw_only=True):
    object: Literal["list"] = "list"
    usage: Usage


class Embeddings(ListReply, kw_only=True):
    data: list[Embedding]


class Classifications(ListReply, kw_only=True):
    data: list[Classification]


class Scores(ListReply, kw_only=True):
    data: list[Score]


class Poolings(ListReply, kw_only=True):
    data: list[Pooled]


class RankedDocument(Struct):
    index: int
    relevance_score: float
    document: dict[str, str] | UnsetType = UNSET


class Ranking(Reply, kw_only=True):
    results: list[RankedDocument]
    usage: Usage


async def embed(service: Service, request: EmbeddingRequest, meta: ReplyMeta) -> Embeddings:
    """Embed texts."""
    outputs = await _pool(service, request, meta, "embed", request.dimensions)
    arrays = _encode_arrays(outputs, request)
    data = [Embedding(index, array) for index, array in enumerate(arrays)]
    return Embeddings(**_reply_fields("embd-", service, request, meta, outputs), data=data)


async def classify(service: Service, request: ClassifyRequest, meta: ReplyMeta) -> Classifications:
    """Classify texts."""
    outputs = await _pool(service, request, meta, "classify", None)
    data = [
        Classification(index, result.label, result.probs, result.num_classes)
        for index, result in enumerate(output.outputs for output in outputs)
    ]
    fields = _reply_fields("classify-", service, request, meta, outputs)
    return Classifications(**fields, data=data)


async def pool(service: Service, request: PoolingRequest, meta: ReplyMeta) -> Poolings:
    """Run any pooling task, per text or per token."""
    outputs = await _pool(service, request, meta, request.task, request.dimensions)
    arrays = _encode_arrays(outputs, request)
    data = [
        Pooled(index, array, list(outputs[index].outputs.array.shape))
        for index, array in enumerate(arrays)
    ]
    return Poolings(**_reply_fields("pool-", service, request, meta, outputs), data=data)


async def score(service: Service, request: ScoreRequest, meta: ReplyMeta) -> Scores:
    """Score pairs of queries and documents."""
    queries_name, queries = _either(request, "queries", "text_1")
    documents_name, documents = _either(request, "documents", "text_2")
    names = dict.fromkeys(("document", "prompt", "n"), documents_name)
    with renaming(queries=queries_name, query=queries_name, **names):
        service.check_count(max(len(queries), len(documents)), documents_name)
        outputs = await _score(service, request, meta, queries, documents)
    data = [Score(index, output.outputs.score) for index, output in enumerate(outputs)]
    return Scores(**_reply_fields("score-", service, request, meta, outputs), data=data)


async def rerank(service: Service, request: RerankRequest, meta: ReplyMeta) -> Ranking:
    """Order documents by their relevance to a query."""
    service.check_count(len(request.documents), "documents")
    texts = [text if isinstance(text, str) else text.text for text in request.documents]
    with renaming(document="documents", prompt="documents", n="documents"):
        outputs = await _score(service, request, meta, [request.query], texts)
    results = [
        RankedDocument(
            index, output.outputs.score, {"text": text} if request.return_documents else UNSET
        )
        for index, (text, output) in enumerate(zip(texts, outputs, strict=True))
    ]
    results.sort(key=lambda result: -result.relevance_score)
    fields = _reply_fields("rerank-", service, request, meta, outputs)
    return Ranking(**fields, results=results[: request.top_n or None])


async def _pool(
    service: Service,
    request: ClassifyRequest,
    meta: ReplyMeta,
    task: PoolingTask | None,
    dimensions: int | None,
) -> list[PoolingRequestOutput]:
    prompts = service.split_prompts(request.input, "input", request.cache_salt)
    with renaming(prompt="input", n="input"):
        service.check_room(len(prompts))
        states = await service.engine.prepare(
            prompts,
            _params(request, task, dimensions),
            lora_request=service.find_model(request),
            tokenization_kwargs={
                "add_special_tokens": request.add_special_tokens,
                "truncation_side": request.truncation_side,
            },
            priority=request.priority,
        )
        growth = encoding.BASE64_GROWTH if _wants_base64(request) else encoding.FLOAT_GROWTH
        await service.admit(states, meta, growth)
    return await _run(service, states)


async def _score(
    service: Service,
    request: PooledRequest,
    meta: ReplyMeta,
    queries: list[str],
    documents: list[str],
) -> list[PoolingRequestOutput]:
    service.check_room(max(len(queries), len(documents)))
    # A cross-encoder's prompt for each document repeats the query.
    longest = min(max(len(q.encode()) for q in queries), service.engine.model_info.max_model_len)
    await meta.memory.hold(queries=TOKEN_ID_BYTES * longest * len(documents))
    states, to_scores = await service.engine.prepare_pairs(
        queries,
        documents,
        _params(request, None, None),
        lora_request=service.find_model(request),
        tokenization_kwargs={"truncation_side": request.truncation_side},
        priority=request.priority,
    )
    await service.admit(states, meta, growth=1)
    return await asyncio.to_thread(to_scores, await _run(service, states))


async def _run(service: Service, states: list[RequestState]) -> list[PoolingRequestOutput]:
    with service.engine.submit(states, wait=service.wait) as stream:
        outputs = {index: output async for index, output in stream}
    if len(outputs) < len(states):
        raise RequestAbortedError("a pause or /abort_requests ended it; send it again")
    return [outputs[index] for index in range(len(states))]


def _params(
    request: PooledRequest, task: PoolingTask | None, dimensions: int | None
) -> PoolingParams:
    return PoolingParams(
        task=task,
        use_activation=request.use_activation,
        dimensions=dimensions,
        prompt_name=request.prompt_name,
        truncate_prompt_tokens=request.truncate_prompt_tokens,
    )


def _either(request: ScoreRequest, name: str, old_name: str) -> tuple[str, list[str]]:
    given = [key for key in (name, old_name) if getattr(request, key) is not None]
    if len(given) != 1:
        raise ApiError(f"exactly one of {name} and {old_name} is required", param=name)
    texts = getattr(request, given[0])
    return given[0], [texts] if isinstance(texts, str) else texts


def _wants_base64(request: ClassifyRequest) -> bool:
    return isinstance(request, EmbeddingRequest) and request.encoding_format == "base64"


def _encode_arrays(
    outputs: Sequence[PoolingRequestOutput], request: EmbeddingRequest
) -> list[list[Any] | str]:
    encode = encoding.as_base64 if _wants_base64(request) else encoding.as_floats
    return [encode(output.outputs.array) for output in outputs]


def _reply_fields(
    id_prefix: str,
    service: Service,
    request: RequestBody,
    meta: ReplyMeta,
    outputs: Sequence[PoolingRequestOutput],
) -> dict[str, Any]:
    """Returns the fields that every pooled reply has, and shows `meta` the outputs."""
    for index, output in enumerate(outputs):
        meta.on_output(index, output)
    prompt_tokens = sum(len(output.prompt_token_ids) for output in outputs)
    cached_tokens = sum(output.num_cached_tokens for output in outputs)
    fields = service.reply_fields(id_prefix, request, meta, outputs[0].fingerprint)
    return {**fields, "usage": Usage.of(prompt_tokens, 0, cached_tokens)}
