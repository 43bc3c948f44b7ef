"""Stored results say what to load, and `verify` loads it as far as a stranger's file may ask."""

import copy
import json
import shutil
from dataclasses import field, fields, make_dataclass
from pathlib import Path

import pytest

from samebit import EngineArgs, Limits, SamplingParams, load_outputs, save_outputs
from samebit.frontend.api.setup import LOCAL, describe
from samebit.frontend.model.hub import find_folder
from tests.checkpoints import SMOL
from tests.engines import generate, greedy, start
from tests.frontend.batch.batches import read, write


def test_saved_results_verify_from_the_file_alone(tiny, verify, tmp_path):
    flags = dict(dtype="bfloat16", hf_overrides={"rms_norm_eps": 0.1}, max_logprobs=30, max_n=2000)
    flags |= dict(kv_cache_dtype="int8")
    with start(tiny(), **flags, pooler_config={"pooling_type": "MEAN"}, max_num_seqs=3) as llm:
        save_outputs(generate(llm, "a", greedy(logprobs=30)), path := tmp_path / "saved.jsonl")
    save_outputs(load_outputs(path), path)
    assert verify(path)[:2] == (0, "1 of 1 verified\n")
    assert verify(path, "--dtype=auto")[0] == 4
    assert read(path)[0]["samebit_record"] == 1


def test_a_model_of_the_hub_is_named_with_its_commit(smol, verify, tmp_path):
    save_outputs(generate(smol, "The sea is", greedy(2)), path := tmp_path / "saved.jsonl")
    status, _, said = verify(path)
    assert status == 0 and f'loading {SMOL} with revision="{find_folder(SMOL).commit}"\n' in said


def test_a_new_argument_is_described_unless_it_is_declared_local(llm):
    newer = make_dataclass("Newer", [("fresh", int, field(default=0))], bases=(EngineArgs,))
    args = newer("model", fresh=1, num_threads=3, hf_token="secret")
    setup = describe(args, None, 16, llm._processor._ready)
    assert setup.engine == {"model": "./model", "fresh": 1}
    assert {each.name for each in fields(EngineArgs)} > LOCAL


def test_the_defaults_that_stored_results_leave_out_have_not_changed():
    kept = dict.fromkeys(("load_format", "dtype", "generation_config", "runner"), "auto")
    kept |= dict(kv_cache_dtype="auto")
    kept |= dict(logprobs_mode="raw_logprobs", max_logprobs=20, max_lora_rank=16)
    kept |= dict.fromkeys(("max_model_len", "quantization", "hf_overrides", "pooler_config"))
    assert {name: getattr(EngineArgs("any"), name) for name in kept} == kept


@pytest.fixture
def saved(llm, tiny, tmp_path, monkeypatch, verify):
    """Returns a function that writes a true record with these changes, in an empty folder."""
    shutil.copytree(tiny(), tmp_path / "model")
    monkeypatch.chdir(tmp_path)
    save_outputs(generate(llm, "a", SamplingParams()), path := Path("saved.jsonl"))
    (record,) = read(path)

    def change(replies=(), **engine):
        setup = dict(engine={"model": "./model"} | engine, replies=dict(replies))
        return write(path, [record | {"samebit_setup": setup}])

    return change


def test_a_path_outside_the_folder_is_read_only_if_the_user_gives_it(saved, verify, tiny):
    Path("link").symlink_to(tiny())
    for name in (tiny(), f"{tiny()}:Q8_0", "link", f"../{Path(tiny()).name}", "~", "~nobody-/x"):
        for flag in ("model", "tokenizer", "generation_config", "revision"):
            status, out, said = verify(saved(**{flag: name}))
            assert (status, out) == (2, "") and "outside this folder" in said
    assert verify(saved())[0] == 0
    assert verify(saved(model=tiny()), "--allow-path", tiny())[0] == 0
    assert verify("model", saved(model="/gone", revision="abc"))[0] == 0
    assert verify(saved(tokenizer="/gone"), "--tokenizer", tiny())[0] == 0


