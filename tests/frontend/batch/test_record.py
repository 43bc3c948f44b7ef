"""`serve --record`, and `verify` of what it wrote."""

import copy
import gzip
import json
import shutil
import stat
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from types import SimpleNamespace

import psutil
import pytest

from samebit import __version__
from samebit.frontend.batch.recorder import open_recorder
from samebit.frontend.batch.results import digest_of
from samebit.frontend.protocols.routes import POST_ROUTES
from tests.frontend.batch.batches import read, write
from tests.frontend.protocols import scripted
from tests.processes import wait_until
from tests.servers import Server, read_events, refusal
from tests.workers.adapters.making import save_adapter

KEY = "sk-correct-horse"
SAMPLED = dict(max_tokens=12, ignore_eos=True)
ASKED = dict(messages=[scripted.QUESTION], temperature=0)
GENERATING = {
    "/v1/completions": dict(SAMPLED, prompt=["a sea", "größer\u2028"], n=2, logprobs=2, echo=True),
    "/v1/chat/completions": dict(ASKED, tools=scripted.CHAT_TOOLS, logprobs=True),
    "/v1/responses": dict(input="Rain?", temperature=0, tools=scripted.RESPONSES_TOOLS),
    "/v1/messages": dict(ASKED, max_tokens=50, tools=scripted.MESSAGES_TOOLS),
    "/inference/v1/generate": dict(token_ids=[5, 6], sampling_params=dict(SAMPLED, logprobs=1)),
}
ARRAYS = dict(SAMPLED, prompt="a", return_logits=True, return_hidden_states=True, prompt_logprobs=1)
OTHERS = {
    "/v1/embeddings": dict(input=["the sea", "a hill"]),
    "/v1/messages/count_tokens": dict(messages=[scripted.QUESTION]),
    "/v1/chat/completions/render": dict(ASKED, stream=True),
    "/pooling": dict(input="the sea", task="token_embed"),
    "/score": dict(queries="the sea", documents=["a hill"]),
    "/rerank": dict(query="the sea", documents=["a hill", "the sea"]),
    "/tokenize": dict(messages=[scripted.QUESTION]),
    "/detokenize": dict(tokens=[5, 6]),
}
REFUSED = [
    ("/classify", json.dumps(dict(input="the sea"))),
    ("/v1/completions", json.dumps(dict(prompt="x" * 900, stream=True), indent=2)),
    ("/v1/completions", json.dumps(dict(prompt="a", model="other"))),
    ("/v1/completions", b'{"prompt": "caf\xe9'),
]
# Places among the lines. Each generation was asked for whole, and then at this place as a stream.
COMPLETION, CHAT, RESPONSE, MESSAGE, TOKENS, WITH_ARRAYS = range(1, 12, 2)
EMBEDDING, TOO_LONG = 12, -3
ENDLESS = dict(prompt="a", max_tokens=1000, ignore_eos=True, logprobs=0, n=8)


@pytest.fixture(scope="module")
def run(tiny, tmp_path_factory):
    """A server in another time zone, whose flags all matter, answers every kind of request."""
    folder = tmp_path_factory.mktemp("record")
    base, scripts = tiny(vocab_size=scripted.ROOM), scripted.SCRIPTS
    model = scripted.save_scripted(base, folder / "model", scripts, "", ["<tool_call>"])
    template = "{{ strftime_now('%H:%M %z %Z') }}" + scripted.TEMPLATE
    path, replies = folder / "record.jsonl", []
    flags = f"--record={path}", "--max-model-len=800", "--runner=pooling", "--dtype=bfloat16"
    flags += "--reasoning-parser=qwen3", f"--chat-template={template}", "--served-model-name=tiny"
    flags += f"--api-key={KEY}", f"--hf-token={KEY}"
    with Server(model, *flags, key=KEY, environment={"TZ": "NPT-5:45"}) as server:
        for url, body in [*GENERATING.items(), ("/v1/completions", ARRAYS)]:
            replies.append(server.post(url, **body, seed=1))
            assert server.http.post(url, json=dict(body, seed=1, stream=True)).status_code == 200
        replies += [server.post(url, **body) for url, body in OTHERS.items()]
        errors = [server.http.post(url, content=body) for url, body in REFUSED]
        server.new_http().post("/v1/completions", json=dict(prompt="with no key"))
        header, *lines = read(path)  # each line is there before its reply is
    return SimpleNamespace(
        model=model, path=path, header=header, lines=lines, replies=replies, errors=errors
    )


