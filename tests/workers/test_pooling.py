"""Encoders, classifiers and embedders against transformers and sentence-transformers in float32."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer import modules

from samebit.workers.protocol import CheckpointError, Pooling
from tests.checkpoints import (
    ENCODERS,
    MARCO,
    MINILM,
    MODERNBERT,
    MPNET,
    NER,
    PAD,
    SST2,
    XLMR,
    edited,
    model_of,
    with_tensors,
)
from tests.workers.driver import EVERYTHING, Driver, hub_folder, request, token_ids

PROMPTS = [token_ids(length, seed=length) for length in (1, 7, 33)]
SENTENCES = [
    "Wolfgang lives in Berlin and works for the United Nations.",
    "A dull, lifeless film.",
    "Le café était délicieux, et la vue sur la mer encore plus belle que dans mon souvenir.",
]
# The other decoders have Llama's heads, and EmbeddingGemma has only a pipeline's.
MASKED = [family for family in ENCODERS if family != "embeddinggemma"]
FAMILIES = [*MASKED, "llama", "qwen2", "qwen3", "mistral", "gpt2", "gemma2"]
SEQUENCE, TOKEN = "ForSequenceClassification", "ForTokenClassification"


def oracle(folder, head, prompts, **inputs):
    model = model_of(folder, head)
    return [model(torch.tensor([prompt]), **inputs)[0][0] for prompt in prompts]


def assert_close(ours, theirs, tolerance=1e-4):
    pairs = [(a, np.asarray(b)) for a, b in zip(ours, theirs, strict=True)]
    assert all(a.shape == b.shape for a, b in pairs)
    error = max(np.abs(a - b).max() for a, b in pairs)
    print(f"largest error: {error:.1e}")
    assert error <= tolerance


def unit(x):
    return torch.nn.functional.normalize(x, dim=-1)


def assert_classifies(folder, head, prompts, activate=lambda x: x.softmax(-1)):
    task = "classify" if head == SEQUENCE else "token_classify"
    with Driver(folder) as driver:
        assert driver.info.model.tasks == (task,)
        chunk = None if driver.info.model.is_encoder else 5
        requests = [request(prompt, pooling=Pooling(task=task)) for prompt in prompts]
        answers = driver.run(requests, chunk=chunk)
        assert answers == [driver.run([each])[0] for each in requests]
        raw = driver.pool(prompts, task, use_activation=False)
    logits = oracle(folder, head, prompts)
    assert_close([answer.array("pooled") for answer in answers], map(activate, logits))
    assert_close(raw, logits, 1e-3)
    assert_close([answer.array("pooled_logits") for answer in answers], raw, 0)
    return driver.info.model


@pytest.mark.parametrize("head", [SEQUENCE, TOKEN])
@pytest.mark.parametrize("family", FAMILIES)
def test_a_classifier_gives_probabilities(tiny, family, head):
    model = assert_classifies(tiny(family, head=head, num_labels=5), head, PROMPTS)
    assert model.labels == tuple(f"LABEL_{index}" for index in range(5))


@pytest.mark.parametrize(
    ("num_labels", "config", "activate"),
    [
        (5, dict(problem_type="multi_label_classification"), torch.sigmoid),
        (5, dict(problem_type="regression"), torch.clone),
        (1, {}, torch.sigmoid),
        (1, dict(problem_type="regression"), torch.clone),
        (1, dict(sbert_ce_default_activation_function="torch.nn.Identity"), torch.clone),
        (5, dict(sentence_transformers={"activation_fn": "torch.nn.Sigmoid"}), torch.sigmoid),
    ],
)
@pytest.mark.parametrize("family", ["xlm-roberta", "qwen2"])
def test_the_config_decides_the_activation(tiny, tmp_path, family, num_labels, config, activate):
    folder = edited(tiny(family, head=SEQUENCE, num_labels=num_labels), tmp_path / "m", **config)
    assert_classifies(folder, SEQUENCE, PROMPTS[1:2], activate)


@pytest.mark.parametrize("family", ["roberta", "llama"])
def test_pad_tokens_in_a_prompt_count_as_in_transformers(tiny, family):
    prompts = [[5, PAD, 6, 7, PAD, 8] + [PAD] * 6, [PAD, PAD]]
    assert_classifies(tiny(family, head=SEQUENCE, num_labels=5), SEQUENCE, prompts)


@pytest.mark.parametrize(
    ("family", "head"),
    [(family, "") for family in FAMILIES]
    + [(family, "ForMaskedLM") for family in MASKED]
    + [("llama", "ForCausalLM")],
)
def test_a_model_without_a_pipeline_embeds_its_first_or_last_token(tiny, family, head):
    folder = tiny(family, head=head)
    states = oracle(folder, "", PROMPTS)
    pooled = [each[0 if family in ENCODERS else -1] for each in states]
    chunk = None if family in ENCODERS else 5
    with Driver(folder) as driver:
        assert ("generate" in driver.info.model.tasks) == (head == "ForCausalLM")
        assert_close(driver.pool(PROMPTS, "embed", chunk), map(unit, pooled))
        assert_close(driver.pool(PROMPTS, "embed", use_activation=False), pooled, 1e-3)
        assert_close(driver.pool(PROMPTS, "token_embed", chunk), map(unit, states))
        assert_close(driver.pool(PROMPTS, "token_embed", use_activation=False), states, 1e-3)
        assert_close(driver.pool(PROMPTS, "embed", dimensions=9), [unit(x[:9]) for x in pooled])


def test_one_batch_generates_and_embeds_in_several_ways(tiny):
    poolings = [
        Pooling(task="embed", dimensions=8),
        Pooling(task="token_embed", dimensions=5),
        None,
        Pooling(task="embed", use_activation=False),
        Pooling(task="embed"),
        Pooling(task="embed", dimensions=8),
    ]
    requests = [
        request(token_ids(9 + index % 2, seed=index), None if pooling else EVERYTHING, pooling)
        for index, pooling in enumerate(poolings)
    ]
    with Driver(tiny()) as driver:
        together = driver.run(requests, num_tokens=3, chunk=5, depth=2)
        assert together == [driver.run([each], num_tokens=3)[0] for each in requests]
    assert [len(answer.tokens) for answer in together] == [0, 0, 3, 0, 0, 0]
    assert together[1].array("pooled").shape == (10, 5)


def test_roberta_reaches_its_last_position(tiny):
    folder, prompts = tiny("roberta", head=""), [token_ids(128)]
    with Driver(folder) as driver:
        assert driver.info.model.max_model_len == 128
        states = driver.pool(prompts, "token_embed", use_activation=False)
    assert_close(states, oracle(folder, "", prompts), 1e-3)


def test_segment_ids_count_and_do_not_outlive_their_request(tiny):
    folder, types = tiny("bert", head=""), (0, 0, 0, 1, 1, 1, 1)
    with Driver(folder) as driver:
        typed = driver.pool(PROMPTS[1:2], "token_embed", token_type_ids=types)
        plain = driver.pool(PROMPTS[1:2], "token_embed")
    theirs = oracle(folder, "", PROMPTS[1:2], token_type_ids=torch.tensor([types]))
    assert_close(typed, map(unit, theirs))
    assert_close(plain, map(unit, oracle(folder, "", PROMPTS[1:2])))


def test_gamma_and_beta_are_a_norms_weight_and_bias(tiny, tmp_path):
    def respell(tensors):
        for name in list(tensors):
            old = name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta")
            tensors[old] = tensors.pop(name)
        assert "embeddings.LayerNorm.gamma" in tensors

    folder = with_tensors(tiny("bert", head=""), tmp_path / "old", respell)
    with Driver(folder) as old, Driver(tiny("bert", head="")) as new:
        assert old.info.tensor_digests == new.info.tensor_digests


def save_pipeline(source, folder, mode="mean", *later):
    transformer = modules.Transformer(
        source,
        max_seq_length=100,
        # Without this, a tokenizer's chat template would become part of the pipeline.
        modality_config={"text": {"method": "forward", "method_output_name": "last_hidden_state"}},
        module_output_name="token_embeddings",
    )
    model = SentenceTransformer(modules=[transformer, modules.Pooling(72, mode), *later])
    model.save(str(folder), create_model_card=False)
    return model


def assert_embeds_like(model, folder):
    prompts = [model.tokenizer(sentence)["input_ids"] for sentence in SENTENCES]
    with Driver(folder) as driver:
        chunk = None if driver.info.model.is_encoder else 7
        embeddings = driver.pool(prompts, "embed", chunk)
        assert_close(embeddings, [driver.pool([prompt], "embed")[0] for prompt in prompts], 0)
    assert_close(embeddings, model.encode(SENTENCES))
    assert driver.info.model.embedding_size == len(embeddings[0])
    assert driver.info.model.max_model_len == model.max_seq_length
    return driver.info.model


@pytest.fixture(scope="module")
def pipeline(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("pipeline")
    with torch.random.fork_rng():
        torch.manual_seed(0)
        later = [
            modules.Dense(144, 50),
            modules.Normalize(),
            modules.Dense(50, 21, bias=False, activation_function=torch.nn.Identity()),
            modules.Normalize(),
        ]
    return save_pipeline(tiny("bert", head=""), folder, ("max", "cls"), *later), folder


@pytest.mark.parametrize("family", ["bert", "qwen3"])
@pytest.mark.parametrize("mode", ["mean", "lasttoken", modules.Pooling.POOLING_MODES], ids=str)
def test_every_pooling_mode_agrees_with_sentence_transformers(tiny, tmp_path, family, mode):
    model = save_pipeline(tiny(family, head=""), tmp_path, mode)
    assert assert_embeds_like(model, tmp_path).tasks == ("embed", "token_embed")


def test_dense_and_normalize_modules_run_in_order(pipeline):
    assert assert_embeds_like(*pipeline).embedding_size == 21


def test_older_pooling_flags_join_in_the_librarys_order(pipeline, tmp_path):
    folder = shutil.copytree(pipeline[1], tmp_path / "old")
    flags = dict(pooling_mode_mean_tokens=True, pooling_mode_max_tokens=True)
    (folder / "1_Pooling/config.json").write_text(
        json.dumps(dict(word_embedding_dimension=72, **flags))
    )
    assert_embeds_like(SentenceTransformer(str(folder)), folder)


@pytest.mark.parametrize(
    ("declared", "by_tokenizer", "expected"),
    [(50, 100, 50), (None, 100, 100), (None, int(1e30), 130), (512, 100, 130)],
)
def test_the_default_length_is_the_pipelines(pipeline, tmp_path, declared, by_tokenizer, expected):
    folder = shutil.copytree(pipeline[1], tmp_path / "model")
    (folder / "sentence_bert_config.json").write_text(json.dumps({"max_seq_length": declared}))
    (folder / "tokenizer_config.json").write_text(json.dumps({"model_max_length": by_tokenizer}))
    with Driver(folder) as default, Driver(folder, max_model_len=120) as chosen:
        assert default.info.model.max_model_len == expected
        assert chosen.info.model.max_model_len == 120


def test_a_saved_pipeline_is_an_update_dense_modules_and_all(pipeline):
    with Driver(pipeline[1], load_format="dummy") as driver, Driver(pipeline[1]) as fresh:
        assert driver.worker.update_weights(str(pipeline[1])) == fresh.info.tensor_digests
        assert_close(driver.pool(PROMPTS, "embed"), fresh.pool(PROMPTS, "embed"), 0)


@pytest.mark.parametrize(("dtype", "tolerance"), [("bfloat16", 0.02), ("float16", 0.003)])
def test_an_encoder_runs_in_16_bits(tiny, dtype, tolerance):
    folder = tiny("bert", dtype, head=SEQUENCE, num_labels=5)
    with Driver(folder) as driver:
        assert driver.info.model.dtype == dtype
        probabilities = driver.pool(PROMPTS, "classify")
    expected = [logits.softmax(-1) for logits in oracle(folder, SEQUENCE, PROMPTS)]
    assert_close(probabilities, expected, tolerance)


def _change(value, changes):
    if isinstance(value, list):
        return [*value, changes]
    return value | changes


@pytest.mark.parametrize(
    ("file", "changes", "named"),
    [
        ("modules.json", {"type": "sentence_transformers.models.LayerNorm"}, "LayerNorm"),
        ("modules.json", {"type": "custom_st.Normalize"}, "custom_st.Normalize"),
        ("modules.json", {"type": "sentence_transformers.models.Dense", "path": "../x"}, "outside"),
        ("1_Pooling/config.json", {"pooling_mode": "median"}, "median"),
        ("2_Dense/config.json", {"activation_function": "torch.nn.Mish"}, "Mish"),
        ("2_Dense/config.json", {"use_residual": True}, "use_residual"),
        ("2_Dense/config.json", {"module_input_name": "token_embeddings"}, "module_input_name"),
        ("sentence_bert_config.json", {"do_lower_case": True}, "do_lower_case"),
        ("sentence_bert_config.json", {"transformer_task": "fill-mask"}, "fill-mask"),
        ("sentence_bert_config.json", {"modality_config": {"message": {}}}, "message"),
        ("config_sentence_transformers.json", {"truncate_dim": 8}, "truncate_dim"),
    ],
)
def test_a_pipeline_that_cannot_run_whole_is_refused(pipeline, tmp_path, file, changes, named):
    path = Path(shutil.copytree(pipeline[1], tmp_path / "model"), file)
    path.write_text(json.dumps(_change(json.loads(path.read_text()), changes)))
    with pytest.raises(CheckpointError, match=named):
        Driver(tmp_path / "model")


def assert_scores_like(model, folder):
    pairs = [("Where does Wolfgang live?", sentence) for sentence in SENTENCES]
    requests = []
    for pair in pairs:
        encoded = model.tokenizer(*pair)
        pooling = Pooling(task="classify", token_type_ids=tuple(encoded["token_type_ids"]))
        requests.append(request(encoded["input_ids"], pooling=pooling))
    with Driver(folder) as driver:
        scores = [answer.array("pooled")[0] for answer in driver.run(requests)]
    assert_close(scores, model.predict(pairs))
    return scores


@pytest.mark.parametrize("activation", [torch.nn.Identity(), torch.nn.Sigmoid()], ids=str)
def test_a_saved_cross_encoder_keeps_its_activation(tiny, tmp_path, activation):
    model = CrossEncoder(tiny("bert", head=SEQUENCE, num_labels=1), activation_fn=activation)
    model.save(str(tmp_path), create_model_card=False)
    assert_scores_like(model, tmp_path)


def tokenized(folder):
    return transformers.AutoTokenizer.from_pretrained(folder)(SENTENCES)["input_ids"]


def test_minilm_agrees_with_sentence_transformers():
    folder = hub_folder(MINILM)
    model = assert_embeds_like(SentenceTransformer(folder), folder)
    assert (model.max_model_len, model.embedding_size, model.dtype) == (256, 384, "float32")


@pytest.mark.slow
def test_mpnet_agrees_with_sentence_transformers():
    folder = hub_folder(MPNET)
    assert assert_embeds_like(SentenceTransformer(folder), folder).max_model_len == 384


@pytest.mark.slow
def test_modernbert_agrees_with_transformers_past_its_window():
    folder = hub_folder(MODERNBERT)
    prompts = [transformers.AutoTokenizer.from_pretrained(folder).encode(" ".join(SENTENCES * 7))]
    assert len(prompts[0]) > 2 * 128
    with Driver(folder) as driver:
        states = driver.pool(prompts, "token_embed")
    assert_close(states, map(unit, oracle(folder, "", prompts)), 1e-3)


def test_marco_gives_raw_scores():
    scores = assert_scores_like(CrossEncoder(hub_folder(MARCO)), hub_folder(MARCO))
    assert scores[0] > 1 > 0 > scores[1]


def test_sst2_agrees_with_transformers():
    folder = hub_folder(SST2)
    assert assert_classifies(folder, SEQUENCE, tokenized(folder)).labels == ("NEGATIVE", "POSITIVE")


@pytest.mark.slow
def test_bert_ner_agrees_with_transformers():
    folder = hub_folder(NER)
    assert assert_classifies(folder, TOKEN, tokenized(folder)).labels[3] == "B-PER"


@pytest.mark.slow
def test_xlm_roberta_with_a_20_label_head_agrees_with_transformers(tmp_path):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        transformers.AutoModelForSequenceClassification.from_pretrained(
            hub_folder(XLMR), num_labels=20
        ).save_pretrained(tmp_path)
    assert len(assert_classifies(tmp_path, SEQUENCE, tokenized(hub_folder(XLMR))).labels) == 20
    (tmp_path / "model.safetensors").unlink()  # over a gigabyte
