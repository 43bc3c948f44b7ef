"""Every row of the tables in `checkpoints.py`: near transformers, and equal to itself."""

import random
from typing import NamedTuple

import numpy as np
import pytest
import torch

from samebit import PoolingParams, SamplingParams
from samebit.kernels.cpu.backend import available_isas
from samebit.workers.graph import lowering
from samebit.workers.models import FAMILIES
from samebit.workers.protocol import WorkerConfig
from samebit.workers.stored_model import StoredModel
from tests.checkpoints import DECODERS, ENCODERS, model_of
from tests.engines import bits, generate, start

NUM_TOKENS = 10
_random = random.Random(0)
_stem = _random.choices(range(3, 384), k=100)
# The first is several windows long, and the second shares half of it. The third may only go on
# with tokens that it has, so that an n-gram draft is always found.
PROMPTS = [
    {"prompt_token_ids": ids}
    for ids in (_stem, [*_stem[:50], 7, 8], [5, 6, 5, 5, 6, 6] * 5, _stem[60:], [9])
]
ALL = range(len(PROMPTS))
_COMMON = dict(max_tokens=NUM_TOKENS, ignore_eos=True, return_logits=True)
PARAMS = [
    SamplingParams(**_COMMON, seed=i, allowed_token_ids=[5, 6] if i == 2 else None) for i in ALL
]


def results(llm, indices):
    prompts = [PROMPTS[i] for i in indices]
    if "generate" in llm.model_info.tasks:
        return bits(generate(llm, prompts, [PARAMS[i] for i in indices]))
    outputs = llm.encode(prompts, pooling_task="token_embed", use_tqdm=False)
    return [(output.fingerprint, output.outputs.data.numpy().tobytes()) for output in outputs]


class Family(NamedTuple):
    folder: str
    alone: list
    weight_bytes: int

    def run(self, rounds=1, indices=ALL, **args):
        """Assert that all requests at once give what each gave alone, and return the stats."""
        with start(self.folder, dtype="bfloat16", **args) as llm:
            for _ in range(rounds):
                assert results(llm, indices) == [self.alone[i] for i in indices]
            return llm.stats()


@pytest.fixture(scope="module")
def load(tiny):
    families = {}

    def get(name):
        if name not in families:
            with start(tiny(name), dtype="bfloat16", enable_prefix_caching=False) as llm:
                alone = [results(llm, [i])[0] for i in ALL]
                families[name] = Family(tiny(name), alone, *llm.stats().weight_bytes)
        return families[name]

    return get


every_family = pytest.mark.parametrize("name", DECODERS | ENCODERS)
every_decoder = pytest.mark.parametrize("name", DECODERS)


def test_every_family_has_a_row():
    rows = DECODERS | ENCODERS
    assert {row.get("model_type", name) for name, row in rows.items()} == set(FAMILIES)


@every_family
def test_the_check_before_a_download_wants_the_tensors_that_loading_does(tiny, name):
    stored = StoredModel(WorkerConfig(model=tiny(name)))
    stored.check()
    del stored.tensors[max(stored.tensors)]
    with pytest.raises(ValueError, match="the checkpoint lacks"):
        stored.check()


def oracle(folder, head, token_ids):
    return model_of(folder, head)(torch.tensor([token_ids]), use_cache=False)[0][0]


@every_decoder
def test_logits_are_those_of_transformers(tiny, name):
    with start(tiny(name)) as llm:
        params = SamplingParams(**_COMMON, seed=0, return_prompt_logits=True)
        (output,) = generate(llm, PROMPTS[:1], params)
    ours = torch.cat([output.prompt_logits[:-1], output.outputs[0].logits])
    theirs = oracle(tiny(name), "ForCausalLM", [*_stem, *output.outputs[0].token_ids[:-1]])
    print(f"largest error: {(ours - theirs).abs().max():.1e}")
    np.testing.assert_allclose(ours, theirs, atol=1e-3, rtol=0)


@pytest.mark.parametrize("name", ENCODERS)
def test_states_are_those_of_transformers(tiny, name):
    with start(tiny(name)) as llm:
        params = PoolingParams(use_activation=False)
        (output,) = llm.encode(PROMPTS[:1], params, pooling_task="token_embed", use_tqdm=False)
    ours, theirs = output.outputs.data, oracle(tiny(name), "", _stem)
    print(f"largest error: {(ours - theirs).abs().max():.1e}")
    np.testing.assert_allclose(ours, theirs, atol=1e-3, rtol=0)


@every_family
def test_a_batch_changes_no_bit(load, name):
    stats = load(name).run(enable_prefix_caching=False)
    assert stats.steps < (2 * NUM_TOKENS if name in DECODERS else len(PROMPTS))


@every_family
def test_two_ranks_change_no_bit(load, name):
    first, second = load(name).run(tensor_parallel_size=2).weight_bytes
    assert max(first, second) < load(name).weight_bytes


@every_family
def test_the_instruction_set_changes_no_bit(load, name):
    """Of those that this CPU has; `test_invariance.py` reports the others as skipped."""
    for isa in available_isas()[1:]:
        assert load(name).run(isa=isa).cpu_isa == isa


@every_family
def test_fusing_ops_changes_no_bit(load, name, monkeypatch):
    family, unfused = load(name), []
    monkeypatch.setattr(lowering, "fuse", lambda output, _: unfused.append(output) or output)
    monkeypatch.setattr(lowering, "stack_linears", lambda output, layout_of: output)
    monkeypatch.setattr(lowering, "stack_convs", lambda output: output)
    family.run()
    assert unfused


@every_decoder
def test_chunks_and_cache_hits_change_no_bit(load, name):
    stats = load(name).run(rounds=2, max_num_batched_tokens=13, block_size=8)
    assert stats.steps > len(_stem) / 13 + 2 * NUM_TOKENS
    assert stats.prefix_hit_tokens > 2 * len(_stem)


@every_decoder
def test_preemption_changes_no_bit(load, name):
    family, crowd = load(name), [4, 4, 3, 4, 4, 2, 4, 4]
    assert family.run(indices=crowd, num_gpu_blocks_override=13, block_size=4).preemptions > 0


@every_decoder
def test_speculation_changes_no_bit(load, name):
    config = dict(method="ngram", num_speculative_tokens=3, prompt_lookup_min=1)
    stats = load(name).run(speculative_config=config)
    assert stats.draft_tokens > stats.draft_tokens_accepted


def test_eight_windows_of_context_fit_into_about_one_window_of_blocks(tiny):
    window = DECODERS["mistral"]["sliding_window"]
    params = SamplingParams(seed=0, max_tokens=8 * window - len(_stem), ignore_eos=True, logprobs=0)
    with start(tiny("mistral")) as roomy:
        expected = bits(generate(roomy, PROMPTS[:1], params))
    with start(tiny("mistral"), block_size=4, num_gpu_blocks_override=window // 4 + 1) as tight:
        assert bits(generate(tight, PROMPTS[:1], params)) == expected
        assert tight.stats().preemptions == 0
