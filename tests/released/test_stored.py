"""What earlier releases stored opens whole and verifies, and their batches resume."""

import asyncio
import json
import shutil
import time
from contextlib import ExitStack
from pathlib import Path

import pytest

from samebit import AsyncLLM, Limits, __version__, load_outputs, save_outputs
from samebit.frontend.batch.claims import first_difference
from samebit.frontend.batch.stored import read_batch
from samebit.frontend.batch.verdict import Outcome
from samebit.frontend.protocols.adapters import ServedAdapters
from tests.engines import start
from tests.frontend.batch.batches import Batch
from tests.released.chat_models import TEMPLATE, save_adapter, save_checkpoint

FIRST, SECOND = (Path(__file__).with_name(commit) for commit in ("cb0e5a8", "d449763"))
PARSERS = dict(reasoning_parser="qwen3", tool_call_parser="hermes")
ADDED = json.dumps({"custom_id": "new", "url": "/v1/completions", "body": {"prompt": "a"}})
ONE_THREAD = ["--num-threads=1", "--device=cpu"]


@pytest.fixture(scope="module")
def engines(tmp_path_factory):
    """The first release read the tokenizers of the first two wrongly."""
    with ExitStack() as stack:

        def started(kind, *template, **args):
            folder = save_checkpoint(tmp_path_factory.mktemp(kind), kind, *template)
            return stack.enter_context(start(folder, face=AsyncLLM, **args))

        yield {
            "same_fingerprint": started("same_fingerprint"),
            "other_fingerprint": started("other_fingerprint"),
            "chat": started("same_fingerprint", TEMPLATE, enable_lora=True, runner="pooling"),
        }


@pytest.fixture(scope="module")
def adapter(tmp_path_factory):
    return save_adapter(tmp_path_factory.mktemp("adapter"))


@pytest.fixture(scope="module")
def adapters(engines, adapter):
    served = ServedAdapters()
    asyncio.run(served.load(engines["chat"], "tuned", str(adapter), ("tiny",)))
    return served


@pytest.fixture(autouse=True)
def time_zone_of_the_run():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TZ", "UTC")
        time.tzset()
        yield
    time.tzset()


def stored_batch(engine, folder, results, requests=None):
    """A copy of a stored batch, with the input lines that it answers."""
    batch = Batch(engine, folder)
    shutil.copy(results, batch.output)
    requests = requests or results.with_name(results.name.replace("results", "requests"))
    batch.write(requests.read_text().splitlines()[: len(batch.results())])
    return batch


def misread_batch(engines, folder, kind="same_fingerprint"):
    results = FIRST / f"{kind}.results.jsonl"
    return stored_batch(engines[kind], folder, results, FIRST / "requests.jsonl")


def assert_passes_and_resumes(batch, **settings):
    stored = [result for result in batch.results() if not result["error"]]
    findings = batch.findings(**settings)
    assert {
        (findings[r["custom_id"]].outcome, *findings[r["custom_id"]].notes) for r in stored
    } == {(Outcome.VERIFIED,)}
    assert {each.outcome for each in findings.values()} <= {Outcome.VERIFIED, Outcome.RECURS}
    batch.output.write_bytes(batch.output.read_bytes() + b'{"id":"batch_req_cut')
    results = batch.run([*batch.input.read_text().splitlines(), ADDED], **settings)
    assert results[: len(stored)] == stored
    assert {result["samebit"]["release"] for result in results[len(stored) :]} == {__version__}
    assert batch.findings(**settings)["new"].outcome is Outcome.VERIFIED


def test_a_batch_of_cb0e5a8_passes_in_full_and_resumes(tmp_path):
    folder = save_checkpoint(tmp_path, "ordinary", TEMPLATE)
    with start(folder, face=AsyncLLM, runner="pooling") as engine:
        assert_passes_and_resumes(stored_batch(engine, tmp_path, FIRST / "ordinary.results.jsonl"))


def test_a_batch_from_before_the_first_release_opens(tmp_path):
    """Its format is that release's, but its numbers are not."""
    batch = stored_batch(None, tmp_path, FIRST / "smollm2.results.jsonl")
    embedding, chat, error = read_batch(batch.input, batch.output, Limits())
    assert (error.is_error, embedding.known, chat.known) == (True, None, None)
    reply = chat.exchange[1].reply["choices"][0]["message"]["content"]
    assert (chat.records[0].outputs[0].text, chat.records[0].seed) == (reply, 4)


