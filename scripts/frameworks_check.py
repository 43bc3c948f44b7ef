"""Runs TRL's GRPOTrainer and LangChain's VLLM class, unmodified, under `samebit as-vllm`.

    python scripts/frameworks_check.py [trl] [langchain] [--model MODEL]

Each is installed into .peers/ on first use, and this file runs there too, with `--inside`. Exits
with 1 if any check fails.
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

PACKAGES = {"trl": "trl==1.16.0", "langchain": "langchain-community==0.4.2"}
# TRL would report each trainer to the hub, and LangChain may be set up to send traces to LangSmith.
NO_REPORTS = {
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "LANGSMITH_TRACING": "false",
    "LANGCHAIN_TRACING_V2": "false",
}
STEPS = 3
TOLERANCE = 1e-3  # between the trainer's logprobs and the sampler's, in float32
PROMPTS = ["The capital of France is", "My favourite animal is"]


def train(model, folder, *, sleeps, trainer_class=None):
    """Returns the trainer, each step's completions, and each step's largest gap in logprobs."""
    from datasets import Dataset
    from transformers import PrinterCallback
    from trl import GRPOConfig, GRPOTrainer

    written = []

    def brevity(completions, **_):
        written.append(completions)
        return [-float(len(text)) for text in completions]

    config = GRPOConfig(
        folder,
        use_cpu=True,
        bf16=False,
        model_init_kwargs={"dtype": "float32"},
        use_vllm=True,
        vllm_mode="colocate",
        vllm_enable_sleep_mode=sleeps,
        vllm_max_model_length=64,
        per_device_train_batch_size=4,
        num_generations=4,
        max_completion_length=8,
        temperature=0.7,
        max_steps=STEPS,
        learning_rate=1e-4,  # so large that a sampler which missed one update would be far off
        gradient_checkpointing=False,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    dataset = Dataset.from_dict({"prompt": PROMPTS * STEPS})
    trainer = (trainer_class or GRPOTrainer)(model, brevity, config, dataset)
    trainer.remove_callback(PrinterCallback)
    trainer.train()
    name = "sampling/sampling_logp_difference/max"
    return trainer, written, [row[name] for row in trainer.state.log_history if name in row]


def trl(model):
    from samebit import LLM

    def fingerprint(folder):
        # TRL saves a tokenizer that truncates on the left, which has another fingerprint.
        with LLM(folder, tokenizer=start, dtype="float32", max_model_len=64) as llm:
            return llm.fingerprint

    runs = []
    with tempfile.TemporaryDirectory() as folder:
        # TRL leaves the engine's dtype to the checkpoint.
        start = save_in_float32(model, f"{folder}/start")
        for mode in ("awake", "sleep mode"):
            trainer, written, gaps = train(start, folder, sleeps=mode == "sleep mode")
            runs.append(written)
            passes = len(gaps) == STEPS and max(gaps) < TOLERANCE
            yield f"{mode}: largest gap in logprobs", f"{max(gaps):.1e}", passes
            trainer.save_model(f"{folder}/end")
            trainer.vllm_generation.sync_weights()
            with trainer.vllm_generation.llm as llm:
                passes = llm.fingerprint == fingerprint(f"{folder}/end") != fingerprint(start)
                yield f"{mode}: the engine has the trained weights", llm.fingerprint, passes
    yield "both runs wrote the same texts", f"{STEPS} steps", runs[0] == runs[1]
    yield from exact_trl(model)


def exact_trl(model):
    """The manual's subclass, with an engine in the checkpoint's own dtype."""
    manual, names = Path(__file__).parent.parent / "docs" / "training.md", {}
    exec(re.search(r"^```py\n(.*?)^```", manual.read_text(), re.DOTALL | re.MULTILINE)[1], names)
    with tempfile.TemporaryDirectory() as folder:
        trainer, _, gaps = train(
            model, folder, sleeps=False, trainer_class=names["ExactGRPOTrainer"]
        )
    with trainer.vllm_generation.llm as llm:
        what = f"samebit.training in {llm.model_info.dtype}: gaps in logprobs"
    learns = any(row.get("grad_norm") for row in trainer.state.log_history)
    yield what, gaps, learns and gaps == [0] * STEPS


def save_in_float32(model, folder):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    AutoModelForCausalLM.from_pretrained(model, dtype="float32").save_pretrained(folder)
    AutoTokenizer.from_pretrained(model).save_pretrained(folder)
    return folder


def langchain(model):
    from langchain_community.llms import VLLM

    from samebit import SamplingParams

    llm = VLLM(model=model, max_new_tokens=8, temperature=0)
    direct = llm.client.generate(PROMPTS, SamplingParams(temperature=0, max_tokens=8))
    texts = [output.outputs[0].text for output in direct]
    yield "invoke", repr(answer := llm.invoke(PROMPTS[0])), answer == texts[0] != ""
    yield "batch", f"{len(PROMPTS)} prompts", llm.batch(PROMPTS) == texts
    cut = llm.invoke(PROMPTS[0], stop=[texts[0][4:]])
    yield "invoke with a stop string", repr(cut), cut == texts[0][:4]


def run_inside(name, model):
    failures = 0
    for what, figure, passes in {"trl": trl, "langchain": langchain}[name](model):
        print(f"{f'{name}, {what}':60}{'ok' if passes else 'FAILED':8}{figure}", flush=True)
        failures += not passes
    return 1 if failures else 0


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("names", nargs="*", metavar="NAME", help="all, if none is given")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--inside", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.inside:
        return run_inside(args.inside, args.model)
    if unknown := set(args.names) - set(PACKAGES):
        parser.error(f"no check is called {unknown.pop()}; choose from {', '.join(PACKAGES)}")

    from lm_eval_check import SAMEBIT
    from peer_env import peer_python

    from samebit.frontend.model.hub import find_folder

    model, statuses = find_folder(args.model, weights=True).path, []
    for name in args.names or PACKAGES:
        python = peer_python(name, PACKAGES[name])
        command = [SAMEBIT, "as-vllm", python, "-P", __file__, "--inside", name, "--model", model]
        statuses.append(subprocess.run(command, env=os.environ | NO_REPORTS).returncode)
    return 1 if any(statuses) else 0


if __name__ == "__main__":
    sys.exit(main())
