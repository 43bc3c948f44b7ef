"""A result whose weights changed in mid-answer verifies span by span."""

import asyncio
import copy
import json
from dataclasses import replace

import pytest

from samebit import AsyncLLM, StructuredOutputsParams, WeightSpan, load_outputs, save_outputs
from tests.engines import collect, sampled, start, verify
from tests.frontend.core_client.test_spans import PROMPT, stall, update_meanwhile  # noqa: F401

PARAMS = sampled(
    40,
    n=2,
    logprobs=1,
    prompt_logprobs=0,
    return_logits=True,
    return_hidden_states=True,
    frequency_penalty=0.5,
    stop="never",
    structured_outputs=StructuredOutputsParams(regex="[a-cé]{8}[x-z]{300}"),
)


@pytest.fixture(scope="module")
def other(tiny):
    with start(tiny(seed=1)) as engine:
        yield engine


@pytest.fixture
def mixed(tiny, stall):  # noqa: F811
    """Its weights changed, and then changed back."""

    async def run(engine):
        stall(3)
        task = asyncio.create_task(collect(engine.generate(PROMPT, PARAMS)))
        await update_meanwhile(engine, stall, tiny(seed=1), 4)
        await update_meanwhile(engine, stall, tiny())
        return (await task)[-1]

    with start(tiny(), face=AsyncLLM) as engine:
        output = asyncio.run(run(engine))
    assert [len(choice.spans) for choice in output.outputs] == [3, 3]
    return output


def test_each_span_of_a_saved_result_verifies_under_its_own_weights(
    mixed, llm, other, tiny, samebit, tmp_path
):
    save_outputs(mixed, path := tmp_path / "saved.jsonl")
    assert json.loads(path.read_text())["samebit_record"] == 3
    (loaded,) = load_outputs(path)
    assert [choice.spans for choice in loaded.outputs] == [c.spans for c in mixed.outputs]
    for engine in (llm, other):
        (verdict,) = verify(engine, loaded)
        assert (verdict.ok, verdict.other_fingerprint, verdict.partly_true) == (False, True, True)
    command = "verify", tiny(), path, "--num-threads=1"
    assert samebit(*command, "--weights", tiny(seed=1))[:2] == (0, "1 of 1 verified\n")
    assert samebit(*command, "--weights", tiny(seed=2))[0] == 4
    assert samebit("verify", tiny(seed=1), path, "--num-threads=1")[0] == 4


def test_a_change_in_any_span_is_found_under_that_spans_weights(mixed, llm, other):
    def verdict_after(engine, edit):
        edit((claim := copy.deepcopy(mixed)).outputs[1])
        (verdict,) = verify(engine, claim)
        assert not (verdict.ok or verdict.other_fingerprint or verdict.partly_true)
        return verdict

    spans = mixed.outputs[1].spans
    ends = [*(span.start for span in spans[1:]), PARAMS.max_tokens]
    for engine, span, end in zip((llm, other, llm), spans, ends, strict=True):
        for at in (span.start, end - 1):
            for edit in (
                lambda c, at=at: c.token_ids.__setitem__(at, c.token_ids[at] ^ 1),
                lambda c, at=at: setattr(c.logprobs[at][c.token_ids[at]], "logprob", 1.0),
                lambda c, at=at: c.logits[at, 0].add_(1),
            ):
                assert verdict_after(engine, edit).first_mismatch == at
    for name, value in (("text", "x"), ("cumulative_logprob", 0.0), ("finish_reason", "stop")):
        assert name in verdict_after(llm, lambda c, edit=(name, value): setattr(c, *edit)).reason

    first, second, third = spans
    earlier = [first, replace(second, start=second.start - 1), third]
    assert verdict_after(other, lambda c: setattr(c, "spans", earlier)).first_mismatch is not None
    for wrong in ([second, third], [first, third, second], [first, WeightSpan(40, "x")], []):
        assert (
            "do not divide" in verdict_after(llm, lambda c, x=wrong: setattr(c, "spans", x)).reason
        )
    # The tokens before a span are another engine's to check, but none may harm this one.
    for token in (-1, 2**70, 0, llm.tokenizer.convert_tokens_to_ids("q")):
        verdict_after(other, lambda c, token=token: c.token_ids.__setitem__(0, token))
    assert verify(other, mixed)[0].partly_true
