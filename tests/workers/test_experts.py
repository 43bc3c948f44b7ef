"""Mixtures of experts: what routing must get right, and every form in which experts are saved."""

import numpy as np
import pytest
import torch
from transformers import AutoTokenizer

from samebit import RequestFailedError, SamplingParams
from samebit.frontend.model.hub import find_folder
from samebit.workers.protocol import CheckpointError
from scripts.bench import gguf_files
from tests.checkpoints import GRANITE_MOE, model_of, tensors_of, with_tensors
from tests.engines import bits, generate
from tests.programs import SAMEBIT, run
from tests.workers.loading.files import (
    PROMPT,
    SIZES,
    logits_of,
    prompt_logits,
    relative_error,
    start_bare,
    write_gguf,
)
from tests.workers.loading.packing import awq, compressed, fp8, gptq, quantize
from tests.workers.test_decoders import TEXT, assert_agrees
from tests.workers.test_sharding import assert_ranks_agree

IDS = torch.tensor([PROMPT["prompt_token_ids"]])


def saved(model, folder, **options):
    model.save_pretrained(folder, **options)
    return folder


def test_a_tie_goes_to_the_lowest_id_and_an_expert_that_no_row_chooses_is_not_read(tiny, tmp_path):
    """Experts 0 and 3 tie for second place in every row. So all rows choose 0, and none 3."""
    model = model_of(tiny("mixtral", num_local_experts=4))
    stacks = [stack for layer in model.model.layers for stack in layer.mlp.experts.parameters()]
    for layer in model.model.layers:
        router = layer.mlp.gate.weight
        router[0], router[2], router[3] = 0, -router[1], 0
    for stack in stacks:
        stack[3] = stack[0]  # transformers may break the tie either way
    theirs = model(IDS, output_router_logits=True)
    for logits in theirs.router_logits:
        ranked = logits.sort(descending=True).values
        assert (ranked[:, 0] > 0).all() and (ranked[:, 1:3] == 0).all()
        assert set(logits.argmax(-1).tolist()) == {1, 2}

    for stack in stacks:
        stack[3] = torch.nan
    folder = saved(model, tmp_path)
    whole = logits_of(folder)
    np.testing.assert_allclose(whole, theirs.logits[0], atol=1e-3, rtol=0)
    assert logits_of(folder, max_num_batched_tokens=1).tobytes() == whole.tobytes()


def test_nan_in_a_row_fails_its_request_alone(tiny, tmp_path):
    def spoil(tensors):
        tensors["model.embed_tokens.weight"][9] = torch.nan

    folder = with_tensors(tiny("granitemoe", **SIZES), tmp_path / "model", spoil)
    params = SamplingParams(seed=0, max_tokens=3, logprobs=0, allowed_token_ids=[5, 6, 7])
    with start_bare(folder) as llm:
        alone = generate(llm, [[5, 6]], params)
        with pytest.raises(RequestFailedError, match="NaN") as failure:
            generate(llm, [[5, 9, 7], [5, 6]], params)
    assert failure.value.outputs[0] is None
    assert bits(failure.value.outputs[1:]) == bits(alone)


@pytest.mark.parametrize(
    "family", ["mixtral", "granitemoe", "qwen3_moe", "deepseek_v3", "glm4_moe"]
)
def test_published_and_stacked_experts_are_the_same_model(tiny, tmp_path, family):
    stacked = saved(model_of(tiny(family)), tmp_path, save_original_format=False)
    names = [set(tensors_of(each)) for each in (tiny(family), stacked)]
    assert any(name.endswith("experts.gate_up_proj") for name in names[1] - names[0])
    with start_bare(tiny(family)) as one, start_bare(stacked) as other:
        assert one.fingerprint == other.fingerprint
        assert prompt_logits(one).tobytes() == prompt_logits(other).tobytes()


