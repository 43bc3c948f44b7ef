"""The pipeline that a sentence-transformers folder declares: all of it runs, or it is refused."""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

from msgspec import Meta, Struct, field
from msgspec.structs import replace

from samebit.kernels.interface import Activation, PoolMode
from samebit.workers.loading.files import path_inside, read_json, read_optional_json
from samebit.workers.models.config import Config, Size, parse, require
from samebit.workers.models.heads import (
    Dense,
    Head,
    Normalize,
    Purpose,
    TokenLogit,
    token_logit_head,
)
from samebit.workers.protocol import CheckpointError, PromptRules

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


_EMBEDDER = "feature-extraction"
# By the Transformer module's task: the modules that come first, and those that may follow.
_ORDERS: Mapping[str, tuple[list[str], list[str]]] = {
    _EMBEDDER: (["Transformer", "Pooling"], ["Dense", "Normalize"]),
    "sequence-classification": (["Transformer"], []),
    "text-generation": (["Transformer", "LogitScore"], []),
}


class _Module(Struct):
    type: str
    path: str = ""

    @property
    def kind(self) -> str:
        """The class's bare name, as the library has moved its classes between versions."""
        ours = self.type.startswith("sentence_transformers.")
        return self.type.rpartition(".")[2] if ours else self.type


class _Transformer(Struct):
    transformer_task: Literal[
        "feature-extraction", "sequence-classification", "text-generation"
    ] = "feature-extraction"
    max_seq_length: Size | None = None
    do_lower_case: bool = False
    modality_config: dict[Literal["text", "message"], Config] = field(default_factory=dict)
    processing_kwargs: dict[Literal["chat_template"], Config] | None = None


class _Tokenizer(Struct):
    model_max_length: float | None = None
    do_lower_case: bool | None = None


class _Model(Struct):
    prompts: dict[str, str | None] | None = None
    default_prompt_name: str | None = None
    activation_fn: str | None = None


class _Pooling(Struct):
    pooling_mode: str | list[str] | None = None
    include_prompt: bool = True


class _Reranker(Struct):
    """vLLM's way to ask for a yes/no reranker: the tokens for no and yes, or for yes alone."""

    classifier_from_token: Annotated[list[str], Meta(min_length=1, max_length=2)] | None = None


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
    prompt_rules: PromptRules
    module_folders: tuple[str, ...] = ()


def read_pipeline(folder: Path, config: Config) -> Pipeline | None:
    if tokens := parse(config, _Reranker).classifier_from_token:
        require(config, method="from_2_way_softmax" if tokens[1:] else "no_post_processing")
        return _reranker_from_tokens(folder, tokens)
    if not (folder / "modules.json").exists():
        return None
    modules = read_json(folder / "modules.json", list[_Module])
    transformer, max_length = _read_transformer(folder)
    _check_order(modules, *_ORDERS[transformer.transformer_task])
    model = _read_model(folder)
    rules = PromptRules(
        # The library gives every model these two.
        prompts={"query": "", "document": ""}
        | {k: v or "" for k, v in (model.prompts or {}).items()},
        default_name=model.default_prompt_name,
        pair_template="always" if "message" in transformer.modality_config else "never",
        template_variables=(transformer.processing_kwargs or {}).get("chat_template", {}),
    )
    if transformer.transformer_task == _EMBEDDER:
        return _embedder(folder, modules, max_length, rules)
    declared = {"sentence_transformers": {"activation_fn": model.activation_fn}}
    declared, head = declared if model.activation_fn else {}, None
    if len(modules) > 1:
        path = path_inside(folder, modules[1].path) / "config.json"
        require(read_json(path, Config), str(path), module_input_name="causal_logits")
        head = token_logit_head(read_json(path, TokenLogit), declared)
    return Pipeline("classify", head, max_length, declared, rules)


