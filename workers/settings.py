"""A model as the shared layers see it, and the means to read that from a config file."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import fields

from samebit.kernels.interface import Activation, PoolMode, RowActivation
from samebit.kernels.rotary import Rotary
from samebit.workers.protocol import CheckpointError

T = TypeVar("T")
Config = dict[str, Any]
Size = Annotated[int, Meta(gt=0)]
# What a checkpoint was saved to do. A generative model embeds too.
Purpose = Literal["generate", "embed", "classify", "token_classify"]

MAX_HEAD_DIM = 256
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


class TensorNames(Struct, frozen=True, kw_only=True):
    """Names in the checkpoint, without `base` before or ".weight" after. None: no such layer."""

    base: str  # what a model with a head puts before its base model's names
    token_embedding: str
    position_embedding: str | None = None
    type_embedding: str | None = None
    outer_norm: str  # after a decoder's layers, or before an encoder's
    output: str = "lm_head"
    layer: str  # formatted with the layer's index; the rest follow it
    attention_norm: str
    qkv: tuple[str, str, str] | tuple[str]  # one name if they are stored as one matrix
    qk_norms: tuple[str, str] | None = None
    attention_out: str
    mlp_norm: str
    mlp_in: tuple[str, str] | tuple[str]  # two names for a gate and what it multiplies
    mlp_out: str
    transposed: bool = False  # the layers' matrices are stored as [in, out]
    unused: str  # a pattern for buffers and training heads, which no result depends on


class Dense(Struct, frozen=True, tag=True):
    name: str
    out_features: int
    activation: Activation = "identity"
    bias: bool = True


class Normalize(Struct, frozen=True, tag=True):
    pass


class Head(Struct, frozen=True, kw_only=True):
    """From final states to a pooled result: pool and join, run the stages, activate."""

    purpose: Purpose
    pool_modes: tuple[PoolMode, ...]
    stages: tuple[Dense | Normalize, ...] = ()
    activation: RowActivation | None  # what `use_activation=False` leaves out
    labels: tuple[str, ...] = ()
    trailing_pad_id: int | None = None  # the last token is the last that is not this one


class ModelSettings(Struct, frozen=True, kw_only=True):
    """All that a result depends on in the model's files, but for the weights."""

    names: TensorNames
    head: Head
    is_encoder: bool = False  # attends both ways, and norms after each sum, not before
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_layers: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    max_positions: int  # the longest sequence that the model can take
    default_length: int | None = None  # the longest that it is meant for, if that is less
    activation: Activation
    norm: Literal["rms", "layer"]
    norm_eps: float
    qkv_bias: bool = True
    attention_out_bias: bool = True
    mlp_bias: bool = True
    attention_scales: tuple[float, ...] | None = None  # by layer; None: 1 / sqrt(head_dim)
    windows: tuple[int | None, ...] | None = None  # by layer
    rotary: Rotary | None = None
    tied_output: bool = False
    num_token_types: int = 0
    position_pad_id: int | None = None  # positions count from it, and skip tokens that equal it

    def __post_init__(self) -> None:
        if self.num_heads % self.num_kv_heads:
            raise CheckpointError(
                f"config.json: {self.num_heads} attention heads cannot share "
                f"{self.num_kv_heads} key-value heads evenly"
            )
        if self.head_dim % 2 or not 0 < self.head_dim <= MAX_HEAD_DIM:
            raise CheckpointError(
                f"config.json: head_dim is {self.head_dim}, but must be even and "
                f"at most {MAX_HEAD_DIM}"
            )

    @property
    def tasks(self) -> tuple[str, ...]:
        match self.head.purpose:
            case "generate":
                return ("generate", "embed", "token_embed")
            case "embed":
                return ("embed", "token_embed")
            case purpose:
                return (purpose,)


def canonical_form(settings: ModelSettings) -> dict[str, Any]:
    """What the fingerprint covers, in a form that a later release can keep.

    A setting that has its default is left out, so one may be added but no default may change. So
    are the tensors' names: each weight is hashed under its own.
    """

    def plain(value: Any) -> Any:
        if isinstance(value, Struct):
            given = ((field, getattr(value, field.name)) for field in fields(value))
            return {field.name: plain(item) for field, item in given if item != field.default}
        return [plain(item) for item in value] if isinstance(value, tuple) else value

    return {name: value for name, value in plain(settings).items() if name != "names"}


def read_json(path: Path, shape: type[T]) -> T:
    try:
        return msgspec.json.decode(path.read_bytes(), type=shape)
    except OSError as error:
        raise CheckpointError(f"cannot read {path}: {error.strerror}") from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise CheckpointError(f"{path} is not valid: {error}") from None


def parse(config: Config, shape: type[T], source: str = "config.json") -> T:
    try:
        return msgspec.convert(config, shape)
    except msgspec.ValidationError as error:
        raise CheckpointError(f"{source} is not supported: {error}") from None


def require(config: Config, source: str = "config.json", /, **only: object) -> None:
    """Refuse settings that change the numbers, unless they are unset or have the given value."""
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
