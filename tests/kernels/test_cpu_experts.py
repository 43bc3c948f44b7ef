"""The CPU's ops for experts: their pinned bits, and replays whose choices change."""

import hashlib

import numpy as np
import pytest

from samebit.kernels.cpu.backend import CpuBackend
from samebit.kernels.dtypes import convert
from samebit.kernels.interface import Routing
from tests.kernels.ops.experts import assert_bits_of_linear
from tests.kernels.ops.harness import Device, floats, numbers, random_words, set_chunks
from tests.kernels.test_cpu_ops import DTYPES, ISAS, backend_for

# A released version's hashes change only together with NUMERICS_VERSION.
GOLDEN = {
    "bfloat16": "cbef0a5143ea26dc",
    "float16": "64a66f5bd5bc23a9",
    "float32": "e5c88437341b12a2",
}


def mixture_outputs(backend, routing):
    rows, experts, k, width, dtype = 9, 40, routing.top_k, 21, backend.dtype
    ids, weights = (backend.zeros((rows, k), "float32") for _ in range(2))
    vectors = dict(bias=numbers(1, experts, size=0.25), scales=numbers(2, experts))
    backend.route(ids, weights, numbers(3, rows, experts, size=4), routing, **vectors)
    matrices = [Device(backend).matrix(numbers(4 + i, width, 50)) for i in range(experts)]
    parts, gated = (backend.zeros((rows, k * width), each) for each in ("float32", dtype))
    x, bias = convert(numbers(50, rows, 50), dtype), numbers(51, experts * width)
    backend.grouped_linear(parts, x, backend.matrix_group(matrices), ids, bias=bias)
    backend.clamped_gate(gated, parts, parts[::-1], alpha=1.702, limit=3.0)
    out = numbers(52, rows, width)
    backend.combine(out, parts, weights, scale=0.22, accumulate=True)
    return ids, weights, parts, gated, out


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("isa", ["reference", *ISAS])
def test_bits_are_those_of_every_other_machine(isa, dtype):
    backend = backend_for(isa, dtype, num_threads=2)
    routings = Routing(3), Routing(3, normalize=False), Routing(8, "sigmoid", True, 2.5, 5, 2)
    data = b"".join(x.tobytes() for each in routings for x in mixture_outputs(backend, each))
    assert hashlib.sha256(data).hexdigest()[:16] == GOLDEN[dtype]


@pytest.mark.parametrize("seed", range(12))
def test_a_grouped_matmul_is_the_same_however_blocks_and_threads_cut_it(seed):
    """Few experts get most of the choices, and so several blocks each."""
    random = np.random.default_rng(seed)
    rows, k, count, columns, threads = random.integers(1, [400, 5, 30, 100, 9]).tolist()
    ids = (random_words(seed, rows, k) / 2**32) ** 4 * count // 1
    device = Device(CpuBackend(DTYPES[seed % 3], num_threads=threads))
    options = dict(gated=seed % 2 == 0, shared=seed % 4 < 2, dtype=device.dtype)
    assert_bits_of_linear(device, ids, count, columns, 256, (None, "Q6_K")[seed >= 6], **options)


def test_a_replay_follows_the_choices_and_the_rows_of_the_moment():
    backend = CpuBackend("float32", num_threads=2)
    group = backend.matrix_group([Device(backend).matrix(floats([[n]])) for n in (2, 3, 5)])
    out, ids, batch = np.zeros((3, 1), np.float32), floats([[0]] * 3), backend.batch(1, 3)
    x = floats([[1], [10], [100]])
    replay = backend.record(lambda: backend.grouped_linear(out, x, group, ids, batch.rows))
    for chosen, expected in [([1], [3, 0, 0]), ([2, 0, 2], [5, 20, 500]), ([0, 1], [2, 30, 500])]:
        ids[: len(chosen), 0] = chosen
        set_chunks(batch, [(0, 0, len(chosen))])
        replay()
        assert out.ravel().tolist() == expected


@pytest.mark.parametrize("other", [(5, 32), (4, 64), (4, 32, True), (4, 32, False, "Q4_0")])
def test_a_group_of_unlike_matrices_is_refused(other):
    backend = CpuBackend("float32", num_threads=1)
    group = backend.matrix_group([backend.matrix(4, 32), backend.matrix(*other)])
    with pytest.raises(ValueError, match="one shape and one format"):
        backend.grouped_linear(floats([[0] * 4]), floats([[0] * 32]), group, floats([[1]]))
