"""A thought is closed when its budget is spent, and no stop string counts inside it."""

import json

import pytest

from samebit import RequestError, SamplingParams, StructuredOutputsParams
from samebit.engine_core.thought import ThoughtTracker
from samebit.frontend.exactness.records import from_record, to_record
from samebit.frontend.results.stop_strings import StopFinder
from tests.checkpoints import EOS, PAD
from tests.engines import NGRAM, bits, generate, start, verify

ANALYSIS = "<|channel|>analysis<|message|>"


def sampled(**options):
    return SamplingParams(seed=1, max_tokens=24, logit_bias={PAD: -99, EOS: -99}, **options)


@pytest.mark.parametrize("budget", [0, 5])
def test_a_thought_is_free_within_its_budget_and_then_closed(llm, budget):
    limited = sampled(thinking_token_budget=budget, reasoning_end="<pad>")
    (free,), (choice,) = (each.outputs for each in generate(llm, ["a"] * 2, [sampled(), limited]))
    assert choice.token_ids[: budget + 1] == [*free.token_ids[:budget], PAD]
    assert choice.token_ids.count(PAD) == 1 and len(choice.token_ids) == 24


def test_the_default_markers_are_the_models_and_the_prompt_says_if_a_thought_is_open(llm):
    opened, plain = generate(llm, ["a<think>\n", "a"], sampled(thinking_token_budget=0))
    assert opened.outputs[0].text.startswith("</think>")
    assert plain.outputs == generate(llm, "a", sampled())[0].outputs
    assert plain.sampling_params.reasoning_start == "<think>"
    assert all(verify(llm, [opened, plain]))


def test_a_budget_holds_under_any_schedule_and_is_part_of_the_record(tiny, llm):
    constraint = StructuredOutputsParams(choice=["yes"], reasoning_end="</t>")
    params = sampled(n=3, thinking_token_budget=4, structured_outputs=constraint)
    (output,) = generate(llm, "a", params)
    for choice in output.outputs:
        assert llm.tokenizer.decode(choice.token_ids[4:]).replace("\n", "") == "</t>yes</s>"
    record = json.loads(json.dumps(to_record(output)))
    with start(tiny(), speculative_config=NGRAM, max_num_seqs=2) as other:
        assert bits(generate(other, "a", params)) == bits([output])
        assert all(verify(other, [from_record(record)]))
    record["sampling_params"]["thinking_token_budget"] = 3
    assert verify(llm, [from_record(record)])[0].first_mismatch == 3


def test_a_budget_alone_follows_ignore_eos(llm):
    options = dict(thinking_token_budget=2, reasoning_end="<pad>", ignore_eos=True)
    (output,) = generate(llm, "a", SamplingParams(max_tokens=4, logit_bias={EOS: 99}, **options))
    assert output.outputs[0].token_ids == [EOS, EOS, PAD, EOS]


def test_a_record_from_before_a_spelled_end_counted_still_verifies(llm):
    """The bias and the penalty make the model spell `<pad>` letter by letter."""

    def run(**options):
        constraint = StructuredOutputsParams(choice=["no"], reasoning_end="<pad>", **options)
        allowed = [llm.tokenizer.convert_tokens_to_ids(c) for c in "<pad>yes"]
        bias = {token: 90 - 10 * place for place, token in enumerate(allowed)}
        params = SamplingParams(
            structured_outputs=constraint,
            temperature=0,
            max_tokens=8,
            logit_bias=bias,
            repetition_penalty=100,
        )
        return generate(llm, "z", params)[0]

    today, earlier = run(), run(spelled_end=False)
    assert (today.outputs[0].text, earlier.outputs[0].text) == ("<pad>\n\nno", "<pad>yes")
    records = [to_record(today), to_record(earlier)]
    del records[1]["sampling_params"]["structured_outputs"]["spelled_end"]
    assert all(verify(llm, list(map(from_record, records))))


@pytest.mark.parametrize("budget", [-2, 1.5, True])
def test_a_budget_that_is_no_count_is_refused(budget):
    with pytest.raises(RequestError, match="thinking_token_budget"):
        SamplingParams(thinking_token_budget=budget)


@pytest.mark.parametrize(
    ("markers", "kept", "rest"),
    [
        ((None, "</think>"), "a\n\nb</think>\n\nYes", "\n\nNo"),
        (("<think>", "</think>"), "\n\n<think>\n\n</think>\n\n\nYes", "\n\nNo"),
        (("<think>", "</think>"), "Write <think>", "\n\n</think>"),
        (("<think>", "</think>"), "<th", "\n\n"),
        (
            (ANALYSIS, "<|end|>"),
            f"{ANALYSIS}a\n\n<|end|>{ANALYSIS}\n\n<|end|>\n\n<|channel|>final<|message|>Yes",
            "\n\nNo",
        ),
    ],
)
def test_a_stop_string_counts_only_in_the_answer_wherever_the_text_is_cut(markers, kept, rest):
    text = kept + rest
    for size in (1, 2, 3, 7, len(text)):
        finder, shown = StopFinder(["\n\n"], False, ThoughtTracker(*markers)), ""
        for at in range(0, len(text), size):
            shown += "" if finder.found else finder.feed(text[at : at + size])
        assert (shown, finder.found) == (kept, "\n\n")
