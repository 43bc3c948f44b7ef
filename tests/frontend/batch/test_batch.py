import asyncio
import errno
import json
import os
import resource
import shutil
import signal
import subprocess
import tracemalloc
from contextlib import closing
from functools import partial

import pytest

from samebit import AsyncLLM, __version__
from samebit.frontend.api.limits import Limits
from samebit.frontend.batch import runner
from samebit.frontend.batch.input_file import InputFile
from samebit.frontend.batch.output_file import OutputFile, read_results
from samebit.frontend.batch.resume import take_stock
from samebit.frontend.batch.runner import run_batch
from samebit.frontend.batch.verdict import Outcome
from samebit.frontend.protocols.service import ReplyMeta, Service
from tests.checkpoints import EOS
from tests.engines import start
from tests.frontend.batch.batches import Batch
from tests.processes import wait_until
from tests.programs import SAMEBIT, run


def line(custom_id, url="/v1/completions", **body):
    request = {"custom_id": custom_id, "method": "POST", "url": url, "body": body}
    return json.dumps(request, ensure_ascii=False)


SAMPLED = dict(model="tiny", seed=4, max_tokens=12, ignore_eos=True)
CHAT = dict(SAMPLED, messages=[{"role": "user", "content": "größer\u2028😀"}], logprobs=True)
LINES = [
    line("text", prompt=["the sea", "a hill"], n=2, echo=True, logprobs=2, **SAMPLED),
    line("chat", "/v1/chat/completions", **CHAT),
    line("arrays", prompt="a", return_logits=True, prompt_logprobs=1, **SAMPLED),
    line("embed", "/v1/embeddings", input=["the sea", "a hill"]),
    line("score", "/v1/score", queries="the sea", documents=["a hill"]),
    line("rerank", "/rerank", query="the sea", documents=["a hill", "the sea"]),
    line("tokenize", "/tokenize", prompt="the sea"),
]


@pytest.fixture(scope="module")
def engine(tiny):
    """Its queue is far shorter than a batch."""
    limits = Limits(max_waiting_requests=2)
    engine = AsyncLLM(
        tiny(), num_threads=1, max_num_seqs=4, seed=1, limits=limits, runner="pooling"
    )
    yield engine
    engine.shutdown()


@pytest.fixture
def batch(engine, tmp_path):
    return Batch(engine, tmp_path)


def essence(body):
    """A reply without what may differ from run to run."""
    return {key: body[key] for key in body.keys() - {"id", "created", "usage"}}


def answers(results):
    assert len({result["id"] for result in results}) == len(results)
    return {result["custom_id"]: essence(result["response"]["body"]) for result in results}


def test_every_kind_of_line_gets_the_reply_of_the_server(batch, server):
    results = batch.run(LINES)
    requests = map(json.loads, LINES)
    assert answers(results) == {
        request["custom_id"]: essence(server.post(request["url"], **request["body"]))
        for request in requests
    }
    (chat,) = (result for result in results if result["custom_id"] == "chat")
    assert chat["samebit"]["format_version"] == 2
    (record,) = chat["samebit"]["records"]
    assert chat["samebit"]["release"] == record["release"] == __version__
    assert batch.problems() == dict.fromkeys(answers(results), "")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be"])
def test_a_file_as_windows_saves_it_gives_the_results_of_a_clean_one(batch, encoding):
    clean = answers(batch.run(LINES))
    written = batch.output.read_bytes()
    batch.input.write_bytes(("\r\n" + "\r\n \r\n".join(LINES)).encode(encoding))
    batch.run()
    assert batch.output.read_bytes() == written
    batch.output.unlink()
    assert answers(batch.run()) == clean


