"""Reads the small JSON files of a model's folder."""

import json
import logging
from pathlib import Path
from typing import Any

from samebit.frontend.api import validation
from samebit.workers.protocol import CheckpointError

logger = logging.getLogger("samebit")

_SAMPLING_KEYS = {
    "temperature": "temperature",
    "top_p": "top_p",
    "top_k": "top_k",
    "min_p": "min_p",
    "repetition_penalty": "repetition_penalty",
    "max_new_tokens": "max_tokens",
}
# What else steers transformers' `generate`, each with the value at which it does nothing.
_UNFOLLOWED_KEYS: dict[str, object] = {
    "bad_words_ids": [],
    "begin_suppress_tokens": [],
    "do_sample": True,
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "min_length": 0,
    "min_new_tokens": 0,
    "no_repeat_ngram_size": 0,
    "num_beams": 1,
    "sequence_bias": [],
    "stop_strings": [],
    "suppress_tokens": [],
    "typical_p": 1,
}


def read_settings(path: Path) -> dict[str, Any]:
    """A JSON object, which is empty if the file is not there."""
    try:
        settings = json.loads(path.read_bytes())
    except FileNotFoundError:
        return {}
    except (OSError, ValueError, RecursionError) as error:
        raise CheckpointError(f"{path} cannot be read: {error}") from None
    if not isinstance(settings, dict):
        raise CheckpointError(f"{path} cannot be read: it is not a JSON object")
    return settings


def read_eos_token_ids(folder: Path, hf_overrides: dict[str, Any] | None = None) -> list[int]:
    for name, overrides in (("generation_config.json", None), ("config.json", hf_overrides)):
        settings = read_settings(folder / name) | (overrides or {})
        eos = settings.get("eos_token_id")
        if eos is None and isinstance(text := settings.get("text_config"), dict):
            eos = text.get("eos_token_id")  # a model that can also read images
        if eos is not None:
            ids = eos if isinstance(eos, list) else [eos]
            if not all(type(token_id) is int for token_id in ids):
                raise CheckpointError(f"eos_token_id in {folder / name} is {eos!r}, not token ids")
            return ids
    return []


def read_sampling_defaults(
    own: dict[str, Any], generation_config: str, overrides: dict[str, Any]
) -> dict[str, Any]:
    """Keywords for SamplingParams, from the model's `own` or as the engine's arguments say."""
    settings = own if generation_config == "auto" else {}
    if generation_config not in ("auto", "vllm"):
        path = Path(generation_config).expanduser() / "generation_config.json"
        if not path.is_file():
            raise ValueError(f"generation_config must be 'auto', 'vllm' or a folder; no {path}")
        settings = read_settings(path)
    if asked := [k for k, idle in _UNFOLLOWED_KEYS.items() if settings.get(k) not in (None, idle)]:
        logger.warning("generation_config.json sets %s, which is not applied", ", ".join(asked))
    for key, value in overrides.items():
        if key not in _UNFOLLOWED_KEYS or value not in (None, _UNFOLLOWED_KEYS[key]):
            validation.one_of("a key of override_generation_config", key, tuple(_SAMPLING_KEYS))
    settings = settings | overrides
    return {
        ours: settings[theirs]
        for theirs, ours in _SAMPLING_KEYS.items()
        if settings.get(theirs) is not None
    }
