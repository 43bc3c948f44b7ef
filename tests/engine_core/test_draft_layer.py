"""A checkpoint's own draft layer gives the logits of its definition, and changes no bit."""

from functools import cache
from pathlib import Path

import numpy as np
import pytest
import torch

from samebit import SamplingParams, StructuredOutputsParams
from samebit.kernels.cpu.backend import CpuBackend
from samebit.workers.loading.gguf.beside import choose_mtp
from tests.checkpoints import VOCAB_SIZE, with_tensors
from tests.draft_layers import Oracle, watching_guesses
from tests.engines import bits, generate, greedy, sampled, start, verify
from tests.images import picture, prompt_with
from tests.workers.adapters.making import EVERYTHING, save_adapter
from tests.workers.driver import Driver, token_ids
from tests.workers.loading.files import relative_error
from tests.workers.loading.packing import fp8, modelopt_nvfp4, quantize
from tests.workers.published import PUBLISHED
from tests.workers.test_published_configs import shallow, written

FAMILIES = (
    *("qwen3_5_text", "qwen3_5_moe_text", "qwen3_next"),
    *("glm4_moe", "glm4_moe_lite", "deepseek_v3"),
)
MTP = {"method": "mtp", "num_speculative_tokens": 3}
SMALL = dict(max_model_len=128, max_num_seqs=4, block_size=4)
# They part at the edge of a block, where the layer's last row has already seen the next token.
OPENING = token_ids(40)
PROMPTS = [OPENING + [7, 8, 9] * 3, OPENING + [10, 11] * 5, [5], OPENING + [10, 11] * 6]
# With so much noise, which a draft shares, even a random layer is right about half of the time.
HOT = [sampled(12, seed, temperature=2.0, logprobs=1) for seed in range(len(PROMPTS))]

pytestmark = pytest.mark.usefixtures("cheap_drafts")


@pytest.fixture(scope="module")
def with_layer(tiny, tmp_path_factory):
    """Returns a family's checkpoint with a draft layer, and its oracle."""

    @cache
    def get(family):
        oracle = Oracle(tiny(family))
        return oracle.save(tmp_path_factory.mktemp(family) / "model"), oracle

    return get


def run(model, prompts=PROMPTS, params=HOT, **args):
    with watching_guesses() as guesses, start(model, **SMALL | args) as llm:
        return bits(generate(llm, prompts, params)), llm.stats(), guesses


@pytest.mark.parametrize("family", FAMILIES)
def test_the_logits_are_those_of_transformers_after_chunks_hits_and_rejections(with_layer, family):
    model, oracle = with_layer(family)
    drafted, stats, guesses = run(model, speculative_config=MTP, max_num_batched_tokens=17)
    oracle.assert_agrees(guesses)
    assert {guess.nth for guess in guesses} == {0, 1, 2}
    assert stats.draft_tokens > stats.draft_tokens_accepted > 5 and stats.prefix_hit_tokens > 30
    assert drafted == run(oracle.folder)[0]  # whose files lack the layer


@pytest.mark.parametrize(
    "family", ["qwen3_5_moe_text", pytest.param("deepseek_v3", marks=pytest.mark.slow)]
)
@pytest.mark.parametrize(
    "args",
    [
        dict(max_num_batched_tokens=3),
        dict(num_gpu_blocks_override=18),
        dict(tensor_parallel_size=2),
        dict(depth=2),
        dict(depth=2, num_gpu_blocks_override=18, max_num_batched_tokens=9),
    ],
    ids=["tiny steps", "preempted", "two ranks", "two steps in flight", "both"],
)
def test_no_schedule_changes_a_bit_of_the_result(with_layer, monkeypatch, family, args):
    (model, oracle), args = with_layer(family), dict(args)
    plain = run(model)[0]
    monkeypatch.setattr(CpuBackend, "pipeline_depth", args.pop("depth", 1))
    drafted, stats, guesses = run(model, speculative_config=MTP, **args)
    oracle.assert_agrees(guesses)
    assert drafted == plain and stats.draft_tokens_accepted
    assert bool(stats.preemptions) == ("num_gpu_blocks_override" in args)


@pytest.mark.parametrize("family", ["qwen3_5_text", "glm4_moe"])
def test_the_next_turn_finds_the_layers_keys_of_the_reply_in_the_cache(with_layer, family):
    model, oracle = with_layer(family)
    with watching_guesses() as guesses, start(model, speculative_config=MTP, **SMALL) as llm:
        (first,) = generate(llm, [OPENING], sampled(24, temperature=2.0))
        guesses.clear()
        (second,) = generate(llm, [[*OPENING, *first.outputs[0].token_ids, 9]], HOT[0])
    assert second.num_cached_tokens >= len(OPENING) + 16
    oracle.assert_agrees(guesses)


