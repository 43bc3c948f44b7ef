"""The path from a prompt to ids gives what the model's files say."""

import json
import shutil
from base64 import b64encode
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, models
from transformers import AutoTokenizer, LlamaTokenizer

from samebit import ChatPrompt, Limits, PoolingParams, RequestError, SamplingParams
from samebit.frontend.api.prompts import PairPrompt
from samebit.frontend.inputs.tokenize import PromptTokenizer, Tokenization
from samebit.frontend.model.fingerprint import digest_tokenizer
from samebit.frontend.model.hub import find_folder
from samebit.frontend.model.load_tokenizer import load_tokenizer
from samebit.frontend.model.tokenizer import Codec
from samebit.frontend.results.detokenizer import Detokenizer
from samebit.workers.protocol import ModelInfo
from tests.checkpoints import BOS, DISTILGPT2, MARCO, MINILM, NER, SMOL, SST2, XLMR, edited
from tests.engines import start

TEXTS = [
    "Hello, world!",
    "  two  spaces\n\ttabs ",
    "naïve 東京 €5 🙂",
    "<|im_end|>[SEP]</s>",
    "12345",
    "Total:\n\n1. tea \r\n 2\u00a0\ufeff\u200bｘ cafe\u0301 <mask> [MASK]<|endoftext|>",
    " ",
    "",
]
RARER = [MARCO, XLMR, "FacebookAI/roberta-base", "sentence-transformers/all-mpnet-base-v2"]
HELLO = [{"role": "user", "content": "Hello"}]


def reader_for(folder, is_encoder=False, **limits):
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
    return PromptTokenizer(Codec(load_tokenizer(Path(folder))), model, Limits(**limits), None)


@pytest.fixture(scope="module")
def reader(tiny):
    return reader_for(tiny())


@pytest.fixture(scope="module")
def marco():
    folder = find_folder(MARCO)[0]
    return reader_for(folder, is_encoder=True), AutoTokenizer.from_pretrained(folder)


def render(reader, messages, **options):
    return reader.read(ChatPrompt(messages, **options), Tokenization()).text


def file_ids(folder, *texts):
    oracle = Tokenizer.from_file(str(Path(folder, "tokenizer.json")))
    oracle.no_padding()
    oracle.no_truncation()
    return oracle.encode(*texts).ids


@pytest.mark.parametrize(
    "name",
    [SMOL, DISTILGPT2, MINILM, *(pytest.param(name, marks=pytest.mark.slow) for name in RARER)],
)
def test_tokenizer_json_decides_the_ids_and_the_class_still_names_the_tokens(name):
    folder = find_folder(name)[0]
    reader, auto = reader_for(folder), AutoTokenizer.from_pretrained(folder)
    lent = reader.codec("prompt").lend()
    for text in [*TEXTS, " ".join(TEXTS) * 200]:
        assert reader.encode(text) == lent(text).input_ids == file_ids(folder, text)
    assert lent.special_tokens_map == auto.special_tokens_map
    assert lent("a", "b") == auto("a", "b")


def test_smol_reads_a_list_as_it_was_trained_to(smol):
    text, ids = "Total:\n\n1. tea", [17647, 42, 1116, 33, 30, 7188]
    [output] = smol.generate(text, SamplingParams(max_tokens=0), use_tqdm=False)
    assert output.prompt_token_ids == smol.get_tokenizer().encode(text) == ids


@pytest.mark.parametrize("name", [SST2, NER])
def test_without_tokenizer_json_the_ids_are_those_of_auto_tokenizer(name):
    folder = find_folder(name)[0]
    assert not (folder / "tokenizer.json").exists()
    reader, oracle = reader_for(folder), AutoTokenizer.from_pretrained(folder)
    for text in TEXTS:
        assert reader.encode(text) == oracle(text).input_ids


@pytest.mark.parametrize("declared", ["GPT2Tokenizer", "Qwen2TokenizerFast", "BertTokenizer", "No"])
def test_no_declared_class_changes_an_id(tiny, tmp_path, declared):
    folder = edited(tiny(), tmp_path / "copy", "tokenizer_config.json", tokenizer_class=declared)
    reader = reader_for(folder)
    for text in [*TEXTS, "cafe\u0301 <|endoftext|> [CLS]"]:
        assert reader.encode(text) == file_ids(folder, text)


def test_bpe_dropout_is_for_training_only(tiny, tmp_path, reader):
    model = json.loads(Path(tiny(), "tokenizer.json").read_text())["model"] | {"dropout": 0.5}
    folder = edited(tiny(), tmp_path / "copy", "tokenizer.json", model=model)
    assert reader_for(folder).encode("the rain in the north") == reader.encode(
        "the rain in the north"
    )


def test_a_setting_that_tokenizer_json_contradicts_is_reported(tiny, tmp_path, caplog):
    changes = dict(add_bos_token=True, add_eos_token=True)
    reader_for(edited(tiny(), tmp_path / "copy", "tokenizer_config.json", **changes))
    assert "sets add_eos_token" in caplog.text and "add_bos_token" not in caplog.text


def test_a_pipeline_that_asks_for_lower_case_gets_it(tiny, tmp_path, reader):
    folder = shutil.copytree(tiny(), tmp_path / "copy")
    (folder / "modules.json").write_text("[]")
    (folder / "sentence_bert_config.json").write_text('{"do_lower_case": true}')
    assert reader_for(folder).encode("The SEA") == reader.encode("the sea")


