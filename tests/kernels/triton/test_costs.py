"""What limits a GPU's speed and can be counted without one: instructions, and launches."""

import re

import pytest

pytest.importorskip("triton", reason="Triton runs on Linux only")

import triton

from samebit.kernels.triton.backend import TritonBackend
from scripts.gpu.compiling import Compiler, dump
from scripts.gpu.mock_driver import count_decode_steps
from scripts.gpu.speed import MODELS, Workload, time_by_kernel

# A warp issues one instruction a cycle, in which its tensor core does this many multiply-adds.
PRODUCTS_A_CYCLE = 512


def prefill_loop(format):
    """Returns the instructions of the longest loop that a prefill's matmul has."""
    device, binaries = Compiler(90), []
    triton.runtime.driver.set_active(device)
    device.launch = lambda kernel, grid, args, options: binaries.append(
        kernel.warmup(*args, grid=grid, **options)
    )
    backend = TritonBackend("bfloat16", gpu_index=None, device=device)
    x = backend.zeros((2048, 4096), "bfloat16")
    backend.linear(x, x, backend.matrix(4096, 4096, format=format))
    assert "STACK:0 " in dump(binaries[-1].asm["cubin"], "--dump-resource-usage"), "it spills"
    code = re.findall(r"/\*(\w{4})\*/\s+(.*?);", dump(binaries[-1].asm["cubin"], "--dump-sass"))
    loops = [
        [text for _, text in code[int(target[1], 16) // 16 : int(address, 16) // 16 + 1]]
        for address, text in code
        if (target := re.search(r"\bBRA\b.*0x(\w+)", text))
    ]
    return max(loops, key=len)


@pytest.mark.parametrize(("format", "least"), [("Q4_0", 0.5), ("Q4_K", 0.4), ("FP8_32", 0.8)])
def test_a_prefill_can_keep_the_tensor_cores_busy_for_this_share_of_the_time(format, least):
    loop = prefill_loop(format)
    shapes = re.findall(r"HGMMA\.(\d+)x(\d+)x(\d+)", "\n".join(loop))
    products = sum(int(m) * int(n) * int(k) for m, n, k in shapes) // 4  # four warps share each
    assert products / PRODUCTS_A_CYCLE / len(loop) >= least


@pytest.mark.parametrize(
    ("model", "launches", "collectives"), [("bfloat16", 9, 4), ("mixture", 13, 4)]
)
def test_a_layer_takes_so_few_launches_and_collectives_for_one_row_on_8_ranks(
    model, launches, collectives
):
    layers = MODELS[model].shape["num_hidden_layers"]
    counted = count_decode_steps(model, num_ranks=8, max_batch=1)[1]
    assert [count // layers for count in counted] == [launches, collectives]


def test_a_mixtures_decode_step_takes_at_most_500_launches_in_any_batch():
    counts = count_decode_steps("mixture", num_ranks=1, max_batch=256)
    assert max(launches for launches, _ in counts.values()) <= 500


def test_a_profile_adds_up_one_decode_step_by_kernel():
    step = [("_embed", 0, 2), ("_matmul", 3, 10), ("_norm", 14, 1), ("_matmul", 15, 5)]
    events = [
        dict(cat="kernel", name=name, ts=100 * i + start, dur=duration, args=dict(grid=[4]))
        for i in range(5)
        for name, start, duration in step
    ]
    title, first, *_, last = time_by_kernel(Workload(1, 8, 8), [*events, {}]).splitlines()
    assert title.endswith("4 launches, 20 microseconds")
    assert first.split() == ["_matmul", "[4]", "after", "_embed", "10", "1", "x", "10.0"]
    assert last.split() == ["between", "kernels", "2"]
