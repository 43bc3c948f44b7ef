"""Reads the adapters that requests name, and keeps some in memory.

A request holds the adapter as it was read, and cores get these same bytes from the frontend. So no
later change on disk can reach a request, on any replica or after any restart.
"""

import threading
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from hashlib import sha256
from pathlib import Path
from typing import NamedTuple, cast
from weakref import WeakValueDictionary

from samebit.frontend.api import validation
from samebit.frontend.api.engine_args import EngineArgs
from samebit.frontend.api.errors import RequestError
from samebit.frontend.api.lora import LoRARequest
from samebit.frontend.model import hub
from samebit.kernels.dtypes import FloatType
from samebit.workers.loading.names import TensorNames
from samebit.workers.loading.peft import WEIGHT_FILES, read_adapter
from samebit.workers.loading.peft_config import CONFIG_FILE
from samebit.workers.loading.safetensors_header import find_tensors
from samebit.workers.loading.tensors import Tensor
from samebit.workers.protocol import Adapter, CheckpointError, ModelInfo

# The last `max_loras` adapters stay in memory, and earlier ones while all fit into this.
_RECENT_BYTES = 256 << 20

_Version = tuple[object, ...]


class _Read(NamedTuple):
    adapter: Adapter
    version: _Version


@dataclass(frozen=True)
class PinnedLoRA(LoRARequest):
    """Holds the weights as they were read, for as long as anyone holds it."""

    adapter: Adapter = field(kw_only=True, compare=False, repr=False)


def fingerprint_with(fingerprint: str, adapter: Adapter | None) -> str:
    if adapter is None:
        return fingerprint
    return sha256(f"{fingerprint} lora {adapter.digest}".encode()).hexdigest()[:16]


class AdapterLibrary:
    """Reads adapters and keeps those in use. Any thread may call it."""

    def __init__(self, args: EngineArgs, model: ModelInfo) -> None:
        self._args, self._model = args, model
        self.weight_updates: Callable[[], tuple[str, ...]] = tuple  # returns their folders
        # By digest: all that are recent, added, or held by an open request.
        self.in_memory: WeakValueDictionary[str, Adapter] = WeakValueDictionary()
        self._added: dict[int, tuple[LoRARequest, Adapter]] = {}  # by id
        self._recent: OrderedDict[Path, _Read] = OrderedDict()  # by folder
        self._fetched: dict[str, Path] = {}  # by name on the hub
        self._lock = threading.Lock()

    def get(self, request: object) -> Adapter:
        """Returns the adapter that `add` has read, or else the one that its folder holds now."""
        request = self.check(request)
        if isinstance(request, PinnedLoRA):
            return request.adapter
        added = self._added.get(request.lora_int_id)
        if added and request.load_inplace:
            return self.add(request)
        return added[1] if added and added[0] == request else self._load(request)

    def add(self, request: object) -> Adapter:
        request = self.check(request)
        adapter = self._load(request)
        self._added[request.lora_int_id] = request, adapter
        return adapter

    def pin(self, request: LoRARequest) -> PinnedLoRA:
        adapter = self._load(self.check(request))
        return PinnedLoRA(request.name, request.adapter_id, request.path, adapter=adapter)

    def remove(self, lora_id: int) -> bool:
        return self._added.pop(lora_id, None) is not None

    def added_ids(self) -> set[int]:
        return set(self._added)

    def check(self, request: object) -> LoRARequest:
        if not isinstance(request, LoRARequest):
            raise validation.refuse("lora_request", "a LoRARequest or None", request)
        if self._model.adapter_targets is None:
            message = "this engine takes no adapters; start it with enable_lora=True"
            raise RequestError(message, "lora_request")
        return request

    def _load(self, request: LoRARequest) -> Adapter:
        try:
            return self._read(self._find(request))
        except (CheckpointError, OSError, ValueError) as error:
            message = f"the adapter {request.lora_name!r} cannot be used: {error}"
            raise RequestError(message, "lora_request") from None

    def _find(self, request: LoRARequest) -> Path:
        name = request.lora_path
        if name in self._fetched and not request.load_inplace:
            return self._fetched[name]
        folder = hub.find_adapter(name, **self._args.hub_access)
        if folder.commit is not None:
            self._fetched[name] = folder.path
        return folder.path

    def _read(self, folder: Path) -> Adapter:
        # An adapter may hold a copy of a weight, which has to equal the engine's present one.
        updates = self.weight_updates()
        version, read = (updates, _version_of(folder)), self._recent.get(folder)
        if read is None or read.version != version:
            targets, dtype = self._model.adapter_targets, cast(FloatType, self._model.dtype)
            assert targets is not None
            read = _Read(read_adapter(folder, targets, dtype, self._find_weights), version)
            if (updates, _version_of(folder)) != version:
                raise CheckpointError(f"{folder} changed while it was being read; try again")
        with self._lock:
            adapter = self.in_memory.setdefault(read.adapter.digest, read.adapter)
            self._remember(folder, _Read(adapter, version))
        return adapter

    def _find_weights(self) -> Iterator[Mapping[str, Tensor]]:
        from samebit.workers.models import open_checkpoint  # slow to import, and seldom needed

        assert self._model.adapter_targets is not None
        yield from (find_tensors(Path(folder)) for folder in reversed(self.weight_updates()))
        targets = self._model.adapter_targets
        checkpoint = open_checkpoint(Path(targets.checkpoint), self._args.hf_overrides)
        yield checkpoint.find_tensors(TensorNames(*targets.names).canonical)

    def _remember(self, folder: Path, read: _Read) -> None:
        recent = self._recent
        is_new = folder not in recent
        recent[folder] = read
        recent.move_to_end(folder)
        num_bytes = sum(each.adapter.num_bytes for each in recent.values()) if is_new else 0
        while len(recent) > self._args.max_loras and num_bytes > _RECENT_BYTES:
            num_bytes -= recent.popitem(last=False)[1].adapter.num_bytes


def _version_of(folder: Path) -> _Version:
    """Identifies the files' contents. A copy can keep a file's mtime, but not its ctime."""
    paths = [path for name in (CONFIG_FILE, *WEIGHT_FILES) if (path := folder / name).exists()]
    return tuple((s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for s in map(Path.stat, paths))
