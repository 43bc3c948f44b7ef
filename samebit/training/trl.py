"""Makes TRL's GRPOTrainer compute the logprobs that its sampler gave."""

from functools import partial
from typing import Any, TypeVar, get_args

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from samebit.frontend.base_llm import BaseLLM
from samebit.kernels.interface import GpuFamily
from samebit.training.kernels import Kernels
from samebit.training.logprobs import token_logprobs
from samebit.training.model import exact

T = TypeVar("T")

_METHOD = "_get_per_token_logps_and_entropies"
# Settings that shape the sampler's distribution and not the trainer's, with their neutral values.
_SAMPLER_ONLY: dict[str, tuple[object, ...]] = {
    "top_p": (1,),
    "top_k": (0, -1),
    "min_p": (0,),
    "repetition_penalty": (1,),
    "presence_penalty": (0,),
    "frequency_penalty": (0,),
    "min_tokens": (0,),
    "logit_bias": (None, {}),
    "allowed_token_ids": (None,),
    "suppress_tokens": ([],),
    "bad_words": (None, []),
    "thinking_token_budget": (None, -1),
    "structured_outputs": (None,),
    "structured_outputs_regex": (None,),
}


def exact_trainer(trainer: T) -> T:
    """Gives a GRPOTrainer's models the bits of its engine, and returns the trainer.

    The engine is colocated or a server. A setting that would leave a difference is refused.
    """
    own: Any = trainer
    if not hasattr(own, _METHOD) or not hasattr(own, "vllm_generation"):
        raise TypeError("exact_trainer takes a GRPOTrainer that was built with use_vllm=True")
    engine = _describe_engine(own.vllm_generation)
    _check_sampler(own, engine)
    if getattr(own, "aux_loss_enabled", False):
        raise ValueError("an exact pass gives no router logits; set router_aux_loss_coef=0")
    device, arithmetic = own.accelerator.device, engine["arithmetic"]
    emulate = arithmetic if device.type == "cpu" and arithmetic in get_args(GpuFamily) else None
    dtype = engine["dtype"].removeprefix("torch.")
    if Kernels(device, dtype, emulate).backend.name != arithmetic:
        raise ValueError(
            f"a trainer on {device} cannot compute the bits of an engine whose arithmetic is "
            f"{arithmetic!r}; run both on one kind of device"
        )
    for model in (own.model, own.ref_model):
        if model is not None:
            exact(model, dtype=dtype, max_model_len=engine["max_model_len"], emulate=emulate)
    # TRL's own method runs a fused head, which never calls the model's forward pass.
    setattr(own, _METHOD, partial(_logprobs_and_entropies, own.temperature))
    return trainer


def _describe_engine(generation: Any) -> dict[str, Any]:
    """Returns the engine's `model_config`, as /server_info has it."""
    described: dict[str, Any] = {}
    if generation.mode == "colocate":
        if isinstance(generation.llm, BaseLLM):
            described = generation.llm.model_config.describe()
    else:
        from accelerate.utils import broadcast_object_list  # type: ignore[import-untyped]

        if generation.accelerator.is_main_process:  # no other has a client
            described = generation.vllm_client.get_server_info()["model_config"]
        [described] = broadcast_object_list([described])
    if "arithmetic" not in described:
        raise ValueError("the trainer's engine is not Samebit; run it under `samebit as-vllm`")
    return described


def _check_sampler(trainer: Any, engine: dict[str, Any]) -> None:
    generation = trainer.vllm_generation
    settings = engine["sampling_defaults"] | vars(generation) | generation.generation_kwargs
    for name, neutral in _SAMPLER_ONLY.items():
        if settings.get(name) not in (None, *neutral):
            raise ValueError(
                f"{name} shapes the sampler's logprobs and not the trainer's; set it to "
                f"{neutral[0]}, in GRPOConfig or its generation_kwargs"
            )
    if settings["temperature"] != trainer.temperature:
        raise ValueError("generation_kwargs give the sampler another temperature than the trainer")
    mode = generation.generation_kwargs.get("logprobs_mode") or engine["logprobs_mode"]
    if mode != "processed_logprobs" and (mode, trainer.temperature) != ("raw_logprobs", 1):
        raise ValueError("start the server with --logprobs-mode processed_logprobs")
    if engine["quantization"]:
        raise ValueError("an exact pass cannot follow a quantized engine; serve float weights")
    if engine["kv_cache_dtype"] == "int8":
        raise ValueError("an exact pass cannot follow the 8-bit cache; leave out kv_cache_dtype")
    if hasattr(trainer.model, "peft_config") and not getattr(generation, "lora_sync", False):
        raise ValueError(
            "TRL would merge the adapter into the engine's weights, which rounds; use "
            "vllm_mode='server', with a server that has --enable-lora and "
            "--allow-runtime-lora-updating"
        )


def _logprobs_and_entropies(
    temperature: float,
    model: nn.Module,
    input_ids: Tensor,
    attention_mask: Tensor,
    logits_to_keep: int,
    batch_size: int | None = None,
    compute_entropy: bool = False,
    **others: Any,
) -> tuple[Tensor, Tensor | None, None]:
    """Scores each row's last `logits_to_keep` tokens. Padding gets 0, and there is no aux loss."""
    for name, value in others.items():
        if value is not None and value is not False:
            raise ValueError(f"an exact trainer cannot follow TRL's {name}")
    size, logprobs, entropies = batch_size or len(input_ids), [], []
    for ids, mask in zip(input_ids.split(size), attention_mask.split(size), strict=True):
        output = model(ids, mask, logits_to_keep=logits_to_keep + 1, use_cache=False)
        logits = output.logits[:, :-1].contiguous()
        logprobs.append(token_logprobs(logits, ids[:, -logits_to_keep:], temperature))
        if compute_entropy:
            entropies += [checkpoint(_entropy, x, temperature, use_reentrant=False) for x in logits]
    is_padding = attention_mask[:, -logits_to_keep:] == 0
    return (
        torch.cat(logprobs).masked_fill(is_padding, 0),
        torch.stack(entropies).masked_fill(is_padding, 0) if compute_entropy else None,
        None,
    )


def _entropy(logits: Tensor, temperature: float) -> Tensor:
    logprobs = (logits / (temperature or 1)).log_softmax(-1)
    return -(logprobs.exp() * logprobs).sum(-1)
