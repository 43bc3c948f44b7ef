"""Undoes what llama.cpp's converter does to a layer of Qwen3.5's gated delta net.

In a model, the value heads that share a key are neighbours. A file has the first value head of
every key, then the second of every key, and so on. Newer files also join pairs of matrices.
"""

from dataclasses import dataclass
from decimal import Context, Decimal

import numpy as np

from samebit.kernels.dtypes import FloatType, HostArray, convert
from samebit.workers.loading.gguf.keys import Config
from samebit.workers.loading.gguf.views import View, picked_rows, reordered_columns, unsqueezed
from samebit.workers.loading.tensors import Tensor
from samebit.workers.protocol import CheckpointError


@dataclass(frozen=True, eq=False, kw_only=True)
class _LogRates(View):
    """The file has -exp(A_log). A maths library's logarithm would differ from host to host."""

    def read(self, start: int, stop: int, dtype: FloatType) -> HostArray:
        rates, context = -self.source.read(start, stop, "float32"), Context(prec=30, traps=[])
        if not (rates >= 0).all():
            raise CheckpointError(f"{self.name} holds {-rates.min()}, but must be negative")
        logs = [float(Decimal.from_float(rate).ln(context)) for rate in rates.tolist()]
        return convert(np.array(logs).astype(np.float32), dtype)


class DeltaNet:
    def __init__(self, config: Config) -> None:
        key_heads, size = config["linear_num_key_heads"], config["linear_value_head_dim"]
        # Where the file has each of the model's heads, values, and queries, keys and values.
        heads = np.arange(config["linear_num_value_heads"]).reshape(-1, key_heads).T.ravel()
        values = (heads[:, None] * size + np.arange(size)).ravel()
        keys = 2 * key_heads * config["linear_key_head_dim"]
        qkv = np.concatenate([np.arange(keys), keys + values])
        self._values = values
        # By the file's name: the tensors that it holds, one below another, and their rows.
        self._rows = {
            "attn_qkv.weight": {"in_proj_qkv.weight": qkv},
            "attn_gate.weight": {"in_proj_z.weight": values},
            "attn_qkv_gate.weight": {"in_proj_qkv.weight": qkv, "in_proj_z.weight": values},
            "ssm_alpha.weight": {"in_proj_a.weight": heads},
            "ssm_beta.weight": {"in_proj_b.weight": heads},
            "ssm_beta_alpha.weight": {"in_proj_b.weight": heads, "in_proj_a.weight": heads},
            "ssm_conv1d.weight": {"conv1d.weight": qkv},
            "ssm_dt.bias": {"dt_bias": heads},
            "ssm_a": {"A_log": heads},
        }

    def restore(self, name: str, tensor: Tensor) -> dict[str, Tensor]:
        """Names are those within a layer. Empty for a tensor that is no part of the delta net."""
        if name == "ssm_norm.weight":
            return {"norm.weight": tensor}
        if name == "ssm_out.weight":
            _require_size(tensor, 1, len(self._values))
            is_in_order = (np.diff(self._values) == 1).all()
            return {
                "out_proj.weight": tensor
                if is_in_order
                else reordered_columns(tensor, self._values)
            }
        if not (parts := self._rows.get(name)):
            return {}
        _require_size(tensor, 0, sum(map(len, parts.values())))
        if name == "ssm_a":
            tensor = _LogRates.of(tensor)
        elif name == "ssm_conv1d.weight":
            tensor = unsqueezed(tensor)
        restored, first = {}, 0
        for own, rows in parts.items():
            restored[own] = picked_rows(tensor, first + rows)
            first += len(rows)
        return restored


def _require_size(tensor: Tensor, dimension: int, size: int) -> None:
    if tensor.shape[dimension : dimension + 1] != (size,):
        raise CheckpointError(
            f"{tensor.name} has shape {list(tensor.shape)}, but the file's ssm keys need "
            f"{size:,} {('rows', 'columns')[dimension]}"
        )