def test_each_bad_line_gets_an_error_with_its_number_and_the_rest_go_on(batch):
    lines = {
        line("first", prompt="a"): None,
        '{"custom_id": "cut", "url": ': "not valid JSON",
        "": None,
        line("long", prompt="x" * 5000): "1,024",
        line("first", prompt="b"): "'first' is taken by line 1",
        line("route", "/v1/images"): "/v1/images",
        line("stream", prompt="a", stream=True): "stream",
        line("other", prompt="a", model="other"): "'other' is not served",
        line("nan", prompt="a", top_p=float("nan")): "not valid JSON",
        line(7, prompt="a"): "custom_id",
        '{"custom_id": "flat", "prompt": "a"}': "prompt",
        line("twice", prompt="a").replace('"prompt"', '"prompt": "b", "prompt"'): "'prompt' twice",
        line("latin", prompt="café"): "UTF-8",
        line("last", prompt="a"): None,
    }
    batch.input.write_bytes("\n".join(lines).encode("latin-1"))
    results = batch.run()
    assert sorted(r["custom_id"] for r in results if not r["error"]) == ["first", "last"]
    assert [result["custom_id"] for result in results].count("first") == 1
    messages = dict(r["error"]["message"].split(": ", 1) for r in results if r["error"])
    causes = {f"line {n}": cause for n, cause in enumerate(lines.values(), 1) if cause}
    assert messages.keys() == causes.keys()
    assert all(cause in messages[place] for place, cause in causes.items()), messages
    assert batch.run() == results
    assert batch.outcomes() == {Outcome.VERIFIED: 2, Outcome.RECURS: len(causes)}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (json.dumps([json.loads(LINES[0])], indent=1), "line 1: this looks like one JSON document"),
        ("custom_id,prompt\n1,hello\n", "holds no request; line 1"),
        ("\n", "holds no request"),
    ],
)
def test_a_file_of_another_kind_is_refused_whole(batch, text, cause):
    with pytest.raises(ValueError, match=cause):
        batch.run([text])
    assert not batch.output.exists()


@pytest.mark.parametrize("cut", ["first byte", "middle", "inside a character", "only the newline"])
def test_a_torn_last_line_is_done_again_and_nothing_else_is(batch, cut):
    lines = [line(f"é{i}", prompt="a", max_tokens=4) for i in range(5)]
    whole = answers(batch.run(lines))
    *kept, torn = batch.output.read_bytes().splitlines(keepends=True)[:3]
    length = {"first byte": 1, "middle": 99, "only the newline": -1}.get(cut)
    batch.output.write_bytes(b"".join(kept) + torn[: length or torn.index("é".encode()) + 1])
    before = asyncio.run(batch.engine.stats()).prompt_tokens
    with batch.output.open("rb") as torn_file:
        assert answers(batch.run()) == whole
        # It was mended in place, and so needed no room for a copy.
        assert os.path.samestat(os.fstat(torn_file.fileno()), batch.output.stat())
    assert batch.output.read_bytes().startswith(b"".join(kept))
    num_run = (asyncio.run(batch.engine.stats()).prompt_tokens - before) // 2
    assert num_run == (2 if cut == "only the newline" else 3)
    assert len({reply["seed"] for reply in whole.values()}) == 5


def test_mended_added_and_moved_lines_are_all_that_a_second_run_does(batch):
    first = batch.run([LINES[1], "broken", line("long", prompt="x" * 5000)])
    second = batch.run([LINES[2], line("long", prompt="x"), LINES[3], LINES[1]])
    assert second[0] == next(result for result in first if result["custom_id"] == "chat")
    assert sorted(result["custom_id"] for result in second) == ["arrays", "chat", "embed", "long"]
    assert not any(result["error"] for result in second)