def _embedder(
    folder: Path, modules: list[_Module], max_length: int | None, rules: PromptRules
) -> Pipeline:
    stages = [_read_stage(folder, module) for module in modules[2:]]
    normalizes = bool(stages) and isinstance(stages[-1], Normalize)
    path = path_inside(folder, modules[1].path) / "config.json"
    head = Head(
        purpose="embed",
        pool_modes=_read_pool_modes(path),
        stages=tuple(stages[:-1] if normalizes else stages),
        activation="normalize" if normalizes else None,
    )
    rules = replace(rules, pools_prompt=read_json(path, _Pooling).include_prompt)
    if not rules.pools_prompt and "weighted_mean" in head.pool_modes:
        if rules.prompts.get(rules.default_name or ""):
            raise CheckpointError(
                f"{path}: include_prompt=False is not supported with weightedmean"
            )
        rules = PromptRules()  # so that prompt_name is refused
    folders = tuple(module.path for module in modules if module.kind == "Dense")
    return Pipeline("embed", head, max_length, {}, rules, folders)


def _reranker_from_tokens(folder: Path, tokens: list[str]) -> Pipeline:
    from tokenizers import Tokenizer

    path = folder / "tokenizer.json"
    text = json.dumps(read_json(path, Config))
    try:
        tokenizer = Tokenizer.from_str(text)
    except Exception as error:  # `tokenizers` raises nothing more specific
        raise CheckpointError(f"{path} is not valid: {error}") from None
    ids = [i for token in reversed(tokens) if (i := tokenizer.token_to_id(token)) is not None]
    if len(ids) < len(tokens):
        raise CheckpointError(
            f"classifier_from_token is {tokens}, but not each is a token of {path}"
        )
    head = token_logit_head(TokenLogit(*ids), {})
    return Pipeline("classify", head, None, {}, PromptRules(pair_template="if_it_fits"))


def _check_order(modules: list[_Module], first: list[str], later: list[str]) -> None:
    for index, module in enumerate(modules):
        if module.kind not in (first[index : index + 1] or later):
            raise CheckpointError(
                f"modules.json: module {index}, {module.type}, is not supported; a pipeline is a "
                "Transformer, then a LogitScore, or a Pooling and any Dense and Normalize modules"
            )
    if len(modules) < len(first):
        raise CheckpointError(f"modules.json has no {first[len(modules)]} module")
    if Path(modules[0].path) != Path():
        raise CheckpointError(
            f"modules.json: a Transformer in the subfolder {modules[0].path!r} is not supported; "
            "load and save the model with a current sentence-transformers"
        )


def _read_transformer(folder: Path) -> tuple[_Transformer, int | None]:
    """Returns the module and its length limit, which newer files keep in the tokenizer's config."""
    path = min(folder.glob("sentence_*_config.json"), default=folder / "sentence_bert_config.json")
    config = read_optional_json(path)
    require(
        config,
        path.name,
        config_args={},
        config_kwargs={},
        query_length=None,
        document_length=None,
        query_expansion=None,
    )
    transformer = parse(config, _Transformer, path.name)
    for modality in transformer.modality_config.values():
        require(modality, path.name, method="forward", format="flat")
    if "message" in transformer.modality_config and transformer.transformer_task == _EMBEDDER:
        raise CheckpointError(
            f"{path.name}: the message modality, a chat template, is supported for rerankers only"
        )
    name = "tokenizer_config.json"
    tokenizer = parse(read_optional_json(folder / name), _Tokenizer, name)
    if not tokenizer.do_lower_case:
        require(config, path.name, do_lower_case=False)
    limit = tokenizer.model_max_length or 0  # -1 and Infinity also stand for none
    return transformer, transformer.max_seq_length or (
        int(limit) if 1 <= limit < math.inf else None
    )


def _read_model(folder: Path) -> _Model:
    name = "config_sentence_transformers.json"
    config = read_optional_json(folder / name)
    model = parse(config, _Model, name)
    require(config, name, truncate_dim=None)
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
    config = read_json(path, Config) if module.kind == "Dense" else read_optional_json(path)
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
