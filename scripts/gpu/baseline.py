"""A Llama on cuBLAS and scaled_dot_product_attention, as fast as plain torch makes it.

Its projections are fused, its KV cache is dense and needs no mask, and it has no scheduler.
"""

import torch
from torch.nn import functional


class Baseline:
    def __init__(self, config, device, dtype=torch.bfloat16):
        self.config, self.place = config, {"device": device, "dtype": dtype}
        hidden, inner = config.hidden_size, config.intermediate_size
        self.heads = (config.num_attention_heads, *[config.num_key_value_heads] * 2)
        qkv, queries = sum(self.heads) * config.head_dim, self.heads[0] * config.head_dim
        shapes = ((qkv, hidden), (hidden, queries), (2 * inner, hidden), (hidden, inner))
        self.layers = [list(map(self._random, shapes)) for _ in range(config.num_hidden_layers)]
        self.embedding, self.output = (self._random((config.vocab_size, hidden)) for _ in range(2))
        self.norm_weight = torch.ones(hidden, **self.place)
        exponents = torch.arange(0, config.head_dim, 2) / config.head_dim
        frequencies = config.rope_parameters["rope_theta"] ** -exponents
        angles = torch.outer(torch.arange(config.max_position_embeddings), frequencies)
        self.cos = torch.cat([angles.cos(), angles.cos()], 1).to(**self.place)
        self.sin = torch.cat([-angles.sin(), angles.sin()], 1).to(**self.place)

    def _random(self, shape):
        return torch.empty(shape, **self.place).uniform_(-1 / 32, 1 / 32)

    def cache(self, batch, length):
        shape = (len(self.layers), 2, batch, self.heads[1], length, self.config.head_dim)
        return torch.zeros(shape, **self.place)

    @torch.inference_mode()
    def logits(self, ids, cache, start):
        """The next token's. `ids` is [batch, tokens]: whole prompts, or one token after `start`."""
        batch, count = ids.shape
        end = start + count
        cos, sin = self.cos[start:end], self.sin[start:end]
        x = self.embedding[ids.flatten()]
        for (qkv, out, gate_up, down), (keys, values) in zip(self.layers, cache, strict=True):
            heads = functional.linear(self._norm(x), qkv)
            heads = heads.view(batch, count, sum(self.heads), -1).transpose(1, 2)
            turned, v = heads.split([sum(self.heads[:2]), self.heads[2]], 1)
            turned = torch.addcmul(turned * cos, turned.roll(self.config.head_dim // 2, -1), sin)
            q, k = turned.split(self.heads[:2], 1)
            keys[:, :, start:end], values[:, :, start:end] = k, v
            attended = functional.scaled_dot_product_attention(
                q, keys[:, :, :end], values[:, :, :end], is_causal=count > 1, enable_gqa=True
            )
            x.addmm_(attended.transpose(1, 2).reshape(len(x), -1), out.T)
            gate, up = functional.linear(self._norm(x), gate_up).chunk(2, 1)
            x.addmm_(functional.silu(gate).mul_(up), down.T)
        return functional.linear(self._norm(x[count - 1 :: count]), self.output)

    def _norm(self, x):
        return functional.rms_norm(x, x.shape[1:], self.norm_weight, self.config.rms_norm_eps)

    @property
    def bytes_per_step(self):
        """The weights that a decode step reads: all but the embedding table."""
        return self.output.nbytes + sum(matrix.nbytes for layer in self.layers for matrix in layer)
