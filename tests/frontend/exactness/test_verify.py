import asyncio
import copy
import math
import shutil
from dataclasses import replace

import pytest

from samebit import AsyncLLM, Logprob, SamplingParams, load_outputs, save_outputs
from tests.checkpoints import EOS, VOCAB_SIZE
from tests.engines import NGRAM, generate, start, verify

PROMPT = "the rain in the north is "
FULL = SamplingParams(
    seed=3,
    max_tokens=20,
    ignore_eos=True,
    repetition_penalty=1.3,
    logprobs=2,
    prompt_logprobs=1,
    return_logits=True,
    return_prompt_logits=True,
    return_hidden_states=True,
)


@pytest.fixture(scope="module")
def ids(llm):
    return lambda *tokens: llm.tokenizer.convert_tokens_to_ids(list(tokens))


@pytest.fixture(scope="module")
def results(llm, ids):
    """One for each way to choose tokens and each way to end."""
    letters = dict(allowed_token_ids=ids("a", "b", "c", "ea", "at"), seed=1, max_tokens=200)
    params = {
        "full": FULL,
        "greedy": SamplingParams(temperature=0, max_tokens=30, frequency_penalty=0.5),
        "unseeded": SamplingParams(top_k=20, top_p=0.9, min_p=0.01, logprobs=0),
        "negative seed": SamplingParams(seed=-5, logprobs=0),
        "choices": SamplingParams(n=3, seed=7, logprobs=0, ignore_eos=True),
        "-inf": SamplingParams(top_k=2, logprobs=4, logprobs_mode="processed_logprobs"),
        "eos": SamplingParams(seed=2, min_tokens=5, logit_bias={EOS: 100}, logprobs=0),
        "stop token": SamplingParams(**letters, stop_token_ids=ids("c"), min_tokens=4),
        "stop string": SamplingParams(**letters, stop="be", logprobs=1),
        "stop kept": SamplingParams(**letters, stop="be", include_stop_str_in_output=True),
        "prompt only": SamplingParams(max_tokens=0, prompt_logprobs=2),
        "no text": SamplingParams(detokenize=False, logprobs=1, logprob_token_ids=[9]),
    }
    outputs = dict(
        zip(params, generate(llm, [PROMPT] * len(params), [*params.values()]), strict=True)
    )
    [outputs["chat"]] = llm.chat([{"role": "user", "content": "hi"}], use_tqdm=False)
    [outputs["ids"]] = generate(llm, [{"prompt_token_ids": [5, 6, 7]}], SamplingParams())
    assert outputs["eos"].outputs[0].token_ids[5:] == [EOS]
    assert outputs["stop token"].outputs[0].stop_reason == ids("c")[0]
    assert outputs["stop string"].outputs[0].stop_reason == "be"
    assert -math.inf in [entry.logprob for entry in outputs["-inf"].outputs[0].logprobs[0].values()]
    return outputs


def verdict_after(llm, output, edit):
    """Also shows that a false claim does not harm the true ones around it."""
    claim = copy.deepcopy(output)
    edit(claim)
    before, verdict, after = verify(llm, [output, claim, output])
    assert before.ok and after.ok
    return verdict


def cut(choice, count, **changes):
    choice.token_ids, choice.cumulative_logprob = choice.token_ids[:count], None
    choice.logprobs = choice.logprobs and choice.logprobs[:count]
    vars(choice).update(changes)