def test_errors_are_tried_again_under_other_flags(batch):
    first = batch.run([LINES[1], LINES[3]], name="other")
    assert [r["response"]["status_code"] for r in first if r["custom_id"] == "chat"] == [404]
    kept, mended = batch.run()
    assert kept in first
    assert (mended["custom_id"], mended["error"]) == ("chat", None)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda text: "my notes", "line 1 is not a result"),
        (lambda text: text + '{"custom_id": "by another tool"}', "line 2 is not a result"),
        (lambda text: text[:99] + "\n" + text, "line 1 is not a result"),
        (lambda text: text + text, "line 2 answers custom_id 'chat' a second time"),
        (lambda text: text.replace('"fingerprint":"', '"fingerprint":"x'), "fingerprint 'x"),
        (lambda text: text.replace('"format_version":2', '"format_version":3'), "upgrade"),
    ],
)
def test_an_output_with_unrelated_content_is_left_alone(batch, change, cause):
    batch.run(LINES[1:2])
    content = change(batch.output.read_text())
    batch.output.write_text(content)
    with pytest.raises(ValueError, match=cause):
        batch.run(LINES)
    assert batch.output.read_text() == content


@pytest.mark.parametrize(
    ("first", "second", "cause"),
    [
        (line("a", prompt="one"), line("a", prompt="two"), "another request than .* line 1"),
        (line("a", prompt="one"), line("b", prompt="one"), "custom_id 'a', which"),
        (line("a", prompt=[]), line("b", prompt="one"), "another input"),
    ],
)
def test_results_of_another_input_are_left_alone(batch, first, second, cause):
    results = batch.run([first])
    with pytest.raises(ValueError, match=cause):
        batch.run([second])
    assert batch.results() == results


def test_a_run_with_another_chat_template_may_not_add_to_the_file(batch):
    template = "{{ messages[0].content }}"
    first = batch.run(LINES[1:4:2], chat_template=template)
    with pytest.raises(ValueError, match="--chat-template"):
        batch.run(LINES)
    assert batch.results() == first
    problems = batch.problems()
    assert "--chat-template" in problems["chat"] and problems["embed"] == ""
    assert len(batch.run(chat_template=template)) == len(LINES)
    assert not any(batch.problems(chat_template=template).values())


def test_an_input_too_large_for_the_temporary_folder_is_named(batch):
    def limit_files():
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 16, 1 << 16))

    batch.write(line(str(i), prompt="x" * 100_000) for i in range(50))
    command = [*SAMEBIT, "run-batch", "--model", "/unused", "-i", batch.input, "-o", batch.output]
    result = run(*command, status=2, preexec_fn=limit_files)
    assert "Traceback" not in result.stderr
    assert "point TMPDIR at a larger disk" in result.stderr


def test_two_runs_cannot_share_an_output(batch):
    with OutputFile(batch.output), pytest.raises(ValueError, match="another run"):
        batch.run(LINES)


def test_memory_does_not_grow_with_the_file(batch):
    def peak(num_lines):
        batch.write(
            line(str(i), "/detokenize", tokens=[], user="x" * 999) for i in range(num_lines)
        )
        service = Service(engine=batch.engine, model_names=("tiny",), wait=True)
        tracemalloc.start()
        try:
            with (
                closing(InputFile(batch.input, Limits())) as source,
                OutputFile(batch.output) as output,
            ):
                asyncio.run(run_batch(service, source, output, take_stock(source, output)))
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(1200) * 1.3 > peak(4800)
    assert len(batch.results()) == 4800


def test_replicas_give_the_same_answers_and_each_has_its_own_lines_in_flight(
    batch, tiny, monkeypatch
):
    async def counting(service, entry):
        counts.append(counts[-1] + 1)
        result = await run_entry(service, entry)
        counts.append(counts[-1] - 1)
        return result

    lines = [line(str(i), prompt="a", max_tokens=8, logprobs=0) for i in range(12)]
    expected, counts, run_entry = answers(batch.run(lines)), [0], runner._run_entry
    batch.output.unlink()
    monkeypatch.setattr(runner, "_run_entry", counting)
    monkeypatch.setattr(runner, "_MAX_OPEN_BYTES", 3 * runner._SEQUENCE_BYTES)
    with start(tiny(), face=AsyncLLM, seed=1, data_parallel_size=2) as batch.engine:
        assert answers(batch.run()) == expected
    assert max(counts) == 6


def edit_body(change):
    return lambda result: change(result["response"]["body"])