def test_gpt_oss_s_fingerprint_follows_its_experts_values_and_not_their_bytes(tiny, tmp_path):
    """Its stacks hold each matrix transposed, and as published `down_proj` is square."""
    stacked = tiny("gpt_oss", intermediate_size=72)

    def one_by_one(name, turn):
        def change(tensors):
            for stack in [each for each in tensors if each.endswith("experts.down_proj")]:
                for i, matrix in enumerate(tensors.pop(stack)):
                    own = stack.replace("down_proj", f"{i}.down_proj.weight")
                    tensors[own] = turn(matrix).contiguous().clone()

        return with_tensors(stacked, tmp_path / name, change)

    with (
        start_bare(stacked) as llm,
        start_bare(one_by_one("same", torch.t)) as same,
        start_bare(one_by_one("other", lambda matrix: matrix)) as other,
    ):
        assert prompt_logits(llm).tobytes() == prompt_logits(same).tobytes()
        assert prompt_logits(llm).tobytes() != prompt_logits(other).tobytes()
        assert same.fingerprint == llm.fingerprint != other.fingerprint


@pytest.mark.parametrize(
    ("family", "sizes", "quantization"),
    [
        ("granitemoe", SIZES, None),
        ("granitemoe", SIZES, "q4_0"),
        ("deepseek_v3", dict(hidden_size=96), None),
        ("gpt_oss", dict(hidden_size=96), "q8_0"),
    ],
)
def test_an_update_takes_a_live_models_stacked_experts(tiny, family, sizes, quantization):
    old, new = (tiny(family, **sizes, seed=seed) for seed in (0, 1))
    with (
        start_bare(old, quantization=quantization) as llm,
        start_bare(new, quantization=quantization) as fresh,
    ):
        llm.update_weights(model_of(new).state_dict())
        assert llm.fingerprint == fresh.fingerprint
        assert prompt_logits(llm).tobytes() == prompt_logits(fresh).tobytes()


@pytest.fixture(scope="module")
def wide(tiny):
    """Every row takes all experts, so that a rounding error cannot change its choice."""
    experts = dict(num_experts=3, num_experts_per_tok=3, moe_intermediate_size=128)
    return tiny("qwen3_moe", **SIZES, **experts, head_dim=32)


@pytest.mark.parametrize(
    "method",
    [
        gptq(4, 64, act_order=True),
        awq(64),
        fp8((48, 128)),
        compressed("pack-quantized", num_bits=4, strategy="group", group_size=32, symmetric=False),
    ],
    ids=["gptq", "awq", "fp8", "compressed-tensors"],
)
def test_packed_experts_are_near_their_values_at_any_number_of_ranks(wide, tmp_path, method):
    model, plain, values = quantize(wide, tmp_path, method)
    assert sum(".experts." in name for name in values) == 9
    ours = logits_of(model)
    assert relative_error(ours, logits_of(plain)) < 0.06
    assert logits_of(model, tensor_parallel_size=3).tobytes() == ours.tobytes()


