import codecs
import json
import math
import struct
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from samebit import (
    CompletionOutput,
    Logprob,
    RequestOutput,
    RequestOutputKind,
    SamplingParams,
    StructuredOutputsParams,
)
from samebit.frontend.exactness.jsonl import read_lines
from samebit.frontend.exactness.records import from_record, load_outputs, save_outputs, to_record

# Written by the first release. Never regenerate it: every later release must open these bytes.
VERSION_1 = Path(__file__).parents[2] / "released/cb0e5a8/every_field.records.jsonl"


def plain_output():
    schema = {"type": "object", "properties": {"z": {"type": "null"}, "a": {"type": "null"}}}
    params = SamplingParams(
        temperature=0.7,
        seed=2**64 - 1,
        logprobs=1,
        prompt_logprobs=0,
        logit_bias={5: -1.5},
        stop="€",
        structured_outputs=StructuredOutputsParams(json=schema),
        output_kind=RequestOutputKind.FINAL_ONLY,
    )
    logprobs = [
        {9: Logprob(-0.10000000149011612, 2, "é"), 4: Logprob(-math.inf, 1, "\u2028")},
        {3: Logprob(0.0, 1, "€")},
    ]
    choice = CompletionOutput(0, "é", [9, 3], -0.10000000149011612, logprobs, "stop", "€")
    return RequestOutput(
        request_id="a",
        prompt="Caf\n",
        prompt_token_ids=[0, 7],
        prompt_logprobs=[None, {7: Logprob(-2.5, 3, "Caf\n")}],
        outputs=[choice],
        finished=True,
        num_cached_tokens=1,
        seed=2**64 - 1,
        fingerprint="0123456789abcdef",
        sampling_params=params,
    )


def output_with_arrays():
    array = torch.tensor([[1.5, -0.0], [-math.inf, 1e-45]])
    choice = CompletionOutput(0, "", [1, 2], finish_reason="stop", stop_reason=2)
    choice.logits, choice.hidden_states = array, array.T
    return replace(
        plain_output(),
        prompt=None,
        prompt_logprobs=None,
        outputs=[choice],
        sampling_params=SamplingParams(return_logits=True),
        prompt_logits=array[:1],
        prompt_hidden_states=array[:0],
    )


def assert_holds_both_samples(path):
    plain, loaded = load_outputs(path)
    assert plain == plain_output()
    assert list(plain.outputs[0].logprobs[0]) == [9, 4]
    assert list(plain.sampling_params.structured_outputs.json["properties"]) == ["z", "a"]
    saved = output_with_arrays()
    for got, wanted in (
        (loaded.outputs[0].logits, saved.outputs[0].logits),
        (loaded.outputs[0].hidden_states, saved.outputs[0].hidden_states),
        (loaded.prompt_logits, saved.prompt_logits),
        (loaded.prompt_hidden_states, saved.prompt_hidden_states),
    ):
        assert (got.shape, got.numpy().tobytes()) == (wanted.shape, wanted.numpy().tobytes())
    assert loaded.outputs[0].stop_reason == 2


def test_a_version_1_file_opens():
    assert_holds_both_samples(VERSION_1)


def test_results_come_back_from_strict_json_with_every_bit(tmp_path):
    save_outputs(iter([plain_output(), output_with_arrays()]), tmp_path / "saved.jsonl")
    assert_holds_both_samples(tmp_path / "saved.jsonl")
    for line in (tmp_path / "saved.jsonl").read_bytes().splitlines():
        assert json.loads(line, parse_constant=pytest.fail)["samebit_record"] == 1


@given(st.floats(allow_nan=False))
def test_any_float_survives(value):
    output = plain_output()
    output.outputs[0].cumulative_logprob = value
    loaded = from_record(json.loads(json.dumps(to_record(output), allow_nan=False)))
    assert struct.pack("d", loaded.outputs[0].cumulative_logprob) == struct.pack("d", value)


@pytest.mark.parametrize(
    "save",
    [
        lambda text: codecs.BOM_UTF8 + text.encode(),
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: text.replace("\n", "\r").encode(),
        lambda text: ("\n" + text.replace("\n", " \n\t\n")).encode(),
        lambda text: text.rstrip("\n").encode(),
        lambda text: text.replace("\n", "\n\ufeff").encode(),
        *(
            lambda text, mark=mark, encoding=encoding: (mark + text).encode(encoding)
            for mark in ("", "\ufeff")
            for encoding in ("utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be")
        ),
    ],
)
def test_a_file_as_people_save_it_reads_like_a_clean_one(tmp_path, save):
    (tmp_path / "file").write_bytes(save(VERSION_1.read_bytes().decode()))
    assert_holds_both_samples(tmp_path / "file")


def test_a_line_that_cannot_be_read_costs_only_itself(tmp_path):
    (tmp_path / "file").write_bytes(b'1\n\n"caf\xe9"\n' + b"9" * 99 + b"\n12345678\n")
    lines = list(read_lines(tmp_path / "file", max_chars=8))
    assert [line[:2] for line in lines] == [(1, "1"), (3, ""), (4, ""), (5, "12345678")]
    assert "not valid utf-8" in lines[1].error
    assert "over 8 characters" in lines[2].error


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"samebit_record":1', '"samebit_record":4', "format version 4"),
        ('"samebit_record":1', '"custom_id":"a"', "a line of a batch"),
        ('"token_ids":[1,2]', '"token_ids":[1,"2"]', r"outputs\[0\].token_ids\[1\]"),
        ('"top_k":0', '"top_kk":0', "top_kk"),
        ('"top_k":0', '"top_k":"many"', "top_k must be"),
        ('"CUMULATIVE"', "[]", "sampling_params is malformed"),
        ('"shape":[1,2]', '"shape":[100000,200000]', "cannot have 8 bytes"),
        ('"seed":', "", "one whole JSON object"),
        ('"prompt":null', '"prompt":' + "[" * 100_000, "one whole JSON object"),
    ],
    ids=lambda text: text[:24],
)
def test_a_bad_record_is_refused_with_its_line_and_cause(tmp_path, old, new, message):
    first, second = VERSION_1.read_bytes().split(b"\n", 1)
    assert old.encode() in second
    (tmp_path / "file").write_bytes(first + b"\n\n" + second.replace(old.encode(), new.encode()))
    with pytest.raises(ValueError, match=f"line 3: .*{message}"):
        load_outputs(tmp_path / "file")


def test_keys_that_a_user_adds_are_passed_over():
    assert from_record(to_record(plain_output()) | {"reward": 1.0}) == plain_output()


def test_a_failed_save_leaves_the_older_file_whole(tmp_path):
    path = tmp_path / "saved.jsonl"
    save_outputs(plain_output(), path)
    with pytest.raises(ValueError, match="only a RequestOutput"):
        save_outputs([output_with_arrays(), "text"], path)
    assert load_outputs(path) == [plain_output()]
    assert list(tmp_path.iterdir()) == [path]