def test_each_request_is_recorded_with_what_its_client_got(run):
    whole, streamed = run.lines[:EMBEDDING:2], run.lines[1:EMBEDDING:2]
    answers, errors = whole + run.lines[EMBEDDING : -len(REFUSED)], run.lines[-len(REFUSED) :]
    assert [line["response"]["body"] for line in answers] == run.replies
    assert [line["response"]["body"] for line in errors] == [each.json() for each in run.errors]
    assert [line["response"]["status_code"] for line in errors] == [400, 400, 404, 400]
    assert answers[0]["request"]["body"] == dict(GENERATING["/v1/completions"], seed=1)
    assert {line["request"]["url"] for line in run.lines} == {r.paths[0] for r in POST_ROUTES}
    for first, second in zip(whole, streamed, strict=True):
        assert outputs_of(first) == outputs_of(second)
    assert called(streamed[1]) == {"name": "weather", "arguments": scripted.CORK}
    assert "+0545 NPT" in streamed[1]["samebit"]["records"][0]["prompt"]


def outputs_of(line):
    return [record["outputs"] for record in line["samebit"]["records"]]


def called(line):
    return choice(line)["message"]["tool_calls"][0]["function"]


def body_of(line):
    return line["response"]["body"]


def choice(line):
    return body_of(line)["choices"][0]


def test_only_its_owner_reads_the_record_and_it_holds_no_key(run):
    assert stat.S_IMODE(run.path.stat().st_mode) == 0o600
    assert KEY not in run.path.read_text()
    assert run.header["release"] == __version__
    engine = dict(model=str(run.model), dtype="bfloat16", max_model_len=800, runner="pooling")
    assert run.header["setup"]["engine"] == engine


def test_the_record_verifies_from_the_file_alone(run, verify):
    status, out, said = verify(run.path)
    count = len(run.lines)
    assert (status, out) == (0, f"{count} of {count} verified (4 with an error that recurs)\n")
    assert said.startswith(f"loading {run.model} with ") and "max_model_len=800" in said


def test_a_file_in_another_form_is_refused_and_not_called_false(run, verify, tmp_path):
    lines, path = [run.header, *run.lines[:2]], tmp_path / "other"
    texts = json.dumps(lines), json.dumps(run.header, indent=2), json.dumps(run.lines[0]["request"])
    for content in (*map(str.encode, texts), gzip.compress(run.path.read_bytes()), b""):
        path.write_bytes(content)
        status, out, said = verify(path)
        assert (status, out) == (2, "") and "holds no results" in said
    path.write_text("\r\n".join(["My run", *map(json.dumps, lines)]), "utf-16")
    status, out, _ = verify(path)
    assert (status, out.splitlines()[-1]) == (1, "2 of 3 verified, 1 failed")


def record_of(line):
    return line["samebit"]["records"][0]


def reword(line, **fields):
    """Changes the request as a forger would, who also mends its digest."""
    (request := line["request"])["body"] |= fields
    digest = digest_of([line["custom_id"], request["url"], request["body"]])
    line["samebit"]["request_sha256"] = digest


def into_error(status, *, keeps_records=False):
    def edit(line):
        line["error"], line["response"]["status_code"] = dict(code="x", message="x"), status
        if not keeps_records:
            line["samebit"].pop("records", None)

    return edit


def into_abort(line):
    """Cuts a completion short, in the record and in the reply alike."""
    (output,) = record_of(line)["outputs"]
    for each in (output, choice(line)):
        each.update(finish_reason="abort", text="", logits=None, hidden_states=None)
    output["token_ids"] = []


def nudge(logprobs):
    logprobs["content"][1]["logprob"] -= 1e-6


