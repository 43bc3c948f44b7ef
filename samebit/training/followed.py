"""Lists the nodes and settings that have a backward formula, and refuses all others.

So a model that uses something new in the graph is refused until it is listed here.
"""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import fields, is_dataclass
from typing import Any

from samebit.kernels.interface import Attention, Routing
from samebit.kernels.rotary import QueryScaleTable, RotaryTable
from samebit.training.ops import DERIVATIVES
from samebit.workers.graph import values as v

_FOLLOWED: Mapping[type, str] = {
    v.Input: "",
    v.Embed: "table ids",
    v.ByPosition: "table",
    v.Linear: "x parts",
    v.Norm: "x weights",
    v.Pointwise: "x activation times plus",
    v.Rotate: "x rope",
    v.Round: "x",
    v.Columns: "x start",
    v.Concat: "parts",
    v.StoreKV: "qkv cache heads",
    v.CausalAttention: "q cache heads",
    v.Route: "logits routing bias scales",
    v.GroupedLinear: "x ids matrices",
    v.Combine: "x weights",
    v.Weight: "name shape transposed is_scale",
    v.Part: "weight bias rows split_by",
    v.Ids: "source",
    v.NormWeights: "kind width eps weight bias offset",
    v.Rope: "table head_dim interleaved",
    Attention: "num_heads num_kv_heads head_dim scale window soft_cap",
    Routing: "top_k scoring normalize scale groups top_groups",
}


def check_followed(model_type: str, nodes: Iterable[v.Value]) -> None:
    if lacking := sorted({name for node in nodes for name in _unfollowed(node)}):
        raise ValueError(
            f"this {model_type} model needs {', '.join(lacking)}, for which samebit.training has "
            "no gradient; it takes decoders with plain attention in every layer"
        )


def _unfollowed(item: Any) -> Iterator[str]:
    kind = type(item)
    if kind not in _FOLLOWED:
        yield kind.__name__
        return
    for name, default in _defaults(item).items():
        value = getattr(item, name)
        if name in ("width", "rounded", *_FOLLOWED[kind].split()):
            if name == "activation" and value not in ("identity", *DERIVATIVES):
                yield value
            for settings in _settings_in(value):
                yield from _unfollowed(settings)
        elif value != default:
            yield f"{kind.__name__}.{name}"


def _defaults(item: Any) -> dict[str, Any]:
    """Returns each field's default. A field without one gets something that no value equals."""
    if is_dataclass(item):
        return {field.name: field.default for field in fields(item)}
    return {name: item._field_defaults.get(name, object()) for name in item._fields}


def _settings_in(value: Any) -> Iterator[Any]:
    """Yields the settings nested in a field, but not nodes or tables, which need no check here."""
    if type(value) is tuple:
        for each in value:
            yield from _settings_in(each)
    elif isinstance(value, v.Value | RotaryTable | QueryScaleTable):
        return
    elif isinstance(value, tuple) or is_dataclass(value):
        yield value