@pytest.mark.parametrize(("name", "settings"), [("plain", {}), ("parsers", PARSERS)])
def test_a_batch_of_d449763_passes_in_full_and_resumes(engines, adapters, tmp_path, name, settings):
    batch = stored_batch(engines["chat"], tmp_path, SECOND / f"{name}.results.jsonl")
    assert_passes_and_resumes(batch, adapters=adapters, **settings)


def test_records_of_d449763_verify(samebit, engines, adapter):
    command = ["verify", engines["chat"].args.model, SECOND / "records.jsonl", *ONE_THREAD]
    assert samebit(*command, f"--lora-modules=a={adapter}")[:2] == (0, "5 of 5 verified\n")
    status, out, _ = samebit(*command)
    assert status == 4 and out.endswith("4 of 5 verified, 1 from another model\n")


def holds(whole, part):
    if isinstance(part, dict):
        return all(holds(whole[key], value) for key, value in part.items())
    return whole == part


@pytest.mark.parametrize(
    "path", sorted(FIRST.parent.glob("*/*records.jsonl")), ids=lambda p: p.name
)
def test_a_record_that_is_saved_again_has_lost_nothing_and_names_no_release(tmp_path, path):
    save_outputs(load_outputs(path), tmp_path / "again.jsonl")
    files = (each.read_bytes().splitlines() for each in (path, tmp_path / "again.jsonl"))
    for stored, again in zip(*(map(json.loads, lines) for lines in files), strict=True):
        assert holds(again, stored) and "release" not in again


def test_a_record_with_other_ids_than_todays_verifies_and_the_reason_says_so(engines):
    engine = engines["same_fingerprint"]
    claims = load_outputs(FIRST / "same_fingerprint.records.jsonl")
    assert claims[0].prompt_token_ids != asyncio.run(engine.tokenize(claims[0].prompt))
    misread, plain = asyncio.run(engine.verify(claims))
    assert misread.ok and "now gives that text other ids" in misread.reason
    assert plain.ok and plain.reason is None

    claims[0].outputs[0].token_ids[2] += 1
    claims[1].prompt += "s"
    token, prompt = asyncio.run(engine.verify(claims))
    assert (token.ok, token.first_mismatch, token.other_release) == (False, 2, False)
    assert (prompt.ok, prompt.other_release) == (False, True)
    claims[1].release = __version__
    (ours,) = asyncio.run(engine.verify(claims[1]))
    assert (ours.ok, ours.other_release) == (False, False)


def test_a_record_whose_fingerprint_has_changed_is_replayed_and_counted_apart(engines):
    engine = engines["other_fingerprint"]
    claims = load_outputs(FIRST / "other_fingerprint.records.jsonl")
    assert claims[0].fingerprint != engine.fingerprint

    def verdicts():
        found = asyncio.run(engine.verify(claims))
        return [(each.ok, each.other_release, each.other_fingerprint) for each in found]

    assert verdicts() == [(False, True, False)] * 2
    claims[0].outputs[0].token_ids[2] += 1
    claims[1].release = __version__
    assert verdicts() == [(False, False, True)] * 2


@pytest.mark.parametrize("kind", ["same_fingerprint", "other_fingerprint"])
def test_the_tokens_of_a_batch_with_a_misread_tokenizer_are_true(engines, tmp_path, kind):
    findings = misread_batch(engines, tmp_path, kind).findings()
    assert Outcome.FAILED not in {finding.outcome for finding in findings.values()}
    for name in ("list", "chat"):
        assert findings[name].outcome is Outcome.OTHER_RELEASE
        assert "the tokens are true" in findings[name].notes[-1]
    if kind == "same_fingerprint":
        passed = {name for name, each in findings.items() if each.outcome is Outcome.VERIFIED}
        assert passed == {"plain", "tagged"}
        assert findings["embed"].outcome is Outcome.OTHER_RELEASE


