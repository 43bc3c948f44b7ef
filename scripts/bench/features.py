"""Each feature against the plain way of getting the same result."""

import json
import random
import sys
import tempfile
from collections import defaultdict
from functools import partial
from pathlib import Path
from statistics import fmean, median

import numpy as np
import psutil

from samebit import SamplingParams
from samebit.frontend.cli.workloads import WORKLOADS, Workload
from samebit.frontend.model.hub import find_folder
from samebit.workers.protocol import MODEL_DRAFT
from scripts.bench.engines import run_streamed, serving
from scripts.bench.gguf_files import file_of
from scripts.bench.questions import QUESTIONS, as_chat
from scripts.bench.report import Figure, speedup
from scripts.bench.timing import run_offline, start_llm
from tests.checkpoints import LARGE_SMOL, MINILM, MODERNBERT, MPNET, SMOL
from tests.programs import ROOT

CODE = '''def summarize(orders, tax_rate):
    """Return the total of each customer's orders, with tax."""
    totals = {}
    for order in orders:
        if order["status"] == "cancelled":
            continue
        amount = order["quantity"] * order["unit_price"]
        if order.get("coupon"):
            amount -= order["coupon"]["discount"]
        customer = order["customer_id"]
        totals[customer] = totals.get(customer, 0) + amount
    for customer in totals:
        totals[customer] = round(totals[customer] * (1 + tax_rate), 2)
    return totals
'''
EDIT = f"Rename the function to customer_totals and show the whole code.\n\n```python\n{CODE}```"


def loglikelihood(bench):
    """Four choices after 500 tokens, against uncached `prompt_logprobs`."""
    scores = {}

    def pairs(seed):
        """Two questions, each a context of 500 tokens with four choices of 8."""
        contexts = Workload(2, 500, 1).prompts(uncached.model_info.vocab_size, seed)
        choices = Workload(4, 8, 1).prompts(uncached.model_info.vocab_size, seed)
        return [(context, choice) for context in contexts for choice in choices]

    def by_prompt_logprobs(seed):
        prompts = [{"prompt_token_ids": context + choice} for context, choice in pairs(seed)]
        params = SamplingParams(max_tokens=0, prompt_logprobs=0)
        scores["prompt", seed] = [
            [out.prompt_logprobs[i][out.prompt_token_ids[i]].logprob for i in range(500, 508)]
            for out in uncached.generate(prompts, params, use_tqdm=False)
        ]

    def by_loglikelihood(seed):
        results = llm.loglikelihood(pairs(seed), use_tqdm=False)
        scores["pairs", seed] = [result.token_logprobs for result in results]

    model = bench.model or SMOL
    with start_llm(model) as llm, start_llm(model, enable_prefix_caching=False) as uncached:
        seconds = bench.take_turns([by_loglikelihood, by_prompt_logprobs])
    assert scores["prompt", 1] == scores["pairs", 1]
    yield speedup("`loglikelihood` against uncached `prompt_logprobs`", *seconds, 3)


def embedding(bench):
    """MiniLM, MPNet and ModernBERT in float32, against sentence-transformers."""
    trials = [(MINILM, 1000, 1), (MPNET, 200, 1.5), (MODERNBERT, 200, 1.5)]
    for model, count, goal in [(bench.model, 200, None)] if bench.model else trials:
        sentences = _sentences(round(count * bench.scale))
        what = f"{len(sentences):,} embeddings by {Path(model).name} against sentence-transformers"
        yield speedup(what, *_time_embeddings(bench, model, sentences), goal)


def _sentences(count):
    """Runs of English words: 15 at the median, and a few of over 100."""
    words, generator = (ROOT / "LICENSE").read_text().split(), random.Random(0)
    starts = [generator.randrange(len(words) - 150) for _ in range(count)]
    lengths = [min(150, 1 + int(generator.lognormvariate(2.7, 0.7))) for _ in starts]
    return [" ".join(words[start:][:n]) for start, n in zip(starts, lengths, strict=True)]


