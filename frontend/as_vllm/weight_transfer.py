"""The trainer's side of vLLM's weight transfer, under vLLM's names.

Both ends are Samebit, so "nccl" and "ipc" alike send over TCP, from any device, and the settings of
their buffers have no effect. "inproc" hands the tensors over.
"""

import json
import os
import urllib.request
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import KW_ONLY, dataclass, field
from functools import cached_property
from typing import Any, ClassVar, Self
from urllib.error import HTTPError

from samebit.frontend.core_client.weight_stream import Sender

_Pair = tuple[str, Any]  # a name and its tensor
_LOOPBACK = "127.0.0.1"

WeightTransferConfig = dict  # an engine takes every transfer, whichever this names


def get_ip() -> str:
    """Returns the address at which a trainer listens for engines."""
    return os.environ.get("VLLM_HOST_IP") or _LOOPBACK


@dataclass
class WeightTransferInitRequest:
    init_info: dict[str, Any] = field(default_factory=dict)


@dataclass
class WeightTransferUpdateRequest:
    update_info: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class ParamMeta:
    name: str
    dtype: Any
    shape: tuple[int, ...]


class WeightSource(ABC):
    """A subclass also has `metadata`: a ParamMeta for each tensor that it yields."""

    metadata: list[ParamMeta]

    @abstractmethod
    def iter_full(self) -> Iterator[_Pair]: ...


class ModuleSource(WeightSource):
    def __init__(self, module: Any) -> None:
        self._module = module

    @cached_property
    def metadata(self) -> list[ParamMeta]:  # type: ignore[override]
        return [ParamMeta(n, p.dtype, tuple(p.shape)) for n, p in self._module.named_parameters()]

    def iter_full(self) -> Iterator[_Pair]:
        for name, value in self._module.named_parameters():
            yield name, value.full_tensor() if hasattr(value, "full_tensor") else value


class VLLMWeightSyncClient(ABC):
    """Calls an engine's methods, which over HTTP are routes of the same names."""

    @abstractmethod
    def _call(self, name: str, *request: dict[str, Any]) -> None: ...

    def init_weight_transfer_engine(self, init_info: dict[str, Any]) -> None:
        self._call("init_weight_transfer_engine", {"init_info": init_info})

    def shutdown_weight_transfer_engine(self) -> None:
        self._call("shutdown_weight_transfer_engine")

    def start_weight_update(self) -> None:
        self._call("start_weight_update")

    def update_weights(self, update_info: dict[str, Any]) -> None:
        self._call("update_weights", {"update_info": update_info})

    def finish_weight_update(self) -> None:
        self._call("finish_weight_update")


@dataclass
class LLMWeightSyncClient(VLLMWeightSyncClient):
    llm: Any

    def _call(self, name: str, *request: dict[str, Any]) -> None:
        getattr(self.llm, name)(*request)


@dataclass
class RayVLLMWeightSyncClient(VLLMWeightSyncClient):
    handle: Any  # an actor that is an engine, or a list of such

    def _call(self, name: str, *request: dict[str, Any]) -> None:
        import ray

        actors = self.handle if isinstance(self.handle, list) else [self.handle]
        ray.get([getattr(actor, name).remote(*request) for actor in actors])


@dataclass
class HTTPVLLMWeightSyncClient(VLLMWeightSyncClient):
    base_url: str
    timeout: float | None = 300

    def _call(self, name: str, *request: dict[str, Any]) -> None:
        url, body = f"{self.base_url.rstrip('/')}/{name}", json.dumps(dict(*request)).encode()
        post = urllib.request.Request(url, body, {"Content-Type": "application/json"})
        try:
            urllib.request.urlopen(post, timeout=self.timeout).close()
        except HTTPError as error:
            with error:
                answer = error.read().decode(errors="replace")
            raise RuntimeError(f"{url} answered {error.code}: {answer}") from None


@dataclass
class InprocTrainerInitInfo:
    backend: ClassVar[str] = "inproc"
    _: KW_ONLY
    rank: int


@dataclass(kw_only=True)
class IPCTrainerInitInfo:
    backend: ClassVar[str] = "ipc"
    rank: int
    master_address: str = _LOOPBACK
    master_port: int = 0
    world_size: int = 2  # the trainer, and the ranks of all engines
    packed: bool = False
    packed_buffer_size_bytes: int = 0


@dataclass(kw_only=True)
class NCCLTrainerInitInfo(IPCTrainerInitInfo):
    backend: ClassVar[str] = "nccl"
    packed_num_buffers: int = 0
    use_load_plan: bool = False


@dataclass
class TrainerWeightTransferEngine:
    """Every rank of a trainer calls `send_weights`, which returns once the engines have them."""

    init_info: InprocTrainerInitInfo | IPCTrainerInitInfo
    client: VLLMWeightSyncClient
    source: WeightSource
    model_update_group: None = None  # each update has a connection of its own

    @classmethod
    def trainer_init(
        cls,
        init_info: InprocTrainerInitInfo | IPCTrainerInitInfo,
        *,
        client: VLLMWeightSyncClient,
        source: WeightSource,
    ) -> Self:
        return cls(init_info, client, source)

    def send_weights(self) -> None:
        info, client = self.init_info, self.client
        if isinstance(info, InprocTrainerInitInfo):
            client.init_weight_transfer_engine({})
            client.start_weight_update()
            client.update_weights({"weights": self.source.iter_full()})
        elif info.rank == 0:
            self._send_over_tcp(info)
        else:
            for _ in self.source.iter_full():  # gathering a sharded tensor takes every rank
                pass
            return
        client.finish_weight_update()

    def shutdown(self) -> None:
        """Nothing stays open between two updates."""

    def _send_over_tcp(self, info: IPCTrainerInitInfo) -> None:
        names = [each.name for each in self.source.metadata]
        sender = Sender(info.master_address, info.master_port)
        try:
            address = {"master_address": info.master_address, "master_port": sender.port}
            self.client.init_weight_transfer_engine(address)
            sender.accept(info.world_size - 1)
            self.client.start_weight_update()
            with ThreadPoolExecutor(1) as pool:
                call = pool.submit(self.client.update_weights, {"names": names})
                call.add_done_callback(lambda _: sender.destroy())
                try:
                    sender.send(self.source.iter_full())
                except OSError:
                    call.result()  # the engine's error says why it hung up
                    raise
                call.result()
        finally:
            sender.destroy()


WeightTransferTrainerFactory = InprocTrainerWeightTransferEngine = TrainerWeightTransferEngine
IPCTrainerWeightTransferEngine = NCCLTrainerWeightTransferEngine = TrainerWeightTransferEngine


def trainer_init(init_info: Any) -> Sender:
    """Waits for the engines, for a trainer that calls their routes itself, from another thread."""
    info = init_info if isinstance(init_info, Mapping) else vars(init_info)
    sender = Sender(info["master_address"], info["master_port"])
    sender.accept(info["world_size"] - 1)
    return sender


def packed_nccl_broadcast_producer(
    iterator: Iterable[_Pair],
    group: Sender,
    src: int,
    post_iter_func: Callable[[_Pair], Any],
    buffer_size_bytes: int = 0,
    num_buffers: int = 0,
) -> None:
    group.send((pair[0], post_iter_func(pair)) for pair in iterator)
