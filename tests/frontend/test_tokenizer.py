"""The path from a prompt to ids gives what transformers gives."""

import json
import shutil
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, models
from transformers import AutoTokenizer, LlamaTokenizer

from samebit import ChatPrompt, Limits, RequestError
from samebit.frontend.api.prompts import PairPrompt
from samebit.frontend.inputs.tokenize import PromptTokenizer, Tokenization
from samebit.frontend.model.fingerprint import digest_tokenizer
from samebit.frontend.model.hub import find_folder
from samebit.frontend.model.tokenizer import PLAIN_CHOICES, Codec, load_tokenizer
from samebit.frontend.results.detokenizer import Detokenizer
from samebit.workers.protocol import ModelInfo
from tests.checkpoints import BOS, DISTILGPT2, MARCO, MINILM, NER, SMOL, SST2, XLMR, edited

TEXTS = [
    "Hello, world!",
    "  two  spaces\n\ttabs ",
    "naïve 東京 €5 🙂",
    "<|im_end|>[SEP]</s>",
    "12345",
]
HELLO = [{"role": "user", "content": "Hello"}]


def reader_for(folder, is_encoder=False):
    model = ModelInfo(
        architecture="Any",
        dtype="float32",
        vocab_size=10**6,
        hidden_size=1,
        max_model_len=512,
        is_encoder=is_encoder,
        tasks=(),
        num_token_types=2 * is_encoder,
    )
    return PromptTokenizer(Codec(load_tokenizer(Path(folder))), model, Limits())


@pytest.fixture(scope="module")
def reader(tiny):
    return reader_for(tiny())


@pytest.fixture(scope="module")
def marco():
    folder = find_folder(MARCO)[0]
    return reader_for(folder, is_encoder=True), AutoTokenizer.from_pretrained(folder)


def render(reader, messages, **options):
    return reader.read(ChatPrompt(messages, **options), Tokenization()).text


@pytest.mark.parametrize(
    "name", [SMOL, DISTILGPT2, SST2, MINILM, MARCO, NER, pytest.param(XLMR, marks=pytest.mark.slow)]
)
def test_ids_equal_those_of_auto_tokenizer(name):
    folder = find_folder(name)[0]
    reader, oracle = reader_for(folder), AutoTokenizer.from_pretrained(folder)
    for text in [*TEXTS, " ".join(TEXTS) * 200]:
        assert reader.encode(text) == oracle(text)["input_ids"]


@pytest.mark.parametrize(("model_type", "declared"), PLAIN_CHOICES)
def test_each_shortcut_is_the_class_that_auto_tokenizer_picks(
    monkeypatch, tmp_path, model_type, declared
):
    from transformers import TokenizersBackend

    monkeypatch.setattr(TokenizersBackend, "from_pretrained", classmethod(lambda cls, *a, **k: cls))
    declared = "PreTrainedTokenizerFast" if declared == "PreTrainedTokenizer" else declared
    (tmp_path / "tokenizer.json").write_text("{}")
    (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type}))
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": declared}))
    assert load_tokenizer(tmp_path) is AutoTokenizer.from_pretrained(tmp_path)


def test_a_byte_level_tokenizer_that_calls_itself_llamas_keeps_its_spaces(tiny, tmp_path, reader):
    name, text = "tokenizer_config.json", "the rain  in spain"
    folder = edited(tiny(), tmp_path / "copy", name, tokenizer_class="LlamaTokenizerFast")
    ours = reader_for(folder)
    assert ours.encode(text) == reader.encode(text)
    assert ours.codec("prompt").decode(ours.encode(text), skip_special_tokens=True) == text


def test_a_sentencepiece_llama_reads_and_writes_as_transformers_does(tmp_path):
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *"▁ab", "▁a"]
    vocab = {token: index for index, token in enumerate(tokens)}
    LlamaTokenizer(vocab, [("▁", "a")], add_bos_token=True).save_pretrained(tmp_path)
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama"}))
    ours, oracle = reader_for(tmp_path), AutoTokenizer.from_pretrained(tmp_path)
    ids = ours.encode("ab  a €</s> a")
    assert ids == oracle("ab  a €</s> a").input_ids
    detokenizer = Detokenizer(ours.codec("prompt"), skip_special_tokens=True)
    assert "".join(map(detokenizer.push, ids)) == oracle.decode(ids, skip_special_tokens=True)


def test_the_digest_follows_the_content_and_not_the_path(tiny, tmp_path):
    def digest(folder):
        return Codec(load_tokenizer(Path(folder))).digest

    copy = shutil.copytree(tiny(), tmp_path / "copy")
    assert digest(copy) == digest(tiny()) != digest(tiny("bert"))


def digest_after(folder, edit):
    settings = json.loads(Path(folder, "tokenizer.json").read_text())
    edit(settings)
    return digest_tokenizer(Tokenizer.from_str(json.dumps(settings)))


def test_the_digest_ignores_how_a_library_spells_a_tokenizer(tiny):
    def respell(settings):
        model = settings["model"]
        model["merges"] = [" ".join(pair) for pair in model["merges"]]
        model["continuing_subword_prefix"] = ""
        settings["normalizer"] = {"type": "Sequence", "normalizers": []}
        steps = [settings["pre_tokenizer"] | {"trim_offsets": False}]
        settings["pre_tokenizer"] = {"type": "Sequence", "pretokenizers": steps}

    assert digest_after(tiny(), respell) == digest_after(tiny(), lambda settings: None)


