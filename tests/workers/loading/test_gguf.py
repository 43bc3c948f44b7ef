"""GGUF files through the engine. test_llama_cpp.py has every family, from llama.cpp's converter."""

import hashlib
import shutil
from pathlib import Path

import gguf
import numpy as np
import pytest
from safetensors.numpy import load_file

from samebit import SamplingParams, StructuredOutputsParams
from samebit.workers.loading.gguf.header import read_header
from samebit.workers.protocol import CheckpointError
from tests.engines import bits, generate, start
from tests.workers.loading.files import (
    SIZES,
    loaded_weights,
    logits_of,
    prompt_logits,
    relative_error,
    start_bare,
    write_gguf,
)

# The "wide" model of test_llama_cpp.py, after llama.cpp's converter and quantizer.
FROM_LLAMA_CPP = Path(__file__).with_name("tiny-Q4_K_M.gguf")
CHAT = [{"role": "user", "content": "Don't  split 1234 naïvely 🙂"}]
SEEDED = SamplingParams(seed=3, max_tokens=6, logprobs=2, ignore_eos=True)


@pytest.fixture(scope="module")
def source(tiny):
    return tiny("llama", **SIZES)


def mixed(name):
    """Queries, keys and values differ, and so do the gate and what it multiplies."""
    kinds = dict(attn_q="Q5_0", attn_k="Q8_0", attn_v="F16", ffn_gate="Q5_1", token_embd="Q8_0")
    return kinds.get(name.split(".")[-2], "Q4_1" if "blk.0" in name else "Q8_0")


def test_a_float_file_gives_the_bits_and_the_chat_of_its_folder(source, tmp_path):
    with start(source) as folder, start(write_gguf(source, tmp_path / "a.gguf")) as file:
        assert prompt_logits(file).tobytes() == prompt_logits(folder).tobytes()
        ours, theirs = (llm.chat(CHAT, SEEDED, use_tqdm=False)[0] for llm in (file, folder))
        assert (ours.prompt_token_ids, ours.outputs) == (theirs.prompt_token_ids, theirs.outputs)
        assert file.tokenizer.encode("a") == folder.tokenizer.encode("a")
        assert file.eos_token_ids == folder.eos_token_ids


def test_mixed_types_keep_their_bits_across_ranks_and_parts(source, tmp_path):
    whole = write_gguf(source, tmp_path / "a.gguf", mixed)
    split = write_gguf(source, tmp_path / "b.gguf", mixed, tensors_per_part=8)
    assert split.endswith("b-00001-of-00003.gguf")
    with start(whole) as one, start(split, tensor_parallel_size=3, quantization="gguf") as three:
        assert one.model_info.dtype == "float16"
        assert bits(generate(one, "Hello", SEEDED)) == bits(generate(three, "Hello", SEEDED))
        assert relative_error(prompt_logits(one), logits_of(source)) < 0.25
        assert sum(one.stats().weight_bytes) < 1.15 * Path(whole).stat().st_size


def test_a_file_of_llama_cpp_s_has_the_gguf_package_s_weights_and_pinned_bits():
    stored = {tensor.name: tensor for tensor in gguf.GGUFReader(FROM_LLAMA_CPP).tensors}
    assert {tensor.tensor_type.name for tensor in stored.values()} == {"F32", "Q4_K", "Q6_K"}
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, 1)
    weights = loaded_weights(FROM_LLAMA_CPP)
    assert len(weights) == 8
    for name, values in weights.items():
        tensor = stored[names.get_name(f"model.{name}", try_suffixes=[".weight"])]
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            values = values.reshape(-1, 2, 32, 256).swapaxes(1, 2).reshape(-1, 256)
        np.testing.assert_array_equal(values, gguf.dequantize(tensor.data, tensor.tensor_type))
    with start(FROM_LLAMA_CPP, skip_tokenizer_init=True) as llm:
        assert llm.fingerprint == "5e931201d7a849e4"
        assert hashlib.sha256(prompt_logits(llm).tobytes()).hexdigest()[:16] == "b6b430d566ce63e8"


def test_norms_keep_float32_whatever_the_dtype(source, tmp_path):
    norm = load_file(Path(source, "model.safetensors"))["model.norm.weight"].astype(np.float16)
    norms = [norm.astype(np.float32), norm.astype(np.float32) * np.float32(1 + 2**-13)]
    assert np.array_equal(*np.float16(norms))
    files = [
        write_gguf(source, tmp_path / f"{i}.gguf", "F16", **{"output_norm.weight": norm})
        for i, norm in enumerate(norms)
    ]
    assert not np.array_equal(*map(logits_of, files))


