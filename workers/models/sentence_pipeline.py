"""The pipeline that a sentence-transformers folder declares: all of it runs, or it is refused."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from msgspec import Struct, field

from samebit.kernels.interface import Activation, PoolMode
from samebit.workers.loading.files import path_inside, read_json
from samebit.workers.models.config import Config, Size, parse, require
from samebit.workers.models.heads import Dense, Head, Normalize, Purpose
from samebit.workers.protocol import CheckpointError

# Each mode's name, its flag in older files, and ours. Flagged modes are joined in this order.
_POOL_MODES: tuple[tuple[str, str, PoolMode], ...] = (
    ("cls", "pooling_mode_cls_token", "first"),
    ("max", "pooling_mode_max_tokens", "max"),
    ("mean", "pooling_mode_mean_tokens", "mean"),
    ("mean_sqrt_len_tokens", "pooling_mode_mean_sqrt_len_tokens", "mean_sqrt_len"),
    ("weightedmean", "pooling_mode_weightedmean_tokens", "weighted_mean"),
    ("lasttoken", "pooling_mode_lasttoken", "last"),
)
_DENSE_ACTIVATIONS: Mapping[str, Activation] = {
    "Identity": "identity",
    "Tanh": "tanh",
    "ReLU": "relu",
    "GELU": "gelu",
    "SiLU": "silu",
}


class _Module(Struct):
    type: str
    path: str = ""

    @property
    def kind(self) -> str:
        """The library's classes have moved between its versions, but kept their names."""
        ours = self.type.startswith("sentence_transformers.")
        return self.type.rpartition(".")[2] if ours else self.type


class _Transformer(Struct):
    transformer_task: Literal["feature-extraction", "sequence-classification"] = (
        "feature-extraction"
    )
    max_seq_length: Size | None = None
    do_lower_case: bool = False
    modality_config: dict[Literal["text"], Config] = field(default_factory=dict)


class _Tokenizer(Struct):
    model_max_length: float | None = None
    do_lower_case: bool | None = None


class _Model(Struct):
    prompts: dict[str, str | None] | None = None
    default_prompt_name: str | None = None
    activation_fn: str | None = None


class _Pooling(Struct):
    pooling_mode: str | list[str] | None = None


class _Dense(Struct):
    out_features: Size
    bias: bool = True
    activation_function: str = "torch.nn.Tanh"


@dataclass(frozen=True)
class Pipeline:
    purpose: Purpose
    head: Head | None  # None for a cross-encoder, whose head is its classifier's
    max_length: int | None
    config: Config  # laid over config.json
    module_folders: tuple[str, ...] = ()


def read_pipeline(folder: Path) -> Pipeline | None:
    if not (folder / "modules.json").exists():
        return None
    modules = read_json(folder / "modules.json", list[_Module])
    transformer, max_length = _read_transformer(folder)
    is_cross_encoder = transformer.transformer_task == "sequence-classification"
    _check_order(modules, is_cross_encoder)
    model = _read_model(folder)
    if is_cross_encoder:
        declared = {"sentence_transformers": {"activation_fn": model.activation_fn}}
        return Pipeline("classify", None, max_length, declared if model.activation_fn else {})

    stages = [_read_stage(folder, module) for module in modules[2:]]
    normalizes = bool(stages) and isinstance(stages[-1], Normalize)
    head = Head(
        purpose="embed",
        pool_modes=_read_pool_modes(path_inside(folder, modules[1].path) / "config.json"),
        stages=tuple(stages[:-1] if normalizes else stages),
        activation="normalize" if normalizes else None,
    )
    folders = tuple(module.path for module in modules if module.kind == "Dense")
    return Pipeline("embed", head, max_length, {}, folders)


def _check_order(modules: list[_Module], is_cross_encoder: bool) -> None:
    first = ["Transformer"] if is_cross_encoder else ["Transformer", "Pooling"]
    later = [] if is_cross_encoder else ["Dense", "Normalize"]
    for index, module in enumerate(modules):
        if module.kind not in (first[index : index + 1] or later):
            raise CheckpointError(
                f"modules.json: module {index}, {module.type}, is not supported; a pipeline is a "
                "Transformer, a Pooling, then any Dense and Normalize modules"
            )
    if len(modules) < len(first):
        raise CheckpointError(f"modules.json has no {first[len(modules)]} module")
    if Path(modules[0].path) != Path():
        raise CheckpointError(
            f"modules.json: a Transformer in the subfolder {modules[0].path!r} is not supported; "
            "load and save the model with a current sentence-transformers"
        )


def _read_optional(path: Path) -> Config:
    return read_json(path, Config) if path.exists() else {}


def _read_transformer(folder: Path) -> tuple[_Transformer, int | None]:
    """The module's own length limit comes first. Newer files keep it in the tokenizer's config."""
    path = min(folder.glob("sentence_*_config.json"), default=folder / "sentence_bert_config.json")
    config = _read_optional(path)
    require(
        config,
        path.name,
        processing_kwargs={},
        config_args={},
        config_kwargs={},
        query_length=None,
        document_length=None,
        query_expansion=None,
    )
    transformer = parse(config, _Transformer, path.name)
    require(transformer.modality_config.get("text", {}), path.name, method="forward")
    name = "tokenizer_config.json"
    tokenizer = parse(_read_optional(folder / name), _Tokenizer, name)
    if not tokenizer.do_lower_case:
        require(config, path.name, do_lower_case=False)
    return transformer, transformer.max_seq_length or int(tokenizer.model_max_length or 0) or None


def _read_model(folder: Path) -> _Model:
    name = "config_sentence_transformers.json"
    config = _read_optional(folder / name)
    model = parse(config, _Model, name)
    require(config, name, truncate_dim=None)
    if (model.prompts or {}).get(model.default_prompt_name or ""):
        raise CheckpointError(
            f"{name}: default_prompt_name={model.default_prompt_name!r} is not supported; "
            "set it to null and put the prompt before each text yourself"
        )
    return model


def _read_pool_modes(path: Path) -> tuple[PoolMode, ...]:
    config = read_json(path, Config)
    flagged = [name for name, flag, _ in _POOL_MODES if config.get(flag)]
    named = parse(config, _Pooling, str(path)).pooling_mode or flagged or "mean"
    modes = {name: mode for name, _, mode in _POOL_MODES}
    try:
        return tuple(modes[name] for name in ([named] if isinstance(named, str) else named))
    except KeyError as error:
        raise CheckpointError(f"{path}: pooling_mode {error} is not supported") from None


def _read_stage(folder: Path, module: _Module) -> Dense | Normalize:
    source = f"{module.path}/config.json"
    path = path_inside(folder, module.path) / "config.json"
    config = read_json(path, Config) if module.kind == "Dense" else _read_optional(path)
    require(
        config,
        source,
        module_input_name="sentence_embedding",
        module_output_name="sentence_embedding",
        use_residual=False,
    )
    if module.kind == "Normalize":
        return Normalize()
    dense = parse(config, _Dense, source)
    package, _, name = dense.activation_function.rpartition(".")
    if not package.startswith("torch.") or name not in _DENSE_ACTIVATIONS:
        raise CheckpointError(
            f"{source}: activation_function={dense.activation_function!r} is not supported; "
            f"these are: {', '.join(_DENSE_ACTIVATIONS)}"
        )
    return Dense(f"{module.path}.linear", dense.out_features, _DENSE_ACTIVATIONS[name], dense.bias)
