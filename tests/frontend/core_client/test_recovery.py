"""The recovery policy. Real cores run on threads, behind a replica that loses them on cue."""

import asyncio
import errno
import os
from dataclasses import replace

import msgspec
import pytest
import torch

from samebit import (
    AsyncLLM,
    EngineDeadError,
    PoolingParams,
    RequestFailedError,
    RequestOutputKind,
    StructuredOutputsParams,
)
from samebit.engine_core.link import ZmqLink
from samebit.engine_core.protocol import Add, Reply, Updates, UpdateWeights
from samebit.frontend.core_client import routing, supervisor
from samebit.frontend.core_client.replica import Replica
from samebit.workers.worker import Worker
from tests.checkpoints import EOS, VOCAB_SIZE, tensors_of
from tests.engines import bits, generate, is_idle, one, sampled, start
from tests.processes import wait_until

POISON = 333
NORM, HEAD = "model.norm.weight", "lm_head.weight"


@pytest.fixture
def fragile(cores, tiny):
    """Starts engines that believe their core to be a process, and so restart it."""
    return lambda model=None, **args: start(model or tiny(), multiprocess=True, **args)


def test_every_kind_of_output_goes_on_with_the_same_bits(fragile, cores, llm):
    arrays = {"return_logits": True, "return_prompt_logits": True, "return_hidden_states": True}
    prompts = [list(range(10, 80)), "the rain", "b", "c"]
    params = [
        sampled(12, n=2, logprobs=2, prompt_logprobs=2, **arrays),
        sampled(20, stop="never said", repetition_penalty=1.5, frequency_penalty=1, min_tokens=9),
        sampled(20, structured_outputs=StructuredOutputsParams(regex="[a-c]{9}-[0-9]{9}")),
        sampled(0, prompt_logprobs=0),
    ]
    cores.lose_on_receive = lambda message: cores.all[-1].num_updates == 3
    with fragile(max_num_batched_tokens=16, max_num_seqs=8) as engine:
        outputs = generate(engine, prompts, params)
        stats = engine.stats()
    resumed = [request for core in cores.all[1:] for added in core.added for request in added]
    assert any(r.choices[0].token_ids and r.grammar for r in resumed)
    assert any(0 < r.outputs.prompt_from < 70 for r in resumed)
    assert bits(outputs) == bits(generate(llm, prompts, params))
    assert stats.restarts == len(cores.all) - 1
    assert stats.generation_tokens == sum(len(c.token_ids) for o in outputs for c in o.outputs)


def test_a_costly_grammar_that_succeeds_in_calm_succeeds_after_a_crash(fragile, cores, llm):
    """By token 50 one mask is over budget for a lexer that has not computed the earlier ones."""
    costly = StructuredOutputsParams(regex="([a-z]{1,40} ?){1,500}")
    params = sampled(55, structured_outputs=costly, logit_bias={EOS: -99})
    cores.lose_on_receive = lambda message: cores.all[-1].num_updates == 50
    with fragile() as engine:
        assert bits([one(engine, "a", params)]) == bits([one(llm, "a", params)])
    assert len(cores.all[1].added[0][0].choices[0].token_ids) > 45


