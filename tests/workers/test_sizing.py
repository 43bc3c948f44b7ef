"""Threads, memory and lengths that the user left open."""

import json
import os
import sys
from pathlib import Path

import pytest

from samebit.kernels.cpu.backend import CpuBackend
from samebit.workers import device, footprint, sizing
from samebit.workers.protocol import Outputs
from samebit.workers.resources import available_memory, usable_cores
from tests.programs import ROOT, run_python
from tests.workers.driver import Driver, request, token_ids
from tests.workers.loading.files import SIZES, start_bare
from tests.workers.published import PUBLISHED

GIB = 2**30
BLOCK_BYTES = 2 * 2 * 2 * 12 * 16 * 4  # the tiny Llama's, if nothing is padded
V2 = {"proc/self/cgroup": "0::/pod/app"}
V1 = {"proc/self/cgroup": "4:memory:/docker/abc\n3:cpu,cpuacct:/docker/abc\n1:name=systemd:/"}


def machine(root, files):
    meminfo = f"MemTotal: 99999999 kB\nMemAvailable: {16 * GIB // 1024} kB"
    for name, text in ({"proc/meminfo": meminfo} | files).items():
        path = root / (name if name.startswith("proc") else f"sys/fs/cgroup/{name}")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"{text}\n")
    return root


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({}, 8),
        (V2 | {"pod/app/cpu.max": "max 100000"}, 8),
        (V2 | {"pod/app/cpu.max": "250000 100000"}, 3),
        (V2 | {"pod/app/cpu.max": "10000 100000"}, 1),
        (V2 | {"pod/app/cpu.max": "6400000 100000"}, 8),
        (V2 | {"pod/app/cpu.max": "max 100000", "pod/cpu.max": "200000 100000"}, 2),
        (V1 | {"cpu/cpu.cfs_quota_us": 400000, "cpu/cpu.cfs_period_us": 100000}, 4),
        (V1 | {"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100000}, 8),
    ],
)
def test_cores_follow_the_affinity_mask_and_the_quota(tmp_path, monkeypatch, files, cores):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)), raising=False)
    assert usable_cores(machine(tmp_path, files)) == cores


@pytest.mark.parametrize(
    ("files", "gibibytes"),
    [
        ({}, 16),
        (V2 | {"pod/app/memory.max": "max", "pod/app/memory.current": GIB}, 16),
        (V2 | {"pod/memory.max": 4 * GIB, "pod/memory.current": GIB}, 3),
        (V2 | {"memory.high": 2 * GIB, "memory.current": 3 * GIB}, 0),
        (
            V2
            | {"memory.max": 4 * GIB, "memory.current": 4 * GIB}
            | {"memory.stat": f"anon {GIB}\ninactive_file {GIB}\nactive_file {2 * GIB}"},
            3,
        ),
        (
            V1
            | {"memory/memory.limit_in_bytes": 8 * GIB, "memory/memory.usage_in_bytes": 3 * GIB}
            | {"memory/memory.stat": f"inactive_file 0\ntotal_inactive_file {GIB}"},
            6,
        ),
        (V1 | {"memory/memory.limit_in_bytes": 2**63, "memory/memory.usage_in_bytes": GIB}, 16),
    ],
)
def test_memory_follows_the_host_and_the_container(tmp_path, files, gibibytes):
    assert available_memory(machine(tmp_path, files)) == gibibytes * GIB


def test_the_pool_takes_half_of_what_is_free_and_may_hold_less_than_the_context(tiny, monkeypatch):
    monkeypatch.setattr(sizing, "available_memory", lambda: 20 * BLOCK_BYTES)
    with Driver(tiny(), num_blocks=None, max_num_seqs=1) as sized:
        assert (
            1 <= sized.info.kv_pools[0].num_blocks <= 10 and sized.info.model.max_model_len == 1024
        )
        assert len(sized.run([request([5, 6])], 3)[0].tokens) == 3
    with Driver(tiny(), num_blocks=None, kv_cache_memory_bytes=10 * BLOCK_BYTES) as given:
        assert given.info.kv_pools[0].num_blocks == sized.info.kv_pools[0].num_blocks


def test_sizes_that_cannot_work_are_refused_with_the_numbers(tiny, monkeypatch):
    with pytest.raises(ValueError, match=r"max_model_len is 1,025.* at most 1,024"):
        Driver(tiny(), max_model_len=1025)
    with pytest.raises(ValueError, match="kv_cache_memory_bytes is 100, but one block"):
        Driver(tiny(), num_blocks=None, kv_cache_memory_bytes=100)
    monkeypatch.setattr(sizing, "available_memory", lambda: 0)
    with pytest.raises(ValueError, match="no memory for the KV cache"):
        Driver(tiny(), num_blocks=None)


