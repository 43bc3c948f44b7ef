"""Routes that stop the engine, or change its weights or adapters. Each needs a flag."""

from collections.abc import Iterator
from contextlib import contextmanager
from types import MappingProxyType
from typing import Any, Literal

from msgspec import Struct

from samebit.frontend.api.errors import RequestError
from samebit.frontend.core_client.open_requests import PauseMode
from samebit.frontend.core_client.pausing import WakeTag
from samebit.frontend.protocols.bodies import RequestBody
from samebit.frontend.protocols.routes import Route
from samebit.frontend.protocols.service import ReplyMeta, Service


class ResetRequest(RequestBody, kw_only=True):
    reset_external: bool = False  # there is no external cache


class SleepRequest(RequestBody, kw_only=True):
    level: int = 1
    mode: PauseMode = "abort"
    tags: list[WakeTag] | None = None


class WakeRequest(RequestBody, kw_only=True):
    tags: list[WakeTag] | None = None


class PauseRequest(RequestBody, kw_only=True):
    mode: PauseMode = "abort"
    clear_cache: bool = True


class UpdateRequest(RequestBody, kw_only=True):
    folder: str  # on the server's machine


class AbortRequest(RequestBody, kw_only=True):
    request_ids: list[str] | None = None  # the ids of replies; without any, all are aborted


class InitTransferRequest(RequestBody, kw_only=True):
    init_info: dict[str, Any]


class PartRequest(RequestBody, kw_only=True):
    update_info: Any  # the transfer checks it, so that a bad part drops the whole update


class Status(Struct, omit_defaults=True):
    status: Literal["awake", "paused", "resumed", "sleeping"]
    level: int | None = None
    tags: list[WakeTag] | None = None


class Success(Struct):
    success: bool
    system_fingerprint: str


class Aborted(Struct):
    aborted: int
    status: Literal["aborted"] = "aborted"


class WorldSize(Struct):
    world_size: int


class ServerInfo(Struct):
    vllm_config: dict[str, Any]


class IsSleeping(Struct):
    is_sleeping: bool


class IsPaused(Struct):
    is_paused: bool


class LoadAdapterRequest(RequestBody, kw_only=True):
    lora_name: str
    lora_path: str  # a folder on the server, or a name on the hub
    load_inplace: bool = False  # replace the adapter that has this name


class UnloadAdapterRequest(RequestBody, kw_only=True):
    lora_name: str
    lora_int_id: int | None = None  # the name decides, as in vLLM


class AdapterChange(Struct):
    message: str


async def _reset(service: Service, request: ResetRequest, meta: ReplyMeta) -> Success:
    """Forget cached prefixes."""
    return Success(await service.engine.reset_prefix_cache(), service.fingerprint)


async def _sleep(service: Service, request: SleepRequest, meta: ReplyMeta) -> Status:
    """Stop, and free the engine's memory."""
    await service.engine.sleep(request.level, request.mode, tags=request.tags)
    return Status("sleeping", level=request.level)


async def _wake_up(service: Service, request: WakeRequest, meta: ReplyMeta) -> Status:
    """Load the model again."""
    is_awake = await service.engine.wake_up(request.tags)
    return Status("awake" if is_awake else "sleeping", tags=request.tags)


async def _pause(service: Service, request: PauseRequest, meta: ReplyMeta) -> Status:
    """Stop generating."""
    await service.engine.pause_generation(mode=request.mode, clear_cache=request.clear_cache)
    return Status("paused")


async def _resume(service: Service, request: RequestBody, meta: ReplyMeta) -> Status:
    """Go on after a pause."""
    await service.engine.resume_generation()
    return Status("resumed")


async def _update(service: Service, request: UpdateRequest, meta: ReplyMeta) -> Success:
    """Replace the weights."""
    if not request.folder:  # which would be the working directory
        raise RequestError("folder is empty; give the path of a checkpoint", "folder")
    with _keeping_old_weights("folder"):
        await service.engine.update_weights(request.folder)
    return Success(True, service.fingerprint)


async def _init_transfer(
    service: Service, request: InitTransferRequest, meta: ReplyMeta
) -> Success:
    """Connect to a trainer that sends weights."""
    with _keeping_old_weights("init_info"):
        await service.engine.init_weight_transfer_engine(request)
    return Success(True, service.fingerprint)


async def _start_update(service: Service, request: RequestBody, meta: ReplyMeta) -> Success:
    """Begin an update that comes in parts."""
    with _keeping_old_weights():
        await service.engine.start_weight_update()
    return Success(True, service.fingerprint)


