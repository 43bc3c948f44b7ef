"""Checks `samebit as-vllm`, `samebit serve` and `loglikelihood` against lm-evaluation-harness.

    python scripts/lm_eval_check.py [MODEL]

The harness scores small local tasks with its own transformers backend, with its `vllm` backend at
three batch sizes, and through `local-completions` at concurrency 1 and 16. It is installed into
.peers/ on first use, and this file runs there too, with `--harness`. Exits with 1 if any comparison
fails.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import sysconfig
import tempfile
from contextlib import contextmanager
from pathlib import Path

SAMEBIT = Path(sysconfig.get_path("scripts"), "samebit")
BATCH_SIZES = (1, 7, "auto")
OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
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


def run_harness(model, url, folder):
    """Runs in the harness's environment, and leaves its findings in `folder`."""
    import lm_eval
    from lm_eval.api.instance import Instance
    from lm_eval.api.registry import get_model
    from lm_eval.models.huggingface import HFLM
    from lm_eval.models.openai_completions import LocalCompletionsAPI
    from lm_eval.tasks import TaskManager

    def evaluate(backend):
        manager = TaskManager(include_defaults=False)
        found = lm_eval.simple_evaluate(
            backend, tasks=write_tasks(folder), task_manager=manager, bootstrap_iters=0
        )
        metrics = {"choose": "acc", "write": "exact_match", "read": "bits_per_byte"}
        answers = {
            task: [answer for sample in samples for answer in sample["filtered_resps"]]
            for task, samples in found["samples"].items()
        }
        scores = {name: found["results"][task][f"{name},none"] for task, name in metrics.items()}
        return answers | {"scores": scores}

    local = HFLM(model, dtype="float32", device="cpu")
    findings = {"transformers": evaluate(local)}
    findings["seams"] = local.loglikelihood(
        [Instance("loglikelihood", {}, pair, index) for index, pair in enumerate(SEAMS)]
    )
    for size in BATCH_SIZES:
        # What `--model vllm --model_args ... --batch_size ...` builds.
        standing_in = get_model("vllm").create_from_arg_string(
            f"pretrained={model},dtype=float32", {"batch_size": size}
        )
        findings[f"batch {size}"] = evaluate(standing_in)
    for count in (1, 16):
        # With no tokenizer named, the harness uses the server's.
        served = LocalCompletionsAPI(
            base_url=f"{url}/v1/completions", model=model, num_concurrent=count
        )
        findings[f"concurrency {count}"] = evaluate(served)
    (folder / "findings.json").write_text(json.dumps(findings))


@contextmanager
def serving(model):
    command = [SAMEBIT, "serve", model, "--port=0", "--dtype=float32", "--disable-log-stats"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            for line in server.stderr:
                if announced := re.search(r"serving .* at (http://\S+)", line):
                    yield announced[1]
                    return
                print(line, end="", file=sys.stderr)
            sys.exit("the server did not start")
        finally:
            server.terminate()


def compare(findings, seams):
    """Rows of (what was compared, the figure, whether it passes)."""
    local = findings["transformers"]

    def within(name, ours, theirs):
        gap = max(abs(a - b) for a, b in zip(ours, theirs, strict=True))
        return f"{name}: largest gap over {len(ours)}", f"{gap:.1e}", gap < TOLERANCE

    def equal(name, ours, theirs):
        count = sum(a == b for a, b in zip(ours, theirs, strict=True))
        return f"{name}: equal", f"{count} of {len(ours)}", count == len(ours)

    def column(pairs, index):
        return [pair[index] for pair in pairs]

    def against_transformers(ours):
        yield within("choice logprobs", column(ours["choose"], 0), column(local["choose"], 0))
        yield equal("choice is_greedy", column(ours["choose"], 1), column(local["choose"], 1))
        yield within("whole-text logprobs", ours["read"], local["read"])
        yield equal("generated texts", ours["write"], local["write"])
        for name, theirs in local["scores"].items():
            score = ours["scores"][name]
            yield f"{name}: ours, theirs", f"{score:.6f}, {theirs:.6f}", abs(score - theirs) < 1e-4

    def everything(name):
        run = findings[name]
        return [*run["choose"], *run["read"], *run["write"], *run["scores"].values()]

    for backend, (first, *others) in {
        "vllm": [f"batch {size}" for size in BATCH_SIZES],
        "served": ["concurrency 1", "concurrency 16"],
    }.items():
        for name, *row in against_transformers(findings[first]):
            yield f"{backend}, {name}", *row
        for other in others:
            yield equal(f"{backend}, {first} and {other}", everything(first), everything(other))
    yield within("loglikelihood at seams", [s.logprob for s in seams], column(findings["seams"], 0))
    yield equal("is_greedy at seams", [s.is_greedy for s in seams], column(findings["seams"], 1))


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("model", nargs="?", default="distilbert/distilgpt2")
    parser.add_argument("--harness", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.harness:
        return run_harness(args.model, args.harness[0], Path(args.harness[1]))

    from peer_env import peer_python

    from samebit import LLM
    from samebit.frontend.model.hub import find_folder

    python = peer_python("lm-eval", "lm-eval[api,hf]==0.4.13")
    model = str(find_folder(args.model, weights=True)[0])
    with tempfile.TemporaryDirectory() as folder, serving(model) as url:
        command = [SAMEBIT, "as-vllm", python, "-P", __file__, model, "--harness", url, folder]
        run = subprocess.run(command, env=os.environ | OFFLINE, capture_output=True, text=True)
        if run.returncode:
            sys.exit(f"the harness failed:\n{run.stderr[-4000:]}")
        findings = json.loads(Path(folder, "findings.json").read_text())
    with LLM(model, dtype="float32") as llm:
        rows = list(compare(findings, llm.loglikelihood(SEAMS, use_tqdm=False)))
    for name, figure, passes in rows:
        print(f"{name:56}{figure:>22}  {'ok' if passes else 'FAILED'}")
    return 0 if all(passes for _, _, passes in rows) else 1


if __name__ == "__main__":
    sys.exit(main())
