"""The watchdog over ranks whose activity is reported late, as Ray's is."""

import time
from contextlib import closing
from types import SimpleNamespace

from samebit.executor.activity import Activity
from samebit.executor.watchdog import StepWatchdog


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
        watchdog.submit(SimpleNamespace(starts=[0], counts=[1]))
    assert stalls == []
