import pytest

from samebit import PoolingParams, RequestFailedError, RequestOutputKind
from tests.engines import bits, generate, greedy, is_idle, one, sampled


def drain(engine):
    outputs = []
    while engine.has_unfinished_requests():
        outputs += engine.step()
    return outputs


def test_stepping_gives_what_generate_gives(llm):
    engine, params = llm.llm_engine, sampled(12, n=2, logprobs=1)
    for name in ("a", "b"):
        engine.add_request(name, name, params)
    engine.add_request("delta", "a", sampled(12, output_kind=RequestOutputKind.DELTA))
    engine.add_request("pooled", "a", PoolingParams(task="embed"))
    assert engine.get_num_unfinished_requests() == 4
    outputs = drain(engine)
    last = {output.request_id: output for output in outputs if output.finished}
    assert bits([last["a"], last["b"]]) == bits(generate(llm, ["a", "b"], params))
    pieces = [output.outputs[0].text for output in outputs if output.request_id == "delta"]
    assert "".join(pieces) == one(llm, "a", sampled(12)).outputs[0].text
    assert last["pooled"].outputs == llm.embed("a", use_tqdm=False)[0].outputs
    assert engine.step() == []


def test_an_aborted_or_failed_request_leaves_the_others(llm):
    engine, only = llm.llm_engine, llm.tokenizer.convert_tokens_to_ids(["#"])
    engine.add_request("long", "a", sampled(900))
    engine.add_request("stuck", "a", greedy(allowed_token_ids=only, bad_words=["#"]))
    engine.add_request("short", "a", sampled(output_kind=RequestOutputKind.FINAL_ONLY))
    engine.abort_request(["long"])
    outputs = []
    with pytest.raises(RequestFailedError, match="'stuck'"):
        while True:
            outputs += engine.step()
    assert [output.request_id for output in outputs + drain(engine)] == ["short"]
    assert is_idle(llm.stats())


def test_metrics_have_vllms_names(llm):
    def generated():
        return {metric.name: metric.value for metric in llm.get_metrics()}["vllm:generation_tokens"]

    before = generated()
    one(llm, "a", sampled(7))
    assert generated() - before == 7
