"""data_parallel_size: routing, losses and weight updates, with cores that are lost on cue."""

import pytest

from samebit import EngineDeadError, RequestFailedError, StructuredOutputsParams
from samebit.engine_core.protocol import Add
from samebit.frontend.core_client import supervisor
from tests.checkpoints import tensors_of
from tests.engines import bits, generate, is_idle, one, sampled, start
from tests.processes import wait_until

PROMPTS = [[5 + i] * (3 + i) for i in range(8)]


@pytest.fixture
def pair(cores, tiny):
    with start(tiny(), multiprocess=True, data_parallel_size=2, max_num_seqs=16) as engine:
        yield engine


def given(core):
    """The prompt of each sequence that a core was sent."""
    return [r.prompt_token_ids for added in core.added for r in added for _ in r.choices]


def test_replicas_divide_prompts_and_choices_and_give_the_same_bits(pair, cores, llm):
    constraint = StructuredOutputsParams(regex="[a-c]{9}")
    for prompts, params in [
        (PROMPTS, sampled(structured_outputs=constraint)),
        (["the rain"], sampled(n=6, logprobs=1, prompt_logprobs=1)),
    ]:
        assert bits(generate(pair, prompts, params)) == bits(generate(llm, prompts, params))
    assert [len(given(core)) for core in cores.all] == [7, 7]
    stats = pair.stats()
    assert is_idle(stats) and stats.generation_tokens > 6 * 8
    assert (stats.replicas_ready, len(stats.weight_bytes)) == (2, 2)


def test_a_request_goes_where_its_prefix_is_cached_unless_that_replica_is_overloaded(pair, cores):
    first, second = [7] * 300, [8] * 300
    generate(pair, [first, second], sampled(1))
    for prompt in (second, second, first, first, second):
        assert one(pair, [*prompt, 9], sampled(1)).num_cached_tokens == 288
    before = [len(given(core)) for core in cores.all]
    generate(pair, [[*first, i] for i in range(12)], sampled(1))
    assert [len(given(core)) - n for core, n in zip(cores.all, before, strict=True)] == [6, 6]
    pair.reset_prefix_cache()
    assert [o.num_cached_tokens for o in generate(pair, [first, second], sampled(1))] == [0, 0]


def test_a_lost_replicas_requests_finish_elsewhere_before_it_is_back(pair, cores, llm):
    cores.launch_failure = OSError("not yet")
    doomed = cores.all[1]
    cores.lose_on_receive = lambda m: m is doomed.last_message and doomed.num_updates == 5
    params = sampled(20, n=2, logprobs=0)
    assert bits(generate(pair, PROMPTS, params)) == bits(generate(llm, PROMPTS, params))
    assert (pair.stats().restarts, pair.stats().replicas_ready) == (1, 1)
    cores.launch_failure = None
    wait_until(lambda: pair.stats().replicas_ready == 2)
    generate(pair, PROMPTS, sampled(1))
    assert len(given(cores.all[2])) == 4


def test_a_replica_that_is_given_up_ends_nothing_but_the_last_one_does(
    pair, cores, monkeypatch, caplog
):
    monkeypatch.setattr(supervisor, "_MAX_LAUNCH_TRIES", 1)
    cores.launch_failure = OSError("no node")
    cores.all[0].lose()
    wait_until(lambda: "replica 0 was lost, and no new core can start" in caplog.text)
    assert len(generate(pair, PROMPTS, sampled())) == 8
    cores.all[1].lose()
    with pytest.raises(EngineDeadError, match=r"replica 1 .* no node"):
        one(pair, "a", sampled())


def test_a_request_that_kills_every_replica_in_turn_fails_alone(pair, cores, llm):
    cores.lose_on_send = lambda message: (
        isinstance(message, Add)
        and any(request.prompt_token_ids == PROMPTS[2] for request in message.requests)
    )
    with pytest.raises(RequestFailedError, match="index 2") as failure:
        generate(pair, PROMPTS, sampled())
    expected = generate(llm, PROMPTS[:2] + PROMPTS[3:], sampled())
    assert bits(filter(None, failure.value.outputs)) == bits(expected)


def test_updates_reach_every_replica_even_one_that_was_loading_meanwhile(pair, cores, tiny):
    tensors = tensors_of(tiny(seed=1))
    head = {"lm_head.weight": tensors.pop("lm_head.weight")}
    pair.update_weights(tiny(seed=2))
    cores.may_be_ready.clear()
    cores.all[1].lose()
    wait_until(lambda: len(cores.all) == 3 and cores.all[2].last_message)
    pair.update_weights(tensors)
    pair.update_weights(head)
    cores.may_be_ready.set()
    wait_until(lambda: pair.stats().replicas_ready == 2)
    outputs = generate(pair, PROMPTS, sampled(logprobs=0))
    assert (len(cores.all), len(given(cores.all[2]))) == (3, 4)
    with start(tiny(seed=1)) as fresh:
        assert bits(outputs) == bits(generate(fresh, PROMPTS, sampled(logprobs=0)))


def test_replicas_of_several_ranks_on_threads_take_an_update(tiny, llm):
    with start(tiny(seed=1), data_parallel_size=2, tensor_parallel_size=2) as engine:
        engine.update_weights(tiny())
        assert bits(generate(engine, PROMPTS, sampled())) == bits(generate(llm, PROMPTS, sampled()))
        assert len(engine.stats().weight_bytes) == 4