def test_the_digest_follows_every_part_that_changes_ids_or_text(tiny):
    edits = [
        lambda s: None,
        lambda s: s["model"]["vocab"].update(zz=384),
        lambda s: s["model"]["merges"].pop(),
        lambda s: s["added_tokens"][1].update(special=False),
        lambda s: s["added_tokens"][2].update(rstrip=True),
        lambda s: s.update(normalizer={"type": "Lowercase"}),
        lambda s: s.update(normalizer={"type": "NFC"}),
        lambda s: s.update(normalizer={"type": "NFKC"}),
        lambda s: s["pre_tokenizer"].update(add_prefix_space=True),
        lambda s: s.update(post_processor=None),
        lambda s: s.update(decoder=None),
    ]
    assert len({digest_after(tiny(), edit) for edit in edits}) == len(edits)


def test_the_digest_follows_unigram_scores_but_not_their_last_bits():
    def digest(score):
        return digest_tokenizer(Tokenizer(models.Unigram([("a", -1.0), ("zz", score)], 0)))

    assert digest(-2.5) == digest(-2.5 + 1e-15) != digest(-2.6)


@given(
    st.integers(0, 40), st.integers(1, 40), st.integers(5, 50), st.sampled_from(["left", "right"])
)
def test_a_cut_pair_keeps_the_segment_ids_of_its_tokens(marco, first, second, limit, side):
    reader, oracle = marco
    query, document = (
        " ".join(map(str, range(at, at + n))) for at, n in ((0, first), (50, second))
    )
    oracle.truncation_side = side
    expected = oracle([query], [document], truncation=True, max_length=limit)
    ours = reader.read(PairPrompt(query, document), Tokenization(None, limit, side), pooling=True)
    assert [ours.token_ids] == expected["input_ids"]
    assert [ours.token_type_ids] == expected["token_type_ids"]


def test_a_long_pair_is_cut_like_a_short_one(marco):
    reader, oracle = marco
    texts = "a query", "a long document " * 1000
    ours = reader.read(PairPrompt(*texts), Tokenization(None, 32, "right"))
    expected = oracle(*texts, truncation=True, max_length=32)
    assert (ours.token_ids, ours.token_type_ids) == (expected.input_ids, expected.token_type_ids)


def test_a_chat_is_written_as_transformers_writes_it():
    folder = find_folder(SMOL)[0]
    messages = [*HELLO, {"role": "assistant", "content": "Hi {{ 1 + 1 }}"}, *HELLO]
    ours = reader_for(folder).read(ChatPrompt(messages), Tokenization())
    oracle = AutoTokenizer.from_pretrained(folder)
    assert (
        ours.token_ids == oracle.apply_chat_template(messages, add_generation_prompt=True).input_ids
    )
    assert "Hi {{ 1 + 1 }}" in ours.text


def test_there_is_one_bos_on_every_route(reader):
    chat = reader.read(ChatPrompt(HELLO), Tokenization())
    assert chat.text.startswith("<s>")
    assert chat.token_ids.count(BOS) == 1
    assert reader.read(ChatPrompt(HELLO), Tokenization(True)).token_ids == chat.token_ids
    assert reader.encode(chat.text) == chat.token_ids
    assert reader.encode("Hello").count(BOS) == 1
    assert reader.read([BOS, BOS], Tokenization()).token_ids == [BOS, BOS]


def test_messages_in_openai_form_reach_the_template_plain(reader):
    call = {"type": "function", "function": {"name": "f", "arguments": '{"x": 1}'}}
    messages = [
        {"role": "user", "content": [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]},
        {"role": "assistant", "content": None, "tool_calls": [call]},
    ]
    template = "{{ messages[0].content }} {{ messages[1].tool_calls[0].function.arguments.x }}"
    template += " {{ tools[0].name }} {{ mood }}"
    options = {"tools": [{"name": "f"}], "chat_template_kwargs": {"mood": "calm"}}
    assert render(reader, messages, chat_template=template, **options) == "a\nb 1 f calm"
    assert call["function"]["arguments"] == '{"x": 1}'


def test_a_final_message_can_be_continued(reader):
    messages = [*HELLO, {"role": "assistant", "content": "Once"}]
    text = render(reader, messages, continue_final_message=True, add_generation_prompt=False)
    assert text.endswith("<|assistant|>Once")


@pytest.mark.parametrize(
    ("messages", "options", "said"),
    [
        ([], {}, "at least one message"),
        (["Hello"], {}, r"messages\[0\] must be a dict"),
        ([{"role": "user"}], {}, "no content"),
        ([{"role": "user", "content": 3}], {}, "a string or a list"),
        ([{"role": "user", "content": [{"type": "image_url"}]}], {}, "image_url"),
        ([{"role": "user", "content": "\ud800"}], {}, "surrogate"),
        (HELLO, {"continue_final_message": True}, "add_generation_prompt"),
        (HELLO, {"chat_template_kwargs": {"chat_template": "x"}}, "cannot set chat_template"),
        (HELLO, {"chat_template": "{{ raise_exception('no thanks') }}"}, "no thanks"),
        (HELLO, {"chat_template": "{{ messages.__class__.__mro__ }}"}, "unsafe"),
        (HELLO, {"chat_template": "{% if %}"}, "chat template"),
    ],
)
def test_a_bad_chat_is_refused_with_its_cause(reader, messages, options, said):
    with pytest.raises(RequestError, match=said):
        render(reader, messages, **options)


def test_a_model_without_a_template_says_so(marco):
    with pytest.raises(RequestError, match="no chat template"):
        render(marco[0], HELLO)
