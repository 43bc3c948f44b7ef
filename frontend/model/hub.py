"""Finds a model's folder or GGUF file, and fetches it from the hub if need be."""

import fnmatch
import logging
import re
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from glob import escape
from pathlib import Path
from typing import Any, NamedTuple

from samebit.frontend.model.gguf_files import choose_file, is_gguf
from samebit.workers.loading.files import (
    DRAFT_FILES,
    INDEX_FILE,
    MODELOPT_FILE,
    SINGLE_FILE,
    added_shards,
    indexed_shards,
    read_optional_json,
)
from samebit.workers.loading.gguf.beside import choose_mmproj, choose_mtp
from samebit.workers.loading.gguf.header import Header, part_paths, read_header, read_local_part
from samebit.workers.loading.peft import WEIGHT_FILES
from samebit.workers.loading.peft_config import CONFIG_FILE
from samebit.workers.protocol import CheckpointError

logger = logging.getLogger("samebit")

VOCABULARIES = ("tokenizer.json", "vocab.json", "vocab.txt", "*.model", "tekken.json")
TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "merges.txt")
GENERATION_FILES = ("generation_config.json", "chat_template.jinja")
PIPELINE_FILES = ("modules.json", "sentence_bert_config.json", "config_sentence_transformers.json")
_DECIDING_FILES = TOKENIZER_FILES + GENERATION_FILES + PIPELINE_FILES
_SETTINGS = (
    "config.json",
    *_DECIDING_FILES,
    *VOCABULARIES,
    "special_tokens_map.json",
    "added_tokens.json",
    CONFIG_FILE,
    MODELOPT_FILE,
    "chat_template.json",
    "processor_config.json",
    "preprocessor_config.json",
    "additional_chat_templates/*",
    "sentence_*_config.json",
    "[0-9]_*/config.json",
)
# A pattern's star also matches slashes, and these folders hold exports for other runtimes.
_EXPORTS = ("onnx/", "openvino/", "coreml/", "original/")
_HUB_ADDRESS = re.compile(r"^(https?://)?(hf|huggingface)\.co/")  # as Ollama's names start
_DOWNLOAD_THREADS = 8
_RETRY_PAUSES = (0.5, 1.0, 2.0)  # seconds
# It may refuse a model before its weights come, by its folder of settings or its GGUF header.
# It also gets the names of the files of weights.
Check = Callable[[Path | Header, Sequence[str]], None]


class Folder(NamedTuple):
    path: Path  # or a GGUF file, which holds all that a folder does
    commit: str | None = None  # if it came from the hub
    # Settings files that the cache lacks, where the hub could not say whether the model has them.
    unfetched: frozenset[str] = frozenset()

    def explain_lack(self, names: Sequence[str]) -> str | None:
        """Returns an error message if any of these files could not be fetched."""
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
    tower: bool = False,
    draft_layer: bool = False,
    code: bool = False,
    takes_adapters: bool = False,
    token: bool | str | None = None,
    check: Check | None = None,
) -> Folder:
    """Returns a local folder or GGUF file, or one that is fetched from the hub or its cache."""
    path = Path(name).expanduser()
    if is_gguf(path):
        return Folder(path.absolute())
    if not path.exists():
        name = _HUB_ADDRESS.sub("", name)
    if ":" in name and not path.exists():
        name, wanted = name.rsplit(":", 1)
        if not _is_local(name):
            fetch_files = partial(_fetch_gguf, wanted=wanted, tower=tower, draft_layer=draft_layer)
            return _Repository(name, cache, token, check).load(revision, fetch_files)
        path = Path(name).expanduser().absolute()
        return Folder(path / choose_file(name, wanted, _files_in(path)))
    if name and path.is_dir():
        if weights:
            _check_for_adapter(name, path, _files_in(path), takes_adapters)
        return Folder(path.absolute())  # so that a restart finds it wherever the host has moved
    if _is_local(name):
        raise CheckpointError(
            f"{name!r} is not a folder or a GGUF file; give one of those, or a name on the hub"
        )
    logger.info("fetching the files of %s", name)
    fetch = partial(
        _fetch_model,
        weights=weights,
        draft_layer=draft_layer,
        code=code,
        takes_adapters=takes_adapters,
    )
    return _Repository(name, cache, token, check).load(revision, fetch)


