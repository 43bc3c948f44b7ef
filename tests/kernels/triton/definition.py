"""Op cases that hold the Triton backend to the reference's bits."""

from functools import wraps

import numpy as np
import triton.language as tl

from samebit.kernels.dtypes import convert
from samebit.kernels.reference.backend import ReferenceBackend
from samebit.kernels.reference.tensor_cores import TENSOR_CORES
from samebit.kernels.triton.language import dot, kernel
from tests.kernels import op_cases, tensor_core_cases
from tests.kernels.ops import recurrent
from tests.kernels.ops.extremes import extreme_outputs
from tests.kernels.ops.harness import Device, assert_same_bits, bits

# These download what is laid out in each backend's own way.
PRIVATE = [recurrent.a_state_from_within_a_chunk_is_gone_on_from_with_the_same_bits]


class _Recorded:
    """A backend that keeps all that it downloads, with one NaN for whatever is not finite."""

    def __init__(self, backend):
        self._backend, self.downloads = backend, []

    def __getattr__(self, name):
        return getattr(self._backend, name)

    def download(self, x):
        values = plain = self._backend.download(x)()
        if values.dtype != np.int32:
            plain = convert(values, "float32")
            plain = np.where(np.isfinite(plain), plain, np.float32("nan"))
        self.downloads.append(plain.copy())
        return lambda: values


def to_the_bit(case):
    """Returns the case, which now also compares each of its downloads with the reference's."""

    @wraps(case)
    def run(backend, size):
        sides = _Recorded(backend), _Recorded(_reference(backend))
        for side in sides:
            case(side, size)
        for number, pair in enumerate(zip(*(side.downloads for side in sides), strict=True)):
            assert_same_bits(*pair, f"download {number} against the reference's")

    return case if case in PRIVATE else run


def _reference(backend):
    return ReferenceBackend(backend.dtype, arithmetic=backend.arithmetic)


@kernel("out", "a", "b")
def _dot(out, a, b, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    rows, columns, depths = tl.arange(0, ROWS)[:, None], tl.arange(0, COLUMNS), tl.arange(0, 32)
    sums = tl.full((ROWS, COLUMNS), 0.0, tl.float32)
    for k in range(0, 96, 32):
        left, right = (
            tl.load(a + rows * 96 + k + depths),
            tl.load(b + columns[:, None] * 96 + k + depths),
        )
        sums = dot(left, tl.trans(right), sums)
    tl.store(out + rows * COLUMNS + columns, sums)


def tensor_cores_give_the_defined_sums(backend, size):
    """On Hopper, 16 rows take mma.sync, and 64 take a wgmma as wide as the tile."""
    if backend.dtype == "float32":
        return
    device, faults = Device(backend), []
    widths = (8, 16, 32, 64, 128, 256) if size is op_cases.FULL else ()
    for kind in tensor_core_cases.KINDS:
        a, b = (
            np.pad(x, [(0, 0), (0, 8)]) for x in tensor_core_cases.operands(kind, backend.dtype)
        )
        sums = TENSOR_CORES[backend.arithmetic].dot(a, b)
        for shape in [(16, 64), *((64, width) for width in widths)]:
            rows, columns = (np.arange(n) % len(x) for n, x in zip(shape, (a, b), strict=True))
            out = device.filled(shape, "float32")
            backend.launch(_dot, (1,), out, device.put(a[rows]), device.put(b[columns]), *shape)
            try:
                assert_same_bits(bits(device.get(out)), bits(sums[rows][:, columns]), (kind, shape))
            except AssertionError as error:
                faults.append(str(error))
    assert not faults, "\n".join(faults)


def ops_flush_and_overflow_as_the_reference_does(backend, size):
    ours, theirs = (extreme_outputs(Device(each)) for each in (backend, _reference(backend)))
    for (op, actual), (_, expected) in zip(ours, theirs, strict=True):
        assert_same_bits(bits(actual), bits(expected), op)


CASES = [tensor_cores_give_the_defined_sums, ops_flush_and_overflow_as_the_reference_does]
