"""A model's generation_config.json is followed, or the requests that rely on it are refused."""

import pytest

from samebit import RequestError, SamplingParams
from samebit.frontend.exactness.records import from_record, to_record
from tests.checkpoints import edited
from tests.engines import greedy, one, start

NAME = "generation_config.json"


def test_suppressed_tokens_are_a_recorded_parameter_that_a_request_may_override(
    tiny, tmp_path, llm
):
    older = one(llm, "a", greedy(4))
    first = older.outputs[0].token_ids[0]
    with start(edited(tiny(), tmp_path / "m", NAME, suppress_tokens=[first, 9999])) as engine:
        suppressed = one(engine, "a", greedy(4))
        assert first not in suppressed.outputs[0].token_ids
        assert suppressed.sampling_params.suppress_tokens == [first, 9999]
        assert one(engine, "a", None).sampling_params.suppress_tokens == [first, 9999]
        assert one(engine, "a", greedy(4, suppress_tokens=[])).outputs == older.outputs
        record = to_record(older)
        del record["sampling_params"]["suppress_tokens"]  # as earlier releases wrote it
        assert all(engine.verify([from_record(record), suppressed]))
        with pytest.raises(RequestError, match="suppress_tokens bans all of allowed_token_ids"):
            one(engine, "a", greedy(allowed_token_ids=[first]))
    assert all(llm.verify([from_record(to_record(suppressed))]))


def test_do_sample_false_is_greedy_unless_a_temperature_is_given(tiny, tmp_path, llm):
    settings = dict(do_sample=False, temperature=0.7, presence_penalty=0.5, stop_strings=["zz"])
    folder = edited(tiny(), tmp_path / "m", NAME, **settings)
    expected = SamplingParams(temperature=0, presence_penalty=0.5, stop=["zz"])
    with start(folder) as engine:
        assert engine.get_default_sampling_params() == expected
        assert one(engine, "a", None).outputs == one(llm, "a", expected).outputs
    with start(folder, override_generation_config=dict(temperature=0.3)) as engine:
        assert engine.get_default_sampling_params().temperature == 0.3


def test_a_setting_that_cannot_be_followed_refuses_only_those_who_take_the_defaults(tiny, tmp_path):
    folder = edited(tiny(), tmp_path / "m", NAME, num_beams=1, no_repeat_ngram_size=3, top_k=3)
    with start(folder) as engine:
        with pytest.raises(RequestError, match=r'config=\{"no_repeat_ngram_size": null\}'):
            one(engine, "a", None)
        assert one(engine, "a", SamplingParams(max_tokens=1)).finished
    with start(folder, override_generation_config=dict(no_repeat_ngram_size=None)) as engine:
        assert one(engine, "a", None).sampling_params.top_k == 3
