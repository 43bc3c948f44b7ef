"""Gives a transformers model the engine's forward pass, behind the signature that it had."""

import functools
import inspect
import json
import os
from collections.abc import Mapping
from dataclasses import fields
from pathlib import Path
from types import MethodType
from typing import Any, TypeVar, get_args

import torch
from torch import Tensor, nn
from transformers import DynamicCache, PreTrainedModel
from transformers.modeling_outputs import CausalLMOutputWithPast

from samebit.kernels.dtypes import FloatType
from samebit.kernels.interface import GpuFamily
from samebit.training.graph import Graph, Pass
from samebit.training.kernels import Kernels
from samebit.training.logprobs import check_token_ids
from samebit.training.parameters import FLOAT_TYPES, Parameters
from samebit.training.sequences import Sequences
from samebit.workers.loading.checkpoint import Checkpoint
from samebit.workers.models import describe

M = TypeVar("M", bound=nn.Module)

_CACHE_NAMES = ("cache", "past_key_values")  # transformers has renamed it, and still takes both
_CACHE_FIELD = fields(CausalLMOutputWithPast)[2].name
_LOSS_OPTIONS = ("shift_labels", "num_items_in_batch", "ignore_index")
# Other ways to say what position_ids say.
_REDUNDANT = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx")


def exact(
    model: M,
    *,
    dtype: FloatType | torch.dtype | None = None,
    max_model_len: int | None = None,
    emulate: GpuFamily | None = None,
) -> M:
    """Makes `model` compute the engine's logits, bit for bit, and returns it.

    `model` is a causal language model of transformers, or a wrapper around one such as PEFT's.
    `dtype` is the engine's, if the weights are kept in another. `max_model_len` is the engine's
    too; it chooses a LongRoPE model's factors. `emulate` gives weights on a CPU the logits of that
    family of GPUs.
    """
    modules = model.modules() if isinstance(model, nn.Module) else ()
    inner = next((m for m in modules if isinstance(m, PreTrainedModel)), None)
    if inner is None or not inner.can_generate():
        found = type(model if inner is None else inner).__name__
        raise TypeError(f"exact takes a model from AutoModelForCausalLM, not a {found}")
    for config in getattr(model, "peft_config", {}).values():
        if config.peft_type != "LORA":
            raise ValueError(f"the engine follows LoRA adapters, and not {type(config).__name__}")
    name = FLOAT_TYPES.get(dtype) if isinstance(dtype, torch.dtype) else dtype
    if dtype is not None and name not in FLOAT_TYPES.values():
        raise ValueError(f"dtype must be one of {', '.join(FLOAT_TYPES.values())}, not {dtype!r}")
    if emulate not in (None, *get_args(GpuFamily)):
        raise ValueError(
            f"emulate must be one of {', '.join(get_args(GpuFamily))}, not {emulate!r}"
        )
    graph = _read_graph(inner, max_model_len)
    parameters = Parameters(inner, graph.weights, graph.description.names)
    Kernels(parameters.device, name or parameters.dtype, emulate).backend.self_check()

    original = type(inner).forward
    positional = list(inspect.signature(original).parameters)[1:]

    # `generate` and trainers read the signature, to know what they may pass.
    @functools.wraps(original)
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def forward(self: PreTrainedModel, *args: Any, **kwargs: Any) -> Any:
        named = dict(zip(positional, args, strict=False))
        return _forward(self, graph, name, emulate, **named, **kwargs)

    inner.forward = MethodType(forward, inner)  # a deep copy binds it to the copy
    return model


def _read_graph(model: PreTrainedModel, max_model_len: int | None) -> Graph:
    """Builds the model's graph from the config.json that `save_pretrained` would write."""
    config = json.loads(model.config.to_json_string())
    if config.get("quantization_config"):
        raise ValueError("a quantized model cannot be followed; load its weights as floats")
    own_class = next(c for c in type(model).__mro__ if c.__module__.startswith("transformers"))
    config["architectures"] = [own_class.__name__]
    description = describe(Checkpoint(Path(os.devnull), config, None), max_model_len)
    if "generate" not in description.head.tasks:
        raise ValueError(f"the engine cannot generate with this {own_class.__name__}")
    return Graph(description)


