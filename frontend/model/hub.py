"""Finds a model's folder or GGUF file, and fetches it from the hub if need be."""

import fnmatch
import logging
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from glob import escape
from pathlib import Path
from typing import Any, NamedTuple, cast

from samebit.frontend.model.gguf_files import choose_file, is_gguf
from samebit.frontend.model.settings import read_settings
from samebit.workers.loading.gguf.header import part_paths
from samebit.workers.loading.peft import WEIGHT_FILES
from samebit.workers.loading.peft_config import CONFIG_FILE
from samebit.workers.protocol import CheckpointError

logger = logging.getLogger("samebit")

VOCABULARIES = ("tokenizer.json", "vocab.json", "vocab.txt", "*.model")
TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "merges.txt")
GENERATION_FILES = ("generation_config.json", "chat_template.jinja")
PIPELINE_FILES = ("modules.json", "sentence_bert_config.json", "config_sentence_transformers.json")
_DECIDING_FILES = TOKENIZER_FILES + GENERATION_FILES + PIPELINE_FILES
_INDEX = "model.safetensors.index.json"
_SETTINGS = (
    "config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    *GENERATION_FILES,
    *PIPELINE_FILES,
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.json",
    "additional_chat_templates/*",
    "sentence_*_config.json",
    "[0-9]_*/config.json",
)
# A cache that lacks these may still serve: tokenizer.json holds the same as older vocabularies.
_SPARE = (*VOCABULARIES[1:], "merges.txt", "adapter_config.json")
# A pattern's star also matches slashes, and these folders hold exports for other runtimes.
_EXPORTS = ["onnx/*", "openvino/*", "coreml/*", "original/*"]
_RETRY_PAUSES = (0.5, 1.0, 2.0)  # seconds


class Folder(NamedTuple):
    path: Path  # or a GGUF file, which holds all that a folder does
    commit: str | None = None  # if it came from the hub
    # Settings files that the cache lacks, where the hub could not say whether the model has them.
    unfetched: frozenset[str] = frozenset()

    def explain_lack(self, names: Sequence[str]) -> str | None:
        """Why work that depends on these files has to be refused, if it has."""
        lacking = [name for name in names if name in self.unfetched]
        if not lacking:
            return None
        return (
            f"the hub cannot be reached, and its cache does not show whether the model has "
            f"{' or '.join(lacking)}, which would change the result; load the model once with the "
            f"hub in reach, or give its folder {self.path} to use the files that are there"
        )


def find_folder(
    name: str,
    *,
    revision: str | None = None,
    cache: str | None = None,
    weights: bool = False,
    code: bool = False,
    token: bool | str | None = None,
) -> Folder:
    """Without a network, the hub's cache serves."""
    path = Path(name).expanduser()
    if is_gguf(path):
        return Folder(path.absolute())
    if ":" in name and not path.exists():
        name, wanted = name.rsplit(":", 1)
        return _find_gguf(_Repository(name, cache, token), wanted, revision)
    repository = _Repository(name, cache, token)
    if name and path.is_dir():
        # Absolute, so that a restart finds it wherever the host has moved since.
        folder = Folder(path.absolute())
    elif _is_local(name):
        raise CheckpointError(
            f"{name!r} is not a folder or a GGUF file; give one of those, or a name on the hub"
        )
    else:
        logger.info("fetching the files of %s", name)
        folder = repository.fetch_settings(revision, code)
    if weights and folder.commit is None:
        _check_for_adapter(name, folder.path, [file.name for file in folder.path.iterdir()])
    elif weights:
        repository.fetch_weights(folder.path)
    return folder


def find_adapter(name: str, *, cache: str | None, token: bool | str | None) -> Folder:
    if (path := Path(name).expanduser()).is_dir():
        return Folder(path.absolute())
    if _is_local(name):
        raise CheckpointError(f"{name!r} is not a folder; give one, or a name on the hub")
    return _Repository(name, cache, token).fetch_adapter()


def _is_local(name: str) -> bool:
    return Path(name).exists() or name.startswith(("/", ".", "~")) or name.endswith(".gguf")


def _find_gguf(repository: "_Repository", wanted: str, revision: str | None) -> Folder:
    if not _is_local(name := repository.name):
        return repository.fetch_gguf(revision, wanted)
    folder = Path(name).expanduser().absolute()
    return Folder(folder / choose_file(name, wanted, _gguf_files_in(folder)))


