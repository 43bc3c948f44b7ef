"""Files from llama.cpp's own converter and quantizer, and its tokenizer as the oracle of ids."""

import json
import random
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from transformers import AutoConfig

from samebit import SamplingParams
from samebit.frontend.api.engine_args import EngineArgs
from samebit.frontend.model import gguf_tokenizer
from samebit.frontend.model.precheck import precheck
from samebit.workers.loading.gguf.header import read_header
from scripts.bench import gguf_files
from tests.checkpoints import DECODERS, SMOL, VOCAB_SIZE, edited, with_tensors
from tests.draft_layers import Oracle, watching_guesses
from tests.engines import bits, generate, sampled, start
from tests.programs import SAMEBIT, run, run_python
from tests.workers.loading.files import PROMPT, logits_of, relative_error
from tests.workers.loading.packing import modelopt_nvfp4, mxfp4_stacks, quantize, unstack_experts
from tests.workers.loading.test_gguf import SEEDED

pytestmark = pytest.mark.slow

# The converter knows tokenizers by a hash, and would refuse that of the tiny checkpoints. It would
# also take every Nemotron for one with experts, once transformers has filled in the defaults.
CONVERT = """
import json, runpy, sys
source, *commands = sys.argv[1:]
sys.path.insert(0, source)
from conversion.base import ModelBase, TextModel
prepare = TextModel.prepare_metadata
def without_vocabulary(self, vocab_only):
    self.set_vocab = self._set_vocab_none
    if not any(key.endswith(".vocab_size") for key in self.gguf_writer.kv_data[0]):
        self.gguf_writer.add_vocab_size(self.hparams["vocab_size"])
    prepare(self, vocab_only)
TextModel.prepare_metadata = without_vocabulary
load = ModelBase.load_hparams
def as_stored(folder, *args, **options):
    stored = json.loads((folder / "config.json").read_text())
    return stored if stored["model_type"] == "nemotron_h" else load(folder, *args, **options)
ModelBase.load_hparams = staticmethod(as_stored)
for folder, file, *flags in map(json.loads, commands):
    sys.argv = ["", folder, "--outtype", "f32", "--outfile", file, *flags]
    runpy.run_path(source + "/convert_hf_to_gguf.py", run_name="__main__")
"""
_LLAMA3 = dict(rope_type="llama3", rope_theta=5e3, factor=8.0, original_max_position_embeddings=64)
_R1_YARN = dict(
    rope_type="yarn", factor=4.0, attn_factor=0.878, original_max_position_embeddings=256
)
_SIX_LAYERS = dict(num_hidden_layers=6, layer_types=["sliding_attention"] * 5 + ["full_attention"])
_DEEPSEEK_YARN = DECODERS["deepseek_v3"]["rope_parameters"] | dict(mscale=0.7)
_MISTRAL4_YARN = _DEEPSEEK_YARN | dict(mscale=1.0, mscale_all_dim=1.0, llama_4_scaling_beta=0.0)
# Changes to each family's tiny config. A file has no room for the settings that they take back.
CASES = {
    "llama": ("llama", dict(attention_bias=True, mlp_bias=True)),
    "llama3": (
        "llama",
        dict(rope_parameters=dict(_LLAMA3, low_freq_factor=1.0, high_freq_factor=4.0)),
    ),
    "mistral": ("mistral", dict(sliding_window=None, head_dim=16)),
    "ministral3": (
        "ministral3",
        dict(
            sliding_window=None,
            rope_parameters=DECODERS["ministral3"]["rope_parameters"] | dict(mscale=1.0),
        ),
    ),
    "qwen2": ("qwen2", dict(tie_word_embeddings=True)),
    "qwen3": ("qwen3", {}),
    "qwen3_yarn": ("qwen3", dict(rope_parameters=_R1_YARN)),
    "gpt2": ("gpt2", dict(n_ctx=1024)),
    "gemma2": ("gemma2", dict(query_pre_attn_scalar=16)),
    "gemma3": ("gemma3_text", dict(_SIX_LAYERS, query_pre_attn_scalar=16)),
    "gemma4": ("gemma4_text", {}),
    "phi3": ("phi3", {}),
    "granite": ("granite", {}),
    "granite4": ("granitemoehybrid", dict(hidden_size=96, num_experts_per_tok=0)),
    "mixtral": ("mixtral", dict(sliding_window=None)),
    "granitemoe": ("granitemoe", {}),
    "granitemoeshared": ("granitemoeshared", {}),
    "gemma4_moe": ("gemma4_moe", {}),
    "qwen3_moe": ("qwen3_moe", dict(norm_topk_prob=True, decoder_sparse_step=1)),
    "qwen3_5": ("qwen3_5_text", {}),
    "qwen3_5_moe": ("qwen3_5_moe_text", dict(linear_num_value_heads=4)),
    "lfm2": ("lfm2", dict(conv_bias=False)),
    "deepseek_v3": ("deepseek_v3", dict(rope_parameters=_DEEPSEEK_YARN, attention_bias=False)),
    "glm4_moe": ("glm4_moe", {}),
    "glm4_moe_lite": (
        "glm4_moe_lite",
        dict(mlp_layer_types=["dense", "sparse"], attention_bias=False, scoring_func="sigmoid"),
    ),
    "mistral4": (
        "mistral4",
        dict(rope_parameters=_MISTRAL4_YARN, attention_bias=False),
    ),
    "qwen2_moe": ("qwen2_moe", dict(mlp_only_layers=[], use_sliding_window=False)),
    "qwen3_next": ("qwen3_next", dict(norm_topk_prob=True, linear_value_head_dim=12)),
    "olmoe": ("olmoe", dict(attention_bias=False, num_key_value_heads=6)),
    "lfm2_moe": ("lfm2_moe", dict(routed_scaling_factor=1.0)),
    "lfm3": ("lfm3", dict(attention_bias=False)),
    "granite_mamba": ("granite_mamba", dict(mamba_proj_bias=False)),
    "granite_mamba_dense": (
        "granite_mamba",
        dict(num_local_experts=0, num_experts_per_tok=0, intermediate_size=56, mamba_n_groups=2)
        | dict(mamba_proj_bias=False),
    ),
    "nemotron_h": ("nemotron_h", dict(hybrid_override_pattern="M*-M", mamba_head_dim=32)),
    "nemotron_h_moe": (
        "nemotron_h",
        dict(hybrid_override_pattern="ME*E", mamba_head_dim=32, mlp_bias=False),
    ),
    "gpt_oss": ("gpt_oss", dict(swiglu_limit=7.0)),
    "cohere": ("cohere", {}),
    "olmo2": ("olmo2", {}),
    "olmo3": ("olmo3", {}),
    "smollm3": ("smollm3", dict(use_sliding_window=False, sliding_window=None)),
}
WIDE = dict(hidden_size=256, intermediate_size=256, num_attention_heads=4, num_hidden_layers=1)
WIDE_DELTA_NET = dict(
    num_hidden_layers=3,
    head_dim=64,
    attention_bias=False,
    linear_num_value_heads=4,
    linear_key_head_dim=64,
    linear_value_head_dim=64,
)
WIDE_CONV = dict(num_hidden_layers=3, conv_bias=False, block_auto_adjust_ff_dim=False)
WIDE_LATENT = dict(
    CASES["deepseek_v3"][1],
    num_key_value_heads=4,
    q_lora_rank=64,
    kv_lora_rank=64,
    qk_nope_head_dim=32,
    qk_rope_head_dim=32,
    v_head_dim=32,
    rms_norm_eps=1e-6,
    scoring_func="sigmoid",
)
# Rows take all experts, so that a rounding error cannot change their choice.
WIDE_EXPERTS = dict(
    first_k_dense_replace=0,
    moe_intermediate_size=64,
    n_routed_experts=3,
    n_group=1,
    topk_group=1,
    num_nextn_predict_layers=0,
)
# llama.cpp rounds YaRN's range outwards even where a file says not to. In a model that does not
# ask for that, its logits are 0.32 from the floats before any quantizing.
_TRUNCATED = DECODERS["gpt_oss"]["rope_parameters"] | dict(truncate=True)
WIDE_GPT_OSS = dict(head_dim=64, num_local_experts=2, swiglu_limit=7.0, rope_parameters=_TRUNCATED)
FILE_TYPES = [
    "Q8_0",
    "Q6_K",
    "Q5_K_M",
    "Q5_0",
    "Q5_1",
    "Q4_K_M",
    "Q4_0",
    "Q4_1",
    "Q3_K_M",
    "Q2_K",
    "IQ4_NL",
    "IQ4_XS",
    *("IQ3_M", "IQ3_XXS", "IQ2_M", "IQ2_XS", "IQ2_XXS", "IQ1_M", "IQ1_S"),
    "BF16",
]


