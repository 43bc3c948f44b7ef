"""The routes that only tell about the server, and take no body."""

from typing import Literal

from msgspec import Struct

import samebit
from samebit.frontend.api.errors import QueueFullError
from samebit.frontend.batch.recorder import Recorder
from samebit.frontend.protocols.bodies import RequestBody
from samebit.frontend.protocols.errors import ApiError
from samebit.frontend.protocols.routes import Route
from samebit.frontend.protocols.service import Service
from samebit.frontend.protocols.tokens import describe_tokenizer

KEYLESS_PATHS = ("/health", "/ready")  # for the probes of load balancers


class ModelCard(Struct, kw_only=True):
    id: str
    object: Literal["model"] = "model"
    created: int
    owned_by: str = "samebit"
    max_model_len: int
    tasks: list[str]
    system_fingerprint: str
    parent: str | None = None  # an adapter's base model


class Models(Struct):
    data: list[ModelCard]
    object: Literal["list"] = "list"


class Version(Struct):
    version: str


class Health(Struct):
    status: Literal["ok"] = "ok"


async def _list_models(service: Service) -> Models:
    """List the model's names."""
    names = [*service.model_names, *service.adapters.by_name]
    return Models([await _describe_model(service, name) for name in names])


async def _describe_model(service: Service, id: str) -> ModelCard:
    """Describe the model."""
    adapter = service.find_model(RequestBody(model=id))
    info = service.engine.model_info
    return ModelCard(
        id=id or service.model_names[0],
        created=service.started,
        max_model_len=info.max_model_len,
        tasks=list(info.tasks),
        system_fingerprint=service.fingerprints(id).system,
        parent=service.model_names[0] if adapter else None,
    )


async def _check_health(service: Service) -> Health:
    """Tell whether the engine is alive."""
    await service.engine.check_health()
    return Health()


async def _tell_version(service: Service) -> Version:
    """Show Samebit's version."""
    return Version(samebit.__version__)


def status_routes(recorder: Recorder | None) -> list[Route]:
    async def check_ready(service: Service) -> Health:
        """Tell whether a request would be served now."""
        try:
            await service.engine.check_ready()
        except QueueFullError as error:
            raise ApiError(str(error), status=503, code="queue_full") from None
        if recorder:
            await recorder.check_room()
        return Health()

    return [
        Route(_list_models, "/v1/models"),
        Route(_describe_model, "/v1/models/{id}"),
        Route(describe_tokenizer, "/tokenizer_info"),
        Route(_check_health, "/health", "/ping"),
        Route(check_ready, "/ready"),
        Route(_tell_version, "/version"),
    ]


def methods_of(route: Route, path: str) -> list[str]:
    if path == "/ping":  # SageMaker's, which uses both
        return ["GET", "POST"]
    return ["POST" if route.request else "GET"]
