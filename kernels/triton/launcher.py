"""The launcher, which every op takes as its first argument: memory, launches and recording."""

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Any
from weakref import WeakSet

import numpy as np
import torch

from samebit.kernels.dtypes import NUMPY_TYPES, DType, FloatType, HostArray
from samebit.kernels.interface import Communicator
from samebit.kernels.triton.batch import Extent, TritonBatch, TritonRows, buckets
from samebit.kernels.triton.device import Device
from samebit.kernels.triton.language import Kernel
from samebit.kernels.triton.notes import Notes

# The interface's `Buffer`, `Rows` and `Batch`, which here are always this backend's own.
Tensor = Any
AnyRows = Any
AnyBatch = Any

TORCH_TYPES = MappingProxyType({name: getattr(torch, name) for name in NUMPY_TYPES})


@dataclass
class _Trace:
    """What a recorded body did while it ran."""

    rows: list[TritonRows] = field(default_factory=list)
    num_launches: int = 0
    capturable: bool = True


class Launcher:
    def __init__(
        self, dtype: FloatType, device: Device, use_graphs: bool, communicator: Communicator | None
    ) -> None:
        self.dtype = dtype
        self.device = device
        self.communicator = communicator if communicator and communicator.size > 1 else None
        self.copy_tables: dict[Hashable, Tensor] = {}
        self._use_graphs = use_graphs
        self._trace: _Trace | None = None
        # Graphs keep addresses, so recorded ops share this and allocate nothing.
        self.scratch = self.empty((device.scratch_bytes,), torch.uint8)
        self.scratch_holds: Hashable = None  # what the last launch left there for the next op
        self._batches: WeakSet[TritonBatch] = WeakSet()
        self.notes: Notes | None = None  # during a warm-up
        self._all_rows = torch.full((1,), 2**31 - 1, dtype=torch.int32, device=device.place)

    def zeros(self, shape: tuple[int, ...], dtype: DType) -> Tensor:
        return torch.zeros(shape, dtype=TORCH_TYPES[dtype], device=self.device.place)

    def upload(self, out: Tensor, values: HostArray) -> None:
        dtype = str(out.dtype).removeprefix("torch.")
        if out.shape != values.shape or values.dtype != NUMPY_TYPES[dtype]:  # type: ignore[index]
            raise ValueError(
                f"cannot upload {values.dtype} {values.shape} into {dtype} {tuple(out.shape)}"
            )
        self.forbid_capture()
        self.scratch_holds = None
        if values.size:
            self.device.upload(out, values)

    def download(self, x: Tensor) -> Callable[[], HostArray]:
        self.forbid_capture()
        return self.device.download(x)

    def spare_device_bytes(self, utilization: float) -> int | None:
        return self.device.spare_bytes(utilization)

    def batch(self, max_sequences: int, max_rows: int) -> TritonBatch:
        batch = TritonBatch(self.device, max_sequences, max_rows)
        self._batches.add(batch)
        return batch

    def record(self, body: Callable[[], None]) -> Callable[[], None]:
        """Returns a replay of `body`, with one graph for each combination of its rows' buckets.

        The first step of a combination runs eagerly, which compiles and loads its kernels, and is
        then captured, which runs nothing. So each call takes effect exactly once.
        """
        if not self._use_graphs:
            return body
        graphs: dict[Hashable, Callable[[], None]] = {}
        used_rows: list[TritonRows] = []

        def run_traced(trace: _Trace) -> None:
            self._trace = trace
            try:
                body()
            finally:
                self._trace = self.scratch_holds = None

        def run() -> None:
            self.scratch_holds = None
            if replay := graphs.get(tuple(rows.graph_key for rows in used_rows)):
                replay()
                return
            run_traced(trace := _Trace(used_rows))
            if trace.capturable and trace.num_launches:
                key = tuple(rows.graph_key for rows in used_rows)
                graphs[key] = self.device.capture(lambda: run_traced(trace))

        return run

    def launch_every_bucket(self, program: Callable[[], None]) -> None:
        """Runs `program` once for each bucket, on empty batches, so that it writes nothing."""
        batches = list(self._batches)
        for bucket in buckets(max((batch.rows.capacity for batch in batches), default=0)):
            for batch in batches:
                batch.set_empty(launched_as=bucket)
            program()
        for batch in batches:
            batch.set_empty(launched_as=0)

    @property
    def in_recording(self) -> bool:
        return self._trace is not None

    def forbid_capture(self) -> None:
        if self._trace is not None:
            self._trace.capturable = False

    def extent(self, rows: AnyRows, out: Tensor) -> Extent:
        """Returns the rows to launch for. Every op calls this, so a recording sees its batches."""
        if rows is None:
            return Extent(self._all_rows, len(out))
        if self._trace is not None and rows not in self._trace.rows:
            self._trace.rows.append(rows)
        return Extent(rows.count_on_device, min(rows.bucket, len(out)))

    def launch(self, kernel: Kernel, grid: Sequence[int], *args: Any, **options: Any) -> None:
        if 0 in grid:
            return
        self.scratch_holds = None
        if self._trace is not None:
            self._trace.num_launches += 1
        if self.notes is not None:
            self.notes.launched(kernel, options)
        # Which multiplies and adds the compiler would fuse differs from one variant to the next.
        self.device.launch(kernel, grid, args, {**options, "enable_fp_fusion": False})

    def table(self, *columns: HostArray) -> Tensor:
        """Uploads the columns as one int32 table, in which float32 values keep their bits."""
        words = [x.view(np.int32) if x.dtype == np.float32 else x.astype(np.int32) for x in columns]
        values = np.column_stack(words)
        table = self.empty(values.shape, torch.int32)
        self.upload(table, values)
        return table

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=self.device.place)

    def borrow(self, shape: tuple[int, ...], dtype: torch.dtype, offset: int = 0) -> Tensor:
        """Returns a view of the scratch memory, which the next op may overwrite."""
        size = math.prod(shape) * dtype.itemsize
        return self.scratch[offset : offset + size].view(dtype).view(shape)


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def power_of_two(n: int) -> int:
    """Returns the least power of two that is at least `n`."""
    return 1 << max(n - 1, 0).bit_length()
