"""A constraint that begins after the model's reasoning."""

import json
import re

import pytest
from tokenizers import Tokenizer

from samebit import RequestError, SamplingParams, StructuredOutputsParams
from samebit.engine_core.grammar import GrammarMatcher, load_tokenizer
from samebit.engine_core.reasoning import ReasoningMatcher, Spellings
from samebit.frontend.exactness.records import from_record, to_record
from samebit.frontend.structured_outputs import Grammars
from tests.checkpoints import BOS, EOS, PAD, VOCAB_SIZE
from tests.engines import NGRAM, bits, generate, start, verify

SPECIAL = dict(reasoning_start="<s>", reasoning_end="<pad>")
PLAIN = dict(reasoning_start="<t>", reasoning_end="</t")


@pytest.fixture(scope="module")
def first_refused(tiny):
    """Given tokens by name, the index of the first that its mask leaves out."""
    backend = Tokenizer.from_file(f"{tiny()}/tokenizer.json")
    grammars = Grammars(backend, VOCAB_SIZE, [EOS])
    tokenizer = load_tokenizer(grammars.vocabulary())

    def walk(markers, names):
        grammar = grammars.compile(
            StructuredOutputsParams(choice=["no", "<b", "e", " k"], **markers)
        )
        compiled = GrammarMatcher.compile(tokenizer, grammar.source)
        start, end = grammar.reasoning_start, grammar.reasoning_end
        matcher = ReasoningMatcher(
            compiled, Spellings(tokenizer), Spellings(tokenizer, by_name=True), start, end
        )
        for index, token in enumerate(map(backend.token_to_id, names.split())):
            if not int.from_bytes(matcher.mask(), "little") >> token & 1:
                return index
            matcher.consume(token)
            matcher = matcher.copy()
        return None

    return walk


@pytest.mark.parametrize(
    ("markers", "names", "refused"),
    [
        (SPECIAL, "no </s>", None),
        (SPECIAL, "<s> x <s> <pad> Ċ Ċ no </s>", None),
        (SPECIAL, "x", 0),
        (SPECIAL, "Ġ <s> x <pad> no </s>", None),
        (SPECIAL, "Ġ k <s>", 2),
        (SPECIAL, "Ċ", 0),
        (SPECIAL, "<s> x </s>", 2),
        (SPECIAL, "<s> <pad> Ċ Ċ Ċ", 4),
        (SPECIAL, "<s> <pad> <s>", 2),
        (SPECIAL, "<s> < p a d > x <pad> x", 6),
        (SPECIAL, "<s> x < p a d > no </s>", None),
        (SPECIAL, "< s", 1),
        (PLAIN, "< b </s>", None),
        (PLAIN, "< t > < < / x < / t e </s>", None),
        (PLAIN, "< t b", 2),
        (PLAIN, "< t > < / ta", 5),
        (dict(reasoning_end="<pad>ee<s>"), "<pad> e <s> x <pad> ee <s> x", 7),
        (dict(reasoning_end="<pad>"), "no </s>", 1),
    ],
)
def test_its_own_token_opens_a_thought_and_any_spelling_closes_it(
    first_refused, markers, names, refused
):
    assert first_refused(markers, names) == refused


@pytest.mark.parametrize("markers", [SPECIAL, dict(reasoning_end="<pad>")], ids=["may", "must"])
def test_a_thought_is_free_and_its_answer_is_constrained_under_any_schedule(tiny, llm, markers):
    constraint = StructuredOutputsParams(json={"enum": ["yes", 12]}, **markers)
    bias = {BOS: 2.5, PAD: 3, EOS: 9}
    params = SamplingParams(
        structured_outputs=constraint, n=12, seed=1, max_tokens=200, logit_bias=bias
    )
    [output] = generate(llm, "a", params)
    thoughts = []
    for choice in output.outputs:
        ids = choice.token_ids
        end = ids.index(PAD) + 1 if PAD in ids else 0
        assert re.fullmatch('\n{0,2}("yes"|12)</s>', llm.tokenizer.decode(ids[end:]))
        thoughts.append(ids[:end])
    assert max(map(len, thoughts)) > 5
    if "reasoning_start" in markers:
        assert {tuple(thought[:1]) for thought in thoughts} == {(), (BOS,)}
    else:
        assert all(thoughts)
    stored = from_record(json.loads(json.dumps(to_record(output))))
    assert stored.sampling_params.structured_outputs == constraint
    with start(tiny(), speculative_config=NGRAM, max_num_seqs=3) as other:
        assert bits(generate(other, "a", params)) == bits([output])
        assert all(verify(other, [stored]))


@pytest.mark.parametrize(
    "markers",
    [
        dict(reasoning_start="<t>"),
        dict(reasoning_end=""),
        dict(reasoning_end="x" * 65),
        dict(reasoning_end=7),
    ],
    ids=str,
)
def test_unusable_markers_are_refused(markers):
    with pytest.raises(RequestError, match="reasoning_"):
        StructuredOutputsParams(choice=["a"], **markers)