def test_a_float32_matrix_in_a_quantized_file_is_not_rounded(source, tmp_path):
    head = load_file(Path(source, "model.safetensors"))["lm_head.weight"]
    heads = [np.float32(np.float16(head)), np.float32(np.float16(head)) * np.float32(1 + 2**-13)]
    assert np.array_equal(*np.float16(heads))

    def kind(name):
        return "F32" if name == "output.weight" else "Q8_0"

    one, other = (
        logits_of(write_gguf(source, tmp_path / f"{i}.gguf", kind, **{"output.weight": head}))
        for i, head in enumerate(heads)
    )
    assert relative_error(other, one) == pytest.approx(2**-13, rel=0.01)


def test_a_file_is_found_by_its_type_or_without_a_suffix(source, tmp_path):
    for name in ("m-Q8_0", "m-Q4_0", "mmproj-m-Q4_0", "m-i1-Q8_0"):
        write_gguf(source, tmp_path / f"{name}.gguf", name[-4:])
    for name in ("mtp-m-Q4_0", "m-dflash-Q4_0", "eagle3-m-Q8_0", "dflash-m-Q6_K"):
        (tmp_path / f"{name}.gguf").touch()
    blob = shutil.copy(tmp_path / "m-Q4_0.gguf", tmp_path / "sha256-0123")
    with start(f"{tmp_path}:q4_0") as by_type, start(blob) as by_content:
        assert by_type.fingerprint == by_content.fingerprint
    for name, message in [
        (f"{tmp_path}:Q8_0", "several GGUF files for 'Q8_0'.*: m-Q8_0.gguf, m-i1-Q8_0.gguf$"),
        (f"{tmp_path}:Q6_K", "no GGUF file for 'Q6_K'.*m-Q4_0.gguf"),
        (tmp_path, r"holds GGUF files; choose one"),
        ("absent.gguf", "is not a folder or a GGUF file"),
    ]:
        with pytest.raises(CheckpointError, match=message):
            start(name)


def test_a_missing_or_misplaced_part_is_named(source, tmp_path):
    first = write_gguf(source, tmp_path / "m.gguf", tensors_per_part=8)
    second, third = (Path(first.replace("00001-", f"0000{n}-")) for n in (2, 3))
    with pytest.raises(CheckpointError, match="is part 2 of 3; give the first"):
        start(second)
    with pytest.raises(CheckpointError, match="name must end in -00001-of-00003"):
        start(shutil.copy(first, tmp_path / "renamed.gguf"))
    third.unlink()
    with pytest.raises(CheckpointError, match=r"m-00003-of-00003\.gguf is missing"):
        start(first)
    shutil.copy(second, third)
    with pytest.raises(CheckpointError, match=r"m-00003-of-00003\.gguf is not part 3"):
        start(first)


@pytest.mark.parametrize(
    ("keys", "tensors", "message"),
    [
        ({"general.architecture": "mamba"}, {}, "architecture 'mamba'.*these are: .*llama"),
        ({"general.type": "adapter"}, {}, "is not a model"),
        ({"llama.expert_count": 8}, {}, "llama.expert_count is 8, which does not fit its"),
        ({"llama.rope.scaling.attn_factor": 1.2}, {}, "attn_factor without YaRN"),
        (
            {"llama.rope.scaling.factor": 2.0},
            {"rope_freqs.weight": np.ones(16, np.float32)},
            "rope.scaling.factor beside a tensor",
        ),
        ({"llama.attention.causal": False}, {}, "attention.causal=False"),
        ({"llama.rope.scaling.type": "new"}, {}, "llama.rope.scaling.type"),
        ({"llama.attention.head_count_kv": [1, 2]}, {}, "head_count_kv that differs"),
        ({"llama.embedding_length": None}, {}, "embedding_length"),
        ({"llama.block_count": 2**30}, {}, "lacks the tensors of 1073741824 layers"),
        ({"llama.feed_forward_length": 2**30}, {}, "feed_forward_length is 1,073,741,824"),
        ({}, {"blk.1.ffn_up.weight": None}, "lacks layers.1.mlp.up_proj.weight"),
        ({}, {"blk.0.extra.weight": np.ones(4, np.float32)}, "no place for blk.0.extra.weight"),
        ({}, {"blk.0.attn_k.weight": np.ones((8, 128), np.float32)}, r"attn_k.* shape \[8, 128\]"),
    ],
)
def test_what_is_not_followed_is_refused_by_name(source, tmp_path, keys, tensors, message):
    with pytest.raises(CheckpointError, match=message):
        start(write_gguf(source, tmp_path / "a.gguf", "F32", keys, **tensors))


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"tokenizer.ggml.pre": "novel"}, "pre-tokenizer 'novel' is not one of"),
        ({"tokenizer.ggml.pre": None}, "pre-tokenizer None is not one of"),
        ({"tokenizer.ggml.model": "rwkv"}, "kind 'rwkv'"),
    ],
)
def test_an_unknown_tokenizer_is_refused_unless_another_is_named(source, tmp_path, keys, message):
    path = write_gguf(source, tmp_path / "a.gguf", "Q8_0", keys)
    with pytest.raises(CheckpointError, match=f"{message}.*tokenizer="):
        start(path)
    with start(path, tokenizer=source) as llm:
        assert generate(llm, "Hello", SEEDED)[0].prompt_token_ids == llm.tokenizer.encode("Hello")


