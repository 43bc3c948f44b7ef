"""The cores and memory that this process can really use, inside a container too."""

import math
import os
from collections.abc import Iterator
from pathlib import Path

_ROOT = Path("/")


def usable_cores(root: Path = _ROOT) -> int:
    """Returns the affinity mask's cores, held to the CPU quota, as more threads get throttled."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    limits = [cores or 1]
    for group in _control_groups(root, "cpu"):
        match _words(group / "cpu.max") or (
            _words(group / "cpu.cfs_quota_us") + _words(group / "cpu.cfs_period_us")
        ):
            case [quota, period] if quota.isdigit():  # "max" and -1 mean no quota
                limits.append(math.ceil(int(quota) / int(period)))
    return max(1, min(limits))


def available_memory(root: Path = _ROOT) -> int:
    """Returns the bytes that can be taken without swapping or passing a container's limit."""
    host = 1024 * _field(root / "proc/meminfo", "MemAvailable:")
    limits = [host or os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2]
    for group in _control_groups(root, "memory"):
        for limit_file, usage_file, prefix in (
            ("memory.max", "memory.current", ""),
            ("memory.high", "memory.current", ""),
            ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
        ):
            match _words(group / limit_file) + _words(group / usage_file):
                case [limit, usage] if limit.isdigit():
                    # Cached files count as usage, the checkpoint among them, but can be dropped.
                    cached = sum(
                        _field(group / "memory.stat", f"{prefix}{kind}_file")
                        for kind in ("active", "inactive")
                    )
                    limits.append(int(limit) - max(0, int(usage) - cached))
    return max(0, min(limits))


def _control_groups(root: Path, controller: str) -> Iterator[Path]:
    """Yields this process's cgroup and all above it, in version 1 or 2, as each one's limit holds.

    A container may see its own group as the mount's root, and then the deeper ones do not exist.
    """
    for line in _text(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            mount = root / "sys/fs/cgroup" / (controller if controllers else "")
            group = Path(path.lstrip("/"))
            yield from (mount / each for each in (group, *group.parents))


def _text(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""


def _words(path: Path) -> list[str]:
    return _text(path).split()


def _field(path: Path, name: str) -> int:
    words = _words(path)
    return int(words[words.index(name) + 1]) if name in words else 0
