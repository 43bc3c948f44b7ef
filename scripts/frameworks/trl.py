"""TRL's GRPOTrainer, with Samebit in vLLM's place: colocated, and as a server.

TRL insists on CUDA in two places. Its client refuses to send whole weights from a CPU, so one run
tells that check that the device is CUDA. AsyncGRPOTrainer needs FlashAttention, so only its clients
run here, in the order in which it calls them.
"""

import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version
from pathlib import Path
from unittest.mock import patch

from datasets import Dataset
from packaging.version import Version
from peft import LoraConfig
from transformers import AutoModelForCausalLM, AutoTokenizer, PrinterCallback
from trl import GRPOConfig, GRPOTrainer
from trl.generation.async_vllm_client import AsyncVLLMClient
from trl.generation.vllm_client import VLLMClient
from trl.generation.weight_transfer import WeightTransferClient

from samebit import LLM, SamplingParams
from samebit.training import exact_trainer
from tests.processes import wait_until
from tests.programs import SAMEBIT
from tests.servers import Server

OLDEST = Version("1.21")
STEPS = 3
TOLERANCE = 1e-3  # between the trainer's logprobs and the sampler's, in float32
PROMPTS = ["The capital of France is", "My favourite animal by far is"]
# The command that TRL's manual gives, and the flags that let it send only an adapter.
SERVER_FLAGS = (
    *("--weight-transfer-config", '{"backend": "nccl"}', "--logprobs-mode", "processed_logprobs"),
    *("--enable-scale-out", "--enable-lora", "--max-loras=2", "--max-model-len=256"),
    "--record=record.jsonl",
)
SERVER_VARIABLES = {"VLLM_SERVER_DEV_MODE": "1", "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"}


def build(model, folder, *, peft_config=None, **settings):
    """Returns a trainer, and the list that will hold each step's completions."""
    written = []

    def brevity(completions, **_):
        written.append(completions)
        return [-float(len(text)) for text in completions]

    config = GRPOConfig(
        folder,
        use_cpu=True,
        use_vllm=True,
        vllm_max_model_length=64,
        per_device_train_batch_size=4,
        num_generations=2,
        max_completion_length=8,
        temperature=0.7,
        max_steps=STEPS,
        learning_rate=1e-4,  # so large that a sampler which missed one update would be far off
        logging_steps=1,
        report_to="none",
        disable_tqdm=True,
        **{"save_strategy": "no"} | settings,
    )
    dataset = Dataset.from_dict({"prompt": PROMPTS * STEPS})
    trainer = GRPOTrainer(model, brevity, config, dataset, peft_config=peft_config)
    trainer.remove_callback(PrinterCallback)
    return trainer, written


def train(trainer):
    """Returns each step's largest gap between the trainer's logprobs and the sampler's."""
    trainer.train()
    name = "sampling/sampling_logp_difference/max"
    return [row[name] for row in trainer.state.log_history if name in row]


def train_exactly(what, trainer):
    gaps = train(exact_trainer(trainer))
    learns = all(row["grad_norm"] > 0 for row in trainer.state.log_history if "grad_norm" in row)
    return f"exact_trainer, {what}: gaps in logprobs", gaps, learns and gaps == [0] * STEPS


def check(model):
    yield "release, which must be 1.21 or later", version("trl"), Version(version("trl")) >= OLDEST
    with tempfile.TemporaryDirectory() as folder:
        yield from plain_runs(model, folder)
        trainer, _ = build(model, folder, vllm_mode="colocate", beta=0.1)
        with trainer.vllm_generation.llm:
            yield train_exactly("colocated", trainer)
        with Server(model, *SERVER_FLAGS, program=["vllm"], environment=SERVER_VARIABLES) as server:
            yield from server_runs(model, folder, server)
            yield from asynchronous_clients(model, server)
        yield verify_record(folder)


