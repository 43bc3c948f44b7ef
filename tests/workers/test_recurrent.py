"""Recurrent layers through the engine. Where states go is in `engine_core/test_states.py`."""

from copy import deepcopy
from typing import NamedTuple

import numpy as np
import pytest

from samebit import LLM, SamplingParams, StructuredOutputsParams
from samebit.engine_core.states import StatePool
from samebit.kernels.cpu.backend import CpuBackend
from samebit.workers import sizing
from samebit.workers.protocol import CheckpointError
from tests.checkpoints import edited, tensors_of
from tests.engines import bits, generate, start
from tests.programs import SAMEBIT, run
from tests.workers.driver import Driver

QWEN, LFM2 = "qwen3_5_text", "lfm2"
WIDE = dict(hidden_size=96, intermediate_size=128)  # whole blocks of 32, to quantize
# Qwen's tiny state: two layers of 6 heads of 12 x 20, and of 3 rows of 168 inputs, each padded.
STATE_BYTES = 4 * 2 * (1440 + 512)


def prompt(*pieces):
    return {"prompt_token_ids": [token for piece in pieces for token in piece]}


PROMPTS = [prompt(range(5, 5 + length)) for length in (70, 1, 33)]
SAMPLED = SamplingParams(seed=3, max_tokens=30, logprobs=1, ignore_eos=True)


class Model(NamedTuple):
    folder: str
    uncached: LLM
    expected: list

    def run(self, **args):
        """Assert that the bits are those of the plain engine, and return the stats."""
        with start(self.folder, **args) as llm:
            assert bits(generate(llm, PROMPTS, SAMPLED)) == self.expected
            return llm.stats()


@pytest.fixture(scope="module", params=[QWEN, LFM2, "granite_mamba"])
def model(tiny, request):
    folder = tiny(request.param, **WIDE)
    with start(folder, enable_prefix_caching=False) as llm:
        yield Model(folder, llm, bits(generate(llm, PROMPTS, SAMPLED)))


@pytest.fixture
def redone(monkeypatch):
    """For each step that samples, the right drafts that are computed again after a wrong one."""
    counts, rewind = [], StatePool.rewind

    def counting(self, held, position):
        resumed = rewind(self, held, position)
        counts.append(position - resumed)
        return resumed

    monkeypatch.setattr(StatePool, "rewind", counting)
    return counts


def test_a_second_turn_goes_on_from_a_snapshot_with_the_same_bits(model):
    asked = range(5, 75)
    with start(model.folder) as llm:
        (first,) = generate(llm, prompt(asked), SAMPLED)
        reply = first.outputs[0].token_ids
        turns = [prompt(asked, reply, [7, 8, 9]), prompt(asked[:-4], [4], reply)]
        outputs = generate(llm, turns, SAMPLED)
    assert [output.num_cached_tokens for output in outputs] == [96, 48]
    assert bits(outputs) == bits(generate(model.uncached, turns, SAMPLED))


def test_choices_and_scored_continuations_share_their_prompt(model):
    params = SamplingParams(seed=1, n=3, max_tokens=4, logprobs=0)
    pairs = [(list(range(100, 165)), [token, 9]) for token in (5, 6, 7)]
    with start(model.folder) as llm:
        assert bits(generate(llm, PROMPTS[0], params)) == bits(
            generate(model.uncached, PROMPTS[0], params)
        )
        scores = [
            [result.token_logprobs for result in each.loglikelihood(pairs, use_tqdm=False)]
            for each in (llm, model.uncached)
        ]
        assert scores[0] == scores[1]
        assert llm.stats().prefix_hit_tokens == 4 * 64


def test_rejected_ngram_drafts_leave_no_trace_in_the_state(model, redone):
    regex = StructuredOutputsParams(regex="[ab]{60}")
    params = [
        SamplingParams(seed=0, max_tokens=60, logprobs=1, **style)
        for style in (
            dict(allowed_token_ids=[5, 6], logit_bias={5: 2}),
            {"structured_outputs": regex},
        )
    ]
    config = dict(method="ngram", num_speculative_tokens=3, prompt_lookup_min=1)
    with start(model.folder, speculative_config=config) as llm:
        drafted, stats = generate(llm, PROMPTS[:2], params), llm.stats()
    assert stats.draft_tokens > stats.draft_tokens_accepted > sum(redone) > 0
    assert bits(drafted) == bits(generate(model.uncached, PROMPTS[:2], params))


def test_a_recurrent_model_as_its_own_draft_is_always_right(model, cheap_drafts):
    stats = model.run(speculative_config={"model": model.folder}, max_num_batched_tokens=24)
    assert stats.draft_tokens == stats.draft_tokens_accepted > 60


@pytest.mark.parametrize(
    "args",
    [dict(num_gpu_blocks_override=30, block_size=4), dict(tensor_parallel_size=2)],
    ids=["preempted", "two ranks"],
)
def test_a_recurrent_draft_recovers_from_its_wrong_guesses(model, cheap_drafts, redone, args):
    config = {"model": model.folder, "quantization": "q8_0", "num_speculative_tokens": 3}
    stats = model.run(speculative_config=config, **args)
    assert stats.draft_tokens > stats.draft_tokens_accepted > stats.draft_tokens / 2
    assert any(redone) and bool(stats.preemptions) == ("block_size" in args)


