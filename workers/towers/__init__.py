"""The towers that read images, and finding a checkpoint's."""

from collections.abc import Mapping
from importlib import import_module
from inspect import isclass
from pathlib import Path
from pkgutil import iter_modules

from samebit.workers.loading.checkpoint import Checkpoint
from samebit.workers.loading.files import read_optional_json
from samebit.workers.models import read_model, text_config
from samebit.workers.models.config import Config, parse
from samebit.workers.protocol import CheckpointError
from samebit.workers.towers.mmproj import open_mmproj
from samebit.workers.towers.tower import Tower

PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json")

_MODULES = [vars(import_module(f"{__name__}.{each.name}")) for each in iter_modules(__path__)]
_CLASSES = [c for each in _MODULES for c in each.values() if isclass(c) and issubclass(c, Tower)]
TOWERS: Mapping[str, type[Tower]] = {n: c for c in _CLASSES for n in vars(c).get("model_types", ())}


def read_tower(checkpoint: Checkpoint) -> tuple[Tower, Config, Checkpoint]:
    """Returns the tower, its processor's settings and what holds its tensors, or raises why not."""
    stored = None
    if checkpoint.method == "gguf":
        checkpoint, stored = open_mmproj(checkpoint)
    config = checkpoint.config
    if (model_type := str(config.get("model_type"))) not in TOWERS:
        known = ", ".join(sorted(TOWERS))
        raise CheckpointError(f"it has no tower that is supported; these types have one: {known}")
    processor = TOWERS[model_type].processor_settings(
        stored or _processor_settings(checkpoint.path)
    )
    text = read_model((own := text_config(config))["model_type"], own, None)
    added = {"_text_width": text.hidden_size, "_processor": processor}
    tower = parse(config | added, TOWERS[model_type])
    tower.resolve(config, text)
    return tower, processor, checkpoint


def _processor_settings(folder: Path) -> Config:
    """Reads them from the processor's file, or from the image processor's own, which is older."""
    nested, own = (read_optional_json(folder / name) for name in PROCESSOR_FILES)
    if not isinstance(settings := nested.get("image_processor") or own or None, dict):
        raise CheckpointError(f"it lacks {PROCESSOR_FILES[1]}, which says how to resize them")
    return {key: value for key, value in settings.items() if value is not None}