def test_a_layer_that_repeats_the_model_is_nearly_always_right(tiny, tmp_path):
    """The model has one layer. Its copy is given the same embeddings, and misses only the first."""

    def repeat_the_layer(tensors):
        table = tensors["model.embed_tokens.weight"]
        table /= table.square().mean(1, keepdim=True).sqrt()
        own = {n.removeprefix("model.layers.0."): t for n, t in tensors.items() if ".0." in n}
        own["shared_head.norm.weight"] = tensors["model.norm.weight"]
        own["enorm.weight"] = own["hnorm.weight"] = torch.ones(width := table.shape[1])
        own["eh_proj.weight"] = torch.eye(width, 2 * width)
        tensors |= {f"model.layers.1.{name}": values.clone() for name, values in own.items()}

    source = tiny("glm4_moe", num_hidden_layers=1, first_k_dense_replace=2)
    model = with_tensors(source, tmp_path / "model", repeat_the_layer)
    plain, slow, _ = run(model, [OPENING], greedy(64, seed=0))
    drafted, fast, _ = run(
        model, [OPENING], greedy(64, seed=0), speculative_config={"method": "mtp"}
    )
    assert drafted == plain
    assert fast.draft_tokens_accepted > 40 and 3 * fast.steps < slow.steps


@pytest.mark.parametrize("args", [{}, dict(kv_cache_dtype="int8", dtype="bfloat16")], ids=str)
def test_every_kind_of_request_keeps_its_bits_and_verifies(with_layer, args):
    model, _ = with_layer("qwen3_5_text")
    styles = [
        dict(temperature=2.0, n=2, return_hidden_states=True),
        dict(temperature=3.0, repetition_penalty=1.3, prompt_logprobs=1),
        dict(structured_outputs=StructuredOutputsParams(regex="(ab ){20}")),
        dict(max_tokens=127 - len(PROMPTS[3]), temperature=5.0, ignore_eos=True),
    ]
    params = [SamplingParams(**dict(seed=3, max_tokens=16) | style) for style in styles]
    with start(model, speculative_config=MTP, **SMALL, **args) as llm:
        outputs = generate(llm, PROMPTS, params)
        assert llm.stats().draft_tokens_accepted > 20 and all(verify(llm, outputs))
    assert bits(outputs) == run(model, params=params, **args)[0]


def test_pooled_and_stopped_requests_leave_the_layers_cache_right(with_layer):
    (model, oracle), results = with_layer("glm4_moe"), []
    stopping = SamplingParams(seed=1, temperature=3.0, stop_token_ids=list(range(3, 40)))
    for config in (False, MTP):
        with watching_guesses() as guesses, start(model, speculative_config=config, **SMALL) as llm:
            (pooled,) = llm.embed([{"prompt_token_ids": OPENING}], use_tqdm=False)
            (first,) = generate(llm, [[*OPENING, 9]], stopping)
            second = generate(llm, [[*OPENING, 9, *first.outputs[0].token_ids]], HOT[0])
        assert first.outputs[0].finish_reason == "stop"
        results.append((pooled.outputs.embedding, bits([first, *second])))
    assert results[0] == results[1]
    assert first.num_cached_tokens == len(OPENING) - 4  # no token followed the last pooled block
    oracle.assert_agrees(guesses)


def test_requests_with_and_without_an_adapter_keep_their_bits(with_layer, tmp_path):
    model, oracle = with_layer("qwen3_5_text")
    adapter = save_adapter(oracle.folder, tmp_path, target_modules=EVERYTHING)
    chosen, results = [adapter, None] * 2, []
    for config in (False, MTP):
        with start(model, speculative_config=config, enable_lora=True, **SMALL) as llm:
            results.append(bits(generate(llm, PROMPTS, HOT, lora_request=chosen)))
            assert bool(llm.stats().draft_tokens_accepted) == bool(config)
    assert results[0] == results[1]


def test_a_request_with_an_image_keeps_its_bits(tiny, tmp_path):
    model = Oracle(tiny("qwen3_5"), "ForImageTextToText").save(tmp_path / "model")
    prompts = [prompt_with("qwen3_5", "a", picture(40, 50)), OPENING]
    drafted, stats, _ = run(model, prompts, HOT[0], speculative_config=MTP)
    assert drafted == run(model, prompts, HOT[0])[0] and stats.draft_tokens_accepted


