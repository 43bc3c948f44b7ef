"""Compile what the backend launches, with no GPU, and read what came out.

The backend runs on tensors that have shapes and offsets but no memory. Each of its launches goes
through Triton's own specialisation and compiler, so these are the binaries that a GPU would get.
"""

import os
import re
import subprocess
import tempfile
from dataclasses import dataclass

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import make_backend

from samebit.kernels.triton.backend import TritonBackend
from samebit.kernels.triton.gpu import Gpu
from scripts.gpu import layer_variants, variants

# The most shared memory that one program may ask for, on each architecture that is checked.
SHARED_BYTES = {80: 163 << 10, 89: 99 << 10, 90: 227 << 10, 100: 227 << 10, 120: 99 << 10}
PARTS = {
    "sample": variants.launch_sample,
    "dense": variants.launch_dense,
    "experts": layer_variants.launch_experts,
    "attention": layer_variants.launch_attention,
    "int8": layer_variants.launch_int8_cache,
    "adapters": layer_variants.launch_adapters,
    "recurrent": layer_variants.launch_recurrent,
}
MOST_SECONDS = 20  # of processor time, to compile one kernel


@dataclass(frozen=True)
class Binary:
    kernel: str
    label: str  # of the first launch that needed it
    registers: int
    spilled_bytes: int
    shared_bytes: int
    mma: frozenset[str]
    has_atomics: bool
    unasked_fmas: int
    inexact: frozenset[str]  # instructions that estimate, or that keep denormals
    seconds: float


class Compiler:
    """A device that compiles each launch and runs nothing. To Triton it is also the driver."""

    place = torch.device("meta")
    identity = None
    num_processors = 132
    scratch_bytes = Gpu.scratch_bytes

    def __init__(self, capability):
        self.capability = capability
        self.name = f"sm_{capability}"
        self.label = ""
        self.binaries = {}

    def launch(self, kernel, grid, args, options):
        triton.runtime.driver.set_active(self)
        started = sum(os.times()[:4])
        compiled = kernel.warmup(*args, grid=grid, **options)
        if compiled.hash not in self.binaries:
            self.binaries[compiled.hash] = _read(
                compiled, self.label, sum(os.times()[:4]) - started
            )

    def upload(self, out, values):
        """No launch depends on what a buffer holds."""

    def get_current_target(self):
        return GPUTarget("cuda", self.capability, 32)

    def get_current_device(self):
        return self.name  # Triton keeps one cache for each of these

    def get_current_stream(self, device):
        return 0


def _read(compiled, label, seconds):
    usage = dump(compiled.asm["cubin"], "--dump-resource-usage")
    registers, stack = re.search(r"REG:(\d+) STACK:(\d+)", usage).groups()
    ptx = compiled.asm["ptx"]
    return Binary(
        kernel=compiled.name,
        label=label,
        registers=int(registers),
        spilled_bytes=int(stack),
        shared_bytes=compiled.metadata.shared,
        mma=frozenset(re.findall(r"\b(?:wgmma\.mma_async|mma\.sync|tcgen05\.mma)\.[\w.]+", ptx)),
        has_atomics=bool(re.search(r"\b(?:atom|red)\.", ptx)),
        unasked_fmas=count_unasked_fmas(compiled),
        inexact=inexact_instructions(ptx),
        seconds=seconds,
    )


def inexact_instructions(ptx):
    estimates = r"\b\w+\.(?:approx|full)\.[\w.]+|\b[\w.]+\.tf32\b"
    unflushed = r"(?<![.\w])(?:add|sub|mul|fma|mad|div|rcp|sqrt)(?:\.r\w)?\.f32"
    return frozenset(re.findall(f"{estimates}|{unflushed}", ptx))


def count_unasked_fmas(compiled):
    """Assemble the PTX again with its own FMAs marked, and count the others in the machine code.

    The mark is another rounding mode. Divisions and roots expand to FMAs, so they become estimates.
    """
    ptx = re.sub(r"\bfma\.rn\.", "fma.rz.", compiled.asm["ptx"])
    ptx = re.sub(r"\b(div|sqrt|rcp)\.(?:rn|full)(\.ftz)?\.f32", r"\1.approx\2.f32", ptx)
    target = compiled.metadata.target
    compiler = make_backend(target)
    options = compiler.parse_options({"enable_fp_fusion": compiled.metadata.enable_fp_fusion})
    cubin = compiler.make_cubin(ptx, {}, options, target.arch)
    return sum(".RZ" not in fma for fma in re.findall(r"\bFFMA\S*", dump(cubin, "--dump-sass")))


def dump(cubin, option):
    tools = triton.knobs.nvidia
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        command = [tools.cuobjdump.path, option, file.name]
        environment = os.environ | {"NVDISASM_PATH": os.path.dirname(tools.nvdisasm.path)}
        done = subprocess.run(command, check=True, capture_output=True, text=True, env=environment)
    return done.stdout


def compile_kernels(capability, dtype, part):
    device = Compiler(capability)
    backend = TritonBackend(dtype, gpu_index=None, device=device)
    for device.label, launch in PARTS[part](backend):
        launch()
    return judge(device, dtype)


def judge(device, dtype):
    """Returns a table of the device's binaries, or raises with what is wrong with them."""
    lines = [
        f"{device.name}, {dtype}, Triton {triton.__version__}: {len(device.binaries)} variants",
        f"  {'kernel':19}{'first used by':40} registers spills  shared seconds  MMA",
        *map(_line, device.binaries.values()),
    ]
    faults = list(find_faults(device))
    assert not faults, "\n".join(lines + faults)
    return "\n".join(lines)


def _line(binary):
    shapes = " ".join(sorted(re.search(r"m\d+n\d+k\d+|tcgen05", x).group() for x in binary.mma))
    sizes = (
        f"{binary.registers:10}{binary.spilled_bytes:7}{binary.shared_bytes:8}{binary.seconds:8.1f}"
    )
    return f"  {binary.kernel:19}{binary.label:40}{sizes}  {shapes}".rstrip()


def find_faults(device):
    for binary in device.binaries.values():
        name = f"{binary.kernel} for {binary.label}"
        if binary.spilled_bytes:
            yield f"{name} spills {binary.spilled_bytes} bytes"
        if binary.shared_bytes > SHARED_BYTES[device.capability]:
            yield f"{name} needs {binary.shared_bytes} bytes of shared memory"
        if binary.has_atomics:
            yield f"{name} uses atomics"
        if binary.unasked_fmas:
            yield f"{name} has {binary.unasked_fmas} fused multiply-adds that it did not ask for"
        if binary.inexact:
            yield f"{name} has inexact instructions: {', '.join(sorted(binary.inexact))}"
        if binary.seconds > MOST_SECONDS:
            yield f"{name} takes {binary.seconds:.0f} seconds to compile"
