"""Every row of `TOWERS` in `checkpoints.py`: near transformers, and equal to itself."""

import json
import os
import shutil
from copy import deepcopy
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
import torch
import transformers
from peft import PeftModel

from samebit import RequestError, SamplingParams
from samebit.kernels.cpu.backend import available_isas
from samebit.workers import images, towers
from samebit.workers.graph import lowering
from scripts.bench import gguf_files
from tests.checkpoints import (
    SMOLVLM,
    TOWERS,
    edited,
    model_of,
    processor_of,
    save_tiny,
    tensors_of,
    with_tensors,
)
from tests.engines import bits, generate, greedy, is_idle, one, sampled, start
from tests.images import picture, prompt_with
from tests.workers.adapters.making import save_adapter

HEAD = "ForImageTextToText"
WIDE, TALL, SMALL = picture(97, 41), picture(50, 83, 1), picture(30, 30, 2)
PARTS = [
    ("Is this ", WIDE, "\n\nlike that", TALL, "? Then say so in a few words."),
    ("Is this ", WIDE, " a cat or is it not one?"),
    (SMALL,),
    ("no image at all, " * 4,),
    (TALL, TALL, "aaaa" * 3),
]
ALL = range(len(PARTS))
_COMMON = dict(max_tokens=6, ignore_eos=True, return_logits=True)
PARAMS = [
    SamplingParams(**_COMMON, seed=0),
    SamplingParams(**_COMMON, seed=1, n=2),
    SamplingParams(**_COMMON, seed=2, prompt_logprobs=1),
    SamplingParams(**_COMMON, seed=3),
    SamplingParams(**_COMMON, seed=4, allowed_token_ids=[5, 6]),  # so that drafts are found
]


def slow_but_for(*names):
    rows = [pytest.param(name, marks=[pytest.mark.slow] * (name not in names)) for name in TOWERS]
    return pytest.mark.parametrize("name", rows)


every_tower = slow_but_for("idefics3")
every_design = slow_but_for("idefics3", "mistral3", "qwen2_5_vl", "qwen3_vl", "gemma3", "gemma4")


def results(llm, name, indices):
    prompts = [prompt_with(name, *PARTS[i]) for i in indices]
    return bits(generate(llm, prompts, [PARAMS[i] for i in indices]))


class Family(NamedTuple):
    name: str
    folder: str
    alone: list

    def run(self, rounds=1, indices=ALL, **args):
        """Asserts that all requests at once give what each gave alone, and returns the stats."""
        if rows := args.get("max_num_batched_tokens"):
            args["max_num_batched_tokens"] = max(rows, TOWERS[self.name].least_rows)
        with start(self.folder, dtype="bfloat16", **args) as llm:
            for _ in range(rounds):
                assert results(llm, self.name, indices) == [self.alone[i] for i in indices]
            assert is_idle(llm.stats())
            return llm.stats()


@pytest.fixture(scope="module")
def load(tiny):
    families = {}

    def get(name):
        if name not in families:
            with start(tiny(name), dtype="bfloat16", enable_prefix_caching=False) as llm:
                families[name] = Family(name, tiny(name), [results(llm, name, [i])[0] for i in ALL])
        return families[name]

    return get


def assert_like_transformers(llm, processor, model, prompt, **options):
    params = greedy(4, return_logits=True, return_prompt_logits=True)
    output = one(llm, prompt, params, **options)
    given = dict(images=[prompt["multi_modal_data"]["image"]], text=[prompt["prompt"]])
    inputs = processor(**given, **prompt.get("mm_processor_kwargs", {}), return_tensors="pt")
    assert output.prompt_token_ids == inputs["input_ids"][0].tolist()
    more = torch.tensor([output.outputs[0].token_ids[:-1]])
    for key, added in dict(input_ids=more, attention_mask=more * 0 + 1).items():
        inputs[key] = torch.cat([inputs[key], added], dim=1)
    for key in {"token_type_ids", "mm_token_type_ids"} & set(inputs):
        inputs[key] = torch.cat([inputs[key], more * 0], dim=1)
    if model.config.model_type == "gemma4_unified":
        # Its forward pass also opens the full layers to an image's later tokens. We follow the
        # masks that it makes for generating, which are Gemma 4's and llama.cpp's.
        rows = model.get_input_embeddings()(inputs["input_ids"])
        kinds = inputs["mm_token_type_ids"]
        masks = model.create_masks_for_generate(model.config, rows, None, None, None, kinds)
        inputs["attention_mask"] = masks
    ours = torch.cat([output.prompt_logits[:-1], output.outputs[0].logits])
    theirs = model(**inputs, use_cache=False).logits[0].detach()
    print(f"largest error: {(ours - theirs).abs().max():.1e}")
    np.testing.assert_allclose(ours, theirs, atol=1e-3, rtol=0)


