"""gpt-oss's MXFP4 and DeepSeek's FP8, which come as stacks of experts or of heads."""

import numpy as np
import pytest
import torch

from samebit.workers.protocol import CheckpointError
from tests.checkpoints import tensors_of, with_tensors
from tests.workers.loading.files import (
    SIZES,
    loaded_weights,
    logits_of,
    prompt_logits,
    relative_error,
    start_bare,
)
from tests.workers.loading.packing import fp8, gptq, mxfp4_stacks, quantize

DOWN = "model.layers.0.mlp.experts.down_proj"


@pytest.fixture(scope="module")
def gpt_oss(tiny, tmp_path_factory):
    """Rows take all experts, so that a rounding error cannot change their choice."""
    source = tiny("gpt_oss", "bfloat16", **SIZES, num_local_experts=3, num_experts_per_tok=3)
    return mxfp4_stacks(source, tmp_path_factory.mktemp("mxfp4"))


def test_mxfp4_experts_equal_those_that_transformers_dequantizes(gpt_oss):
    model, plain, values = gpt_oss
    expected = {
        name.replace("experts.", f"experts.{i}.") + ".weight": matrix.T.float().numpy()
        for name, stack in values.items()
        for i, matrix in enumerate(stack)
    }
    assert len(expected) == 12
    np.testing.assert_equal(loaded_weights(model), expected)
    ours, theirs = (logits_of(each, dtype="float32") for each in (model, plain))
    assert relative_error(ours, theirs) < 0.06


def test_mxfp4_experts_stay_packed_and_give_the_same_bits_on_any_ranks(gpt_oss):
    model, plain, values = gpt_oss
    with (
        start_bare(model) as one,
        start_bare(model, tensor_parallel_size=3, quantization="mxfp4") as three,
        start_bare(plain) as floats,
    ):
        saved = floats.stats().weight_bytes[0] - one.stats().weight_bytes[0]
        assert saved == sum(stack.numel() for stack in values.values()) * (2 - 17 / 32)
        assert (one.model_info.dtype, one.fingerprint) == ("bfloat16", three.fingerprint)
        assert prompt_logits(one).tobytes() == prompt_logits(three).tobytes()


@pytest.mark.parametrize(
    ("part", "change", "message"),
    [
        ("scales", None, r"lacks .*experts\.0\.down_proj\.weight_scale"),
        ("scales", lambda x: x[:2], r"lacks .*experts\.2\.down_proj\.weight_scale"),
        ("scales", lambda x: x[..., 1:], r"weight_scale is U8 \[128, 7\], where .* \[128, 8\]"),
        ("scales", lambda x: x[0], r"down_proj_scales is U8 \[128, 8\], and so no stack"),
        ("blocks", lambda x: x[:0], r"down_proj_blocks is U8 \[0, 128, 8, 16\], and so no stack"),
        ("blocks", torch.Tensor.int, r"down_proj_blocks\[0\] is stored as I32"),
    ],
)
def test_a_broken_stack_is_refused_by_name(gpt_oss, tmp_path, part, change, message):
    def edit(tensors):
        old = tensors.pop(f"{DOWN}_{part}")
        tensors |= {f"{DOWN}_{part}": change(old).contiguous()} if change else {}

    with pytest.raises(CheckpointError, match=message):
        start_bare(with_tensors(gpt_oss[0], tmp_path / "model", edit))


@pytest.fixture(scope="module")
def deepseek(tiny):
    """A block of 32 rows ends inside a head, and the last of kv_a_proj_with_mqa is cut short."""
    latent = dict(q_lora_rank=64, kv_lora_rank=64, qk_nope_head_dim=32, v_head_dim=24)
    experts = dict(n_routed_experts=2, num_experts_per_tok=2, n_group=1, topk_group=1)
    sizes = dict(SIZES, num_key_value_heads=4, moe_intermediate_size=64)
    return tiny("deepseek_v3", **sizes, **latent, **experts)


def test_deepseek_in_fp8_blocks_gives_the_logits_of_their_values(deepseek, tmp_path):
    model, plain, values = quantize(deepseek, tmp_path, fp8((32, 32)))
    np.testing.assert_equal(loaded_weights(model), values)
    ours = logits_of(model)
    np.testing.assert_allclose(ours, logits_of(plain), atol=1e-4)
    assert logits_of(model, tensor_parallel_size=2).tobytes() == ours.tobytes()

    def stack(tensors):
        def taken(*projections, part):
            names = [[f"{base}.{i}.{each}_proj.{part}" for each in projections] for i in (0, 1)]
            return torch.stack([torch.cat([tensors.pop(name) for name in own]) for own in names])

        base = "model.layers.1.mlp.experts"
        for name in ("gate_up", "down"):
            tensors[f"{base}.{name}_proj"] = taken(*name.split("_"), part="weight")
            scales = taken(*name.split("_"), part="weight_scale_inv")
            tensors[f"{base}.{name}_proj_scale_inv"] = scales
            tensors[f"{base}.{name}_proj_activation_scale"] = torch.ones(2)

    assert logits_of(with_tensors(model, tmp_path / "stacked", stack)).tobytes() == ours.tobytes()


def test_deepseek_in_gptq_with_reordered_columns_is_near_its_values(deepseek, tmp_path):
    def with_real_biases(tensors):
        for name in [name for name in tensors if name.endswith(".bias")]:
            tensors[name] = biases.get(name, tensors[name])

    biases = tensors_of(deepseek)
    model, plain, _ = quantize(deepseek, tmp_path, gptq(8, 32, act_order=True), with_real_biases)
    assert relative_error(logits_of(model), logits_of(plain)) < 0.06