def repository_of(name: str) -> str:
    """Returns `owner/repo`, without the hub's address before it or a GGUF file's type after it."""
    return _HUB_ADDRESS.sub("", name).partition(":")[0]


def find_adapter(name: str, *, cache: str | None, token: bool | str | None) -> Folder:
    if (path := Path(name).expanduser()).is_dir():
        return Folder(path.absolute())
    if _is_local(name):
        raise CheckpointError(f"{name!r} is not a folder; give one, or a name on the hub")
    return _Repository(name, cache, token).load(None, _fetch_adapter)


def _is_local(name: str) -> bool:
    return Path(name).exists() or name.startswith(("/", ".", "~")) or name.endswith(".gguf")


def _files_in(folder: Path) -> list[str]:
    return [str(path.relative_to(folder)) for path in [*folder.glob("*"), *folder.glob("*/*")]]


def _check_for_adapter(name: str, folder: Path, files: list[str], takes_adapters: bool) -> None:
    if "adapter_config.json" not in files or not fnmatch.filter(files, "adapter_model.*"):
        return
    if "config.json" in files and fnmatch.filter(files, "model*.safetensors"):
        if takes_adapters:  # and so each request says whether it wants this one
            return
        raise CheckpointError(
            f"{name} holds a PEFT adapter beside the model, and transformers would apply it; load "
            "the model with enable_lora, and name it again in a LoRARequest or --lora-modules"
        )
    adapter = read_optional_json(folder / "adapter_config.json")
    raise CheckpointError(
        f"{name} is a PEFT adapter for {adapter.get('base_model_name_or_path')!r}, not a whole "
        "model; load that model with enable_lora, and name this in a LoRARequest or --lora-modules"
    )


class _Snapshot(NamedTuple):
    """One commit of a repository, on the hub or in its cache."""

    name: str
    commit: str
    files: list[str]
    fetch: Callable[[Sequence[str]], Path]  # brings these files, and returns the commit's folder
    is_unknown: Callable[[str], bool]  # the model may have this file, but it cannot be fetched
    check: Callable[[Sequence[str]], None] = lambda _: None  # may refuse these files of weights

    def matching(self, patterns: Iterable[str]) -> list[str]:
        files = [file for file in self.files if not file.startswith(_EXPORTS)]
        return sorted({file for pattern in patterns for file in fnmatch.filter(files, pattern)})

    def available(self, files: Iterable[str]) -> list[str]:
        return [file for file in files if file in self.files and not self.is_unknown(file)]


def _fetch_model(
    snapshot: _Snapshot, weights: bool, draft_layer: bool, code: bool, takes_adapters: bool
) -> Folder:
    if not (settings := snapshot.matching([*_SETTINGS, *(["*.py"] if code else [])])):
        raise CheckpointError(_explain_no_weights(snapshot.name, snapshot.files))
    if "tokenizer.json" in settings and "tekken.json" in settings:
        settings.remove("tekken.json")  # the same vocabulary, and as large
    path = snapshot.fetch([file for file in settings if not snapshot.is_unknown(file)])
    unfetched = set(filter(snapshot.is_unknown, _DECIDING_FILES))
    if (path / "tokenizer.json").exists() or not (path / "vocab.json").exists():
        unfetched.discard("merges.txt")
    if not (path / "modules.json").exists():  # without it, the others are not read
        unfetched -= set(PIPELINE_FILES[1:])
    if weights:
        _check_for_adapter(snapshot.name, path, snapshot.files, takes_adapters)
        shards = sorted({*_shards(snapshot), *snapshot.available(DRAFT_FILES * draft_layer)})
        snapshot.check(shards)
        snapshot.fetch([*shards, *snapshot.matching(["[0-9]_*/model.safetensors"])])
    return Folder(path, snapshot.commit, frozenset(unfetched))


