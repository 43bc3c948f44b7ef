"""The cases that every backend must pass, on each instruction set and dtype."""

import dataclasses
import functools

import numpy as np
import pytest

from samebit.kernels.cpu.backend import CpuBackend, available_isas
from samebit.kernels.dtypes import convert
from samebit.kernels.interface import Attention
from samebit.kernels.reference.backend import ReferenceBackend
from tests.kernels.op_cases import CASES, FULL, SMALL, digest
from tests.kernels.ops.harness import Device, assert_same_bits, normal

DTYPES = ["bfloat16", "float16", "float32"]
ISAS = ["avx512_bf16", "avx512_vnni", "avx512", "avx_vnni", "avx2", "dotprod", "portable"]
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


def backend_for(isa, dtype, num_threads=1, arithmetic="cpu"):
    if isa == "reference":
        return ReferenceBackend(dtype, arithmetic=arithmetic)
    if isa not in available_isas():
        pytest.skip(f"this CPU cannot run {isa}")
    return CpuBackend(dtype, num_threads=num_threads, isa=isa, arithmetic=arithmetic)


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


def attend_in_chunks(backend, qkv, heads, block_size, ends, random):
    """Over shuffled blocks of a pool that holds NaN wherever nothing has been stored yet."""
    device, blocks = Device(backend), len(qkv) // block_size + 1
    (cache,) = backend.kv_caches(1, blocks, block_size, heads)
    table = random.permutation(blocks).astype(np.int32)[None]
    poison = np.full((blocks * block_size, qkv.shape[1]), np.nan, np.float32)
    backend.store_kv(poison, cache, table, device.batch([(0, 0, len(poison))]), heads)
    out = backend.zeros((len(qkv), heads.num_heads * heads.head_dim), backend.dtype)
    for start, end in zip([0, *ends], ends, strict=False):
        batch = device.batch([(0, start, end - start)])
        backend.store_kv(qkv[start:end], cache, table, batch, heads)
        backend.attention(out[start:end], qkv[start:end], cache, table, batch, heads)
    return out


@pytest.mark.parametrize("int8", [False, True], ids=["floats", "int8"])
@pytest.mark.parametrize("seed", range(40))
def test_attention_is_the_same_however_tiles_segments_and_threads_cut_it(seed, int8):
    random, dtype = np.random.default_rng(seed), DTYPES[seed % 3]
    length, kv_heads, group = random.integers([200, 1, 1], [800, 3, 6]).tolist()
    window = (None, int(random.integers(1, 20)), int(random.integers(200, 600)))[seed // 3 % 3]
    head_dim = 2 * int(random.integers(1, 25))
    heads = Attention(kv_heads * group, kv_heads, head_dim, 0.3, window, int8=int8)
    qkv = normal(seed, length, (group + 2) * kv_heads * heads.head_dim)
    whole = attend_in_chunks(CpuBackend(dtype, num_threads=1), qkv, heads, 16, [length], random)
    assert np.isfinite(convert(whole, "float32")).all()

    isa = str(random.choice(available_isas()))
    backend = CpuBackend(dtype, num_threads=int(random.integers(2, 9)), isa=isa)
    ends = sorted({*random.integers(1, length, 12).tolist(), *range(length - 5, length + 1)})
    block_size = int(random.choice([1, 7, 16, 48, 512]))
    cut = attend_in_chunks(backend, qkv, heads, block_size, ends, random)
    assert_same_bits(cut, whole, f"{heads} on {isa}, blocks of {block_size}")
