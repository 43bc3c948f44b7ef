"""Tunes the server's heap: Python's garbage collector, and how glibc gives freed memory back.

glibc keeps what a thread has freed for that thread, so each thread would hold its own peak, and no
budget would count that. Other C libraries lack these calls, and are left alone.
"""

import ctypes
import gc
from collections.abc import Iterator
from contextlib import contextmanager

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_KEPT_BYTES = 4 << 20
# A step's objects come and go without a collection. Full ones are about as frequent as by default.
_GC_THRESHOLDS = 10_000, 2, 2


@contextmanager
def short_collections() -> Iterator[None]:
    """Sets Python's garbage collector as a server needs it."""
    thresholds = gc.get_threshold()
    gc.freeze()  # or each full collection would walk all modules, and stall every stream
    gc.set_threshold(*_GC_THRESHOLDS)
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)
        gc.unfreeze()


def keep_little() -> None:
    """Fixes two thresholds for the whole process, which would grow to 64 and 32 MiB."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_TRIM_THRESHOLD, _KEPT_BYTES)
        mallopt(_M_MMAP_THRESHOLD, _KEPT_BYTES)


def trim() -> None:
    """Returns the free pages that lie between blocks in use."""
    if malloc_trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        malloc_trim(0)
