"""A core or rank is lost, and callers see the bits of a calm run."""

import asyncio
import functools
import shutil
import signal

import pytest

from samebit import LLM, AsyncLLM, EngineDeadError, RequestFailedError, SamplingParams
from scripts.chaos import run_chaos
from tests.checkpoints import tensors_of
from tests.processes import cores, has_ended, ranks, wait_until
from tests.traffic import KINDS, NGRAM, mixed_requests, run_offline, start_all

ENGINE = dict(num_threads=1, speculative_config=NGRAM, max_num_batched_tokens=32, stall_timeout=1)
CALM = dict(num_threads=1, speculative_config=False)
REQUESTS = mixed_requests(len(KINDS), length=30)
POISON = [101, 102, 103, 104]
slow = functools.partial(pytest.param, marks=pytest.mark.slow)


@pytest.fixture(scope="module")
def calm(tiny):
    with LLM(tiny(), **CALM) as llm:
        return run_offline(llm, REQUESTS)


def strike_at(in_children, folder, steps, action, victim="True"):
    """The n-th core to start is struck at its step `steps[n]`. Returns a list of those strikes."""
    in_children(f"""
        import itertools
        count, steps = itertools.count(), {steps}
        life = len(os.listdir('{folder}'))

        @before('submit')
        def strike(step):
            if {victim} and life < len(steps) and next(count) == steps[life]:
                with open(f'{folder}/{{life}}', 'w') as file:
                    print(sum(step.num_samples), sum(step.counts), file=file)
                {action}
    """)
    return lambda: [tuple(map(int, path.read_text().split())) for path in sorted(folder.iterdir())]


def send(name):
    return f"os.kill(os.getpid(), signal.{name})"


@pytest.mark.parametrize(
    ("size", "steps", "action"),
    [
        (1, (3, 8, 8, 8, 8, 8), send("SIGKILL")),
        (1, (20,), send("SIGSTOP")),
        (1, (20,), "raise MemoryError"),
        (2, (20,), send("SIGKILL")),
        slow(2, (20,), send("SIGSTOP")),
        slow(2, (20,), "raise MemoryError"),
        slow(2, (20,), "os.kill(os.getppid(), signal.SIGKILL)"),
        slow(2, (20,), "os.kill(os.getppid(), signal.SIGSTOP)"),
    ],
)
def test_streams_go_on_with_the_same_bits(tiny, calm, in_children, tmp_path, size, steps, action):
    async def main():
        async with AsyncLLM(tiny(), tensor_parallel_size=size, **ENGINE) as engine:
            results, end = start_all(engine, REQUESTS)
            await end
            return results, await engine.stats()

    victim = "True" if size == 1 else "'rank-1' in ' '.join(sys.orig_argv)"
    strikes = strike_at(in_children, tmp_path, steps, action, victim)
    results, stats = asyncio.run(main())
    assert results == calm
    assert stats.restarts == len(strikes()) == len(steps)
    assert any(0 < samples < tokens for samples, tokens in strikes()), "mid-prompt and mid-output"
    assert stats.draft_tokens_accepted > 0
    assert stats.kv_blocks_free == stats.kv_blocks_total


def test_a_prompt_read_halfway_delivers_each_row_once(tiny, in_children, tmp_path):
    params = SamplingParams(
        max_tokens=2,
        seed=1,
        prompt_logprobs=2,
        return_prompt_logits=True,
        return_hidden_states=True,
    )
    requests = [({"prompt_token_ids": list(range(3, 303))}, params)]
    with LLM(tiny(), **CALM) as llm:
        expected = run_offline(llm, requests)
    strikes = strike_at(in_children, tmp_path, (4, 7), send("SIGKILL"))
    with LLM(tiny(), **ENGINE) as llm:
        assert run_offline(llm, requests) == expected
    assert strikes() == [(0, 32), (0, 32)]


@pytest.mark.parametrize(
    ("size", "kind", "number"),
    [(1, cores, signal.SIGKILL), (1, cores, signal.SIGSTOP), slow(2, ranks, signal.SIGKILL)],
)
def test_an_idle_engine_recovers_unasked(tiny, calm, own_processes, size, kind, number):
    with LLM(tiny(), tensor_parallel_size=size, **ENGINE) as llm:
        old = own_processes()
        own_processes(kind)[0].send_signal(number)
        wait_until(lambda: set(own_processes(cores)) - set(old))
        assert all(map(has_ended, old))
        assert run_offline(llm, REQUESTS) == calm
        assert llm.stats().restarts == 1


