"""The kernels compile to sound machine code, and the tile tables do what they promise."""

import re
import sys
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import pytest

pytest.importorskip("triton", reason="Triton runs on Linux only")

import triton
from triton.backends.compiler import GPUTarget

from samebit.kernels.interface import Attention, Norm, Routing
from samebit.kernels.triton.backend import TritonBackend
from samebit.kernels.triton.tiles import AMPERE, BLACKWELL, HOPPER, choose_tile
from scripts.gpu import variants
from scripts.gpu.compiling import (
    Binary,
    Compiler,
    count_unasked_fmas,
    find_faults,
    inexact_instructions,
)
from tests.environments import PEERS, environment
from tests.programs import ROOT, run


def compile_only(options, python=sys.executable):
    return run(python, ROOT / "scripts/gpu_check.py", "--compile-only", *options.split()).stdout


def oldest_triton():
    return environment(PEERS / "triton-3.6", "triton==3.6.*")


def test_kernels_compile_with_no_spills_estimates_or_fmas_that_they_did_not_ask_for():
    table = compile_only("sample --targets 90 --dtypes bfloat16")
    for expected in ("sm_90", "m64n256k16", "_attend"):
        assert expected in table


@pytest.mark.slow
@pytest.mark.timeout(7200)  # about 900 binaries
def test_so_does_every_variant_for_hopper():
    assert "sm_90, float32" in compile_only("--targets 90 --job-seconds 3600")


@pytest.mark.slow
@pytest.mark.timeout(3600)
def test_so_do_published_models_with_the_oldest_triton():
    models = "^Llama ^Qwen ^gemma ^gpt ^granite ^NVIDIA"
    table = compile_only(f"--only {models} --targets 90", oldest_triton())
    assert table.count("sm_90, bfloat16, Triton 3.6") == 8


@pytest.mark.slow
@pytest.mark.parametrize("oldest", [False, True])
def test_so_does_a_llama_step_on_every_architecture(oldest):
    """Triton 3.6's assembler for Blackwell fuses multiplies and adds when it is told not to."""
    python = oldest_triton() if oldest else sys.executable
    assert "sm_120, bfloat16" in compile_only("sample --dtypes bfloat16", python)


@pytest.mark.parametrize(
    ("target", "launch"),
    [
        (89, partial(variants.encoder_attention, head_dim=64, window=65)),
        (100, partial(variants.attention, all_heads=Attention(16, 4, 256, 1.0), dtype="float32")),
        (120, partial(variants.attention, all_heads=variants.LLAMA_HEADS)),
        (89, partial(variants.attention, all_heads=replace(variants.LLAMA_HEADS, int8=True))),
    ],
    ids=[
        "a position bias on sm_89",
        "heads of 256 on sm_100",
        "heads of 128 on sm_120",
        "the 8-bit cache on sm_89",
    ],
)
def test_attention_fits_the_registers_and_shared_memory_where_hopper_s_tile_would_not(
    target, launch
):
    device = Compiler(target)
    launch(TritonBackend("bfloat16", gpu_index=None, device=device))
    assert device.binaries and list(find_faults(device)) == []


def test_a_bias_does_not_become_the_start_of_a_dot():
    """A router of 64 inputs takes one dot and no loop. The interpreter has no such rewriting."""
    device, programs = Compiler(90), []
    triton.runtime.driver.set_active(device)
    device.launch = lambda kernel, grid, args, options: programs.append(
        kernel.warmup(*args, grid=grid, **options).asm["ttir"]
    )
    backend = TritonBackend("bfloat16", gpu_index=None, device=device)
    x, logits, ids = (backend.zeros((1, width), "float32") for width in (64, 16, 2))
    normed, norm = backend.zeros((1, 64), "bfloat16"), Norm("rms", x[0], None, 1e-6)
    router = (backend.matrix(16, 64), logits[0], Routing(2), None, None)
    backend.norm_and_route(ids, ids, logits, normed, x, norm, *router, None)
    (start,) = re.findall(r"tt\.dot \S+, \S+, (%\w+)", programs[0])
    assert f"{start} = arith.constant dense<0.0" in programs[0]


PTX = """
.version 8.0
.target sm_90a
.address_size 64
.visible .entry planted(.param .u64 pointer) {
    .reg .b64 %p;
    .reg .f32 %a, %b, %c;
    ld.param.u64 %p, [pointer];
    ld.global.v2.f32 {%a, %b}, [%p];
    fma.rn.f32 %c, %a, %b, %b;
    div.rn.f32 %c, %c, %a;
    mul.f32 %a, %a, %c;
    add.f32 %a, %a, %b;
    st.global.f32 [%p], %a;
    ret;
}
"""


@pytest.mark.parametrize("fusing", [False, True])
def test_an_fma_of_the_assemblers_own_is_told_from_those_that_were_asked_for(fusing):
    metadata = SimpleNamespace(target=GPUTarget("cuda", 90, 32), enable_fp_fusion=fusing)
    assert count_unasked_fmas(SimpleNamespace(asm={"ptx": PTX}, metadata=metadata)) == fusing


GOOD = Binary(
    "_matmul", "linear", 128, 0, 1024, frozenset({"mma.m16n8k16"}), False, 0, frozenset(), 1.0
)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (dict(spilled_bytes=8), "spills 8 bytes"),
        (dict(shared_bytes=200_000), "shared memory"),
        (dict(has_atomics=True), "atomics"),
        (dict(seconds=21), "21 seconds"),
        (dict(unasked_fmas=3), "3 fused multiply-adds"),
        *(
            (dict(inexact=inexact_instructions(f"fma.rn.ftz.f32 %a; {name} %a;")), f": {name}")
            for name in ("ex2.approx.ftz.f32", "div.full.f32", "fma.rn.f32")
        ),
    ],
)
def test_each_kind_of_fault_in_a_binary_is_reported(change, message):
    other = replace(GOOD, **change)
    device = SimpleNamespace(capability=80, binaries={0: GOOD, 1: other})
    (fault,) = find_faults(device)
    assert message in fault


@pytest.mark.parametrize(("tiles", "processors"), [(AMPERE, 108), (HOPPER, 132), (BLACKWELL, 148)])
def test_every_matmul_of_llama_3_8b_fills_half_the_gpu_or_nearly(tiles, processors):
    for rows in (1, 2, 16, 32, 64, 128, 256, 512, 768, 8192):
        for columns in (4096, 6144, 28672, 128256):
            tile = choose_tile(tiles, rows, columns, processors, aligned=True)
            programs = -(-rows // tile.rows) * -(-columns // tile.columns)
            assert programs >= 0.48 * processors, (rows, columns)


def test_the_interpreter_says_how_to_turn_it_on():
    with pytest.raises(RuntimeError, match="TRITON_INTERPRET=1"):
        TritonBackend("bfloat16", gpu_index=None)


def test_a_gpu_that_is_not_there_is_named():
    with pytest.raises(RuntimeError, match="there is no GPU 99"):
        TritonBackend("bfloat16", gpu_index=99)
