"""What the ops need of the place where they run, and that place without a GPU."""

import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import numpy as np
import torch
import triton

from samebit.kernels.dtypes import HostArray
from samebit.kernels.triton.language import INTERPRETED, Kernel


class Device(Protocol):
    place: torch.device
    name: str
    capability: int  # 80 for sm_80; chooses the tile tables
    num_processors: int  # streaming multiprocessors; chooses among the tiles
    scratch_bytes: int  # for partial sums and gathers; no result depends on it

    def launch(
        self, kernel: Kernel, grid: Sequence[int], args: Sequence[Any], options: Mapping[str, Any]
    ) -> None: ...

    def upload(self, out: torch.Tensor, values: HostArray) -> None: ...

    def download(self, x: torch.Tensor) -> Callable[[], HostArray]: ...

    def capture(self, body: Callable[[], None]) -> Callable[[], None]:
        """Note the launches of `body` without running them, and return a way to run them."""

    def spare_bytes(self, utilization: float) -> int | None: ...

    def close(self) -> None: ...


def as_array(x: torch.Tensor) -> HostArray:
    """A NumPy view of a tensor in host memory."""
    return (x.view(torch.uint16) if x.dtype == torch.bfloat16 else x).numpy()


class Interpreter:
    """Runs the kernels' source on NumPy: their indexing and masks, but not a GPU's rounding."""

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
        self.num_processors = 1
        self.scratch_bytes = scratch_bytes
        self._captured: list[Callable[[], None]] | None = None

    def launch(
        self, kernel: Kernel, grid: Sequence[int], args: Sequence[Any], options: Mapping[str, Any]
    ) -> None:
        for x in args:
            if isinstance(x, torch.Tensor) and x.shape[-1] > 1 and x.stride(-1) != 1:
                raise ValueError(f"{kernel.__name__} needs buffers whose columns are adjacent")

        def run() -> None:
            # Kernels compute on lanes that they then discard, where NumPy would warn.
            with self._lock, np.errstate(all="ignore"):
                kernel[tuple(grid)](*args, **options)

        if self._captured is None:
            run()
        else:
            self._captured.append(run)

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