def test_a_folder_with_only_tekken_json_gets_its_ids_after_a_bos(tiny, tmp_path):
    folder = shutil.copytree(tiny(), tmp_path / "copy", ignore=shutil.ignore_patterns("tok*"))
    pieces = [bytes([byte]) for byte in range(256)] + [b"se", b"sea", b" sea"]
    tekken = {
        "config": dict(
            pattern=r" ?\p{L}+|.", default_vocab_size=269, default_num_special_tokens=10
        ),
        "vocab": [dict(rank=i, token_bytes=b64encode(p).decode()) for i, p in enumerate(pieces)],
        "special_tokens": [
            dict(rank=i, token_str=text) for i, text in enumerate(["<unk>", "<s>", "</s>"])
        ],
    }
    (folder / "tekken.json").write_text(json.dumps(tekken))
    with start(folder) as llm:
        (output,) = llm.generate("sea sea!", use_tqdm=False)
        assert output.prompt_token_ids == [1, 267, 268, 10 + ord("!")]
        (output,) = llm.chat([{"role": "user", "content": "sea"}], use_tqdm=False)
        assert output.prompt == "<s><|user|>sea</s><|assistant|>"
        assert output.prompt_token_ids.count(1) == output.prompt_token_ids.count(2) == 1


def test_byte_order_marks_in_a_folders_files_change_nothing(tiny, tmp_path, reader):
    folder = shutil.copytree(tiny(), tmp_path / "copy")
    for path in [*folder.glob("*.json"), folder / "chat_template.jinja"]:
        path.write_text(path.read_text(), encoding="utf-8-sig")
    marked = reader_for(folder)
    assert marked.codec("prompt").digest == reader.codec("prompt").digest
    assert render(marked, HELLO) == render(reader, HELLO)


def test_the_tokenizers_truncation_side_is_followed_and_is_in_the_fingerprint(tiny, tmp_path):
    left = edited(tiny("bert"), tmp_path / "copy", "tokenizer_config.json", truncation_side="left")
    text, fingerprints = "the rain in spain stays mainly in the plain", set()
    for folder in (tiny("bert"), left):
        with start(folder) as llm:
            [output] = llm.embed(text, PoolingParams(truncate_prompt_tokens=6), use_tqdm=False)
            options = dict(truncation=True, max_length=6)
            assert (
                llm.embed(text, None, False, tokenization_kwargs=options)[0].outputs
                == output.outputs
            )
        oracle = AutoTokenizer.from_pretrained(folder)
        assert output.prompt_token_ids == oracle(text, truncation=True, max_length=6).input_ids
        fingerprints.add(output.fingerprint)
    assert len(fingerprints) == 2


@pytest.fixture
def chars_read(monkeypatch):
    counts, encode = [], Codec.encode

    def counting(self, *texts, **options):
        counts.extend(map(len, texts))
        return encode(self, *texts, **options)

    monkeypatch.setattr(Codec, "encode", counting)
    return counts


@pytest.mark.parametrize("unit", ["a", "the sea ", "🙂"])
def test_a_huge_text_is_refused_or_cut_without_being_tokenized_whole(llm, chars_read, unit):
    text, params = unit * (2**22 // len(unit)), SamplingParams(max_tokens=0)
    with pytest.raises(RequestError, match="over 1,024 tokens but max_model_len is 1,024"):
        llm.generate(text, params)
    with pytest.raises(RequestError, match="max_model_len"):
        llm.loglikelihood([(text[1:], "a")])
    [output] = llm.generate(text, params, False, tokenization_kwargs={"truncate_prompt_tokens": 9})
    assert len(output.prompt_token_ids) == 9
    assert sum(chars_read) < 100_000


def test_a_huge_list_of_ids_is_refused_or_cut_without_being_read_whole(llm):
    ids, params = {"prompt_token_ids": [None] * 2000 + [5, 6]}, SamplingParams(max_tokens=0)
    with pytest.raises(RequestError, match="2,002 tokens but max_model_len"):
        llm.generate(ids, params)
    [output] = llm.generate(ids, params, False, tokenization_kwargs={"truncate_prompt_tokens": 2})
    assert output.prompt_token_ids == [5, 6]


@pytest.mark.parametrize("side", ["left", "right"])
def test_a_huge_text_is_cut_to_the_tokens_that_the_whole_has(marco, side):
    reader, oracle = marco
    oracle.truncation_side = side
    for text in (" ".join(map(str, range(12_000))), "first" + " " * 50_000 + "x" * 9999 + " last"):
        ours = reader.read(text, Tokenization(None, 500, side), reserve=0)
        assert ours.token_ids == oracle(text, truncation=True, max_length=500).input_ids


def test_listing_the_ids_of_a_text_has_a_limit_too(tiny, monkeypatch):
    monkeypatch.setattr("samebit.frontend.inputs.tokenize._MAX_TOKENS_TO_LIST", 0)
    reader = reader_for(tiny(), max_prompt_chars=100_000)
    assert len(reader.encode("x" * 40_000)) == 40_001
    with pytest.raises(RequestError, match="over 50,000 tokens"):
        reader.encode("🙂" * 40_000)


def test_a_long_text_of_few_tokens_is_not_refused(marco):
    text = ("x" * 7000 + " ") * 20
    assert len(marco[0].read(text, Tokenization(), reserve=0).token_ids) == 22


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
    ours = reader.read(PairPrompt(query, document), Tokenization(None, limit, side))
    assert [ours.token_ids] == expected["input_ids"]
    assert [ours.token_type_ids] == expected["token_type_ids"]


def test_a_long_pair_is_cut_like_a_short_one(marco):
    reader, oracle = marco
    oracle.truncation_side = "right"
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
    template += " {{ tools[0].name }} {{ mood }}|{{ messages[1].tool_calls }}"
    options = {"tools": [{"name": "f"}], "chat_template_kwargs": {"mood": "calm"}}
    assert render(reader, messages, chat_template=template, **options).startswith("a\nb 1 f calm|")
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
