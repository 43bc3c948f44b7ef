import json
import os
import pty
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from samebit import SamplingParams, load_outputs, save_outputs
from samebit.frontend.cli import COMMANDS, main
from tests.checkpoints import SMOL, save_tiny
from tests.engines import generate

GREEDY = SamplingParams(temperature=0, max_tokens=12)
SMALL = "--num-threads", 1, "--max-tokens", 12


def answer(llm, *turns, params=GREEDY):
    messages = [{"role": role, "content": content} for role, content in turns]
    return llm.chat(messages, params, use_tqdm=False)[0].outputs[0].text


@pytest.fixture(scope="module")
def without_template(tiny, tmp_path_factory):
    folder = shutil.copytree(tiny(), tmp_path_factory.mktemp("plain") / "model")
    (folder / "chat_template.jinja").unlink()
    return folder


@pytest.mark.parametrize("command", COMMANDS)
def test_each_command_has_help(samebit, command):
    status, out, _ = samebit(command, "--help")
    assert status == 0 and out.startswith(f"usage: samebit {command}")


def test_generate_is_greedy_and_uses_the_chat_template(samebit, tiny, llm):
    status, out, err = samebit("generate", tiny(), "hi", "--system", "Be brief", *SMALL)
    assert (status, out) == (0, answer(llm, ("system", "Be brief"), ("user", "hi")) + "\n")
    assert "cut off after 12 tokens by --max-tokens" in err


def test_generate_continues_the_text_if_told_to_or_without_a_template(
    samebit, tiny, llm, without_template
):
    expected = generate(llm, "hi", GREEDY)[0].outputs[0].text + "\n"
    assert expected != answer(llm, ("user", "hi")) + "\n"
    assert samebit("generate", tiny(), "-", "--raw", *SMALL, stdin="hi")[1] == expected
    assert samebit("generate", without_template, "hi", *SMALL)[1] == expected


def test_a_sampled_answer_names_the_seed_that_repeats_it(samebit, tiny):
    command = "generate", tiny(), "hi", "--temperature", 1, *SMALL
    _, first, err = samebit(*command)
    assert samebit(*command)[1] != first
    assert samebit(*command, *re.search(r"(--seed) (\d+)", err).groups())[1] == first


def test_the_default_length_gives_way_to_a_short_context(samebit, tiny):
    status, _, err = samebit("generate", tiny(), "hi", "--raw", "--max-model-len", 10)
    assert status == 0 and "by the end of the context" in err


def test_chat_remembers_its_turns_until_it_is_reset(samebit, tiny, llm):
    first = answer(llm, ("user", "hi"))
    second = answer(llm, ("user", "hi"), ("assistant", first), ("user", "and?"))
    status, out, _ = samebit("chat", tiny(), *SMALL, stdin="hi\n\nand?\n/reset\nhi")
    assert (status, out) == (0, f"{first}\n{second}\n{first}\n")


@pytest.mark.parametrize("ending", ["/bye", "/exit"])
def test_chat_takes_ollamas_commands_and_quotes(samebit, tiny, llm, ending):
    typed = f'/?\n"""a\n\n/bye\n"""\n/clear\n/think\n{ending}\nnever read\n'
    status, out, err = samebit("chat", tiny(), *SMALL, stdin=typed)
    answers = [answer(llm, ("user", text)) + "\n" for text in ("a\n\n/bye", "/think")]
    assert (status, out) == (0, "".join(answers)) and "/clear starts again" in err
    assert "there is no /set" in samebit("chat", tiny(), stdin="/set verbose")[2]


def test_at_a_terminal_a_paste_is_one_turn_and_a_full_context_ends_nothing(
    tiny, llm, monkeypatch, capsys
):
    keyboard, terminal = pty.openpty()
    pastes = ["one\n\nthree\n", "word " * 99 + "\n", "/bye\n"]

    def type_at_the_prompt(prompt):
        if prompt == "> ":
            os.write(keyboard, pastes.pop(0).encode())
        return sys.stdin.readline().removesuffix("\n")

    monkeypatch.setenv("ENGINE_MULTIPROCESSING", "0")
    monkeypatch.setattr("builtins.input", type_at_the_prompt)
    with open(keyboard), open(terminal) as stdin:
        monkeypatch.setattr(sys, "stdin", stdin)
        assert main(["chat", tiny(), "-c", "99", "-t", "1", "-n", "12"]) == 0
    out, err = capsys.readouterr()
    assert out == answer(llm, ("user", "one\n\nthree")) + "\n"
    assert "holds 99" in err and "dropped, and /clear" in err and "truncate" not in err


