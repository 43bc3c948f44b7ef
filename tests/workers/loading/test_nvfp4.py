"""Whole NVFP4 checkpoints, in the layouts of compressed-tensors and of NVIDIA's ModelOpt."""

import json
import shutil
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch

from samebit.workers.protocol import CheckpointError
from tests.checkpoints import edited, with_tensors
from tests.workers.loading.files import (
    SIZES,
    loaded_weights,
    logits_of,
    prompt_logits,
    relative_error,
    start_bare,
)
from tests.workers.loading.packing import fp8, modelopt_nvfp4, nvfp4, quantize, unstack_experts

UP = "model.layers.0.mlp.up_proj"
APART = {
    "producer": {"name": "modelopt", "version": "0.35.0"},
    "quantization": dict(
        quant_algo="NVFP4", kv_cache_quant_algo="FP8", group_size=16, exclude_modules=["lm_head"]
    ),
}


@pytest.fixture(scope="module")
def source(tiny):
    return tiny("llama", "bfloat16", **SIZES)


@pytest.mark.parametrize(
    "schemes",
    [
        {"NVFP4": ["Linear"]},
        {"NVFP4A16": ["Linear"]},
        {"NVFP4": ["re:.*mlp.*"], "FP8_DYNAMIC": ["re:.*self_attn.*_proj"]},
    ],
    ids="+".join,
)
def test_a_folder_that_compressed_tensors_has_saved_has_its_values(source, tmp_path, schemes):
    from compressed_tensors import ModelCompressor
    from compressed_tensors import quantization as ct
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    config = ct.QuantizationConfig(config_groups=schemes, ignore=["lm_head"])
    ct.apply_quantization_config(model, config)
    layers = {n: m for n, m in model.named_modules() if hasattr(m, "weight_scale")}
    for layer in layers.values():  # in place of a calibration
        weight, args = layer.weight.data, layer.quantization_scheme.weights
        if (whole := getattr(layer, "weight_global_scale", None)) is not None:
            whole.data.copy_(generate_gparam(weight.min(), weight.max()))
        tiles = weight.reshape(*layer.weight_scale.shape, -1)
        layer.weight_scale.data = calculate_qparams(tiles.amin(-1), tiles.amax(-1), args, whole)[0]
    with torch.compiler.set_stance("force_eager"):
        compressor = ModelCompressor.from_pretrained_model(model)
        compressor.compress_model(model)
        model.save_pretrained(tmp_path)
        compressor.update_config(tmp_path)
        compressor.decompress_model(model)
    ours = loaded_weights(tmp_path)
    assert len(ours) == len(layers) == 14
    for name, layer in layers.items():  # the library rounds NVFP4's values to bfloat16
        rounded = torch.from_numpy(ours[f"{name}.weight"]).to(layer.weight.dtype)
        assert torch.equal(rounded, layer.weight), name
    assert relative_error(logits_of(tmp_path), logits_of(source)) < 0.7


# Rows take all experts, so that a rounding error cannot change their choice.
_EXPERTS = dict(SIZES, moe_intermediate_size=64, num_experts_per_tok=2)
_ONE_GROUP = dict(n_routed_experts=2, n_group=1, topk_group=1)
_LATENT = dict(q_lora_rank=64, kv_lora_rank=64, v_head_dim=32, num_key_value_heads=4)
_MAMBA = dict(mamba_num_heads=4, mamba_head_dim=32, moe_shared_expert_intermediate_size=64)
_LAYERS = {"mixer.in_proj": dict(quant_algo="FP8"), "mixer.experts": dict(quant_algo="W4A16_NVFP4")}
_MIXED = dict(quant_method="modelopt", quant_algo="MIXED_PRECISION", quantized_layers=_LAYERS)


@pytest.mark.parametrize(
    ("family", "sizes", "method"),
    [
        ("qwen3_moe", dict(num_experts=2, head_dim=32), nvfp4()),
        ("deepseek_v3", _ONE_GROUP | _LATENT, modelopt_nvfp4()),
        (
            "nemotron_h",
            _ONE_GROUP | _MAMBA | dict(head_dim=32, moe_latent_size=64),
            (_MIXED, {"experts": modelopt_nvfp4()[1], "": fp8(None)[1]}),
        ),
    ],
    ids=["qwen3_moe", "deepseek_v3", "nemotron_h"],
)
def test_each_expert_and_each_fused_part_keeps_its_own_global_scale(
    tiny, tmp_path, family, sizes, method
):
    model, plain, values = quantize(tiny(family, **_EXPERTS | sizes), tmp_path, method)
    assert any(".experts.1." in name for name in values)
    np.testing.assert_equal(loaded_weights(model), values)
    ours = logits_of(model)
    assert relative_error(ours, logits_of(plain)) < 0.06  # the rounding of activations to 8 bits
    assert logits_of(model, tensor_parallel_size=2).tobytes() == ours.tobytes()


