"""The sampler's log-softmax, for autograd."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import Function, once_differentiable

from samebit.frontend.api.params import SamplingParams
from samebit.frontend.inputs.sampling import GREEDY_BELOW
from samebit.kernels.interface import Draws
from samebit.training.kernels import Kernels
from samebit.training.ops import Gradients

_SLICE_BYTES = 8 << 20  # of logits, which then stay in the cache between passes


def token_logprobs(logits: Tensor, token_ids: Tensor, temperature: float = 1.0) -> Tensor:
    """Returns each token's logprob, with the bits of `processed_logprobs` at this temperature.

    `logits` is [..., vocab]. `token_ids` and the float32 result are [...]. At a temperature of 0
    the engine scales nothing, and nor does this.
    """
    temperature = SamplingParams(temperature=temperature).temperature  # the same checks and limits
    if not logits.ndim or token_ids.shape != logits.shape[:-1]:
        raise ValueError(
            f"token_ids has shape {list(token_ids.shape)}, but logits of shape "
            f"{list(logits.shape)} need {list(logits.shape[:-1])}"
        )
    check_token_ids("token_ids", token_ids, logits.shape[-1])
    rows = logits.float().reshape(-1, logits.shape[-1])
    ids = token_ids.to(logits.device, torch.int64).reshape(-1, 1)
    values: Tensor = _Logprobs.apply(rows, ids, 1.0 if temperature < GREEDY_BELOW else temperature)
    return values.view(token_ids.shape)


def check_token_ids(name: str, ids: Tensor, vocab_size: int) -> None:
    if ids.is_floating_point() or ids.dtype == torch.bool:
        raise ValueError(f"{name} must be integers, not {ids.dtype}")
    if len(outside := ids[(ids < 0) | (ids >= vocab_size)]):
        raise ValueError(
            f"{name} has {outside[0]}, but ids are from 0 to {vocab_size - 1:,}; give padding any "
            "such id, and mask it"
        )


class _Logprobs(Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, ids: Tensor, temperature: float) -> Tensor:
        ctx.save_for_backward(logits, ids)
        ctx.temperature = temperature
        k, out = Kernels(logits.device, "float32"), logits.new_empty(ids.shape)
        step = _slice_rows(logits)
        scratch = k.empty(min(step, len(logits)), logits.shape[1])
        for rows, own, values in zip(
            *(x.split(step) for x in (logits, ids.int(), out)), strict=True
        ):
            count, buffer, unused = len(rows), k.buffer(rows), torch.empty_like(own)
            numbers = np.arange(count, dtype=np.int32)
            if temperature != 1:  # a draw leaves the scaled logits behind
                buffer = k.buffer(scratch[:count])
                k.backend.copy_rows(buffer, k.buffer(rows))
                k.backend.sample(k.buffer(unused[:, 0]), buffer, _draws(count, temperature))
            k.backend.logprobs(
                k.buffer(own),
                k.buffer(values),
                k.buffer(unused),
                buffer,
                numbers,
                num_given=1,
                num_top=np.zeros(count, np.int32),
                normalize=np.ones(count, np.bool_),
            )
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        (logits, ids), temperature = ctx.saved_tensors, ctx.temperature
        out, grad, step = torch.empty_like(logits), grad / temperature, _slice_rows(logits)
        for rows, factors, place in zip(*(x.split(step) for x in (logits, grad, out)), strict=True):
            torch.mul((rows / temperature).softmax(1), -factors, out=place)
        return out.scatter_add_(1, ids, grad), None, None


def _slice_rows(logits: Tensor) -> int:
    return max(16, _SLICE_BYTES // (4 * logits.shape[1]))


def _draws(count: int, temperature: float) -> Draws:
    zeros = np.zeros(count, np.int32)
    return Draws(
        rows=np.arange(count, dtype=np.int32),
        temperatures=np.full(count, temperature, np.float32),
        top_ks=zeros,
        top_ps=np.ones(count, np.float32),
        min_ps=np.zeros(count, np.float32),
        seeds=np.zeros(count, np.uint64),
        choices=zeros,
        positions=zeros,
        write_back=np.ones(count, np.bool_),
    )