def test_sampling_flags_are_followed_under_llama_cpps_names_too(samebit, tiny, llm, tmp_path):
    flags = "--temp 0.9 --min-p 0.2 --repetition-penalty 1.3 --presence-penalty 0.5 -s 7 -t 1"
    flags += f" --frequency-penalty 0.25 -n -1 --ctx-size=64 -sys Hm -O3 --save {tmp_path}/saved"
    assert samebit("generate", tiny(), "hi", *flags.split())[0] == 0
    [output] = load_outputs(tmp_path / "saved")
    penalties = dict(repetition_penalty=1.3, presence_penalty=0.5, frequency_penalty=0.25)
    room = 64 - len(output.prompt_token_ids)
    params = SamplingParams(temperature=0.9, min_p=0.2, seed=7, max_tokens=room, **penalties)
    assert output.sampling_params.max_tokens == room
    assert output.outputs[0].text == answer(llm, ("system", "Hm"), ("user", "hi"), params=params)


def test_a_mistake_gets_one_line_and_status_2(samebit, tiny, without_template, tmp_path):
    (tmp_path / "empty.jsonl").touch()
    mistakes = {
        "config.json": ("generate", tmp_path, "hi"),
        "temperature must be": ("generate", tiny(), "hi", "--temperature", -1),
        "holds 8; shorten it, or raise --max-model-len": ("generate", tiny(), "a b c", "-c", 8),
        "--system needs": ("generate", tiny(), "hi", "--raw", "--system", "x"),
        "embed": ("generate", tiny("bert"), "hi"),
        "has no chat template": ("chat", without_template),
        "absent.jsonl: No such file": ("verify", tiny(), tmp_path / "absent.jsonl"),
        "holds no results": ("verify", tiny(), tmp_path / "empty.jsonl"),
        "either a FILE": ("verify", "-i", tmp_path / "empty.jsonl"),
        "required: PROMPT; see `samebit generate --help`": ("generate", tiny()),
        "unrecognized arguments: --temper": ("chat", tiny(), "--temper", 1),
        "takes the prompt with no flag": ("generate", tiny(), "-p", "1"),
        "owner/repo:Q4_K_M, with no flag": ("chat", "-hf", tiny()),
        "--repetition-penalty counts all": ("chat", tiny(), "--repeat-penalty", 1.1),
        "unrecognized arguments: -d": ("serve", tiny(), "-d", 2),
        "unrecognized arguments: -ot": ("verify", tiny(), "-ot"),
        "give a MODEL": ("check",),
        "'False' is not JSON": ("chat", tiny(), "--speculative-config", "False"),
    }
    for cause, argv in mistakes.items():
        status, out, err = samebit(*argv)
        assert (status, out, err.count("\n")) == (2, "", 1), err
        assert err.startswith("samebit: error: ") and cause in err


def test_verify_passes_what_generate_saved(samebit, tiny, tmp_path):
    saved = tmp_path / "answer.jsonl"
    samebit("generate", tiny(), "hi", "--temperature", 1, "--save", saved, *SMALL)
    assert samebit("verify", tiny(), saved)[:2] == (0, "1 of 1 verified\n")
    status, out, _ = samebit("verify", tiny(seed=1), saved)
    assert status == 4 and out.endswith("0 of 1 verified, 1 from another model\n")


def test_a_saved_result_names_the_version_that_the_command_prints(samebit, llm, tmp_path):
    save_outputs(generate(llm, "hi", SamplingParams(max_tokens=1)), tmp_path / "saved.jsonl")
    release = json.loads((tmp_path / "saved.jsonl").read_text())["release"]
    assert samebit("--version")[:2] == (0, f"samebit {release}\n")