def hide_behind_a_dotted_key(body):
    body["choices[0].message"] = dict(body["choices"][0]["message"])
    body["choices"][0]["message"]["content"] = "x"


def edit_record_and_body(result):
    result["response"]["body"]["choices"][0]["message"]["content"] += "!"
    result["samebit"]["records"][0]["outputs"][0]["text"] += "!"


@pytest.mark.parametrize(
    ("index", "edit", "cause"),
    [
        (0, edit_body(lambda b: b["choices"][3].update(text="x")), "choices[3].text"),
        (0, edit_body(lambda b: b["choices"][0]["logprobs"]["tokens"].reverse()), "[0].logprobs"),
        (0, edit_body(lambda b: b["choices"].pop()), "choices[3]"),
        (0, lambda result: result["samebit"]["records"].pop(), "1 records for 2 prompts"),
        (0, lambda result: result["samebit"]["records"].reverse(), "another prompt"),
        (0, lambda result: result.update(custom_id="chat"), "answers custom_id 'text'"),
        (
            1,
            edit_body(lambda b: b["choices"][0]["logprobs"]["content"][5].update(logprob=-1.0)),
            "choices[0].logprobs",
        ),
        (1, edit_body(lambda b: b.update(seed=5)), "body.seed"),
        (
            1,
            lambda result: result["samebit"]["records"][0]["sampling_params"].update(top_k=384),
            "top_k",
        ),
        (1, lambda result: result["samebit"].update(fingerprint="x"), "fingerprint"),
        (1, edit_body(lambda b: b.update(created="today")), "body.created"),
        (1, edit_record_and_body, "text"),
        (1, edit_body(hide_behind_a_dotted_key), "message.content"),
        (3, edit_body(lambda b: b["data"][1]["embedding"].reverse()), "data[1].embedding"),
    ],
)
def test_an_edited_result_does_not_verify(batch, index, edit, cause):
    (result,) = batch.run([LINES[index]])
    edit(result)
    batch.output.write_text(json.dumps(result) + "\n")
    assert cause in batch.problems()[result["custom_id"]]


def test_an_edited_input_or_a_missing_result_does_not_verify(batch):
    batch.run(LINES[:2])
    batch.write([LINES[0].replace("a hill", "a hall"), *LINES[1:3]])
    problems = batch.problems()
    assert "another request" in problems["text"]
    assert problems["chat"] == ""
    assert "no result" in problems["arrays"]


def test_a_record_that_ends_thoughts_by_an_older_rule_passes_only_as_an_older_releases(batch):
    body = dict(CHAT, structured_outputs=dict(choice=["no"]))
    settings = dict(chat_template="{{ messages[0].content }}<think>", reasoning_parser="qwen3")
    (result,) = batch.run([line("a", "/v1/chat/completions", **body)], **settings)
    result["samebit"]["records"][0]["sampling_params"]["structured_outputs"]["spelled_end"] = False
    batch.output.write_text(json.dumps(result) + "\n")
    assert "the request gives structured_outputs" in batch.problems(**settings)["a"]
    result["samebit"]["release"] = "0.1.0"
    batch.output.write_text(json.dumps(result) + "\n")
    assert batch.problems(**settings) == {"a": ""}


def test_a_seed_of_minus_one_is_no_seed(batch):
    (unseeded,) = batch.run([line("a", prompt="the sea")])
    batch.output.unlink()
    (result,) = batch.run([line("a", prompt="the sea", seed=-1)])
    assert result["response"]["body"]["seed"] == unseeded["response"]["body"]["seed"]
    assert batch.problems() == {"a": ""}


def test_an_answer_that_was_cut_short_does_not_verify(batch):
    body = dict(prompt="the sea", seed=4, ignore_eos=True)
    (short,) = batch.run([line("a", **body, max_tokens=3)])
    batch.output.unlink()
    (result,) = batch.run([line("a", **body, max_tokens=12)])
    (record,), (cut,) = result["samebit"]["records"], short["samebit"]["records"][0]["outputs"]
    record.update(outputs=[cut | {"finish_reason": None}], finished=False)
    reply = short["response"]["body"]
    reply["choices"][0]["finish_reason"] = None
    result["response"]["body"].update(choices=reply["choices"], usage=reply["usage"])
    batch.output.write_text(json.dumps(result) + "\n")
    assert batch.findings()["a"].outcome is Outcome.UNFINISHED