async def _receive_part(service: Service, request: PartRequest, meta: ReplyMeta) -> Success:
    """Receive one part of the update from the trainer."""
    with _keeping_old_weights("update_info"):
        await service.engine.update_weights({"update_info": request.update_info})
    return Success(True, service.fingerprint)


async def _finish_update(service: Service, request: RequestBody, meta: ReplyMeta) -> Success:
    """Apply all parts as one update."""
    with _keeping_old_weights():
        await service.engine.finish_weight_update()
    return Success(True, service.fingerprint)


async def _end_transfer(service: Service, request: RequestBody, meta: ReplyMeta) -> Success:
    """Disconnect from the trainer, and drop any parts."""
    await service.engine.shutdown_weight_transfer_engine()
    return Success(True, service.fingerprint)


@contextmanager
def _keeping_old_weights(field: str | None = None) -> Iterator[None]:
    try:
        yield
    except (ValueError, OSError) as error:
        raise RequestError(f"the old weights stay: {error}", field) from None


async def _abort(service: Service, request: AbortRequest, meta: ReplyMeta) -> Aborted:
    """End open requests, which are answered as far as they got."""
    return Aborted(await service.engine.abort_requests(request.request_ids or None))


async def _count_ranks(service: Service, *, include_dp: bool = True) -> WorldSize:
    """Count the ranks of all replicas, or of one."""
    args = service.engine.args
    return WorldSize(args.tensor_parallel_size * (args.data_parallel_size if include_dp else 1))


async def _describe_server(service: Service) -> ServerInfo:
    """Show the settings that trainers check."""
    args = service.engine.args

    def settings(*names: str) -> dict[str, Any]:
        return {name: getattr(args, name) for name in names}

    return ServerInfo(
        {
            "model_config": service.engine.model_config.describe(),
            "parallel_config": settings("tensor_parallel_size", "data_parallel_size"),
            "lora_config": settings("max_loras", "max_lora_rank") if args.enable_lora else None,
            "weight_transfer_config": {"backend": "nccl"},  # as `as-vllm` provides it
        }
    )


async def _is_sleeping(service: Service) -> IsSleeping:
    """Tell whether the engine sleeps."""
    return IsSleeping(await service.engine.is_sleeping())


async def _is_paused(service: Service) -> IsPaused:
    """Tell whether the engine is paused."""
    return IsPaused(await service.engine.is_paused())


async def _load_adapter(
    service: Service, request: LoadAdapterRequest, meta: ReplyMeta
) -> AdapterChange:
    """Serve an adapter under a model name."""
    name, path, taken = request.lora_name, request.lora_path, service.model_names
    await service.adapters.load(service.engine, name, path, taken, request.load_inplace)
    return AdapterChange(f"Success: the adapter {name!r} is loaded")


async def _unload_adapter(
    service: Service, request: UnloadAdapterRequest, meta: ReplyMeta
) -> AdapterChange:
    """Stop serving an adapter."""
    service.adapters.unload(request.lora_name)
    return AdapterChange(f"Success: the adapter {request.lora_name!r} is unloaded")


CONTROL_ROUTES = (
    Route(_reset, "/reset_prefix_cache", "/reset_encoder_cache", "/reset_mm_cache"),
    Route(_sleep, "/sleep"),
    Route(_wake_up, "/wake_up"),
    Route(_pause, "/pause"),
    Route(_resume, "/resume"),
    Route(_update, "/update_weights_from_folder"),
    Route(_init_transfer, "/init_weight_transfer_engine"),
    Route(_start_update, "/start_weight_update"),
    Route(_receive_part, "/update_weights"),
    Route(_finish_update, "/finish_weight_update"),
    Route(_end_transfer, "/shutdown_weight_transfer_engine"),
    Route(_abort, "/abort_requests"),
    Route(_count_ranks, "/get_world_size"),
    Route(_describe_server, "/server_info"),
    Route(_is_sleeping, "/is_sleeping"),
    Route(_is_paused, "/is_paused"),
)
# These read the server's disk, and change what others are served.
ADAPTER_ROUTES = (
    Route(_load_adapter, "/v1/load_lora_adapter"),
    Route(_unload_adapter, "/v1/unload_lora_adapter"),
)
ROUTES_BY_FLAG = MappingProxyType(
    {"--enable-control-routes": CONTROL_ROUTES, "--allow-runtime-lora-updating": ADAPTER_ROUTES}
)
