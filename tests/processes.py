"""An engine's processes, found from the outside as an operator would."""

import contextlib
import re
import time
from pathlib import Path

import psutil


def _running(module, host):
    found = []
    for process in psutil.Process(host).children(recursive=True):
        with contextlib.suppress(psutil.Error):
            if module in process.cmdline():
                found.append(process)
    return found


def cores(host=None):
    # For a moment, a rank that is being started still has its parent's command line.
    found = _running("samebit.engine_core", host)
    with contextlib.suppress(psutil.Error):
        return [core for core in found if core.ppid() == psutil.Process(host).pid]
    return []


def ranks(host=None):
    return _running("samebit.executor", host)


def engine_processes(host=None):
    return cores(host) + ranks(host)


def has_ended(process):
    """An orphan that has ended stays a zombie until the system's first process reaps it."""
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def cpu_seconds(processes):
    """From the scheduler's own count, as psutil's has steps of 10 ms."""
    total = 0
    for process in processes:
        for thread in process.threads():
            path = f"/proc/{process.pid}/task/{thread.id}/schedstat"
            with contextlib.suppress(FileNotFoundError), open(path) as file:
                total += int(file.read().split()[0])
    return total / 1e9


def status_bytes(processes, name):
    """The sum of one line of their status in /proc, such as VmRSS."""
    texts = "".join(Path(f"/proc/{process.pid}/status").read_text() for process in processes)
    return 1024 * sum(map(int, re.findall(rf"{name}:\s*(\d+)", texts)))


def idle_share(processes, seconds):
    """The share of one core that they use together."""
    before, start = cpu_seconds(processes), time.monotonic()
    time.sleep(seconds)
    return (cpu_seconds(processes) - before) / (time.monotonic() - start)


def wait_until(condition, timeout=120):
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still not so after {timeout} s"
        time.sleep(0.01)
    return value
