"""What Linux's /proc says that a thread is doing. Elsewhere every thread seems to be at work."""

import os
from pathlib import Path
from typing import NamedTuple


class Activity(NamedTuple):
    cpu_seconds: float
    is_active: bool  # running, or waiting for a core or a page on an overloaded machine


UNKNOWN = Activity(0.0, True)


def read_stat(path: Path) -> list[bytes]:
    """Returns the fields that follow a process's name, from its state on. Raises OSError."""
    return path.read_bytes().rpartition(b")")[2].split()


def read_activity(thread_id: int) -> Activity:
    """Reads a thread of any process. A process's id is that of its main thread."""
    try:
        fields = read_stat(Path(f"/proc/{thread_id}/task/{thread_id}/stat"))
        ticks = int(fields[11]) + int(fields[12])
    except (OSError, IndexError):
        return UNKNOWN
    return Activity(ticks / os.sysconf("SC_CLK_TCK"), fields[0] in (b"R", b"D"))