def test_the_order_of_a_joined_gate_and_up_s_columns_is_in_the_fingerprint(wide, tmp_path):
    """Both checkpoints unpack to the same blocks, which meet other inputs."""
    settings, pack = gptq(8, 32)
    base = "model.layers.1.mlp.experts.0"

    def joined(tensors, shift):
        both = torch.cat([tensors.pop(f"{base}.{each}_proj.weight") for each in ("gate", "up")])
        parts, _ = pack(both)
        parts["qweight"] = parts["qweight"].roll(shift // 4, 0)
        parts["g_idx"] = parts["g_idx"].roll(shift)
        tensors |= {f"{base}.gate_up_proj.{n}": x.contiguous() for n, x in parts.items()}

    def model(shift):
        def change(tensors):
            joined(tensors, shift)
            for name in [n for n in tensors if ".experts." in n and n.endswith("_proj.weight")]:
                parts, _ = pack(tensors.pop(name))
                tensors |= {name.replace("weight", n): x.contiguous() for n, x in parts.items()}

        return with_tensors(wide, tmp_path / str(shift), change, quantization_config=settings)

    with start_bare(model(32)) as one, start_bare(model(64)) as other:
        assert prompt_logits(one).tobytes() != prompt_logits(other).tobytes()
        assert one.fingerprint != other.fingerprint


def test_quantizing_at_load_takes_the_experts_and_leaves_the_router(wide, tmp_path):
    def rounded_away(tensors):
        tensors["model.layers.1.mlp.gate.weight"][0, 0] *= 1 + 2**-10

    with start_bare(wide) as floats, start_bare(wide, quantization="q8_0") as llm:
        assert llm.stats().weight_bytes[0] < 0.28 * floats.stats().weight_bytes[0]
        assert relative_error(prompt_logits(llm), prompt_logits(floats)) < 0.06
        changed = with_tensors(wide, tmp_path / "model", rounded_away)
        assert (logits_of(changed, quantization="q8_0") != prompt_logits(llm)).any()


def test_stacks_in_a_gguf_file_give_the_bits_of_the_same_blocks_from_safetensors(tiny, tmp_path):
    source = tiny("mixtral", **SIZES, sliding_window=None, head_dim=32)
    stacks = {}
    for i, layer in enumerate(model_of(source).model.layers):
        experts = layer.mlp.experts
        parts = (*experts.gate_up_proj.chunk(2, dim=1), experts.down_proj)
        for name, stack in zip(("gate", "up", "down"), parts, strict=True):
            stacks[f"blk.{i}.ffn_{name}_exps.weight"] = stack.numpy()

    def without_experts(tensors):
        for name in [name for name in tensors if ".experts." in name]:
            del tensors[name]

    keys = {"llama.expert_count": 6, "llama.expert_used_count": 2, "llama.rope.freq_base": 1e6}
    rest = with_tensors(source, tmp_path / "rest", without_experts)
    path = write_gguf(
        rest, tmp_path / "a.gguf", lambda name: "F32" if "inp" in name else "Q8_0", keys, **stacks
    )
    expected = logits_of(source, quantization="q8_0")
    assert logits_of(path, dtype="float32").tobytes() == expected.tobytes()


@pytest.mark.parametrize(("size", "options"), [(3, {}), (8, {"load_format": "dummy"})])
@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_ranks_may_hold_uneven_shares_of_an_expert_or_none(tiny, family, size, options):
    assert_ranks_agree(size, tiny(family, "bfloat16"), **options)


STACK = "model.layers.0.block_sparse_moe.input_linear.weight"


@pytest.mark.parametrize(
    ("change", "settings", "message"),
    [
        (lambda x: x, dict(num_experts_per_tok=6), "cannot choose 6 of 5 experts"),
        (lambda x: x[:4], {}, r"lacks layers\.0\.mlp\.experts\.4\.gate_proj"),
        (lambda x: x.repeat(2, 1, 1), {}, r"no place for .*input_linear\.weight\[5\]"),
        (lambda x: x[0], {}, r"input_linear\.weight has shape \[272, 72\], but needs 3 dim"),
        (lambda x: x[:, 1:], {}, "271 rows"),
        (lambda x: x.mT, {}, r"has shape \[36, 272\], but the model's config needs \[136, 72\]"),
    ],
)
def test_experts_that_do_not_fit_are_refused_by_name(tiny, tmp_path, change, settings, message):
    def changed(tensors):
        tensors[STACK] = change(tensors[STACK]).contiguous()

    with pytest.raises(CheckpointError, match=message):
        start_bare(with_tensors(tiny("granitemoe"), tmp_path / "model", changed, **settings))


def real(form="safetensors"):
    folder = find_folder(GRANITE_MOE, weights=True).path
    return folder if form == "safetensors" else gguf_files.file_of(folder, form)


@pytest.mark.slow
def test_the_real_granite_agrees_with_transformers():
    ids = AutoTokenizer.from_pretrained(real()).encode(TEXT)
    assert_agrees(real(), ids, states_rtol=1e-5, dtype="float32")  # its states pass 80


@pytest.mark.slow
def test_its_q4_k_m_file_is_as_close_to_transformers_as_in_llama_cpp():
    ids = AutoTokenizer.from_pretrained(real()).encode(TEXT)
    exact = model_of(real())(torch.tensor([ids])).logits[0].numpy()
    with start_bare(real("Q4_K_M"), num_threads=2) as llm:
        params = SamplingParams(max_tokens=1, return_prompt_logits=True)
        ours = gguf_files.mean_kl(exact, generate(llm, [ids], params)[0].prompt_logits.numpy())
    theirs = gguf_files.mean_kl(exact, gguf_files.logits(real("Q4_K_M"), ids))
    print(f"KL divergence on {len(ids)} tokens: {ours:.4f}, and {theirs:.4f} in llama.cpp")
    assert ours < 1.05 * theirs


@pytest.mark.slow
@pytest.mark.timeout(3600)  # most of it goes to the portable instruction set
@pytest.mark.parametrize("form", ["safetensors", "Q4_K_M"])
def test_the_real_granite_passes_samebit_check(form):
    run(*SAMEBIT, "check", real(form))