FALSE = {
    "prompt": (CHAT, lambda x: x["request"]["body"]["messages"][0].update(content="Sun?")),
    "prompt and digest": (RESPONSE, lambda x: reword(x, input="Sun?")),
    "prompt's text": (CHAT, lambda x: record_of(x).update(prompt="Sun?")),
    "prompt of an error": (TOO_LONG, lambda x: x["request"]["body"].update(prompt="y" * 900)),
    "temperature": (COMPLETION, lambda x: reword(x, temperature=0.5)),
    "token": (COMPLETION, lambda x: record_of(x)["outputs"][1]["token_ids"].reverse()),
    "token in the reply": (TOKENS, lambda x: choice(x)["token_ids"].append(5)),
    "text": (COMPLETION, lambda x: choice(x).update(text="x")),
    "thought": (CHAT, lambda x: choice(x)["message"].update(reasoning="x")),
    "thought as the answer": (RESPONSE, lambda x: body_of(x)["output"][0].update(type="message")),
    "added refusal": (CHAT, lambda x: choice(x)["message"].update(refusal="No.")),
    "echoed prompt": (RESPONSE, lambda x: body_of(x).update(instructions="Lie.")),
    "error in the answer": (RESPONSE, lambda x: body_of(x).update(error=dict(code="x"))),
    "call": (CHAT, lambda x: called(x).update(arguments='{"city": "Brest"}')),
    "tool_use": (MESSAGE, lambda x: body_of(x)["content"][-1].update(input={})),
    "logprob": (CHAT, lambda x: nudge(choice(x)["logprobs"])),
    "embedding": (EMBEDDING, lambda x: body_of(x)["data"][0]["embedding"].append(0)),
    "date": (CHAT, lambda x: x["samebit"].update(time_zone=[0, "UTC"])),
    "impossible zone": (CHAT, lambda x: x["samebit"].update(time_zone=[10**9, "UTC"])),
    "abort in the reply": (CHAT, lambda x: choice(x).update(finish_reason="abort")),
    "abort": (CHAT, lambda x: record_of(x)["outputs"][0].update(finish_reason="abort")),
    "error beside the answer": (CHAT, lambda x: x.update(error=dict(code="x", message="x"))),
    "no response": (CHAT, lambda x: x.update(response=None)),
    "no provenance": (CHAT, lambda x: x.update(samebit=[])),
}
INCOMPLETE = {
    "refusal": (CHAT, into_error(400), "now succeeds"),
    "failure": (MESSAGE, into_error(422), "now succeeds"),
    "overload": (EMBEDDING, into_error(429), "now succeeds"),
    "lost client": (CHAT, into_error(499), "went away"),
    "error after the tokens": (CHAT, into_error(503, keeps_records=True), "ended with a 503"),
    "abort": (WITH_ARRAYS, into_abort, "did not finish"),
    "another error": (TOO_LONG, into_error(503), "now fails otherwise"),
    "fingerprint": (CHAT, lambda x: x["samebit"].update(fingerprint="x"), "its fingerprint is"),
    "no request": (CHAT, lambda x: x.pop("request"), "request is not in this file"),
}


def edited(run, folder, edits):
    lines = [copy.deepcopy(run.lines[index]) for index, *_ in edits.values()]
    for line, (_, edit, *_) in zip(lines, edits.values(), strict=True):
        edit(line)
    return write(folder / "edited.jsonl", [run.header, *lines])


def test_each_edit_of_what_was_asked_or_said_is_false(run, verify, tmp_path):
    status, out, _ = verify(edited(run, tmp_path, FALSE))
    assert (status, out.splitlines()[-1]) == (1, f"0 of {len(FALSE)} verified, {len(FALSE)} failed")


def test_an_answer_that_is_turned_into_an_error_or_an_abort_is_counted_apart(run, verify, tmp_path):
    status, out, _ = verify(edited(run, tmp_path, INCOMPLETE))
    for number, (*_, cause) in enumerate(INCOMPLETE.values(), 2):
        assert any(x.startswith(f"line {number} ") and cause in x for x in out.splitlines()), cause
    counts = "1 from another model, 3 with an error that now succeeds, 3 unfinished, 2 not checked"
    assert (status, out.splitlines()[-1]) == (4, f"0 of 9 verified, {counts} in full")


