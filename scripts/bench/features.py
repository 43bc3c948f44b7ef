"""Measure each feature against the plain way of getting the same result, taking turns.

python -m scripts.bench.features [loglikelihood] [embedding] [http] [verify] [speculation]
                                 [weight_update]
"""

import asyncio
import contextlib
import json
import random
import re
import socket
import subprocess
import sys
import time
import urllib.request
from functools import partial
from pathlib import Path

import numpy as np

from samebit import LLM, SamplingParams
from samebit.frontend.cli.workloads import WORKLOADS, Workload
from samebit.frontend.model.hub import find_folder
from scripts.bench import machine
from scripts.bench.questions import QUESTIONS, as_chat
from scripts.bench.report import Target
from scripts.bench.timing import main, run_offline, take_turns
from tests.checkpoints import MINILM, SMOL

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


def speedup(what, slow, fast, goal):
    measured = f"{slow / fast:.2f}×: {fast:.2f} s against {slow:.2f} s"
    return Target(what, f"{goal}×", measured, slow / fast >= goal)


def loglikelihood(rounds):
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

    with LLM(SMOL) as llm, LLM(SMOL, enable_prefix_caching=False) as uncached:
        slow, fast = take_turns([by_prompt_logprobs, by_loglikelihood], rounds)
    assert scores["prompt", rounds] == scores["pairs", rounds]
    yield speedup("`loglikelihood` against uncached `prompt_logprobs`", slow, fast, 3)


def embedding(rounds):
    yield embedding_speedup(MINILM, 1000, rounds, goal=1)


def embedding_speedup(model, count, rounds, goal):
    import torch
    from sentence_transformers import SentenceTransformer

    # Runs of English words: 15 at the median, and a few of over 100.
    words = (Path(__file__).parents[2] / "LICENSE").read_text().split()
    generator = random.Random(0)
    starts = [generator.randrange(len(words) - 150) for _ in range(count)]
    lengths = [min(150, 1 + int(generator.lognormvariate(2.7, 0.7))) for _ in starts]
    sentences = [" ".join(words[start:][:n]) for start, n in zip(starts, lengths, strict=True)]
    torch.set_num_threads(machine.count_cores())
    peer, vectors = SentenceTransformer(model, device="cpu"), {}

    def theirs(batch_size, seed):
        vectors["theirs"] = peer.encode(sentences, batch_size=batch_size)

    def ours(seed):
        vectors["ours"] = [out.outputs.array for out in llm.embed(sentences, use_tqdm=False)]

    with LLM(model, dtype="float32", num_threads=machine.count_cores()) as llm:
        fast, *slow = take_turns([ours, partial(theirs, 32), partial(theirs, 128)], rounds)
    norms = np.linalg.norm(vectors["theirs"], axis=1, keepdims=True)  # 1, if the model normalises
    np.testing.assert_allclose(vectors["ours"] / norms, vectors["theirs"] / norms, atol=1e-4)
    what = f"{count:,} embeddings by {Path(model).name} against sentence-transformers"
    return speedup(what, min(slow), fast, goal)


@contextlib.contextmanager
def _server():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [Path(sys.executable).with_name("samebit"), "serve", SMOL, "--port", str(port)]
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with subprocess.Popen([*command, "--disable-log-stats"]) as process:
        try:
            while True:
                if process.poll() is not None:
                    raise RuntimeError(f"the server ended with status {process.returncode}")
                with contextlib.suppress(OSError), direct.open(f"http://127.0.0.1:{port}/health"):
                    break
                time.sleep(0.2)
            yield port
        finally:
            process.terminate()


async def _stream(port, prompt, workload):
    """The client shares the server's cores, so it reads each event as it comes and parses none."""
    fields = {"model": SMOL, "prompt": prompt, "max_tokens": workload.tokens_out, "temperature": 0}
    fields |= {"ignore_eos": True, "stream": True, "stream_options": {"include_usage": True}}
    body = json.dumps(fields)
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    writer.write(
        f"POST /v1/completions HTTP/1.1\r\nHost: 127.0.0.1:{port}\r\nConnection: close\r\n"
        f"Content-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()
    )
    reply = (await reader.read()).decode()
    writer.close()
    assert re.search(rf'"completion_tokens": ?{workload.tokens_out}\b', reply), reply[-500:]


def http(rounds):
    def workload(seed):
        return WORKLOADS["batch"] if seed else WORKLOADS["batch"].warm_up()

    async def streamed(seed):
        prompts = workload(seed).prompts(llm.model_info.vocab_size, seed)
        await asyncio.gather(*(_stream(port, prompt, workload(seed)) for prompt in prompts))

    with _server() as port, LLM(SMOL) as llm:
        runs = [
            lambda seed: run_offline(llm, workload(seed), seed),
            lambda seed: asyncio.run(streamed(seed)),
        ]
        offline, served = take_turns(runs, rounds)
    yield speedup("the batch workload, streamed over HTTP against offline", offline, served, 0.9)


def verify(rounds):
    params = SamplingParams(temperature=0.8, seed=0, max_tokens=256, ignore_eos=True, logprobs=0)

    def generate(seed):
        llm.reset_prefix_cache()
        return llm.chat(as_chat(QUESTIONS[0]), params, use_tqdm=False)

    def check(seed):
        llm.reset_prefix_cache()
        assert llm.verify(claim, use_tqdm=False)[0].ok

    with LLM(SMOL) as llm:
        claim = generate(0)
        slow, fast = take_turns([generate, check], rounds)
    yield speedup("verifying 256 sampled tokens against generating them", slow, fast, 8)


def speculation(rounds):
    # Each is a list of calls, and a call is a list of questions. Answers end where the model ends
    # them: one that is forced on soon repeats itself, which would flatter the drafts.
    trials = [
        ("a copy-and-edit prompt", [[EDIT]], 200, 1.8),
        ("open questions, one at a time", [[question] for question in QUESTIONS[::7]], 64, 0.97),
        ("a batch of 32 open questions", [QUESTIONS[:32]], 64, 0.97),
    ]
    answers = {}

    def answer(llm, calls, max_tokens, seed):
        llm.reset_prefix_cache()
        params = SamplingParams(temperature=0, max_tokens=max_tokens)
        outputs = [llm.chat(list(map(as_chat, call)), params, use_tqdm=False) for call in calls]
        answers[llm] = [out.outputs[0].token_ids for call in outputs for out in call]

    with LLM(SMOL) as plain, LLM(SMOL, speculative_config={"method": "ngram"}) as drafting:
        for what, calls, max_tokens, goal in trials:
            runs = [partial(answer, llm, calls, max_tokens) for llm in (plain, drafting)]
            slow, fast = take_turns(runs, rounds)
            assert answers[plain] == answers[drafting]
            yield speedup(f"speculation against none, on {what}", slow, fast, goal)


def weight_update(rounds):
    from safetensors.torch import load_file

    tensors = load_file(find_folder(SMOL, weights=True).path / "model.safetensors")

    def singly(seed):
        """As TRL sends them."""
        for pair in tensors.items():
            llm.llm_engine.model_executor.driver_worker.model_runner.model.load_weights([pair])
        llm.reset_prefix_cache()

    with LLM(SMOL) as llm:
        whole, parts = take_turns([lambda seed: llm.update_weights(tensors), singly], rounds)
    what = f"{len(tensors)} calls of `load_weights` against one `update_weights`"
    yield speedup(what, whole, parts, 0.8)


if __name__ == "__main__":
    main(__doc__, [loglikelihood, embedding, http, verify, speculation, weight_update])