def _forward(
    model: Any,
    graph: Graph,
    dtype: FloatType | None,
    emulate: GpuFamily | None,
    /,
    input_ids: Tensor | None = None,
    attention_mask: Tensor | None = None,
    position_ids: Tensor | None = None,
    labels: Tensor | None = None,
    logits_to_keep: int | Tensor | None = None,
    use_cache: bool | None = None,
    return_dict: bool | None = None,
    **options: Any,
) -> Any:
    cache = next((options[name] for name in _CACHE_NAMES if options.get(name) is not None), None)
    if options.get("output_router_logits") is None:  # which would add a term to the loss
        options["output_router_logits"] = getattr(model.config, "output_router_logits", None)
    _check_options(options, cache)
    if not isinstance(input_ids, Tensor) or input_ids.ndim != 2 or not input_ids.numel():
        raise ValueError("input_ids must be a tensor of shape [batch, length] with some tokens")
    parameters = Parameters(model, graph.weights, graph.description.names)
    kernels = Kernels(parameters.device, dtype or parameters.dtype, emulate)
    shape = (input_ids.shape[0], input_ids.shape[1])
    num_past = 0 if cache is None else cache.get_seq_length()
    sequences = Sequences(kernels, shape, attention_mask, position_ids, num_past)
    family = graph.description.model
    if sequences.longest > family.max_positions:
        raise ValueError(
            f"a sequence has {sequences.longest:,} tokens, but the model takes at most "
            f"{family.max_positions:,}; shorten it, or give exact() the engine's max_model_len"
        )
    token_ids = input_ids.to(kernels.device).flatten()[sequences.new.places]
    check_token_ids("input_ids", token_ids, family.vocab_size)

    has_gradients = torch.is_grad_enabled()
    if num_past and has_gradients:
        raise ValueError("no gradient passes through a cache; call under torch.no_grad()")
    if use_cache is None:
        use_cache = not has_gradients and getattr(model.config.get_text_config(), "use_cache", True)
    if sequences.is_packed or (has_gradients and parameters.checkpointed):
        cache = None
    elif cache is None and use_cache:
        cache = DynamicCache(config=model.config)

    run = Pass(graph, parameters, kernels, sequences, cache, token_ids.long())
    states = sequences.padded(run.states())
    is_index = isinstance(logits_to_keep, Tensor)
    states = states[:, logits_to_keep if is_index else slice(-(logits_to_keep or 0), None)]
    logits = run.logits(states.flatten(0, 1)).unflatten(0, states.shape[:2])
    loss = None
    if labels is not None:
        given = {name: options[name] for name in _LOSS_OPTIONS if name in options}
        loss = model.loss_function(logits, labels, vocab_size=family.vocab_size, **given)
    output = CausalLMOutputWithPast(loss=loss, logits=logits, **{_CACHE_FIELD: cache})
    is_dict = model.config.return_dict if return_dict is None else return_dict
    return output if is_dict else output.to_tuple()


def _check_options(options: Mapping[str, Any], cache: Any) -> None:
    if cache is not None and not isinstance(cache, DynamicCache):
        raise ValueError(f"an exact pass needs a DynamicCache, not a {type(cache).__name__}")
    for name, value in options.items():
        is_known = name in (*_CACHE_NAMES, *_LOSS_OPTIONS, *_REDUNDANT)
        if not is_known and value is not None and value is not False:
            raise ValueError(
                f"an exact pass cannot follow the argument {name}; leave it out. It takes "
                "input_ids, attention_mask, position_ids, labels and logits_to_keep"
            )
