"""Adapters' folders as people save, change and break them."""

import json
import os
import re
import shutil
from argparse import Namespace
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from samebit import LoRARequest, RequestError
from tests.checkpoints import edited, tensors_of
from tests.engines import bits, generate, one, sampled, start
from tests.workers.adapters.making import PROMPT, logits, save_adapter
from tests.workers.loading.files import start_bare, write_gguf

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
Q = "base_model.model.model.layers.0.self_attn.q_proj"


def refusal(llm, folder):
    with pytest.raises(RequestError, match="the adapter 'bad' cannot be used") as error:
        generate(llm, PROMPT, sampled(1), lora_request=LoRARequest("bad", 1, folder))
    return str(error.value)


def with_tensors(adapter, folder, change):
    shutil.copytree(adapter.path, folder)
    save_file(change(load_file(folder / WEIGHTS)), folder / WEIGHTS)
    return folder


@pytest.mark.parametrize(
    ("setting", "value", "words"),
    [
        *(
            (setting, value, f"{setting}={value!r}")
            for setting, value in [
                ("peft_type", "IA3"),
                ("use_qalora", True),
                ("lora_bias", True),
                ("modules_to_save", ["score"]),
                ("alora_invocation_tokens", [5]),
                ("trainable_token_indices", [0]),
                ("layer_replication", [[0, 2], [1, 2]]),
                ("target_parameters", ["mlp.experts.down_proj"]),
                ("init_lora_weights", "pissa_niter_4"),
                ("init_lora_weights", "olora"),
                ("of_a_later_release", 1),
            ]
        ),
        ("r", 8, "has shape [16, 256], but the model and adapter_config.json need [8, 256]"),
        ("r", 0, "`$.r`"),
        ("lora_alpha", float("nan"), "`$.lora_alpha`"),
        ("rank_pattern", {"k_proj": 17}, "has rank 17, but max_lora_rank is 16"),
        ("alpha_pattern", {"(": 1}, "broken pattern"),
        ("target_modules", ["q_proj"], "leaves out by its target_modules"),
    ],
)
def test_a_setting_that_is_not_followed_is_refused_by_name(
    llm, adapters, tmp_path, setting, value, words
):
    folder = edited(adapters[0].path, tmp_path / "copy", CONFIG, **{setting: value})
    assert words in refusal(llm, folder)


@pytest.mark.parametrize(
    ("family", "config", "words"),
    [
        ("qwen2", dict(bias="lora_only"), "(bias='lora_only')"),
        ("llama", dict(use_dora=True), "use_dora=True"),
        ("mixtral", dict(), "target_parameters="),
        (
            "cohere",
            dict(target_modules=["embed_tokens"], ensure_weight_tying=True),
            "ensure_weight",
        ),
    ],
)
def test_what_peft_really_saves_for_a_feature_that_we_lack(tiny, tmp_path, family, config, words):
    save_adapter(tiny(family), tmp_path, **config)
    with start(tiny(family), enable_lora=True) as llm:
        assert words in refusal(llm, tmp_path)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda rows: rows.bfloat16(), None),
        (lambda rows: rows.half().float(), None),
        (lambda rows: torch.cat([rows[:-1], rows[-1:] * 1.02]), "differs from the model's own"),
        (lambda rows: torch.cat([rows, rows[:1]]), "cannot add tokens"),
    ],
)
def test_a_saved_copy_of_the_embedding_must_be_the_models(
    llm, model, adapters, tmp_path, change, words
):
    rows = tensors_of(model)["model.embed_tokens.weight"]
    copy = {"base_model.model.model.embed_tokens.base_layer.weight": change(rows)}
    folder = with_tensors(adapters[2], tmp_path / "copy", lambda tensors: tensors | copy)
    if words:
        assert words in refusal(llm, folder)
    else:
        assert llm.fingerprint_with(LoRARequest("a", 1, folder)) == llm.fingerprint_with(
            adapters[2]
        )


