"""The one place that decides a head's labels and activation, for every architecture."""

from typing import Literal

from msgspec import Struct, field

from samebit.kernels.interface import PoolMode, RowActivation
from samebit.workers.protocol import CheckpointError
from samebit.workers.settings import Config, Dense, Head, Purpose, Size, parse

ProblemType = Literal["regression", "single_label_classification", "multi_label_classification"]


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
    before: tuple[Dense, ...] = (),
    trailing_pad_id: int | None = None,
) -> Head:
    """`classifier` names the matrix with a row for each label, and `before` leads up to it."""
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