def test_a_template_that_writes_the_date_verifies_on_a_later_day(batch, monkeypatch):
    tokenizer = batch.engine.codec.chat_tokenizer
    template = '{% if not date_string is defined %}{% set date_string = strftime_now("%b %Y") %}'
    template += "{% endif %}{{ date_string }}{{ messages[0].content }}"
    monkeypatch.setattr(tokenizer, "chat_template", template)
    monkeypatch.setattr(
        "samebit.frontend.batch.runner.ReplyMeta", partial(ReplyMeta, created=10**9)
    )
    (result,) = batch.run([LINES[1]])
    assert result["samebit"]["records"][0]["prompt"].startswith("Sep 2001größer")
    batch.run([LINES[1], line("ids", "/tokenize", messages=CHAT["messages"])])
    assert batch.problems() == {"chat": "", "ids": ""}


def test_a_disk_that_fills_and_then_has_room_leaves_a_file_that_resumes(batch):
    calm = answers(batch.run(LINES[:2]))
    first, second = (result for _, result in read_results(batch.output))
    batch.output.unlink()
    with OutputFile(batch.output) as output:

        def write_half(data):
            del output._write
            output._write(data[: len(data) // 2])
            raise OSError(errno.ENOSPC, "no space left")

        output._write = write_half
        with pytest.raises(OSError, match=r"no space.*out\.jsonl"):
            output.append(first)
        output.append(second)
    assert len(batch.results()) == 1
    assert answers(batch.run()) == calm


def test_another_context_length_matters_only_to_outputs_that_reach_it(batch, tiny, tmp_path):
    chat = partial(line, url="/v1/chat/completions", messages=CHAT["messages"])
    with AsyncLLM(tiny(), num_threads=1, max_model_len=64) as short:
        lines = [chat("stops", logit_bias={EOS: 100}), chat("runs on", ignore_eos=True)]
        Batch(short, tmp_path).run(lines)
    problems = batch.problems()
    assert problems["stops"] == ""
    assert "--max-model-len" in problems["runs on"]


def test_the_command_resumes_after_an_interrupt_and_a_kill(batch, tiny):
    lines = [line(str(i), prompt="a", max_tokens=150, ignore_eos=True) for i in range(60)]
    calm = answers(batch.run(lines))
    batch.output.write_bytes(b"")
    files = ["-i", str(batch.input), "-o", str(batch.output), "--num-threads=1"]
    command = [*SAMEBIT, "run-batch", "--model", tiny(), *files, "--served-model-name=tiny"]
    command += ["--seed=1", "--max-num-seqs=1"]
    for ending, status in [(signal.SIGINT, 130), (signal.SIGKILL, -signal.SIGKILL)]:
        before = batch.output.read_bytes()
        with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
            wait_until(lambda: batch.output.stat().st_size > len(before))  # noqa: B023
            process.send_signal(ending)
        assert process.returncode == status
        assert batch.output.read_bytes().startswith(before)
        assert batch.output.read_bytes().count(b"\n") < len(lines)
    last = run(*command[:-1])
    assert "60/60" in last.stderr and "answers: 60, errors: 0" in last.stderr
    assert answers(batch.results()) == calm


def test_the_command_never_writes_to_its_input(batch, tiny):
    batch.write(LINES)
    copy = shutil.copy(batch.input, batch.input.with_name("copy"))
    batch.output.symlink_to(batch.input)
    command = [*SAMEBIT, "run-batch", "--model", tiny(), "-i", batch.input, "-o", batch.output]
    assert "is the input file" in run(*command, status=2).stderr
    assert batch.input.read_bytes() == copy.read_bytes()
