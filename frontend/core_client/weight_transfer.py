"""An engine's side of vLLM's weight transfer: init once, and then start, send parts and finish.

The parts gather in one staged update, which `finish` hands over whole. Any failure drops them all.
"""

import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Annotated, Any, TypeVar

import msgspec
from msgspec import Meta, Struct

from samebit.frontend.core_client.weight_staging import StagedUpdate
from samebit.frontend.core_client.weight_stream import Receiver
from samebit.frontend.core_client.weight_updates import WeightUpdates

T = TypeVar("T")


class _InitInfo(Struct):
    """Where the trainer listens, unless it is in this process. Other fields only tune NCCL."""

    master_address: str | None = None
    master_port: Annotated[int, Meta(ge=0, le=65535)] = 0


class _UpdateInfo(Struct):
    weights: Any = None  # (name, tensor) pairs, from a trainer in this process
    names: list[str] = []  # of the tensors that the trainer is about to send, if it says


def is_part(given: object) -> bool:
    """Tells vLLM's request to `update_weights` from a whole update's tensors or folder."""
    return "update_info" in given if isinstance(given, Mapping) else hasattr(given, "update_info")


class WeightTransfer:
    """Any thread may call it. It serves one trainer, so a later `init` replaces an earlier one."""

    def __init__(self, updates: WeightUpdates, num_ranks: int) -> None:
        self._updates, self._num_ranks = updates, num_ranks
        self._receiver: Receiver | None = None
        self._update: StagedUpdate | None = None
        self._receiving: StagedUpdate | None = None  # the update, while a part is coming in
        self._lock = threading.RLock()

    def init(self, request: object) -> None:
        info = _read(request, "init_info", _InitInfo)
        self.close()
        if info.master_address is not None:
            self._receiver = Receiver(info.master_address, info.master_port, self._num_ranks)

    def start(self) -> None:
        with self._lock:
            if self._update is not None:
                raise ValueError(
                    "another weight update is open; finish it, or drop it with "
                    "init_weight_transfer_engine"
                )
            self._update = self._updates.begin()

    def receive(self, request: object) -> None:
        with self.dropping_on_failure():
            info = _read(request, "update_info", _UpdateInfo)
            with self._lock:
                update = self._receiving = self._idle_update()
                receiver = self._receiver
            if info.weights is not None:
                update.add(info.weights)
            elif receiver is None:
                raise ValueError(
                    "no trainer is connected; run it under `samebit as-vllm`, and call "
                    "init_weight_transfer_engine with its master_address and master_port"
                )
            else:
                _check_names(receiver.receive(update), info.names)
            with self._lock:
                if self._receiving is update:
                    self._receiving = None

    def finish(self) -> StagedUpdate:
        with self.dropping_on_failure(), self._lock:
            update, self._update = self._idle_update(), None
            return update

    def close(self) -> None:
        """Drops the open update and the connection, so that the trainer stops waiting too."""
        with self._lock:
            if self._receiver is not None:
                self._receiver.close()
            if self._update is not None:
                self._update.void()
            self._receiver = self._update = self._receiving = None

    @contextmanager
    def dropping_on_failure(self) -> Iterator[None]:
        receiver, update = self._receiver, self._update
        try:
            yield
        except BaseException:
            with self._lock:
                if self._receiver is receiver and self._update is update:  # and no newer trainer's
                    self.close()
            raise

    def _idle_update(self) -> StagedUpdate:
        if self._update is None:
            raise ValueError(
                "no weight update is open, or a failure has dropped it; call start_weight_update, "
                "and send all of it"
            )
        if self._receiving is not None:
            raise ValueError("a part of the weight update was still coming in, so all is dropped")
        return self._update


def _check_names(sent: list[str], announced: list[str]) -> None:
    if lacking := set(announced).difference(sent):
        raise ValueError(f"update_info names {min(lacking)!r}, which the trainer did not send")
    if announced and (extra := set(sent).difference(announced)):
        raise ValueError(f"the trainer sent {min(extra)!r}, which update_info does not name")


def _read(request: object, name: str, kind: type[T]) -> T:
    """vLLM takes a request as a dict or as an object."""
    given = request.get(name) if isinstance(request, Mapping) else getattr(request, name, None)
    try:
        return msgspec.convert(given, kind)
    except msgspec.ValidationError as error:
        raise ValueError(f"{name} is malformed: {error}") from None
