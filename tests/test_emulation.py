"""`emulate`, from the engine's arguments to records, audits and the trainer."""

import json

import pytest
import torch
from msgspec.structs import replace

from samebit import LLM, EngineArgs, load_outputs, save_outputs
from samebit.frontend.batch import engines
from samebit.frontend.check.engine import check_model
from samebit.kernels.reference.backend import ReferenceBackend
from samebit.training import exact
from samebit.workers import worker
from samebit.workers.device import open_backend
from tests.checkpoints import DECODERS, ENCODERS
from tests.engines import bits, generate, one, sampled, start, verify
from tests.released.formats import save_packed
from tests.training.support import bits_of_folder, load, trainer_bits
from tests.workers.adapters.making import EVERYTHING, save_adapter

PROMPT = {"prompt_token_ids": list(range(3, 380, 11))}
PARAMS = sampled(4, logprobs=1, return_logits=True)
ARITHMETICS = {"cpu": None, "hopper": "hopper", "ampere": "ampere"}


@pytest.fixture(scope="module")
def model(tiny):
    return tiny("llama", "bfloat16")


@pytest.fixture(scope="module")
def outputs(model):
    """The result of one request in each arithmetic."""
    made = {}
    for name, emulate in ARITHMETICS.items():
        with start(model, emulate=emulate) as llm:
            made[name] = one(llm, PROMPT, PARAMS)
    return made


def result(model, adapter=None, **args):
    with start(model, skip_tokenizer_init=True, **args) as llm:
        if "generate" in llm.model_info.tasks:
            return bits(
                generate(llm, [PROMPT], sampled(2, return_logits=True), lora_request=adapter)
            )
        (output,) = llm.encode([PROMPT], pooling_task=llm.model_info.tasks[0], use_tqdm=False)
        return output.fingerprint, output.outputs.array.tobytes()


def on_the_definition(monkeypatch):
    def open_reference(device, dtype, config, *_):
        return ReferenceBackend(dtype, arithmetic=config.emulate)

    monkeypatch.setattr(worker, "open_backend", open_reference)


_QUICK = ("llama", "gpt_oss", "deepseek_v3", "mpnet")


@pytest.mark.parametrize(
    "family",
    [f if f in _QUICK else pytest.param(f, marks=pytest.mark.slow) for f in (*DECODERS, *ENCODERS)],
)
def test_a_family_gives_the_definitions_bits_and_fingerprint(tiny, family, monkeypatch):
    args = dict(dtype="bfloat16", emulate="hopper", num_gpu_blocks_override=16, max_model_len=64)
    emulated = result(tiny(family), **args)
    on_the_definition(monkeypatch)
    assert emulated == result(tiny(family), **args)


def test_an_adapter_on_quantized_weights_gives_the_definitions_bits(model, tmp_path, monkeypatch):
    adapter = save_adapter(model, tmp_path, target_modules=EVERYTHING)
    args = dict(dtype="float16", emulate="ampere", quantization="q8_0", enable_lora=True)
    emulated = result(model, adapter, **args)
    on_the_definition(monkeypatch)
    assert emulated == result(model, adapter, **args)


def test_each_arithmetic_has_its_own_name_fingerprint_and_logits(outputs):
    assert [output.arithmetic for output in outputs.values()] == list(ARITHMETICS)
    assert len({output.fingerprint for output in outputs.values()}) == 3
    logits = [output.outputs[0].logits[0] for output in outputs.values()]
    assert len({row.numpy().tobytes() for row in logits}) == 3
    for row in logits[1:]:
        torch.testing.assert_close(row, logits[0], rtol=0, atol=0.05 * logits[0].abs().max())


def test_an_emulated_result_depends_on_no_chunk_thread_rank_or_company(model, outputs):
    args = dict(max_num_batched_tokens=7, num_threads=2, tensor_parallel_size=2, block_size=5)
    with start(model, emulate="hopper", isa="portable", **args) as llm:
        _, batched = generate(llm, ["other", PROMPT], PARAMS)
    assert bits([batched]) == bits([outputs["hopper"]])


def test_emulate_changes_nothing_for_a_model_that_takes_no_step_on_tensor_cores(model):
    assert result(model, dtype="float32", emulate="hopper") == result(model, dtype="float32")


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (dict(emulate="volta"), "hopper.*ampere"),
        (dict(emulate="hopper", device="cuda"), "on the CPU"),
    ],
)
def test_what_cannot_be_emulated_is_refused(model, args, message):
    with pytest.raises(ValueError, match=message):
        LLM(model, **args)


def test_verify_says_what_to_pass(model, outputs):
    with start(model, emulate="hopper") as llm:
        cpu, hopper, ampere = verify(llm, list(outputs.values()))
    assert hopper.ok and cpu.other_fingerprint and ampere.other_fingerprint
    assert cpu.reason.endswith("pass device='cpu' and no emulate")
    assert ampere.reason.endswith("and emulate='ampere'")


