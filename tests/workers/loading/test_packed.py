"""Quantized safetensors. In test_packers.py, AutoGPTQ and AutoAWQ pack the layers."""

import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from samebit.workers.protocol import CheckpointError
from tests.checkpoints import edited
from tests.workers.loading.files import (
    SIZES,
    loaded_weights,
    logits_of,
    prompt_logits,
    relative_error,
    start_bare,
)
from tests.workers.loading.packing import (
    awq,
    compressed,
    fp8,
    gptq,
    modelopt_fp8,
    modelopt_nvfp4,
    nvfp4,
    quantize,
)
from tests.workers.published import QUANTIZATIONS

INT4 = dict(type="int", num_bits=4, strategy="group", group_size=128)
FP8 = dict(type="float", num_bits=8)
METHODS = {
    "gptq": gptq(4, 128),
    "gptq-v2-groups-of-32": gptq(4, 32, "gptq_v2"),
    "gptq-8-bit": gptq(8, 128),
    "gptq-act-order": gptq(4, 64, act_order=True),
    "awq": awq(64),
    "fp8-blocks": fp8((48, 128)),
    "fp8-one-scale": fp8(None),
    "compressed-int4": compressed("pack-quantized", **INT4),
    "compressed-int4-zero-points": compressed("pack-quantized", **INT4, symmetric=False),
    "compressed-packed-int8": compressed("pack-quantized", num_bits=8, strategy="channel"),
    "compressed-int8": compressed("int-quantized", num_bits=8, strategy="channel", symmetric=False),
    "compressed-fp8": compressed("float-quantized", **FP8, strategy="channel"),
    "compressed-fp8-blocks": compressed(
        "float-quantized", **FP8, strategy="block", block_structure=[32, 64]
    ),
    "compressed-mxfp4": compressed(
        "mxfp4-pack-quantized", type="float", num_bits=4, strategy="group", group_size=32
    ),
    "compressed-nvfp4": nvfp4(),
    "modelopt-nvfp4": modelopt_nvfp4(),
    "modelopt-mxfp8": (
        dict(quant_method="modelopt", quant_algo="MXFP8"),
        compressed("mxfp8-quantized", **FP8, strategy="group", group_size=32)[1],
    ),
    "modelopt-fp8-rows": modelopt_fp8("FP8_PER_CHANNEL_PER_TOKEN", None, torch.flatten),
    "modelopt-fp8-blocks": modelopt_fp8("fp8_pb_wo", (128, 128), lambda x: x[:, None, :, None]),
}


@pytest.fixture(scope="module")
def source(tiny):
    return tiny("llama", "bfloat16", **SIZES)


@pytest.mark.parametrize("name", METHODS)
def test_weights_equal_the_dequantized_ones_and_the_model_runs(source, tmp_path, name):
    model, plain, expected = quantize(source, tmp_path, METHODS[name])
    np.testing.assert_equal(loaded_weights(model), expected)
    # What is left is the rounding of activations to 8 bits.
    assert relative_error(logits_of(model, dtype="float32"), logits_of(plain)) < 0.06


def by_transformers(block):
    def pack(weight):
        from transformers import FineGrainedFP8Config
        from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

        owner = SimpleNamespace(quantization_config=FineGrainedFP8Config(weight_block_size=block))
        codes, scales = Fp8Quantize(owner).convert({"a.weight": weight}).values()
        parts = {"weight": codes, "weight_scale_inv": scales if block else scales.reshape(())}
        static = {} if block else {"activation_scale": torch.ones(())}
        return parts | static, Fp8Dequantize(None)._dequantize_one(codes, scales)

    return pack


def by_rows(weight):
    """FBGEMM's layer, whose own kernels need a GPU."""
    parts, values = fp8((1, weight.shape[1]))[1](weight)
    scales = {"weight_scale": parts["weight_scale_inv"], "input_scale_ub": torch.ones(1)}
    return {"weight": parts["weight"], **scales}, values


@pytest.mark.parametrize(
    ("name", "pack"),
    [
        ("Qwen2.5-Coder-1.5B-Instruct-GPTQ-Int4", gptq(4, 128, symmetric=True)[1]),
        ("Qwen3.5-35B-A3B-GPTQ-Int4", gptq(4, 128, "gptq_v2", symmetric=True)[1]),
        ("Qwen3-32B-FP8", by_transformers((128, 128))),
        ("Devstral-Small-2-24B", by_transformers(None)),
        ("Llama-3.1-405B-Instruct-FP8", by_rows),
    ],
)
def test_layers_are_read_under_published_settings(tiny, tmp_path, name, pack):
    source = tiny("llama", "bfloat16", **SIZES, num_key_value_heads=4)
    model, _, expected = quantize(source, tmp_path, (QUANTIZATIONS[name], pack))
    np.testing.assert_equal(loaded_weights(model), expected)
    assert np.isfinite(logits_of(model)).all()


