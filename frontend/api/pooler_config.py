"""How an engine pools, where that is not as its checkpoint says."""

from dataclasses import InitVar, dataclass
from types import MappingProxyType
from typing import Any, get_args

from samebit.frontend.api import validation, vllm_options
from samebit.workers.protocol import PoolingOverride, PoolingTask

_MODES = MappingProxyType({"CLS": "first", "LAST": "last", "MEAN": "mean", "ALL": None})


@vllm_options.accepting(vllm_options.POOLING)
@dataclass(kw_only=True)
class PoolerConfig:
    """All but `pooling_type` are defaults, which a request's PoolingParams go over."""

    task: PoolingTask | None = None
    pooling_type: str | None = None  # CLS, LAST or MEAN; or ALL, for a result for each token
    use_activation: bool | None = None  # True also normalises what the checkpoint would not
    dimensions: int | None = None
    seq_pooling_type: InitVar[str | None] = None  # vLLM's other name for `pooling_type`

    def __post_init__(self, seq_pooling_type: str | None) -> None:
        self.pooling_type = self.pooling_type or seq_pooling_type
        if self.task is not None:
            validation.one_of("pooler_config's task", self.task, get_args(PoolingTask))
        if self.pooling_type is not None:
            validation.one_of("pooling_type", self.pooling_type, tuple(_MODES))
        if self.use_activation is not None:
            validation.flag("use_activation", self.use_activation)
        if self.dimensions is not None:
            self.dimensions = validation.integer("dimensions", self.dimensions, 1)

    @property
    def is_per_token(self) -> bool:
        return self.task.startswith("token_") if self.task else self.pooling_type == "ALL"

    def for_workers(self) -> PoolingOverride:
        mode: Any = _MODES.get(self.pooling_type or "ALL")
        return PoolingOverride(mode, normalizes=bool(self.use_activation))

    def for_fingerprint(self) -> tuple[object, ...]:
        """Returns the settings that change results and that the workers' digest lacks."""
        defaults = (self.task, self.is_per_token, self.use_activation is False, self.dimensions)
        return (("pooling", *defaults),) if any(defaults) else ()