def test_a_layer_that_computes_nan_fails_no_request(tiny, tmp_path):
    oracle = Oracle(tiny("glm4_moe"))
    oracle.layer.eh_proj.weight.fill_(torch.nan)
    drafted, stats, _ = run(oracle.save(tmp_path / "model"), speculative_config=MTP)
    assert drafted == run(oracle.folder)[0]
    assert stats.draft_tokens > stats.draft_tokens_accepted == 0


def test_updates_reach_the_layer_and_outlast_sleep(with_layer, tiny):
    model, oracle = with_layer("glm4_moe")
    other_layer, other_model = (
        Oracle(oracle.folder, seed=2),
        Oracle(tiny("glm4_moe", seed=3), seed=2),
    )
    with watching_guesses() as guesses, start(model, speculative_config=MTP, **SMALL) as llm:

        def assert_guesses_like(expected):
            guesses.clear()
            generate(llm, [OPENING], HOT[0])
            expected.assert_agrees(guesses)

        before = llm.fingerprint
        llm.update_weights(other_layer.tensors())
        assert llm.fingerprint == before
        assert_guesses_like(other_layer)
        llm.update_weights(other_model.folder)  # with the embedding and head that the layer shares
        assert_guesses_like(other_model)
        llm.sleep()
        llm.wake_up()
        assert_guesses_like(other_model)


def test_the_embedding_and_the_head_are_loaded_once_and_count_towards_a_drafts_cost(tiny):
    vocab_size = 64 * VOCAB_SIZE
    changes = dict(load_format="dummy", hf_overrides={"vocab_size": vocab_size})
    with Driver(tiny("glm4_moe"), draft_layer_tokens=1, **changes) as driver:
        info = driver.info
    assert 0 < info.draft_weight_bytes < 4 * vocab_size * info.model.hidden_size / 10
    assert 0.9 < info.draft_cost < 1


@pytest.mark.parametrize("family", ["qwen3_next", "deepseek_v3"])
def test_a_layer_in_fp8_gives_the_logits_of_the_values_that_it_stands_for(tiny, tmp_path, family):
    sizes = dict(hidden_size=128, intermediate_size=128, moe_intermediate_size=32, head_dim=32)
    sizes |= dict(shared_expert_intermediate_size=32, linear_value_head_dim=32)
    if family == "deepseek_v3":
        sizes |= dict(q_lora_rank=32, kv_lora_rank=32, v_head_dim=32, head_dim=8)
    floats = Oracle(tiny(family, **sizes)).save(tmp_path / "floats")
    model, plain, _ = quantize(floats, tmp_path, fp8((32, 32)))
    drafted, _, guesses = run(model, speculative_config=MTP, dtype="float32")
    _, _, expected = run(plain, speculative_config=MTP)
    assert [guess[:2] for guess in guesses] == [guess[:2] for guess in expected] != []
    np.testing.assert_allclose([g.logits for g in guesses], [g.logits for g in expected], atol=1e-3)
    assert drafted == run(model, dtype="float32")[0]


def test_a_layer_in_floats_drafts_for_a_model_in_nvfp4_and_fp8(tiny, tmp_path):
    """As NVIDIA publishes Qwen3.5: the head is quantized too, and the layer's experts stacked."""
    sizes = dict(hidden_size=128, head_dim=32, linear_value_head_dim=32, num_experts=3)
    sizes |= dict(moe_intermediate_size=64, shared_expert_intermediate_size=64)
    oracle = Oracle(tiny("qwen3_5_moe_text", **sizes))
    layer = {name: x for name, x in oracle.tensors().items() if ".experts." not in name}
    for name, stack in oracle.layer.mtp_block.mlp.experts.state_dict().items():
        layer[f"mtp.layers.0.mlp.experts.{name}"] = stack
    settings = dict(quant_method="modelopt", quant_algo="MIXED_PRECISION")
    method = settings, {"_attn.": fp8(None)[1], "": modelopt_nvfp4()[1]}
    modules = "_proj|in_proj_(qkv|z)|lm_head"
    model, plain, _ = quantize(oracle.folder, tmp_path, method, lambda t: t.update(layer), modules)
    args = dict(dtype="float32")
    drafted, _, guesses = run(model, speculative_config=MTP, tensor_parallel_size=2, **args)
    assert drafted == run(model, **args)[0]
    unpacked = Oracle(plain)
    expected = np.array([unpacked.logits(tokens, nth) for tokens, nth, _ in guesses])
    assert relative_error(np.array([guess.logits for guess in guesses]), expected) < 0.15


