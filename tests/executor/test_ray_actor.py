"""Ranks' GPUs and files, with a stand-in for Ray. `scripts/ray_two_nodes.py` has the rest."""

import importlib
import runpy
import shutil
import sys
from types import SimpleNamespace
from unittest import mock

import msgspec
import pytest

from samebit.executor.interface import ArgumentError, ReplicaPlace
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
    start = Start([WorkerConfig(model="any")] * 2, [Placement(2)] * 2)
    assert msgspec.msgpack.decode(actor.handle(msgspec.msgpack.encode(start))) == index


def test_a_node_whose_copy_of_the_model_has_other_weights_is_refused(tiny, tmp_path):
    ray = mock.Mock(method=lambda **options: lambda f: f)
    with mock.patch.dict(sys.modules, {"ray": ray, "ray.util.scheduling_strategies": ray}):
        module = importlib.import_module("samebit.executor.ray_ranks")
    model = tiny()

    def find_models(other_copy):
        """The second node sees `other_copy` at the model's path."""
        actor = module.RankActor(0, 2, "")
        ranks = module.RayRanks(WorkerConfig(model=model), ReplicaPlace(), 30)
        ranks._addresses = ["first", "second"]
        ranks._ask_nodes = lambda method, folder, *rest: [
            getattr(actor, method)(str(seen), *rest) for seen in (folder, other_copy)
        ]
        return ranks._find_models()

    copy = shutil.copytree(model, tmp_path / "copy", copy_function=shutil.copyfile)
    assert find_models(copy) == [model, str(copy)]
    with pytest.raises(
        ArgumentError, match=r"model\.safetensors on the Ray node at second differs"
    ):
        find_models(tiny(seed=1))
