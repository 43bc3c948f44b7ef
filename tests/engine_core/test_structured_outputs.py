import asyncio
import json
import re
import threading
from dataclasses import replace

import jsonschema
import pytest

from samebit import AsyncLLM, RequestError, SamplingParams, StructuredOutputsParams
from samebit.engine_core.constraint_runner import ConstraintRunner
from samebit.frontend.structured_outputs import Grammars
from tests.checkpoints import PAD, SMOL
from tests.engines import NGRAM, bits, generate, start, verify

PERSON = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 6},
        "age": {"type": "integer", "minimum": 0, "maximum": 120},
        "tags": {"type": "array", "items": {"$ref": "#/$defs/tag"}, "minItems": 2, "maxItems": 4},
        "code": {"anyOf": [{"type": "string", "pattern": "^[A-C]{2}-[0-9]$"}, {"type": "null"}]},
    },
    "required": ["name", "age", "tags", "code"],
    "additionalProperties": False,
    "$defs": {"tag": {"enum": ["northern", "southern", "café"]}},
}
CHOICES = ["yes", "yes, and more", "no", "可能"]
REGEX = r"(north (east|west) ){3,5}[0-9]{2}€"


def fits_schema(text):
    return jsonschema.Draft202012Validator(PERSON).is_valid(json.loads(text))


def is_balanced(text):
    return re.fullmatch(r"\(*x\)*", text) and text.count("(") == text.count(")")


# Each language is finite, so every output has to finish.
CASES = [
    (dict(json=PERSON), fits_schema),
    (dict(regex=REGEX), re.compile(REGEX).fullmatch),
    (dict(choice=CHOICES), CHOICES.__contains__),
    (dict(grammar='start: "(" inner ")" | inner\ninner: "((x))" | "x"'), is_balanced),
    (dict(grammar='root ::= "n=" [1-9] [0-9]?'), re.compile("n=[1-9][0-9]?").fullmatch),
]
STYLES = [dict(temperature=0), dict(n=3), dict(temperature=2, top_k=5, repetition_penalty=1.2)]
PARAMS = [
    SamplingParams(
        structured_outputs=StructuredOutputsParams(**constraint),
        seed=1,
        max_tokens=300,
        logprobs=1,
        **style,
    )
    for constraint, _ in CASES
    for style in STYLES
]
PROMPTS = ["north east north west "] * len(PARAMS)


