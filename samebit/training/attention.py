"""Causal attention for autograd, and the keys and values that `model.generate` keeps."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import Function, once_differentiable
from torch.nn.functional import scaled_dot_product_attention
from transformers import Cache

from samebit.kernels.interface import Attention
from samebit.training.kernels import Kernels
from samebit.training.ops import Gradients
from samebit.training.sequences import Chunks, Sequences, spread
from samebit.workers.graph.values import CausalAttention


class Attend(Function):
    """Attention of the new rows `q` over the `keys` and `values` of all rows in `seen`."""

    @staticmethod
    def forward(
        ctx: Any,
        q: Tensor,
        keys: Tensor,
        values: Tensor,
        seen: Chunks,
        node: CausalAttention,
        sequences: Sequences,
        k: Kernels,
    ) -> Tensor:
        heads, dtype = node.heads, k.dtype if node.rounded else torch.float32
        ctx.save_for_backward(q, keys, values)
        ctx.heads, ctx.counts = heads, seen.counts
        widths = [x.shape[1] for x in (q, keys, values)]
        qkv, out = k.empty(len(keys), sum(widths)), k.empty(len(q), widths[0], dtype)
        for place, x in zip(qkv.split(widths, dim=1)[1:], (keys, values), strict=True):
            k.backend.copy_rows(k.buffer(place), k.buffer(x))
        memory = sequences.kv_cache(heads), k.buffer(sequences.block_table)
        k.backend.store_kv(k.buffer(qkv), *memory, seen.batch, heads)
        k.backend.attention(k.buffer(out), k.buffer(q), *memory, sequences.new.batch, heads)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        """Uses torch's attention, with a row for each sequence and the padding at the ends."""
        heads, counts = ctx.heads, ctx.counts
        shape = len(counts), int(counts.max())
        is_real = np.arange(shape[1]) < counts[:, None]
        places = torch.as_tensor(np.flatnonzero(is_real), device=grad.device)

        def by_head(rows: Tensor) -> Tensor:  # [sequences, heads, positions, head_dim]
            padded = spread(rows.to(grad.dtype), places, shape)
            return torch.unflatten(padded, 2, (-1, heads.head_dim)).transpose(1, 2)

        with torch.enable_grad():
            inputs = [x.detach().requires_grad_() for x in ctx.saved_tensors]
            q, keys, values = map(by_head, inputs)
            out = _attention(q, keys, values, heads)
        return *torch.autograd.grad(out, inputs, by_head(grad)), None, None, None, None


def _attention(q: Tensor, keys: Tensor, values: Tensor, heads: Attention) -> Tensor:
    length = q.shape[2]
    window = min(heads.window or length, length)
    sees = None
    if window < length or heads.soft_cap is not None:
        sees = torch.ones(length, length, dtype=torch.bool, device=q.device).tril().triu(1 - window)
    if sees is None or heads.soft_cap is None:
        return scaled_dot_product_attention(
            q, keys, values, sees, is_causal=sees is None, scale=heads.scale, enable_gqa=True
        )
    group = heads.num_heads // heads.num_kv_heads
    scores = (q @ keys.repeat_interleave(group, dim=1).mT).float() * heads.scale
    scores = (scores / heads.soft_cap).tanh() * heads.soft_cap
    weights = scores.masked_fill(~sees, -torch.inf).softmax(-1).to(q.dtype)
    return weights @ values.repeat_interleave(group, dim=1)


def remember(
    cache: Cache, layer: int, keys: Tensor, values: Tensor, heads: Attention, sequences: Sequences
) -> tuple[Tensor, Tensor, Chunks]:
    """Adds a layer's new rows to transformers' cache, and returns all that the layer can see."""
    new = [
        sequences.padded(x.detach()).unflatten(2, (-1, heads.head_dim)).transpose(1, 2)
        for x in (keys, values)
    ]
    kept = cache.update(new[0], new[1], layer)
    if not sequences.num_past:
        return keys, values, sequences.new
    seen, chunks = sequences.last(kept[0].shape[2]), sequences.new
    first_needed = (chunks.starts + 1 - (heads.window or sequences.longest)).clip(min=0)
    if (seen.starts[np.isin(seen.slots, chunks.slots)] > first_needed).any():
        raise ValueError(
            "padding has pushed tokens out of the cache's sliding window; pad on the left"
        )
    keys, values = (x.transpose(1, 2).flatten(2).flatten(0, 1)[seen.places].float() for x in kept)
    return keys, values, seen