def test_sampling_defaults_end_tokens_and_named_templates_come_from_the_file(source, tmp_path):
    keys = {
        "general.sampling.temp": 0.7,
        "general.sampling.top_k": 20,
        "tokenizer.ggml.eot_token_id": 1,
        "tokenizer.chat_template.tool_use": "{{ tools[0].function.name }}{{ messages[0].content }}",
    }
    with start(write_gguf(source, tmp_path / "a.gguf", "Q8_0", keys)) as llm:
        assert llm.sampling_defaults == {"temperature": 0.7, "top_k": 20}
        assert llm.eos_token_ids == (1, 2)
        tools = [{"type": "function", "function": {"name": "f"}}]
        assert llm.chat(CHAT, SEEDED, tools=tools, use_tqdm=False)[0].prompt.startswith("<s>f")
        assert "<|user|>" in llm.chat(CHAT, SEEDED, use_tqdm=False)[0].prompt


@pytest.mark.parametrize(
    ("last", "ends"), [("<|call|>", (2, 382, 383)), ("<|assistant|>", (2, 381, 382))]
)
def test_the_end_of_a_harmony_message_does_not_end_the_reply(source, tmp_path, last, ends):
    metadata = read_header(Path(write_gguf(source, tmp_path / "a.gguf", "Q8_0"))).metadata
    keys = {key: metadata[key][:-3] for key in ("tokenizer.ggml.tokens", "tokenizer.ggml.merges")}
    keys["tokenizer.ggml.tokens"] += ["<|end|>", "<|return|>", last]
    with start(write_gguf(source, tmp_path / "b.gguf", "Q8_0", keys)) as llm:
        assert llm.eos_token_ids == ends


def test_a_sentencepiece_vocabulary_joins_by_score_and_falls_back_to_bytes(source, tmp_path):
    pieces = {"▁": -9.0, "a": -9.0, "b": -9.0, "c": -9.0, "ab": -2.0, "bc": -1.0, "▁a": -3.0}
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *pieces]
    keys = {
        "tokenizer.ggml.model": "llama",
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.scores": [0.0] * 259 + list(pieces.values()),
        "tokenizer.ggml.token_type": [2, 3, 3] + [6] * 256 + [1] * len(pieces),
        "tokenizer.ggml.bos_token_id": 1,
    }
    with start(write_gguf(source, tmp_path / "a.gguf", "Q8_0", keys)) as llm:
        ids = generate(llm, "abc abé</s>a", SEEDED)[0].prompt_token_ids
        expected = ["<s>", "▁a", "bc", "▁", "ab", "<0xC3>", "<0xA9>", "</s>", "▁a"]
        assert [tokens[i] for i in ids] == expected
        assert llm.tokenizer.decode(ids[1:-2]) == "abc abé"
        choice = SamplingParams(structured_outputs=StructuredOutputsParams(choice=["c abé"]))
        assert generate(llm, "a", choice)[0].outputs[0].text == "c abé"
    keys["tokenizer.ggml.metaspace.prepend_scheme"] = "first"
    with start(write_gguf(source, tmp_path / "b.gguf", "Q8_0", keys)) as llm:
        for output in generate(llm, ["a</s>a a", " a</s>a a"], SEEDED):
            assert [tokens[i] for i in output.prompt_token_ids] == ["<s>", "▁a", "</s>", "a", "▁a"]


@pytest.mark.parametrize("ranks", [1, 2])
def test_an_mlp_product_beyond_float16_is_carried_in_float32(source, tmp_path, ranks):
    """The first layer's product reaches over 150,000, as in Gemma 3."""
    stored = load_file(Path(source, "model.safetensors"))
    up, down = (stored[f"model.layers.0.mlp.{name}_proj.weight"] for name in ("up", "down"))
    scaled = {"blk.0.ffn_up.weight": up * 2**13, "blk.0.ffn_down.weight": down / 2**4}
    path = write_gguf(source, tmp_path / "a.gguf", "Q8_0", **scaled)
    with start_bare(path, tensor_parallel_size=ranks, enable_lora=ranks > 1) as llm:
        assert llm.model_info.dtype == "float16"
        assert relative_error(prompt_logits(llm), logits_of(path, dtype="float32")) < 0.05
