"""A GGUF file's keys mean what llama.cpp takes them to mean, or Ollama in its own files."""

import asyncio
import json
import math
from contextlib import closing
from pathlib import Path

import gguf
import numpy as np
import pytest

from samebit import AsyncLLM, Limits, SamplingParams
from samebit.frontend.api.prompts import ChatPrompt
from samebit.frontend.batch.audit import Outcome
from samebit.frontend.batch.input_file import InputFile
from samebit.frontend.exactness.records import from_record
from samebit.workers.loading.gguf.header import read_header
from tests.checkpoints import BOS, CHAT_TEMPLATE, edited
from tests.engines import greedy, one, start
from tests.frontend.batch.batches import Batch
from tests.workers.loading.files import SIZES, logits_of, start_bare, write_gguf, write_raw_gguf

CHAT = [{"role": "user", "content": "Hello"}]
YARN = {"type": "yarn", "factor": 4.0, "original_context_length": 256}
_YARN = dict(rope_type="yarn", rope_theta=1e4, factor=4.0, original_max_position_embeddings=256)
AMPLITUDE = 1 + 0.1 * math.log(4)


@pytest.fixture(scope="module")
def source(tiny):
    return tiny("llama", **SIZES)


@pytest.mark.parametrize(
    ("scaling", "rope"),
    [
        (YARN | {"yarn_attn_factor": 0.878}, _YARN),
        (YARN | {"yarn_attn_factor": AMPLITUDE}, _YARN),
        (YARN | {"attn_factor": 0.5}, dict(_YARN, attention_factor=AMPLITUDE / 2)),
        (YARN | {"beta_fast": 8.0}, dict(_YARN, beta_fast=8.0)),  # as Ollama spells it
        ({"type": "none", "factor": 4.0}, dict(rope_type="default")),
        (None, dict(rope_type="linear", factor=3.0)),
    ],
)
def test_rotary_scaling_is_that_of_the_folder(source, tmp_path, scaling, rope):
    keys = {f"llama.rope.scaling.{key}": value for key, value in (scaling or {}).items()}
    path = write_gguf(source, tmp_path / "a.gguf", "F32", keys or {"llama.rope.scale_linear": 3.0})
    expected = logits_of(edited(source, tmp_path / "folder", rope_parameters=rope))
    np.testing.assert_allclose(logits_of(path), expected, atol=1e-4)


def write_gemma(path, architecture, keys, **more):
    """Six layers of random weights, of which Gemma 3's last has no window."""
    layer = {f"attn_{x}": (32, 32) for x in ("q", "k", "v", "output")}
    layer |= {f"ffn_{x}": (32, 32) for x in ("gate", "up", "down")}
    layer |= {f"{x}_norm": (32,) for x in ("attn", "post_attention", "ffn", "post_ffw")}
    layer |= {f"attn_{x}_norm": (16,) for x in "qk" if architecture == "gemma3"}
    shapes = {"token_embd": (384, 32), "output_norm": (32,)}
    shapes |= {f"blk.{i}.{name}": shape for i in range(6) for name, shape in layer.items()}
    noise = np.random.default_rng(0)
    tensors = {f"{n}.weight": noise.normal(size=s).astype(np.float32) for n, s in shapes.items()}
    sizes = dict(block_count=6, context_length=1024, embedding_length=32, feed_forward_length=32)
    keys = sizes | {"attention.head_count": 2, "attention.layer_norm_rms_epsilon": 1e-6} | keys
    metadata = {f"{architecture}.{key}": value for key, value in keys.items()}
    return write_raw_gguf(path, metadata | {"general.architecture": architecture}, tensors | more)


_LONG = {"attention.sliding_window": 16, "context_length": 131072}