def _time_embeddings(bench, model, sentences):
    """Returns our seconds, and theirs at the better of two batch sizes."""
    import torch
    from sentence_transformers import SentenceTransformer

    torch.set_num_threads(bench.threads)
    peer, vectors = SentenceTransformer(model, device="cpu"), {}

    def theirs(batch_size, seed):
        vectors["theirs"] = peer.encode(sentences, batch_size=batch_size)

    def ours(seed):
        vectors["ours"] = [out.outputs.array for out in llm.embed(sentences, use_tqdm=False)]

    with tempfile.TemporaryDirectory() as folder:
        peer.save(folder, create_model_card=False)  # with a pipeline, which ModernBERT lacks
        with start_llm(folder, dtype="float32") as llm:
            fast, *slow = bench.take_turns([ours, partial(theirs, 32), partial(theirs, 128)])
    norms = np.linalg.norm(vectors["theirs"], axis=1, keepdims=True)  # 1, if the model normalises
    np.testing.assert_allclose(vectors["ours"] / norms, vectors["theirs"] / norms, atol=1e-4)
    return fast, min(slow, key=median)


def http(bench):
    """The batch workload streamed over HTTP, against offline."""
    model, workload = bench.model or SMOL, bench.scaled(WORKLOADS["batch"])
    with serving(sys.executable, model, bench.threads) as server, start_llm(model) as llm:
        streamed = partial(run_streamed, server, workload, llm.model_info.vocab_size)
        seconds = bench.take_turns([streamed, partial(run_offline, llm, workload)])
    yield speedup("the batch workload, streamed over HTTP against offline", *seconds, 0.9)


def recording(bench):
    """The batch workload streamed over HTTP with `--record`, against without.

    Recording runs in the server's own process. That process's CPU time shows its cost far more
    exactly than the clock can, and is the most that it could add to a round.
    """
    model, workload = bench.model or SMOL, bench.scaled(WORKLOADS["batch"])
    cpu_seconds = defaultdict(list)

    def run(server, seed):
        process = psutil.Process(server.process.pid)
        before = sum(process.cpu_times()[:2])
        run_streamed(server, workload, vocab_size, seed)
        cpu_seconds[server] += [sum(process.cpu_times()[:2]) - before] * bool(seed)

    with (
        tempfile.TemporaryDirectory() as folder,
        serving(sys.executable, model, bench.threads, f"--record={folder}/record") as recorded,
        serving(sys.executable, model, bench.threads) as plain,
    ):
        vocab_size = plain.http.get("/tokenizer_info").json()["vocab_size"]
        seconds = bench.take_turns([partial(run, recorded), partial(run, plain)])
        _, *lines = Path(folder, "record").read_bytes().splitlines()
    assert len(lines) == workload.requests * (1 + len(seconds[0]))
    yield speedup("the batch workload over HTTP, recorded against not", *seconds, 0.97)
    added = fmean(cpu_seconds[recorded]) - fmean(cpu_seconds[plain])
    share = added / fmean(seconds[1])
    measured = f"{1000 * added:.0f} ms, or {share:.1%} of a round"
    yield Figure("the CPU time that recording adds to the server", measured, "3%", share < 0.03)


def verify(bench):
    """Verifying 256 sampled tokens, against generating them."""
    params = SamplingParams(temperature=0.8, seed=0, max_tokens=256, ignore_eos=True, logprobs=0)

    def generate(seed):
        llm.reset_prefix_cache()
        return llm.chat(as_chat(QUESTIONS[0]), params, use_tqdm=False)

    def check(seed):
        llm.reset_prefix_cache()
        assert llm.verify(claim, use_tqdm=False)[0].ok

    with start_llm(bench.model or SMOL) as llm:
        claim = generate(0)
        seconds = bench.take_turns([check, generate])
    yield speedup("verifying 256 sampled tokens against generating them", *seconds, 8)