def test_gemma_4_s_experts_load_under_either_published_name(tiny, tmp_path):
    source, logits = tiny("gemma4_moe", **SIZES, moe_intermediate_size=64, num_experts=3), set()
    for inside in ("", "moe."):
        root = tmp_path / f"{inside}experts"
        floats = with_tensors(source, root / "floats", partial(unstack_experts, inside=inside))
        model, _, _ = quantize(floats, root, modelopt_nvfp4(), modules=r"experts\.\d\.\w+")
        logits.add(logits_of(model).tobytes())
    assert len(logits) == 1


def with_settings_apart(model, copy, settings=APART):
    folder = edited(model, copy, without=["quantization_config"])
    Path(folder, "hf_quant_config.json").write_text(json.dumps(settings))
    return folder


def test_modelopt_s_settings_may_lie_apart_and_its_kv_scales_change_nothing(source, tmp_path):
    def calibrate(tensors):
        for part in ("k_proj.k_scale", "v_proj.v_scale", "k_proj.k_bias", "v_proj.v_bias"):
            tensors[f"model.layers.0.self_attn.{part}"] = torch.tensor(0.3)

    model, _, _ = quantize(source, tmp_path, modelopt_nvfp4())
    apart = with_settings_apart(with_tensors(model, tmp_path / "kv", calibrate), tmp_path / "apart")
    with start_bare(model) as one, start_bare(apart, quantization="modelopt_fp4") as other:
        assert one.fingerprint == other.fingerprint
        assert prompt_logits(one).tobytes() == prompt_logits(other).tobytes()


def test_those_settings_may_be_pasted_into_the_config(source, tmp_path):
    model, _, values = quantize(source, tmp_path, (APART, modelopt_nvfp4()[1]))
    np.testing.assert_equal(loaded_weights(model), values)


def test_they_also_stand_for_fp8_blocks_under_deepseek_s_names(source, tmp_path):
    model, _, values = quantize(source, tmp_path, fp8((32, 32)))
    settings = {"quantization": dict(quant_algo="FP8_BLOCK_SCALES", group_size=32)}
    apart = with_settings_apart(model, tmp_path / "apart", settings)
    np.testing.assert_equal(loaded_weights(apart), values)


def test_floats_keep_their_fingerprint_beside_the_settings_of_a_quantized_copy(source, tmp_path):
    copy = shutil.copytree(source, tmp_path / "copy")
    Path(copy, "hf_quant_config.json").write_text(json.dumps(APART))
    args = dict(dtype="float16")  # which rounds the norms of floats, and not of quantized models
    with start_bare(source, **args) as one, start_bare(copy, **args) as other:
        assert one.fingerprint == other.fingerprint


def test_the_global_scale_is_in_the_fingerprint(source, tmp_path):
    model, _, _ = quantize(source, tmp_path, modelopt_nvfp4())
    doubled = with_tensors(model, tmp_path / "b", lambda x: x[f"{UP}.weight_scale_2"].mul_(2))
    with start_bare(model) as one, start_bare(doubled) as other:
        assert one.fingerprint != other.fingerprint


def test_a_scale_for_the_inputs_columns_is_not_taken_for_calibration(source, tmp_path):
    def smooth(tensors):
        tensors[f"{UP}.pre_quant_scale"] = torch.rand(128)

    with pytest.raises(CheckpointError, match=f"no place for {UP}.pre_quant_scale"):
        start_bare(quantize(source, tmp_path, modelopt_nvfp4(), smooth)[0])


def test_rows_that_are_no_whole_blocks_are_refused(tiny, tmp_path):
    source = tiny("llama", **SIZES | dict(intermediate_size=96))
    with pytest.raises(CheckpointError, match="64 does not divide its 96 columns"):
        start_bare(quantize(source, tmp_path, nvfp4())[0])
