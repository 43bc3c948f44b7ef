"""Fills in the defaults of pooling requests, and turns embeddings into scores."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from samebit.frontend.api import validation
from samebit.frontend.api.errors import RequestFailedError
from samebit.frontend.api.outputs import PoolingOutput, PoolingRequestOutput
from samebit.frontend.api.params import PoolingParams
from samebit.frontend.api.pooler_config import PoolerConfig
from samebit.frontend.inputs.request_group import raise_failures
from samebit.workers.protocol import ModelInfo, PoolingTask

# For a request that names no task: what the checkpoint was made for comes first.
_POOLING_TASKS: tuple[PoolingTask, ...] = ("classify", "token_classify", "embed", "token_embed")


def with_pooling_defaults(
    model: ModelInfo, given: PoolingParams, task: PoolingTask | None, pooler: PoolerConfig | None
) -> PoolingParams:
    """Returns a copy with its defaults filled in. `task` is that of the method that was called."""
    params = given.clone()
    if task is not None and params.task not in (None, task):
        raise validation.refuse("task", f"None or {task!r} in this call", params.task)
    pooler = pooler or PoolerConfig()
    offered = [task for task in _POOLING_TASKS if task in model.tasks] or ["embed"]
    params.task = task or params.task or pooler.task or offered[-1 if pooler.is_per_token else 0]
    if params.use_activation is None:
        params.use_activation = pooler.use_activation is not False
    if params.task in ("embed", "token_embed"):
        params.dimensions = params.dimensions or pooler.dimensions
    return params


def output_width(model: ModelInfo, task: PoolingTask) -> int:
    widths = {"embed": model.embedding_size, "token_embed": model.hidden_size}
    return widths.get(task, len(model.labels))


def cosine_scores(query_of: list[int], results: list[Any]) -> list[PoolingRequestOutput]:
    """Scores each document against its query. `results` embed the documents, then the queries."""
    documents, queries = results[: len(query_of)], results[len(query_of) :]
    return raise_failures(
        [_cosine(queries[q], d) for q, d in zip(query_of, documents, strict=True)]
    )


def _cosine(query: Any, document: Any) -> Any:
    """Products of float32 values are exact in float64, and fsum rounds once, in any order."""
    for result in (query, document):
        if isinstance(result, RequestFailedError):
            return result
    a, b = (result.outputs.array.astype(np.float64) for result in (query, document))
    dot, a_squared, b_squared = (math.fsum(terms.tolist()) for terms in (a * b, a * a, b * b))
    norms = math.sqrt(a_squared * b_squared)
    return replace(
        document,
        outputs=PoolingOutput("embed", np.array([dot / norms if norms else 0.0], np.float32)),
        prompt_token_ids=query.prompt_token_ids + document.prompt_token_ids,
    )
