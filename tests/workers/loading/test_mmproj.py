"""A GGUF model's tower, from the file that llama.cpp's converter writes beside it."""

from pathlib import Path

import numpy as np
import pytest

from samebit import RequestError
from samebit.workers.loading.gguf.beside import choose_mmproj
from scripts.bench import gguf_files
from tests.checkpoints import SMOLVLM, TOWERS, VOCAB_SIZE, with_tensors
from tests.engines import greedy, one, start
from tests.images import picture, prompt_with
from tests.programs import run_python
from tests.workers.loading.files import relative_error, write_gguf, write_raw_gguf
from tests.workers.loading.test_llama_cpp import CASES

# The converter knows tokenizers by a hash, and would refuse that of the tiny checkpoints.
CONVERT = """
import runpy, sys
source, *folders = sys.argv[1:]
sys.path.insert(0, source)
from conversion.base import TextModel
from transformers import AutoTokenizer, PreTrainedTokenizerFast
AutoTokenizer.from_pretrained = PreTrainedTokenizerFast.from_pretrained
TextModel.get_vocab_base_pre = lambda *_: "gpt-2"
prepare = TextModel.prepare_metadata
def with_plain_vocabulary(self, vocab_only):
    self.set_vocab = self._set_vocab_gpt2
    prepare(self, vocab_only)
TextModel.prepare_metadata = with_plain_vocabulary
for folder in folders:
    for ending, flags in (("", []), ("-mmproj", ["--mmproj"])):
        sys.argv = ["", folder, "--outfile", f"{folder}{ending}.gguf", "--outtype", "f32", *flags]
        sys.argv += ["--no-mtp"] * ("qwen3_5" in folder and not ending)
        runpy.run_path(source + "/convert_hf_to_gguf.py", run_name="__main__")
"""
_QWEN = dict(temporal_patch_size=2, rope_parameters=None, hidden_act="gelu_pytorch_tanh")
_GEMMA4 = dict(rope_parameters=None, rms_norm_eps=1e-6, pooling_kernel_size=3)
# Changes to each row's tower and text model. A file has no room for the settings that they undo.
CHANGES = {
    "idefics3": ({}, dict(architectures=["VLlama3ForCausalLM"])),
    "mistral3": (dict(rope_parameters=None, num_hidden_layers=3), CASES["ministral3"][1]),
    "qwen2_5_vl": (dict(_QWEN, hidden_act="silu", window_size=112, spatial_merge_size=2), {}),
    "qwen3_vl": (dict(_QWEN, deepstack_visual_indexes=[0, 1]), {}),
    "qwen3_vl_moe": (_QWEN, dict(decoder_sparse_step=1)),
    "qwen3_5": (_QWEN, {}),
    "qwen3_5_moe": (_QWEN, CASES["qwen3_5_moe"][1]),
    "gemma3": (dict(vision_use_head=False), CASES["gemma3"][1]),
    "gemma4": (_GEMMA4, dict(pad_token_id=0)),
    "gemma4_large": (_GEMMA4, {}),
    "gemma4_unified": (dict(rms_norm_eps=1e-6), {}),
}
LOGITS = greedy(1, return_prompt_logits=True)


def as_published(tensors):
    """Rounds to float16, as the converter does with some, and gives them the form that it knows."""
    is_gemma3 = "multi_modal_projector.mm_soft_emb_norm.weight" in tensors
    for name in list(tensors):
        own = name.replace("vision_tower.", "vision_tower.vision_model.") if is_gemma3 else name
        tensor = tensors.pop(name).half().float()
        is_turned = ".experts." in name and any("deepstack" in other for other in tensors)
        tensors[own] = tensor.mT.contiguous() if is_turned else tensor


@pytest.fixture(scope="module")
def converted(tiny, tmp_path_factory):
    """All lie in one folder, so each model has to find its own tower."""
    scratch, folders = tmp_path_factory.mktemp("converted"), {}
    for name, (vision, text) in CHANGES.items():
        vision = TOWERS[name].config["vision_config"] | vision
        wrapper = dict(projector_hidden_act="gelu") if name == "mistral3" else {}
        saved = tiny(name, vision_config=vision, text_config=text, **wrapper)
        folders[name] = with_tensors(saved, scratch / name, as_published)
    run_python("-c", CONVERT, gguf_files.source(), *folders.values())
    return folders


