"""Mamba-2, the recurrent layer of Granite 4 and Nemotron-H."""

import math

from msgspec import Struct

from samebit.kernels.interface import Activation, StateHeads
from samebit.workers.graph.scope import Scope, activate
from samebit.workers.graph.values import Value
from samebit.workers.loading.gguf.model import GgufModel, log_rates, reshaped, unsqueezed
from samebit.workers.models.config import Config
from samebit.workers.protocol import CheckpointError

_NO_LIMITS = (None, [0, math.inf], [0, {"__float__": "Infinity"}])  # as transformers 4 and 5 save


class Mamba(Struct, frozen=True, kw_only=True):
    """A layer's settings, which each family spells in its own way, and its equations."""

    num_heads: int
    head_dim: int
    num_groups: int  # of heads that share a B and a C
    state_size: int
    num_taps: int
    conv_bias: bool
    bias: bool

    def __call__(self, m: Scope, h: Value, activation: Activation, eps: float) -> Value:
        heads = StateHeads(self.num_groups, self.num_heads, self.state_size, self.head_dim)
        keys, _, inner = heads.widths
        widths = (inner, inner, keys, keys, self.num_heads)
        # Ranks divide the heads of a single group, and then each computes the whole B and C.
        ways = self.num_heads if self.num_groups == 1 else self.num_groups
        z, x, _, _, steps = m.linears("in_proj", h, widths, self.bias, groups=ways)
        _, _, b, c, _ = m.linears("in_proj", h, widths, self.bias, groups=self.num_groups)
        x, b, c = m.conv("conv1d", (x, b, c), self.num_taps, activation, self.conv_bias)
        y = m.selective_scan((c, b, x), steps, heads, ways) * activate(z, "silu")
        return m.linear(
            "out_proj", m.group_norm("norm", y, eps, self.num_groups), h.width, self.bias
        )


def require_unlimited_steps(config: Config, key: str = "time_step_limit") -> None:
    """transformers applies a limit in prefill and not in decode, so it has no one meaning."""
    limit = config.get(key)
    if (list(limit) if isinstance(limit, tuple) else limit) not in _NO_LIMITS:
        raise CheckpointError(f"config.json: {key}={limit!r} is not supported")


def mamba_from_gguf(file: GgufModel, module: str) -> Mamba:
    """Reads the layers' settings, and puts their tensors under `module`."""
    groups, count, inner = file.ssm_heads()
    file.rename({stored: f"{module}.{name}" for stored, name in _GGUF_NAMES.items()})
    file.restore(r"ssm_conv1d\.weight", unsqueezed)
    file.restore(r"ssm_norm\.weight", lambda by_group: reshaped(by_group, (inner,)))
    file.restore(r"ssm_[ad]", lambda column: reshaped(column, (count,)))
    file.restore("ssm_a", log_rates)
    return Mamba(
        num_heads=count,
        head_dim=inner // count,
        num_groups=groups,
        state_size=file.get("ssm.state_size", 0),
        num_taps=file.get("ssm.conv_kernel", 0),
        conv_bias=file.has_in_layers("ssm_conv1d.bias"),
        bias=file.has_in_layers("ssm_in.bias"),
    )


_GGUF_NAMES = {
    "ssm_in": "in_proj",
    "ssm_conv1d": "conv1d",
    "ssm_dt.bias": "dt_bias",
    "ssm_a": "A_log",
    "ssm_d": "D",
    "ssm_norm": "norm",
    "ssm_out": "out_proj",
}