def test_verify_advises_no_emulate_to_an_engine_that_has_it(tmp_path):
    model = save_packed(tmp_path, None)
    args = dict(emulate="hopper", quantization="q8_0", kv_cache_dtype="int8", enable_lora=True)
    args |= dict(dtype="float16", skip_tokenizer_init=True)
    with start(model, **args) as llm:
        output = one(llm, {"prompt_token_ids": [5, 6]}, PARAMS)
    for name, value in (("enable_lora", False), ("dtype", "float32")):
        with start(model, **args | {name: value}) as llm:
            (verdict,) = verify(llm, [output])
        assert verdict.other_fingerprint and "not 'cpu'" in verdict.reason
        assert name in verdict.reason and "emulate" not in verdict.reason


def test_the_command_verifies_each_record_in_its_own_arithmetic(samebit, model, outputs, tmp_path):
    path = tmp_path / "results.jsonl"
    save_outputs([outputs[name] for name in ("hopper", "cpu", "ampere", "hopper")], path)
    assert load_outputs(path)[0].arithmetic == "hopper"
    status, out, said = samebit("verify", model, path)
    assert (status, said.count("emulate="), out.splitlines()[-1]) == (0, 2, "4 of 4 verified")

    status, out, _ = samebit("verify", model, path, "--emulate", "ampere")
    assert (status, out.splitlines()[-1]) == (4, "1 of 4 verified, 3 from another model")


@pytest.mark.parametrize(
    ("claimed", "advice"),
    [("ampere", "verify it with the weights"), ("hopper-unverified-sm90-triton3.6", "same kind")],
)
def test_a_record_that_names_another_arithmetic_than_made_it_is_not_verified(
    samebit, model, outputs, tmp_path, claimed, advice
):
    save_outputs(outputs["hopper"], path := tmp_path / "results.jsonl")
    path.write_text(json.dumps(json.loads(path.read_text()) | {"arithmetic": claimed}))
    status, out, _ = samebit("verify", model, path)
    assert status == 4 and advice in out


def test_a_gpu_verifies_its_own_familys_results_and_leaves_the_others_to_the_cpu(
    outputs, monkeypatch
):
    monkeypatch.setattr(engines, "gpu_family", lambda: "hopper")
    lines = [engines.Stored(1, records=[output]) for output in outputs.values()]
    chosen = [
        (wanted.derived, [stored.arithmetic for stored in its_lines])
        for wanted, its_lines in engines.by_engine({}, lines)
    ]
    assert chosen == [
        ({"device": "cpu"}, ["cpu"]),
        ({}, ["hopper"]),
        ({"emulate": "ampere"}, ["ampere"]),
    ]


def test_the_command_verifies_an_emulated_batch(samebit, model, tmp_path):
    body = {"model": str(model), "prompt": "The sea", "max_tokens": 3}
    line = {"custom_id": "a", "method": "POST", "url": "/v1/completions", "body": body}
    (tmp_path / "in").write_text(json.dumps(line) + "\n")
    files = "-i", tmp_path / "in", "-o", tmp_path / "out"
    assert samebit("run-batch", "--model", model, *files, "--emulate", "ampere")[0] == 0
    assert json.loads((tmp_path / "out").read_text())["samebit"]["arithmetic"] == "ampere"
    status, out, _ = samebit("verify", model, *files)
    assert (status, out.splitlines()[-1]) == (0, "1 of 1 verified")


@pytest.mark.parametrize(
    ("computed", "differing"), [("hopper", 0), pytest.param("ampere", 8, marks=pytest.mark.slow)]
)
def test_check_compares_a_gpu_with_the_cpu(model, monkeypatch, computed, differing):
    """The stand-in calls itself a Hopper GPU, whichever sums it computes."""

    def open_stand_in(device, dtype, config, *others):
        if config.emulate:
            return open_backend(device, dtype, config, *others)
        backend = open_backend(device, dtype, replace(config, emulate=computed), *others)
        backend.name, backend.cpu_isa, backend.self_check = "hopper", None, lambda: None
        return backend

    monkeypatch.setattr(worker, "open_backend", open_stand_in)
    monkeypatch.setenv("ENGINE_MULTIPROCESSING", "0")
    *_, row = check_model(EngineArgs(model, num_threads=1))
    assert (row.evidence, row.compared, row.differing) == ("emulate='hopper'", 8, differing)


@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_the_trainer_follows_an_emulating_engine(tiny, family):
    folder = tiny(family, "bfloat16")
    trained = trainer_bits(exact(load(folder, torch.bfloat16), emulate="hopper"))
    assert trained == bits_of_folder(folder, emulate="hopper")
    assert trained != bits_of_folder(folder)
