"""lm-evaluation-harness scores small local tasks, on Samebit and on transformers.

It reaches Samebit through its `vllm` backend at three batch sizes, and through `local-completions`
at concurrency 1 and 16. `LLM.loglikelihood` is compared with its transformers backend too.
"""

import json
from pathlib import Path

import lm_eval
from lm_eval.api.instance import Instance
from lm_eval.api.registry import get_model
from lm_eval.models.huggingface import HFLM
from lm_eval.models.openai_completions import LocalCompletionsAPI
from lm_eval.tasks import TaskManager

from samebit import LLM
from tests.servers import Server

TOLERANCE = 1e-3  # of a summed logprob, in float32

CAPITALS = {
    "France": "Paris",
    "Japan": "Tokyo",
    "Egypt": "Cairo",
    "Peru": "Lima",
    "Norway": "Oslo",
    "Kenya": "Nairobi",
    "Iceland": "Reykjavík",
    "Colombia": "Bogotá",
    "Australia": "Canberra",
    "Canada": "Ottawa",
    "Mongolia": "Ulaanbaatar",
    "Switzerland": "Bern",
}
# Pairs that tokenize differently together and apart, or that have no context.
SEAMS = [
    ("The capital of France is", " Paris"),
    ("The capital of France is ", "Paris"),
    ("Question: why?\n\n", "Answer: because"),
    ("Two spaces  ", " and one more"),
    ("It was unbeliev", "ably quiet"),
    ("Say hel", "lo to the world"),
    ("The year 19", "84 began"),
    ("The price is", " 5 € 😀"),
    ("", "A text with no context"),
]


def write_tasks(folder):
    cities = list(CAPITALS.values())
    with (folder / "capitals.jsonl").open("w") as file:
        for index, (country, city) in enumerate(CAPITALS.items()):
            choices = sorted(cities[(index + step) % len(cities)] for step in range(4))
            question = f"The capital of {country} is"
            row = {"question": question, "city": city, "choices": choices}
            print(json.dumps(row | {"label": choices.index(city)}), file=file)
    shared = {
        "dataset_path": "json",
        "dataset_kwargs": {
            "data_files": {"test": str(folder / "capitals.jsonl")},
            "cache_dir": str(folder / "cache"),
        },
        "test_split": "test",
        "doc_to_text": "{{question}}",
    }
    return [
        shared | {
            "task": "choose",
            "output_type": "multiple_choice",
            "doc_to_choice": "choices",
            "doc_to_target": "label",
            "metric_list": [{"metric": "acc"}],
        },
        shared | {
            "task": "write",
            "output_type": "generate_until",
            "doc_to_target": " {{city}}",
            "generation_kwargs": {"until": [".", ","], "max_gen_toks": 8, "do_sample": False},
            "metric_list": [{"metric": "exact_match"}],
        },
        shared | {
            "task": "read",
            "output_type": "loglikelihood_rolling",
            "doc_to_text": "",
            "doc_to_target": "{{question}} {{city}}.",
            "metric_list": [{"metric": "bits_per_byte"}],
        },
    ]  # fmt: skip


def evaluate(backend):
    tasks, manager = write_tasks(Path.cwd()), TaskManager(include_defaults=False)
    found = lm_eval.simple_evaluate(backend, tasks=tasks, task_manager=manager, bootstrap_iters=0)
    metrics = {"choose": "acc", "write": "exact_match", "read": "bits_per_byte"}
    answers = {
        task: [answer for sample in samples for answer in sample["filtered_resps"]]
        for task, samples in found["samples"].items()
    }
    scores = {name: found["results"][task][f"{name},none"] for task, name in metrics.items()}
    return answers | {"scores": scores}


def within(name, ours, theirs):
    gap = max(abs(a - b) for a, b in zip(ours, theirs, strict=True))
    return f"{name}, largest gap over {len(ours)}", f"{gap:.1e}", gap < TOLERANCE


def equal(name, ours, theirs):
    count = sum(a == b for a, b in zip(ours, theirs, strict=True))
    return f"{name}, equal", f"{count} of {len(ours)}", count == len(ours)


def compare_choices(name, ours, theirs):
    """Each is a list of pairs: a logprob, and whether the choice is the greedy one."""
    ours, theirs = ([*zip(*pairs, strict=True)] for pairs in (ours, theirs))
    yield within(f"{name} logprobs", ours[0], theirs[0])
    yield equal(f"{name} is_greedy", ours[1], theirs[1])


def compare(backend, runs, local):
    """Compares the first run with transformers' `local` one, and the others with the first."""

    def everything(run):
        return [*run["choose"], *run["read"], *run["write"], *run["scores"].values()]

    (first, ours), *others = runs.items()
    yield from compare_choices(f"{backend}, choices'", ours["choose"], local["choose"])
    yield within(f"{backend}, whole texts' logprobs", ours["read"], local["read"])
    yield equal(f"{backend}, generated texts", ours["write"], local["write"])
    for name, theirs in local["scores"].items():
        score = ours["scores"][name]
        yield f"{backend}, {name}", f"{score:.6f} against {theirs:.6f}", abs(score - theirs) < 1e-4
    for name, other in others:
        yield equal(f"{backend}, {first} and {name}", everything(ours), everything(other))


def check(model):
    transformers = HFLM(model, dtype="float32", device="cpu")
    local, batched, served = evaluate(transformers), {}, {}
    requests = [Instance("loglikelihood", {}, pair, index) for index, pair in enumerate(SEAMS)]
    their_seams = transformers.loglikelihood(requests)
    for size in (1, 7, "auto"):
        # What `--model vllm --model_args ... --batch_size ...` builds.
        arguments = f"pretrained={model},dtype=float32", {"batch_size": size}
        batched[f"batch {size}"] = evaluate(get_model("vllm").create_from_arg_string(*arguments))
    with Server(model, "--dtype=float32") as server:
        for count in (1, 16):
            # With no tokenizer named, the harness uses the server's.
            url = f"{server.url}/v1/completions"
            backend = LocalCompletionsAPI(base_url=url, model=model, num_concurrent=count)
            served[f"concurrency {count}"] = evaluate(backend)
    with LLM(model, dtype="float32") as llm:
        seams = [(out.logprob, out.is_greedy) for out in llm.loglikelihood(SEAMS, use_tqdm=False)]
    yield from compare("vllm", batched, local)
    yield from compare("served", served, local)
    yield from compare_choices("seams'", seams, their_seams)
