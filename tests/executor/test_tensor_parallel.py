"""Any number of ranks gives the bits of one."""

import functools
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import psutil
import pytest

from samebit import LLM, PoolingParams, SamplingParams
from samebit.engine_core.protocol import Add, Choice, CoreConfig, CoreRequest
from samebit.frontend.core_client.replica import Replica
from samebit.workers.protocol import Outputs, Sampling, WorkerConfig
from tests.checkpoints import SMOL, tensors_of
from tests.processes import ranks
from tests.traffic import KINDS, NGRAM, mixed_requests, run_offline

SIZES = (2, 3, 4, 5, 8)
REQUESTS = mixed_requests(len(KINDS), length=6)
ENGINE = dict(num_threads=1, max_num_batched_tokens=48, speculative_config=NGRAM)
slow = functools.partial(pytest.param, marks=pytest.mark.slow)


@pytest.fixture
def as_threads(monkeypatch, own_processes):
    monkeypatch.setenv("ENGINE_MULTIPROCESSING", "0")


def run(model, size, requests=REQUESTS, **options):
    if size == 1:  # the baseline
        options["speculative_config"] = False
    with LLM(model, tensor_parallel_size=size, **ENGINE | options) as llm:
        assert len(llm.stats().weight_bytes) == size
        return run_offline(llm, requests)


@pytest.mark.parametrize(
    ("family", "dtype"),
    [
        ("llama", "bfloat16"),
        ("qwen2", "float32"),
        ("qwen3", "float16"),
        ("mistral", "float32"),
        ("gpt2", "bfloat16"),
    ],
)
def test_decoders_give_equal_bits_at_every_size(tiny, as_threads, family, dtype):
    model = tiny(family, dtype)
    alone = run(model, 1)
    for size in SIZES:
        assert run(model, size) == alone, f"at size {size}"


@pytest.mark.parametrize(
    ("family", "head", "tasks"),
    [
        ("bert", "", ("embed", "token_embed")),
        ("bert", "ForSequenceClassification", ("classify",)),
        ("distilbert", "ForTokenClassification", ("token_classify",)),
        ("xlm-roberta", "ForSequenceClassification", ("classify",)),
        ("qwen2", "ForSequenceClassification", ("classify",)),
    ],
)
def test_pooling_gives_equal_bits_at_every_size(tiny, as_threads, family, head, tasks):
    model = tiny(family, head=head, num_labels=3)
    requests = [(text[:50], PoolingParams(task=task)) for text, _ in REQUESTS[:4] for task in tasks]
    options = dict(speculative_config=False, max_num_batched_tokens=None)
    alone = run(model, 1, requests, **options)
    assert len({result["pooled"] for result in alone}) > 1
    for size in SIZES:
        assert run(model, size, requests, **options) == alone, f"at size {size}"


def test_thread_ranks_start_no_process(tiny, as_threads):
    before = psutil.Process().children(recursive=True)
    with LLM(tiny(), tensor_parallel_size=3, num_threads=1) as llm:
        llm.generate("Hello", use_tqdm=False)
        assert psutil.Process().children(recursive=True) == before


def test_two_engines_with_ranks_start_at_once_and_share_only_nameless_memory(tiny, own_processes):
    model = tiny("llama", "bfloat16")
    alone = run(model, 1)
    with ExitStack() as stack, ThreadPoolExecutor(2) as pool:
        starts = [pool.submit(LLM, model, tensor_parallel_size=2, **ENGINE) for _ in range(2)]
        engines = [stack.enter_context(start.result()) for start in starts]
        assert list(pool.map(run_offline, engines, [REQUESTS] * 2)) == [alone] * 2
        assert len(own_processes(ranks)) == 4
        assert not [c for process in own_processes() for c in process.net_connections("inet")]
        for process in own_processes(ranks):
            mapped = [each.path for each in process.memory_maps()]
            assert any(path.startswith("/memfd:samebit-ranks") for path in mapped)
            assert not any("libtorch" in path for path in mapped)


