"""Every row of the tables in `tests/checkpoints.py`: near transformers, and equal to itself."""

import os
import tempfile
from unittest import mock

import numpy as np
import torch
import transformers

from samebit import LLM, PoolingParams, SamplingParams
from scripts.gpu.kernels import error_of
from tests.checkpoints import DECODERS, ENCODERS, save_tiny
from tests.workers.driver import token_ids

# The first is several windows long.
GPU_LENGTHS = (100, 1, 33, 7)
INTERPRETER_LENGTHS = (25, 2)


def jobs(interpret):
    return [(family, interpret) for family in DECODERS | ENCODERS]


def run(job):
    with tempfile.TemporaryDirectory() as folder:
        return job[0], error_of(lambda: check(folder, *job))


def check(folder, family, interpret):
    torch.set_num_threads(1)
    save_tiny(folder, family)
    lengths = INTERPRETER_LENGTHS if interpret else GPU_LENGTHS
    prompts = [token_ids(length, seed) for seed, length in enumerate(lengths)]

    def start(dtype, **args):
        device = "interpreter" if interpret else "cuda"
        args = dict(max_num_batched_tokens=128, num_gpu_blocks_override=64, max_num_seqs=8) | args
        with mock.patch.dict(os.environ, ENGINE_MULTIPROCESSING="0"):
            return LLM(folder, dtype=dtype, device=device, enable_prefix_caching=False, **args)

    with start("float32") as llm:
        ((tokens, ours),) = _rows(llm, prompts[:1])
    np.testing.assert_allclose(ours, _oracle(folder, family, tokens), atol=1e-3, rtol=0)
    with start("bfloat16") as llm:
        together = _rows(llm, prompts)
    with start("bfloat16", max_num_batched_tokens=13, enforce_eager=True) as llm:
        for prompt, (_, expected) in zip(prompts, together, strict=True):
            ((_, alone),) = _rows(llm, [prompt])
            assert alone.tobytes() == expected.tobytes(), f"{len(prompt)} tokens differ alone"


def _rows(llm, prompts):
    """For each prompt, the tokens that were read, and the logits or the state at each."""
    if "generate" not in llm.model_info.tasks:
        params, task = PoolingParams(use_activation=False), "token_embed"
        given = [{"prompt_token_ids": prompt} for prompt in prompts]
        outputs = llm.encode(given, params, pooling_task=task, use_tqdm=False)
        return [(out.prompt_token_ids, out.outputs.data.numpy()) for out in outputs]
    wanted = dict(return_logits=True, return_prompt_logits=True)
    params = SamplingParams(max_tokens=3, ignore_eos=True, seed=0, **wanted)
    return [
        (
            [*out.prompt_token_ids, *out.outputs[0].token_ids[:-1]],
            np.concatenate([out.prompt_logits[:-1], out.outputs[0].logits]),
        )
        for out in llm.generate(prompts, params, use_tqdm=False)
    ]


def _oracle(folder, family, tokens):
    kind = transformers.AutoModelForCausalLM if family in DECODERS else transformers.AutoModel
    model = kind.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
    with torch.no_grad():
        return model(torch.tensor([tokens]), use_cache=False)[0][0]
