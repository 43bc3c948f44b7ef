"""A result depends on its own adapter, and on nothing else in the engine or in its past."""

import asyncio
import shutil
from dataclasses import replace

import pytest

from samebit import AsyncLLM, LoRARequest, SamplingParams, load_outputs, save_outputs
from samebit.engine_core.protocol import SetAdapters
from tests.checkpoints import tensors_of
from tests.engines import bits, generate, one, sampled, start, streamed

STEM = list(range(10, 50))
PROMPTS = [[*STEM, 5, 6, 5, 6][: 44 - i // 4 * 13] for i in range(12)]
PARAMS = sampled(12, logprobs=1, allowed_token_ids=[5, 6, 7], return_hidden_states=True)


@pytest.fixture(scope="module")
def chosen(adapters):
    return [None, *adapters] * 3


@pytest.fixture(scope="module")
def alone(model, chosen):
    with start(model, dtype="bfloat16", enable_lora=True, enable_prefix_caching=False) as llm:
        pairs = zip(PROMPTS, chosen, strict=True)
        return bits([one(llm, prompt, PARAMS, lora_request=adapter) for prompt, adapter in pairs])


def test_adapters_share_steps_and_rows_without_one_keep_their_bits(llm, model, chosen, alone):
    before = llm.stats().steps
    assert bits(generate(llm, PROMPTS, PARAMS, lora_request=chosen)) == alone
    assert llm.stats().steps - before < 2 * PARAMS.max_tokens
    with start(model, dtype="bfloat16") as plain:
        assert bits(generate(plain, PROMPTS[::4], PARAMS)) == alone[::4]
    assert len({record["fingerprint"] for record in alone}) == 4
    assert len({str(record["outputs"]) for record in alone[:4]}) == 4


@pytest.mark.parametrize(
    ("args", "count"),
    [
        (dict(max_loras=1), "steps"),
        (dict(max_loras=2, max_lora_rank=64, max_num_batched_tokens=7), "steps"),
        (dict(max_loras=2, num_gpu_blocks_override=16, block_size=4), "preemptions"),
        (dict(max_loras=2, tensor_parallel_size=5), "steps"),
        (dict(max_loras=2, speculative_config={"method": "ngram"}), "draft_tokens_accepted"),
        (dict(max_loras=3, speculative_config="own draft"), "draft_tokens_accepted"),
    ],
    ids=["one slot", "chunks", "preemption", "ranks", "n-grams", "draft model"],
)
def test_no_setting_changes_a_bit(model, chosen, alone, cheap_drafts, args, count):
    if args.get("speculative_config") == "own draft":
        args = args | {"speculative_config": {"model": model}}
    with start(model, dtype="bfloat16", enable_lora=True, **args) as llm:
        assert bits(generate(llm, PROMPTS, PARAMS, lora_request=chosen)) == alone
        assert getattr(llm.stats(), count)


def test_each_slice_of_logits_has_its_own_rows_adapters(llm, adapters):
    prompt, chosen = list(range(5, 155)), [None, adapters[1]] * 2
    params = sampled(2, prompt_logprobs=0)
    alone = [one(llm, prompt, params, lora_request=adapter) for adapter in chosen[:2]]
    assert bits(generate(llm, [prompt] * 4, params, lora_request=chosen)) == bits(alone) * 2


def test_a_prefix_is_shared_under_equal_weights_and_never_across_adapters(llm, adapters, tmp_path):
    twin = LoRARequest("twin", 9, shutil.copytree(adapters[0].path, tmp_path / "twin"))
    prompt, order = [9] * 40, [None, *adapters, None, twin]
    outputs = [one(llm, prompt, sampled(1), lora_request=adapter) for adapter in order]
    assert [output.num_cached_tokens for output in outputs] == [0, 0, 0, 0, 32, 32]
    assert outputs[-1].fingerprint == outputs[1].fingerprint == llm.fingerprint_with(twin)
    assert outputs[-1].lora_request is twin


def test_replicas_and_restarts_use_what_was_read_and_not_the_disk(
    model, chosen, alone, cores, tmp_path
):
    copies = {
        a: replace(a, lora_path=shutil.copytree(a.path, tmp_path / a.name)) for a in chosen[1:4]
    }

    def crash_with_the_files_gone(message):
        if message is cores.all[0].last_message and cores.all[0].num_updates == 5:
            shutil.rmtree(tmp_path)
            cores.all[1].lose()
            return True
        return False

    args = dict(multiprocess=True, data_parallel_size=2, enable_lora=True, max_loras=2)
    with start(model, dtype="bfloat16", **args) as llm:
        cores.lose_on_receive = crash_with_the_files_gone
        assert (
            bits(generate(llm, PROMPTS, PARAMS, lora_request=list(map(copies.get, chosen))))
            == alone
        )
        assert llm.stats().restarts == 2 and not tmp_path.exists()


def test_a_core_forgets_the_adapters_that_the_frontend_has_let_go(
    model, adapters, monkeypatch, cores
):
    monkeypatch.setattr("samebit.frontend.model.adapters._RECENT_BYTES", 0)
    held = [0]

    def count(message):
        if isinstance(message, SetAdapters):
            held.append(held[-1] + len(message.added) - len(message.dropped))

    cores.lose_on_send = count
    with start(model, enable_lora=True) as llm:
        runs = [bits([one(llm, STEM, sampled(2), lora_request=a)]) for a in adapters * 2]
    assert runs[:3] == runs[3:]
    assert len(held) == 7 and max(held) <= 2


@pytest.mark.slow
def test_ranks_in_processes_of_their_own(model, chosen, alone):
    args = dict(multiprocess=True, tensor_parallel_size=2, enable_lora=True, max_loras=2)
    with start(model, dtype="bfloat16", **args) as llm:
        assert bits(generate(llm, PROMPTS, PARAMS, lora_request=chosen)) == alone


def test_adapters_outlive_a_weight_update(model, adapters, tiny):
    other = tiny(seed=1, hidden_size=128, num_attention_heads=4, intermediate_size=256)
    with start(other, enable_lora=True) as fresh:
        expected = bits([one(fresh, STEM, PARAMS, lora_request=adapters[0])])
    with start(model, enable_lora=True) as llm:
        before = one(llm, STEM, PARAMS, lora_request=adapters[0])
        llm.update_weights(tensors_of(other))
        assert bits([one(llm, STEM, PARAMS, lora_request=adapters[0])]) == expected
        assert llm.verify(before, lora_request=adapters[0])[0].other_fingerprint


def test_saved_results_verify_under_their_own_adapter_alone(llm, chosen, tmp_path):
    fresh = generate(llm, PROMPTS[:4], PARAMS, lora_request=chosen[:4])
    assert all(llm.verify(fresh))
    save_outputs(fresh, tmp_path / "r.jsonl")
    outputs = load_outputs(tmp_path / "r.jsonl")
    assert all(llm.verify(outputs, lora_request=chosen[:4]))
    verdicts = llm.verify(outputs, lora_request=chosen[1])
    assert [verdict.other_fingerprint for verdict in verdicts] == [True, False, True, True]
    outputs[2].fingerprint = outputs[1].fingerprint
    assert llm.verify(outputs[2], lora_request=chosen[1])[0].first_mismatch == 0


def test_every_call_takes_an_adapter(llm, model, adapters):
    adapter, texts = adapters[0], ["the rain", "the sun"]
    both = dict(lora_request=[adapter, None], use_tqdm=False)
    own = dict(lora_request=adapter, use_tqdm=False)
    fingerprints = [llm.fingerprint_with(adapter), llm.fingerprint]

    output = one(llm, STEM, SamplingParams(seed=1, max_tokens=4, logprobs=0), lora_request=adapter)
    choice = output.outputs[0]
    scores = llm.loglikelihood([(STEM, choice.token_ids)] * 2, **both)
    assert scores[0].logprob == choice.cumulative_logprob != scores[1].logprob
    chats = llm.chat([[{"role": "user", "content": "hi"}]] * 2, PARAMS, **both)
    embeddings, pairs = llm.embed(texts[:1] * 2, **both), llm.score("rain", texts, **both)
    for results in (scores, chats, embeddings, pairs):
        assert [result.fingerprint for result in results] == fingerprints
    assert embeddings[0].outputs != embeddings[1].outputs
    assert pairs[0].outputs == llm.score("rain", texts, **own)[0].outputs
    assert pairs[1].outputs == llm.score("rain", texts, use_tqdm=False)[1].outputs

    async def through(engine):
        assert all(await engine.verify(output, lora_request=adapter))
        (scored,) = await engine.loglikelihood([(STEM, choice.token_ids)], lora_request=adapter)
        (embedded,) = await engine.embed(texts[0], lora_request=adapter)
        (encoded,) = [each async for each in engine.encode(texts[0], lora_request=adapter)]
        (paired,) = await engine.score("rain", texts[0], lora_request=adapter)
        assert scored.logprob == scores[0].logprob and paired.outputs == pairs[0].outputs
        assert embedded.outputs == encoded.outputs == embeddings[0].outputs

    with start(model, face=AsyncLLM, dtype="bfloat16", enable_lora=True, task="score") as engine:
        asyncio.run(through(engine))
        last = streamed(engine, STEM, output.sampling_params, lora_request=adapter)[-1]
        assert bits([last]) == bits([output])
