"""The cases that every backend must pass, on each instruction set and dtype."""

import dataclasses
import functools

import pytest

from samebit.kernels.cpu.backend import CpuBackend, available_isas
from tests.kernels.op_cases import CASES, FULL, SMALL, digest

DTYPES = ["bfloat16", "float16", "float32"]
ISAS = ["avx512_bf16", "avx512", "avx2", "portable"]
# Every tile height, and enough of everything else to cross each block and segment boundary.
MEDIUM = dataclasses.replace(
    SMALL,
    matmuls=(*SMALL.matmuls, (30, 40, 700)),
    row_counts=(*range(1, 14), 200),
    heads=((9, 3, 64), (3, 1, 6), (2, 2, 80)),
    lengths=(70, 1, 17),
    block_sizes=(5, 16, 48),
    vocabs=(1003,),
)


def backend_for(isa, dtype, num_threads=1):
    if isa not in available_isas():
        pytest.skip(f"this CPU cannot run {isa}")
    return CpuBackend(dtype, num_threads=num_threads, isa=isa)


@functools.cache
def usual_digest(case, dtype):
    return digest(case, CpuBackend(dtype, num_threads=1), MEDIUM)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("case", CASES)
def test_op_case(case, dtype):
    case(CpuBackend(dtype, num_threads=2), FULL)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("isa", ISAS)
def test_every_instruction_set_and_thread_count_gives_the_same_bits(isa, dtype):
    backend = backend_for(isa, dtype, num_threads=3)
    differing = [
        case.__name__
        for case in CASES
        if digest(case, backend, MEDIUM) != usual_digest(case, dtype)
    ]
    assert differing == []


@pytest.mark.slow
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("isa", ISAS)
def test_the_same_bits_at_full_size(isa, dtype):
    backend, usual = backend_for(isa, dtype, num_threads=7), CpuBackend(dtype, num_threads=1)
    assert [case.__name__ for case in CASES if digest(case, backend) != digest(case, usual)] == []