def test_either_model_alone_may_be_recurrent_with_two_steps_in_flight(
    tiny, model, cheap_drafts, monkeypatch
):
    with start(tiny()) as llm:
        llama = Model(tiny(), llm, bits(generate(llm, PROMPTS, SAMPLED)))
    monkeypatch.setattr(CpuBackend, "pipeline_depth", 2)
    for target, draft in ((model, llama), (llama, model)):
        stats = target.run(speculative_config={"model": draft.folder})
        assert stats.draft_tokens > stats.draft_tokens_accepted


def test_verify_takes_a_true_result_at_once_and_finds_a_forged_token(model):
    (claim,) = generate(model.uncached, PROMPTS[0], SAMPLED)
    forged = deepcopy(claim)
    ids = forged.outputs[0].token_ids
    forged.outputs[0].token_ids = [*ids[:20], ids[20] ^ 1, *ids[21:]]
    with start(model.folder, max_num_batched_tokens=40) as llm:
        (refuted,) = llm.verify([forged], use_tqdm=False)
        (confirmed,) = llm.verify([claim], use_tqdm=False)
        assert llm.stats().steps <= 6 and llm.stats().prefix_hit_tokens > 0
    assert confirmed.ok and (refuted.ok, refuted.first_mismatch) == (False, 20)


def test_states_are_rebuilt_after_a_crash(model, cores):
    cores.lose_on_receive = lambda message: cores.all[-1].num_updates == 12
    stats = model.run(multiprocess=True, max_num_batched_tokens=32)
    resumed = [request for each in cores.all[1:] for added in each.added for request in added]
    assert stats.restarts > 0 and any(request.choices[0].token_ids for request in resumed)


def test_no_snapshot_outlives_a_weight_update(tiny):
    old, new = tiny(QWEN), tiny(QWEN, seed=1)
    with start(old) as llm, start(new) as fresh:
        before = generate(llm, PROMPTS[0], SAMPLED)
        llm.update_weights(tensors_of(new).items())
        after = generate(llm, PROMPTS[0], SAMPLED)
        assert bits(before) != bits(after) == bits(generate(fresh, PROMPTS[0], SAMPLED))


@pytest.mark.parametrize("size", [3, 4])
def test_ranks_that_do_not_divide_the_heads_change_no_bit(model, size):
    model.run(tensor_parallel_size=size)


def test_an_embedding_is_the_same_in_any_chunks(model):
    with start(model.folder, max_num_batched_tokens=7) as llm:
        ours, theirs = (each.embed(PROMPTS, use_tqdm=False) for each in (llm, model.uncached))
    for one, other in zip(ours, theirs, strict=True):
        np.testing.assert_array_equal(one.outputs.array, other.outputs.array)


def test_a_model_without_attention_caches_prefixes_too(tiny):
    with start(tiny(LFM2, full_attn_idxs=[])) as llm:
        first, second = (generate(llm, PROMPTS[0], SAMPLED) for _ in range(2))
    assert bits(first) == bits(second) and second[0].num_cached_tokens == 48


def test_states_get_half_of_the_cache_and_bound_the_running_requests(tiny, monkeypatch):
    for count in (10, 100):
        monkeypatch.setattr(sizing, "available_memory", lambda n=count: (4 * n + 2) * STATE_BYTES)
        with Driver(tiny(QWEN), num_blocks=None) as driver:
            assert driver.info.num_states == count
    params = SamplingParams(seed=0, n=12, max_tokens=5, logprobs=0, ignore_eos=True)
    with (
        start(tiny(QWEN)) as roomy,
        start(tiny(QWEN), kv_cache_memory_bytes=17 * STATE_BYTES) as llm,
    ):
        assert bits(generate(llm, "a", params)) == bits(generate(roomy, "a", params))
        assert (roomy.stats().steps, llm.stats().steps) == (5, 10)  # 6 of 8 states run at a time
    with pytest.raises(CheckpointError, match="with the fewest recurrent states takes 133,120"):
        start(tiny(QWEN), kv_cache_memory_bytes=7 * STATE_BYTES)


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        (QWEN, dict(linear_num_value_heads=5), "5 linear value heads cannot share 2"),
        (QWEN, dict(linear_key_head_dim=513), "513 elements, but may have 1 to 512"),
        (QWEN, dict(linear_conv_kernel_dim=65), "65 positions, but may take at most 64"),
        (QWEN, dict(layer_types=["conv"] * 3), "layer_types"),
        (QWEN, dict(layer_types=["linear_attention"]), "layer_types"),
        (QWEN, dict(attn_output_gate=False), "attn_output_gate"),
        (QWEN, dict(output_gate_type="sigmoid"), "output_gate_type"),
        (LFM2, dict(conv_L_cache=0), "conv_L_cache"),
        (LFM2, dict(conv_L_cache=3), r"conv.conv.weight has shape \[72, 1, 4\]"),
    ],
)
def test_settings_that_cannot_be_followed_are_refused_by_name(
    tiny, tmp_path, family, changes, message
):
    with pytest.raises(CheckpointError, match=message):
        start(edited(tiny(family), tmp_path / "model", **changes), skip_tokenizer_init=True)


@pytest.mark.slow
def test_samebit_check_strains_it_in_every_way(model):
    assert "not tested" not in run(*SAMEBIT, "check", model.folder).stdout