def test_every_tower_has_a_row():
    with_rows = {towers.TOWERS[row.config.get("model_type", n)] for n, row in TOWERS.items()}
    assert with_rows == set(towers.TOWERS.values())


@pytest.mark.parametrize("name", TOWERS)
def test_ids_and_logits_are_those_of_transformers(tiny, name):
    processor, model = processor_of(name), model_of(tiny(name), HEAD)
    dots = picture(1, 1), "a", picture(1, 1, 1)  # transformers' Mistral 3 fails on a lone token
    odd = [dots, ("b", picture(190, 2)), (picture(5, 150), "c", picture(64, 64))]
    with start(tiny(name)) as llm:
        for parts in (PARTS[0], *odd):
            assert_like_transformers(llm, processor, model, prompt_with(name, *parts))


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings", [{"do_image_splitting": False}, {"size": {"longest_edge": 900}}]
)
def test_smolvlm_has_the_ids_and_logits_of_transformers(settings):
    processor = transformers.AutoProcessor.from_pretrained(SMOLVLM, backend="pil")
    prompt = {
        "prompt": "<|im_start|>User:<image>What is this?<end_of_utterance>\nAssistant:",
        "multi_modal_data": {"image": [picture(16, 7).resize((640, 280))]},
        "mm_processor_kwargs": settings,
    }
    with start(SMOLVLM, dtype="float32") as llm:
        assert_like_transformers(llm, processor, model_of(SMOLVLM, HEAD), prompt)


_GEMMA4_SIZES = dict(patch_size=16, pooling_kernel_size=3)
_QWEN_SIZES = dict(merge_size=2, temporal_patch_size=2)
# Changes to a row: the tower's settings beside transformers' defaults, then those of the image
# processor, of the processor and of the wrapper.
FULL_WIDTH = {
    "gemma3": (
        dict(hidden_size=1152, intermediate_size=4304, num_attention_heads=16, image_size=896),
        dict(size=dict(height=896, width=896), patch_size=14),
        dict(image_seq_length=256),
        dict(mm_tokens_per_image=256),
    ),
    "gemma4": ({}, _GEMMA4_SIZES, {}, {}),
    "gemma4_unified": ({}, dict(patch_size=48), {}, {}),
    "mistral3": (
        dict(model_type="pixtral"),
        dict(size=dict(longest_edge=400), patch_size=14),
        dict(patch_size=14, spatial_merge_size=2),
        dict(spatial_merge_size=2),
    ),
    "qwen2_5_vl": (
        dict(hidden_size=1280, fullatt_block_indexes=[1], out_hidden_size=72),
        dict(_QWEN_SIZES, patch_size=14, max_pixels=150_000),
        {},
        {},
    ),
    "qwen3_vl": (
        dict(deepstack_visual_indexes=[0], out_hidden_size=72),
        dict(_QWEN_SIZES, patch_size=16, max_pixels=150_000),
        {},
        {},
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", FULL_WIDTH)
def test_two_layers_at_full_width_agree_with_transformers(name, tmp_path, monkeypatch):
    def narrow_the_spread(tensors):
        for key in filter(_is_of_tower, tensors):
            if tensors[key].ndim > 1:
                tensors[key] = tensors[key] * 0.1

    row, (vision, resizing, processing, wrapper) = TOWERS[name], FULL_WIDTH[name]
    vision = vision | {"depth" if "qwen" in name else "num_hidden_layers": 2}
    vision |= {"patch_size": 14} if resizing["patch_size"] == 14 else {}
    row = row._replace(
        config=row.config | wrapper | {"vision_config": vision},
        image_processor=row.image_processor | resizing,
        processor_settings=row.processor_settings | processing,
    )
    monkeypatch.setitem(TOWERS, name, row)
    folder = with_tensors(save_tiny(tmp_path / "wide", name), tmp_path / "own", narrow_the_spread)
    prompt = prompt_with(name, "a", picture(50, 33).resize((500, 330)), "b")
    with start(folder) as llm:
        assert_like_transformers(llm, processor_of(name), model_of(folder, HEAD), prompt)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("gemma3", dict(do_pan_and_scan=True, pan_and_scan_min_crop_size=20)),
        ("gemma4", dict(max_soft_tokens=140)),
        ("mistral3", dict(size=dict(longest_edge=50))),
        ("qwen3_vl", dict(size=dict(shortest_edge=4000, longest_edge=9000))),
    ],
)
def test_a_request_resizes_as_the_processor_does(tiny, name, settings):
    prompt = prompt_with(name, *PARTS[0], picture(23, 200)) | {"mm_processor_kwargs": settings}
    with start(tiny(name), mm_processor_kwargs=settings if name != "mistral3" else None) as llm:
        assert_like_transformers(llm, processor_of(name), model_of(tiny(name), HEAD), prompt)


