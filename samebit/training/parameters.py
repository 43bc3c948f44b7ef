"""Finds a graph's weights among a torch model's modules, and refuses what else would have run.

The modules are read anew for each pass, as PEFT and trainers change them at any time.
"""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from samebit.kernels.dtypes import FloatType
from samebit.workers.graph.values import Weight
from samebit.workers.loading.names import TensorNames

FLOAT_TYPES: Mapping[torch.dtype, FloatType] = {
    torch.bfloat16: "bfloat16",
    torch.float16: "float16",
    torch.float32: "float32",
}
_STACK = re.compile(r"(.*\.experts)\.(gate_up|down)_proj(?:\.weight)?")
# Hooks of transformers and PEFT that change no value.
_HARMLESS_HOOKS = ("make_inputs_require_grad", "make_inputs_require_grads", "output_capturing_hook")


class LowRank(NamedTuple):
    """Adds `scale * (x @ a.T) @ b.T` to a projection."""

    a: Tensor
    b: Tensor
    scale: float


class Parameters:
    """A torch model's parameters, under the names of the graph's weights."""

    def __init__(self, model: nn.Module, weights: Mapping[str, Weight], names: TensorNames) -> None:
        self.tensors: dict[str, Tensor] = {}
        self.adapters: dict[str, LowRank] = {}
        self.padding_ids: dict[str, int | None] = {}  # an embedding's row that takes no gradient
        self.checkpointed: set[str] = set()  # those in layers that keep no activations
        self._weights, self._names = weights, names
        self._add(model, "", is_checkpointed=False)
        if names.tied and self.tensors.pop(names.tied[0], None) is not self.tensors.get(
            names.tied[1]
        ):
            self._check_names()
            raise ValueError(
                f"{names.tied[0]} is not {names.tied[1]}, but the config ties them; call "
                "model.tie_weights(), or set tie_word_embeddings to False"
            )
        self._check_names()
        self.device = next(iter(self.tensors.values())).device
        for name, tensor in self.tensors.items():
            self._check_tensor(name, tensor)

    @property
    def dtype(self) -> FloatType:
        """The dtype that holds every matrix exactly, but for routers that transformers widens."""
        others = (t for name, t in self.tensors.items() if not name.endswith(".mlp.gate.weight"))
        found = {tensor.dtype for tensor in others if tensor.ndim > 1}
        return FLOAT_TYPES[found.pop()] if len(found) == 1 else "float32"

    def _add(self, module: Any, prefix: str, is_checkpointed: bool) -> None:
        if (key := self._names.canonical(f"{prefix}weight")) is None:
            return  # a tower for images or sound
        if prefix:
            _check_module(module, prefix[:-1])
        if hasattr(module, "base_layer"):
            if adapter := _read_adapter(module, prefix[:-1], is_output=key == "lm_head.weight"):
                self.adapters[key] = adapter
            self._add(module.base_layer, prefix, is_checkpointed)
            return
        is_layer = prefix[:-1].rpartition(".")[2].isdigit()
        if is_layer and module.training and getattr(module, "gradient_checkpointing", False):
            is_checkpointed = True
        if isinstance(module, nn.Embedding):
            self.padding_ids[key] = module.padding_idx
        for own, tensor in (module._parameters | module._buffers).items():
            name = self._names.canonical(prefix + own) if tensor is not None else None
            if name is not None and (own in module._parameters or name in self._weights):
                found = _unstacked(name, tensor)
                self.tensors |= found
                if is_checkpointed:
                    self.checkpointed.update(found)
        for own, child in module._modules.items():
            if child is not None:
                self._add(child, f"{prefix}{own}.", is_checkpointed)

    def _check_names(self) -> None:
        if extra := self.tensors.keys() - self._weights.keys():
            raise ValueError(
                f"the model has the parameter {min(extra)}, which the engine has no place for; "
                "only transformers' own layers and plain LoRA adapters can be followed"
            )
        if missing := self._weights.keys() - self.tensors.keys():
            raise ValueError(f"the model lacks the parameter {min(missing)}")

    def _check_tensor(self, name: str, tensor: Tensor) -> None:
        weight = self._weights[name]
        shape = weight.shape[::-1] if weight.transposed else weight.shape
        if type(tensor) not in (nn.Parameter, Tensor) or tensor.dtype not in FLOAT_TYPES:
            raise ValueError(
                f"{name} is a {type(tensor).__name__} of {tensor.dtype}, but must be a plain "
                "tensor of bfloat16, float16 or float32; quantized and sharded models cannot be "
                "followed"
            )
        if tensor.shape != shape:
            raise ValueError(
                f"{name} has shape {list(tensor.shape)}, but the config needed {list(shape)}; "
                "call exact() again after resizing a model, and do not shard it"
            )
        if tensor.device != self.device:
            raise ValueError(
                f"{name} is on {tensor.device} and other weights are on {self.device}; move the "
                "whole model to one device"
            )


