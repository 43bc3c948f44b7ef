"""The staged weight updates that a restarted engine has to lay over its checkpoint."""

import os
import secrets
import shutil
import tempfile
import threading
from pathlib import Path

from samebit.frontend.api.errors import EngineDeadError
from samebit.frontend.core_client.weight_staging import Weights, stage_weights


class WeightHistory:
    def __init__(self, *, keeps_updates: bool) -> None:
        # Named now, so that every core can be told to clear it, but made only on first use.
        name = f"samebit-weights-{secrets.token_hex(12)}"
        self.scratch = os.path.join(os.path.abspath(tempfile.gettempdir()), name)
        self.keeps_updates = keeps_updates
        self._names_by_folder: dict[str, set[str]] = {}  # oldest first
        self.folders: tuple[str, ...] = ()  # its keys, for any thread
        self._is_made = self._is_closed = False
        self._lock = threading.Lock()

    def stage(self, weights: Weights) -> str:
        """From any thread."""
        return stage_weights(weights, self.made_scratch())

    def made_scratch(self) -> str:
        with self._lock:
            if self._is_closed:
                raise EngineDeadError("the engine has been shut down")
            if not self._is_made:
                os.mkdir(self.scratch, 0o700)
                self._is_made = True
        return self.scratch

    def commit(self, folder: str) -> None:
        """The engine has taken this update. Folders that later ones wholly cover are deleted."""
        if not self.keeps_updates:
            self.discard(folder)
            return
        self._names_by_folder[folder] = _tensor_names(folder)
        covered: set[str] = set()
        for earlier, names in reversed(list(self._names_by_folder.items())):
            if names <= covered:
                del self._names_by_folder[earlier]
            covered |= names
        before, self.folders = (*self.folders, folder), tuple(self._names_by_folder)
        for earlier in set(before) - set(self.folders):
            self.discard(earlier)

    def discard(self, folder: str) -> None:
        shutil.rmtree(folder, ignore_errors=True)

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            if self._is_made:
                self.discard(self.scratch)


def _tensor_names(folder: str) -> set[str]:
    from safetensors import safe_open

    names: set[str] = set()
    for path in Path(folder).rglob("*.safetensors"):
        with safe_open(path, "numpy") as file:
            names.update(f"{path.parent.relative_to(folder)}/{name}" for name in file.offset_keys())
    return names
