import base64

import numpy as np
import pytest
import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from samebit import LLM
from tests.checkpoints import MARCO, MINILM, SST2
from tests.servers import Server, refusal

TEXTS = ["I loved every minute of it.", "A dull, endless film."]


@pytest.mark.parametrize("family", ["sst2", "xlm-roberta"])
def test_classify_gives_the_probabilities_of_transformers(tiny, family):
    model = SST2
    if family != "sst2":
        model = tiny(family, head="ForSequenceClassification", num_labels=20)
    oracle = AutoModelForSequenceClassification.from_pretrained(model)
    with torch.no_grad():
        inputs = AutoTokenizer.from_pretrained(model)(TEXTS, padding=True, return_tensors="pt")
        logits = oracle(inputs["input_ids"], inputs["attention_mask"]).logits
    with Server(model) as server:
        data = server.post("/classify", input=TEXTS)["data"]
        raw = server.post("/v1/classify", input=TEXTS[0], use_activation=False)["data"]
        error = refusal(server.http.post("/v1/completions", json={"prompt": "a"}))
    assert "classify" in error["message"]
    np.testing.assert_allclose(raw[0]["probs"], logits[0], atol=1e-3)
    for index, (item, row) in enumerate(zip(data, logits, strict=True)):
        label = oracle.config.id2label[int(row.argmax())]
        assert (item["index"], item["label"], item["num_classes"]) == (index, label, len(row))
        assert sum(item["probs"]) == pytest.approx(1, abs=1e-6)
        np.testing.assert_allclose(item["probs"], row.softmax(-1), atol=1e-4)


def test_minilm_embeddings_are_the_offline_bits_in_both_encodings():
    with LLM(MINILM, num_threads=1) as llm:
        outputs = llm.embed(TEXTS, use_tqdm=False)
        (cosine,) = llm.score(*TEXTS, use_tqdm=False)
    expected = [output.outputs.embedding for output in outputs]
    with Server(MINILM) as server, server.client() as client:
        ids = [output.prompt_token_ids for output in outputs]
        for options in ({}, {"encoding_format": "float"}, {"input": ids}):
            reply = client.embeddings.create(**{"model": MINILM, "input": TEXTS, **options})
            assert [item.embedding for item in reply.data] == expected
            assert reply.usage.prompt_tokens == sum(map(len, ids))
        (cut,) = client.embeddings.create(model=MINILM, input=TEXTS[0], dimensions=32).data
        (score,) = server.post("/score", text_1=TEXTS[0], text_2=TEXTS[1])["data"]
        for name, value in [("dimensions", 385), ("input", "word " * 300), ("input", [])]:
            response = server.http.post("/v1/embeddings", json={"input": "a", name: value})
            assert refusal(response)["param"] == name
        long = server.post("/v1/embeddings", input="word " * 300, truncate_prompt_tokens=-1)
    assert len(expected[0]) == 384
    head = np.array(expected[0][:32])
    np.testing.assert_allclose(cut.embedding, head / np.linalg.norm(head), atol=1e-6)
    assert score["score"] == cosine.outputs.score
    assert long["usage"]["prompt_tokens"] == 256


def test_score_and_rerank_give_the_offline_bits_of_a_cross_encoder():
    query = "What is the capital of France?"
    documents = ["Bananas are yellow.", "Paris is the capital of France.", "France is large."]
    with LLM(MARCO, num_threads=1) as llm:
        expected = [o.outputs.score for o in llm.score(query, documents, use_tqdm=False)]
    with Server(MARCO) as server:
        scores = server.post("/v1/score", queries=query, documents=documents)["data"]
        ranked = server.post("/rerank", query=query, documents=documents, top_n=2)["results"]
        refusal(server.http.post("/score", json={"queries": ["a", "b"], "documents": documents}))
    assert [item["score"] for item in scores] == expected
    assert ranked == [
        {"index": i, "relevance_score": expected[i], "document": {"text": documents[i]}}
        for i in (1, 2)
    ]


def test_a_generative_model_also_pools_for_each_token(server, llm):
    (offline,) = llm.encode(TEXTS[0], pooling_task="token_embed", use_tqdm=False)
    body = dict(input=TEXTS[0], task="token_embed")
    (floats,) = server.post("/pooling", **body)["data"]
    (packed,) = server.post("/pooling", **body, encoding_format="base64")["data"]
    assert floats["data"] == offline.outputs.data.tolist()
    assert packed["shape"] == list(offline.outputs.data.shape)
    assert base64.b64decode(packed["data"]) == offline.outputs.data.numpy().tobytes()