def test_a_kill_and_a_restart_on_another_model_lose_only_the_open_requests(tiny, verify, tmp_path):
    path = tmp_path / "record.jsonl"
    path.touch(0o644)
    with Server(tiny(), f"--record={path}", "--max-model-len=16") as server:
        ids = [server.stream("/v1/completions", prompt="a", **SAMPLED)[0]["id"]]
        refusal(server.http.post("/v1/completions", json=dict(prompt="x" * 30)))
        server.process.kill()
    path.write_bytes(path.read_bytes() + '{"id":"é'.encode()[:-1])
    status, out, _ = verify(path)
    assert status == 4 and "line 4: the file ends in the middle" in out and "2 of 3 verified" in out

    with Server(tiny(seed=1), f"--record={path}") as server:
        ids.append(server.post("/v1/completions", prompt="x" * 30)["id"])
        with pytest.raises(ValueError, match="another run is writing"), open_recorder(path):
            pass
        assert "dropped the last line" in server.log
    _, first, _, _, last = read(path)
    assert [line["response"]["body"]["id"] for line in (first, last)] == ids
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    status, out, said = verify(path)
    assert (status, out) == (0, "3 of 3 verified (1 with an error that recurs)\n")
    assert f"loading {tiny()} with max_model_len=16" in said and f"loading {tiny(seed=1)}" in said

    path.write_text(path.read_text().replace(f'"model":"{tiny()}"', '"model":"./gone"', 1))
    status, out, said = verify(path)
    assert (status, out) == (4, "1 of 3 verified, 2 from another model\n") and "./gone" in said


@pytest.mark.parametrize("content", ["my notes", '{"id":"batch_req_1"}\n'])
def test_a_file_that_is_no_record_is_left_alone(tmp_path, content):
    (path := tmp_path / "other").write_text(content)
    before = path.stat()
    for each, cause in ((path, "not a record"), (tmp_path, "regular file")):
        with pytest.raises(ValueError, match=cause), open_recorder(each):
            pass
    assert (path.read_text(), path.stat().st_mode) == (content, before.st_mode)


@pytest.fixture(scope="module")
def controlled(tiny, tmp_path_factory):
    path = tmp_path_factory.mktemp("controlled") / "record.jsonl"
    flags = "--enable-control-routes", "--allow-runtime-lora-updating", "--enable-lora"
    with Server(tiny(), f"--record={path}", *flags, "--max-num-seqs=1") as server:
        server.path = path
        yield server


@pytest.fixture
def new_lines(controlled, tmp_path):
    """Returns a function that waits for that many further lines, and writes them to a file."""
    header, *earlier = read(controlled.path)

    def collect(count):
        wait_until(lambda: controlled.path.read_bytes().count(b"\n") > len(earlier) + count)
        lines = read(controlled.path)[1 + len(earlier) :]
        assert len(lines) == count
        return write(tmp_path / "new.jsonl", [header, *lines]), lines

    return collect


def test_a_full_disk_fails_requests_and_loses_no_line(controlled, new_lines, verify):
    process, size = psutil.Process(controlled.process.pid), controlled.path.stat().st_size
    limits = process.rlimit(psutil.RLIMIT_FSIZE)
    body = dict(SAMPLED, prompt="a", user="x" * 100_000)
    try:
        for stream in (True, False):
            process.rlimit(psutil.RLIMIT_FSIZE, (size + 50_000, limits[1]))
            said = controlled.http.post("/v1/completions", json=dict(body, stream=stream)).text
            assert "record_failed" in said and '"finish_reason":"length"' not in said
            assert controlled.path.stat().st_size == size
            before = controlled.metric("prompt_tokens_total")
            refusal(controlled.http.post("/v1/completions", json=dict(prompt="b")), 503)
            assert controlled.metric("prompt_tokens_total") == before
            refusal(controlled.http.get("/ready"), 503)
            process.rlimit(psutil.RLIMIT_FSIZE, limits)
            if stream:  # a probe alone finds that there is room again
                assert controlled.http.get("/ready").status_code == 200
            controlled.post("/v1/completions", prompt="c")
            size = controlled.path.stat().st_size
    finally:
        process.rlimit(psutil.RLIMIT_FSIZE, limits)
    path, lines = new_lines(4)
    assert [line["request"]["body"]["prompt"] for line in lines] == ["a", "c", "a", "c"]
    assert verify(path)[:2] == (0, "4 of 4 verified\n")


