"""All that a model's folder says, but for the weights."""

from dataclasses import dataclass, field

from samebit.workers.loading.names import TensorNames
from samebit.workers.models.heads import Head
from samebit.workers.models.model import Model
from samebit.workers.protocol import PromptRules

# The families of release 0.1.0, whose fingerprints and rounding have a frozen form.
FIRST_FAMILIES = frozenset(
    ("llama", "mistral", "qwen2", "qwen3", "gpt2", "bert", "distilbert", "roberta", "xlm-roberta")
)


@dataclass(frozen=True, kw_only=True)
class Description:
    architecture: str
    model: Model
    head: Head
    names: TensorNames
    default_length: int | None
    method: str | None  # "gguf", or how the safetensors are quantized
    declared_dtype: str | None
    module_folders: tuple[str, ...] = ()  # subfolders that hold more weights
    prompt_rules: PromptRules = field(default_factory=PromptRules)

    @property
    def rounds_vectors(self) -> bool:
        """Whether norms and biases take the model's dtype. Otherwise they keep their own."""
        return self.model.model_type in FIRST_FAMILIES and self.method is None
