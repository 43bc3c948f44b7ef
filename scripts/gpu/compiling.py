"""Compile what the backend launches, with no GPU, and read what came out.

The backend runs on tensors that have shapes and offsets but no memory. Each of its launches goes
through Triton's own specialisation and compiler, so these are the binaries that a GPU would get.
"""

import re
import subprocess
import tempfile
from collections import defaultdict
from dataclasses import dataclass

import torch
import triton
from triton.backends.compiler import GPUTarget

from samebit.kernels.triton.backend import TritonBackend
from samebit.kernels.triton.gpu import Gpu
from scripts.gpu.variants import launch_all, launch_sample

# The most that one program may ask for. sm_80's kernels also serve sm_86 and sm_89, whose limit
# this is: an A100 allows 163 KiB.
SHARED_BYTES = {80: 99 * 1024, 90: 227 * 1024}


@dataclass(frozen=True)
class Binary:
    kernel: str
    label: str  # of the first launch that needed it
    registers: int
    spilled_bytes: int
    shared_bytes: int
    mma: frozenset[str]
    depth: int | None  # a matmul's K tile
    has_atomics: bool


class Compiler:
    """A device that compiles each launch and runs nothing. To Triton it is also the driver."""

    place = torch.device("meta")
    scratch_bytes = Gpu.scratch_bytes

    def __init__(self, capability):
        self.capability = capability
        self.name = f"sm_{capability}"
        self.label = ""
        self.binaries = {}
        self.by_label = defaultdict(set)

    def launch(self, kernel, grid, args, options):
        triton.runtime.driver.set_active(self)
        compiled = kernel.warmup(*args, grid=grid, **options)
        if compiled.hash not in self.binaries:
            self.binaries[compiled.hash] = _read(compiled, self.label, options)
        self.by_label[self.label, compiled.name].add(compiled.hash)

    def upload(self, out, values):
        """No launch depends on what a buffer holds."""

    def get_current_target(self):
        return GPUTarget("cuda", self.capability, 32)

    def get_current_device(self):
        return self.name  # Triton keeps one cache for each of these

    def get_current_stream(self, device):
        return 0


def _read(compiled, label, options):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(compiled.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
        usage = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    registers, stack = re.search(r"REG:(\d+) STACK:(\d+)", usage).groups()
    ptx = compiled.asm["ptx"]
    if compiled.name == "_matmul":
        label += f", {options['ROWS']}x{options['COLUMNS']}"
    return Binary(
        kernel=compiled.name,
        label=label,
        registers=int(registers),
        spilled_bytes=int(stack),
        shared_bytes=compiled.metadata.shared,
        mma=frozenset(re.findall(r"\b(?:wgmma\.mma_async|mma\.sync)\.[\w.]+", ptx)),
        depth=options.get("DEPTH"),
        has_atomics=bool(re.search(r"\b(?:atom|red)\.", ptx)),
    )


def compile_kernels(capability, dtype, sample=False):
    """Return a table of the binaries, and what is wrong with them."""
    device = Compiler(capability)
    backend = TritonBackend(dtype, gpu_index=None, device=device)
    for label, launch in (launch_sample if sample else launch_all)(backend):
        device.label = label
        launch()
    title = f"sm_{capability}, {dtype}"
    lines = [
        f"{title}, Triton {triton.__version__}: {len(device.binaries)} variants",
        f"  {'kernel':19}{'first used by':40}{'registers':>10}{'spills':>7}{'shared':>8}  MMA",
        *map(_line, device.binaries.values()),
    ]
    return "\n".join(lines), [f"{title}: {fault}" for fault in find_faults(device, dtype)]


def _line(binary):
    shapes = " ".join(sorted(re.search(r"m\d+n\d+k\d+", name).group() for name in binary.mma))
    sizes = f"{binary.registers:10}{binary.spilled_bytes:7}{binary.shared_bytes:8}"
    return f"  {binary.kernel:19}{binary.label:40}{sizes}  {shapes}".rstrip()


def find_faults(device, dtype):
    binaries = device.binaries.values()
    for binary in binaries:
        name = f"{binary.kernel} for {binary.label}"
        if binary.spilled_bytes:
            yield f"{name} spills {binary.spilled_bytes} bytes"
        if binary.shared_bytes > SHARED_BYTES[device.capability]:
            yield f"{name} needs {binary.shared_bytes} bytes of shared memory"
        if binary.has_atomics:
            yield f"{name} uses atomics"
        if dtype == "float32" and binary.mma:
            yield f"{name} rounds float32 for tensor cores"
    matmuls = {(binary.mma, binary.depth) for binary in binaries if binary.kernel == "_matmul"}
    if len(matmuls) > 1 or any(len(mma) != (dtype != "float32") for mma, _ in matmuls):
        yield f"the matmuls do not share one MMA instruction and one K tile: {matmuls}"
    # Only a matmul's binary may follow the number of rows or ranks.
    for (label, kernel), hashes in device.by_label.items():
        if len(hashes) > 1 and kernel in ("_attend", "_norm", "_store_kv", "_sum_parts", "_score"):
            yield f"{kernel} has {len(hashes)} binaries for {label}"
