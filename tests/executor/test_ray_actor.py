"""A Ray actor's choice of GPU, with a stand-in for Ray. `scripts/ray_two_nodes.py` has the rest."""

import runpy
import sys
from types import SimpleNamespace

import msgspec
import pytest

from samebit.executor.messages import Start
from samebit.executor.rank import Rank
from samebit.workers.protocol import Placement, WorkerConfig


@pytest.mark.parametrize(
    ("assigned", "visible", "index"),
    [
        (["3"], "3", 0),
        ([3], None, 3),
        (["6"], "4,6,7", 1),
        (["GPU-b"], "GPU-a,GPU-b", 1),
        ([], "", 0),
    ],
)
def test_a_rank_takes_the_gpu_that_ray_gave_it(monkeypatch, assigned, visible, index):
    ray = SimpleNamespace(get_gpu_ids=lambda: assigned, method=lambda **options: lambda f: f)
    monkeypatch.setitem(sys.modules, "ray", ray)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    monkeypatch.setattr(Rank, "handle", lambda self, start: start.placements[1].gpu_index)
    actor = runpy.run_module("samebit.executor.ray_actor")["RankActor"](1, 2, "127.0.0.1")
    start = Start([WorkerConfig(model="any")] * 2, [Placement(0, 2), Placement(1, 2)])
    assert msgspec.msgpack.decode(actor.handle(msgspec.msgpack.encode(start))) == index