@pytest.mark.parametrize("tokens_before", [0, 5])
def test_a_request_that_kills_the_engine_each_time_fails_alone(
    tiny, calm, in_children, tokens_before
):
    in_children(f"""
        poisoned = {{}}

        @before('submit')
        def strike(step):
            poisoned.update({{a.slot: a.token_ids[:4] == {POISON} for a in step.admits}})
            for slot, start, count in zip(step.slots, step.starts, step.counts):
                if poisoned[slot] and start + count >= 4 + {tokens_before}:
                    os.abort()
    """)
    poison = {"prompt_token_ids": POISON}, SamplingParams(max_tokens=20, ignore_eos=True)

    async def main():
        async with AsyncLLM(tiny(), **ENGINE) as engine:
            _, first = start_all(engine, REQUESTS[:5])
            _, culprit = start_all(engine, [poison])
            _, last = start_all(engine, REQUESTS[5:])
            with pytest.raises(RequestFailedError, match="SIGABRT"):
                await culprit
            assert await first + await last == calm
            assert await start_all(engine, REQUESTS)[1] == calm

    asyncio.run(main())


@pytest.mark.parametrize("change", ["replaced", "removed"])
def test_changed_files_end_the_engine_with_the_cause(tiny, tmp_path, own_processes, change):
    async def main():
        async with AsyncLLM(str(folder), **ENGINE) as engine:
            (folder / "model.safetensors").unlink()
            if change == "replaced":
                shutil.copy(f"{tiny(seed=1)}/model.safetensors", folder)
            own_processes(cores)[0].kill()
            cause = "files have changed" if change == "replaced" else "cannot load.*safetensors"
            with pytest.raises(EngineDeadError, match=cause):
                await start_all(engine, REQUESTS[:1])[1]
            with pytest.raises(EngineDeadError, match=cause):
                await engine.check_health()

    folder = shutil.copytree(tiny(), tmp_path / "model")
    asyncio.run(main())


def test_restarts_that_keep_failing_end_the_engine_with_the_cause(tiny, in_children, own_processes):
    with LLM(tiny(), **ENGINE) as llm:
        in_children("os._exit(9)")
        own_processes(cores)[0].kill()
        with pytest.raises(EngineDeadError, match="exited with code 9"):
            llm.generate("Hello", use_tqdm=False)


@pytest.mark.parametrize("size", [1, slow(2)])
def test_a_restart_keeps_updated_weights(tiny, calm, own_processes, size):
    tensors = tensors_of(tiny(seed=1))
    with LLM(tiny(seed=1), **CALM) as llm:
        expected = run_offline(llm, REQUESTS)
    with LLM(tiny(), tensor_parallel_size=size, **ENGINE) as llm:
        for half in (0, 1):
            llm.update_weights(list(tensors.items())[half::2])
        own_processes()[-1].kill()
        assert run_offline(llm, REQUESTS) == expected != calm
        assert llm.stats().restarts == 1


def test_a_crash_during_an_update_never_goes_back_silently(tiny, calm, in_children, tmp_path):
    with LLM(tiny(seed=1), **CALM) as llm:
        updated = run_offline(llm, REQUESTS)
    in_children(f"""
        @before('update_weights')
        def strike(folder):
            if not os.path.exists('{tmp_path}/struck'):
                os.mkdir('{tmp_path}/struck')
                os.abort()
    """)
    with LLM(tiny(), **ENGINE) as llm:
        try:
            llm.update_weights(tiny(seed=1))
            expected = updated
        except RuntimeError as error:
            assert "SIGABRT" in str(error)
            expected = calm
        assert run_offline(llm, REQUESTS) == expected
        assert llm.stats().restarts == 1


@pytest.mark.parametrize(("size", "requests", "faults"), [(1, 120, 6), slow(2, 60, 4)])
def test_chaos_changes_no_result(tiny, size, requests, faults):
    report = asyncio.run(run_chaos(tiny(), size, requests, faults, seed=0))
    assert report.problems == []
    assert min(report.kills_on_a_full_disk, report.over_budget) > 0
    assert min(report.kills, report.stalls, report.cancelled, report.interrupted) > 0


def test_a_killed_replica_changes_no_result(tiny, own_processes, calm):
    async def run():
        async with AsyncLLM(tiny(), data_parallel_size=2, **ENGINE) as engine:
            results, ended = start_all(engine, REQUESTS)
            await asyncio.sleep(0)
            own_processes(cores)[0].kill()
            await ended
            return results, (await engine.stats()).restarts

    assert asyncio.run(run()) == (calm, 1)
