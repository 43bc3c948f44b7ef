"""DeepSeek-V3's cache, and the parts of its checkpoints that other families lack."""

import pytest
import torch

from samebit.workers.protocol import CheckpointError
from tests.checkpoints import DECODERS, with_tensors
from tests.workers.adapters.making import logits, save_adapter
from tests.workers.driver import Driver
from tests.workers.loading.files import prompt_logits, start_bare

KV_B = "model.layers.0.self_attn.kv_b_proj.weight"


def test_the_cache_holds_one_latent_a_position_however_many_heads_there_are(tiny):
    """The CPU pads the latent's 38 elements to 64, and the rotary key's 8 to 32."""
    block_bytes = DECODERS["deepseek_v3"]["num_hidden_layers"] * 16 * (64 + 32) * 4
    size = dict(block_size=16, num_blocks=None, kv_cache_memory_bytes=7 * block_bytes)
    with Driver(tiny("deepseek_v3"), **size) as driver:
        assert [pool.num_blocks for pool in driver.info.kv_pools] == [7]


@pytest.mark.parametrize("family", ["deepseek_v3", "glm4_moe"])
def test_the_layer_that_predicts_a_second_token_is_skipped(tiny, tmp_path, family):
    def extend(tensors):
        for name in ("eh_proj.weight", "shared_head.head.weight", "mlp.experts.0.up_proj.weight"):
            tensors[f"model.layers.2.{name}"] = torch.ones(3, 3)

    extended = with_tensors(tiny(family), tmp_path / "model", extend)
    with start_bare(tiny(family)) as llm, start_bare(extended) as other:
        assert llm.fingerprint == other.fingerprint


def test_the_fingerprint_tells_a_square_key_matrix_from_its_transpose(tiny, tmp_path):
    joined = tiny("deepseek_v3", kv_lora_rank=16, qk_nope_head_dim=16, v_head_dim=8)

    def apart(name, turn):
        def change(tensors):
            keys, values = tensors.pop(KV_B).view(-1, 24, 16).split([16, 8], dim=1)
            tensors[KV_B.replace("kv_b", "k_b")] = turn(keys).contiguous()
            tensors[KV_B.replace("kv_b", "v_b")] = values.contiguous()

        return with_tensors(joined, tmp_path / name, change)

    with (
        start_bare(joined) as llm,
        start_bare(apart("same", lambda keys: keys.mT)) as same,
        start_bare(apart("other", lambda keys: keys)) as other,
    ):
        assert prompt_logits(llm).tobytes() == prompt_logits(same).tobytes()
        assert prompt_logits(llm).tobytes() != prompt_logits(other).tobytes()
        assert same.fingerprint == llm.fingerprint != other.fingerprint


@pytest.mark.parametrize(
    ("rows", "settings", "message"),
    [
        (143, {}, r"kv_b_proj\.weight has shape \[143, 38\], which is not whole heads"),
        (120, {}, r"lacks layers\.0\.self_attn\.k_b_proj\.5\.weight"),
        (144, dict(kv_lora_rank=40), r"needs \[.*40"),
        (144, dict(kv_lora_rank=514), "kv_lora_rank is 514, but must be even and at most 512"),
    ],
)
def test_heads_that_do_not_fit_are_refused_by_name(tiny, tmp_path, rows, settings, message):
    def cut(tensors):
        tensors[KV_B] = tensors[KV_B][:rows]

    with pytest.raises(CheckpointError, match=message):
        start_bare(with_tensors(tiny("deepseek_v3"), tmp_path / "model", cut, **settings))


def test_an_adapter_on_the_absorbed_projection_is_refused_by_name(tiny, tmp_path):
    adapter = save_adapter(tiny("deepseek_v3"), tmp_path, target_modules=["kv_b_proj"])
    with (
        start_bare(tiny("deepseek_v3"), enable_lora=True) as llm,
        pytest.raises(ValueError, match=r"changes .*kv_b_proj.*merge"),
    ):
        logits(llm, adapter)