@pytest.mark.parametrize(
    ("architecture", "keys", "tensors", "meaning"),
    [
        (
            "gemma3",
            _LONG | {"context_length": 1024},
            {},
            {"rope.freq_base": 1e4, "rope.freq_base_swa": 1e4},
        ),
        (
            "gemma3",
            {"attention.sliding_window": 16, "rope.global.freq_base": 1e6}
            | {"rope.local.freq_base": 500.0},
            {},
            {"rope.global.freq_base": None, "rope.freq_base": 1e6}
            | {"rope.local.freq_base": None, "rope.freq_base_swa": 500.0},
        ),
        (
            "gemma3",
            _LONG | {"attention.layer_norm_rms_epsilon": None},
            {name: np.ones(4, np.float32) for name in ("v.post_layernorm.bias", "mm.norm.weight")},
            {"attention.layer_norm_rms_epsilon": 1e-6, "rope.freq_base": 1e6}
            | {"rope.scaling.type": "linear", "rope.scaling.factor": 8.0},
        ),
        (
            "gemma2",
            {},
            {},
            {"attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0}
            | {"attention.sliding_window": 4096},
        ),
    ],
    ids=["llama.cpp's defaults", "Ollama's 1B", "Ollama's 4B", "the first Gemma 2"],
)
def test_a_gemma_file_equals_one_that_spells_out_its_meaning(
    tmp_path, architecture, keys, tensors, meaning
):
    terse = write_gemma(tmp_path / "a.gguf", architecture, keys, **tensors)
    explicit = write_gemma(tmp_path / "b.gguf", architecture, keys | meaning)
    with start_bare(terse, max_model_len=64) as a, start_bare(explicit, max_model_len=64) as b:
        assert a.fingerprint == b.fingerprint


def test_fused_queries_keys_and_values_give_the_bits_and_fingerprint_of_separate_ones(
    source, tmp_path
):
    stored = gguf.GGUFReader(write_gguf(source, tmp_path / "floats.gguf")).tensors
    parts = {
        t.name: t.data for t in stored if t.name.split(".")[-2] in ("attn_q", "attn_k", "attn_v")
    }
    fused = {
        f"blk.{i}.attn_qkv.weight": np.concatenate(
            [parts[f"blk.{i}.attn_{x}.weight"] for x in "qkv"]
        )
        for i in range(2)
    }
    joined = write_gguf(source, tmp_path / "a.gguf", "Q8_0", **fused, **dict.fromkeys(parts))
    apart = write_gguf(source, tmp_path / "b.gguf", "Q8_0")
    assert logits_of(joined, tensor_parallel_size=2).tobytes() == logits_of(apart).tobytes()
    with start_bare(joined) as a, start_bare(apart) as b:
        assert a.fingerprint == b.fingerprint


@pytest.mark.parametrize(
    ("adds_bos", "in_template", "count"), [(True, False, 1), (True, True, 1), (False, False, 0)]
)
def test_a_chat_starts_with_one_bos_if_the_file_adds_it(
    source, tmp_path, adds_bos, in_template, count
):
    template = CHAT_TEMPLATE if in_template else CHAT_TEMPLATE.replace("{{ bos_token }}", "")
    keys = {"tokenizer.ggml.add_bos_token": adds_bos, "tokenizer.chat_template": template}
    with start(write_gguf(source, tmp_path / "a.gguf", "Q8_0", keys)) as llm:
        (output,) = llm.chat(CHAT, greedy(2), use_tqdm=False)
        assert output.prompt == "<s>" * count + "<|user|>Hello</s><|assistant|>"
        assert output.prompt_token_ids.count(BOS) == count and all(llm.verify([output]))
        asked = {"add_special_tokens": True}
        again = one(llm, ChatPrompt(CHAT), greedy(2), tokenization_kwargs=asked)
        assert again.prompt_token_ids == output.prompt_token_ids


def test_the_file_s_suppressed_tokens_are_never_generated(source, tmp_path):
    keys = {"tokenizer.ggml.suppress_tokens": [7, 9999]}
    with start(write_gguf(source, tmp_path / "a.gguf", "Q8_0", keys)) as llm:
        params = SamplingParams(max_tokens=3, logit_bias={7: 100, 8: 50})
        assert one(llm, "a", params).outputs[0].token_ids == [8, 8, 8]


def with_last_tokens(source, path, kinds, keys=None):
    """A file whose last tokens are the keys of `kinds`, and have those types."""
    metadata, count = read_header(Path(write_gguf(source, path))).metadata, len(kinds)
    names = (f"tokenizer.ggml.{name}" for name in ("tokens", "token_type", "merges"))
    ends = (kinds, kinds.values(), ())
    lists = {name: [*metadata[name][:-count], *end] for name, end in zip(names, ends, strict=True)}
    return write_gguf(source, path, "Q8_0", lists | (keys or {}))


@pytest.mark.parametrize(
    ("keys", "ends"), [({}, [381, 382]), ({"tokenizer.ggml.fim_sep_token_id": 9}, [9, 381])]
)
def test_llama_cpp_s_other_end_tokens_end_an_output(source, tmp_path, keys, ends):
    kinds = {"<|eot|>": 3, "<|file_sep|>": 3, "[PAD]": 1}  # the last is no control token

    def ending(token, **options):
        params = SamplingParams(max_tokens=2, logit_bias={token: 100}, **options)
        [choice] = one(llm, "a", params).outputs
        return len(choice.token_ids), choice.finish_reason, choice.stop_reason

    with start(with_last_tokens(source, tmp_path / "a.gguf", kinds, keys)) as llm:
        assert [i for i in (9, 381, 382, 383) if ending(i) == (1, "stop", None)] == ends
        assert ending(381, ignore_eos=True) == ending(381, extra_eos_token_ids=[])
        assert ending(381, ignore_eos=True) == (2, "length", None)
        assert llm.eos_token_ids == (2,)  # as in released fingerprints


def test_older_results_that_knew_no_other_end_token_verify(source, tmp_path):
    def line(name, token):
        body = dict(prompt="a", max_tokens=2, logit_bias={token: 100}, extra_eos_token_ids=[])
        return json.dumps(dict(custom_id=name, url="/v1/completions", body=body))

    model = with_last_tokens(source, tmp_path / "a.gguf", {"<|file_sep|>": 3})
    with start(model, face=AsyncLLM) as engine:
        batch = Batch(engine, tmp_path)
        results = batch.run([line("untouched", 9), line("went on", 383)])
        batch.input.write_text(batch.input.read_text().replace(', "extra_eos_token_ids": []', ""))
        with closing(InputFile(batch.input, Limits())) as requests:
            digests = {entry.custom_id: entry.digest for entry in requests.missing()}
        for result in results:
            result["samebit"] |= {
                "release": "0.1.0",
                "request_sha256": digests[result["custom_id"]],
            }
            del result["samebit"]["records"][0]["sampling_params"]["extra_eos_token_ids"]
        batch.output.write_text("".join(json.dumps(result) + "\n" for result in results))
        outcomes = {name: finding.outcome for name, finding in batch.findings().items()}
        assert outcomes == {"untouched": Outcome.VERIFIED, "went on": Outcome.OTHER_RELEASE}
        records = [from_record(result["samebit"]["records"][0]) for result in results]
        assert all(asyncio.run(engine.verify(records)))
