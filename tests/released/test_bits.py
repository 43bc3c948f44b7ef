"""Fingerprints and bits that release 0.1.0 gave on a CPU. These are never pinned anew."""

import hashlib
import json
from pathlib import Path

import pytest

from samebit import SamplingParams
from tests.engines import generate, start
from tests.released.checkpoints import MODELS, VOCAB, save

PINNED = Path(__file__).with_name("bits.json")
DTYPES = ["bfloat16", "float16", "float32"]
# Longer than the windows and than one segment of attention, with a pad token inside.
PROMPT = {"prompt_token_ids": [1 if i == 9 else 3 + i * i % (VOCAB - 3) for i in range(290)]}


def measure(folder, name, dtype):
    arrays = {}
    # That release replaced a qwen2 folder's tokenizer with the class's, which has been corrected.
    with start(save(folder, name), dtype=dtype, skip_tokenizer_init=name == "qwen2") as llm:
        for task in llm.model_info.tasks:
            if task == "generate":
                wanted = dict(return_logits=True, return_prompt_logits=True)
                params = SamplingParams(seed=7, max_tokens=6, ignore_eos=True, **wanted)
                (output,) = generate(llm, [PROMPT], params)
                arrays |= dict(prompt_logits=output.prompt_logits, logits=output.outputs[0].logits)
            else:
                (output,) = llm.encode([PROMPT], pooling_task=task, use_tqdm=False)
                arrays[task] = output.outputs.data
        return {"fingerprint": llm.fingerprint} | {
            name: hashlib.sha256(array.numpy().tobytes()).hexdigest()[:16]
            for name, array in arrays.items()
        }


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", MODELS)
def test_a_released_family_keeps_its_fingerprint_and_bits(tmp_path, name, dtype):
    assert measure(tmp_path, name, dtype) == json.loads(PINNED.read_text())[name][dtype]