@pytest.mark.parametrize("scheme", ["W4A16", "W4A16_ASYM", "W8A8", "FP8", "FP8_DYNAMIC"])
def test_a_whole_folder_that_compressed_tensors_has_saved_loads(source, tmp_path, scheme):
    from compressed_tensors import ModelCompressor
    from compressed_tensors import quantization as ct
    from compressed_tensors.quantization.utils import calculate_qparams
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    config = ct.QuantizationConfig(config_groups={scheme: ["Linear"]}, ignore=["lm_head"])
    ct.apply_quantization_config(model, config)
    layers = {n: m for n, m in model.named_modules() if hasattr(m, "weight_scale")}
    for layer in layers.values():  # in place of a calibration
        tiles = layer.weight.data.reshape(*layer.weight_scale.shape, -1)
        found = calculate_qparams(tiles.amin(-1), tiles.amax(-1), layer.quantization_scheme.weights)
        for part, values in zip(("weight_scale", "weight_zero_point"), found, strict=True):
            if hasattr(layer, part):
                getattr(layer, part).data.copy_(values)
    with torch.compiler.set_stance("force_eager"):
        compressor = ModelCompressor.from_pretrained_model(model)
        compressor.compress_model(model)
        model.save_pretrained(tmp_path)
        compressor.update_config(tmp_path)
        compressor.decompress_model(model)
    expected = {f"{name}.weight": layer.weight.detach().numpy() for name, layer in layers.items()}
    np.testing.assert_equal(loaded_weights(tmp_path), expected)
    assert relative_error(logits_of(tmp_path), logits_of(source)) < 0.7


@pytest.mark.parametrize("name", ["gptq-act-order", "awq", "fp8-blocks", "compressed-nvfp4"])
def test_ranks_give_the_same_bits_and_fingerprint(source, tmp_path, name):
    model, _, _ = quantize(source, tmp_path, METHODS[name])
    method = METHODS[name][0]["quant_method"]
    with (
        start_bare(model) as one,
        start_bare(model, tensor_parallel_size=3, quantization=method) as three,
    ):
        assert one.model_info.dtype == "bfloat16"
        assert one.fingerprint == three.fingerprint
        assert prompt_logits(one).tobytes() == prompt_logits(three).tobytes()


@pytest.mark.parametrize("part", ["qweight", "qzeros", "scales", "g_idx"])
def test_every_part_of_a_layer_is_in_the_fingerprint(source, tmp_path, part):
    def change(tensors):
        name = f"model.layers.1.mlp.down_proj.{part}"
        tensors[name] = tensors[name].roll(1)

    model, _, _ = quantize(source, tmp_path / "a", METHODS["gptq-act-order"])
    changed, _, _ = quantize(source, tmp_path / "b", METHODS["gptq-act-order"], change)
    with start_bare(model) as first, start_bare(changed) as second:
        assert first.fingerprint != second.fingerprint


@pytest.mark.parametrize("bits", [4, 8])
def test_a_symmetric_zero_is_the_middle_code_however_it_is_stored(source, tmp_path, bits):
    """Qwen3.5's files store it as the second format does, and say that they have the first."""
    settings = dict(quant_method="gptq", bits=bits, group_size=128, sym=True)
    method = (settings, gptq(bits, 128, "gptq_v2", symmetric=True)[1])
    model, _, expected = quantize(source, tmp_path / "a", method)
    np.testing.assert_equal(loaded_weights(model), expected)
    usual, _, _ = quantize(source, tmp_path / "b", (settings, gptq(bits, 128, symmetric=True)[1]))
    asymmetric = dict(hf_overrides={"quantization_config": settings | dict(sym=False)})
    with (
        start_bare(model) as right,
        start_bare(model, **asymmetric) as as_stored,
        start_bare(usual) as plain,
        start_bare(usual, **asymmetric) as plain_as_stored,
    ):
        assert prompt_logits(right).tobytes() == prompt_logits(plain).tobytes()
        assert relative_error(prompt_logits(as_stored), prompt_logits(right)) > 0.01
        assert right.fingerprint != as_stored.fingerprint
        assert plain.fingerprint == plain_as_stored.fingerprint


def test_gptq_s_dynamic_may_make_some_layers_asymmetric(source, tmp_path):
    settings, pack = METHODS["gptq"]
    settings = settings | dict(sym=True, dynamic={r"+:.*\.mlp\..*": dict(sym=False)})
    model, _, stored = quantize(source, tmp_path, (settings, pack))
    for name, values in loaded_weights(model).items():
        assert np.array_equal(values, stored[name]) == (".mlp." in name)


@pytest.mark.parametrize("place", ["compression_config", "text_config"])
def test_the_settings_are_found_where_vllm_finds_them(source, tmp_path, place):
    model, _, expected = quantize(source, tmp_path, METHODS["awq"])
    settings = METHODS["awq"][0] | dict(quant_method="AWQ")
    moved = {place: dict(quantization_config=settings) if place == "text_config" else settings}
    folder = edited(model, tmp_path / "moved", without=["quantization_config"], **moved)
    np.testing.assert_equal(loaded_weights(folder), expected)


