"""Reads a model's end-of-sequence tokens and sampling defaults."""

import json
from pathlib import Path
from typing import Any

from samebit.frontend.api import validation
from samebit.workers.loading.files import read_optional_json
from samebit.workers.protocol import CheckpointError

_SAMPLING_KEYS = {
    "temperature": "temperature",
    "top_p": "top_p",
    "top_k": "top_k",
    "min_p": "min_p",
    "repetition_penalty": "repetition_penalty",
    "presence_penalty": "presence_penalty",
    "frequency_penalty": "frequency_penalty",
    "max_new_tokens": "max_tokens",
    "skip_special_tokens": "skip_special_tokens",
    "stop_strings": "stop",
    "suppress_tokens": "suppress_tokens",
}
# What else steers transformers' `generate` or llama.cpp, and the value at which it does nothing.
_UNFOLLOWED_KEYS: dict[str, object] = {
    **dict.fromkeys(("bad_words_ids", "begin_suppress_tokens", "sequence_bias")),
    **dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id", "force_words_ids")),
    **dict.fromkeys(("exponential_decay_length_penalty", "watermarking_config", "dola_layers")),
    **dict.fromkeys(("epsilon_cutoff", "eta_cutoff", "penalty_alpha", "token_healing"), 0),
    **dict.fromkeys(("min_length", "min_new_tokens", "mirostat", "xtc_probability"), 0),
    **dict.fromkeys(("no_repeat_ngram_size", "encoder_no_repeat_ngram_size"), 0),
    **dict.fromkeys(("num_beams", "typical_p", "top_h", "guidance_scale"), 1),
    "encoder_repetition_penalty": 1,
}


def read_eos_token_ids(folder: Path, hf_overrides: dict[str, Any] | None = None) -> list[int]:
    for name, overrides in (("generation_config.json", None), ("config.json", hf_overrides)):
        settings = read_optional_json(folder / name) | (overrides or {})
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
) -> tuple[dict[str, Any], str | None]:
    """Returns keywords for SamplingParams, and why they cannot serve as defaults, if they cannot.

    They come from the model's `own` settings, or from where the engine's arguments say.
    """
    settings = own if generation_config == "auto" else {}
    if generation_config not in ("auto", "vllm"):
        path = Path(generation_config).expanduser() / "generation_config.json"
        if not path.is_file():
            raise ValueError(f"generation_config must be 'auto', 'vllm' or a folder; no {path}")
        settings = read_optional_json(path)
    for key, value in overrides.items():
        if key not in _UNFOLLOWED_KEYS or _is_in_effect(key, value):
            known = (*_SAMPLING_KEYS, "do_sample")
            validation.one_of("a key of override_generation_config", key, known)
    settings = settings | overrides
    if settings.get("do_sample") is False and "temperature" not in overrides:
        settings["temperature"] = 0.0
    suppressed = settings["suppress_tokens"] = settings.get("suppress_tokens") or None
    if suppressed and not (isinstance(suppressed, list) and {*map(type, suppressed)} == {int}):
        raise CheckpointError(f"the model's suppress_tokens is {suppressed!r:.100}, not token ids")
    defaults = {ours: settings.get(theirs) for theirs, ours in _SAMPLING_KEYS.items()}
    defaults = {name: value for name, value in defaults.items() if value is not None}
    if not (asked := [key for key in _UNFOLLOWED_KEYS if _is_in_effect(key, settings.get(key))]):
        return defaults, None
    return defaults, (
        f"the model's generation settings ask for {', '.join(asked)}, which cannot be followed; "
        f"to go without, start with override_generation_config={json.dumps(dict.fromkeys(asked))}"
    )


def _is_in_effect(key: str, value: object) -> bool:
    return value not in (None, [], {}, _UNFOLLOWED_KEYS[key])
