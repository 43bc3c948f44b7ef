"""The detokenizer's law and the stop rules, against decoding everything at once."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from samebit import SamplingParams
from samebit.engine_core.protocol import Update
from samebit.frontend.model.tokenizer import Codec
from samebit.frontend.results.completion import CompletionBuilder
from samebit.frontend.results.detokenizer import Detokenizer
from samebit.frontend.results.stop_strings import StopFinder

EURO = [173, 220, 122]
EMOJI = [187, 249, 242, 228]
WORDS = ["▁", "▁the", "▁a", "cat", "s", "▁▁", "é", "."]


def wrap(backend):
    return Codec(
        PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>")
    )


def sentencepiece_codec():
    """As Llama 2's: a space is U+2581, bytes have tokens, and the first space is dropped."""
    tokens = ["<s>", "</s>", *WORDS, *(f"<0x{byte:02X}>" for byte in range(256))]
    backend = Tokenizer(models.BPE({t: i for i, t in enumerate(tokens)}, [], byte_fallback=True))
    backend.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    backend.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", 1),
        ]
    )
    return wrap(backend)


def word_codec(decoder, words):
    tokens = ["<s>", "</s>", *words]
    backend = Tokenizer(models.WordLevel({t: i for i, t in enumerate(tokens)}, "<s>"))
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    if decoder:
        backend.decoder = decoder
    return wrap(backend)


SENTENCEPIECE = sentencepiece_codec()
WORD_CODECS = {
    "metaspace": word_codec(decoders.Metaspace(), WORDS),
    "wordpiece": word_codec(decoders.WordPiece(), ["the", "a", "cat", "##s", ".", ",", "é", "##é"]),
    "none": word_codec(None, WORDS),
}


def pieces(codec, context, token_ids, skip=False):
    detokenizer = Detokenizer(codec, context, skip)
    return [*map(detokenizer.push, token_ids), detokenizer.flush()]


def joined_at(codec, token_ids, cut, skip):
    """The context's complete characters, then the output's text."""
    context, output = token_ids[:cut], token_ids[cut:]
    return "".join(pieces(codec, [], context, skip)[:-1] + pieces(codec, context, output, skip))


# Special tokens, single bytes (mostly not UTF-8), words, and an id that the tokenizer lacks.
smol_ids = st.lists(st.integers(0, 260) | st.integers(0, 49151) | st.sampled_from([*EMOJI, 49200]))


@given(smol_ids, st.integers(0, 12), st.booleans())
def test_byte_level_pieces_join_to_the_whole_decoding(smol_codec, token_ids, cut, skip):
    assert joined_at(smol_codec, token_ids, cut, skip) == smol_codec.decode(token_ids, skip)


def byte_tokens(char):
    return [2 + len(WORDS) + byte for byte in char.encode()]


@given(
    st.lists(st.integers(0, 9).map(lambda i: [i]) | st.sampled_from("€🙂\n ß").map(byte_tokens)),
    st.integers(0, 12),
    st.booleans(),
)
def test_sentencepiece_prompt_and_output_join_to_the_whole_decoding(groups, cut, skip):
    token_ids = [token_id for group in groups for token_id in group]
    assert joined_at(SENTENCEPIECE, token_ids, cut, skip) == SENTENCEPIECE.decode(token_ids, skip)


def test_sentencepiece_gives_one_replacement_for_each_stray_byte():
    token_ids = [3, *byte_tokens("€")[:2], 4]
    assert "".join(pieces(SENTENCEPIECE, [], token_ids)) == SENTENCEPIECE.decode(token_ids)
    assert SENTENCEPIECE.decode(token_ids) == "the\ufffd\ufffd a"


@pytest.mark.parametrize("kind", WORD_CODECS)
@given(token_ids=st.lists(st.integers(0, 9)), cut=st.integers(0, 6), skip=st.booleans())
def test_other_decoders_join_to_the_whole_decoding(kind, token_ids, cut, skip):
    codec = WORD_CODECS[kind]
    assert joined_at(codec, token_ids, cut, skip) == codec.decode(token_ids, skip)


def test_a_euro_sign_is_held_back_until_it_is_whole(smol_codec):
    assert pieces(smol_codec, [], EURO) == ["", "", "€", ""]
    assert pieces(smol_codec, [], EURO[:2]) == ["", "", "\ufffd"]
    assert pieces(smol_codec, [504, *EURO[:2]], EURO[2:]) == ["€", ""]