@pytest.mark.slow
@pytest.mark.parametrize("size", [3, 4, 5, 8])
def test_many_processes_give_the_bits_of_one(tiny, size):
    model = tiny("llama", "bfloat16")
    assert run(model, size) == run(model, 1)


@pytest.mark.slow
def test_smollm2_gives_equal_bits_with_nine_heads_on_any_ranks(monkeypatch):
    params = SamplingParams(
        seed=1, max_tokens=12, logprobs=3, prompt_logprobs=1, return_logits=True
    )
    prompts = ["The capital of France is", "def fibonacci(n):"]
    requests = [(prompt, kind) for prompt in prompts for kind in (params, PoolingParams())]
    alone = run(SMOL, 1, requests)
    for multiprocessing, sizes in (("1", (2, 3)), ("0", SIZES)):
        monkeypatch.setenv("ENGINE_MULTIPROCESSING", multiprocessing)
        for size in sizes:
            assert run(SMOL, size, requests) == alone, f"at size {size}"


@pytest.mark.slow
def test_each_process_of_two_holds_little_more_than_half_of_smollm2():
    def weight_bytes(size):
        with LLM(SMOL, tensor_parallel_size=size, num_threads=1) as llm:
            return llm.stats().weight_bytes

    (whole,), halves = weight_bytes(1), weight_bytes(2)
    # Its three KV heads do not split in two, so both ranks hold the query, key and value weights.
    assert all(0.5 <= half / whole < 0.6 for half in halves)


def test_each_of_two_ranks_holds_about_half_of_the_weights(tiny, as_threads):
    def weight_bytes(size):
        with LLM(model, tensor_parallel_size=size, num_threads=1) as llm:
            return llm.stats().weight_bytes

    model = tiny(hidden_size=192, intermediate_size=512)
    (whole,), halves = weight_bytes(1), weight_bytes(2)
    assert halves == pytest.approx([whole / 2] * 2, rel=0.05)


@pytest.mark.parametrize("multiprocessing", ["0", slow("1")])
def test_a_weight_update_at_size_two_equals_a_fresh_load(tiny, monkeypatch, multiprocessing):
    monkeypatch.setenv("ENGINE_MULTIPROCESSING", multiprocessing)
    old, new = tiny(), tiny(seed=1)
    tensors = tensors_of(new)
    last = max(tensors)
    with LLM(old, tensor_parallel_size=2, **ENGINE) as llm:
        with pytest.raises(ValueError, match=last):
            llm.update_weights(tensors | {last: tensors[last][:-1]})
        assert run_offline(llm, REQUESTS) == run(old, 1)
        llm.update_weights(tensors)
        assert run_offline(llm, REQUESTS) == run(new, 1) != run(old, 1)
        assert llm.stats().restarts == 0


@pytest.mark.parametrize("multiprocess", [False, slow(True)])
def test_ranks_take_a_second_step_before_the_first_is_collected(tiny, multiprocess):
    def generate(size, depth):
        worker = WorkerConfig(
            model=tiny(), tensor_parallel_size=size, num_threads=1, max_num_batched_tokens=16
        )
        config = CoreConfig(worker=worker, pipeline_depth=depth)
        results, unfinished = {request.choices[0].id: [] for request in requests}, len(requests)
        with closing(Replica(config, multiprocess=multiprocess)) as replica:
            replica.receive()
            replica.send(Add(requests))
            while unfinished:
                for update in replica.receive().updates:
                    results[update.id] += update.extras.logprobs
                    unfinished -= update.finish_reason == "length"
        return results

    requests = [
        CoreRequest(
            choices=[Choice(length)],
            prompt_token_ids=list(range(3, 3 + length)),
            max_tokens=12,
            sampling=Sampling(temperature=1.0, seed=length),
            outputs=Outputs(logprobs=1),
        )
        for length in (1, 15, 17, 40)
    ]
    assert generate(3, depth=2) == generate(1, depth=1)