def as_published(folder, copy):
    """transformers now saves other words than published checkpoints and the converter have."""
    config = json.loads(Path(folder, "config.json").read_text())
    match config["model_type"]:
        case "granitemoehybrid":
            words = dict(full_attention="attention", linear_attention="mamba")
            return edited(folder, copy, layer_types=[words[x] for x in config["layer_types"]])
        case "nemotron_h":
            pattern = AutoConfig.from_pretrained(folder).hybrid_override_pattern
            experts = ["num_experts_per_tok", "n_routed_experts", "n_group", "topk_group"]
            without = ["layers_block_type"] + experts * ("E" not in pattern)
            layers = dict(hybrid_override_pattern=pattern, num_hidden_layers=len(pattern))
            return edited(folder, copy, without=without, **layers)
        case "mistral4":
            wrapper = dict(
                architectures=["Mistral3ForConditionalGeneration"], model_type="mistral3"
            )
            text = {key: x for key, x in config.items() if key != "architectures"}
            return edited(folder, copy, without=config, text_config=text, **wrapper)
    return edited(folder, copy)


def convert(commands):
    """Each command is a folder, the file or folder to write to, and flags."""
    encoded = (json.dumps(list(map(str, command))) for command in commands)
    run_python("-c", CONVERT, gguf_files.source(), *encoded)