def test_an_unused_tower_may_be_quantized_at_a_width_that_we_cannot_run(tiny, tmp_path):
    def add_tower(tensors):
        parts, _ = METHODS["fp8-one-scale"][1](torch.randn(8, 4304))
        tensors |= {f"model.visual.blocks.0.mlp.linear_fc2.{k}": x for k, x in parts.items()}

    source = tiny("qwen3_5_text", **SIZES | dict(head_dim=32), linear_value_head_dim=16)
    plain = quantize(source, tmp_path / "a", METHODS["fp8-one-scale"])[0]
    whole = quantize(source, tmp_path / "b", METHODS["fp8-one-scale"], add_tower)[0]
    assert logits_of(whole).tobytes() == logits_of(plain).tobytes()


UP = "model.layers.0.mlp.up_proj"


@pytest.mark.parametrize(
    ("name", "part", "change", "message"),
    [
        ("gptq", "scales", None, f"lacks {UP}.scales"),
        ("gptq", "scales", lambda x: x[:, :8], r"scales have shape \[1, 8\]"),
        ("gptq", "qzeros", lambda x: x[:, :24], "3 bits a weight"),
        ("gptq", "bias", torch.ones_like, f"no place for {UP}.bias"),
        ("gptq-act-order", "g_idx", torch.zeros_like, "g_idx does not put 64 columns"),
        ("awq", "qzeros", torch.Tensor.float, "qzeros is F32 .*, where I32"),
        ("fp8-blocks", "weight_scale_inv", lambda x: x.repeat(1, 3), "do not tile"),
        ("fp8-blocks", "weight", lambda x: x.to(torch.float8_e5m2), "stored as F8_E5M2"),
        ("compressed-int4", "weight_shape", lambda x: x + 1, r"weight_shape is \[257, 129\]"),
        ("compressed-nvfp4", "weight_global_scale", None, f"lacks {UP}.weight_global_scale"),
        ("compressed-nvfp4", "weight_global_scale", torch.zeros_like, "global_scale is 0.0"),
        ("compressed-nvfp4", "weight_scale", lambda x: x[:, ::2], r"F8_E4M3 \[256, 8\] is needed"),
        ("modelopt-nvfp4", "weight_scale_2", lambda x: x / 0, "weight_scale_2 is inf"),
        ("modelopt-nvfp4", "weight_scale_2", lambda x: x.repeat(2, 1), "not one number"),
        ("modelopt-nvfp4", "weight_scale", lambda x: (-x.float()).to(x.dtype), "a negative number"),
    ],
)
def test_a_broken_layer_is_refused_by_name(source, tmp_path, name, part, change, message):
    def edit(tensors):
        old = tensors.pop(f"{UP}.{part}")
        tensors |= {f"{UP}.{part}": change(old).contiguous()} if change else {}

    with pytest.raises(CheckpointError, match=message):
        start_bare(quantize(source, tmp_path, METHODS[name], edit)[0])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (dict(quant_method="bitsandbytes"), "quant_method='bitsandbytes' .* these are: gptq"),
        (dict(quant_method="gptq", bits=3), "bits"),
        (dict(quant_method="gptq", checkpoint_format="marlin"), "format='marlin'"),
        (dict(quant_method="awq", version="GEMV"), "version='gemv'"),
        (dict(quant_method="awq", format="marlin"), "format='marlin'"),
        (dict(quant_method="awq", checkpoint_format="gemv_fast"), "checkpoint_format='gemv_fast'"),
        (METHODS["compressed-int4"][0] | dict(format="marlin-24"), "marlin-24"),
        (dict(quant_method="modelopt", quant_algo="NVFP4_AWQ"), "quant_algo='NVFP4_AWQ'"),
        (dict(quant_algo="MIXED_PRECISION", quantized_layers={UP: dict(quant_algo="X")}), "='X'"),
        (METHODS["compressed-int4"][0] | dict(transform_config={"u": 1}), "transform_config"),
        (METHODS["compressed-int4"][0] | dict(sparsity_config={"format": "x"}), "sparsity_config"),
    ],
)
def test_a_scheme_that_would_be_misread_is_refused(source, tmp_path, settings, message):
    with pytest.raises(CheckpointError, match=message):
        start_bare(edited(source, tmp_path / "model", quantization_config=settings))


def test_quantized_tensors_without_their_settings_are_refused(source, tmp_path):
    model, _, _ = quantize(source, tmp_path, METHODS["gptq"])
    shutil.copy(Path(source, "config.json"), model)
    with pytest.raises(CheckpointError, match=r"stored as I32.*quantization_config"):
        start_bare(model)
