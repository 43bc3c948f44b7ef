"""Adapters, which are served as models of their own."""

import itertools
import logging
from collections.abc import Collection

from samebit.frontend.api.lora import LoRARequest
from samebit.frontend.async_llm import AsyncLLM
from samebit.frontend.protocols.errors import ApiError, renaming

logger = logging.getLogger(__name__)


class ServedAdapters:
    """The served adapters, each read once. Open requests keep theirs when its name is reused."""

    def __init__(self) -> None:
        self.by_name: dict[str, LoRARequest] = {}
        self._ids = itertools.count(1)

    async def load(
        self, engine: AsyncLLM, name: str, path: str, taken: Collection[str], replace: bool = False
    ) -> None:
        """Serves the adapter at `path` as `name`. `taken` holds the base model's names."""
        if not name or name in taken:
            message = f"an adapter needs a name of its own, and {name!r} means the base model"
            raise ApiError(message, param="lora_name")
        wanted = LoRARequest(name, next(self._ids), path, load_inplace=True)
        with renaming(lora_request="lora_path"):
            request = await engine.pin_adapter(wanted)
        if name in self.by_name and not replace:  # only now, as another load may have come between
            message = f"the adapter {name!r} is already loaded; set load_inplace to replace it"
            raise ApiError(message, param="lora_name")
        self.by_name[name] = request
        logger.info("loaded the adapter %r from %r", name, path)

    def unload(self, name: str) -> None:
        if self.by_name.pop(name, None) is None:
            message = f"no adapter named {name!r} is loaded"
            raise ApiError(message, param="lora_name", status=404, code="model_not_found")
        logger.info("unloaded the adapter %r", name)
