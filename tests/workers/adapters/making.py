"""Random adapters that PEFT itself saves, and PEFT's results with them."""

import re

import torch
import transformers
from peft import LoraConfig, PeftModel, get_peft_model

from samebit import LoRARequest, SamplingParams
from tests.checkpoints import model_of
from tests.engines import generate

TOKENS = list(range(3, 300, 7))
PROMPT = {"prompt_token_ids": TOKENS}
EVERYTHING = "each projection, the token embeddings and the output matrix"


def _all_targets(model):
    """By their whole names, which PEFT does not take for those of experts."""
    kinds = torch.nn.Linear, transformers.Conv1D
    tables = model.get_input_embeddings(), getattr(model.base_model, "embed_tokens_per_layer", None)
    modules = model.named_modules()
    return "|".join(re.escape(n) for n, m in modules if isinstance(m, kinds) or m in tables)


def save_adapter(model, folder, seed=0, head="ForCausalLM", **config):
    config = {"r": 4, "lora_alpha": 6, "target_modules": "all-linear"} | config
    base = model_of(model, head)
    if config["target_modules"] == EVERYTHING:
        config["target_modules"] = _all_targets(base)
    adapted = get_peft_model(base, LoraConfig(**config))
    generator = torch.Generator().manual_seed(seed)
    for name, parameter in adapted.named_parameters():
        if "lora_" in name:  # a fresh B is zero
            parameter.data.normal_(std=0.1, generator=generator)
    adapted.save_pretrained(folder)
    return LoRARequest(f"adapter-{seed}", seed + 1, folder)


def peft_output(model, adapter, head="ForCausalLM"):
    adapted = PeftModel.from_pretrained(model_of(model, head), adapter.path)
    with torch.no_grad():
        return adapted(input_ids=torch.tensor([TOKENS]), use_cache=False)[0][0]


def logits(llm, adapter):
    params = SamplingParams(max_tokens=1, temperature=0, return_prompt_logits=True)
    return generate(llm, PROMPT, params, lora_request=adapter)[0].prompt_logits