def test_the_layer_is_quantized_on_loading_with_the_model_or_by_itself(tiny):
    def layer_bytes(**args):
        model = tiny("qwen3_5_text", hidden_size=128, intermediate_size=128)
        with Driver(model, draft_layer_tokens=1, load_format="dummy", **args) as driver:
            return driver.info.draft_weight_bytes

    with_model = layer_bytes(quantization="q8_0")
    assert layer_bytes() > with_model == layer_bytes(draft_quantization="q8_0")
    assert with_model > layer_bytes(quantization="q8_0", draft_quantization="q4_0")


@pytest.mark.parametrize(
    ("model", "files", "expected"),
    [
        ("Q3.5-4B-Chat-Q4_K_M", "mtp-Q3.5-Chat-F16 mtp-Q3.5-Base-F16", "mtp-Q3.5-Chat-F16"),
        ("M-9B-UD-Q4_K_XL", "mtp-M-4B-Q8_0 mtp-M-9B-BF16 mtp-M-9B-Q8_0 mtp-M-F16", "mtp-M-9B-Q8_0"),
        ("M-Q4_0", "mtp-M-Q8_0 mtp-M-Q4_0", "mtp-M-Q4_0"),
        ("Q4_0/M-Q4_0-00001-of-00002", "mtp-model-f16 other/mtp-M-Q4_0", "mtp-model-f16"),
        ("M-UD-IQ3_XXS", "MTP/mtp-M-Q4_0", "MTP/mtp-M-Q4_0"),
        ("BF16/M-BF16-00001-of-00002", "MTP/mtp-M-Q4_0", "MTP/mtp-M-Q4_0"),
        ("mtp-M-Q4_0", "mtp-M-Q4_0 mtp-M-Q8_0", None),
        ("M-9B-Q4_0", "mtp-M-4B-Q4_0 M-9B-mtp-Q4_0", None),
    ],
)
def test_an_mtp_file_is_chosen_by_its_name(model, files, expected):
    found = choose_mtp(Path(f"{model}.gguf"), [Path(f"{name}.gguf") for name in files.split()])
    assert found == (expected and Path(f"{expected}.gguf"))


def has_layer(config):
    return config.get("text_config", config).get("model_type") in FAMILIES


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in PUBLISHED if has_layer(PUBLISHED[name])])
def test_a_published_shape_drafts_with_dummy_weights(tmp_path, name):
    model, args = written(tmp_path, shallow(name)[0]), dict(skip_tokenizer_init=True)
    args |= dict(load_format="dummy", dtype="bfloat16", language_model_only=True)
    drafted, stats, _ = run(model, speculative_config=MTP, **args)
    assert drafted == run(model, **args)[0] and stats.draft_tokens_accepted


def test_the_layer_may_come_from_another_checkpoint(with_layer):
    model, oracle = with_layer("qwen3_next")
    oracle.assert_agrees(run(oracle.folder, speculative_config=MTP | {"model": model})[2])


@pytest.mark.parametrize(
    "args",
    [
        dict(speculative_config={"method": "qwen3_next_mtp", "num_speculative_tokens": 2}),
        dict(speculative_config=None, spec_method="mtp", spec_tokens=2),
        dict(speculative_config=dict(MTP, num_speculative_tokens=2, kv_cache_dtype="fp8")),
    ],
)
def test_vllms_other_spellings_work(with_layer, args):
    assert {guess.nth for guess in run(with_layer("qwen3_next")[0], **args)[2]} == {0, 1}


@pytest.mark.parametrize(
    ("family", "args", "message"),
    [
        ("llama", {}, "LlamaForCausalLM does not support.*deepseek_v3, glm4_moe, "),
        ("qwen3_5_text", {}, "holds no draft layer"),
        ("deepseek_v3", {}, "holds no draft layer"),
        ("bert", {}, "needs a model that generates"),
        ("llama", dict(spec_tokens=2), "spec_tokens contradicts speculative_config"),
    ],
)
def test_what_cannot_work_is_refused_by_name(tiny, family, args, message):
    with pytest.raises(ValueError, match=message):
        start(tiny(family), speculative_config=MTP, **args)


def test_a_layer_that_lacks_a_tensor_is_refused_only_if_it_is_used(with_layer, tmp_path):
    model, oracle = with_layer("deepseek_v3")
    broken = with_tensors(model, tmp_path / "model", lambda t: t.pop("model.layers.2.hnorm.weight"))
    with pytest.raises(ValueError, match=r"lacks layers\.2\.hnorm\.weight"):
        start(broken, speculative_config=MTP)
    assert run(broken)[0] == run(oracle.folder)[0]