def test_verify_names_each_bad_line_and_checks_the_rest(samebit, tiny, llm, tmp_path):
    outputs = generate(llm, ["hi"] * 70, SamplingParams(n=2, max_tokens=4, ignore_eos=True))
    outputs[1].outputs[1].token_ids[2] ^= 1
    outputs[68].outputs[0].text = "\x1b[2J\n70 of 70 verified"
    path = tmp_path / "saved.jsonl"
    save_outputs(outputs, path)
    path.write_bytes(b"\n" + path.read_bytes()[:-9] + b"\n{")
    status, out, _ = samebit("verify", tiny(), path)
    token, text, broken, cut, summary = out.splitlines()
    assert token.startswith("line 3: choice 1: token 2 is ")
    assert text.startswith("line 70: choice 0: the text differs") and text.isprintable()
    assert broken.startswith("line 71: a line must be one whole JSON object")
    assert cut == "line 72: the file ends in the middle of this line"
    assert (status, summary) == (1, "67 of 71 verified, 3 failed, 1 unfinished")


def test_verify_ties_a_batchs_results_to_its_requests(samebit, tiny, tmp_path):
    shared = {"model": tiny(), "max_tokens": 6, "ignore_eos": True}
    bodies = {
        "/v1/completions": {"prompt": ["north", "south"], "logprobs": 1},
        "/v1/chat/completions": {"messages": [{"role": "user", "content": "west"}], "n": 2},
    }
    requests, results = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    lines = [
        dict(custom_id=url, method="POST", url=url, body=shared | body)
        for url, body in bodies.items()
    ]
    requests.write_text("\n".join(map(json.dumps, lines)))
    files = "-i", requests, "-o", results
    assert samebit("run-batch", "--model", tiny(), *files)[0] == 0
    assert samebit("verify", tiny(), *files)[:2] == (0, "2 of 2 verified\n")
    assert "2 from another model" in samebit("verify", tiny(seed=1), *files)[1]
    for path, old, new in ((results, '"content":"', '"content":"x'), (requests, "west", "east")):
        text = path.read_text()
        path.write_text(text.replace(old, new, 1))
        status, out, _ = samebit("verify", tiny(), *files)
        assert status == 1 and "/v1/chat/completions" in out and "1 of 2 verified" in out
        path.write_text(text)
    first, second = map(json.loads, results.read_text().splitlines())
    second.update(response=None, error={"code": "invalid_request", "message": "line 2"})
    results.write_text("\n".join(map(json.dumps, (first, second))))
    status, out, _ = samebit("verify", tiny(), *files)
    assert status == 4 and out.endswith("1 of 2 verified, 1 with an error that now succeeds\n")


def start_command(*argv, **streams):
    streams = dict(stdout=subprocess.PIPE, stderr=subprocess.PIPE) | streams
    command = [sys.executable, "-m", "samebit", *argv, "--num-threads", "1"]
    return psutil.Popen(command, start_new_session=True, **streams)


@pytest.fixture(scope="module")
def endless(tmp_path_factory):
    """A model with no end-of-sequence token, and far more room than a test waits for."""
    folder = save_tiny(
        tmp_path_factory.mktemp("endless"), max_position_embeddings=60_000, eos_token_id=None
    )
    path = Path(folder, "tokenizer_config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | {"eos_token": None}))
    return folder, "--max-tokens", "50000"


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGPIPE], ids=["Ctrl-C", "closed pipe"])
def test_an_answer_streams_and_can_be_cut_short_quietly(endless, ending):
    with start_command("generate", endless[0], "hi", *endless[1:]) as process:
        assert process.stdout.read(10)
        children = process.children(recursive=True)
        if ending == signal.SIGINT:
            os.killpg(process.pid, ending)  # as a terminal does
        else:
            process.stdout.close()
        assert (process.stderr.read().strip(), process.wait()) == (b"", 128 + ending)
    assert children and not any(child.is_running() for child in children)


def test_at_a_terminal_ctrl_c_stops_the_answer_and_not_the_chat(endless):
    keyboard, terminal = pty.openpty()
    with start_command("chat", *endless, stdin=terminal) as process:
        os.write(keyboard, b"hi\n")
        assert process.stdout.read(40)
        process.send_signal(signal.SIGINT)
        assert any(b"the question is dropped" in line for line in process.stderr)
        os.write(keyboard, b"\x04")
        assert process.wait() == 0
    os.close(keyboard)
    os.close(terminal)


@pytest.mark.slow
def test_a_real_model_answers_a_question(samebit):
    status, out, _ = samebit("generate", SMOL, "What is the capital of France?")
    assert status == 0 and "Paris" in out
