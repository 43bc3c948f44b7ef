"""The interface of a device that runs kernels: a GPU, the interpreter, or a test's stand-in."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, Protocol

import torch

from samebit.kernels.dtypes import HostArray
from samebit.kernels.interface import GpuFamily
from samebit.kernels.triton.language import Kernel


class Device(Protocol):
    place: torch.device
    name: str
    identity: Hashable  # the key that caches a passed start-up check; None caches nothing
    capability: int  # 80 for sm_80; chooses the tile tables
    num_processors: int  # streaming multiprocessors; chooses among the tiles
    scratch_bytes: int  # for partial sums and gathers; no result depends on it

    def launch(
        self, kernel: Kernel, grid: Sequence[int], args: Sequence[Any], options: Mapping[str, Any]
    ) -> None: ...

    def upload(self, out: torch.Tensor, values: HostArray) -> None: ...

    def download(self, x: torch.Tensor) -> Callable[[], HostArray]: ...

    def capture(self, body: Callable[[], None]) -> Callable[[], None]:
        """Records the launches of `body` without running them, and returns their replay."""

    def spare_bytes(self, utilization: float) -> int | None: ...

    def close(self) -> None: ...


def as_array(x: torch.Tensor) -> HostArray:
    """Returns a NumPy view of a tensor in host memory."""
    return (x.view(torch.uint16) if x.dtype == torch.bfloat16 else x).numpy()


def family_of(capability: int) -> GpuFamily:
    """Blackwell's tensor cores round as Hopper's do, and Ada's as Ampere's."""
    return "hopper" if capability >= 90 else "ampere"