@pytest.mark.parametrize("name", ["lm_head", "model.embed_tokens"])
def test_after_an_update_a_saved_copy_must_be_of_the_new_weight(model, adapters, tmp_path, name):
    def holding(copy, folder):
        def change(tensors):
            return {key: value for key, value in tensors.items() if ".lora_" in key} | copy

        return with_tensors(adapters[1], tmp_path / folder, change)

    key = f"base_model.model.{name}.base_layer.weight"
    weights = tensors_of(model)
    rows = weights[f"{name}.weight"]
    bare = LoRARequest("bare", 3, holding({}, "bare"))
    old, new = holding({key: rows}, "old"), holding({key: -rows}, "new")
    with start(model, enable_lora=True) as llm:
        llm.fingerprint_with(LoRARequest("old", 1, old))
        llm.update_weights({f"{name}.weight": -rows})
        llm.update_weights({"model.norm.weight": weights["model.norm.weight"]})
        assert torch.equal(logits(llm, LoRARequest("new", 2, new)), logits(llm, bare))
        assert "differs from the model's own" in refusal(llm, old)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda t: {}, "changes none of the model's weights"),
        (lambda t: {k: v for k, v in t.items() if k != f"{Q}.lora_B.weight"}, "q_proj.lora_B"),
        (lambda t: t | {f"{Q}.lora_A.weight": torch.full((16, 128), torch.nan)}, "holds NaN"),
        (lambda t: t | {f"{Q}.lora_A.weight": torch.ones(16, 128).int()}, "stored as I32"),
        (lambda t: t | {f"{Q}.lora_magnitude_vector": torch.ones(128)}, "lora_magnitude_vector"),
        (lambda t: {k.replace("s.1.", "s.2."): v for k, v in t.items()}, "layers.2"),
    ],
)
def test_tensors_that_do_not_fit_are_named(llm, adapters, tmp_path, change, words):
    assert words in refusal(llm, with_tensors(adapters[0], tmp_path / "copy", change))


