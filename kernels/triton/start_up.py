"""The start-up check, which compares what the device computes with the reference.

A device that gives the definition's bits passes. One whose values are near them, and which gives a
row the same bits in any batch, may serve under a fingerprint of its own. Any other is refused.
A trial that has passed is remembered in Triton's cache, beside the binaries that it tried.
"""

import hashlib
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from triton.runtime.cache import get_cache_manager

from samebit.kernels.dtypes import NUMPY_TYPES, HostArray, convert
from samebit.kernels.reference.backend import ReferenceBackend
from samebit.kernels.triton.notes import Notes
from samebit.kernels.triton.trials import Results, run_call, run_draws, run_small_graph, seeded_rows

Trial = Callable[[Any], Results]

# The kernels, their launchers, the trials and the reference. A change to any of them voids a pass.
SOURCES = Path(__file__).parents[1]
# A value may be off by this share of the largest, and by one last place of a 16-bit result.
TOLERANCE = 3e-5
LAST_PLACE = {NUMPY_TYPES["bfloat16"]: 2.0**-7, NUMPY_TYPES["float16"]: 2.0**-10}
# These round to the model's type on the way, where a last bit can grow to a last place.
ROUNDING_INSIDE = ("attention", "encoder_attention", "add_low_rank")


class StartUpCheck:
    def __init__(self, reference: ReferenceBackend, identity: Hashable) -> None:
        """Passes are cached by `identity`, the source and the shapes. With None, none is."""
        self._reference, self._identity = reference, identity and (identity, _source_digest())
        self._tried: set[str] = set()
        self.inexact_ops: set[str] = set()

    def check_small_graph(self, backend: Any) -> None:
        self._check(backend, [run_small_graph])

    def check_noted(self, backend: Any, notes: Notes) -> None:
        for shapes, by_launches in notes.calls.items():
            for count in {seeded_rows(call) for call in by_launches.values()}:
                calls = {k: c for k, c in by_launches.items() if seeded_rows(c) == count}
                trials = [partial(run_call, call=call) for call in calls.values()]
                self._check_once(backend, trials, (shapes, tuple(calls)))
        self._check_once(backend, [run_draws], "draws")

    def _check_once(self, backend: Any, trials: Sequence[Trial], description: Hashable) -> None:
        key = hashlib.sha256(repr((self._identity, description)).encode()).hexdigest()
        if key in self._tried:
            return
        self._tried.add(key)
        memory = None if self._identity is None else get_cache_manager(key)
        if not (memory and memory.get_file("passed")) and self._check(backend, trials) and memory:
            memory.put(b"", "passed")

    def _check(self, backend: Any, trials: Sequence[Trial]) -> bool:
        """Runs trials that differ only in tiles. Returns whether all gave the reference's bits."""
        with np.errstate(all="ignore"):
            wanted, found = trials[0](self._reference), [trial(backend) for trial in trials]
        inexact = set()
        for op, expected in wanted.items():
            results = [each[op] for each in found]
            if not all(_is_near(op, x, expected, backend.dtype) for x in results):
                raise _refusal(backend, f"{op} gives wrong values")
            first = results[0][: len(expected)]
            if not all(_has_bits_of(x, first) for x in results):
                raise _refusal(backend, f"{op} gives a row other bits in another batch or place")
            if not _has_bits_of(first, expected):
                inexact.add(op)
        self.inexact_ops |= inexact
        return not inexact


def _source_digest() -> str:
    files = sorted(SOURCES.rglob("*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()


def _refusal(backend: Any, fault: str) -> RuntimeError:
    return RuntimeError(
        f"{backend.device.name} fails the start-up check: {fault}. "
        'Use device="cpu"; scripts/gpu_check.py tells more'
    )


def _has_bits_of(x: HostArray, rows: HostArray) -> bool:
    """Returns whether `x` is exactly `rows`, repeated to fill its shape."""
    return x.tobytes() == np.resize(rows, x.shape).tobytes()


def _is_near(op: str, x: HostArray, rows: HostArray, dtype: str) -> bool:
    if (is_equal := _has_bits_of(x, rows)) or rows.dtype == np.int32:
        return is_equal
    tolerance = TOLERANCE + LAST_PLACE.get(rows.dtype, 0)
    if op.startswith(ROUNDING_INSIDE):
        tolerance += LAST_PLACE.get(NUMPY_TYPES[dtype], 0)  # type: ignore[index]
    expected = np.resize(convert(rows, "float32"), x.shape).astype(np.float64)
    allowed = tolerance * abs(expected).max() + 2.0**-126
    return bool((abs(convert(x, "float32") - expected) <= allowed).all())
