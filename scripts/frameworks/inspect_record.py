"""An Inspect evaluation runs against `serve --record`, and the record verifies from the file alone.

It runs at 1 and at 8 connections through two providers, with one sample that is too long.
"""

import json
import subprocess
import time
from pathlib import Path
from statistics import median

import inspect_ai
from inspect_ai.dataset import json_dataset
from inspect_ai.model import GenerateConfig, get_model
from inspect_ai.scorer import includes
from inspect_ai.solver import solver

from samebit import LLM, SamplingParams
from scripts.bench.questions import QUESTIONS
from tests.programs import SAMEBIT
from tests.servers import Server

CONTEXT, EPOCHS, ROUNDS = 512, 2, 3
ASKED = [*QUESTIONS[::4], "Summarise this. " + "It rained. " * CONTEXT]


@solver
def seeded():
    async def solve(state, generate):
        return await generate(state, seed=state.epoch)

    return solve


def evaluate(url, provider, connections):
    """Returns the answer and the stop reason of each sample in each epoch."""
    config = GenerateConfig(max_connections=connections, max_tokens=48)
    options = {"responses_api": False} if provider == "openai" else {}  # or it sends no seed
    model = get_model(
        f"{provider}/smol", base_url=f"{url}/v1", api_key="unused", config=config, **options
    )
    task = inspect_ai.Task(
        json_dataset("samples.jsonl"), solver=seeded(), scorer=includes(), epochs=EPOCHS
    )
    (log,) = inspect_ai.eval(task, model, display="none")
    assert log.status == "success", log.error
    return {(s.id, s.epoch): (s.output.stop_reason, s.output.completion) for s in log.samples}


def verify(path, *flags):
    """Returns the status, the verdict, and the seconds from the model's loading to the verdict."""
    pipes = dict(stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    with subprocess.Popen([*SAMEBIT, "verify", path, *flags], **pipes) as process:
        said = [(time.perf_counter(), line.strip()) for line in process.stdout]
    (loaded,) = (when for when, line in said if line.startswith("loaded "))
    return process.returncode, said[-1][1], said[-1][0] - loaded


def seconds_of(function, *arguments):
    began = time.perf_counter()
    function(*arguments, use_tqdm=False)
    return time.perf_counter() - began


def time_verifying(model, path):
    """Times the command as it is, and then without the prefix cache, which no baseline has.

    A prefill computes no logits for the answers' tokens, so the second run is held to scoring them.
    """
    _, *lines = map(json.loads, path.read_text().splitlines())
    records = [record for line in lines for record in line["samebit"].get("records", ())]
    pairs = [(each["prompt_token_ids"], each["outputs"][0]["token_ids"]) for each in records]
    prompts = [{"prompt_token_ids": prompt + answer} for prompt, answer in pairs]
    params, rounds = SamplingParams(max_tokens=1, temperature=0), []
    with LLM(model, enable_prefix_caching=False) as llm:
        seconds_of(llm.loglikelihood, pairs[:4])
        for _ in range(ROUNDS):
            cached, prefill = verify(path)[2], seconds_of(llm.generate, prompts, params)
            uncached = verify(path, "--no-enable-prefix-caching")[2]
            scoring = seconds_of(llm.loglikelihood, pairs)
            rounds.append((cached / prefill, uncached / prefill, uncached / scoring))
    plain, to_prefill, to_scoring = map(median, zip(*rounds, strict=True))
    count = sum(len(prompt + answer) for prompt, answer in pairs)
    yield "verifying", f"{plain:.2f} times a prefill of its {count:,} tokens", plain <= 1.2
    figure = f"{to_prefill:.2f} times that prefill, and {to_scoring:.2f} times scoring its answers"
    yield "verifying without the prefix cache", figure, to_scoring <= 1.2


def check(model):
    samples = (json.dumps({"input": question, "target": "the"}) + "\n" for question in ASKED)
    Path("samples.jsonl").write_text("".join(samples))
    path = Path("record.jsonl")
    flags = f"--record={path}", f"--max-model-len={CONTEXT}", "--served-model-name=smol"
    with Server(model, *flags, "--num-threads=2") as server:
        ways = [(provider, count) for provider in ("openai", "vllm") for count in (1, 8)]
        runs = [evaluate(server.url, *way) for way in ways]
    for (provider, count), answers in zip(ways, runs, strict=True):
        texts = {key: text for key, (reason, text) in answers.items() if reason != "model_length"}
        is_same = all(runs[0][key][1] == text for key, text in texts.items())
        figure = (
            f"{len(set(texts.values()))} different answers, {len(answers) - len(texts)} too long"
        )
        is_whole = len(set(texts.values())) == len(answers) - EPOCHS == EPOCHS * (len(ASKED) - 1)
        yield f"{provider} at {count} repeats the first run", figure, is_same and is_whole

    status, verdict, _ = verify(path)
    total, errors = len(ways) * EPOCHS * len(ASKED), len(ways) * EPOCHS
    wanted = f"{total} of {total} verified ({errors} with an error that recurs)"
    yield "the record verifies", verdict, (status, verdict) == (0, wanted)
    yield from time_verifying(model, path)
