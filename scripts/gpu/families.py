"""Every row of the tables in `tests/checkpoints.py`: near transformers, and equal to itself."""

import numpy as np
import torch
import transformers

from samebit import PoolingParams, SamplingParams
from samebit.training import exact
from tests.checkpoints import DECODERS, save_tiny
from tests.engines import start
from tests.training import support
from tests.workers.driver import token_ids

# The first is several windows long.
GPU_LENGTHS = (100, 1, 33, 7)
INTERPRETER_LENGTHS = (25, 2)


def check(folder, family, interpret):
    save_tiny(folder, family)
    lengths = INTERPRETER_LENGTHS if interpret else GPU_LENGTHS
    prompts = [token_ids(length, seed) for seed, length in enumerate(lengths)]

    with _start(folder, interpret, dtype="float32") as llm:
        ((tokens, ours),) = _rows(llm, prompts[:1])
    np.testing.assert_allclose(ours, _oracle(folder, family, tokens), atol=1e-3, rtol=0)
    with _start(folder, interpret) as llm:
        together = _rows(llm, prompts)
    with _start(folder, interpret, max_num_batched_tokens=13, enforce_eager=True) as llm:
        for prompt, (_, expected) in zip(prompts, together, strict=True):
            ((_, alone),) = _rows(llm, [prompt])
            assert alone.tobytes() == expected.tobytes(), f"{len(prompt)} tokens differ alone"


def check_trainer(folder, family, interpret):
    save_tiny(folder, family, "bfloat16")
    model = exact(support.load(folder, torch.bfloat16).cuda())
    inputs = {name: x.cuda() for name, x in support.padded(("right", "left", "both")).items()}
    logits = model(**inputs).logits[inputs["attention_mask"].bool()]
    with _start(folder, interpret) as llm:
        assert support.as_bytes(logits.cpu()) == support.engine_bits(llm), "other bits"
    logits.square().mean().backward()
    assert all(p.grad.isfinite().all() and p.grad.any() for p in model.parameters())


def _start(folder, interpret, **args):
    limits = dict(max_num_batched_tokens=128, num_gpu_blocks_override=64, max_num_seqs=8)
    args = limits | dict(dtype="bfloat16", enable_prefix_caching=False) | args
    return start(str(folder), device="interpreter" if interpret else "cuda", **args)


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
    if family == "gpt_oss":  # transformers 5.17 always clamps at 7, whatever the config says
        for layer in model.model.layers:
            layer.mlp.experts.limit = model.config.swiglu_limit
    with torch.no_grad():
        return model(torch.tensor([tokens]), use_cache=False)[0][0]
