"""Records and batch results that release 0.1.0 wrote still verify, and its batches resume."""

import asyncio
import json
import shutil
import time
from pathlib import Path

import pytest

from samebit import AsyncLLM, load_outputs
from samebit.frontend.cli import main
from tests.engines import start
from tests.frontend.server.batches import Batch
from tests.released.chat_models import MERGES, save_checkpoint

STORED = Path(__file__).with_name("cb0e5a8")
LINES = (STORED / "requests.jsonl").read_text().splitlines()


@pytest.fixture(scope="module")
def engines(tmp_path_factory):
    folders = {kind: save_checkpoint(tmp_path_factory.mktemp(kind), kind) for kind in MERGES}
    engines = {kind: start(folder, face=AsyncLLM) for kind, folder in folders.items()}
    yield engines
    for engine in engines.values():
        engine.shutdown()


@pytest.fixture(autouse=True)
def time_zone_of_the_run():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TZ", "UTC")
        time.tzset()
        yield
    time.tzset()


def stored_batch(engines, folder, kind="same_fingerprint"):
    batch = Batch(engines[kind], folder)
    shutil.copy(STORED / f"{kind}.results.jsonl", batch.output)
    batch.write(LINES[: len(batch.results())])
    return batch


@pytest.mark.parametrize("kind", MERGES)
def test_records_verify_and_the_reason_names_the_old_tokenization(engines, kind):
    engine, claims = engines[kind], load_outputs(STORED / f"{kind}.records.jsonl")
    assert (claims[0].fingerprint == engine.fingerprint) == (kind == "same_fingerprint")
    assert claims[0].prompt_token_ids != asyncio.run(engine.tokenize(claims[0].prompt))
    affected, plain = asyncio.run(engine.verify(claims))
    assert affected.ok and "old tokenization" in affected.reason
    assert plain.ok and (plain.reason is None) == (kind == "same_fingerprint")

    claims[0].outputs[0].token_ids[2] += 1
    claims[1].prompt += "s"
    other_token, other_prompt = asyncio.run(engine.verify(claims))
    assert (other_token.ok, other_token.first_mismatch) == (False, 2)
    assert not other_prompt.ok and not other_prompt.other_fingerprint


def test_the_old_fingerprint_of_other_files_is_not_accepted(engines):
    claims = load_outputs(STORED / "other_fingerprint.records.jsonl")
    verdicts = asyncio.run(engines["same_fingerprint"].verify(claims))
    assert all(verdict.other_fingerprint for verdict in verdicts)


@pytest.mark.parametrize("kind", MERGES)
def test_a_batch_verifies_and_resumes(engines, tmp_path, kind):
    batch = stored_batch(engines, tmp_path, kind)
    assert not any(batch.problems().values())
    stored = [result for result in batch.results() if not result["error"]]
    batch.output.write_bytes(batch.output.read_bytes() + b'{"id":"batch_req_cut')
    added = json.dumps({"custom_id": "new", "url": "/v1/completions", "body": {"prompt": "a"}})
    results = batch.run([*batch.input.read_text().splitlines(), added])
    assert results[: len(stored)] == stored
    assert {result["samebit"]["format_version"] for result in results[len(stored) :]} == {2}
    problems = batch.problems()
    assert "new" in problems and not any(problems.values())


def test_a_batch_is_not_resumed_under_another_chat_template(engines, tmp_path):
    batch = stored_batch(engines, tmp_path)
    with pytest.raises(ValueError, match="other prompts or sampling defaults"):
        batch.run(chat_template="{{ messages[0].content }}")


def test_the_command_verifies_a_batch(engines, tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("ENGINE_MULTIPROCESSING", "0")
    batch = stored_batch(engines, tmp_path)
    files = ["-i", str(batch.input), "-o", str(batch.output)]
    assert main(["verify", batch.engine.args.model, *files, "--num-threads=1", "--device=cpu"]) == 0
    printed = capsys.readouterr().out
    assert "10 of 10 verified" in printed
    assert "('embed'): it was made with the old tokenization" in printed


def message(result):
    return result["response"]["body"]["choices"][0]["message"]


def parameters(result):
    return result["samebit"]["records"][0]["sampling_params"]


@pytest.mark.parametrize(
    ("custom_id", "edit", "cause"),
    [
        ("chat", lambda r: message(r).update(content="x"), "message.content"),
        ("chat", lambda r: message(r).update(reasoning="x"), "message"),
        ("chat", lambda r: r["response"]["body"].pop("usage"), "body"),
        ("chat", lambda r: r["response"]["body"].update(created=10**9), "another prompt"),
        ("tagged", lambda r: message(r).pop("tool_calls"), "message"),
        ("named", lambda r: message(r)["tool_calls"][0]["function"].update(name="f"), "name"),
        ("required", lambda r: parameters(r)["structured_outputs"]["json"].clear(), "structured"),
        ("embed", lambda r: r["response"]["body"]["data"][0]["embedding"].reverse(), "embedding"),
    ],
)
def test_an_edited_result_does_not_verify(engines, tmp_path, custom_id, edit, cause):
    batch = stored_batch(engines, tmp_path)
    (result,) = (result for result in batch.results() if result["custom_id"] == custom_id)
    edit(result)
    batch.output.write_text(json.dumps(result) + "\n")
    assert cause in batch.problems()[custom_id]