@pytest.mark.parametrize(
    ("options", "size"),
    [
        ({}, "86.99"),  # of 46,702,526,464 weights in matrices
        ({"tensor_parallel_size": 2}, "86.99"),
        ({"data_parallel_size": 2}, "173.98"),
        ({"dtype": "float32"}, "173.98"),
        ({"quantization": "q4_0"}, "24.47"),
    ],
)
def test_a_model_too_large_is_refused_with_both_sizes_before_it_takes_memory(
    tmp_path, monkeypatch, options, size
):
    (tmp_path / "config.json").write_text(json.dumps(PUBLISHED["Mixtral-8x7B-v0.1"]))
    monkeypatch.setattr(footprint, "available_memory", lambda: 20 * GIB)
    monkeypatch.delattr(CpuBackend, "matrix")
    with pytest.raises(ValueError, match=f"need {size} GiB of this machine's memory, but 20.00 G"):
        start_bare(tmp_path, load_format="dummy", **options)


@pytest.mark.parametrize("has_draft", [False, True])
@pytest.mark.parametrize("on_gpu", [False, True])
def test_the_limit_is_what_the_weights_take(tiny, monkeypatch, has_draft, on_gpu):
    model = tiny("granitemoe", **SIZES)
    drafting = dict(draft_model=model, draft_quantization="q8_0") if has_draft else {}

    def taken(room):
        monkeypatch.setattr(footprint, "available_memory", lambda: 0 if on_gpu else room)
        monkeypatch.setattr(CpuBackend, "spare_device_bytes", lambda *_: room if on_gpu else None)
        with Driver(model, **drafting) as driver:
            return driver.info.weight_bytes + driver.info.draft_weight_bytes

    exact = taken(GIB)
    assert taken(exact) == exact
    with pytest.raises(ValueError, match="MiB of a GPU's" if on_gpu else "MiB of this machine's"):
        taken(int(0.99 * exact))


def test_a_config_that_overstates_its_files_is_not_called_too_large(tiny, monkeypatch):
    monkeypatch.setattr(footprint, "available_memory", lambda: 2**20)
    with pytest.raises(ValueError, match="but the model's config needs"):
        start_bare(tiny(), hf_overrides={"intermediate_size": 100_000})


def test_an_encoders_step_holds_its_longest_sequence(tiny):
    with Driver(tiny("bert"), max_num_batched_tokens=16) as driver:
        assert driver.info.max_num_batched_tokens == driver.info.model.max_model_len == 130


def test_without_a_driver_auto_is_the_cpu_and_cuda_is_refused(monkeypatch):
    monkeypatch.setattr(device, "_DRIVER_FILES", ())
    assert device.resolve_device("auto") == "cpu"
    with pytest.raises(ValueError, match="no GPU is visible"):
        device.resolve_device("cuda")


def peak_growth_while_scoring(folder):
    def peak():
        status = Path("/proc/self/status").read_text().split()
        return 1024 * int(status[status.index("VmHWM:") + 1])

    before = peak()
    sizes = dict(max_num_seqs=256, num_blocks=None, kv_cache_memory_bytes=2 * GIB)
    with Driver(folder, load_format="dummy", **sizes) as driver:
        (answer,) = driver.run([request(token_ids(8000), Outputs(prompt_logprobs=1))], chunk=512)
    assert len(answer.scores("prompt_logprobs")) == 7999
    return peak() - before


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak resident size from /proc")
def test_memory_follows_use_and_not_the_pool_or_the_prompt_times_the_vocabulary(tmp_path):
    """The prompt's logits would take 1.6 GB, the pool 2 GiB, and the tables of ids 143 MB."""
    config = dict(model_type="llama", vocab_size=49152, max_position_embeddings=131072)
    config |= dict(hidden_size=32, intermediate_size=32, num_hidden_layers=1, num_attention_heads=1)
    (tmp_path / "config.json").write_text(json.dumps(config))
    script = f"import sys, {__name__} as test; print(test.peak_growth_while_scoring(sys.argv[1]))"
    grown = int(run_python("-c", script, tmp_path, cwd=ROOT))
    assert 20 * 2**20 < grown < 70 * 2**20  # one slice of logits takes 24 MiB
