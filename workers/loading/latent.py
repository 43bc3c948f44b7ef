"""Gives each head of latent attention its own two matrices, cut from those that hold them all.

A head's `k_b_proj` takes its query into the latent's space, and so is the transpose of what would
have made its keys. Its `v_b_proj` takes the attended latent out again.
"""

import re

from samebit.workers.loading.tensors import (
    StoredTensor,
    Tensor,
    dequantized,
    picked_rows,
    transposed,
)
from samebit.workers.protocol import CheckpointError

_NAME = re.compile(r"(?P<base>.*)\.(?P<kind>kv|k|v)_b_proj\.weight")


def split_heads(name: str, tensor: Tensor, key_dim: int, value_dim: int) -> dict[str, Tensor]:
    """Returns each head's matrices by name, or any other tensor as it is."""
    is_bias = name.endswith(".kv_b_proj.bias") and len(tensor.shape) == 1
    if is_bias and not tensor.read(0, tensor.shape[0], "float32").any():
        return {}  # AutoGPTQ saves zeros for a layer that has none
    if not (match := _NAME.fullmatch(name)):
        return {name: tensor}
    base, kind, height = match["base"], match["kind"], key_dim + value_dim
    if kind != "kv" and isinstance(tensor, StoredTensor) and len(tensor.shape) == 3:  # as in GGUF
        return {f"{base}.{kind}_b_proj.{i}.weight": tensor.entry(i) for i in range(tensor.shape[0])}
    if kind != "kv" or len(tensor.shape) != 2 or tensor.shape[0] % height or 0 in tensor.shape:
        raise CheckpointError(
            f"{tensor.name} has shape {list(tensor.shape)}, which is not whole heads of "
            f"qk_nope_head_dim={key_dim} and v_head_dim={value_dim}"
        )
    heads = {}
    for i, first in enumerate(range(0, tensor.shape[0], height)):
        rows, head = range(first, first + height), f"head {i} in {tensor.name}"
        keys = picked_rows(tensor, rows[:key_dim], f"the keys of {head}")
        values = picked_rows(tensor, rows[key_dim:], f"the values of {head}")
        # Blocks run along rows, so only floats can be transposed.
        heads[f"{base}.k_b_proj.{i}.weight"] = transposed(dequantized(keys))
        heads[f"{base}.v_b_proj.{i}.weight"] = values
    return heads
