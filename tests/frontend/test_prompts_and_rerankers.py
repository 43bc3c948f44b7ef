"""Named prompts and yes/no rerankers, against sentence-transformers."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.cross_encoder.modules import LogitScore
from sentence_transformers.sentence_transformer import modules

from samebit import PoolingParams, SamplingParams
from tests.engines import generate, start

TEXTS = ["the tide rises", "a dull and lifeless film, said no one"]
QUERY = "when does the sea rise?"
PAIRS = [(QUERY, text) for text in TEXTS]
PROMPTS = {"query": "search for: ", "document": "text: "}
PAIR_TEMPLATE = (
    "{% for m in messages %}[{{ m.role }}] {{ m.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}Is it so?{% endif %}"
)
YES, NO = "ta", "no"  # two of the tiny tokenizer's tokens
VLLM_OVERRIDES = dict(
    architectures=["Qwen3ForSequenceClassification"],
    classifier_from_token=[NO, YES],
    is_original_qwen3_reranker=True,
)


def embed(llm, texts=TEXTS, **params):
    outputs = llm.embed(texts, pooling_params=PoolingParams(**params), use_tqdm=False)
    return [output.outputs.embedding for output in outputs]


def score(llm, documents=TEXTS, **params):
    outputs = llm.score(QUERY, documents, PoolingParams(**params), use_tqdm=False)
    return [output.outputs.score for output in outputs]


def assert_close(ours, theirs):
    np.testing.assert_allclose(ours, theirs, atol=1e-4, rtol=0)


@pytest.mark.parametrize(("mode", "include_prompt"), [("mean", True), (("mean", "cls"), False)])
def test_the_default_prompt_and_named_ones_apply(tiny, tmp_path, mode, include_prompt):
    pipeline = [
        modules.Transformer(tiny("embeddinggemma")),
        modules.Pooling(72, mode, include_prompt=include_prompt),
    ]
    model = SentenceTransformer(modules=pipeline, prompts=PROMPTS, default_prompt_name="document")
    model.save(str(tmp_path), create_model_card=False)
    with start(tmp_path) as llm:
        assert_close(embed(llm), model.encode(TEXTS))
        assert_close(embed(llm, prompt_name="query"), model.encode(TEXTS, prompt_name="query"))
        ids = [model.tokenizer(text)["input_ids"] for text in TEXTS]
        assert_close(embed(llm, ids), model.encode(TEXTS, prompt=""))
        with pytest.raises(ValueError, match=r"prompt_name.*query.*document.*passage"):
            embed(llm, prompt_name="passage")
        with pytest.raises(ValueError, match="prompt_name applies to text"):
            embed(llm, ids, prompt_name="query")
        model.set_pooling_include_prompt(not include_prompt)
        model.save(str(tmp_path / "other"), create_model_card=False)
        with start(tmp_path / "other") as other:
            assert other.fingerprint != llm.fingerprint and embed(other) != embed(llm)


def test_prompt_name_is_refused_where_there_are_no_prompts(tiny):
    with start(tiny("bert")) as llm, pytest.raises(ValueError, match="no prompt that prompt_name"):
        embed(llm, prompt_name="query")


def causal_reranker(source, folder, template, variables=None, **options):
    shutil.copytree(source, folder)
    path = Path(folder, "chat_template.jinja")
    path.write_text(template) if template else path.unlink()
    transformer = modules.Transformer(
        str(folder),
        transformer_task="text-generation",
        processing_kwargs=variables and {"chat_template": variables},
        max_seq_length=70,
    )
    head = LogitScore(*transformer.tokenizer.convert_tokens_to_ids([YES, NO]))
    return CrossEncoder(modules=[transformer, head], **options)


def test_a_declared_reranker_gives_the_scores_of_cross_encoder(tiny, tmp_path):
    options = dict(prompts=PROMPTS, default_prompt_name="query", activation_fn=torch.nn.Identity())
    variables = dict(add_generation_prompt=True)
    model = causal_reranker(tiny("qwen3"), tmp_path / "base", PAIR_TEMPLATE, variables, **options)
    model.save(str(tmp_path / "saved"), create_model_card=False)
    long = "the sea " * 40
    with start(tmp_path / "saved", max_model_len=100) as llm:
        assert_close(score(llm, TEXTS[:1]), model.predict(PAIRS[:1]))
        assert_close(score(llm, [long], truncate_prompt_tokens=70), model.predict([(QUERY, long)]))
        assert generate(llm, "a", SamplingParams(max_tokens=1))[0].outputs[0].token_ids


@pytest.mark.parametrize("template", [None, PAIR_TEMPLATE])
def test_vllms_overrides_make_a_reranker_with_its_own_fingerprint(tiny, tmp_path, template):
    model = causal_reranker(tiny("qwen3"), tmp_path / "base", template)
    with start(tmp_path / "base", hf_overrides=VLLM_OVERRIDES) as llm:
        assert_close(score(llm), model.predict(PAIRS))
        with start(tmp_path / "base") as bare:
            assert bare.fingerprint != llm.fingerprint


def test_a_call_may_bring_the_template_that_writes_its_pairs(tiny, tmp_path, llm):
    model = causal_reranker(tiny("qwen3"), tmp_path / "base", PAIR_TEMPLATE)
    options = dict(use_tqdm=False, chat_template=PAIR_TEMPLATE)
    with start(tiny("qwen3"), hf_overrides=VLLM_OVERRIDES) as reranker:
        results = reranker.score(QUERY, TEXTS, **options)
    assert_close([result.outputs.score for result in results], model.predict(PAIRS))
    with pytest.raises(ValueError, match="embeds each text alone"):
        llm.score(QUERY, TEXTS, **options)


def test_a_template_that_knows_no_pairs_is_passed_over(tiny, tmp_path):
    users_only = "{% for m in messages if m.role == 'user' %}{{ m.content }}{% endfor %}"
    model = causal_reranker(tiny("qwen3"), tmp_path / "base", None)
    (tmp_path / "base/chat_template.jinja").write_text(users_only)
    with start(tmp_path / "base", hf_overrides=VLLM_OVERRIDES) as llm:
        assert_close(score(llm), model.predict(PAIRS))


def test_a_bare_generative_model_scores_only_if_pooling_was_asked_for(llm, tiny):
    with pytest.raises(ValueError, match=r"generative model.*classifier_from_token.*'pooling'"):
        score(llm)
    with start(tiny("qwen3"), convert="embed") as llm:
        query, *documents = embed(llm, [QUERY, *TEXTS])
        assert_close(score(llm), np.array(documents) @ query)


def test_overrides_count_as_if_the_config_had_them(tiny):
    saved = tiny("llama", rms_norm_eps=0.1)
    assert json.loads(Path(saved, "config.json").read_text())["rms_norm_eps"] == 0.1
    with start(tiny("llama"), hf_overrides={"rms_norm_eps": 0.1}) as a, start(saved) as b:
        assert a.fingerprint == b.fingerprint and embed(a) == embed(b)


@pytest.mark.parametrize(
    ("overrides", "named"),
    [
        (lambda config: config, "hf_overrides must be a dict"),
        ({"classifier_from_token": ["no", "perhaps"]}, "perhaps"),
    ],
)
def test_bad_overrides_are_refused_by_name(tiny, overrides, named):
    with pytest.raises(ValueError, match=named):
        start(tiny("qwen3"), hf_overrides=overrides)
