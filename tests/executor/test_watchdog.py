"""The watchdog over stand-ins for Ray's ranks and for a GPU. `test_replica.py` has the rest."""

import threading
import time
from contextlib import closing
from types import SimpleNamespace

import pytest

from samebit.executor import watchdog as watchdog_module
from samebit.executor.activity import Activity
from samebit.executor.watchdog import StepWatchdog


def step_of(rows, patches=0):
    tile = SimpleNamespace(start=0, stop=patches, tile=SimpleNamespace(num_patches=patches))
    return SimpleNamespace(starts=[0], counts=[rows], tower_work=[tile])


def test_the_cpu_time_of_earlier_steps_is_not_held_against_a_long_one():
    readings, stalls = [], []

    def rank_activity():
        """The first is from before an hour of short steps."""
        readings.append(Activity(3600.0 if readings else 1.0, is_active=True))
        return readings[-1:]

    def long_step(step):
        while len(readings) < 3:
            time.sleep(0.01)

    info = SimpleNamespace(cpu_isa="portable", weight_bytes=1, model=SimpleNamespace(hidden_size=8))
    ranks = SimpleNamespace(infos=[info], submit=long_step, rank_activity=rank_activity)
    with closing(StepWatchdog(ranks, 0.2, stalls.append)) as watchdog:
        watchdog.submit(step_of(1))
    assert stalls == []


@pytest.mark.parametrize(
    ("step", "is_stall"),
    [(step_of(8192), False), (step_of(1, patches=8192), False), (step_of(1), True)],
)
def test_a_wait_for_a_gpu_is_a_stall_only_once_it_outlasts_the_step_s_arithmetic(
    monkeypatch, step, is_stall
):
    def wait_for_gpu():
        stalled.wait(30 if is_stall else 1.5)

    monkeypatch.setattr(watchdog_module, "_GPU", (1e12, 0.0))  # no time to spare for compiling
    monkeypatch.setattr(watchdog_module, "read_activity", lambda _: Activity(1.0, is_active=False))
    stalled, model = threading.Event(), SimpleNamespace(hidden_size=4096)
    gpu = SimpleNamespace(
        infos=[SimpleNamespace(cpu_isa=None, weight_bytes=16e9, model=model)],
        submit=lambda step: None,
        collect=wait_for_gpu,
        rank_activity=list,
    )
    with closing(StepWatchdog(gpu, 0.2, lambda cause: stalled.set())) as watchdog:
        watchdog.submit(step)
        watchdog.collect()
    assert stalled.is_set() == is_stall