def emulation(bench):
    """Verifying a Hopper GPU's record of 512 tokens, against verifying the CPU's own."""
    model = bench.model or LARGE_SMOL
    # Every position is scored, so verifying costs what it would had all of them been sampled.
    params = SamplingParams(seed=0, max_tokens=2, ignore_eos=True, prompt_logprobs=0)

    def checker(llm):
        (prompt,) = bench.scaled(Workload(1, 510, 1)).prompts(llm.model_info.vocab_size, 0)
        claim = llm.generate({"prompt_token_ids": prompt}, params, use_tqdm=False)

        def check(seed):
            llm.reset_prefix_cache()
            if seed:  # making the claim was the warm-up
                assert llm.verify(claim, use_tqdm=False)[0].ok

        return check

    for what, limit in (("bfloat16", 6), ("Q4_K_M", 1.5)):
        path = model if what == "bfloat16" else file_of(model, what)
        args = dict(device="cpu", dtype="bfloat16" if what == "bfloat16" else "auto")
        with start_llm(path, **args) as own, start_llm(path, emulate="hopper", **args) as emulating:
            seconds = bench.take_turns([checker(emulating), checker(own)])
            what = f"verifying a Hopper record against the CPU's own, {what}, {own.stats().cpu_isa}"
        yield speedup(what, *seconds, round(1 / limit, 3))


def speculation(bench):
    """The default drafts, which are copied from the text so far, against none."""
    trials = [
        ("a copy-and-edit prompt", [[EDIT]], 200, 2),
        ("open questions, one at a time", [[question] for question in QUESTIONS[::7]], 64, 0.98),
        ("a batch of 32 open questions", [QUESTIONS[:32]], 64, 0.98),
    ]
    return _against_no_drafts(bench, bench.model or SMOL, None, trials)


def poor_drafts(bench):
    """The default drafts against none on Qwen3.5-0.8B's shape, where every draft is a poor one.

    Tokens are drawn from only 16, so runs of them recur by accident and seldom go on.
    """
    from tests.workers.published import PUBLISHED

    def answer(llm, count, max_tokens, seed):
        llm.reset_prefix_cache()
        few = dict(allowed_token_ids=list(range(100, 116)), temperature=2, ignore_eos=True)
        seeds = range(count * seed, count * (seed + 1))
        params = [SamplingParams(seed=each, max_tokens=max_tokens, **few) for each in seeds]
        llm.generate([[100 + i] for i in range(count)], params, use_tqdm=False)

    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(PUBLISHED["Qwen3.5-0.8B"]))
        start = partial(start_llm, folder, load_format="dummy", skip_tokenizer_init=True)
        with start() as plain, start(speculative_config=None) as drafting:
            for what, count in ("one stream", 1), ("a batch of 8", 8):
                length = round(96 * bench.scale)
                runs = [partial(answer, llm, count, length) for llm in (drafting, plain)]
                yield speedup(f"drafts against none, on {what}", *bench.take_turns(runs), 0.98)
                yield _count_drafts(drafting)


def _count_drafts(llm):
    """Rows are counted exactly, where a few percent of time are lost in the noise."""
    stats = llm.stats()
    kept, drafted = stats.draft_tokens_accepted, stats.draft_tokens
    counts = f"{kept:,} of {drafted:,}, in {stats.generation_tokens:,} tokens"
    return Figure("drafts kept so far", counts)


def draft(bench):
    """SmolLM2-135M drafting for SmolLM2-1.7B, against no drafts."""
    trials = [
        ("open questions, one at a time", [[question] for question in QUESTIONS[::13]], 48, 1.5),
        ("a batch of 32 open questions", [QUESTIONS[:32]], 12, 0.97),
    ]
    small = {"model": bench.model or SMOL, "quantization": "q8_0"}
    return _against_no_drafts(bench, bench.model or LARGE_SMOL, small, trials)


