"""A CPU that emulates a GPU gives mmasim's sums, and the definition's bits."""

import hashlib

import numpy as np
import pytest

from samebit.kernels.cpu.backend import CpuBackend
from samebit.kernels.dtypes import convert
from samebit.kernels.reference.backend import ReferenceBackend
from tests.kernels import test_cpu_bits as pinned
from tests.kernels.op_cases import SMALL, digest
from tests.kernels.ops import attention, experts, latent_and_sinks, linear, low_rank, quantized
from tests.kernels.ops.harness import Device, bits, numbers
from tests.kernels.tensor_core_cases import INSTRUCTIONS, KINDS, operands, simulated
from tests.kernels.test_cpu_ops import MEDIUM, backend_for

# One of each width of register. The other instruction sets take the same kernels for floats.
WIDTHS = ["avx512", "avx2", "portable"]
VARIANTS = [(family, dtype) for family in INSTRUCTIONS for dtype in ("bfloat16", "float16")]
ON_TENSOR_CORES = [
    case
    for ops in (linear, attention, latent_and_sinks, low_rank, experts, quantized)
    for case in ops.CASES
    # The reference is slow on this one's many rows, and the pinned hashes cover it.
    if case is not attention.a_long_encoder_window_is_right_and_reads_nothing_outside_it
]

# A released version's hashes change only together with the backend's name.
GOLDEN = {
    ("hopper", "bfloat16"): "fcc578fadb48588a",
    ("hopper", "float16"): "80e89b8c9d9051e9",
    ("ampere", "bfloat16"): "4361cb39e932ce90",
    ("ampere", "float16"): "7de4da08cb50331e",
}


@pytest.mark.parametrize(("family", "dtype"), VARIANTS)
@pytest.mark.parametrize("isa", WIDTHS)
def test_a_matmul_equals_mmasim(isa, family, dtype):
    backend = backend_for(isa, dtype, arithmetic=family)
    for kind in KINDS:
        expected = simulated(kind, dtype, INSTRUCTIONS[family][0])
        # The epilogue takes a denormal sum as zero.
        expected = np.where(abs(expected) < 2.0**-126, np.copysign(0, expected), expected)
        actual = pinned.product(backend, *operands(kind, dtype))
        np.testing.assert_array_equal(bits(actual), bits(expected), kind)


def outputs(backend):
    """Everything that takes a step on tensor cores, over several segments and tiles."""
    yield pinned.product(
        backend, numbers(1, 27, 1001), numbers(2, 90, 1001), True, activation="silu"
    )
    for op in ("attention", "latent", "sinks", "encoder"):
        yield from getattr(pinned, f"{op}_outputs")(backend)
    yield np.frombuffer(pinned.quantized_hash(backend, "FP8_32").encode(), np.uint8)
    device = Device(backend)
    updates = {rank: (numbers(3, rank, 333), numbers(4, 90, rank), 0.3) for rank in (1, 16, 35)}
    adapters = low_rank.loaded(device, dict(enumerate(updates.values())))
    yield low_rank.added(device, adapters, numbers(8, 9, 90), numbers(9, 9, 333), np.arange(9) % 3)


@pytest.mark.parametrize(("family", "dtype"), VARIANTS)
@pytest.mark.parametrize("isa", [pytest.param("reference", marks=pytest.mark.slow), *WIDTHS])
def test_bits_are_those_of_every_other_machine(isa, family, dtype):
    backend = backend_for(isa, dtype, num_threads=3, arithmetic=family)
    data = b"".join(array.tobytes() for array in outputs(backend))
    assert hashlib.sha256(data).hexdigest()[:16] == GOLDEN[family, dtype]


@pytest.mark.parametrize(
    ("family", "dtype"),
    [VARIANTS[0], *(pytest.param(*each, marks=pytest.mark.slow) for each in VARIANTS[1:])],
)
@pytest.mark.parametrize("case", ON_TENSOR_CORES)
def test_each_case_passes_with_the_definitions_bits(case, family, dtype):
    backend = CpuBackend(dtype, num_threads=2, arithmetic=family)
    definition = ReferenceBackend(dtype, arithmetic=family)
    assert digest(case, backend, SMALL) == digest(case, definition, SMALL)


@pytest.mark.parametrize("case", ON_TENSOR_CORES)
def test_each_case_passes_at_every_tile_height(case):
    case(CpuBackend("bfloat16", num_threads=3, arithmetic="hopper"), MEDIUM)


def test_a_float32_model_takes_no_step_and_keeps_the_cpus_name_and_bits():
    backend = CpuBackend("float32", num_threads=1, arithmetic="hopper")
    assert (backend.name, pinned.hashes(backend)) == ("cpu", pinned.GOLDEN["float32"])


@pytest.mark.parametrize("family", INSTRUCTIONS)
@pytest.mark.parametrize("isa", WIDTHS)
def test_a_denormal_sum_is_carried_into_the_next_step(isa, family):
    """2^-127, then 2^-127 again: only if the first is kept is the sum a normal number."""
    x = np.zeros((1, 32), np.float32)
    x[0, ::16] = 2.0**-64
    backend = backend_for(isa, "bfloat16", arithmetic=family)
    assert pinned.product(backend, convert(x, "bfloat16"), 2 * x) == 2.0**-126
