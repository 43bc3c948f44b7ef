"""/v1/embeddings, /classify, /pooling, /score and /rerank"""

import time
from collections.abc import Sequence
from typing import Any

from msgspec import UNSET

from samebit.frontend.api.errors import RequestAbortedError
from samebit.frontend.api.outputs import PoolingRequestOutput
from samebit.frontend.api.params import PoolingParams
from samebit.frontend.protocols import encoding, replies, requests
from samebit.frontend.protocols.errors import ApiError, renaming
from samebit.frontend.protocols.service import ReplyMeta, Service, usage
from samebit.workers.protocol import PoolingTask


async def embed(
    service: Service, request: requests.EmbeddingRequest, meta: ReplyMeta
) -> replies.Embeddings:
    outputs = await _pool(service, request, "embed", request.dimensions)
    arrays = _encode_arrays(outputs, request)
    data = [replies.Embedding(index, array) for index, array in enumerate(arrays)]
    return replies.Embeddings(**_reply_fields("embd", service, request, meta, outputs), data=data)


async def classify(
    service: Service, request: requests.ClassifyRequest, meta: ReplyMeta
) -> replies.Classifications:
    outputs = await _pool(service, request, "classify", None)
    data = [
        replies.Classification(index, result.label, result.probs, result.num_classes)
        for index, result in enumerate(output.outputs for output in outputs)
    ]
    fields = _reply_fields("classify", service, request, meta, outputs)
    return replies.Classifications(**fields, data=data)


async def pool(
    service: Service, request: requests.PoolingRequest, meta: ReplyMeta
) -> replies.Poolings:
    outputs = await _pool(service, request, request.task, request.dimensions)
    arrays = _encode_arrays(outputs, request)
    data = [
        replies.Pooled(index, array, list(outputs[index].outputs.array.shape))
        for index, array in enumerate(arrays)
    ]
    return replies.Poolings(**_reply_fields("pool", service, request, meta, outputs), data=data)


async def score(
    service: Service, request: requests.ScoreRequest, meta: ReplyMeta
) -> replies.Scores:
    queries_name, queries = _either(request, "queries", "text_1")
    documents_name, documents = _either(request, "documents", "text_2")
    names = dict.fromkeys(("document", "prompt", "n"), documents_name)
    with renaming(queries=queries_name, query=queries_name, **names):
        service.check_count(max(len(queries), len(documents)), documents_name)
        outputs = await _score(service, request, queries, documents)
    data = [replies.Score(index, output.outputs.score) for index, output in enumerate(outputs)]
    return replies.Scores(**_reply_fields("score", service, request, meta, outputs), data=data)


async def rerank(
    service: Service, request: requests.RerankRequest, meta: ReplyMeta
) -> replies.Ranking:
    service.check_count(len(request.documents), "documents")
    texts = [text if isinstance(text, str) else text.text for text in request.documents]
    with renaming(document="documents", prompt="documents", n="documents"):
        outputs = await _score(service, request, [request.query], texts)
    results = [
        replies.RankedDocument(
            index, output.outputs.score, {"text": text} if request.return_documents else UNSET
        )
        for index, (text, output) in enumerate(zip(texts, outputs, strict=True))
    ]
    results.sort(key=lambda result: -result.relevance_score)
    fields = _reply_fields("rerank", service, request, meta, outputs)
    return replies.Ranking(**fields, results=results[: request.top_n or None])


async def _pool(
    service: Service,
    request: requests.ClassifyRequest,
    task: PoolingTask | None,
    dimensions: int | None,
) -> list[PoolingRequestOutput]:
    arrival = time.monotonic()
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
        )
        growth = encoding.BASE64_GROWTH if _wants_base64(request) else encoding.FLOAT_GROWTH
        service.check_size(states, growth)
    with service.engine.submit(states, wait=service.wait) as stream:
        outputs = {index: output async for index, output in stream}
    if len(outputs) < len(states):
        raise RequestAbortedError("a pause aborted the request; send it again")
    service.metrics.request.observe(time.monotonic() - arrival, len(states))
    return [outputs[index] for index in range(len(states))]


async def _score(
    service: Service, request: requests.PooledRequest, queries: list[str], documents: list[str]
) -> list[PoolingRequestOutput]:
    arrival = time.monotonic()
    service.check_room(max(len(queries), len(documents)))
    params = _params(request, None, None)
    outputs = await service.engine.score(
        queries,
        documents,
        params,
        lora_request=service.find_model(request),
        tokenization_kwargs={"truncation_side": request.truncation_side},
        wait=service.wait,
    )
    service.metrics.request.observe(time.monotonic() - arrival, len(outputs))
    return outputs


def _params(
    request: requests.PooledRequest, task: PoolingTask | None, dimensions: int | None
) -> PoolingParams:
    return PoolingParams(
        task=task,
        use_activation=request.use_activation,
        dimensions=dimensions,
        prompt_name=request.prompt_name,
        truncate_prompt_tokens=request.truncate_prompt_tokens,
    )


def _either(request: requests.ScoreRequest, name: str, old_name: str) -> tuple[str, list[str]]:
    given = [key for key in (name, old_name) if getattr(request, key) is not None]
    if len(given) != 1:
        raise ApiError(f"exactly one of {name} and {old_name} is required", param=name)
    texts = getattr(request, given[0])
    return given[0], [texts] if isinstance(texts, str) else texts


def _wants_base64(request: requests.ClassifyRequest) -> bool:
    return isinstance(request, requests.EmbeddingRequest) and request.encoding_format == "base64"


def _encode_arrays(
    outputs: Sequence[PoolingRequestOutput], request: requests.EmbeddingRequest
) -> list[list[Any] | str]:
    encode = encoding.as_base64 if _wants_base64(request) else encoding.as_floats
    return [encode(output.outputs.array) for output in outputs]


def _reply_fields(
    kind: str,
    service: Service,
    request: requests.RequestBody,
    meta: ReplyMeta,
    outputs: Sequence[PoolingRequestOutput],
) -> dict[str, Any]:
    prompt_tokens = sum(len(output.prompt_token_ids) for output in outputs)
    cached_tokens = sum(output.num_cached_tokens for output in outputs)
    fields = service.reply_fields(kind, request, meta, outputs[0].fingerprint)
    return {**fields, "usage": usage(prompt_tokens, 0, cached_tokens)}