def test_an_image_whose_tokens_see_each_other_must_fit_one_step(tiny):
    refusal = pytest.raises(RequestError, match=r"25 tokens.*raise max_num_batched_tokens")
    with start(tiny("gemma3"), max_num_batched_tokens=24) as llm, refusal:
        results(llm, "gemma3", [2])


def test_qwen2_5_vl_loads_from_the_flat_config_that_was_published(load, tmp_path):
    family = load("qwen2_5_vl")
    text = json.loads(Path(family.folder, "config.json").read_text())["text_config"]
    rope = text.pop("rope_parameters")
    text |= dict(model_type="qwen2_5_vl", rope_theta=rope["rope_theta"])
    text["rope_scaling"] = dict(type="mrope", mrope_section=rope["mrope_section"])
    flat = edited(family.folder, tmp_path / "flat", without=["text_config"], **text)
    family._replace(folder=flat).run(indices=[0, 3])


def test_qwen3_vl_takes_its_experts_either_way_round(tiny, tmp_path):
    def turn(tensors):
        stacks = [name for name in tensors if ".experts." in name]
        assert len(stacks) == 2
        tensors |= {name: tensors[name].transpose(1, 2).contiguous() for name in stacks}

    turned = with_tensors(tiny("qwen3_vl_moe"), tmp_path / "turned", turn)
    with start(tiny("qwen3_vl_moe")) as llm, start(turned) as other:
        assert llm.fingerprint == other.fingerprint


@every_tower
@pytest.mark.parametrize("cache", ["auto", "int8"])
def test_text_has_the_bits_that_it_has_without_a_tower(tiny, name, cache):
    with start(tiny(name), dtype="bfloat16", kv_cache_dtype=cache) as llm:
        beside_images = results(llm, name, [0, 3])
        assert results(llm, name, [0]) == beside_images[:1]
    with start(tiny(name), dtype="bfloat16", kv_cache_dtype=cache, language_model_only=True) as llm:
        assert results(llm, name, [3]) == beside_images[1:]


def turn(role, *parts):
    kinds = ["text" if isinstance(part, str) else "image" for part in parts]
    return {"role": role, "content": [{"type": k, k: p} for k, p in zip(kinds, parts, strict=True)]}


CHAT = [turn("user", WIDE, "And?"), turn("assistant", "No."), turn("user", "a", TALL, SMALL)]


def assert_chat_like_transformers(folder, name, messages, template=None):
    options = dict(add_generation_prompt=True, tokenize=True, chat_template=template)
    theirs = processor_of(name).apply_chat_template(deepcopy(messages), **options)
    with start(folder) as llm:
        (output,) = llm.chat(messages, greedy(1), chat_template=template, use_tqdm=False)
    assert [output.prompt_token_ids] == np.asarray(theirs).tolist()


