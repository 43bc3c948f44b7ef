"""How ranks exchange bytes: through shared memory, by copies, or through torch.distributed.

torch is imported only by what needs it, so CPU ranks on one machine do without.
"""

import mmap
import os
import socket
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import timedelta
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np

from samebit.kernels.dtypes import HostArray
from samebit.kernels.interface import Buffer, Communicator

Store = Any  # torch.distributed.Store

LOOPBACK = "127.0.0.1"
# Only a last resort: the executor notices a lost rank long before.
_TIMEOUT = timedelta(minutes=30)
_SHARED_BYTES_PER_RANK = 512 << 10  # two slots, small enough to stay in a cache


def _distributed() -> Any:
    return import_module("torch.distributed")


def create_shared_memory(size: int) -> int:
    """Returns a descriptor of nameless memory, which ends with the last process that holds it."""
    if hasattr(os, "memfd_create"):
        descriptor = os.memfd_create("samebit-ranks")
    else:
        with tempfile.TemporaryFile() as file:
            descriptor = os.dup(file.fileno())
    os.ftruncate(descriptor, size * _SHARED_BYTES_PER_RANK)
    return descriptor


class SharedMemoryCommunicator:
    """CPU ranks that are processes of one machine."""

    capturable = False

    def __init__(self, descriptor: int, rank: int, size: int) -> None:
        self.rank, self.size = rank, size
        self.shared_memory: HostArray = np.frombuffer(mmap.mmap(descriptor, 0), np.int32)

    def all_gather(self, out: Buffer, part: Buffer) -> None:
        raise TypeError("only the CPU backend gathers through shared memory")


class ThreadGroup:
    """The shared state of ranks that are threads. On GPUs, the last to arrive copies for all."""

    def __init__(self, size: int) -> None:
        self.size = size
        memory = mmap.mmap(-1, size * _SHARED_BYTES_PER_RANK)
        self.shared_memory: HostArray = np.frombuffer(memory, np.int32)
        self._outs: list[Any] = [None] * size
        self._parts: list[Any] = [None] * size
        self._barrier = threading.Barrier(size, action=self._copy)

    def all_gather(self, rank: int, out: Buffer, part: Buffer) -> None:
        self._outs[rank], self._parts[rank] = out, part
        _wait_for_gpu(part)
        self._barrier.wait()

    def abort(self) -> None:
        """Makes every gather raise, those that wait now and those to come."""
        self.shared_memory[0] = 1
        self._barrier.abort()

    def _copy(self) -> None:
        for out in self._outs:
            for rank, part in enumerate(self._parts):
                out[rank] = part
        for out in self._outs:
            _wait_for_gpu(out)


def _wait_for_gpu(buffer: Any) -> None:
    """Waits for this thread's stream, as only the host can order the streams of several threads."""
    if not isinstance(buffer, np.ndarray) and buffer.is_cuda:
        import torch

        torch.cuda.current_stream(buffer.device).synchronize()


class ThreadCommunicator:
    capturable = False

    def __init__(self, group: ThreadGroup, rank: int) -> None:
        self.rank, self.size = rank, group.size
        self.shared_memory = group.shared_memory
        self._group = group

    def all_gather(self, out: Buffer, part: Buffer) -> None:
        self._group.all_gather(self.rank, out, part)


class GlooCommunicator:
    capturable = False
    shared_memory = None

    def __init__(self, store: Store, rank: int, size: int, address: str) -> None:
        import torch

        self.rank, self.size = rank, size
        self._as_tensor = torch.as_tensor  # shares a NumPy array's memory
        # Built by hand: init_process_group would listen wherever the host's name resolves.
        gloo = _distributed().ProcessGroupGloo
        options = gloo._Options()
        with ThreadPoolExecutor(1, initializer=_calm_this_thread) as parent:
            options._devices = [parent.submit(gloo.create_device, hostname=address).result()]
        options._threads = 1
        options._timeout = _TIMEOUT
        self._group = gloo(store, rank, size, options)

    def all_gather(self, out: Buffer, part: Buffer) -> None:
        if part.shape[0]:
            rows = list(self._as_tensor(out).unbind())
            self._group.allgather([rows], [self._as_tensor(part)]).wait()


def _calm_this_thread() -> None:
    """Lowers this thread's priority and timer precision, for gloo's socket thread to inherit.

    It spins while a sender holds a lock, so it must not take that sender's core when it wakes. And
    when idle it wakes every 10 ms for nothing, which costs over half a percent of a core.
    """
    with suppress(OSError, AttributeError):  # Linux only
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    with suppress(OSError):
        Path(f"/proc/{threading.get_native_id()}/timerslack_ns").write_text("100000000")


class NcclCommunicator:
    """Gathers through NCCL. It takes the default process group, so the process must be ours."""

    capturable = True
    shared_memory = None

    def __init__(self, store: Store, rank: int, size: int, gpu_index: int) -> None:
        import torch

        dist = _distributed()
        self.rank, self.size = rank, size
        torch.cuda.set_device(gpu_index)
        device = torch.device("cuda", gpu_index)
        dist.init_process_group(
            "nccl",
            store=store,
            rank=rank,
            world_size=size,
            timeout=_TIMEOUT,
            device_id=device,
        )
        # torch 2.11 knows it by the second name only; 2.13 deprecates that one.
        self._gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
        # NCCL connects, and takes its memory, in the first collective. That must come before the
        # KV pool is sized or a graph is captured, and a broken link must fail the start.
        part = torch.zeros(8 << 20, dtype=torch.uint8, device=device)
        self.all_gather(part.new_empty(size, len(part)), part)
        torch.cuda.synchronize(device)

    def all_gather(self, out: Any, part: Any) -> None:
        if part.shape[0]:
            self._gather(out.view(-1), part)


def connect_processes(
    store: Store, rank: int, size: int, gpu_index: int | None, address: str = LOOPBACK
) -> Communicator:
    """Waits for all ranks. gloo listens at `address`, and NCCL goes by NCCL_SOCKET_IFNAME."""
    if gpu_index is None:
        return GlooCommunicator(store, rank, size, address)
    return NcclCommunicator(store, rank, size, gpu_index)


def file_store(path: str, size: int) -> Store:
    """Returns a store for ranks on one machine. As a file, it has no port to clash or to guard."""
    store = _distributed().FileStore(path, size)
    store.set_timeout(_TIMEOUT)
    return store


def host_tcp_store(address: str) -> tuple[Store, int]:
    """Returns a store and its port. Without our socket, TCPStore listens on every interface."""
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    listener = socket.create_server((address, 0), family=family)
    port = listener.getsockname()[1]
    store = _distributed().TCPStore(
        address,
        port,
        is_master=True,
        timeout=_TIMEOUT,
        wait_for_workers=False,
        master_listen_fd=listener.detach(),
    )
    return store, port


def join_tcp_store(address: str, port: int) -> Store:
    # The store is up before anyone joins, so a long wait here means a port that is blocked.
    store = _distributed().TCPStore(address, port, is_master=False, timeout=timedelta(seconds=20))
    store.set_timeout(_TIMEOUT)
    return store
