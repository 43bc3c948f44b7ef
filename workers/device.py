"""Chooses the device, and opens its backend. Each backend is imported only when it is used."""

import logging
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Literal, cast

from samebit.kernels.dtypes import FloatType
from samebit.kernels.interface import Backend, Communicator, GpuFamily
from samebit.workers.protocol import CheckpointError, Placement, WorkerConfig

if TYPE_CHECKING:
    from samebit.kernels.triton.backend import TritonBackend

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
    if device not in ("auto", "cuda"):
        return device
    if not count_gpus():
        if device == "auto":
            return "cpu"
        raise CheckpointError(
            "device is 'cuda', but no GPU is visible; check the driver, CUDA_VISIBLE_DEVICES and "
            "that torch is a CUDA build, or use device='cpu'"
        )
    if obstacle := _obstacle():
        if device == "cuda":
            raise CheckpointError(f"device is 'cuda', but {obstacle}; use device='cpu'")
        logging.getLogger("samebit").warning("using the CPU, because %s", obstacle)
        return "cpu"
    return "cuda"


def gpu_family() -> GpuFamily | None:
    """Returns the family of the GPU that `device="auto"` would take, if there is one."""
    if not count_gpus() or _obstacle():
        return None
    import torch

    from samebit.kernels.triton.device import family_of

    major, minor = torch.cuda.get_device_capability(0)
    return family_of(10 * major + minor)


def _obstacle() -> str | None:
    """Returns why the kernels cannot run on the first visible GPU."""
    import torch

    if not torch.cuda.is_available():
        return f"the driver cannot run torch's CUDA {torch.version.cuda}; it may be too old"
    if torch.version.hip or torch.cuda.get_device_capability(0) < (8, 0):
        return f"{torch.cuda.get_device_name(0)} is no NVIDIA GPU of compute capability 8.0 or more"
    return None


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
                dtype,
                num_threads=num_threads,
                isa=config.cpu_isa,
                arithmetic=config.emulate or "cpu",
                communicator=communicator,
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


def warm_up(device: Device, backend: Backend, program: Callable[[], None]) -> None:
    """Prepares and checks a GPU before the first step. Other devices need nothing."""
    if device == "cuda":
        cast("TritonBackend", backend).warm_up(program)


def warm_up_unchecked(device: Device, backend: Backend, program: Callable[[], None]) -> None:
    """Prepares a GPU for a draft. A check of its ops could change the fingerprint."""
    if device == "cuda":
        cast("TritonBackend", backend).launch_every_bucket(program)


def report_own_arithmetic(backend: Backend) -> None:
    if ops := getattr(backend, "inexact_ops", None):
        logging.getLogger("samebit").warning(
            "this GPU rounds otherwise than the definition in: %s. Its results are repeatable, but "
            "they have a fingerprint of their own, and a CPU cannot verify them",
            "; ".join(sorted(ops)),
        )
