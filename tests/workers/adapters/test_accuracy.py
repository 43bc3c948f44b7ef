"""With an adapter the engine is near PEFT, and without one it keeps its bits."""

import numpy as np
import pytest

from samebit import PoolingParams, RequestError
from tests.checkpoints import DECODERS, ENCODERS, SMOL
from tests.engines import start
from tests.workers.adapters.making import EVERYTHING, PROMPT, logits, peft_output, save_adapter
from tests.workers.loading.files import relative_error, start_bare, write_gguf

# Fused and transposed matrices, scaled residuals with biases, shared caches, recurrences with
# experts, and an encoder.
IN_CI = ("llama", "gpt2", "phi3", "granite", "gemma4_text", "qwen3_5_moe_text", "bert")
ADAPTABLE = [name for name in DECODERS | ENCODERS if name != "nomic_bert"]


def result(llm, adapter):
    if "generate" in llm.model_info.tasks:
        return logits(llm, adapter).numpy()
    params = PoolingParams(task="token_embed", use_activation=False)
    return llm.encode(PROMPT, params, use_tqdm=False, lora_request=adapter)[0].outputs.array


@pytest.mark.parametrize(
    "name",
    [pytest.param(n, marks=[pytest.mark.slow] * (n not in IN_CI)) for n in ADAPTABLE],
)
def test_every_family(tiny, tmp_path, name):
    model, head = tiny(name), "" if name in ENCODERS else "ForCausalLM"
    config = dict(target_modules=EVERYTHING, fan_in_fan_out=name == "gpt2")
    if "kv_lora_rank" in DECODERS.get(name, ()):  # all but kv_b_proj, which is refused
        config["target_modules"] = ["q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "o_proj"]
    # PEFT takes the other names for the experts', and refuses Mamba's out_proj.
    if name in ("glm4_moe", "qwen2_moe", "qwen3_moe", "qwen3_next", "nemotron_h"):
        config["target_modules"] = r".*\.([qkvo]_proj|in_proj\w*)"
    adapter = save_adapter(model, tmp_path, head=head, **config)
    with start_bare(model, enable_lora=True) as llm:
        adapted, plain = result(llm, adapter), result(llm, None)
    np.testing.assert_allclose(adapted, peft_output(model, adapter, head), atol=1e-3, rtol=0)
    assert np.abs(adapted - plain).max() > 0.05

    with start_bare(model, dtype="bfloat16") as llm:
        expected, fingerprint = result(llm, None), llm.fingerprint
    runs = []
    for size in (1, 3):
        with start_bare(
            model, dtype="bfloat16", enable_lora=True, tensor_parallel_size=size
        ) as llm:
            runs.append(result(llm, adapter).tobytes())
            assert (result(llm, None).tobytes(), llm.fingerprint) == (
                expected.tobytes(),
                fingerprint,
            )
    assert runs[0] == runs[1]


def test_an_adapter_under_transformers_names_for_nomic_bert_is_refused(tiny, tmp_path):
    adapter = save_adapter(tiny("nomic_bert"), tmp_path, head="", target_modules=EVERYTHING)
    with (
        start_bare(tiny("nomic_bert"), enable_lora=True) as llm,
        pytest.raises(RequestError, match=r"layers\.0\.\S+, which is not a projection"),
    ):
        result(llm, adapter)


@pytest.fixture(scope="module")
def exact(model):
    with start_bare(model, enable_lora=True, max_lora_rank=40) as llm:
        yield llm


@pytest.mark.parametrize(
    "config",
    [
        dict(use_rslora=True, r=9, lora_dropout=0.5),
        dict(
            rank_pattern={"v_proj": 35, r"layers\.1\..*\.up_proj": 1, "proj": 7},
            alpha_pattern={"^model.layers.0.self_attn.q_proj": 20, "q_proj": 1, "down_proj": 0},
        ),
        dict(target_modules=["v_proj", "mlp.down_proj"], layers_to_transform=1),
        dict(target_modules=r".*\.(o|gate)_proj", exclude_modules=["layers.0.mlp.gate_proj"]),
        dict(target_modules=["q_proj", "lm_head"], rank_pattern={"lm_head": 7}),
        dict(bias="all", init_lora_weights="mica"),
    ],
    ids=["rslora", "patterns", "one layer", "a pattern of targets", "head", "no bias to train"],
)
def test_peft_settings_are_followed(model, exact, tmp_path, config):
    adapter = save_adapter(model, tmp_path, **config)
    np.testing.assert_allclose(
        logits(exact, adapter), peft_output(model, adapter), atol=1e-3, rtol=0
    )


def test_a_gguf_base_whose_query_and_key_rows_are_permuted(model, adapters, exact, tmp_path):
    path = write_gguf(model, tmp_path / "model.gguf")
    with start_bare(path, dtype="float32", enable_lora=True) as llm:
        np.testing.assert_array_equal(logits(llm, adapters[1]), logits(exact, adapters[1]))


def test_a_quantized_base_whose_projections_differ_in_format(model, adapters, exact, tmp_path):
    path = write_gguf(model, tmp_path / "m.gguf", lambda n: "F16" if "attn_v" in n else "Q8_0")
    with start_bare(path) as llm:
        base = result(llm, None)
    runs = []
    for size in (1, 2):
        with start_bare(path, enable_lora=True, tensor_parallel_size=size) as llm:
            runs.append(result(llm, adapters[1]))
            assert result(llm, None).tobytes() == base.tobytes()
    assert runs[0].tobytes() == runs[1].tobytes()
    expected = result(exact, adapters[1])
    assert relative_error(runs[0], expected) < 0.1 < 0.4 < relative_error(base, expected)


def test_a_base_that_is_quantized_while_it_loads(model, adapters, exact):
    with start_bare(model, quantization="q8_0", enable_lora=True) as llm:
        assert relative_error(result(llm, adapters[1]), result(exact, adapters[1])) < 0.1


@pytest.mark.slow
def test_a_real_model(tmp_path):
    adapter = save_adapter(SMOL, tmp_path, r=16, lora_alpha=4, target_modules=EVERYTHING)
    with start(SMOL, dtype="float32", enable_lora=True) as llm:
        ours, theirs = logits(llm, adapter), peft_output(SMOL, adapter)
        assert (ours - logits(llm, None)).abs().max() > 1
    print(f"largest error: {(ours - theirs).abs().max():.1e}")
    np.testing.assert_allclose(ours, theirs, atol=1e-3, rtol=0)
