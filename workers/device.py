"""Chooses the device, and opens its backend. Each backend is imported only when it is used."""

from pathlib import Path
from typing import Literal

from samebit.kernels.dtypes import FloatType
from samebit.kernels.interface import Backend, Communicator
from samebit.workers.protocol import CheckpointError, Placement, WorkerConfig

Device = Literal["cpu", "cuda", "interpreter"]

# NVIDIA's driver shows as one of these: on Linux, in a container, or under WSL.
_DRIVER_FILES = ("/proc/driver/nvidia/version", "/dev/nvidiactl", "/dev/dxg")


def count_gpus() -> int:
    """Asks torch only if there is a driver, as importing it costs a second and 200 MiB."""
    if not any(Path(name).exists() for name in _DRIVER_FILES):
        return 0
    import torch

    return torch.cuda.device_count()


def resolve_device(device: Literal["auto"] | Device) -> Device:
    if device == "auto":
        return "cuda" if count_gpus() else "cpu"
    if device == "cuda" and not count_gpus():
        raise CheckpointError(
            "device is 'cuda', but no GPU is visible; check the driver, CUDA_VISIBLE_DEVICES and "
            "that torch is a CUDA build, or use device='cpu'"
        )
    return device


def open_backend(
    device: Device,
    dtype: FloatType,
    config: WorkerConfig,
    placement: Placement,
    num_threads: int,
    communicator: Communicator | None,
) -> Backend:
    if device == "cpu":
        from samebit.kernels.cpu.backend import CpuBackend

        try:
            return CpuBackend(
                dtype, num_threads=num_threads, isa=config.cpu_isa, communicator=communicator
            )
        except ValueError as error:  # an instruction set that this CPU lacks
            raise CheckpointError(str(error)) from None
    from samebit.kernels.triton.backend import TritonBackend

    return TritonBackend(
        dtype,
        gpu_index=placement.gpu_index if device == "cuda" else None,
        use_graphs=not config.enforce_eager,
        communicator=communicator,
    )
