"""Sizes, tolerances and host-to-device plumbing for the op cases."""

import math
from dataclasses import dataclass

import numpy as np

from samebit.kernels.dtypes import NUMPY_TYPES, convert
from samebit.kernels.interface import Norm
from samebit.kernels.reference.backend import ReferenceBackend
from tests.kernels.ops.float64 import Float64Backend, widen

# Inputs are scaled so that results are near 1. A result may differ from float64's by
# tolerance * (1 + |float64's|): this much for float32 sums, and one last place more if rounded.
FLOAT32_TOLERANCE = 3e-5
LAST_PLACE = {"bfloat16": 2.0**-7, "float16": 2.0**-10, "float32": 0.0}
DTYPE_NAMES = {numpy_type: name for name, numpy_type in NUMPY_TYPES.items()}


@dataclass(frozen=True)
class Size:
    matmuls: tuple[tuple[int, int, int], ...]  # rows, out_features, in_features
    row_counts: tuple[int, ...]  # batch sizes, which should reach every tile shape
    widths: tuple[int, ...]
    heads: tuple[tuple[int, int, int], ...]  # query heads, KV heads, head_dim
    lengths: tuple[int, ...]  # three sequences that share steps
    block_sizes: tuple[int, ...]
    long_context: int  # should be longer than the backend's attention segments
    vocabs: tuple[int, ...]
    draws: int  # for each test of a distribution


FULL = Size(
    matmuls=((1, 1, 1), (3, 17, 7), (7, 64, 64), (13, 200, 333), (33, 129, 576), (70, 50, 2050)),
    row_counts=(1, 2, 3, 4, 5, 6, 7, 8, 9, 12, 13, 16, 17, 31, 32, 33, 64, 65, 129, 300),
    widths=(1, 7, 16, 33, 576, 4099),
    heads=((4, 2, 16), (9, 3, 64), (1, 1, 2), (2, 2, 6), (7, 1, 40), (8, 2, 128), (2, 1, 256)),
    lengths=(150, 1, 33),
    block_sizes=(1, 5, 16, 32, 48, 256),
    long_context=4200,
    vocabs=(50, 1003, 50257),
    draws=4000,
)
# For Triton's interpreter.
SMALL = Size(
    matmuls=((1, 1, 1), (3, 17, 7), (18, 70, 133)),
    row_counts=(1, 2, 17, 70),
    widths=(7, 80),
    heads=((4, 2, 16), (3, 1, 6)),
    lengths=(21, 1, 6),
    block_sizes=(5, 32),
    long_context=530,
    vocabs=(203,),
    draws=100,
)


class Device:
    """A backend, driven with host arrays."""

    def __init__(self, backend):
        self.backend = backend
        self.dtype = backend.dtype

    def put(self, values, dtype=None):
        if dtype is not None:
            values = convert(values, dtype)
        buffer = self.backend.zeros(values.shape, DTYPE_NAMES[values.dtype])
        self.backend.upload(buffer, np.ascontiguousarray(values))
        return buffer

    def get(self, buffer):
        return np.array(self.backend.download(buffer)())

    def filled(self, shape, dtype):
        """An output buffer in which anything left unwritten shows."""
        if dtype == "int32":
            return self.put(np.full(shape, -77, np.int32))
        return self.put(np.full(shape, -77, np.float32), dtype)

    def matrix(self, weights, gated=False):
        num_rows, in_features = weights.shape
        matrix = self.backend.matrix(num_rows // 2 if gated else num_rows, in_features, gated)
        if num_rows:
            self.backend.write_matrix(matrix, 0, np.ascontiguousarray(convert(weights, self.dtype)))
        return matrix

    def batch(self, chunks, max_rows=None):
        """`chunks` holds (slot, start, count)."""
        batch = self.backend.batch(len(chunks), max_rows or sum(count for *_, count in chunks))
        set_chunks(batch, chunks)
        return batch

    def norm(self, kind, width, bias=False, seed=0):
        weight = self.put(1 + normal(seed + 100, width) / 4)
        return Norm(kind, weight, self.put(normal(seed + 200, width) / 4) if bias else None, 1e-5)


def set_chunks(batch, chunks):
    batch.set(*(ints([chunk[field] for chunk in chunks]) for field in range(3)))


def ints(values):
    return np.array(values, np.int32)


def floats(values):
    return np.array(values, np.float32)


def normal(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def random_words(seed, *shape):
    """SplitMix64, spelled out so that no library's version can change the inputs."""
    z = (np.arange(math.prod(shape), dtype=np.uint64) + (seed << 32) + 1) * 0x9E3779B97F4A7C15
    z = (z ^ (z >> 30)) * 0xBF58476D1CE4E5B9
    z = (z ^ (z >> 27)) * 0x94D049BB133111EB
    return ((z ^ (z >> 31)) >> 32).astype(np.uint32).reshape(shape)


def numbers(seed, *shape, size=1):
    """Uniform from -size to size, which is a power of two."""
    return ((random_words(seed, *shape) >> 8) * (size / 2**23) - size).astype(np.float32)


def out_dtypes(backend):
    return sorted({"float32", backend.dtype})


def bits(x):
    """Returns float32's bits, with one pattern for every NaN."""
    return np.where(np.isnan(x), np.float32("nan"), x).view(np.uint32)


def assert_same_bits(actual, expected, what):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), (
        f"{what}: {actual.dtype} {actual.shape}, expected {expected.dtype} {expected.shape}"
    )
    bits = f"u{actual.itemsize}"
    _assert_none(actual.view(bits) != expected.view(bits), actual, expected, f"{what}: other bits")


def assert_close(actual, expected, what, tolerance=0.0):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), (
        f"{what}: {actual.dtype} {actual.shape}, expected {expected.dtype} {expected.shape}"
    )
    if actual.dtype == np.int32:
        assert_same_bits(actual, expected, what)
        return
    tolerance += FLOAT32_TOLERANCE + LAST_PLACE[DTYPE_NAMES[actual.dtype]]
    actual, expected = widen(actual), widen(expected)
    close = np.isclose(actual, expected, rtol=tolerance, atol=tolerance, equal_nan=True)
    _assert_none(~close, actual, expected, f"{what}: off by over {tolerance:.1e}")


def assert_like_reference(backend, run, *arguments, what, tolerance=0.0, exact=False, **options):
    """Compares `run(device, ...)`, an array or a tuple of them, with an oracle's, and returns it.

    The oracle is the definition if `exact`, and otherwise float64.
    """
    actual = run(Device(backend), *arguments, **options)
    oracle = ReferenceBackend if exact else Float64Backend
    device = Device(oracle(backend.dtype, arithmetic=backend.arithmetic))
    expected = run(device, *arguments, **options)
    pairs = (
        zip(actual, expected, strict=True) if isinstance(actual, tuple) else [(actual, expected)]
    )
    for ours, theirs in pairs:
        if exact:
            assert_same_bits(ours, theirs, what)
        else:
            assert_close(ours, theirs, what, tolerance)
    return actual


def _assert_none(wrong, actual, expected, what):
    if wrong.any():
        first = tuple(np.argwhere(wrong)[0].tolist())
        raise AssertionError(
            f"{what} in {wrong.sum()} of {wrong.size} places; "
            f"at {first} of {wrong.shape}: {actual[first]}, expected {expected[first]}"
        )