@pytest.mark.parametrize(
    "args",
    [
        dict(multiprocess=True, num_threads=2),
        dict(tensor_parallel_size=3),
        dict(isa="portable"),
        dict(max_num_batched_tokens=7, block_size=4, speculative_config=NGRAM),
        pytest.param(dict(multiprocess=True, tensor_parallel_size=2), marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_true_results_verify_from_a_file_on_any_other_engine(tiny, results, tmp_path, args):
    save_outputs(results.values(), tmp_path / "saved.jsonl")
    with start(tiny(), **args) as other:
        verdicts = verify(other, load_outputs(tmp_path / "saved.jsonl"))
        stats = other.stats()
    assert len(stats.weight_bytes) == args.get("tensor_parallel_size", 1)
    assert stats.cpu_isa == args.get("isa", stats.cpu_isa)
    assert {
        name: (v.ok, v.first_mismatch, v.reason) for name, v in zip(results, verdicts, strict=True)
    } == (dict.fromkeys(results, (True, None, None)))


def test_a_long_output_is_verified_in_a_pass_or_two(llm):
    outputs = generate(llm, PROMPT, SamplingParams(max_tokens=150, ignore_eos=True))
    llm.reset_prefix_cache()
    steps = llm.stats().steps
    assert verify(llm, outputs)[0].ok
    assert llm.stats().steps - steps <= 3


def change_token(choice, at):
    choice.token_ids[at] = (choice.token_ids[at] + 1) % VOCAB_SIZE


def nudge(entry):
    entry.logprob = math.nextafter(entry.logprob, 0)


EDITS = {
    "token": (change_token, "the model chose"),
    "id too large": (lambda c, at: c.token_ids.__setitem__(at, 2**70), "token "),
    "id negative": (lambda c, at: c.token_ids.__setitem__(at, -1), "token "),
    "logprob": (lambda c, at: nudge(c.logprobs[at][c.token_ids[at]]), "logprobs"),
    "top logprob": (lambda c, at: nudge([*c.logprobs[at].values()][-1]), "logprobs"),
    "rank": (lambda c, at: setattr(c.logprobs[at][c.token_ids[at]], "rank", 999), "logprobs"),
    "decoded token": (
        lambda c, at: setattr(c.logprobs[at][c.token_ids[at]], "decoded_token", "xyz"),
        "logprobs",
    ),
    "entry added": (lambda c, at: c.logprobs[at].update({999: Logprob(-1.0)}), "logprobs"),
    "entry dropped": (lambda c, at: c.logprobs[at].popitem(), "logprobs"),
    "logit": (lambda c, at: c.logits[at, 7].add_(1e-3), "logits"),
    "state": (lambda c, at: c.hidden_states[at, 0].neg_(), "hidden_states"),
}


@pytest.mark.parametrize("name", EDITS)
def test_one_change_is_found_at_its_position(llm, results, name):
    edit, reason = EDITS[name]
    for at in (0, 11, 19):
        verdict = verdict_after(llm, results["full"], lambda c, at=at: edit(c.outputs[0], at))
        assert (verdict.ok, verdict.first_mismatch, bool(verdict)) == (False, at, False)
        assert reason in verdict.reason and not verdict.other_fingerprint


def test_the_earliest_of_two_changes_is_named(llm, results):
    def edit(claim):
        change_token(claim.outputs[0], 9)
        nudge([*claim.outputs[0].logprobs[4].values()][-1])

    assert verdict_after(llm, results["full"], edit).first_mismatch == 4


def test_a_change_in_one_of_several_choices_names_the_choice(llm, results):
    verdict = verdict_after(llm, results["choices"], lambda c: change_token(c.outputs[2], 6))
    assert (verdict.ok, verdict.choice, verdict.first_mismatch) == (False, 2, 6)


def set_choice(**changes):
    return lambda claim: vars(claim.outputs[0]).update(changes)


def set_claim(**changes):
    return lambda claim: vars(claim).update(changes)


@pytest.mark.parametrize(
    ("name", "edit", "reason"),
    [
        ("greedy", set_choice(text="Something else"), "the text differs from character 0"),
        ("stop kept", lambda c: set_choice(text=c.outputs[0].text + " ")(c), "the text differs"),
        ("stop string", lambda c: set_choice(text=c.outputs[0].text + "be")(c), "the text differs"),
        ("full", set_choice(finish_reason="stop"), "finish_reason is 'stop'"),
        ("full", set_choice(finish_reason="abort"), "finish_reason is 'abort'"),
        ("eos", set_choice(finish_reason="length"), "finish_reason is 'length'"),
        ("stop string", set_choice(stop_reason="x"), "stop_reason is 'x'"),
        ("full", set_choice(cumulative_logprob=-1.0), "cumulative_logprob is -1.0"),
        ("full", set_claim(prompt=PROMPT + "not "), "prompt's text"),
        ("full", lambda c: nudge([*c.prompt_logprobs[3].values()][-1]), "of prompt token 3"),
        ("full", lambda c: c.prompt_logits[2, 0].neg_(), "prompt_logits of prompt token 2"),
        ("full", lambda c: c.prompt_hidden_states[0].zero_(), "states of prompt token 0"),
        ("full", set_claim(seed=4), "its seed is 4"),
        ("choices", lambda c: c.outputs.pop(), "not the 3 that it asked for"),
        ("ids", set_claim(prompt_token_ids=[VOCAB_SIZE]), "cannot run the request"),
        ("ids", set_claim(prompt_token_ids=[]), "cannot run the request"),
        ("ids", set_claim(sampling_params=None), "malformed"),
        ("ids", set_claim(outputs=None), "malformed"),
        ("ids", set_choice(token_ids=["a"]), "malformed"),
        ("ids", set_choice(text=None), "malformed"),
        ("full", set_choice(logprobs=[7] * 20), "malformed"),
        ("ids", lambda c: setattr(c.sampling_params, "temperature", -1), "temperature"),
    ],
)
def test_a_fault_without_a_position_is_named(llm, results, name, edit, reason):
    verdict = verdict_after(llm, results[name], edit)
    assert (verdict.ok, verdict.first_mismatch) == (False, None)
    assert reason in verdict.reason


@pytest.mark.parametrize("change", [dict(seed=4), dict(temperature=3.0), dict(top_k=1)], ids=str)
def test_a_result_does_not_verify_under_other_parameters(llm, results, change):
    output = results["choices"]
    params = replace(output.sampling_params, **change)
    verdict = verdict_after(llm, output, set_claim(sampling_params=params, seed=params.seed))
    assert not verdict.ok and verdict.first_mismatch is not None


@pytest.mark.parametrize("count", [0, 1, 7, 15])
def test_a_truncated_result_is_found_where_it_ends(llm, results, count):
    verdict = verdict_after(llm, results["choices"], lambda c: cut(c.outputs[0], count))
    assert (verdict.ok, verdict.first_mismatch) == (False, count)
    assert "the model went on" in verdict.reason


@pytest.mark.parametrize("name", ["full", "eos", "stop token", "stop string", "prompt only"])
def test_an_extended_result_is_found_where_the_model_ended(llm, results, name):
    verdict = verdict_after(llm, results[name], lambda c: c.outputs[0].token_ids.extend([9, 9]))
    assert (verdict.ok, verdict.first_mismatch) == (False, len(results[name].outputs[0].token_ids))
    assert "the model ended" in verdict.reason


def test_parts_that_a_result_lacks_are_not_asked_for(llm, results):
    def strip(claim):
        set_claim(prompt=None, prompt_logprobs=None, prompt_logits=None)(claim)
        set_choice(logprobs=None, cumulative_logprob=None, logits=None, hidden_states=None)(claim)

    assert verdict_after(llm, results["full"], strip).ok


def test_things_that_are_not_results_get_a_verdict(llm, results):
    verdicts = verify(llm, [None, results["ids"], {"text": "hi"}])
    assert [verdict.ok for verdict in verdicts] == [False, True, False]
    assert "not a RequestOutput" in verdicts[2].reason
    assert verify(llm, []) == []


def test_another_model_is_reported_as_such_and_a_moved_folder_is_not(tiny, llm, tmp_path):
    with start(tiny(seed=1)) as other:
        [foreign] = generate(other, PROMPT, FULL)
    [verdict] = verify(llm, [foreign])
    assert (verdict.ok, verdict.other_fingerprint, verdict.first_mismatch) == (False, True, None)
    assert foreign.fingerprint in verdict.reason and llm.fingerprint in verdict.reason
    [forged] = verify(llm, [replace(foreign, fingerprint=llm.fingerprint)])
    assert (forged.ok, forged.other_fingerprint, forged.first_mismatch) == (False, False, 0)
    with start(shutil.copytree(tiny(seed=1), tmp_path / "moved")) as moved:
        assert verify(moved, [foreign])[0].ok


def test_an_unfinished_result_is_right_as_far_as_it_goes(llm, results):
    """Here the text so far is every prefix that a stream could have shown."""
    [whole] = results["stop string"].outputs
    held = 0
    for count in range(len(whole.token_ids)):
        text = llm.tokenizer.decode(whole.token_ids[:count])
        held += text.endswith("b")
        for shown, ok in ((text.removesuffix("b"), True), (text + "x", False)):
            claim = copy.deepcopy(results["stop string"])
            cut(claim.outputs[0], count, text=shown, finish_reason="abort", stop_reason=None)
            [verdict] = verify(llm, [claim])
            assert verdict.ok == ok
            assert ("did not finish" in verdict.reason) == ok
    assert held


def test_async_llm_verifies_what_it_streamed_and_what_it_aborted(tiny):
    params = SamplingParams(n=2, seed=5, max_tokens=900, ignore_eos=True, logprobs=1)

    async def run():
        async with start(tiny(), face=AsyncLLM) as engine:
            seen = []
            async for output in engine.generate(PROMPT, params, "a"):
                seen.append(copy.deepcopy(output))
                if len(seen) == 8:
                    await engine.abort("a")
            return seen, await engine.verify(seen)

    seen, verdicts = asyncio.run(run())
    assert seen[-1].outputs[0].finish_reason == "abort"
    assert [v.reason for v in verdicts if not v.ok] == []
