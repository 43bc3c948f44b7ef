"""Any number of ranks gives the bits of one. The ranks here are threads."""

from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from samebit.workers.communicators import ThreadCommunicator, ThreadGroup
from samebit.workers.graph.sharding import Shard
from samebit.workers.loading.tensors import StoredTensor
from samebit.workers.protocol import Pooling
from tests.workers.driver import EVERYTHING, Driver, request, token_ids

MODELS = {
    "tied llama with biases": dict(tie_word_embeddings=True, attention_bias=True, mlp_bias=True),
    "a vocabulary that leaves ranks empty": dict(family="qwen3", vocab_size=41),
    "gpt2 in bfloat16": dict(family="gpt2", dtype="bfloat16"),
    "bert classifier": dict(family="bert", head="ForSequenceClassification", num_labels=5),
    "roberta": dict(family="roberta"),
    "gemma 4, with shared caches": dict(family="gemma4_text", dtype="bfloat16"),
    "olmo 3, which norms whole queries": dict(family="olmo3"),
    "deepseek, whose ranks repeat one latent": dict(family="deepseek_v3", dtype="bfloat16"),
    "mpnet, with a bias for each head": dict(family="mpnet"),
    "modernbert classifier": dict(family="modernbert", head="ForTokenClassification"),
}


def on_ranks(size, folder, work, **config):
    """What `work(driver)` returns on each rank."""
    group = ThreadGroup(size)

    def run(rank):
        try:
            with Driver(folder, ThreadCommunicator(group, rank), **config) as driver:
                return work(driver)
        except BaseException:
            group.abort()
            raise

    with ThreadPoolExecutor(size) as pool:
        return list(pool.map(run, range(size)))


def every_task(driver):
    model = driver.info.model
    requests = [
        request(prompt, EVERYTHING, temperature=1.0)
        if task == "generate"
        else request(prompt, pooling=Pooling(task=task))
        for task in model.tasks
        for prompt in [[*token_ids(18, vocab_size=model.vocab_size), 0, model.vocab_size - 1]]
    ]
    answers = driver.run(requests, num_tokens=2, chunk=None if model.is_encoder else 11)
    assert all(answer.fields and answer.error is None for answer in answers)
    return driver.info, answers


def assert_ranks_agree(size, folder, **config):
    with Driver(folder, **config) as driver:
        alone, expected = every_task(driver)
    ranks = on_ranks(size, folder, every_task, **config)
    assert all(answers == expected for _, answers in ranks)
    assert all(info.settings_digest == alone.settings_digest for info, _ in ranks)
    digests = [item for info, _ in ranks for item in info.tensor_digests.items()]
    assert sorted(digests) == sorted(alone.tensor_digests.items())


@pytest.mark.parametrize("size", [2, 3, 8])
@pytest.mark.parametrize("model", MODELS)
def test_every_rank_gets_the_bits_of_one_rank(tiny, model, size):
    assert_ranks_agree(size, tiny(**MODELS[model]))


def test_dummy_weights_and_updates_are_the_same_at_any_size(tiny):
    assert_ranks_agree(5, tiny(), load_format="dummy")
    assert_ranks_agree(4, tiny(), weight_updates=(tiny(seed=1),))


def test_each_of_two_ranks_holds_and_reads_about_half(tiny, monkeypatch):
    rows_read = []
    read = StoredTensor.read

    def counting(tensor, start, stop, dtype):
        if tensor.name == "lm_head.weight":
            rows_read.append((start, stop))
        return read(tensor, start, stop, dtype)

    with Driver(tiny()) as driver:
        whole = driver.info.weight_bytes
    monkeypatch.setattr(StoredTensor, "read", counting)
    halves = on_ranks(2, tiny(), lambda driver: driver.info.weight_bytes)
    assert all(0.44 < half / whole < 0.56 for half in halves)
    assert sorted(rows_read) == [(0, 192), (0, 384)]  # the rank that hashes it reads it once


@given(width=st.integers(1, 5000), size=st.integers(1, 20))
def test_ranges_cover_every_column_once_from_aligned_edges(width, size):
    by_vocabulary = Shard(0, size).vocabulary(width).ranges
    for ranges in (Shard(0, size).columns(width).ranges, by_vocabulary):
        assert len(ranges) == size and ranges[0][0] == 0 and ranges[-1][1] == width
        assert all(a[0] <= a[1] == b[0] for a, b in pairwise(ranges))
        assert all(start % 16 == 0 or start == width for start, _ in ranges)
    for token in (0, width // 2, width - 1):
        start, stop = by_vocabulary[token // by_vocabulary[0][1]]
        assert start <= token < stop