@pytest.fixture(scope="module")
def converted(tiny, tmp_path_factory):
    """By case: a checkpoint's folder. Its files' names add ".gguf" and "-fused.gguf"."""
    scratch, folders = tmp_path_factory.mktemp("converted"), {}
    cases = CASES | {
        "wide": ("llama", dict(WIDE, tie_word_embeddings=True)),
        "wide_qwen3_5": ("qwen3_5_text", WIDE | WIDE_DELTA_NET),
        "wide_lfm2": ("lfm2", WIDE | WIDE_CONV),
        "wide_deepseek": ("deepseek_v3", WIDE | WIDE_LATENT | WIDE_EXPERTS),
        "wide_glm": ("glm4_moe", WIDE | WIDE_EXPERTS | dict(head_dim=64)),
        "wide_gpt_oss": ("gpt_oss", WIDE | WIDE_GPT_OSS),
    }
    for name, (family, config) in cases.items():
        folder = tiny(family, **config)
        if family.startswith(("qwen3_5", "qwen3_next")):  # the converter requires a draft layer
            folders[name] = Oracle(folder).save(scratch / name)
        else:
            folders[name] = as_published(folder, scratch / name)
    folders["mxfp4"] = mxfp4_stacks(folders["wide_gpt_oss"], scratch / "mxfp4")[0]
    forms = ((".gguf",), ("-fused.gguf", "--fuse-qkv"))
    convert([at, f"{at}{ending}", *flags] for at in folders.values() for ending, *flags in forms)
    return folders


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("length", [None, 1024])  # which picks LongRoPE's factors
def test_a_converted_family_gives_the_logits_of_its_folder(converted, name, length):
    ours = logits_of(f"{converted[name]}.gguf", max_model_len=length)
    np.testing.assert_allclose(ours, logits_of(converted[name], max_model_len=length), atol=1e-4)


