"""The CPU's bits for adapters."""

import hashlib

import numpy as np
import pytest

from tests.kernels.ops.harness import Device, assert_same_bits, numbers
from tests.kernels.ops.low_rank import added, loaded
from tests.kernels.test_cpu_ops import DTYPES, ISAS, backend_for

GOLDEN = {
    "bfloat16": "786c17ded946b98d",
    "float16": "06033199e4e8ad6d",
    "float32": "c2cd909251e451a9",
}


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("isa", ["reference", *ISAS])
def test_bits_are_those_of_every_other_machine(isa, dtype):
    device = Device(backend_for(isa, dtype, num_threads=2))
    updates = {
        slot: (numbers(slot, rank, 333, size=0.25), numbers(4 + slot, 90, rank), 0.3 + slot)
        for slot, rank in enumerate((1, 16, 35))
    }
    base, x = numbers(8, 60, 90), numbers(9, 60, 333)
    out = added(device, loaded(device, updates), base, x, np.arange(60) % 4 - 1)
    assert hashlib.sha256(out.tobytes()).hexdigest()[:16] == GOLDEN[dtype]


@pytest.mark.parametrize("rank", [2, 32])
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize("isa", ISAS)
def test_a_sum_that_flushes_to_zero_has_the_sign_of_a_matmuls(isa, dtype, rank):
    device = Device(backend_for(isa, dtype))
    tiny, base = np.float32(2.0**-70), np.full((1, 1), -0.0, np.float32)
    a, b, expected = np.full((rank, 1), tiny), np.full((1, rank), -tiny), base.copy()
    device.backend.linear(expected, device.put(a.T, dtype), device.matrix(b), accumulate=True)
    assert np.signbit(expected) == (rank == 32)
    actual = added(device, loaded(device, {0: (a, b, 1.0)}), base, np.ones((1, 1)), [0])
    assert_same_bits(actual, expected, f"rank {rank}")