def _unstacked(name: str, tensor: Tensor) -> dict[str, Tensor]:
    """Splits transformers' stack of a layer's experts, each with its gate above its up matrix."""
    if not (match := _STACK.fullmatch(name)) or tensor.ndim != 3:
        return {name: tensor}
    projections = match[2].split("_")
    matrices = tensor.unflatten(1, (len(projections), -1)).flatten(0, 1).unbind()
    names = (f"{match[1]}.{i}.{own}_proj.weight" for i in range(len(tensor)) for own in projections)
    return dict(zip(names, matrices, strict=True))


def _check_module(module: nn.Module, name: str) -> None:
    if module.training:
        # Attention keeps its rate as a number, and not in a module.
        rates = {f"{name}.{key}": x for key, x in vars(module).items() if key.endswith("dropout")}
        for place, rate in ({name: module.p} if isinstance(module, nn.Dropout) else rates).items():
            if isinstance(rate, float) and rate > 0:
                raise ValueError(
                    f"{place} drops values at a rate of {rate} in training mode, and the engine "
                    "has no dropout; set the rate to 0, or call model.eval()"
                )
        if getattr(module, "jitter_noise", 0):
            raise ValueError(
                f"{name} adds noise in training mode, and the engine does not; set the config's "
                "router_jitter_noise to 0, or call model.eval()"
            )
    for hook in (*module._forward_pre_hooks.values(), *module._forward_hooks.values()):
        called = getattr(getattr(hook, "func", hook), "__name__", type(hook).__name__)
        if called not in _HARMLESS_HOOKS:
            raise ValueError(
                f"{name} has the forward hook {called}, but an exact pass calls no submodule; "
                "remove the hook"
            )


def _read_adapter(layer: Any, name: str, is_output: bool) -> LowRank | None:
    """Reads PEFT's wrapper around a layer. Returns None if the wrapper adds nothing now."""
    kind = f"{type(layer).__module__}.{type(layer).__name__}"
    if kind != "peft.tuners.lora.layer.Linear" or is_output:
        raise ValueError(
            f"{name} is a {kind}, but samebit.training follows only LoRA on the projections "
            "inside a layer; leave it out of target_modules"
        )
    active = [each for each in layer.active_adapters if each in layer.lora_A]
    if layer.merged and layer.disable_adapters:
        raise ValueError(f"{name} has a disabled adapter in its weight; call unmerge_adapter()")
    if layer.merged or layer.disable_adapters or not active:
        return None
    if len(active) > 1:
        raise ValueError(f"{name} has the active adapters {active}, but a request takes only one")
    (adapter,) = active
    variant = layer.lora_variant.get(adapter)
    if variant or layer.lora_bias[adapter]:
        feature = type(variant).__name__ if variant else "lora_bias"
        raise ValueError(f"{name} uses {feature}, but the engine follows only plain LoRA")
    for part in ("lora_dropout", "lora_A", "lora_B"):
        _check_module(getattr(layer, part)[adapter], f"{name}.{part}")
    a, b = layer.lora_A[adapter].weight, layer.lora_B[adapter].weight
    return LowRank(a, b, layer.scaling[adapter])