def test_a_batch_that_is_counted_apart_is_finished_in_a_new_file(samebit, engines, tmp_path):
    batch, rest = misread_batch(engines, tmp_path), tmp_path / "rest.jsonl"
    model, stored = batch.engine.args.model, batch.output.read_bytes()
    status, out, _ = samebit("verify", model, "-i", batch.input, "-o", batch.output, *ONE_THREAD)
    assert status == 4 and " from a release with other rules" in out and "failed" not in out

    batch.write([*batch.input.read_text().splitlines(), ADDED])
    command = ["run-batch", "--model", model, "-i", batch.input, *ONE_THREAD]
    status, _, said = samebit(*command, "-o", batch.output)
    assert status == 2 and f"--missing-from {batch.output} -o NEW" in said
    assert samebit(*command, "--missing-from", batch.output, "-o", rest)[0] == 0
    assert json.loads(rest.read_text())["custom_id"] == "new"
    assert batch.output.read_bytes() == stored
    status, _, said = samebit(
        *command, "--missing-from", SECOND / "parsers.results.jsonl", "-o", rest
    )
    assert status == 2 and "another input" in said


def test_a_batch_is_not_resumed_under_another_chat_template(engines, adapters, tmp_path):
    batch = stored_batch(engines["chat"], tmp_path, SECOND / "plain.results.jsonl")
    with pytest.raises(ValueError, match=r"another release.*--chat-template"):
        batch.run(chat_template="{{ messages[0].content }}", adapters=adapters)


def message(result):
    return result["response"]["body"]["choices"][0]["message"]


def record(result):
    return result["samebit"]["records"][0]


APART, FAILED = Outcome.OTHER_RELEASE, Outcome.FAILED


@pytest.mark.parametrize(
    ("custom_id", "edit", "outcome", "cause"),
    [
        ("chat", lambda r: message(r).update(content="x"), APART, "message.content"),
        ("chat", lambda r: message(r).update(reasoning="x"), APART, "message.reasoning"),
        ("call", lambda r: message(r).pop("tool_calls"), APART, "tool_calls[0].type"),
        ("schema", lambda r: record(r)["sampling_params"].update(top_k=96), APART, "top_k"),
        ("embed", lambda r: r["response"]["body"]["data"].reverse(), APART, "data[0]"),
        ("chat", lambda r: record(r)["outputs"][0]["token_ids"].reverse(), FAILED, "model chose"),
        ("chat", lambda r: r["samebit"].pop("records"), FAILED, "0 records"),
        ("chat", lambda r: r["response"]["body"].pop("usage"), Outcome.VERIFIED, ""),
    ],
)
def test_an_old_version_number_never_makes_an_edit_pass(
    engines, tmp_path, custom_id, edit, outcome, cause
):
    batch = stored_batch(engines["chat"], tmp_path, SECOND / "plain.results.jsonl")
    (result,) = (result for result in batch.results() if result["custom_id"] == custom_id)
    edit(result)
    batch.output.write_text(json.dumps(result) + "\n")
    finding = batch.findings()[custom_id]
    assert finding.outcome is outcome and cause in "".join(finding.notes)


def edits(value, key=None):
    """Yields each copy of a reply with one value changed, after the name of that value's field."""
    if isinstance(value, dict):
        for name, item in value.items():
            yield from ((field, value | {name: new}) for field, new in edits(item, name))
    elif isinstance(value, list):
        for i, item in enumerate(value):
            yield from ((f, [*value[:i], new, *value[i + 1 :]]) for f, new in edits(item, key))
    else:
        yield key, "edited"


def test_only_fields_that_say_nothing_of_the_models_work_go_uncompared():
    results = map(json.loads, (SECOND / "plain.results.jsonl").read_text().splitlines())
    uncompared = set()
    for reply in (result["response"]["body"] for result in results if not result["error"]):
        for echoed in ("usage", "tools"):
            reply.pop(echoed, None)
        uncompared |= {key for key, edited in edits(reply) if not first_difference(edited, reply)}
    envelope = "id call_id created created_at model system_fingerprint object"
    settings = "max_output_tokens temperature top_p tool_choice parallel_tool_calls"
    assert uncompared == {*envelope.split(), *settings.split(), "store", "max_model_len"}
