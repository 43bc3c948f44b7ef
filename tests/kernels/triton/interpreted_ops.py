"""The ops under Triton's interpreter. `test_interpreter.py` runs this file."""

from contextlib import nullcontext

import numpy as np
import pytest
import torch
import triton.language as tl

from samebit.kernels.interface import Attention
from samebit.kernels.triton.backend import TritonBackend
from samebit.kernels.triton.interpreter import Interpreter
from samebit.kernels.triton.language import kernel
from scripts.gpu.tracking import tracking
from tests.kernels import op_cases
from tests.kernels.triton import cases, definition

# These take the interpreter long. Shorter cases hold the same kernels to the reference's bits.
SLOW = {
    "chunks_and_decoding_give_the_bits_of_one_prefill",
    "a_long_encoder_window_is_right_and_reads_nothing_outside_it",
    "filters_keep_exactly_the_right_tokens",
    "long_latents_and_sinks_are_right_and_equal_in_prefill_and_decode",
    "a_recurrence_gives_the_same_bits_in_any_chunks_and_company",
    "a_program_finds_its_chunk_among_hundreds",
    "a_quantized_row_has_the_same_bits_in_any_batch",
    "activations_round_to_even_and_a_row_that_is_not_finite_spoils_only_itself",
    "every_format_is_near_the_product_of_its_values",
    "a_quantized_matrix_may_be_gated_written_in_pieces_and_used_on_views",
    "quantized_tiles_and_slabs_give_the_bits_of_the_reference",
    "the_widest_heads_match_float64",
    "rows_that_see_ahead_match_float64_in_any_chunks",
    "a_grouped_matmul_gives_the_bits_of_linear_in_any_batch",
    "a_grouped_matmul_takes_every_format",
    "grouped_tiles_and_slabs_give_the_bits_of_linear",
    "the_largest_codes_overflow_no_sum",
    "draws_follow_the_distribution_along_every_key",
    "long_contexts_are_right_and_equal_in_prefill_and_decode",
}
# Addresses are tracked in these, and in all of the slow float16 runs.
TRACKED = {
    "a_column_order_gathers_the_activations",
    "a_matmul_packs_its_shard_for_the_gather_that_follows",
    "a_warm_up_changes_nothing_and_leaves_a_graph_for_every_bucket",
    "linear_keeps_within_its_views_and_rows",
    "merged_ops_take_one_launch_and_give_the_bits_of_the_reference",
    "ops_flush_and_overflow_as_the_reference_does",
}
CASES = [*map(definition.to_the_bit, op_cases.CASES), *cases.CASES, *definition.CASES]
assert {case.__name__ for case in CASES} > SLOW | TRACKED


def choices():
    for case in CASES:
        name = case.__name__
        yield pytest.param(case, "bfloat16", id=name, marks=[pytest.mark.slow] * (name in SLOW))
        if name not in SLOW and not case.__module__.endswith(("sampling", "pooling")):
            for dtype in ("float16", "float32"):
                yield pytest.param(case, dtype, id=f"{name}-{dtype}", marks=pytest.mark.slow)


@pytest.mark.parametrize(("case", "dtype"), list(choices()))
def test_op(case, dtype):
    with tracking() if dtype == "float16" or case.__name__ in TRACKED else nullcontext():
        case(TritonBackend(dtype, gpu_index=None), op_cases.SMALL)


@kernel()
def _shift(out, x, read_step, write_step):
    index = tl.program_id(0)
    tl.store(out + index * write_step, tl.load(x + index * read_step))


@pytest.mark.parametrize(
    ("source", "steps", "message"),
    [
        ("zeros", (1, 0), "has a race"),
        ("out", (0, 1), "has a race"),
        ("zeros", (2, 1), "reads out of bounds"),
        ("zeros", (1, 2), "writes out of bounds"),
        ("fresh", (1, 1), "reads memory that nothing has written"),
    ],
)
def test_tracking_addresses_catches_a_planted_fault(source, steps, message):
    with tracking():
        backend = TritonBackend("float32", gpu_index=None)
        out, zeros = backend.zeros((2, 4), "float32")[:, :2]
        x = {"zeros": zeros, "out": out, "fresh": backend.borrow((2,), torch.float32)}[source]
        backend.launch(_shift, (2,), out, zeros, 1, 1)
        with pytest.raises(AssertionError, match=message):
            backend.launch(_shift, (2,), out, x, *steps)


@pytest.mark.slow
def test_amperes_tiles_give_the_same_bits():
    backend = TritonBackend("bfloat16", gpu_index=None, device=Interpreter(capability=80))
    cases.every_matmul_tile_gives_the_same_bits(backend, op_cases.SMALL)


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


@pytest.mark.parametrize("int8", [False, True])
def test_a_pool_takes_the_bytes_that_it_announces(int8):
    backend, heads = TritonBackend("float16", gpu_index=None), Attention(6, 2, 10, 1.0, int8=int8)
    caches = backend.kv_caches(3, 5, 16, heads)
    assert sum(cache.nbytes for cache in caches) == 5 * backend.kv_block_bytes(3, 16, heads)