def test_each_token_of_an_emoji_has_its_own_byte(smol_codec):
    own = [smol_codec.token_bytes(token_id) for token_id in EMOJI]
    assert [len(part) for part in own] == [1, 1, 1, 1]
    assert b"".join(own).decode() == smol_codec.decode(EMOJI)


letters = st.text("abc", min_size=1, max_size=4)


@given(st.lists(letters), st.lists(letters, min_size=1, max_size=3), st.booleans())
def test_the_earliest_stop_wins_and_only_a_possible_stop_is_held_back(tokens, stops, include):
    finder, text, released = StopFinder(stops, include), "", ""
    for token in tokens:
        text += token
        released += finder.feed(token)
        if found := [(text.find(stop), len(stop), stop) for stop in stops if stop in text]:
            start, length, stop = min(found)
            assert (finder.found, released) == (stop, text[: start + include * length])
            return
        starts = [i for i in range(len(text) + 1) if any(s.startswith(text[i:]) for s in stops)]
        assert (finder.found, released) == (None, text if include else text[: starts[0]])
    assert released + finder.flush() == text


def run_choice(codec, groups, finish_reason="length", **options):
    """The deltas of a choice that gets these groups of tokens, one group an update."""
    choice = CompletionBuilder(0, SamplingParams(**options), [504], codec, (2,), (1, 1))
    deltas = []
    for index, group in enumerate(groups):
        choice.extend(Update(0, group, 0, finish_reason if index == len(groups) - 1 else None))
        deltas.append(choice.take(delta=True))
        if choice.finish_reason:
            break
    token_ids = [token_id for delta in deltas for token_id in delta.token_ids]
    text = "".join(delta.text for delta in deltas)
    return text, token_ids, deltas[-1].finish_reason, deltas[-1].stop_reason


@given(
    st.lists(st.lists(st.sampled_from([1, 81, 82, 369, *EURO]), min_size=1), min_size=1),
    st.lists(st.sampled_from(["ab", "ba", "€", "a<|im", "start|>b", "aab"]), max_size=3),
    st.integers(0, 4),
)
def test_the_result_does_not_depend_on_how_tokens_are_grouped(smol_codec, groups, stop, least):
    singles = [[token_id] for group in groups for token_id in group]
    options = {"stop": stop, "min_tokens": least}
    assert run_choice(smol_codec, groups, **options) == run_choice(smol_codec, singles, **options)


@pytest.mark.parametrize(
    ("text", "options", "expected"),
    [
        ("a<|im_start|>b", {"stop": "<|im_start|>"}, ("a", 2, "stop", "<|im_start|>")),
        ("b a<|im_start|>b", {"stop": "a<|im_start|>b"}, ("b ", 4, "stop", "a<|im_start|>b")),
        ("b a<|im_start|>b c", {"stop": "ab"}, ("b ", 4, "stop", "ab")),
        (
            "a<|im_start|>b",
            {"stop": "|>", "skip_special_tokens": False},
            ("a<|im_start", 2, "stop", "|>"),
        ),
        ("one. two. three.", {"stop": ".", "min_tokens": 2}, ("one. two", 4, "stop", ".")),
        ("one two", {"stop": ["wo", " t"]}, ("one", 2, "stop", " t")),
        (
            "one two x",
            {"stop": "tw", "include_stop_str_in_output": True},
            ("one tw", 2, "stop", "tw"),
        ),
        ("one two", {"stop": "two!"}, ("one two", 2, "length", None)),
    ],
)
def test_stop_strings(smol_codec, text, options, expected):
    token_ids = smol_codec.encode(text, add_special_tokens=False).ids
    text, kept, *ending = run_choice(smol_codec, [token_ids], **options)
    assert (text, len(kept), *ending) == expected


def test_a_stop_token_is_in_the_ids_and_in_the_text_only_if_asked(smol_codec):
    options = {"finish_reason": "stop", "stop_token_ids": [82]}
    assert run_choice(smol_codec, [[81, 82]], **options) == ("a", [81, 82], "stop", 82)
    assert run_choice(smol_codec, [[81, 82]], include_stop_str_in_output=True, **options)[0] == "ab"
    assert run_choice(smol_codec, [[81, 2]], **options) == ("a", [81, 2], "stop", None)
