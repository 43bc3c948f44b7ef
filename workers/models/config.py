"""Reading a config file: types for its values, and refusals that name a setting."""

from collections.abc import Callable, Mapping, Sized
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta

from samebit.kernels.interface import Activation
from samebit.workers.protocol import CheckpointError

T = TypeVar("T")
Config = dict[str, Any]
Size = Annotated[int, Meta(gt=0)]
Count = Annotated[int, Meta(ge=0)]
Positive = Annotated[float, Meta(gt=0, lt=1e38)]
NonNegative = Annotated[float, Meta(ge=0, lt=1e38)]
LayerType = Literal["full_attention", "sliding_attention"]

_ACTIVATIONS: Mapping[str, Activation] = {
    "gelu": "gelu",
    "gelu_python": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
    "silu": "silu",
    "swish": "silu",
    "tanh": "tanh",
}


def parse(config: Config, shape: type[T], source: str = "config.json") -> T:
    try:
        return msgspec.convert(config, shape)
    except msgspec.ValidationError as error:
        raise CheckpointError(f"{source} is not supported: {error}") from None


def require(config: Config, source: str = "config.json", /, **only: object) -> None:
    """Refuses settings that change the numbers, unless they are unset or have the given value."""
    for key, value in only.items():
        if config.get(key) not in (None, value):
            raise CheckpointError(f"{source}: {key}={config[key]!r} is not supported")


def activation_named(name: str) -> Activation:
    if name not in _ACTIVATIONS:
        raise CheckpointError(
            f"config.json: the activation {name!r} is not supported; "
            f"these are: {', '.join(_ACTIVATIONS)}"
        )
    return _ACTIVATIONS[name]


def types_of_layers(
    given: list[LayerType] | None, slides: Callable[[int], object], num_layers: int
) -> list[LayerType]:
    """Returns `layer_types` if the config has it, or else the family's own pattern."""
    if given is None:
        return ["sliding_attention" if slides(i) else "full_attention" for i in range(num_layers)]
    require_one_a_layer("layer_types", given, num_layers)
    return given


def require_one_a_layer(name: str, values: Sized, num_layers: int) -> None:
    if len(values) != num_layers:
        raise CheckpointError(
            f"config.json: {name} has {len(values)} entries for {num_layers} layers"
        )
