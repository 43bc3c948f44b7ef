"""What turns a model's final states into an embedding or class scores."""

from collections.abc import Callable
from typing import Literal

from msgspec import Struct, field
from msgspec.structs import replace

from samebit.kernels.interface import Activation, PoolMode, RowActivation
from samebit.workers.graph.scope import Scope, activate, unit_length
from samebit.workers.graph.values import Value
from samebit.workers.models.config import Config, Count, Size, parse
from samebit.workers.protocol import CheckpointError, PoolingOverride

# What a checkpoint was saved to do. A generative model embeds too.
Purpose = Literal["generate", "embed", "classify", "token_classify"]
ProblemType = Literal["regression", "single_label_classification", "multi_label_classification"]


class Dense(Struct, frozen=True):
    name: str
    out_features: int
    activation: Activation = "identity"
    bias: bool = True


class Normalize(Struct, frozen=True):
    pass


class LayerNorm(Struct, frozen=True):
    name: str
    eps: float
    bias: bool


class TokenLogit(Struct, frozen=True):
    """A yes/no reranker's score: one token's logit, less that of the other."""

    true_token_id: Count
    false_token_id: Count | None = None


Stage = Dense | Normalize | LayerNorm | TokenLogit


class Head(Struct, frozen=True, kw_only=True):
    """From final states to a pooled result: pool and join, run the stages, activate."""

    purpose: Purpose
    pool_modes: tuple[PoolMode, ...]
    stages: tuple[Stage, ...] = ()
    activation: RowActivation | None  # what `use_activation=False` leaves out
    labels: tuple[str, ...] = ()
    trailing_pad_id: int | None = None  # the last token is the last that is not this one

    @property
    def tasks(self) -> tuple[str, ...]:
        own = (self.purpose,) if self.labels else ("embed", "token_embed")
        return ("generate", *own) if self.needs_logits else own

    @property
    def needs_logits(self) -> bool:
        return self.purpose == "generate" or any(isinstance(s, TokenLogit) for s in self.stages)

    def overridden(self, override: PoolingOverride) -> "Head":
        modes = (override.mode,) if override.mode else self.pool_modes
        normalizes = override.normalizes and not self.labels
        activation = "normalize" if normalizes else self.activation
        return replace(self, pool_modes=modes, activation=activation)

    def run_stages(self, x: Value, logits: Callable[[Value], Value]) -> Value:
        m = Scope()
        for stage in self.stages:
            match stage:
                case Dense(name, width, activation, bias):
                    x = activate(m.linear(name, x, width, bias), activation)
                case Normalize():
                    x = unit_length(x)
                case LayerNorm(name, eps, bias):
                    x = m.layer_norm(name, x, eps, bias)
                case TokenLogit(yes, no):
                    scores = logits(x)
                    if max(yes, no or 0) >= scores.width:
                        raise CheckpointError(f"{stage} names a token outside the vocabulary")
                    x = scores[yes : yes + 1]
                    x = x if no is None else x + scores[no : no + 1] * -1
        return x


class _HeadConfig(Struct):
    id2label: dict[str, str | int] | None = None
    num_labels: Size | None = None
    problem_type: ProblemType | None = None
    # A cross-encoder declares its activation in one of these.
    sentence_transformers: Config = field(default_factory=dict)
    sbert_ce_default_activation_function: str | None = None


def make_head(
    config: Config,
    purpose: Purpose,
    pool_mode: PoolMode,
    *,
    classifier: str,
    bias: bool = True,
    before: tuple[Stage, ...] = (),
    trailing_pad_id: int | None = None,
) -> Head:
    """Builds a head. `classifier` names the labels' matrix, and `before` leads up to it."""
    if purpose in ("generate", "embed"):
        return Head(purpose=purpose, pool_modes=(pool_mode,), activation="normalize")
    parsed = parse(config, _HeadConfig)
    labels = _labels(parsed)
    return Head(
        purpose=purpose,
        pool_modes=(pool_mode,),
        stages=(*before, Dense(classifier, len(labels), bias=bias)),
        activation=_activation(parsed, len(labels)),
        labels=labels,
        trailing_pad_id=trailing_pad_id,
    )


def token_logit_head(stage: TokenLogit, config: Config) -> Head:
    """Returns a reranker's head. It takes only the declared activation from `config`."""
    activation = _activation(parse(config, _HeadConfig), num_labels=1)
    return Head(
        purpose="classify",
        pool_modes=("last",),
        stages=(stage,),
        activation=activation,
        labels=("LABEL_0",),
    )


def _labels(config: _HeadConfig) -> tuple[str, ...]:
    named = config.id2label or {}
    count = config.num_labels or len(named) or 2
    return tuple(str(named.get(str(index), f"LABEL_{index}")) for index in range(count))


def _activation(config: _HeadConfig, num_labels: int) -> RowActivation | None:
    declared = (
        config.sentence_transformers.get("activation_fn")
        or config.sbert_ce_default_activation_function
    )
    if declared:
        match str(declared).split("."):
            case ["torch", *_, "Identity"]:
                return None
            case ["torch", *_, "Sigmoid"]:
                return "sigmoid"
        raise CheckpointError(
            f"the declared activation {declared!r} is not supported; Identity and Sigmoid are"
        )
    if config.problem_type == "regression":
        return None
    if config.problem_type == "multi_label_classification" or num_labels == 1:
        return "sigmoid"
    return "softmax"