def test_missing_and_broken_files_are_named(llm, adapters, tmp_path):
    assert "is not a folder" in refusal(llm, tmp_path / "absent")
    assert CONFIG in refusal(llm, tmp_path)
    folder = shutil.copytree(adapters[0].path, tmp_path / "copy")
    os.truncate(folder / WEIGHTS, (folder / WEIGHTS).stat().st_size - 1)
    assert "is cut off" in refusal(llm, folder)
    whole = Path(adapters[0].path, WEIGHTS).read_bytes()
    (folder / WEIGHTS).write_bytes(whole[: len(whole) // 2] + whole)  # a restarted download
    assert f"{WEIGHTS} is damaged" in refusal(llm, folder)
    assert f"but {folder} has one" in refusal(llm, tmp_path)
    (folder / WEIGHTS).rename(folder / "adapter_model.bin")
    assert "is damaged" in refusal(llm, folder)
    (folder / "adapter_model.bin").unlink()
    assert f"has no {WEIGHTS}" in refusal(llm, folder)


def test_an_older_file_of_tensors_loads_and_one_with_other_objects_does_not(
    llm, adapters, tmp_path
):
    folder = shutil.copytree(adapters[1].path, tmp_path / "copy")
    tensors = {
        re.sub(r"lora_\w*[AB]", r"\g<0>.default", name): tensor.bfloat16()
        for name, tensor in load_file(folder / WEIGHTS).items()
    }
    (folder / WEIGHTS).unlink()
    torch.save(tensors, folder / "adapter_model.bin")
    assert llm.fingerprint_with(LoRARequest("a", 1, folder)) == llm.fingerprint_with(adapters[1])
    torch.save(tensors | {"arguments": Namespace()}, folder / "adapter_model.bin")
    assert "more than named tensors (UnpicklingError)" in refusal(llm, folder)


def test_a_bad_choice_refuses_the_whole_call(llm, model, adapters):
    before = llm.stats()
    with pytest.raises(RequestError, match="lora_request has 1 entries for 2 prompts"):
        generate(llm, ["a", "b"], sampled(1), lora_request=adapters[:1])
    with pytest.raises(RequestError, match="index 1: lora_request must be a LoRARequest"):
        generate(llm, ["a", "b"], sampled(1), lora_request=[None, adapters[0].path])
    assert llm.stats() == before
    with pytest.raises(RequestError, match="lora_path must be a folder"):
        LoRARequest("a", 1)
    with start(model) as plain, pytest.raises(RequestError, match="enable_lora=True"):
        generate(plain, "a", sampled(1), lora_request=adapters[0])


def test_other_spellings_of_one_adapter_give_one_result(llm, adapters, tmp_path):
    def respell(tensors):
        return {k.removeprefix("base_model.model.model."): v.bfloat16() for k, v in tensors.items()}

    folder = with_tensors(adapters[0], tmp_path / "copy", respell)
    config = {"r": 16, "lora_alpha": 6.0, "enable_lora": None, "merge_weights": False}
    (folder / CONFIG).write_text(json.dumps(config), encoding="utf-8-sig")
    (folder / "model.safetensors").write_bytes(b"a trainer's checkpoint")
    outputs = generate(
        llm,
        [PROMPT] * 2,
        sampled(logprobs=0),
        lora_request=[adapters[0], LoRARequest("b", 2, folder)],
    )
    assert bits(outputs[:1]) == bits(outputs[1:])


def test_a_changed_folder_gives_another_fingerprint_unless_the_adapter_was_added(
    llm, adapters, tmp_path
):
    def run(adapter):
        return bits([one(llm, PROMPT, sampled(logprobs=0), lora_request=adapter)])

    def overwrite(source):  # in place, and with the times of the old files
        for name in (CONFIG, WEIGHTS):
            (tmp_path / name).write_bytes(Path(source.path, name).read_bytes())
            os.utime(tmp_path / name, (1, 1))

    moving = LoRARequest("moving", 7, tmp_path)
    for source in adapters[:2]:
        overwrite(source)
        assert run(moving) == run(source)
    assert llm.add_lora(moving) and llm.list_loras() == {7}
    overwrite(adapters[2])
    assert run(moving) == run(adapters[1])
    assert run(replace(moving, load_inplace=True)) == run(moving) == run(adapters[2])
    assert llm.remove_lora(7) and not llm.remove_lora(7)


def test_the_scale_is_part_of_the_fingerprint(llm, adapters, tmp_path):
    louder = LoRARequest("a", 1, edited(adapters[0].path, tmp_path / "copy", CONFIG, lora_alpha=7))
    assert llm.fingerprint_with(louder) != llm.fingerprint_with(adapters[0])
    assert not torch.equal(logits(llm, louder), logits(llm, adapters[0]))


@pytest.mark.parametrize("kind", ["Q8_0", "Q4_0"])
def test_a_copy_of_an_embedding_that_is_stored_quantized_must_be_the_models(
    model, adapters, tmp_path, kind
):
    rows = tensors_of(model)["model.embed_tokens.weight"].float()
    floats = shutil.copytree(model, tmp_path / "floats")
    stored = load_file(floats / "model.safetensors")
    save_file({name: x.float() for name, x in stored.items()}, floats / "model.safetensors")

    def with_copy(name, values):
        copy = {"base_model.model.model.embed_tokens.base_layer.weight": values}
        return with_tensors(adapters[0], tmp_path / name, lambda tensors: tensors | copy)

    with start_bare(write_gguf(floats, tmp_path / "a.gguf", kind), enable_lora=True) as llm:
        same = LoRARequest("a", 1, with_copy("same", rows))
        assert llm.fingerprint_with(same) == llm.fingerprint_with(adapters[0])
        trained = with_copy("trained", torch.cat([rows[:-1], rows[:1]]))
        assert "differs from the model's own" in refusal(llm, trained)
