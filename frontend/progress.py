"""A progress bar that leaves nothing behind in the host program."""

import threading
from typing import Any

from tqdm import tqdm


class ProgressBar(tqdm):  # type: ignore[type-arg]
    # tqdm would otherwise start a thread that never ends, and open a semaphore.
    monitor_interval = 0
    _lock = threading.RLock()


class DownloadBar(ProgressBar):
    """Shown only on a terminal and after a while, so never for files that are already here."""

    def __init__(self, *args: Any, **options: Any) -> None:
        from huggingface_hub.utils.tqdm import are_progress_bars_disabled

        options.pop("name", None)
        options |= {"delay": 1, "disable": are_progress_bars_disabled() or None}
        super().__init__(*args, **options)

    def refresh(self, *args: Any, **options: Any) -> None:
        if self.n and self.format_dict["elapsed"] >= 1:
            super().refresh(*args, **options)
