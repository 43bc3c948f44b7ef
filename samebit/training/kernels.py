"""Wraps a backend so that its ops read and write torch tensors in place."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from samebit.kernels.dtypes import FloatType
from samebit.kernels.interface import GpuFamily, Matrix
from samebit.workers.device import open_backend
from samebit.workers.protocol import Placement, WorkerConfig


class Kernels:
    """The backend for one forward pass. It keeps no weight, so it cannot miss a change to one."""

    def __init__(
        self, device: torch.device, dtype: FloatType, emulate: GpuFamily | None = None
    ) -> None:
        if device.type not in ("cpu", "cuda"):
            raise ValueError(f"Samebit's kernels run on cpu and cuda, not on {device}; move there")
        if emulate and device.type != "cpu":
            raise ValueError(f"emulate runs on the CPU, but the weights are on {device}")
        self.device = device
        self.dtype: torch.dtype = getattr(torch, dtype)
        self.backend = open_backend(
            "cuda" if device.type == "cuda" else "cpu",
            dtype,
            WorkerConfig(model="", emulate=emulate, enforce_eager=True),
            Placement(gpu_index=device.index or 0),
            torch.get_num_threads(),
            communicator=None,
        )
        self._takes_tensors = isinstance(self.backend.zeros((1,), "int32"), Tensor)
        self._matrices: dict[torch.Size, Matrix] = {}

    def empty(self, rows: int, width: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.empty((rows, width), dtype=dtype, device=self.device)

    def buffer(self, x: Tensor | None) -> Any:
        """Returns `x` as a buffer: its own memory if its columns are adjacent, or else a copy."""
        if x is None:
            return None
        x = x.detach()
        if x.stride(-1) != 1:
            x = x.contiguous()
        if self._takes_tensors:
            return x
        return (x.view(torch.uint16) if x.dtype == torch.bfloat16 else x).numpy()

    def tensor(self, values: np.typing.ArrayLike) -> Tensor:
        return torch.as_tensor(values, device=self.device)

    def matrix(self, weight: Tensor) -> Matrix:
        """Returns `weight` in the backend's layout. The next weight of its shape overwrites it."""
        if weight.shape not in self._matrices:
            self._matrices[weight.shape] = self.backend.matrix(weight.shape[0], weight.shape[1])
        self.backend.write_matrix(self._matrices[weight.shape], 0, self.buffer(weight))
        return self._matrices[weight.shape]
