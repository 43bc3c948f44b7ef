"""Makes glibc give freed memory back. Other C libraries lack these calls, and are left alone.

It keeps what a thread has freed for that thread, so each thread would hold its own peak, and no
budget would count that.
"""

import ctypes

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_KEPT_BYTES = 4 << 20


def keep_little() -> None:
    """Fixes two thresholds for the whole process, which would grow to 64 and 32 MiB."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_TRIM_THRESHOLD, _KEPT_BYTES)
        mallopt(_M_MMAP_THRESHOLD, _KEPT_BYTES)


def trim() -> None:
    """Returns the free pages that lie between blocks in use."""
    if malloc_trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        malloc_trim(0)
