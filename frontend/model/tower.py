"""The frontend's view of a model's tower, which it opens at the first image."""

import threading
from collections.abc import Callable
from functools import cached_property
from hashlib import sha256
from pathlib import Path
from typing import TYPE_CHECKING

from samebit.frontend.api.errors import RequestError
from samebit.kernels.dtypes import FloatType
from samebit.workers.protocol import CheckpointError, ModelInfo, TowerInfo, WorkerConfig

if TYPE_CHECKING:
    from samebit.workers.stored_tower import StoredTower


class ModelTower:
    """Any thread may call it. Every method refuses the request if the model takes no images."""

    def __init__(
        self, config: WorkerConfig, model: ModelInfo, weight_updates: Callable[[], tuple[str, ...]]
    ) -> None:
        self._config, self._model, self._weight_updates = config, model, weight_updates
        self._digest, self._folders = "", set[str]()
        self._lock = threading.Lock()

    @property
    def info(self) -> TowerInfo:
        if isinstance(self._model.tower, str):
            raise self._refusal(self._model.tower)
        return self._model.tower

    @cached_property
    def stored(self) -> "StoredTower":
        from samebit.workers.models import open_checkpoint
        from samebit.workers.stored_tower import StoredTower

        _, config = self.info, self._config
        try:
            checkpoint = open_checkpoint(Path(config.model), config.hf_overrides)
            return StoredTower(checkpoint, config)
        except CheckpointError as error:
            raise self._refusal(error) from None

    def digest(self) -> str:
        """Returns the digest of its present weights. The first call reads them all."""
        with self._lock:
            stored = self.stored
            new = [folder for folder in self._weight_updates() if folder not in self._folders]
            if new or not self._digest:
                dtype: FloatType = self._model.dtype  # type: ignore[assignment]
                try:
                    for folder in new:
                        stored.updated |= stored.read_update(folder)
                    self._digest = stored.digest(dtype)
                except (CheckpointError, OSError) as error:
                    raise self._refusal(error) from None
                self._folders.update(new)
            return self._digest

    def fingerprint(self, of_text: str, digest: str) -> str:
        """Returns the fingerprint of a result whose prompt has images."""
        return sha256(f"{of_text} tower {digest} {self.info.arithmetic}".encode()).hexdigest()[:16]

    def _refusal(self, cause: object) -> RequestError:
        name = self._model.architecture
        return RequestError(f"this model ({name}) takes no images: {cause}", "prompt")
