"""The model families, and finding which of them a checkpoint holds."""

from collections.abc import Mapping
from importlib import import_module
from inspect import isclass
from pathlib import Path
from pkgutil import iter_modules

from msgspec import Struct

from samebit.workers.loading.checkpoint import Checkpoint, open_folder, open_gguf
from samebit.workers.loading.gguf.header import Header, read_header
from samebit.workers.loading.names import TensorNames
from samebit.workers.models.config import Config, parse, require
from samebit.workers.models.description import Description
from samebit.workers.models.heads import Purpose
from samebit.workers.models.model import Model
from samebit.workers.models.qwen_vl import AS_FAMILY
from samebit.workers.models.sentence_pipeline import read_pipeline
from samebit.workers.protocol import CheckpointError, PromptRules

_MODULES = [vars(import_module(f"{__name__}.{each.name}")) for each in iter_modules(__path__)]
_CLASSES = [c for each in _MODULES for c in each.values() if isclass(c) and issubclass(c, Model)]
FAMILIES: Mapping[str, type[Model]] = {c.model_type: c for c in _CLASSES if "model_type" in vars(c)}
_GGUF_READERS = {name: read for module in _MODULES for name, read in module.get("GGUF", {}).items()}
# Those that put towers for images or sound around a text model, and its usual type.
WRAPPERS: Mapping[str, str] = {
    "gemma3": "gemma3_text",
    "gemma4": "gemma4_text",
    "gemma4_unified": "gemma4_unified_text",
    "idefics3": "llama",
    "mistral3": "mistral",
    "qwen2_5_vl": "qwen2",
    "qwen3_5": "qwen3_5_text",
    "qwen3_5_moe": "qwen3_5_moe_text",
    "qwen3_vl": "qwen3",
    "qwen3_vl_moe": "qwen3_moe",
    "smolvlm": "llama",
}
_KNOWN_TYPES = (*FAMILIES, *WRAPPERS)
# transformers keeps a wrapper's names when it loads and saves only the text model.
_TEXT_MODEL = r"(model\.)?(language|text)_model\.(model\.)?|model\."
_TOWERS = (
    r"((vision|audio)_tower|multi_modal_projector|vision_(embedder|model)|embed_(vision|audio)"
    r"|connector|visual)\..*"
)

_CLASSIFIERS: Mapping[str, Purpose] = {
    "ForSequenceClassification": "classify",
    "ForTokenClassification": "token_classify",
}
# The ends of transformers' class names. A config that names no class gets the first.
_DECODERS: Mapping[str, Purpose] = {
    "ForCausalLM": "generate",
    "ForConditionalGeneration": "generate",
    "LMHeadModel": "generate",
    "Model": "embed",
    **_CLASSIFIERS,
}
_ENCODERS: Mapping[str, Purpose] = {
    "Model": "embed",
    "ForMaskedLM": "embed",
    "ForPreTraining": "embed",
    **_CLASSIFIERS,
}


class _Identity(Struct):
    model_type: str = ""
    architectures: list[str] | None = None
    dtype: str | None = None
    torch_dtype: str | None = None
    text_config: Config | None = None
    auto_map: Config | None = None  # the checkpoint comes with code of its own


def open_checkpoint(
    source: Path | Header, overrides: Config | None = None, *, draft_layer: bool = False
) -> Checkpoint:
    """Opens a folder, a GGUF file or its header, and lays `overrides` over its config.

    A GGUF file gives the model's tensors, or with `draft_layer` only those of that layer. A folder
    then also gives those of the layer's own file.
    """
    if isinstance(source, Path) and not source.is_file():
        return open_folder(source, overrides or {}, draft_layer)
    header = read_header(source) if isinstance(source, Path) else source
    return open_gguf(header, overrides or {}, _GGUF_READERS, draft_layer)


