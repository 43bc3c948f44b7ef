import json
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from samebit.frontend.core_client.weight_staging import StagedUpdate


@pytest.fixture
def scratch(tmp_path):
    (tmp_path / "scratch").mkdir()
    return tmp_path / "scratch"


def stage_weights(weights, scratch):
    with StagedUpdate(scratch) as update:
        update.add(weights)
    return update.folder


def read(folder):
    files = Path(folder).iterdir()
    return {name: value.tolist() for file in files for name, value in load_file(file).items()}


def test_tensors_are_staged_whatever_their_storage(scratch):
    weight = torch.nn.Parameter(torch.arange(6.0).reshape(2, 3))
    given = {"a": weight, "tied": weight, "turned": weight.T, "half": weight[1].bfloat16()}
    given["numpy"] = np.arange(3, dtype=">f4")[::-1]
    assert read(stage_weights(given, scratch)) == {k: v.tolist() for k, v in given.items()}


def test_an_iterator_may_reuse_one_buffer_and_is_written_as_it_goes(scratch):
    buffer, files_written = torch.zeros(2), []

    def pairs():
        for number in range(6):
            files_written.append(len(list(scratch.glob("*/*"))))
            yield f"w{number}", buffer.fill_(number)

    assert read(stage_weights(pairs(), scratch)) == {f"w{n}": [n, n] for n in range(6)}
    assert files_written == list(range(6))


def failing_pairs():
    yield from ((name, torch.ones(1)) for name in "ab")
    raise KeyError("the trainer failed")


@pytest.mark.parametrize(
    ("weights", "error", "message"),
    [
        (failing_pairs(), KeyError, "the trainer failed"),
        ([(name, torch.ones(1)) for name in "aba"], ValueError, "'a' twice"),
        ({"a": torch.ones(1), "b": [1.0]}, ValueError, "'b' must be a tensor"),
        ({"a": torch.ones(1, device="meta")}, ValueError, "'a' is a meta"),
        ([torch.ones(2)], ValueError, r"item 0 .* not a \(name, tensor\) pair"),
        (torch.nn.Linear(1, 1), ValueError, "named_parameters"),
        ("no/such/folder", ValueError, "neither a folder"),
        (Path(__file__).parent, ValueError, "no safetensors file"),
    ],
)
def test_a_bad_update_leaves_nothing_behind(scratch, weights, error, message):
    with pytest.raises(error, match=message):
        stage_weights(weights, scratch)
    assert not list(scratch.iterdir())


def test_a_folder_is_copied_by_its_index_and_outlives_the_original(scratch, tmp_path):
    for name in ("a", "b", "stale"):
        save_file({name: torch.ones(1)}, tmp_path / f"{name}.safetensors")
    index = {"weight_map": {"a": "a.safetensors", "b": "b.safetensors"}}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    staged = stage_weights(tmp_path, scratch)
    (tmp_path / "a.safetensors").write_bytes(b"overwritten in place")
    (tmp_path / "b.safetensors").unlink()
    assert read(staged) == {"a": [1.0], "b": [1.0]}
    with pytest.raises(ValueError, match=r"missing: b\.safetensors"):
        stage_weights(tmp_path, scratch)
