"""What a request's state is built from, once `inputs` has checked it."""

from dataclasses import dataclass, field

from samebit.engine_core.protocol import Grammar
from samebit.frontend.api.params import SamplingParams
from samebit.frontend.model.tower import ModelTower
from samebit.workers.protocol import Outputs, Sampling, Tile


@dataclass(slots=True)
class PromptImages:
    tiles: list[Tile]
    tower: ModelTower
    tower_digest: str  # when it was last asked for


@dataclass(slots=True)
class TokenizedPrompt:
    token_ids: list[int]
    text: str | None = None
    token_type_ids: list[int] | None = None
    cache_salt: str | None = None
    literal_spans: list[tuple[int, int]] = field(default_factory=list)  # of `text`
    images: PromptImages | None = None


@dataclass(frozen=True)
class CheckedSampling:
    """Sampling parameters that fit the model, as the caller and as the workers know them."""

    params: SamplingParams
    sampling: Sampling
    outputs: Outputs
    grammar: Grammar | None
    bad_words: list[list[int]]
    max_bytes: int = 0  # the most that logprobs and arrays can take, once the prompt is known
