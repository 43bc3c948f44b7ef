"""Fingerprints and bits that the releases gave on a CPU. These are never pinned anew."""

import hashlib
import json
from functools import partial
from pathlib import Path

import pytest

from samebit import SamplingParams
from tests.engines import generate, start
from tests.released.checkpoints import MODELS, VOCAB, save
from tests.released.families import FAMILIES, FAMILIES_OF_0_2, save_family
from tests.released.formats import GGML_TYPES, METHODS, METHODS_OF_0_2, save_ggml, save_packed

HERE = Path(__file__).parent
DTYPES = ["bfloat16", "float16", "float32"]
# Longer than the windows and than one segment of attention, with a pad token inside.
TOKENS = [1 if i == 9 else 3 + i * i % (VOCAB - 3) for i in range(290)]
_BARE = dict(skip_tokenizer_init=True)
# What commit d449763 added: the function that saves each checkpoint, and the engine's arguments.
ADDED = {
    **{n: (partial(save_family, name=n), dict(_BARE, dtype="bfloat16")) for n in FAMILIES},
    **{kind: (partial(save_ggml, kind=kind), _BARE) for kind in GGML_TYPES},
    **{name: (partial(save_packed, method=name), _BARE) for name in METHODS},
    **{
        f"{kind} at load": (save_packed, dict(_BARE, quantization=kind))
        for kind in ("q8_0", "q4_0")
    },
    **{
        f"{model} vocabulary": (partial(save_ggml, kind="Q8_0", tokenizer=model), {})
        for model in ("gpt2", "llama")
    },
}
ADDED_IN_0_2 = {
    **{n: (partial(save_family, name=n), dict(_BARE, dtype="bfloat16")) for n in FAMILIES_OF_0_2},
    **{name: (partial(save_packed, method=name), _BARE) for name in METHODS_OF_0_2},
}


def measure(model, adapter=None, **args):
    arrays = {}
    with start(model, **args) as llm:
        fits = llm.model_info.max_model_len >= 300
        prompt = {"prompt_token_ids": TOKENS if fits else TOKENS[:120]}
        for task in llm.model_info.tasks:
            if task == "generate":
                wanted = dict(return_logits=True, return_prompt_logits=True)
                params = SamplingParams(seed=7, max_tokens=6, ignore_eos=True, **wanted)
                (output,) = generate(llm, [prompt], params, lora_request=adapter)
                arrays |= dict(prompt_logits=output.prompt_logits, logits=output.outputs[0].logits)
            else:
                (output,) = llm.encode([prompt], pooling_task=task, use_tqdm=False)
                arrays[task] = output.outputs.data
        assert all(array.isfinite().all() for array in arrays.values())
        return {"fingerprint": llm.fingerprint} | {
            name: hashlib.sha256(array.numpy().tobytes()).hexdigest()[:16]
            for name, array in arrays.items()
        }


def pinned(commit):
    return json.loads((HERE / commit / "bits.json").read_text())


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", MODELS)
def test_a_family_of_cb0e5a8_keeps_its_fingerprint_and_bits(tmp_path, name, dtype):
    # That release replaced a qwen2 folder's tokenizer with the class's, which has been corrected.
    measured = measure(save(tmp_path, name), dtype=dtype, skip_tokenizer_init=name == "qwen2")
    assert measured == pinned("cb0e5a8")[name][dtype]


@pytest.mark.parametrize("name", ADDED)
def test_a_family_or_format_of_d449763_keeps_its_fingerprint_and_bits(tmp_path, name):
    save_model, args = ADDED[name]
    assert measure(save_model(tmp_path), **args) == pinned("d449763")[name]


@pytest.mark.parametrize("name", ADDED_IN_0_2)
def test_so_does_one_of_release_0_2(tmp_path, name):
    save_model, args = ADDED_IN_0_2[name]
    assert measure(save_model(tmp_path), **args) == pinned("0.2.0")[name]