def _shards(snapshot: _Snapshot) -> list[str]:
    """Returns the files that a worker would choose in a whole copy of the repository."""
    if SINGLE_FILE in snapshot.files:
        folder = snapshot.fetch(snapshot.available([INDEX_FILE]))
        return [SINGLE_FILE, *snapshot.available(added_shards(folder))]
    if INDEX_FILE in snapshot.files:
        return indexed_shards(snapshot.fetch([INDEX_FILE]))
    if shards := [name for name in snapshot.matching(["*.safetensors"]) if "/" not in name]:
        return shards
    raise CheckpointError(_explain_no_weights(snapshot.name, snapshot.files))


def _fetch_adapter(snapshot: _Snapshot) -> Folder:
    weights = next((name for name in WEIGHT_FILES if name in snapshot.files), WEIGHT_FILES[0])
    return Folder(snapshot.fetch([CONFIG_FILE, weights]), snapshot.commit)


def _fetch_gguf(snapshot: _Snapshot, wanted: str, tower: bool, draft_layer: bool) -> Folder:
    first = Path(choose_file(snapshot.name, wanted, snapshot.files))
    files = list(map(str, part_paths(first)))
    mtp = choose_mtp(first, map(Path, snapshot.files)) if draft_layer else None
    if mtp and not snapshot.is_unknown(str(mtp)):  # the model's own file may have the layer too
        files += map(str, part_paths(mtp))
    snapshot.check(files)
    mmproj = choose_mmproj(first, map(Path, snapshot.files)) if tower else None
    if mmproj and not snapshot.is_unknown(str(mmproj)):  # offline, text goes on without it
        files.append(str(mmproj))
    return Folder(snapshot.fetch(files) / first, snapshot.commit)