def assert_all_fit(outputs):
    for index, output in enumerate(outputs):
        _, fits = CASES[index // len(STYLES)]
        for choice in output.outputs:
            assert choice.finish_reason == "stop" and fits(choice.text), choice.text


@pytest.fixture(scope="module")
def alone(llm):
    return [generate(llm, *request)[0] for request in zip(PROMPTS, PARAMS, strict=True)]


def test_a_random_model_writes_only_what_its_constraint_allows(alone):
    assert_all_fit(alone)
    assert len({choice.text for output in alone[:3] for choice in output.outputs}) == 5


@pytest.mark.parametrize(
    ("args", "evidence"),
    [
        (dict(num_gpu_blocks_override=90, block_size=4), "preemptions"),
        (dict(speculative_config=NGRAM, max_num_seqs=2), "draft_tokens_accepted"),
        (dict(tensor_parallel_size=3), "steps"),
    ],
    ids=str,
)
def test_the_bits_hold_and_verify_under_any_schedule(tiny, alone, args, evidence):
    with start(tiny(), **args) as llm:
        assert bits(generate(llm, PROMPTS, PARAMS)) == bits(alone)
        stats = llm.stats()
        assert all(verify(llm, alone))
    assert getattr(stats, evidence)
    assert len(stats.weight_bytes) == args.get("tensor_parallel_size", 1)


@pytest.mark.parametrize(
    ("owner", "method"),
    [(Grammars, "_compile"), (ConstraintRunner, "_build"), (ConstraintRunner, "_advance")],
)
def test_other_requests_go_on_while_a_grammar_compiles(tiny, monkeypatch, owner, method):
    began, may_end, compile_now = threading.Event(), threading.Event(), getattr(owner, method)

    def compile_slowly(*args):
        began.set()
        assert may_end.wait(60)
        return compile_now(*args)

    async def answer(engine, params):
        return [output async for output in engine.generate("a", params)][-1].outputs[0]

    async def run():
        async with start(tiny(), face=AsyncLLM) as engine:
            constrained = asyncio.create_task(answer(engine, PARAMS[6]))
            assert await asyncio.to_thread(began.wait, 60)
            assert (await answer(engine, SamplingParams())).token_ids and not constrained.done()
            may_end.set()
            assert (await constrained).text in CHOICES

    monkeypatch.setattr(owner, method, compile_slowly)
    asyncio.run(run())


def test_a_claim_that_breaks_its_grammar_is_found_at_that_token(llm):
    [output] = generate(llm, PROMPTS[0], PARAMS[0])
    output.outputs[0].token_ids[3] = llm.tokenizer.convert_tokens_to_ids("Ā")  # a zero byte
    assert verify(llm, [output])[0].first_mismatch == 3


def test_a_finished_grammar_ends_the_request_even_if_eos_is_ignored(llm):
    [output] = generate(llm, "a", replace(PARAMS[6], ignore_eos=True))
    assert output.outputs[0].text in CHOICES and output.outputs[0].finish_reason == "stop"


@pytest.mark.parametrize("text", ["</s>", "<pad>", "a<s>€</s>b"])
def test_text_that_spells_a_special_token_is_written_as_text(llm, text):
    """As `<think>` or `<tool_call>` does on models that have such a token."""
    constraints = [dict(choice=[text]), dict(regex=f"{text}[0-9]"), dict(json={"const": text})]
    params = [SamplingParams(structured_outputs=StructuredOutputsParams(**c)) for c in constraints]
    choice, regex, const = (output.outputs[0].text for output in generate(llm, ["a"] * 3, params))
    assert (choice, regex[:-1], json.loads(const)) == (text, text, text)


def test_a_grammar_can_name_a_special_token(llm):
    constraint = StructuredOutputsParams(grammar='start: <pad> "<pad>"')
    [output] = generate(llm, "a", SamplingParams(structured_outputs=constraint))
    assert (output.outputs[0].token_ids.count(PAD), output.outputs[0].text) == (1, "<pad>")


def test_an_output_that_runs_out_of_tokens_says_so(llm):
    [output] = generate(llm, "a", replace(PARAMS[0], max_tokens=4))
    assert output.outputs[0].finish_reason == "length"


@pytest.mark.parametrize("change", [dict(min_tokens=40), dict(allowed_token_ids=[5])], ids=str)
def test_a_request_that_leaves_no_token_to_choose_fails_with_the_cause(llm, change):
    with pytest.raises((ValueError, RuntimeError), match="token"):
        generate(llm, "a", replace(PARAMS[6], **change))
    assert generate(llm, "a", PARAMS[6])[0].outputs[0].text in CHOICES


def test_a_bad_schema_is_refused_by_its_index_before_any_work(llm):
    bad = SamplingParams(structured_outputs=StructuredOutputsParams(json={"not": {}}))
    steps = llm.stats().steps
    with pytest.raises(RequestError, match='"not"') as refusal:
        generate(llm, ["a", "b"], [PARAMS[0], bad])
    assert (refusal.value.index, refusal.value.field) == (1, "structured_outputs")
    assert llm.stats().steps == steps


def test_tokens_that_only_pad_the_vocabulary_are_never_chosen(tiny):
    with start(tiny(vocab_size=450)) as llm:
        assert_all_fit(generate(llm, PROMPTS, PARAMS))


@pytest.mark.slow
def test_a_real_model_fits_every_constraint():
    with start(SMOL) as llm:
        chats = [[{"role": "user", "content": "Describe a sailor."}]] * len(PARAMS)
        outputs = llm.chat(chats, PARAMS, use_tqdm=False)
        assert all(verify(llm, outputs))
    assert_all_fit(outputs)
