"""Qwen3.5's delta net in GGUF files. test_llama_cpp.py has files from llama.cpp's converter."""

from pathlib import Path

import gguf
import numpy as np
import pytest
from safetensors.numpy import load_file

from samebit.workers.protocol import CheckpointError
from tests.workers.loading.files import logits_of, relative_error, write_raw_gguf

KEYS = {
    "block_count": 4,
    "nextn_predict_layers": 1,
    "context_length": 1024,
    "embedding_length": 96,
    "feed_forward_length": 128,
    "attention.head_count": 6,
    "attention.head_count_kv": 2,
    "attention.key_length": 16,
    "attention.layer_norm_rms_epsilon": 1e-6,
    "rope.freq_base": 5e3,
    "rope.dimension_count": 8,
    "ssm.conv_kernel": 4,
    "ssm.state_size": 12,
    "ssm.group_count": 2,
    "ssm.time_step_rank": 6,
    "ssm.inner_size": 6 * 32,
}


@pytest.fixture(scope="module")
def source(tiny):
    return tiny("qwen3_5_text", hidden_size=96, intermediate_size=128, linear_value_head_dim=32)


def by_turns(values):
    """The rows of value heads 0, 3, 1, 4, 2 and 5."""
    return values.reshape(2, 3, -1).swapaxes(0, 1).reshape(values.shape)


def converted(name, values):
    if "in_proj_qkv" in name or "conv1d" in name:
        return np.concatenate([values[:48], by_turns(values[48:])]).squeeze()
    if "linear_attn.norm" in name:
        return values
    if "linear_attn.out_proj" in name:
        return by_turns(values.T).T.copy()
    if "linear_attn" in name:
        return by_turns(-np.exp(values) if "A_log" in name else values)
    return values + 1 if name.endswith("norm.weight") else values


def write(source, path, kind="F32", keys=None, joined=False, **changes):
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN35, 3)
    tensors = {"blk.3.nextn.enorm.weight": np.ones(96, np.float32)}
    for name, values in load_file(Path(source, "model.safetensors")).items():
        own = names.get_name(name.replace("dt_bias", "dt_proj.bias"), [".weight", ".bias"])
        tensors[own] = converted(name, values)
    pairs = {
        "attn_qkv_gate": ("attn_qkv", "attn_gate"),
        "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
    }
    for both, pair in pairs.items() if joined else ():
        halves = [tensors.pop(f"blk.0.{half}.weight") for half in pair]
        tensors[f"blk.0.{both}.weight"] = np.concatenate(halves)
    metadata = {f"qwen35.{key}": value for key, value in (KEYS | (keys or {})).items()}
    return write_raw_gguf(
        path,
        metadata | {"general.architecture": "qwen35"},
        tensors | changes,
        lambda name: "F32" if "conv1d" in name else kind,
    )


def test_a_float_file_gives_the_logits_of_its_folder(source, tmp_path):
    ours = logits_of(write(source, tmp_path / "a.gguf"))
    np.testing.assert_allclose(ours, logits_of(source), atol=1e-4)


def test_a_quantized_file_has_the_same_bits_with_joined_matrices_on_two_ranks(source, tmp_path):
    apart = logits_of(write(source, tmp_path / "a.gguf", "Q8_0"))
    joined = write(source, tmp_path / "b.gguf", "Q8_0", joined=True)
    assert logits_of(joined, tensor_parallel_size=2).tobytes() == apart.tobytes()
    assert relative_error(apart, logits_of(source)) < 0.1


@pytest.mark.parametrize(
    ("keys", "tensors", "message"),
    [
        ({"ssm.group_count": 4}, {}, "ssm.time_step_rank=6 and ssm.group_count=4"),
        ({"ssm.state_size": None}, {}, r"weight has shape \[240, .* keys need 192 rows"),
        ({"ssm.inner_size": 6 << 24}, {}, "ssm.inner_size is 100,663,296, which fits no tensor"),
        ({"nextn_predict_layers": 4}, {}, "nextn_predict_layers=4"),
        ({}, {"blk.0.ssm_a": np.ones(6, np.float32)}, "blk.0.ssm_a holds 1.0, but must be neg"),
        ({}, {"blk.0.ssm_out.weight": np.ones(96, np.float32)}, "ssm_out.weight.* 192 columns"),
    ],
)
def test_a_file_that_contradicts_itself_is_refused_by_name(
    source, tmp_path, keys, tensors, message
):
    with pytest.raises(CheckpointError, match=message):
        logits_of(write(source, tmp_path / "a.gguf", keys=keys, **tensors))