def _gguf_files_in(folder: Path) -> list[str]:
    paths = [*folder.glob("*.gguf"), *folder.glob("*/*.gguf")]
    return [str(path.relative_to(folder)) for path in paths]


def _check_for_adapter(name: str, folder: Path, files: list[str]) -> None:
    if "adapter_config.json" not in files or not fnmatch.filter(files, "adapter_model.*"):
        return
    if "config.json" in files and fnmatch.filter(files, "model*.safetensors"):
        logger.warning("%s holds a PEFT adapter beside the model, and it is not applied", name)
        return
    adapter = read_settings(folder / "adapter_config.json")
    raise CheckpointError(
        f"{name} is a PEFT adapter for {adapter.get('base_model_name_or_path')!r}, not a whole "
        "model; load that model with enable_lora, and name this in a LoRARequest or --lora-modules"
    )


@dataclass(frozen=True)
class _Repository:
    name: str
    cache: str | None
    token: bool | str | None = field(repr=False)
    _files_by_commit: dict[str, list[str]] = field(default_factory=dict)  # if there is no tree

    def fetch_settings(self, revision: str | None, code: bool) -> Folder:
        from huggingface_hub import try_to_load_from_cache

        path = self._fetch(revision, [*_SETTINGS, *(["*.py"] if code else [])], _SPARE)
        files = self._list_files(path.name)

        def is_unfetched(name: str) -> bool:
            if files is not None:
                return name in files and not (path / name).exists()
            # Another library filled this cache a file at a time, and marked those that were absent.
            return try_to_load_from_cache(self.name, name, self.cache, path.name) is None

        unfetched = set(filter(is_unfetched, _DECIDING_FILES))
        if (path / "tokenizer.json").exists() or not (path / "vocab.json").exists():
            unfetched.discard("merges.txt")
        if not (path / "modules.json").exists():  # without it, the others are not read
            unfetched -= set(PIPELINE_FILES[1:])
        return Folder(path, path.name, frozenset(unfetched))

    def fetch_weights(self, folder: Path) -> None:
        """The files that a worker would choose in a whole copy of the repository."""
        files = self._list_files(folder.name)
        _check_for_adapter(self.name, folder, files or [file.name for file in folder.iterdir()])
        if files is None:
            if not any(folder.glob("*.safetensors")):
                raise CheckpointError(
                    f"the hub cannot be reached, and its cache holds no weights of {self.name!r}"
                )
            return
        if "model.safetensors" in files:
            shards = ["model.safetensors"]
        elif _INDEX in files:
            weight_map = read_settings(self._fetch(folder.name, [_INDEX]) / _INDEX).get(
                "weight_map"
            )
            shards = list(map(str, weight_map.values())) if isinstance(weight_map, dict) else []
        else:
            shards = [name for name in files if name.endswith(".safetensors") and "/" not in name]
            if not shards:
                raise CheckpointError(_explain_no_weights(self.name, files))
        self._fetch(folder.name, [*map(escape, set(shards)), "[0-9]_*/model.safetensors"])

    def fetch_adapter(self) -> Folder:
        path = self._fetch(None, [CONFIG_FILE, WEIGHT_FILES[0]])
        if not (path / WEIGHT_FILES[0]).exists():
            self._fetch(path.name, [*WEIGHT_FILES])
        return Folder(path, path.name)

    def fetch_gguf(self, revision: str | None, wanted: str) -> Folder:
        folder = self._fetch(revision, [])
        files = self._list_files(folder.name)
        first = Path(choose_file(self.name, wanted, files or _gguf_files_in(folder)))
        if files:  # or else the hub is out of reach
            self._fetch(folder.name, [escape(str(part)) for part in part_paths(first)])
        return Folder(folder / first, folder.name)

    def _fetch(self, revision: str | None, needed: list[str], spare: Sequence[str] = ()) -> Path:
        """A passing fault of the hub is waited out, unless the cache is known to be whole."""
        from huggingface_hub import is_offline_mode
        from huggingface_hub.errors import LocalEntryNotFoundError

        pauses = [] if is_offline_mode() else list(_RETRY_PAUSES)
        while True:
            try:
                with suppress(LocalEntryNotFoundError):
                    path = self._download(revision, [*needed, *spare])
                    if is_offline_mode() or self._read_tree(path.name) is not None:
                        return path
                return self._download_each(revision, [*needed, *spare])
            except Exception as error:
                if not pauses or not _may_pass(error):
                    with suppress(OSError, ValueError):
                        return self._download(revision, needed, local_files_only=True)
                    message = f"{self.name!r} is not a folder, and cannot be fetched from the hub"
                    raise CheckpointError(f"{message}: {error}") from error
            time.sleep(pauses.pop(0))

    def _download(
        self, revision: str | None, patterns: list[str], local_files_only: bool = False
    ) -> Path:
        from huggingface_hub import snapshot_download

        from samebit.frontend.progress import DownloadBar

        folder = snapshot_download(
            self.name,
            revision=revision,
            cache_dir=self.cache,
            token=self.token,
            allow_patterns=patterns,
            ignore_patterns=_EXPORTS,
            local_files_only=local_files_only,
            tqdm_class=cast(Any, DownloadBar),  # any tqdm works, though its own is declared
        )
        return Path(folder)

    def _download_each(self, revision: str | None, patterns: list[str]) -> Path:
        """As transformers does, for a mirror that serves a repository's files but not its tree."""
        from huggingface_hub import HfApi, constants
        from huggingface_hub.file_download import repo_folder_name

        from samebit.frontend.progress import DownloadBar

        hub, name = HfApi(token=self.token), self.name
        cache = Path(self.cache or constants.HF_HUB_CACHE).expanduser().resolve()
        commit = hub.resolve_revision(name, revision=revision, cache_dir=cache).resolved
        if commit not in self._files_by_commit:
            siblings = hub.model_info(name, revision=revision).siblings or []
            self._files_by_commit[commit] = [file.rfilename for file in siblings]
        files, bar = self._files_by_commit[commit], cast(Any, DownloadBar)
        for file in _matching(files, patterns) - _matching(files, _EXPORTS):
            hub.hf_hub_download(name, file, revision=commit, cache_dir=cache, tqdm_class=bar)
        root = cache / repo_folder_name(repo_id=name, repo_type="model")
        with suppress(OSError):  # the cache's marks for absent files, which a load offline needs
            (marks := root / ".no_exist" / commit).mkdir(parents=True, exist_ok=True)
            for file in set(_DECIDING_FILES) - set(files):
                (marks / file).touch()
        return root / "snapshots" / commit

    def _list_files(self, commit: str) -> list[str] | None:
        """All that the repository holds. None if the hub has never told this cache."""
        return self._read_tree(commit) or self._files_by_commit.get(commit)

    def _read_tree(self, commit: str) -> list[str] | None:
        from huggingface_hub import get_cached_repo_tree
        from huggingface_hub.errors import CachedRepoTreeNotFoundError

        try:
            tree = get_cached_repo_tree(self.name, revision=commit, cache_dir=self.cache)
        except CachedRepoTreeNotFoundError:
            return None
        return [file.path for file in tree]


def _matching(files: list[str], patterns: list[str]) -> set[str]:
    return {file for pattern in patterns for file in fnmatch.filter(files, pattern)}


def _may_pass(error: BaseException) -> bool:
    """Unless the name is malformed or the hub has answered no, another try may succeed."""
    from huggingface_hub.errors import HfHubHTTPError, HFValidationError

    for cause in _causes(error):
        if isinstance(cause, HfHubHTTPError):
            return cause.response.status_code >= 500 or cause.response.status_code == 429
    return not isinstance(error, HFValidationError)


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__


def _explain_no_weights(name: str, files: list[str]) -> str:
    if ggufs := fnmatch.filter(files, "*.gguf"):
        return f"{name!r} holds GGUF files; choose one, as in '{name}:Q4_K_M': {', '.join(ggufs)}"
    others = [file for file in files if file.endswith((".bin", ".pt", ".pth")) and "/" not in file]
    if not others:
        return f"{name!r} on the hub has no safetensors file"
    return (
        f"{name!r} on the hub has {max(others, key=lambda file: 'model' in file)} but no "
        "safetensors file; load the model with transformers and call save_pretrained"
    )