# The others have shapes that llama.cpp does not take, or settings that it does not follow though
# the file states them: Phi-3's window, SmolLM3's layers without rotary, and gpt-oss's YaRN.
@pytest.mark.parametrize(
    "name",
    [
        *("llama", "llama3", "mistral", "ministral3", "mixtral", "qwen2", "qwen3", "qwen3_yarn"),
        *("gpt2", "gemma2", "gemma3", "gemma4", "granite", "granitemoe", "lfm2"),
        *("qwen2_moe", "qwen3_next", "olmoe", "lfm2_moe", "lfm3", "glm4_moe_lite", "mistral4"),
        *("granite_mamba", "granite_mamba_dense", "nemotron_h", "nemotron_h_moe"),
    ],
)
def test_a_converted_family_gives_the_logits_of_llama_cpp(converted, name):
    path = f"{converted[name]}.gguf"
    theirs = gguf_files.logits(path, PROMPT["prompt_token_ids"])
    assert relative_error(logits_of(path), theirs) < 0.01  # its cache is float16


@pytest.mark.parametrize("name", CASES)
def test_a_file_with_fused_qkv_gives_the_same_bits(converted, name):
    plain, fused = (logits_of(f"{converted[name]}{end}.gguf") for end in ("", "-fused"))
    assert fused.tobytes() == plain.tobytes()


@pytest.mark.parametrize("file_type", FILE_TYPES)
def test_each_file_type_is_as_close_to_the_floats_as_in_llama_cpp(converted, tmp_path, file_type):
    path, source = tmp_path / "model.gguf", f"{converted['wide']}.gguf"
    if importance := file_type.startswith("IQ") and tmp_path / "importance.npz":
        chunks = [PROMPT["prompt_token_ids"]]
        gguf_files.ask("save_importance", path=source, chunks=chunks, target=importance)
    options = dict(file_type=file_type, importance=importance)
    gguf_files.ask("quantize", source=source, target=path, **options)
    ours, floats = logits_of(path), logits_of(converted["wide"])
    theirs = gguf_files.logits(path, PROMPT["prompt_token_ids"])
    assert ours.shape[1] == VOCAB_SIZE
    assert relative_error(ours, theirs) < 0.1
    assert relative_error(ours, floats) < 1.05 * relative_error(theirs, floats) + 0.01


def test_gpt_oss_in_mxfp4_gives_the_bits_of_its_safetensors(converted):
    ours = logits_of(f"{converted['mxfp4']}.gguf", dtype="float32")
    assert ours.tobytes() == logits_of(converted["mxfp4"], dtype="float32").tobytes()


def test_a_converted_nvfp4_checkpoint_gives_the_logits_of_its_folder(tiny, tmp_path):
    experts, folders = dict(moe_intermediate_size=64, head_dim=64), {}
    for family, sizes in {
        "llama": {},
        "qwen3_moe": CASES["qwen3_moe"][1] | experts,
        "qwen3_5_text": WIDE_DELTA_NET,
        "gemma4_moe": dict(experts, num_hidden_layers=2, global_head_dim=128, num_experts=3),
    }.items():
        source, copy = tiny(family, **WIDE | sizes), tmp_path / family
        if family == "qwen3_5_text":
            source = Oracle(source).save(copy)
        elif family == "gemma4_moe":
            source = with_tensors(source, copy, unstack_experts)
        folders[family] = quantize(source, tmp_path / f"{family}-nvfp4", modelopt_nvfp4())[0]
    convert([folder, f"{folder}.gguf"] for folder in folders.values())
    for family, folder in folders.items():
        ours, theirs = (logits_of(model, dtype="float32") for model in (f"{folder}.gguf", folder))
        assert relative_error(ours, theirs) < 0.002, family


@pytest.mark.parametrize("family", ["qwen3_5", "lfm2", "deepseek", "glm", "gpt_oss"])
def test_a_quantized_family_is_as_close_as_in_llama_cpp(converted, tmp_path, family):
    path, name = tmp_path / "model.gguf", f"wide_{family}"
    gguf_files.ask("quantize", source=f"{converted[name]}.gguf", target=path, file_type="Q8_0")
    ours, floats = logits_of(path), logits_of(converted[name])
    theirs = gguf_files.logits(path, PROMPT["prompt_token_ids"])
    assert relative_error(ours, floats) < 1.05 * relative_error(theirs, floats) + 0.01 < 0.3
    assert logits_of(path, tensor_parallel_size=2).tobytes() == ours.tobytes()


