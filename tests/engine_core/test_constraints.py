"""Random walks through the masks, with the kinds of tokenizer that real models have."""

import json
import random
import re

import jsonschema
import pytest
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers

from samebit import StructuredOutputsParams
from samebit.engine_core.grammar import GrammarError, GrammarMatcher, load_tokenizer
from samebit.frontend.structured_outputs import Grammars

SPECIALS = ["<unk>", "<s>", "</s>"]
EOS = 2
SCHEMA = {
    "type": "object",
    "properties": {"yes no": {"type": "string", "maxLength": 3}, "b": {"enum": [1, " é", None]}},
    "required": ["yes no", "b"],
    "additionalProperties": False,
}


def sentencepiece(*, legacy):
    """As Llama 2 and Mistral have it, in the older and the newer way of adding a first space."""
    merges = [("▁", "y"), ("e", "s"), ("▁y", "es"), ("▁", "n"), ("▁n", "o"), ("▁", "▁")]
    tokens = [*SPECIALS, *(f"<0x{byte:02X}>" for byte in range(256)), *'▁abenosyé{}":,1']
    tokens += map("".join, merges)
    vocabulary = {token: index for index, token in enumerate(tokens)}
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, unk_token="<unk>", byte_fallback=True))
    if legacy:
        steps = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        tokenizer.normalizer = normalizers.Sequence(steps)
    else:
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    return tokenizer


def composing_bytes():
    """As Qwen has it."""
    tokens = [*SPECIALS, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, []))
    tokenizer.normalizer = normalizers.NFC()
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


@pytest.fixture(scope="module", params=["legacy", "metaspace", "nfc"])
def walk(request):
    kind = request.param
    tokenizer = composing_bytes() if kind == "nfc" else sentencepiece(legacy=kind == "legacy")
    tokenizer.add_special_tokens([*SPECIALS, "[INST]"])
    size, rng = tokenizer.get_vocab_size(), random.Random(0)
    grammars = Grammars(tokenizer, size, [EOS])
    loaded = load_tokenizer(grammars.vocabulary())

    def write(**params):
        grammar = grammars.compile(StructuredOutputsParams(**params))
        matcher, tokens = (
            GrammarMatcher.compile(loaded, grammar.source),
            [tokenizer.token_to_id("a")],
        )
        while True:
            mask = int.from_bytes(matcher.mask(), "little")
            token = rng.choice([token for token in range(size) if mask >> token & 1])
            if token == EOS:
                return tokenizer.decode(tokens)[1:]
            tokens.append(token)
            matcher.consume(token)

    return write


@pytest.mark.parametrize("text", ["yes", " yes  no", "a▁b", "cafe\u0301 €\n", "[INST] </s>"])
def test_forced_text_is_written_as_it_stands(walk, text):
    assert walk(choice=[text]) == text


def test_every_walk_fits_its_constraint(walk):
    for _ in range(20):
        jsonschema.validate(json.loads(walk(json=SCHEMA)), SCHEMA)
        assert re.fullmatch("( ?(yes|no)){3}[^a]", walk(regex="( ?(yes|no)){3}[^a]"))


def test_a_dead_end_is_explained(walk):
    with pytest.raises(GrammarError, match="dead end"):
        walk(grammar='start: /[ab]/ "b" never\nnever: never')
