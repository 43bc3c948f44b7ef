"""Embeddings, classes and scores, as a caller gets them."""

import asyncio

import pytest
import torch

from samebit import AsyncLLM, PoolingParams, RequestError
from tests.checkpoints import MARCO, MINILM, SST2
from tests.engines import collect, generate, greedy, start

QUERY = "How many people live in Berlin?"
DOCUMENTS = ["Berlin has 3.5 million inhabitants. " * 8, "New York is famous for its museums."]


@pytest.fixture(scope="module")
def minilm():
    with start(MINILM) as engine:
        yield engine


def embed(llm, prompts, **options):
    return [o.outputs for o in llm.embed(prompts, PoolingParams(**options), use_tqdm=False)]


def test_an_embedding_is_a_list_and_a_tensor_and_has_no_padding(minilm):
    [result] = minilm.embed("A cat.", use_tqdm=False)
    output = result.outputs
    assert result.prompt_token_ids == [101, 1037, 4937, 1012, 102]
    assert (len(output.embedding), output.data.dtype) == (384, torch.float32)
    assert output.data.tolist() == output.embedding
    assert output == embed(minilm, [*DOCUMENTS, "A cat."])[2]
    [tokens] = minilm.encode("A cat.", pooling_task="token_embed", use_tqdm=False)
    assert tokens.outputs.data.shape == (5, 384)
    with pytest.raises(AttributeError, match="'embed' has no probs"):
        _ = output.probs


def test_dimensions_cuts_and_then_normalises(minilm):
    [raw], [cut] = (
        embed(minilm, "A cat.", use_activation=False),
        embed(minilm, "A cat.", dimensions=32),
    )
    assert abs(raw.data.norm() - 1) > 0.5
    torch.testing.assert_close(cut.data, raw.data[:32] / raw.data[:32].norm())
    with pytest.raises(RequestError, match=r"dimensions .* to 384, not 385"):
        embed(minilm, "A cat.", dimensions=385)


def test_a_long_text_is_refused_at_256_tokens_unless_cutting_is_asked_for(minilm):
    with pytest.raises(RequestError, match="302 tokens but max_model_len is 256"):
        embed(minilm, "cat " * 300)
    assert embed(minilm, "cat " * 300, truncate_prompt_tokens=-1) == embed(minilm, "cat " * 254)


def test_an_embedder_scores_by_cosine(minilm):
    query, *documents = embed(minilm, [QUERY, *DOCUMENTS])
    scores = [o.outputs.score for o in minilm.score(QUERY, DOCUMENTS, use_tqdm=False)]
    assert scores == pytest.approx([float(query.data @ d.data) for d in documents], abs=1e-6)
    paired = minilm.score([QUERY, QUERY], DOCUMENTS, use_tqdm=False)
    assert [o.outputs.score for o in paired] == scores
    with pytest.raises(RequestError, match="got 2 for 3"):
        minilm.score([QUERY, QUERY], ["a", "b", "c"])


@pytest.mark.parametrize("limit", [None, 32])
def test_a_cross_encoder_reads_segments_also_when_cut(limit):
    from transformers import AutoModelForSequenceClassification

    with start(MARCO) as llm:
        params = PoolingParams(truncate_prompt_tokens=limit)
        outputs = llm.score(QUERY, DOCUMENTS, params, use_tqdm=False)
        options = {"truncation": bool(limit), "max_length": limit, "padding": True}
        inputs = llm.tokenizer([QUERY] * 2, DOCUMENTS, return_tensors="pt", **options)
    with torch.no_grad():
        expected = AutoModelForSequenceClassification.from_pretrained(MARCO)(**inputs).logits
    assert [o.outputs.score for o in outputs] == pytest.approx(expected[:, 0].tolist(), abs=1e-3)
    assert (len(outputs[0].prompt_token_ids) == 32) == bool(limit)


def test_a_pair_is_a_raw_prompt_so_a_separator_in_it_counts_as_in_transformers():
    document = "Berlin [SEP] It has 3.5 million inhabitants."
    with start(MARCO) as llm:
        [output] = llm.score(QUERY, [document], use_tqdm=False)
        assert output.prompt_token_ids == llm.tokenizer(QUERY, document).input_ids
        assert output.prompt_token_ids.count(llm.tokenizer.sep_token_id) == 3


def test_a_classifier_gives_probabilities_a_label_and_logits():
    with start(SST2) as llm:
        good, bad = (o.outputs for o in llm.classify(["I love it.", "Awful."], use_tqdm=False))
        [raw] = llm.classify("Awful.", PoolingParams(use_activation=False), use_tqdm=False)
        with pytest.raises(RequestError, match="one label, and this one has 2"):
            llm.score("a", "b")
    assert (good.label, bad.label, good.num_classes) == ("POSITIVE", "NEGATIVE", 2)
    assert bad.probs == pytest.approx(bad.logits.softmax(-1).tolist(), abs=1e-6)
    assert raw.outputs.probs == bad.logits.tolist()


def test_a_task_that_the_model_lacks_is_refused_with_those_it_has(minilm, llm):
    for call in (lambda: generate(minilm, "a", None), lambda: minilm.loglikelihood([("a", "b")])):
        with pytest.raises(RequestError, match="cannot generate; its tasks are embed"):
            call()
    with pytest.raises(RequestError, match="cannot classify; its tasks are generate, embed"):
        llm.classify("a")
    with pytest.raises(RequestError, match="task must be None or 'embed'"):
        llm.embed("a", PoolingParams(task="token_embed"))


def test_one_model_generates_and_embeds_in_the_same_step(tiny, llm):
    async def run():
        async with start(tiny(), face=AsyncLLM) as engine:
            jobs = await engine.prepare(["the rain", "the sun"], [greedy(1), PoolingParams()])
            results = dict(await collect(engine.submit(jobs)))
            assert (await engine.stats()).steps == 1
            [again] = await collect(engine.encode("the sun", PoolingParams(task="embed")))
            assert again.outputs == results[1].outputs == (await engine.embed("the sun"))[0].outputs
            return results

    results = asyncio.run(run())
    assert results[0].outputs == generate(llm, "the rain", greedy(1))[0].outputs
    assert [results[1].outputs] == embed(llm, "the sun")
