"""TRL's GRPOTrainer, with Samebit in vLLM's place."""

import re
import tempfile

from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer, PrinterCallback
from trl import GRPOConfig, GRPOTrainer

from samebit import LLM
from tests.programs import ROOT

STEPS = 3
TOLERANCE = 1e-3  # between the trainer's logprobs and the sampler's, in float32
PROMPTS = ["The capital of France is", "My favourite animal is"]


def train(model, folder, *, sleeps, trainer_class=None):
    """Returns the trainer, each step's completions, and each step's largest gap in logprobs."""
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


def check(model):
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
    manual, names = ROOT / "docs" / "training.md", {}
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
    AutoModelForCausalLM.from_pretrained(model, dtype="float32").save_pretrained(folder)
    AutoTokenizer.from_pretrained(model).save_pretrained(folder)
    return folder
