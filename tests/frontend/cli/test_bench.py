import json

import pytest

from samebit.frontend.cli.workloads import WORKLOADS

QUICK = ["--rounds", "1", "--num-threads", "1"]


def test_every_workload_is_reported_with_its_latencies(tiny, samebit):
    model = tiny(max_position_embeddings=4224, num_hidden_layers=1, num_attention_heads=2)
    status, out, _ = samebit("bench", model, "--json", *QUICK)
    results = {r["workload"]: r for r in map(json.loads, out.splitlines())}
    assert status == 0 and list(results) == list(WORKLOADS)
    assert results["prefill"]["between_tokens_ms"] is None
    for name, result in results.items():
        whole_ms = 1000 * WORKLOADS[name].counted_tokens / result["tokens_per_second"]
        assert 0 < result["first_token_ms"]["median"] <= result["first_token_ms"]["p99"] <= whole_ms
        if name != "prefill":
            assert 0 < result["between_tokens_ms"]["p99"] < whole_ms


def test_a_workload_that_does_not_fit_is_skipped_with_the_reason(tiny, samebit):
    status, out, err = samebit("bench", tiny(), "--workload=long", "--workload=single", *QUICK)
    assert status == 0 and out.splitlines()[-1].split()[:4] == ["single", "1", "32", "128"]
    assert "skipped long: it needs 4,224 tokens but max_model_len is 1,024" in err


@pytest.mark.parametrize(
    ("family", "flags", "message"),
    [
        ("llama", ["--rounds", "0"], "--rounds"),
        ("llama", ["--workload", "long"], "no workload fits"),
        ("bert", [], "needs a model that generates"),
    ],
)
def test_a_run_that_cannot_measure_anything_is_an_error(tiny, samebit, family, flags, message):
    status, _, err = samebit("bench", tiny(family), *QUICK, *flags)
    assert status == 2 and message in err


def test_no_two_rounds_or_requests_share_a_first_block():
    rounds = [w.prompts(1000, seed) for w in WORKLOADS.values() for seed in range(3)]
    openings = [tuple(prompt[:16]) for prompts in rounds for prompt in prompts]
    assert len(set(openings)) == len(openings)
