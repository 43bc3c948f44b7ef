"""The model families. Each describes its config in the terms of the shared layers."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

from msgspec import Struct

from samebit.workers.models import bert, gpt2, llama
from samebit.workers.protocol import CheckpointError
from samebit.workers.sentence_pipeline import read_pipeline
from samebit.workers.settings import Config, ModelSettings, Purpose, parse, read_json, require

_CLASSIFIERS: Mapping[str, Purpose] = {
    "ForSequenceClassification": "classify",
    "ForTokenClassification": "token_classify",
}
# The ends of transformers' class names. A config that names no class gets the first.
_DECODERS: Mapping[str, Purpose] = {
    "ForCausalLM": "generate",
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


class Family(NamedTuple):
    class_prefix: str
    class_suffixes: Mapping[str, Purpose]
    describe: Callable[[Config, Purpose], ModelSettings]


# By `model_type`.
FAMILIES: Mapping[str, Family] = {
    "llama": Family("Llama", _DECODERS, llama.describe_llama),
    "mistral": Family("Mistral", _DECODERS, llama.describe_mistral),
    "qwen2": Family("Qwen2", _DECODERS, llama.describe_qwen2),
    "qwen3": Family("Qwen3", _DECODERS, llama.describe_qwen3),
    "gpt2": Family("GPT2", _DECODERS, gpt2.describe_gpt2),
    "bert": Family("Bert", _ENCODERS, bert.describe_bert),
    "distilbert": Family("DistilBert", _ENCODERS, bert.describe_distilbert),
    "roberta": Family("Roberta", _ENCODERS, bert.describe_roberta),
    "xlm-roberta": Family("XLMRoberta", _ENCODERS, bert.describe_xlm_roberta),
}


class _Identity(Struct):
    model_type: str = ""
    architectures: list[str] | None = None
    dtype: str | None = None
    torch_dtype: str | None = None


class Description(NamedTuple):
    architecture: str
    settings: ModelSettings
    declared_dtype: str | None
    module_folders: tuple[str, ...]  # subfolders that hold more weights


def describe(folder: Path) -> Description:
    config = read_json(folder / "config.json", Config)
    if config.get("quantization_config") or config.get("quantization"):
        raise CheckpointError(
            f"{folder} is quantized (config.json has a quantization_config), which is not "
            "supported; use the model's bfloat16, float16 or float32 checkpoint"
        )
    identity = parse(config, _Identity)
    architecture, family, purpose = _identify(identity)
    require(config, add_cross_attention=False, pruned_heads={}, per_layer_config={})
    dtype = identity.dtype or identity.torch_dtype
    pipeline = read_pipeline(folder)
    if pipeline is None:
        return Description(architecture, family.describe(config, purpose), dtype, ())
    settings = pipeline.apply(family.describe(config | pipeline.config, pipeline.purpose))
    return Description(architecture, settings, dtype, pipeline.module_folders)


def _identify(identity: _Identity) -> tuple[str, Family, Purpose]:
    named = identity.architectures[0] if identity.architectures else None
    if family := FAMILIES.get(identity.model_type):
        for suffix, purpose in family.class_suffixes.items():
            if named in (None, family.class_prefix + suffix):
                return family.class_prefix + suffix, family, purpose
    raise CheckpointError(
        f"the architecture {named!r} (model_type {identity.model_type!r}) is not supported; "
        f"language models, embedders and classifiers of these types are: {', '.join(FAMILIES)}"
    )
