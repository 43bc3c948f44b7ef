"""All the code that only a GPU can run: pinned copies, events, graphs and memory queries.

Work goes to the calling thread's current stream on this GPU, where collectives expect it. Only
`spare_bytes`, `close`, a download's result, and a download that finds the staging memory full wait
for the GPU.
"""

import ctypes
import threading
from collections import deque
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import torch
import triton

from samebit.kernels.dtypes import HostArray
from samebit.kernels.triton.device import as_array
from samebit.kernels.triton.language import INTERPRETED, Kernel

# For what is allocated after the KV pool: graphs, kernels, collectives' buffers, sampler scratch.
HEADROOM_BYTES = 512 << 20
# Downloads in flight pin at most this much, unless one is larger. torch never frees pinned memory.
STAGING_BYTES = 256 << 20


class _Download:
    """A copy to pinned memory, which the first call moves on to ordinary memory."""

    def __init__(self, x: torch.Tensor) -> None:
        staging = torch.empty(x.shape, dtype=x.dtype, device="cpu", pin_memory=True)
        staging.copy_(x.contiguous(), non_blocking=True)
        self._copied = torch.cuda.Event(blocking=True)  # sleep, don't spin
        self._copied.record()
        self._values, self.pinned_bytes = as_array(staging), staging.nbytes

    def __call__(self) -> HostArray:
        if self.pinned_bytes:
            self._copied.synchronize()
            self._values, self.pinned_bytes = self._values.copy(), 0
        return self._values


def _driver_version() -> int:
    version = ctypes.c_int()
    ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    return version.value


class Gpu:
    scratch_bytes = 256 << 20
    # Triton publishes a new binary before it has loaded it, and other threads must not use it yet.
    # Nor may they wait for the whole GPU during a capture, which CUDA would then cancel.
    _lock = threading.RLock()

    def __init__(self, index: int) -> None:
        if INTERPRETED:
            raise RuntimeError("TRITON_INTERPRET is set, so kernels cannot run on a GPU; unset it")
        if not 0 <= index < torch.cuda.device_count():
            raise RuntimeError(f"there is no GPU {index}: torch sees {torch.cuda.device_count()}")
        major, minor = torch.cuda.get_device_capability(index)
        self.capability = 10 * major + minor
        if self.capability < 80 or torch.version.hip:
            raise RuntimeError(
                f"{torch.cuda.get_device_name(index)} is not supported: the kernels need an NVIDIA "
                'GPU of compute capability 8.0 or more; use device="cpu"'
            )
        self.place = torch.device("cuda", index)
        properties = torch.cuda.get_device_properties(index)
        self.name = f"{properties.name} with Triton {triton.__version__}"
        self.identity: Hashable = (str(properties.uuid), _driver_version())
        self.num_processors = properties.multi_processor_count
        self._index = index
        self._staged: deque[_Download] = deque()
        self._staged_bytes = 0
        self._capture_stream = torch.cuda.Stream(self.place)
        self._graphs: list[torch.cuda.CUDAGraph] = []

    def launch(
        self, kernel: Kernel, grid: Sequence[int], args: Sequence[Any], options: Mapping[str, Any]
    ) -> None:
        # Triton launches on the thread's current device, which belongs to the host program.
        with self._lock, torch.cuda.device(self._index):
            kernel[tuple(grid)](*args, **options)

    def upload(self, out: torch.Tensor, values: HostArray) -> None:
        # torch's pinned allocator notes the copy's stream, and reuses a block only after its copy.
        with torch.cuda.device(self._index):
            staging = torch.empty(out.shape, dtype=out.dtype, device="cpu", pin_memory=True)
            as_array(staging)[...] = values
            out.copy_(staging, non_blocking=True)

    def download(self, x: torch.Tensor) -> Callable[[], HostArray]:
        staged = self._staged
        while staged and (
            not staged[0].pinned_bytes or self._staged_bytes + x.nbytes > STAGING_BYTES
        ):
            self._staged_bytes -= staged.popleft()().nbytes
        with torch.cuda.device(self._index):
            staged.append(_Download(x))
        self._staged_bytes += x.nbytes
        return staged[-1]

    def capture(self, body: Callable[[], None]) -> Callable[[], None]:
        # Not `torch.cuda.graph`, which waits for the GPU and empties the host program's caches.
        graph = torch.cuda.CUDAGraph()
        with self._lock, torch.cuda.device(self._index), torch.cuda.stream(self._capture_stream):
            # Other threads, NCCL's watchdog among them, may go on using CUDA meanwhile.
            graph.capture_begin(capture_error_mode="thread_local")
            try:
                body()
            finally:
                graph.capture_end()
        self._graphs.append(graph)

        def replay() -> None:
            with torch.cuda.device(self._index):
                graph.replay()

        return replay

    def spare_bytes(self, utilization: float) -> int | None:
        with self._lock, torch.cuda.device(self._index):
            torch.cuda.synchronize()
            torch.cuda.empty_cache()
            free, total = torch.cuda.mem_get_info()
            ours = torch.cuda.memory_reserved()
        return max(0, min(int(utilization * total) - ours, free) - HEADROOM_BYTES)

    def close(self) -> None:
        with self._lock:
            # NCCL cannot destroy a communicator while a graph that uses it lives.
            torch.cuda.synchronize(self._index)
            self._staged.clear()
            while self._graphs:
                self._graphs.pop().reset()
            # Otherwise torch would keep the pool's memory from an engine in another process.
            torch.cuda.empty_cache()