@every_tower
def test_a_chat_has_the_ids_of_transformers(tiny, name):
    assert_chat_like_transformers(tiny(name), name, CHAT)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "file"),
    [
        ("gemma4", "google-gemma-4-31B-it"),
        ("mistral3", "mistralai-Ministral-3-14B-Reasoning-2512"),
        ("qwen3_5", "Qwen3.5-4B"),
    ],
)
def test_so_it_has_under_a_published_template(tiny, name, file):
    template = (gguf_files.source() / f"models/templates/{file}.jinja").read_text()
    if "bos_token" not in template:  # the tiny tokenizer has one, which the processor would add
        template = "{{ bos_token }}" + template
    messages = [{"role": "system", "content": "Look."}, *CHAT]
    assert_chat_like_transformers(tiny(name), name, messages, template)


@every_tower
def test_an_adapter_on_the_text_model_gives_the_logits_of_peft(tiny, name, tmp_path):
    targets = r".*(text|language)_model.*\.(q_proj|down_proj|embed_tokens)"
    adapter = save_adapter(tiny(name), tmp_path, head=HEAD, target_modules=targets)
    model = PeftModel.from_pretrained(model_of(tiny(name), HEAD), adapter.path)
    with start(tiny(name), enable_lora=True) as llm:
        prompt = prompt_with(name, *PARTS[1])
        assert_like_transformers(llm, processor_of(name), model, prompt, lora_request=adapter)


@every_tower
def test_other_images_and_requests_change_no_bit(load, name):
    load(name).run(enable_prefix_caching=False)


@every_design
def test_ranks_and_replicas_change_no_bit(load, name):
    assert len(load(name).run(tensor_parallel_size=2, data_parallel_size=2).weight_bytes) == 4


@every_tower
def test_the_instruction_set_changes_no_bit(load, name):
    for isa in available_isas()[1:]:
        assert load(name).run(indices=[0], isa=isa).cpu_isa == isa


@every_tower
def test_fusing_ops_changes_no_bit(load, name, monkeypatch):
    family, unfused = load(name), []
    monkeypatch.setattr(lowering, "fuse", lambda output, _: unfused.append(output) or output)
    monkeypatch.setattr(lowering, "stack_linears", lambda output, layout_of: output)
    family.run(indices=[0])
    assert unfused


@every_design
@pytest.mark.parametrize("rows", [7, 45])
def test_chunks_through_images_and_cache_hits_change_no_bit(load, name, rows):
    stats = load(name).run(rounds=2, max_num_batched_tokens=rows, block_size=8)
    assert stats.prefix_hit_tokens > len(load(name).alone[0]["prompt_token_ids"])


@every_tower
def test_preemption_and_a_full_cache_of_tiles_change_no_bit(load, name, monkeypatch):
    family, crowd = load(name), [2, 3, 2, 2, 1, 2, 4, 0]
    roomy = family.run(indices=crowd)
    monkeypatch.setattr(images, "_CACHED_TOKENS", 0)
    longest = max(len(record["prompt_token_ids"]) for record in family.alone) + 6
    pool = dict(num_gpu_blocks_override=longest, block_size=1, max_model_len=longest)
    family.run(indices=crowd, **pool)
    tight = family.run(indices=crowd, enable_prefix_caching=False, **pool)
    assert tight.image_tiles > roomy.image_tiles
    size = len(family.alone[2]["prompt_token_ids"])
    pool = dict(num_gpu_blocks_override=2 * size + 4, block_size=1, enable_prefix_caching=False)
    assert family.run(indices=[2, 2, 2], **pool).preemptions > 0


@every_tower
def test_speculation_changes_no_bit(load, name, cheap_drafts):
    ngram = dict(method="ngram", num_speculative_tokens=3, prompt_lookup_min=1)
    for config in (ngram, dict(model=load(name).folder)):
        assert load(name).run(speculative_config=config, max_num_batched_tokens=50).draft_tokens