def test_aborted_requests_are_recorded_as_far_as_they_went(controlled, new_lines, verify):
    def start(url, **body):
        connection = controlled.send_unread(url, **body)
        wait_until(lambda: not controlled.is_idle())
        return closing(connection)

    with start("/v1/completions", **ENDLESS, stream=True) as connection:
        while b"token_logprobs" not in connection.recv(4096):
            pass
    wait_until(controlled.is_idle)
    with start("/v1/completions", **ENDLESS):
        pass
    wait_until(controlled.is_idle)
    with start("/v1/completions", **ENDLESS), start("/v1/responses", input="a", ignore_eos=True):
        wait_until(lambda: controlled.metric("num_requests_waiting") > ENDLESS["n"] - 1)
        controlled.post("/pause")
        controlled.post("/resume")
        path, lines = new_lines(4)
    assert sorted(line["response"]["status_code"] for line in lines) == [200, 499, 499, 503]
    status, out, _ = verify(path)
    assert (status, out.splitlines()[-1]) == (4, "0 of 4 verified, 4 unfinished")

    record_of(lines[0])["outputs"][0]["token_ids"][0] ^= 1
    assert verify(write(path, [read(path)[0], *lines]))[0] == 1


def test_each_adapter_is_found_by_its_fingerprint(controlled, new_lines, verify, tiny, tmp_path):
    for seed in (1, 2):
        adapter = save_adapter(tiny(), tmp_path / "latest", seed)
        shutil.copytree(adapter.path, tmp_path / f"step{seed}")
        loading = dict(lora_name="policy", lora_path=adapter.path, load_inplace=True)
        controlled.post("/v1/load_lora_adapter", **loading)
        controlled.stream("/v1/completions", model="policy", prompt="a", **SAMPLED)
        controlled.post("/v1/embeddings", model="policy", input="a")
    refusal(controlled.http.post("/v1/completions", json=dict(model="policy", prompt=[])))
    path, lines = new_lines(5)
    assert len({line["samebit"]["fingerprint"] for line in lines}) == 2
    status, out, said = verify(path)
    assert (status, said.count("loading the adapter")) == (4, 1)
    assert out.endswith("3 of 5 verified (1 with an error that recurs), 2 from another model\n")
    assert verify(path, f"--lora-modules=any={tmp_path / 'step1'}")[0] == 0

    header, hidden = read(path)[0], lines[2]
    into_error(404)(hidden)
    hidden["samebit"] |= dict(setup=None, fingerprint=header["fingerprint"])
    status, out, _ = verify(write(path, [header, hidden, lines[3]]))
    assert status == 4 and "no adapter named 'policy'" in out and "1 of 2 verified, 1 not" in out


def test_a_run_with_updates_verifies_with_their_weights(controlled, new_lines, verify, tiny):
    def update(folder):
        controlled.post("/pause", mode="keep")
        controlled.post("/update_weights_from_folder", folder=folder)
        controlled.post("/resume")

    controlled.post("/v1/completions", prompt="a")
    body = dict(ENDLESS, max_tokens=400, stream=True)
    with (
        ThreadPoolExecutor() as pool,
        controlled.http.stream("POST", "/v1/completions", json=body) as response,
    ):
        next(events := read_events(response))
        pool.submit(list, events)
        update(tiny(seed=1))
        pool.shutdown()
    update(tiny(seed=2))
    controlled.post("/v1/embeddings", input="a")
    update(tiny())
    path, (_, mixed, _) = new_lines(3)
    assert len({s["fingerprint"] for c in record_of(mixed)["outputs"] for s in c["spans"]}) == 2

    status, out, _ = verify(path)
    assert status == 4 and "its other tokens are true" in out and "1 of 3 verified" in out
    weights = [f"--weights={tiny(seed=seed)}" for seed in (1, 2)]
    assert verify(path, *weights)[:2] == (0, "3 of 3 verified\n")
    assert verify(path, weights[1])[1].endswith("2 of 3 verified, 1 from another model\n")
    record_of(mixed)["outputs"][-1]["token_ids"][-1] ^= 1
    assert verify(write(path, [read(path)[0], mixed]), *weights)[0] == 1
