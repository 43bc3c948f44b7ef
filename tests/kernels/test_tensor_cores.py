"""The tensor cores' sums, against mmasim."""

import numpy as np
import pytest

from samebit.kernels.reference.tensor_cores import TENSOR_CORES
from tests.kernels.ops.harness import bits
from tests.kernels.tensor_core_cases import INSTRUCTIONS, KINDS, operands, simulated


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("family", INSTRUCTIONS)
def test_the_definition_equals_mmasim(family, dtype, kind):
    ours = TENSOR_CORES[family].dot(*operands(kind, dtype))
    for instruction in INSTRUCTIONS[family]:
        np.testing.assert_array_equal(bits(ours), bits(simulated(kind, dtype, instruction)))


def test_a_chain_goes_on_from_given_sums_and_over_leading_axes():
    a, b = operands("mixed exponents", "bfloat16")
    dot = TENSOR_CORES["hopper"].dot
    resumed = dot(a[:, None, 32:], b[:, 32:], dot(a[:, None, :32], b[:, :32]))
    np.testing.assert_array_equal(bits(resumed[:, 0]), bits(dot(a, b)))
