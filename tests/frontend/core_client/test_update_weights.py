import asyncio
import re
import shutil
from pathlib import Path

import psutil
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from samebit import AsyncLLM, SamplingParams
from tests.checkpoints import tensors_of
from tests.engines import bits, generate, start, verify
from tests.released.checkpoints import save

PROMPT = "a prompt that is long enough to fill a few blocks of the prefix cache"
PARAMS = SamplingParams(seed=1, max_tokens=12, ignore_eos=True, logprobs=1)
NORM, QUERY = "model.norm.weight", "model.layers.0.self_attn.q_proj.weight"


def state(llm):
    return llm.fingerprint, bits(generate(llm, PROMPT, PARAMS))


def fresh_state(folder):
    with start(folder) as llm:
        return state(llm)


@pytest.fixture(scope="module")
def old(tiny):
    return fresh_state(tiny())


@pytest.fixture(scope="module")
def new(tiny, old):
    fresh = fresh_state(tiny(seed=1))
    assert fresh[0] != old[0] and fresh[1][0]["outputs"] != old[1][0]["outputs"]
    return fresh


@pytest.mark.parametrize(
    "args",
    [
        dict(multiprocess=True),
        dict(tensor_parallel_size=3),
        pytest.param(dict(multiprocess=True, tensor_parallel_size=2), marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_an_update_gives_the_bits_and_fingerprint_of_a_fresh_load(tiny, old, new, args):
    with start(tiny(), **args) as llm:
        [first], [second] = generate(llm, PROMPT, PARAMS), generate(llm, PROMPT, PARAMS)
        assert second.num_cached_tokens
        llm.update_weights(tensors_of(tiny(seed=1)))
        assert generate(llm, PROMPT, PARAMS)[0].num_cached_tokens == 0
        assert state(llm) == new
        assert verify(llm, [first])[0].other_fingerprint
        llm.update_weights(tiny(max_shard_size="50KB"))
        assert state(llm) == old
        assert verify(llm, [first])[0].ok


@pytest.mark.parametrize(
    ("family", "config"),
    [("llama", {"tie_word_embeddings": True}), ("qwen2", {}), ("qwen3", {}), ("gpt2", {})],
)
def test_a_torch_module_is_taken_as_it_is(tiny, family, config):
    """A state_dict holds tied tensors twice, and named_parameters once."""
    folders = [tiny(family, **config), tiny(family, seed=1, **config)]
    first, second = map(transformers.AutoModelForCausalLM.from_pretrained, folders)
    with start(folders[0]) as llm:
        before = state(llm)
        llm.update_weights(second.named_parameters())
        assert state(llm) == fresh_state(folders[1])
        llm.update_weights(first.state_dict())
        assert state(llm) == before


def test_float32_master_weights_update_a_bfloat16_engine(tiny):
    with start(tiny(dtype="bfloat16")) as llm:
        llm.update_weights(tensors_of(tiny(seed=1)))
        assert state(llm) == fresh_state(tiny(dtype="bfloat16", seed=1))


def test_a_partial_update_changes_only_its_tensors(tiny, old, tmp_path):
    change = {name: tensors_of(tiny(seed=1))[name] for name in (NORM, QUERY)}
    folder = shutil.copytree(tiny(), tmp_path / "mixed")
    save_file(tensors_of(tiny()) | change, folder / "model.safetensors")
    with start(tiny(), tensor_parallel_size=2) as llm:
        llm.update_weights(change.items())
        assert state(llm) == fresh_state(folder) != old


def test_an_encoder_is_updated_too(tiny):
    def embed(llm):
        return llm.fingerprint, llm.embed("some text", use_tqdm=False)[0].outputs.embedding

    with start(tiny("bert")) as llm, start(tiny("bert", seed=1)) as fresh:
        assert embed(llm)[1] != embed(fresh)[1]
        llm.update_weights(tiny("bert", seed=1))
        assert embed(llm) == embed(fresh)


@pytest.mark.parametrize("size", [1, 2])
def test_a_bad_update_leaves_the_old_weights_whole(tiny, old, tmp_path, size):
    good = tensors_of(tiny(seed=1))

    def failing():
        yield from good.items()
        raise ValueError("the trainer failed")

    cut_off = tmp_path / "model.safetensors"
    cut_off.write_bytes(Path(tiny(seed=1), "model.safetensors").read_bytes()[:-8])
    bad_updates = {
        "zzz.weight": good | {"zzz.weight": torch.ones(3)},
        NORM: good | {NORM: torch.ones(3)},
        QUERY: good | {QUERY: good[QUERY].to(torch.int8)},
        "the trainer failed": failing(),
        "safetensors": tmp_path,
        "no tensors": {},
    }
    with start(tiny(), tensor_parallel_size=size) as llm:
        for cause, update in bad_updates.items():
            with pytest.raises(ValueError, match=cause):
                llm.update_weights(update)
            llm.reset_prefix_cache()
            assert state(llm) == old


def test_damaged_files_are_refused_by_their_own_names_and_cost_nothing(tiny, old, new, tmp_path):
    whole = Path(tiny(seed=1), "model.safetensors").read_bytes()
    sharded = Path(tiny(seed=1, max_shard_size="50KB"))
    shards = sorted(sharded.glob("*.safetensors"))
    first_two = {shard.name: shard.read_bytes() for shard in shards[:2]}
    every_file = {file.name: file.read_bytes() for file in sharded.iterdir()}
    assert len(shards) > 2
    cases = [
        ({"model.safetensors": whole + b"\n"}, "model.safetensors"),
        ({"model.safetensors": whole[: len(whole) // 2] + whole}, "model.safetensors"),
        (first_two, ""),
        (every_file | {shards[1].name: first_two[shards[1].name][:-8]}, shards[1].name),
        ({"a.safetensors": whole, "b.safetensors": whole}, "b.safetensors"),
    ]
    with start(tiny()) as llm:
        for number, (files, culprit) in enumerate(cases):
            (folder := tmp_path / str(number)).mkdir()
            for name, data in files.items():
                (folder / name).write_bytes(data)
            with pytest.raises(ValueError, match=re.escape(str(folder / culprit))):
                llm.update_weights(folder)
            assert state(llm) == old
        llm.update_weights(sharded)
        assert state(llm) == new


def test_requests_around_an_update_each_see_one_version(tiny):
    long = SamplingParams(seed=1, max_tokens=400, ignore_eos=True, logprobs=0)

    async def finish(stream):
        return [output async for output in stream][-1]

    async def run():
        async with start(tiny(), face=AsyncLLM) as engine:
            stream = engine.generate(PROMPT, long)
            assert not (await anext(stream)).finished
            first = asyncio.create_task(finish(stream))
            update, others = asyncio.create_task(engine.update_weights(tiny(seed=1))), []
            while not update.done():
                others.append(asyncio.create_task(finish(engine.generate(PROMPT, PARAMS))))
                await asyncio.sleep(0.02)
            await update
            return await asyncio.gather(first, *others, finish(engine.generate(PROMPT, PARAMS)))

    outputs = asyncio.run(run())
    assert outputs[0].fingerprint != outputs[-1].fingerprint
    with start(tiny()) as before, start(tiny(seed=1)) as after:
        pairs = zip(verify(before, outputs), verify(after, outputs), strict=True)
        assert all(first.ok != second.ok for first, second in pairs)


def test_a_restart_keeps_every_update_though_the_trainer_deleted_its_files(tiny, new, tmp_path):
    folder = shutil.copytree(tiny(seed=1), tmp_path / "checkpoint")
    weights = tensors_of(tiny(seed=1))
    save_file(weights | {NORM: weights[NORM] * 2}, folder / "model.safetensors")
    others = set(psutil.Process().children())
    with start(tiny(), multiprocess=True) as llm:
        llm.update_weights(folder)
        llm.update_weights({NORM: weights[NORM]})
        shutil.rmtree(folder)
        for child in set(psutil.Process().children()) - others:
            child.kill()
        assert state(llm) == new
        assert llm.stats().restarts == 1


def test_a_sentence_transformers_folder_brings_its_dense_weights_even_through_a_crash(tmp_path):
    old, new = (Path(save(tmp_path / name, "bert pipeline")) for name in ("old", "new"))
    for path in new.rglob("*.safetensors"):
        save_file({name: -value for name, value in load_file(path).items()}, path)
    with start(new) as fresh:
        [expected] = fresh.embed("w5 w6", use_tqdm=False)
    others = set(psutil.Process().children())
    with start(old, multiprocess=True) as llm:
        llm.update_weights(new)
        llm.update_weights(new / "model.safetensors")  # which must not replace the whole first
        (core,) = set(psutil.Process().children()) - others
        core.kill()
        [output] = llm.embed("w5 w6", use_tqdm=False)
        assert (output.outputs, output.fingerprint) == (expected.outputs, expected.fingerprint)

        (new / "modules.json").unlink()
        (new / "2_Dense").rename(new / "7_Dense")
        with pytest.raises(ValueError, match="no place for"):
            llm.update_weights(new)
