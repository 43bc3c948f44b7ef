"""What this machine is, and the limits of its memory and multipliers."""

import contextlib
import os
import re
from pathlib import Path
from typing import NamedTuple

import psutil

from samebit.kernels.cpu.backend import CpuBackend
from tests.processes import idle_share, wait_until


def cpu_name():
    """Virtual machines hide the product's name, but not its family and model."""
    text = Path("/proc/cpuinfo").read_text()
    found = (
        re.search(rf"^{key}\s*: (.*)", text, re.M) for key in ("model name", "cpu family", "model")
    )
    name, family, model = (match[1] if match else "unknown" for match in found)
    return f"{name} (family {family}, model {model})"


def has_bfloat16():
    return bool(re.search(r"\b(avx512_bf16|amx_bf16|bf16)\b", Path("/proc/cpuinfo").read_text()))


def count_cores():
    return len(_one_cpu_of_each_core())


def choose_cpus(count):
    """Logical CPUs on as many different cores as there are."""
    first = _one_cpu_of_each_core()
    return [*first, *sorted(os.sched_getaffinity(0) - set(first))][:count]


def _one_cpu_of_each_core():
    cores = {}
    for cpu in sorted(os.sched_getaffinity(0)):
        siblings = Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")
        cores.setdefault(siblings.read_text() if siblings.exists() else cpu, cpu)
    return list(cores.values())


def _own_seconds():
    total = 0.0
    for process in (psutil.Process(), *psutil.Process().children(recursive=True)):
        with contextlib.suppress(psutil.NoSuchProcess):
            total += sum(process.cpu_times()[:4])  # with the children that have ended
    return total


def others_seconds():
    """CPU time that other programs and the hypervisor have used on our CPUs."""
    times = psutil.cpu_times(percpu=True)
    ours = (times[cpu] for cpu in os.sched_getaffinity(0))
    return (
        sum(spent.user + spent.nice + spent.system + spent.steal for spent in ours) - _own_seconds()
    )


def wait_until_idle():
    """Thread pools spin for a while after their work, and would slow the next contestant."""
    processes = psutil.Process().children(recursive=True)
    wait_until(lambda: idle_share(processes, 0.1) < 0.05, timeout=10)


class Limits(NamedTuple):
    """What the hardware can do in a second."""

    bytes: float
    flop: float
    integer_ops: float

    def __str__(self):
        return (
            f"Memory reads at {self.bytes / 1e9:.1f} GB/s. The multiply peak is "
            f"{self.flop / 1e9:,.0f} GFLOP/s, "
            f"and the integer peak {self.integer_ops / 1e9:,.0f} GOP/s.\n"
        )


def measure_limits(threads):
    """A limit is the best of several tries, as noise can only lower it."""
    with contextlib.closing(CpuBackend("bfloat16", num_threads=threads)) as cpu:
        probes = cpu.measure_bandwidth, cpu.measure_multiply_peak, cpu.measure_integer_peak
        return Limits(*(max(probe() for _ in range(3)) for probe in probes))