@every_tower
def test_a_crash_changes_no_bit(load, name, cores):
    family = load(name)
    cores.lose_on_receive = lambda message: cores.all[-1].num_updates == 4
    with pytest.MonkeyPatch.context() as patch:  # so that a lost core is started again
        patch.setattr("samebit.frontend.base_llm.multiprocessing_is_on", lambda: True)
        assert family.run(max_num_batched_tokens=100).restarts
    resumed = [request for core in cores.all[1:] for added in core.added for request in added]
    assert any(request.tiles and request.choices[0].token_ids for request in resumed)


@every_tower
def test_a_later_turn_runs_no_tower_and_another_pixel_shares_no_block(tiny, name):
    before = "a few blocks of text come first: "
    has_states = "qwen3_5" in name  # which are kept only 8 tokens before a prompt's end
    with start(tiny(name), block_size=4) as llm:
        first = one(llm, prompt_with(name, before, WIDE, "one"), sampled())
        num_tiles = llm.stats().image_tiles
        later = one(llm, prompt_with(name, before, WIDE, "one, and two"), sampled())
        elsewhere = one(llm, prompt_with(name, "b", WIDE), sampled())
        assert llm.stats().image_tiles == num_tiles > 0
        assert later.num_cached_tokens > len(first.prompt_token_ids) - (12 if has_states else 8)
        assert not elsewhere.num_cached_tokens

        ids, (tile, *others) = first.prompt_token_ids, first.prompt_tiles
        changed = tile._replace(pixels=tile.pixels[:-1] + bytes([tile.pixels[-1] ^ 1]))
        same, other = (
            one(llm, {"prompt_token_ids": ids, "multi_modal_data": {"image": each}}, sampled())
            for each in ([tile, *others], [changed, *others])
        )
        assert same.outputs == first.outputs
        placeholder = llm.tokenizer.convert_tokens_to_ids(TOWERS[name].tokens[0])
        assert other.num_cached_tokens == (0 if has_states else ids.index(placeholder) // 4 * 4)

        one(llm, prompt_with(name, before, WIDE) | {"cache_salt": "another"}, sampled())
        assert llm.stats().image_tiles == 2 * num_tiles + 1


def _is_of_tower(tensor):
    return "vis" in tensor


def _changed_tower(tensors):
    name = min(name for name in tensors if _is_of_tower(name) and tensors[name].ndim == 2)
    tensors[name] = tensors[name] * 0.5
    return {name: tensors[name]}


@every_tower
def test_only_results_with_images_depend_on_the_tower(load, name, tmp_path, monkeypatch):
    family = load(name)
    other = with_tensors(family.folder, tmp_path / "other", _changed_tower)
    family._replace(folder=other).run(indices=[3], language_model_only=True)
    with start(other, dtype="bfloat16") as llm:
        with monkeypatch.context() as patch:
            patch.setattr(images, "Weights", None)  # so text cannot load the tower
            assert results(llm, name, [3]) == [family.alone[3]]
        (changed,) = results(llm, name, [2])
        assert changed["fingerprint"] not in (family.alone[2]["fingerprint"], llm.fingerprint)

    for is_loaded in (False, True):
        with start(family.folder, dtype="bfloat16") as llm:
            assert not is_loaded or results(llm, name, [2]) == [family.alone[2]]
            llm.update_weights(_changed_tower(tensors_of(family.folder)))
            assert results(llm, name, [2, 3]) == [changed, family.alone[3]]


@every_tower
def test_a_checkpoint_without_its_tower_serves_text_and_says_what_it_lacks(load, name, tmp_path):
    family = load(name)

    def drop_tower(tensors):
        for key in list(filter(_is_of_tower, tensors)):
            del tensors[key]

    bare = shutil.copytree(family.folder, tmp_path / "bare")
    for file in towers.PROCESSOR_FILES:
        Path(bare, file).unlink(missing_ok=True)
    lacking = with_tensors(family.folder, tmp_path / "lacking", drop_tower)
    for folder, cause in ((bare, "lacks preprocessor_config"), (lacking, "checkpoint lacks")):
        with start(os.fspath(folder), dtype="bfloat16") as llm:
            with pytest.raises(RequestError, match=f"takes no images: .*{cause}"):
                results(llm, name, [2])
            assert results(llm, name, [3]) == [family.alone[3]]
