"""Routes that stop the engine, or change its weights or adapters. Each needs a flag."""

from types import MappingProxyType
from typing import Literal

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


class WakeRequest(RequestBody, kw_only=True):
    tags: list[WakeTag] | None = None


class PauseRequest(RequestBody, kw_only=True):
    mode: PauseMode = "abort"
    clear_cache: bool = True


class UpdateRequest(RequestBody, kw_only=True):
    folder: str  # on the server's machine


class Status(Struct, omit_defaults=True):
    status: Literal["awake", "paused", "resumed", "sleeping"]
    level: int | None = None
    tags: list[WakeTag] | None = None


class Success(Struct):
    success: bool
    system_fingerprint: str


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
    await service.engine.sleep(request.level, request.mode)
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
    try:
        await service.engine.update_weights(request.folder)
    except (ValueError, OSError) as error:
        raise RequestError(f"the old weights stay: {error}", "folder") from None
    return Success(True, service.fingerprint)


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
    Route(_reset, "/reset_prefix_cache"),
    Route(_sleep, "/sleep"),
    Route(_wake_up, "/wake_up"),
    Route(_pause, "/pause"),
    Route(_resume, "/resume"),
    Route(_update, "/update_weights_from_folder"),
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