def draft_layer(bench):
    """What steps cost with Qwen3.5-0.8B's draft layer, against the same without it.

    The weights are random, so this cannot tell how many drafts a real layer gets right.
    """
    from tests.workers.driver import Driver, request, token_ids
    from tests.workers.published import PUBLISHED

    prompt, num_steps = token_ids(round(512 * bench.scale)), round(16 * bench.scale)

    def prefill(driver, seed):
        driver.run([request(prompt)], num_tokens=1)

    def decode(driver, num_drafts, seed):
        for start in range(len(prompt), len(prompt) + num_steps):
            drafts = {0: [MODEL_DRAFT] * num_drafts} if num_drafts else {}
            driver.run_step([(0, start, 1 + num_drafts, 1 + num_drafts)], drafts=drafts)

    def cost(what, *runs):
        with_layer, without = bench.take_turns(runs)
        return speedup(f"no draft layer, against {what}", without, with_layer)

    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(PUBLISHED["Qwen3.5-0.8B"]))
        start = partial(Driver, folder, load_format="dummy", num_threads=None, max_num_seqs=1)
        with start() as plain, start(draft_layer_tokens=3) as drafting:
            yield cost(
                "the layer, on a prompt",
                partial(prefill, drafting),
                partial(prefill, plain),
            )
            for count in (0, 1, 3):
                runs = partial(decode, drafting, count), partial(decode, plain, 0)
                yield cost(f"steps with {count} of its drafts", *runs)


def _against_no_drafts(bench, model, config, trials):
    """A trial has a name, a list of calls that each ask some questions, a length and a goal.

    Answers end where the model ends them. One that is forced on soon repeats itself, which would
    flatter the drafts.
    """
    answers = {}

    def answer(llm, calls, max_tokens, seed):
        llm.reset_prefix_cache()
        params = SamplingParams(temperature=0, max_tokens=max_tokens)
        outputs = [llm.chat(list(map(as_chat, call)), params, use_tqdm=False) for call in calls]
        answers[llm] = [out.outputs[0].token_ids for call in outputs for out in call]

    with start_llm(model) as plain, start_llm(model, speculative_config=config) as drafting:
        for what, calls, max_tokens, goal in trials:
            runs = [partial(answer, llm, calls, max_tokens) for llm in (drafting, plain)]
            yield speedup(f"drafts against none, on {what}", *bench.take_turns(runs), goal)
            yield _count_drafts(drafting)
            assert answers[plain] == answers[drafting]


def weight_update(bench):
    """Weights that come one tensor at a time, as TRL sends them, against one update."""
    from safetensors.torch import load_file

    model = bench.model or SMOL
    tensors = load_file(find_folder(model, weights=True).path / "model.safetensors")

    def singly(seed):
        for pair in tensors.items():
            llm.llm_engine.model_executor.driver_worker.model_runner.model.load_weights([pair])
        llm.reset_prefix_cache()

    with start_llm(model) as llm:
        seconds = bench.take_turns([singly, lambda seed: llm.update_weights(tensors)])
    yield speedup(f"{len(tensors)} calls of `load_weights` against one update", *seconds, 0.8)


def adapters(bench):
    """Four adapters of rank 16 on every projection, against an engine that has none."""
    from tests.workers.adapters.making import save_adapter

    def adapted(llm, workload, seed):
        named = [saved[index % len(saved)] for index in range(workload.requests)]
        outputs = run_offline(llm, workload, seed, lora_request=named)
        assert len({output.fingerprint for output in outputs}) == len(named[: len(saved)])

    trials = [
        ("a batch of 32 over four adapters", "batch", 4, {}, 0.8),
        ("one stream with an adapter", "single", 4, {}, None),
        ("that batch on a Q4_0 base", "batch", 4, dict(quantization="q4_0"), None),
        ("that batch with max_loras=1", "batch", 1, {}, None),
    ]
    model = bench.model or SMOL
    with tempfile.TemporaryDirectory() as folder:
        saved = [save_adapter(model, f"{folder}/{seed}", seed, r=16) for seed in range(4)]
        for what, name, max_loras, args, goal in trials:
            workload, lora = bench.scaled(WORKLOADS[name]), dict(max_loras=max_loras)
            with (
                start_llm(model, **args) as base,
                start_llm(model, enable_lora=True, **lora, **args) as llm,
            ):
                ways = (run_offline, base), (adapted, llm), (run_offline, llm)
                plain, used, unused = bench.take_turns([partial(*way, workload) for way in ways])
            yield speedup(what, used, plain, goal)
            yield speedup("the same engine, with no request naming an adapter", unused, plain)


BENCHMARKS = (
    loglikelihood,
    embedding,
    http,
    recording,
    verify,
    emulation,
    speculation,
    poor_drafts,
    draft,
    draft_layer,
    weight_update,
    adapters,
)
