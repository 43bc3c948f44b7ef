"""The device that needs no GPU: Triton's interpreter, given a GPU's rounding."""

import threading
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any
from unittest import mock

import numpy as np
import torch
import triton
import triton.language as tl
from triton.runtime.interpreter import TensorHandle, interpreter_builder

from samebit.kernels.dtypes import HostArray, convert
from samebit.kernels.reference.tensor_cores import TENSOR_CORES, TensorCores
from samebit.kernels.triton.device import as_array, family_of
from samebit.kernels.triton.language import INTERPRETED, Kernel


class Interpreter:
    """Runs the kernels' source on NumPy, with the bits that a GPU of that capability gives."""

    identity: Hashable = None
    # The interpreter keeps the running program's id, and its patches to Triton, in globals.
    _lock = threading.Lock()

    def __init__(self, capability: int = 90, scratch_bytes: int = 1 << 20) -> None:
        if not INTERPRETED:
            raise RuntimeError(
                "the interpreter device needs TRITON_INTERPRET=1 in the environment before triton "
                "is first imported; set it when starting Python"
            )
        self.place = torch.device("cpu")
        self.name = f"interpreter sm_{capability} triton {triton.__version__}"
        self.capability = capability
        self.cores = TENSOR_CORES[family_of(capability)]
        self.num_processors = 1
        self.scratch_bytes = scratch_bytes
        self._captured: list[Callable[[], None]] | None = None

    def launch(
        self, kernel: Kernel, grid: Sequence[int], args: Sequence[Any], options: Mapping[str, Any]
    ) -> None:
        for x in args:
            if isinstance(x, torch.Tensor) and x.shape[-1] > 1 and x.stride(-1) != 1:
                raise ValueError(f"{kernel.__name__} needs buffers whose columns are adjacent")

        args = [_as_float32(x) if isinstance(x, float) else x for x in args]

        def run() -> None:
            # Kernels compute on lanes that they then discard, where NumPy would warn.
            with (
                self._lock,
                np.errstate(all="ignore"),
                _flushing(True),
                mock.patch.object(interpreter_builder, "create_dot", self._dot),
            ):
                kernel[tuple(grid)](*args, **options)

        if self._captured is None:
            run()
        else:
            self._captured.append(run)

    def _dot(self, a: Any, b: Any, sums: Any, *_: Any) -> Any:
        if a.data.dtype.kind == "i":
            return TensorHandle(sums.data + a.data.astype(np.int32) @ b.data, sums.dtype)
        if a.data.dtype == np.float32:
            for k in range(a.data.shape[-1]):
                factors = (a.data[..., k : k + 1], b.data[..., k : k + 1, :])
                sums = interpreter_builder.create_fma(
                    *(TensorHandle(x, a.dtype) for x in factors), sums
                )
            return sums
        total = np.empty_like(sums.data)
        with _flushing(False):
            for i in np.ndindex(total.shape[:-2]):
                total[i] = _tensor_core_dot(self.cores, a.data[i], b.data[i].T, sums.data[i])
        return TensorHandle(total, sums.dtype)

    def upload(self, out: torch.Tensor, values: HostArray) -> None:
        as_array(out)[...] = values

    def download(self, x: torch.Tensor) -> Callable[[], HostArray]:
        values = as_array(x).copy()
        return lambda: values

    def capture(self, body: Callable[[], None]) -> Callable[[], None]:
        """Freezes grids and arguments as a CUDA graph does, so the same mistakes show."""
        captured = self._captured = []
        try:
            body()
        finally:
            self._captured = None

        def replay() -> None:
            for work in captured:
                work()

        return replay

    def spare_bytes(self, utilization: float) -> int | None:
        return None

    def close(self) -> None:
        """Nothing is held but tensors."""


def _as_float32(x: float) -> tl.tensor:
    """A GPU gets a float argument as float32. The interpreter would compute on it in float64."""
    return tl.tensor(TensorHandle(np.array([x], np.float32), tl.float32), tl.float32)


@contextmanager
def _flushing(flush: bool) -> Iterator[None]:
    """Sets this thread's handling of denormals, which NumPy's arithmetic follows."""
    torch.set_flush_denormal(flush)
    try:
        yield
    finally:
        torch.set_flush_denormal(not flush)


def _tensor_core_dot(cores: TensorCores, a: HostArray, b: HostArray, sums: HostArray) -> HostArray:
    """Returns `sums + a @ b.T`. Most of a small model's tile is zeros, which are skipped."""
    wide_a, wide_b = convert(a, "float32"), convert(b, "float32")
    if not (np.isfinite(wide_a).all() and np.isfinite(wide_b).all()):
        return cores.dot(a, b, sums)
    sums = sums + np.float32(0)
    rows, columns, depths = (
        np.flatnonzero(x) for x in (wide_a.any(1), wide_b.any(1), wide_a.any(0))
    )
    if len(rows) and len(columns):
        live, depth = np.ix_(rows, columns), depths[-1] + 1
        sums[live] = cores.dot(a[rows, :depth], b[columns, :depth], sums[live])
    return sums