@dataclass(frozen=True)
class _Repository:
    name: str
    cache: str | None
    token: bool | str | None = field(repr=False)
    check: Check | None = None

    def load(self, revision: str | None, fetch: Callable[[_Snapshot], Folder]) -> Folder:
        """Fetches the files. It waits out a hub's passing fault, unless the cache is whole."""
        from huggingface_hub import HfApi

        hub, pauses = HfApi(token=self.token), list(_RETRY_PAUSES)
        while True:
            try:
                info = hub.model_info(self.name, revision=revision)
                break
            except Exception as error:  # of the network, of HTTP, or of the name
                is_final = not pauses or not _may_pass(error)
                try:
                    folder = fetch(self._in_cache(revision))
                    if is_final or not folder.unfetched:
                        return folder
                except (OSError, ValueError) as lack:
                    cached = f"; by its cache, {lack}" if isinstance(lack, CheckpointError) else ""
                    message = f"{self.name!r} is not a folder, and cannot be fetched from the hub"
                    if is_final:
                        raise CheckpointError(f"{message}: {error}{cached}") from error
            time.sleep(pauses.pop(0))
        commit, files = str(info.sha), [file.rfilename for file in info.siblings or []]
        download = partial(self._download, commit)
        check = partial(self._check, commit, files)
        folder = fetch(_Snapshot(self.name, commit, files, download, lambda _: False, check))
        with suppress(OSError):  # the cache may be read-only
            self._store_listing(commit, set(_DECIDING_FILES) - set(files))
            # Loads offline follow this reference, so it moves only once the files are here.
            hub.resolve_revision(self.name, revision=revision, cache_dir=self.cache)
        return folder

    def _check(self, commit: str, files: list[str], weights: Sequence[str]) -> None:
        """Checks a model whose weights are yet to come. Those in the cache cost no request."""
        from huggingface_hub import try_to_load_from_cache

        cached = {f: try_to_load_from_cache(self.name, f, self.cache, commit) for f in weights}
        if self.check is None or all(isinstance(path, str) for path in cached.values()):
            return
        if not weights[0].lower().endswith(".gguf"):
            self.check(self._folder(commit), weights)
            return
        from samebit.frontend.model import hub_header

        def read_part(path: Path) -> Header:
            if isinstance(local := cached.get(str(path)), str):
                return replace(read_local_part(Path(local)), path=path)
            return hub_header.read_part(self.name, commit, self.token, path)

        try:
            header = read_header(Path(weights[0]), read_part, lambda path: str(path) in files)
            self.check(header, weights)
        except hub_header.UnreadableError as error:  # loading makes the same checks
            logger.warning("%s cannot be checked before it is downloaded: %s", weights[0], error)

    def _download(self, commit: str, files: Sequence[str]) -> Path:
        """Fetches the files one by one, which also works on a mirror that lists no trees."""
        from huggingface_hub import hf_hub_download

        def download(file: str) -> None:
            try:
                hf_hub_download(filename=file, **self._options(commit))
            except Exception as error:  # the library's own message blames the connection
                message = f"{file} of {self.name!r} cannot be fetched from the hub"
                raise CheckpointError(f"{message}: {error.__cause__ or error}") from error

        with ThreadPoolExecutor(_DOWNLOAD_THREADS, "samebit-download") as pool:
            list(pool.map(download, files))
        return self._folder(commit)

    def _store_listing(self, commit: str, absent: set[str]) -> None:
        """Has the cache learn which files the commit lacks, for loads offline."""
        from huggingface_hub import hf_hub_download, snapshot_download

        if self._tree(commit) is None:  # this call stores the tree, and downloads nothing new
            fetched = list(map(escape, _files_in(self._folder(commit))))
            snapshot_download(allow_patterns=fetched, **self._options(commit))
        for file in absent if self._tree(commit) is None else ():
            with suppress(OSError):  # the library marks a file that was not found
                hf_hub_download(filename=file, **self._options(commit))

    def _in_cache(self, revision: str | None) -> _Snapshot:
        from huggingface_hub import try_to_load_from_cache

        folder = self._folder(revision)
        commit, tree = folder.name, self._tree(folder.name)

        def is_unknown(file: str) -> bool:
            is_listed = tree is None or file in tree
            return is_listed and try_to_load_from_cache(self.name, file, self.cache, commit) is None

        def require(files: Sequence[str]) -> Path:
            if missing := [file for file in files if not (folder / file).exists()]:
                raise CheckpointError(f"{missing[0]} is yet to be fetched")
            return folder

        return _Snapshot(self.name, commit, tree or _files_in(folder), require, is_unknown)

    def _folder(self, revision: str | None) -> Path:
        from huggingface_hub import snapshot_download

        options = self._options(revision)
        return Path(snapshot_download(local_files_only=True, allow_patterns=[], **options))

    def _tree(self, commit: str) -> list[str] | None:
        """Returns the repository's files, or None if this cache has never had their list."""
        from huggingface_hub import get_cached_repo_tree
        from huggingface_hub.errors import CachedRepoTreeNotFoundError

        with suppress(CachedRepoTreeNotFoundError):
            tree = get_cached_repo_tree(self.name, revision=commit, cache_dir=self.cache)
            return [file.path for file in tree]
        return None

    def _options(self, revision: str | None) -> dict[str, Any]:
        from samebit.frontend.progress import DownloadBar

        access = dict(cache_dir=self.cache, token=self.token, tqdm_class=DownloadBar)
        return dict(access, repo_id=self.name, revision=revision)


def _may_pass(error: Exception) -> bool:
    """Returns whether a retry may succeed: not if the name is malformed or the hub said no."""
    from huggingface_hub.errors import HfHubHTTPError, HFValidationError, OfflineModeIsEnabled

    if isinstance(error, HfHubHTTPError):
        return error.response.status_code >= 500 or error.response.status_code == 429
    return not isinstance(error, HFValidationError | OfflineModeIsEnabled)


def _explain_no_weights(name: str, files: list[str]) -> str:
    if ggufs := fnmatch.filter(files, "*.gguf"):
        return f"{name!r} holds GGUF files; choose one, as in '{name}:Q4_K_M': {', '.join(ggufs)}"
    others = [file for file in files if file.endswith((".bin", ".pt", ".pth")) and "/" not in file]
    if not others:
        return f"{name!r} on the hub has no model in safetensors files"
    return (
        f"{name!r} on the hub has {max(others, key=lambda file: 'model' in file)} but no "
        "safetensors file; load the model with transformers and call save_pretrained"
    )
