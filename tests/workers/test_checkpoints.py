"""Every parameter is loaded exactly once, or the checkpoint is refused with the cause."""

import hashlib
import json
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

from samebit.workers.loading import tensors as reading
from samebit.workers.models import FAMILIES, describe, open_checkpoint
from samebit.workers.models.digest import canonical_form
from samebit.workers.protocol import CheckpointError
from tests.checkpoints import edited, tensors_of
from tests.workers.driver import EVERYTHING, Driver, request, token_ids

NORM = "model.norm.weight"
UP = "model.layers.1.mlp.up_proj.weight"
EMBEDDING = "model.embed_tokens.weight"


def answer(driver):
    return driver.run([request(token_ids(9), EVERYTHING)], num_tokens=2)[0]


def saved(folder, tensors):
    Path(folder).mkdir(exist_ok=True)
    tensors = {name: tensor.detach().clone() for name, tensor in tensors.items()}
    save_file(tensors, f"{folder}/model.safetensors")
    return str(folder)


@pytest.mark.parametrize(
    ("family", "config", "named"),
    [
        ("llama", dict(model_type="mamba", architectures=["MambaForCausalLM"]), "MambaForCausalLM"),
        ("llama", dict(architectures=["LlamaForQuestionAnswering"]), "LlamaForQuestionAnswering"),
        ("llama", dict(quantization_config={"quant_method": "hqq"}), "hqq"),
        ("llama", dict(rope_scaling={"type": "dynamic", "factor": 2.0}), "dynamic"),
        ("llama", dict(rope_parameters={"rope_type": "longrope"}), "longrope"),
        ("llama", dict(rope_parameters={"rope_type": "llama3", "factor": 8}), "low_freq_factor"),
        ("llama", dict(rope_scaling={"type": "yarn", "factor": 2, "mscale": 0.7}), "mscale"),
        ("llama", dict(rope_parameters={"partial_rotary_factor": 0.5}), "partial_rotary_factor"),
        ("llama", dict(rope_parameters={"rope_theta": 0}), "rope_theta"),
        ("llama", dict(rope_parameters={"high_freq_factor": 1}), "high_freq_factor"),
        ("llama", dict(transformers_weights="ema.safetensors"), "transformers_weights='ema"),
        ("llama", dict(rope_interleaved=True), "rope_interleaved"),
        ("llama", dict(hidden_act="relu2"), "relu2"),
        ("llama", dict(hidden_size="72"), "hidden_size"),
        ("llama", dict(num_hidden_layers=0), "num_hidden_layers"),
        ("llama", dict(num_key_value_heads=4), "key-value heads"),
        ("llama", dict(head_dim=13), "head_dim"),
        ("llama", dict(num_hidden_layers=3), r"lacks layers\.2\..* and 4 more"),
        ("llama", dict(num_hidden_layers=1), r"no place for model\.layers\.1\."),
        ("llama", dict(intermediate_size=128), r"_proj\.weight has shape .*136.* needs .*128"),
        ("llama", dict(tie_word_embeddings=True), "lm_head.weight differs"),
        ("qwen2", dict(is_causal=False), "is_causal"),
        ("qwen2", dict(layer_types=["linear_attention"] * 2), "linear_attention"),
        ("llama", dict(architectures=["LlamaBidirectionalModel"]), "LlamaBidirectionalModel"),
        ("llama", dict(architectures=["MyForCausalLM"], auto_map={"AutoModel": "m.My"}), "MyFor"),
        ("llama", dict(model_type="mamba"), "types are: bert, .*gemma4_text.*llama"),
        ("llama", dict(model_type="mistral3", text_config={"model_type": "jamba"}), "jamba"),
        ("mistral", dict(sliding_window=0), "sliding_window=0"),
        ("mistral", dict(layer_types=["full_attention"]), "layer_types has 1 entries for 2"),
        ("gemma2", dict(use_bidirectional_attention=True), "use_bidirectional_attention"),
        ("gemma3_text", dict(attn_logit_softcapping=50), "attn_logit_softcapping"),
        ("gemma4_text", dict(enable_moe_block=True), "needs a positive num_experts"),
        ("gemma4_text", dict(use_bidirectional_attention="all"), "use_bidirectional_attention"),
        ("gemma4_text", dict(num_kv_shared_layers=3), "num_kv_shared_layers"),
        ("gemma4_text", dict(per_layer_config={"1": {"skip": ["mlp"]}}), "skip"),
        ("phi3", dict(head_dim=16), "short_factor and long_factor need 4 entries"),
        ("granitemoehybrid", dict(layer_types=["attention", "conv"]), "layer_types"),
        ("granite_mamba", dict(mamba_n_groups=3), "cannot share 3 key heads or groups"),
        ("mpnet", dict(relative_attention_num_buckets=16), "relative_attention_num_buckets"),
        ("nomic_bert", dict(prenorm=True), "prenorm"),
        ("gpt2", dict(add_cross_attention=True), "add_cross_attention"),
        ("bert", dict(position_embedding_type="relative_key"), "relative_key"),
        ("bert", dict(is_decoder=True), "is_decoder"),
        ("bert", dict(architectures=["BertForTokenClassification"]), "lacks classifier.weight"),
    ],
)
def test_a_config_that_is_not_understood_is_refused_by_name(tiny, tmp_path, family, config, named):
    with pytest.raises(CheckpointError, match=named):
        Driver(edited(tiny(family), tmp_path / "model", **config))


