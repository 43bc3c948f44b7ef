"""Finds a model's folder, fetching it from the hub if need be, and reads its small files."""

from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import msgspec

from samebit.workers.protocol import CheckpointError

VOCABULARIES = ("tokenizer.json", "vocab.json", "vocab.txt", "*.model")
_SETTINGS = (
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "chat_template.jinja",
    "additional_chat_templates/*",
    "modules.json",
    "sentence_*_config.json",
    "config_sentence_transformers.json",
    "[0-9]_*/config.json",
)
# tokenizer.json says the same, where there is one. A cache that lacks them may still serve.
_OLDER_TOKENIZER = (*VOCABULARIES[1:], "merges.txt", "special_tokens_map.json", "added_tokens.json")
_WEIGHTS = ("model*.safetensors", "model.safetensors.index.json", "[0-9]_*/model.safetensors")
# A pattern's star also matches slashes, and these folders hold exports for other runtimes.
_EXPORTS = ("onnx/*", "openvino/*", "coreml/*", "original/*")

_SAMPLING_KEYS = {
    "temperature": "temperature",
    "top_p": "top_p",
    "top_k": "top_k",
    "min_p": "min_p",
    "repetition_penalty": "repetition_penalty",
    "max_new_tokens": "max_tokens",
}


def find_folder(
    name: str,
    *,
    revision: str | None = None,
    cache: str | None = None,
    weights: bool = False,
    code: bool = False,
) -> tuple[Path, str | None]:
    """The folder, and its commit if it came from the hub. Without a network, the cache serves."""
    path = Path(name).expanduser()
    if name and path.is_dir():
        # Absolute, so that a restart finds it wherever the host has moved since.
        return path.absolute(), None
    if not name or path.exists() or name.startswith(("/", ".", "~")):
        raise CheckpointError(f"{name!r} is not a folder; give a model's folder or its hub name")
    patterns = [*_SETTINGS, *(_WEIGHTS if weights else ()), *(["*.py"] if code else [])]
    folder = _fetch(name, revision, cache, patterns)
    return folder, folder.name


def _fetch(name: str, revision: str | None, cache: str | None, patterns: list[str]) -> Path:
    from huggingface_hub import snapshot_download

    from samebit.frontend.progress import DownloadBar

    fetch = partial(
        snapshot_download,
        name,
        revision=revision,
        cache_dir=cache,
        ignore_patterns=list(_EXPORTS),
        tqdm_class=DownloadBar,
    )
    try:
        return Path(str(fetch(allow_patterns=[*patterns, *_OLDER_TOKENIZER])))
    except Exception as error:
        with suppress(OSError, ValueError):
            return Path(str(fetch(allow_patterns=patterns, local_files_only=True)))
        message = f"{name!r} is not a folder, and cannot be fetched from the hub: {error}"
        raise CheckpointError(message) from error


def read_settings(path: Path) -> dict[str, Any]:
    """A JSON object, which is empty if the file is not there."""
    try:
        return msgspec.json.decode(path.read_bytes(), type=dict[str, Any])
    except FileNotFoundError:
        return {}
    except (OSError, msgspec.DecodeError) as error:
        raise CheckpointError(f"{path} cannot be read: {error}") from None


def read_eos_token_ids(folder: Path) -> list[int]:
    for name in ("generation_config.json", "config.json"):
        eos = read_settings(folder / name).get("eos_token_id")
        if eos is not None:
            ids = eos if isinstance(eos, list) else [eos]
            if not all(type(token_id) is int for token_id in ids):
                raise CheckpointError(f"eos_token_id in {folder / name} is {eos!r}, not token ids")
            return ids
    return []


def read_sampling_defaults(folder: Path, generation_config: str) -> dict[str, Any]:
    """Keywords for SamplingParams. `generation_config` is the engine argument of that name."""
    if generation_config == "vllm":
        return {}
    path = folder / "generation_config.json"
    if generation_config != "auto":
        path = Path(generation_config).expanduser() / path.name
        if not path.is_file():
            raise ValueError(f"generation_config must be 'auto', 'vllm' or a folder; no {path}")
    settings = read_settings(path)
    return {
        ours: settings[theirs]
        for theirs, ours in _SAMPLING_KEYS.items()
        if settings.get(theirs) is not None
    }
