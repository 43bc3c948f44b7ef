"""Routes that stop the engine or change its weights. They exist only if a flag asks for them."""

from typing import Literal

from msgspec import Struct

from samebit.frontend.api.errors import RequestError
from samebit.frontend.core_client.pausing import PauseMode, WakeTag
from samebit.frontend.protocols.requests import RequestBody
from samebit.frontend.protocols.routes import GetRoute, PostRoute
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


async def _reset(service: Service, request: ResetRequest, meta: ReplyMeta) -> Success:
    return Success(await service.engine.reset_prefix_cache(), service.fingerprint)


async def _sleep(service: Service, request: SleepRequest, meta: ReplyMeta) -> Status:
    await service.engine.sleep(request.level, request.mode)
    return Status("sleeping", level=request.level)


async def _wake_up(service: Service, request: WakeRequest, meta: ReplyMeta) -> Status:
    is_awake = await service.engine.wake_up(request.tags)
    return Status("awake" if is_awake else "sleeping", tags=request.tags)


async def _pause(service: Service, request: PauseRequest, meta: ReplyMeta) -> Status:
    await service.engine.pause_generation(mode=request.mode, clear_cache=request.clear_cache)
    return Status("paused")


async def _resume(service: Service, request: RequestBody, meta: ReplyMeta) -> Status:
    await service.engine.resume_generation()
    return Status("resumed")


async def _update(service: Service, request: UpdateRequest, meta: ReplyMeta) -> Success:
    if not request.folder:  # which would be the working directory
        raise RequestError("folder is empty; give the path of a checkpoint", "folder")
    try:
        await service.engine.update_weights(request.folder)
    except (ValueError, OSError) as error:
        raise RequestError(f"the old weights stay: {error}", "folder") from None
    return Success(True, service.fingerprint)


async def _is_sleeping(service: Service) -> IsSleeping:
    return IsSleeping(await service.engine.is_sleeping())


async def _is_paused(service: Service) -> IsPaused:
    return IsPaused(await service.engine.is_paused())


_POST_ROUTES = tuple(
    PostRoute((path,), summary, request, reply, handler, is_control=True)
    for path, summary, request, reply, handler in (
        ("/reset_prefix_cache", "Forget cached prefixes", ResetRequest, Success, _reset),
        ("/sleep", "Stop, and free the engine's memory", SleepRequest, Status, _sleep),
        ("/wake_up", "Load the model again", WakeRequest, Status, _wake_up),
        ("/pause", "Stop generating", PauseRequest, Status, _pause),
        ("/resume", "Go on after a pause", RequestBody, Status, _resume),
        ("/update_weights_from_folder", "Replace the weights", UpdateRequest, Success, _update),
    )
)

CONTROL_ROUTES: tuple[GetRoute | PostRoute, ...] = (
    *_POST_ROUTES,
    GetRoute("/is_sleeping", "Tell whether the engine sleeps", IsSleeping, _is_sleeping),
    GetRoute("/is_paused", "Tell whether the engine is paused", IsPaused, _is_paused),
)