def _cut(path, size):
    path.write_bytes(path.read_bytes()[:size])


def _restart_download(path):
    whole = path.read_bytes()
    path.write_bytes(whole[: len(whole) // 2] + whole)


def _share_bytes(path):
    """Two norms of one size get the same offsets."""
    whole = path.read_bytes()
    length = int.from_bytes(whole[:8], "little")
    header = json.loads(whole[8 : 8 + length])
    header[NORM] = header["model.layers.0.input_layernorm.weight"]
    text = json.dumps(header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + whole[8 + length :])


def _replace_tensor(path, name, tensor):
    saved(path.parent, load_file(path) | {name: tensor})


@pytest.mark.parametrize(
    ("damage", "named"),
    [
        (lambda path: _cut(path, -1), "model.safetensors is cut off"),
        (lambda path: _cut(path, 100), "model.safetensors is cut off"),
        (lambda path: _cut(path, 0), "model.safetensors is cut off"),
        (_restart_download, "model.safetensors is damaged: it has .* its last tensor ends at"),
        (lambda path: path.write_bytes(path.read_bytes() + b"\n"), "model.safetensors is damaged"),
        (_share_bytes, "broken header: .* does not start where the tensor before it ends"),
        (lambda path: path.write_text("version https://git-lfs"), "not a safetensors file"),
        (lambda path: path.write_bytes(b"\x02" + bytes(7) + b"[]"), "broken header"),
        (lambda path: path.rename(path.with_name("pytorch_model.bin")), "pytorch_model.bin"),
        (lambda path: path.unlink(), "no safetensors file"),
        (lambda path: path.with_name("config.json").unlink(), "cannot read .*config.json"),
        (lambda path: _cut(path.with_name("config.json"), 40), "config.json is not valid"),
        (lambda path: _replace_tensor(path, UP, torch.ones(136, 72).char()), "I8; quantized"),
        (lambda path: _replace_tensor(path, "norm.weight", torch.ones(72)), "the same weight"),
    ],
)
def test_a_damaged_file_is_refused_by_name(tiny, tmp_path, damage, named):
    folder = edited(tiny(), tmp_path / "model")
    damage(Path(folder, "model.safetensors"))
    with pytest.raises(CheckpointError, match=named):
        Driver(folder)


def test_a_file_that_is_overwritten_during_the_load_is_noticed(tiny, tmp_path):
    folder = edited(tiny(), tmp_path / "model")
    tensor = open_checkpoint(Path(folder)).find_tensors()[UP]
    saved(folder, tensors_of(tiny(seed=1)))
    with pytest.raises(OSError, match="changed while it was being loaded"):
        tensor.read(0, 1, "float32")


@pytest.mark.parametrize("shards", [["old"], ["old", "model"], None], ids=str)
def test_a_single_file_outranks_the_index_of_an_earlier_save(tiny, tmp_path, shards):
    folder = Path(edited(tiny(), tmp_path / "model"))
    (folder / "old.safetensors").symlink_to(Path(tiny(seed=1), "model.safetensors"))
    index = {"weight_map": shards and {name: f"{name}.safetensors" for name in shards}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    tensors = open_checkpoint(folder).find_tensors()
    assert {tensor.path.name for tensor in tensors.values()} == {"model.safetensors"}


def test_a_missing_shard_is_named(tiny, tmp_path):
    folder = edited(tiny(max_shard_size="100KB"), tmp_path / "model")
    shard = sorted(Path(folder).glob("model-*"))[1]
    shard.unlink()
    with pytest.raises(CheckpointError, match=f"missing: {shard.name}"):
        Driver(folder)
    Path(folder, "model.safetensors.index.json").unlink()
    with pytest.raises(CheckpointError, match=r"has only \d of the \d shards model-"):
        Driver(folder)


@pytest.mark.parametrize("family", FAMILIES)
def test_settings_left_out_take_the_defaults_of_transformers(tmp_path, family):
    AutoConfig.for_model(family).save_pretrained(tmp_path)
    spelled_out = canonical_form(describe(open_checkpoint(tmp_path)))
    (tmp_path / "config.json").write_text(json.dumps({"model_type": family}))
    assert canonical_form(describe(open_checkpoint(tmp_path))) == spelled_out


@pytest.mark.parametrize("name", ["LLaMAForCausalLM", "FSDPLlamaForCausalLM", "MistralForCausalLM"])
def test_the_model_type_decides_the_family_whatever_the_class_is_called(tiny, tmp_path, name):
    with Driver(edited(tiny(), tmp_path / "m", architectures=[name])) as a, Driver(tiny()) as b:
        assert a.info.settings_digest == b.info.settings_digest and answer(a) == answer(b)


@pytest.mark.parametrize(
    "rename",
    [
        "_orig_mod.{}".format,
        "module.{}".format,
        lambda name: name.replace(".mlp.", "._checkpoint_wrapped_module.mlp."),
    ],
)
def test_what_a_trainers_wrappers_put_in_names_is_dropped(tiny, tmp_path, rename):
    tensors = {rename(name): tensor for name, tensor in tensors_of(tiny()).items()}
    with Driver(saved(edited(tiny(), tmp_path / "m"), tensors)) as a, Driver(tiny()) as b:
        assert a.info == b.info


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_with_a_byte_order_mark_loads(tiny, tmp_path, encoding):
    path = Path(edited(tiny(), tmp_path / "m"), "config.json")
    path.write_text(path.read_text(), encoding)
    with Driver(path.parent) as a, Driver(tiny()) as b:
        assert a.info == b.info


def test_float32_norms_keep_their_values_in_a_bfloat16_model(tiny, tmp_path):
    rounded = tiny("gemma2", "bfloat16")
    exact = tensors_of(tiny("gemma2"))[NORM]
    mixed = saved(edited(rounded, tmp_path / "mixed"), tensors_of(rounded) | {NORM: exact})
    with Driver(mixed) as a, Driver(rounded) as b:
        assert a.info.model.dtype == "bfloat16" and answer(a) != answer(b)
        assert a.info.tensor_digests["norm.weight"] == hashlib.sha256(exact.numpy()).hexdigest()


@pytest.mark.parametrize("name", ["model.layers.1.mlp.gate.weight", EMBEDDING])
def test_a_float32_matrix_keeps_its_values_in_a_bfloat16_model(tiny, tmp_path, name):
    """transformers saves the routers of DeepSeek and GLM so."""
    source = tiny("glm4_moe", "bfloat16", hidden_size=96)
    stored = tensors_of(source)
    wide = stored[name].float()
    changed = wide * (1 + 2**-10)
    assert changed.bfloat16().equal(stored[name])
    one, other = (
        saved(edited(source, tmp_path / str(i)), stored | {name: values})
        for i, values in enumerate((wide, changed))
    )
    with Driver(one) as a, Driver(other) as b, Driver(source) as plain:
        assert a.info.model.dtype == "bfloat16"
        assert a.info.weight_bytes - plain.info.weight_bytes == 2 * wide.numel()
        ours, theirs = (answer(each).array("prompt_logits") for each in (a, plain))
        np.testing.assert_allclose(ours, theirs, atol=0.05)
        assert answer(a) != answer(b)
        with Driver(other, dtype="bfloat16") as rounded:
            assert rounded.info == plain.info
        digests = a.worker.update_weights(saved(tmp_path / "update", {name: changed}))
        assert digests.items() <= b.info.tensor_digests.items() and answer(a) == answer(b)


def test_a_digest_is_the_hash_of_the_whole_tensor_in_the_models_type(tiny):
    with Driver(tiny(), dtype="bfloat16") as driver:
        assert driver.info.tensor_digests == {
            name.removeprefix("model."): hashlib.sha256(
                tensor.bfloat16().view(torch.int16).numpy()
            ).hexdigest()
            for name, tensor in tensors_of(tiny()).items()
        }


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_the_size_of_the_pieces_read_changes_nothing(tiny, monkeypatch, family):
    with Driver(tiny(family)) as whole:
        monkeypatch.setattr(reading, "_PIECE_ELEMENTS", 1)
        assert len(list(reading.pieces(0, 136, 72))) == 3
        with Driver(tiny(family)) as in_pieces:
            assert in_pieces.info == whole.info and answer(in_pieces) == answer(whole)


def test_auto_never_rounds_whatever_the_config_says(tiny, tmp_path):
    with Driver(edited(tiny(), tmp_path / "mislabelled", dtype="bfloat16")) as driver:
        assert driver.info.model.dtype == "float32"
    mixed = edited(tiny("llama", "bfloat16"), tmp_path / "mixed")
    saved(mixed, tensors_of(mixed) | {NORM: tensors_of(tiny())[NORM]})
    with Driver(mixed) as driver:
        assert driver.info.model.dtype == "float32"


def test_a_tied_matrix_is_held_and_hashed_once_however_it_is_stored(tiny, tmp_path):
    tied = tiny(tie_word_embeddings=True)
    tensors = tensors_of(tied)
    twice = saved(
        edited(tied, tmp_path / "twice"), tensors | {"lm_head.weight": tensors[EMBEDDING]}
    )
    with Driver(tied) as a, Driver(twice) as b:
        assert a.info == b.info
        assert a.info.weight_bytes == sum(tensor.nbytes for tensor in tensors.values())


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_dummy_weights_need_only_a_config_and_are_always_the_same(tiny, tmp_path, family):
    (tmp_path / "config.json").write_text(Path(tiny(family, "bfloat16"), "config.json").read_text())
    with Driver(tmp_path, load_format="dummy") as a, Driver(tmp_path, load_format="dummy") as b:
        assert a.info == b.info and a.info.model.dtype == "bfloat16"
        first = answer(a)
        assert first == answer(b)
    assert first.error is None and len(np.unique(first.array("logits")[0])) > 380


@pytest.mark.parametrize("family", ["qwen3", "gpt2", "gemma4_text"])
def test_an_update_gives_the_bits_and_digests_of_a_fresh_load(tiny, tmp_path, family):
    old, new = tiny(family, "bfloat16"), tiny(family, seed=1)
    update = saved(tmp_path / "update", AutoModelForCausalLM.from_pretrained(new).state_dict())
    with Driver(old) as driver, Driver(new, dtype="bfloat16") as fresh:
        assert answer(driver) != answer(fresh)
        assert driver.worker.update_weights(update) == fresh.info.tensor_digests
        assert answer(driver) == answer(fresh)


def test_partial_updates_give_the_same_state_live_and_at_load(tiny, tmp_path):
    tensors = tensors_of(tiny())
    updates = (
        saved(tmp_path / "first", {NORM: tensors[NORM] * 2, UP: tensors[UP].double() * 3}),
        saved(tmp_path / "second", {NORM: tensors[NORM].half() + 1}),
    )
    with Driver(tiny()) as live, Driver(tiny(), weight_updates=updates) as restarted:
        before, digests = answer(live), dict(live.info.tensor_digests)
        for update in updates:
            digests |= live.worker.update_weights(update)
        assert digests == restarted.info.tensor_digests != live.info.tensor_digests
        assert answer(live) == answer(restarted) != before


@pytest.mark.parametrize(
    ("bad", "named"),
    [
        ({"model.layers.9.weight": torch.ones(2)}, "no place for model.layers.9.weight"),
        ({UP: torch.ones(72, 136)}, r"up_proj.weight has shape \[72, 136\]"),
        ({UP: torch.ones(136, 72, dtype=torch.int32)}, "I32"),
        ({EMBEDDING: torch.ones(384, 72), "lm_head.weight": torch.zeros(384, 72)}, "differs"),
    ],
)
def test_a_bad_update_leaves_the_old_weights_whole(tiny, tmp_path, bad, named):
    with Driver(tiny(tie_word_embeddings=True)) as driver:
        before = answer(driver)
        with pytest.raises(CheckpointError, match=named):
            driver.worker.update_weights(saved(tmp_path, {NORM: torch.zeros(72)} | bad))
        assert answer(driver) == before