def test_a_file_runs_no_code_and_has_no_say_in_how_the_engine_runs(saved, verify):
    Path("model/custom.py").write_text("open('ran', 'w').close()")
    settings = json.loads((path := Path("model/tokenizer_config.json")).read_text())
    path.write_text(json.dumps(settings | {"auto_map": {"AutoTokenizer": ["custom.A", None]}}))
    status, _, said = verify(saved(trust_remote_code=True))
    assert status == 2 and "--trust-remote-code, which only you can give" in said
    assert verify("model", saved(trust_remote_code=True))[0] == 0
    local = dict(device="cuda", download_dir="cache", speculative_config={"model": "/gone"})
    status, _, said = verify(saved(**local))
    assert status == 0 and said.startswith("loading ./model\n")
    assert not Path("ran").exists()


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        (dict(model=None), "--model is malformed"),
        (dict(model="./no\n1 of 1 verified"), "not a folder"),
        (dict(tokenizer=["/"]), "--tokenizer is malformed"),
        (dict(limits={}), "--limits"),
        (dict(max_n=-1), "max_n must be"),
        (dict(pooler_config={"x": 1}), "x"),
        (dict(newer=1), "--newer, which this release lacks"),
        (dict(replies={"engine": 1}), "engine, which this release lacks"),
        (dict(replies={"model_names": 5}), "model_names is malformed"),
        (dict(replies={"tool_call_parser": "x"}), "'x', which is unknown"),
    ],
)
def test_a_setup_that_cannot_be_followed_is_refused_by_name(saved, verify, changes, cause):
    status, out, said = verify(saved(**changes))
    assert (status, out) == (2, "") and cause in said.splitlines()[-1]


def test_results_that_name_no_model_ask_for_one(verify):
    status, _, said = verify(Path(__file__).parents[2] / "released/d449763/records.jsonl")
    assert status == 2 and "names no model" in said


def test_a_batch_verifies_under_its_own_flags_and_no_error_hides_an_answer(
    samebit, verify, tiny, tmp_path
):
    deep = json.loads("[" * (depth := Limits().max_json_depth) + "]" * depth)
    bodies = {
        "fills the pool": dict(messages=[{"role": "user", "content": "a"}], ignore_eos=True),
        "deep": dict(messages=[{"role": "user", "content": "b"}], max_tokens=1, user=deep),
        "too long": dict(messages=[{"role": "user", "content": "x" * 100}]),
        "unserved": dict(messages=[{"role": "user", "content": "c"}], model="other"),
    }
    lines = [
        dict(custom_id=name, url="/v1/chat/completions", body={"model": "tiny"} | body)
        for name, body in bodies.items()
    ]
    files = "-i", write(tmp_path / "in.jsonl", lines), "-o", (path := tmp_path / "out.jsonl")
    flags = "--served-model-name=tiny", "--num-gpu-blocks-override=4", "--max-json-depth=99"
    flags += "--chat-template=Q: {{ messages[0].content }}", "--num-threads=1"
    assert samebit("run-batch", "--model", tiny(), *files, *flags)[0] == 0
    assert verify(*files)[:2] == (0, "4 of 4 verified (2 with an error that recurs)\n")
    status, out, _ = verify(path)
    assert status == 4 and "give the batch's -i" in out

    results = {result["custom_id"]: result for result in read(path)}
    answer = results.pop("deep")
    write(path, results.values())
    status, out, _ = verify(*files)
    assert status == 4 and out.endswith(", 1 missing\n")

    forged = copy.deepcopy(results["unserved"]) | {"custom_id": "deep"}
    forged["samebit"]["request_sha256"] = answer["samebit"]["request_sha256"]
    for names in (["tiny"], ["under which it must fail"]):
        forged["samebit"]["setup"]["replies"]["model_names"] = names
        write(path, [forged, *results.values()])
        status, out, _ = verify(*files)
        assert status == 4 and out.endswith(", 1 with an error that now succeeds\n")