DRAFTING = ("qwen3_5", "qwen3_5_moe", "qwen3_next", "glm4_moe", "glm4_moe_lite")


@pytest.fixture(scope="module")
def drafting(tiny, tmp_path_factory):
    """By case: an oracle, and a folder with "whole.gguf" and "fused.gguf".

    In "apart" there, the model and its draft layer have the names that the converter gives them.
    """
    cases, commands = {}, {"": [], "--no-mtp": [], "--mtp": []}
    for name in (*DRAFTING, "wide"):
        family, config = CASES.get(name, ("qwen3_5_text", WIDE | WIDE_DELTA_NET))
        oracle, root = Oracle(tiny(family, **config)), tmp_path_factory.mktemp(name)
        folder = oracle.save(root / "Tiny3.5-4B-Instruct", num_nextn_predict_layers=1)
        (root / "apart").mkdir()
        commands[""] += [folder, root / "whole.gguf"], [folder, root / "fused.gguf", "--fuse-qkv"]
        for flag in ("--no-mtp", "--mtp"):
            commands[flag].append([folder, root / "apart", flag])
        cases[name] = oracle, root
    for each in commands.values():  # a flag stays set for as long as the process lasts
        convert(each)
    return cases


def drafted(path, config):
    args = dict(speculative_config=config, skip_tokenizer_init=True, max_num_batched_tokens=25)
    with watching_guesses() as guesses, start(path, **args) as llm:
        return bits(generate(llm, [PROMPT], sampled(10, temperature=2.0, logprobs=1))), guesses


@pytest.mark.parametrize("name", DRAFTING)
def test_a_converted_draft_layer_gives_the_logits_of_its_definition(drafting, cheap_drafts, name):
    oracle, root = drafting[name]
    model, layer = sorted((root / "apart").iterdir())
    assert layer.name.startswith("mtp-")
    for path in (root / "whole.gguf", root / "fused.gguf", model):
        outputs, guesses = drafted(path, {"method": "mtp", "num_speculative_tokens": 2})
        oracle.assert_agrees(guesses)
        assert outputs == drafted(path, False)[0]
    oracle.assert_agrees(drafted(oracle.folder, {"method": "mtp", "model": layer})[1])
    with pytest.raises(ValueError, match="holds only a draft layer"):
        drafted(layer, False)
    with pytest.raises(ValueError, match="no draft layer for this model, and no mtp- file beside"):
        drafted(moved := shutil.copy(model, root), {"method": "mtp"})
    args = EngineArgs("owner/model", spec_method="mtp", skip_tokenizer_init=True)
    precheck(args, read_header(root / "whole.gguf"), ["whole.gguf"])
    precheck(args, read_header(model), [model.name, layer.name])
    with pytest.raises(ValueError, match="no draft layer for this model, and no mtp- file beside"):
        precheck(args, read_header(model), [model.name])
    shutil.copytree(root / "apart", root / "MTP")
    oracle.assert_agrees(drafted(moved, {"method": "mtp", "num_speculative_tokens": 1})[1])


def test_a_draft_layer_that_llama_cpp_has_quantized_is_close(drafting, cheap_drafts, tmp_path):
    (oracle, root), path = drafting["wide"], tmp_path / "model.gguf"
    gguf_files.ask("quantize", source=root / "whole.gguf", target=path, file_type="Q8_0")
    outputs, guesses = drafted(path, {"method": "mtp", "num_speculative_tokens": 1})
    expected = [oracle.logits(tokens, nth) for tokens, nth, _ in guesses]
    assert relative_error(np.array([guess.logits for guess in guesses]), np.array(expected)) < 0.2
    assert outputs == drafted(path, False)[0]


def vocabulary(name):
    return gguf_files.source() / "models" / f"ggml-vocab-{name}.gguf"


