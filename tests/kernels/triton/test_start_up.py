"""Choosing the GPU, and a worker's warm-up and captures on a mock driver."""

import shutil

import pytest
import torch

pytest.importorskip("triton", reason="Triton runs on Linux only")

from samebit.kernels.triton import backend, norms, start_up
from samebit.kernels.triton.backend import TritonBackend
from samebit.kernels.triton.notes import Notes
from samebit.workers import device, worker
from scripts.gpu.mock_driver import SHAPE, MockGpu, rehearse, rehearse_family
from tests.checkpoints import DECODERS
from tests.engines import start

SMALL = SHAPE | dict(hidden_size=512, intermediate_size=256, num_hidden_layers=1)


@pytest.mark.parametrize(
    ("available", "capability", "cause"),
    [(True, (7, 5), "Tesla T4 is no NVIDIA GPU of compute"), (False, (9, 0), "may be too old")],
)
def test_auto_passes_over_a_gpu_that_cannot_run_the_kernels_and_says_so(
    monkeypatch, caplog, available, capability, cause
):
    monkeypatch.setattr(device, "count_gpus", lambda: 1)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: available)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "Tesla T4")
    assert device.resolve_device("auto") == "cpu"
    assert cause in caplog.text
    with pytest.raises(ValueError, match=cause):
        device.resolve_device("cuda")


def test_a_device_that_does_nothing_is_refused(tiny, monkeypatch):
    monkeypatch.setattr(worker, "resolve_device", lambda _: "cuda")
    monkeypatch.setattr(backend, "Gpu", lambda _: MockGpu())
    with pytest.raises(RuntimeError, match=r'linear gives wrong values\. Use device="cpu"'):
        start(tiny("llama"), device="auto")


def test_a_remembered_pass_ends_when_a_kernel_or_the_reference_changes(tmp_path, monkeypatch):
    def is_tried():
        tried = []
        monkeypatch.setattr(start_up, "run_draws", lambda on: tried.append(on) or {})
        start_up.StartUpCheck("reference", "GPU 1").check_noted("device", Notes())
        return "device" in tried

    sources = shutil.copytree(start_up.SOURCES, tmp_path / "kernels")
    monkeypatch.setattr(start_up, "SOURCES", sources)
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "cache"))
    assert [is_tried(), is_tried()] == [True, False]
    for name in ("triton/sampling.py", "reference/outputs.py"):
        (sources / name).write_text((sources / name).read_text() + "CHANGED = True\n")
        assert [is_tried(), is_tried()] == [True, False], name


def test_a_warm_up_leaves_nothing_for_a_decode_step_and_captures_only_launch(tmp_path):
    assert rehearse(tmp_path, 2, SMALL, max_rows=8)[1] == []


def test_the_mock_driver_notices_a_missing_warm_up_and_work_inside_a_capture(tmp_path, monkeypatch):
    def norm(self, out, x, *args, **options):
        norms.norm(self, out, x.clone(), *args, **options)

    monkeypatch.setattr(TritonBackend, "warm_up", lambda self, program: None)
    monkeypatch.setattr(TritonBackend, "norm", norm)
    faults = " ".join(rehearse(tmp_path, 1, SMALL, max_rows=8)[1])
    for fault in ("a capture calls torch's aten.clone", "to be captured later", "_attend"):
        assert fault in faults


@pytest.mark.slow
@pytest.mark.parametrize("num_ranks", [1, 2])
def test_the_same_holds_at_the_shape_of_llama_3_8b(tmp_path, num_ranks):
    assert rehearse(tmp_path, num_ranks)[1] == []


@pytest.mark.parametrize(
    "family",
    [
        pytest.param(
            name, marks=[pytest.mark.slow] * (name not in ("qwen3_5_moe_text", "deepseek_v3"))
        )
        for name in DECODERS
    ],
)
def test_the_same_holds_for_every_family_with_adapters(tmp_path, family):
    assert rehearse_family(tmp_path, family, max_loras=2)[1] == []


@pytest.mark.parametrize(
    "family", ["qwen3_5_text", pytest.param("deepseek_v3", marks=pytest.mark.slow)]
)
def test_the_same_holds_with_a_draft_layer(tmp_path, family):
    assert rehearse_family(tmp_path, family, draft_layer_tokens=2)[1] == []
