"""Opens what drafts tokens: a second model, or the extra layer that a checkpoint has for it."""

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from msgspec import structs

from samebit.workers.graph.scope import Scope
from samebit.workers.graph.values import Input, Value
from samebit.workers.loading.checkpoint import Checkpoint
from samebit.workers.loading.gguf.beside import find_mtp
from samebit.workers.loading.names import TensorNames
from samebit.workers.loading.tensors import Tensor
from samebit.workers.loading.weights import Weights
from samebit.workers.models import FAMILIES, open_checkpoint
from samebit.workers.models.description import Description
from samebit.workers.models.llama import Llama
from samebit.workers.protocol import CheckpointError, WorkerConfig
from samebit.workers.stored_model import StoredModel

HIDDEN_STATES = "hidden_states"  # the name of a draft layer's input


def open_draft(config: WorkerConfig, target: StoredModel) -> StoredModel | None:
    if config.draft_model is None and not config.draft_layer_tokens:
        return None
    _require_generation("model", target)
    if config.draft_layer_tokens:
        return StoredDraftLayer(config, target, _find_checkpoint(config))
    own = dict(model=config.draft_model, quantization=config.draft_quantization)
    draft = StoredModel(structs.replace(config, **own, hf_overrides={}))
    _require_generation("draft model", draft)
    # Models that share a tokenizer often pad their matrices to different sizes.
    draft.resize_vocabulary(target.description.model.vocab_size)
    return draft


def model_with_draft_layer(described: Description) -> Llama:
    """Returns the model, unless its family has no draft layer."""
    if isinstance(model := described.model, Llama) and model.draft_aliases is not None:
        return model
    known = (name for name, f in FAMILIES.items() if getattr(f, "draft_aliases", None) is not None)
    raise CheckpointError(
        f"speculative_config's method is 'mtp', which {described.architecture} does not support; "
        f"models of these types do: {', '.join(sorted(known))}"
    )


def require_draft_layer(
    described: Description, checkpoint: Checkpoint, names: Iterable[str]
) -> None:
    """Refuses a checkpoint whose tensors have these names, unless one is the draft layer's."""
    if not any(map(_draft_names(described).canonical, names)):
        beside = ", and no mtp- file beside it is named for it" * (checkpoint.method == "gguf")
        raise CheckpointError(
            f"speculative_config's method is 'mtp', but {checkpoint.path} holds no draft layer "
            f"for this model{beside}; give a checkpoint that has the layer as "
            "speculative_config's model, or use 'ngram'"
        )


class StoredDraftLayer(StoredModel):
    """The tensors of a model's first draft layer. The settings are the model's.

    So are the embedding and the output matrix, whose copies in the layer are not read.
    """

    def __init__(self, config: WorkerConfig, target: StoredModel, checkpoint: Checkpoint) -> None:
        described = target.description
        self._model = model = model_with_draft_layer(described)
        self.shared_names = (f"{model.embedding_name}.weight", "lm_head.weight")
        self.checkpoint, names = checkpoint, _draft_names(described)
        self.description = replace(
            described, names=names, method=checkpoint.method, module_folders=()
        )
        self._find_tensors(config)
        if not self._is_dummy:
            require_draft_layer(described, checkpoint, self.tensors)
        # Unless it has a setting of its own, it is quantized on loading if the model is.
        self._load_format = None if self.is_quantized else target._load_format
        if config.draft_quantization:
            self._choose_load_format(config.draft_quantization)

    def states(self, m: Scope) -> Value:
        return self._model.draft_states(m, Input(name=HIDDEN_STATES, width=self._model.hidden_size))

    def read_update(self, weights: Weights, folder: str) -> dict[str, Tensor]:
        return {} if self.is_quantized else super().read_update(weights, folder)


def _require_generation(role: str, stored: StoredModel) -> None:
    if "generate" not in stored.description.head.tasks:
        raise CheckpointError(
            f"speculative_config needs a {role} that generates, not "
            f"{stored.description.architecture}"
        )


def _find_checkpoint(config: WorkerConfig) -> Checkpoint:
    """Returns the one that the user names or else the model's, or the `mtp-` file beside that."""
    path, overrides = Path(config.draft_model or config.model), config.hf_overrides
    own = open_checkpoint(path, {} if config.draft_model else overrides, draft_layer=True)
    beside = find_mtp(path) if own.method == "gguf" and not own.find_tensors() else None
    return open_checkpoint(beside, draft_layer=True) if beside else own


def _draft_names(described: Description) -> TensorNames:
    """Returns names that leave out all but the draft layer, and call it the model's next layer."""
    model, names = model_with_draft_layer(described), described.names
    layer, aliases = model.num_hidden_layers, model.draft_aliases or {}
    unused = (
        rf"(?!layers\.{layer}\.).*",
        r".*\.(embed_tokens|shared_head\.head|rotary_emb)\..*",
    )
    return names._replace(
        aliases={**names.aliases, **{old: f"layers.{layer}.{new}" for old, new in aliases.items()}},
        unused="|".join(unused),
        tied=None,
    )
