"""The ops under Triton's interpreter. `test_interpreter.py` runs this file."""

import numpy as np
import pytest
import torch

from samebit.kernels.cpu.backend import CpuBackend
from samebit.kernels.interface import Attention
from samebit.kernels.triton.backend import TritonBackend
from samebit.kernels.triton.device import Interpreter
from tests.kernels import op_cases
from tests.triton import cases
from tests.triton.cpu_bits import shared_ops_give_the_bits_of_the_cpu

# These take the interpreter long. Shorter cases cover the same kernels.
SLOW = {
    "a_program_finds_its_chunk_among_hundreds",
    "draws_follow_the_distribution_along_every_key",
    "long_contexts_are_right_and_equal_in_prefill_and_decode",
}
CASES = [*op_cases.CASES, *cases.CASES]
assert {case.__name__ for case in CASES} > SLOW


def choices():
    for case in CASES:
        name = case.__name__
        yield pytest.param(case, "bfloat16", id=name, marks=[pytest.mark.slow] * (name in SLOW))
        if name not in SLOW and not case.__module__.endswith(("sampling", "pooling")):
            for dtype in ("float16", "float32"):
                yield pytest.param(case, dtype, id=f"{name}-{dtype}", marks=pytest.mark.slow)


@pytest.mark.parametrize(("case", "dtype"), list(choices()))
def test_op(case, dtype):
    case(TritonBackend(dtype, gpu_index=None), op_cases.SMALL)


@pytest.mark.slow
def test_amperes_tiles_give_the_same_bits():
    backend = TritonBackend("bfloat16", gpu_index=None, device=Interpreter(capability=80))
    cases.every_matmul_tile_gives_the_same_bits(backend, op_cases.SMALL)


def test_the_cpu_gives_the_hashes_that_a_gpu_is_held_to():
    shared_ops_give_the_bits_of_the_cpu(CpuBackend("bfloat16", num_threads=1), op_cases.SMALL)


@pytest.mark.parametrize(("kernel", "op"), [("_matmul", "matmul"), ("_fold_pieces", "attention")])
def test_the_self_check_refuses_a_device_where_one_variant_is_off_by_a_last_bit(kernel, op):
    class Flawed(Interpreter):
        calls = 0

        def launch(self, function, grid, args, options):
            super().launch(function, grid, args, options)
            self.calls += function.__name__ == kernel
            if function.__name__ == kernel and self.calls == 2:
                args[0].view(torch.int32)[-1, -1] ^= 1

    backend = TritonBackend("bfloat16", gpu_index=None, device=Flawed())
    with pytest.raises(RuntimeError, match=f"{op} gives a row other bits"):
        backend.self_check([Attention(2, 1, 16, scale=0.25)])


def test_a_gpu_is_refused_while_kernels_are_interpreted():
    with pytest.raises(RuntimeError, match="TRITON_INTERPRET is set"):
        TritonBackend("bfloat16", gpu_index=0)


def test_calls_that_would_write_outside_a_buffer_are_refused():
    backend = TritonBackend("float32", gpu_index=None)
    with pytest.raises(ValueError, match="cannot upload float64"):
        backend.upload(backend.zeros((2,), "float32"), np.zeros(2))
    with pytest.raises(ValueError, match="2 rows from row 3 do not fit a matrix of 4"):
        backend.write_matrix(backend.matrix(4, 8), 3, np.zeros((2, 8), np.float32))
    with pytest.raises(ValueError, match="1 chunks and 9 rows exceeds"):
        backend.batch(4, 8).set(*np.array([[0], [0], [9]], np.int32))


def test_a_pool_takes_the_bytes_that_it_announces():
    backend, heads = TritonBackend("float16", gpu_index=None), Attention(6, 2, 12, scale=1.0)
    caches = backend.kv_caches(3, 5, 16, heads)
    assert sum(cache.nbytes for cache in caches) == 5 * backend.kv_block_bytes(3, 16, heads)