def plain_runs(model, folder):
    def fingerprint(folder):
        # TRL saves a tokenizer that truncates on the left, which has another fingerprint.
        with LLM(folder, tokenizer=start, dtype="float32", max_model_len=64) as llm:
            return llm.fingerprint

    runs = []
    start = save_in_float32(model, f"{folder}/start")  # TRL leaves the engine's dtype to the files
    settings = dict(vllm_mode="colocate", bf16=False, gradient_checkpointing=False)
    for mode in ("awake", "sleep mode"):
        trainer, written = build(start, folder, vllm_enable_sleep_mode=mode != "awake", **settings)
        gaps = train(trainer)
        runs.append(written)
        passes = len(gaps) == STEPS and max(gaps) < TOLERANCE
        yield f"{mode}: largest gap in logprobs", f"{max(gaps):.1e}", passes
        trainer.save_model(f"{folder}/end")
        trainer.vllm_generation.sync_weights()
        with trainer.vllm_generation.llm as llm:
            passes = llm.fingerprint == fingerprint(f"{folder}/end") != fingerprint(start)
            yield f"{mode}: the engine has the trained weights", llm.fingerprint, passes
    yield "both runs wrote the same texts", f"{STEPS} steps", runs[0] == runs[1]


def server_runs(model, folder, server):
    settings = dict(vllm_mode="server", vllm_server_base_url=server.url)
    settings |= dict(save_strategy="steps", save_steps=1, save_only_model=True)
    adapter = LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear")
    trainer, _ = build(model, f"{folder}/adapter", peft_config=adapter, **settings)
    trainer.save_model(f"{folder}/adapter/checkpoint-0")
    yield train_exactly("a server and an adapter", trainer)
    check_device = VLLMClient._check_weight_transfer
    with patch.object(VLLMClient, "_check_weight_transfer", lambda c, _: check_device(c, "cuda")):
        trainer, _ = build(model, f"{folder}/whole", **settings)
    yield train_exactly("a server and whole weights, past TRL's check for CUDA", trainer)

    client, params = trainer.vllm_generation.vllm_client, dict(max_tokens=8, logprobs=2, seed=1)
    by_text_route = client.generate([[5, 6, 7]], generation_kwargs=params)
    by_ids_route = client._generate_from_token_ids([[5, 6, 7]], None, params, False)
    yield "TRL's client reads both routes alike", "8 tokens", by_ids_route == by_text_route


def asynchronous_clients(model, server):
    """Sends the checkpoint's weights back to a server that has trained ones, in mid-answer."""
    tensors = dict(AutoModelForCausalLM.from_pretrained(model).named_parameters())
    info = dict(
        names=list(tensors),
        dtype_names=[str(each.dtype).removeprefix("torch.") for each in tensors.values()],
        shapes=[list(each.shape) for each in tensors.values()],
    )
    transfer = WeightTransferClient(AsyncVLLMClient(server.url), info)
    transfer.init_weight_transfer()
    body = dict(prompt=[5, 6, 7], max_tokens=250, seed=1, ignore_eos=True, return_token_ids=True)
    with ThreadPoolExecutor(1) as pool:
        before = server.metric("generation_tokens_total")
        reply = pool.submit(server.post, "/v1/completions", **body)
        wait_until(lambda: server.metric("generation_tokens_total") > before)
        transfer.pause()
        transfer.send_weights(iter(tensors.items()))
        transfer.resume()
        [choice] = reply.result()["choices"]
    transfer.destroy()
    cut, tokens = choice["spans"][1]["start"], choice["token_ids"]
    with LLM(model, max_model_len=256) as fresh:
        params = SamplingParams(max_tokens=250 - cut, seed=1, ignore_eos=True)
        [rest] = fresh.generate([body["prompt"] + tokens[:cut]], params, use_tqdm=False)
    passes = rest.outputs[0].token_ids == tokens[cut:]
    passes &= rest.fingerprint == choice["spans"][1]["fingerprint"]
    yield "AsyncGRPOTrainer's clients update in mid-answer", f"at token {cut}", passes


def verify_record(folder):
    """Checks all that the server answered, against the checkpoints that TRL saved."""
    adapters = (f"{path.name}={path}" for path in Path(folder, "adapter").glob("checkpoint-*"))
    weights = (f"--weights={path}" for path in sorted(Path(folder, "whole").glob("checkpoint-*")))
    command = [*SAMEBIT, "verify", "record.jsonl", *weights, "--lora-modules", *adapters]
    done = subprocess.run(command, stdout=subprocess.PIPE, text=True)
    return "the server's record verifies", done.stdout.strip(), done.returncode == 0


def save_in_float32(model, folder):
    AutoModelForCausalLM.from_pretrained(model, dtype="float32").save_pretrained(folder)
    AutoTokenizer.from_pretrained(model).save_pretrained(folder)
    return folder