def test_choices_share_their_prompt_and_parameters_after_a_crash_too(fragile, cores):
    prompt = {"prompt_token_ids": [300] * 900, "cache_salt": "s" * 5000}
    params = sampled(3, n=100, logit_bias=dict.fromkeys(range(VOCAB_SIZE), 0.5))
    cores.lose_on_receive = lambda message: isinstance(message, Updates) and len(cores.all) == 1
    with fragile(max_num_seqs=8) as engine:
        assert len(one(engine, prompt, params).outputs) == 100
    assert [len(msgspec.msgpack.encode(core.added)) // 10_000 for core in cores.all] == [1, 1]


def test_large_requests_reach_the_core_a_few_at_a_time(fragile, cores, monkeypatch):
    monkeypatch.setattr(routing, "_MAX_CORE_BYTES", 25_000)
    with fragile() as engine:
        generate(engine, [{"prompt": "a", "cache_salt": "s" * 10_000}] * 20, sampled(2))
    assert max(map(len, cores.all[0].added)) == 3


@pytest.mark.parametrize("direction", ["to the core", "from the core"])
def test_a_failed_send_fails_its_request_alone(tiny, llm, monkeypatch, direction):
    owner = Replica if direction == "to the core" else ZmqLink
    send_now = owner.send

    def send(self, message):
        ids = [request.choices[0].id for request in getattr(message, "requests", ())]
        ids += [update.id for update in getattr(message, "updates", ()) if update.token_ids]
        if 1 in ids:
            raise MemoryError
        send_now(self, message)

    expected = bits(generate(llm, ["a", "c"], sampled()))
    monkeypatch.setattr(owner, "send", send)
    with start(tiny()) as engine:
        with pytest.raises(RequestFailedError, match=r"index 1 .* sen.* out of memory") as failure:
            generate(engine, ["a", "b", "c"], sampled())
        assert is_idle(engine.stats())
    assert bits(filter(None, failure.value.outputs)) == expected


def test_a_full_disk_during_a_restart_costs_a_pause(fragile, cores, llm, caplog):
    with fragile() as engine:
        cores.launch_failure = OSError(errno.ENOSPC, "No space left on device")
        cores.kill()
        wait_until(lambda: "No space left" in caplog.text)
        engine.reset_prefix_cache()
        assert engine.stats().restarts == 1
        cores.launch_failure = None
        assert bits([one(engine, "a", sampled())]) == bits([one(llm, "a", sampled())])


def test_a_disk_that_stays_full_ends_in_the_cause(fragile, cores, monkeypatch):
    monkeypatch.setattr(supervisor, "_MAX_LAUNCH_TRIES", 2)
    with fragile() as engine, pytest.raises(EngineDeadError, match="No space left"):
        cores.launch_failure = OSError(errno.ENOSPC, "No space left on device")
        cores.kill()
        one(engine, "a", sampled())


def test_a_likelihood_goes_on_from_the_rows_it_has(fragile, cores, llm):
    pairs = [([5] * 9, list(range(20, 90)))]
    cores.lose_on_receive = lambda message: cores.all[0].num_updates == 3 and len(cores.all) == 1
    with fragile(max_num_batched_tokens=16, max_num_seqs=8) as engine:
        [scored] = engine.loglikelihood(pairs, use_tqdm=False)
    assert [core.added[0][0].outputs.prompt_from for core in cores.all] == [8, 32]
    assert scored.token_logprobs == llm.loglikelihood(pairs, use_tqdm=False)[0].token_logprobs


def test_pooling_survives_a_crash(fragile, cores, llm):
    arguments = [[7] * 50, [8] * 3], PoolingParams(task="token_embed"), False
    cores.lose_on_receive = lambda message: isinstance(message, Updates) and len(cores.all) == 1
    with fragile(max_num_batched_tokens=16, max_num_seqs=8) as engine:
        encoded = engine.encode(*arguments)
    assert len(cores.all) == 2
    assert [o.outputs for o in encoded] == [o.outputs for o in llm.encode(*arguments)]


def test_a_stream_repeats_and_drops_nothing_whatever_its_reader_edits(fragile, cores, llm):
    async def read_and_edit():
        deltas = []
        async for output in engine.generate("a", params):
            output.prompt_token_ids.append(5)
            output.sampling_params.max_tokens = 1
            deltas += output.outputs
        return deltas

    cores.lose_on_receive = lambda message: cores.all[-1].num_updates == 8
    params = sampled(30, output_kind=RequestOutputKind.DELTA)
    with fragile(face=AsyncLLM) as engine:
        deltas = asyncio.run(read_and_edit())
    [whole] = one(llm, "a", params).outputs
    assert len(cores.all) == 5
    assert "".join(delta.text for delta in deltas) == whole.text
    assert [i for delta in deltas for i in delta.token_ids] == whole.token_ids


def test_a_request_that_kills_the_core_each_time_fails_alone(fragile, cores, llm):
    cores.lose_on_send = lambda message: (
        isinstance(message, Add)
        and any(POISON in request.prompt_token_ids for request in message.requests)
    )
    prompts = [[5], [6, POISON], [7], [8]]
    with fragile() as engine:
        with pytest.raises(RequestFailedError, match=r"index 1 .* alone: killed on cue") as failure:
            generate(engine, prompts, sampled())
        assert [max(map(len, core.added)) for core in cores.all] == [4, 4, 1, 1, 1]
        generate(engine, [[5], [6]], sampled())
        assert len(cores.all[-1].added[-1]) == 2
        assert is_idle(engine.stats())
    others = [output for output in failure.value.outputs if output]
    assert bits(others) == bits(generate(llm, [[5], [7], [8]], sampled()))


def test_requests_that_crash_only_together_all_finish(fragile, cores, llm):
    cores.lose_on_send = lambda message: isinstance(message, Add) and len(message.requests) > 1
    with fragile() as engine:
        assert bits(generate(engine, ["a", "b", "c"], sampled())) == bits(
            generate(llm, ["a", "b", "c"], sampled())
        )
    assert len(cores.all) == 3


def test_an_idle_core_is_replaced_and_counts_go_on(fragile, cores):
    with fragile() as engine:
        for round_number in range(1, 2 + supervisor.MAX_FAILED_STARTS):
            one(engine, "a", sampled(3))
            assert engine.stats().steps == 3 * round_number
            cores.kill()
            wait_until(lambda: len(cores.all) > round_number)  # noqa: B023
        assert engine.stats().restarts == round_number


def test_a_restart_keeps_the_pool_that_requests_were_admitted_against(fragile, cores, monkeypatch):
    with fragile() as engine:
        before = engine.stats().kv_blocks_total
        monkeypatch.setattr("samebit.workers.sizing.available_memory", lambda: 2**16)
        cores.kill()
        one(engine, [5] * 1000, sampled(1))
        assert (engine.stats().restarts, engine.stats().kv_blocks_total) == (1, before)


def test_restarts_that_keep_failing_end_in_the_cause(fragile, cores):
    with fragile() as engine:
        cores.start_failure = "out of memory"
        cores.kill()
        for call in (lambda: one(engine, "a", sampled()), engine.stats):
            with pytest.raises(EngineDeadError, match="keep failing: out of memory"):
                call()
    assert len(cores.all) <= 1 + supervisor.MAX_FAILED_STARTS


def test_a_core_on_a_thread_is_not_restarted(cores, tiny, monkeypatch):
    with start(tiny()) as engine:
        monkeypatch.setattr(Worker, "collect", lambda self: 1 / 0)
        for _ in range(2):
            with pytest.raises(EngineDeadError, match="ZeroDivisionError"):
                one(engine, "a", sampled())
    assert len(cores.all) == 1


def test_an_update_waits_for_open_requests_and_holds_back_new_ones(tiny, llm):
    new_weights = tiny(seed=1)
    params = sampled(1000, n=2, output_kind=RequestOutputKind.FINAL_ONLY)

    async def run():
        async with start(tiny(), face=AsyncLLM) as engine:
            early = engine.submit(await engine.prepare(["a"], params))
            (staged := engine._client.updates.begin()).add(new_weights)
            update = engine._client.update_weights(staged)
            late = engine.submit(await engine.prepare(["a"], replace(params, n=1)))
            stats = await engine.stats()
            assert (stats.running + stats.waiting, update.done()) == (3, False)
            return [(await anext(stream))[1] for stream in (early, late)]

    early, late = asyncio.run(run())
    assert bits([early]) == bits([one(llm, "a", params)])
    with start(tiny(seed=1)) as fresh:
        assert bits([late]) == bits([one(fresh, "a", replace(params, n=1))])


def test_a_crash_during_or_after_an_update_keeps_the_new_weights(fragile, cores, tiny):
    with fragile() as engine, start(tiny(seed=1), multiprocess=False) as fresh:
        del cores.all[1]
        cores.lose_on_receive = lambda message: len(cores.all) == 1 and isinstance(message, Reply)
        engine.update_weights(tiny(seed=1))
        assert len(cores.all) == 2
        cores.kill()
        assert bits([one(engine, "a", sampled())]) == bits([one(fresh, "a", sampled())])
        assert len(cores.all) == 3


def test_an_update_that_always_crashes_fails_and_the_old_weights_serve(fragile, cores, tiny, llm):
    cores.lose_on_send = lambda message: isinstance(message, UpdateWeights)
    with fragile() as engine:
        with pytest.raises(RuntimeError, match="old weights stay: killed on cue"):
            engine.update_weights(tiny(seed=1))
        assert bits([one(engine, "a", sampled())]) == bits([one(llm, "a", sampled())])


def test_staged_updates_are_kept_only_while_they_are_needed(fragile, cores, tiny):
    weights = tensors_of(tiny(seed=1))
    with fragile() as engine:
        scratch, counts = engine._client.updates.scratch, []
        for names in ([NORM, HEAD], [NORM], [NORM], [HEAD], [NORM, HEAD]):
            engine.update_weights({name: weights[name] + len(counts) for name in names})
            counts.append(len(os.listdir(scratch)))
            expected = bits([one(engine, "a", sampled(2))])
            cores.kill()
            assert bits([one(engine, "a", sampled(2))]) == expected
        with pytest.raises(ValueError, match=NORM):
            engine.update_weights({NORM: torch.ones(3)})
        assert [*counts, len(os.listdir(scratch))] == [1, 2, 2, 2, 1, 1]
    assert not os.path.exists(scratch)