@pytest.mark.parametrize(
    "name",
    [
        "llama-spm",
        "llama-bpe",
        "gpt-2",
        "qwen2",
        "qwen35",
        "phi-3",
        "gemma-4",
        "command-r",
        "deepseek-coder",
        "mpt",
        "starcoder",
    ],
)
def test_llama_cpp_s_test_texts_get_their_expected_ids(name):
    path = vocabulary(name)
    tokenizer = gguf_tokenizer.load_tokenizer(read_header(path)).for_transformers()
    end = "\n__ggml_vocab_test__\n"  # which one file leaves out after its last text
    texts = Path(f"{path}.inp").read_bytes().decode().removesuffix(end).split(end)
    lines = Path(f"{path}.out").read_text().splitlines()
    assert len(texts) > 40
    for text, line in zip(texts, lines, strict=True):
        ids = tokenizer.encode(text, add_special_tokens=False)
        assert (ids, tokenizer.decode(ids)) == (list(map(int, line.split())), text)


def awkward_texts(special_tokens):
    pieces = [
        *("the", "The", "HTTPServer", "don't", "I'LL", "'s", "1", "1234567", "3.14", "½"),
        *("٣", "_", "/", "?!", "...", "<|", "$+^", "`", "x"),
        *("naïve", "café", "ÉCOLE", "ПриветМир", "東京で", "한국"),
        *("नमस्ते", "🙂", "👩\u200d🚀", "ﬁ", "▁", "“"),
        *(" ", " ", " ", "  ", " " * 19, "\n", "\n\n", "\r\n", "\t", "\u00a0", "\u3000"),
        *special_tokens,
    ]
    generator = random.Random(0)
    return ["".join(generator.choices(pieces, k=generator.randint(1, 12))) for _ in range(400)]


def assert_like_llama_cpp(path, pre_tokenizers=(None,)):
    header = read_header(path)
    tokens, kinds = (header.metadata[f"tokenizer.ggml.{key}"] for key in ("tokens", "token_type"))
    texts = awkward_texts([t for t, kind in zip(tokens, kinds, strict=True) if kind in (3, 4)][:4])
    if "phi-3" in path.name:  # whose special tokens take any space, and in llama.cpp only ASCII's
        texts = [text for text in texts if not re.search(r">\s*[\u00a0\u3000]", text)]
    answers = gguf_files.ask("tokenize", path=path, texts=texts, pre_tokenizers=pre_tokenizers)
    for name, expected in zip(pre_tokenizers, answers, strict=True):
        header.metadata.update({"tokenizer.ggml.pre": name} if name else {})
        backend = gguf_tokenizer.load_tokenizer(header).backend_tokenizer
        ours = [encoding.ids for encoding in backend.encode_batch(texts)]
        assert [t for t, a, b in zip(texts, ours, expected, strict=True) if a != b] == [], name


@pytest.mark.parametrize("name", ["llama-spm", "phi-3", "gemma-4", "qwen2", "qwen35"])
def test_awkward_text_gets_llama_cpp_s_ids(name):
    assert_like_llama_cpp(vocabulary(name))


def test_every_pre_tokenizer_splits_as_in_llama_cpp():
    assert_like_llama_cpp(vocabulary("mpt"), list(gguf_tokenizer.SPLITTINGS))


@pytest.fixture(scope="module")
def real_file():
    return gguf_files.file_of(SMOL, "Q4_K_M")


def test_a_real_file_answers_and_its_results_verify(real_file):
    assert_like_llama_cpp(real_file)
    chat = [{"role": "user", "content": "What is the capital of France?"}]
    with start(real_file) as llm:
        (answer,) = llm.chat(chat, SamplingParams(temperature=0), use_tqdm=False)
        outputs = generate(llm, ["Once upon a time", "def main():"], SEEDED)
    with start(real_file, tensor_parallel_size=2, max_num_batched_tokens=4) as other:
        assert all(other.verify(outputs))
    assert "Paris" in answer.outputs[0].text and answer.outputs[0].finish_reason == "stop"


def test_a_real_file_passes_samebit_check(real_file):
    run(*SAMEBIT, "check", real_file)
