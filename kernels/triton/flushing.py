"""Makes a kernel's float32 instructions flush denormals, as the CPU's do.

Triton has no option for that, so its hook into the compiler's stages marks each one in the PTX.
The mark costs no time. Tensor cores and conversions are left alone.
"""

import re
import threading
from functools import partial
from typing import Any

import triton

_ARITHMETIC = re.compile(
    r"(?<![.\w])((?:add|sub|mul|fma|div|rcp|sqrt|min|max|setp?)(?:\.(?!NaN|ftz)\w+)*?)"
    r"((?:\.NaN)?(?:\.xorsign)?(?:\.abs)?(?:\.[us]32)?\.f32(?:x2)?)\s"
)


def flush_denormals(ptx: str) -> str:
    return _ARITHMETIC.sub(r"\1.ftz\2 ", ptx)


class FlushingKernel(triton.JITFunction):  # type: ignore[misc]
    def run(self, *args: Any, **options: Any) -> Any:
        knobs = triton.knobs.runtime
        hosts_hook = knobs.add_stages_inspection_hook
        knobs.add_stages_inspection_hook = partial(_add_stage, threading.get_ident())
        try:
            return super().run(*args, **options)
        finally:
            knobs.add_stages_inspection_hook = hosts_hook


def _add_stage(thread: int, backend: Any = None, stages: Any = None, *_: Any) -> tuple[str, str]:
    """Adds the flush to this thread's compilation, and returns its part of the cache's key."""
    if threading.get_ident() != thread:
        return "", "0"
    if stages:
        make_ptx = stages["ptx"]
        stages["ptx"] = lambda *args: flush_denormals(make_ptx(*args))
    return "flush denormals", "1"