@pytest.mark.slow
@pytest.mark.parametrize("name", TOWERS)
def test_a_converted_tower_gives_the_logits_of_its_folder(converted, name):
    prompt = prompt_with(name, "a", picture(150, 61), "b", picture(30, 50), "c")
    with start(f"{converted[name]}.gguf", tokenizer=str(converted[name])) as llm:
        ours = one(llm, prompt, LOGITS)
    same = {"image": ours.prompt_tiles}
    prompt = {"prompt_token_ids": ours.prompt_token_ids, "multi_modal_data": same}
    with start(str(converted[name]), mm_processor_kwargs=_roomy(name)) as llm:
        expected = one(llm, prompt, LOGITS).prompt_logits
    print(f"largest error: {(ours.prompt_logits - expected).abs().max():.1e}")
    np.testing.assert_allclose(ours.prompt_logits, expected, atol=1e-3, rtol=0)


def _roomy(name):
    """Returns settings under which the folder's engine takes the tiles that the file's has cut."""
    limits = dict(qwen=dict(max_pixels=20_000), mistral3=dict(size=dict(longest_edge=200)))
    limits["gemma4"] = dict(max_soft_tokens=280)
    return next((own for kind, own in limits.items() if name.startswith(kind)), None)


@pytest.mark.slow
def test_smolvlm_in_q8_0_has_the_ids_of_its_folder_and_nearly_its_logits(tmp_path):
    folder = gguf_files.find_folder(SMOLVLM, weights=True).path
    for name, flags in (("smol", []), ("mmproj-smol", ["--mmproj"])):
        flags += ["--outtype", "q8_0", "--outfile", tmp_path / f"{name}-Q8_0.gguf"]
        run_python(gguf_files.source() / "convert_hf_to_gguf.py", folder, *flags)
    image = picture(1, 1).resize((300, 200)).point([255] * 256 + [0] * 512)
    content = [{"type": "image_pil", "image_pil": image}, {"type": "text", "text": "Which colour?"}]
    outputs = []
    for model in (f"{tmp_path}:Q8_0", SMOLVLM):
        with start(model, dtype="auto", mm_processor_kwargs={"do_image_splitting": False}) as llm:
            params = greedy(9, return_logits=True)
            outputs += llm.chat([{"role": "user", "content": content}], params, use_tqdm=False)
    ours, expected = (output.outputs[0] for output in outputs)
    assert outputs[0].prompt_token_ids == outputs[1].prompt_token_ids
    assert "red" in ours.text.lower()
    assert relative_error(ours.logits[0].numpy(), expected.logits[0].numpy()) < 0.1


@pytest.mark.parametrize(
    ("model", "files", "chosen"),
    [
        ("a-Q4_0", "mmproj-BF16 mmproj-F16 mmproj-F32", "mmproj-F16"),
        ("a-Q4_0", "mmproj-model-f16 mmproj-a-Q8_0 mmproj-b-f16", "mmproj-a-Q8_0"),
        ("Big-7B.Q4_0", "Big-7B.mmproj-f16", "Big-7B.mmproj-f16"),
        ("a-Q4_0", "mmproj-b-f16 other/mmproj-f16 a-f16", None),
        ("Q8_0/a-Q8_0-00001-of-00002", "mmproj-f16", "mmproj-f16"),
        ("a/a-Q8_0", "mmproj-f16", None),
    ],
)
def test_a_model_takes_the_file_that_is_named_after_it_or_after_none(model, files, chosen):
    found = choose_mmproj(Path(f"{model}.gguf"), [Path(f"{name}.gguf") for name in files.split()])
    assert found == (chosen and Path(f"{chosen}.gguf"))


def test_a_missing_broken_or_foreign_file_is_named_and_text_goes_on(tiny, tmp_path):
    model, beside = write_gguf(tiny("llama"), tmp_path / "m.gguf"), tmp_path / "mmproj.gguf"
    sizes = ("embedding_length", "block_count", "attention.head_count", "image_size", "patch_size")
    keys = {f"clip.vision.{name}": 4 for name in sizes} | {"general.architecture": "clip"}
    keys |= {f"clip.vision.image_{name}": [0.5] * 3 for name in ("mean", "std")}
    keys |= {"clip.vision.attention.layer_norm_epsilon": 1e-6}

    def write(kind, width):
        own = {"clip.projector_type": kind, "clip.vision.projection_dim": width}
        write_raw_gguf(beside, keys | own, {"v.post_ln.weight": np.ones(4, np.float32)})

    fingerprints = set()
    for change, cause in (
        (lambda: None, "no mmproj file"),
        (beside.touch, "not a GGUF file"),
        (lambda: write("ldp", 72), "the projector 'ldp'"),
        (lambda: write("idefics3", 64), "a hidden_size of 64"),
        (lambda: write("idefics3", 72), "no token <image>"),
    ):
        change()
        with start(model) as llm:
            with pytest.raises(RequestError, match=f"takes no images: .*{cause}"):
                one(llm, prompt_with("idefics3", picture(4, 4)), LOGITS)
            fingerprints.add(one(llm, {"prompt_token_ids": [VOCAB_SIZE - 1]}, LOGITS).fingerprint)
    assert len(fingerprints) == 1
