"""What this machine is, and the limits of its memory and multipliers."""

import os
import re
from pathlib import Path

import psutil

from samebit.kernels.cpu.backend import CpuBackend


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


def busy_seconds():
    """CPU time that anything has used on our CPUs since boot, the hypervisor included."""
    times = psutil.cpu_times(percpu=True)
    ours = (times[cpu] for cpu in os.sched_getaffinity(0))
    return sum(spent.user + spent.nice + spent.system + spent.steal for spent in ours)


def measure(threads):
    """A limit is the best of several tries, as noise can only lower it."""
    backend = CpuBackend("bfloat16", num_threads=threads)
    facts = {
        "cpu": cpu_name(),
        "isa": backend.cpu_isa,
        "threads": threads,
        "bytes_per_second": max(backend.measure_bandwidth() for _ in range(3)),
        "flop_per_second": max(backend.measure_multiply_peak() for _ in range(3)),
    }
    backend.close()
    return facts