def describe(checkpoint: Checkpoint, max_model_len: int | None = None) -> Description:
    config = checkpoint.config
    identity = parse(config, _Identity)
    is_wrapped = identity.model_type in WRAPPERS
    if is_wrapped:
        config = text_config(config)
    model_type = parse(config, _Identity).model_type
    if model_type not in FAMILIES:
        raise _unsupported(identity, model_type)
    pipeline = read_pipeline(checkpoint.path, config)
    length = max_model_len or (pipeline.max_length if pipeline else None)
    model = read_model(model_type, config, length)
    architecture, purpose = _identify(identity, model)
    default_length = model.default_length
    if pipeline is None:
        head = model.head(config, purpose)
    else:
        head = pipeline.head or model.head(config | pipeline.config, pipeline.purpose)
        default_length = min(pipeline.max_length or model.max_positions, model.max_positions)
    if head.needs_logits and model.is_encoder:
        raise CheckpointError(f"{architecture} is an encoder, and has no logits to score by")

    unused = [model.unused_tensors(head.purpose)]
    unused += [_TOWERS] * is_wrapped + [r"lm_head\.weight"] * (not head.needs_logits)
    names = TensorNames(
        base=_TEXT_MODEL if model.base_name == "model" else rf"{model.base_name}\.",
        unused="|".join(unused),
        tied=("lm_head.weight", f"{model.embedding_name}.weight") if model.is_tied else None,
        aliases=model.tensor_aliases,
        interleaves_experts=model.interleaves_experts,
        latent_head_dims=model.latent_head_dims,
        experts_width=model.hidden_size if identity.model_type == "qwen3_vl_moe" else None,
    )
    return Description(
        architecture=architecture,
        model=model,
        head=head,
        names=names,
        default_length=default_length,
        method=checkpoint.method,
        declared_dtype=identity.dtype or identity.torch_dtype,
        module_folders=pipeline.module_folders if pipeline else (),
        prompt_rules=pipeline.prompt_rules if pipeline else PromptRules(),
    )


def text_config(config: Config) -> Config:
    """Returns the text model's config, with the wrapper's settings for the head."""
    identity = parse(config, _Identity)
    outer = ("tie_word_embeddings", "id2label", "num_labels", "problem_type")
    text = {"model_type": WRAPPERS[identity.model_type]} | (identity.text_config or {})
    text |= {key: config[key] for key in outer if config.get(key) is not None}
    return as_family(config, text) if (as_family := AS_FAMILY.get(identity.model_type)) else text


def read_model(model_type: str, config: Config, max_model_len: int | None) -> Model:
    family = FAMILIES[model_type]
    require(config, add_cross_attention=False, pruned_heads={}, **family.unfollowed)
    model = parse(config, family)
    model.resolve(config, max_model_len)
    return model


def _identify(identity: _Identity, model: Model) -> tuple[str, Purpose]:
    """Returns the class's name and purpose. As in transformers, the name picks only the head."""
    suffixes = _ENCODERS if model.is_encoder else _DECODERS
    if not identity.architectures:
        suffix, purpose = next(iter(suffixes.items()))
        return model.class_prefix + suffix, purpose
    named = identity.architectures[0]
    prefixes = (*(family.class_prefix for family in FAMILIES.values()), *WRAPPERS)
    known = set(map(_folded, prefixes))
    for suffix, purpose in suffixes.items():
        prefix = named.removesuffix(suffix)
        # Under an unknown name, a checkpoint's own code or a bare model may compute anything.
        is_plain = not identity.auto_map and suffix != "Model"
        if prefix != named and (is_plain or _folded(prefix).removesuffix("text") in known):
            return named, purpose
    raise _unsupported(identity, identity.model_type)


def _folded(name: str) -> str:
    return name.lower().replace("_", "")


def _unsupported(identity: _Identity, model_type: str) -> CheckpointError:
    named = identity.architectures[0] if identity.architectures else None
    return CheckpointError(
        f"the architecture {named!r} (model_type {model_type!r}) is not supported; language "
        f"models, embedders and classifiers of these types are: {', '.join(sorted(_KNOWN_TYPES))}"
    )
